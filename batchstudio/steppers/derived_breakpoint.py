"""Tests a breakpoint whose condition has a derived channel, and so needs a forward pass."""

import concurrent.futures

import numpy as np

from batchstudio.base.long_jobs import Worker
from batchstudio.history.conditions import Condition
from batchstudio.history.derived import find, of_rows
from batchstudio.history.origin import Origin
from batchstudio.history.ring import queries
from batchstudio.history.store import Query, Request, Store


class DerivedTest:
    """Copies each chunk of new rows, and tests it on a thread of its own."""

    def __init__(self, store: Store, condition: Condition) -> None:
        self._store, self._condition = store, condition
        names = condition.channels - store.layout.fields.keys()
        self._channels = [find(store, name) for name in names]
        self._worker = Worker("breakpoint")
        self._queued: list[concurrent.futures.Future[np.ndarray]] = []
        self._is_first_chunk = True
        store.warm(Query.ROWS)

    def queue(self, steps: range) -> Request:
        """Asks for the result of `first_rising` over some consecutive steps."""
        store = self._store
        with_row_before = np.arange(steps.start - 1, steps.stop)
        rows = store.request(with_row_before, np.arange(len(store.env_ids)))
        given = store.origin, with_row_before, rows, self._is_first_chunk
        future = self._worker.submit(lambda: self._test(*given))
        self._queued = [*(each for each in self._queued if not each.done()), future]
        self._is_first_chunk = False
        return Request(future.result, future.done)

    def forget(self) -> None:
        """Drops the tests that have not begun."""
        for future in self._queued:
            future.cancel()

    def _test(
        self, origin: Origin, steps: np.ndarray, request: Request, is_first_chunk: bool
    ) -> np.ndarray:
        rows = request.result()
        derived = of_rows(origin, self._channels, self._store.env_ids, steps, rows)
        met = self._condition.met(lambda name: derived[name] if name in derived else rows[name])
        return queries.first_rising(met[1:], met[0] & (not is_first_chunk))

"""Joins stores that each have some of a batch's envs: one for each device, or each process."""

from collections.abc import Callable, Sequence

import numpy as np

from batchstudio.history.origin import Origin
from batchstudio.history.query import measures
from batchstudio.history.store import Query, Request, Store, merged


class JoinedStore(Store):
    """Several stores that act as one.

    A read goes only to the parts that have its envs. A ranking merges each part's best envs.

    Attributes:
        parts: The stores, in the order of their envs. They have the same layout.
    """

    def __init__(self, origin: Origin, parts: Sequence[Store], steps: range, place: str) -> None:
        env_ids = np.concatenate([part.env_ids for part in parts])
        super().__init__(origin, parts[0].layout, env_ids, steps, place)
        self.parts = parts
        self._starts = np.cumsum([0, *(len(part.env_ids) for part in parts[:-1])])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def common_steps(self) -> range:
        """Returns the steps that all of the parts have."""
        ranges = [part.steps for part in self.parts]
        return range(max(each.start for each in ranges), min(each.stop for each in ranges))

    def warm(self, *queries: Query | str) -> None:
        for part in self.parts:
            part.warm(*queries)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        return self._split(envs, lambda part, own: part.request(steps, own, channel))

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return self._split(envs, lambda part, own: part.request_resume(steps, own))

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.concatenate(found)
            joined["position"] += np.repeat(self._starts, list(map(len, found)))
            return measures.first(joined, count, highest)

        requests = [part.rank(measure, steps, reduce, count, highest) for part in self.parts]
        return merged(requests, merge)

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        if len(self.parts) == 1:
            return self.parts[0].bands(measure, steps, percents)
        if self.rows_immutable:
            return super().bands(measure, steps, percents)
        # Percentiles cannot be merged, so each device gives one number for each env and step.
        return merged(
            [part.values(measure, steps) for part in self.parts],
            lambda found: measures.percentiles(np.hstack(found, dtype=float), np.array(percents)),
        )

    def _split(self, envs: np.ndarray, ask: Callable[[Store, np.ndarray], Request]) -> Request:
        """Calls `ask(part, positions in that part)` for each part needed, and joins the results."""
        if len(self.parts) == 1 or not len(envs):
            return ask(self.parts[0], envs)
        part_of_env = np.searchsorted(self._starts, envs, "right") - 1
        needed = np.unique(part_of_env).tolist()

        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.empty((len(found[0]), len(envs), *found[0].shape[2:]), found[0].dtype)
            for index, piece in zip(needed, found, strict=True):
                joined[:, part_of_env == index] = piece
            return joined

        requests = [
            ask(self.parts[index], envs[part_of_env == index] - self._starts[index])
            for index in needed
        ]
        return merged(requests, merge)

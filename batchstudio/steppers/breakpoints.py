"""Breakpoints: the device tests each new row, and the batch rewinds to the first that meets one.

The test is a small, separate program that runs after each chunk of steps, so setting a breakpoint
does not compile the step again. A condition on a derived channel is tested on another thread.
"""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio import errors
from batchstudio.base.long_jobs import Worker
from batchstudio.history import conditions, search
from batchstudio.history.conditions import Condition
from batchstudio.history.derived import find, of_rows
from batchstudio.history.origin import Origin
from batchstudio.history.ring import jax_arrays, libraries, queries
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.schema.row import Layout
from batchstudio.history.store import Query, Request, Store
from batchstudio.steppers.batch import Batch

Breakpoint = str | Callable[..., Any]
"""A condition as text, or `fn(channels) -> bool` for one env."""

_MAX_CHUNK_STEPS = 32
_MIN_CAPACITY = 4


class Stop(NamedTuple):
    """The first step at which a breakpoint was met.

    Attributes:
        step: The step.
        met: For each breakpoint that was met there, by its index, the envs' ascending positions.
    """

    step: int
    met: dict[int, list[int]]

    @property
    def position(self) -> int:
        """The position of the first of those envs."""
        return min(positions[0] for positions in self.met.values())


class _QueuedTest(NamedTuple):
    """The test of one breakpoint on the envs of one device.

    Attributes:
        first_position: The position of that device's first env.
        which: The index of the breakpoint.
        request: Gives the result of `_first_stop`.
    """

    first_position: int
    which: int
    request: Request


class _TestedSteps(NamedTuple):
    """Steps whose rows are tested together. `is_new` is False if they are only played again."""

    steps: range
    tests: list[_QueuedTest]
    is_new: bool

    def tested(self) -> bool:
        return all(test.request.ready() for test in self.tests)

    def stop(self) -> Stop | None:
        results = [(test, test.request.result()) for test in self.tests]
        row = min((int(found[0]) for _, found in results if found[0] >= 0), default=None)
        if row is None:
            return None
        met: dict[int, list[int]] = {}
        for test, found in results:
            if found[0] == row:
                positions = test.first_position + np.flatnonzero(found[1:])
                met.setdefault(test.which, []).extend(positions.tolist())
        return Stop(self.steps[row], met)


def describe(breakpoint_: Breakpoint) -> str:
    if isinstance(breakpoint_, str):
        return breakpoint_
    return getattr(breakpoint_, "__name__", "function")


def checked(
    store: Store, breakpoint_: Breakpoint, *, for_trainer: bool = False
) -> conditions.Condition | None:
    """Checks that a breakpoint suits the store's rows.

    Returns:
        The parsed condition if the breakpoint is text, or None if it is a function.
    """
    if isinstance(breakpoint_, str):
        return search.condition_of(store, breakpoint_, with_derived=not for_trainer)
    if not callable(breakpoint_):
        raise errors.Error(f"A breakpoint is text or a function, not {type(breakpoint_).__name__}.")
    row = {k: jax.ShapeDtypeStruct((1, *f.shape), f.dtype) for k, f in store.layout.fields.items()}
    jax.eval_shape(lambda row: libraries.jax().test_each_env(breakpoint_, row), row)
    return None


class BreakpointRunner:
    """Steps a batch, and tests its breakpoints on every new row.

    A breakpoint triggers on a rising edge: when it becomes true for an env, not while it stays
    true. The exception is the first row tested, on which any true breakpoint triggers.
    """

    def __init__(self, batch: Batch, breakpoints: Sequence[Breakpoint]) -> None:
        store = batch.store
        if store.capacity < _MIN_CAPACITY:
            raise errors.Error(f"A breakpoint needs {_MIN_CAPACITY} rows. Raise --history.")
        self._batch = batch
        self._store = store
        self._tests: dict[int, tuple[Breakpoint | None, queries.ConditionTable]] = {}
        self._derived_tests: dict[int, _DerivedTest] = {}
        for which, breakpoint_ in enumerate(breakpoints):
            parsed = checked(store, breakpoint_)
            if parsed and parsed.channels - store.layout.fields.keys():
                self._derived_tests[which] = _DerivedTest(store, parsed)
            else:
                table = queries.ConditionTable.of(store.layout, parsed)
                self._tests[which] = None if parsed else breakpoint_, table
        for function, table in self._tests.values():
            compiled_test(store, function, table)
        self._pending: collections.deque[_TestedSteps] = collections.deque()
        self._is_first_chunk = True

    @property
    def room(self) -> int:
        """How many more steps may be queued.

        There is a limit because the steps that run after a hit overwrite the ring's oldest rows.
        """
        limit = max(self._store.capacity // 8, 2)
        queued = sum(len(chunk.steps) for chunk in self._pending)
        return min(limit - queued, max(limit // 2, 1), _MAX_CHUNK_STEPS)

    def step(self, count: int) -> Request:
        """Queues `count` steps and their tests. `count` must not be more than `room`."""
        with self._store.lock:
            done = self._batch.step(count)
            self._queue_tests(self._store.steps[-count:], is_new=True)
        return done

    def replay(self, steps: range) -> None:
        """Queues the tests of rows that are played again. There must be `room` for them."""
        with self._store.lock:
            self._queue_tests(steps, is_new=False)

    def stop(self, *, wait: bool = False) -> Stop | None:
        """Returns the first hit among the finished tests, and rewinds to it if its row is new.

        With `wait`, it first waits for the tests of the oldest chunk.
        """
        while self._pending and (wait or self._pending[0].tested()):
            chunk = self._pending.popleft()
            wait = False
            if (stop := chunk.stop()) and stop.step in self._store.steps:
                self.forget()
                if chunk.is_new:
                    self._batch.rewind(stop.step)
                return stop
        return None

    def forget_replayed(self) -> None:
        """Drops the pending tests of rows that were played again, when the cursor is moved."""
        self._pending = collections.deque(chunk for chunk in self._pending if chunk.is_new)

    def forget(self) -> None:
        """Drops the pending tests. Call it when the rows that they test are dropped."""
        self._pending.clear()
        for test in self._derived_tests.values():
            test.forget()

    def run(self, count: int) -> Stop | None:
        """Takes `count` steps, or stops at a breakpoint. The device is kept one chunk ahead."""
        while count or self._pending:
            if size := min(count, self.room):
                self.step(size)
                count -= size
            if stop := self.stop(wait=len(self._pending) > 1 or not count):
                return stop
        return None

    def _queue_tests(self, steps: range, *, is_new: bool) -> None:
        store = self._store
        tests = [
            _QueuedTest(0, which, test.queue(steps)) for which, test in self._derived_tests.items()
        ]
        given = np.int32(len(steps)), np.bool_(self._is_first_chunk)
        slots = store.slots(np.arange(steps.start - 1, steps.stop), _MAX_CHUNK_STEPS + 1)
        for device, (which, (function, table)) in itertools.product(
            store.devices, self._tests.items()
        ):
            about = store.layout, function
            request = store.run(_first_stop, about, table, slots, *given, device=device)
            tests.append(_QueuedTest(device * store.envs_per_device, which, request))
        self._is_first_chunk = False
        self._pending.append(_TestedSteps(steps, tests, is_new))


class _DerivedTest:
    """Tests a condition that needs a forward pass, on copies of the new rows and its own thread."""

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


def compiled_test(
    store: RingStore, function: Breakpoint | None, table: queries.ConditionTable
) -> list[object]:
    """Compiles the test for a function or a table, so that it does not compile under the lock."""
    slots = np.zeros(_MAX_CHUNK_STEPS + 1, np.int32)
    return store.compile(
        _first_stop, (store.layout, function), table, slots, np.int32(0), np.False_
    )


def _first_stop(
    about: tuple[Layout, Callable[..., Any] | None],
    blocks: jax_arrays.Blocks,
    table: queries.ConditionTable,
    slots: jax.Array,
    count: jax.Array,
    is_first_chunk: jax.Array,
) -> jax.Array:
    """Finds the first row of a chunk at which a breakpoint becomes true.

    Args:
        about: The ring's layout, and the breakpoint if it is a function.
        blocks: The ring.
        table: The breakpoint, if it is not a function.
        slots: The slot of the row before the chunk, then the chunk's slots, then padding.
        count: How many rows the chunk has.
        is_first_chunk: Whether to treat the breakpoint as false in the row before the chunk.

    Returns:
        The result of `first_rising`.
    """
    layout, function = about
    envs = next(iter(blocks.values())).shape[1]
    if function is None:
        met = queries.meets(layout, blocks, slots, table)
    else:
        met = jax.vmap(
            lambda slot: libraries.jax().test_each_env(
                function, jax_arrays.load(layout, blocks, slot, envs)
            )
        )(slots)
    in_chunk = jnp.arange(_MAX_CHUNK_STEPS) < count
    return queries.first_rising(met[1:] & in_chunk[:, None], met[0] & ~is_first_chunk)

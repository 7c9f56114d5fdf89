"""Breakpoints: the device tests each new row, and the batch goes back to the first that meets one.

The test is a small program of its own that follows each run of steps, so setting a breakpoint
does not compile the step again.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio import errors
from batchstudio.history.query import conditions
from batchstudio.history.ring import jax_measures, jax_ring
from batchstudio.history.ring.ring_part import RingPart
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Request, Store
from batchstudio.steppers import transition
from batchstudio.steppers.batch import Batch

Breakpoint = str | Callable[..., Any]
"""A condition as text, or `fn(channels) -> bool` for one env."""

_ROWS = 32
_MIN_CAPACITY = 4


class Stop(NamedTuple):
    """The first row that met a breakpoint."""

    step: int
    position: int
    which: int


def describe(breakpoint_: Breakpoint) -> str:
    return (
        breakpoint_
        if isinstance(breakpoint_, str)
        else getattr(breakpoint_, "__name__", "function")
    )


def checked(store: Store, breakpoint_: Breakpoint) -> conditions.Condition | None:
    """Refuses one that does not suit the rows. It returns text as it was parsed."""
    if isinstance(breakpoint_, str):
        return conditions.parse(breakpoint_, store.layout, lambda: store.origin.models.nominal)
    if not callable(breakpoint_):
        raise errors.Error(f"A breakpoint is text or a function, not {type(breakpoint_).__name__}.")
    row = {k: jax.ShapeDtypeStruct((1, *f.shape), f.dtype) for k, f in store.layout.fields.items()}
    jax.eval_shape(lambda row: transition.judged(breakpoint_, row), row)
    return None


class BreakpointRunner:
    """Steps a batch. An env stops it on coming to meet a breakpoint, and not while it stays so."""

    def __init__(self, batch: Batch, breakpoints: Sequence[Breakpoint]) -> None:
        store = batch.store
        if store.capacity < _MIN_CAPACITY:
            raise errors.Error(f"A breakpoint needs {_MIN_CAPACITY} rows. Raise --history.")
        self._batch, self._store, self._tests = batch, store, []
        for each in breakpoints:
            parsed = checked(store, each)
            self._tests.append(
                (None if parsed else each, jax_measures.Table.of(store.layout, parsed))
            )
        for part, test in itertools.product(store.parts, self._tests):
            compiled_test(part, *test)
        self._pending: collections.deque[tuple[range, list[tuple[int, int, Request]]]] = (
            collections.deque()
        )
        self._fresh = True

    @property
    def room(self) -> int:
        """How many more steps may be queued. Those after a hit cost the ring its oldest rows."""
        most = max(self._store.capacity // 8, 2)
        return min(most - sum(len(steps) for steps, _ in self._pending), max(most // 2, 1), _ROWS)

    def step(self, count: int) -> Request:
        """Queues steps, as far as there is `room`, and their tests."""
        store = self._store
        with store.lock:
            done = self._batch.step(count)
            steps, found, start = store.steps[-count:], [], 0
            for part in store.parts:
                slots = part.slots(np.arange(steps.start - 1, steps.stop), _ROWS + 1)
                for index, (function, table) in enumerate(self._tests):
                    about = store.layout, function
                    hit = part.run(
                        _first_stop, about, table, slots, np.int32(count), np.bool_(self._fresh)
                    )
                    found.append((start, index, hit))
                start += len(part.env_ids)
        self._fresh = False
        self._pending.append((steps, found))
        return done

    def stop(self, *, wait: bool = False) -> Stop | None:
        """Rewinds to the first hit that is known. `wait` waits for the oldest run of steps."""
        while self._pending and (wait or all(hit.ready() for *_, hit in self._pending[0][1])):
            (steps, found), wait = self._pending.popleft(), False
            hits = [(*hit.result().tolist(), start, index) for start, index, hit in found]
            stops = [
                Stop(steps[row], start + env, index) for row, env, start, index in hits if row >= 0
            ]
            if stops and min(stops).step in self._store.steps:
                self.forget()
                self._batch.rewind(min(stops).step)
                return min(stops)
        return None

    def forget(self) -> None:
        """Drops the tests of rows that are themselves being dropped."""
        self._pending.clear()

    def run(self, count: int) -> Stop | None:
        """Takes `count` steps, or stops sooner. The device is kept one run ahead."""
        while count or self._pending:
            if size := min(count, self.room):
                self.step(size)
                count -= size
            if stop := self.stop(wait=len(self._pending) > 1 or not count):
                return stop
        return None


def compiled_test(
    part: RingPart, function: Breakpoint | None, table: jax_measures.Table
) -> jax.stages.Compiled:
    """Compiles the test for a function or a table, so that it need not compile under the lock."""
    slots = np.zeros(_ROWS + 1, np.int32)
    return part.compile(_first_stop, (part.layout, function), table, slots, np.int32(0), np.False_)


def _first_stop(
    about: tuple[Layout, Any],
    blocks: jax_ring.Blocks,
    table: Any,
    slots: Any,
    count: Any,
    fresh: Any,
) -> jax.Array:
    """Returns the first row after `slots[0]` that comes to meet it, or -1, and its first env."""
    layout, function = about
    envs = next(iter(blocks.values())).shape[1]
    if function is None:
        met = jax_measures.meets(layout, blocks, slots, table)
    else:
        met = jax.vmap(
            lambda slot: transition.judged(function, jax_ring.load(layout, blocks, slot, envs))
        )(slots)
    before = met[:-1].at[0].set(met[0] & ~fresh)
    rising = met[1:] & ~before & (jnp.arange(_ROWS) < count)[:, None]
    row = rising.any(axis=1).argmax()
    return jnp.stack([jnp.where(rising.any(), row, -1), rising[row].argmax()])

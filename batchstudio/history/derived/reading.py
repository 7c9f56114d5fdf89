"""Computes derived channels for a store's rows, in batches, and only where they are not cached."""

from collections.abc import Callable, Iterator

import numpy as np

from batchstudio import errors
from batchstudio.base import long_jobs, validation
from batchstudio.history import region
from batchstudio.history.derived import cache, saturation
from batchstudio.history.derived.catalogue import Derived
from batchstudio.history.forward import Quantities
from batchstudio.history.origin import Origin
from batchstudio.history.schema import state
from batchstudio.history.store import Query, Store

_BLOCK_BYTES = 32 << 20
_MAX_BLOCK_ROWS = 1 << 15
# Up to this size, a ring's rows are copied at once, so that the batch can step on meanwhile.
_MAX_COPIED_BYTES = 128 << 20


class Reading:
    """One derived channel over some steps and envs. It holds the store only to copy rows.

    Attributes:
        asked: The steps as the user gave them.
        steps: The same in ascending order, without repeats.
    """

    def __init__(
        self,
        store: Store,
        channel: Derived,
        steps: region.Indices,
        positions: np.ndarray,
        step_bytes: int = 0,
    ) -> None:
        """`positions` must ascend. `step_bytes` is the memory that the caller needs for a step."""
        self._store, self._channel, self._positions = store, channel, positions
        self._envs = store.env_ids[positions]
        self._copied: dict[int, np.ndarray] = {}
        row_bytes = max(len(positions), 1) * store.layout.row_bytes
        fitting = min(_BLOCK_BYTES // row_bytes, _MAX_BLOCK_ROWS // max(len(positions), 1))
        self._block_steps = max(fitting, 1)
        store.warm(Query.ROWS)
        with store.one_moment():
            self.asked = region.checked_steps(store, steps, step_bytes)
            self.steps = np.unique(self.asked)
            self._origin, self._cache = store.origin, cache.of(store)
            if store.rows_immutable:
                return
            missing = self.steps[np.fromiter(self._lacks_rows(), bool)]
            if not store.is_remote and len(missing) * row_bytes > _MAX_COPIED_BYTES:
                return
            validation.check_room(
                "Those rows", len(missing) * row_bytes, "Ask for fewer at a time."
            )
            if not len(missing):
                return
            request = store.request(missing, positions)
        self._copied = dict(zip(missing.tolist(), request.result(), strict=True))

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields some of the steps at a time, with their values as `[steps, envs, ...]`."""
        channel, total = self._channel, len(self.steps) * len(self._envs)
        with long_jobs.counting(f"Computing {channel.name}", total) as advance:
            for steps in self._step_blocks():
                values = self._values(steps, advance)
                yield steps, values.reshape(len(steps), len(self._envs), *channel.shape)

    def _step_blocks(self) -> Iterator[np.ndarray]:
        size = self._block_steps
        return (self.steps[start : start + size] for start in range(0, len(self.steps), size))

    def _keys(self, steps: np.ndarray) -> np.ndarray:
        return self._cache.keys(steps[:, None], self._envs).ravel()

    def _lacks_rows(self) -> Iterator[bool]:
        """Yields, for each step, whether any of its rows is not in the cache."""
        for steps in self._step_blocks():
            lacks = np.ones((len(steps), len(self._envs)), bool)
            for places, _ in self._cache.find(self._channel.quantity, self._keys(steps)):
                lacks.flat[places] = False
            yield from map(any, lacks.tolist())

    def _values(self, steps: np.ndarray, advance: Callable[[int], object]) -> np.ndarray:
        channel, keys, count = self._channel, self._keys(steps), len(self._envs)
        values, lacks = np.full((len(keys), *channel.shape), np.nan), np.ones(len(keys), bool)
        for places, quantity in self._cache.find(channel.quantity, keys):
            values[places], lacks[places] = channel.of_quantity(quantity), False
        places = np.flatnonzero(lacks)
        advance(len(keys) - len(places))
        if len(places):
            needed, row_of = np.unique(places // count, return_inverse=True)
            rows = self._rows(steps[needed])[row_of, places % count]
            envs = self._envs[places % count]
            for batch, found in _passes(self._origin, envs, steps[places // count], rows):
                self._cache.add(keys[places[batch]], found)
                values[places[batch]] = channel.of_quantity(found[channel.quantity])
                advance(len(batch))
        return values

    def _rows(self, steps: np.ndarray) -> np.ndarray:
        if self._copied.keys() >= set(steps.tolist()):
            return np.stack([self._copied.pop(step) for step in steps.tolist()])
        store = self._store
        with store.one_moment():
            if store.revision != self._cache.revision or steps[0] < store.steps.start:
                raise errors.Error(
                    f"The batch has moved on while {self._channel.name} was computed. Pause it, "
                    "or ask for fewer rows."
                )
            request = store.request(steps, self._positions)
        return request.result()


def of_rows(
    origin: Origin, channels: list[Derived], envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns derived channels as `[steps, envs, ...]`, for `[steps, envs]` rows. It keeps none."""
    found = {each.name: np.full((rows.size, *each.shape), np.nan) for each in channels}
    of_each_row = np.tile(envs, len(steps)), np.repeat(steps, len(envs))
    for batch, quantities in _passes(origin, *of_each_row, rows.ravel()):
        for each in channels:
            found[each.name][batch] = each.of_quantity(quantities[each.quantity])
    return {name: values.reshape(*rows.shape, *values.shape[1:]) for name, values in found.items()}


def _passes(
    origin: Origin, envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, Quantities]]:
    """Yields the indices of one batch of rows after another, with their quantities.

    It leaves out the rows that have diverged, which would keep a solver busy for nothing.
    """
    models = origin.models
    usable = np.flatnonzero(rows["health"] & state.DIVERGED == 0)
    size = origin.forward.batch_size(models)
    for batch in (usable[start : start + size] for start in range(0, len(usable), size)):
        found = origin.forward.quantities(models, envs[batch], steps[batch], rows[batch])
        fields = models.fields_of_rows(envs[batch], steps[batch])
        forces = found["actuator_force"], found.pop("qfrc_actuator")
        yield batch, found | {"saturation": saturation.of(models, fields, *forces)}

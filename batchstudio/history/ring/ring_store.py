"""A ring as a `Store`: which steps it has, on which devices, and how they are read."""

import abc
import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic

import numpy as np

from batchstudio.history import measures
from batchstudio.history.origin import Origin
from batchstudio.history.ring import packing, queries
from batchstudio.history.ring.queries import BAND_PERCENTILES, CODE_SIZE, RANK_QUERY_SIZE
from batchstudio.history.schema.arrays import Array, ArrayT, to_numpy
from batchstudio.history.schema.row import Field, Layout
from batchstudio.history.store import JoinedStore, Query, Request, Store, completed, merged

RingFunction = Callable[..., Array]
"""`fn(about, blocks, *arguments)`. In JAX, each value of `about` compiles a program."""


class RingArrays(Generic[ArrayT]):
    """The arrays of a ring. The methods here are for NumPy and PyTorch, which compile nothing.

    Attributes:
        channels: The blocks of the channels.
        resume: The blocks of the extra state that the task needs to continue, in the same slots.
        devices: The number of devices. Each has a consecutive range of the envs.
    """

    def __init__(
        self, channels: dict[str, ArrayT], before_read: Callable[[], None] = lambda: None
    ) -> None:
        """`before_read` writes any rows that the ring's owner has held back."""
        self._before_read = before_read
        self.channels = channels
        self.resume: dict[str, ArrayT] = {}
        self.devices = 1
        self.capacity = next(iter(channels.values())).shape[-3]

    @property
    def place(self) -> str:
        """The names of the devices, for the user."""
        return packing.library_of(self.channels).place

    def wait(self) -> None:
        """Waits until `channels` has the arrays of the newest write."""

    def compiled(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> object:
        """Compiles what `run` would run, and returns the program. It needs no lock."""

    def run(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> Request:
        """Runs or queues a function on a device's shard. The caller must have the store's lock."""
        self._before_read()
        library = packing.library_of(self.channels)
        library.wait()
        with library.computing():
            blocks = self.resume if resume else self.channels
            return completed(to_numpy(function(about, blocks, *arguments)))


# A gather compiles once for each size, so requests are padded to one of a few sizes.
GRID_SIZES = (16, 64)
_BULK_BYTES = 8 << 20
# A longer request waits for its first pieces, or the pieces could take as much memory as the ring.
_PIECES_IN_FLIGHT = 8


class SlottedStore(Store):
    """A store whose step `k` lies in slot `(k - zero) % capacity`.

    Attributes:
        band_steps: The number of steps in one call of `queries.bands`.
        value_steps: The number of steps in one call of `queries.in_slots`.
        total_steps: The number of steps in one call of `totals.of_slots`.
    """

    zero = 0
    band_steps = 16
    value_steps = 16
    total_steps = 32

    def __init__(self, origin: Origin, layout: Layout, env_ids: np.ndarray, capacity: int) -> None:
        super().__init__(origin, layout, env_ids, range(0), "device")
        self.capacity = capacity

    @property
    def nbytes(self) -> int:
        return self.capacity * len(self.env_ids) * self.layout.row_bytes

    def slots(self, steps: np.ndarray, size: int | None = None) -> np.ndarray:
        """Returns the steps' slots, padded to `size`."""
        slots = ((steps - self.zero) % self.capacity).astype(np.int32)
        return slots if size is None else np.pad(slots, (0, size - len(slots)))

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        coded = queries.encode(self.layout, measure)
        asked = np.array([*coded, len(steps), measures.REDUCTIONS.index(reduce), highest], np.int32)
        # This case has a smaller program of its own: see `Query.RANK_OF_ONE_STEP`.
        one_step = len(steps) == 1 and reduce == "last"
        slots = self.slots(steps, 1 if one_step else self.capacity)
        return self._rank(asked, slots).then(lambda got: queries.ranked(got[:, :count], steps))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        padded = np.pad(np.array(percents, np.float32), (0, -len(percents) % BAND_PERCENTILES))
        columns = [
            self._in_runs(measure, steps, self.band_steps, functools.partial(self._bands, some))
            for some in padded.reshape(-1, BAND_PERCENTILES)
        ]
        return merged(columns, lambda found: np.hstack(found, dtype=float)[:, : len(percents)])

    def values(self, measure: measures.Measure, steps: np.ndarray) -> Request:
        return self._in_runs(measure, steps, self.value_steps, self._values)

    def sum_up(self, steps: range) -> queries.Totals:
        """Returns the totals of some steps of the ring. It waits for the device."""
        size, envs = self.total_steps, len(self.env_ids)
        runs = [np.asarray(steps[at:][:size]) for at in range(0, len(steps), size)]
        asked = [self._totals(self.slots(run, size), len(run)) for run in runs]
        found = [each.result().reshape(envs + size, 2, -1).astype(float) for each in asked]
        by_step = np.concatenate([each[envs:] for each in found])[: len(steps)]
        return queries.Totals(np.sum([each[:envs] for each in found], axis=0), by_step)

    def _in_runs(
        self,
        measure: measures.Measure,
        steps: np.ndarray,
        size: int,
        ask: Callable[[np.ndarray, np.ndarray], Request],
    ) -> Request:
        """Calls `ask(code, slots)` for `size` steps at a time, and joins the results."""
        coded = np.array(queries.encode(self.layout, measure), np.int32)
        runs = [
            ask(coded, self.slots(steps[at:][:size], size)) for at in range(0, len(steps), size)
        ]
        return merged(runs, lambda found: np.concatenate(found)[: len(steps)])

    @abc.abstractmethod
    def _rank(self, asked: np.ndarray, slots: np.ndarray) -> Request:
        """Runs `queries.rank`."""

    @abc.abstractmethod
    def _bands(self, percents: np.ndarray, coded: np.ndarray, slots: np.ndarray) -> Request:
        """Runs `queries.bands`."""

    @abc.abstractmethod
    def _values(self, coded: np.ndarray, slots: np.ndarray) -> Request:
        """Runs `queries.in_slots`."""

    @abc.abstractmethod
    def _totals(self, slots: np.ndarray, count: int) -> Request:
        """Runs `totals.of_slots`."""


class RingPart(SlottedStore):
    """One device's shard of `RingArrays`, as a store. Its owner takes a lock for each request."""

    def __init__(
        self, origin: Origin, layout: Layout, env_ids: np.ndarray, arrays: RingArrays, device: int
    ) -> None:
        super().__init__(origin, layout, env_ids, arrays.capacity)
        self._arrays, self._device = arrays, device

    def compile(
        self, function: RingFunction, about: Hashable, *arguments: object, resume: bool = False
    ) -> object:
        """Compiles what `run` would run. It needs no lock."""
        return self._arrays.compiled(self._device, function, about, *arguments, resume=resume)

    def run(
        self, function: RingFunction, about: Hashable, *arguments: object, resume: bool = False
    ) -> Request:
        """Queues `function(about, blocks, *arguments)`, on the channels or on `resume`."""
        return self._arrays.run(self._device, function, about, *arguments, resume=resume)

    def warm(self, *wanted: Query | str) -> None:
        for query in wanted:
            self.programs(query)

    def programs(self, query: Query | str) -> list[object]:
        """Returns the programs that answer a query, or that read the channel of that name."""
        layout = self.layout
        scalar = np.int32(0)

        def zeros(*shape: int) -> np.ndarray:
            return np.zeros(shape, np.int32)

        match query:
            case Query.GRID:
                return [self.compile(packing.gather_rows, layout, zeros(2, n)) for n in GRID_SIZES]
            case Query.ROWS:
                return [
                    self.compile(
                        packing.gather_rows, each, zeros(2, size), resume=each is not layout
                    )
                    for each in (layout, self.resume)
                    if each is not None
                    for size in (*GRID_SIZES, *self._sizes(each.row_bytes))
                ]
            case Query.RANK | Query.RANK_OF_ONE_STEP:
                slots = zeros(self.capacity if query is Query.RANK else 1)
                return [self.compile(queries.rank, layout, zeros(RANK_QUERY_SIZE), slots)]
            case Query.BANDS if self._arrays.devices > 1:
                return [
                    self.compile(
                        queries.in_slots, layout, zeros(CODE_SIZE), zeros(self.value_steps)
                    )
                ]
            case Query.BANDS:
                slots, percents = zeros(self.band_steps), np.zeros(BAND_PERCENTILES, np.float32)
                return [self.compile(queries.bands, layout, zeros(CODE_SIZE), slots, percents)]
            case Query.HEALTH_BITS:
                return [self.compile(packing.any_bits, layout.fields["health"], scalar, scalar)]
        field = layout.fields[query]
        item_bytes = math.prod(field.shape) * field.dtype.itemsize
        return [
            self.compile(packing.gather_columns, _kind(field), zeros(2, size), scalar)
            for size in (self._sizes(item_bytes) if item_bytes else ())
        ]

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        if channel is None:
            take = functools.partial(self.run, packing.gather_rows, self.layout)
            return self._request(steps, envs, self.layout.record, (), take)
        field = self.layout.fields[channel]

        def take_field(pairs: np.ndarray) -> Request:
            return self.run(packing.gather_columns, _kind(field), pairs, np.int32(field.start))

        return self._request(steps, envs, field.dtype, field.shape, take_field)

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        assert self.resume is not None
        take = functools.partial(self.run, packing.gather_rows, self.resume, resume=True)
        return self._request(steps, envs, self.resume.record, (), take)

    def _rank(self, asked: np.ndarray, slots: np.ndarray) -> Request:
        return self.run(queries.rank, self.layout, asked, slots)

    def _bands(self, percents: np.ndarray, coded: np.ndarray, slots: np.ndarray) -> Request:
        return self.run(queries.bands, self.layout, coded, slots, percents)

    def _values(self, coded: np.ndarray, slots: np.ndarray) -> Request:
        return self.run(queries.in_slots, self.layout, coded, slots)

    def _totals(self, slots: np.ndarray, count: int) -> Request:
        return self.run(queries.sum_slots, self.layout, slots, np.int32(count))

    def _request(
        self,
        steps: np.ndarray,
        envs: np.ndarray,
        dtype: np.dtype,
        shape: tuple[int, ...],
        take: Callable[[np.ndarray], Request],
    ) -> Request:
        """Gathers `[steps, envs, *shape]` in pieces of a fixed size.

        `take` queues the gather of one piece, given its `[2, n]` slots and envs.
        """
        out = np.empty((len(steps), len(envs), *shape), dtype)
        if not out.nbytes:
            return completed(out)
        count = len(steps) * len(envs)
        slots = self.slots(steps)
        line, bulk = self._sizes(math.prod(shape) * dtype.itemsize)
        whole_rows = bool(dtype.names)
        small = GRID_SIZES if whole_rows else ()
        size = next((size for size in (*small, line) if count <= size), bulk)
        target = out.reshape(count, -1).view(np.uint8)

        def gather(start: int) -> Request:
            index = np.minimum(np.arange(start, start + size), count - 1)
            return take(np.array([slots[index // len(envs)], envs[index % len(envs)]], np.int32))

        def finish(keep: int = 0) -> np.ndarray:
            while len(pieces) > keep:
                start, piece = pieces.popleft()
                target[start : start + size] = piece.result()[: count - start].view(np.uint8)
            return out

        pieces: collections.deque[tuple[int, Request]] = collections.deque()
        for start in range(0, count, size):
            finish(keep=_PIECES_IN_FLIGHT - 1)
            pieces.append((start, gather(start)))
        return Request(finish, pieces[-1][1].ready)

    def _sizes(self, item_bytes: int) -> tuple[int, int]:
        """Returns the number of items in a gather of a line through the ring, and in a bulk one.

        A line is one env at every step, or every env at one step. One size serves both.
        """
        line = max(self.capacity, len(self.env_ids))
        bulk = max(min(_BULK_BYTES // item_bytes, 1 << 18, self.capacity * len(self.env_ids)), 1)
        return min(line, bulk), bulk


def _kind(field: Field) -> tuple[str, int]:
    """Returns the static argument of `packing.gather_columns`, which many channels share."""
    return field.block, math.prod(field.shape)


class RingStore(JoinedStore):
    """A store of the newest `capacity` rows of every env, in device memory.

    `steps` runs ahead of the device. A read of a step that is still to be computed waits for it.
    """

    parts: Sequence[RingPart]

    def __init__(
        self, origin: Origin, layout: Layout, arrays: RingArrays, env_ids: np.ndarray
    ) -> None:
        """Takes over arrays that contain row 0. The envs are split evenly over their devices."""
        self.arrays = arrays
        self.capacity = arrays.capacity
        shards = enumerate(np.split(env_ids, arrays.devices))
        parts = [RingPart(origin, layout, ids, arrays, device) for device, ids in shards]
        super().__init__(origin, parts, range(1), arrays.place)

    @property
    def blocks(self) -> dict[str, Any]:
        """The channels' arrays, once every queued job has been dispatched. A step donates them."""
        self.arrays.wait()
        return self.arrays.channels

    def set_resume(self, layout: Layout) -> None:
        """Sets the layout of `arrays.resume`."""
        for store in (self, *self.parts):
            store.resume = layout

    def advance(self, count: int) -> None:
        """Adds `count` steps to `steps`, for rows that the device is about to write."""
        stop = self.steps.stop + count
        self.steps = range(max(self.steps.start, stop - self.capacity), stop)

    def rewind(self, step: int) -> None:
        """Drops the rows after `step`."""
        self.steps = range(self.steps.start, step + 1)
        self.revision += 1

    def restart(self) -> None:
        """Resets `steps`, after a new row 0 has been written to the blocks."""
        self.steps = range(1)
        self.revision += 1

    def replace_origin(self, origin: Origin) -> None:
        """Drops all rows but the newest, because the rows that follow have a different origin."""
        self.origin = origin
        self.steps = self.steps[-1:]
        self.revision += 1

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        with self.lock:
            return super().request(steps, envs, channel)

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        with self.lock:
            return super().request_resume(steps, envs)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        with self.lock:
            return super().rank(measure, steps, reduce, count, highest)

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        with self.lock:
            return super().bands(measure, steps, percents)

    def health_bits(self) -> Request:
        with self.lock:
            field = self.layout.fields["health"]
            count = np.int32(len(self.steps))
            first = self.parts[0].slots(np.array(self.steps.start))
            requests = [part.run(packing.any_bits, field, first, count) for part in self.parts]
        return merged(requests, np.bitwise_or.reduce)

"""A ring as a `Store`: which steps it has, on which devices, and how they are read."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic

import numpy as np

from batchstudio.history import measures, outliers
from batchstudio.history.origin import Origin
from batchstudio.history.ring import packing, queries, totals
from batchstudio.history.ring.queries import BAND_PERCENTILES, CODE_SIZE, RANK_QUERY_SIZE
from batchstudio.history.schema.arrays import Array, ArrayT, to_numpy
from batchstudio.history.schema.row import Field, Layout
from batchstudio.history.store import EnvSplit, Query, Request, Store, completed, merged

# In JAX a gather compiles once for each size, so requests are padded to one of a few sizes.
_GRID_SIZES = (16, 64)
_BULK_BYTES = 8 << 20
# A longer request waits for its first pieces, or the pieces could take as much memory as the ring.
_PIECES_IN_FLIGHT = 8
# How many bins of one env are summed at once. A CPU is fastest if they stay in its cache, and a GPU
# with few operations.
_SUMMED_ON_A_CPU, _SUMMED_ON_A_GPU, _MAX_BINS = 1 << 14, 1 << 17, 17
_BINS_OF_ONE_ENV = 1024

RingFunction = Callable[..., Array]
"""`fn(about, blocks, *arguments)`. In JAX, each value of `about` compiles a program."""


class RingArrays(Generic[ArrayT]):
    """The arrays of a ring, and how a function runs on them.

    The methods here are for NumPy and PyTorch, which compile nothing.

    Attributes:
        channels: The blocks of the channels.
        resume: The blocks of the extra state that the task needs to continue, in the same slots.
        devices: The number of devices. Each has an equal, consecutive range of the envs.
        compiles: Whether each new shape of an argument costs a compile.
        band_steps: The number of steps in one call of `queries.bands`.
        value_steps: The number of steps in one call of `queries.in_slots`.
    """

    devices = 1
    compiles = False
    band_steps = 16
    value_steps = 16

    def __init__(self, channels: dict[str, ArrayT]) -> None:
        self.channels = channels
        self.resume: dict[str, ArrayT] = {}
        self.capacity: int = next(iter(channels.values())).shape[-3]

    @property
    def place(self) -> str:
        """The names of the devices, for the user."""
        return packing.library_of(self.channels).place

    @property
    def total_bins(self) -> int:
        """The most bins in one call of `totals.sum_bins`."""
        envs = next(iter(self.channels.values())).shape[-2]
        room = _SUMMED_ON_A_CPU if self.place == "cpu" else _SUMMED_ON_A_GPU
        # A batch of a few envs has a long ring, and each call costs the same however few they are.
        most = _MAX_BINS if self.compiles else max(_MAX_BINS, _BINS_OF_ONE_ENV // envs)
        return min(max(room // envs, 1), most)

    def wait(self) -> None:
        """Waits until `channels` has the arrays of the newest write."""

    def compile(
        self, device: int, function: RingFunction, about: Hashable, *arguments: Any, resume: bool
    ) -> object:
        """Compiles what `run` would run, and returns the program."""

    def run(
        self, device: int, function: RingFunction, about: Hashable, *arguments: Any, resume: bool
    ) -> Request:
        """Runs or queues a function on a device's shard of `channels`, or of `resume`."""
        library = packing.library_of(self.channels)
        library.wait()
        with library.computing():
            blocks = self.resume if resume else self.channels
            return completed(to_numpy(function(about, blocks, *arguments)))


class RingStore(Store):
    """A store of the newest `capacity` rows of every env, in the memory of one or more devices.

    `steps` runs ahead of the device. A read of a step that is still to be computed waits for it.

    Attributes:
        zero: Step `k` lies in slot `(k - zero) % capacity`.
        envs_per_device: The number of envs on each device.
    """

    zero = 0

    def __init__(
        self, origin: Origin, layout: Layout, arrays: RingArrays, env_ids: np.ndarray
    ) -> None:
        """Takes over arrays that contain row 0."""
        super().__init__(origin, layout, env_ids, range(1), arrays.place)
        self.arrays = arrays
        self.capacity = arrays.capacity
        self.devices = range(arrays.devices)
        self.envs_per_device = len(env_ids) // arrays.devices
        self._split = EnvSplit([self.envs_per_device] * arrays.devices)

    @property
    def nbytes(self) -> int:
        return self.capacity * len(self.env_ids) * self.layout.row_bytes

    @property
    def blocks(self) -> dict[str, Any]:
        """The channels' arrays, once every queued job has been dispatched. A step donates them."""
        self.arrays.wait()
        return self.arrays.channels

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
        self.origin = dataclasses.replace(origin, inferred=self.origin.inferred)
        self.steps = self.steps[-1:]
        self.revision += 1

    def slots(self, steps: np.ndarray, size: int | None = None) -> np.ndarray:
        """Returns the steps' slots, padded to `size`."""
        slots = ((steps - self.zero) % self.capacity).astype(np.int32)
        return slots if size is None else np.pad(slots, (0, size - len(slots)))

    def run(
        self,
        function: RingFunction,
        about: Hashable,
        *arguments: object,
        device: int = 0,
        resume: bool = False,
    ) -> Request:
        """Queues `function(about, blocks, *arguments)` on one device. The caller has the lock.

        The blocks are those of the channels, or with `resume` those of the task's own state.
        """
        return self.arrays.run(device, function, about, *arguments, resume=resume)

    def compile(
        self, function: RingFunction, about: Hashable, *arguments: object, resume: bool = False
    ) -> list[object]:
        """Compiles what `run` would run, for each device. It needs no lock."""
        return [
            self.arrays.compile(device, function, about, *arguments, resume=resume)
            for device in self.devices
        ]

    def warm(self, *queries: Query | str) -> None:
        for query in queries:
            self.programs(query)

    def programs(self, query: Query | str) -> list[object]:
        """Returns the programs that answer a query, or that read the channel of that name."""
        layout, arrays, scalar = self.layout, self.arrays, np.int32(0)
        code = _zeros(CODE_SIZE)

        def gathers(each: Layout, sizes: Sequence[int], resume: bool = False) -> list[object]:
            pairs = (_zeros(2, size) for size in sizes)
            found = (self.compile(packing.gather_rows, each, p, resume=resume) for p in pairs)
            return [program for programs in found for program in programs]

        match query:
            case Query.GRID:
                return gathers(layout, _GRID_SIZES)
            case Query.ROWS:
                found = gathers(layout, self._gather_sizes(layout.record))
                if self.resume is not None:
                    found += gathers(self.resume, self._gather_sizes(self.resume.record), True)
                return found
            case Query.RANK | Query.RANK_OF_ONE_STEP:
                slots = _zeros(self.capacity if query is Query.RANK else 1)
                return self.compile(queries.rank, layout, _zeros(RANK_QUERY_SIZE), slots)
            case Query.BANDS if arrays.devices > 1:
                return self.compile(queries.in_slots, layout, code, _zeros(arrays.value_steps))
            case Query.BANDS:
                percents = np.zeros(BAND_PERCENTILES, np.float32)
                return self.compile(
                    queries.bands, layout, code, _zeros(arrays.band_steps), percents
                )
            case Query.OUTLIERS:
                return self.compile(queries.extremes, layout, _zeros(2))
            case Query.HEALTH_BITS:
                return self.compile(packing.any_bits, layout.fields["health"], scalar, scalar)
        kind, item = _kind(layout.fields[query]), layout.record[query]
        return [
            program
            for size in (self._gather_sizes(item) if item.itemsize else ())
            for program in self.compile(packing.gather_columns, kind, _zeros(2, size), scalar)
        ]

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        layout = self.layout

        def take(device: int, pairs: np.ndarray) -> Request:
            if channel is None:
                return self.run(packing.gather_rows, layout, pairs, device=device)
            field = layout.fields[channel]
            start = np.int32(field.start)
            return self.run(packing.gather_columns, _kind(field), pairs, start, device=device)

        item = layout.record if channel is None else layout.record[channel]
        return self._gather(steps, envs, item, take)

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        layout = self.resume
        assert layout is not None

        def take(device: int, pairs: np.ndarray) -> Request:
            return self.run(packing.gather_rows, layout, pairs, device=device, resume=True)

        return self._gather(steps, envs, layout.record, take)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        coded = queries.encode(self.layout, measure)
        asked = np.array([*coded, len(steps), measures.REDUCTIONS.index(reduce), highest], np.int32)
        # This case has a smaller program of its own: see `Query.RANK_OF_ONE_STEP`.
        one_step = len(steps) == 1 and reduce == "last"
        slots = self.slots(steps, 1 if one_step else self.capacity)
        rankings = [
            each.then(lambda found: queries.ranked(found[:, :count], steps))
            for each in self._on_each_device(queries.rank, self.layout, asked, slots)
        ]
        return self._split.ranking(rankings, count, highest)

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        coded = np.array(queries.encode(self.layout, measure), np.int32)

        def over_steps(function: RingFunction, size: int, *more: np.ndarray) -> Request:
            """Runs a function on `size` steps at a time. The devices' results are side by side."""
            runs = [
                merged(self._on_each_device(function, self.layout, coded, slots, *more), np.hstack)
                for slots, _ in self._in_groups(steps, size)
            ]
            return merged(runs, lambda found: np.concatenate(found, dtype=float)[: len(steps)])

        with self.lock:
            if self.arrays.devices > 1:
                # Percentiles cannot be merged, so each device gives a number for each env and step.
                values = over_steps(queries.in_slots, self.arrays.value_steps)
                return values.then(lambda found: measures.percentiles(found, np.array(percents)))
            padded = np.pad(np.array(percents, np.float32), (0, -len(percents) % BAND_PERCENTILES))
            columns = [
                over_steps(queries.bands, self.arrays.band_steps, some)
                for some in padded.reshape(-1, BAND_PERCENTILES)
            ]
        return merged(columns, lambda found: np.hstack(found)[:, : len(percents)])

    def health_bits(self) -> Request:
        with self.lock:
            field = self.layout.fields["health"]
            first, count = self.slots(np.array(self.steps.start)), np.int32(len(self.steps))
            found = self._on_each_device(packing.any_bits, field, first, count)
        return merged(found, np.bitwise_or.reduce)

    def outliers(self, steps: range) -> Request:
        asked = np.array([self.slots(np.array(steps.start)), len(steps)], np.int32)
        found = self._on_each_device(queries.extremes, self.layout, asked)
        decoded = functools.partial(outliers.decoded, self.layout)
        return self._split.listed([each.then(decoded) for each in found])

    def sum_up(self, steps: range) -> totals.Totals:
        """Returns the totals of some steps of the ring. It waits for the devices."""
        most, size = self.arrays.total_bins, totals.BIN_STEPS
        bins = range(steps.start // size, steps[-1] // size + 1)
        asked = []
        for index in range(0, len(bins), most):
            group = bins[index : index + most]
            first, stop = group.start * size, group.stop * size
            about = totals.Summing(self.layout, most)
            if not self.arrays.compiles:
                are_whole = steps.start <= first and stop <= steps.stop
                about = totals.Summing(self.layout, len(group), are_whole)
            numbers = [(first - self.zero) % self.capacity, steps.start - first, steps.stop - first]
            asked.append(self._on_each_device(totals.sum_bins, about, np.array(numbers, np.int32)))
        found = [[each.result() for each in group] for group in asked]
        return totals.decoded(self.layout, self.envs_per_device, steps, found)

    def _on_each_device(
        self, function: RingFunction, about: Hashable, *arguments: object
    ) -> list[Request]:
        with self.lock:
            return [self.run(function, about, *arguments, device=each) for each in self.devices]

    def _in_groups(self, steps: np.ndarray, size: int) -> list[tuple[np.ndarray, np.int32]]:
        """Returns the slots of `size` steps at a time, and how many of them are not padding."""
        groups = (steps[start : start + size] for start in range(0, len(steps), size))
        return [(self.slots(group, size), np.int32(len(group))) for group in groups]

    def _gather(
        self,
        steps: np.ndarray,
        envs: np.ndarray,
        item: np.dtype,
        take: Callable[[int, np.ndarray], Request],
    ) -> Request:
        """Gathers `[steps, envs]` of `item`, which is a whole row's type or a channel's.

        `take(device, pairs)` queues the gather of one piece, given its `[2, n]` slots and envs.
        """
        slots = self.slots(steps)

        def from_device(device: int, envs: np.ndarray) -> Request:
            out = np.empty((len(steps), len(envs), *item.shape), item.base)
            if not out.nbytes:
                return completed(out)
            count = len(steps) * len(envs)
            sizes = self._gather_sizes(item)
            size = next((size for size in sizes if count <= size), sizes[-1])
            target = out.reshape(count, -1).view(np.uint8)
            pieces: collections.deque[tuple[int, Request]] = collections.deque()

            def finish(keep: int = 0) -> np.ndarray:
                while len(pieces) > keep:
                    start, piece = pieces.popleft()
                    target[start : start + size] = piece.result()[: count - start].view(np.uint8)
                return out

            for start in range(0, count, size):
                finish(keep=_PIECES_IN_FLIGHT - 1)
                stop = start + size if self.arrays.compiles else min(start + size, count)
                row, column = divmod(np.minimum(np.arange(start, stop), count - 1), len(envs))
                pieces.append((start, take(device, np.array([slots[row], envs[column]], np.int32))))
            return Request(finish, pieces[-1][1].ready)

        with self.lock:
            return self._split.request(envs, from_device)

    def _gather_sizes(self, item: np.dtype) -> tuple[int, ...]:
        """Returns the numbers of items that one gather may have. The last is for bulk reads.

        Before it comes that of a line: one env at every step, or every env at one step.
        """
        envs = self.envs_per_device
        bulk = max(min(_BULK_BYTES // item.itemsize, 1 << 18, self.capacity * envs), 1)
        line = min(max(self.capacity, envs), bulk)
        is_whole_row = bool(item.names)
        return (*_GRID_SIZES, line, bulk) if is_whole_row else (line, bulk)


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int32)


def _kind(field: Field) -> tuple[str, int]:
    """Returns the static argument of `packing.gather_columns`, which many channels share."""
    return field.block, math.prod(field.shape)

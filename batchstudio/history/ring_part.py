"""How rows and answers leave one device's part of a ring."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from batchstudio.history import measures, ring, ring_measures
from batchstudio.history.layout import Layout
from batchstudio.history.ring_measures import BAND_SHARES
from batchstudio.history.store import Origin, Request, Store, at_hand

# A gather compiles once for each size, so requests are padded to one of a few sizes.
GRID_SIZES = (16, 64)
_BULK_BYTES = 8 << 20
# A longer request waits for its first pieces, or the device would hold a second ring.
_PIECES_IN_FLIGHT = 8
_FEW_HITS = 64


class Slotted(Store):
    """A store whose step `k` lies in slot `(k - zero) % capacity`.

    Attributes:
        band_steps: The steps in one call of `ring_measures.bands`.
    """

    zero, band_steps = 0, 16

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

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, shares: Sequence[float]
    ) -> Request:
        coded, size = ring_measures.code(self.layout, measure), self.band_steps
        padded = np.pad(np.array(shares, np.float32), (0, -len(shares) % BAND_SHARES))
        pieces = [
            [
                self._bands(coded, self.slots(steps[start:][:size], size), some)
                for some in padded.reshape(-1, BAND_SHARES)
            ]
            for start in range(0, len(steps), size)
        ]
        return Request(
            lambda: np.block(jax.device_get(pieces))[: len(steps), : len(shares)].astype(float)
        )

    def _bands(self, coded: list[int], slots: np.ndarray, shares: np.ndarray) -> Any:
        raise NotImplementedError


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_ring(function: Callable[..., Any], about: Any, blocks: ring.Blocks, *more: Any) -> Any:
    """The blocks that `pmap` leaves on a device have a first axis of 1."""
    return function(about, {k: b.reshape(b.shape[-3:]) for k, b in blocks.items()}, *more)


def _head(about: tuple[Layout, int], blocks: ring.Blocks, *asked: Any) -> Any:
    return [each[: about[1]] for each in ring_measures.rank(about[0], blocks, *asked)]


class RingPart(Slotted):
    """Its owner holds a lock during each call, and gives it the arrays as they are then.

    Attributes:
        arrays: Returns this device's blocks of the channels, or with True those of `resume`.
    """

    arrays: Callable[[bool], ring.Blocks]

    def run(
        self, function: Callable[..., Any], about: Any, *more: Any, resume: bool = False
    ) -> Any:
        """Queues `function(about, blocks, *more)`, which is compiled once for each `about`."""
        blocks = self.arrays(resume)
        with jax.enable_x64(any(block.dtype.itemsize > 4 for block in blocks.values())):
            return _on_ring(function, about, blocks, *more)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        if channel is None:
            take = functools.partial(self.run, ring.gather_rows, self.layout)
            return self._request(steps, envs, self.layout.record, (), take)
        field = self.layout.fields[channel]
        take = functools.partial(self.run, ring.gather_field, field)
        return self._request(steps, envs, field.dtype, field.shape, take)

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        assert self.resume is not None
        take = functools.partial(self.run, ring.gather_rows, self.resume, resume=True)
        return self._request(steps, envs, self.resume.record, (), take)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        asked = *ring_measures.code(self.layout, measure), len(steps)
        asked = np.array([*asked, measures.REDUCES.index(reduce), highest], np.int32)
        size = min(_FEW_HITS, len(self.env_ids)) if count <= _FEW_HITS else len(self.env_ids)
        slots = self.slots(steps, 1 if (len(steps), reduce) == (1, "last") else self.capacity)
        found = self.run(_head, (self.layout, size), asked, slots)
        return Request(lambda: ring_measures.ranked(found, steps)[:count], found[0].is_ready)

    def _bands(self, coded: list[int], slots: np.ndarray, shares: np.ndarray) -> Any:
        return self.run(ring_measures.bands, self.layout, np.array(coded, np.int32), slots, shares)

    def _request(
        self, steps: np.ndarray, envs: np.ndarray, dtype: np.dtype, shape: Any, take: Any
    ) -> Request:
        out = np.empty((len(steps), len(envs), *shape), dtype)
        if not out.nbytes:
            return at_hand(out)
        count, slots = len(steps) * len(envs), self.slots(steps)
        size = self._gather_size(count, math.prod(shape) * dtype.itemsize, bool(dtype.names))
        target = out.reshape(count, -1).view(np.uint8)

        def gather(start: int) -> jax.Array:
            index = np.minimum(np.arange(start, start + size), count - 1)
            piece = take(np.array([slots[index // len(envs)], envs[index % len(envs)]], np.int32))
            piece.copy_to_host_async()
            return piece

        def finish(keep: int = 0) -> np.ndarray:
            while len(pieces) > keep:
                start, piece = pieces.popleft()
                target[start : start + size] = np.asarray(piece)[: count - start].view(np.uint8)
            return out

        pieces: collections.deque[tuple[int, Any]] = collections.deque()
        for start in range(0, count, size):
            finish(keep=_PIECES_IN_FLIGHT - 1)
            pieces.append((start, gather(start)))
        return Request(finish, pieces[-1][1].is_ready)

    def _gather_size(self, count: int, item_bytes: int, whole: bool) -> int:
        """Returns how many items each gather of a request takes."""
        # One size serves both one env's past and one moment of the batch.
        line = max(self.capacity, len(self.env_ids))
        bulk = max(min(_BULK_BYTES // item_bytes, 1 << 18, self.capacity * len(self.env_ids)), 1)
        small = GRID_SIZES if whole else ()
        return next((size for size in (*small, min(line, bulk)) if count <= size), bulk)

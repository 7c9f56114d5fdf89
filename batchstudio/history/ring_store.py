"""The host's side of the ring: which steps it holds, and how rows leave the device."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from batchstudio.history import ring
from batchstudio.history.layout import Layout
from batchstudio.history.store import Origin, Request, Store

# A gather compiles once for each size, so requests are padded to one of a few sizes.
_GRID_SIZES = (16, 64)
_BULK_BYTES = 8 << 20
# A longer request waits for its first pieces, or the device would hold a second ring.
_PIECES_IN_FLIGHT = 8


class RingStore(Store):
    """The newest `capacity` rows of every env, on the device.

    Attributes:
        blocks: The device's arrays. Whoever donates them holds `lock` until they are replaced.
        resume_blocks: Those of `resume`, which have the same slots.
    """

    def __init__(self, origin: Origin, layout: Layout, blocks: ring.Blocks) -> None:
        """Takes over blocks that hold row 0."""
        block = next(iter(blocks.values()))
        self.capacity, num_envs, _ = block.shape
        (device,) = block.devices()
        super().__init__(origin, layout, np.arange(num_envs), range(1), device.device_kind)
        self.blocks = blocks
        self.resume_blocks: ring.Blocks = {}
        self._gather_resume = jax.jit(lambda *given: ring.gather_rows(self.resume, *given))
        self._gathers: dict[str | None, Callable[..., jax.Array]] = {
            name: jax.jit(functools.partial(ring.gather_field, field))
            for name, field in layout.fields.items()
        }
        self._gathers[None] = jax.jit(functools.partial(ring.gather_rows, layout))
        self._any_health = jax.jit(functools.partial(ring.any_bits, layout.fields["health"]))
        # Compiled now, so that showing another env or step never has to.
        for size in _GRID_SIZES:
            self._gathers[None](blocks, np.zeros((2, size), np.int32))

    @property
    def nbytes(self) -> int:
        return self.capacity * len(self.env_ids) * self.layout.row_bytes

    def advance(self, count: int) -> None:
        """Notes that the blocks will hold `count` more rows."""
        stop = self.steps.stop + count
        self.steps = range(max(self.steps.start, stop - self.capacity), stop)

    def rewind(self, step: int) -> None:
        """Drops the rows after `step`."""
        self.steps = range(self.steps.start, step + 1)
        self.revision += 1

    def restart(self) -> None:
        """Notes that the blocks hold a new row 0."""
        self.steps = range(1)
        self.revision += 1

    def begin_anew(self, origin: Origin) -> None:
        """Drops all rows but the newest, since those that follow are made another way."""
        self.origin, self.steps = origin, self.steps[-1:]
        self.revision += 1

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        field = None if channel is None else self.layout.fields[channel]
        dtype, shape = (self.layout.record, ()) if field is None else (field.dtype, field.shape)
        return self._request(
            steps, envs, dtype, shape, lambda pairs: self._gathers[channel](self.blocks, pairs)
        )

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        assert self.resume is not None
        return self._request(
            steps,
            envs,
            self.resume.record,
            (),
            lambda p: self._gather_resume(self.resume_blocks, p),
        )

    def _request(
        self, steps: np.ndarray, envs: np.ndarray, dtype: np.dtype, shape: Any, take: Any
    ) -> Request:
        out = np.empty((len(steps), len(envs), *shape), dtype)
        if not out.nbytes:
            return Request(lambda: out)

        count = len(steps) * len(envs)
        size = self._gather_size(
            count, math.prod(shape) * dtype.itemsize, not (dtype.names or shape)
        )
        target = out.reshape(count, -1).view(np.uint8)

        def gather(start: int) -> jax.Array:
            index = np.minimum(np.arange(start, start + size), count - 1)
            pairs = [steps[index // len(envs)] % self.capacity, envs[index % len(envs)]]
            piece = take(np.array(pairs, np.int32))
            piece.copy_to_host_async()
            return piece

        def finish(keep: int = 0) -> np.ndarray:
            while len(pieces) > keep:
                start, piece = pieces.popleft()
                target[start : start + size] = np.asarray(piece)[: count - start].view(np.uint8)
            return out

        pieces: collections.deque[tuple[int, Any]] = collections.deque()
        with self.lock:
            for start in range(0, count, size):
                finish(keep=_PIECES_IN_FLIGHT - 1)
                pieces.append((start, gather(start)))
        return Request(finish, pieces[-1][1].is_ready)

    def health_bits(self) -> Request:
        with self.lock:
            bits = self._any_health(self.blocks, self.steps.start % self.capacity, len(self.steps))
        return Request(lambda: np.asarray(bits), bits.is_ready)

    def _gather_size(self, count: int, item_bytes: int, scalar: bool) -> int:
        """Returns how many items each gather of a request takes."""
        # One size serves both one env's past and one moment of the batch.
        line = max(self.capacity, len(self.env_ids))
        bulk = max(min(_BULK_BYTES // item_bytes, 1 << 18, self.capacity * len(self.env_ids)), 1)
        small = () if scalar else _GRID_SIZES
        return next((size for size in (*small, min(line, bulk)) if count <= size), bulk)

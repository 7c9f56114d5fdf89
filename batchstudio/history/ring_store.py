"""The host's side of a ring: which steps it holds, and on which devices."""

import functools
from collections.abc import Sequence

import numpy as np

from batchstudio import errors
from batchstudio.history import measures, ring
from batchstudio.history.joined import JoinedStore, merged
from batchstudio.history.layout import Layout
from batchstudio.history.ring_part import GRID_SIZES, RingPart
from batchstudio.history.store import Origin, Request


class RingStore(JoinedStore):
    """The newest `capacity` rows of every env.

    Attributes:
        blocks: The arrays. Whoever donates them holds `lock` until they are replaced.
        resume_blocks: Those of `resume`, which have the same slots.
    """

    parts: Sequence[RingPart]

    def __init__(
        self,
        origin: Origin,
        layout: Layout,
        blocks: ring.Blocks,
        env_ids: np.ndarray,
        devices: int = 1,
    ) -> None:
        """Takes over blocks that hold row 0. So many devices each have a run of the envs."""
        block = next(iter(blocks.values()))
        self.capacity = block.shape[-3]
        parts = [RingPart(origin, layout, ids, self.capacity) for ids in np.split(env_ids, devices)]
        kind = next(iter(block.devices())).device_kind
        super().__init__(origin, parts, range(1), f"{devices} x {kind}" if devices > 1 else kind)
        for index, part in enumerate(parts):
            part.arrays = functools.partial(self._arrays, index)
        self.blocks = blocks
        self.resume_blocks: ring.Blocks = {}

    def warm(self) -> None:
        """Compiles what a window asks for, so that showing another env or step never has to."""
        for part in self.parts:
            for size in GRID_SIZES:
                part.run(ring.gather_rows, self.layout, np.zeros((2, size), np.int32))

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
        with self.lock:
            return super().request(steps, envs, channel)

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        with self.lock:
            for part in self.parts:
                part.resume = self.resume
            return super().request_resume(steps, envs)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        with self.lock:
            return super().rank(measure, steps, reduce, count, highest)

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, shares: Sequence[float]
    ) -> Request:
        with self.lock:
            return super().bands(measure, steps, shares)

    def health_bits(self) -> Request:
        with self.lock:
            field, first = (
                self.layout.fields["health"],
                self.parts[0].slots(np.array(self.steps.start)),
            )
            found = [part.run(ring.any_bits, field, first, len(self.steps)) for part in self.parts]
        asked = [Request(functools.partial(np.asarray, bits), bits.is_ready) for bits in found]
        return merged(asked, np.bitwise_or.reduce)

    def _arrays(self, index: int, resume: bool) -> ring.Blocks:
        blocks = self.resume_blocks if resume else self.blocks
        if any(block.is_deleted() for block in blocks.values()):
            raise errors.Error(
                "This history's tape has been donated. Call probe.history on the newest tape, "
                "or take a snapshot before the next step."
            )
        if len(self.parts) == 1:
            return blocks
        return {
            dtype: sorted(block.addressable_shards, key=lambda shard: shard.index)[index].data
            for dtype, block in blocks.items()
        }

"""The Python side of a ring: it tracks which steps are in the ring, and on which devices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchstudio.history.joined import JoinedStore
from batchstudio.history.origin import Origin
from batchstudio.history.query import measures
from batchstudio.history.ring import packing
from batchstudio.history.ring.ring_arrays import RingArrays
from batchstudio.history.ring.ring_part import RingPart
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Request, merged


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

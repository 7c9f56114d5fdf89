"""`RolloutStore`, which keeps a rollout's arrays as they are."""

from collections.abc import Mapping

import numpy as np

from batchstudio.history.origin import Origin
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Request, Store, completed


class RolloutStore(Store):
    """Packs rows only when they are asked for, so a part that a rollout lacks takes no memory."""

    rows_immutable = True

    def __init__(self, origin: Origin, channels: Mapping[str, np.ndarray]) -> None:
        """Takes `[steps, envs, ...]` arrays, some of which may be broadcast."""
        steps, envs = channels["qpos"].shape[:2]
        layout = Layout({name: array[0, 0, ...] for name, array in channels.items()})
        super().__init__(origin, layout, np.arange(envs), range(steps), "host")
        self._channels = channels

    @property
    def fixed(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return len(self.steps) * len(self.env_ids) * self.layout.row_bytes

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        where = np.ix_(steps, envs)
        if channel is not None:
            return completed(self._channels[channel][where])
        rows = np.empty((len(steps), len(envs)), self.layout.record)
        for name, array in self._channels.items():
            rows[name] = array[where]
        return completed(rows)

"""`MemoryStore`, which keeps a snapshot or a rollout in CPU memory."""

from collections.abc import Mapping

import numpy as np

from batchstudio.history import region
from batchstudio.history.origin import Origin
from batchstudio.history.schema.row import Layout
from batchstudio.history.store import Request, Store, completed


class MemoryStore(Store):
    """A fixed set of rows in CPU memory."""

    rows_immutable = True

    def __init__(
        self,
        origin: Origin,
        layout: Layout,
        env_ids: np.ndarray,
        first: int,
        rows: np.ndarray | Mapping[str, np.ndarray],
    ) -> None:
        """Takes `[steps, envs]` of `layout.record`, or of each channel, from step `first` on."""
        super().__init__(origin, layout, env_ids, range(first, first + len(rows["qpos"])), "host")
        self._rows = rows
        self._resume_rows = np.empty(0)

    @classmethod
    def of_channels(
        cls, origin: Origin, channels: Mapping[str, np.ndarray], first: int = 0
    ) -> "MemoryStore":
        """Keeps a rollout's `[steps, envs, ...]` arrays as they are, from step `first` on.

        Rows are packed only when they are asked for, so an array that is broadcast takes no memory.
        """
        layout = Layout({name: array[0, 0, ...] for name, array in channels.items()})
        return cls(origin, layout, np.arange(channels["qpos"].shape[1]), first, channels)

    @classmethod
    def copied(cls, source: Store, steps: range, envs: np.ndarray) -> "MemoryStore":
        """Copies consecutive steps of some envs, given as ascending positions, out of `source`."""
        rows = source.request(np.asarray(steps), envs).result()
        copy = cls(source.origin, source.layout, source.env_ids[envs], steps.start, rows)
        if source.resume is not None:
            copy.set_resume(source.resume, source.request_resume(np.asarray(steps), envs).result())
        return copy

    @classmethod
    def starting_at(cls, source: Store, env: int, step: int, max_steps: int) -> "MemoryStore":
        """Copies one env's row at `step`, and up to `max_steps` of the rows that follow it.

        `env` and `step` are as the user gave them, and are checked here.
        """
        with source.one_moment():
            source.refresh()
            step = region.checked_step(source, step)
            steps = range(step, min(step + max_steps + 1, source.steps.stop))
            copy = cls.copied(source, steps, region.positions_of(source, [env]))
        copy.origin = copy.origin.at(steps[-1])
        return copy

    def set_resume(self, layout: Layout, rows: np.ndarray) -> None:
        """Adds the task's own state, as `[steps, envs]` of `layout.record`."""
        self.resume = layout
        self._resume_rows = rows

    def episode(self) -> np.ndarray:
        """Returns the first env's rows, up to and including the last of its first episode."""
        rows = self.request(np.asarray(self.steps), np.zeros(1, int)).result()[:, 0]
        return rows[np.cumsum(begins_episode(rows)) == 1]

    @property
    def fixed(self) -> bool:
        return True

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        where = np.ix_(steps - self.steps.start, envs)
        if channel is not None:
            return completed(self._rows[channel][where])
        if isinstance(self._rows, np.ndarray):
            return completed(self._rows[where])
        rows = np.empty((len(steps), len(envs)), self.layout.record)
        for name, array in self._rows.items():
            rows[name] = array[where]
        return completed(rows)

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return completed(self._resume_rows[np.ix_(steps - self.steps.start, envs)])


def begins_episode(rows: np.ndarray) -> np.ndarray:
    """Returns whether each of one env's consecutive rows is the first of its episode among them."""
    # A trainer can reset an env that is not done, and C MuJoCo resets one that has diverged. If it
    # does so in every step, the time stays just above 0.
    before, time = rows["time"][:-1], rows["time"][1:]
    was_reset = (time < before) | ((time == before) & (time > 0) & (time < 1))
    return np.append(True, rows["done"][:-1] | (np.diff(rows["episode_step"]) < 0) | was_reset)

"""`Excerpt`: the few rows from which meanings are fitted."""

import math
from collections.abc import Collection

import numpy as np

from batchstudio.history.memory_store import begins_episode
from batchstudio.history.schema import channels, state
from batchstudio.history.store import Store

_MAX_STEPS = 128
_MAX_ROWS = 1536


class Excerpt:
    """The newest steps of a few typical envs. Its arrays begin with `[steps, envs]`.

    Attributes:
        origin: What produced the rows.
        steps: Their steps.
        envs: Their envs, by the indices in the whole batch.
        is_sound: Whether a row's state is finite, and is the result of a step.
        age: How many rows before a row are sound and of its episode, with no gap.
    """

    def __init__(self, store: Store) -> None:
        with store.one_moment():
            self.origin, self.steps = store.origin, np.asarray(store.steps[-_MAX_STEPS:], int)
            typical = store.typical
            count = min(_MAX_ROWS // max(len(self.steps), 1), len(typical))
            positions = typical[np.arange(count) * len(typical) // count]
            request = store.request(self.steps, positions)
        self.envs = store.env_ids[positions]
        self._rows = rows = request.result()
        self.is_sound = (rows["health"] & state.DIVERGED == 0) & (rows["episode_step"] > 0)
        self.is_sound &= np.isfinite(self["qpos"]).all(axis=2)
        self.is_sound &= np.isfinite(self["qvel"]).all(axis=2)
        begins = np.stack([begins_episode(each) for each in rows.T], axis=1)
        if channels.STATE_WAS_SET in self:
            begins |= self[channels.STATE_WAS_SET].any(axis=2)
        begins |= ~earlier(self.is_sound, 1)
        index = np.arange(len(rows))[:, None]
        self.age = index - np.maximum.accumulate(np.where(begins, index, 0), axis=0)

    @property
    def names(self) -> Collection[str]:
        """The names of the channels."""
        return self._rows.dtype.names or ()

    def __contains__(self, channel: str) -> bool:
        return channel in self.names

    def __getitem__(self, channel: str) -> np.ndarray:
        """Returns a channel as `[steps, envs, numbers]` floats. An infinity becomes NaN."""
        values = self._rows[channel].astype(float)
        values = np.where(np.abs(values) < 1e30, values, np.nan)
        return values.reshape(*self._rows.shape, math.prod(values.shape[2:]))

    def component_names(self, channel: str) -> list[str]:
        """Returns the task's or the model's name for each number of a channel."""
        return self.origin.component_names(channel, self._rows.dtype[channel].shape)


def earlier(values: np.ndarray, lag: int) -> np.ndarray:
    """Returns what each row had `lag` steps before. The first rows, which lack that, get row 0."""
    return values[np.maximum(np.arange(len(values)) - lag, 0)]


def centred(values: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Returns the used rows of `[steps, envs, n]` as `[rows, n]`, less the mean of their env."""
    kept = np.where(is_used[..., None], values, 0)
    means = kept.sum(axis=0) / np.maximum(is_used.sum(axis=0), 1)[:, None]
    return (kept - means)[is_used]

"""`Excerpt`: the few rows from which meanings are fitted."""

import math
from collections.abc import Collection

import numpy as np

from batchstudio.analysis import numerics
from batchstudio.history.inferred_names import ENOUGH_ROWS
from batchstudio.history.memory_store import begins_episode
from batchstudio.history.schema import channels, state
from batchstudio.history.store import Query, Store

_USUAL_STEPS = 96
_MAX_BYTES = 64 << 20
# A row whose action or velocity is so many times the usual would decide every regression alone.
_WILD = 50


class Excerpt:
    """The newest steps of a few typical envs. Its arrays begin with `[steps, envs]`.

    Attributes:
        origin: What produced the rows.
        steps: Their steps.
        envs: Their envs, by the indices in the whole batch.
        is_sound: Whether a row is the result of a step, is finite, and has not run away.
        age: How many rows before a row are sound and of its episode, with no gap.
    """

    def __init__(self, store: Store) -> None:
        """Reads the rows. The store must have at least one."""
        store.warm(Query.ROWS)
        limit = max(min(ENOUGH_ROWS, _MAX_BYTES // store.layout.row_bytes), 1)
        with store.one_moment():
            at_hand = store.at_hand
            length = min(max(_USUAL_STEPS, limit // len(at_hand)), limit)
            self.origin, self.steps = store.origin, np.asarray(store.steps[-length:], int)
            count = min(limit // len(self.steps), len(at_hand))
            positions = at_hand[np.arange(count) * len(at_hand) // count]
            request = store.request(self.steps, positions)
        self.envs = store.env_ids[positions]
        self._rows = rows = request.result()
        self.is_sound = (rows["health"] & state.DIVERGED == 0) & (rows["episode_step"] > 0)
        for name in {"qpos", "qvel", "action"}.intersection(self.names):
            size = np.abs(self[name]).max(axis=2, initial=0)
            usual = np.median(np.nan_to_num(size))
            self.is_sound &= size <= _WILD * max(usual, 2)
        begins = np.stack([begins_episode(each) for each in rows.T], axis=1)
        if channels.STATE_WAS_SET in self:
            begins |= self[channels.STATE_WAS_SET].any(axis=2)
        begins |= ~earlier(self.is_sound, 1)
        begins[0] = True
        self.age = numerics.run_lengths(~begins)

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

    def shape_of(self, channel: str) -> tuple[int, ...]:
        return self._rows.dtype[channel].shape

    def given_names(self, channel: str) -> list[str]:
        """Returns the task's or the model's name for each number of a channel."""
        return self.origin.given_names(channel, self.shape_of(channel))

    def reach(self, most: int) -> int:
        """Returns the longest lag, up to `most`, for which half of the sound rows have room."""
        ages = self.age[self.is_sound]
        return min(int(np.median(ages)), most) if len(ages) else 0


def earlier(values: np.ndarray, lag: int) -> np.ndarray:
    """Returns what each row had `lag` steps before. Rows that lack that get the nearest."""
    return values[np.clip(np.arange(len(values)) - lag, 0, len(values) - 1)]

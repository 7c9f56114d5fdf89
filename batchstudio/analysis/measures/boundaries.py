"""Finds where a history's episodes begin and end, and why they end."""

from typing import NamedTuple

import numpy as np

from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.measures.overlaps import Poses
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import channels, state

# An untrained hopper or inverted pendulum lasts for 0.16 s, and for 6 steps.
_AT_ONCE_SECONDS, _AT_ONCE_STEPS = 0.1, 5


class Boundaries(NamedTuple):
    """The episodes of a history. Each array is `[steps, envs]`.

    Attributes:
        age: The row's step within its episode.
        done: Whether it is its episode's last.
        truncated: Whether that has run out of steps.
        failed: Whether the task has ended it, with no success and no bad number.
        begins: Whether it is its episode's first.
        is_sound: Whether its state can be computed with.
        is_broken: Whether its state has diverged, or C MuJoCo has reset it for that reason.
        is_continued: `[steps - 1, envs]`, whether the physics alone has led from it to the next.
    """

    age: np.ndarray
    done: np.ndarray
    truncated: np.ndarray
    failed: np.ndarray
    begins: np.ndarray
    is_sound: np.ndarray
    is_broken: np.ndarray
    is_continued: np.ndarray

    def lengths(self) -> np.ndarray:
        """Returns the length of each row's episode, or infinity if it has not ended."""
        count = len(self.done)
        ends = np.where(self.done, np.arange(count)[:, None], count)
        last = np.minimum.accumulate(ends[::-1])[::-1]
        ages = np.vstack([self.age, np.full(self.age.shape[1], np.inf)])
        return np.take_along_axis(ages, last, axis=0)


@once_per_history
def of(history: BaseHistory) -> Boundaries:
    age, health = history.read("episode_step"), history.read("health")
    done, truncated = history.read("done") != 0, history.read("truncated") != 0
    failed = done & ~truncated & (health & state.BAD_NUMBER == 0)
    for name in channels.success_flags(history.store.layout.record):
        failed &= history.read(name) != 1
    # A simulation has a row 0, which is the start itself.
    begins = age <= 1
    begins[1:] &= (age[:-1] != 0) | done[:-1]
    is_sound = health & state.DIVERGED == 0
    is_broken = ~is_sound | (health & int(state.Health.RESET_BY_MUJOCO) != 0)
    is_continued = is_sound[1:] & is_sound[:-1] & ~done[:-1]
    if channels.STATE_WAS_SET in history.channels:
        is_continued &= history.read(channels.STATE_WAS_SET)[1:] == 0
    return Boundaries(age, done, truncated, failed, begins, is_sound, is_broken, is_continued)


def at_once(dt: float) -> int:
    """Returns the most steps that an episode has if it ends before the policy can matter."""
    steps = int(_AT_ONCE_SECONDS / dt + 1e-6)
    return max(min(steps, _AT_ONCE_STEPS), steps // 2, 2)


def has_exact_starts(history: BaseHistory) -> bool:
    return channels.RESET_QPOS in history.channels


def starts(history: BaseHistory) -> Poses:
    """Returns the pose in which each episode began, with its first row in the history.

    Unless the rows have `reset_qpos`, that is the pose of the episode's first row.
    """
    ends = of(history)
    begins, is_exact = ends.begins.copy(), has_exact_starts(history)
    qpos = history.read(channels.RESET_QPOS if is_exact else "qpos")
    if is_exact:
        # The channel is 0 in an episode whose beginning the recorder has not seen.
        begins[0] |= qpos[0].any(axis=1)
    begins &= ends.is_sound & (np.abs(qpos) <= state.LIMIT).all(axis=2)
    rows, columns = np.nonzero(begins)
    return Poses(rows, columns, qpos[begins].astype(float))


def commonest_reason(history: BaseHistory, among: np.ndarray) -> tuple[str, str, np.ndarray]:
    """Returns the reason that has ended most of some episodes, its channel and its rows."""
    names = [n for n in channels.ending_channels(history.channels) if 0 not in history.channels[n]]
    reasons = channels.endings_by_reason({name: history.read(name) for name in names})
    (reason, channel), where = max(reasons.items(), key=lambda each: (each[1] & among).sum())
    return reason, channel, where & among

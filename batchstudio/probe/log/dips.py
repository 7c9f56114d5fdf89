"""Finds the dips of the mean reward and of the episodes' length, in the batch's totals by step."""

import collections
import dataclasses
import math

import numpy as np

from batchstudio.history.ring import totals
from batchstudio.history.ring.totals import Columns
from batchstudio.history.runs import entries
from batchstudio.history.runs.entries import Changes, Dip
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.probe.log.levels import Fall, Level

_SAMPLE_STEPS = 8
# A dip's start is looked for this far back, and it is compared with some steps before that.
_LOOK_BACK_STEPS, _COMPARED_STEPS = 512, 256
_KEPT_STEPS = 3 * _LOOK_BACK_STEPS
# The episodes' length is the mean of the last episodes, as many as there are envs or this many.
_MIN_EPISODES = 32
_MIN_STANDARD_ERRORS = 6.0
# One signal's dip so soon after the other's is the same event.
_SAME_EVENT_STEPS = 128


@dataclasses.dataclass
class _Signal:
    """A signal, its column in the totals, and the first and last step of its newest dip."""

    name: str
    column: int
    level: Level = dataclasses.field(default_factory=Level)
    began: float = -math.inf
    ended: float = -math.inf
    is_in_dip: bool = False
    is_reported: bool = False


class DipFinder:
    """Takes each step's totals over the envs. Its dips have no tags, clip or env yet."""

    def __init__(self, columns: Columns, num_envs: int) -> None:
        self._columns = columns
        self._num_envs = num_envs
        self._reward = _Signal(entries.REWARD, columns.curves.get("reward", -1))
        self._length = _Signal(entries.EPISODE_LENGTH, columns.curves[totals.EPISODE_LENGTH])
        self._steps = np.zeros(0, np.int64)
        self._totals = np.zeros((0, 2, columns.squared_length + 1))
        self._unsampled = 0
        # For recent samples: how many episodes have ended, their lengths' sum and that of squares.
        self._episodes = collections.deque[np.ndarray]()
        self._episode_sums = np.zeros(3)

    def restart(self) -> None:
        """Says that all envs have been reset."""
        self._reward.level.restart()

    def add(self, steps: range, by_step: np.ndarray) -> list[Dip]:
        """Returns the dips that have begun or ended in some new steps."""
        self._steps = np.concatenate([self._steps[-_KEPT_STEPS:], steps])
        self._totals = np.concatenate([self._totals[-_KEPT_STEPS:], by_step])
        self._unsampled += len(steps)
        found = []
        while self._unsampled >= _SAMPLE_STEPS:
            self._unsampled -= _SAMPLE_STEPS
            stop = len(self._steps) - self._unsampled
            sample = self._totals[stop - _SAMPLE_STEPS : stop].sum(axis=0)
            for signal, other, fall in (
                (self._reward, self._length, self._sample_reward(sample)),
                (self._length, self._reward, self._sample_length(sample)),
            ):
                if fall is not None and fall.is_dip:
                    found += self._follow(signal, other, fall, stop)
        return found

    def _sample_reward(self, sample: np.ndarray) -> Fall | None:
        if sample[0, self._columns.curves["truncated"]] >= self._num_envs / 2:
            self.restart()
        total, count = sample[:, self._reward.column]
        if self._reward.column < 0 or not count or not math.isfinite(total):
            return None
        return self._reward.level.add(float(total / count))

    def _sample_length(self, sample: np.ndarray) -> Fall | None:
        total, count = sample[:, self._length.column]
        wanted = max(self._num_envs, _MIN_EPISODES)
        if count:
            self._episodes.append(np.array([count, total, sample[0, self._columns.squared_length]]))
            self._episode_sums += self._episodes[-1]
            while self._episode_sums[0] - self._episodes[0][0] >= wanted:
                self._episode_sums -= self._episodes.popleft()
        count, total, squares = self._episode_sums.tolist()
        if count < wanted:
            return None
        mean = total / count
        standard_error = math.sqrt(max(squares / count - mean**2, 0) / count)
        return self._length.level.add(mean, _MIN_STANDARD_ERRORS * standard_error)

    def _follow(self, signal: _Signal, other: _Signal, fall: Fall, stop: int) -> list[Dip]:
        """Returns the dip if it is new or over. `stop` is the end of the rows that are sampled."""
        is_new, signal.is_in_dip = not signal.is_in_dip, not fall.is_over
        if not (is_new or fall.is_over):
            return []
        total, count = self._totals[:stop, :, signal.column].T
        shortfall = fall.middle * count - total
        if is_new:
            # The dip began where the shortfall from there until now is greatest.
            since_level = (fall.earliest + len(fall.values)) * _SAMPLE_STEPS
            look_back = min(_LOOK_BACK_STEPS, since_level, self._steps[stop - 1] - signal.ended)
            backwards = np.cumsum(shortfall[: -int(look_back) - 1 : -1])
            signal.began = int(self._steps[stop - 1 - np.argmax(backwards)])
            signal.is_reported = abs(signal.began - other.began) > _SAME_EVENT_STEPS
        first = int(np.searchsorted(self._steps, signal.began))
        # The newest sample may belong to the next fall.
        own = shortfall[first : max(stop - fall.falls_again * _SAMPLE_STEPS, first + 1)]
        last = first + int(np.argmax(np.cumsum(own)))
        signal.ended = int(self._steps[last])
        return [self._described(signal, fall, first, last)] if signal.is_reported else []

    def _described(self, signal: _Signal, fall: Fall, first: int, last: int) -> Dip:
        stretches = self._totals[:first][-_COMPARED_STEPS:], self._totals[first : last + 1]
        before, during = (totals.means(each.sum(axis=0)) for each in stretches)

        def changes(columns: dict[str, int], scale: float) -> Changes:
            pairs = {name: scale * np.array([before[i], during[i]]) for name, i in columns.items()}
            return {n: p.tolist() for n, p in pairs.items() if np.isfinite(p).all() and p.any()}

        curves = self._columns.curves
        terms = {
            n.removeprefix(REWARD_TERMS): curves[n] for n in curves if n.startswith(REWARD_TERMS)
        }
        return Dip(
            step=int(self._steps[first]),
            last=int(self._steps[last]),
            noticed=0,
            tags={},
            signal=signal.name,
            level=fall.level,
            value=float(during[signal.column]),
            has_recovered=fall.has_recovered,
            env=0,
            terms=changes(terms, 1),
            reasons=changes(self._columns.reasons, 1000),
        )

"""Finds the dips of the mean reward and of the episodes' length, in the batch's totals by step.

`DipFinder` averages some steps into one sample. A `_Level` follows one signal's samples, and tells
a dip from noise and from what is usual.
"""

import collections
import dataclasses
import math
import statistics
from typing import NamedTuple

import numpy as np

from batchstudio.history import run_folder
from batchstudio.history.ring import queries
from batchstudio.history.ring.queries import TotalColumns
from batchstudio.history.run_folder import Changes, Dip
from batchstudio.history.schema.channels import REWARD_TERMS

_SAMPLE_STEPS = 8
# A dip's start is looked for this far back, and it is compared with some steps before that.
_LOOK_BACK_STEPS, _COMPARED_STEPS = 512, 256
_KEPT_STEPS = 3 * _LOOK_BACK_STEPS
# The episodes' length is the mean of the last episodes, as many as there are envs or this many.
_MIN_EPISODES = 32
_MIN_STANDARD_ERRORS = 6.0
# One signal's dip so soon after the other's is the same event.
_SAME_EVENT_STEPS = 128

# The lengths from here on count samples.
_SMOOTHING = 16
_NOISE_WINDOW = 64
_LEVEL_WINDOW = 512
_MAX_FALL_LENGTH = 64
_USUAL_WINDOW = 1024
_SETTLING = 8
# A sample is compared with those of the last episode that are this near to its own phase.
_PHASE_TOLERANCE = 8
_MAX_EPISODE_LENGTH = 4096

_MIN_DROP = 0.2
_MIN_DEVIATIONS = 6.0
# After this many falls within `_USUAL_WINDOW`, a dip must be deeper than they were, by a factor.
_USUAL_FALLS = 3
_UNUSUAL_FACTOR = 1.5
# It is a dip too if it lasts this many times as long as they did.
_UNUSUAL_LENGTH_FACTOR = 4


@dataclasses.dataclass
class _Fall:
    """A stretch in which the signal is well below its level.

    Attributes:
        level: The level before it.
        drop: How far below the level the signal had to be.
        dip_below: The value below which the fall is a dip.
        dip_after: The number of samples after which it is a dip at any depth.
        earliest: How many samples before its first one the signal was last near its level.
        values: The samples so far.
        new_lows: Those of them that are well below the same phase of the last episode.
    """

    level: float
    drop: float
    dip_below: float
    dip_after: float
    earliest: int
    values: list[float] = dataclasses.field(default_factory=list)
    new_lows: list[float] = dataclasses.field(default_factory=list)

    @property
    def middle(self) -> float:
        """The value that divides the steps of the fall from those around it."""
        return self.level - self.drop / 2

    @property
    def is_dip(self) -> bool:
        lowest = min(self.new_lows, default=np.inf)
        return lowest < self.dip_below or len(self.new_lows) > self.dip_after

    @property
    def has_recovered(self) -> bool:
        return self.values[-1] > self.middle

    @property
    def falls_again(self) -> bool:
        """Whether the signal had come to rest, and has now dropped as far again."""
        *rest, newest = self.values[-_SMOOTHING - 1 :]
        is_flat = len(rest) == _SMOOTHING and max(rest) - min(rest) < self.drop
        return is_flat and statistics.median(rest) - newest > self.drop

    @property
    def is_over(self) -> bool:
        return self.has_recovered or self.falls_again or len(self.values) >= _MAX_FALL_LENGTH


class _Median(NamedTuple):
    """A moving median, with the `least_drop` and the number of its last sample."""

    value: float
    least_drop: float
    at: int


class _EarlierFall(NamedTuple):
    """A fall that was over at the sample `at`."""

    at: int
    depth: float
    length: int


class _Level:
    """Takes the samples of a signal. Its level is the highest of its recent moving medians."""

    def __init__(self) -> None:
        self._count = 0
        self._fall: _Fall | None = None
        # These two leave out the samples of falls.
        self._recent = collections.deque[float](maxlen=_NOISE_WINDOW)
        self._medians = collections.deque[_Median](maxlen=_LEVEL_WINDOW)
        self._earlier_falls = collections.deque[_EarlierFall](maxlen=2 * _USUAL_FALLS)
        # The samples since most envs began an episode at once, and since the time before that.
        self._episode: list[float] = []
        self._last_episode: list[float] = []

    def restart(self) -> None:
        """Says that most envs begin an episode at once, so that the signal may fall as it did."""
        if len(self._episode) > _SETTLING:
            # An episode that was cut short leaves the later phases of the one before it.
            self._last_episode[: len(self._episode)] = self._episode
            self._episode = []

    def add(self, value: float, least_drop: float = 0.0) -> _Fall | None:
        """Takes a sample, and returns the fall that it belongs to, if any.

        `least_drop` is how far the sample could be off by chance, where the caller knows that.
        """
        self._count += 1
        if len(self._episode) < _MAX_EPISODE_LENGTH:
            self._episode.append(value)
        # In the first samples of a run, the robots are still settling.
        if self._count <= _SETTLING:
            return None
        fall = self._fall = self._fall or self._new_fall(value)
        if fall is None:
            self._remember(value, least_drop)
            return None
        fall.values.append(value)
        if value < self._low_of_last_episode() - fall.drop:
            fall.new_lows.append(value)
        if fall.is_over:
            self._fall = None
            depth = fall.level - min(fall.values)
            self._earlier_falls.append(_EarlierFall(self._count, depth, len(fall.values)))
            if not fall.has_recovered:
                # The signal has a new level.
                self._recent.clear()
                self._medians.clear()
                for each in fall.values[-_SMOOTHING - 1 : -1]:
                    self._remember(each, least_drop)
        return fall

    def _low_of_last_episode(self) -> float:
        """Returns how low the signal was at this phase, or infinity if it never got this far."""
        phase = len(self._episode)
        if phase > len(self._last_episode) or phase == _MAX_EPISODE_LENGTH:
            return np.inf
        return min(self._last_episode[max(phase - _PHASE_TOLERANCE, 0) : phase + _PHASE_TOLERANCE])

    def _remember(self, value: float, least_drop: float) -> None:
        self._recent.append(value)
        if len(self._recent) >= _SMOOTHING:
            median = statistics.median(list(self._recent)[-_SMOOTHING:])
            self._medians.append(_Median(median, least_drop, self._count))

    def _new_fall(self, value: float) -> _Fall | None:
        if not self._medians:
            return None
        level, least_drop, _ = max(self._medians)
        drop = max(_MIN_DROP * abs(level), least_drop)
        if level - value > drop:
            drop = max(drop, _MIN_DEVIATIONS * self._noise())
        if level - value <= drop:
            return None
        dip_below, dip_after = level - drop, np.inf
        earlier = [each for each in self._earlier_falls if each.at > self._count - _USUAL_WINDOW]
        if len(earlier) >= _USUAL_FALLS:
            _, depth, length = np.median(earlier, axis=0).tolist()
            dip_below = level - max(drop, _UNUSUAL_FACTOR * depth)
            dip_after = _UNUSUAL_LENGTH_FACTOR * length
        held = max(each.at for each in self._medians if each.value >= level - drop / 2)
        return _Fall(level, drop, dip_below, dip_after, self._count - held + _SMOOTHING // 2)

    def _noise(self) -> float:
        """Returns the typical deviation from a line through a short stretch of the samples."""
        values = np.array(self._recent)
        stretches = np.lib.stride_tricks.sliding_window_view(values, _SMOOTHING)[::4].T
        _, squares, *_ = np.polyfit(np.arange(_SMOOTHING), stretches, 1, full=True)
        return float(np.sqrt(np.median(squares) / (_SMOOTHING - 2)))


@dataclasses.dataclass
class _Signal:
    """A signal, its column in the totals, and the first and last step of its newest dip."""

    name: str
    column: int
    level: _Level = dataclasses.field(default_factory=_Level)
    began: float = -math.inf
    ended: float = -math.inf
    is_in_dip: bool = False
    is_reported: bool = False


class DipFinder:
    """Takes each step's totals over the envs. Its dips have no tags, clip or env yet."""

    def __init__(self, columns: TotalColumns, num_envs: int) -> None:
        self._columns = columns
        self._num_envs = num_envs
        self._reward = _Signal(run_folder.REWARD, columns.curves.get("reward", -1))
        self._length = _Signal(run_folder.EPISODE_LENGTH, columns.curves[queries.EPISODE_LENGTH])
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

    def _sample_reward(self, sample: np.ndarray) -> _Fall | None:
        if sample[0, self._columns.curves["truncated"]] >= self._num_envs / 2:
            self.restart()
        total, count = sample[:, self._reward.column]
        if self._reward.column < 0 or not count or not math.isfinite(total):
            return None
        return self._reward.level.add(float(total / count))

    def _sample_length(self, sample: np.ndarray) -> _Fall | None:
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

    def _follow(self, signal: _Signal, other: _Signal, fall: _Fall, stop: int) -> list[Dip]:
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

    def _described(self, signal: _Signal, fall: _Fall, first: int, last: int) -> Dip:
        stretches = self._totals[:first][-_COMPARED_STEPS:], self._totals[first : last + 1]
        before, during = (queries.means(each.sum(axis=0)) for each in stretches)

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

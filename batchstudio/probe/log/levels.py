"""Follows the level of one signal, and tells a dip from noise and from what is usual."""

import collections
import dataclasses
import statistics
from typing import NamedTuple

import numpy as np

# All lengths here count samples.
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
class Fall:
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


class Level:
    """Takes the samples of a signal. Its level is the highest of its recent moving medians."""

    def __init__(self) -> None:
        self._count = 0
        self._fall: Fall | None = None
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

    def add(self, value: float, least_drop: float = 0.0) -> Fall | None:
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

    def _new_fall(self, value: float) -> Fall | None:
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
        return Fall(level, drop, dip_below, dip_after, self._count - held + _SMOOTHING // 2)

    def _noise(self) -> float:
        """Returns the typical deviation from a line through a short stretch of the samples."""
        values = np.array(self._recent)
        stretches = np.lib.stride_tricks.sliding_window_view(values, _SMOOTHING)[::4].T
        _, squares, *_ = np.polyfit(np.arange(_SMOOTHING), stretches, 1, full=True)
        return float(np.sqrt(np.median(squares) / (_SMOOTHING - 2)))

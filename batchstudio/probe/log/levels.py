"""Follows the level of one signal, and tells a dip from noise and from what is usual."""

import collections
import dataclasses
import statistics

import numpy as np

# All lengths here count samples.
_SMOOTHING = 16
_NOISE_WINDOW = 64
_LEVEL_WINDOW = 512
_MAX_FALL_LENGTH = 64
_USUAL_WINDOW = 1024
_AFTER_RESTART = 8

_MIN_DROP = 0.2
_MIN_DEVIATIONS = 6.0
# After this many falls within `_USUAL_WINDOW`, a dip must be deeper than they were, by a factor.
_USUAL_FALLS = 3
_UNUSUAL_FACTOR = 1.5


@dataclasses.dataclass
class Fall:
    """A stretch in which the signal is well below its level.

    Attributes:
        level: The level before it.
        drop: How far below the level the signal had to be.
        dip_below: The value below which the fall is a dip.
        values: The samples so far.
    """

    level: float
    drop: float
    dip_below: float
    values: list[float] = dataclasses.field(default_factory=list)

    @property
    def middle(self) -> float:
        """The value that divides the steps of the fall from those around it."""
        return self.level - self.drop / 2

    @property
    def is_dip(self) -> bool:
        return min(self.values) < self.dip_below

    @property
    def has_recovered(self) -> bool:
        return self.values[-1] > self.middle

    @property
    def is_over(self) -> bool:
        return self.has_recovered or len(self.values) >= _MAX_FALL_LENGTH


class Level:
    """Takes the samples of a signal. Its level is the highest of its recent moving medians."""

    def __init__(self) -> None:
        self._count = 0
        self._fall: Fall | None = None
        # These two leave out the samples of falls. Each median is kept with its `least_drop`.
        self._recent = collections.deque[float](maxlen=_NOISE_WINDOW)
        self._medians = collections.deque[tuple[float, float]](maxlen=_LEVEL_WINDOW)
        # The last sample and the depth of each recent fall.
        self._earlier_falls = collections.deque[tuple[int, float]](maxlen=2 * _USUAL_FALLS)
        self._restarted_at = 0
        self._low_after_restart = self._low_after_last_restart = np.inf

    def restart(self) -> None:
        """Says that most envs begin an episode at once, so that the signal may fall as it did."""
        if self._count > self._restarted_at + _AFTER_RESTART:
            self._restarted_at = self._count
            self._low_after_last_restart, self._low_after_restart = self._low_after_restart, np.inf

    def add(self, value: float, least_drop: float = 0.0) -> Fall | None:
        """Takes a sample, and returns the fall that it belongs to, if any.

        `least_drop` is how far the sample could be off by chance, where the caller knows that.
        """
        self._count += 1
        if self._is_after_restart:
            self._low_after_restart = min(self._low_after_restart, value)
        # In the first samples of a run, the robots are still settling.
        if self._count <= _AFTER_RESTART:
            return None
        fall = self._fall = self._fall or self._new_fall(value)
        if fall is None:
            self._remember(value, least_drop)
            return None
        fall.values.append(value)
        if fall.is_over:
            self._fall = None
            self._earlier_falls.append((self._count, fall.level - min(fall.values)))
            if not fall.has_recovered:
                # The signal has a new level.
                self._recent.clear()
                self._medians.clear()
                for each in fall.values[-_SMOOTHING:]:
                    self._remember(each, least_drop)
        return fall

    @property
    def _is_after_restart(self) -> bool:
        return self._count <= self._restarted_at + _AFTER_RESTART

    def _remember(self, value: float, least_drop: float) -> None:
        self._recent.append(value)
        if len(self._recent) >= _SMOOTHING:
            self._medians.append((statistics.median(list(self._recent)[-_SMOOTHING:]), least_drop))

    def _new_fall(self, value: float) -> Fall | None:
        if not self._medians:
            return None
        level, least_drop = max(self._medians)
        drop = max(_MIN_DROP * abs(level), least_drop)
        if level - value > drop:
            drop = max(drop, _MIN_DEVIATIONS * self._noise())
        if level - value <= drop:
            return None
        depths = [depth for at, depth in self._earlier_falls if at > self._count - _USUAL_WINDOW]
        usual = statistics.median(depths) if len(depths) >= _USUAL_FALLS else 0.0
        dip_below = level - max(drop, _UNUSUAL_FACTOR * usual)
        if self._is_after_restart:
            dip_below = min(dip_below, self._low_after_last_restart - drop)
        return Fall(level, drop, dip_below)

    def _noise(self) -> float:
        """Returns the typical deviation from a line through a short stretch of the samples."""
        values = np.array(self._recent)
        stretches = np.lib.stride_tricks.sliding_window_view(values, _SMOOTHING)[::4].T
        _, squares, *_ = np.polyfit(np.arange(_SMOOTHING), stretches, 1, full=True)
        return float(np.sqrt(np.median(squares) / (_SMOOTHING - 2)))

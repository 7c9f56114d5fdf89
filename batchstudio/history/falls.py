"""Finds where a noisy curve falls clearly below its level: at once or slowly, briefly or for good.

It has the whole curve, so it measures the noise on both sides of a fall. All lengths count bins.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# An abrupt fall is measured in means of these lengths, against the median of the bins before them.
_WIDTHS = (1, 2, 4, 8, 16)
_LEVEL_BINS, _MIN_LEVEL_BINS = 32, 16
# Its noise is measured this far to both sides, and the larger result counts.
_NEAR_BINS, _FAR_BINS = 128, 1024
# If so many falls within `_FAR_BINS` are at least this share as deep, they are the task's nature.
_USUAL_COUNT, _USUAL_SHARE = 7, 0.6

# A lasting fall is measured in blocks of this length, and of its doublings.
_BLOCK_BINS = 32
_MIN_BLOCKS, _LEVEL_BLOCKS, _NOISE_BLOCKS = 6, 32, 24
# Training wanders for hundreds of steps, which blocks show only if they are this far apart.
_NOISE_LAG_BINS = 256

_DEVIATIONS = 6.0
_DEVIATIONS_PER_MEDIAN = 1.48


@dataclasses.dataclass(frozen=True)
class Curve:
    """A curve in which lower is worse.

    Attributes:
        values: `[bins]`, all finite.
        least: Given levels and their bins, returns the least fall from each that matters.
        chance: Given the same, returns the deviation that one bin has at least.
    """

    values: np.ndarray
    least: Callable[[Any, Any], Any]
    chance: Callable[[float, int], float] = lambda _level, _bin: 0.0


class Fall(NamedTuple):
    """A stretch of a curve.

    Attributes:
        first: The bin in which it began.
        low: The bins from the one in which it reached its depth, over which `value` is taken.
        last: The last bin in which it was at least half as deep.
        level: The curve's value before it.
        value: The curve's value at its depth.
        has_recovered: Whether the curve came back above half its depth.
    """

    first: int
    low: range
    last: int
    level: float
    value: float
    has_recovered: bool

    @property
    def drop(self) -> float:
        return self.level - self.value

    @property
    def descent(self) -> int:
        return self.low.start - self.first


class _Candidate(NamedTuple):
    """Some bins that are significantly below a level."""

    bins: range
    level: float


def found_in(curve: Curve, is_real: Callable[[Fall], bool]) -> list[Fall]:
    """Returns each fall once, in their order. `is_real` may know another reason for one."""
    found: list[Fall] = []
    if len(curve.values) <= _MIN_LEVEL_BINS:
        return found
    for candidate in (*_abrupt(curve), *_lasting(curve)):
        fall = _measured(curve, candidate)
        if fall.drop >= curve.least(fall.level, fall.first) and is_real(fall):
            found = _merged(found, fall)
    return sorted(found, key=lambda fall: fall.first)


def _abrupt(curve: Curve) -> Iterator[_Candidate]:
    values = curve.values
    before = np.pad(values, (_LEVEL_BINS, 0), "symmetric")[:-1]
    levels = np.median(sliding_window_view(before, _LEVEL_BINS), axis=1)
    levels[:_LEVEL_BINS] = [
        np.median(values[: max(n, 1)]) for n in range(len(levels[:_LEVEL_BINS]))
    ]
    least = curve.least(levels, np.arange(len(values)))
    least[:_MIN_LEVEL_BINS] = np.inf
    for width in _WIDTHS:
        means = sliding_window_view(values, width).mean(axis=1)
        drops = levels[: len(means)] - means
        for run in _runs(drops >= least[: len(means)]):
            at = run.start + int(drops[run].argmax())
            near, far = (drops[max(at - n, 0) : at + n] for n in (_NEAR_BINS, _FAR_BINS))
            noise = max(_deviation(near), curve.chance(levels[at], at) / width**0.5)
            if drops[at] < _DEVIATIONS * noise or drops[at] < _DEVIATIONS * _deviation(far):
                continue
            alike = np.flatnonzero(far >= _USUAL_SHARE * drops[at])
            if 1 + np.count_nonzero(np.diff(alike) > _MIN_LEVEL_BINS) < _USUAL_COUNT:
                yield _Candidate(range(at, at + width), levels[run.start])


def _lasting(curve: Curve) -> Iterator[_Candidate]:
    """Yields the longest first, so that a slow decline is seen whole before any part of it."""
    count = len(curve.values)
    doublings = (count // _MIN_BLOCKS // _BLOCK_BINS).bit_length()
    for width in (_BLOCK_BINS << each for each in reversed(range(doublings))):
        blocks = _block_means(curve.values, width)
        starts = count % width + width * np.arange(len(blocks))
        held = np.median(sliding_window_view(blocks, 3), axis=1)
        earlier = np.pad(held, (_LEVEL_BLOCKS + 2, 0), constant_values=blocks.min())
        levels = sliding_window_view(earlier, _LEVEL_BLOCKS).max(axis=1)[: len(blocks)]
        drops = levels - blocks
        for run in _runs(drops >= curve.least(levels, starts)):
            at = run.start + int(drops[run].argmax())
            start = int(starts[at])
            chance = curve.chance(levels[at], start) / width**0.5
            noise = max(_wandering(curve.values, start, width), chance)
            if drops[at] >= _DEVIATIONS * noise:
                # The highest level is high partly by chance, so it is averaged with those near it.
                recent = blocks[max(at - _LEVEL_BLOCKS - 2, 0) : at]
                level = np.median(recent[recent >= levels[at] - min(4 * noise, drops[at] / 3)])
                yield _Candidate(range(start, start + width), level)


def _wandering(values: np.ndarray, at: int, width: int) -> float:
    """Returns the deviation of the means of `width` bins from the curve's trend, around a bin."""
    reach = max(2 * _NOISE_BLOCKS * width, _FAR_BINS)
    around = values[max(at - reach, 0) : at + reach]
    width = min(width, len(around) // _NOISE_BLOCKS)
    blocks = _block_means(around, width)
    lag = max(min(_NOISE_LAG_BINS // width, len(blocks) // 12), 1)
    bends = blocks[lag:-lag] - (blocks[: -2 * lag] + blocks[2 * lag :]) / 2
    return _deviation(bends) / 1.5**0.5


def _measured(curve: Curve, candidate: _Candidate) -> Fall:
    """Follows a fall down to its depth, back to its start and on to its end."""
    values, (bins, level) = curve.values, candidate
    width, value = len(bins), float(values[bins].mean())
    patience, least = max(width, 4), curve.least(level, bins.start)

    def reached(share: float) -> int:
        """Returns the bin from which the curve was this share of the way down."""
        below = level - share * (level - value) - values[bins.stop - 1 :: -1]
        return bins.stop - max(_while_positive(below, (level - value) / 4 * patience, width), 1)

    while bins.stop < len(values):
        following = range(bins.stop, min(2 * bins.stop - reached(0.5) + 2, len(values)))
        lower = float(np.median(values[following]))
        if value - lower < least / 3:
            break
        bins, value = following, lower
    early, half, late = map(reached, (0.25, 0.5, 0.75))
    # A straight descent takes twice as long from its start to its middle as over a quarter of it.
    quarter = max(min(half - early, late - half), 0)
    first, bottom = max(half - 2 * quarter, 0), min(half + 2 * quarter, bins.stop - 1)
    below = (level + value) / 2 - values[bottom:]
    stop = bottom + max(
        _while_positive(below, (level - value) / 2 * patience, bins.stop - bottom), 1
    )
    low = range(bottom, min(stop, max(bins.stop, bottom + _LEVEL_BINS)))
    has_recovered = below[stop - bottom :].sum() < 0 or len(values) - stop > patience
    value = float(np.median(values[low]) if len(low) > 2 else values[low].min())
    return Fall(first, low, stop - 1, float(level), value, bool(has_recovered))


def _while_positive(values: np.ndarray, tolerance: float, at_least: int) -> int:
    """Returns for how many bins some noisy values are positive. That is where their sum peaks.

    It looks no further once the sum has lost `tolerance`, but at `at_least` bins.
    """
    sums = np.cumsum(np.append(0, values))
    has_lost = np.maximum.accumulate(sums) - sums > tolerance
    has_lost[: at_least + 1] = False
    return int(sums[: has_lost.argmax() if has_lost.any() else None].argmax())


def _merged(known: list[Fall], new: Fall) -> list[Fall]:
    """Returns the falls with a new one, unless that is another view of one that is known."""
    reach = max(new.descent // 2, 2)
    during = [
        old
        for old in known
        if new.first - reach <= old.low.start + max(old.descent, 2) and old.first < new.low.stop
    ]
    lasting = [old for old in during if old.last >= new.low.start]
    # A brief fall, or a small step, in the course of a slow decline is a matter of its own.
    apart = [old for old in during if 4 * (old.last - old.first) < new.descent]
    if not lasting and len(apart) == len(during):
        return [*known, new]
    is_part = all(old.descent * 4 >= new.descent for old in lasting)
    if lasting and is_part and sum(old.drop for old in lasting) < 0.6 * new.drop:
        return [*(old for old in known if old not in lasting), new]
    return known


def _block_means(values: np.ndarray, width: int) -> np.ndarray:
    """Returns the means of whole blocks, of which the last ends with the curve."""
    return values[len(values) % width :].reshape(-1, width).mean(axis=1)


def _deviation(values: np.ndarray) -> float:
    """Returns a standard deviation that a few falls among the values do not raise."""
    return _DEVIATIONS_PER_MEDIAN * float(np.median(np.abs(values - np.median(values))))


def _runs(is_set: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]

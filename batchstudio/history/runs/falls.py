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
_USUAL_COUNT, _USUAL_SHARE = 7, 0.45
# Severe falls are that only if they come at equal distances, or if there are this many.
_USUAL_SEVERE_COUNT = 24

# A lasting fall is measured in blocks of this length and its doublings. A short curve halves it.
_BLOCK_BINS = 32
_MIN_BLOCKS, _LEVEL_BLOCKS, _NOISE_BLOCKS = 6, 32, 24
# Training wanders for hundreds of steps, which blocks show only if they are this far apart.
_NOISE_LAG_BINS = 256

# A descent is gradual from the first length on. From the second, a line is fitted to its blocks.
_GRADUAL_BINS, _FITTED_BINS, _FITTED_BLOCKS = 4, 32, 48

# A fall must be so many deviations deep, and a recovery so many above half of its depth.
_DEVIATIONS, _RECOVERY = 6.0, 3.0
_DEVIATIONS_PER_MEDIAN = 1.48


@dataclasses.dataclass(frozen=True)
class Curve:
    """A curve in which lower is worse.

    Attributes:
        values: `[bins]`, all finite.
        least: Given levels and their bins, returns the least fall from each that matters.
        chance: Given a level, a value below it, and the bins over which that is the mean, returns
            the deviation that this mean has at least.
        severe: A fall is severe if it is this many times the least.
    """

    values: np.ndarray
    least: Callable[[Any, Any], Any]
    chance: Callable[[Any, Any, range], float]
    severe: float = np.inf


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
    drop: float


def found_in(curve: Curve, is_real: Callable[[Fall], bool]) -> list[Fall]:
    """Returns each fall once, in their order. `is_real` may know another reason for one."""
    found: list[Fall] = []
    if len(curve.values) <= _MIN_LEVEL_BINS:
        return found
    # The width that fits a fall best goes first, since a narrow one is misled by the noise in it.
    abrupt = sorted(_abrupt(curve), key=lambda each: -each.drop * len(each.bins) ** 0.5)
    for candidate in (*abrupt, *_lasting(curve)):
        fall = _measured(curve, candidate)
        size = fall.drop / curve.least(fall.level, fall.first)
        if (
            size >= 1
            and not _is_ordinary(curve.values, fall, size >= curve.severe)
            and is_real(fall)
        ):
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
        for stretch in stretches(drops >= least[: len(means)]):
            at = stretch.start + int(drops[stretch].argmax())
            near, far = (_around(drops, at, reach) for reach in (_NEAR_BINS, _FAR_BINS))
            recent = values[max(stretch.start - _LEVEL_BINS, 0) : stretch.start]
            bins = range(at, at + width)
            white = max(roughness(recent) / width**0.5, curve.chance(levels[at], means[at], bins))
            if drops[at] < _DEVIATIONS * max(white, _deviation(near)):
                continue
            if drops[at] < _DEVIATIONS * _deviation(far) * _growth(values, stretch.start):
                continue
            is_severe = drops[at] >= curve.severe * least[at]
            if not _is_usual(far >= _USUAL_SHARE * drops[at], _MIN_LEVEL_BINS, is_severe):
                yield _Candidate(bins, float(levels[stretch.start]), drops[at])


def _lasting(curve: Curve) -> Iterator[_Candidate]:
    """Yields the longest first, so that a slow decline is seen whole before any part of it."""
    count = len(curve.values)
    shortest = _BLOCK_BINS if count >= _MIN_BLOCKS * _BLOCK_BINS else _BLOCK_BINS // 2
    doublings = (count // _MIN_BLOCKS // shortest).bit_length()
    for width in (shortest << each for each in reversed(range(doublings))):
        blocks = _block_means(curve.values, width)
        starts = count % width + width * np.arange(len(blocks))
        held = np.median(sliding_window_view(blocks, 3), axis=1)
        earlier = np.pad(held, (_LEVEL_BLOCKS + 2, 0), constant_values=blocks.min())
        levels = sliding_window_view(earlier, _LEVEL_BLOCKS).max(axis=1)[: len(blocks)]
        drops = levels - blocks
        for stretch in stretches(drops >= curve.least(levels, starts)):
            at = stretch.start + int(drops[stretch].argmax())
            start = int(starts[at])
            bins = range(start, start + width)
            chance = curve.chance(levels[at], blocks[at], bins)
            growth = _growth(curve.values, int(starts[stretch.start]))
            noise = max(_wandering(curve.values, start, width) * growth, chance)
            if drops[at] >= _DEVIATIONS * noise:
                # The highest level is high partly by chance, so it is averaged with those near it.
                recent = blocks[max(at - _LEVEL_BLOCKS - 2, 0) : at]
                level = np.median(recent[recent >= levels[at] - min(4 * noise, drops[at] / 3)])
                yield _Candidate(bins, level, drops[at])


def _wandering(values: np.ndarray, at: int, width: int) -> float:
    """Returns the deviation of the means of `width` bins from the curve's trend, around a bin."""
    around = _around(values, at, max(2 * _NOISE_BLOCKS * width, _FAR_BINS))
    width = min(width, len(around) // _NOISE_BLOCKS)
    blocks = _block_means(around, width)
    lag = max(min(_NOISE_LAG_BINS // width, len(blocks) // 12), 1)
    bends = blocks[lag:-lag] - (blocks[: -2 * lag] + blocks[2 * lag :]) / 2
    return _deviation(bends) / 1.5**0.5


def _measured(curve: Curve, candidate: _Candidate) -> Fall:
    """Follows a fall down to its depth, back to its start and on to its end."""
    values, (bins, level, _) = curve.values, candidate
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
    if late - early >= _FITTED_BINS:
        first = min(_start_of_line(values, max(2 * early - late, 0), bins.stop), half)
    below = (level + value) / 2 - values[bottom:]
    stop = bottom + max(
        _while_positive(below, (level - value) / 2 * patience, bins.stop - bottom), 1
    )
    low = range(bottom, min(stop, max(bins.stop, bottom + _LEVEL_BINS)))
    # Chance alone may lift a noisy curve for a while, above all at its end.
    rest = range(stop, len(values))
    has_recovered = any(
        values[bins].mean() - (level + value) / 2 > _RECOVERY * curve.chance(level, value, bins)
        for bins in (rest[:patience], rest)
        if bins
    )
    # The first and the last bin may be only partly in the fall.
    value = float(values[low[1:-1]].mean() if len(low) > 2 else values[low].min())
    return Fall(first, low, stop - 1, float(level), value, bool(has_recovered))


def _start_of_line(values: np.ndarray, start: int, stop: int) -> int:
    """Fits a level, a straight descent and a second level to some bins. Returns where it begins."""
    width = max((stop - start) // _FITTED_BLOCKS, 1)
    blocks = _block_means(values[start:stop], width)
    begins, ends = np.triu_indices(len(blocks), 1)
    shapes = ((np.arange(len(blocks))[:, None] - begins) / (ends - begins)).clip(0, 1)
    shapes -= shapes.mean(axis=0)
    best = np.argmin(blocks @ shapes / np.linalg.norm(shapes, axis=0))
    # The step is taken a little late, so that the descent has surely begun there.
    return stop - width * (len(blocks) - int(begins[best]) - 2)


def _is_ordinary(values: np.ndarray, fall: Fall, is_severe: bool) -> bool:
    """Returns whether a fall is only the end of a brief rise, or one of many that are alike."""
    length, middle = fall.last + 1 - fall.first, fall.level - fall.drop / 2
    held = np.count_nonzero(values[: fall.first + fall.descent][-_FAR_BINS:] > middle)
    if held < min(_LEVEL_BINS, length / 4, fall.first / 2):
        return True
    width = max(length // 2, 1)
    around = _around(values, fall.first, max(_FAR_BINS, 2 * _USUAL_COUNT * length))
    sums = np.cumsum(np.append(0, around - middle))
    is_low = sums[width:] < sums[:-width]
    return fall.has_recovered and _is_usual(is_low, max(width, _MIN_LEVEL_BINS), is_severe)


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
    for old in known:
        is_inside = old.has_recovered and old.first <= new.first <= old.last
        if is_inside and new.drop < old.drop / 2:
            return known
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
    # The steepest parts of a long descent are found first.
    is_whole = len(lasting) > 1 or sum(old.drop for old in lasting) < 0.6 * new.drop
    if lasting and is_whole and all(old.descent >= _GRADUAL_BINS for old in lasting):
        return [*(old for old in known if old not in lasting), new]
    return known


def _around(values: np.ndarray, at: int, reach: int) -> np.ndarray:
    """Returns the values within reach of a bin. Near an end, it takes more from the other side."""
    start = max(min(at - reach, len(values) - 2 * reach), 0)
    return values[start : start + 2 * reach]


def _is_usual(is_set: np.ndarray, gap: int, is_severe: bool) -> bool:
    """Returns whether something keeps happening. It is the same time until it has had a gap."""
    bins = np.flatnonzero(is_set)
    starts = bins[np.diff(bins, prepend=-np.inf) > gap]
    if len(starts) < _USUAL_COUNT:
        return False
    is_regular = np.median(np.abs(np.diff(starts, 2))) <= 2
    return bool(not is_severe or is_regular or len(starts) >= _USUAL_SEVERE_COUNT)


def _block_means(values: np.ndarray, width: int) -> np.ndarray:
    """Returns the means of whole blocks, of which the last ends with the curve."""
    return values[len(values) % width :].reshape(-1, width).mean(axis=1)


def _deviation(values: np.ndarray) -> float:
    """Returns a standard deviation that a few falls among the values do not raise."""
    return _DEVIATIONS_PER_MEDIAN * float(np.median(np.abs(values - np.median(values))))


def _growth(values: np.ndarray, at: int) -> float:
    """Returns how much noisier than usual a curve is just before a bin, as a cost is while high."""
    recent = np.abs(np.diff(values[:at][-2 * _LEVEL_BINS :]))
    # A sparse reward that has collapsed has no noise, which must not make the rest look noisy.
    around = np.trim_zeros(np.abs(np.diff(_around(values, at, _FAR_BINS))), "b")
    usual = np.median(around) if len(around) else 0
    return max(float(np.median(recent) / usual), 1) if usual else 1


def roughness(values: np.ndarray) -> float:
    """Returns the deviation that a curve would have if each bin's noise were its own."""
    return 0.89 * float(np.abs(np.diff(values)).mean())


def stretches(is_set: np.ndarray) -> list[slice]:
    """Returns the stretches in which some flags are set."""
    edges = np.flatnonzero(np.diff(is_set, prepend=False, append=False)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]

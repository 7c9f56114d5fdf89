"""Judges a run's fine curves with hindsight, and says where it did clearly worse than before.

`falls` tells a fall from noise. This file adds the rules of training: what size of fall matters,
that a fresh start looks worse for a while, and that envs which restart together make a curve follow
their episodes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.runs import falls, fine_curves, run_folder
from batchstudio.history.runs.falls import Curve, Fall
from batchstudio.history.runs.fine_curves import BATCH, BEGUN, FAILED, REASONS, TAIL, FineCurves
from batchstudio.history.runs.run_folder import Dip
from batchstudio.history.runs.run_parts import Part
from batchstudio.history.schema.channels import REWARD_TERMS

MIN_EPISODES = 8
"""A fall must be seen in this many episodes, and so must the level before it.

In a batch of fewer envs, a shorter one is only the course of an episode, or its luck.
"""

# The batch's reward must fall by this share of its level, and of the spread between its envs.
_LEVEL_SHARE = 0.15
# It must also lose this share of what it has gained. That counts where its level is near 0.
_GAIN_SHARE = 0.07
# A fall of this many times as much is severe.
_SEVERE_FACTOR = 2.5
# The low tail must fall by this many times as much, and by this share of that spread.
_TAIL_FACTOR, _TAIL_SPREAD_SHARE = 2.0, 0.75
# Failures must add this share to the episodes that end, and must strike this share of the envs.
_ENDINGS_SHARE, _FAILED_ENVS_SHARE, _MIN_FAILURES = 0.5, 0.1, 12
_LONGEST_EPISODE_STEPS = 2000
_REASON_DEVIATIONS = 3.0

# These count bins. After a start, the envs take half an episode to settle, within these bounds.
_SETTLING_BINS = 8, 64
_SMOOTHING_BINS = 128
_COMPARED_BINS = 32
# A few envs stumble together for a moment by chance.
_MIN_TAIL_BINS = 3
_SAME_EVENT_BINS = 16
_MAX_EPISODE_BINS = 1024
# A restart is of this share of the envs, and of this many times as many as is usual in a bin.
_RESTART_SHARE, _RESTART_FACTOR = 0.08, 3.0


def found_in(fine: FineCurves, parts: Sequence[Part]) -> list[Dip]:
    """Returns a run's dips, without their tags and clips. Two models are never compared."""
    starts = [0, *(part.first_step for part in parts if part.has_other_model), np.inf]
    found = []
    for start, stop in itertools.pairwise(starts):
        own = fine.between(start, stop - 1)
        if len(own.steps) > _SETTLING_BINS[0]:
            found += _Judge(own, [part.first_step for part in parts]).dips()
    return found


class _Judge:
    """Finds the dips in the curves of one model."""

    def __init__(self, fine: FineCurves, part_starts: Sequence[int]) -> None:
        self._fine = fine
        self._count = len(fine.steps)
        self._starts = sorted({0, *np.searchsorted(fine.steps, part_starts)} - {self._count})
        self._batch, self._tail, self._failed, self._begun = (
            fine_curves.filled(fine.curves.get(name, np.zeros(self._count)))
            for name in (BATCH, TAIL, FAILED, BEGUN)
        )
        self._episodes = _Episodes(self._restarts(), self._starts, self._count)
        self._spread = _smoothed(self._batch - self._tail)
        self._endings = np.maximum(_smoothed(self._begun, np.mean), 1 / _LONGEST_EPISODE_STEPS)
        self._first_reward = np.median(self._batch[: max(_COMPARED_BINS, self._count // 50)])

    def dips(self) -> list[Dip]:
        """Returns one dip for each event, of the first of the signals that shows it."""
        found: list[tuple[Fall, Dip]] = []
        of_batch, of_tail = (
            functools.partial(_scatter, each) for each in (self._batch, self._tail)
        )
        for signal, curve in (
            (run_folder.REWARD, Curve(self._batch, self._least_of_batch, of_batch, _SEVERE_FACTOR)),
            (run_folder.FAILURES, Curve(-self._failed, self._least_of_failures, self._by_chance)),
            (run_folder.LOW_TAIL, Curve(self._tail, self._least_of_tail, of_tail)),
        ):
            known = [fall for fall, _ in found]
            raw = self._settled(curve.values)
            even = dataclasses.replace(curve, values=self._episodes.without_course(raw))
            for fall in falls.found_in(even, functools.partial(self._is_real, signal, raw, even)):
                if not any(_are_one_event(fall, other) for other in known):
                    found.append((fall, self._described(signal, even.values, fall)))
        return sorted((dip for _, dip in found), key=lambda dip: dip.step)

    def _least_of_batch(self, level: Any, at: Any) -> Any:
        scale = np.maximum(np.abs(level), self._spread[at])
        least = np.maximum(_LEVEL_SHARE * scale, _GAIN_SHARE * (level - self._first_reward))
        return np.maximum(least, np.finfo("f").eps)

    def _least_of_tail(self, level: Any, at: Any) -> Any:
        of_batch = self._least_of_batch(level + self._spread[at], at)
        return np.maximum(_TAIL_FACTOR * of_batch, _TAIL_SPREAD_SHARE * self._spread[at])

    def _least_of_failures(self, level: Any, at: Any) -> Any:
        return _ENDINGS_SHARE * np.maximum(-level, self._endings[at])

    def _by_chance(self, level: float, value: float, bins: range) -> float:
        """Returns the deviation of the rate of failures that are independent of each other."""
        rows = self._fine.envs[bins.start] * BIN_STEPS * len(bins)
        # A count's deviation is its square root. Between two counts, it is the mean of their roots.
        counts = np.maximum(-np.array([level, value]) * rows, 1)
        return float(np.sqrt(counts).mean() / rows)

    def _is_real(self, signal: str, raw: np.ndarray, curve: Curve, fall: Fall) -> bool:
        envs = self._fine.envs[fall.first]
        begun = self._begun[1 : fall.first].sum(), self._begun[fall.first : fall.last + 1].sum()
        if envs * (1 + BIN_STEPS * min(begun)) < MIN_EPISODES:
            return False
        least = curve.least(fall.level, fall.first)
        if not self._episodes.is_new(raw, fall, least, signal != run_folder.LOW_TAIL):
            return False
        # Robots that begin in a good pose lose it gradually.
        if fall.descent > 2 and fall.first < _COMPARED_BINS and fall.low.start < _SMOOTHING_BINS:
            return False
        if signal == run_folder.REWARD:
            return True
        if signal == run_folder.LOW_TAIL and fall.last - fall.first < _MIN_TAIL_BINS:
            return False
        if signal == run_folder.FAILURES:
            steps = (fall.last + 1 - fall.first) * BIN_STEPS
            if fall.drop * steps < max(_FAILED_ENVS_SHARE, _MIN_FAILURES / envs):
                return False
        # A policy that learns to move fails more, and its envs differ more, while the batch gains.
        before, during = self._before_and_during(self._batch, fall)
        return during - before < self._least_of_batch(before, fall.first) / 2

    def _restarts(self) -> np.ndarray:
        """Returns the bins in which many envs begin an episode at once, but not by a mishap."""
        begun, failed = self._begun * BIN_STEPS, self._failed * BIN_STEPS
        least = np.maximum(_RESTART_SHARE, 4 / self._fine.envs)
        is_many = begun > np.maximum(least, _RESTART_FACTOR * _smoothed(begun))
        bursts = (each for each in falls.stretches(is_many) if each.stop - each.start <= 2)
        bins = np.array([each.start for each in bursts], int)
        is_mishap = failed[bins] + failed[np.maximum(bins - 1, 0)] > begun[bins] / 2
        # A loop that does not flag its time limit has failures at equal distances.
        is_even = np.abs(np.diff(bins, 2)) <= 1
        is_regular = np.convolve(is_even, np.ones(3)) > 0 if len(bins) > 2 else False
        return np.setdiff1d(bins[~is_mishap | is_regular], self._starts)

    def _settled(self, values: np.ndarray) -> np.ndarray:
        """Returns a curve whose bins after each start have the value of those that follow."""
        settled = values.copy()
        for start, stop in itertools.pairwise([*self._starts, self._count]):
            rate = self._begun[start + 1 : stop][:_SMOOTHING_BINS].sum() / _SMOOTHING_BINS
            length = int(np.clip(0.5 / BIN_STEPS / rate if rate else 0, *_SETTLING_BINS))
            following = values[start + length : stop][:_SAME_EVENT_BINS]
            if len(following) < _SETTLING_BINS[0]:
                settled[start:stop] = settled[max(start - 1, 0)]
            elif not self._episodes.has_restart(start, stop):
                settled[start : start + length] = np.median(following)
        return settled

    def _before_and_during(self, values: np.ndarray, fall: Fall) -> tuple[float, float]:
        before = values[: fall.first - 1][-max(_COMPARED_BINS, fall.descent // 4) :]
        # The first and the last bin may be only partly in the fall.
        during = values[fall.low[1:-1] or fall.low]
        return float(np.median(before) if len(before) else values[0]), float(during.mean())

    def _described(self, signal: str, values: np.ndarray, fall: Fall) -> Dip:
        steps = self._fine.steps

        def share(index: int) -> float:
            """Returns how much of a bin is in the fall."""
            is_known = 0 <= index < self._count
            return float(np.clip((fall.level - values[index]) / fall.drop, 0, 1)) if is_known else 0

        first, last = int(steps[fall.first]), int(steps[fall.last]) + BIN_STEPS - 1
        if not fall.descent and fall.last > fall.first:
            first += round(BIN_STEPS * (1 - share(fall.first) - share(fall.first - 1)))
            last -= round(BIN_STEPS * (1 - share(fall.last) - share(fall.last + 1)))
        unit = -1000 if signal == run_folder.FAILURES else 1
        return Dip(
            step=first,
            last=last,
            noticed=None,
            tags={},
            signal=signal,
            level=unit * fall.level + 0,
            value=unit * fall.value,
            has_recovered=fall.has_recovered,
            env=None,
            terms=dict(self._changes(REWARD_TERMS, 1, fall)),
            reasons=dict(self._changes(REASONS, 1000, fall)),
            descent=int(steps[fall.low.start] - steps[fall.first]),
        )

    def _changes(self, prefix: str, unit: float, fall: Fall) -> Iterator[tuple[str, list[float]]]:
        """Yields the entries of `BeforeAndDuring` for the curves whose names begin in some way."""
        compared = max(_COMPARED_BINS, fall.descent // 4)
        for name, values in self._fine.curves.items():
            if name.startswith(prefix):
                known = fine_curves.filled(values) * unit
                before = known[: max(fall.first - 1, 1)][-compared:].mean()
                during = known[fall.low[1:-1] or fall.low].mean()
                # Episodes end a little more or less often by chance.
                rows = self._fine.envs[fall.first] * len(fall.low) * BIN_STEPS / unit
                chance = _REASON_DEVIATIONS * np.sqrt(before / rows) if prefix == REASONS else 0
                if abs(during - before) > chance:
                    yield name.removeprefix(prefix), [float(before), float(during)]


class _Episodes:
    """The episodes of a batch whose envs restart together. Other batches have none."""

    def __init__(self, restarts: np.ndarray, starts: Sequence[int], count: int) -> None:
        self._restarts = restarts
        edges = np.union1d(restarts, starts) if len(restarts) else np.zeros(1, int)
        lengths = np.diff(edges, append=count)
        longest = min(lengths.max(), 2 * int(np.median(lengths)) + 2, _MAX_EPISODE_BINS)
        phases = np.arange(longest if len(restarts) else 0)
        self._edges = edges
        # The bin of each episode and phase, or -1 where the episode had ended.
        self._bins = np.where(phases < lengths[:, None], edges[:, None] + phases, -1)

    def has_restart(self, start: int, stop: int) -> bool:
        return bool(((self._restarts > start) & (self._restarts < stop)).any())

    def without_course(self, values: np.ndarray) -> np.ndarray:
        """Returns a curve less what the episodes around it do at the same phase."""
        if not self._bins.size:
            return values
        table = np.ma.masked_array(values[self._bins], self._bins < 0)
        is_whole = table.count(axis=1) >= np.median(table.count(axis=1)) / 2
        courses = table - np.ma.median(table, axis=1, keepdims=True)
        courses[~is_whole] = np.ma.masked
        padded = np.ma.concatenate(
            [np.ma.masked_all((2, table.shape[1])), courses, np.ma.masked_all((2, table.shape[1]))]
        )
        others = np.ma.stack([padded[k : k + len(table)] for k in (0, 1, 3, 4)])
        usual = np.ma.median(others, axis=0).filled(0)
        even = values.copy()
        even[self._bins[self._bins >= 0]] -= usual[self._bins >= 0]
        return even

    def is_new(self, values: np.ndarray, fall: Fall, least: float, is_of_all: bool) -> bool:
        """Returns whether a fall is more than the course of an episode, which learning changes.

        What a few envs do varies more between episodes than what all do.
        """
        if not self._bins.size:
            return True
        # A restart may come at any step of its bin.
        if fall.last - fall.first < 2 and (np.abs(self._edges - fall.first) <= 1).any():
            return False
        drops = [self._drop_since(values, fall, n) for n in range(1 if is_of_all else 3)]
        if (known := [each for each in drops if each is not None]) and min(known) >= least * 0.75:
            return True
        # It may be no lower than the last episode was, if the policy has learnt much since.
        phase = fall.first - self._edges[self._edges <= fall.first + 1 + fall.descent].max()
        if phase < _SAME_EVENT_BINS or (known and not is_of_all):
            return False
        drop = np.median(values[: fall.first][-_SAME_EVENT_BINS:]) - np.median(values[fall.low])
        return drop >= least and abs(drop - fall.drop) < fall.drop / 3

    def _drop_since(self, values: np.ndarray, fall: Fall, skipped: int) -> float | None:
        """Returns how far a fall is below the same phase of an episode before it, if there is one.

        It skips so many episodes, from the last one back.
        """
        low = np.asarray(fall.low)
        phases = low - self._edges[np.searchsorted(self._edges, low, "right") - 1]
        own = np.searchsorted(self._edges, fall.first + 1, "right") - 1
        earlier = np.where(phases < fall.first - self._edges[own], own, own - 1) - skipped
        is_known = (earlier >= 0) & (phases < self._bins.shape[1])
        bins = self._bins[earlier[is_known], phases[is_known]]
        now, bins = values[low[is_known]][bins >= 0], bins[bins >= 0]
        then = [values[(bins + shift).clip(0, len(values) - 1)] for shift in (-1, 0, 1)]
        return float(np.mean(np.min(then, axis=0) - now)) if len(bins) else None


def _scatter(values: np.ndarray, _level: float, _value: float, bins: range) -> float:
    """Returns the deviation of a mean over some bins, by the curve as it was recorded before them.

    The curve that is judged has no noise where it was levelled after a start.
    """
    return falls.roughness(values[: bins.start][-_COMPARED_BINS:]) / len(bins) ** 0.5


def _are_one_event(first: Fall, second: Fall) -> bool:
    """Returns whether the falls of two signals began together, as far as their descents tell."""
    earlier, later = sorted((first, second), key=lambda fall: fall.first)
    is_brief = 4 * (later.last - later.first) < earlier.descent
    reach = earlier.low.start + max(_SAME_EVENT_BINS, earlier.descent, later.descent)
    overlap = min(first.last, second.last) - later.first
    is_alike = 2 * overlap > max(first.last, second.last) - earlier.first
    return (later.first <= reach and not is_brief) or (is_alike and earlier.has_recovered)


def _smoothed(values: np.ndarray, average: Any = np.median) -> np.ndarray:
    """Returns the average of the `_SMOOTHING_BINS` before each bin, or of the first that many."""
    width, stride = min(_SMOOTHING_BINS, len(values)), _SAME_EVENT_BINS
    averages = average(sliding_window_view(values, width)[::stride], axis=1)
    return averages[np.maximum(np.arange(len(values)) - width, 0) // stride]

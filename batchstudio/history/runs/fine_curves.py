"""A run's fine curves, which have a value for every bin of a few steps.

The probe computes them from each env's reward, and a reader joins those of all ranks and parts.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_folder import Point
from batchstudio.history.runs.run_parts import Part

BATCH, TAIL, LOWEST = "reward", "reward/tail", "reward/lowest"
"""The reward of the batch without its outliers, of its low tail, and of its lowest env."""

FAILED, BEGUN = "episodes/failed", "episodes/begun"
"""How many episodes have failed and have begun, in each step of one env."""

REASONS = "episodes/ended/"
"""The start of the names of the same for each reason for which episodes end."""

_BINS = "bins"
# The shares of the envs, from the lowest reward up, that `BATCH` and `TAIL` are the means of.
_BATCH_SHARES, _TAIL_SHARES = (0.02, 0.995), (0.02, 0.08)
_MIN_TRIMMED_ENVS = 4
# A rank that is missing is taken to differ from the others as it did in this many bins before.
_OFFSET_BINS = 64


@dataclasses.dataclass(frozen=True)
class FineCurves:
    """The fine curves of a whole run.

    Attributes:
        steps: `[bins]`, the first step of each bin. There are gaps where steps were not recorded.
        envs: `[bins]`, how many envs each has.
        curves: `[bins]` by name: those above, and the mean of each term of the reward. A value that
            is not known is NaN.
    """

    steps: np.ndarray
    envs: np.ndarray
    curves: Mapping[str, np.ndarray]

    def between(self, first_step: int, last_step: float) -> "FineCurves":
        own = (self.steps + BIN_STEPS > first_step) & (self.steps <= last_step)
        curves = {name: values[own] for name, values in self.curves.items()}
        return FineCurves(self.steps[own], self.envs[own], curves)


def of_rewards(rewards: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `BATCH`, `TAIL` and `LOWEST` for `[bins, envs]` rewards. Only finite ones count."""
    found = np.full((3, len(rewards)), np.nan)
    counts = np.isfinite(rewards).sum(axis=1)
    for index, (ordered, count) in enumerate(zip(np.sort(rewards), counts, strict=True)):
        if count:
            batch, tail = (_band(ordered[:count], *each) for each in (_BATCH_SHARES, _TAIL_SHARES))
            found[:, index] = batch, tail, ordered[0]
    return dict(zip((BATCH, TAIL, LOWEST), found, strict=True))


def filled(values: np.ndarray) -> np.ndarray:
    """Returns a curve whose NaNs are interpolated. If it has no other values, they are 0."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) in (0, len(values)):
        return values if len(known) else np.zeros_like(values)
    return np.interp(np.arange(len(values)), known, values[known])


def for_point(
    step: int, reads: Sequence[tuple[np.ndarray, Mapping[str, np.ndarray]]]
) -> dict[str, str]:
    """Returns `Point.fine`, given the steps and the curves of the bins of each read."""
    whole = _in_sequence([FineCurves(steps, steps, curves) for steps, curves in reads])
    steps, curves = whole.steps, whole.curves
    # A reason that is left out had no episodes.
    kept = {n: v for n, v in curves.items() if v.any() or not n.startswith(REASONS)}
    kept = {name: values for name, values in kept.items() if np.isfinite(values).any()}
    kept[_BINS] = step // BIN_STEPS - steps // BIN_STEPS
    return {name: run_folder.packed(values) for name, values in kept.items()}


def of_parts(parts: Sequence[Part]) -> FineCurves:
    """Joins the ranks of each part, and the parts. Those of format 1 have no fine curves."""
    return _in_sequence(
        [
            _of_ranks([_in_sequence(list(map(_of_point, own))) for own in part.points.values()])
            for part in parts
        ]
    )


def _band(ordered: np.ndarray, low: float, high: float) -> float:
    """Returns the mean between two shares of some ascending values, and never of the outermost."""
    count = len(ordered)
    if count >= _MIN_TRIMMED_ENVS:
        start = max(int(low * count), 1)
        ordered = ordered[start : max(min(math.ceil(high * count), count - 1), start + 1)]
    return float(ordered.mean(dtype=float))


def _of_point(point: Point) -> FineCurves:
    curves = {name: run_folder.unpacked(text) for name, text in point.fine.items()}
    bins = point.step // BIN_STEPS - curves.pop(_BINS, np.zeros(0)).astype(int)
    return FineCurves(bins * BIN_STEPS, np.full(len(bins), max(point.envs, 1)), curves)


def _values(piece: FineCurves, name: str) -> np.ndarray:
    if name in piece.curves:
        return piece.curves[name]
    return np.full(len(piece.steps), 0.0 if name.startswith(REASONS) else np.nan)


def _names(pieces: Sequence[FineCurves]) -> list[str]:
    return list(dict.fromkeys(name for piece in pieces for name in piece.curves))


def _in_sequence(pieces: Sequence[FineCurves]) -> FineCurves:
    empty = np.zeros(0, int)
    return FineCurves(
        np.concatenate([empty, *(piece.steps for piece in pieces)]),
        np.concatenate([empty, *(piece.envs for piece in pieces)]),
        {n: np.concatenate([_values(piece, n) for piece in pieces]) for n in _names(pieces)},
    )


def _of_ranks(ranks: Sequence[FineCurves]) -> FineCurves:
    """Returns the mean over the ranks. A rank that stops makes no step in it."""
    if len(ranks) == 1:
        return ranks[0]
    steps = np.unique(np.concatenate([rank.steps for rank in ranks]))
    places = [np.searchsorted(steps, rank.steps) for rank in ranks]
    envs = np.zeros(len(steps), int)
    for rank, own in zip(ranks, places, strict=True):
        envs[own] += rank.envs
    curves = {}
    for name in _names(ranks):
        values = np.full((len(ranks), len(steps)), np.nan)
        for row, rank, own in zip(values, ranks, places, strict=True):
            row[own] = _values(rank, name)
        ends = [own[-1] + 1 if len(own) else 0 for own in places]
        longest = values[np.argmax(ends)]
        for row, end in zip(values, ends, strict=True):
            if name in (BATCH, TAIL) and 0 < end < len(steps):
                offset = filled((row - longest)[:end][-_OFFSET_BINS:]).mean()
                row[end:] = longest[end:] + offset
        with np.errstate(invalid="ignore"):
            curves[name] = np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)
        if name == LOWEST:
            curves[name] = np.fmin.reduce(values, axis=0)
    return FineCurves(steps, envs, curves)

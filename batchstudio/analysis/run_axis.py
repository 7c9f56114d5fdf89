"""Lays one run, or two, along the trainer's own count of iterations or steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchstudio.analysis import numerics, progress
from batchstudio.analysis.checks.registry import LoggedClip, LoggedRun
from batchstudio.history.runs.run_index import ClipFiles, RunIndex

STEP, ITERATION, TRAINERS_STEP = "step", "iteration", "trainer's step"
# A trainer counts evenly, so a few points of each part are enough to follow it.
_MAX_KNOTS = 32


class RunPair:
    """A run with a second one, its `ghost`, to lay over it. It reads as the first."""

    def __init__(self, run: LoggedRun, ghost: LoggedRun) -> None:
        self._run, self.ghost = run, ghost
        self.reader = run.reader

    @property
    def clips(self) -> Sequence[LoggedClip]:
        return self._run.clips

    def clip(self, files: ClipFiles) -> LoggedClip:
        return self._run.clip(files)

    @property
    def names(self) -> list[str]:
        """The shortest ends of the two folders' paths that tell them apart."""
        paths = [each.reader.path.resolve().parts for each in (self, self.ghost)]
        lengths = range(1, max(map(len, paths)) + 1)
        length = next((n for n in lengths if paths[0][-n:] != paths[1][-n:]), 1)
        return ["/".join(each[-length:]) for each in paths]


class TrainingAxis(NamedTuple):
    """Converts between a probe's steps and the trainer's count.

    Where a resumed trainer's count goes back, the axis goes on.

    Attributes:
        unit: What the trainer counts. It is `STEP`, the probe's own, if the run does not say.
        steps: Some rising steps, from the run's first to its last.
        counts: The count at each of them.
    """

    unit: str
    steps: np.ndarray
    counts: np.ndarray

    def count_at(self, steps: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(steps), self.steps, self.counts)

    def step_at(self, count: float) -> int:
        return round(float(np.interp(count, self.counts, self.steps)))


def last_step(index: RunIndex) -> int:
    return max([1, *(each.step for each in (*index.points[-1:], *index.clips[-1:]))])


def axes_of(*indices: RunIndex) -> list[TrainingAxis]:
    """Returns an axis for each run. Unless all count the same thing, they are in probes' steps."""
    axes = [axis for axis in map(_trainers_axis, indices) if axis is not None]
    if len(axes) == len(indices) and len({axis.unit for axis in axes}) == 1:
        return axes
    ends = (np.array([0, last_step(index)]) for index in indices)
    return [TrainingAxis(STEP, each, each) for each in ends]


def _trainers_axis(index: RunIndex) -> TrainingAxis | None:
    length, knots = progress.iteration_steps(index), list[tuple[int, float]]()
    firsts = sorted({part.first_step for part in index.parts})
    for first, stop in zip(firsts, [*firsts[1:], last_step(index) + 1], strict=False):
        own = np.array([each.step for each in index.points if first < each.step < stop], int)
        if not len(own) or (start := progress.train_step_at(index, first)) is None:
            continue
        shift = max(knots[-1][1] - start, 0) if knots else 0
        knots.append((first, start + shift))
        for step in numerics.spread(own, _MAX_KNOTS).tolist():
            count = progress.train_step_at(index, step) or 0
            # The tag has only whole iterations.
            count = start + (step - first) / length if length else count
            knots.append((step, max(count + shift, knots[-1][1])))
    if not knots or knots[0][1] == knots[-1][1]:
        return None
    # A live run may have a clip after its last point.
    (first, start), (step, count), last = knots[0], knots[-1], last_step(index)
    knots += [(last, count + (last - step) * (count - start) / (step - first))] * (last > step)
    steps, counts = np.array(knots).T
    return TrainingAxis(ITERATION if length else TRAINERS_STEP, steps, counts)

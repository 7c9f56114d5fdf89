"""How checks go over rows: `Streaks` counts how long something holds, and a sample saves time."""

import numpy as np

from batchstudio.analysis.caching import once_per_history as once_per_history
from batchstudio.analysis.checks.registry import NOTE, WARNING, Finding, counted, not_examined
from batchstudio.history.region import Region

# So many forward passes take seconds on any device.
_MAX_PASSES = 256
_MIN_STEPS = 32


class Streaks:
    """Counts how often and how long something holds. Each array is `[envs, components]`.

    A streak gains 1 in a step in which the thing holds, and loses `penalty` in any other. It is
    over when it is back at 0.

    Attributes:
        total: The number of steps in which the thing held.
        best: The highest score of any streak.
        start: The step at which that streak began.
        stop: The step at which it had that score.
    """

    def __init__(self, shape: tuple[int, int], penalty: int = 2**30) -> None:
        self._penalty = penalty
        self.total, self.best, self.start, self.stop, self._score, self._began = np.zeros(
            (6, *shape), int
        )

    def add(self, steps: np.ndarray, holds: np.ndarray) -> None:
        """Takes `[steps, envs, components]` booleans."""
        self.total += holds.sum(axis=0)
        for step, now in zip(steps.tolist(), holds, strict=True):
            self._began[self._score == 0] = step
            self._score = np.maximum(self._score + np.where(now, 1, -self._penalty), 0)
            is_best = self._score > self.best
            self.best[is_best] = self._score[is_best]
            self.start[is_best] = self._began[is_best]
            self.stop[is_best] = step


def sample_for_forward_pass(rows: Region) -> tuple[Region, np.ndarray, list[Finding]]:
    """Returns the envs and steps whose derived channels to compute, and a note if not all are."""
    origin = rows.store.origin
    limit = _MAX_PASSES * origin.forward.batch_size(origin.models)
    steps = spread(np.asarray(rows.steps), max(limit // len(rows.positions), _MIN_STEPS))
    positions = spread(rows.positions, max(limit // len(steps), 1))
    if len(steps) * len(positions) == len(rows.steps) * len(rows.positions):
        return rows, steps, []
    text = (
        f"Saturation and penetration were computed for {len(steps):,} of {len(rows.steps):,} "
        f"steps, in {counted(len(positions), 'env')}."
    )
    note = not_examined(text, examined=len(steps), steps=len(rows.steps), envs=len(positions))
    return rows._replace(positions=positions), steps, [note]


def spread(values: np.ndarray, count: int) -> np.ndarray:
    """Returns at most `count` of some values, evenly spaced, in their order."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]


def severity_in(rows: Region) -> str:
    """Returns the severity of a behaviour that is ordinary in some envs of a healthy batch.

    A run's clip has the worst envs and stretches by design, often of a policy that is still young.
    What they do is no sign of trouble in the run.
    """
    origin = rows.store.origin
    return WARNING if origin.sample is None or origin.incident else NOTE

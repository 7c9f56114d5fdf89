"""Finds the seconds of a step from the rows' `time`, for a trainer that has given no `dt`."""

import math
from collections.abc import Callable

import numpy as np

ROWS = 8
"""If `time` has not advanced in this many rows, the model's timestep stands."""

# A `time` in single precision is this inexact, after minutes of simulated time.
_TOLERANCE = 0.005


class StepClock:
    """The length of a step, which is the model's timestep until the rows have shown it.

    Attributes:
        seconds: The length.
        is_known: Whether it is final.
    """

    def __init__(self, timestep: float, on_known: Callable[[], None]) -> None:
        self.seconds = timestep
        self.is_known = False
        self._on_known = on_known

    def read(self, times: np.ndarray) -> None:
        """Takes the `time` of the newest rows, as `[steps, envs]`."""
        if self.is_known:
            return
        with np.errstate(all="ignore"):
            advances = np.diff(times.astype(float), axis=0)
        # A reset takes an env's time back.
        advances = np.sort(advances[(advances > 0) & np.isfinite(advances)])
        if advances.size:
            median = float(advances[(advances.size - 1) // 2])
            whole = round(median / self.seconds) * self.seconds
            is_whole = math.isclose(whole, median, rel_tol=_TOLERANCE)
            self.seconds = float(f"{whole:.15g}" if is_whole else f"{median:.6g}")
        if advances.size or len(times) >= ROWS:
            self.is_known = True
            self._on_known()

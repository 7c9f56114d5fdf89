"""How many rows a ring needs, and whether they fit."""

import math

from batchstudio import errors
from batchstudio.base.machine import size_text

OBS_LEFT_OUT = (
    "The observations are not recorded, because the ring would take too much memory with them. "
    "They are still checked for NaN. To record them, shorten the history."
)


class Rows(float):
    """A length of history in rows, for a caller who cannot know a task's `dt` beforehand."""


def capacity(history: float, dt: float) -> int:
    """Returns how many rows span `history` seconds."""
    if isinstance(history, Rows):
        return int(history)
    return math.ceil(round(min(history / dt, 1e30), 6)) + 1


def check_probe_ring(step_bytes: int, rows: int, dt: float, free: int, place: str) -> None:
    """Refuses a probe's ring that does not fit. The advice leaves half the memory for training."""
    if rows * step_bytes > free:
        seconds = (free / 2 // step_bytes - 1) * dt
        fix = f"history={rounded_down(seconds)}" if seconds > 0 else "fewer envs or channels"
        raise errors.Error(
            f"A ring of {(rows - 1) * dt:g} s needs {size_text(rows * step_bytes)} of memory, but "
            f"{place} has {size_text(free)} free. It fits with {fix}."
        )


def rounded_down(value: float) -> str:
    """Returns `value` cut to two significant digits."""
    exponent = math.floor(math.log10(value)) - 1
    return f"{math.floor(value / 10**exponent) * 10**exponent:.12g}"

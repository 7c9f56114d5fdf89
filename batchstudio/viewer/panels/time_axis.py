"""The ticks of an axis of simulated time, for the timeline and the plots."""

import math


def ticks(first: int, last: int, dt: float, most: float) -> list[tuple[float, str]]:
    """Returns at most about `most` round times between two steps, each as a step and a label."""
    least = max((last - first) * dt / max(most, 1), dt)
    power = 10.0 ** math.floor(math.log10(least))
    interval = next(n * power for n in (1, 2, 5, 10) if n * power >= least * 0.999)
    counts = range(math.ceil(first * dt / interval), math.floor(last * dt / interval + 1e-9) + 1)
    return [(n * interval / dt, seconds(n * interval, interval)) for n in counts]


def seconds(time: float, interval: float) -> str:
    """Formats a time with as many decimal places as steps of `interval` need."""
    decimals = max(-math.floor(math.log10(interval) + 1e-6), 0)
    return f"{time:,.{decimals}f} s"

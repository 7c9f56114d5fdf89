"""Formats a number of bytes for people to read."""

import math


def size_text(size: float) -> str:
    """Returns a number of bytes with its unit, such as `1.5 MiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(int(math.log(max(size, 1), 1024)), len(units) - 1)
    decimals = 1 if power else 0
    return f"{size / 1024**power:,.{decimals}f} {units[power]}"

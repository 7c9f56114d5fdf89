"""Puts counts, lists, ratios and lengths into the words of a finding."""

from collections.abc import Iterable

_MAX_LISTED = 4


def counted(count: int, noun: str) -> str:
    """Returns words such as `1 env` or `1,024 envs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(words: Iterable[str]) -> str:
    """Returns words such as `hip, knee and ankle`."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def listed(names: Iterable[str], shown: int = 3) -> str:
    """Joins names without repeats. Of a long list it shows a few, as in `hip, knee and 9 more`."""
    names = list(dict.fromkeys(names))
    if len(names) > _MAX_LISTED:
        names = [*names[:shown], f"{len(names) - shown} more"]
    return joined(names)


def times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else f"{ratio:.2g} times"


def length_text(metres: float) -> str:
    return f"{metres:,.2f} m" if metres >= 1 else f"{1000 * metres:.3g} mm"

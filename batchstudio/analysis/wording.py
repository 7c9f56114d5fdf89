"""Puts counts, lists, ratios and lengths into the words of a finding."""

import textwrap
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


def span(low: float, high: float) -> str:
    """Returns words such as `0.4 to 1.2`, or one number if both ends read the same."""
    return " to ".join(dict.fromkeys(f"{end:z.3g}" for end in (low, high)))


def filled(text: str, margin: str = "") -> str:
    """Wraps a text behind a margin. Lines break only between words, so a name can be copied."""
    return textwrap.fill(
        text,
        100,
        initial_indent=margin,
        subsequent_indent=" " * len(margin),
        break_long_words=False,
        break_on_hyphens=False,
    )


def times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else f"{ratio:.2g} times"


def length_text(metres: float) -> str:
    return f"{metres:,.2f} m" if metres >= 1 else f"{1000 * metres:.3g} mm"

"""JSON for data that may have NaN or an infinity, for which JSON has no number."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

# This is the key of MongoDB's Extended JSON. A plain "NaN" could not be told from a user's text.
_NOT_FINITE = "$numberDouble"


def for_file(value: Json) -> str:
    """Returns one line of JSON, from which `from_file` gets every number back."""
    marked = _replaced(value, lambda number: {_NOT_FINITE: json.dumps(number)})
    return json.dumps(marked, separators=(",", ":"))


def from_file(text: bytes) -> Any:
    """Undoes `for_file`. It also takes the bare `NaN` and `Infinity` that older files have."""

    def unmarked(entries: dict[str, Json]) -> Json:
        name = entries.get(_NOT_FINITE)
        is_number = len(entries) == 1 and name in ("NaN", "Infinity", "-Infinity")
        return float(str(name)) if is_number else entries

    return json.loads(text, object_hook=unmarked)


def for_output(value: Json, indent: int | None = 2) -> str:
    """Returns the JSON that a command prints, with null for a number that is not finite."""
    return json.dumps(_replaced(value, lambda _: None), indent=indent)


def _replaced(value: Json, replacement: Callable[[float], Json]) -> Json:
    if isinstance(value, Mapping):
        return {key: _replaced(each, replacement) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(each, replacement) for each in value]
    return replacement(value) if isinstance(value, float) and not math.isfinite(value) else value

"""The overlays' settings. The command line, Python and the panel all read this one table."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from batchstudio import checks, errors

_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def _setting(default: Any, label: str, low: float = 0, high: float = 0, most: float = 0) -> Any:
    """The panel's slider runs from `low` to `high`. `most` is the limit, where that is higher."""
    notes = {"label": label, "low": low, "high": high, "most": most or high}
    return dataclasses.field(default=default, metadata=notes)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each name begins with what it belongs to. Lengths are in metres."""

    contact_scale: float = _setting(1.0, "length", 0.1, 10, 1e6)
    joint_scale: float = _setting(1.0, "size", 0.2, 4, 1e3)
    sleep: bool = _setting(True, "Dim sleeping bodies")
    sleep_value: float = _setting(0.35, "value", 0, 1)
    sleep_saturation: float = _setting(0.9, "saturation", 0, 1)
    tendon_radius: float = _setting(0.0025, "radius", 0.0005, 0.02, 1e3)
    tendon_arc_points: int = _setting(6, "arc points", 0, 24, 1000)
    trail_seconds: float = _setting(1.0, "seconds", 0.1, 10, 1e6)
    trail_bodies: str = _setting("", "bodies")
    ghost_seconds: float = _setting(0.3, "seconds", 0, 3, 1e6)
    ghost_opacity: float = _setting(0.35, "opacity", 0.05, 1)
    ghost_channel: str = _setting("", "pose")

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        """Returns these settings with some replaced. A value may be given as text."""
        checks.names_among("overlay setting", list(values), FIELDS)
        return dataclasses.replace(self, **{k: _typed(FIELDS[k], v) for k, v in values.items()})


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def _typed(field: Any, value: Any) -> Any:
    if field.type is str:
        return "+".join(value) if isinstance(value, list | tuple) else str(value)
    if field.type is bool:
        if str(value).lower() not in _TRUTHS:
            raise errors.Error(f"{field.name} must be on or off, not {value!r}.")
        return _TRUTHS[str(value).lower()]
    most = field.metadata["most"]
    try:
        if 0 <= (number := float(value)) <= most and field.type(number) == number:
            return field.type(number)
    except (TypeError, ValueError):
        pass
    kind = "a whole number" if field.type is int else "a number"
    raise errors.Error(f"{field.name} must be {kind} from 0 to {most:,g}, not {value!r}.")

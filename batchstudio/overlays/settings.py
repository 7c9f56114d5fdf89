"""The overlays' settings. The command line, Python and the panel all read this one table."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from batchstudio import errors
from batchstudio.base import validation

SettingValue = bool | float | str | Sequence[str]

_T = TypeVar("_T")
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def _setting(default: _T, label: str, low: float = 0, high: float = 0, maximum: float = 0) -> _T:
    """Declares a setting whose slider in the panel runs from `low` to `high`.

    `maximum` is the largest value that is accepted, if that is above `high`.
    """
    metadata = {"label": label, "low": low, "high": high, "maximum": max(maximum, high)}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The overlays' settings. A name begins with what it controls. Lengths are in metres."""

    contact_scale: float = _setting(1.0, "length", 0.1, 10, 1e6)
    joint_scale: float = _setting(1.0, "size", 0.2, 4, 1e3)
    sensor_scale: float = _setting(1.0, "length", 0.1, 10, 1e6)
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
    marker_channel: str = _setting("", "channel")

    def changed(self, values: Mapping[str, SettingValue]) -> "Settings":
        """Returns these settings with some replaced. A value may be given as text."""
        validation.names_among("overlay setting", list(values), FIELDS)
        return dataclasses.replace(self, **{k: _typed(FIELDS[k], v) for k, v in values.items()})


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def _typed(field: dataclasses.Field[Any], value: Any) -> bool | float | str:
    """Converts what the user gave to the field's type, and checks its range."""
    if field.type is str:
        return "+".join(value) if isinstance(value, list | tuple) else str(value)
    if field.type is bool:
        if str(value).lower() not in _BOOLEANS:
            raise errors.Error(f"{field.name} must be on or off, not {value!r}.")
        return _BOOLEANS[str(value).lower()]
    maximum = field.metadata["maximum"]
    number_type = int if field.type is int else float
    try:
        number = float(value)
        if 0 <= number <= maximum and number_type(number) == number:
            return number_type(number)
    except (TypeError, ValueError):
        pass
    kind = "a whole number" if field.type is int else "a number"
    raise errors.Error(f"{field.name} must be {kind} from 0 to {maximum:,g}, not {value!r}.")

"""The canvas that overlays draw on, and its settings. It does not depend on any renderer."""

import dataclasses
import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from batchstudio import errors
from batchstudio.base import validation

SettingValue = bool | float | str | Sequence[str]

_T = TypeVar("_T")
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}

ARROW, TUBE, WIRE, SPHERE, GEOM = range(5)
# A wire is a tube so thin that a renderer may give it any cross-section.
_KINDS = ("arrow", "tube", "tube", "sphere", "geom")
_SHAPE = np.dtype(
    [
        *(("kind", int), ("start", float, 3), ("end", float, 3), ("radius", float)),
        *(("rgba", float, 4), ("geom", int), ("mat", float, (3, 3))),
    ]
)

_CHANGEABLE_FIELDS = (
    *("geom_rgba", "geom_matid", "geom_group", "geom_size"),
    *("site_rgba", "site_size", "tendon_rgba", "tendon_width"),
)
# The bytes of one `_SHAPE`: the kind and 11 floats from `start` to `rgba`, then `geom` and `mat`.
_PLAIN_SHAPE, _NO_GEOM = struct.Struct("=q11d"), struct.pack("=q72x", -1)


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


@dataclasses.dataclass(frozen=True, eq=False)
class Shape:
    """One shape, in the env's world frame and in metres.

    Attributes:
        kind: `arrow`, `tube`, `sphere`, or `geom` for a copy of one of the model's geoms.
        start: Where it begins, or the centre of a sphere or geom.
        end: Where it ends: an arrow's tip, or that centre again.
        radius: The radius of the shaft, or of the sphere.
        rgba: Its colour, from 0 to 1.
        geom: The id of the geom that is copied, or -1.
        mat: That copy's `[3, 3]` orientation.
    """

    kind: str
    start: np.ndarray
    end: np.ndarray
    radius: float
    rgba: tuple[float, ...]
    geom: int
    mat: np.ndarray


class SceneLabel(NamedTuple):
    """Says what a colour in the scene stands for. `point` is where that is, if it has a place."""

    text: str
    rgb: tuple[float, float, float]
    point: tuple[float, float, float] | None


class Canvas:
    """Collects shapes. Each call draws one, or many if it is given arrays with a leading axis.

    Attributes:
        settings: The overlays' settings, as they are in the Overlays panel.
        notes: The texts that `note` has been given.
        labels: What `label` has been given.
        changed_fields: The arrays that `model_field` has returned, by their names.
    """

    def __init__(
        self, model: mujoco.MjModel | None = None, settings: Settings | None = None
    ) -> None:
        self._model = model
        self.settings = settings or Settings()
        self._blocks: list[np.ndarray] = []
        self.changed_fields: dict[str, np.ndarray] = {}
        self.notes: list[str] = []
        self.labels: list[SceneLabel] = []

    @property
    def shapes(self) -> list[Shape]:
        """What has been drawn, in order."""
        return [
            Shape(_KINDS[kind], start.copy(), end.copy(), radius, tuple(rgba.tolist()), geom, mat)
            for kind, start, end, radius, rgba, geom, mat in self.table().tolist()
        ]

    @property
    def geom_rgba(self) -> np.ndarray | None:
        """`[ngeom, 4]` colours for the model's geoms, or None if no overlay recolours."""
        return self.changed_fields.get("geom_rgba")

    def arrow(self, start: ArrayLike, end: ArrayLike, radius: ArrayLike, rgba: ArrayLike) -> None:
        self._add(ARROW, start, end, radius, rgba)

    def tube(self, start: ArrayLike, end: ArrayLike, radius: ArrayLike, rgba: ArrayLike) -> None:
        self._add(TUBE, start, end, radius, rgba)

    def wire(self, start: ArrayLike, end: ArrayLike, radius: ArrayLike, rgba: ArrayLike) -> None:
        """Draws a tube that is so thin that its cross-section does not matter. It is cheaper."""
        self._add(WIRE, start, end, radius, rgba)

    def geom(self, geom: ArrayLike, pos: ArrayLike, mat: ArrayLike, rgba: ArrayLike) -> None:
        """Draws a copy of the model's geom with that id, at `pos` with the `[3, 3]` rotation."""
        assert self._model is not None
        self._add(GEOM, pos, pos, self._model.geom_rbound[geom], rgba, geom=geom, mat=mat)

    def sphere(self, centre: ArrayLike, radius: ArrayLike, rgba: ArrayLike) -> None:
        self._add(SPHERE, centre, centre, radius, rgba)

    def path(self, points: ArrayLike, radius: ArrayLike, rgba: ArrayLike) -> None:
        """Draws tubes through `[n, 3]` points."""
        points = np.asarray(points, float)
        self._add(TUBE, points[:-1], points[1:], radius, rgba)

    def recolour(self, geoms: ArrayLike, rgba: ArrayLike) -> None:
        """Paints geoms, given by ids or by a mask, in place of their colours and materials."""
        self.model_field("geom_rgba")[np.asarray(geoms)] = rgba
        self.model_field("geom_matid")[np.asarray(geoms)] = -1

    def note(self, text: str) -> None:
        """Shows a line of text at the foot of the scene, while this env is selected."""
        self.notes.append(str(text))

    def label(
        self, text: str, rgb: Sequence[float], point: tuple[float, float, float] | None = None
    ) -> None:
        """Names a colour in the legend of a picture or a page, and at `point` in the window."""
        self.labels.append(SceneLabel(str(text), (rgb[0], rgb[1], rgb[2]), point))

    def model_field(self, field: str) -> np.ndarray:
        """Returns a writable copy of a model field, which is drawn in place of the original."""
        validation.names_among("field that an overlay can change:", [field], _CHANGEABLE_FIELDS)
        if field not in self.changed_fields:
            self.changed_fields[field] = getattr(self._model, field).copy()
        return self.changed_fields[field]

    def table(self) -> np.ndarray:
        """Returns all of the shapes as one structured array, for a renderer."""
        if len(self._blocks) == 1:
            return self._blocks[0]
        return joined(self._blocks, _SHAPE)

    def add_table(self, table: np.ndarray) -> None:
        """Adds the shapes in another canvas's `table`."""
        self._blocks.append(table)

    def add_flat_shapes(self, shapes: Iterable[tuple[float, ...]]) -> None:
        """Adds shapes from plain numbers, which is faster than the other methods for a few shapes.

        Each is a flat tuple: the kind, the start (3), the end (3), the radius and the rgba (4).
        """
        packed = _NO_GEOM.join([*itertools.starmap(_PLAIN_SHAPE.pack, shapes), b""])
        self._blocks.append(np.frombuffer(packed, _SHAPE))

    def _add(
        self,
        kind: int,
        start: ArrayLike,
        end: ArrayLike,
        radius: ArrayLike,
        rgba: ArrayLike,
        **more: ArrayLike,
    ) -> None:
        shape = np.shape(start)
        if shape != np.shape(end):
            shape = np.broadcast_shapes(shape, np.shape(end))
        if shape[-1:] != (3,) or np.shape(rgba)[-1:] != (4,):
            raise errors.Error(
                f"A point has 3 numbers and a colour 4, not shapes {shape} and {np.shape(rgba)}."
            )
        block = np.zeros(shape[:-1], _SHAPE)
        block["kind"] = kind
        block["start"] = start
        block["end"] = end
        block["geom"] = -1
        block["radius"] = radius
        block["rgba"] = rgba
        for name, value in more.items():
            block[name] = value
        self._blocks.append(block.ravel())


def joined(parts: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Returns structured arrays of one type as one array."""
    # Joined as bytes, since NumPy spends most of a join of structured arrays on their dtypes.
    as_bytes = [part.view(np.uint8) for part in parts]
    return np.concatenate([np.zeros(0, np.uint8), *as_bytes]).view(dtype)

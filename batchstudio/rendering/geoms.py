"""Turns a canvas's shapes into `MjvGeom`s, all at once, as an array over the C structs."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import mujoco
import numpy as np

from batchstudio.overlays import canvas

_GEOM = mujoco.mjtGeom
# By a shape's kind. A wire is a box, which has far fewer triangles than a capsule.
_TYPES = np.array(
    [_GEOM.mjGEOM_ARROW, _GEOM.mjGEOM_CAPSULE, _GEOM.mjGEOM_BOX, *[_GEOM.mjGEOM_SPHERE] * 2], int
)
_GLOW = 0.3
# The C struct, up to the last field that we use.
_INTS = "type dataid objtype objid category matid texid texuniform texcoord segid".split()  # noqa: SIM905
_FLOATS = {"size": 3, "pos": 3, "mat": 9, "rgba": 4, "surface": 6}
_RECORD = np.dtype(
    [
        *((name, np.int32) for name in _INTS),
        *((name, np.float32, count) for name, count in _FLOATS.items()),
        ("castshadow", np.uint8),
        ("rest", "V115"),
    ]
)


def of_shapes(model: Any, shapes: np.ndarray) -> np.ndarray:
    """Returns records for a canvas's table. Shapes that are not finite are left out."""
    kind, start, span = shapes["kind"], shapes["start"], shapes["end"] - shapes["start"]
    length = np.sqrt(np.einsum("ij,ij->i", span, span))
    arrow, straight = kind == canvas.ARROW, kind <= canvas.WIRE
    made = np.frombuffer(bytearray(_blank() * len(shapes)), _RECORD)
    made["type"], made["rgba"] = _TYPES[kind], shapes["rgba"]
    made["pos"] = start + span * np.where(arrow, 0.0, 0.5)[:, None]
    made["size"] = shapes["radius"][:, None]
    # MuJoCo's renderers draw an arrow at half the length that it is given.
    made["size"][straight, 2] = (length * np.where(arrow, 2.0, 0.5))[straight]
    with np.errstate(all="ignore"):
        made["mat"] = _turned_to(np.where(length[:, None] > 0, span / length[:, None], [0, 0, 1]))

    if len(copies := np.flatnonzero(kind == canvas.GEOM)):
        ids = shapes["geom"][copies]
        types, sizes = model.geom_type[ids], model.geom_size[ids]
        round_ = (types == _GEOM.mjGEOM_CAPSULE) | (types == _GEOM.mjGEOM_CYLINDER)
        sizes[round_] = sizes[round_][:, [0, 0, 1]]
        sizes[types == _GEOM.mjGEOM_SPHERE] = sizes[types == _GEOM.mjGEOM_SPHERE, :1]
        made["type"][copies], made["size"][copies] = types, sizes
        made["mat"][copies] = shapes["mat"][copies].reshape(-1, 9)
        made["dataid"][copies] = np.maximum(2 * model.geom_dataid[ids], -1)
    drawable = np.isfinite(length) & (~arrow | (length > 0))
    return made if drawable.all() else made[drawable]


class Pool:
    """Lends `MjvGeom`s to a viewer's `extra_geoms`. They are made once, and only overwritten."""

    def __init__(self, model: Any, capacity: int) -> None:
        self._scene = mujoco.MjvScene(model, capacity)
        self._geoms, self._records = self._scene.geoms, records(self._scene)
        self._own = set(map(id, self._geoms))
        self._count = 0

    def others(self, extra_geoms: list[Any]) -> list[Any]:
        return [geom for geom in extra_geoms if id(geom) not in self._own]

    def fill(self, made: np.ndarray) -> None:
        self._count = len(made)
        self._records[: len(made)].view(np.uint8)[:] = made.view(np.uint8)

    @property
    def filled(self) -> list[Any]:
        return list(self._geoms[: self._count])


def records(scene: Any) -> np.ndarray:
    """Returns all of an `MjvScene`'s geoms as one array in the scene's own memory."""
    memory = (ctypes.c_char * (scene.maxgeom * _RECORD.itemsize)).from_address(_at(scene.geoms[0]))
    return np.frombuffer(memory, _RECORD)


def copied(geoms: Iterable[Any]) -> np.ndarray:
    """Returns `MjvGeom`s as records."""
    return np.frombuffer(
        b"".join([ctypes.string_at(_at(g), _RECORD.itemsize) for g in geoms]), _RECORD
    )


def _at(geom: Any) -> int:
    return geom.size.__array_interface__["data"][0] - 4 * len(_INTS)


@functools.cache
def _blank() -> bytes:
    geom, zero = mujoco.MjvGeom(), np.zeros(3)
    mujoco.mjv_initGeom(geom, _GEOM.mjGEOM_SPHERE, zero, zero, np.eye(3).ravel(), np.ones(4, "f"))
    geom.category, geom.emission, geom.castshadow = mujoco.mjtCatBit.mjCAT_DECOR, _GLOW, 0
    geom.segid = -1
    return copied([geom]).tobytes()


def _turned_to(axes: np.ndarray) -> np.ndarray:
    """Returns `[n, 9]` rotations that take z to unit vectors, never dividing by less than 1."""
    x, y, z = axes.T
    sign = np.where(z < 0, -1.0, 1.0)
    a = -1 / (sign + z)
    b = x * y * a
    rows = 1 + sign * x * x * a, b, x, sign * b, sign + y * y * a, y, -sign * x, -y, z
    return np.stack(rows, axis=1)

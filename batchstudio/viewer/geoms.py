"""Puts shapes into a viewer's `extra_geoms`, beside those of other plugins."""

import ctypes
from collections.abc import Iterable
from typing import Any

import mujoco
import numpy as np

from batchstudio.overlays import Shape

_TYPES = {
    "arrow": int(mujoco.mjtGeom.mjGEOM_ARROW),
    "tube": int(mujoco.mjtGeom.mjGEOM_CAPSULE),
    "sphere": int(mujoco.mjtGeom.mjGEOM_SPHERE),
}
_ZERO, _UPRIGHT, _WHITE = np.zeros(3), np.eye(3).ravel(), np.ones(4, np.float32)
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


class Geoms:
    """Reuses its `MjvGeom`s, since making one costs several times as much as changing one."""

    def __init__(self) -> None:
        self._pool: list[Any] = []
        self._own: set[int] = set()
        self._count = 0

    def update(self, groups: Iterable[tuple[list[Shape], np.ndarray]]) -> None:
        """Takes the shapes to show: groups of them, each shifted by its own offset."""
        self._count = 0
        for shapes, offset in groups:
            for kind, start, end, radius, rgba in shapes:
                geom = self._next()
                if kind == "sphere":
                    geom.type = _TYPES[kind]
                    geom.size[:], geom.pos = radius, start + offset
                else:
                    mujoco.mjv_connector(geom, _TYPES[kind], radius, start + offset, end + offset)
                if kind == "arrow":
                    # MuJoCo's renderers draw an arrow at half the length that it is given.
                    geom.size[2] *= 2
                geom.rgba = rgba

    def put(self, extra_geoms: list[Any]) -> None:
        """Makes our geoms the last in the list, whatever others have done to it."""
        theirs = [geom for geom in extra_geoms if id(geom) not in self._own]
        extra_geoms[:] = theirs + self._pool[: self._count]

    def _next(self) -> Any:
        if self._count == len(self._pool):
            geom = mujoco.MjvGeom()
            mujoco.mjv_initGeom(geom, _TYPES["sphere"], _ZERO, _ZERO, _UPRIGHT, _WHITE)
            geom.category = mujoco.mjtCatBit.mjCAT_DECOR
            self._pool.append(geom)
            self._own.add(id(geom))
        self._count += 1
        return self._pool[self._count - 1]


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

"""Converts a canvas's shapes to `MjvGeom`s in bulk.

A record is one `mjvGeom` C struct, seen as an element of a NumPy structured array.
"""

import ctypes
import functools
import operator
from collections.abc import Iterable

import mujoco
import numpy as np

from batchstudio.overlays import canvas

MAX_GEOMS = 20_000
"""The room in a scene that has a model's geoms and the overlays'."""

_GEOM = mujoco.mjtGeom
# Geom types by kind of shape. A wire is a box, which has far fewer triangles than a capsule.
_TYPES = np.array(
    [_GEOM.mjGEOM_ARROW, _GEOM.mjGEOM_CAPSULE, _GEOM.mjGEOM_BOX, *[_GEOM.mjGEOM_SPHERE] * 2], int
)
_MESH_TYPES = np.array([_GEOM.mjGEOM_MESH, _GEOM.mjGEOM_HFIELD, _GEOM.mjGEOM_SDF], int)
_EMISSION = 0.3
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


def of_shapes(model: mujoco.MjModel, shapes: np.ndarray, *, meshes: bool = True) -> np.ndarray:
    """Returns records for a canvas's table. Shapes that are not finite are left out.

    Without `meshes`, a copy of a mesh, a height field or an SDF is an ellipsoid of its size.
    """
    kind, start, span = shapes["kind"], shapes["start"], shapes["end"] - shapes["start"]
    length = np.sqrt(np.einsum("ij,ij->i", span, span))
    arrow = kind == canvas.ARROW
    straight = kind <= canvas.WIRE  # An arrow, a tube or a wire.
    made = np.frombuffer(bytearray(_blank() * len(shapes)), _RECORD)
    made["type"], made["rgba"] = _TYPES[kind], shapes["rgba"]
    made["pos"] = start + span * np.where(arrow, 0.0, 0.5)[:, None]
    made["size"] = shapes["radius"][:, None]
    # MuJoCo's renderers draw an arrow at half the length that it is given.
    made["size"][straight, 2] = (length * np.where(arrow, 2.0, 0.5))[straight]
    with np.errstate(all="ignore"):
        made["mat"] = _rotations_from_z(
            np.where(length[:, None] > 0, span / length[:, None], [0, 0, 1])
        )

    copies = np.flatnonzero(kind == canvas.GEOM)
    if len(copies):
        ids = shapes["geom"][copies]
        types, sizes = model.geom_type[ids], model.geom_size[ids]
        cylindrical = (types == _GEOM.mjGEOM_CAPSULE) | (types == _GEOM.mjGEOM_CYLINDER)
        sizes[cylindrical] = sizes[cylindrical][:, [0, 0, 1]]
        sizes[types == _GEOM.mjGEOM_SPHERE] = sizes[types == _GEOM.mjGEOM_SPHERE, :1]
        made["type"][copies], made["size"][copies] = types, sizes
        made["mat"][copies] = shapes["mat"][copies].reshape(-1, 9)
        # MuJoCo's renderer has two ids for each mesh: the mesh itself, and then its convex hull.
        made["dataid"][copies] = np.maximum(2 * model.geom_dataid[ids], -1)
        if not meshes:
            fitted = copies[np.isin(types, _MESH_TYPES)]
            boxes = model.geom_aabb[shapes["geom"][fitted]]
            made["type"][fitted], made["size"][fitted] = _GEOM.mjGEOM_ELLIPSOID, boxes[:, 3:]
            made["pos"][fitted] += np.einsum("nij,nj->ni", shapes["mat"][fitted], boxes[:, :3])
    drawable = np.isfinite(length) & (~arrow | (length > 0))
    return made if drawable.all() else made[drawable]


def ellipses(
    centres: np.ndarray, radii: np.ndarray, angles: np.ndarray, rgba: tuple[float, ...]
) -> np.ndarray:
    """Returns records for level, matt ellipses. `angles` are from x to the first of two radii."""
    made = np.frombuffer(bytearray(_blank() * len(centres)), _RECORD)
    made["type"], made["pos"] = _GEOM.mjGEOM_ELLIPSOID, centres
    made["rgba"], made["surface"] = rgba, 0
    made["size"] = np.column_stack([radii, radii[:, 1] / 100])
    cos, sin = np.cos(angles), np.sin(angles)
    made["mat"][:, [0, 1, 3, 4]] = np.column_stack([cos, -sin, sin, cos])
    return made


class Pool:
    """A pool of `MjvGeom`s for a viewer's `extra_geoms`. They are made once and then reused."""

    def __init__(self, model: mujoco.MjModel, capacity: int) -> None:
        self._scene = mujoco.MjvScene(model, capacity)
        self._geoms, self._records = self._scene.geoms, records(self._scene)
        self._own = set(map(id, self._geoms))
        self._count = 0

    def others(self, extra_geoms: list[mujoco.MjvGeom]) -> list[mujoco.MjvGeom]:
        """Returns the geoms of a list that do not belong to this pool."""
        first = len(extra_geoms) - self._count
        # Usually the pool's geoms are still at the end, where they were put.
        if first >= 0 and all(map(operator.is_, extra_geoms[first:], self._geoms)):
            extra_geoms = extra_geoms[:first]
        return [geom for geom in extra_geoms if id(geom) not in self._own]

    def fill(self, made: np.ndarray) -> None:
        self._count = len(made)
        self._records[: len(made)].view(np.uint8)[:] = made.view(np.uint8)

    @property
    def filled(self) -> list[mujoco.MjvGeom]:
        return list(self._geoms[: self._count])


def records(scene: mujoco.MjvScene) -> np.ndarray:
    """Returns all of an `MjvScene`'s geoms as one array in the scene's own memory."""
    buffer_type = ctypes.c_char * (scene.maxgeom * _RECORD.itemsize)
    memory = buffer_type.from_address(_address(scene.geoms[0]))
    return np.frombuffer(memory, _RECORD)


def append(scene: mujoco.MjvScene, own: np.ndarray, more: np.ndarray) -> None:
    """Adds as many records as fit to a scene. `own` is what `records` has returned for it."""
    first = scene.ngeom
    scene.ngeom = min(first + len(more), len(own))
    own[first : scene.ngeom] = more[: scene.ngeom - first]


def copied(geoms: Iterable[mujoco.MjvGeom]) -> np.ndarray:
    """Returns `MjvGeom`s as records."""
    return np.frombuffer(
        b"".join([ctypes.string_at(_address(g), _RECORD.itemsize) for g in geoms]), _RECORD
    )


def _address(geom: mujoco.MjvGeom) -> int:
    """Returns the address of a geom's C struct, in which `size` follows the integer fields."""
    return geom.size.__array_interface__["data"][0] - 4 * len(_INTS)


@functools.cache
def _blank() -> bytes:
    geom, zero = mujoco.MjvGeom(), np.zeros(3)
    mujoco.mjv_initGeom(geom, _GEOM.mjGEOM_SPHERE, zero, zero, np.eye(3).ravel(), np.ones(4, "f"))
    geom.category = mujoco.mjtCatBit.mjCAT_DECOR
    geom.emission = _EMISSION
    geom.castshadow = 0
    geom.segid = -1
    return copied([geom]).tobytes()


def _rotations_from_z(axes: np.ndarray) -> np.ndarray:
    """Returns `[n, 9]` rotation matrices that take the z axis to each of `[n, 3]` unit vectors.

    The formula is stable for every direction, since it never divides by less than 1.
    """
    x, y, z = axes.T
    sign = np.where(z < 0, -1.0, 1.0)
    a = -1 / (sign + z)
    b = x * y * a
    rows = 1 + sign * x * x * a, b, x, sign * b, sign + y * y * a, y, -sign * x, -y, z
    return np.stack(rows, axis=1)

"""Describes a frame as placed copies of a few meshes, for a renderer that is not MuJoCo's."""

from collections.abc import Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.history.base_history import Frame
from batchstudio.history.model.models import Models
from batchstudio.overlays.canvas import Canvas
from batchstudio.rendering import appearance, geoms

SPHERE, BOX, CYLINDER, CONE, ASSET, TEXTURED = range(6)
INSTANCE = np.dtype([("pos", "f4", 3), ("quat", "f4", 4), ("scale", "f4", 3), ("rgba", "f4", 4)])

_GEOM = mujoco.mjtGeom
_MAX_GEOMS = 20_000
_HEAD_SHARE, _HEAD_WIDTH = 0.25, 1.75


class Mesh(NamedTuple):
    """One of the meshes. Those of the first four kinds reach from -1 to 1 along each axis.

    Attributes:
        geom: For a mesh or a height field of the model's, a geom that has it. Otherwise -1.
        asset: That geom's `geom_dataid`, which may be another in the nominal model.
        is_static: Whether the copies stand still, so that they need not be stored for each step.
    """

    kind: int
    geom: int
    asset: int
    is_static: bool
    is_transparent: bool


class Placer:
    """Places what MuJoCo would draw of a frame and its overlays, except for planes."""

    def __init__(self, models: Models) -> None:
        self._dressed = appearance.DressedModel(models)
        self._scene = mujoco.MjvScene(models.nominal, _MAX_GEOMS)
        self._records = geoms.records(self._scene)

    def place(
        self, frame: Frame, canvas: Canvas, offset: np.ndarray, with_static: bool
    ) -> Iterator[tuple[Mesh, tuple[np.ndarray, ...]]]:
        """Yields each copy's mesh, with the fields of an `INSTANCE`."""
        self._dressed.dress(frame, canvas)
        model, scene = self._dressed.model, self._scene
        categories = mujoco.mjtCatBit.mjCAT_ALL if with_static else mujoco.mjtCatBit.mjCAT_DYNAMIC
        option, camera = mujoco.MjvOption(), mujoco.MjvCamera()
        mujoco.mjv_updateScene(model, frame.data, option, None, camera, int(categories), scene)
        for record in (*self._records[: scene.ngeom], *geoms.of_shapes(model, canvas.table())):
            pos, rgba, quat = record["pos"] + offset, record["rgba"].copy(), np.zeros(4)
            if not rgba[3] or not np.isfinite(pos).all():
                continue
            mujoco.mju_mat2Quat(quat, record["mat"].astype(float))
            is_static = record["category"] == int(mujoco.mjtCatBit.mjCAT_STATIC)
            for kind, geom, along_z, scale in _parts(model, record):
                centre = pos + along_z * record["mat"][2::3]
                asset = int(model.geom_dataid[geom]) if geom >= 0 else -1
                yield Mesh(kind, geom, asset, is_static, rgba[3] < 1), (centre, quat, scale, rgba)


def _parts(model: mujoco.MjModel, record: np.void) -> list[tuple[int, int, float, np.ndarray]]:
    """Returns the kind, the geom, the shift along z and the scale of each part of a geom."""
    size = record["size"].copy()
    radius, _, length = size.tolist()
    match _GEOM(int(record["type"])):
        case _GEOM.mjGEOM_SPHERE | _GEOM.mjGEOM_ELLIPSOID:
            return [(SPHERE, -1, 0, size)]
        case _GEOM.mjGEOM_BOX:
            return [(BOX, -1, 0, size)]
        case _GEOM.mjGEOM_CYLINDER:
            return [(CYLINDER, -1, 0, size)]
        case _GEOM.mjGEOM_CAPSULE:
            ends = [(SPHERE, -1, z, np.full(3, radius)) for z in (-length, length)]
            return [(CYLINDER, -1, 0, size), *ends]
        case _GEOM.mjGEOM_ARROW:
            # An arrow begins at its position, and is half as long as its size says.
            head, width = _HEAD_SHARE * length / 4, _HEAD_WIDTH * radius
            shaft = length / 4 - head
            return [
                (CYLINDER, -1, shaft, np.array([radius, radius, shaft])),
                (CONE, -1, 2 * shaft + head, np.array([width, width, head])),
            ]
        case _GEOM.mjGEOM_MESH | _GEOM.mjGEOM_HFIELD:
            is_mesh = record["type"] == int(_GEOM.mjGEOM_MESH)
            asset = record["dataid"] // 2 if is_mesh else record["dataid"]
            material = int(record["matid"])
            if is_mesh and material >= 0 and (model.mat_texid[material] >= 0).any():
                return [(TEXTURED, int(record["objid"]), 0, np.ones(3))]
            has_it = (model.geom_type == record["type"]) & (model.geom_dataid == asset)
            return [(ASSET, int(has_it.argmax()), 0, np.ones(3))]
    return []

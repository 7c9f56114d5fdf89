"""Makes a web page that plays some envs in 3D, with no server. viser's client draws it."""

import collections
import contextlib
import copy
import enum
import functools
import io
import math
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np
import trimesh
import viser
import websockets.asyncio.server
from mjviser import conversions

from batchstudio.base import patching
from batchstudio.history.base_history import Frame
from batchstudio.history.model.models import Models
from batchstudio.history.schema import state
from batchstudio.overlays.canvas import Canvas
from batchstudio.overlays.registry import Choice
from batchstudio.rendering import appearance, geoms, legend
from batchstudio.rendering.footprint import Footprint

# The distance between two envs, in sides of one, and the lines of the floor in that distance.
_SPACING, _FLOOR_LINES = 1.8, 8
_FLOOR_COLOUR = (170, 176, 186)

_INSTANCE = np.dtype([("pos", "f4", 3), ("quat", "f4", 4), ("scale", "f4", 3), ("rgba", "f4", 4)])

_GEOM = mujoco.mjtGeom
_HEAD_SHARE, _HEAD_WIDTH = 0.25, 1.75


class MeshKind(enum.Enum):
    """The first four kinds reach from -1 to 1 along each axis. The others are the model's own."""

    SPHERE, BOX, CYLINDER, CONE, ASSET, TEXTURED = range(6)


class Mesh(NamedTuple):
    """One of the few meshes, of which a frame is made by placing copies.

    Attributes:
        geom: For a mesh or a height field of the model's, a geom that has it. Otherwise -1.
        asset: That geom's `geom_dataid`, which may be another in the nominal model.
        is_static: Whether the copies stand still, so that they need not be stored for each step.
    """

    kind: MeshKind
    geom: int
    asset: int
    is_static: bool
    is_transparent: bool


_Copies = dict[Mesh, np.ndarray]


def as_html(
    steps: Iterable[Sequence[Frame]], choice: Choice, seconds: float, names: Sequence[str]
) -> str:
    """Returns a page. `steps` has each step's frames of the same envs, which are `seconds` apart.

    The envs may be of several histories of one model. Each is labelled with its name and its step.
    """
    layout, placer_of = None, functools.cache(Placer)
    copies, marks, labels = [], [], []
    for frames in steps:
        layout = layout or _Layout(frames[0].nominal_model, len(frames))
        offsets = layout.move_to(frames)
        found = collections.defaultdict(list)
        for index, (frame, offset) in enumerate(zip(frames, offsets, strict=True)):
            with_static = not (index and layout.footprint.is_shared)
            placer = placer_of(frame.origin.models)
            canvas = choice.draw(frame)
            labels += canvas.labels
            for mesh, fields in placer.place(frame, canvas, offset, with_static):
                found[mesh].append(fields)
        copies.append({mesh: np.array(each, _INSTANCE) for mesh, each in found.items()})
        texts = [f"{name}, step {each.step:,}" for name, each in zip(names, frames, strict=True)]
        marks.append((layout.centre, layout.ground_points.copy(), offsets, texts))
    assert layout is not None
    server = _server_without_a_port()
    try:
        scene = _Scene(server, copy.copy(layout.model), layout, len(names), copies)
        scene.show(copies[0], *marks[0])
        recording = server.get_scene_serializer()
        for step_copies, step_marks in zip(copies, marks, strict=True):
            scene.show(step_copies, *step_marks)
            recording.insert_sleep(seconds)
        return legend.on_page(recording.as_html(), labels)
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            server.stop()


class _Layout:
    """Where the envs stand. Each robot stays in its own cell, or all share one terrain."""

    def __init__(self, model: mujoco.MjModel, count: int) -> None:
        self.model = model
        self.footprint = footprint = Footprint.of(model)
        self.spacing = _SPACING * (
            footprint.subject_side if footprint.is_terrain else footprint.side
        )
        self.columns = 1 if footprint.is_shared else math.ceil(math.sqrt(count))
        row, column = np.divmod(np.arange(count), self.columns)
        cells = np.column_stack([column - column.max() / 2, row.max() / 2 - row, 0 * row])
        self._cells = cells * _SPACING * footprint.side * (not footprint.is_shared)
        self.ground_points = np.tile(footprint.base, (count, 1))

    def move_to(self, frames: Sequence[Frame]) -> np.ndarray:
        """Takes one step's frames, and returns what to add to each env's positions."""
        for index, frame in enumerate(frames):
            if not frame.channels["health"] & state.DIVERGED:
                self.ground_points[index] = self.footprint.ground_point(self.model, frame.data)
        if self.footprint.is_shared:
            return np.zeros_like(self._cells)
        return self._cells - self.ground_points

    @property
    def centre(self) -> np.ndarray:
        """The point that stays in the middle of the view."""
        return self.ground_points[0] * self.footprint.is_shared


class Placer:
    """Places what MuJoCo would draw of a frame and its overlays, except for planes."""

    def __init__(self, models: Models) -> None:
        self._appearance = appearance.AppearanceModel(models)
        self._scene = mujoco.MjvScene(models.nominal, geoms.MAX_GEOMS)
        self._records = geoms.records(self._scene)

    def place(
        self, frame: Frame, canvas: Canvas, offset: np.ndarray, with_static: bool
    ) -> Iterator[tuple[Mesh, tuple[np.ndarray, ...]]]:
        """Yields each copy's mesh, with the fields of an `_INSTANCE`."""
        self._appearance.apply(frame, canvas)
        model, scene = self._appearance.model, self._scene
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


def _parts(model: mujoco.MjModel, record: np.void) -> list[tuple[MeshKind, int, float, np.ndarray]]:
    """Returns the kind, the geom, the shift along z and the scale of each part of a geom."""
    size = record["size"].copy()
    radius, _, length = size.tolist()
    match _GEOM(int(record["type"])):
        case _GEOM.mjGEOM_SPHERE | _GEOM.mjGEOM_ELLIPSOID:
            return [(MeshKind.SPHERE, -1, 0, size)]
        case _GEOM.mjGEOM_BOX:
            return [(MeshKind.BOX, -1, 0, size)]
        case _GEOM.mjGEOM_CYLINDER:
            return [(MeshKind.CYLINDER, -1, 0, size)]
        case _GEOM.mjGEOM_CAPSULE:
            ends = [(MeshKind.SPHERE, -1, z, np.full(3, radius)) for z in (-length, length)]
            return [(MeshKind.CYLINDER, -1, 0, size), *ends]
        case _GEOM.mjGEOM_ARROW:
            # An arrow begins at its position, and is half as long as its size says.
            head, width = _HEAD_SHARE * length / 4, _HEAD_WIDTH * radius
            shaft = length / 4 - head
            return [
                (MeshKind.CYLINDER, -1, shaft, np.array([radius, radius, shaft])),
                (MeshKind.CONE, -1, 2 * shaft + head, np.array([width, width, head])),
            ]
        case _GEOM.mjGEOM_MESH | _GEOM.mjGEOM_HFIELD:
            is_mesh = record["type"] == int(_GEOM.mjGEOM_MESH)
            asset = record["dataid"] // 2 if is_mesh else record["dataid"]
            material = int(record["matid"])
            if is_mesh and material >= 0 and (model.mat_texid[material] >= 0).any():
                return [(MeshKind.TEXTURED, int(record["objid"]), 0, np.ones(3))]
            has_it = (model.geom_type == record["type"]) & (model.geom_dataid == asset)
            return [(MeshKind.ASSET, int(has_it.argmax()), 0, np.ones(3))]
    return []


def _server_without_a_port() -> viser.ViserServer:
    """Returns a server that listens nowhere. viser can record only what a server sends.

    Any account on the machine could join one that listened, and read the scene.
    """
    idle = contextlib.nullcontext(types.SimpleNamespace(server=types.SimpleNamespace(sockets=[])))
    with (
        patching.replaced(websockets.asyncio.server, "serve", lambda *_, **__: idle),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return viser.ViserServer(verbose=False)


class _Scene:
    """The nodes of viser's scene. Each mesh has as many copies as any step needs."""

    def __init__(
        self,
        server: viser.ViserServer,
        model: mujoco.MjModel,
        layout: _Layout,
        num_envs: int,
        copies: Sequence[_Copies],
    ) -> None:
        self._layout, scene = layout, server.scene
        self._root = scene.add_frame("/envs", show_axes=False)
        self._counts = collections.Counter[Mesh]()
        for step in copies:
            self._counts |= {mesh: len(each) for mesh, each in step.items()}
        self._meshes = {
            mesh: _add_mesh(scene, f"/envs/mesh{index}", model, mesh, count)
            for index, (mesh, count) in enumerate(self._counts.items())
        }
        self._labels = [
            scene.add_label(f"/envs/label{index}", "", anchor="top-center")
            for index in range(num_envs)
        ]
        has_floor = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE).any()
        self._line_gap = gap = layout.spacing / _FLOOR_LINES
        side = layout.spacing - gap
        self._floors = [
            scene.add_grid(
                f"/envs/floor{index}",
                side,
                side,
                cell_size=gap,
                section_size=gap,
                cell_color=_FLOOR_COLOUR,
                section_color=_FLOOR_COLOUR,
                shadow_opacity=0.25,
            )
            for index in range(num_envs * bool(has_floor))
        ]
        height = min(layout.footprint.height, layout.footprint.subject_side)
        distance = 0.8 * layout.spacing * (layout.columns + layout.footprint.is_shared)
        server.initial_camera.look_at = (0.0, 0.0, height / 2)
        server.initial_camera.position = distance * np.array([0.3, -0.85, 0.5]) + [0, 0, height / 2]

    def show(
        self,
        copies: _Copies,
        centre: np.ndarray,
        ground_points: np.ndarray,
        offsets: np.ndarray,
        texts: Sequence[str],
    ) -> None:
        self._root.position = -centre
        for label, point, text in zip(self._labels, ground_points + offsets, texts, strict=True):
            label.position, label.text = point - [0, self._layout.spacing / 4, 0], text
        for floor, point, offset in zip(self._floors, ground_points, offsets, strict=False):
            # The lines stay fixed to the env's world, so that a foot that slips can be seen.
            beneath = np.round(point[:2] / self._line_gap) * self._line_gap
            floor.position = np.array([*beneath, self._layout.footprint.base[2]]) + offset
        for mesh, handle in self._meshes.items():
            # A copy that this step does not need has the scale 0.
            padded = np.zeros(self._counts[mesh], _INSTANCE)
            padded["quat"][:, 0] = 1
            used = copies.get(mesh, padded[:0])
            padded[: len(used)] = used
            handle.batched_positions = padded["pos"]
            handle.batched_wxyzs = padded["quat"]
            handle.batched_scales = padded["scale"]
            if isinstance(handle, viser.BatchedMeshHandle):
                colours = np.round(255 * padded["rgba"][:, :3].clip(0, 1))
                handle.batched_colors = colours.astype(np.uint8)
                if mesh.is_transparent:
                    handle.batched_opacities = padded["rgba"][:, 3]


def _add_mesh(
    scene: viser.SceneApi, name: str, model: mujoco.MjModel, mesh: Mesh, count: int
) -> viser.BatchedMeshHandle | viser.BatchedGlbHandle:
    shape, poses = _shape(model, mesh), (np.ones((count, 4)), np.zeros((count, 3)))
    if mesh.kind == MeshKind.TEXTURED:
        return scene.add_batched_meshes_trimesh(name, shape, *poses, lod="off")
    return scene.add_batched_meshes_simple(
        name,
        shape.vertices,
        shape.faces,
        *poses,
        lod="off",
        flat_shading=mesh.kind != MeshKind.SPHERE,
        cast_shadow=not mesh.is_transparent,
    )


def _shape(model: mujoco.MjModel, mesh: Mesh) -> trimesh.Trimesh:
    """Returns a mesh's triangles. It may change the model."""
    match mesh.kind:
        case MeshKind.SPHERE:
            return trimesh.creation.icosphere(2)
        case MeshKind.BOX:
            return trimesh.creation.box((2, 2, 2))
        case MeshKind.CYLINDER:
            return trimesh.creation.cylinder(1, 2, sections=32)
        case MeshKind.CONE:
            return trimesh.creation.cone(1, 2, sections=16).apply_translation((0, 0, -1))
    model.geom_dataid[mesh.geom] = mesh.asset
    if model.geom_type[mesh.geom] == mujoco.mjtGeom.mjGEOM_MESH:
        return conversions.mujoco_mesh_to_trimesh(model, mesh.geom)
    return conversions.create_primitive_mesh(model, mesh.geom)

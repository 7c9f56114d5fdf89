"""The `collision` and `props` overlays: wireframes of the geoms that collide."""

import itertools

import mujoco
import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import Canvas

MAGENTA = (1.0, 0.0, 1.0, 1.0)
_GEOM = mujoco.mjtGeom
_HFIELD_LINES = 9


def collision(frame: Frame, canvas: Canvas) -> None:
    """Draws wireframes of the articulations' collision geoms."""
    _draw(frame, canvas, anatomy.of(frame.nominal_model).articulated)


def props(frame: Frame, canvas: Canvas) -> None:
    """Draws wireframes of the props' collision geoms."""
    _draw(frame, canvas, anatomy.of(frame.nominal_model).prop)


def _draw(frame: Frame, canvas: Canvas, bodies: np.ndarray) -> None:
    model, data = frame.model, frame.data
    geoms, edges = _all_edges(model)
    wanted = bodies[model.geom_bodyid[geoms]]
    geoms = geoms[wanted]
    rotations = data.geom_xmat[geoms].reshape(-1, 3, 3).swapaxes(1, 2)
    ends = edges[wanted] @ rotations + data.geom_xpos[geoms, None]
    canvas.wire(ends[:, 0], ends[:, 1], 0.017 * anatomy.body_size(model), MAGENTA)


@anatomy.per_model
def _all_edges(model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray]:
    """Returns each edge's geom, and its `[2, 3]` ends in that geom's frame."""
    parts = anatomy.of(model)
    geoms = np.flatnonzero(parts.collides & (parts.articulated | parts.prop)[model.geom_bodyid])
    edges = [_edges(model, geom) for geom in geoms.tolist()]
    owners = np.repeat(geoms, [len(each) for each in edges])
    return owners, np.concatenate([np.zeros((0, 2, 3)), *edges])


def _edges(model: mujoco.MjModel, geom: int) -> np.ndarray:
    kind = _GEOM(int(model.geom_type[geom]))
    size, asset = model.geom_size[geom], model.geom_dataid[geom]
    if kind in (_GEOM.mjGEOM_SPHERE, _GEOM.mjGEOM_ELLIPSOID):
        radii = size[0] if kind == _GEOM.mjGEOM_SPHERE else size
        return _segments(*(np.roll(_circle(12), turn, axis=1) * radii for turn in range(3)))
    if kind in (_GEOM.mjGEOM_CAPSULE, _GEOM.mjGEOM_CYLINDER):
        rim, half = size[0] * _circle(12), np.array([0, 0, size[1]])
        sides = [np.array([point - half, point + half]) for point in rim[:-1:3]]
        if kind == _GEOM.mjGEOM_CYLINDER:
            return _segments(rim + half, rim - half, *sides)
        dome = size[0] * _circle(8)[:5]
        caps = [
            sign * (dome[:, axes] + half) for sign in (1, -1) for axes in ([0, 2, 1], [2, 0, 1])
        ]
        return _segments(rim + half, rim - half, *sides, *caps)
    if kind == _GEOM.mjGEOM_HFIELD:
        return _height_field(model, asset)
    if kind == _GEOM.mjGEOM_MESH and model.mesh_graphadr[asset] >= 0:
        return _hull(model, asset)
    if kind == _GEOM.mjGEOM_PLANE:
        return _box(np.append(np.where(size[:2] > 0, size[:2], model.stat.extent), 0.0))
    if kind == _GEOM.mjGEOM_BOX:
        return _box(size)
    # A signed distance field collides by its own surface, which need not be convex.
    start = model.mesh_faceadr[asset]
    return _creases(model, asset, model.mesh_face[start : start + model.mesh_facenum[asset]])


def _circle(sides: int) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, sides + 1)
    return np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], axis=1)


def _segments(*paths: np.ndarray) -> np.ndarray:
    return np.concatenate([np.stack([path[:-1], path[1:]], axis=1) for path in paths])


def _box(size: np.ndarray) -> np.ndarray:
    corners = np.array(list(itertools.product((-1, 1), repeat=3)))
    pairs = [(a, b) for a, b in itertools.combinations(corners, 2) if (a != b).sum() == 1]
    return np.array(pairs) * size


def _height_field(model: mujoco.MjModel, field: int) -> np.ndarray:
    heights = model.hfield(field).data
    rows, columns = (np.unique(np.linspace(0, n - 1, _HFIELD_LINES).round()) for n in heights.shape)
    y, x = np.meshgrid(rows.astype(int), columns.astype(int), indexing="ij")
    points = np.stack([2 * x / x.max() - 1, 2 * y / y.max() - 1, heights[y, x]], axis=-1)
    points *= model.hfield_size[field, :3]
    return _segments(*points, *points.swapaxes(0, 1))


def _hull(model: mujoco.MjModel, mesh: int) -> np.ndarray:
    """Returns the edges of a mesh's convex hull."""
    # A mesh's graph is two counts, two lists by vertex, the neighbours, and then the faces.
    graph = model.mesh_graph[model.mesh_graphadr[mesh] :]
    vertices, faces = graph[:2]
    start = 2 + 3 * vertices + 3 * faces
    return _creases(model, mesh, graph[start : start + 3 * faces].reshape(-1, 3))


def _creases(model: mujoco.MjModel, mesh: int, faces: np.ndarray) -> np.ndarray:
    """Returns the edges of triangles, without those that only split a flat face."""
    points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]].astype(float)
    first, second, third = points[faces].swapaxes(0, 1)
    normals = np.cross(second - first, third - first)
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-30)
    sides = np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
    edges, which = np.unique(sides, axis=0, return_inverse=True)
    summed = np.zeros((len(edges), 3))
    np.add.at(summed, which.ravel(), normals.repeat(3, axis=0))
    return points[edges[np.linalg.norm(summed, axis=1) < 2 - 1e-6]]

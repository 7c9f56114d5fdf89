"""The overlays that paint bodies, and those that outline the geoms that collide."""

import copy
import functools
import itertools

import mujoco
import numpy as np

from batchstudio.history.base_history import Frame
from batchstudio.history.model import anatomy
from batchstudio.history.model.models import HIDDEN_GROUP
from batchstudio.history.schema import state
from batchstudio.overlays.canvas import Canvas

# A seed is an integer that selects a colour. These two are grey: a moving body in no island, and a
# body that is static or has no class.
_NO_ISLAND_SEED, _STATIC_SEED = -1, -2
_GREYS = {_NO_ISLAND_SEED: 0.7, _STATIC_SEED: 0.45}

_WIREFRAME = (1.0, 0.0, 1.0, 1.0)
_GEOM = mujoco.mjtGeom
_HFIELD_LINES = 9
_NO_ARTICULATION = "This model has no articulation, such as a robot."
_NO_PROP = "This model has no prop, such as a free box or a mocap body."


def island(frame: Frame, canvas: Canvas) -> None:
    """Colours each constraint island, with the colours that MuJoCo's visualiser uses."""
    model, data = frame.model, frame.data
    if model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_ISLAND):
        island_model = _with_islands(model)
        data = mujoco.MjData(island_model)
        state.load(island_model, data, frame.channels)
    weld = model.body_weldid
    moves = model.body_dofnum[weld] > 0
    dofs = model.body_dofadr[weld[moves]]
    trees = model.dof_treeid[dofs]

    if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP):
        seeds = model.tree_dofadr[trees]
    else:
        seeds = np.full_like(dofs, _NO_ISLAND_SEED)
    if data.nisland:
        islands = data.dof_island[dofs]
        seeds = np.where(islands >= 0, data.island_dofadr[islands], seeds)
    # Every tree is awake in `data`, so the islands of sleeping trees must come from the row.
    if (cycles := frame.channels.get("tree_asleep")) is not None:
        lowest = model.tree_dofadr[_lowest_in_cycle(cycles)]
        seeds = np.where(cycles[trees] >= 0, lowest[trees], seeds)

    by_body = np.full(model.nbody, _STATIC_SEED)
    by_body[moves] = seeds
    canvas.note("The islands are C MuJoCo's, for the same state.")
    _paint(frame, canvas, by_body)


def instance(frame: Frame, canvas: Canvas) -> None:
    """Gives each body its own colour."""
    _paint(frame, canvas, instance_seeds(frame.nominal_model))


def semantic(frame: Frame, canvas: Canvas) -> None:
    """Gives copies of one robot, and props of one shape, the same colour."""
    _paint(frame, canvas, semantic_seeds(anatomy.of(frame.nominal_model).kind))


def hide_visuals(frame: Frame, canvas: Canvas) -> None:
    """Shows only the collision geoms of each articulation, even those that the model hides."""
    model, parts = frame.model, anatomy.of(frame.nominal_model)
    own = parts.articulated[model.geom_bodyid]
    if not own.any():
        canvas.note(_NO_ARTICULATION)
    elif np.array_equal(own & parts.collides, own & anatomy.visible(model)):
        canvas.note("There is nothing to hide, since every geom that is shown also collides.")
    canvas.recolour(own & parts.collides & ~anatomy.visible(model), (0.6, 0.6, 0.6, 1.0))
    canvas.recolour(own & ~parts.collides, (0.0, 0.0, 0.0, 0.0))
    # A transparent geom would still cast a shadow.
    canvas.model_field("geom_group")[own] = np.where(parts.collides[own], 0, HIDDEN_GROUP)


def collision(frame: Frame, canvas: Canvas) -> None:
    """Draws wireframes of the articulations' collision geoms."""
    bodies = anatomy.of(frame.nominal_model).articulated
    if not _draw_wireframes(frame, canvas, bodies):
        canvas.note(
            "No articulation has a geom that collides." if bodies.any() else _NO_ARTICULATION
        )


def props(frame: Frame, canvas: Canvas) -> None:
    """Draws wireframes of the props' collision geoms."""
    bodies = anatomy.of(frame.nominal_model).prop
    if not _draw_wireframes(frame, canvas, bodies):
        canvas.note("No prop has a geom that collides." if bodies.any() else _NO_PROP)


def instance_seeds(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[nbody]` colour seeds, a different one for each body."""
    bodies = np.arange(model.nbody)
    return np.where(bodies > 0, anatomy.of(model).kind * model.nbody + bodies, _STATIC_SEED)


def semantic_seeds(kinds: np.ndarray) -> np.ndarray:
    """Returns a colour seed for each of the given semantic classes."""
    return np.where(kinds > 0, kinds, _STATIC_SEED)


@functools.lru_cache(maxsize=4096)
def rgba(seed: int, saturation_by: float = 1.0, value_by: float = 1.0) -> tuple[float, ...]:
    """Returns a seed's colour, with its saturation and value scaled by the given factors.

    It rounds to single precision wherever MuJoCo does, so that the two colours are equal.
    """
    hue, saturation, value = 0.0, 0.0, _GREYS.get(seed, 0.0)
    if seed >= 0:
        hue, saturation, value = (mujoco.mju_Halton(seed + 1, base) for base in (7, 3, 5))
        saturation, value = 0.5 + 0.5 * saturation, 0.6 + 0.4 * value
    saturation = np.float32(float(np.float32(saturation)) * saturation_by)
    top = np.float32(float(np.float32(value)) * value_by)
    # From HSV to RGB.
    sector, part = divmod(np.float32(hue) * 6, 1)
    low, falling, rising = (top * (1 - saturation * fraction) for fraction in (1, part, 1 - part))
    wheel = (top, falling, low, low, rising, top)
    return (*(float(wheel[(int(sector) - 2 * channel) % 6]) for channel in range(3)), 1.0)


def _paint(frame: Frame, canvas: Canvas, seeds: np.ndarray) -> None:
    """Colours the visible geoms by their bodies' `[nbody]` seeds, and dims sleeping bodies."""
    model, settings = frame.model, canvas.settings
    asleep = np.zeros(model.nbody, bool)
    if settings.sleep and "tree_asleep" in frame.channels:
        asleep = (model.body_treeid >= 0) & (frame.channels["tree_asleep"][model.body_treeid] >= 0)
    elif settings.sleep:
        on_warp = frame.backend == "warp"
        canvas.note("The model has sleep off." if on_warp else "Only Warp has sleep.")
    dimmed = settings.sleep_saturation, settings.sleep_value
    pairs = zip(seeds.tolist(), asleep.tolist(), strict=True)
    colours = np.array([rgba(seed, *dimmed) if sleeps else rgba(seed) for seed, sleeps in pairs])
    visible = anatomy.visible(model)
    canvas.recolour(visible, colours[model.geom_bodyid[visible]])


def _lowest_in_cycle(cycles: np.ndarray) -> np.ndarray:
    """Returns, for each tree, the lowest tree among those that fell asleep with it.

    In `cycles`, each sleeping tree has the index of the next tree of its group. The entry of a tree
    that is awake is negative.
    """
    lowest = np.arange(len(cycles))
    onward = np.where((cycles >= 0) & (cycles < len(cycles)), cycles, lowest)
    for _ in range(len(cycles).bit_length()):
        lowest, onward = np.minimum(lowest, lowest[onward]), onward[onward]
    return lowest


@anatomy.per_model
def _with_islands(model: mujoco.MjModel) -> mujoco.MjModel:
    island_model = copy.copy(model)
    island_model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_ISLAND)
    return island_model


def _draw_wireframes(frame: Frame, canvas: Canvas, bodies: np.ndarray) -> bool:
    """Outlines the collision geoms of a mask of bodies, and returns whether there are any."""
    model, data = frame.model, frame.kinematics
    geoms, edges = _all_edges(model)
    wanted = bodies[model.geom_bodyid[geoms]]
    geoms = geoms[wanted]
    rotations = data.geom_xmat[geoms].reshape(-1, 3, 3).swapaxes(1, 2)
    ends = edges[wanted] @ rotations + data.geom_xpos[geoms, None]
    canvas.wire(ends[:, 0], ends[:, 1], 0.017 * anatomy.body_size(model), _WIREFRAME)
    return len(geoms) > 0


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

"""Rebuilds a model from its stored arrays, and checks that recorded rows will fit it.

Only MuJoCo's compiler can make an `MjModel`. So the stored fields are translated to the running
version, a spec with the same objects is compiled, and the stored values are written into the
result.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import model_arrays, mujoco_log, spec_builder, translation
from batchstudio.history.model.model_arrays import ModelArrays
from batchstudio.history.model.translation import KINDS, StoredModel
from batchstudio.history.schema import labels

_ROW_SIZES = ("nq", "nv", "nu", "na", "nmocap", "neq", "nuserdata", "nsensordata")
_ROW_ADDRESSES = ("jnt_qposadr", "body_mocapid", "actuator_actadr", "sensor_adr")
# The parts of the state that go with something that may be lost.
_OPTIONAL_STATES = {"npluginstate": "plugin", "nplastic": "plastic", "nhistory": "history"}
# No array in the file bounds these sizes, so a damaged one could ask for any amount of memory.
_UNBOUNDED_SIZES = ("nuserdata", "nsensordata", "na", "nhistory")
_MAX_SIZE = 2**24

# Every array of floats is written, except these. The compiler's own values are the right ones.
_COMPILED_PREFIXES = ("flex", "body_margin", "mesh_vert", "mesh_normal", "mesh_texcoord")
# Most integers are addresses, which only the compiler may set. These are plain settings.
_INTEGER_SUFFIXES = (
    *("_group", "limited", "_contype", "_conaffinity", "_sameframe", "_mode", "_castshadow"),
    *("geom_condim", "geom_priority", "pair_dim", "jnt_actgravcomp", "eq_active0"),
    *("cam_projection", "cam_orthographic", "cam_resolution", "cam_output"),
    *("light_type", "light_directional", "light_active", "tex_colorspace", "mat_texuniform"),
    *("tendon_tensionref", "tree_sleep_policy"),
)
# These integers are ids, each of the kind that is given, or -1 for none.
_KIND_OF_REFERENCE = {
    **dict.fromkeys(("geom_matid", "site_matid", "skin_matid", "tendon_matid"), "mat"),
    "flex_matid": "mat",
    "mat_texid": "tex",
    "light_texid": "tex",
    "cam_targetbodyid": "body",
    "light_targetbodyid": "body",
}

# Each array of the meshes, with the part of a mesh that it has a row for.
_PART_OF_FIELD = {
    "mesh_vert": "vert",
    "mesh_normal": "normal",
    "mesh_texcoord": "texcoord",
    "mesh_face": "face",
    "mesh_facenormal": "face",
    "mesh_facetexcoord": "face",
}

Extend = Callable[[mujoco.MjSpec], object]


class Rebuilt(NamedTuple):
    """A model that was rebuilt from its arrays.

    Attributes:
        model: The model, with the same ids, names and sizes of state as the stored one.
        lost: A phrase for each thing that could not be carried, such as "the plugin of actuator
            grip". It is empty if everything was.
    """

    model: mujoco.MjModel
    lost: list[str]


class _CompileError(errors.Error):
    """The running MuJoCo refuses the model, or lays it out in another way."""

    def __init__(self, cause: str, stored: StoredModel) -> None:
        version = ".".join(map(str, stored.version))
        super().__init__(
            f"MuJoCo {mujoco.__version__} cannot rebuild the stored model: {cause}. "
            f"Open it with MuJoCo {version}, which wrote it."
        )


def rebuild(arrays: ModelArrays, extend: Extend = lambda _: None) -> Rebuilt:
    """Returns the model that has these arrays, whichever MuJoCo stored them.

    `extend` may add named geoms, meshes and height fields to the spec, and objects of a kind that
    it has none of. Only geoms then change their ids.

    Raises:
        errors.Error: The arrays are damaged, or this MuJoCo cannot hold the model's state.
    """
    try:
        stored = _translated(arrays)
        # The vertices of an interpolated flex follow nodes, whose layout changes with each version.
        if not stored["flex_interp"].any():
            try:
                return _build(stored, extend)
            except _CompileError:
                # The rules for flexes change often too, and the rest is of use without them.
                if not stored.ids("flex"):
                    raise
            stored = _translated(arrays)
        translation.drop_flexes(stored)
        return _build(stored, extend)
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        # NumPy and MuJoCo's bindings raise these where the arrays do not fit each other.
        raise model_arrays.damaged(errors.describe(error).splitlines()[0]) from error


def _translated(arrays: ModelArrays) -> StoredModel:
    stored = StoredModel(arrays)
    for size in _UNBOUNDED_SIZES:
        if size in stored and not 0 <= stored[size] <= _MAX_SIZE:
            raise model_arrays.damaged(f"its {size} is {stored[size]}")
    for field, size in (("sensor_dim", "nsensordata"), ("actuator_actnum", "na")):
        if (stored[field] < 0).any() or stored[field].sum() != stored[size]:
            raise model_arrays.damaged(f"its {field} does not add up to its {size}")
    translation.translate(stored)
    return stored


def _build(stored: StoredModel, extend: Extend) -> Rebuilt:
    translation.substitute(stored)
    spec = spec_builder.make_spec(stored)
    extend(spec)
    # The compiler's warnings would be about the spec's incomplete values, not about the model.
    with mujoco_log.captured_warnings(), warnings.catch_warnings(action="ignore"):
        try:
            model = spec.compile()
        except (ValueError, mujoco.FatalError) as error:
            cause = " ".join(str(error).removeprefix("Error:").split()).rstrip(".")
            raise _CompileError(cause, stored) from error
    _check_layout(model, stored)
    _restore_mesh_frames(model, stored)
    _take_in_additions(model, stored)
    _write_values(model, stored)
    _clear_spec_names(model, stored)
    refit_boxes(model)
    for size, word in _OPTIONAL_STATES.items():
        if size in stored and stored[size] != getattr(model, size, 0):
            stored.lost.append(f"the {word} state")
    return Rebuilt(model, stored.lost)


def _check_layout(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Refuses a model in which a stored value or a recorded row would go to the wrong object."""
    for field in (*_ROW_SIZES, *_ROW_ADDRESSES):
        if not np.array_equal(getattr(model, field), stored[field]):
            raise _CompileError(f"it gives another {field}", stored)
    for kind, word in KINDS.items():
        wanted = dict.fromkeys(stored.spec_name(kind, index) for index in stored.ids(kind))
        if [name for name in labels.given_names(model, kind) if name in wanted] != list(wanted):
            raise _CompileError(f"it gives a {word} another id", stored)


def _take_in_additions(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Gives the stored fields the compiled rows of what has been added to the spec."""
    own = {stored.spec_name("geom", index): name for index, name in enumerate(stored.names["geom"])}
    if model.ngeom == len(own):
        return
    names = labels.given_names(model, "geom")
    stored.names["geom"] = [own.get(name, name) for name in names]
    is_own = [name in own for name in names]
    for field, current in model_arrays.fields_of(model):
        kind = field.partition("_")[0]
        if kind in ("geom", "mesh", "hfield") and field in stored and _is_written(field, current):
            values = stored[field]
            stored.fields[field] = current.copy()
            stored[field][is_own if kind == "geom" else slice(len(values))] = values


def _write_values(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Writes every stored value for which the model has a place.

    This makes the numbers exact, and keeps the edits that were made after compiling.
    """
    for field, current in model_arrays.fields_of(model):
        # Older bindings show some colours of `vis` as empty arrays, which cannot be written.
        if field not in stored or not current.size or not _is_written(field, current):
            continue
        values = stored[field]
        if values.shape != current.shape:
            # The plastic state is named as a whole if its size has changed.
            if values.any() and field != "key_plastic":
                stored.lost.append(f"the field {field}")
        elif current.ndim:
            _check_references(stored, field)
            current[...] = values
        elif values != current:
            model_arrays.set_field(model, field, values.item())
    # A recorded row may activate the stand-in for a lost equality, so it must have no effect.
    stand_ins = stored["eq_type"] == translation.UNKNOWN
    model.eq_obj1id[stand_ins] = 0
    model.eq_data[stand_ins] = 0


def _clear_spec_names(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Takes away the names that unnamed objects were given for the spec."""
    # The text of the names cannot be changed, but its first terminator is an empty string.
    empty = model.names.index(0)
    for kind in KINDS:
        unnamed = [index for index, name in enumerate(stored.names[kind]) if not name]
        getattr(model, f"name_{kind}adr")[unnamed] = empty


def _is_written(field: str, current: np.ndarray) -> bool:
    if field.startswith(("opt.", "vis.", "stat.", "flg_")) or field in _KIND_OF_REFERENCE:
        return True
    if field.startswith(_COMPILED_PREFIXES):
        return False
    return current.dtype.kind == "f" or field.endswith(_INTEGER_SUFFIXES)


def _check_references(stored: StoredModel, field: str) -> None:
    if field in _KIND_OF_REFERENCE:
        count = len(stored.ids(_KIND_OF_REFERENCE[field]))
        if ((stored[field] < -1) | (stored[field] >= count)).any():
            raise model_arrays.damaged(f"its {field} is out of range")


def _restore_mesh_frames(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Writes the stored meshes into the compiled model, and turns what was derived from them.

    The compiler moves each mesh to its centre of mass and its principal axes. For a mesh that was
    compiled before, it may choose another frame than it did then. That would look the same, but a
    recording's randomised `geom_pos` and `geom_quat` would no longer fit.

    Call it while `mesh_quat` still holds the rotations that the compiler chose.
    """
    for index in stored.ids("mesh"):
        for field, part in _PART_OF_FIELD.items():
            start = getattr(model, f"mesh_{part}adr")[index]
            if start >= 0:
                count = getattr(model, f"mesh_{part}num")[index]
                getattr(model, field)[start : start + count] = stored.part_rows(field, part, index)
        start = model.mesh_polyadr[index]
        normals = model.mesh_polynormal[start : start + model.mesh_polynum[index]]
        # MuJoCo 3.3.0 gives a polygon with no area a normal that is not finite.
        with np.errstate(invalid="ignore"):
            normals[:] = normals @ _matrix(model.mesh_quat[index]).T
        if model.mesh_graphadr[index] >= 0:
            _restore_hull(model, index)
    if hasattr(model, "mesh_octnum"):
        # Some versions make an octree for a tactile sensor. Its cells cannot be turned.
        stored.lose("signed distance field", "mesh", np.flatnonzero(model.mesh_octnum > 0))


def _restore_hull(model: mujoco.MjModel, index: int) -> None:
    """Updates the tables with which newer versions find a hull's farthest vertex quickly."""
    on_hull, _ = spec_builder.read_hull(model.mesh_graph[model.mesh_graphadr[index] :])
    vertices = model.mesh_vert[model.mesh_vertadr[index] + on_hull]
    if hasattr(model, "mesh_extrema"):
        directions = np.indices((3, 3, 3)).reshape(3, -1) - 1
        model.mesh_extrema[index] = (vertices @ directions).argmax(axis=0)
    if hasattr(model, "mesh_hullvertadr") and (start := model.mesh_hullvertadr[index]) >= 0:
        ranges = model.mesh_hullblk[start : start + len(on_hull)]
        blocks = slice(ranges.min(), ranges.max())
        # A block has the x of four neighbours, then their y, then their z.
        neighbours = vertices[model.mesh_hulledge_id[blocks]]
        model.mesh_hulledge_vert[blocks] = neighbours.transpose(0, 2, 1).reshape(-1, 12)


def refit_boxes(model: mujoco.MjModel) -> None:
    """Fits the trees of bounding boxes to geoms and meshes that were moved after compiling.

    MuJoCo skips a collision or a ray where it misses these boxes. Each tree keeps its shape.
    """
    for body in np.flatnonzero(model.body_bvhadr >= 0):
        nodes = slice(model.body_bvhadr[body], model.body_bvhadr[body] + model.body_bvhnum[body])
        geoms = model.bvh_nodeid[nodes]
        corners = [_geom_corners(model, geom) for geom in geoms[geoms >= 0]]
        _refit_tree(model, nodes, np.reshape(corners, (-1, 8, 3)))
    for mesh in np.flatnonzero(model.mesh_bvhadr >= 0):
        nodes = slice(model.mesh_bvhadr[mesh], model.mesh_bvhadr[mesh] + model.mesh_bvhnum[mesh])
        faces = model.bvh_nodeid[nodes]
        vertices = model.mesh_face[model.mesh_faceadr[mesh] + faces[faces >= 0]]
        _refit_tree(model, nodes, model.mesh_vert[model.mesh_vertadr[mesh] + vertices])


def _matrix(quat: np.ndarray) -> np.ndarray:
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, quat)
    return matrix.reshape(3, 3)


def _geom_corners(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """Returns the corners of a geom's box in its body's inertial frame, as `[8, 3]`."""
    signs = 2 * np.indices((2, 2, 2)).reshape(3, -1).T - 1
    in_geom = model.geom_aabb[geom, :3] + signs * model.geom_aabb[geom, 3:]
    in_body = model.geom_pos[geom] + in_geom @ _matrix(model.geom_quat[geom]).T
    body = model.geom_bodyid[geom]
    return (in_body - model.body_ipos[body]) @ _matrix(model.body_iquat[body])


def _refit_tree(model: mujoco.MjModel, nodes: slice, points: np.ndarray) -> None:
    """Fits one tree, given the points that each of its leaves holds, as `[leaves, points, 3]`."""
    is_leaf = model.bvh_nodeid[nodes] >= 0
    depths = model.bvh_depth[nodes]
    low = np.zeros((len(is_leaf), 3))
    high = np.zeros_like(low)
    low[is_leaf] = points.min(axis=1)
    high[is_leaf] = points.max(axis=1)
    for depth in np.unique(depths[~is_leaf])[::-1]:
        parents = np.flatnonzero(~is_leaf & (depths == depth))
        children = model.bvh_child[nodes][parents]
        # A missing child is -1. Its sibling takes its place.
        children = np.where(children >= 0, children, children[:, ::-1])
        low[parents] = low[children].min(axis=1)
        high[parents] = high[children].max(axis=1)
    # The compiler gives a flat box some thickness too.
    half_sizes = np.maximum((high - low) / 2, 1e-14)
    model.bvh_aabb[nodes] = np.hstack([(high + low) / 2, half_sizes])

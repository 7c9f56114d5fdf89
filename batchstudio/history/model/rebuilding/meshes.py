"""Adds a stored model's meshes to a spec, and puts them back in their own frames afterwards.

The compiler moves each mesh to its centre of mass and its principal axes, and moves its geoms to
match. For a mesh that was compiled before, it may choose another frame than it did then. That
would look the same, but a recording's randomised `geom_pos` and `geom_quat` would no longer fit.
"""

import mujoco
import numpy as np

from batchstudio.history.model import model_arrays
from batchstudio.history.model.model_arrays import StoredModel

# Each array of the meshes, with the part of a mesh that it has a row for.
_PART_OF_FIELD = {
    "mesh_vert": "vert",
    "mesh_normal": "normal",
    "mesh_texcoord": "texcoord",
    "mesh_face": "face",
    "mesh_facenormal": "face",
    "mesh_facetexcoord": "face",
}
# So many faces of a convex hull are enough to tell whether it leaves out some of its mesh.
_FACES_TO_TEST = 128


def add_meshes(spec: mujoco.MjSpec, stored: StoredModel) -> None:
    for index in stored.ids("mesh"):
        mesh = spec.add_mesh()
        mesh.name = stored.spec_name("mesh", index)
        # Bodies have their stored inertias. This is the one method that accepts a flat mesh.
        mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
        mesh.uservert = _vertices_for_hull(stored, index).ravel().tolist()
        mesh.userface = _indices(stored, "mesh_face", "vert", index)
        mesh.usernormal = _rows(stored, "mesh_normal", index).ravel().tolist()
        normal_indices = _indices(stored, "mesh_facenormal", "normal", index)
        if hasattr(mesh, "userfacenormal"):
            mesh.userfacenormal = normal_indices
        if stored["mesh_texcoordadr"][index] >= 0:
            mesh.usertexcoord = _rows(stored, "mesh_texcoord", index).ravel().tolist()
            mesh.userfacetexcoord = _indices(stored, "mesh_facetexcoord", "texcoord", index)
        if hasattr(mesh, "needhull"):
            mesh.needhull = bool(stored["mesh_graphadr"][index] >= 0)


def restore_frames(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Writes the stored meshes into the compiled model, and turns what was derived from them.

    Call it while `mesh_quat` still holds the rotations that the compiler chose.
    """
    for index in stored.ids("mesh"):
        for field, part in _PART_OF_FIELD.items():
            start = getattr(model, f"mesh_{part}adr")[index]
            if start >= 0:
                count = getattr(model, f"mesh_{part}num")[index]
                getattr(model, field)[start : start + count] = _rows(stored, field, index)
        rotation = np.empty(9)
        mujoco.mju_quat2Mat(rotation, model.mesh_quat[index])
        start = model.mesh_polyadr[index]
        normals = model.mesh_polynormal[start : start + model.mesh_polynum[index]]
        # MuJoCo 3.3.0 gives a polygon with no area a normal that is not finite.
        with np.errstate(invalid="ignore"):
            normals[:] = normals @ rotation.reshape(3, 3).T
        if model.mesh_graphadr[index] >= 0:
            _restore_hull(model, index)
    if hasattr(model, "mesh_octnum"):
        # Some versions make an octree for a tactile sensor. Its cells cannot be turned.
        stored.lose("signed distance field", "mesh", np.flatnonzero(model.mesh_octnum > 0))


def _rows(stored: StoredModel, field: str, index: int) -> np.ndarray:
    part = _PART_OF_FIELD[field]
    return stored.rows(field, stored[f"mesh_{part}adr"][index], stored[f"mesh_{part}num"][index])


def _indices(stored: StoredModel, field: str, part: str, index: int) -> list[int]:
    """Returns the corners of a mesh's faces, as indices into its vertices, normals or so."""
    indices = _rows(stored, field, index)
    if ((indices < 0) | (indices >= stored[f"mesh_{part}num"][index])).any():
        raise model_arrays.damaged(f"its {field} is out of range")
    return indices.ravel().tolist()


def _read_hull(graph: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices and the faces of the hull at the start of `graph`, as vertex ids."""
    vertices, faces = graph[:2].tolist()
    first_face = 2 + 3 * vertices + 3 * faces
    return (
        graph[2 + vertices : 2 + 2 * vertices],
        graph[first_face : first_face + 3 * faces].reshape(-1, 3),
    )


def _vertices_for_hull(stored: StoredModel, index: int) -> np.ndarray:
    """Returns vertices from which the compiler makes the same convex hull as the stored one.

    They are the mesh's own, unless `maxhullvert` made the hull smaller than the mesh. Then the
    vertices that it left out are moved inside it until the model is compiled.
    """
    vertices = _rows(stored, "mesh_vert", index).astype(float)
    if (start := stored["mesh_graphadr"][index]) < 0:
        return vertices
    on_hull, faces = _read_hull(stored["mesh_graph"][start:])
    corners = vertices[faces[:_FACES_TO_TEST]]
    directions = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    heights = vertices @ directions.T
    excess = heights.max(axis=0) - heights[on_hull].max(axis=0)
    if (excess <= 1e-5 * np.ptp(heights, axis=0)).all():
        return vertices
    centre = vertices[on_hull].mean(axis=0)
    moved = centre + 0.01 * (vertices - centre)
    moved[on_hull] = vertices[on_hull]
    return moved


def _restore_hull(model: mujoco.MjModel, index: int) -> None:
    """Updates the tables with which newer versions find a hull's farthest vertex quickly."""
    on_hull, _ = _read_hull(model.mesh_graph[model.mesh_graphadr[index] :])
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

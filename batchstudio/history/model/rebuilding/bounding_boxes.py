"""Fits a model's trees of bounding boxes to geoms and meshes that were moved after compiling.

MuJoCo skips a collision or a ray where it misses these boxes.
"""

import mujoco
import numpy as np


def refit(model: mujoco.MjModel) -> None:
    """Recomputes `bvh_aabb` for every body and mesh. The shape of each tree stays as it is."""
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

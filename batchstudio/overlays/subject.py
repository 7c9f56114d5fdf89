"""Finds the robot in a model: the articulation with the most degrees of freedom, or else a prop."""

import mujoco
import numpy as np

from batchstudio.overlays import anatomy


@anatomy.per_model
def torso(model: mujoco.MjModel) -> int:
    """Returns the robot's first moving body."""
    roots = model.dof_bodyid[model.tree_dofadr]
    # The bonus of `nv` ranks every articulation above every prop.
    bonus = np.where(anatomy.of(model).articulated[roots], model.nv, 0)
    return int(roots[np.argmax(model.tree_dofnum + bonus)])


def label_point(model: mujoco.MjModel, data: mujoco.MjData) -> tuple[float, float, float]:
    """Returns the point above the torso at the height of the centre of the robot's highest geom."""
    body, z_indices = _torso_and_z_indices(model)
    x, y, z = data.xpos[body].tolist()
    return x, y, max([z, *data.geom_xpos.take(z_indices).tolist()])


def bottom(model: mujoco.MjModel, data: mujoco.MjData) -> float:
    """Returns the height of the centre of the robot's lowest geom."""
    body, z_indices = _torso_and_z_indices(model)
    return float(data.geom_xpos.take(z_indices).min(initial=data.xpos[body, 2]))


@anatomy.per_model
def _torso_and_z_indices(model: mujoco.MjModel) -> tuple[int, np.ndarray]:
    """Returns the torso, and the indices of the robot's geoms' z in the flattened `geom_xpos`."""
    in_robot = model.body_treeid[model.geom_bodyid] == model.body_treeid[torso(model)]
    return torso(model), 3 * np.flatnonzero(in_robot) + 2

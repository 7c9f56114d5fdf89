"""The space that one env takes, by which the grid is spaced and cameras are aimed."""

import dataclasses
import functools
from typing import Any

import mujoco
import numpy as np

from batchstudio.overlays import subject

_TERRAIN_RATIO = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Footprint:
    """The space that one env takes.

    Attributes:
        side: The longest side of the box round everything but planes, at `qpos0`.
        robot_side: The same for the geoms that can move.
        base: The middle of that box's underside, or the point on the floor below it.
        height: From `base` to the top of the box.
        drift: `[nq, 3]`, which takes `qpos - qpos0` to how far the robot has wandered. It is zero
            unless the robot roams over bare planes, and can be held in its cell unnoticed.
    """

    side: float
    robot_side: float
    base: np.ndarray
    height: float
    drift: np.ndarray

    @functools.cached_property
    def roams(self) -> bool:
        return bool(self.drift.any())

    @property
    def is_terrain(self) -> bool:
        """Whether the robot would be a speck in a view of all of its scenery."""
        return self.side > _TERRAIN_RATIO * self.robot_side

    @property
    def subject_side(self) -> float:
        """The size of what the camera follows and the ring goes round."""
        return self.robot_side if self.is_terrain else self.side

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
        turn = data.geom_xmat[solid].reshape(-1, 3, 3)
        centres = data.geom_xpos[solid] + np.einsum("gij,gj->gi", turn, model.geom_aabb[solid, :3])
        reach = np.einsum("gij,gj->gi", np.abs(turn), model.geom_aabb[solid, 3:])
        torso = subject.torso(model)
        points = np.vstack([centres - reach, centres + reach, data.xpos[torso]])
        low, high = points.min(axis=0), points.max(axis=0)
        side = float((high - low).max()) or float(model.stat.extent)
        level = ~solid & (data.geom_xmat[:, 8] > 0.999)
        floor = data.geom_xpos[level, 2].max() if level.any() else low[2]
        base = np.array([*(low + high)[:2] / 2, floor])

        drift = np.zeros((model.nq, 3))
        scenery = solid & (model.body_weldid[model.geom_bodyid] == 0)
        if not scenery.any() and (
            model.ntree == 1 or model.tree_dofnum[model.body_treeid[torso]] > 6
        ):
            for joint in np.flatnonzero(model.jnt_bodyid == torso):
                address = model.jnt_qposadr[joint]
                if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
                    drift[address : address + 2, :2] = np.eye(2)
                elif model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
                    drift[address, :2] = data.xaxis[joint, :2]
        moving = ~scenery[solid]
        corners = np.vstack(
            [(centres - reach)[moving], (centres + reach)[moving], data.xpos[torso]]
        )
        robot_side = float(np.ptp(corners, axis=0).max()) or side
        return cls(side, robot_side, base, max(float(high[2] - floor), 0.0), drift)

"""The space that one env takes. It sets the spacing of the grid and the aim of cameras."""

import dataclasses
import functools

import mujoco
import numpy as np

from batchstudio.overlays import subject

_TERRAIN_RATIO = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Footprint:
    """The space that one env takes.

    Attributes:
        side: The longest side of the box around everything but planes, at `qpos0`.
        robot_side: The same for the geoms that can move.
        base: The middle of that box's underside, or the point on the floor below it.
        height: From `base` to the top of the box.
        drift: The `[nq, 3]` matrix that maps `qpos - qpos0` to the robot's horizontal displacement.
            It is zero unless the robot moves over nothing but planes. Only then can the grid keep
            the robot in its cell without a visible change to the scene.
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
        """Whether the static geoms are so large that the robot is tiny in a view of them all."""
        return self.side > _TERRAIN_RATIO * self.robot_side

    @property
    def subject_side(self) -> float:
        """The size of what the camera follows and the selection ring surrounds."""
        return self.robot_side if self.is_terrain else self.side

    @classmethod
    def of(cls, model: mujoco.MjModel) -> "Footprint":
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
        rotations = data.geom_xmat[solid].reshape(-1, 3, 3)
        centres = data.geom_xpos[solid] + np.einsum(
            "gij,gj->gi", rotations, model.geom_aabb[solid, :3]
        )
        half_sizes = np.einsum("gij,gj->gi", np.abs(rotations), model.geom_aabb[solid, 3:])
        torso = subject.torso(model)
        points = np.vstack([centres - half_sizes, centres + half_sizes, data.xpos[torso]])
        low, high = points.min(axis=0), points.max(axis=0)
        side = float((high - low).max()) or float(model.stat.extent)
        # Element 8 of `xmat` is the vertical part of the plane's normal.
        is_floor = ~solid & (data.geom_xmat[:, 8] > 0.999)
        floor = data.geom_xpos[is_floor, 2].max() if is_floor.any() else low[2]
        base = np.array([*(low + high)[:2] / 2, floor])

        drift = np.zeros((model.nq, 3))
        static = solid & (model.body_weldid[model.geom_bodyid] == 0)
        is_robot = model.ntree == 1 or model.tree_dofnum[model.body_treeid[torso]] > 6
        if not static.any() and is_robot:
            for joint in np.flatnonzero(model.jnt_bodyid == torso):
                address = model.jnt_qposadr[joint]
                if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
                    drift[address : address + 2, :2] = np.eye(2)
                elif model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
                    drift[address, :2] = data.xaxis[joint, :2]
        moving = ~static[solid]
        corners = np.vstack(
            [(centres - half_sizes)[moving], (centres + half_sizes)[moving], data.xpos[torso]]
        )
        robot_side = float(np.ptp(corners, axis=0).max()) or side
        return cls(side, robot_side, base, max(float(high[2] - floor), 0.0), drift)

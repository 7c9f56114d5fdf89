"""The space that one env takes. It sets the spacing of the grid and the aim of cameras."""

import dataclasses
import functools
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.history.model import anatomy

_TERRAIN_RATIO = 12
# The distance at which two robots no longer overlap, in sides of a robot.
_CLEARANCE = 1.2
# A mounted robot counts as raised if the floor is this share of its size below it.
_RAISED_RATIO = 0.25


class _RaisedBox(NamedTuple):
    """A box, by the middle of its underside, its longest side and its height."""

    base: np.ndarray
    side: float
    height: float

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray, floor: float) -> "_RaisedBox | None":
        side = float((high - low).max())
        if low[2] - floor < _RAISED_RATIO * side:
            return None
        return cls(np.array([*(low + high)[:2] / 2, low[2]]), side, float(high[2] - low[2]))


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
        carrier: The mocap body on which the robot is mounted, unless it stands on a terrain. mjlab
            and Newton put each env's arm at its own place in that way.
        is_mobile: Whether the robot has a free joint.
        scenery: `[ngeom]`, whether each geom is the same in every pose.
        raised: The robot's own box, if it is mounted well above the floor, as a hand is.
    """

    side: float
    robot_side: float
    base: np.ndarray
    height: float
    drift: np.ndarray
    carrier: int | None
    is_mobile: bool
    scenery: np.ndarray
    raised: _RaisedBox | None

    @functools.cached_property
    def roams(self) -> bool:
        return bool(self.drift.any())

    @property
    def is_terrain(self) -> bool:
        """Whether the static geoms are so large that the robot is tiny in a view of them all."""
        return self.side > _TERRAIN_RATIO * self.robot_side

    @property
    def is_shared(self) -> bool:
        """Whether all envs are drawn on one terrain, each where it is."""
        return self.is_terrain and self.is_mobile

    @property
    def subject_side(self) -> float:
        """The size of what the camera follows and the selection ring surrounds."""
        if self.raised is not None:
            return self.raised.side
        return self.robot_side if self.is_terrain else self.side

    @property
    def subject_height(self) -> float:
        """The height of that above its `ground_point`."""
        if self.raised is not None:
            return self.raised.height
        return self.robot_side if self.is_terrain else self.height

    def displacements(self, model: mujoco.MjModel, poses: np.ndarray) -> np.ndarray:
        """Returns how far each env is from where the model has it, as `[envs, 3]`.

        Each of `poses` is `qpos`, followed by `mocap_pos`.
        """
        moved = (poses[:, : model.nq] - model.qpos0) @ self.drift
        if self.carrier is not None:
            first = model.nq + 3 * model.body_mocapid[self.carrier]
            moved[:, :2] += poses[:, first : first + 2] - model.body_pos[self.carrier, :2]
        return moved

    def ground_point(self, model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
        """Returns the point on which an env stands, in its world frame."""
        if self.raised is None and (self.roams or self.is_terrain):
            x, y, _ = data.xpos[anatomy.torso(model)]
            return np.array(
                [x, y, anatomy.bottom(model, data) if self.is_terrain else self.base[2]]
            )
        pose = np.concatenate([data.qpos, data.mocap_pos.ravel()])
        rest = self.base if self.raised is None else self.raised.base
        return rest + self.displacements(model, pose[None])[0]

    def covering(self, ground_points: np.ndarray, selected: int) -> list[bool]:
        """Returns whether each env would be drawn through the selected one, on a shared terrain."""
        distances = np.linalg.norm(ground_points - ground_points[selected], axis=1)
        is_other = np.arange(len(distances)) != selected
        return (self.is_shared & is_other & (distances < _CLEARANCE * self.robot_side)).tolist()

    @staticmethod
    @anatomy.per_model
    def of(model: mujoco.MjModel) -> "Footprint":
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
        lows, highs = _boxes(model, data)
        torso = anatomy.torso(model)
        points = np.vstack([lows[solid], highs[solid], data.xpos[torso]])
        low, high = points.min(axis=0), points.max(axis=0)
        side = float((high - low).max()) or float(model.stat.extent)
        is_floor = level_planes(model, data)
        floor = data.geom_xpos[is_floor, 2].max() if is_floor.any() else low[2]
        base = np.array([*(low + high)[:2] / 2, floor])

        drift = np.zeros((model.nq, 3))
        static = solid & (model.body_weldid[model.geom_bodyid] == 0)
        is_robot = model.ntree == 1 or model.tree_dofnum[model.body_treeid[torso]] > 6
        root = model.body_rootid[torso]
        own = solid & (model.body_rootid[model.geom_bodyid] == root)
        # A cart's rail may be on a mocap body.
        has_mount = (own & (model.body_treeid[model.geom_bodyid] < 0)).any()
        if not static.any() and not has_mount and is_robot:
            for joint in np.flatnonzero(model.jnt_bodyid == torso):
                address = model.jnt_qposadr[joint]
                if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
                    drift[address : address + 2, :2] = np.eye(2)
                elif model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
                    drift[address, :2] = data.xaxis[joint, :2]
        moving = solid & ~static
        corners = np.vstack([lows[moving], highs[moving], data.xpos[torso]])
        robot_side = float(np.ptp(corners, axis=0).max()) or side
        on_mocap = model.body_mocapid[model.body_rootid] >= 0
        scenery = (model.body_weldid[model.geom_bodyid] == 0) & ~on_mocap[model.geom_bodyid]
        is_on_terrain = (scenery & solid).any() and side > _TERRAIN_RATIO * robot_side
        carrier = int(root) if on_mocap[torso] and not is_on_terrain else None
        is_mobile = bool(model.body_dofnum[torso] == 6)
        height = max(float(high[2] - floor), 0.0)
        is_mounted = own.any() and not model.body_dofnum[root] and not drift.any() and not is_mobile
        raised = _RaisedBox.of(lows[own].min(0), highs[own].max(0), floor) if is_mounted else None
        return Footprint(side, robot_side, base, height, drift, carrier, is_mobile, scenery, raised)


def level_planes(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """Returns `[ngeom]`, whether each geom is a plane that faces straight up."""
    # Element 8 of `xmat` is the vertical part of the plane's normal.
    return (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 0.999)


def _boxes(model: mujoco.MjModel, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and the highest corner of each geom's box, in the world frame."""
    rotations = data.geom_xmat.reshape(-1, 3, 3)
    centres = data.geom_xpos + np.einsum("gij,gj->gi", rotations, model.geom_aabb[:, :3])
    half_sizes = np.einsum("gij,gj->gi", np.abs(rotations), model.geom_aabb[:, 3:])
    return centres - half_sizes, centres + half_sizes

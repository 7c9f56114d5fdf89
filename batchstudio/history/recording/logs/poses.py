"""Makes `qpos` and `qvel` from the parts of the state that a robot can log."""

from collections.abc import Mapping

import mujoco
import numpy as np

from batchstudio.history.model import anatomy
from batchstudio.history.recording.logs import columns
from batchstudio.history.recording.logs.columns import (
    BASE_ANG_VEL,
    BASE_POS,
    BASE_QUAT,
    JOINT_POS,
    JOINT_VEL,
)

# In metres, between the floor and the lowest point that a robot in the air reaches.
_CLEARANCE = 0.15
_SAMPLED_ROWS = 512


def base_joint(model: mujoco.MjModel) -> int | None:
    """Returns the free joint of the robot's torso, if it has one."""
    joint = int(model.body_jntadr[anatomy.torso(model)]) if model.nv else -1
    return joint if joint >= 0 and model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE else None


def parts_of(model: mujoco.MjModel, has_qvel: bool) -> list[str]:
    """Returns the quantities that a whole `qpos`, and perhaps a whole `qvel`, give."""
    of_base = [BASE_QUAT, *[BASE_ANG_VEL] * has_qvel, BASE_POS]
    return [JOINT_POS, *[JOINT_VEL] * has_qvel, *(() if base_joint(model) is None else of_base)]


def state_of(
    model: mujoco.MjModel,
    parts: Mapping[str, np.ndarray],
    time: np.ndarray,
    has_position: np.ndarray,
    has_rate: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `qpos` and `qvel`. A velocity that is not given is the positions' difference.

    Args:
        model: Its first keyframe, or else `qpos0`, has the positions that are not given.
        parts: Each logged quantity, as `[steps, ...]`. The angular velocity is in the base's frame.
        time: The seconds of each row.
        has_position: Whether each hinge and slide has a logged position.
        has_rate: The same for its velocity.
    """
    joints, base = columns.scalar_joints(model), base_joint(model)
    qpos = np.tile(model.key_qpos[0] if model.nkey else model.qpos0, (len(time), 1))
    qpos[:, model.jnt_qposadr[joints[has_position]]] = parts[JOINT_POS][:, has_position]
    if base is not None:
        at = model.jnt_qposadr[base]
        if BASE_QUAT in parts:
            # An IMU gives zeros until it is ready.
            norms = np.linalg.norm(parts[BASE_QUAT], axis=1, keepdims=True)
            np.divide(parts[BASE_QUAT], norms, out=qpos[:, at + 3 : at + 7], where=norms != 0)
        if BASE_POS in parts:
            qpos[:, at : at + 3] = parts[BASE_POS]
        else:
            qpos[:, at + 2] += _lift(model, qpos)
    qvel = differences(model, qpos, time)
    if JOINT_VEL in parts:
        qvel[:, model.jnt_dofadr[joints[has_rate]]] = parts[JOINT_VEL][:, has_rate]
    if base is not None and BASE_ANG_VEL in parts:
        qvel[:, model.jnt_dofadr[base] + 3 : model.jnt_dofadr[base] + 6] = parts[BASE_ANG_VEL]
    return qpos, qvel


def of_euler(angles: np.ndarray) -> np.ndarray:
    """Returns the quaternions of `[steps, 3]` roll, pitch and yaw, about fixed axes as in ROS."""
    found = np.empty((len(angles), 4))
    for quaternion, each in zip(found, angles, strict=True):
        mujoco.mju_euler2Quat(quaternion, each, "XYZ")
    return found


def is_upright(quaternions: np.ndarray) -> np.ndarray:
    """Returns whether each of `[..., 4]` quaternions tilts by under 45 degrees."""
    w, x, y, z = quaternions.T
    return x * x + y * y < np.tan(np.pi / 8) ** 2 * (w * w + z * z)


def differences(model: mujoco.MjModel, qpos: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Returns the mean velocity from the row before each one to the row after it."""
    qvel, last = np.zeros((len(qpos), model.nv)), len(qpos) - 1
    for row in range(len(qpos) if last else 0):
        before, after = max(row - 1, 0), min(row + 1, last)
        seconds = time[after] - time[before]
        mujoco.mj_differentiatePos(model, qvel[row], seconds, qpos[before], qpos[after])
    # A bad position must not show up a row early, as a bad velocity.
    return np.where(np.isfinite(qvel), qvel, 0)


def _lift(model: mujoco.MjModel, qpos: np.ndarray) -> float:
    """Returns how far to raise the base, so that the robot stays clear of what is under it."""
    data = mujoco.MjData(model)
    is_robot = model.body_rootid[model.geom_bodyid] == model.body_rootid[anatomy.torso(model)]
    corners = []
    for pose in qpos[:: len(qpos) // _SAMPLED_ROWS + 1]:
        if np.isfinite(pose).all():
            data.qpos[:] = pose
            mujoco.mj_kinematics(model, data)
            corners.append(_boxes(model, data)[:, is_robot])
    if not corners or not is_robot.any():
        return 0.0
    own = np.concatenate(corners, axis=1)
    low, high, others = own[0].min(axis=0), own[1].max(axis=0), _boxes(model, data)
    is_near = ((others[0] < high) & (others[1] > low))[:, :2].all(axis=1)
    is_ground = is_near & ~is_robot & anatomy.of(model).collides & (others[0, :, 2] < high[2])
    is_plane = model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)
    tops = np.where(is_plane, data.geom_xpos[:, 2], others[1, :, 2])[is_ground]
    return float((tops.max() if len(tops) else 0) + _CLEARANCE - low[2])


def _boxes(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """Returns `[2, ngeom, 3]`, the lowest and the highest corner of a box around each geom."""
    frames = data.geom_xmat.reshape(-1, 3, 3)
    centres = data.geom_xpos + np.einsum("gij,gj->gi", frames, model.geom_aabb[:, :3])
    halves = np.einsum("gij,gj->gi", np.abs(frames), model.geom_aabb[:, 3:])
    return np.stack([centres - halves, centres + halves])

"""Sorts a model's joints, poses its bodies, and measures how they are turned."""

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio.history.model import anatomy

FREE, SLIDE, HINGE = (
    int(getattr(mujoco.mjtJoint, f"mjJNT_{name}")) for name in ("FREE", "SLIDE", "HINGE")
)
_ON_JOINT = int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)


def is_disabled(model: mujoco.MjModel, *flags: str) -> bool:
    """Returns whether a model has any of some flags of `mjtDisableBit`, such as `LIMIT`."""
    bits = (int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}", 0)) for flag in flags)
    return any(model.opt.disableflags & bit for bit in bits)


def free_joints(model: mujoco.MjModel) -> np.ndarray:
    return np.flatnonzero(model.jnt_type == FREE)


def scalar_joints(model: mujoco.MjModel) -> np.ndarray:
    """Returns the ids of the hinges and slides."""
    return np.flatnonzero(np.isin(model.jnt_type, (HINGE, SLIDE)))


def joint_of_actuator(model: mujoco.MjModel) -> np.ndarray:
    """Returns the joint that each actuator drives, or -1 if it acts on something else."""
    return np.where(np.isin(model.actuator_trntype, _ON_JOINT), model.actuator_trnid[:, 0], -1)


@anatomy.per_model
def lineage(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[nbody, nbody]`, whether the first body is the second or one of its ancestors."""
    found = np.eye(model.nbody, dtype=bool)
    for body in range(1, model.nbody):
        found[:, body] |= found[:, model.body_parentid[body]]
    return found


@anatomy.per_model
def free_joint_of_body(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[nbody]`, the free joint of each body's tree, or -1 if it has none."""
    found = np.full(model.nbody, -1)
    for joint in free_joints(model):
        found[lineage(model)[model.jnt_bodyid[joint]]] = joint
    return found


def base_joint(model: mujoco.MjModel) -> int | None:
    """Returns the free joint of the robot's torso, if it has one."""
    joint = int(free_joint_of_body(model)[anatomy.torso(model)]) if model.nv else -1
    return joint if joint >= 0 else None


def prop_joints(model: mujoco.MjModel) -> np.ndarray:
    """Returns the free joints of the loose objects."""
    joints = free_joints(model)
    return joints[anatomy.of(model).prop[model.jnt_bodyid[joints]]]


def posed(
    model: mujoco.MjModel, joints: np.ndarray | None = None, positions: npt.ArrayLike = 0
) -> mujoco.MjData:
    """Returns the kinematics of the model's own pose, with some hinges and slides moved."""
    data = mujoco.MjData(model)
    if joints is not None:
        data.qpos[model.jnt_qposadr[joints]] = positions
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon):
        stage(model, data)
    return data


def bounds(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> np.ndarray:
    """Returns `[geoms, 2, 3]`, the lowest and the highest corner of a box around each geom."""
    frames, boxes = data.geom_xmat[geoms].reshape(-1, 3, 3), model.geom_aabb[geoms]
    centres = data.geom_xpos[geoms] + np.einsum("gij,gj->gi", frames, boxes[:, :3])
    halves = np.einsum("gij,gj->gi", np.abs(frames), boxes[:, 3:])
    return np.stack([centres - halves, centres + halves], axis=1)


def rotations(quaternions: np.ndarray) -> np.ndarray:
    """Returns the `[..., 3, 3]` matrices of `[..., 4]` quaternions. That of zeros is NaN."""
    with np.errstate(all="ignore"):
        units = quaternions / np.linalg.norm(quaternions.astype(float), axis=-1, keepdims=True)
    real, axis = units[..., None, :1], units[..., None, 1:]
    twice = 2 * np.cross(axis, np.eye(3))
    return (np.eye(3) + real * twice + np.cross(axis, twice)).swapaxes(-1, -2)


def euler_angles(matrices: np.ndarray) -> np.ndarray:
    """Returns `[..., 3]`, the roll, the pitch and the yaw of each matrix."""
    roll = np.arctan2(matrices[..., 2, 1], matrices[..., 2, 2])
    yaw = np.arctan2(matrices[..., 1, 0], matrices[..., 0, 0])
    return np.stack([roll, -np.arcsin(matrices[..., 2, 0].clip(-1, 1)), yaw], axis=-1)


def tilts(model: mujoco.MjModel, joint: int, qpos: np.ndarray) -> np.ndarray:
    """Returns the degrees by which a free joint leans away from `qpos0` in `[..., nq]` poses."""
    at = slice(model.jnt_qposadr[joint] + 3, model.jnt_qposadr[joint] + 7)
    up, upright = (rotations(each[..., at])[..., 2, :] for each in (qpos, model.qpos0))
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(up, upright), axis=-1), up @ upright))

"""Reads a reference motion of mjlab, which its `csv_to_npz` writes and its tracking task reads."""

import contextlib
import pathlib
import warnings
import zipfile

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.recording import rollouts
from batchstudio.history.recording.logs import columns, poses
from batchstudio.history.recording.logs.columns import BASE_POS, BASE_QUAT, JOINT_POS, JOINT_VEL
from batchstudio.history.recording.logs.rows import OpenedLog
from batchstudio.history.schema import channels

_POS, _QUAT, _LIN_VEL, _ANG_VEL = "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w"
_WIDTHS = {_POS: 3, _QUAT: 4, _LIN_VEL: 3, _ANG_VEL: 3}
# In metres. Two files of one robot put its bodies closer together than this.
_SAME_PLACE = 0.03
_SAMPLED_ROWS = 8


def is_motion(path: pathlib.Path) -> bool:
    with (
        contextlib.suppress(OSError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as file,
    ):
        names = {each.removesuffix(".npy") for each in file.namelist()}
        return names >= {JOINT_POS, _POS, _QUAT} and "qpos" not in names
    return False


def read(path: pathlib.Path, model: mujoco.MjModel, stated: rollouts.Stated) -> OpenedLog:
    """Reads a motion. Its joints are in the model's order, and its first body is the base."""
    with rollouts.reporting_errors(path), zipfile.ZipFile(path) as archive, np.load(path) as file:
        size = sum(each.file_size for each in archive.infolist())
        validation.check_room(f"The arrays of {path}", size, "Give a part of the motion.")
        names = [name for name in (JOINT_POS, JOINT_VEL, *_WIDTHS, "fps") if name in file]
        given = {name: file[name].astype(float) for name in names}
    timing = {"fps": given.pop("fps")} if "fps" in given else {}
    dt = rollouts.stored_dt(timing) if stated.dt is None else validation.positive("dt", stated.dt)
    if dt is None:
        raise errors.Error(f"{path} has no fps. Give the seconds between two rows with --dt.")
    steps, count = len(np.atleast_1d(given[JOINT_POS])), len(columns.scalar_joints(model))
    for name, array in given.items():
        row = (*given[_POS].shape[1:2], _WIDTHS[name]) if name in _WIDTHS else (count,)
        if array.shape != (steps, *row) or array.ndim != 2 + (name in _WIDTHS) or not array.size:
            wanted = f"bodies, {_WIDTHS[name]}" if name in _WIDTHS else f"the {count} joints"
            raise errors.Error(
                f"{name} in {path} has the shape {array.shape}, and this model needs (steps, "
                f"{wanted}). Give the model of the robot that the motion was made for."
            )

    parts = {name: given[name] for name in (JOINT_POS, JOINT_VEL) if name in given}
    if (base := poses.base_joint(model)) is not None:
        parts[BASE_QUAT] = np.roll(given[_QUAT][:, 0], int(stated.quat_order == "xyzw"), axis=1)
        parts[BASE_POS] = given[_POS][:, 0]
    every = np.ones(count, bool)
    qpos, qvel = poses.state_of(model, parts, dt * np.arange(steps), every, every)
    if base is not None and _LIN_VEL in given and _ANG_VEL in given:
        at = model.jnt_dofadr[base]
        qvel[:, at : at + 3] = given[_LIN_VEL][:, 0]
        # MuJoCo has a free joint's angular velocity in its body's frame.
        inverses = parts[BASE_QUAT] * [1, -1, -1, -1]
        for own, in_world, inverse in zip(qvel, given[_ANG_VEL][:, 0], inverses, strict=True):
            mujoco.mju_rotVecQuat(own[at + 3 : at + 6], in_world.copy(), inverse)
    if base is not None and (gap := _gap(model, qpos, given[_POS])) > _SAME_PLACE:
        warnings.warn(
            f"The joints of {path} put this model's bodies up to {gap:.2f} m from where the file "
            "has them. It was made for another robot, or its joints are in another order, as "
            "Isaac Lab's are.",
            stacklevel=3,
        )
    tags = {
        channels.LOGGED: ",".join(poses.parts_of(model, JOINT_VEL in given)),
        channels.UNLOGGED_JOINTS: "[]",
        channels.COLUMNS: {"motion": f"mjlab's, with {count} joints and a row every {dt:g} s"},
    }
    return OpenedLog({"qpos": qpos, "qvel": qvel}, rollouts.Stated(dt, "steps", "wxyz"), tags)


def _gap(model: mujoco.MjModel, qpos: np.ndarray, places: np.ndarray) -> float:
    """Returns how far a body of the motion is from the nearest of the model, at most."""
    data, gaps = mujoco.MjData(model), []
    for row in range(0, len(qpos), len(qpos) // _SAMPLED_ROWS + 1):
        data.qpos[:] = qpos[row]
        mujoco.mj_kinematics(model, data)
        gaps.append(np.linalg.norm(places[row, :, None] - data.xpos, axis=-1).min(axis=1).max())
    return float(np.median(gaps))

"""Our quadruped in C MuJoCo, and tables of its motion as a robot's logger would write them."""

import csv
import functools

import mujoco
import numpy as np

from tests.support.running import ROOT

XML = ROOT / "batchstudio" / "rl" / "tasks" / "models" / "quadruped.xml"
MODEL = mujoco.MjModel.from_xml_path(str(XML))
JOINTS = [MODEL.joint(joint).name for joint in range(1, MODEL.njnt)]
DT = 0.02


def targets_at(time):
    """Returns targets that never repeat, and that keep the robot on its feet."""
    phases = np.arange(12)
    waves = np.sin(7 * time + phases) + np.sin((2.3 + 0.4 * phases) * time)
    return MODEL.key_ctrl[0] + 0.07 * min(time, 1) * waves


@functools.cache
def motion(steps=150, targets=targets_at):
    """Returns a row for each physics step. Its `ctrl` is sent in that state, and changes at `DT`."""
    data, substeps = mujoco.MjData(MODEL), round(DT / MODEL.opt.timestep)
    mujoco.mj_resetDataKeyframe(MODEL, data, 0)
    rows = []
    for step in range(steps * substeps):
        data.ctrl = targets(step // substeps * DT)
        rows.append(
            {name: np.copy(getattr(data, name)) for name in ("time", "qpos", "qvel", "ctrl")}
        )
        mujoco.mj_step(MODEL, data)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def at_control_rate(rows):
    return {name: each[:: round(DT / MODEL.opt.timestep)] for name, each in rows.items()}


def by_joint(form, values):
    return {form.format(joint): column for joint, column in zip(JOINTS, values.T, strict=True)}


def named(form, suffixes, values):
    return {form.format(each): column for each, column in zip(suffixes, values.T, strict=True)}


def write(path, columns):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    return path

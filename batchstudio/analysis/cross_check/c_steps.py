"""Repeats a row's step in C MuJoCo, and measures how far the result is from the row."""

import mujoco
import numpy as np

from batchstudio.history.schema import channels, state


def stepped(model: mujoco.MjModel, data: mujoco.MjData, row: np.void, substeps: int) -> np.ndarray:
    """Returns `qpos` after a step with a row's inputs, or NaN once the state has diverged."""
    for part in state.INPUTS:
        getattr(data, part)[:] = row[part]
    for substep in range(substeps + 1):
        if state.divergence({part: np.asarray(getattr(data, part)) for part in state.OWN_PARTS}):
            return np.full(model.nq, np.nan)
        try:
            if substep < substeps:
                mujoco.mj_step(model, data)
        except mujoco.FatalError:
            data.qpos[:] = np.nan
    if channels.PUSH in (row.dtype.names or ()):
        data.qvel += row[channels.PUSH]
    return data.qpos.copy()


def gap(model: mujoco.MjModel, qpos: np.ndarray, row: np.void) -> float:
    if row["health"] & state.DIVERGED or np.isnan(qpos).any():
        return np.nan
    difference = np.zeros(model.nv)
    mujoco.mj_differentiatePos(model, difference, 1.0, qpos, row["qpos"].astype(float))
    return float(np.abs(difference).max(initial=0.0))

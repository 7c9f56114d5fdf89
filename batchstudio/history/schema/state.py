"""MuJoCo's integration state as channels, and the `health` bits that describe it."""

import enum
import operator
import types
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

PARTS = (
    "time",
    "qpos",
    "qvel",
    "act",
    "history",
    "qacc_warmstart",
    "ctrl",
    "qfrc_applied",
    "xfrc_applied",
    "eq_active",
    "mocap_pos",
    "mocap_quat",
    "userdata",
    "plugin_state",
    "plastic",
)
"""The parts of the integration state by their `MjData` names, in `mj_getState`'s order."""

POSE = ("qpos", "mocap_pos", "mocap_quat")
"""The parts that decide where every body is."""

INPUTS = ("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat")
"""The parts that are set from outside. A row has those of the step that led to it."""

INTEGRATION = int(mujoco.mjtState.mjSTATE_INTEGRATION)

LIMIT = float(mujoco.mjMAXVAL)
_parts_of = operator.itemgetter(*PARTS)


class Health(enum.IntFlag):
    """The bits of the `health` channel. Each describes its own row alone.

    `SHAPE_TOO_FINE` comes with `CONTACTS_DROPPED`, and says that one pair of geoms had more
    contacts or faces than the engine can take. Without it, the batch's buffer was full.
    """

    NOT_FINITE = 1
    BEYOND_LIMIT = 2
    CONTACTS_DROPPED = 4
    CONSTRAINTS_DROPPED = 8
    SHAPE_TOO_FINE = 32
    SENSOR_CONTACTS_DROPPED = 64


DIVERGED = int(Health.NOT_FINITE | Health.BEYOND_LIMIT)


def put(
    model: mujoco.MjModel, data: mujoco.MjData, row: Mapping[str, np.ndarray] | np.void
) -> None:
    """Puts one row's state into an `MjData`."""
    vector = np.concatenate(_parts_of(row), axis=None, dtype=np.float64)
    mujoco.mj_setState(model, data, vector, INTEGRATION)


def load(model: mujoco.MjModel, data: mujoco.MjData, row: Mapping[str, np.ndarray]) -> None:
    """Puts one row's state into an `MjData`, and computes its derived quantities."""
    put(model, data, row)
    if int(row["health"]) & DIVERGED:
        # Collisions and the solver warn, or fail outright, on such a state.
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
    else:
        mujoco.mj_forward(model, data)


def divergence(row: Mapping[str, Any], xp: types.ModuleType = np, leading: int = 0) -> Any:
    """Returns the bits of `health` that depend only on the state.

    Args:
        row: The parts of the state by name.
        xp: The array module, `numpy` or `jax.numpy`.
        leading: How many batch axes each part has in front. The result has only those axes.
    """
    parts = [row[part] for part in PARTS if part != "eq_active" and row[part].size]
    magnitudes = xp.abs(
        xp.concatenate([part.reshape(*part.shape[:leading], -1) for part in parts], -1)
    )
    not_finite = ~xp.isfinite(magnitudes).all(axis=-1) * int(Health.NOT_FINITE)
    beyond = (magnitudes > LIMIT).any(axis=-1) * int(Health.BEYOND_LIMIT)
    return (not_finite | beyond).astype(xp.uint8)


def substeps(model: mujoco.MjModel, dt: float) -> int:
    """Returns how many physics steps make a step of `dt` seconds."""
    return max(round(dt / model.opt.timestep), 1)


def defaults(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Returns each part of the state with its value in a new `MjData`."""
    data = mujoco.MjData(model)
    parts = {part: np.array(getattr(data, part)) for part in PARTS}
    return parts | {"eq_active": parts["eq_active"].astype(bool)}

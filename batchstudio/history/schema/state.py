"""MuJoCo's integration state as channels, and the `health` bits that describe it."""

import collections
import copy
import enum
import functools
import operator
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.schema.arrays import ArrayT, cast, is_empty, namespace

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
"""The parts of the integration state by their `MjData` names, in `mj_getState`'s order.

A row has all of them. One that its version of MuJoCo lacks is empty.
"""

OWN_PARTS = tuple(part for part in PARTS if hasattr(mujoco.MjData, part))
"""The parts that the installed MuJoCo has."""
# The size of these parts may differ between versions of MuJoCo, for the same model.
_VERSIONED_PARTS = ("history", "plugin_state", "plastic")

POSE = ("qpos", "mocap_pos", "mocap_quat")
"""The parts that decide where every body is."""

INPUTS = ("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat")
"""The parts that are set from outside. A row has those of the step that led to it."""

INTEGRATION = int(mujoco.mjtState.mjSTATE_INTEGRATION)

LIMIT = float(mujoco.mjMAXVAL)

SOLVER_LIMITS = {"iterations": 100, "ls_iterations": 20}
"""The least that these options must be for a forward pass to give the forces of a state.

Models for training stop the solver after as little as one iteration. Its `qacc` is then good enough
to step with, but its constraint forces are many times those that the motion needs.
"""
_MAX_RESTARTS = 20
# The forces of a converged solve give its `qacc` to within this share.
_BALANCED = 1e-4

_parts_of = operator.itemgetter(*OWN_PARTS)


class Health(enum.IntFlag):
    """The bits of the `health` channel. Each describes its own row alone.

    `SHAPE_TOO_FINE` comes with `CONTACTS_DROPPED`, and says that one pair of geoms had more
    contacts or faces than the engine can take. Without it, the batch's buffer was full.
    `RESET_BY_MUJOCO` says that the state diverged in this step, and that C MuJoCo has replaced it.
    """

    NOT_FINITE = 1
    BEYOND_LIMIT = 2
    CONTACTS_DROPPED = 4
    CONSTRAINTS_DROPPED = 8
    SIGNAL_NOT_FINITE = 16
    SHAPE_TOO_FINE = 32
    SENSOR_CONTACTS_DROPPED = 64
    RESET_BY_MUJOCO = 128


DIVERGED = int(Health.NOT_FINITE | Health.BEYOND_LIMIT)
"""The bits with which a row's state cannot be drawn or computed with."""

BAD_NUMBER = DIVERGED | int(Health.SIGNAL_NOT_FINITE | Health.RESET_BY_MUJOCO)
"""The bits that make a row a failure."""


_TOO_FINE = Health.CONTACTS_DROPPED | Health.SHAPE_TOO_FINE

HEALTH_OF_OVERFLOW: Mapping[str, Health] = {
    "NEFC": Health.CONSTRAINTS_DROPPED,
    "NJMAX_NNZ": Health.CONSTRAINTS_DROPPED,
    "NVMAX": Health.CONSTRAINTS_DROPPED,
    "BROADPHASE": Health.CONTACTS_DROPPED,
    "NARROWPHASE": Health.CONTACTS_DROPPED,
    "CCD": Health.CONTACTS_DROPPED,
    # These two are limits for one pair of geoms, which a larger buffer does not raise.
    "HFIELD": _TOO_FINE,
    "EPA_HORIZON": _TOO_FINE,
    "CONTACT_MATCH": Health.SENSOR_CONTACTS_DROPPED,
    "TACTILE": Health.SENSOR_CONTACTS_DROPPED,
    # Models for training stop the solver early on purpose, in nearly every step.
    "ITERATIONS": Health(0),
    "LS_ITERATIONS": Health(0),
    # The acceleration is in the row, as `qacc_warmstart`, and is checked there.
    "BADQACC": Health(0),
}
"""What each of MuJoCo Warp's overflow bits means for `health`."""


def by_severity(health: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the envs with a bad number, and those of the other unhealthy ones."""
    is_bad = health & BAD_NUMBER != 0
    return np.flatnonzero(is_bad), np.flatnonzero((health != 0) & ~is_bad)


def put(
    model: mujoco.MjModel, data: mujoco.MjData, row: Mapping[str, np.ndarray] | np.void
) -> None:
    """Puts one row's state into an `MjData`."""
    vector = np.concatenate(_parts_of(row), axis=None, dtype=np.float64)
    if len(vector) != mujoco.mj_stateSize(model, INTEGRATION):
        vector = np.concatenate(_parts_of(of_row(model, row)), axis=None, dtype=np.float64)
    mujoco.mj_setState(model, data, vector, INTEGRATION)


def of_row(model: mujoco.MjModel, row: Mapping[str, np.ndarray] | np.void) -> dict[str, np.ndarray]:
    """Returns a row's state. A part that the row's MuJoCo lacked is as in a new `MjData`."""
    return {
        part: np.asarray(row[part]) if 0 < value.size == np.size(row[part]) else value
        for part, value in defaults(model).items()
    }


def load(
    model: mujoco.MjModel, data: mujoco.MjData, row: Mapping[str, np.ndarray] | np.void
) -> None:
    """Puts one row's state into an `MjData`, and computes its derived quantities."""
    put(model, data, row)
    if int(row["health"]) & DIVERGED:
        # Collisions and the solver warn, or fail outright, on such a state.
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        return
    mujoco.mj_forward(model, data)
    if data.nefc and stops_solver_early(model):
        warmstart = data.qacc_warmstart.copy()
        _finish_solve(model, data)
        data.qacc_warmstart = warmstart


def _finish_solve(model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Runs the solver to convergence, without changing the model, which threads share.

    A copy of a robot with its meshes takes far longer than restarts from the last result do.
    """
    # PGS computes `qacc` from its forces, so the two agree however early it has stopped.
    is_dual = model.opt.solver == int(mujoco.mjtSolver.mjSOL_PGS)
    if is_dual and data.solver_niter.max() < model.opt.iterations:
        return
    inertial = np.zeros(model.nv)
    for _ in range(0 if is_dual else _MAX_RESTARTS):
        mujoco.mj_mulM(model, data, inertial, data.qacc)
        unbalanced = np.abs(inertial - data.qfrc_smooth - data.qfrc_constraint).max()
        if unbalanced <= _BALANCED * np.abs([data.qfrc_smooth, data.qfrc_constraint]).max():
            return
        data.qacc_warmstart = data.qacc
        mujoco.mj_forwardSkip(model, data, mujoco.mjtStage.mjSTAGE_VEL, 0)
    model = copy.copy(model)
    raise_solver_limits(model)
    mujoco.mj_forward(model, data)


def stops_solver_early(model: mujoco.MjModel) -> bool:
    """Returns whether a model's solver has less than `SOLVER_LIMITS`."""
    return any(getattr(model.opt, name) < least for name, least in SOLVER_LIMITS.items())


def raise_solver_limits(model: mujoco.MjModel) -> None:
    """Gives a model's solver at least `SOLVER_LIMITS`."""
    for name, least in SOLVER_LIMITS.items():
        setattr(model.opt, name, max(getattr(model.opt, name), least))


def divergence(row: Mapping[str, ArrayT], leading: int = 0) -> ArrayT:
    """Returns the bits of `health` that depend only on the state.

    Args:
        row: The parts of the state by name.
        leading: How many batch axes each part has in front. The result has only those axes.
    """
    xp = namespace(row["qpos"])
    parts = [row[part] for part in PARTS if part != "eq_active" and part in row]
    flat = [xp.reshape(part, (*part.shape[:leading], -1)) for part in parts if not is_empty(part)]
    magnitudes = xp.abs(xp.concat(flat, axis=-1))
    not_finite = xp.where(xp.all(xp.isfinite(magnitudes), axis=-1), 0, int(Health.NOT_FINITE))
    beyond = xp.where(xp.any(magnitudes > LIMIT, axis=-1), int(Health.BEYOND_LIMIT), 0)
    return xp.astype(not_finite | beyond, xp.uint8)


def substeps(model: mujoco.MjModel, dt: float) -> int:
    """Returns how many physics steps make a step of `dt` seconds."""
    return max(round(dt / model.opt.timestep), 1)


def defaults(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Returns each part of the state with its value in a new `MjData`."""
    data = mujoco.MjData(model)
    parts = {part: np.array(getattr(data, part, ())) for part in PARTS}
    return parts | {"eq_active": parts["eq_active"].astype(bool)}


def checked_model(model: mujoco.MjModel, shapes: Mapping[str, tuple[int, ...]]) -> mujoco.MjModel:
    """Returns `model`, after checking that its state has the sizes that the rows have."""
    for part, value in defaults(model).items():
        if np.prod(shapes[part]) != value.size and part not in _VERSIONED_PARTS:
            raise errors.Error(
                f"The model does not fit the rows: its {part} has the shape {value.shape}, and "
                f"theirs {shapes[part]}. Give the model that they were made with as --model."
            )
    return model


def warp_fields(data: object) -> Any:
    """Returns the object with Warp's own fields, given an `mjx.Data` or MuJoCo Warp's `Data`."""
    return getattr(data, "_impl", data)


def overflow_health(overflow: ArrayT, bits: Mapping[str, int]) -> ArrayT:
    """Returns the bits of `health` that those of `overflow` stand for.

    `bits` has the members of `OverflowType`, which differ between versions of MuJoCo Warp.
    """
    xp = namespace(overflow)
    masks: dict[Health, int] = collections.defaultdict(int)
    for name, meaning in HEALTH_OF_OVERFLOW.items():
        masks[meaning] |= int(bits.get(name, 0))
    each = [
        xp.where(overflow & mask != 0, int(meaning), 0)
        for meaning, mask in masks.items()
        if meaning
    ]
    return cast(functools.reduce(operator.or_, each), "uint8")


def overflow_remedies(naconmax: int, njmax: int) -> dict[int, str]:
    return {
        Health.CONTACTS_DROPPED: f"raise --naconmax above {naconmax}",
        Health.CONSTRAINTS_DROPPED: f"raise --njmax above {njmax}",
        Health.SHAPE_TOO_FINE: "give the height field or mesh fewer faces",
        Health.SENSOR_CONTACTS_DROPPED: "for a contact sensor, raise contact_sensor_maxmatch",
    }


def overflow_of_last_step(
    overflow: ArrayT,
    before: ArrayT,
    rows_over: ArrayT,
    contacts_over: ArrayT,
    bits: Mapping[str, int],
) -> ArrayT:
    """Returns the overflow bits that a trainer's last step is known to have set.

    Warp leaves a bit set until the env is reset, and we must not change the trainer's data. So a
    bit counts when it is new, or while the counts of the last physics step are over their limits.

    Args:
        overflow: Each env's bits.
        before: The same, one step earlier.
        rows_over: Whether each env has more constraint rows than `njmax`.
        contacts_over: Whether the batch has more contacts, or candidates, than `naconmax`.
        bits: The members of `OverflowType`.
    """
    xp = namespace(overflow)
    pool = int(bits["BROADPHASE"] | bits["NARROWPHASE"])
    lasting = xp.where(rows_over, int(bits["NEFC"]), 0) | xp.where(contacts_over, pool, 0)
    return overflow & (~before | lasting)

"""Finds gains and force limits with which a robot cannot carry its own weight."""

from collections.abc import Iterator

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.command import POOR_BEHAVIOUR
from batchstudio.analysis.checks.registry import FAULT, WARNING, Finding, check
from batchstudio.analysis.measures import reading
from batchstudio.analysis.measures.drives import MIN_ROWS, Drives, drives_of
from batchstudio.analysis.numerics import share
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model import anatomy
from batchstudio.history.schema import labels

# The radians by which a joint gives way under its load, and by which the rows must show it to.
_MAX_SAG, _SEEN_SAG = 0.45, 0.12
# A robot that walks must carry itself on half of its legs. An arm needs a little to spare.
_MAX_LOAD_OF_LEG, _MAX_LOAD_OF_ARM = 0.5, 0.9
_SEEN_CLIPPED = 0.4
# Randomised gains have a weak tail by design, so an env on its own must be this much worse.
_MARGIN_OF_ONE_ENV = 2
# The heights below which a geom is a sole and a joint an ankle, as shares of the base's height.
_SOLE, _ANKLE = 0.12, 0.2
_SYMPTOMS = (
    *("saturation/stuck", "saturation/action_scale", "joint_limit/pinned"),
    *("termination/ended_early", *POOR_BEHAVIOUR),
)


@check(title="Too weak", overlay="joints", order=25, clips="some")
def strength(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    drives = drives_of(history)
    if drives is None or not drives.is_servo.any() or skeleton.is_disabled(drives.model, "GRAVITY"):
        return
    # A force from outside the actuators may carry the weight.
    if share(reading.floats(history, "qfrc_applied") != 0, drives.is_sound, (0, 1)).max() > 0.5:
        return
    pose = _default_pose(history, drives)
    load = _static_load(history, drives, pose)
    way, counts = np.sign(load), drives.is_sound & drives.is_servo
    is_long = counts.sum(axis=0) >= MIN_ROWS
    with np.errstate(all="ignore"):
        limit = np.abs(np.where(load > 0, drives.force_range[1], drives.force_range[0]))
        allowed = np.where(drives.is_floating, _MAX_LOAD_OF_LEG, _MAX_LOAD_OF_ARM)
        clipped = share(drives.clipped == way, counts)
        overload = np.where(is_long & (clipped >= _SEEN_CLIPPED), abs(load) / limit / allowed, 0)
        error = np.nansum(way * (drives.target - drives.position), axis=0) / counts.sum(axis=0)
        sags = is_long & drives.is_hinge & (error > _SEEN_SAG)
        # A policy may have learnt to stand on soft joints, by targets beyond the pose.
        sags &= np.sum(way * (pose - drives.position) * counts, 0) / counts.sum(axis=0) > _SEEN_SAG
        sag = np.where(sags, abs(load) / drives.kp, 0)

    if worst := _worst(history, drives, overload, env):
        column, drive, subject = worst
        unit, topic, excess = drives.force_unit(drive), "force_limit", overload[column, drive]
        values = {"limit": limit[column, drive], "clipped": clipped[column, drive]}
        text = (
            f"The force limit is too low for the robot's weight {subject}. Merely to hold its "
            f"pose, {drives.names[drive]} needs {abs(load[drive]):.3g} {unit} of its "
            f"{values['limit']:.3g} {unit}, and it is at that limit in {values['clipped']:.0%} of "
            "the steps. Check the limit against the real motor's, with its gear, and the masses."
        )
        place = "saturation", labels.name_of(drives.model, "actuator", drives.actuators[drive])
        shown = evidence.force(history, drives, -1, column, drive)
    elif worst := _worst(history, drives, sag / _MAX_SAG, env):
        column, drive, subject = worst
        topic, excess = "weak_gains", sag[column, drive] / _MAX_SAG
        values = {"kp": drives.kp[column, drive], "sag": sag[column, drive]}
        values["error"] = error[column, drive]
        text = (
            f"The gains are too weak for the robot's weight {subject}. To hold its pose, "
            f"{drives.names[drive]} needs {abs(load[drive]):.3g} N m, for which a stiffness of "
            f"{values['kp']:.3g} must give way by {values['sag']:.2g} rad. It is "
            f"{values['error']:.2g} rad short of its target on average. Raise the stiffness to "
            f"about {abs(load[drive]) / 0.15:.3g}, or check the masses."
        )
        address = drives.model.jnt_qposadr[drives.joints[drive]]
        place = "qpos", reading.component(history, "qpos", address)
        shown = evidence.position(history, drives, -1, column, drive)
    else:
        return
    yield Finding(
        "saturation",
        FAULT if excess > 2 else WARNING,
        text,
        *reading.place(history, -1, column),
        *place,
        values | {"load": abs(load[drive])},
        topic=topic,
        explains=_SYMPTOMS,
        evidence=[shown],
    )


def _worst(
    history: BaseHistory, drives: Drives, excess: np.ndarray, env: int | None
) -> tuple[int, int, str] | None:
    """Finds where `[envs, n]` ratios are above 1 in most envs, or far above it in one.

    It returns an env's position, a drive, and words that say where that is.
    """
    excess, columns = np.nan_to_num(excess), np.flatnonzero(reading.is_asked(history, env))
    usual = np.median(excess[history.store.typical], axis=0)
    if (usual > 1).any():
        drive = int(usual.argmax())
        column = int(columns[np.abs(excess[columns, drive] - usual[drive]).argmin()])
        where = f"at {drives.named(usual > 1, usual)}"
        return (column, drive, where) if excess[column, drive] > 1 else None
    column = int(columns[excess[columns].max(axis=1).argmax()])
    own = excess[column]
    if own.max() <= _MARGIN_OF_ONE_ENV:
        return None
    where = f"in env {history.store.env_ids[column]}, at {drives.named(own > 1, own)}"
    return column, int(own.argmax()), where


def _default_pose(history: BaseHistory, drives: Drives) -> np.ndarray:
    """Returns `[n]`, each joint's target with no action, or else its usual target or position."""
    wanted = np.where(np.isfinite(drives.target), drives.target, drives.position)
    usual = np.median(wanted[:, history.store.typical], axis=(0, 1))
    pose = np.where(drives.is_absolute & drives.is_servo, drives.offset, usual)
    return np.clip(pose, *np.median(drives.joint_range, axis=1))


def _static_load(history: BaseHistory, drives: Drives, pose: np.ndarray) -> np.ndarray:
    """Returns `[n]`, the force that each drive needs to hold a pose.

    A robot with a free base stands upright on its feet. It is 0 where the load is not known.
    """
    # The heaviest envs of a randomised batch are not the measure, so this is the middle one.
    masses = reading.model_field(history, "body_mass")[history.store.typical].sum(axis=1)
    weight = np.median(masses) / max(drives.model.body_mass.sum(), mujoco.mjMINVAL)
    model, data = drives.model, skeleton.posed(drives.model, drives.joints, pose)
    mujoco.mj_fwdVelocity(model, data)
    needed = data.qfrc_bias - data.qfrc_passive

    dofs, bodies = model.jnt_dofadr[drives.joints], model.jnt_bodyid[drives.joints]
    is_held = np.isin(np.arange(model.nv), dofs)
    bases, load = skeleton.free_joint_of_body(model)[bodies], np.zeros(len(dofs))
    for drive in np.flatnonzero(bases < 0):
        # Beneath a passive joint, such as a planar walker's, something else takes a share.
        is_above = skeleton.lineage(model)[model.dof_bodyid, bodies[drive]]
        load[drive] = needed[dofs[drive]] * is_held[is_above].all()
    for base in np.unique(bases[bases >= 0]):
        own = (bases == base) & drives.is_servo
        stiffness = np.median(drives.kp[:, own], axis=0)
        load[own] = _standing_load(model, data, needed, base, dofs[own], stiffness)
    # The links of a closed chain share their load in a way that this does not know.
    closes = np.isin(model.eq_type, [int(mujoco.mjtEq.mjEQ_CONNECT), int(mujoco.mjtEq.mjEQ_WELD)])
    return weight * np.where((bases >= 0) & closes.any(), 0, load)


def _standing_load(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    needed: np.ndarray,
    base: int,
    dofs: np.ndarray,
    stiffness: np.ndarray,
) -> np.ndarray:
    """Returns the forces at some `dofs` when the feet share the weight so that they sag least."""
    in_robot = skeleton.free_joint_of_body(model)[model.geom_bodyid] == base
    geoms = np.flatnonzero(in_robot & anatomy.of(model).collides)
    if not len(geoms) or not len(dofs):
        return np.zeros(len(dofs))
    bottom = skeleton.bounds(model, data, geoms)[:, 0, 2]
    height = data.xpos[model.jnt_bodyid[base], 2] - bottom.min()
    soles = geoms[bottom <= bottom.min() + _SOLE * abs(height)]
    feet, columns = np.unique(model.geom_bodyid[soles]), []
    for foot in feet:
        linear, angular = np.zeros((2, 3, model.nv))
        point = data.geom_xpos[soles[model.geom_bodyid[soles] == foot]].mean(axis=0)
        mujoco.mj_jac(model, data, linear, angular, point, foot)
        # A biped's soles can take moments.
        columns += [linear[2], *angular[:2]] if len(feet) <= 2 else [linear[2]]
    support = np.transpose(columns)
    # A biped keeps its balance by leaning a little, so only its weight counts.
    root = model.jnt_dofadr[base] + np.arange(3 if len(feet) <= 2 else 6)
    # The balance of the base is a constraint, which a large weight stands in for.
    weights = np.concatenate([np.full(len(root), 1e3), stiffness.min() / stiffness])
    rows = np.concatenate([root, dofs])
    forces = np.linalg.lstsq(weights[:, None] * support[rows], weights * needed[rows], 1e-9)[0]
    # An ankle's load depends on where the sole presses, which the policy chooses.
    is_ankle = data.xanchor[model.dof_jntid[dofs], 2] < bottom.min() + _ANKLE * height
    return np.where(is_ankle, 0, (needed - support @ forces)[dofs])

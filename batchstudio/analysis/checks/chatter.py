"""Finds gains that the integrator cannot follow, joints that shake, and actions that chatter."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import numerics, skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.command import POOR_BEHAVIOUR
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding, check
from batchstudio.analysis.measures import boundaries, reading
from batchstudio.analysis.measures.drives import MIN_ROWS, drives_of
from batchstudio.analysis.numerics import share
from batchstudio.analysis.skeleton import HINGE, SLIDE
from batchstudio.analysis.wording import counted, listed
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import channels, labels

_INTEGRATOR = mujoco.mjtIntegrator
# The speeds in rad/s and m/s below which a shake is too slight to matter, and the same of actions.
_MIN_SPEED = {HINGE: 0.5, SLIDE: 0.05}
_MIN_ACTION_SWING = 0.1
# A velocity is unexplained if it is this many times the mean speed of the steps on both sides.
_UNEXPLAINED, _UNEXPLAINED_SHARE = 3, 0.5
# A streak of zigzags gains 1 for each, and loses this much for any other step. Noise has a zigzag
# in at most half of its steps, and reaches the score s with a chance of exp(-_DECAY * s).
_PENALTY, _DECAY = 4, 0.656
_FALSE_ALARM_CHANCE = 1e-3
# Exploration noise has a lag-1 autocorrelation of 0, and smooth actions a positive one.
_CHATTERING_CORRELATION, _STANDARD_ERRORS = -0.3, 6
# Contacts and constraints add inertia, so gains must be this far past the bound if nothing shakes.
_SURELY_UNSTABLE = 2
_OF_A_SHAKE = "saturation/stuck", *POOR_BEHAVIOUR
_OF_UNSTABLE_GAINS = (
    *("saturation/action_scale", "chatter/action", "runaway/velocity"),
    *("not_finite/state", "penetration/through", "reward/clipped", "reward/swamps", *_OF_A_SHAKE),
)


class _Zigzags(NamedTuple):
    """The longest stretch in which each number turns at nearly every step, as `[envs, numbers]`."""

    is_found: np.ndarray
    first: np.ndarray
    length: np.ndarray


class _Shakes(NamedTuple):
    """How each hinge or slide shakes, as `[envs, joints]`.

    Attributes:
        share: The share of the rows in which it shakes, or 0 if it is not found to.
        first: The row that begins the stretch which shows it best.
        is_hidden: Whether it is too fast for the rows, whose positions then do not show it.
        speed: Its usual speed in those rows.
    """

    share: np.ndarray
    first: np.ndarray
    is_hidden: np.ndarray
    speed: np.ndarray


class _Stability(NamedTuple):
    """How near each hinge or slide is to the integrator's bound, as `[envs, joints]`.

    Attributes:
        excess: Its gains over the highest that are stable.
        kp: Its stiffness.
        kd: That part of its damping which is integrated explicitly.
        inertia: What it feels while the other joints are free.
        period: The seconds for which its force is held.
    """

    excess: np.ndarray
    kp: np.ndarray
    kd: np.ndarray
    inertia: np.ndarray
    period: np.ndarray


@check(title="A joint shakes", plot="qvel", overlay="joints", order=24, clips="some")
def shake(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    model = history.store.origin.models.nominal
    joints = skeleton.scalar_joints(model)
    if not len(joints) or len(history.steps) < MIN_ROWS:
        return
    with np.errstate(all="ignore"):
        shakes, stability = _shakes(history, joints), _stability(history, joints)
    is_asked = reading.is_asked(history, env)[:, None]
    has_failed = boundaries.of(history).is_broken[..., None].any(axis=0)
    unstable = is_asked & (stability.excess > 1)
    shows = (shakes.share > 0) | has_failed
    if drives := drives_of(history):
        # A force limit keeps such a joint from diverging, and is then hit all the time.
        is_clipped = (share(drives.clipped != 0, drives.is_sound) > 0.5) & ~drives.is_finger
        shows[:, np.searchsorted(joints, drives.joints)] |= is_clipped
    unstable &= shows | ((shakes.speed > 0) & (stability.excess > _SURELY_UNSTABLE))
    found = unstable if unstable.any() else is_asked & (shakes.share > 0)
    if not found.any():
        return
    scores = found * (stability.excess if unstable.any() else shakes.share * shakes.speed)
    at = numerics.highest(scores)
    joint, timestep = joints[at[1]], stability.period[at]
    order = np.argsort(-scores.max(axis=0))
    names = [labels.name_of(model, "joint", int(joints[i])) for i in order if found[:, i].any()]
    where = f"{listed(names)} in {counted(found.any(axis=1).sum(), 'env')}"
    speed = f"{shakes.speed[at]:.3g} {'rad' if model.jnt_type[joint] == HINGE else 'm'}/s"
    inertia, kp, kd = stability.inertia[at], stability.kp[at], stability.kd[at]
    values = {"envs": found.any(axis=1).sum(), "joints": len(names), "speed": shakes.speed[at]}
    values |= {"inertia": inertia, "share": shakes.share[at]}
    if unstable.any():
        is_damping = 2 * kd > kp * timestep
        values |= {"kp": kp, "kd": kd, "excess": stability.excess[at]}
        text = (
            f"The gains are unstable at a timestep of {timestep:.3g} s, for {where}. The "
            f"{'damping' if is_damping else 'stiffness'} of {names[0]} is "
            f"{kd if is_damping else kp:,.5g} on an inertia of {inertia:.3g}, which is "
            f"{stability.excess[at]:.3g} times what the integrator can follow"
            f"{f', and it shakes at {speed}' if shakes.share[at] else ''}. Lower that gain or the "
            "timestep, or add armature."
        )
        if timestep > model.opt.timestep:
            text += " The script holds its force that long, so compute it at every physics step."
        elif is_damping:
            text += " Damping in the model's own actuator is stable with implicitfast."
    else:
        how = "turns round at nearly every step"
        if shakes.is_hidden[at]:
            how = "shakes between the rows: its position hardly changes from one to the next"
        text = f"The joint {names[0]} {how}, at a speed of {speed}."
        text += f" That happens to {where}." if found.sum() > 1 else ""
        text += (
            f" Its inertia is {inertia:.3g}, so a PD law in a script needs a damping well below "
            f"{2 * inertia / timestep:.3g} and a stiffness well below "
            f"{4 * inertia / timestep**2:.3g}. Lower the gains or the timestep, or add armature."
        )
        if not shakes.is_hidden[at] and history.dt > 1.5 * timestep:
            text += " Those bounds are for a law that is computed at every physics step."
    # A robot that has fallen or caught a foot may rattle for a moment.
    is_rare = not unstable.any() and np.median(shakes.share[history.store.typical, at[1]]) == 0
    is_passing = is_rare and shakes.share[at] < _UNEXPLAINED_SHARE
    yield Finding(
        "chatter",
        FAULT if unstable.any() and shows[at] else NOTE if is_passing else WARNING,
        text,
        *reading.place(history, shakes.first[at], at[0]),
        component=reading.component(history, "qvel", model.jnt_dofadr[joint]),
        values=values,
        title="Unstable gains" if unstable.any() else None,
        topic="unstable_gains" if unstable.any() else "shake",
        explains=_OF_UNSTABLE_GAINS if unstable.any() else _OF_A_SHAKE,
        evidence=[_speeds(history, joint, shakes.first[at], at[0])] if shakes.is_hidden[at] else [],
    )


def _speeds(history: BaseHistory, joint: int, row: int, column: int) -> evidence.Lines:
    """Returns a joint's speed in the rows, and the far smaller one that its positions show."""
    model = history.store.origin.models.nominal
    position = reading.floats(history, "qpos")[:, column, model.jnt_qposadr[joint]]
    values = {
        "in the rows": reading.floats(history, "qvel")[:, column, model.jnt_dofadr[joint]],
        "from row to row": np.diff(position, prepend=np.nan) / history.dt,
    }
    title = f"The speed of {labels.name_of(model, 'joint', joint)}"
    return evidence.lines(history, row, column, title, values)


def _shakes(history: BaseHistory, joints: np.ndarray) -> _Shakes:
    model = history.store.origin.models.nominal
    ends = boundaries.of(history)
    is_sound, is_continued = ends.is_sound[..., None], ends.is_continued[..., None]
    qpos = np.where(is_sound, reading.floats(history, "qpos"), 0)
    velocity = np.where(is_sound, reading.floats(history, "qvel")[..., model.jnt_dofadr[joints]], 0)
    rate = np.diff(qpos[..., model.jnt_qposadr[joints]], axis=0) / history.dt
    floor = np.array([_MIN_SPEED[kind] for kind in model.jnt_type[joints].tolist()])
    is_inner, inner = is_continued[1:] & is_continued[:-1], velocity[1:-1]

    # A shake at the rate of the physics leaves a speed in each row that takes the joint nowhere.
    around = np.maximum(np.abs(rate[1:]), np.abs(rate[:-1]))
    is_idle = is_inner & (np.abs(inner) > np.maximum(_UNEXPLAINED * around, floor))
    # With a wrong `dt`, the two still rise and fall together.
    agrees = share(rate * (velocity[1:] + velocity[:-1]) > 0, is_continued) > 0.9
    agrees &= share(np.abs(inner) < 50 * around, is_inner) > 0.9
    # Positions that were never recorded, beside velocities that were, are no steady shake.
    is_steady = share(np.abs(np.diff(np.abs(velocity), axis=0)) < floor / 5, is_continued) > 0.5
    is_idle &= ~agrees & (is_steady | (share(rate != 0, is_continued) > 0.5))
    is_idle |= is_inner & _ringing(history, joints)[1:-1] & (np.abs(inner) > floor)
    is_hidden = share(is_idle, is_inner) >= _UNEXPLAINED_SHARE
    is_hidden &= is_idle.sum(axis=0) >= MIN_ROWS

    zigzags = _zigzags(velocity, is_continued, 2 * floor)
    shares = np.where(is_hidden, share(is_idle, is_inner), zigzags.length / len(velocity))
    is_found = is_hidden | zigzags.is_found
    is_driven = np.isin(joints, skeleton.joint_of_actuator(model))
    # A passive joint may rattle on its contacts, and a driven one may just do as it is told.
    is_found &= is_driven | (model.jnt_stiffness[joints] > 0)
    if (is_found & ~is_hidden).any():
        is_found &= is_hidden | ~_chattering(history)[0].any(axis=1, keepdims=True)
    speed = np.percentile(abs(velocity), 75, axis=0)
    first = np.where(is_hidden, is_idle.argmax(axis=0) + 1, zigzags.first)
    return _Shakes(shares * is_found, first, is_hidden & ~zigzags.is_found, speed)


def _ringing(history: BaseHistory, joints: np.ndarray) -> np.ndarray:
    """Returns `[steps, envs, joints]`, whether a script's force flips at each physics step.

    That shows a shake even while the joint is moving fast for other reasons.
    """
    found = np.zeros((len(history.steps), history.num_envs, len(joints)), bool)
    drives, shape = drives_of(history), history.channels.get(channels.CTRL_SUBSTEPS, ())
    if drives and len(shape) == 2 and shape[0] >= 4 and shape[1] == len(drives.model.actuator_gear):
        ctrl = reading.floats(history, channels.CTRL_SUBSTEPS).reshape(*found.shape[:2], *shape)
        swings = np.diff(ctrl[..., drives.actuators], axis=2)
        flips = (swings[:, :, 1:] * swings[:, :, :-1] < 0).all(axis=2)
        lasts = np.abs(swings[:, :, -1]) > 0.9 * np.abs(swings[:, :, -3])
        found[..., np.searchsorted(joints, drives.joints)] = flips & lasts
    return found


def _zigzags(values: np.ndarray, is_continued: np.ndarray, floor: np.ndarray | float) -> _Zigzags:
    """Finds where `[steps, envs, numbers]` go up and down by turns, and about as far each way."""
    swings = np.diff(values, axis=0)
    ratio = -swings[1:] / swings[:-1]
    turns = (ratio > 0.5) & (ratio < 2) & (np.abs(swings[1:]) >= floor)
    turns &= is_continued[1:] & is_continued[:-1]
    total = np.cumsum(np.where(turns, 1, -_PENALTY), axis=0)
    scores = total - np.minimum(np.minimum.accumulate(total, axis=0), 0)
    last = scores.argmax(axis=0)
    length = np.take_along_axis(numerics.run_lengths(scores > 0), last[None], axis=0)[0]
    needed = math.log(max(values.size, 1) / _FALSE_ALARM_CHANCE) / _DECAY
    return _Zigzags(scores.max(axis=0) >= needed, last + 2 - length, length)


def _stability(history: BaseHistory, joints: np.ndarray) -> _Stability:
    """Holds each joint's gains against the bound of the model's integrator.

    A step of h is stable while `kp h^2 + 2 h explicit < 4 inertia + 2 h implicit`, where those two
    are the parts of the damping that are integrated in each way.
    """
    model = history.store.origin.models.nominal
    dofs, h = model.jnt_dofadr[joints], model.opt.timestep

    def own(name: str, index: np.ndarray) -> np.ndarray:
        return reading.model_field(history, name)[:, index]

    qpos = reading.floats(history, "qpos")[boundaries.of(history).is_sound]
    usual = np.median(qpos, axis=0) if len(qpos) else model.qpos0
    data = skeleton.posed(model, joints, usual[model.jnt_qposadr[joints]])
    inverse = np.zeros((len(dofs), model.nv))
    getattr(mujoco, "mj_makeM", mujoco.mj_crb)(model, data)
    mujoco.mj_factorM(model, data)
    mujoco.mj_solveM(model, data, inverse, np.eye(model.nv)[dofs])
    inertia = 1 / inverse[np.arange(len(dofs)), dofs]
    inertia = inertia - model.dof_armature[dofs] + own("dof_armature", dofs)

    kp, passive = own("jnt_stiffness", joints), own("dof_damping", dofs)
    of_servos, of_script = np.zeros((2, *kp.shape))
    if drives := drives_of(history):
        onto = np.equal(drives.joints[:, None], joints) * 1.0
        kp += drives.kp @ onto
        of_servos, of_script = (drives.kd * (drives.in_script == x) @ onto for x in (False, True))
    integrator, implicit = int(model.opt.integrator), np.zeros_like(kp)
    if integrator in (int(_INTEGRATOR.mjINT_IMPLICIT), int(_INTEGRATOR.mjINT_IMPLICITFAST)):
        implicit = passive + of_servos
    elif integrator == int(_INTEGRATOR.mjINT_EULER) and not skeleton.is_disabled(
        model, "EULERDAMP"
    ):
        implicit = passive
    kd = passive + of_servos + of_script - implicit
    excess = (kp * h**2 + 2 * h * kd) / (4 * inertia + 2 * h * implicit)
    if integrator == int(_INTEGRATOR.mjINT_RK4):
        excess = np.maximum(kp * h**2 / 8, kd * h / 2.78) / inertia
    elif integrator > int(_INTEGRATOR.mjINT_IMPLICITFAST):
        # Later integrators take the model's stiffness implicitly too.
        excess = np.zeros_like(excess)
    is_held = np.isin(joints, drives.joints[drives.is_held] if drives else [])
    if history.dt > 1.5 * h and is_held.any():
        # A force that is held is late by half a step, which takes away damping. Friction may make
        # up for that, so this alone is never taken as sure.
        late = np.minimum(kp * history.dt / (2 * (of_script + passive)), _SURELY_UNSTABLE)
        held = np.maximum(of_script * history.dt / (2 * inertia + passive * history.dt), late)
        excess = np.where(is_held, held, excess)
    period = np.where(is_held, history.dt, h) + 0 * excess
    return _Stability(np.nan_to_num(excess), kp, kd, inertia, period)


@check(title="The action chatters", overlay="joints", order=62, clips="some", may_be_outgrown=True)
def chatter(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    with np.errstate(all="ignore"):
        found, first, swing = _chattering(history)
    is_common = found[history.store.typical].mean(axis=0) >= 0.5
    found = found & reading.is_asked(history, env)[:, None]
    if not found.any():
        return
    scores = found * (swing + is_common * swing.max())
    at = numerics.highest(scores)
    component = reading.component(history, "action", at[1])
    name = "the action" if component is None else f"action[{component}]"
    values = {"swing": swing[at], "envs": found.any(axis=1).sum()}
    values["components"] = found.any(axis=0).sum()
    text = (
        f"In env {history.store.env_ids[at[0]]}, {name} swings back and forth from one step to the "
        f"next, by {swing[at]:.3g} on average, and more regularly than noise would."
    )
    if found.sum() > 1:
        text += (
            f" That happens in {counted(values['envs'], 'env')}, and in {values['components']} of "
            f"{counted(found.shape[1], 'component')}."
        )
    drives, severity = drives_of(history), WARNING
    if drives and not drives.kp.any():
        severity = NOTE
        text += " On plain motors that is bang-bang control. For a real robot, penalise its rate."
    else:
        text += (
            " A real motor would buzz and heat up. Penalise the action's rate, and look for a "
            "delay or a stiffness that the policy was not trained with."
        )
    if drives:
        own = [each is not None and each.index == at[1] for each in drives.meanings]
        has_fallen = drives.is_upright[first[at] :, at[0]].mean() < 0.5
        if has_fallen or (drives.is_finger & ~drives.is_hinge)[own].any():
            severity = NOTE
    place = reading.place(history, first[at], at[0])
    yield Finding("chatter", severity, text, *place, "action", component, values, topic="action")


def _chattering(history: BaseHistory) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns `[envs, actions]`: whether each chatters, from which row on, and its mean swing."""
    fields = history.store.layout.fields
    is_real = "action" in fields and fields["action"].dtype.kind in "if"
    if not is_real or len(history.steps) < MIN_ROWS:
        nothing = np.zeros((history.num_envs, 0), int)
        return nothing > 0, nothing, nothing
    action = np.clip(np.nan_to_num(reading.floats(history, "action")), -1e30, 1e30)
    is_continued = boundaries.of(history).is_continued[..., None]
    zigzags = _zigzags(action, is_continued, _MIN_ACTION_SWING)
    pairs = np.maximum(is_continued.sum(axis=0), 1)
    swing = (np.abs(np.diff(action, axis=0)) * is_continued).sum(axis=0) / pairs
    # Exploration noise breaks up the streaks, but leaves the correlation.
    centred = action - action.mean(axis=0)
    products = (centred[1:] * centred[:-1] * is_continued).sum(axis=0)
    correlation = np.nan_to_num(products / np.square(centred).sum(axis=0))
    chance, typical = _STANDARD_ERRORS / np.sqrt(pairs), history.store.typical
    # Taking out an env's own mean lowers its correlation by about 1 / pairs.
    usual = np.median((correlation + 1 / pairs)[typical], axis=0)
    in_batch = usual < min(_CHATTERING_CORRELATION, -np.median(chance) / len(typical) ** 0.5)
    in_env = correlation < np.minimum(2 * _CHATTERING_CORRELATION, -chance)
    swings = (in_env | (in_batch & (correlation <= usual))) & (swing >= _MIN_ACTION_SWING)
    return zigzags.is_found | swings, np.where(zigzags.is_found, zigzags.first, 0), swing

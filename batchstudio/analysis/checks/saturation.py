"""Finds action scales that cannot work, and servos that are stuck at their force limit."""

import dataclasses
from collections.abc import Callable, Iterator

import mujoco
import numpy as np

from batchstudio.analysis import numerics, skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.command import POOR_BEHAVIOUR
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding, check
from batchstudio.analysis.meaning import actions
from batchstudio.analysis.measures import boundaries, reading
from batchstudio.analysis.measures.drives import MIN_ROWS, Drives, drives_of
from batchstudio.analysis.numerics import share
from batchstudio.analysis.wording import counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import labels

# The shares of the targets that are outside the range: of all joints, surely wrong, and of one.
_OUTSIDE, _SURELY_OUTSIDE, _OUTSIDE_OF_ONE = 0.5, 0.7, 0.85
# A scale above this many radians asks a limb to swing further in a step than in a whole stride.
_MAX_SWING, _OUTSIDE_WITH_SWING = 1.15, 0.25
# An action of 1 may ask for this many times the force limit: of a motor, and of a position law.
_MAX_MOTOR_DEMAND, _MAX_SERVO_DEMAND = 2.8, 4.0
# An arm cannot fall, and has stiffer servos. Isaac Lab's UR10 learns to reach with 4.6.
_MAX_ARM_DEMAND = 6.0
_MOSTLY_CLIPPED = 0.55
# Normal noise has a correlation of 0.8 with its own sign.
_FOLLOWS = 0.6
# Beyond this standard deviation of the actions, it is they that are too large, and not the scale.
_MAX_SPREAD = 3
# In radians for each second: what actions that add up must reach, and what a stuck joint does not.
_MIN_RATE, _MAX_CREEP = 0.05, 0.25
# The least that an action must be able to do: in radians, of the range, and of the force limit.
_MIN_ANGLE, _MIN_OF_RANGE, _MIN_OF_FORCE = 0.06, 0.04, 0.06
# The same as an acceleration, of a hinge and of a slide.
_MIN_ACCELERATION = 10, 1.2
_STUCK_SECONDS, _STUCK_SHARE, _ALWAYS = 0.75, 0.4, 0.9
_TOO_LARGE, _TOO_SMALL, _LARGE_ACTIONS = "action_scale", "small_action_scale", "large_actions"
_OF_WILD_ACTIONS = (
    *("saturation/stuck", "joint_limit/pinned", "chatter/shake", "chatter/action"),
    *("penetration/through", "runaway/velocity", *POOR_BEHAVIOUR),
    *("reward/clipped", "reward/swamps"),
)


@check(title="Action scale", plot="ctrl", overlay="joints", order=26, clips="some")
def action_scale(history: BaseHistory) -> Iterator[Finding]:
    drives = drives_of(history)
    if drives is None or drives.is_sound[:, history.store.typical].sum() < 3 * MIN_ROWS:
        return
    with np.errstate(all="ignore"):
        large = _targets_outside(history, drives) or _forces_clipped(history, drives)
        large = large or _clipped_by_script(history, drives)
        small = _too_small(history, drives)
    yield from filter(None, [large, small])


def _targets_outside(history: BaseHistory, drives: Drives) -> Finding | None:
    """Finds targets that swing beyond both ends of their joints' ranges."""
    envs = history.store.typical
    target, (low, high) = drives.target[:, envs], drives.joint_range[:, envs]
    # A task that clips its targets leaves them exactly at the ends.
    slack, is_known = 1e-4 * (high - low), np.isfinite(target)
    below, above = (
        share(beyond, is_known, (0, 1))
        for beyond in (target <= low + slack, target >= high - slack)
    )
    # Targets beyond one end alone come from the default pose, or from what a policy has learnt.
    outside = np.minimum(below + above, 6 * np.minimum(below, above))
    width = drives.usual_width
    # A gripper is opened and closed by targets beyond its range.
    is_judged = drives.is_servo & np.isfinite(width) & (drives.is_hinge | ~drives.is_finger)
    # Targets that move in small steps may wander to both ends.
    is_judged &= drives.is_absolute | ~(drives.scale < 0.25 * width) | (outside < _OUTSIDE)
    if not is_judged.any():
        return None
    mean, limbs = outside[is_judged].mean(), is_judged & drives.is_floating & drives.is_hinge
    swings = limbs.any() and np.median(drives.scale[limbs]) > _MAX_SWING
    # It is a convention to map the actions from -1 to 1 onto the range, however wide that is.
    swings = swings and np.median((drives.scale / width)[limbs]) > 0.55
    is_general = mean >= (_OUTSIDE_WITH_SWING if swings else _OUTSIDE)
    found = is_judged & (outside >= (mean / 2 if is_general else _OUTSIDE_OF_ONE))
    if not found.any():
        return None
    worst, counted_in = int(np.argmax(outside * found)), is_judged if is_general else found
    values = {"outside": (below + above)[counted_in].mean(), "range": width[worst]}
    unit, scale = drives.unit(worst), drives.scale[worst]
    whose = f"the {is_judged.sum()} limited joints" if is_general and is_judged.sum() > 1 else ""
    text = (
        f"{values['outside']:.0%} of the targets of {whose or drives.named(found, outside)} are "
        "outside the joint's range, where one action does much the same as another. "
    )
    spread = np.subtract(*np.nanpercentile(target[..., worst], [84, 16])) / 2 / scale
    if drives.is_absolute[worst] and spread > _MAX_SPREAD:
        values["action"] = spread
        text = (
            f"The actions are too large: {text}Those of {drives.names[worst]} have a spread of "
            f"{values['action']:.3g}. Look at the policy's standard deviation, and clip or "
            "penalise the actions."
        )
        return _finding(history, drives, worst, _LARGE_ACTIONS, WARNING, text, values)
    text = f"The action scale is too large: {text}"
    if np.isfinite(scale):
        values["scale"] = scale
        text += f"An action of 1 moves the target of {drives.names[worst]} by {scale:.3g} {unit}"
    else:
        text += f"The target of {drives.names[worst]} is the most often outside"
    text += (
        f", and its whole range is {width[worst]:.3g} {unit}. Lower the scale to a quarter of the "
        "range or less, and check its units."
    )
    severity = FAULT if mean >= _SURELY_OUTSIDE else WARNING
    return _finding(history, drives, worst, _TOO_LARGE, severity, text, values)


def _forces_clipped(history: BaseHistory, drives: Drives) -> Finding | None:
    """Finds forces that are clipped by ordinary actions. Bang-bang control takes large ones."""
    envs = history.store.typical
    limit = drives.usual_limit
    is_motor = _controls(drives, actions.FORCE)
    kp = np.median(drives.kp[envs], axis=0)
    demand = drives.scale * np.where(is_motor, 1, kp) / limit
    clipped = share(drives.clipped[:, envs] != 0, drives.is_sound[:, envs], (0, 1))
    # A hand's weak motors are meant to be at their limit.
    is_judged = is_motor | (drives.is_servo & ~drives.is_finger & np.isfinite(drives.scale))
    of_servos = np.where(drives.is_floating, _MAX_SERVO_DEMAND, _MAX_ARM_DEMAND)
    found = is_judged & (demand > np.where(is_motor, _MAX_MOTOR_DEMAND, of_servos))
    found &= clipped >= _MOSTLY_CLIPPED
    # A humanoid may have stiff, weak arms by design.
    if found.sum() < max((0.75 if drives.is_floating.any() else 0.5) * is_judged.sum(), 1):
        return None
    worst = int(np.argmax(np.where(found, demand, 0)))
    values = {"clipped": clipped[found].mean(), "demand": demand[worst], "limit": limit[worst]}
    values["scale"] = drives.scale[worst]
    gains = "" if is_motor[worst] else f" for a stiffness of {kp[worst]:.3g}"
    text = (
        f"The action scale is too large{gains}: the force of {drives.named(found, demand)} is "
        f"clipped in {values['clipped']:.0%} of the steps, so the policy can only switch between "
        f"its limits. An action of 1 asks {drives.names[worst]} for {demand[worst]:.3g} times its "
        f"limit of {limit[worst]:.3g} {drives.force_unit(worst)}. Lower the scale"
        f"{gains and ' or the stiffness'} by that factor, or check the limit."
    )
    return _finding(history, drives, worst, _TOO_LARGE, WARNING, text, values, evidence.force)


def _clipped_by_script(history: BaseHistory, drives: Drives) -> Finding | None:
    """Finds a script's law that is clipped so often that the rows do not show its gains."""
    envs = history.store.typical
    is_sound, sides = drives.is_sound[:, envs], drives.clipped[:, envs]
    clipped = share(sides != 0, is_sound, (0, 1))
    is_unknown = ~drives.is_servo & np.isnan(drives.scale) & ~drives.kd.any(axis=0)
    found = is_unknown & ~drives.is_finger & (clipped > _ALWAYS)
    if 2 * found.sum() <= (~drives.is_finger).sum() or not reading.width(history, "action"):
        return None
    action = np.nan_to_num(reading.typical(history, "action")[is_sound[..., 0]])
    sides = numerics.standardised(sides[is_sound[..., 0]][:, found] * 1.0)
    # A policy may choose the side itself, by a discrete action or by an action's sign.
    follows = np.abs(numerics.standardised(action).T @ sides).max()
    if follows > _FOLLOWS or len(np.unique(action[:, 0])) < len(action) / 2:
        return None
    values = {"clipped": clipped[found].mean()}
    text = (
        f"The force that the script gives {drives.named(found, clipped)} is clipped in "
        f"{values['clipped']:.0%} of the steps, on a side that hardly depends on the action. Its "
        "gains are too high for the force limit or the timestep. Lower them, and check their units."
    )
    worst = int(np.argmax(clipped * found))
    return _finding(history, drives, worst, _TOO_LARGE, WARNING, text, values, evidence.force)


def _finding(
    history: BaseHistory,
    drives: Drives,
    drive: int,
    topic: str,
    severity: str,
    text: str,
    values: dict[str, float],
    shows: Callable[[BaseHistory, Drives, int, int, int], evidence.Lines] = evidence.position,
) -> Finding:
    """Returns a finding about what all envs are given, which one typical env's `ctrl` shows."""
    column = history.store.typical[0]
    place, shown = reading.place(history, -1, column), shows(history, drives, -1, column, drive)
    component = reading.component(history, "ctrl", drives.inputs[drive])
    symptoms = POOR_BEHAVIOUR if topic == _TOO_SMALL else _OF_WILD_ACTIONS
    finding = Finding("saturation", severity, text, *place, "ctrl", component, values, topic=topic)
    title = "Large actions" if topic == _LARGE_ACTIONS else None
    return dataclasses.replace(finding, title=title, explains=symptoms, evidence=[shown])


def _controls(drives: Drives, control: str) -> np.ndarray:
    return np.array([bool(each and each.control == control) for each in drives.meanings])


def _too_small(history: BaseHistory, drives: Drives) -> Finding | None:
    """Finds joints that the actions can hardly move, or cannot move at all."""
    if not reading.width(history, "action"):
        return None
    envs = history.store.typical
    action = reading.typical(history, "action")
    action = np.nan_to_num(action[drives.is_sound[:, envs, 0]])
    if finding := _without_effect(history, drives, action):
        return finding
    # A policy may make up for a small scale with large actions.
    spread = np.maximum(np.subtract(*np.percentile(action, [84, 16], axis=0)) / 2, 1)
    reach = drives.scale * spread[[each.index if each else 0 for each in drives.meanings]]
    width, limit = drives.usual_width, drives.usual_limit
    is_motor = _controls(drives, actions.FORCE)
    of_range = np.where(drives.is_hinge, np.minimum(2.5 * _MIN_OF_RANGE * width, _MIN_ANGLE), 0)
    of_range = np.where(drives.is_hinge, of_range, _MIN_OF_RANGE * width)
    # A limit may be generous, so on a fixed base the force must be too small for the inertia too.
    inertia = 1 / drives.model.dof_invweight0[drives.model.jnt_dofadr[drives.joints]]
    to_accelerate = inertia * np.where(drives.is_hinge, *_MIN_ACCELERATION)
    of_force = np.where(drives.is_hinge, 1, 2.5) * _MIN_OF_FORCE * limit
    of_force = np.where(drives.is_floating, of_force, np.minimum(of_force, to_accelerate))
    needed = np.where(is_motor, of_force, of_range)
    needed = np.where(drives.is_absolute, needed, _MIN_RATE * history.dt)
    is_judged = (is_motor | drives.is_servo) & (drives.is_absolute | drives.is_hinge)
    is_judged &= np.isfinite(needed * reach)
    ratio = np.where(is_judged, reach / needed, np.inf)
    # A stiff wrist has a small scale by design, so a few joints count only if theirs is tiny.
    is_general = 2 * (ratio < 1).sum() > is_judged.sum()
    if not (found := ratio < (1 if is_general else 0.2)).any():
        return None
    worst = int(np.argmin(ratio))
    scale, name = drives.scale[worst], drives.names[worst]
    values = {"scale": scale, "joints": found.sum()}
    text = f"The action scale is too small for the policy to move {drives.named(found, -ratio)}. "
    if is_motor[worst]:
        unit, values["limit"] = drives.force_unit(worst), limit[worst]
        text += (
            f"An action of 1 gives {name} {scale:.3g} {unit}, of the {limit[worst]:.3g} {unit} "
            "that its motor has. Raise the scale to about that limit."
        )
    else:
        unit = drives.unit(worst)
        usual = "0.25 to 0.5 rad" if drives.is_hinge[worst] else "a quarter of the joint's range"
        usual = usual if drives.is_absolute[worst] else f"{history.dt:.3g} rad or more"
        text += (
            f"An action of 1 moves the target of {name} by only {scale:.3g} {unit}. Raise the "
            f"scale to {usual}, and check that it is not applied twice."
        )
    severity = FAULT if is_general and np.median(ratio[found]) < 0.2 else WARNING
    shows = evidence.force if is_motor[worst] else evidence.position
    return _finding(history, drives, worst, _TOO_SMALL, severity, text, values, shows)


def _without_effect(history: BaseHistory, drives: Drives, action: np.ndarray) -> Finding | None:
    """Finds actuators whose `ctrl` stays as it is in every episode, although the actions change."""
    envs = history.store.typical
    # With fewer actions than actuators, the task holds some of those still on purpose.
    if action.shape[1] != drives.model.nu or (action.min(axis=0) == action.max(axis=0)).any():
        return None
    ctrl = reading.typical(history, "ctrl")
    if np.isnan(drives.force).all() or reading.floats(history, "qfrc_applied").any():
        return None
    is_continued = boundaries.of(history).is_continued[..., None][:, envs]
    changes = ((np.diff(ctrl, axis=0) != 0) & is_continued).any(axis=(0, 1))
    found = ~changes[drives.inputs]
    # An action that stays far from 0 may be clipped to one value, as an open gripper's is.
    low, high = np.percentile(action, [10, 90], axis=0)
    is_centred = (np.abs(low + high) <= 2 * (high - low)).all()
    if not (found.all() or (found.any() and is_centred)) or is_continued.sum() < MIN_ROWS:
        return None
    text = (
        f"The actions have no effect on {drives.named(found, found * 1.0)}: they change, while the "
        "actuator's ctrl stays the same. Look for an action scale of 0, or for an action that is "
        "never applied."
    )
    severity, values = FAULT if found.all() else WARNING, {"scale": 0.0, "joints": found.sum()}
    return _finding(
        history, drives, int(found.argmax()), _TOO_SMALL, severity, text, values, _action_and_ctrl
    )


def _action_and_ctrl(
    history: BaseHistory, drives: Drives, row: int, column: int, drive: int
) -> evidence.Lines:
    """Returns what a drive is given, in a model that has an action for each actuator."""
    places = {"ctrl": drives.inputs[drive], "action": drives.actuators[drive]}
    values = {name: reading.floats(history, name)[:, column, at] for name, at in places.items()}
    return evidence.lines(history, row, column, f"What {drives.names[drive]} is given", values)


@check(title="At a force limit", plot="saturation", overlay="joints", order=60, clips="some")
def saturation(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Finds servos that push one way at their limit, for far longer than a stride or an impact."""
    drives = drives_of(history)
    if drives is None:
        return
    # A plain motor at its limit is bang-bang control, and a finger at its limit is a grip.
    counts = drives.is_sound & drives.is_upright & drives.is_servo & ~drives.is_finger
    lengths = np.add(*(numerics.run_lengths(counts & (drives.clipped == way)) for way in (1, -1)))
    longest, lasts, shares = lengths.max(axis=0), lengths.argmax(axis=0), (lengths > 0).mean(axis=0)
    firsts = np.minimum(lasts + 1 - longest, lasts)
    # A joint that brakes a swing first loses ground, so its gain counts from where it turns.
    ahead = drives.position * np.take_along_axis(drives.clipped, lasts[None], axis=0)
    all_rows = np.arange(len(ahead))[:, None, None]
    turn = ahead.min(axis=0, where=(firsts <= all_rows) & (all_rows <= lasts), initial=np.inf)
    gained = np.take_along_axis(ahead, lasts[None], axis=0)[0] - turn
    needed = max(_STUCK_SECONDS / history.dt, MIN_ROWS)
    found = (longest >= needed) & (shares >= _STUCK_SHARE)
    # A joint that is on its way to a far target is not stuck.
    found &= gained < np.where(drives.is_hinge, 1, 0.1) * _MAX_CREEP * longest * history.dt
    found &= reading.is_asked(history, env)[:, None]
    if not found.any():
        return
    is_common = found[history.store.typical].mean(axis=0) >= 0.5
    column, drive = numerics.highest(found * (shares + is_common))
    first, last = firsts[column, drive], lasts[column, drive]
    others = int(found[:, drive].sum()) - 1
    limit = abs(drives.force_range[int(drives.clipped[last, column, drive] > 0), column, drive])
    name = labels.name_of(drives.model, "actuator", drives.actuators[drive])
    text = (
        f"The actuator {name} of env {history.store.env_ids[column]} is at its force limit of "
        f"{limit:.3g} {drives.force_unit(drive)} in {shares[column, drive]:.0%} of the steps, and "
        f"pushes one way for {longest[column, drive] * history.dt:.2g} s on end."
    )
    if found.sum() > 1:
        text += (
            f" That happens in {counted(found.any(axis=1).sum(), 'env')}, to "
            f"{drives.named(found.any(axis=0), (found * shares).sum(axis=0))}."
        )
    if drives.is_floating[drive]:
        # Among thousands of robots, one has always caught its foot for a while.
        obstacle, is_ordinary = None, not is_common[drive] and shares[column, drive] < _ALWAYS
    else:
        rows = np.linspace(first, last, 5).astype(int)
        touched = (_obstacle(history, drives.joints[drive], column, row) for row in rows)
        obstacle = next(filter(None, touched), None)
        weight = _load_of_gravity(history, drives.joints[drive], column, last)
        is_out_of_reach = weight > drives.usual_limit[drive] and not is_common[drive]
        is_ordinary = obstacle is not None or is_out_of_reach
    if obstacle:
        text += f" It presses against {obstacle}. If it should not, penalise that contact."
    elif is_ordinary and not drives.is_floating[drive]:
        text += " The arm is too weak to hold itself in that pose, which a policy learns to avoid."
    else:
        text += (
            " It cannot reach its target, so the policy cannot steer it. Check the limit, the load "
            "and what blocks the joint, or penalise the torque."
        )
    yield Finding(
        "saturation",
        NOTE if is_ordinary else WARNING,
        text,
        *reading.place(history, first, column),
        component=name,
        values={"share": shares[column, drive], "other_envs": others},
        topic="stuck",
        evidence=[evidence.force(history, drives, first, column, drive)],
    )


def _load_of_gravity(history: BaseHistory, joint: int, column: int, row: int) -> float:
    """Returns the force with which a joint of the nominal model holds a row's pose at rest."""
    frame = history.frame(*reading.place(history, row, column))
    model, data = frame.nominal_model, mujoco.MjData(frame.nominal_model)
    data.qpos, data.mocap_quat = frame.data.qpos, frame.data.mocap_quat
    mujoco.mj_forward(model, data)
    return abs((data.qfrc_bias - data.qfrc_gravcomp)[model.jnt_dofadr[joint]])


def _obstacle(history: BaseHistory, joint: int, column: int, row: int) -> str | None:
    """Returns the name of a geom that something beyond a joint touches in a row, if any."""
    frame = history.frame(*reading.place(history, row, column))
    model, data = frame.model, frame.data
    pairs = data.contact.geom[(data.contact.geom >= 0).all(axis=1)]
    is_own = skeleton.lineage(model)[model.jnt_bodyid[joint]][model.geom_bodyid[pairs]]
    touched = pairs[~is_own & is_own[:, ::-1]]
    return labels.name_of(model, "geom", touched[0]) if len(touched) else None

"""Finds a deployment's targets and gains, whether its PD law is in the model or in the script."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.checks.registry import FAULT, Finding
from batchstudio.analysis.deployment.pair import Pair, mismatch, short
from batchstudio.analysis.meaning import actions
from batchstudio.analysis.meaning.actions import POSITION, ActionMeaning
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.wording import listed, span
from batchstudio.history.schema import channels, labels

_EXACT, _NEARLY = 1e-4, 0.03
_MAX_LAG = 3
# A gain differs if it is this far outside training's range, and by more than the floor.
_TOLERANCE, _FLOOR = 0.07, 0.02
_TARGETS_TO_MOTORS = (
    "In training an action sets a position target, for a PD law. The deployment writes that target "
    "to a torque motor with no PD law, so its kp and kd are 0."
)
_TORQUES_TO_SERVOS = (
    "In training one PD law drives each joint. The deployment computes a torque with its own, and "
    "writes it to a position actuator, which takes it for a target."
)


class Drive(NamedTuple):
    """How a deployment drives one joint.

    Attributes:
        targets: In each row, in the units of training's target. It is NaN where that is not known.
        kp: The stiffness at the joint, or None if it is not known.
        kd: The damping, without the joint's own.
        is_slow: Whether the script's PD law runs only once for each call of the policy.
        follows: The joint whose state that law reads, if it is another than it drives.
        lateness: The seconds after a call until a joint has its new target, on average.
        misuse: A sentence, if the script takes the actuator for one of another kind.
    """

    targets: np.ndarray
    kp: float | None = None
    kd: float = 0.0
    is_slow: bool = False
    follows: int | None = None
    lateness: float = 0.0
    misuse: str = ""


class _PdFit(NamedTuple):
    miss: float
    kp: float
    kd: float


def of(pair: Pair, rows: Excerpt, meanings: Mapping[int, ActionMeaning]) -> dict[int, Drive]:
    """Returns the drives of some of training's joints, by their ids there."""
    found, model = {}, pair.own_model
    for theirs, meaning in meanings.items():
        joint = pair.joints[theirs]
        if channels.JOINT_TARGET in rows:
            at = skeleton.scalar_joints(model).tolist().index(joint)
            found[theirs] = Drive(rows[channels.JOINT_TARGET][:, 0, at])
        elif (drive := _of_joint(model, rows, joint, meaning)) is not None:
            found[theirs] = drive
    return found


def _of_joint(
    model: mujoco.MjModel, rows: Excerpt, joint: int, meaning: ActionMeaning
) -> Drive | None:
    (own,) = np.nonzero(skeleton.joint_of_actuator(model) == joint)
    if not len(own) or rows.origin.logged or rows["ctrl"].shape[2] != model.nu:
        return None
    gears, is_affine = model.actuator_gear[own, 0], model.actuator_biastype[own] != 0
    gains = gears * model.actuator_gainprm[own, 0]
    bias = model.actuator_biasprm[own, :3] * is_affine[:, None]
    kp, kd = (-(gears**2) @ bias[:, 1:]).tolist()
    given = rows[channels.CTRL_SUBSTEPS if channels.CTRL_SUBSTEPS in rows else "ctrl"][:, 0]
    ctrl = given.reshape(len(given), -1, model.nu)[..., own]
    limits = np.where(model.actuator_ctrllimited[own], model.actuator_ctrlrange[own].T, np.nan)
    if kp > 0 or meaning.control != POSITION:
        force = np.fmin(np.fmax(ctrl[:, -1], limits[0]), limits[1]) @ gains + gears @ bias[:, 0]
        has_own_law = kp > 0 and np.nan_to_num(np.ptp(ctrl, axis=1)).any()
        law = _of_script(model, rows, joint, ctrl.sum(axis=2)) if has_own_law else None
        misuse = _TORQUES_TO_SERVOS if law and (law.kp or 0) > 1 else ""
        lateness = _lateness(ctrl[..., 0], rows.age[:, 0] > 0) * rows.origin.dt
        return Drive(force / (kp or kd or 1), kp, kd, lateness=lateness, misuse=misuse)
    drive = _of_script(model, rows, joint, ctrl @ gains)
    return drive and drive._replace(kd=drive.kd + kd)


def _lateness(ctrl: np.ndarray, is_used: np.ndarray) -> float:
    """Returns the share of a step by which `[rows, physics steps]` follow a new target late.

    It is 0 unless that is the same in every row, as with a delay or a ramp.
    """
    change = ctrl[:, -1] - earlier(ctrl[:, -1], 1)
    is_used = is_used & (np.abs(change) > 1e-3)
    shares = (ctrl[is_used, -1] - ctrl[is_used].mean(axis=1)) / change[is_used]
    return float(np.median(shares)) if len(shares) > 3 and np.ptp(shares) < 0.02 else 0.0


def _of_script(model: mujoco.MjModel, rows: Excerpt, joint: int, force: np.ndarray) -> Drive | None:
    """Undoes the script's PD law, given the `[rows, physics steps]` forces that it asked for."""
    is_slow = force.shape[1] > 1 and not np.nan_to_num(np.ptp(force, axis=1)).any()
    # The script may clip its torques, and the greatest then says nothing of the target.
    is_free = np.abs(force) < (1 - 1e-6) * np.nanmax(np.abs(force))
    first, last = np.where(is_free & (rows.age[:, :1] > 0), force, np.nan)[:, [0, -1]].T
    qvel = rows["qvel"][:, 0]
    before = rows[channels.QVEL_BEFORE][:, 0] if channels.QVEL_BEFORE in rows else qvel

    def states(of: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a joint's `[rows, 2]` state in each row, and one physics step before."""
        q, dof = rows["qpos"][:, 0, model.jnt_qposadr[of]], model.jnt_dofadr[of]
        stale = q - model.opt.timestep * qvel[:, dof], before[:, dof]
        return np.stack([q, qvel[:, dof]], axis=1), np.stack(stale, axis=1)

    def laws(of: int) -> Iterator[tuple[_PdFit, np.ndarray, np.ndarray | None]]:
        """Yields fits, each with the states that the first and the last physics step read."""
        fresh, stale = states(of)
        if not is_slow:
            # The target stays the same between two calls, so it drops out of this difference.
            yield _fit(last - first, stale - earlier(fresh, 1)), earlier(fresh, 1), stale
        action = rows["action"][:, 0] if "action" in rows else np.zeros((len(force), 0))
        for read in (earlier(fresh, 1), earlier(stale, 1)):
            for lag in range(_MAX_LAG + 1 if of == joint else 1):
                known = np.where(rows.age[:, 0] >= lag, first, np.nan)
                for column in earlier(action, lag).T:
                    yield _fit(known, np.c_[read, column, 1 + 0 * column]), read, None

    def best(of: int) -> tuple[_PdFit, np.ndarray, np.ndarray | None]:
        found = _PdFit(np.inf, 0, 0), qvel, None
        for each in laws(of):
            found = each if each[0].miss < found[0].miss else found
            if found[0].miss < _EXACT:
                break
        return found

    found, follows = best(joint), None
    others = skeleton.scalar_joints(model).tolist() if found[0].miss > _NEARLY else []
    for other in (each for each in others if each != joint):
        if (own := best(other))[0].miss < _EXACT:
            found, follows = own, other
            break
    (miss, kp, kd), at_first, at_last = found
    if miss > _NEARLY:
        return None
    if abs(kp) < 1e-3:
        return Drive(first, misuse=_TARGETS_TO_MOTORS if abs(kd) < 1e-3 else "")
    targets = (first + at_first @ [kp, kd]) / kp
    if at_last is not None:
        targets = np.where(np.isnan(targets), (last + at_last @ [kp, kd]) / kp, targets)
    elif not is_slow and force.shape[1] > 1 and follows is None:
        # If the last physics step has the next row's first target, that has arrived in between.
        at_end, later = (last + states(joint)[1] @ [kp, kd]) / kp, np.append(targets[1:], np.nan)
        misses = np.abs([at_end - later, at_end - targets])
        of_later, of_first = misses[:, np.isfinite(misses).all(axis=0)].sum(axis=1)
        if of_later < 0.3 * of_first:
            changes = np.diff(force[np.isfinite(first + last)], axis=1)
            jumps = np.abs(changes - np.median(changes, axis=1, keepdims=True)).sum(axis=0)
            lateness = (jumps.argmax() + 1) / force.shape[1] * rows.origin.dt
            return Drive(later, kp, kd, lateness=lateness)
    return Drive(targets, kp, kd, is_slow, follows)


def _fit(force: np.ndarray, columns: np.ndarray) -> _PdFit:
    """Regresses a force on a position, a velocity and any further columns."""
    is_known = np.isfinite(force) & np.isfinite(columns).all(axis=1)
    force, columns = force[is_known], columns[is_known]
    if len(force) < columns.shape[1] + 2 or not force.std():
        return _PdFit(np.inf, 0, 0)
    weights = np.linalg.lstsq(columns, force)[0]
    miss = np.linalg.norm(force - columns @ weights) / np.sqrt(len(force) - columns.shape[1])
    # With few rows, a wrong law can come close by chance.
    miss = miss / force.std() if len(force) >= 30 or miss < _EXACT * force.std() else np.inf
    return _PdFit(float(miss), -float(weights[0]), -float(weights[1]))


def findings(
    pair: Pair, meanings: Mapping[int, ActionMeaning], drives: Mapping[int, Drive]
) -> Iterator[Finding]:
    """Yields the differences in the gains, and in how the PD law runs."""
    if misused := {joint: each.misuse for joint, each in drives.items() if each.misuse}:
        which = listed(short(meanings[joint].name) for joint in misused)
        text = (
            f"{next(iter(misused.values()))} That holds for {which}. Check the model's actuators."
        )
        yield mismatch("action/kind", 1, text, FAULT)
    model = pair.own_model
    known = {j: each for j, each in drives.items() if each.kp is not None and not each.misuse}
    names = {joint: short(meanings[joint].name) for joint in known}
    if crossed := [joint for joint, each in known.items() if each.follows is not None]:
        read = short(labels.name_of(model, "joint", known[crossed[0]].follows or 0))
        text = (
            f"The script's PD law computes a torque from the state of {read}, and writes it to the "
            f"actuator of {names[crossed[0]]}. The order of the actuators is not that of the "
            f"joints, for {listed(names[each] for each in crossed)}. Look each actuator up by name."
        )
        yield mismatch(
            "action/actuators", 1, text, FAULT, training=names[crossed[0]], deployment=read
        )
    if any(each.is_slow for each in known.values()):
        dt, step = pair.deployment.dt, pair.trained_model.opt.timestep
        if not all(each.in_script for each in meanings.values()) or _changes_within_a_step(pair):
            text = (
                f"The script's PD law runs at {1 / dt:.4g} Hz, once for each call of the policy. "
                f"In training it runs at every physics step, at {1 / step:.4g} Hz. Hold the target "
                "between two calls, and not the torque."
            )
            yield mismatch("action/pd_rate", 0.9, text, training=1 / step, deployment=1 / dt)
    late = [joint for joint, each in known.items() if each.lateness > 0.1 * pair.training.dt]
    if late and not _changes_within_a_step(pair):
        own = known[late[0]].lateness
        text = (
            f"The deployment has a delay of {1000 * own:.3g} ms in the targets of "
            f"{listed(names[joint] for joint in late)}: they arrive some physics steps after the "
            "call, or are ramped. In training they arrive at once."
        )
        yield mismatch(
            "action/lateness", 0.3 * own / pair.training.dt, text, training=0, deployment=own
        )
    yield from _on_gains(pair, meanings, {j: d for j, d in known.items() if not crossed})


def _changes_within_a_step(pair: Pair) -> bool:
    """Returns whether training's `ctrl` is seen to change between two calls of the policy."""
    if channels.CTRL_SUBSTEPS not in pair.training.channels:
        return False
    last = pair.training.read(channels.CTRL_SUBSTEPS, steps=pair.training.steps[-1])
    return bool(np.ptp(last, axis=-2).any())


class _Gain(NamedTuple):
    name: str
    value: float
    low: float
    high: float

    @property
    def error(self) -> float:
        """How far it is outside training's range, as a share of the greater of the two."""
        gap = max(self.low - self.value, self.value - self.high, 0)
        return gap / max(abs(self.value), self.high) if gap > _FLOOR else 0


def _on_gains(
    pair: Pair, meanings: Mapping[int, ActionMeaning], drives: Mapping[int, Drive]
) -> Iterator[Finding]:
    gains = collections.defaultdict[str, list[_Gain]](list)
    drawn = {
        name: np.concatenate(
            [
                each.per_row(name, each.fields)
                for each in (c.store.origin.models for c in pair.clips_of_its_model)
            ]
        )
        for name in ("actuator_gainprm", "actuator_biasprm", "dof_damping")
    }
    for joint, drive in drives.items():
        meaning, name = meanings[joint], short(meanings[joint].name)
        passive = drawn["dof_damping"][:, pair.trained_model.jnt_dofadr[joint]]
        own_passive = float(
            pair.own_model.dof_damping[pair.own_model.jnt_dofadr[pair.joints[joint]]]
        )
        # The meaning of an action that sets a force has no damping, not even the joint's.
        active = meaning.kd and meaning.kd - np.median(passive)
        # A script's gains may be drawn too, which the rows show only roughly.
        factors = (
            _factors(drawn["actuator_gainprm"][:, meaning.actuator, 0], meaning.in_script),
            _factors(drawn["actuator_biasprm"][:, meaning.actuator, 2], meaning.in_script),
        )
        if meaning.control == actions.POSITION:
            gains["kp"].append(_Gain(name, drive.kp or 0, *(meaning.kp * factors[0])))
        passives = np.array([passive.min(), passive.max()])
        total = _Gain(name, drive.kd + own_passive, *(active * factors[1] + passives))
        own = _Gain(name, own_passive, *passives)
        # It does not matter whether the damping is the joint's or the actuator's.
        if total.error > _TOLERANCE:
            is_passive = (
                own.error > _TOLERANCE and abs(drive.kd - active) <= _TOLERANCE * active + _FLOOR
            )
            gains["damping" if is_passive else "kd"].append(own if is_passive else total)
    wrong = {key: [g for g in each if g.error > _TOLERANCE] for key, each in gains.items()}
    for keys in (("kp", "kd"), ("damping",)):
        worst = {key: max(wrong[key], key=lambda g: g.error) for key in keys if wrong.get(key)}
        if not worst:
            continue
        names = listed(each.name for key in worst for each in wrong[key])
        parts = [
            f"{_GAIN_WORDS[key].format(each.name)} is {each.value:.3g} in the deployment, and "
            f"{span(each.low, each.high)} in training."
            for key, each in worst.items()
        ]
        first, subject = (
            next(iter(worst.values())),
            "gains differ" if "kp" in keys else "damping differs",
        )
        is_reordered = "kp" in worst and all(
            any(other._replace(value=each.value).error <= _TOLERANCE for other in gains["kp"])
            for each in wrong["kp"]
        )
        topic = "action/order_of_gains" if is_reordered else "action/gains"
        yield mismatch(
            topic if "kp" in keys else "model/damping",
            max(each.error * (1 if key == "kp" else 0.7) for key, each in worst.items()),
            f"{' '.join(parts)} The {subject} for {names}. Use training's, which "
            "`batchstudio info` lists.",
            training=[first.low, first.high],
            deployment=first.value,
        )


_GAIN_WORDS = {
    "kp": "The stiffness kp of {}",
    "kd": "The damping of {}, which is kd plus the joint's own,",
    "damping": "The joint damping of {}",
}


def _factors(draws: np.ndarray, is_rough: bool) -> np.ndarray:
    """Returns the least and the greatest of some draws, over their median."""
    middle = np.median(draws)
    ratios = draws / middle if middle else np.ones(1)
    return np.array([ratios.min(), ratios.max()]) * ([0.8, 1.25] if is_rough else 1)

"""Reads each driven joint's target, force and limits, for the checks of actuators and joints.

The forces follow from the actuators' own law, so no forward pass is needed.
"""

import dataclasses
import functools
from collections.abc import Sequence

import mujoco
import numpy as np

from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.checks.registry import joined
from batchstudio.analysis.meaning import actions
from batchstudio.analysis.meaning.actions import ActionMeaning
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model import anatomy
from batchstudio.history.schema import channels, labels, signals, state

MIN_ROWS = 10
"""Fewer rows than this tell nothing about an env."""

HINGE, SLIDE = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
_FREE = int(mujoco.mjtJoint.mjJNT_FREE)
_ON_JOINT = int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)
_DYNAMICS = [
    int(getattr(mujoco.mjtDyn, f"mjDYN_{name}"))
    for name in ("NONE", "INTEGRATOR", "FILTER", "FILTEREXACT")
]
_AT_LIMIT = 0.99
# A humanoid's finger has less than this share of its mass, and a quadruped's shank has more.
_FINGER_MASS = 0.005
# The cosine of the tilt beyond which a robot has fallen.
_UPRIGHT = 0.7
_MAX_NAMED = 3

POOR_BEHAVIOUR = (
    *("command/ignores", "command/stands_still", "command/too_slow", "command/at_rest", "gait"),
)
"""The symptoms of any fault that keeps a policy from moving its joints as it wants to."""


def read(history: BaseHistory, channel: str) -> np.ndarray:
    """Returns a channel as `[steps, envs, numbers]` floats, with NaN where one is not finite."""
    store = history.store
    values = store.request(np.asarray(store.steps), np.arange(history.num_envs), channel).result()
    flat = values.reshape(*values.shape[:2], int(np.prod(values.shape[2:]))).astype(float)
    flat[~np.isfinite(flat)] = np.nan
    return flat


def share(holds: np.ndarray, among: np.ndarray, axis: int | tuple[int, ...] = 0) -> np.ndarray:
    """Returns in what share of some rows something holds, or 0 where there are no such rows."""
    among = np.broadcast_to(among, holds.shape)
    return (holds & among).sum(axis) / np.maximum(among.sum(axis), 1)


def asked_about(history: BaseHistory, env: int | None) -> np.ndarray:
    """Returns `[envs, 1]`, whether each env is the one that is asked about. None is all of them."""
    ids = history.store.env_ids
    return (np.ones(len(ids), bool) if env is None else ids == env)[:, None]


def highest(scores: np.ndarray) -> tuple[int, ...]:
    """Returns the index of the highest score."""
    return tuple(map(int, np.unravel_index(scores.argmax(), scores.shape)))


def run_lengths(holds: np.ndarray) -> np.ndarray:
    """Returns for how many steps in a row something has held, at each step of `[steps, ...]`."""
    counts = np.cumsum(holds, axis=0)
    return counts - np.maximum.accumulate(np.where(holds, 0, counts), axis=0)


def listed(names: Sequence[str]) -> str:
    """Returns words such as `hip and knee`, or `hip, knee, ankle and 9 more`."""
    names = list(dict.fromkeys(names))
    if len(names) > _MAX_NAMED + 1:
        names = [*names[:_MAX_NAMED], f"{len(names) - _MAX_NAMED} more"]
    return joined(names)


def component(history: BaseHistory, channel: str, index: int) -> str | int | None:
    """Returns what a finding calls one number of a channel."""
    store = history.store
    shape = store.layout.fields[channel].shape
    return signals.component(channel, shape, int(index), store.origin.component_names)


def inputs(model: mujoco.MjModel) -> np.ndarray:
    """Returns each actuator's first place in `ctrl`. In older MuJoCo, each has exactly one."""
    return getattr(model, "actuator_ctrladr", np.arange(model.nu))


def is_disabled(model: mujoco.MjModel, *flags: str) -> bool:
    """Returns whether a model has any of some flags of `mjtDisableBit`, such as `LIMIT`."""
    bits = (int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}", 0)) for flag in flags)
    return any(model.opt.disableflags & bit for bit in bits)


@anatomy.per_model
def lineage(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[nbody, nbody]`, whether the first body is the second or one of its ancestors."""
    found = np.eye(model.nbody, dtype=bool)
    for body in range(1, model.nbody):
        found[:, body] |= found[:, model.body_parentid[body]]
    return found


@anatomy.per_model
def free_joints(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[nbody]`, the free joint of each body's tree, or -1 if it has none."""
    found = np.full(model.nbody, -1)
    for joint in np.flatnonzero(model.jnt_type == _FREE):
        found[lineage(model)[model.jnt_bodyid[joint]]] = joint
    return found


def _are_fingers(model: mujoco.MjModel, joints: np.ndarray) -> np.ndarray:
    """Returns whether each joint is that of a finger or a jaw, which squeezes and rests on stops.

    On a fixed base, those are the joints beyond a fork, and the last one if there is a thing to
    grip. On a free base, they are the very light ones.
    """
    bodies, below = model.jnt_bodyid[joints], lineage(model)
    jointed = np.flatnonzero(model.body_jntnum)
    is_related = below[np.ix_(bodies, jointed)] | below[np.ix_(jointed, bodies)].T
    is_same_robot = model.body_rootid[bodies, None] == model.body_rootid[jointed]
    is_last = below[np.ix_(bodies, jointed)].sum(axis=1) == 1
    is_jaw = is_last & (free_joints(model) >= 0).any()
    mass = model.body_subtreemass
    is_light = mass[bodies] < _FINGER_MASS * mass[model.body_rootid[bodies]]
    is_forked = (is_same_robot & ~is_related).any(axis=1)
    return np.where(free_joints(model)[bodies] >= 0, is_light, is_forked | is_jaw)


@dataclasses.dataclass(frozen=True, eq=False)
class Drives:
    """The `n` actuators that drive one hinge or slide each. All values are those at the joint.

    Attributes:
        actuators: `[n]` ids.
        joints: `[n]` ids.
        names: The joints' names.
        is_finger: `[n]`, whether the joint is a finger's or a jaw's.
        meanings: What the policy's action does to each, or None where that is not known.
        kp: `[envs, n]`, the stiffness of the model's or the script's position law, or else 0.
        kd: `[envs, n]`, that law's damping, without the joint's own.
        is_held: `[n]`, whether a script computes that law only once in a step.
        force_range: `[2, envs, n]`, the tightest limits of the force. They may be infinite.
        joint_range: `[2, envs, n]`, the same of the position.
        is_sound: `[steps, envs, 1]`, whether the row's state is fit to compute with.
        is_upright: `[steps, envs, n]`, False where the joint's robot has fallen over.
        position: `[steps, envs, n]`.
        target: `[steps, envs, n]`, the position that was asked for, before MuJoCo clamps it. It is
            NaN where there is no position law.
        force: `[steps, envs, n]`, the force that was asked for, before any limit.
    """

    model: mujoco.MjModel
    actuators: np.ndarray
    joints: np.ndarray
    names: list[str]
    is_finger: np.ndarray
    meanings: list[ActionMeaning | None]
    kp: np.ndarray
    kd: np.ndarray
    is_held: np.ndarray
    force_range: np.ndarray
    joint_range: np.ndarray
    is_sound: np.ndarray
    is_upright: np.ndarray
    position: np.ndarray
    target: np.ndarray
    force: np.ndarray

    @property
    def is_hinge(self) -> np.ndarray:
        return self.model.jnt_type[self.joints] == HINGE

    @property
    def is_floating(self) -> np.ndarray:
        """`[n]`, whether the joint's robot has a free base."""
        return free_joints(self.model)[self.model.jnt_bodyid[self.joints]] >= 0

    @property
    def is_servo(self) -> np.ndarray:
        """`[n]`, whether the joint follows a target position that the rows have."""
        return np.asarray(np.isfinite(self.target).any(axis=(0, 1)))

    @property
    def in_script(self) -> np.ndarray:
        """`[n]`, whether a script computes the position law, and gives a motor its result."""
        return np.array([bool(each and each.in_script) for each in self.meanings])

    @property
    def scale(self) -> np.ndarray:
        """`[n]`, the size of the change that an action of 1 makes, or NaN if it is not known."""
        return np.array([abs(each.scale) if each else np.nan for each in self.meanings])

    @property
    def offset(self) -> np.ndarray:
        """`[n]`, what an action of 0 asks for, or NaN if it is not known."""
        return np.array([each.offset if each else np.nan for each in self.meanings])

    @property
    def is_absolute(self) -> np.ndarray:
        """`[n]`, whether the action is known to set the target itself, and not a change of it."""
        return np.array([bool(each and not each.is_relative) for each in self.meanings])

    @functools.cached_property
    def clipped(self) -> np.ndarray:
        """`[steps, envs, n]`, 1 where the force is at its upper limit, -1 at its lower, else 0."""
        low, high = self.force_range
        at_high = (self.force >= _AT_LIMIT * high) & (high > 0)
        return at_high.astype(np.int8) - ((self.force <= _AT_LIMIT * low) & (low < 0))

    def unit(self, drive: int) -> str:
        return "rad" if self.is_hinge[drive] else "m"

    def force_unit(self, drive: int) -> str:
        return "N m" if self.is_hinge[drive] else "N"

    def named(self, drives: np.ndarray, scores: np.ndarray) -> str:
        """Returns the names of the joints in an `[n]` mask, from the highest score down."""
        return listed([self.names[each] for each in np.argsort(-scores) if drives[each]])


@once_per_history
def of(history: BaseHistory) -> Drives | None:
    """Returns the drives of a history, or None if it has none or too few rows."""
    store = history.store
    models, model = store.origin.models, store.origin.models.nominal
    ids = _linear_actuators(model)
    if not len(ids) or len(store.steps) < MIN_ROWS or is_disabled(model, "ACTUATION"):
        return None
    joints = model.actuator_trnid[ids, 0]
    fields = models.fields_of(store.env_ids, store.steps[-1])

    def own(name: str, index: np.ndarray) -> np.ndarray:
        """Returns `[numbers, envs, n]` of a field."""
        values = models.per_row(name, fields)[:, index].astype(float)
        return np.moveaxis(np.broadcast_to(values, (history.num_envs, *values.shape[1:])), 2, 0)

    def limits(name: str, index: np.ndarray, applies: np.ndarray) -> np.ndarray:
        return np.where(applies[index] != 0, own(name, index), [[[-np.inf]], [[np.inf]]])

    qpos, ctrl = read(history, "qpos"), read(history, "ctrl")
    position = qpos[..., model.jnt_qposadr[joints]]
    velocity = read(history, "qvel")[..., model.jnt_dofadr[joints]]
    # Rows that were given without `ctrl` have zeros for it.
    is_recorded = ctrl.any() or not store.origin.is_from_arrays
    asked = ctrl[..., inputs(model)[ids]] if is_recorded else np.full_like(position, np.nan)
    clamps = model.actuator_ctrllimited * (not is_disabled(model, "CLAMPCTRL"))
    ctrl_range = limits("actuator_ctrlrange", inputs(model)[ids], clamps)
    given = np.clip(asked, *ctrl_range)
    if (is_filtered := model.actuator_actadr[ids] >= 0).any():
        acts = read(history, "act")[..., model.actuator_actadr[ids]]
        if acts.any():
            asked, given = (np.where(is_filtered, acts, each) for each in (asked, given))

    gear = own("actuator_gear", ids)[0]
    is_affine = model.actuator_biastype[ids] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    bias = own("actuator_biasprm", ids)[:3] * is_affine * gear
    gain, kp, kd = own("actuator_gainprm", ids)[0] * gear, -bias[1] * gear, -bias[2] * gear
    with np.errstate(all="ignore"):
        force = gain * given + bias[0] - kp * position - kd * velocity
        target = np.where((kp > 0) & (gain != 0), (gain * asked + bias[0]) / kp, np.nan)
        is_motor = ~bias.any(axis=0) & ~is_filtered
        ranges = [
            np.sort(gear * limits("actuator_forcerange", ids, model.actuator_forcelimited), axis=0),
            np.sort(np.where(is_motor, gain * ctrl_range, np.nan), axis=0),
            limits("jnt_actfrcrange", joints, model.jnt_actfrclimited),
        ]
    low, high = np.swapaxes(ranges, 0, 1)

    by_actuator = {each.actuator: each for each in actions.of(history)}
    meanings = [by_actuator.get(each) for each in ids.tolist()]
    is_held = np.zeros(len(ids), bool)
    for drive, meaning in enumerate(meanings):
        if meaning and meaning.in_script and meaning.control == actions.POSITION:
            action = read(history, "action")[..., meaning.index]
            target[..., drive] = meaning.offset + meaning.scale * action
            kp[:, drive] = meaning.kp
            kd[:, drive] = meaning.kd - model.dof_damping[model.jnt_dofadr[joints[drive]]]
            rows = (each[..., drive] for each in (force, target, position, velocity, kp, kd))
            is_held[drive] = _is_held(*rows)
    has_stops = model.jnt_limited * (not is_disabled(model, "LIMIT", "CONSTRAINT"))
    is_sound = sound_rows(history)
    return Drives(
        model=model,
        actuators=ids,
        joints=joints,
        names=[labels.name_of(model, "joint", joint) for joint in joints.tolist()],
        is_finger=_are_fingers(model, joints),
        meanings=meanings,
        kp=np.maximum(kp, 0),
        kd=kd,
        is_held=is_held,
        force_range=np.array([np.fmax.reduce(low), np.fmin.reduce(high)]),
        joint_range=limits("jnt_range", joints, has_stops),
        is_sound=is_sound,
        is_upright=are_upright(model, np.where(is_sound, qpos, 0), joints),
        position=np.where(is_sound, position, 0),
        target=np.where(is_sound, target, np.nan),
        force=force,
    )


def _is_held(
    force: np.ndarray,
    target: np.ndarray,
    q: np.ndarray,
    v: np.ndarray,
    kp: np.ndarray,
    kd: np.ndarray,
) -> bool:
    """Returns whether `[steps, envs]` forces are a PD law of the state in the row before."""
    with np.errstate(all="ignore"):
        misses = np.abs(force[1:] - kp * (target[1:] - q[:-1]) + kd * v[:-1])
        is_free = np.abs(force[1:]) < np.fmax.reduce(np.abs(force), axis=None)
        return bool(share(misses < 0.02 * np.abs(force[1:]), is_free, (0, 1)) > 0.8)


def sound_rows(history: BaseHistory) -> np.ndarray:
    """Returns `[steps, envs, 1]`, whether each row's state has not diverged."""
    return read(history, "health").astype(int) & state.DIVERGED == 0


def continued_rows(history: BaseHistory) -> np.ndarray:
    """Returns `[steps - 1, envs, 1]`, whether the physics alone has led from a row to the next."""
    is_sound = sound_rows(history)
    found = is_sound[1:] & is_sound[:-1] & (read(history, "done")[:-1] == 0)
    if channels.STATE_WAS_SET in history.store.layout.fields:
        found &= read(history, channels.STATE_WAS_SET)[1:] == 0
    return found


def are_upright(model: mujoco.MjModel, qpos: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """Returns `[..., joints]`, False where a joint's robot has a free base that has fallen over."""

    def up(quaternion: np.ndarray) -> np.ndarray:
        """Returns the world's z in the body's frame."""
        w, x, y, z = np.moveaxis(quaternion, -1, 0)
        return np.stack([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)], -1)

    bases = free_joints(model)[model.jnt_bodyid[joints]]
    found = np.ones((*qpos.shape[:-1], len(joints)), bool)
    for base in np.unique(bases[bases >= 0]):
        at = slice(model.jnt_qposadr[base] + 3, model.jnt_qposadr[base] + 7)
        found[..., bases == base] = (up(qpos[..., at]) @ up(model.qpos0[at]) > _UPRIGHT)[..., None]
    return found


def _linear_actuators(model: mujoco.MjModel) -> np.ndarray:
    """Returns the actuators of one hinge or slide whose force is linear in one input."""
    biases = int(mujoco.mjtBias.mjBIAS_NONE), int(mujoco.mjtBias.mjBIAS_AFFINE)
    ids = np.flatnonzero(
        np.isin(model.actuator_trntype, _ON_JOINT)
        & (model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_FIXED))
        & np.isin(model.actuator_biastype, biases)
        & np.isin(model.actuator_dyntype, _DYNAMICS)
        & (model.actuator_plugin < 0)
    )
    return ids[np.isin(model.jnt_type[model.actuator_trnid[ids, 0]], [HINGE, SLIDE])]

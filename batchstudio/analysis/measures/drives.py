"""Reads each driven joint's target, force and limits, for the checks of actuators and joints.

The forces follow from the actuators' own law, so no forward pass is needed.
"""

import dataclasses
import functools

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.meaning import actions
from batchstudio.analysis.meaning.actions import ActionMeaning
from batchstudio.analysis.measures import boundaries, reading
from batchstudio.analysis.numerics import share
from batchstudio.analysis.skeleton import HINGE
from batchstudio.analysis.wording import listed
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import labels

MIN_ROWS = 10
"""Fewer rows than this tell nothing about an env."""

_DYNAMICS = [
    int(getattr(mujoco.mjtDyn, f"mjDYN_{name}"))
    for name in ("NONE", "INTEGRATOR", "FILTER", "FILTEREXACT")
]
_AT_LIMIT = 0.99
# A humanoid's finger has less than this share of its mass, and a quadruped's shank has more.
_FINGER_MASS = 0.005
_FALLEN_DEGREES = 45.5


def _are_fingers(model: mujoco.MjModel, joints: np.ndarray) -> np.ndarray:
    """Returns whether each joint is that of a finger or a jaw, which squeezes and rests on stops.

    On a fixed base, those are the joints beyond a fork, and the last one if there is a thing to
    grip. On a free base, they are the very light ones.
    """
    bodies, below = model.jnt_bodyid[joints], skeleton.lineage(model)
    jointed = np.flatnonzero(model.body_jntnum)
    is_related = below[np.ix_(bodies, jointed)] | below[np.ix_(jointed, bodies)].T
    is_same_robot = model.body_rootid[bodies, None] == model.body_rootid[jointed]
    is_last = below[np.ix_(bodies, jointed)].sum(axis=1) == 1
    is_jaw = is_last & (skeleton.free_joint_of_body(model) >= 0).any()
    mass = model.body_subtreemass
    is_light = mass[bodies] < _FINGER_MASS * mass[model.body_rootid[bodies]]
    is_forked = (is_same_robot & ~is_related).any(axis=1)
    return np.where(skeleton.free_joint_of_body(model)[bodies] >= 0, is_light, is_forked | is_jaw)


@dataclasses.dataclass(frozen=True, eq=False)
class Drives:
    """The `n` actuators that drive one hinge or slide each. All values are those at the joint.

    Attributes:
        actuators: `[n]` ids.
        inputs: `[n]`, their places in `ctrl`.
        joints: `[n]` ids.
        names: The joints' names.
        is_finger: `[n]`, whether the joint is a finger's or a jaw's.
        meanings: What the policy's action does to each, or None where that is not known.
        kp: `[envs, n]`, the stiffness of the model's or the script's position law, or else 0.
        kd: `[envs, n]`, that law's damping, without the joint's own.
        in_script: `[n]`, whether a script computes that law, and gives a motor its result.
        is_held: `[n]`, whether a script computes that law only once in a step.
        force_range: `[2, envs, n]`, the tightest limits of the force. They may be infinite.
        joint_range: `[2, envs, n]`, the same of the position.
        usual_limit: `[n]`, the size of the larger force limit in the median env.
        usual_width: `[n]`, the width of the joint's range in the median env.
        is_sound: `[steps, envs, 1]`, whether the row's state is fit to compute with.
        is_upright: `[steps, envs, n]`, False where the joint's robot has fallen over.
        position: `[steps, envs, n]`.
        target: `[steps, envs, n]`, the position that was asked for, before MuJoCo clamps it. It is
            NaN where there is no position law.
        force: `[steps, envs, n]`, the force that was asked for, before any limit.
    """

    model: mujoco.MjModel
    actuators: np.ndarray
    inputs: list[int]
    joints: np.ndarray
    names: list[str]
    is_finger: np.ndarray
    meanings: list[ActionMeaning | None]
    kp: np.ndarray
    kd: np.ndarray
    in_script: np.ndarray
    is_held: np.ndarray
    force_range: np.ndarray
    joint_range: np.ndarray
    usual_limit: np.ndarray
    usual_width: np.ndarray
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
        return skeleton.free_joint_of_body(self.model)[self.model.jnt_bodyid[self.joints]] >= 0

    @property
    def is_servo(self) -> np.ndarray:
        """`[n]`, whether the joint follows a target position that the rows have."""
        return np.asarray(np.isfinite(self.target).any(axis=(0, 1)))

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
def drives_of(history: BaseHistory) -> Drives | None:
    """Returns the drives of a history, or None if it has none or too few rows."""
    store = history.store
    model = store.origin.models.nominal
    ids, dampers = _with_dampers(model, _linear_actuators(model))
    if not len(ids) or len(store.steps) < MIN_ROWS or skeleton.is_disabled(model, "ACTUATION"):
        return None
    joints = model.actuator_trnid[ids, 0]
    # In older MuJoCo, each actuator has exactly one input.
    places = getattr(model, "actuator_ctrladr", np.arange(model.nu))
    inputs = places[ids]

    def own(name: str, index: np.ndarray) -> np.ndarray:
        """Returns `[numbers, envs, n]` of a field."""
        return np.moveaxis(reading.model_field(history, name)[:, index], 2, 0)

    def limits(name: str, index: np.ndarray, applies: np.ndarray) -> np.ndarray:
        return np.where(applies[index] != 0, own(name, index), [[[-np.inf]], [[np.inf]]])

    qpos, ctrl = reading.floats(history, "qpos"), reading.floats(history, "ctrl")
    position = qpos[..., model.jnt_qposadr[joints]]
    velocity = reading.floats(history, "qvel")[..., model.jnt_dofadr[joints]]
    # Rows that were given without `ctrl` have zeros for it.
    is_recorded = ctrl.any() or not store.origin.is_from_arrays
    asked = ctrl[..., inputs] if is_recorded else np.full_like(position, np.nan)
    clamps = model.actuator_ctrllimited * (not skeleton.is_disabled(model, "CLAMPCTRL"))
    ctrl_range = limits("actuator_ctrlrange", inputs, clamps)
    given = np.clip(asked, *ctrl_range)
    if (is_filtered := model.actuator_actadr[ids] >= 0).any():
        acts = reading.floats(history, "act")[..., model.actuator_actadr[ids]]
        if acts.any():
            asked, given = (np.where(is_filtered, acts, each) for each in (asked, given))

    gear = own("actuator_gear", ids)[0]
    is_affine = model.actuator_biastype[ids] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    bias = own("actuator_biasprm", ids)[:3] * is_affine * gear
    gain, kp, kd = own("actuator_gainprm", ids)[0] * gear, -bias[1] * gear, -bias[2] * gear
    damper_gear = own("actuator_gear", dampers)[0] * (dampers >= 0)
    kd = kd - own("actuator_biasprm", dampers)[2] * damper_gear**2
    with np.errstate(all="ignore"):
        force = gain * given + bias[0] - kp * position - kd * velocity
        if (dampers >= 0).any():
            force += own("actuator_gainprm", dampers)[0] * damper_gear * ctrl[..., places[dampers]]
        target = np.where((kp > 0) & (gain != 0), (gain * asked + bias[0]) / kp, np.nan)
        is_motor = ~bias.any(axis=0) & ~is_filtered
        ranges = [
            np.sort(gear * limits("actuator_forcerange", ids, model.actuator_forcelimited), axis=0),
            np.sort(np.where(is_motor, gain * ctrl_range, np.nan), axis=0),
            limits("jnt_actfrcrange", joints, model.jnt_actfrclimited),
        ]
    lows, highs = np.swapaxes(ranges, 0, 1)
    force_range = np.array([np.fmax.reduce(lows), np.fmin.reduce(highs)])

    by_actuator = {each.actuator: each for each in actions.of(history)}
    meanings = [by_actuator.get(each) for each in ids.tolist()]
    for drive, meaning in enumerate(meanings):
        if meaning and meaning.in_script and meaning.control == actions.POSITION:
            action = reading.floats(history, "action")[..., meaning.index]
            target[..., drive] = meaning.offset + meaning.scale * action
            kp[:, drive] = meaning.kp
            kd[:, drive] = meaning.kd - model.dof_damping[model.jnt_dofadr[joints[drive]]]
    # A force is held if it is the script's law of the state in the row before.
    in_script = np.array([bool(each and each.in_script) for each in meanings])
    with np.errstate(all="ignore"):
        sizes = np.abs(force)
        misses = np.abs(force[1:] - kp * (target[1:] - position[:-1]) + kd * velocity[:-1])
        is_unclipped = sizes[1:] < np.fmax.reduce(sizes, axis=(0, 1))
        is_held = in_script & (share(misses < 0.02 * sizes[1:], is_unclipped, (0, 1)) > 0.8)
    has_stops = model.jnt_limited * (not skeleton.is_disabled(model, "LIMIT", "CONSTRAINT"))
    joint_range = limits("jnt_range", joints, has_stops)
    is_sound = boundaries.of(history).is_sound[..., None]
    bases = skeleton.free_joint_of_body(model)[model.jnt_bodyid[joints]]
    has_fallen = np.zeros(position.shape, bool)
    for base in np.unique(bases[bases >= 0]):
        has_fallen[..., bases == base] = (
            skeleton.tilts(model, base, qpos)[..., None] > _FALLEN_DEGREES
        )
    return Drives(
        model=model,
        actuators=ids,
        inputs=inputs.tolist(),
        joints=joints,
        names=[labels.name_of(model, "joint", joint) for joint in joints.tolist()],
        is_finger=_are_fingers(model, joints),
        meanings=meanings,
        kp=np.maximum(kp, 0),
        kd=kd,
        in_script=in_script,
        is_held=is_held,
        force_range=force_range,
        joint_range=joint_range,
        usual_limit=np.median(np.abs(force_range[:, store.typical]).max(axis=0), axis=0),
        usual_width=np.median(np.diff(joint_range[:, store.typical], axis=0)[0], axis=0),
        is_sound=is_sound,
        is_upright=~(has_fallen & is_sound),
        position=np.where(is_sound, position, 0),
        target=np.where(is_sound, target, np.nan),
        force=force,
    )


def _with_dampers(model: mujoco.MjModel, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the actuators that are drives, and for each the one that is its damper, or -1.

    A velocity servo on the joint of a position servo is the D of one PD law, as in Newton.
    """
    is_affine = model.actuator_biastype[ids] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    kp, kd = -model.actuator_biasprm[ids, 1:3].T * is_affine
    joints, is_direct = model.actuator_trnid[ids, 0], model.actuator_actadr[ids] < 0
    is_velocity = (kp == 0) & (kd > 0) & is_direct
    of_joint = dict(zip(joints[is_velocity], ids[is_velocity], strict=True))
    dampers = [of_joint.pop(j, -1) if k > 0 else -1 for j, k in zip(joints, kp, strict=True)]
    is_drive = ~np.isin(ids, dampers)
    return ids[is_drive], np.array(dampers, int)[is_drive]


def _linear_actuators(model: mujoco.MjModel) -> np.ndarray:
    """Returns the actuators of one hinge or slide whose force is linear in one input."""
    biases = int(mujoco.mjtBias.mjBIAS_NONE), int(mujoco.mjtBias.mjBIAS_AFFINE)
    return np.flatnonzero(
        np.isin(skeleton.joint_of_actuator(model), skeleton.scalar_joints(model))
        & (model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_FIXED))
        & np.isin(model.actuator_biastype, biases)
        & np.isin(model.actuator_dyntype, _DYNAMICS)
        & (model.actuator_plugin < 0)
    )

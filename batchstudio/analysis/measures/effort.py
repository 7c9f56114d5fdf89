"""Measures the forces of actuators and of feet, in each physics step between two rows.

A row is taken at the end of a step, when a servo has nearly reached its target and an impact is
over. So C MuJoCo takes each step again from the row before it, with its solver run to the end.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.measures import boundaries
from batchstudio.analysis.measures.feet import Foot
from batchstudio.analysis.numerics import spread
from batchstudio.history import derived
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model import mujoco_log
from batchstudio.history.schema import channels, labels, state

_MAX_ENVS, _MAX_PHYSICS_STEPS = 32, 12_000
_AT_LIMIT = 0.99


class Load(NamedTuple):
    """One actuator's force or torque, and the share of the time for which that is at a limit."""

    rms: float
    peak: float
    saturated: float


@dataclasses.dataclass(frozen=True, eq=False)
class Effort:
    """What a sample of a history's steps has taken.

    Attributes:
        actuators: Each actuator's load, by its name.
        power: The mean of the sum of each actuator's absolute power, in watts.
        friction: The median coefficient of the contacts that have friction, or NaN.
    """

    actuators: dict[str, Load]
    power: float
    friction: float


def effort(history: BaseHistory) -> Effort:
    """Measures evenly spaced steps of up to 32 envs."""
    store, models = history.store, history.store.origin.models
    positions = spread(store.typical, _MAX_ENVS)
    count = _MAX_PHYSICS_STEPS // len(positions) // state.substeps(models.nominal, history.dt) + 1
    forces, shares, powers, frictions = [], [], [], []
    for position in positions.tolist():
        rows = spread(np.flatnonzero(boundaries.of(history).is_continued[:, position]), count)
        own, on_joints = [], []
        for data in _physics_steps(history, position, rows):
            own.append(data.actuator_force.copy())
            on_joints.append(data.qfrc_actuator.copy())
            forces.append(delivered := _delivered(data))
            powers.append(np.abs(delivered * data.actuator_velocity).sum())
            contact = data.contact
            rubs = (contact.dim > 1) & (contact.efc_address >= 0)
            frictions += contact.friction[rubs, 0].tolist()
        if own:
            fields = models.fields_of(store.env_ids[[position]], store.steps[rows[0]])
            shares.append(derived.saturation(models, fields, np.array(own), np.array(on_joints)))
    actuators = {}
    if forces and len(forces[0]):
        sizes, outputs = np.abs(forces), labels.force_outputs(models.nominal)
        at_limit = np.repeat((np.concatenate(shares) >= _AT_LIMIT).mean(axis=0), outputs)
        columns = np.sqrt(np.square(sizes).mean(axis=0)), sizes.max(axis=0), at_limit
        names = store.origin.given_names("actuator_force", sizes.shape[1:])
        actuators = dict(zip(names, map(Load._make, np.transpose(columns).tolist()), strict=True))
    friction = float(np.median(frictions)) if frictions else np.nan
    return Effort(actuators, float(np.mean(powers or 0)), friction)


def _delivered(data: mujoco.MjData) -> np.ndarray:
    """Returns `actuator_force`, lowered where a joint's own limit passes on only a part of it."""
    model, force = data.model, data.actuator_force.copy()
    if not model.jnt_actfrclimited.any() or len(force) != len(model.actuator_gear):
        return force
    joints = skeleton.joint_of_actuator(model)
    is_limited = (joints >= 0) & (model.jnt_actfrclimited[joints] != 0)
    joints, torques = joints[is_limited], (force * model.actuator_gear[:, 0])[is_limited]
    asked = np.bincount(joints, torques, model.njnt)[joints]
    given = asked.clip(*model.jnt_actfrcrange[joints].T)
    force[is_limited] *= np.divide(given, asked, out=np.ones_like(asked), where=asked != 0)
    return force


def foot_forces(
    history: BaseHistory, position: int, steps: range, feet: Sequence[Foot]
) -> np.ndarray:
    """Returns `[physics steps, feet]`, the normal force on each foot after each of some steps."""
    foot_of = np.full(history.store.origin.models.nominal.ngeom + 1, -1)
    for index, foot in enumerate(feet):
        foot_of[list(foot.geoms)] = index
    found, wrench = [], np.zeros(6)
    for data in _physics_steps(history, position, np.asarray(steps) - history.steps.start):
        found.append(forces := np.zeros(len(feet)))
        for contact, foot in enumerate(foot_of[data.contact.geom].max(axis=1).tolist()):
            if foot >= 0:
                mujoco.mj_contactForce(data.model, data, contact, wrench)
                forces[foot] += wrench[0]
    return np.array(found).reshape(-1, len(feet))


def _physics_steps(
    history: BaseHistory, position: int, rows: np.ndarray
) -> Iterator[mujoco.MjData]:
    """Yields the data after each physics step from some of an env's rows to those that follow."""
    store, models = history.store, history.store.origin.models
    if not len(rows):
        return
    env, steps = int(store.env_ids[position]), rows + store.steps.start
    model, applied = copy.copy(models.nominal), None
    data, substeps = mujoco.MjData(model), state.substeps(model, history.dt)
    firsts, nexts = (
        store.request(s, np.array([position])).result()[:, 0] for s in (steps, steps + 1)
    )
    ctrls = channels.ctrl_by_substep(nexts, substeps)
    with mujoco_log.captured_warnings():
        for step, first, following, own in zip(steps.tolist(), firsts, nexts, ctrls, strict=True):
            if applied != (change := models.last_change(env, step + 1)):
                models.apply_fields(model, env, step + 1)
                state.raise_solver_limits(model)
                applied = change
            state.put(model, data, first)
            for part in state.INPUTS:
                getattr(data, part)[:] = following[part]
            for ctrl in own:
                data.ctrl[:] = ctrl
                mujoco.mj_step(model, data)
                yield data

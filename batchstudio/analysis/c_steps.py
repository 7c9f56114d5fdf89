"""Repeats the steps of some rows in C MuJoCo, and measures how far the results are from them."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_arrays, mujoco_log
from batchstudio.history.schema import channels, state

# A change of position below this, in metres or radians, is not examined for a cause.
_SMALL = 1e-3
_PUSH_FITS = 4

# A wrong timestep is most likely the model's, multiplied or divided by one of these.
_FACTORS = (1, 2, 2.5, 3, 4, 5, 8, 10)
_TRIED_ROWS = 9
_MAX_SUBSTEPS = 200
# Another timestep is named only if it makes the gaps this many times smaller.
_BETTER = 10.0
# A gap below this, in metres or radians, may be the rounding of single precision.
_ROUNDING_GAP = 1e-7

# From this version on, an implicit integrator leaves out the damping of a joint's actuators while
# the joint's force is clamped. A stiff servo then moves many times as far in one step.
_CLAMP_STOPS_DAMPING = (4, 0)
_IMPLICIT = int(mujoco.mjtIntegrator.mjINT_IMPLICIT), int(mujoco.mjtIntegrator.mjINT_IMPLICITFAST)


class SingleSteps:
    """Each step of one env's episode, taken in C MuJoCo from the recorded row before it.

    Attributes:
        origin: What produced the rows.
        rows: The rows of the episode.
        steps: Their steps.
        model: The env's model at the first of them.
        substeps: The number of physics steps in a step.
        gap: For each row, the gap between it and C MuJoCo's step.
        was_set: For each row, whether something other than the physics has set the state since the
            row before. If the rows do not record that, it is inferred from their motion.
        is_inferred: Whether `was_set` is inferred.
    """

    def __init__(self, past: MemoryStore) -> None:
        self.origin, self.rows = past.origin, past.episode()
        self.steps = past.steps[: len(self.rows)]
        self._env = int(past.env_ids[0])
        self.model = self.origin.models.of(self._env, self.steps[0])
        self.substeps = state.substeps(self.model, self.origin.dt)
        self.is_inferred = channels.STATE_WAS_SET not in past.layout.fields
        self.gap, self.was_set = np.zeros(len(self.rows)), np.zeros(len(self.rows), bool)
        for index, model, data in self.walk():
            before, row = self.rows[index - 1 : index + 1]
            self.gap[index] = gap(model, stepped(model, data, row, self.substeps, before), row)
            if not self.is_inferred:
                self.was_set[index] = row[channels.STATE_WAS_SET].any()
            elif np.isfinite(self.gap[index]):
                self.was_set[index] = _seems_set(model, data, before, row, self.substeps)
        if self.is_inferred and len(self.rows) > 1:
            stands_out = self.gap > max(10 * np.median(np.nan_to_num(self.gap)), _SMALL / 10)
            self.was_set |= stands_out & _has_new_command(self.rows)
        parent = self.origin.parent
        if parent is not None and parent.noise and self.steps[0] == 0:
            self.was_set[1:2] = True
        # A row that has diverged is a result to explain, and no place to start from.
        self.was_set &= self.rows["health"] & state.DIVERGED == 0

    def head(self, count: int) -> "SingleSteps":
        """Returns the results of the first `count` rows alone. It takes no step again."""
        head = copy.copy(self)
        head.rows, head.steps = self.rows[:count], self.steps[:count]
        head.gap, head.was_set = self.gap[:count], self.was_set[:count]
        return head

    def reset_step(self) -> int | None:
        """Returns the step that is furthest off, if a new `MjData` reaches its row in a step."""
        index = int(np.nan_to_num(self.gap).argmax())
        row = self.rows[index]
        # A reset clears `ctrl`, and the user's loop may set it again for the next physics step.
        for ctrl in (0.0, row["ctrl"]) if self.gap[index] > _SMALL else ():
            data = mujoco.MjData(self.model)
            for _ in range(self.substeps):
                with mujoco_log.captured_warnings():
                    mujoco.mj_step(self.model, data)
                if all(np.allclose(row[name], getattr(data, name)) for name in ("qpos", "qvel")):
                    return self.steps[index]
                data.ctrl[:] = ctrl
        return None

    def walk(self) -> Iterator[tuple[int, mujoco.MjModel, mujoco.MjData]]:
        """Yields the index of each row but the first, the model of its step, and one `MjData`."""
        models, model = self.origin.models, _without_reset(self.model)
        made_with = model_arrays.parse_version(self.origin.mujoco_version)
        is_older = (
            made_with < _CLAMP_STOPS_DAMPING <= model_arrays.parse_version(mujoco.__version__)
        )
        is_affected = (
            is_older and model.opt.integrator in _IMPLICIT and model.jnt_actfrclimited.any()
        )
        data = (_OlderData if is_affected else mujoco.MjData)(model)
        for index, step in enumerate(self.steps[1:], 1):
            if models.last_change(self._env, step) == step:
                models.apply_fields(model, self._env, step)
            yield index, model, data


class _OlderData(mujoco.MjData):
    """The data of rows that a MuJoCo from before `_CLAMP_STOPS_DAMPING` has made."""


def _step_as_older(model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Takes a step in which a joint at its force limit keeps its actuators' implicit damping."""
    joints, applied = np.flatnonzero(model.jnt_actfrclimited), data.qfrc_applied.copy()
    dofs = model.jnt_dofadr[joints]
    model.jnt_actfrclimited[joints] = False
    try:
        mujoco.mj_step1(model, data)
        mujoco.mj_fwdActuation(model, data)
        asked = data.qfrc_actuator[dofs]
        data.qfrc_applied[dofs] += asked.clip(*model.jnt_actfrcrange[joints].T) - asked
        mujoco.mj_step2(model, data)
    finally:
        model.jnt_actfrclimited[joints], data.qfrc_applied[:] = True, applied


def _without_reset(model: mujoco.MjModel) -> mujoco.MjModel:
    """Returns a copy of the model with which C MuJoCo does not reset a state that diverges."""
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
    return model


def stepped(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    row: np.void,
    substeps: int,
    start: np.void | None = None,
) -> np.ndarray:
    """Returns `qpos` after a step with a row's inputs, or NaN once the state has diverged.

    The step begins at the row `start` if that is given, and otherwise at the state in `data`.
    """
    numbers = np.empty(mujoco.mj_stateSize(model, state.INTEGRATION))

    def has_diverged() -> bool:
        mujoco.mj_getState(model, data, numbers, state.INTEGRATION)
        return not np.abs(numbers).max() <= state.LIMIT

    if start is not None:
        state.put(model, data, start)
    for part in state.INPUTS:
        getattr(data, part)[:] = row[part]
    with mujoco_log.captured_warnings():
        for ctrl in channels.ctrl_by_substep(np.array([row]), substeps)[0]:
            data.ctrl[:] = ctrl
            if has_diverged():
                break
            try:
                (_step_as_older if isinstance(data, _OlderData) else mujoco.mj_step)(model, data)
            except mujoco.FatalError:
                data.qpos[:] = np.nan
    if has_diverged():
        return np.full(model.nq, np.nan)
    if channels.PUSH in (row.dtype.names or ()):
        data.qvel += row[channels.PUSH]
    return data.qpos.copy()


def gap(model: mujoco.MjModel, qpos: np.ndarray, row: np.void) -> float:
    """Returns the largest distance from `qpos` to a row's, or NaN if either has diverged."""
    if row["health"] & state.DIVERGED:
        return np.nan
    return float(np.abs(change(model, qpos, row["qpos"])).max(initial=0.0))


def change(model: mujoco.MjModel, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns how far each degree of freedom moves from one pose to another."""
    moved = np.zeros(model.nv)
    mujoco.mj_differentiatePos(model, moved, 1.0, first.astype(float), second.astype(float))
    return moved


def _has_new_command(rows: np.ndarray) -> np.ndarray:
    """Returns for each row whether a command jumps. mjlab may move bodies when it draws one."""
    found = np.zeros(len(rows), bool)
    for name in {channels.COMMAND_GOAL, channels.COMMAND_QPOS}.intersection(rows.dtype.names or ()):
        sizes = np.abs(np.diff(rows[name].reshape(len(rows), -1), axis=0)).max(axis=1)
        found[1:] |= sizes > 1.5 * np.median(sizes)
    return found


def _seems_set(
    model: mujoco.MjModel, data: mujoco.MjData, before: np.void, row: np.void, substeps: int
) -> bool:
    """Returns whether a row differs from C MuJoCo's step, in `data`, as no engine's step could.

    Whatever forces an engine computes, it moves each body by its velocity.
    """
    timestep = model.opt.timestep
    dt = substeps * timestep
    offset, extra_speed = change(model, data.qpos, row["qpos"]), row["qvel"] - data.qvel
    size, speed_size = np.abs(offset).max(initial=0), np.abs(extra_speed).max(initial=0)
    # A velocity that has moved nothing was set after the last physics step.
    if speed_size * dt > _SMALL and size < 0.02 * timestep * speed_size:
        return True
    if size < _SMALL:
        return False

    # A joint may be much faster in the middle of a step than at its ends, but not than all the
    # joints of its tree. The translation of a free body has other units, and so its own group.
    free = model.jnt_dofadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
    groups = 2 * model.dof_treeid + np.isin(np.arange(model.nv), free[:, None] + np.arange(3))
    speeds = np.zeros(2 * model.ntree)
    np.maximum.at(speeds, groups, np.abs([before["qvel"], row["qvel"], data.qvel]).max(axis=0))
    jump = np.minimum(np.abs(offset), np.abs(change(model, before["qpos"], row["qpos"])))
    if (jump > 2 * dt * speeds[groups] + _SMALL).any():
        return True

    # Walking tasks push a robot by adding to its horizontal velocity before the physics. After a
    # single physics step, that cannot be told from a force.
    sideways, pushed = (free[:, None] + np.arange(2)).ravel(), before.copy()
    if substeps == 1 or np.abs(offset[sideways]).max(initial=0) < _SMALL:
        return False
    for _ in range(_PUSH_FITS):
        pushed["qvel"][sideways] += offset[sideways] / dt
        offset = change(model, stepped(model, data, row, substeps, pushed), row["qpos"])
    return max(np.abs(offset).max(), dt * np.abs(row["qvel"] - data.qvel).max()) < 0.1 * size


class _Timing(NamedTuple):
    """How physics steps make one row."""

    timestep: float
    substeps: int

    @property
    def dt(self) -> float:
        return self.timestep * self.substeps


def timing_fault(single: SingleSteps) -> str:
    """Returns a verdict if the rows have another timestep, or are not `dt` apart, or else "".

    It takes single steps from a few rows with each likely timestep, and sees which fits them best.
    """
    rows, dt = single.rows, single.origin.dt
    rows = rows[rows["health"] & state.DIVERGED == 0]
    if len(rows) < 2:
        return ""
    model = _without_reset(single.model)
    own = _Timing(model.opt.timestep, state.substeps(model, dt))
    # Any timestep fits a row at rest, so the rows that move most are tried.
    moved = np.abs(np.diff(rows["qpos"], axis=0)).max(axis=1, initial=0)
    ends = np.argsort(-moved, kind="stable")[: max(len(moved) // 2, 1)]
    ends = ends[moved[ends] >= moved[ends[:_TRIED_ROWS][-1]] / 10] + 1
    ends = ends[:: math.ceil(len(ends) / _TRIED_ROWS)]
    timings = [own, *_likely_timings(own.timestep, dt, _dt_by_motion(model, rows, ends))]
    gaps = {each: _typical_gap(model, each, rows, ends) for each in dict.fromkeys(timings)}
    best = min(gaps, key=gaps.__getitem__)
    if _BETTER * max(gaps[best], _ROUNDING_GAP) < gaps[own]:
        return _timing_text(own, best, dt)
    if not math.isclose(own.dt, dt, rel_tol=0.01):
        return (
            f"The rows are {dt:g} s apart, which is no multiple of the model's timestep of "
            f"{own.timestep:g} s. Give the model the timestep that they were made with."
        )
    return ""


def _likely_timings(timestep: float, dt: float, dt_by_motion: float) -> list[_Timing]:
    timesteps = [timestep * each**power for each in _FACTORS for power in (1, -1)]
    timings = [_Timing(each, round(dt_by_motion / each)) for each in timesteps]
    timings = [each for each in timings if math.isclose(each.dt, dt_by_motion, rel_tol=0.1)]
    counts = [*range(1, 5), *(round(dt / each) for each in timesteps)]
    timings += [_Timing(dt / count, count) for count in counts if count]
    return [each for each in timings if 0 < each.substeps <= _MAX_SUBSTEPS]


def _dt_by_motion(model: mujoco.MjModel, rows: np.ndarray, ends: np.ndarray) -> float:
    """Returns the seconds in which the rows' velocities would give their changes in position."""
    found = []
    for end in ends.tolist():
        moved = change(model, rows["qpos"][end - 1], rows["qpos"][end])
        velocity = rows["qvel"][end - 1 : end + 1].mean(axis=0)
        if velocity.any():
            found.append(moved @ velocity / (velocity @ velocity))
    return float(np.median(found or [0.0]))


def _typical_gap(
    model: mujoco.MjModel, timing: _Timing, rows: np.ndarray, ends: np.ndarray
) -> float:
    model.opt.timestep = timing.timestep
    data, gaps = mujoco.MjData(model), []
    for before, after in zip(rows[ends - 1], rows[ends], strict=True):
        qpos = stepped(model, data, after, timing.substeps, before)
        gaps.append(gap(model, qpos, after))
    return float(np.median(np.where(np.isnan(gaps), np.inf, gaps)))


def _timing_text(own: _Timing, best: _Timing, dt: float) -> str:
    if math.isclose(best.timestep, own.timestep):
        return (
            f"The rows fit {best.substeps} of the model's timesteps each, so they are {best.dt:g} "
            f"s apart, and not {dt:g} s. Open them with dt={best.dt:g}."
        )
    text = (
        f"The rows fit a timestep of {best.timestep:g} s far better than the model's "
        f"{own.timestep:g} s. Give the model the timestep that they were made with"
    )
    return f"{text}." if math.isclose(best.dt, dt) else f"{text}, and give dt={best.dt:g}."

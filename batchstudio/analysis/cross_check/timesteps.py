"""Tests whether rows were made with another timestep, or are not `dt` apart.

It takes single steps from a few rows with each likely timestep, and sees which fits them best.
"""

import math
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis.cross_check import c_steps
from batchstudio.history.schema import state

_FACTORS = (1, 2, 2.5, 3, 4, 5, 8, 10)
_TRIED_ROWS = 9
_MAX_SUBSTEPS = 200
# Another timestep is named only if it makes the gaps this many times smaller.
_BETTER = 10.0
# A gap below this, in metres or radians, may be the rounding of single precision.
_ROUNDING = 1e-7


class _Timing(NamedTuple):
    """How physics steps make one row."""

    timestep: float
    substeps: int

    @property
    def dt(self) -> float:
        return self.timestep * self.substeps


def fault(model: mujoco.MjModel, dt: float, rows: np.ndarray) -> str:
    """Returns a verdict if the timing of one env's consecutive rows is at fault, or else ""."""
    rows = rows[rows["health"] & state.DIVERGED == 0]
    if len(rows) < 2:
        return ""
    model = c_steps.without_reset(model)
    own = _Timing(model.opt.timestep, state.substeps(model, dt))
    # Any timestep fits a row at rest, so the rows that move most are tried.
    moved = np.abs(np.diff(rows["qpos"], axis=0)).max(axis=1, initial=0)
    ends = np.argsort(-moved, kind="stable")[: max(len(moved) // 2, 1)]
    ends = ends[moved[ends] >= moved[ends[:_TRIED_ROWS][-1]] / 10] + 1
    ends = ends[:: math.ceil(len(ends) / _TRIED_ROWS)]
    timings = [own, *_likely(own.timestep, dt, _dt_by_motion(model, rows, ends))]
    gaps = {each: _typical_gap(model, each, rows, ends) for each in dict.fromkeys(timings)}
    best = min(gaps, key=gaps.__getitem__)
    if _BETTER * max(gaps[best], _ROUNDING) < gaps[own]:
        return _text(own, best, dt)
    if not math.isclose(own.dt, dt, rel_tol=0.01):
        return (
            f"The rows are {dt:g} s apart, which is no multiple of the model's timestep of "
            f"{own.timestep:g} s. Give the model the timestep that they were made with."
        )
    return ""


def _likely(timestep: float, dt: float, dt_by_motion: float) -> list[_Timing]:
    timesteps = [timestep * each**power for each in _FACTORS for power in (1, -1)]
    timings = [_Timing(each, round(dt_by_motion / each)) for each in timesteps]
    timings = [each for each in timings if math.isclose(each.dt, dt_by_motion, rel_tol=0.1)]
    counts = [*range(1, 5), *(round(dt / each) for each in timesteps)]
    timings += [_Timing(dt / count, count) for count in counts if count]
    return [each for each in timings if 0 < each.substeps <= _MAX_SUBSTEPS]


def _dt_by_motion(model: mujoco.MjModel, rows: np.ndarray, ends: np.ndarray) -> float:
    """Returns the seconds in which the rows' velocities would give their changes in position."""
    found, change = [], np.zeros(model.nv)
    for end in ends.tolist():
        before, after = rows["qpos"][end - 1 : end + 1].astype(float)
        mujoco.mj_differentiatePos(model, change, 1.0, before, after)
        velocity = rows["qvel"][end - 1 : end + 1].mean(axis=0)
        if velocity.any():
            found.append(change @ velocity / (velocity @ velocity))
    return float(np.median(found or [0.0]))


def _typical_gap(
    model: mujoco.MjModel, timing: _Timing, rows: np.ndarray, ends: np.ndarray
) -> float:
    model.opt.timestep = timing.timestep
    data, gaps = mujoco.MjData(model), []
    for before, after in zip(rows[ends - 1], rows[ends], strict=True):
        qpos = c_steps.stepped(model, data, after, timing.substeps, before)
        gaps.append(c_steps.gap(model, qpos, after))
    return float(np.median(np.where(np.isnan(gaps), np.inf, gaps)))


def _text(own: _Timing, best: _Timing, dt: float) -> str:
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

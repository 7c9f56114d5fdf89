"""Runs recorded rows again in C MuJoCo, in double precision, to see where the two part."""

import copy
import dataclasses
from typing import Any

import mujoco
import numpy as np

from batchstudio import checks, errors
from batchstudio.history.history import History, history_of
from batchstudio.history.model import mujoco_log
from batchstudio.history.schema import state

_TF32 = (
    " The cause may be TF32, in which this GPU multiplied matrices with only 10 bits. "
    "Run it again with JAX_DEFAULT_MATMUL_PRECISION=highest."
)


@dataclasses.dataclass(frozen=True, eq=False)
class CrossCheck:
    """A gap is the largest over the degrees of freedom, in metres or radians.

    It is NaN where either state has diverged.

    Attributes:
        steps: The rows that are compared. The first is the one that both start from.
        qpos: `[steps, nq]` in C MuJoCo.
        gap: Between that and the recorded row.
        step_gap: The same, where C MuJoCo takes only one step, from the recorded row before.
        parted: The first step at which `gap` is past the tolerance, if any.
        verdict: What that suggests, in words.
    """

    steps: range
    qpos: np.ndarray = dataclasses.field(repr=False)
    gap: np.ndarray = dataclasses.field(repr=False)
    step_gap: np.ndarray = dataclasses.field(repr=False)
    parted: int | None
    verdict: str


def cross_check(
    history: History, env: int, step: int, *, count: int = 250, tolerance: float = 0.01
) -> CrossCheck:
    """Repeats an env's recorded inputs from a row, with its own model.

    Args:
        history: Or a `Simulation`.
        env: Its index in the whole batch.
        step: Where to start.
        count: The most steps to take. It also stops where the episode or the history ends.
        tolerance: The gap at which the two have parted.
    """
    history, tolerance = history_of(history), checks.not_negative("tolerance", tolerance)
    past = history._onward(env, step, checks.whole_number("count", count, 1))
    rows = past.episode()
    steps = past.steps[: len(rows)]
    if len(rows) < 2 or rows["health"][0] & state.DIVERGED:
        raise errors.Error(
            f"There is nothing to check from step {steps[0]}: it is the last of its episode or of "
            "the history, or has diverged. Start from an earlier step."
        )
    model = copy.copy(past.origin.models.of(env))
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
    substeps = state.substeps(model, history.dt)
    free, single = mujoco.MjData(model), mujoco.MjData(model)
    state.put(model, free, rows[0])
    qpos, gaps = np.tile(free.qpos, (len(rows), 1)), np.zeros((2, len(rows)))
    with mujoco_log.captured_warnings():
        for index in range(1, len(rows)):
            state.put(model, single, rows[index - 1])
            qpos[index] = _stepped(model, free, rows[index], substeps)
            reached = qpos[index], _stepped(model, single, rows[index], substeps)
            gaps[:, index] = [_gap(model, each, rows[index]) for each in reached]
    ours, theirs = (
        _first(rows["health"] & state.DIVERGED != 0, steps),
        _first(np.isnan(qpos[:, 0]), steps),
    )
    parted, at_once = (_first(~(gap <= tolerance), steps) for gap in gaps)
    verdict = _verdict(past.origin.backend, ours, theirs, parted, at_once)
    # Warp does not multiply through JAX, and a model that diverges in C MuJoCo is at fault itself.
    if past.origin.tf32 and past.origin.backend == "mjx" and parted is not None and theirs is None:
        verdict += _TF32
    return CrossCheck(steps, qpos, gaps[0], gaps[1], parted, verdict)


def _stepped(model: Any, data: Any, row: Any, substeps: int) -> np.ndarray:
    """Returns `qpos` after a step with a row's inputs, or NaN once the state has diverged."""
    for part in state.INPUTS:
        getattr(data, part)[:] = row[part]
    for done in range(substeps + 1):
        if state.divergence({part: np.asarray(getattr(data, part)) for part in state.PARTS}):
            return np.full(model.nq, np.nan)
        try:
            if done < substeps:
                mujoco.mj_step(model, data)
        except mujoco.FatalError:
            data.qpos[:] = np.nan
    return data.qpos.copy()


def _gap(model: Any, qpos: np.ndarray, row: Any) -> float:
    if row["health"] & state.DIVERGED or np.isnan(qpos).any():
        return np.nan
    mujoco.mj_differentiatePos(
        model, way := np.zeros(model.nv), 1.0, qpos, row["qpos"].astype(float)
    )
    return float(np.abs(way).max(initial=0.0))


def _first(where: np.ndarray, steps: range) -> int | None:
    return steps[int(where.argmax())] if where.any() else None


def _verdict(
    backend: str, ours: int | None, theirs: int | None, parted: int | None, at_once: int | None
) -> str:
    if ours is not None and theirs is not None:
        return f"C MuJoCo diverges too, at step {theirs}. Look at the model and its inputs."
    if ours is not None:
        return (
            f"{backend} diverges at step {ours}, and C MuJoCo does not. "
            "Look at the engine or its precision."
        )
    if parted is None:
        return "C MuJoCo does the same. What happens is the model's doing, not the engine's."
    if at_once is not None and at_once <= parted:
        return (
            f"They part within one step, at step {at_once}. Look at the engine, unless the rows "
            "lack qvel or an input, or have the wrong dt."
        )
    return (
        f"They part at step {parted}, though no single step up to there differs much. "
        "The motion is sensitive to small differences."
    )

"""Runs recorded rows again in C MuJoCo, in double precision, to find where the results differ."""

import copy
import dataclasses

import mujoco
import numpy as np

from batchstudio import checks, errors
from batchstudio.analysis.cross_check import c_steps, inputs, timesteps
from batchstudio.history.history import History, history_of
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import mujoco_log
from batchstudio.history.schema import state

# Single precision alone leaves a gap of about 1e-6 after one step.
_MAX_ROUNDING_GAP = 1e-4
_TF32_ADVICE = (
    " The cause may be TF32, in which this GPU multiplied matrices with only 10 bits. "
    "Run it again with JAX_DEFAULT_MATMUL_PRECISION=highest."
)


@dataclasses.dataclass(frozen=True, eq=False)
class CrossCheck:
    """The result of `cross_check`.

    A gap is the largest difference in position over the degrees of freedom, in metres or radians.
    It is NaN where either state has diverged.

    Attributes:
        steps: The steps that are compared. Both simulations start from the first.
        qpos: `[steps, nq]` positions computed by C MuJoCo.
        gap: At each step, the gap between `qpos` and the recorded row.
        step_gap: The gap when C MuJoCo takes only one step, from the previous recorded row.
        parted: The first step at which `gap` exceeds the tolerance, if any.
        verdict: What the result suggests, in words.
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
    """Repeats an env's recorded inputs in C MuJoCo, with the env's own model, and compares.

    Args:
        history: A `History` or a `Simulation`.
        env: The env's index in the whole batch.
        step: The step to start from.
        count: The most steps to take. It also stops where the episode or the history ends.
        tolerance: The largest gap at which the two simulations still count as agreeing.
    """
    history = history_of(history)
    tolerance = checks.not_negative("tolerance", tolerance)
    past = MemoryStore.starting_at(history.store, env, step, checks.whole_number("count", count, 1))
    rows = past.episode()
    steps = past.steps[: len(rows)]
    if len(rows) < 2 or rows["health"][0] & state.DIVERGED:
        raise errors.Error(
            f"There is nothing to check from step {steps[0]}: it is the last of its episode or of "
            "the history, or has diverged. Start from an earlier step."
        )
    models = past.origin.models
    model = copy.copy(models.of(env, steps[0]))
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
    substeps = state.substeps(model, history.dt)
    # `free` runs on from the first row. `single` is reset to the recorded row before each step.
    free, single = mujoco.MjData(model), mujoco.MjData(model)
    state.put(model, free, rows[0])
    qpos = np.tile(free.qpos, (len(rows), 1))
    gap, step_gap = np.zeros((2, len(rows)))
    with mujoco_log.captured_warnings():
        for index in range(1, len(rows)):
            if models.last_change(env, steps[index]) == steps[index]:
                models.apply_fields(model, env, steps[index])
            state.put(model, single, rows[index - 1])
            qpos[index] = c_steps.stepped(model, free, rows[index], substeps)
            single_qpos = c_steps.stepped(model, single, rows[index], substeps)
            gap[index] = c_steps.gap(model, qpos[index], rows[index])
            step_gap[index] = c_steps.gap(model, single_qpos, rows[index])
    engine_diverged = _first(rows["health"] & state.DIVERGED != 0, steps)
    c_diverged = _first(np.isnan(qpos[:, 0]), steps)
    # The comparisons are negated so that a gap of NaN counts as too large.
    parted = _first(~(gap <= tolerance), steps)
    parted_in_one_step = _first(~(step_gap <= tolerance), steps)
    origin, verdict = past.origin, ""
    if parted is not None:
        # The rows after a divergence say nothing about its cause.
        count = len(rows) if engine_diverged is None else steps.index(engine_diverged) + 1
        verdict = inputs.fault(origin, rows[:count], steps, engine_diverged is not None)
        verdict = verdict or timesteps.fault(models.of(env, steps[0]), origin.dt, rows[:count])
    if not verdict:
        usual_gap = np.median(step_gap[1 : None if parted is None else steps.index(parted) + 1])
        verdict = _verdict(
            origin.backend, engine_diverged, c_diverged, parted, parted_in_one_step, usual_gap
        )
        if parted is not None and c_diverged is None:
            # Warp does not multiply through JAX.
            verdict += _TF32_ADVICE if origin.tf32 and origin.backend == "mjx" else ""
            verdict += inputs.doubt(origin, rows)
    if note := origin.version_note("This check is"):
        verdict += f" {note}"
    return CrossCheck(steps, qpos, gap, step_gap, parted, verdict)


def _first(where: np.ndarray, steps: range) -> int | None:
    return steps[int(where.argmax())] if where.any() else None


def _verdict(
    backend: str,
    engine_diverged: int | None,
    c_diverged: int | None,
    parted: int | None,
    parted_in_one_step: int | None,
    usual_gap: float,
) -> str:
    """Returns the verdict. Each whole number is the first step at which that happened, or None.

    `usual_gap` is the median gap of a single step, until the two part.
    """
    if engine_diverged is not None and c_diverged is not None:
        return (
            f"C MuJoCo diverges too, at step {c_diverged}, though the inputs are finite and do not "
            "jump. Look at the model: its timestep, gains, stiffness and masses."
        )
    if engine_diverged is not None:
        return (
            f"{backend} diverges at step {engine_diverged}, and C MuJoCo does not. "
            "Look at the engine or its precision."
        )
    if parted is None:
        return "C MuJoCo does the same. What happens is the model's doing, not the engine's."
    if parted_in_one_step is not None and parted_in_one_step <= parted:
        return (
            f"They part within one step, at step {parted_in_one_step}. "
            "Look at the engine, unless the rows lack an input, or the task has moved a body in "
            "that step."
        )
    if usual_gap > _MAX_ROUNDING_GAP:
        return (
            f"They part at step {parted}. Until then a single step differs by about "
            f"{usual_gap:.1g}, which is more than rounding. Check that the rows were made with "
            "this model, and then look at the engine."
        )
    return (
        f"They part at step {parted}, though no single step up to there differs much. "
        "The motion is sensitive to small differences."
    )

"""Runs recorded rows again in C MuJoCo, in double precision, to find where the results differ."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from batchstudio import errors
from batchstudio.analysis import c_steps
from batchstudio.analysis.c_steps import SingleSteps
from batchstudio.analysis.cross_check import inputs
from batchstudio.analysis.history import History, history_of
from batchstudio.base import validation
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.schema import state

# Single precision alone leaves a gap of about `_ROUNDING` after one step, and more in a contact.
_ROUNDING, _MAX_ROUNDING_GAP = 1e-6, 1e-4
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
        restarts: The steps in which something other than the physics has set the state. They are
            not compared, and C MuJoCo starts again from their rows.
    """

    steps: range
    qpos: np.ndarray = dataclasses.field(repr=False)
    gap: np.ndarray = dataclasses.field(repr=False)
    step_gap: np.ndarray = dataclasses.field(repr=False)
    parted: int | None
    verdict: str
    restarts: tuple[int, ...] = ()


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
    tolerance = validation.not_negative("tolerance", tolerance)
    past = MemoryStore.starting_at(
        history.store, env, step, validation.whole_number("count", count, 1)
    )
    single = SingleSteps(past)
    rows, steps, reset = single.rows, single.steps, _self_reset(past, single)
    if (len(rows) < 2 and not reset) or rows["health"][0] & state.DIVERGED:
        raise errors.Error(
            f"There is nothing to check from step {steps[0]}: it is the last of its episode or of "
            "the history, or has diverged. Start from an earlier step."
        )
    was_set = where_set(single)
    qpos, gap = rows["qpos"].astype(float), np.zeros(len(rows))
    for index, model, data in single.walk():
        if not was_set[index]:
            start = rows[index - 1] if index == 1 or was_set[index - 1] else None
            qpos[index] = c_steps.stepped(model, data, rows[index], single.substeps, start)
            gap[index] = c_steps.gap(model, qpos[index], rows[index])
    step_gap = np.where(was_set, 0, single.gap)
    # The comparison is negated so that a gap of NaN counts as too large.
    parted = _first(~(gap <= tolerance), steps)
    restarts = tuple(steps[index] for index in np.flatnonzero(was_set))
    found = CrossCheck(steps, qpos, gap, step_gap, parted, "", restarts)
    sentences = [
        _verdict(single, found, tolerance, reset),
        restart_note("the check", restarts),
        past.origin.version_note("This check is"),
    ]
    return dataclasses.replace(found, verdict=" ".join(filter(None, sentences)))


def where_set(single: SingleSteps) -> np.ndarray:
    """Returns for each row whether a replay of the inputs has to start again from it."""
    # With the wrong timing, or without the velocities, every step looks like a jump.
    if single.is_inferred and single.was_set.any() and _misread(single):
        return np.zeros_like(single.was_set)
    return single.was_set


def restart_note(subject: str, restarts: Sequence[int]) -> str:
    """Returns a sentence that says where `subject`, such as "the check", starts again, or ""."""
    if not restarts:
        return ""
    others = f" and at {len(restarts) - 1:,} more" if len(restarts) > 1 else ""
    return (
        f"At step {restarts[0]}{others}, the state was set from outside the physics, as by a "
        f"command, a push or a reset. So {subject} starts again from the recorded row there."
    )


def _misread(single: SingleSteps) -> str:
    """Returns a verdict if the rows lack a part of the state or have another timing, or else ""."""
    return inputs.missing_state(single) or c_steps.timing_fault(
        single.model, single.origin.dt, single.rows
    )


def _self_reset(past: MemoryStore, single: SingleSteps) -> str:
    """Returns a verdict if the rows show that C MuJoCo has made them and reset itself, or ""."""
    rows, steps = single.rows, single.steps
    if not past.origin.is_from_arrays:
        return ""
    advice = "It does that when a simulation is unstable, so look at the model and the inputs."
    otherwise = "If your own code has reset it, set done in the row before, and check again."
    if steps.stop in past.steps and not rows["done"][-1]:
        after = past.request(np.array([steps.stop]), np.array([0])).result()[0, 0]
        # Of the signs that end an episode, that leaves only the time.
        if after["episode_step"] >= rows["episode_step"][-1]:
            return (
                f"C MuJoCo has reset itself at step {steps.stop}, where the time goes from "
                f"{rows['time'][-1]:g} s to {after['time']:g} s. {advice} {otherwise}"
            )
    step = _first(np.isnan(single.gap), steps)
    if step is not None and not rows["health"][steps.index(step)] & state.DIVERGED:
        return (
            f"C MuJoCo diverges in step {step}, though the rows go on. If it has made them, it has "
            f"reset itself there. {advice}"
        )
    if (step := single.reset_step()) is not None:
        return (
            f"C MuJoCo has reset itself at step {step}, where the state is that of a new MjData. "
            f"{advice} {otherwise}"
        )
    return ""


def _first(where: np.ndarray, steps: range) -> int | None:
    return steps[int(where.argmax())] if where.any() else None


def _verdict(single: SingleSteps, found: CrossCheck, tolerance: float, reset: str) -> str:
    """Returns the verdict. `reset` is the result of `_self_reset`."""
    origin, rows, steps, parted = single.origin, single.rows, found.steps, found.parted
    diverged = _first(rows["health"] & state.DIVERGED != 0, steps)
    c_diverged = _first(np.isnan(found.qpos[:, 0]), steps)
    if diverged is not None:
        # The rows after a divergence say nothing about its cause.
        rows = rows[: steps.index(diverged) + 1]
        if verdict := inputs.fault(origin, rows, steps):
            return verdict
    if reset:
        return reset
    if len(found.restarts) == len(steps) - 1:
        return "No step could be compared."
    if parted is None:
        return "C MuJoCo does the same. What happens is the model's doing, not the engine's."
    if verdict := _misread(single):
        return verdict
    if diverged is not None and c_diverged is not None:
        return (
            f"C MuJoCo diverges too, at step {c_diverged}, though the inputs are finite and do not "
            "jump. Look at the model: its timestep, gains, stiffness and masses."
        )

    count = steps.index(parted) + 1
    step_gaps = found.step_gap[1:count][~np.isin(steps[1:count], found.restarts)]
    usual_gap = np.median(step_gaps)
    parted_in_one_step = _first(~(found.step_gap[:count] <= tolerance), steps)
    advice = "Check that the rows were made with this model, and then look at the engine."
    if diverged is not None:
        source = "The rollout" if origin.is_from_arrays else origin.backend
        finding = f"{source} diverges at step {diverged}, and C MuJoCo does not."
        advice = "Look at the engine or its precision."
    elif parted_in_one_step is not None:
        finding = f"They part within one step, at step {parted_in_one_step}."
        advice = "Look at the engine"
        advice += ", unless the task has set the state in that step." if single.is_inferred else "."
    elif usual_gap > _MAX_ROUNDING_GAP:
        finding = (
            f"They part at step {parted}. Until then a single step differs by about "
            f"{usual_gap:.1g}, which is more than rounding."
        )
    else:
        finding = f"They part at step {parted}, though no single step up to there differs much."
        advice = "The motion is sensitive to small differences."
    is_rounding = step_gaps.max() < _ROUNDING * max(np.abs(rows["qpos"][:count]).max(), 1)
    missing = inputs.missing_input(single, count), inputs.doubt(single)
    if any(missing) and not is_rounding:
        advice = "If they still part then, check that the rows were made with this model."
        return " ".join(filter(None, [finding, *missing, advice]))
    # Warp does not multiply through JAX.
    may_be_tf32 = origin.tf32 and origin.backend == "mjx" and c_diverged is None
    return f"{finding} {advice}{_TF32_ADVICE if may_be_tf32 else ''}"

"""Runs recorded rows again in C MuJoCo, in double precision, to find where the results differ."""

import dataclasses
from collections.abc import Sequence

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis import c_steps
from batchstudio.analysis.c_steps import SingleSteps
from batchstudio.analysis.history import History, history_of
from batchstudio.base import validation
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.origin import Origin
from batchstudio.history.schema import channels, signals, state

# Single precision alone leaves a gap of about `_ROUNDING` after one step, and more in a contact.
_ROUNDING, _MAX_ROUNDING_GAP = 1e-6, 1e-4
_TF32_ADVICE = (
    " The cause may be TF32, in which this GPU multiplied matrices with only 10 bits. "
    "Run it again with JAX_DEFAULT_MATMUL_PRECISION=highest."
)

_NEWTONS_CONTACTS = (
    "Newton has found the contacts of these rows, and C MuJoCo finds its own, so the two differ "
    "wherever something touches. To compare those steps too, simulate with use_mujoco_contacts."
)

_FORCES = ("ctrl", "qfrc_applied", "xfrc_applied")
# A controller that reacts to a growing state does not grow by this factor in one step.
_JUMP = 1000.0
# The parts of the state, beside the motion and the solver's warm start, that a step computes.
_CARRIED = ("act", "history", "plugin_state", "plastic")
# A gap below this, in metres or radians, needs no explanation.
_NO_GAP = 1e-5
# Two gaps are of about the same size if they are within this factor.
_ALIKE = 20.0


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
    if history.store.origin.logged and not history.read("ctrl", [env]).any():
        raise errors.Error(
            "A log has no ctrl, so its steps cannot be repeated. Send its targets to a simulation, "
            "and hold the two against each other with `batchstudio compare`."
        )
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


def missing_state(single: SingleSteps) -> str:
    """Returns sentences that name the parts of the state that the rows plainly lack, or ""."""
    rows = single.rows[single.rows["health"] & state.DIVERGED == 0]
    if not rows["qvel"].any() and np.ptp(rows["qpos"], axis=0).any():
        return (
            "The rows move, but every qvel in them is 0, so C MuJoCo starts from rest. Record "
            "qvel too."
        )
    unused = _at_default(single, _CARRIED) if single.origin.is_from_arrays else []
    changed, defaults = set(), state.defaults(single.model)
    for index, model, data in single.walk() if unused else ():
        c_steps.stepped(model, data, single.rows[index], single.substeps, single.rows[index - 1])
        changed |= {part for part in unused if (getattr(data, part) != defaults[part]).any()}
    if not changed:
        return ""
    names = " and ".join(sorted(changed))
    return f"The rows lack {names}, which this model needs for each step. Record {names} too."


def missing_input(single: SingleSteps, count: int | None = None) -> str:
    """Returns sentences that name what the rows lack, if that accounts for the first `count` gaps.

    Each step is taken again with other likely values. What is lacking is named outright if one of
    them closes the gaps, and as a possibility if it changes the steps by about as much.
    """
    gaps = np.where(single.was_set, 0, np.nan_to_num(single.gap))
    worst = int(gaps[:count].argmax())
    if gaps[worst] < _NO_GAP:
        return ""
    found = []
    if single.origin.is_from_arrays and _at_default(single, ["qacc_warmstart"]):
        effect, _ = _tried(single, "qacc_warmstart", worst)
        if effect[:count].max() > min(gaps[worst] / _ALIKE, _NO_GAP):
            found.append(
                "The rows lack qacc_warmstart, and this model's solver stops so early that its "
                "result depends on that. Record qacc_warmstart too."
            )
    # The built-in tasks hold their ctrl.
    is_built_in = single.origin.recipe.get("task") is not None
    if channels.CTRL_SUBSTEPS not in (single.rows.dtype.names or ()) and not is_built_in:
        found.append(_other_ctrl(single, gaps, count))
    return " ".join(filter(None, found))


def _verdict(single: SingleSteps, found: CrossCheck, tolerance: float, reset: str) -> str:
    """Returns the verdict. `reset` is the result of `_self_reset`."""
    origin, rows, steps, parted = single.origin, single.rows, found.steps, found.parted
    diverged = _first(rows["health"] & state.DIVERGED != 0, steps)
    c_diverged = _first(np.isnan(found.qpos[:, 0]), steps)
    if diverged is not None:
        # The rows after a divergence say nothing about its cause.
        rows = rows[: steps.index(diverged) + 1]
        if verdict := _bad_input(origin, rows, steps) or _jump(origin, rows, steps):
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
    if diverged is None and _has_newtons_contacts(origin):
        return f"{finding} {_NEWTONS_CONTACTS}"
    missing = missing_input(single, count), _unset_inputs(single)
    if any(missing) and not is_rounding:
        advice = "If they still part then, check that the rows were made with this model."
        return " ".join(filter(None, [finding, *missing, advice]))
    # Warp does not multiply through JAX.
    may_be_tf32 = origin.tf32 and origin.backend == "mjx" and c_diverged is None
    return f"{finding} {advice}{_TF32_ADVICE if may_be_tf32 else ''}"


def _has_newtons_contacts(origin: Origin) -> bool:
    settings = origin.setup.settings.items()
    return any(key.endswith("use_mujoco_contacts") and value is False for key, value in settings)


def _misread(single: SingleSteps) -> str:
    """Returns a verdict if the rows lack a part of the state or have another timing, or else ""."""
    return missing_state(single) or c_steps.timing_fault(single)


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


def _other_ctrl(single: SingleSteps, gaps: np.ndarray, count: int | None) -> str:
    """Returns sentences if the rows' `ctrl` may not be that of their physics steps, or else ""."""
    origin, worst = single.origin, int(gaps[:count].argmax())
    effect, other_gaps = _tried(single, "ctrl", worst)
    matters = effect > _NO_GAP
    share = np.median(gaps[matters] / effect[matters]) if matters.any() else 0
    is_shifted = share > 0.5 and np.median(other_gaps[matters] / effect[matters]) < 0.01
    if origin.is_from_arrays and is_shifted:
        return (
            "Each row has the ctrl of the step that follows it. Give each row the ctrl of the "
            "step that led to it, by recording the row after the step."
        )
    if single.substeps == 1:
        return ""
    held = f"The rows have one ctrl for {single.substeps} physics steps"
    record = (
        f"each physics step's ctrl as {channels.CTRL_SUBSTEPS}, as this version's probe does for "
        "mjlab."
    )
    if _is_late(single, worst):
        return f"{held}, but it changed in between, as with a delayed actuator. Record {record}"
    # A controller in Python drives motors, and its torques cannot be guessed. Neither can a delay
    # that differs between the actuators, as in mjlab, or what a user's own loop does.
    has_motors = (single.model.actuator_biastype == int(mujoco.mjtBias.mjBIAS_NONE)).any()
    may_change = has_motors or (origin.seed is None and origin.backend != "mjx")
    # If the task holds its ctrl, most steps fit far better, or as badly when ctrl is steady.
    is_alike = share > 1 / _ALIKE and np.median(gaps) < _ALIKE * np.median(effect) + _NO_GAP
    if may_change and is_alike and gaps[worst] < _ALIKE * effect[:count].max():
        return (
            f"{held}. If it changed in between, as with an actuator that is delayed or computed in "
            f"Python, record {record}"
        )
    return ""


def _is_late(single: SingleSteps, index: int) -> bool:
    """Returns whether a row fits if its step begins with the `ctrl` of the row before.

    That `ctrl` may stay for some physics steps, or change evenly into the row's own.
    """
    _, model, data = next(each for each in single.walk() if each[0] == index)
    before, row = single.rows[index - 1 : index + 1]

    def misfit(shares: np.ndarray) -> float:
        state.put(model, data, before)
        qpos, partial = data.qpos, np.array([row])
        for share in shares:
            partial["ctrl"] = before["ctrl"] + share * (row["ctrl"] - before["ctrl"])
            qpos = c_steps.stepped(model, data, partial[0], 1)
        speed = np.abs(data.qvel - row["qvel"]).max()
        return np.max([c_steps.gap(model, qpos, row), single.origin.dt * speed])

    counts = np.arange(single.substeps)
    held, *late = (misfit(counts >= delay) for delay in counts)
    return any(each < held / _ALIKE for each in (*late, misfit((counts + 1) / single.substeps)))


def _unset_inputs(single: SingleSteps) -> str:
    """Returns sentences that name the inputs that the user may have left out of the rows, or ""."""
    if not single.origin.is_from_arrays:
        return ""
    unused = _at_default(single, (*state.INPUTS, "userdata"))
    if not unused:
        return ""
    names = " or ".join(filter(None, [", ".join(unused[:-1]), unused[-1]]))
    what = "ctrl and the others that it set" if unused[0] == "ctrl" else "those"
    return f"These rows set no {names}. If the simulation did, record {what} too."


def _at_default(single: SingleSteps, parts: Sequence[str]) -> list[str]:
    """Returns those parts that the model has, and that are as in a new `MjData` in every row."""
    defaults, rows = state.defaults(single.model), single.rows
    return [
        part
        for part in parts
        if 0 < defaults[part].size == rows[part][0].size
        and (rows[part].reshape(len(rows), -1) == defaults[part].ravel()).all()
    ]


def _tried(single: SingleSteps, part: str, worst: int) -> tuple[np.ndarray, np.ndarray]:
    """Takes each step with the `ctrl` of the row before, or with a warm start from C MuJoCo.

    Returns:
        For each row, how much that moves the kinematic tree that is furthest off in the row
        `worst`, and the gap that is left.
    """
    rows, trees = single.rows, single.model.dof_treeid
    moved, gaps, in_tree = np.zeros((len(rows), len(trees))), np.zeros(len(rows)), trees >= 0
    for index, model, data in single.walk():
        before, row = rows[index - 1 : index + 1].copy()
        qpos = c_steps.stepped(model, data, row, single.substeps, before)
        if index == worst:
            in_tree = trees == trees[np.abs(c_steps.change(model, qpos, row["qpos"])).argmax()]
        if part == "ctrl":
            row[part] = before[part]
        else:
            before[part] = getattr(data, part)
        other = c_steps.stepped(model, data, row, single.substeps, before)
        moved[index] = c_steps.change(model, qpos, other)
        gaps[index] = c_steps.gap(model, other, row)
    effect = np.abs(moved[:, in_tree]).max(axis=1)
    return np.where(single.was_set | np.isnan(effect + gaps), 0, effect), gaps


def _bad_input(origin: Origin, rows: np.ndarray, steps: range) -> str:
    """Returns a verdict if a bad input has made the last of the rows diverge, or else ""."""
    before, last = (signals.first_bad(row, origin.component_names) for row in rows[-2:])
    if last is None or not (last.kind == "action" or last.channel in state.INPUTS):
        return ""
    step = steps[len(rows) - 1]
    text = f"{last} at step {step}"
    if before is not None and before.kind in (signals.OBS, "sensordata"):
        text = f"{before} at step {step - 1}, and then {text}"
    return (
        f"An input went bad before the physics did: {text}. Look at the code that computes it, "
        "and not at the model or the engine."
    )


def _jump(origin: Origin, rows: np.ndarray, steps: range) -> str:
    """Finds a force that jumped before the speed did."""
    speed_jump = _first_jump(rows["qvel"]) or len(rows)
    for name in _FORCES:
        row = _first_jump(rows[name])
        # MuJoCo clamps a limited control, so that its size does no harm.
        is_clamped = name == "ctrl" and origin.models.nominal.actuator_ctrllimited.all()
        if row is None or row > speed_jump or is_clamped:
            continue
        values = rows[name][row]
        index = int(np.abs(values).argmax())
        component = signals.component(name, values.shape, index, origin.component_names)
        return (
            f"An input jumped before the physics diverged: {name}[{component}] is "
            f"{values.flat[index]:.3g} at step {steps[row]}. Look at the code that computes it "
            "before you look at the model."
        )
    return ""


def _first_jump(values: np.ndarray) -> int | None:
    """Returns the first row whose largest number is `_JUMP` times that of all before, and of 1."""
    sizes = np.abs(values.reshape(len(values), -1)).max(axis=1, initial=1.0)
    jumps = np.flatnonzero(~(sizes[1:] <= _JUMP * np.maximum.accumulate(sizes[:-1])))
    return int(jumps[0]) + 1 if len(jumps) else None

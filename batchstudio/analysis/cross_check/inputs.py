"""Looks at what went into the physics, before the cross-check blames the model or the engine."""

from collections.abc import Sequence

import mujoco
import numpy as np

from batchstudio.analysis import c_steps, onsets
from batchstudio.analysis.c_steps import SingleSteps
from batchstudio.history.origin import Origin
from batchstudio.history.schema import channels, signals, state

_FORCES = ("ctrl", "qfrc_applied", "xfrc_applied")
# A controller that reacts to a growing state does not grow by this factor in one step.
_JUMP = 1000.0
# The parts of the state, beside the motion and the solver's warm start, that a step computes.
_CARRIED = ("act", "history", "plugin_state", "plastic")
# A gap below this, in metres or radians, needs no explanation.
_NO_GAP = 1e-5
# Two gaps are of about the same size if they are within this factor.
_ALIKE = 20.0


def fault(origin: Origin, rows: np.ndarray, steps: range) -> str:
    """Returns a verdict if an input has made the last of the rows diverge, or else ""."""
    return _bad_input(origin, rows, steps) or _jump(origin, rows, steps)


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


def doubt(single: SingleSteps) -> str:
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
    before, last = (
        signals.first_bad(onsets.as_row(row), origin.component_names) for row in rows[-2:]
    )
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

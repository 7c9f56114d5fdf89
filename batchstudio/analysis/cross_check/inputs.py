"""Looks at what went into the physics, before the cross-check blames the model or the engine."""

import numpy as np

from batchstudio.analysis import onsets
from batchstudio.history.origin import Origin
from batchstudio.history.schema import signals, state

_FORCES = ("ctrl", "qfrc_applied", "xfrc_applied")
# A controller that reacts to a growing state does not grow by this factor in one step.
_JUMP = 1000.0


def fault(origin: Origin, rows: np.ndarray, steps: range, diverged: bool) -> str:
    """Returns a verdict if the rows' inputs are at fault, or else "". Only the last may diverge."""
    if diverged:
        return _bad_input(origin, rows, steps) or _jump(origin, rows, steps)
    if not rows["qvel"].any() and np.ptp(rows["qpos"], axis=0).any():
        return (
            "The rows move, but every qvel in them is 0, so C MuJoCo starts from rest. Record "
            "qvel too, and check again."
        )
    return ""


def doubt(origin: Origin, rows: np.ndarray) -> str:
    """Returns a sentence to add to a verdict if somebody else's rows may lack their controls."""
    if origin.seed is None and rows["ctrl"].size and not rows["ctrl"].any():
        return " But every ctrl in these rows is 0. If the actuators were driven, record ctrl too."
    return ""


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

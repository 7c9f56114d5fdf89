"""Gives a robot a grid of commands, and measures how it follows them and what its feet do."""

from typing import Any

import numpy as np

from batchstudio.analysis.history import History
from batchstudio.analysis.measures import boundaries, commands, effort, feet, motion, reading
from batchstudio.evaluation.driver import Driver
from batchstudio.history.runs.falls import stretches
from batchstudio.history.schema import state

_COMMANDS_ON_AN_AXIS = 5
_MAX_WINDOWS = 24
_FOOTFALL_SECONDS = 2.0
# A foot bears on the ground if it has this share of the mean force on all feet.
_BEARING = 0.02


def measured(driver: Driver, steps: int, own: History) -> tuple[dict[str, Any], list[str]]:
    """Returns a report's entries on tracking and feet, and notes on what could not be measured.

    `own` has rows under the task's own conditions.
    """
    if motion.base_of(driver.model) is None:
        return {}, []
    history, found, notes = own, {}, []
    windows = motion.steady_windows(own)
    if windows and "command" in driver.input_shapes and commands.is_velocity(own, windows):
        trial = driver.trial("Following a grid of commands", steps, np.arange(driver.num_envs))
        grid = _grid(own)
        trial.cues.inputs["command"][:] = grid[np.arange(driver.num_envs) % len(grid)]
        (history,) = driver.roll(trial)
        if (windows := motion.steady_windows(history)) and (tracking := _tracking(windows)):
            found["tracking"] = tracking
        else:
            notes.append("Tracking was not measured, since it takes more envs or more seconds.")
    if not windows:
        return {}, [
            "Tracking and gait were not measured, since no robot stayed upright and undisturbed "
            "for 1.4 s."
        ]
    moving = windows.where(windows.is_moving)
    gait = feet.gait(history, moving or windows)
    if gait is None:
        notes.append("The gait was not measured, since a step of this task is too long for that.")
    return found | (_feet(history, gait) if gait and gait.feet else {}), notes


def _grid(own: History) -> np.ndarray:
    """Returns commands along each axis in turn, over the range that the task has drawn."""
    drawn = reading.floats(own, "command").reshape(-1, reading.width(own, "command"))
    low, high = np.nanmin(drawn, axis=0), np.nanmax(drawn, axis=0)
    # Numbers beyond the velocity, such as a height, keep their usual values.
    rest = np.where(
        np.arange(len(low)) < len(motion.AXES), np.clip(0, low, high), drawn.mean(axis=0)
    )
    axes = np.eye(len(low), dtype=bool)[: len(motion.AXES)]
    values = np.linspace(low, high, _COMMANDS_ON_AN_AXIS).round(2)
    # The ends come first, in case there are fewer envs than commands.
    order = np.argsort(-np.abs(np.arange(len(values)) - len(values) // 2), kind="stable")
    grid = [tuple(np.where(axis, each, rest)) for each in values[order] for axis in axes]
    return np.array(list(dict.fromkeys([*grid, tuple(rest)]))).reshape(-1, *own.channels["command"])


def _tracking(windows: motion.Windows) -> dict[str, Any]:
    found = {}
    for name, each in motion.tracking(windows).items():
        axis = motion.AXES.index(name)
        asked, which = np.unique(windows.command[:, axis].round(4), return_inverse=True)
        speeds = [windows.velocity[which == index, axis] for index in range(len(asked))]
        found[name] = {
            "gain": each.gain,
            "rmse": each.rmse,
            "commands": asked.tolist(),
            "speeds": [float(own.mean()) for own in speeds],
            "deviations": [float(own.std()) for own in speeds],
        }
    return found


def _feet(history: History, gait: feet.Gait) -> dict[str, Any]:
    def forces(index: int, count: int) -> np.ndarray:
        """Returns those of a window and of the steps after it, as far as its episode goes."""
        position, start = int(some.positions[index]), int(some.starts[index])
        goes_on = boundaries.of(history).is_continued[start - history.steps.start :, position]
        steps = range(start, start + int(goes_on[:count].cumprod().sum()))
        return effort.foot_forces(history, position, steps, gait.feet)

    some = gait.windows.at_most(_MAX_WINDOWS)
    peaks = np.median([forces(i, some.length).max(axis=0) for i in range(len(some))], axis=0)
    names = "duty", "clearance", "slip"
    found = {
        foot.name: {name: getattr(foot, name) for name in names} | {"peak_force": peak}
        for foot, peak in zip(gait.feet, peaks.tolist(), strict=True)
    }
    # The diagram begins with the fastest window that leaves room for it, if any does.
    count = round(_FOOTFALL_SECONDS / history.dt)
    first = int(np.lexsort((some.velocity[:, 0], some.starts + count < history.steps.stop))[-1])
    shown = forces(first, count)
    seconds = history.dt / state.substeps(history.store.origin.models.nominal, history.dt)
    bears = shown > _BEARING * shown.sum(axis=1).mean()
    footfall = {
        "speed": float(some.velocity[first, 0]),
        "seconds": len(shown) * seconds,
        "stances": {
            foot.name: [
                [round(t * seconds, 4) for t in (s.start, s.stop)] for s in stretches(column)
            ]
            for foot, column in zip(gait.feet, bears.T, strict=True)
        },
    }
    return {"feet": found, "footfall": footfall}

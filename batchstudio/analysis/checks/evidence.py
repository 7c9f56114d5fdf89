"""The numbers that prove a finding where no single channel does. The window draws them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, SupportsIndex

import numpy as np
import numpy.typing as npt

from batchstudio.analysis.measures.drives import Drives
from batchstudio.analysis.measures.feet import Foot, Gait
from batchstudio.history.base_history import BaseHistory

# A panel has about a pixel for each of so many steps.
_MAX_STEPS = 240
CLOSE_UP = 30
"""In so many steps, each one can be seen."""
LEAD_SECONDS = 1.0
"""A fall takes about this long, so an example of one should have that much before it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Lines:
    """Quantities of one env over some steps.

    Attributes:
        title: What they are, with their unit.
        env: The env's index in the whole batch.
        steps: The steps.
        values: Each line's value at each of them, or NaN. The most important line is the first.
        levels: The constants to hold them against, such as limits.
        is_logarithmic: Whether to draw them on a logarithmic scale.
        focus: The step that shows most, if one does.
    """

    title: str
    env: int
    steps: range
    values: Mapping[str, np.ndarray]
    levels: Mapping[str, float] = dataclasses.field(default_factory=dict)
    is_logarithmic: bool = False
    focus: int | None = None


class EnvValues(NamedTuple):
    """Some envs, by their indices in the whole batch, and a value for each."""

    name: str
    envs: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    """One quantity in some groups of envs. The group that the finding is about is the first."""

    title: str
    groups: tuple[EnvValues, ...]


Exhibit = Lines | Spread


def rows_around(history: BaseHistory, row: SupportsIndex, most: int = _MAX_STEPS) -> slice:
    """Returns the rows that the lines of a finding in this row cover."""
    count = len(history.steps)
    stop = min(max(range(count)[row] + most // 2, most), count)
    return slice(max(stop - most, 0), stop)


def lines(
    history: BaseHistory,
    row: SupportsIndex,
    column: SupportsIndex,
    title: str,
    values: Mapping[str, npt.NDArray],
    levels: Mapping[str, float] | None = None,
    most: int = _MAX_STEPS,
) -> Lines:
    """Returns the part of some `[steps]` values that is around a row. No level is infinite."""
    rows = rows_around(history, row, most)
    return Lines(
        title,
        int(history.store.env_ids[column]),
        history.steps[rows],
        {name: each[rows].astype(float) for name, each in values.items()},
        {name: float(each) for name, each in (levels or {}).items() if np.isfinite(each)},
        focus=history.steps[row],
    )


def against_others(
    title: str, envs: np.ndarray, values: np.ndarray, is_in_group: np.ndarray, name: str
) -> Spread:
    """Returns the values of a group of envs, and those of the rest."""
    parts = (name, is_in_group), ("the others", ~is_in_group)
    return Spread(title, tuple(EnvValues(words, envs[own], values[own]) for words, own in parts))


def episode_ages(history: BaseHistory, row: SupportsIndex, column: SupportsIndex) -> Lines:
    """Returns the line that shows, close up, where an env's episodes begin and end."""
    ages = history.read("episode_step")[:, column]
    return lines(
        history, row, column, "The steps since the last reset", {"steps": ages}, most=CLOSE_UP
    )


def position(history: BaseHistory, drives: Drives, row: int, column: int, drive: int) -> Lines:
    """Returns a driven joint's position and target, against its range."""
    values = {"position": drives.position[:, column, drive]}
    if drives.is_servo[drive]:
        values["target"] = drives.target[:, column, drive]
    low, high = drives.joint_range[:, column, drive]
    title = f"The joint {drives.names[drive]}, in {drives.unit(drive)}"
    return lines(history, row, column, title, values, {"upper stop": high, "lower stop": low})


def force(history: BaseHistory, drives: Drives, row: int, column: int, drive: int) -> Lines:
    """Returns the force that is asked of a joint's actuator, against its limits."""
    values = {"asked for": drives.force[:, column, drive]}
    low, high = drives.force_range[:, column, drive]
    title = f"The force at {drives.names[drive]}, in {drives.force_unit(drive)}"
    return lines(history, row, column, title, values, {"upper limit": high, "lower limit": low})


def foot_heights(history: BaseHistory, gait: Gait, window: int, first: Foot) -> Lines:
    """Returns how high each foot is in one window, above the lowest that any is there."""
    floor = min(foot.heights[window].min() for foot in gait.feet)
    values = {foot.name: 100 * (foot.heights[window] - floor) for foot in (first, *gait.feet)}
    return _of_window(history, gait, window, "The height of each foot, in cm", values)


def foot_slips(history: BaseHistory, gait: Gait, window: int, first: Foot) -> Lines:
    """Returns how fast each foot slides in one window, while it touches the ground."""
    values = {foot.name: foot.slips[window].copy() for foot in (first, *gait.feet)}
    return _of_window(history, gait, window, "The slip of each foot in stance, in m/s", values)


def _of_window(
    history: BaseHistory, gait: Gait, window: int, title: str, values: dict[str, np.ndarray]
) -> Lines:
    (env, _), step = gait.windows.place(history, window), int(gait.windows.starts[window])
    return Lines(title, env, range(step, step + gait.windows.length + 1, gait.stride), values)

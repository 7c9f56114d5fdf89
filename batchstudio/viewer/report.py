"""The messages between the window's two threads, beside Studio's own."""

import dataclasses

import numpy as np
from mujoco.studio import messages

from batchstudio.overlays import Canvas
from batchstudio.viewer.watch import Findings


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One shown env, in its own world frame.

    Attributes:
        channels: Its row.
        canvas: Its overlays.
        crown: The point over its robot, for a label.
    """

    channels: dict[str, np.ndarray]
    canvas: Canvas
    crown: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Report(messages.Snapshot):
    """All that the panels show, from the sim thread.

    Attributes:
        steps: The steps held.
        step: The step of `cells`.
        cells: The shown envs, by their positions in `env_ids`.
        notice: Something to tell the user for a moment, or nothing.
    """

    steps: range
    step: int
    paused: bool
    replaying: bool
    speed: float
    steps_per_second: float
    cells: dict[int, Cell]
    findings: Findings
    notice: str


@dataclasses.dataclass(frozen=True)
class OverlaysSnapshot(messages.Snapshot):
    """The overlays that are switched on, from the viewer thread."""

    names: tuple[str, ...]

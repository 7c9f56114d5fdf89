"""The messages between the window's two threads, beside Studio's own."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
from mujoco.studio import messages

from batchstudio.history.store import Store
from batchstudio.overlays.registry import Choice
from batchstudio.viewer.watch import Findings


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One shown env, in its own world frame.

    Attributes:
        channels: Its row.
        shapes: Its overlays, as a canvas's table.
        notes: What they have to say.
        crown: The point over its robot, for a label.
    """

    channels: dict[str, np.ndarray]
    shapes: np.ndarray
    notes: tuple[str, ...]
    crown: tuple[float, float, float]


@dataclasses.dataclass(frozen=True, eq=False)
class Report(messages.Snapshot):
    """All that the panels show, from the sim thread.

    Attributes:
        model: The one that Studio was sent for this batch, to tell a report that is out of date.
        store: Only for what never changes: reading rows would make the viewer thread wait.
        steppable: Whether there is a batch to step, rather than only a history to play.
        steps: The steps held.
        step: The step of `cells`.
        taken_over: Whether a plugin steps the selected env on the host, in our place.
        cells: The shown envs, by their positions in `env_ids`.
        held: The selected env's inputs that are the user's.
        unread: The cells that hold no data.
        problem: Why they do not.
        breakpoints: Those that are set.
        left: For a branch that was made in the window, what the first of them has left.
    """

    model: Any
    store: Store
    steppable: bool
    steps: range
    step: int
    paused: bool
    replaying: bool
    taken_over: bool
    speed: float
    steps_per_second: float
    cells: dict[int, Cell]
    findings: Findings
    held: tuple[str, ...]
    unread: Collection[int]
    problem: str
    breakpoints: tuple[Any, ...]
    left: Store | None

    @property
    def can_go_back(self) -> bool:
        return self.left is not None


@dataclasses.dataclass(frozen=True)
class NoticeEvent(messages.Event):
    """Something to tell the user for a while. With no text, it takes the last one down."""

    text: str
    seconds: float = 6.0


@dataclasses.dataclass(frozen=True)
class OverlaysSnapshot(messages.Snapshot):
    """The overlays that are switched on, from the viewer thread."""

    choice: Choice

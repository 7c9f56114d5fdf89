"""The messages between the window's two threads, beside Studio's own."""

import dataclasses
import pathlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from mujoco.studio import messages

from batchstudio.history.store import Store
from batchstudio.overlays.registry import Choice
from batchstudio.steppers import launchers


def _none() -> np.ndarray:
    return np.zeros(0, int)


@dataclasses.dataclass(frozen=True, eq=False)
class Findings:
    """What the last look found.

    Attributes:
        health: Each env's `health` at the cursor, by its position in `env_ids`.
        lately: The bits of `health` that are set in any row that is held.
        position: The env that the marks below belong to.
        ended: The steps at which the task ended its episode.
        truncated: The steps at which its episode ran out.
        sickened: The steps at which it turned unhealthy.
        incidents: The steps at which it came to meet the condition that a probe was given.
    """

    health: np.ndarray = dataclasses.field(default_factory=_none)
    lately: int = 0
    position: int = -1
    ended: np.ndarray = dataclasses.field(default_factory=_none)
    truncated: np.ndarray = dataclasses.field(default_factory=_none)
    sickened: np.ndarray = dataclasses.field(default_factory=_none)
    incidents: np.ndarray = dataclasses.field(default_factory=_none)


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


@dataclasses.dataclass(frozen=True, eq=False)
class SteerEvent(messages.Event):
    """Holds the `command` of the selected env, which is at that position."""

    position: int
    command: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class PullSnapshot(messages.Snapshot):
    """The `MjvPerturb` of a Ctrl-drag, or None once it has ended."""

    perturb: Any


@dataclasses.dataclass(frozen=True)
class ClearOverridesEvent(messages.Event):
    """Lets go of all that is held on the selected env."""


@dataclasses.dataclass(frozen=True)
class RestartEvent(messages.Event):
    """Starts a new episode in the env at that position, or with None in all."""

    position: int | None


@dataclasses.dataclass(frozen=True)
class LaunchEvent(messages.Event):
    """Fires launchers in the env at that position, or with None in all."""

    position: int | None
    launchers: tuple[launchers.Launcher, ...]


@dataclasses.dataclass(frozen=True)
class CheckpointsSnapshot(messages.Snapshot):
    """What is on offer, and what is in use."""

    offered: tuple[pathlib.Path, ...]
    current: pathlib.Path
    following: bool
    problem: str


@dataclasses.dataclass(frozen=True)
class CheckpointEvent(messages.Event):
    """Asks for one checkpoint, or with None for the newest from now on."""

    path: pathlib.Path | None


@dataclasses.dataclass(frozen=True)
class BreakpointsEvent(messages.Event):
    """Replaces the breakpoints."""

    breakpoints: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class JumpEvent(messages.Event):
    """Has the window select the env at a position, once it shows that store."""

    store: Any
    position: int


@dataclasses.dataclass(frozen=True)
class BranchEvent(messages.Event):
    """Shows a branch in place of the batch. It takes the arguments of `branch`."""

    arguments: Mapping[str, Any]
    position: int


@dataclasses.dataclass(frozen=True)
class BranchFailedEvent(messages.Event):
    """Says why there is no branch."""

    text: str


@dataclasses.dataclass(frozen=True)
class BackEvent(messages.Event):
    """Goes back from a branch to where it was made."""

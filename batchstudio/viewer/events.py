"""The messages that the window's two threads exchange, in addition to Studio's own."""

import dataclasses
import pathlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import messages

from batchstudio.analysis.checks.registry import Finding
from batchstudio.analysis.compare import Comparison
from batchstudio.history.runs.run_index import ClipFiles
from batchstudio.history.store import Store
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.overlays.canvas import SceneLabel
from batchstudio.overlays.registry import Choice
from batchstudio.steppers import launchers
from batchstudio.steppers.breakpoints import Breakpoint
from batchstudio.viewer.batch_factory import Playable


def no_values() -> np.ndarray:
    return np.zeros(0, int)


@dataclasses.dataclass(frozen=True, eq=False)
class HealthReport:
    """The newest results of the `HealthMonitor`.

    Attributes:
        health: Each env's `health` at the cursor, by its position in `env_ids`.
        health_bits: The bits of `health` that are set in any row of the history.
        position: The position of the env that the steps below belong to.
        ended: The steps at which the task ended its episode.
        truncated: The steps at which its episode reached the time limit.
        became_unhealthy: The steps at which it turned unhealthy.
        incidents: The steps at which it began to meet the condition that a probe was given.
        reasons: Why its episodes ended, by their last steps, if the task says so.
    """

    health: np.ndarray = dataclasses.field(default_factory=no_values)
    health_bits: int = 0
    position: int = -1
    ended: np.ndarray = dataclasses.field(default_factory=no_values)
    truncated: np.ndarray = dataclasses.field(default_factory=no_values)
    became_unhealthy: np.ndarray = dataclasses.field(default_factory=no_values)
    incidents: np.ndarray = dataclasses.field(default_factory=no_values)
    reasons: dict[int, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One shown env, in its own world frame.

    Attributes:
        channels: Its row.
        shapes: Its overlays, as a canvas's table.
        notes: The overlays' notes for the user.
        labels: The overlays' names for their ghosts and colours.
        label_point: The point above its robot, where the camera looks.
        ground_point: The point on which it stands, where its label goes.
        caster_poses: The poses of its geoms that get a shadow, from `appearance.caster_poses`.
        is_hidden: Whether it is left out, because it would cover the selected env.
    """

    channels: dict[str, np.ndarray]
    shapes: np.ndarray
    notes: tuple[str, ...]
    labels: tuple[SceneLabel, ...]
    label_point: tuple[float, float, float]
    ground_point: np.ndarray
    caster_poses: np.ndarray
    is_hidden: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Report(messages.Snapshot):
    """All that the panels show, from the sim thread.

    Attributes:
        model: The model that Studio was sent for this batch. It identifies an outdated report.
        store: The batch's store. Use it only for what never changes, since reading rows would make
            the viewer thread wait.
        trainer: The controls of the trainer, if the rows are a trainer's clips.
        steppable: Whether there is a batch to step, rather than only a history to play.
        steps: The steps in the history.
        step: The step of `cells`.
        revision: The store's revision when `cells` were read.
        stepped_by_plugin: Whether a plugin steps the selected env on the CPU, in our place.
        cells: The shown envs, by their positions in `env_ids`.
        overridden: The names of the selected env's inputs that the user overrides.
        unread: The positions of the cells whose rows could not be read.
        problem: Why they could not be read.
        breakpoints: The breakpoints that are set.
        original: While a branch that was made in the window is shown, what was shown before the
            first such branch. While a clip of an attached trainer's run is shown, that trainer.
        clip: If the rows are a clip of a run, that clip.
        comparison: If the rows have a second history as their ghost, how that differs.
        findings: What to list in place of the checks' own, if anything.
    """

    model: mujoco.MjModel
    store: Store
    trainer: TrainerControls | None
    steppable: bool
    steps: range
    step: int
    revision: int
    paused: bool
    replaying: bool
    stepped_by_plugin: bool
    speed: float
    steps_per_second: float
    cells: dict[int, Cell]
    health_report: HealthReport
    overridden: tuple[str, ...]
    unread: Collection[int]
    problem: str
    breakpoints: tuple[Breakpoint, ...]
    original: Playable | None
    clip: ClipFiles | None
    comparison: Comparison | None
    findings: Sequence[Finding] | None

    @property
    def can_go_back(self) -> bool:
        return self.original is not None


@dataclasses.dataclass(frozen=True)
class NoticeEvent(messages.Event):
    """Shows the user a notice for some seconds. Empty text removes the last notice."""

    text: str
    seconds: float = 6.0


@dataclasses.dataclass(frozen=True)
class OverlaysSnapshot(messages.Snapshot):
    """The overlays that are switched on, from the viewer thread."""

    choice: Choice


@dataclasses.dataclass(frozen=True, eq=False)
class SteerEvent(messages.Event):
    """Overrides the `command` of the selected env, which is at that position."""

    position: int
    command: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class PullSnapshot(messages.Snapshot):
    """The `MjvPerturb` of a Ctrl-drag, or None once it has ended."""

    perturb: mujoco.MjvPerturb | None


@dataclasses.dataclass(frozen=True)
class ClearOverridesEvent(messages.Event):
    """Clears all of the user's input overrides on the selected env."""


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
    """The checkpoints that are available, and the one that is in use."""

    offered: tuple[pathlib.Path, ...]
    current: pathlib.Path
    following: bool
    problem: str


@dataclasses.dataclass(frozen=True)
class CheckpointEvent(messages.Event):
    """Asks for one checkpoint, or with None for the newest from now on."""

    path: pathlib.Path | None


@dataclasses.dataclass(frozen=True)
class CompareEvent(messages.Event):
    """Shows the checkpoint that is in use beside another, in place of the batch."""

    path: pathlib.Path


@dataclasses.dataclass(frozen=True)
class BreakpointsEvent(messages.Event):
    """Replaces the breakpoints."""

    breakpoints: tuple[Breakpoint, ...]


@dataclasses.dataclass(frozen=True)
class JumpEvent(messages.Event):
    """Makes the window select the env at a position, once it shows that store."""

    store: Store
    position: int


@dataclasses.dataclass(frozen=True)
class BranchEvent(messages.Event):
    """Shows a branch in place of the batch. It takes the arguments of `branch`."""

    arguments: Mapping[str, Any]
    position: int


@dataclasses.dataclass(frozen=True)
class BranchFailedEvent(messages.Event):
    """Says why the branch could not be made."""

    text: str


@dataclasses.dataclass(frozen=True)
class BackEvent(messages.Event):
    """Goes back from a branch or a comparison to its batch, or from a clip to the trainer."""


@dataclasses.dataclass(frozen=True)
class ClipEvent(messages.Event):
    """Shows a clip of the run, on its worst env. With a `step`, it waits there."""

    clip: ClipFiles
    step: int | None = None

"""What a window is given to show, and how it gets another batch when the model changes."""

import abc
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mujoco

from batchstudio.analysis.checks.registry import Finding, LoggedRun
from batchstudio.analysis.compare import Comparison
from batchstudio.history.runs.run_index import ClipFiles
from batchstudio.history.store import Store
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.steppers.batch import Batch


class Playable(NamedTuple):
    """The rows that a window shows, and what adds to them.

    Attributes:
        store: The rows.
        batch: The batch, if this process steps it.
        trainer: The controls of the trainer, if the rows are a trainer's clips.
        clip: If the rows are a clip of a run, that clip.
        comparison: If the rows have a second history as their ghost, how that differs.
        findings: What to list in place of the checks' own, such as a deployment's mismatches.
    """

    store: Store
    batch: Batch | None = None
    trainer: TrainerControls | None = None
    clip: ClipFiles | None = None
    comparison: Comparison | None = None
    findings: Sequence[Finding] | None = None


class BatchFactory(abc.ABC):
    """Turns models into batches.

    Attributes:
        path: The model file of the first batch, or an empty string if it has none.
        title: The text for the window's title bar.
        run: The run that the rows belong to, if any.
    """

    path = title = ""
    run: LoggedRun | None = None

    @abc.abstractmethod
    def first(self) -> Playable:
        """Returns what to show if no plugin has a scene of its own."""

    @abc.abstractmethod
    def rebuilt(self, model: mujoco.MjModel, path: str) -> Playable:
        """Compiles a batch of another `MjModel`. Raises `Error` if it cannot."""

    @abc.abstractmethod
    def branched(self, store: Store, arguments: Mapping[str, Any]) -> Playable:
        """Compiles a branch, given the arguments of `branch`. Raises `Error` if it cannot."""

    @abc.abstractmethod
    def opened(self, clip: ClipFiles) -> Playable:
        """Reads a clip of the run. Raises `Error` if it cannot."""

    @abc.abstractmethod
    def compared(self, batch: Batch, checkpoint: pathlib.Path) -> Playable:
        """Runs a batch from its start for the length of its ring, with two checkpoints."""

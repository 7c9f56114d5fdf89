"""`Run`: the curves and clips that a probe has kept of a whole training run. It loads no JAX."""

import dataclasses
import functools
import os
import pathlib
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import kept
from batchstudio.analysis.checks.registry import Finding
from batchstudio.analysis.checks.run_examination import RunExamination
from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.history.kept import Kept
from batchstudio.history.origin import SETTINGS
from batchstudio.history.region import span
from batchstudio.history.runs.run_folder import LEARNER
from batchstudio.history.runs.run_index import ClipFiles, RunReader
from batchstudio.history.runs.run_parts import Mark, Part
from batchstudio.history.setup import TrainingSetup


class Clip:
    """Some envs over the seconds before one step of a run.

    Attributes:
        step: Its last step.
        why: `periodic`, `dip` or `incident`.
        worst_env: The env that did worst in it, or that had the incident.
    """

    def __init__(self, files: ClipFiles, run: "Run", model: mujoco.MjModel | None) -> None:
        # This is for batchstudio's own code, not for users' programs.
        self.files = files
        self._run = run
        self._model = model
        self.step = files.step
        self.why = files.why
        self.worst_env = files.envs[0]

    @functools.cached_property
    def tags(self) -> dict[str, Any]:
        """What was known about training at its step, such as `train_step` and `settings`."""
        settings = dict(self._run.reader.settings_at(self.step))
        return ({SETTINGS: settings} if settings else {}) | dict(self.files.tags)

    @functools.cached_property
    def history(self) -> History:
        """Its rows. They are copied into memory, since a running trainer may thin the clip out."""
        if not all(path.exists() for path in self.files.paths):
            raise errors.Error(
                f"The clip of step {self.step:,} was deleted, to keep the run within its limit."
            )
        stored = sources.open(self.files.paths, model=self._model)
        models = stored.store.origin.models
        models.fields  # noqa: B018  (reads the fields and their changes)
        history, files, run = stored.snapshot(), self.files, self._run
        # This must not refer to the clip, or the rows would be freed only by the cycle collector.
        reason = Kept(
            self.why,
            files.focus,
            files.envs,
            lambda: files.dip and kept.described(run, files.dip),
            is_in_run=True,
        )
        history.store.origin = dataclasses.replace(history.store.origin, kept=reason)
        return history

    @property
    def sample(self) -> list[int]:
        """Those of its envs that were drawn at random. Only they stand for the batch."""
        return list(self.history.store.origin.sample or ())

    def __repr__(self) -> str:
        return f"<Clip of step {self.step:,}: {self.why}>"


class Run:
    """A run's folder, or a folder of incidents. Each call sees what has been written so far.

    Args:
        path: The folder that was given as `log=`, `--log` or `incidents=`.
        model: A model as for `open`, to replace that of the clips.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        model: mujoco.MjModel | mujoco.MjSpec | str | pathlib.Path | None = None,
    ) -> None:
        # This and `clip` are for batchstudio's own code, not for users' programs.
        self.reader = RunReader(pathlib.Path(path).expanduser())
        self._model = None if model is None else sources.model_of(model)
        self.path = self.reader.path

    @property
    def curves(self) -> list[str]:
        """The names that `curve` takes."""
        return self.reader.read().curve_names

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `[n]` steps of the points, and their `[n, 3]` values.

        The values are the 5th, 50th and 95th percentile over the envs of each one's mean since the
        point before. Only finite values count, and a point that has none is NaN.

        Args:
            name: A scalar channel, `episodes/length` or `episodes/reward`. A curve `learner/NAME`
                has only the points that follow an update, so a NaN in it is the learner's own.
        """
        index = self.reader.read()
        if index.points and name not in index.curve_names:
            raise errors.unknown("curve", name, index.curve_names)
        kept = [name in point.curves or not name.startswith(LEARNER) for point in index.points]
        return index.steps[kept], index.curve(name)[kept]

    def episodes(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns the steps of the points, and for each reason the episodes that ended in each."""
        index = self.reader.read()
        return index.steps, index.episodes()

    @property
    def setup(self) -> TrainingSetup:
        """How it was trained: the command, the commit, the config, and each change of a setting."""
        return self.reader.read().setup

    @property
    def parts(self) -> list[Part]:
        """One for each start of the job, with its steps and the ranks that it lacks."""
        return list(self.reader.read().parts)

    @property
    def marks(self) -> list[Mark]:
        """The steps at which the run was resumed or lost a rank, each with a `kind` and `text`."""
        return list(self.reader.read().marks)

    @property
    def clips(self) -> list[Clip]:
        """The clips, in the order of their steps."""
        return [self.clip(each) for each in self.reader.read().clips]

    def explain(self, env: int | None = None) -> list[Finding]:
        """Runs every check on the run and on its clips, and returns the findings.

        They are in the order of `History.explain`. With `env`, those of other envs are left out.
        """
        if env is not None:
            self._check_env(env)
        return RunExamination(self, env).findings()

    def _check_env(self, env: int) -> None:
        """Raises `Error` if the run has no such env. With no count of them, it has its clips'."""
        index = self.reader.read()
        envs = range(index.num_envs) or np.unique([e for clip in index.clips for e in clip.envs])
        if len(envs) and env not in envs:
            raise errors.NotInHistoryError(
                f"Env {env} is not in this run, which has envs {span(envs)}."
            )

    def clip(self, files: ClipFiles) -> Clip:
        return Clip(files, self, self._model)

    def __repr__(self) -> str:
        index = self.reader.read()
        path = errors.printable(str(self.path))
        return f"<Run in {path}: {len(index.points):,} points, {len(index.clips):,} clips>"

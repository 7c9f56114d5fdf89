"""Makes a window's batches: the first one, one for each model that is loaded, and branches."""

import copy
import dataclasses
import pathlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mujoco

from batchstudio import errors
from batchstudio.analysis import compare
from batchstudio.analysis.checks.registry import Finding
from batchstudio.analysis.ghost_store import GhostStore
from batchstudio.analysis.history import History, history_of
from batchstudio.analysis.run_axis import RunPair
from batchstudio.api import branch_changes, branching
from batchstudio.api.runs import Run
from batchstudio.api.simulation import Simulation, build_batch
from batchstudio.base.recipe import Recipe
from batchstudio.history.model import model_files
from batchstudio.history.region import Region
from batchstudio.history.runs import run_folder, run_index
from batchstudio.history.runs.run_index import ClipFiles
from batchstudio.history.store import Store
from batchstudio.link.client import RemoteTrainer
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.rl.policies.checkpoints import StoredPolicy
from batchstudio.rl.tasks import task_loader
from batchstudio.steppers.batch import Batch
from batchstudio.viewer.batch_factory import BatchFactory, Playable


class SourceFactory(BatchFactory):
    """The `BatchFactory` for a simulation, a history or a run.

    When the window rebuilds the batch, the `Simulation` that was given switches to the new one.
    """

    def __init__(
        self,
        source: Simulation | History | Run | Recipe,
        ghost: Simulation | History | Run | None = None,
        findings: Iterable[Finding] | None = None,
    ) -> None:
        """Takes the source to show. A recipe is compiled only if no plugin brings a scene."""
        self._simulation = source if isinstance(source, Simulation) else None
        self._first: Playable | None = None
        self._run: Run | None = None
        self._recipe = Recipe()
        if ghost is not None and isinstance(source, Run) != isinstance(ghost, Run):
            raise errors.Error(
                "A run and a history cannot be laid over each other. Give two runs, or in place of "
                "the run one of its clips."
            )
        if ghost is not None and not isinstance(ghost, Run):
            self._simulation = None
            self._first = _compared([_fixed(history_of(each)) for each in (source, ghost)])
        elif isinstance(source, Simulation):
            self._recipe = source.batch.task.recipe
            self._first = _playable_of(source.batch)
        elif isinstance(source, History):
            # A model that cannot be loaded is refused before a window opens.
            source.store.origin.models.of(source.env_ids[0])
            self._first = Playable(source.store, clip=_clip_of(source))
            if isinstance(source.trainer, RemoteTrainer):
                trainer = TrainerControls(source.store, source.trainer)
                self._first = Playable(trainer.store, trainer=trainer)
                self._run = _run_of(source.trainer)
        elif isinstance(source, Run):
            self._run = source
            self._first = self.opened(_first_clip(source))
        elif isinstance(source, Recipe):
            self._recipe = source
        else:
            raise errors.Error(
                f"Give a Simulation, a History or a Run, not {type(source).__name__}."
            )
        if findings is not None:
            if not (isinstance(source, History) and self.first().store.fixed):
                raise errors.Error(
                    "Findings can be given only with rows that stay as they are. Give a recording, "
                    "or a history's snapshot()."
                )
            self._first = self.first()._replace(findings=list(findings))
        self.run = RunPair(self._run, ghost) if self._run and isinstance(ghost, Run) else self._run
        self.path = task_loader.model_file(self._recipe.task)
        self.title = "scene" if self._first is None else self._first.store.origin.task

    def first(self) -> Playable:
        if self._first is None:
            self._first = _playable_of(build_batch(self._recipe))
        return self._first

    def rebuilt(self, model: mujoco.MjModel, path: str) -> Playable:
        recipe = self._recipe
        if self._first is not None and self._first.batch is not None:
            task = self._first.batch.task
            if not task.bare or path != self.path:
                recipe = _for_another_model(recipe)
            # The default is chosen again, since the new model may have what MJX ignores.
            is_default = task.recipe.backend is None and task.engine.name == "mjx"
            recipe = dataclasses.replace(recipe, backend=None if is_default else task.engine.name)
        model_files.remember(model, None if path.lower().endswith(".mjb") else path)
        batch = build_batch(dataclasses.replace(recipe, task=path or model), model)
        self._recipe, self._first, self.path = batch.task.recipe, _playable_of(batch), path
        if self._simulation is not None:
            self._simulation.set_batch(batch)
        return self._first

    def branched(self, store: Store, arguments: Mapping[str, Any]) -> Playable:
        return _playable_of(branching.branch(History(store), **arguments).batch)

    def compared(self, batch: Batch, checkpoint: pathlib.Path) -> Playable:
        policies = [copy.copy(batch.task.policy) for _ in range(2)]
        assert isinstance(policies[1], StoredPolicy)
        policies[1].load(checkpoint)
        stores = []
        for policy in policies:
            again = batch.with_policy(policy)
            again.step(again.store.capacity - 1)
            again.wait()
            stores.append(again.store)
        return _compared(stores, ("the checkpoint in use", f"the checkpoint {checkpoint.name}"))

    def opened(self, clip: ClipFiles) -> Playable:
        assert self._run is not None
        store = self._run.clip(clip).history.store
        store.origin.models.of(clip.envs[0])
        return Playable(store, clip=clip)


def _fixed(history: History) -> Store:
    return history.store if history.store.fixed else history.snapshot().store


def _compared(stores: Sequence[Store], sides: tuple[str, str] | None = None) -> Playable:
    pair = compare.pair_up(*map(Region.of, stores))
    pair.a.store.origin.models.of(int(pair.a.envs[0]))
    own, ghost = sides or map(branch_changes.name_of, stores)
    sides = (own, ghost) if own != ghost else (f"the first {own}", f"the second {ghost}")
    return Playable(GhostStore(pair, sides), comparison=compare.of_stores(*stores))


def _run_of(trainer: RemoteTrainer) -> Run | None:
    """Returns the run that a trainer keeps, if it keeps one that can be read from here."""
    path = trainer.log_path
    if path is not None and not run_index.is_run(path):
        text = f"The trainer's log {path} is not on this machine, so its curves are not shown."
        warnings.warn(text, stacklevel=2)
        return None
    return path and Run(path)


def _first_clip(run: Run) -> ClipFiles:
    """Returns the clip on which a run opens: its first incident or dip, or else its newest clip."""
    clips = run.reader.read().clips
    if not clips:
        raise errors.Error(
            f"The run {run.path} has no clip yet. To see a trainer that is running, use attach."
        )
    firsts = (
        clip for why in (run_folder.INCIDENT, run_folder.DIP) for clip in clips if clip.why == why
    )
    return next(firsts, clips[-1])


def _clip_of(history: History) -> ClipFiles | None:
    """Describes rows that were copied out of a run's clip. It is None for any other rows."""
    origin, last = history.store.origin, history.store.steps.stop - 1
    if (kept := origin.kept) is not None:
        why, focus, envs = kept.why, kept.step, kept.envs_among(history.env_ids)
    elif origin.sample is not None:
        # The probe's own files, and the copies of earlier releases, do not say why.
        why, focus = run_folder.INCIDENT if origin.incident else run_folder.PERIODIC, last
        is_ranked = not origin.incident and history.channels.get("reward") == ()
        envs = [hit.env for hit in history.rank("reward", "mean", 1)] if is_ranked else []
    else:
        return None
    envs = envs or history.env_ids[:1]
    return ClipFiles(last, why, origin.tags, (), envs, focus, rows=len(history.steps))


def _playable_of(batch: Batch) -> Playable:
    return Playable(batch.store, batch)


def _for_another_model(recipe: Recipe) -> Recipe:
    """Returns a recipe without the options that belong to its own task or model."""
    return Recipe(
        num_envs=recipe.num_envs,
        history=recipe.history,
        seed=recipe.seed,
        policy="random" if recipe.policy == "random" else None,
        devices=recipe.devices,
    )

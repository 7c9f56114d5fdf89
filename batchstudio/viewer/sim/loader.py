"""Builds a batch for each model that Studio loads, and installs the sim plugins for each batch."""

import concurrent.futures
import copy
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_index import ClipFiles
from batchstudio.history.schema import state
from batchstudio.rl.policies.checkpoints import StoredPolicy
from batchstudio.steppers import placement
from batchstudio.steppers.breakpoints import Breakpoint
from batchstudio.steppers.player import STEP_PRIORITY, Player, Stepper
from batchstudio.viewer import jobs, studio_internals
from batchstudio.viewer.batch_factory import BatchFactory, Playable
from batchstudio.viewer.events import (
    BackEvent,
    BranchEvent,
    BranchFailedEvent,
    ClipEvent,
    CompareEvent,
    JumpEvent,
    NoticeEvent,
)
from batchstudio.viewer.sim import editor
from batchstudio.viewer.sim.batch_plugins import CheckpointSwitcher, OptionEditor, Triggers
from batchstudio.viewer.sim.breakpoint_plugins import BreakpointPlugin, TrainerFollower
from batchstudio.viewer.sim.source import Source

_LOG = logging.getLogger("batchstudio")
_IDLE_SECONDS = 0.02
_BRANCH_SECONDS = 3.0
_SECONDS_AFTER_FAILURE = 1.0


class _ModelRequest(NamedTuple):
    """A model that Studio has loaded. `keeps_state` is set by a hot reload."""

    model: mujoco.MjModel
    path: str
    keeps_state: bool


class _LoadedBatch(NamedTuple):
    """A batch that was built without error, and the path of its model."""

    playable: Playable
    path: str


class _BranchPoint(NamedTuple):
    """What was shown before a branch, a clip or a comparison. Only a branch has an event."""

    loaded: _LoadedBatch
    breakpoints: list[Breakpoint]
    event: BranchEvent | None
    cursor: int
    was_paused: bool


class Loader(plugin.SimPlugin):
    """Builds and installs batches, for loaded models, for branches and for the clips of a run.

    A new model is shown but does not move while it compiles. If compiling fails, the previous model
    returns.
    """

    def __init__(self, factory: BatchFactory, breakpoints: Sequence[Breakpoint] = ()) -> None:
        self._factory, self._breakpoints = factory, list(breakpoints)
        self._branch_points: list[_BranchPoint] = []
        self._branching: tuple[BranchEvent, concurrent.futures.Future[Playable]] | None = None
        self._opening: concurrent.futures.Future[Playable] | None = None
        self._step_in_clip: int | None = None
        self._player: Player | None = None
        self._loaded: _LoadedBatch | None = None
        self._wanted: _ModelRequest | None = None
        self._building: tuple[_ModelRequest, concurrent.futures.Future[Playable]] | None = None
        self._plugins: list[plugin.SimPlugin] = []
        self._stepper: Stepper | None = None
        self._stepper_path = ""
        self._started = self._setting_own_model = False

    @messages.handler(priority=messages.Priority.LOWEST - 1)
    def _on_init(self, _: plugin.SimInitEvent) -> None:
        """Runs after all other plugins, so that any of them can supply the first model."""
        self.handle.dispatch(messages.LoadModelEvent(self._factory.path))
        self._started = True
        if self.handle.model is None:
            self._loaded = _LoadedBatch(self._factory.first(), self._factory.path)
            self._show_loaded()
            self._go_to_worst_env(self._loaded.playable.clip)

    @messages.handler(priority=messages.Priority.INTERNAL + 1)
    def _on_load(self, event: messages.LoadModelEvent) -> bool:
        """Keeps Studio from loading the file that the first batch is already made of."""
        return not self._started or not event.path

    @messages.handler(priority=messages.Priority.CRITICAL + 2)
    def _on_model(self, event: messages.PostModelEvent) -> None:
        if self._setting_own_model:
            assert self._loaded is not None
            self._install(*self._loaded)
            return
        self._register([])
        self._branching = self._opening = None
        while self._branch_points:
            self._loaded, self._breakpoints, *_ = self._branch_points.pop()
        self._wanted = _ModelRequest(
            event.model, event.path, studio_internals.is_keeping_state(self.handle)
        )
        self.handle.send_to_viewer(NoticeEvent("Compiling the batch for this model.", math.inf))

    @messages.handler(priority=STEP_PRIORITY)
    def _on_step(self, _: messages.StepEvent) -> None:
        """Advances the builds. Of the models that came during a build, only the last is built."""
        if self._branching is not None and self._branching[1].done():
            self._enter_branch(*self._branching)
        if self._opening is not None and self._opening.done():
            self._enter_opened(self._opening)
        if self._wanted is None:
            return
        if self._building is None:
            model, path = copy.copy(self._wanted.model), self._wanted.path
            self._building = self._wanted, jobs.start(lambda: self._factory.rebuilt(model, path))
        built, future = self._building
        if not future.done():
            time.sleep(_IDLE_SECONDS)
            return
        self._building = None
        latest = built is self._wanted
        try:
            playable = future.result()
            self._set_initial_state(playable, built)
        except errors.Error as error:
            if latest:
                self._fall_back(error)
            return
        self._loaded = _LoadedBatch(playable, built.path)
        if latest:
            self._wanted = None
            self.handle.send_to_viewer(NoticeEvent(""))
            self._install(playable, built.path)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_status(self, event: messages.ReloadStatusEvent) -> None:
        if event.status is not messages.ReloadStatus.OK:
            what = "The model" if event.name == event.MODEL else event.name.rpartition(".")[2]
            self.handle.send_to_viewer(NoticeEvent(f"{what} has a fault. See the console."))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_branch(self, event: BranchEvent) -> None:
        if self._loaded is not None and self._branching is None:
            store = self._loaded.playable.store
            branch = jobs.start(lambda: self._factory.branched(store, event.arguments))
            self._branching = event, branch
            self.handle.send_to_viewer(NoticeEvent("Compiling the branch.", math.inf))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_back(self, _: BackEvent) -> None:
        if self._branch_points:
            self._loaded, self._breakpoints, event, cursor, was_paused = self._branch_points.pop()
            self._branching = self._opening = None
            self._show_loaded()
            self.handle.send_to_viewer(NoticeEvent(""))
            assert self._player is not None
            if event is None:
                # The window itself restores the grid and the selection.
                self._player.seek(cursor)
                if not was_paused:
                    self._player.play()
            else:
                self._player.seek(event.arguments["step"])
                self.handle.send_to_viewer(JumpEvent(self._loaded.playable.store, event.position))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_clip(self, event: ClipEvent) -> None:
        if self._opening is not None:
            self._opening.cancel()
        self._opening, self._step_in_clip = None, event.step
        shown = self._loaded and self._loaded.playable.clip
        if shown and (shown.paths, shown.why) == (event.clip.paths, event.clip.why):
            self._go_to_worst_env(event.clip)
        else:
            self._opening = jobs.start(lambda: self._factory.opened(event.clip))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_compare(self, event: CompareEvent) -> None:
        if self._loaded is not None and (batch := self._loaded.playable.batch) is not None:
            self._opening = jobs.start(lambda: self._factory.compared(batch, event.path))
            self.handle.send_to_viewer(NoticeEvent("Running both checkpoints.", math.inf))

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        for loaded in [self._loaded, *(point.loaded for point in self._branch_points)]:
            if loaded is not None and loaded.playable.trainer is not None:
                loaded.playable.trainer.close()

    def _enter_branch(
        self, event: BranchEvent, future: concurrent.futures.Future[Playable]
    ) -> None:
        assert self._loaded is not None
        self._branching = None
        self.handle.send_to_viewer(NoticeEvent(""))
        try:
            playable = future.result()
        except errors.Error as error:
            self.handle.send_to_viewer(BranchFailedEvent(str(error)))
            return
        self._branch_points.append(self._here(event))
        self._loaded = _LoadedBatch(playable, self._loaded.path)
        self._breakpoints = []
        self._show_loaded()
        assert self._player is not None
        self._player.pause_at = _pause_step(playable)
        self._player.play()
        self.handle.send_to_viewer(JumpEvent(playable.store, 0))

    def _enter_opened(self, future: concurrent.futures.Future[Playable]) -> None:
        """Shows a clip or a comparison. What is running is kept, to return to."""
        assert self._loaded is not None
        self._opening = None
        try:
            playable = future.result()
        except errors.Error as error:
            self.handle.send_to_viewer(NoticeEvent(str(error)))
            return
        self._branch_points.append(self._here(None))
        if playable.clip is not None:
            first = self._branch_points[0]._replace(event=None)
            self._branch_points = [first] if first.loaded.playable.trainer else []
        self._loaded, self._breakpoints = _LoadedBatch(playable, self._factory.path), []
        self._branching = self._wanted = None
        self._show_loaded()
        self.handle.send_to_viewer(NoticeEvent(""))
        self._go_to_worst_env(playable.clip)

    def _here(self, event: BranchEvent | None) -> _BranchPoint:
        assert self._loaded is not None and self._player is not None
        player = self._player
        return _BranchPoint(self._loaded, self._breakpoints, event, player.cursor, player.paused)

    def _go_to_worst_env(self, clip: ClipFiles | None) -> None:
        """Selects a clip's worst env. With no step asked for, only a periodic clip plays."""
        assert self._loaded is not None and self._player is not None
        store = self._loaded.playable.store
        if clip is None:
            return
        if self._step_in_clip is not None:
            self._player.seek(self._step_in_clip)
        elif clip.why == run_folder.PERIODIC:
            self._player.play()
        else:
            self._player.seek(clip.focus)
        position = int(np.searchsorted(store.env_ids, clip.envs[0]))
        self.handle.send_to_viewer(JumpEvent(store, position))

    def _fall_back(self, error: errors.Error) -> None:
        if self._loaded is None:
            raise error
        self._wanted = None
        self._show_loaded()
        _LOG.error("%s\nThe previous model keeps running.", error)
        failed = messages.ReloadStatus.FAILED
        status = messages.ReloadStatusEvent(messages.ReloadStatusEvent.MODEL, failed, str(error))
        self.handle.dispatch(status)
        self.handle.send_to_viewer(status)

    def _show_loaded(self) -> None:
        assert self._loaded is not None
        playable, path = self._loaded
        handle = self.handle
        self._setting_own_model = True
        # A copy, since Studio writes the user's edits into the model that it is given.
        model = copy.copy(playable.store.origin.models.nominal)
        watched = studio_internals.watched_files(handle) if path == handle.model_path else ()
        handle.set_model(model, path, watch=watched)
        self._setting_own_model = False

    @placement.explaining_out_of_memory()
    def _set_initial_state(self, playable: Playable, built: _ModelRequest) -> None:
        """Starts the envs in their state before a hot reload, or in the state that a scene set."""
        handle = self.handle
        fresh = mujoco.MjData(built.model)
        if playable.batch is None or handle.model is not built.model:
            return
        given = {
            part: np.asarray(getattr(handle.data, part))
            for part in editor.STATE
            if not np.array_equal(getattr(handle.data, part), getattr(fresh, part))
        }
        envs = np.arange(len(playable.store.env_ids))
        if given and built.keeps_state and self._loaded and self._loaded.playable.batch:
            old = History(self._loaded.playable.store)
            newest = {part: old.read(part, steps=old.steps[-1])[0] for part in (*given, "health")}
            envs = envs[newest["health"] & state.DIVERGED == 0]
            playable.batch.amend(envs, {part: newest[part][envs] for part in given})
        elif given:
            playable.batch.amend(envs, given)

    def _install(self, playable: Playable, path: str) -> None:
        handle = self.handle
        player = Player(playable.store, playable.batch)
        previous = self._stepper if self._stepper_path == path else None
        self._stepper, self._stepper_path = Stepper(player, previous), path
        if playable.trainer is not None:
            breakpoint_plugin = TrainerFollower(player, self._breakpoints, playable.trainer)
        else:
            breakpoint_plugin = BreakpointPlugin(player, self._breakpoints)
        original = self._branch_points[0].loaded.playable if self._branch_points else None
        source = Source(player, handle, self._breakpoints, playable, original)
        self._player = player
        plugins = [self._stepper, breakpoint_plugin, source, source.editor, Triggers(player)]
        plugins.append(OptionEditor(player, handle.model))
        if playable.batch is not None and isinstance(playable.batch.task.policy, StoredPolicy):
            plugins.append(CheckpointSwitcher(playable.batch.task.policy))
        self._register(plugins)
        handle.batch = source

    def _register(self, plugins: list[plugin.SimPlugin]) -> None:
        """Replaces the previous batch's plugins with these."""
        handle, registry = self.handle, studio_internals.sim_registry(self.handle)
        others = [each for each in registry.plugins if not any(each is p for p in self._plugins)]
        for each in plugins:
            each.handle = handle
        self._plugins = plugins
        registry.plugins = [*plugins, *others]
        handle.batch = None
        registry.rebuild_handlers()


def _pause_step(playable: Playable) -> int:
    """Returns the step at which a branch pauses.

    That is a little after the original first failed, or a fixed time if it did not. It is never so
    late that row 0 leaves the ring, or that the recorded inputs of a replay run out.
    """
    parent = playable.store.origin.parent
    assert playable.batch is not None and parent is not None
    failure = parent.seconds_to_failure()
    seconds = _BRANCH_SECONDS if failure is None else failure + _SECONDS_AFTER_FAILURE
    steps = min(round(seconds / playable.store.origin.dt), playable.batch.store.capacity - 1)
    return min(steps, parent.replayed_steps) if parent.replayed_steps else steps

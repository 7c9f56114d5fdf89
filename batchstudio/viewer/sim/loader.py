"""Gives each model that Studio loads a batch, and each batch its own sim plugins."""

import concurrent.futures
import copy
import logging
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.history.history import History
from batchstudio.history.schema import state
from batchstudio.link.clips import ClipStore
from batchstudio.rl.policies.checkpoints import CheckpointPolicy
from batchstudio.steppers import memory
from batchstudio.steppers.player import Player
from batchstudio.steppers.plugin import STEP_PRIORITY, Stepper
from batchstudio.viewer.batch_factory import BatchFactory, Run
from batchstudio.viewer.events import (
    BackEvent,
    BranchEvent,
    BranchFailedEvent,
    JumpEvent,
    NoticeEvent,
)
from batchstudio.viewer.sim import editor, worker
from batchstudio.viewer.sim.breakpoint_plugins import BreakpointPlugin, TrainerFollower
from batchstudio.viewer.sim.checkpoint_switcher import CheckpointSwitcher
from batchstudio.viewer.sim.option_editor import OptionEditor
from batchstudio.viewer.sim.source import Source
from batchstudio.viewer.sim.triggers import Triggers

_LOG = logging.getLogger("batchstudio")
_IDLE_SECONDS = 0.02
_BRANCH_SECONDS, _AFTER_SECONDS = 3.0, 1.0


class _Wanted(NamedTuple):
    """A model that Studio has loaded. `keeps_state` is set by a hot reload."""

    model: Any
    path: str
    keeps_state: bool


class _Left(NamedTuple):
    """Where a branch was made from."""

    good: tuple[Run, str]
    breakpoints: list[Any]
    event: BranchEvent


class Loader(plugin.SimPlugin):
    """A new model is on show, but still, while it compiles. If that fails, the last returns."""

    def __init__(self, factory: BatchFactory, breakpoints: Sequence[Any] = ()) -> None:
        self._factory, self._breakpoints = factory, list(breakpoints)
        self._left: list[_Left] = []
        self._branching: tuple[BranchEvent, concurrent.futures.Future[Run]] | None = None
        self._player: Player | None = None
        self._good: tuple[Run, str] | None = None
        self._wanted: _Wanted | None = None
        self._building: tuple[_Wanted, concurrent.futures.Future[Run]] | None = None
        self._plugins: list[Any] = []
        self._stepper: tuple[Stepper, str] | None = None
        self._started = self._own_model = False

    @messages.handler(priority=messages.Priority.LOWEST - 1)
    def _on_init(self, _: plugin.SimInitEvent) -> None:
        self.handle.dispatch(messages.LoadModelEvent(self._factory.path))
        self._started = True
        if self.handle.model is None:
            self._good = self._factory.first(), self._factory.path
            self._show_good()

    @messages.handler(priority=messages.Priority.INTERNAL + 1)
    def _on_load(self, event: messages.LoadModelEvent) -> bool:
        """Keeps Studio from loading the file that the first batch is already made of."""
        return not self._started or not event.path

    @messages.handler(priority=messages.Priority.CRITICAL + 2)
    def _on_model(self, event: messages.PostModelEvent) -> None:
        if self._own_model:
            assert self._good is not None
            self._install(*self._good)
            return
        self._register([])
        self._branching = None
        while self._left:
            self._good, self._breakpoints, _ = self._left.pop()
        self._wanted = _Wanted(event.model, event.path, self.handle._kept_state is not None)
        self.handle.send_to_viewer(NoticeEvent("Compiling the batch for this model.", math.inf))

    @messages.handler(priority=STEP_PRIORITY)
    def _on_step(self, _: messages.StepEvent) -> None:
        """Builds the latest model only, however many came while the last was compiling."""
        if self._branching is not None and self._branching[1].done():
            self._enter_branch(*self._branching)
        if self._wanted is None:
            return
        if self._building is None:
            model, path = copy.copy(self._wanted.model), self._wanted.path
            self._building = self._wanted, worker.start(lambda: self._factory.rebuilt(model, path))
        built, future = self._building
        if not future.done():
            time.sleep(_IDLE_SECONDS)
            return
        self._building, latest = None, built is self._wanted
        try:
            self._give_state(run := future.result(), built)
        except errors.Error as error:
            if latest:
                self._fall_back(error)
            return
        self._good = run, built.path
        if latest:
            self._wanted = None
            self.handle.send_to_viewer(NoticeEvent(""))
            self._install(run, built.path)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_status(self, event: messages.ReloadStatusEvent) -> None:
        if event.status is not messages.ReloadStatus.OK:
            what = "The model" if event.name == event.MODEL else event.name.rpartition(".")[2]
            self.handle.send_to_viewer(NoticeEvent(f"{what} has a fault. See the console."))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_branch(self, event: BranchEvent) -> None:
        if self._good is not None and self._branching is None:
            store = self._good[0].store
            self._branching = (
                event,
                worker.start(lambda: self._factory.branched(store, event.arguments)),
            )
            self.handle.send_to_viewer(NoticeEvent("Compiling the branch.", math.inf))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_back(self, _: BackEvent) -> None:
        if self._left:
            self._good, self._breakpoints, event = self._left.pop()
            self._branching = None
            self._show_good()
            assert self._player is not None
            self._player.seek(event.arguments["step"])
            self.handle.send_to_viewer(NoticeEvent(""))
            self.handle.send_to_viewer(JumpEvent(self._good[0].store, event.position))

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        for good in filter(None, [self._good, *(left.good for left in self._left)]):
            good[0].store.close()

    def _enter_branch(self, event: BranchEvent, future: concurrent.futures.Future[Run]) -> None:
        assert self._good is not None
        self._branching = None
        self.handle.send_to_viewer(NoticeEvent(""))
        try:
            run = future.result()
        except errors.Error as error:
            self.handle.send_to_viewer(BranchFailedEvent(str(error)))
            return
        self._left.append(_Left(self._good, self._breakpoints, event))
        self._good, self._breakpoints = (run, self._good[1]), []
        self._show_good()
        assert self._player is not None
        self._player.last = _horizon(run)
        self._player.play()
        self.handle.send_to_viewer(JumpEvent(run.store, 0))

    def _fall_back(self, error: errors.Error) -> None:
        if self._good is None:
            raise error
        self._wanted = None
        self._show_good()
        _LOG.error("%s\nThe model before it runs on.", error)
        failed = messages.ReloadStatus.FAILED
        status = messages.ReloadStatusEvent(messages.ReloadStatusEvent.MODEL, failed, str(error))
        self.handle.dispatch(status)
        self.handle.send_to_viewer(status)

    def _show_good(self) -> None:
        assert self._good is not None
        (run, path), handle = self._good, self.handle
        self._own_model = True
        # A copy, since Studio writes the user's edits into the model that it is given.
        model = copy.copy(run.store.origin.models.nominal)
        handle.set_model(model, path, watch=handle._watched if path == handle.model_path else ())
        self._own_model = False

    @memory.explained()
    def _give_state(self, run: Run, built: _Wanted) -> None:
        """Starts the envs where a hot reload found them, or where a scene has put its data."""
        handle, fresh = self.handle, mujoco.MjData(built.model)
        if run.batch is None or handle.model is not built.model:
            return
        given = {
            part: np.asarray(getattr(handle.data, part))
            for part in editor.STATE
            if not np.array_equal(getattr(handle.data, part), getattr(fresh, part))
        }
        envs = np.arange(len(run.store.env_ids))
        if given and built.keeps_state and self._good and self._good[0].batch:
            old = History(self._good[0].store)
            newest = {part: old.read(part, steps=old.steps[-1])[0] for part in (*given, "health")}
            envs = envs[newest["health"] & state.DIVERGED == 0]
            run.batch.amend(envs, {part: newest[part][envs] for part in given})
        elif given:
            run.batch.amend(envs, given)

    def _install(self, run: Run, path: str) -> None:
        player, handle = Player(*run), self.handle
        before = self._stepper[0] if self._stepper and self._stepper[1] == path else None
        self._stepper = Stepper(player, before), path
        breaker = (TrainerFollower if isinstance(run.store, ClipStore) else BreakpointPlugin)(
            player, self._breakpoints
        )
        left = self._left[0].good[0].store if self._left else None
        source, self._player = Source(player, handle, self._breakpoints, left), player
        plugins = [self._stepper[0], breaker, source, source.editor, Triggers(player)]
        plugins.append(OptionEditor(player, handle.model))
        if run.batch is not None and isinstance(run.batch.task.policy, CheckpointPolicy):
            plugins.append(CheckpointSwitcher(run.batch.task.policy))
        self._register(plugins)
        handle.batch = source

    def _register(self, plugins: list[Any]) -> None:
        """Puts a batch's plugins in the place of the last one's."""
        handle, registry = self.handle, self.handle._sim_plugins
        others = [each for each in registry.plugins if not any(each is p for p in self._plugins)]
        for each in plugins:
            each.handle = handle
        self._plugins, registry.plugins, handle.batch = plugins, [*plugins, *others], None
        registry.rebuild_handlers()


def _horizon(run: Run) -> int:
    """Returns where a branch pauses: a little after the original failed, while row 0 is held."""
    assert run.batch is not None and run.store.origin.parent is not None
    original = History(run.store.origin.parent.rows)
    fails = [
        (hit.step - original.steps[0]) * original.dt + _AFTER_SECONDS for hit in original.failures()
    ]
    seconds = [*fails, _BRANCH_SECONDS][0]
    steps = min(round(seconds / run.store.origin.dt), run.batch.store.capacity - 1)
    return min(steps, run.store.origin.parent.replayed or steps)

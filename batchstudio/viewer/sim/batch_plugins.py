"""The plugins that change a running batch: restarts, launchers, options and checkpoints."""

import concurrent.futures
import copy
import functools
import logging
import math
import pathlib
import time
from collections.abc import Callable
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.rl.policies.checkpoints import StoredPolicy
from batchstudio.steppers import launchers, options
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.player import STEP_PRIORITY, Player
from batchstudio.viewer import jobs
from batchstudio.viewer.events import (
    CheckpointEvent,
    CheckpointsSnapshot,
    LaunchEvent,
    NoticeEvent,
    RestartEvent,
)
from batchstudio.viewer.sim import editor

_LOG = logging.getLogger("batchstudio")

_CHECKPOINT_POLL_SECONDS = 1.0


class Triggers(plugin.SimPlugin):
    """Restarts envs and fires launchers.

    Both actions overwrite the newest row, so the history stays, and a rerun from that row repeats
    them.
    """

    def __init__(self, player: Player) -> None:
        self._player = player

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_restart(self, event: RestartEvent) -> None:
        if self._act(event.position, Batch.end_episodes) and self._player.paused:
            self._player.step_once()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_launch(self, event: LaunchEvent) -> None:
        self._act(event.position, lambda batch, envs: launchers.fire(batch, event.launchers, envs))

    def _act(self, position: int | None, act: Callable[[Batch, np.ndarray], None]) -> bool:
        batch, refusal = self._player.batch, editor.refusal(self._player)
        if batch is None or refusal:
            self.handle.send_to_viewer(NoticeEvent(refusal))
            return False
        envs = np.arange(len(batch.store.env_ids)) if position is None else np.array([position])
        act(batch, envs)
        return True


class _Compilation(NamedTuple):
    """Options that are being compiled. The future gives the function that applies them."""

    opt: mujoco.MjOption
    future: concurrent.futures.Future[Callable[[], None]]


class OptionEditor(plugin.SimPlugin):
    """Compiles the batch for edited options. Until that is done, it steps with the old ones."""

    def __init__(self, player: Player, model: mujoco.MjModel) -> None:
        self._player = player
        self._model = model
        self._pending: _Compilation | None = None
        self._refused: mujoco.MjOption | None = None
        self._unedited_fingerprint: object = None

    @property
    def _current_opt(self) -> mujoco.MjOption:
        return self._player.store.origin.models.nominal.opt

    @messages.handler(priority=STEP_PRIORITY + 2)
    def _on_step(self, _: messages.StepEvent) -> None:
        if self._pending is None:
            self._check_for_edit()
        # A plugin's edit is meant for this very step, so in lockstep we wait for the compile.
        if self._pending is not None and (self._player.lockstep or self._pending.future.done()):
            opt, future = self._pending
            self._pending = None
            try:
                apply = future.result()
                apply()
                self.handle.send_to_viewer(NoticeEvent(""))
            except errors.Error as error:
                self._refuse(opt, str(error))

    def _check_for_edit(self) -> None:
        fingerprint = options.fingerprint(self._model.opt)
        if fingerprint != self._unedited_fingerprint:
            edited = self._model.opt != self._current_opt
            self._unedited_fingerprint = None if edited else fingerprint
            if edited:
                self._begin(copy.copy(self._model.opt))

    def _begin(self, opt: mujoco.MjOption) -> None:
        batch = self._player.batch
        if self._refused is not None and opt == self._refused:
            self._model.opt = self._current_opt
        elif batch is None:
            self._refuse(opt, "This history is only played.")
        else:
            notice = f"Compiling for another {self._names(opt)}."
            self.handle.send_to_viewer(NoticeEvent(notice, math.inf))
            self._pending = _Compilation(opt, jobs.start(lambda: batch.prepare_options(opt)))

    def _refuse(self, opt: mujoco.MjOption, reason: str) -> None:
        text = f"{self._names(opt)} cannot be changed here. {reason}"
        _LOG.warning("%s", text)
        self.handle.send_to_viewer(NoticeEvent(text))
        self._refused = opt
        self._model.opt = self._current_opt

    def _names(self, opt: mujoco.MjOption) -> str:
        return ", ".join(f"opt.{name}" for name in options.changed(self._current_opt, opt))


class CheckpointSwitcher(plugin.SimPlugin):
    """Lists and loads checkpoints on a worker thread, since they may be on a slow disk."""

    def __init__(self, policy: StoredPolicy) -> None:
        self._policy = policy
        self._wanted = None if policy.newest_wanted else policy.path
        self._pending: concurrent.futures.Future[CheckpointsSnapshot] | None = None
        self._due = 0.0
        self._failed_version: object = None
        self._failure = ""

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_choice(self, event: CheckpointEvent) -> None:
        self._wanted, self._due = event.path, 0.0

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_pre_step(self, _: messages.PreStepEvent) -> None:
        if self._pending is not None and self._pending.done():
            self.handle.send_to_viewer(self._pending.result())
            self._pending = None
        if self._pending is None and time.monotonic() >= self._due:
            self._pending = jobs.start(functools.partial(self._refresh, self._wanted))
            self._due = time.monotonic() + _CHECKPOINT_POLL_SECONDS

    def _refresh(self, wanted: pathlib.Path | None) -> CheckpointsSnapshot:
        """Lists the checkpoints, and loads `wanted`, or the newest if that is None.

        A checkpoint that fails to load is tried again when its size changes, since it may be a copy
        that is not yet complete.
        """
        policy, problem = self._policy, ""
        offered = tuple(policy.offered())
        target = wanted or (offered[-1] if offered else policy.path)
        if target != policy.path:
            try:
                version = target, sum(file.stat().st_size for file in (target, *target.rglob("*")))
            except OSError:
                version = object()  # It equals no earlier version, so the load is tried.
            try:
                if version == self._failed_version:
                    problem = self._failure
                else:
                    policy.load(target)
            except errors.Error as error:
                problem = str(error)
                self._failed_version, self._failure = version, problem
        return CheckpointsSnapshot(offered, policy.path, wanted is None, problem or policy.problem)

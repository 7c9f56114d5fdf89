"""Applies edits of `model.opt` to the whole batch, or undoes them and says why."""

import concurrent.futures
import copy
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import mujoco
from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.steppers import options
from batchstudio.steppers.player import Player
from batchstudio.steppers.plugin import STEP_PRIORITY
from batchstudio.viewer import jobs
from batchstudio.viewer.events import NoticeEvent

_LOG = logging.getLogger("batchstudio")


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

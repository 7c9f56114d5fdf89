"""Takes edits of `model.opt` to the whole batch, or undoes them and says why."""

import concurrent.futures
import copy
import logging
import math
from collections.abc import Callable
from typing import Any

from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.steppers import options
from batchstudio.steppers.player import Player
from batchstudio.steppers.plugin import STEP_PRIORITY
from batchstudio.viewer.events import NoticeEvent
from batchstudio.viewer.sim import worker

_LOG = logging.getLogger("batchstudio")


class OptionEditor(plugin.SimPlugin):
    """The batch steps on with the old options while it compiles for the new."""

    def __init__(self, player: Player, model: Any) -> None:
        self._player = player
        self._model = model
        self._pending: tuple[Any, concurrent.futures.Future[Callable[[], None]]] | None = None
        self._refused: Any = None
        self._settled: object = None

    @property
    def _in_force(self) -> Any:
        return self._player.store.origin.models.nominal.opt

    @messages.handler(priority=STEP_PRIORITY + 2)
    def _on_step(self, _: messages.StepEvent) -> None:
        if self._pending is None and (now := options.fingerprint(self._model.opt)) != self._settled:
            edited = self._model.opt != self._in_force
            self._settled = None if edited else now
            if edited:
                self._begin(copy.copy(self._model.opt))
        # A plugin's edit is meant for this very step, so that one is waited for.
        if self._pending is not None and (self._player.lockstep or self._pending[1].done()):
            (opt, future), self._pending = self._pending, None
            try:
                future.result()()
                self.handle.send_to_viewer(NoticeEvent(""))
            except errors.Error as error:
                self._refuse(opt, str(error))

    def _begin(self, opt: Any) -> None:
        batch = self._player.batch
        if self._refused is not None and opt == self._refused:
            self._model.opt = self._in_force
        elif batch is None:
            self._refuse(opt, "This history is only played.")
        else:
            notice = f"Compiling for another {self._names(opt)}."
            self.handle.send_to_viewer(NoticeEvent(notice, math.inf))
            self._pending = opt, worker.start(lambda: batch.prepare_options(opt))

    def _refuse(self, opt: Any, reason: str) -> None:
        text = f"{self._names(opt)} cannot be changed here. {reason}"
        _LOG.warning("%s", text)
        self.handle.send_to_viewer(NoticeEvent(text))
        self._refused, self._model.opt = opt, self._in_force

    def _names(self, opt: Any) -> str:
        return ", ".join(f"opt.{name}" for name in options.changed(self._in_force, opt))

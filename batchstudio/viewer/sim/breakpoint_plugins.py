"""The sim thread's side of breakpoints, and of following a trainer."""

import logging
from collections.abc import Sequence

import numpy as np
from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.history.store import Store
from batchstudio.link.trainer_controls import Mode, TrainerControls
from batchstudio.steppers import breakpoints
from batchstudio.steppers.breakpoints import Breakpoint
from batchstudio.steppers.player import Player
from batchstudio.steppers.plugin import STEP_PRIORITY
from batchstudio.viewer.batch_factory import Playable
from batchstudio.viewer.events import BreakpointsEvent, JumpEvent, NoticeEvent

_LOG = logging.getLogger("batchstudio")
_NOTICE_SECONDS = 10.0


def check(playable: Playable, given: Sequence[Breakpoint]) -> None:
    """Refuses breakpoints that cannot be set on a source."""
    for each in given:
        breakpoints.checked(playable.store, each, for_trainer=playable.trainer is not None)
    if given and playable.batch is not None:
        # The constructor raises if the ring is too short for a breakpoint.
        breakpoints.BreakpointRunner(playable.batch, [])
    elif given and playable.trainer is None:
        raise errors.Error("A breakpoint needs a running simulation or trainer. This is neither.")
    elif not all(isinstance(each, str) for each in given):
        raise errors.Error(
            "A trainer's breakpoint cannot be a function. Give the condition as text."
        )


class BreakpointPlugin(plugin.SimPlugin):
    """Sets the breakpoints on a batch, and shows the env that has met one."""

    def __init__(self, player: Player, given: list[Breakpoint]) -> None:
        """Edits `given` in place, so the breakpoints are kept when this batch is shown again."""
        self._player, self._given = player, given
        self._set()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_breakpoints(self, event: BreakpointsEvent) -> None:
        self._given[:] = event.breakpoints
        self._set()

    @messages.handler(priority=STEP_PRIORITY - 1)
    def _on_step(self, _: messages.StepEvent) -> None:
        if stop := self._player.stop:
            self._player.stop = None
            self._show(self._player.store, stop.position, stop.step, self._given[stop.which])

    def _set(self) -> None:
        batch = self._player.batch
        try:
            self._player.breakpoint_runner = (
                breakpoints.BreakpointRunner(batch, self._given) if batch and self._given else None
            )
        except errors.Error as error:
            # A model that has been loaded since may lack the channel.
            _LOG.warning("The breakpoints are off. %s", error)
            self._player.breakpoint_runner = None

    def _show(self, store: Store, position: int, step: int, which: Breakpoint) -> None:
        text = f"Env {store.env_ids[position]} met {breakpoints.describe(which)} at step {step:,}."
        self.handle.send_to_viewer(JumpEvent(store, position))
        self.handle.send_to_viewer(NoticeEvent(text, _NOTICE_SECONDS))


class TrainerFollower(BreakpointPlugin):
    """Plays a trainer's clips one after another. The trainer itself tests the breakpoints."""

    def __init__(self, player: Player, given: list[Breakpoint], trainer: TrainerControls) -> None:
        self._trainer = trainer
        self._was_paused = trainer.paused
        self._last_mode = trainer.mode
        super().__init__(player, given)
        player.cursor = player.store.steps[0]

    @messages.handler(priority=STEP_PRIORITY - 1)
    def _on_step(self, _: messages.StepEvent) -> None:
        player, trainer, store = self._player, self._trainer, self._player.store
        mode, paused, hit = trainer.mode, trainer.paused, trainer.hit
        if paused and not self._was_paused:
            if hit:
                env, step = hit
                player.seek(step)
                position = int(np.searchsorted(store.env_ids, env))
                self._show(store, position, step, trainer.condition or "a breakpoint")
            else:
                player.seek(store.steps[-1])
        if mode != self._last_mode and mode is Mode.LIVE:
            player.play()
        if mode != self._last_mode and mode is Mode.GONE:
            text = "The trainer has ended or died. Its last clip can be scrubbed and saved."
            _LOG.warning(text)
            self.handle.send_to_viewer(NoticeEvent(text, _NOTICE_SECONDS))
        if trainer.notices and trainer.is_seen:
            self.handle.send_to_viewer(NoticeEvent(trainer.notices.pop(), _NOTICE_SECONDS))
        self._was_paused, self._last_mode = paused, mode
        trainer.playing = not player.paused
        if mode is Mode.LIVE and not player.paused and player.cursor >= store.steps[-1]:
            trainer.fetch_next()

    def _set(self) -> None:
        # All are text, since `check` refuses a function for a trainer.
        self._trainer.condition = " or ".join(map(str, self._given)) or None

"""The sim thread's side of breakpoints, and of following a trainer."""

import contextlib
import logging
from collections.abc import Sequence

import numpy as np
from mujoco.studio import messages, plugin

from batchstudio import errors
from batchstudio.history import search
from batchstudio.link.trainer_controls import Mode, TrainerControls
from batchstudio.steppers import breakpoints
from batchstudio.steppers.breakpoints import Breakpoint, Stop
from batchstudio.steppers.player import STEP_PRIORITY, Player
from batchstudio.viewer.batch_factory import Playable
from batchstudio.viewer.events import BreakpointsEvent, JumpEvent, NoticeEvent

_LOG = logging.getLogger("batchstudio")
_NOTICE_SECONDS = 10.0
_MAX_NAMED_ENVS = 8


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
            self._show(stop, self._given)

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

    def _show(self, stop: Stop, given: Sequence[Breakpoint]) -> None:
        store = self._player.store
        sentences = [
            f"{_listed(store.env_ids[positions])} met {breakpoints.describe(given[which])} at "
            f"step {stop.step:,}."
            for which, positions in stop.met.items()
        ]
        self.handle.send_to_viewer(JumpEvent(store, stop.position))
        self.handle.send_to_viewer(NoticeEvent(" ".join(sentences), _NOTICE_SECONDS))


class TrainerFollower(BreakpointPlugin):
    """Plays a trainer's clips one after another. The trainer itself tests the breakpoints."""

    def __init__(self, player: Player, given: list[Breakpoint], trainer: TrainerControls) -> None:
        self._trainer = trainer
        self._was_paused = trainer.paused
        self._last_mode, self._last_waiting_hit = trainer.mode, trainer.waiting_hit
        super().__init__(player, given)
        self._last_cursor = player.cursor = player.store.steps[0]
        if trainer.live:
            # The window may come from a run's clip that was paused.
            player.play()

    @messages.handler(priority=STEP_PRIORITY - 1)
    def _on_step(self, _: messages.StepEvent) -> None:
        player, trainer, store = self._player, self._trainer, self._player.store
        mode, paused, hit = trainer.mode, trainer.paused, trainer.hit
        is_new_pause = paused and not self._was_paused
        if is_new_pause and hit:
            self._show_hit(*hit)
        elif is_new_pause:
            player.seek(store.steps[-1])
        elif not (trainer.live or player.paused):
            played = range(max(self._last_cursor + 1, store.steps.start), player.cursor + 1)
            if found := self._first_to_meet(played):
                self._stop_at(*found)
        if (waiting := trainer.waiting_hit) and waiting != self._last_waiting_hit:
            text = (
                f"Env {waiting[0]} met a breakpoint at step {waiting[1]:,}, and training waits. "
                "Press Pause training to see it in place of the held clip."
            )
            self.handle.send_to_viewer(NoticeEvent(text, _NOTICE_SECONDS))
        self._last_cursor, self._last_waiting_hit = player.cursor, waiting
        if mode != self._last_mode and mode is Mode.LIVE:
            player.play()
        elif mode is Mode.LIVE and player.paused:
            # Otherwise the next press of Play would replace the clip that was paused.
            trainer.keep_clip()
            mode = Mode.HOLD
        if mode != self._last_mode and mode is Mode.GONE:
            text = "The trainer has ended or died. Its last clip can be scrubbed and saved."
            _LOG.warning(text)
            self.handle.send_to_viewer(NoticeEvent(text, _NOTICE_SECONDS))
        if trainer.notices and trainer.is_seen:
            self.handle.send_to_viewer(NoticeEvent(trainer.notices.pop(), _NOTICE_SECONDS))
        self._was_paused, self._last_mode = paused, mode
        if mode is Mode.LIVE and player.cursor >= store.steps[-1]:
            trainer.fetch_next()

    def _show_hit(self, env: int, step: int) -> None:
        # The trainer names only the first env.
        _, others = self._first_to_meet(range(step, step + 1)) or (step, [])
        first = int(np.searchsorted(self._player.store.env_ids, env))
        self._stop_at(step, sorted({first, *others}))

    def _first_to_meet(self, steps: range) -> tuple[int, list[int]] | None:
        trainer, store = self._trainer, self._player.store
        # The trainer may have gone on by now.
        with contextlib.suppress(errors.Error):
            if steps and trainer.condition is not None:
                return search.first_to_meet(store, trainer.condition, steps, trainer.readable)
        return None

    def _stop_at(self, step: int, positions: list[int]) -> None:
        self._player.seek(step)
        self._show(Stop(step, {0: positions}), [self._trainer.condition or "a breakpoint"])

    def _set(self) -> None:
        # All are text, since `check` refuses a function for a trainer.
        self._trainer.condition = " or ".join(map(str, self._given)) or None


def _listed(envs: np.ndarray) -> str:
    """Returns a sentence's subject, such as `Env 3` or `Envs 3, 7 and 12`."""
    names = [str(env) for env in envs[:_MAX_NAMED_ENVS]]
    if len(envs) > _MAX_NAMED_ENVS:
        names.append(f"{len(envs) - _MAX_NAMED_ENVS:,} more")
    *others, last = names
    return f"Envs {', '.join(others)} and {last}" if others else f"Env {last}"

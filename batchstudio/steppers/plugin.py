"""The StepEvent plugin: takes the place of Studio's `StepControl` and `SimHistory` for a batch."""

import dataclasses
import time
import warnings

import numpy as np
from mujoco.studio import messages, plugin, sim, sim_history

from batchstudio.steppers.overrides import Noise
from batchstudio.steppers.player import Player
from batchstudio.steppers.task import why_actions_are_lost

# Studio's loop never sleeps by itself, and would starve the viewer's thread of the GIL.
_YIELD_SECONDS = 0.005
# In lockstep, the plugin waits up to this long for a step to be due, so that each event has one.
_MAX_WAIT_SECONDS = 0.25
_PAUSED, _PLAYING = sim.PauseState.NORMAL_PAUSED, sim.PauseState.UNPAUSED

STEP_PRIORITY = messages.Priority.INTERNAL + 1
"""When the batch steps within a `StepEvent`: after any plugin that might consume it."""


@dataclasses.dataclass(frozen=True)
class SeekEvent(messages.Event):
    """Pauses on a step."""

    step: int


@dataclasses.dataclass(frozen=True)
class StepBackEvent(messages.Event):
    """Pauses on the row before the cursor."""


@dataclasses.dataclass(frozen=True)
class SpeedEvent(messages.Event):
    """Sets the speed, as a factor of real time. Studio's own message cannot go above 1."""

    speed: float


@dataclasses.dataclass(frozen=True)
class ResumeHereEvent(messages.Event):
    """Drops the rows after the cursor, and continues stepping from there."""


class Stepper(plugin.SimPlugin):
    """Drives a `Player` from Studio's messages, and keeps Studio's own controls in sync with it."""

    def __init__(self, player: Player, before: "Stepper | None" = None) -> None:
        """Takes over the pause, speed and noise of the stepper `before`, if one is given."""
        self.player = player
        self.controls = before.controls if before else messages.StepControlSnapshot()
        self._reported = False
        self._single_steps = 0
        self._scrubber: sim_history.SimHistorySnapshot | None = None
        if before:
            player.paused, player.speed = before.player.paused, before.player.speed

    @messages.handler(priority=STEP_PRIORITY)
    def _on_step(self, _: messages.StepEvent) -> None:
        player, controls = self.player, self.controls
        if player.batch is not None:
            dt = player.store.origin.dt
            player.batch.noise = Noise.of(controls.noise_scale, controls.noise_rate, dt)
        paced = player.lockstep and not player.paused
        time.sleep(min(player.seconds_to_step, _MAX_WAIT_SECONDS) if paced else _YIELD_SECONDS)
        if self._single_steps:
            self._single_steps -= 1
            player.step_once()
        player.tick()
        self._report()

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_controls(self, controls: messages.StepControlSnapshot) -> bool:
        # Each message carries every setting, so a pause would otherwise undo a speed above 1.
        if not np.isclose(controls.speed, self.controls.speed):
            self.player.speed = controls.speed / 100
        if controls.pause_state != self.controls.pause_state:
            self._set_pause(controls.pause_state)
        if controls.noise_scale and not self.controls.noise_scale:
            self._warn_of_lost_noise()
        self.controls = controls
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_pause(self, event: messages.RequestPauseEvent) -> bool:
        self._set_pause(event.pause_state)
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_single_step(self, _: messages.SingleStepEvent) -> bool:
        # The step is taken in the next `StepEvent`, so that controllers can set their inputs first.
        self._single_steps += 1
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_scrub(self, scrubber: sim_history.SimHistorySnapshot) -> bool:
        self.player.seek(self.player.store.steps[-1] + scrubber.index)
        self._scrubber = None
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_seek(self, event: SeekEvent) -> None:
        self.player.seek(event.step)

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_step_back(self, _: StepBackEvent) -> None:
        self.player.seek(self.player.cursor - 1)

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_speed(self, event: SpeedEvent) -> None:
        self.player.speed = event.speed

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_resume_here(self, _: ResumeHereEvent) -> None:
        self.player.resume_here()

    @messages.handler(priority=messages.Priority.CRITICAL + 1)
    def _on_reset(self, _: messages.ResetEvent) -> None:
        self.player.reset()
        # Studio's app forgets the scrubber's size on a reset.
        self._scrubber = None

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        # The simulation outlives the window.
        if self.player.batch is not None:
            self.player.batch.noise = Noise()

    def _warn_of_lost_noise(self) -> None:
        cause = "these rows are only played back. Branch from one to simulate it."
        if (batch := self.player.batch) is not None:
            cause = why_actions_are_lost(batch.task.env, batch.task.bare)
        if cause:
            warnings.warn(f"The control noise has no effect, because {cause}", stacklevel=1)

    def _set_pause(self, state: sim.PauseState) -> None:
        if state == _PLAYING:
            self.player.play()
        else:
            self.player.pause()

    def _report(self) -> None:
        """Sends the player's state to Studio's controls and scrubber, if it has changed."""
        player = self.player
        controls = dataclasses.replace(
            self.controls,
            pause_state=_PAUSED if player.paused else _PLAYING,
            speed=min(max(100 * player.speed, 0.1), 100.0),
        )
        if controls != self.controls or not self._reported:
            self.controls, self._reported = controls, True
            self.handle.send_to_viewer(controls)

        steps, dt = player.store.steps, player.store.origin.dt
        scrubber = sim_history.SimHistorySnapshot(
            size=len(steps),
            index=player.cursor - steps[-1],
            head_time=steps[-1] * dt,
            tail_time=steps[0] * dt,
        )
        if scrubber != self._scrubber:
            self._scrubber = scrubber
            self.handle.send_to_viewer(scrubber)

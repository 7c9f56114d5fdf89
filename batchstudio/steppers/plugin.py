"""The StepEvent plugin: takes the place of Studio's `StepControl` and `SimHistory` for a batch."""

import dataclasses
import time

import numpy as np
from mujoco.studio import messages, plugin, sim, sim_history

from batchstudio.steppers.player import Player

# Studio's loop never sleeps by itself, and would starve the viewer's thread of the GIL.
_YIELD_SECONDS = 0.002
_PAUSED, _PLAYING = sim.PauseState.NORMAL_PAUSED, sim.PauseState.UNPAUSED


@dataclasses.dataclass(frozen=True)
class SeekEvent(messages.Event):
    """Pauses on a step."""

    step: int


@dataclasses.dataclass(frozen=True)
class StepBackEvent(messages.Event):
    """Pauses on the row before the cursor."""


@dataclasses.dataclass(frozen=True)
class SpeedEvent(messages.Event):
    """Sets the speed, as a factor of real time. Studio's own message stops at 1."""

    speed: float


@dataclasses.dataclass(frozen=True)
class ResumeHereEvent(messages.Event):
    """Drops the rows after the cursor, and steps on."""


@dataclasses.dataclass(frozen=True, eq=False)
class PushSnapshot(messages.Snapshot):
    """`[nbody, 6]` forces and torques on one env from now on, or None to let go."""

    env: int
    xfrc: np.ndarray | None


class Stepper(plugin.SimPlugin):
    """Drives a `Player` from Studio's messages, and keeps Studio's own controls in step with it."""

    def __init__(self, player: Player) -> None:
        self._player = player
        self._controls = messages.StepControlSnapshot()
        self._scrubber: sim_history.SimHistorySnapshot | None = None

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_step(self, _: messages.StepEvent) -> None:
        self._player.tick()
        self._report()
        time.sleep(_YIELD_SECONDS)

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_controls(self, controls: messages.StepControlSnapshot) -> bool:
        # Each message carries every setting, so a pause would otherwise undo a speed above 1.
        if not np.isclose(controls.speed, self._controls.speed):
            self._player.speed = controls.speed / 100
        if controls.pause_state != self._controls.pause_state:
            self._set_pause(controls.pause_state)
        self._controls = controls
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_pause(self, event: messages.RequestPauseEvent) -> bool:
        self._set_pause(event.pause_state)
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_single_step(self, _: messages.SingleStepEvent) -> bool:
        self._player.step_once()
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_scrub(self, scrubber: sim_history.SimHistorySnapshot) -> bool:
        self._player.seek(self._player.store.steps[-1] + scrubber.index)
        self._scrubber = None
        return True

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_seek(self, event: SeekEvent) -> None:
        self._player.seek(event.step)

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_step_back(self, _: StepBackEvent) -> None:
        self._player.seek(self._player.cursor - 1)

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_speed(self, event: SpeedEvent) -> None:
        self._player.speed = event.speed

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_resume_here(self, _: ResumeHereEvent) -> None:
        self._player.resume_here()

    @messages.handler(priority=messages.Priority.CRITICAL + 1)
    def _on_reset(self, _: messages.ResetEvent) -> None:
        self._player.reset()
        # Studio's app forgets the scrubber's size on a reset.
        self._scrubber = None

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_push(self, push: PushSnapshot) -> None:
        batch = self._player.batch
        if batch is not None and push.xfrc is not None:
            batch.push(push.env, push.xfrc)
        elif batch is not None:
            batch.release()

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        # The simulation outlives the window, which may be closed in the middle of a push.
        self._on_push(PushSnapshot(0, None))

    def _set_pause(self, state: sim.PauseState) -> None:
        if state == _PLAYING:
            self._player.play()
        else:
            self._player.pause()

    def _report(self) -> None:
        player = self._player
        controls = dataclasses.replace(
            self._controls,
            pause_state=_PAUSED if player.paused else _PLAYING,
            speed=min(max(100 * player.speed, 0.1), 100.0),
        )
        if controls != self._controls:
            self._controls = controls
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

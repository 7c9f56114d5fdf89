"""Plays a history at the pace of the wall clock, and steps the batch to keep up.

`Stepper` drives the `Player` from Studio's messages, in place of `StepControl` and `SimHistory`.
"""

import collections
import dataclasses
import math
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mujoco.studio import messages, plugin, sim, sim_history

from batchstudio.history.store import Request, Store
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.breakpoints import BreakpointRunner, Stop
from batchstudio.steppers.task import why_actions_are_lost
from batchstudio.steppers.transition import Noise

# A queued chunk of steps cannot be cancelled, so a pause or a push may take effect this late.
_CHUNK_SECONDS = 0.03
# Work is queued only at a tick, so a chunk must outlast several ticks, however slow they are.
_CHUNK_TICKS = 5
_MAX_AHEAD_SECONDS = 0.15
# The device idles for a millisecond between chunks, so at full speed they are longer.
_FULL_SPEED_STRETCH = 1.7
# With chunks shorter than this, the CPU would spend its time on dispatching them.
_DISPATCH_SECONDS = 0.008
# The player catches up on at most this much lost time, so that it does not race after a stall.
_BACKLOG_SECONDS = 0.25
# `steps_per_second` is averaged over this time.
_RATE_SECONDS = 1.5
_MAX_QUEUED_SINGLE_STEPS = 8

# Studio's loop never sleeps by itself, and would starve the viewer's thread of the GIL.
_YIELD_SECONDS = 0.005
# While it plays, a pass with no step due has nothing to do. It waits for one, but only this long.
_PLAYING_SECONDS = 0.03
# Once it has stood still for a while, one pass for each frame of the window is enough.
_IDLE_SECONDS, _IDLE_AFTER_SECONDS = 1 / 60, 0.5
# In lockstep, the plugin waits up to this long for a step to be due, so that each event has one.
_MAX_WAIT_SECONDS = 0.25
_PAUSED, _PLAYING = sim.PauseState.NORMAL_PAUSED, sim.PauseState.UNPAUSED

STEP_PRIORITY = messages.Priority.INTERNAL + 1
"""When the batch steps within a `StepEvent`: after any plugin that might consume it."""


class _QueuedSteps(NamedTuple):
    done: Request
    steps: int
    queued_at: float


class _Progress(NamedTuple):
    """A number of steps that the device had newly finished at some time."""

    at: float
    steps: int


class Player:
    """Plays, pauses and scrubs. No call waits for the device.

    Attributes:
        cursor: The step to show.
        paused: Whether the cursor stands still.
        speed: Simulated seconds per second. Infinity is as fast as the device can step.
        lockstep: Whether a tick moves by one step at most, for code that must see every one.
        breakpoint_runner: What tests the breakpoints, if there are any.
        stop: The row at which a breakpoint has just paused it. The code that reports it clears it.
        pause_at: A step at which to pause, if any. It is cleared when the cursor reaches it.
    """

    def __init__(
        self, store: Store, batch: Batch | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Plays `store`. If `batch` is given, it is stepped once the cursor is at the end."""
        self.store = store
        self.batch = batch
        self.cursor = store.steps[0] if store.fixed else store.steps[-1]
        self.paused = False
        self.speed = 1.0
        self.lockstep = False
        self.breakpoint_runner: BreakpointRunner | None = None
        self.stop: Stop | None = None
        self.pause_at: int | None = None
        self._clock = clock
        self._ticked_at: float | None = None
        self._tick_seconds: collections.deque[float] = collections.deque(maxlen=9)
        self._steps_due = 0.0
        self._chunks: collections.deque[_QueuedSteps] = collections.deque()
        self._queued_at = self._finished_at = -math.inf
        self._step_seconds = math.inf
        self._finished: collections.deque[_Progress] = collections.deque()

    @property
    def steps_per_second(self) -> float:
        """How fast the device has been stepping recently, or 0 while it is not stepping."""
        if len(self._finished) < 2 or self.paused or self.cursor < self.store.steps[-1]:
            return 0.0
        oldest, newest = self._finished[0], self._finished[-1]
        steps = sum(progress.steps for progress in self._finished) - oldest.steps
        return steps / max(newest.at - oldest.at, 1e-9)

    @property
    def seconds_to_step(self) -> float:
        """How long it is until a step is due, if the player is playing."""
        since = 0.0 if self._ticked_at is None else self._clock() - self._ticked_at
        return max((1 - self._steps_due) * self.store.origin.dt / self.speed - since, 0.0)

    def tick(self) -> None:
        """Moves the cursor, and queues the steps that have become due since the last tick."""
        now = self._clock()
        elapsed = 0.0 if self._ticked_at is None else now - self._ticked_at
        self._ticked_at = now
        self._tick_seconds.append(elapsed)
        self._collect(now)
        if self.breakpoint_runner is not None and (stop := self.breakpoint_runner.stop()):
            self.stop = stop
            self.seek(stop.step)
        if self.pause_at is not None and self.cursor >= self.pause_at:
            self.pause_at = None
            self.pause()
        self.store.refresh()
        steps = self.store.steps
        self.cursor = _clamped(self.cursor, steps)
        if self.paused:
            return

        # The device does not limit how fast rows in the history replay, so "max" means 8x there.
        replaying = self.cursor < steps[-1]
        per_second = min(self.speed, 8.0 if replaying else 1e9) / self.store.origin.dt
        self._steps_due = min(
            self._steps_due + elapsed * per_second, 1 + _BACKLOG_SECONDS * per_second
        )
        count = int(min(self._steps_due + 1e-9, 1 if self.lockstep else math.inf))
        if replaying:
            count = self._replay(min(count, steps[-1] - self.cursor))
        elif self.batch is None:
            count = 0
            self._steps_due = 0.0
            self.paused = self.store.fixed
        else:
            room = 1 if self.lockstep else self._room(now)
            count = self._queue(self.batch, min(count, room), now)
        self.cursor += count
        self._steps_due -= count

    def play(self) -> None:
        """Plays from the cursor. At the end of a fixed history, it plays from the start."""
        if self.store.fixed and self.cursor == self.store.steps[-1]:
            self.cursor = self.store.steps[0]
        self.paused = False

    def pause(self) -> None:
        self.paused = True
        self._steps_due = 0.0
        self._finished.clear()

    def seek(self, step: int) -> None:
        """Pauses on the step in the history that is nearest to `step`. No row is dropped."""
        self.pause()
        if self.breakpoint_runner is not None:
            self.breakpoint_runner.forget_replayed()
        self.cursor = _clamped(step, self.store.steps)

    def step_once(self) -> None:
        """Pauses on the next row, and computes it if it is new."""
        if self.batch is not None and self.cursor >= self.store.steps[-1]:
            # A key that is held down must not queue more than a slow device can do.
            count = 1 if len(self._chunks) < _MAX_QUEUED_SINGLE_STEPS else 0
            self._queue(self.batch, count, self._clock())
        self.seek(self.cursor + 1)

    def resume_here(self) -> None:
        """Drops the rows after the cursor, and continues stepping from there."""
        if self.batch is not None:
            self._drop_breakpoint_tests()
            self.batch.rewind(_clamped(self.cursor, self.store.steps))
        self.play()

    def reset(self) -> None:
        """Resets the batch, if there is one, and moves the cursor to the start of the history."""
        if self.batch is not None:
            self._drop_breakpoint_tests()
            self.batch.reset()
        self.cursor = self.store.steps[0]
        self._steps_due = 0.0

    def _drop_breakpoint_tests(self) -> None:
        if self.breakpoint_runner is not None:
            self.breakpoint_runner.forget()

    def _replay(self, count: int) -> int:
        """Has the next rows tested for breakpoints, and returns how many of them may be played."""
        if self.breakpoint_runner is not None:
            count = max(min(count, self.breakpoint_runner.room), 0)
            if count:
                self.breakpoint_runner.replay(range(self.cursor + 1, self.cursor + 1 + count))
        return count

    def _room(self, now: float) -> int:
        """Returns how many steps may be queued now."""
        if len(self._chunks) > 1 or now - self._queued_at < _DISPATCH_SECONDS:
            return 0
        tick = statistics.median(self._tick_seconds)
        seconds = max(_CHUNK_SECONDS, tick + min(_CHUNK_TICKS * tick, _MAX_AHEAD_SECONDS))
        if math.isinf(self.speed):
            seconds *= _FULL_SPEED_STRETCH
        for chunk in self._chunks:
            # The next chunk follows shortly before this one should end.
            ends_at = max(chunk.queued_at, self._finished_at) + chunk.steps * self._step_seconds
            if ends_at > now + seconds / 2:
                return 0
        return max(int(seconds / self._step_seconds), 1)

    def _queue(self, batch: Batch, count: int, now: float) -> int:
        """Queues at most `count` steps, and returns how many it has queued."""
        if self.breakpoint_runner:
            count = min(count, self.breakpoint_runner.room)
        if self.pause_at is not None:
            count = max(min(count, self.pause_at - self.cursor), 0)
        if count:
            stepper = self.breakpoint_runner or batch
            self._chunks.append(_QueuedSteps(stepper.step(count), count, now))
            self._queued_at = now
        return count

    def _collect(self, now: float) -> None:
        """Notes the chunks that the device has finished, and how long a step takes it."""
        count = 0
        began = math.inf
        while self._chunks and self._chunks[0].done.ready():
            chunk = self._chunks.popleft()
            count += chunk.steps
            began = min(began, chunk.queued_at)
        if count:
            self._step_seconds = max(now - max(began, self._finished_at), 1e-3) / count
            self._finished_at = now
            self._finished.append(_Progress(now, count))
        while len(self._finished) > 2 and self._finished[1].at < now - _RATE_SECONDS:
            self._finished.popleft()


def _clamped(step: int, steps: range) -> int:
    return min(max(step, steps[0]), steps[-1])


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
        self._last_cursor, self._moved_at = player.cursor, time.monotonic()
        self._scrubber: sim_history.SimHistorySnapshot | None = None
        if before:
            player.paused, player.speed = before.player.paused, before.player.speed

    @messages.handler(priority=STEP_PRIORITY)
    def _on_step(self, _: messages.StepEvent) -> None:
        player, controls = self.player, self.controls
        if player.batch is not None:
            dt = player.store.origin.dt
            player.batch.noise = Noise.of(controls.noise_scale, controls.noise_rate, dt)
        time.sleep(self._seconds_to_wait())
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

    def _seconds_to_wait(self) -> float:
        player, now = self.player, time.monotonic()
        if not player.paused or self._single_steps or player.cursor != self._last_cursor:
            self._last_cursor, self._moved_at = player.cursor, now
        if player.lockstep and not player.paused:
            return min(player.seconds_to_step, _MAX_WAIT_SECONDS)
        if not player.paused:
            return min(max(player.seconds_to_step, _YIELD_SECONDS), _PLAYING_SECONDS)
        return _IDLE_SECONDS if now - self._moved_at > _IDLE_AFTER_SECONDS else _YIELD_SECONDS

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

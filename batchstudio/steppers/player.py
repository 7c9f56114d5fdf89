"""Moves a cursor along a history at the pace of the wall clock, and steps the batch to keep up."""

import collections
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from batchstudio.history.store import Request, Store
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.breakpoints import BreakpointRunner, Stop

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


class _Chunk(NamedTuple):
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
        self._chunks: collections.deque[_Chunk] = collections.deque()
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
            self._chunks.append(_Chunk(stepper.step(count), count, now))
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

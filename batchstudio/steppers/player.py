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

# A queued chunk cannot be called back, so this is how late a pause or a push may come.
_CHUNK_SECONDS = 0.03
# Work is queued only at a tick, so a chunk must outlast several ticks, however slow they are.
_CHUNK_TICKS, _MAX_AHEAD_SECONDS = 5, 0.15
# The device idles for a millisecond between chunks, so at full speed they are longer.
_FULL_SPEED_STRETCH = 1.7
# Smaller chunks than this would spend the host on dispatching.
_DISPATCH_SECONDS = 0.008
# Time lost beyond this is let go, so that a stall is not followed by a sprint.
_BACKLOG_SECONDS = 0.25
_RATE_SECONDS = 1.5


class _Chunk(NamedTuple):
    done: Request
    steps: int
    queued_at: float


class Player:
    """Plays, pauses and scrubs. No call waits for the device.

    Attributes:
        cursor: The step to show.
        paused: Whether the cursor stands still.
        speed: Simulated seconds per second. Infinity is as fast as the device can step.
        lockstep: Whether a tick moves by one step at most, for code that must see every one.
        breakpoint_runner: What tests the breakpoints, if there are any.
        stop: The row at which one has just paused it. Whoever tells the user clears this.
        last: A step at which it is to pause once, if any.
    """

    def __init__(
        self, store: Store, batch: Batch | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Plays `store`. Where `batch` is given, it is stepped once the cursor is at the end."""
        self.store = store
        self.batch = batch
        self.cursor = store.steps[0] if store.fixed else store.steps[-1]
        self.paused = False
        self.speed = 1.0
        self.lockstep = False
        self.breakpoint_runner: BreakpointRunner | None = None
        self.stop: Stop | None = None
        self.last: int | None = None
        self._clock = clock
        self._ticked_at: float | None = None
        self._tick_seconds: collections.deque[float] = collections.deque(maxlen=9)
        self._due = 0.0
        self._chunks: collections.deque[_Chunk] = collections.deque()
        self._queued_at = self._finished_at = -math.inf
        self._step_seconds = math.inf
        self._finished: collections.deque[tuple[float, int]] = collections.deque()

    @property
    def steps_per_second(self) -> float:
        """How fast the device has been stepping of late, or 0 while it is not."""
        if len(self._finished) < 2 or self.paused or self.cursor < self.store.steps[-1]:
            return 0.0
        (began, first), (ended, _) = self._finished[0], self._finished[-1]
        return (sum(count for _, count in self._finished) - first) / max(ended - began, 1e-9)

    @property
    def seconds_to_step(self) -> float:
        """How long it is until a step is due, if the player is playing."""
        since = 0.0 if self._ticked_at is None else self._clock() - self._ticked_at
        return max((1 - self._due) * self.store.origin.dt / self.speed - since, 0.0)

    def tick(self) -> None:
        """Does what has come due since the last tick."""
        now = self._clock()
        elapsed = 0.0 if self._ticked_at is None else now - self._ticked_at
        self._ticked_at = now
        self._tick_seconds.append(elapsed)
        self._collect(now)
        if self.breakpoint_runner is not None and (stop := self.breakpoint_runner.stop()):
            self.stop = stop
            self.seek(stop.step)
        if self.last is not None and self.cursor >= self.last:
            self.last = None
            self.pause()
        self.store.refresh()
        steps = self.store.steps
        self.cursor = _clamped(self.cursor, steps)
        if self.paused:
            return

        # Rows that are already held have no pace of their own, so "max" replays them at 8x.
        replaying = self.cursor < steps[-1]
        per_second = min(self.speed, 8.0 if replaying else 1e9) / self.store.origin.dt
        self._due = min(self._due + elapsed * per_second, 1 + _BACKLOG_SECONDS * per_second)
        count = int(min(self._due + 1e-9, 1 if self.lockstep else math.inf))
        if replaying:
            count = min(count, steps[-1] - self.cursor)
        elif self.batch is None:
            count, self._due, self.paused = 0, 0.0, self.store.fixed
        else:
            count = self._queue(self.batch, min(count, self.lockstep or self._room(now)), now)
        self.cursor += count
        self._due -= count

    def play(self) -> None:
        """Plays on from the cursor; at the end of a history that is complete, from its start."""
        if self.store.fixed and self.cursor == self.store.steps[-1]:
            self.cursor = self.store.steps[0]
        self.paused = False

    def pause(self) -> None:
        self.paused = True
        self._due = 0.0
        self._finished.clear()

    def seek(self, step: int) -> None:
        """Pauses on the held step that is nearest to `step`. No row is dropped."""
        self.pause()
        self.cursor = _clamped(step, self.store.steps)

    def step_once(self) -> None:
        """Pauses on the next row, and computes it if it is new."""
        if self.batch is not None and self.cursor >= self.store.steps[-1]:
            # A key that is held down must not queue more than a slow device can do.
            self._queue(self.batch, int(len(self._chunks) < 8), self._clock())
        self.seek(self.cursor + 1)

    def resume_here(self) -> None:
        """Drops the rows after the cursor, and steps on from it."""
        if self.batch is not None:
            self._forget()
            self.batch.rewind(_clamped(self.cursor, self.store.steps))
        self.play()

    def reset(self) -> None:
        """Starts the batch again, or goes to the start of a history that is not ours to step."""
        if self.batch is not None:
            self._forget()
            self.batch.reset()
        self.cursor = self.store.steps[0]
        self._due = 0.0

    def _forget(self) -> None:
        if self.breakpoint_runner is not None:
            self.breakpoint_runner.forget()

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
        count = min(count, self.breakpoint_runner.room) if self.breakpoint_runner else count
        count = count if self.last is None else max(min(count, self.last - self.cursor), 0)
        if count:
            self._chunks.append(_Chunk((self.breakpoint_runner or batch).step(count), count, now))
            self._queued_at = now
        return count

    def _collect(self, now: float) -> None:
        """Notes the chunks that the device has finished, and how long a step takes it."""
        count, began = 0, math.inf
        while self._chunks and self._chunks[0].done.ready():
            chunk = self._chunks.popleft()
            count, began = count + chunk.steps, min(began, chunk.queued_at)
        if count:
            self._step_seconds = max(now - max(began, self._finished_at), 1e-3) / count
            self._finished_at = now
            self._finished.append((now, count))
        while len(self._finished) > 2 and self._finished[1][0] < now - _RATE_SECONDS:
            self._finished.popleft()


def _clamped(step: int, steps: range) -> int:
    return min(max(step, steps[0]), steps[-1])

"""`DiskQueue`, which keeps a disk that hangs or is full from costing training time or evidence."""

import contextlib
import dataclasses
import enum
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from batchstudio import errors
from batchstudio.history.runs.run_folder import HEARTBEAT_SECONDS
from batchstudio.probe.faults import Faults

# How long training waits for a disk that shows no progress, and how long its end does.
_PATIENCE_SECONDS, _LAST_PATIENCE_SECONDS = 3.0, 10.0
_RETRY_SECONDS = 1.0
_MAX_BYTES = 256 << 20

_Result = TypeVar("_Result")


class Lane(enum.IntEnum):
    """The kinds of jobs, the most urgent first. Those of one kind are done in their order."""

    REMOVAL = enum.auto()
    JOURNAL = enum.auto()
    INCIDENT = enum.auto()
    CLIP = enum.auto()


@dataclasses.dataclass(eq=False)
class DiskJob:
    """One write. `size` is the memory that it holds until it is done."""

    lane: Lane
    write: Callable[[], None]
    size: int


def _nothing() -> None:
    """Stands for a function that is not needed."""


class DiskQueue:
    """Does the writes to one folder on a thread of its own, and repeats those that fail."""

    def __init__(
        self,
        what: str,
        faults: Faults,
        when_idle: Callable[[], None] = _nothing,
        at_end: Callable[[], None] = _nothing,
    ) -> None:
        """`what` completes the text "batchstudio cannot ...". The thread calls both functions."""
        self._what, self._faults = what, faults
        self._when_idle, self._at_end = when_idle, at_end
        self._is_closed = False
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._jobs: list[DiskJob] = []
        # For each lane whose first job has failed, when to try that again.
        self._retry_at: dict[Lane, float] = {}
        self._is_writing = self._is_slow = False
        self._began_at = self._progress_at = 0.0
        self._give_up_at: float | None = None
        # It is a daemon, so that a disk which hangs cannot keep the trainer's process alive.
        self._thread = threading.Thread(target=self._work, name="batchstudio disk", daemon=True)
        self._thread.start()

    def add(self, lane: Lane, write: Callable[[], None], size: int = 0) -> DiskJob:
        """Queues a write. It is called again later if it raises `OSError` or `Error`."""
        if self._process != os.getpid():
            # The trainer is a worker that was forked after the probe was made.
            self._start()
        job = DiskJob(lane, write, size)
        with self._changed:
            if not self._is_closed:
                self._jobs.append(job)
                self._limit_memory()
                self._changed.notify_all()
        return job

    def cancel(self, job: DiskJob) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._jobs.remove(job)
            # Whoever keeps the job must not keep its rows alive.
            job.write = _nothing

    def note_progress(self) -> None:
        """Says that a long job is getting on, so that it is not taken for a disk that hangs."""
        self._progress_at = time.monotonic()

    def once(self, compute: Callable[[], _Result]) -> Callable[[], _Result]:
        """Returns a job's work that needs no disk, as a function that keeps its result.

        It is not done again when a write is repeated, and its time is not held against the disk.
        """

        def computed() -> _Result:
            self._progress_at = math.inf
            try:
                return compute()
            finally:
                self.note_progress()

        return functools.cache(computed)

    def wait_for(self, job: DiskJob) -> None:
        """Waits until a job has been tried. A disk that was too slow once must catch up first."""
        since = time.monotonic()
        with self._changed:
            while job in self._jobs and job.lane not in self._retry_at and not self._is_slow:
                waited = time.monotonic() - max(since, self._progress_at)
                self._is_slow = waited > _PATIENCE_SECONDS or self._is_stuck_for(_PATIENCE_SECONDS)
                self._changed.wait(0.05)
            if self._is_slow:
                self._faults.log_once(
                    f"wait to {self._what}",
                    f"batchstudio cannot {self._what} in time, since the disk is slow or hangs. "
                    "Training goes on without waiting for it.",
                )

    def wait(self) -> bool:
        """Waits for all jobs, as training ends. Returns False if the disk hangs or still fails."""
        if self._process != os.getpid():
            # These are the jobs of the process that has forked this one.
            return True
        with self._changed:
            while self._jobs and not self._is_stuck_for(_LAST_PATIENCE_SECONDS):
                self._give_up_at = self._give_up_at or time.monotonic() + _PATIENCE_SECONDS
                # Each lane's last try must have begun after that time.
                retries = [self._retry_at.get(job.lane, 0.0) for job in self._jobs]
                if min(retries) > self._give_up_at + _RETRY_SECONDS:
                    break
                self._changed.wait(0.05)
            return not self._jobs

    def stop(self) -> None:
        """Has the thread end once each job has had one more try. It does not wait for that."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def close(self) -> None:
        is_done = self.wait()
        self.stop()
        if is_done:
            self._thread.join(_PATIENCE_SECONDS)
        else:
            text = f"batchstudio still cannot {self._what}, so what was waiting for that is lost."
            self._faults.log_once(text, text)

    def _is_stuck_for(self, seconds: float) -> bool:
        since = max(self._began_at, self._progress_at)
        return self._is_writing and time.monotonic() - since > seconds

    def _limit_memory(self) -> None:
        """Drops the oldest clips, and then the incidents between the first and the newest."""
        clips = [job for job in self._jobs if job.lane == Lane.CLIP]
        incidents = [job for job in self._jobs if job.lane == Lane.INCIDENT]
        for job in clips[:-1] + incidents[1:-1]:
            if sum(each.size for each in self._jobs) <= _MAX_BYTES:
                return
            self.cancel(job)
            text = f"batchstudio cannot {self._what} fast enough, so some clips are not saved."
            self._faults.log_once(text, text)

    def _work(self) -> None:
        while self._jobs or not self._is_closed:
            if (job := self._next()) is not None:
                self._try(job)
            else:
                with contextlib.suppress(OSError):
                    self._when_idle()
        with self._faults.contained(self._what):
            self._at_end()

    def _next(self) -> DiskJob | None:
        """Returns the most urgent job that is due. If there is none, it waits a while instead."""
        with self._changed:
            now = time.monotonic()
            due = [job for job in self._jobs if self._retry_at.get(job.lane, now) <= now]
            if due:
                self._is_writing, self._began_at = True, now
                return min(due, key=lambda job: job.lane)
            if self._jobs:
                self._changed.wait(_RETRY_SECONDS / 4)
            elif not self._is_closed:
                self._is_slow, self._give_up_at = False, None
                self._retry_at.clear()
                self._changed.wait(HEARTBEAT_SECONDS)
            return None

    def _try(self, job: DiskJob) -> None:
        must_repeat = False
        with self._faults.contained(self._what):
            try:
                job.write()
            except (OSError, errors.Error) as error:
                must_repeat = not self._is_closed
                cause = errors.cause_of(error)
                self._faults.log_once(
                    f"retry to {self._what}",
                    f"batchstudio cannot {self._what}. Training goes on, and what could not be "
                    f"written is kept in memory and tried again. {cause}",
                )
        with self._changed:
            self._is_writing = False
            if must_repeat:
                self._retry_at[job.lane] = time.monotonic() + _RETRY_SECONDS
            else:
                self._retry_at.pop(job.lane, None)
                self.cancel(job)
            self._changed.notify_all()

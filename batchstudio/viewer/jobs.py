"""Runs the window's slow jobs in the background, so that neither of its threads waits for them."""

import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import ClassVar, Generic, TypeVar

from batchstudio import errors
from batchstudio.base import long_jobs
from batchstudio.base.long_jobs import Worker
from batchstudio.steppers import placement

_T = TypeVar("_T")
# The wait between jobs has a limit, since a job that had to compile is far slower than the next.
_MAX_REST_SECONDS = 1.0
_MAX_STALE_SECONDS = 0.3
# Tracing swaps a task's model and JAX's cache for a while, so such jobs must take turns.
_COMPILER = Worker("window")


def start(job: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    """Starts a job that may compile. Any exception from it becomes an `Error`."""

    def guarded() -> _T:
        with _as_error(), placement.explaining_out_of_memory():
            return job()

    return _COMPILER.submit(guarded)


@contextlib.contextmanager
def _as_error(already_logged: str = "") -> Iterator[None]:
    """Logs an unexpected exception, and raises an `Error` that the window shows without closing."""
    try:
        yield
    except (errors.Error, long_jobs.StoppedError):
        raise
    except Exception as error:
        if errors.describe(error) != already_logged:
            logging.getLogger("batchstudio").exception("A background job failed.")
        raise errors.Error(errors.describe(error)) from error


class BackgroundQuery(Generic[_T]):
    """A panel's query, which is run again when its result is out of date.

    Attributes:
        result: The result of the last job that succeeded.
        result_key: The key of the poll that started that job.
        problem: Why the last job failed, if it did.
        meter: The progress of the newest job.
        is_stopped: Whether the user has stopped it. It then runs again only for a new key.
        cpu_seconds: The CPU time that the jobs of all queries have taken, for the benchmark.
    """

    cpu_seconds: ClassVar[float] = 0.0

    def __init__(self, rest: float = 0.0) -> None:
        """Sets the least time between two polled jobs to `rest` seconds.

        After a slow job, the wait is twice that job's duration. It is never more than a second.
        """
        self._rest = rest
        self._worker = Worker("query")
        self._idle = threading.Event()
        self._idle.set()
        self._key: tuple[object, object] | None = None
        self._due = 0.0
        self.result: _T | None = None
        self.result_key: object = None
        self.problem = ""
        self.meter = long_jobs.Meter()
        self.is_stopped = False
        self._began = self._fresh_at = 0.0

    @property
    def seconds_busy(self) -> float:
        return time.monotonic() - self._began if self.busy else 0.0

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def poll(self, key: object, job: Callable[[], _T], moment: object = None) -> _T | None:
        """Returns the newest result, and starts `job` if that is out of date and no job is running.

        Args:
            key: Identifies the query. A new key stops a long job, and starts this one at once.
            job: Computes the result.
            moment: Identifies the state of the data. A new moment starts the job once the wait
                between jobs is over.
        """
        same_key = self._key is not None and self._key[0] == key
        if not same_key:
            self.meter.is_stopped, self.is_stopped = True, False
        if (
            not (self.busy or self.is_stopped)
            and (key, moment) != self._key
            and (not same_key or time.monotonic() > self._due)
        ):
            self._key = key, moment
            self.start(job)
        return self.result

    def result_for(self, key: object) -> _T | None:
        """Returns the result to show for a key. Call it in each frame, after `poll`.

        Another key's result stays for a moment, so that a quick answer replaces it with no flicker.
        It must not stay on show under the new labels.
        """
        if self.result_key == key:
            self._fresh_at = time.monotonic()
        is_stale = time.monotonic() > self._fresh_at + _MAX_STALE_SECONDS
        return None if self.problem or is_stale else self.result

    def start(self, job: Callable[[], _T]) -> None:
        self.meter, self._began = long_jobs.Meter(), time.monotonic()
        self._idle.clear()
        self._worker.submit(lambda: self._run(job))

    def stop(self) -> None:
        self.meter.is_stopped = self.is_stopped = True

    def run_again(self) -> None:
        """Makes the next poll start its job, even if the result is not out of date."""
        self._key = None

    def close(self, last: Callable[[], object] = lambda: None) -> None:
        """Stops a long job, runs `last` on the thread, and then ends the thread."""
        self.stop()
        self._worker.submit(last)
        self.finish()

    def finish(self) -> None:
        """Waits for the job, and then ends the thread."""
        self._worker.close()

    def _run(self, job: Callable[[], _T]) -> None:
        cpu_began, key = time.thread_time(), self._key and self._key[0]
        try:
            with _as_error(already_logged=self.problem), self.meter.watching():
                self.result, self.result_key, self.problem = job(), key, ""
        except (errors.NotInHistoryError, long_jobs.StoppedError):
            # The job was stopped, or its rows have left the ring since the panel asked. A moment
            # that equals no other makes a later poll try again.
            if self._key is not None:
                self._key = self._key[0], object()
        except errors.Error as error:
            self.problem = str(error)
        finally:
            BackgroundQuery.cpu_seconds += time.thread_time() - cpu_began
            now = time.monotonic()
            self._due = now + min(max(self._rest, 2 * (now - self._began)), _MAX_REST_SECONDS)
            self._idle.set()

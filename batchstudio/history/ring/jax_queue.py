"""Orders the programs that use a ring, without making the caller wait for the device.

On a CPU, JAX returns from a call as soon as the program is queued. On a GPU, a program with a loop
of unknown length, such as a step, returns only when its last iteration has begun. So steps are
started from a separate thread, and reads queue up behind them.
"""

import collections
import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from batchstudio.base.long_jobs import Worker
from batchstudio.history.store import Request

_T = TypeVar("_T")
_MAX_WRITES = 32

Future = concurrent.futures.Future


class DeviceQueue:
    """Runs jobs one after another. Acquire the store's lock to add one, so the order is defined."""

    def __init__(self) -> None:
        self._worker = Worker("device")
        self._last: Future | None = None
        self._writes: collections.deque[Future] = collections.deque(maxlen=_MAX_WRITES)
        self._failure: Exception | None = None

    def write(self, job: Callable[[], _T]) -> Future[_T]:
        """Queues a job that replaces the ring. If it fails, so do all that follow it."""

        def write() -> _T:
            try:
                return job()
            except Exception as error:
                self._failure = error
                raise

        future = self._queue(write)
        self._writes.append(future)
        return future

    def read(self, job: Callable[[], _T]) -> Future[_T]:
        """Queues a job that only reads the ring, or runs it at once if the queue is empty."""
        if self._last is not None and not self._last.done():
            return self._queue(job)
        self._raise_if_failed()
        future: Future[_T] = Future()
        future.set_result(job())
        return future

    def wait_for_room(self) -> None:
        """Waits while many writes are queued, or Ctrl-C could leave the device hours of work."""
        if len(self._writes) == _MAX_WRITES:
            concurrent.futures.wait([self._writes[0]])

    def wait(self) -> None:
        """Waits for the jobs that are queued now."""
        concurrent.futures.wait([self._last] if self._last else [])
        self._raise_if_failed()

    def _queue(self, job: Callable[[], _T]) -> Future[_T]:
        def run_unless_failed() -> _T:
            self._raise_if_failed()
            return job()

        self._raise_if_failed()
        future = self._last = self._worker.submit(run_unless_failed)
        return future

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure


def fetched(future: Future[jax.Array]) -> Request:
    """Returns a `Request` for the array that a job returns."""

    def ready() -> bool:
        if not future.done():
            return False
        return bool(future.exception()) or future.result().is_ready()  # pyright: ignore[reportAttributeAccessIssue]

    return Request(lambda: np.asarray(future.result()), ready)

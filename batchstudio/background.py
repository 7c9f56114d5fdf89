"""`Worker`, which runs jobs in the background.

Only work that must not delay the end of a trainer's process has daemon threads of its own: the
probe's saves, and the loops that serve sockets.
"""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


class Worker:
    """Runs jobs in the order in which they are submitted, all on one thread of its own."""

    def __init__(self, name: str) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, f"batchstudio {name}")

    def submit(self, job: Callable[[], _T]) -> concurrent.futures.Future[_T]:
        try:
            return self._thread.submit(job)
        except RuntimeError:
            # Python refuses new jobs once the main thread has ended, but the user's other threads
            # may go on. Their jobs then run at once, after those that are queued.
            self.close()
        future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self, *, wait: bool = True) -> None:
        """Ends the thread once the queued jobs are done."""
        self._thread.shutdown(wait)

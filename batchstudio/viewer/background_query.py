"""Runs a panel's slow query on a background thread, so that the viewer thread does not wait."""

import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from batchstudio import errors

_T = TypeVar("_T")
# The wait between jobs has a limit, since a job that had to compile is far slower than the next.
_MAX_REST_SECONDS = 1.0


class BackgroundQuery(Generic[_T]):
    """Runs one job at a time, always on the same thread of its own.

    Attributes:
        result: The result of the last job that succeeded.
        problem: Why the last job failed, if it did.
    """

    def __init__(self, rest: float = 0.0) -> None:
        """Sets the least time between two polled jobs to `rest` seconds.

        After a slow job, the wait is twice that job's duration. It is never more than a second.
        """
        self._rest = rest
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "batchstudio query")
        self._idle = threading.Event()
        self._idle.set()
        self._key: tuple[object, object] | None = None
        self._due = 0.0
        self.result: _T | None = None
        self.problem = ""

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def poll(self, key: object, job: Callable[[], _T], moment: object = None) -> _T | None:
        """Returns the newest result, and starts `job` if that is out of date and no job is running.

        Args:
            key: Identifies the query. A new key starts the job at once.
            job: Computes the result.
            moment: Identifies the state of the data. A new moment starts the job once the wait
                between jobs is over.
        """
        same_key = self._key is not None and self._key[0] == key
        if (
            not self.busy
            and (key, moment) != self._key
            and (not same_key or time.monotonic() > self._due)
        ):
            self._key = key, moment
            self.start(job)
        return self.result

    def start(self, job: Callable[[], _T]) -> None:
        self._idle.clear()
        self._thread.submit(self._run, job)

    def close(self, last: Callable[[], Any] = lambda: None) -> None:
        """Runs `last` on the thread, and then ends the thread."""
        self._thread.submit(last)
        self._thread.shutdown()

    def _run(self, job: Callable[[], _T]) -> None:
        began = time.monotonic()
        try:
            self.result, self.problem = job(), ""
        except errors.NotHeldError:
            # The rows have left the ring since the panel asked. A moment that equals no other
            # makes a later poll try again.
            if self._key is not None:
                self._key = self._key[0], object()
        except errors.Error as error:
            self.problem = str(error)
        except Exception as error:
            if self.problem != errors.describe(error):
                logging.getLogger("batchstudio").exception("A panel's query failed.")
            self.problem = errors.describe(error)
        finally:
            now = time.monotonic()
            self._due = now + min(max(self._rest, 2 * (now - began)), _MAX_REST_SECONDS)
            self._idle.set()

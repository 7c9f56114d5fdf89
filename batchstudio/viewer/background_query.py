"""Lets a panel ask a history something slow, without the viewer thread waiting."""

import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from batchstudio import errors

_T = TypeVar("_T")
# A job that had to compile says nothing of what the next will take.
_LONGEST_REST = 1.0


class BackgroundQuery(Generic[_T]):
    """Runs one job at a time, always on the same thread of its own.

    Attributes:
        result: That of the last job that succeeded.
        problem: Why the last job failed, if it did.
    """

    def __init__(self, rest: float = 0.0) -> None:
        """Between two polled jobs it rests for `rest` seconds, and for twice the first's time."""
        self._rest = rest
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "batchstudio errand")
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
        """Returns the newest result, and asks again if `key` is new, or in time if `moment` is."""
        known = self._key is not None and self._key[0] == key
        if (
            not self.busy
            and (key, moment) != self._key
            and (not known or time.monotonic() > self._due)
        ):
            self._key = key, moment
            self.start(job)
        return self.result

    def start(self, job: Callable[[], _T]) -> None:
        self._idle.clear()
        self._thread.submit(self._run, job)

    def close(self, last: Callable[[], Any] = lambda: None) -> None:
        """Ends the thread, once it has run a last call."""
        self._thread.submit(last)
        self._thread.shutdown()

    def _run(self, job: Callable[[], _T]) -> None:
        began = time.monotonic()
        try:
            self.result, self.problem = job(), ""
        except errors.NotHeldError:
            # The ring has moved on since the panel looked.
            self._key = self._key and (self._key[0], object())
        except errors.Error as error:
            self.problem = str(error)
        except Exception as error:
            if self.problem != errors.describe(error):
                logging.getLogger("batchstudio").exception("A panel's query failed.")
            self.problem = errors.describe(error)
        finally:
            self._due = time.monotonic() + min(
                max(self._rest, 2 * (time.monotonic() - began)), _LONGEST_REST
            )
            self._idle.set()

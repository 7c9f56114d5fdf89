"""Runs long jobs in the background, shows how far they have come, and lets the user stop them.

In a terminal or a notebook, progress is a bar and Ctrl-C. In the window, it is a `Meter`.

Only work that must not delay the end of a trainer's process has daemon threads of its own: the
probe's saves, and the loops that serve sockets.
"""

import concurrent.futures
import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator

# This import fails once Python is exiting, so it is not left to the first use.
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from batchstudio import errors

_T = TypeVar("_T")


class Worker:
    """Runs jobs in the order in which they are submitted, all on one thread of its own."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, f"batchstudio {name}")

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


# The bar appears after this time, and is drawn this often.
_SECONDS = 1.0


class StoppedError(Exception):
    """The user has stopped the job."""


class Meter:
    """The progress of a job on another thread.

    Attributes:
        what: The work that is being counted, or "" if there is none.
        fraction: How much of it is done.
        is_stopped: Set it to make the job raise `StoppedError` at its next step.
    """

    what = ""
    fraction = 0.0
    is_stopped = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Takes the progress of what this thread does in a `with` block."""
        token = _meter.set(self)
        try:
            yield
        finally:
            _meter.reset(token)


_meter: contextvars.ContextVar[Meter | None] = contextvars.ContextVar("meter", default=None)


def raise_if_stopped() -> None:
    """Raises `StoppedError` if the user has stopped this thread's job."""
    if (meter := _meter.get()) and meter.is_stopped:
        raise StoppedError


def can_show_bars() -> bool:
    """Returns whether stderr is a terminal or a notebook. In a pipe or a file, a bar is litter."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def counting(what: str, rows: int, unit: str = "row") -> Iterator[Callable[[int], object]]:
    """Yields a function that counts so many more of the rows as done, and may raise to stop."""
    meter = _meter.get()
    if meter is None:
        import tqdm

        with tqdm.tqdm(
            desc=errors.printable(what),
            total=rows,
            unit=unit,
            leave=False,
            disable=not can_show_bars(),
            delay=_SECONDS,
            mininterval=_SECONDS,
        ) as bar:
            yield bar.update
        return

    def advance(count: int) -> None:
        meter.fraction += count / max(rows, 1)
        raise_if_stopped()

    meter.what, meter.fraction = what, 0.0
    try:
        yield advance
    finally:
        meter.what = ""

"""Shows how far a long job has come, and lets the user stop it.

In a terminal or a notebook, that is a progress bar and Ctrl-C. In the window, it is a `Meter`.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from batchstudio import errors

# The bar appears after this time, and is drawn this often.
_SECONDS = 1.0


class StoppedError(Exception):
    """The user has stopped the job."""


class Meter:
    """The progress of a job on another thread.

    Attributes:
        what: The work that is being counted, or "" if there is none.
        fraction: How much of it is done.
        is_stopped: Set it to make the job raise `StoppedError` at its next `check`.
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


def check() -> None:
    """Raises `StoppedError` if the user has stopped this thread's job."""
    if (meter := _meter.get()) and meter.is_stopped:
        raise StoppedError


@contextlib.contextmanager
def counting(what: str, rows: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that counts so many more of the rows as done, and may raise to stop."""
    meter = _meter.get()
    if meter is None:
        import tqdm

        with tqdm.tqdm(
            desc=errors.printable(what),
            total=rows,
            unit="row",
            leave=False,
            delay=_SECONDS,
            mininterval=_SECONDS,
        ) as bar:
            yield bar.update
        return

    def advance(count: int) -> None:
        meter.fraction += count / max(rows, 1)
        check()

    meter.what, meter.fraction = what, 0.0
    try:
        yield advance
    finally:
        meter.what = ""

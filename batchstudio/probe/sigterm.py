"""Saves pending incidents when a scheduler ends the job with SIGTERM.

Afterwards the handler that was there before runs, or the process ends as it would have. Python
runs a handler only on the main thread, and not during a long compiled call. So a thread of our own
also learns of the signal, through Python's wakeup file, and acts in the handler's place.
"""

import _signal  # pyright: ignore[reportMissingImports]
import contextlib
import ctypes
import os
import signal
import threading
import time
import types
from collections.abc import Callable, Iterator

# A scheduler sends SIGKILL some time after SIGTERM, so saving must not take long.
_SAVE_SECONDS = 8.0
_WAIT_FOR_HANDLER_SECONDS = 1.0

_Handler = Callable[[int, types.FrameType | None], object] | int | None


class _OurHandler:
    """Saves, and then does what the handler before it would have done."""

    def __init__(self, previous: _Handler) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        if _watch.postponing:
            _watch.postponed_handler = self
            return
        _watch.save()
        if callable(self.previous):
            self.previous(number, frame)
        else:
            _end_process()


class _InPlaceOfDefault(_OurHandler, int):
    """Our handler where there was none. It equals `SIG_DFL`, so `signal` reports it as that.

    A handler that the user sets later often looks at the one that it has replaced, to decide
    whether to call that or to end the process. It must find what it would find without us.
    """

    def __new__(cls, previous: _Handler) -> "_InPlaceOfDefault":
        return int.__new__(cls, signal.SIG_DFL)


class _Watch:
    """The watch of one process. A forked child gets a new one.

    Attributes:
        savers: The functions to call on SIGTERM.
        postponing: Whether the main thread is writing a row, so that the ring cannot be read.
        postponed_handler: The handler that was called during that time, if any.
    """

    def __init__(self) -> None:
        self.savers: list[Callable[[], None]] = []
        self.postponing = False
        self.postponed_handler: _OurHandler | None = None
        self._previous_wakeup = -1
        self._wakeup: int | None = None

    def install(self) -> None:
        """Puts our handler in front of the present one, unless it is there already."""
        current = _true_handler()
        # None is a handler that was set from C, which Python could not call or restore.
        if isinstance(current, _OurHandler) or current in (None, signal.SIG_IGN):
            return
        if self._wakeup is None:
            reader, self._wakeup = os.pipe()
            os.set_blocking(self._wakeup, False)
            threading.Thread(
                target=self._listen, args=[reader], name="batchstudio SIGTERM", daemon=True
            ).start()
        previous_wakeup = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        if previous_wakeup != self._wakeup:
            self._previous_wakeup = previous_wakeup
        ours = _OurHandler(current) if callable(current) else _InPlaceOfDefault(current)
        _signal.signal(signal.SIGTERM, ours)

    def uninstall(self) -> None:
        """Restores what was there before, unless the user has replaced ours since."""
        if isinstance(current := _true_handler(), _OurHandler):
            signal.signal(signal.SIGTERM, current.previous)
        if self._wakeup is not None:
            wakeup = signal.set_wakeup_fd(-1)
            signal.set_wakeup_fd(self._previous_wakeup if wakeup == self._wakeup else wakeup)

    def _listen(self, reader: int) -> None:
        while numbers := os.read(reader, 64):
            if self._previous_wakeup >= 0:
                with contextlib.suppress(OSError):
                    os.write(self._previous_wakeup, numbers)
            if signal.SIGTERM in numbers:
                self.save()
                time.sleep(_WAIT_FOR_HANDLER_SECONDS)
                if isinstance(_true_handler(), _InPlaceOfDefault):
                    _end_process()

    def save(self) -> None:
        """Calls the savers on another thread, so that a hung disk or device cannot keep us."""

        def save_all() -> None:
            for save in self.savers.copy():
                save()

        thread = threading.Thread(target=save_all, name="batchstudio last save", daemon=True)
        # Python starts no thread while it exits. The probe's `close` is saving then.
        with contextlib.suppress(RuntimeError):
            thread.start()
            thread.join(_SAVE_SECONDS)


_watch = _Watch()


def watch(save: Callable[[], None]) -> None:
    """Has `save` called on SIGTERM. Only a call from the main thread can start the watch."""
    if save not in _watch.savers:
        _watch.savers.append(save)
    if _on_main_thread():
        _watch.install()


def unwatch(save: Callable[[], None]) -> None:
    if save in _watch.savers:
        _watch.savers.remove(save)
        if not _watch.savers and _on_main_thread():
            _watch.uninstall()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Keeps the handler from running in a `with` block. It runs at the end, if it must."""
    if not (_watch.savers and _on_main_thread()):
        yield
        return
    # The user may have set a handler since the last row.
    _watch.install()
    _watch.postponing = True
    try:
        yield
    finally:
        _watch.postponing = False
        handler, _watch.postponed_handler = _watch.postponed_handler, None
        if handler is not None:
            handler(signal.SIGTERM, None)


def _true_handler() -> _Handler:
    """Returns the handler of SIGTERM. Unlike `signal`, it does not hide `_InPlaceOfDefault`."""
    return _signal.getsignal(signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _end_process() -> None:
    """Ends the process by SIGTERM. It uses C's `signal`, since Python's is for the main thread."""
    ctypes.CDLL(None).signal(signal.SIGTERM.value, None)
    os.kill(os.getpid(), signal.SIGTERM)


def _forget_in_child() -> None:
    """Without this, a SIGTERM to a forked worker would reach the trainer's wakeup file."""
    global _watch
    with contextlib.suppress(ValueError, OSError):
        _watch.uninstall()
    _watch = _Watch()


os.register_at_fork(after_in_child=_forget_in_child)

"""Saves pending incidents when a scheduler ends the job with SIGTERM.

Afterwards the handler that was there before runs, or the process ends as it would have. Python
runs a handler only on the main thread, and not during a long compiled call. So a thread of our own
also learns of the signal, through Python's wakeup file, and acts in the handler's place.
"""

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


class _Watch:
    """The watch of one process. A forked child gets a new one.

    Attributes:
        savers: The functions to call on SIGTERM.
        postponing: Whether the main thread is writing a row, so that the ring cannot be read.
    """

    def __init__(self) -> None:
        self.savers: list[Callable[[], None]] = []
        self.postponing = False
        self._is_postponed = False
        self._is_handling = False
        self._previous_handler: _Handler = signal.SIG_DFL
        self._previous_wakeup = -1
        self._wakeup: int | None = None

    def install(self) -> None:
        current = signal.getsignal(signal.SIGTERM)
        # None is a handler that was set from C, which Python could not call or restore.
        if self._is_installed or current in (None, signal.SIG_IGN):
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
        self._previous_handler = current
        signal.signal(signal.SIGTERM, self._handle)

    def uninstall(self) -> None:
        """Restores what was there before, unless the user has replaced ours since."""
        if self._is_installed:
            signal.signal(signal.SIGTERM, self._previous_handler)
        if self._wakeup is not None:
            current = signal.set_wakeup_fd(self._previous_wakeup)
            if current != self._wakeup:
                signal.set_wakeup_fd(current)

    def handle_if_postponed(self) -> None:
        if self._is_postponed:
            self._is_postponed = False
            self._handle(signal.SIGTERM, None)

    @property
    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: types.FrameType | None) -> None:
        if self.postponing:
            self._is_postponed = True
            return
        # The previous handler may call the one that it replaced, which may be this one.
        if self._is_handling:
            return
        self._is_handling = True
        try:
            self._save()
            if callable(self._previous_handler):
                self._previous_handler(number, frame)
            elif self._is_installed:
                _end_process()
        finally:
            self._is_handling = False

    def _listen(self, reader: int) -> None:
        while numbers := os.read(reader, 64):
            if self._previous_wakeup >= 0:
                with contextlib.suppress(OSError):
                    os.write(self._previous_wakeup, numbers)
            if signal.SIGTERM in numbers:
                self._save()
                time.sleep(_WAIT_FOR_HANDLER_SECONDS)
                if self._is_installed and not callable(self._previous_handler):
                    _end_process()

    def _save(self) -> None:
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
    if not _on_main_thread():
        yield
        return
    _watch.postponing = True
    try:
        yield
    finally:
        _watch.postponing = False
        _watch.handle_if_postponed()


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

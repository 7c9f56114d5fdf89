"""Runs a command so that it gets this process's signals, and this process ends as it did."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import NoReturn

from batchstudio import errors

PASSED_ON = [
    signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM")
]
_WITNESS_SECONDS = 0.1


class _Witness:
    """Tells a signal to the whole process group from one to this process alone.

    Ctrl-C and a scheduler signal the group, so the command has that signal already. A second one
    would interrupt it while it saves a checkpoint. The witness is an idle process in the group,
    which such a signal ends. It also ends when its input is closed.
    """

    def __init__(self) -> None:
        self._process = self._start()

    def got_it_too(self) -> bool:
        try:
            self._process.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._process = self._start()
        return True

    def close(self) -> None:
        self._process.communicate()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath})


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yields a list to which each signal is added, in place of its usual effect."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        received.append(number)

    # A signal that is ignored, as under `nohup`, must stay ignored for the command.
    numbers = [each for each in PASSED_ON if signal.getsignal(each) != signal.SIG_IGN]
    handlers = {each: signal.signal(each, note) for each in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    received: Sequence[int],
    poll: Callable[[], None],
) -> int:
    """Returns the command's exit status, or the negated number of the signal that ended it.

    `received` is the list of `noting_signals`. `poll` is called several times a second.
    """
    with contextlib.closing(_Witness()) as witness:
        process, num_passed = _start(command, environment), 0
        while True:
            try:
                return process.wait(_WITNESS_SECONDS)
            except subprocess.TimeoutExpired:
                poll()
                # `timeout` signals this process and then its group, which counts as one signal.
                if len(received) > num_passed:
                    was_for_the_group = witness.got_it_too()
                    for number in received[num_passed:]:
                        num_passed += 1
                        if not was_for_the_group:
                            process.send_signal(number)


def exit_like(status: int) -> NoReturn:
    """Ends this process with a status that `run` has returned."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    # The first process of a container survives its own signals. This is the shell's form of one.
    status = status if status >= 0 else 128 - status
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        # A normal exit would fail in the same way, and have another status for that.
        os._exit(status)
    sys.exit(status)


def _start(command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        is_script = command[0].endswith(".py")
        fix = "Put python before it." if is_script else "Is the trainer's environment active?"
        raise errors.Error(f"Cannot run {command[0]!r}: {error.strerror}. {fix}") from error

"""One viewer's connection to a trainer, through which it asks questions and pauses training."""

import contextlib
import pathlib
import socket
import threading
import time
import weakref
from typing import Any

from batchstudio import errors
from batchstudio.link import address, wire

_HEARTBEAT_SECONDS = wire.LEASE_SECONDS / 5


class GoneError(errors.Error):
    """The trainer has ended or died."""


class BusyError(errors.Error):
    """The trainer has not answered in time."""


class Client:
    """A connection to a trainer. As a context manager, it pauses the trainer.

    Pauses can be nested, from any thread.

    Attributes:
        status: What came with the last answer: `steps`, `revision`, `held`, `armed` and `hit`.
        about: The trainer's description of what it records.
    """

    def __init__(self, name: str, path: pathlib.Path, timeout: float) -> None:
        self.name = name
        self.timeout = timeout
        self._path = path
        self.status: dict[str, Any] = {}
        self._link: socket.socket | None = None
        self._identity = None
        self._lock = threading.RLock()
        self._pause_depth = 0
        self._armed = False
        self.about = self._ask_until_ready("hello", timeout, "It has recorded nothing yet")["about"]
        threading.Thread(target=_send_heartbeats, args=[weakref.ref(self)], daemon=True).start()

    def ask(self, op: str, **more: Any) -> wire.Message:
        """Sends one question and returns the answer. An error in the answer is raised."""
        with self._lock:
            answer = self._exchange({"op": op, **more})
            identity = answer["status"]["identity"]
            # Another identity means that a new trainer has taken the name.
            if self._identity not in (None, identity):
                raise self._gone()
            self.status = answer["status"]
            self._identity = identity
        if "error" in answer:
            raise errors.Error(answer["error"])
        return answer

    def hold(self, timeout: float) -> None:
        """Pauses the trainer, or raises `BusyError` if that takes over `timeout` seconds."""
        with self._lock:
            if not self._pause_depth:
                self._ask_until_ready("hold", timeout, "It answers only while it steps")
            self._pause_depth += 1

    def release(self) -> None:
        """Undoes one `hold`. Training continues after the last."""
        with self._lock:
            self._pause_depth -= 1
            # If this message does not arrive, the trainer ends the pause by itself.
            with contextlib.suppress(errors.Error):
                if not self._pause_depth:
                    self.ask("release")

    def arm(self, condition: str | None) -> None:
        """Sets the breakpoint at which the trainer pauses, or clears it. `status` reports a hit."""
        self.ask("arm", condition=condition)
        self._armed = condition is not None

    def __enter__(self) -> None:
        self.hold(self.timeout)

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        self._disconnect()

    def _ask_until_ready(self, op: str, timeout: float, why: str) -> wire.Message:
        """Repeats a question until the trainer is ready. `why` goes into the error on a timeout."""
        deadline = time.monotonic() + timeout
        while not (answer := self.ask(op, seconds=max(deadline - time.monotonic(), 0)))["ready"]:
            if time.monotonic() >= deadline:
                raise BusyError(
                    f"The trainer {self.name!r} is busy: no answer in {timeout:g} s. {why}, "
                    "and may be compiling or evaluating. Try again, or give a longer timeout."
                )
        return answer

    def _exchange(self, question: wire.Message, retry: bool = True) -> wire.Message:
        """Sends a question and receives its answer. With `retry`, it reconnects once if it must."""
        socket_timeout = self.timeout + min(question.get("seconds", 0), wire.MAX_WAIT_SECONDS) + 0.5
        try:
            link = self._link = self._link or address.connect(self._path, socket_timeout)
            link.settimeout(socket_timeout)
            wire.send(link, question)
            return wire.receive(link, wire.MAX_ANSWER_BYTES)
        except BaseException as error:
            # On this connection, a late answer would be mistaken for that of the next question.
            self._disconnect()
            if isinstance(error, TimeoutError | BlockingIOError):
                raise BusyError(
                    f"The trainer {self.name!r} is busy or stopped: "
                    f"no answer in {self.timeout:g} s."
                ) from None
            if not isinstance(error, OSError):
                raise
        if not retry:
            raise self._gone()
        # The trainer may still be alive, since it disconnects a viewer that has been silent.
        return self._exchange(question, retry=False)

    def _disconnect(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def _gone(self) -> GoneError:
        return GoneError(f"The trainer {self.name!r} is gone: it has ended or died.")


def _send_heartbeats(reference: "weakref.ref[Client]") -> None:
    """Tells the trainer that the viewer is alive, while the viewer has a pause or a breakpoint."""
    while client := reference():
        if client._pause_depth or client._armed:
            with contextlib.suppress(errors.Error):
                client.ask("status")
        del client
        time.sleep(_HEARTBEAT_SECONDS)

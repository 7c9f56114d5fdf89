"""One viewer's connection to one trainer process, through which it asks questions."""

import contextlib
import os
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
    """A connection to a trainer. Pauses can be nested, from any thread.

    The trainer ends this viewer's pause and breakpoint when the connection closes.

    Attributes:
        status: What came with the last answer: `steps`, `revision`, `held`, `armed` and `hit`, and
            from a trainer after the first release also `models` and `paused_by`. On the socket, a
            pause is called a hold.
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
        # Whether the answer to an earlier question, which timed out, is still to come.
        self._answer_is_late = False
        self.about = self._ask_until_ready("hello", timeout, "It has recorded nothing yet")["about"]
        threading.Thread(target=_send_heartbeats, args=[weakref.ref(self)], daemon=True).start()

    def ask(self, op: str, **more: Any) -> wire.Message:
        """Sends one question and returns the answer. An error in the answer is raised."""
        with self._lock:
            answer = self._exchange({"op": op, **more})
            status = answer.get("status", {})
            # Another identity means that a new trainer has taken the name.
            if self._identity not in (None, status.get("identity", self._identity)):
                raise self._gone()
            if "steps" in status:
                self.status = status
                self._identity = status["identity"]
        if "error" in answer:
            raise errors.Error(answer["error"])
        return answer

    def pause(self, timeout: float, requester: str = "") -> None:
        """Pauses the trainer, or raises `BusyError` if that takes over `timeout` seconds.

        If a `requester` is given, such as "a window", the trainer logs the pause. Without one, the
        pause is for a short read.
        """
        with self._lock:
            if requester or not self._pause_depth:
                who = _describe(requester or "a read")
                why = "It answers only while it steps"
                self._ask_until_ready("hold", timeout, why, who=who, announce=bool(requester))
            self._pause_depth += 1

    def unpause(self) -> None:
        """Undoes one `pause`. Training continues after the last."""
        with self._lock:
            self._pause_depth -= 1
            # If this message does not arrive, it is sent again or the connection is closed.
            with contextlib.suppress(errors.Error):
                if not self._pause_depth:
                    self.ask("release")

    def arm(self, condition: str, requester: str) -> None:
        """Sets the breakpoint at which the trainer pauses. `status` reports a hit."""
        self.ask("arm", condition=condition, who=_describe(requester))
        self._armed = True

    def disarm(self) -> None:
        """Clears the breakpoint, and ends the pause that it has caused."""
        self._armed = False
        with contextlib.suppress(errors.Error):
            self.ask("arm", condition=None)

    def send_heartbeat(self) -> None:
        """Tells the trainer that this viewer is alive, if it has a pause or a breakpoint."""
        if self._must_stay_connected:
            with contextlib.suppress(errors.Error):
                self.ask("status")

    def __del__(self) -> None:
        self._disconnect()

    @property
    def _must_stay_connected(self) -> bool:
        return self._pause_depth > 0 or self._armed

    def _ask_until_ready(self, op: str, timeout: float, why: str, **more: Any) -> wire.Message:
        """Repeats a question until the trainer is ready. `why` goes into the error on a timeout."""
        deadline = time.monotonic() + timeout
        while True:
            answer = self.ask(op, seconds=max(deadline - time.monotonic(), 0), **more)
            if answer["ready"]:
                return answer
            if time.monotonic() >= deadline:
                raise BusyError(
                    f"The trainer {self.name!r} is busy: no answer in {timeout:g} s. {why}, "
                    "and may be compiling or evaluating. Try again, or give a longer timeout."
                )

    def _exchange(self, question: wire.Message, retry: bool = True) -> wire.Message:
        """Sends a question and receives its answer. With `retry`, it reconnects once if it must."""
        socket_timeout = self.timeout + min(question.get("seconds", 0), wire.MAX_WAIT_SECONDS) + 0.5
        try:
            link = self._link = self._link or address.connect(self._path, socket_timeout)
            link.settimeout(socket_timeout)
            if self._answer_is_late:
                self._catch_up(link)
            wire.send(link, question)
            return self._receive(link)
        except (TimeoutError, BlockingIOError):
            # A slow answer must not end the user's pause, as closing the connection would.
            if not (self._answer_is_late and self._must_stay_connected):
                self._disconnect()
            raise BusyError(
                f"The trainer {self.name!r} is busy or stopped: no answer in {self.timeout:g} s."
            ) from None
        except BaseException as error:
            self._disconnect()
            if not isinstance(error, OSError):
                raise
        if not retry:
            raise self._gone()
        # The trainer may still be alive, since it disconnects a viewer that has been silent.
        return self._exchange(question, retry=False)

    def _receive(self, link: socket.socket) -> wire.Message:
        # If the wait for the first byte times out, the whole answer can still be read later.
        self._answer_is_late = True
        link.recv(1, socket.MSG_PEEK)
        self._answer_is_late = False
        return wire.receive(link, wire.MAX_ANSWER_BYTES)

    def _catch_up(self, link: socket.socket) -> None:
        """Drops a late answer, and undoes a pause or a breakpoint that is no longer wanted."""
        self._receive(link)
        if not self._pause_depth:
            wire.send(link, {"op": "release"})
            self._receive(link)
        if not self._armed:
            wire.send(link, {"op": "arm", "condition": None})
            self._receive(link)

    def _disconnect(self) -> None:
        link, self._link = self._link, None
        self._answer_is_late = False
        if link is not None:
            link.close()

    def _gone(self) -> GoneError:
        return GoneError(f"The trainer {self.name!r} is gone: it has ended or died.")


def _describe(requester: str) -> str:
    """Says who has paused a trainer, well enough to find and end that process."""
    return f"{requester} (process {os.getpid()} on {socket.gethostname()})"


def _send_heartbeats(reference: "weakref.ref[Client]") -> None:
    """Sends a client's heartbeats. It has only a weak reference, and ends with the client."""
    while client := reference():
        client.send_heartbeat()
        del client
        time.sleep(_HEARTBEAT_SECONDS)

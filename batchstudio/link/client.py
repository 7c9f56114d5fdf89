"""One viewer's connection to a trainer, through which it asks questions and pauses training."""

import contextlib
import pathlib
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from batchstudio import errors
from batchstudio.link import address, wire

_HEARTBEAT_SECONDS = wire.LEASE_SECONDS / 5
_HIT_POLL_SECONDS = 0.05


class GoneError(errors.Error):
    """The trainer has ended or died."""


class BusyError(errors.Error):
    """The trainer has not answered in time."""


class Client:
    """A connection to a trainer.

    Pauses can be nested, from any thread.

    Attributes:
        status: What came with the last answer: `steps`, `revision`, `held`, `armed` and `hit`.
            On the socket, a pause is called a hold.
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

    @property
    def trainer_is_paused(self) -> bool:
        """Whether the trainer was paused for this viewer at the last answer."""
        return self.status["held"]

    @property
    def hit(self) -> tuple[int, int] | None:
        """The env and the step that had met this viewer's breakpoint at the last answer."""
        hit = self.status["hit"]
        return None if hit is None else (hit[0], hit[1])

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

    def pause(self, timeout: float) -> None:
        """Pauses the trainer, or raises `BusyError` if that takes over `timeout` seconds."""
        with self._lock:
            if not self._pause_depth:
                self._ask_until_ready("hold", timeout, "It answers only while it steps")
            self._pause_depth += 1

    def unpause(self) -> None:
        """Undoes one `pause`. Training continues after the last."""
        with self._lock:
            self._pause_depth -= 1
            # If this message does not arrive, the trainer ends the pause by itself.
            with contextlib.suppress(errors.Error):
                if not self._pause_depth:
                    self.ask("release")

    def arm(self, condition: str | None) -> None:
        """Sets the breakpoint at which the trainer pauses, or clears it. See `hit`."""
        self.ask("arm", condition=condition)
        self._armed = condition is not None

    @contextlib.contextmanager
    def paused(self, until: str | None = None) -> Iterator[tuple[int, int] | None]:
        """Pauses the trainer for a `with` block, at once or when `until` is met. Yields `hit`."""
        with contextlib.ExitStack() as undo:
            hit = None
            if until is not None:
                if not isinstance(until, str):
                    raise errors.Error(
                        "A trainer runs no code of ours. Give the condition as text."
                    )
                self.arm(until)
                undo.callback(self._disarm)
                hit = self._wait_for_hit(until)
            self.pause(self.timeout)
            undo.callback(self.unpause)
            yield hit

    def send_heartbeat(self) -> None:
        """Tells the trainer that this viewer is alive, if it has a pause or a breakpoint."""
        if self._pause_depth or self._armed:
            with contextlib.suppress(errors.Error):
                self.ask("status")

    def __del__(self) -> None:
        self._disconnect()

    def _wait_for_hit(self, condition: str) -> tuple[int, int]:
        while True:
            self.ask("status")
            if hit := self.hit:
                return hit
            if not self.status["armed"]:
                self.arm(condition)
            time.sleep(_HIT_POLL_SECONDS)

    def _disarm(self) -> None:
        with contextlib.suppress(errors.Error):
            self.arm(None)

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
    """Sends a client's heartbeats. It has only a weak reference, and ends with the client."""
    while client := reference():
        client.send_heartbeat()
        del client
        time.sleep(_HEARTBEAT_SECONDS)

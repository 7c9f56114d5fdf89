"""One viewer's connection to a trainer, and its hold on the training."""

import contextlib
import pathlib
import socket
import threading
import time
import weakref
from typing import Any

from batchstudio import errors
from batchstudio.link import address, wire

_BEAT_SECONDS = wire.LEASE_SECONDS / 5


class GoneError(errors.Error):
    """The trainer has ended or died."""


class BusyError(errors.Error):
    """The trainer has not answered in time."""


class Client:
    """As a context manager, it holds the trainer still. Holds nest, from any thread.

    Attributes:
        status: What came with the last answer: `steps`, `revision`, `held` and `hit`.
        about: What the trainer records.
    """

    def __init__(self, name: str, path: pathlib.Path, timeout: float) -> None:
        self.name, self.timeout, self._path = name, timeout, path
        self.status: dict[str, Any] = {}
        self._link: socket.socket | None = None
        self._identity = None
        self._talking = threading.RLock()
        self._holds, self._armed = 0, False
        self.about = self._patiently("hello", timeout, "It has recorded nothing yet")["about"]
        threading.Thread(target=_beat, args=[weakref.ref(self)], daemon=True).start()

    def ask(self, op: str, **more: Any) -> wire.Message:
        with self._talking:
            answer = self._exchange({"op": op, **more})
            if self._identity not in (None, answer["status"]["identity"]):
                raise self._gone()
            self.status, self._identity = answer["status"], answer["status"]["identity"]
        if "error" in answer:
            raise errors.Error(answer["error"])
        return answer

    def hold(self, timeout: float) -> None:
        with self._talking:
            if not self._holds:
                self._patiently("hold", timeout, "It answers only while it steps")
            self._holds += 1

    def release(self) -> None:
        with self._talking:
            self._holds -= 1
            # A trainer that cannot be told lets go by itself.
            with contextlib.suppress(errors.Error):
                if not self._holds:
                    self.ask("release")

    def arm(self, condition: str | None) -> None:
        """Has the trainer stop for us when an env meets a condition. `status` then has the hit."""
        self.ask("arm", condition=condition)
        self._armed = condition is not None

    def __enter__(self) -> None:
        self.hold(self.timeout)

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        self._hang_up()

    def _patiently(self, op: str, timeout: float, why: str) -> wire.Message:
        deadline = time.monotonic() + timeout
        while not (answer := self.ask(op, seconds=max(deadline - time.monotonic(), 0)))["ready"]:
            if time.monotonic() >= deadline:
                raise BusyError(
                    f"The trainer {self.name!r} is busy: no answer in {timeout:g} s. {why}, "
                    "and may be compiling or evaluating. Try again, or give a longer timeout."
                )
        return answer

    def _exchange(self, question: wire.Message, again: bool = True) -> wire.Message:
        patience = self.timeout + min(question.get("seconds", 0), wire.LONGEST_WAIT) + 0.5
        try:
            link = self._link = self._link or address.connect(self._path, patience)
            link.settimeout(patience)
            wire.send(link, question)
            return wire.receive(link, wire.MAX_ANSWER_BYTES)
        except BaseException as error:
            # An answer that came later would be taken for the next question's.
            self._hang_up()
            if isinstance(error, TimeoutError | BlockingIOError):
                raise BusyError(
                    f"The trainer {self.name!r} is busy or stopped: "
                    f"no answer in {self.timeout:g} s."
                ) from None
            if not isinstance(error, OSError):
                raise
        if not again:
            raise self._gone()
        # A trainer drops a viewer that has been silent, and may well be alive.
        return self._exchange(question, again=False)

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def _gone(self) -> GoneError:
        return GoneError(f"The trainer {self.name!r} is gone: it has ended or died.")


def _beat(reference: "weakref.ref[Client]") -> None:
    """Tells the trainer that a viewer which holds it is still alive."""
    while client := reference():
        if client._holds or client._armed:
            with contextlib.suppress(errors.Error):
                client.ask("status")
        del client
        time.sleep(_BEAT_SECONDS)

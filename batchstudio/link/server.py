"""The trainer's socket. Each viewer has a thread, and whatever it does costs only its own hold."""

import contextlib
import os
import pathlib
import secrets
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from batchstudio import errors
from batchstudio.link import address, wire

_MAX_VIEWERS = 32
_TICK_SECONDS = 1.0
_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


class Responder(Protocol):
    """What answers for the trainer. A viewer is known by its socket."""

    def about(self) -> wire.Message | None:
        """Returns what the trainer records, or None until it has a row."""

    def answer(self, viewer: socket.socket, question: wire.Message) -> wire.Message:
        """Answers a question. It raises `Error` for one that the viewer can put right."""
        ...

    def status(self, viewer: socket.socket) -> wire.Message:
        """Returns what goes with every answer."""
        ...

    def can_stop_training(self, viewer: socket.socket) -> bool:
        """Returns whether the viewer has paused the trainer, or has set a breakpoint."""
        ...

    def forget(self, viewer: socket.socket) -> None:
        """Undoes the pause and the breakpoint of a viewer that has gone."""


class Server:
    """Listens from the start, so that its name is taken.

    Attributes:
        responder: What answers viewers, once the probe has been given data.
    """

    def __init__(
        self, name: str, contained: Callable[[str], contextlib.AbstractContextManager[None]]
    ) -> None:
        """`contained(job)` keeps an exception in that job from reaching the trainer."""
        self.responder: Responder | None = None
        self._file, self._contained = address.file_name(name), contained
        self._identity = secrets.token_hex(8)
        self._bound: tuple[socket.socket, pathlib.Path, int] | None = None
        self._links: set[socket.socket] = set()
        self._closed, self._binding = threading.Event(), threading.Lock()
        taken = False
        with contained("open its socket"):
            taken = not self._bind()
        if taken:
            raise errors.Error(
                f"The name {name!r} is in use by a trainer that is running. Give this one another, "
                "as Probe(..., name=...), or close that one's probe."
            )
        _servers.add(self)
        threading.Thread(target=self._accept, name="batchstudio socket", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with self._binding:
            self._unbind()
        for link in list(self._links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _bind(self) -> bool:
        """Listens at the name, unless another does. A logout can take the file, and its folder."""
        path = address.folder() / self._file
        with self._binding:
            if self._closed.is_set() or (self._bound and self._bound[1] == path and path.exists()):
                return True
            if address.alive(path):
                return False
            self._unbind()
            self._bound = address.listen(path), path, path.stat().st_ino
        return True

    def _unbind(self) -> None:
        if self._bound is not None:
            (listener, path, inode), self._bound = self._bound, None
            with contextlib.suppress(OSError):
                if path.stat().st_ino == inode:
                    path.unlink()
            listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(OSError, ValueError):
                if (bound := self._bound) and select.select(bound[:1], [], [], _TICK_SECONDS)[0]:
                    self._admit(bound[0].accept()[0])
                    continue
            with self._contained("open its socket"):
                self._closed.wait(0.05 if self._bound else _TICK_SECONDS)
                self._bind()

    def _admit(self, link: socket.socket) -> None:
        if len(self._links) >= _MAX_VIEWERS or self._closed.is_set():
            link.close()
            return
        self._links.add(link)
        threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        """A viewer is known by its socket."""
        try:
            with self._contained("answer a viewer"), contextlib.suppress(OSError):
                while self._heard(link):
                    self._converse(link)
        finally:
            if self.responder:
                self.responder.forget(link)
            self._links.discard(link)
            link.close()

    def _heard(self, link: socket.socket) -> bool:
        """Waits for a question: without end, unless the viewer can keep the trainer waiting."""
        bound = self.responder is not None and self.responder.can_stop_training(link)
        link.settimeout(wire.LEASE_SECONDS if bound else None)
        return bool(link.recv(1, socket.MSG_PEEK))

    def _converse(self, link: socket.socket) -> None:
        link.settimeout(wire.LEASE_SECONDS)
        try:
            deadline = time.monotonic() + wire.LEASE_SECONDS
            question = wire.receive(link, wire.MAX_QUESTION_BYTES, deadline)
        except wire.ProtocolError as error:
            wire.send(link, {"error": str(error)})
            raise
        try:
            answer = self._answer(link, question)
        except errors.Error as error:
            answer = {"error": str(error)}
        status = self.responder.status(link) if self.responder else {}
        wire.send(link, answer | {"status": status | {"identity": self._identity}})

    def _answer(self, link: socket.socket, question: wire.Message) -> wire.Message:
        if question["op"] == "hello":
            deadline = time.monotonic() + wire.seconds_to_wait(question)
            while not (about := self.responder and self.responder.about()):
                if self._closed.wait(0.02) or time.monotonic() > deadline:
                    return {"ready": False}
            return {"ready": True, "about": about}
        if self.responder is None:
            raise errors.Error("The trainer has recorded nothing yet.")
        return self.responder.answer(link, question)


def _forget_in_child() -> None:
    """A worker that kept the sockets open would make a dead trainer seem alive."""
    for server in _servers:
        for link in [*server._links, *(server._bound or ())[:1]]:
            link.close()
        server._bound, server._links, server.responder = None, set(), None
        server._binding = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)

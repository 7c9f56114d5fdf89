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

from batchstudio import errors
from batchstudio.history.link import address, wire
from batchstudio.rl.probe import answers
from batchstudio.rl.probe.faults import Faults
from batchstudio.rl.probe.session import Session

_MOST_VIEWERS = 32
_TICK_SECONDS = 1.0
_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


class Server:
    """Listens from the start, so that its name is taken.

    Attributes:
        session: What it offers, once the probe has been given data.
    """

    def __init__(self, name: str, faults: Faults) -> None:
        self.session: Session | None = None
        self._file, self._faults = address.file_name(name), faults
        self._identity = secrets.token_hex(8)
        self._bound: tuple[socket.socket, pathlib.Path, int] | None = None
        self._links: set[socket.socket] = set()
        self._closed, self._binding = threading.Event(), threading.Lock()
        taken = False
        with faults.contained("open its socket"):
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
            with self._faults.contained("open its socket"):
                self._closed.wait(0.05 if self._bound else _TICK_SECONDS)
                self._bind()

    def _admit(self, link: socket.socket) -> None:
        if len(self._links) >= _MOST_VIEWERS or self._closed.is_set():
            link.close()
            return
        self._links.add(link)
        threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        """A viewer is known by its socket."""
        try:
            with self._faults.contained("answer a viewer"), contextlib.suppress(OSError):
                while self._heard(link):
                    self._converse(link)
        finally:
            if session := self.session:
                session.arm(link, None)
                session.release(link)
            self._links.discard(link)
            link.close()

    def _heard(self, link: socket.socket) -> bool:
        """Waits for a question: without end, unless the viewer can keep the trainer waiting."""
        session = self.session
        bound = session is not None and (link in session.holders or link is session.armed)
        link.settimeout(wire.LEASE_SECONDS if bound else None)
        return bool(link.recv(1, socket.MSG_PEEK))

    def _converse(self, link: socket.socket) -> None:
        link.settimeout(wire.LEASE_SECONDS)
        try:
            deadline = time.monotonic() + wire.LEASE_SECONDS
            question = wire.receive(link, wire.MOST_QUESTION_BYTES, deadline)
        except wire.ProtocolError as error:
            wire.send(link, {"error": str(error)})
            raise
        try:
            answer = self._answer(link, question)
        except errors.Error as error:
            answer = {"error": str(error)}
        status = answers.status(self.session, link) if self.session else {}
        wire.send(link, answer | {"status": status | {"identity": self._identity}})

    def _answer(self, link: socket.socket, question: wire.Message) -> wire.Message:
        if question["op"] == "hello":
            deadline = time.monotonic() + answers.seconds(question)
            while not (self.session and self.session.store.steps):
                if self._closed.wait(0.02) or time.monotonic() > deadline:
                    return {"ready": False}
            self.session.warm()
            return {"ready": True, "about": answers.about(self.session)}
        if self.session is None:
            raise errors.Error("The trainer has recorded nothing yet.")
        return answers.answer(self.session, link, question)


def _forget_in_child() -> None:
    """A worker that kept the sockets open would make a dead trainer seem alive."""
    for server in _servers:
        for link in [*server._links, *(server._bound or ())[:1]]:
            link.close()
        server._bound, server._links, server.session = None, set(), None
        server._binding = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)

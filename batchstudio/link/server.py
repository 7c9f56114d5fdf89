"""The trainer's end of the socket.

Each viewer has its own thread, so a viewer that misbehaves loses only its own pause and connection.
"""

import contextlib
import os
import pathlib
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol

from batchstudio import errors
from batchstudio.link import address, wire

_MAX_VIEWERS = 32
_TICK_SECONDS = 1.0
_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


class Responder(Protocol):
    """Answers viewers for the trainer. A viewer is identified by its socket."""

    def about(self) -> wire.Message | None:
        """Returns what the trainer records, or None until it has a row."""

    def answer(self, viewer: socket.socket, question: wire.Message) -> wire.Message:
        """Answers a question. It raises `Error` for one that the viewer can correct."""
        ...

    def status(self, viewer: socket.socket) -> wire.Message:
        """Returns what goes with every answer."""
        ...

    def can_stop_training(self, viewer: socket.socket) -> bool:
        """Returns whether the viewer has paused the trainer, or has set a breakpoint."""
        ...

    def tick(self) -> None:
        """Is called about once a second."""

    def forget(self, viewer: socket.socket) -> None:
        """Undoes the pause and the breakpoint of a viewer that has gone."""


class _BoundSocket(NamedTuple):
    """A listening socket and its file. The inode tells that file from a later one at the path."""

    listener: socket.socket
    path: pathlib.Path
    inode: int


class Server:
    """Accepts viewers on a trainer's socket. It listens from the start, to reserve the name.

    Attributes:
        responder: Answers the viewers. It is None until the probe has been given data.
    """

    def __init__(
        self,
        name: str,
        rank_suffix: str,
        job: str,
        contained: Callable[[str], contextlib.AbstractContextManager[None]],
    ) -> None:
        """Opens the socket under `name`, with a number if another trainer has that.

        Args:
            name: The name that the user wants.
            rank_suffix: What this rank adds to the name.
            job: Is the same for the ranks that must get the same number, and otherwise empty.
            contained: Keeps the exceptions of a block from reaching the trainer.
        """
        self.responder: Responder | None = None
        self._contained = contained
        self._identity = secrets.token_hex(8)
        self._bound: _BoundSocket | None = None
        self._links: set[socket.socket] = set()
        self._closed = threading.Event()
        self._bind_lock = threading.Lock()
        self._job = job and f"{job} {name}"
        self._job_name, self._rank_suffix = name, rank_suffix
        address.file_name(name + rank_suffix if rank_suffix else name)
        with contained("open its socket"), address.choosing_name(name, self._job) as names:
            while True:
                self._job_name = next(names)
                if self._bind():
                    break
        _servers.add(self)
        self._thread = threading.Thread(target=self._accept, name="batchstudio socket", daemon=True)
        self._thread.start()

    @property
    def name(self) -> str:
        """The name under which it listens, with any number and rank."""
        return self._job_name + self._rank_suffix

    @property
    def path(self) -> pathlib.Path | None:
        """The socket's file, unless it is closed or could not be opened."""
        bound = self._bound
        return bound and bound.path

    def close(self) -> None:
        self._closed.set()
        with self._bind_lock:
            self._unbind()
        for link in list(self._links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        # If that thread freed JAX's arrays while Python exits, the process would abort.
        self._thread.join(_TICK_SECONDS)

    def forget_after_fork(self) -> None:
        """Closes a forked worker's copies of the sockets, and leaves the trainer's own open."""
        for link in list(self._links):
            link.close()
        if self._bound is not None:
            self._bound.listener.close()
        self._bound = None
        self._links = set()
        self.responder = None
        self._bind_lock = threading.Lock()

    def _bind(self) -> bool:
        """Makes sure that the socket's file exists. Returns False if another trainer listens there.

        It is called repeatedly, because a logout can delete the file and its folder.
        """
        path = address.folder() / address.file_name(self.name)
        with self._bind_lock:
            bound = self._bound
            if self._closed.is_set() or (bound and bound.path == path and path.exists()):
                return True
            if address.alive(path):
                return False
            self._unbind()
            try:
                listener = address.listen(path)
            except FileExistsError:
                return False
            # `select` would fail in a trainer that has over 1,024 files open. A timeout does not.
            listener.settimeout(_TICK_SECONDS)
            self._bound = _BoundSocket(listener, path, path.stat().st_ino)
            if self._job:
                address.mark_job(path, self._job_name, self._job)
        return True

    def _unbind(self) -> None:
        if self._bound is not None:
            listener, path, inode = self._bound
            self._bound = None
            with contextlib.suppress(OSError):
                if path.stat().st_ino == inode:
                    address.remove(path)
            # Without the shutdown, a thread in `accept` would keep the socket open for a tick.
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            if responder := self.responder:
                responder.tick()
            with contextlib.suppress(OSError, ValueError):
                if (bound := self._bound) is not None:
                    link, _ = bound.listener.accept()
                    self._admit(link)
                    continue
            with self._contained("open its socket"):
                self._closed.wait(0.05 if self._bound else _TICK_SECONDS)
                self._bind()

    def _admit(self, link: socket.socket) -> None:
        if len(self._links) >= _MAX_VIEWERS or self._closed.is_set():
            with link:
                link.settimeout(_TICK_SECONDS)
                self._refuse(link)
            return
        self._links.add(link)
        threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _refuse(self, link: socket.socket) -> None:
        """Answers a viewer's first question with the reason why there is no room for it."""
        if not self._closed.is_set():
            with contextlib.suppress(wire.ProtocolError):
                wire.receive(link, wire.MAX_QUESTION_BYTES, time.monotonic() + _TICK_SECONDS)
            text = f"The trainer {self.name!r} has room for only {_MAX_VIEWERS} viewers. Close one."
            wire.send(link, {"error": text, "status": {"identity": self._identity}})

    def _serve(self, link: socket.socket) -> None:
        """Answers one viewer until it disconnects, and then undoes its pause and its breakpoint."""
        try:
            with self._contained("answer a viewer"), contextlib.suppress(OSError):
                while self._wait_for_question(link):
                    self._handle_question(link)
        finally:
            if self.responder:
                self.responder.forget(link)
            self._links.discard(link)
            link.close()

    def _wait_for_question(self, link: socket.socket) -> bool:
        """Waits for a question, and returns False if the viewer has disconnected.

        The wait has a time limit only if this viewer can keep the trainer paused.
        """
        can_pause = self.responder is not None and self.responder.can_stop_training(link)
        link.settimeout(wire.LEASE_SECONDS if can_pause else None)
        return bool(link.recv(1, socket.MSG_PEEK))

    def _handle_question(self, link: socket.socket) -> None:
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
        except Exception as error:
            # The viewer is disconnected, but it must not conclude that the trainer has died.
            self._send(link, {"error": f"The trainer cannot answer: {errors.describe(error)}"})
            raise
        self._send(link, answer)

    def _send(self, link: socket.socket, answer: wire.Message) -> None:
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


def names_in_this_process() -> set[str]:
    return {server.name for server in _servers if server.path}


def _forget_in_child() -> None:
    """Closes the sockets in a forked worker, or they would make a dead trainer seem alive."""
    for server in _servers:
        server.forget_after_fork()


os.register_at_fork(after_in_child=_forget_in_child)

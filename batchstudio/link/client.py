"""The viewer's end of the socket: it pauses a trainer's ranks, and sets their breakpoint."""

import contextlib
import os
import pathlib
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from batchstudio import errors
from batchstudio.history.origin import TRAIN_STEP, WALL_TIME, Tags, tags_and_setup
from batchstudio.history.setup import TrainingSetup
from batchstudio.link import address, wire

_Names = Mapping[str, list[str]]

_HEARTBEAT_SECONDS = wire.LEASE_SECONDS / 5
_HIT_POLL_SECONDS = 0.05
# How long one question waits for a rank to pause, before the others are asked again.
_ROUND_SECONDS = 0.25
_CATCH_UP_SECONDS = 5.0
_PROGRAM = "a Python program"


class GoneError(errors.Error):
    """The trainer has ended or died."""


class BusyError(errors.Error):
    """The trainer has not answered in time."""


class Client:
    """A connection to one rank of a trainer. Any thread may use it.

    The trainer ends this viewer's pause and breakpoint when the connection closes.

    Attributes:
        status: What came with the last answer. docs/reference/formats.md lists its keys.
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
        self._has_pause = False
        self._has_breakpoint = False
        # Whether the answer to an earlier question, which timed out, is still to come.
        self._answer_is_late = False
        self.about = self._greet()
        self._tags, self._setup = tags_and_setup(self.about)
        _repeat(weakref.WeakMethod(self.send_heartbeat))

    @property
    def steps(self) -> range:
        return range(*self.status["steps"])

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

    def pause(
        self, turn: int, seconds: float, requester: str = "", has_all_ranks: bool = False
    ) -> None:
        """Asks the rank to stop at a turn, or as soon after it as it can, until `unpause`.

        It waits for that for up to `seconds`. `status` then has the `turn`, and whether the rank is
        `paused`. See `probe.session.Pause` for the other arguments.
        """
        with self._lock:
            who, announce = _describe(requester or "a read"), bool(requester)
            how = {"turn": turn, "who": who, "announce": announce, "has_all_ranks": has_all_ranks}
            self.ask("pause", seconds=seconds, **how)
            self._has_pause = True

    def unpause(self) -> None:
        # If this message does not arrive, it is sent again or the connection is closed.
        with self._lock, contextlib.suppress(errors.Error):
            if self._has_pause:
                self._has_pause = False
                self.ask("unpause")

    def set_breakpoint(self, condition: str, requester: str, names: _Names | None) -> None:
        """Sets the breakpoint at which the trainer pauses. `status` reports a hit."""
        self.ask("breakpoint", condition=condition, who=_describe(requester), names=names)
        self._has_breakpoint = True

    def clear_breakpoint(self) -> None:
        """Clears the breakpoint, and ends the pause that it has caused."""
        self._has_breakpoint = False
        with contextlib.suppress(errors.Error):
            self.ask("breakpoint", condition=None, who="")

    def tags_at(self, step: int) -> tuple[Tags, TrainingSetup]:
        """Returns the tags and the setup at a step. Of a trainer that is gone, the last known."""
        try:
            answer = self.ask("tags", step=max(int(step), 0))
        except errors.Error:
            lasting = {k: v for k, v in self._tags.items() if k not in (TRAIN_STEP, WALL_TIME)}
            return lasting, self._setup
        tags, setup = tags_and_setup(answer["origin"])
        if step >= self.steps.stop - 1:
            self._tags, self._setup = tags, setup
        return tags, setup

    def send_heartbeat(self) -> None:
        """Tells the trainer that this viewer is alive, if it has a pause or a breakpoint."""
        if self._must_stay_connected:
            with contextlib.suppress(errors.Error):
                self.ask("status")

    def __del__(self) -> None:
        self._disconnect()

    @property
    def _must_stay_connected(self) -> bool:
        return self._has_pause or self._has_breakpoint

    def _greet(self) -> wire.Message:
        """Returns what the trainer records, once it has a row."""
        deadline = time.monotonic() + self.timeout
        while True:
            answer = self.ask("hello", seconds=max(deadline - time.monotonic(), 0))
            if answer["ready"]:
                return answer["about"]
            if time.monotonic() >= deadline:
                raise _busy(self.name, self.timeout, "It has recorded nothing yet")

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
        if not self._has_pause:
            wire.send(link, {"op": "unpause"})
            self._receive(link)
        if not self._has_breakpoint:
            wire.send(link, {"op": "breakpoint", "condition": None, "who": ""})
            self._receive(link)

    def _disconnect(self) -> None:
        link, self._link = self._link, None
        self._answer_is_late = False
        if link is not None:
            link.close()

    def _gone(self) -> GoneError:
        return GoneError(f"The trainer {self.name!r} is gone: it has ended or died.")


class RemoteTrainer:
    """The connections to a trainer's ranks. Most trainers have only one.

    Ranks wait for each other in collectives, so they are all paused at one turn. Pauses can be
    nested, from any thread. The properties describe the trainer as it was at the last answer.
    `poll` brings them up to date.

    Attributes:
        clients: The ranks that are read.
        has_all_ranks: Whether the last pause had every rank of the job. If not, it ends by itself.
    """

    def __init__(self, clients: Sequence[Client], others: Sequence[Client] = ()) -> None:
        """`others` are more ranks of the same job. They are only paused, as far as they can be."""
        self.clients = clients
        self.timeout = clients[0].timeout
        self.has_all_ranks = False
        self._others = others
        self._lock = threading.RLock()
        self._pause_depth = 0
        # A breakpoint stops only the rank that meets it. This viewer then pauses the rest.
        self._pauses_for_hit = False
        if clients[0].about["ranks"] > 1:
            _repeat(weakref.WeakMethod(self._end_broken_pause))

    @property
    def is_paused(self) -> bool:
        """Whether the trainer is paused for this viewer."""
        return all(client.status["paused"] for client in self.clients)

    @property
    def has_breakpoint(self) -> bool:
        """Whether the trainer has this viewer's breakpoint."""
        return all(client.status["has_breakpoint"] for client in self.clients)

    @property
    def hit(self) -> tuple[int, int] | None:
        """The env and the step that have met this viewer's breakpoint first, if any."""
        hits = [tuple(client.status["hit"]) for client in self.clients if client.status["hit"]]
        return min(hits, key=lambda hit: hit[::-1], default=None)

    @property
    def paused_by(self) -> list[str]:
        """Who has paused the trainer, not counting short reads."""
        each = (who for client in self.clients for who in client.status["paused_by"])
        return list(dict.fromkeys(map(str, each)))

    @property
    def log_path(self) -> pathlib.Path | None:
        """The folder in which it keeps its run, on its own machine."""
        path = self.clients[0].about["log"]
        return pathlib.Path(path) if isinstance(path, str) else None

    def poll(self) -> None:
        """Asks for each rank's status. After a hit, it also has all ranks stop at one turn."""
        with self._lock:
            for client in self.clients:
                client.ask("status")
            self._pauses_for_hit = self.hit is not None and self.clients[0].about["ranks"] > 1
            if self._pauses_for_hit and not self._pause_depth:
                self._stop_ranks(0.0, "")
            self._release_if_unwanted()

    def pause(self, timeout: float, requester: str = "") -> None:
        """Pauses every rank, or raises `BusyError` if that takes over `timeout` seconds.

        If a `requester` is given, such as "a window", the trainer logs the pause. Without one, the
        pause is for a short read.
        """
        with self._lock, contextlib.ExitStack() as on_error:
            self._pause_depth += 1
            on_error.callback(self.unpause)
            if (requester or self._pause_depth == 1) and not self._stop_ranks(timeout, requester):
                late = next((c for c in self.clients if not c.status["paused"]), self.clients[0])
                raise _busy(late.name, timeout, "It answers only while it steps")
            on_error.pop_all()

    def unpause(self) -> None:
        """Undoes one `pause`. Training continues after the last."""
        with self._lock:
            self._pause_depth -= 1
            self._release_if_unwanted()

    def set_breakpoint(self, condition: str, requester: str, names: _Names | None = None) -> None:
        """Sets the breakpoint. A rank pauses itself when one of its envs meets it.

        `names` has the names of components that the trainer does not know, by their channels.
        """
        for client in self.clients:
            client.set_breakpoint(condition, requester, names)

    def clear_breakpoint(self) -> None:
        for client in self.clients:
            client.clear_breakpoint()
        self._end_pause_for_hit()

    def resume(self) -> None:
        """Ends the pause that the breakpoint has caused, and keeps the breakpoint."""
        for client in self.clients:
            client.ask("resume")
        self._end_pause_for_hit()

    @contextlib.contextmanager
    def paused(self, until: str | None, names: _Names) -> Iterator[tuple[int, int] | None]:
        """Pauses the trainer for a `with` block, at once or when `until` is met. Yields `hit`."""
        with contextlib.ExitStack() as undo:
            hit = None
            if until is not None:
                if not isinstance(until, str):
                    raise errors.Error(
                        "A trainer's breakpoint cannot be a function. Give the condition as text."
                    )
                undo.callback(self.clear_breakpoint)
                hit = self._wait_for_hit(until, names)
            self.pause(self.timeout, _PROGRAM)
            undo.callback(self.unpause)
            yield hit

    def _stop_ranks(self, timeout: float, requester: str) -> bool:
        """Stops the ranks at one turn. Returns whether they have all got there in time.

        Each rank is first asked to stop as soon as it can. One of them may be in a collective that
        waits for the others, so all then go on to the latest of their turns.
        """
        began, patience = time.monotonic(), min(timeout / 2, _CATCH_UP_SECONDS)
        ranks, turn, seconds, insists = [*self.clients, *self._others], 0, 0.0, True
        while True:
            for rank in list(ranks):
                must_meet = len(ranks) > 1 and (insists or not rank.about["answers_when_idle"])
                if not self._ask_to_stop(rank, turn if must_meet else 0, seconds, insists):
                    rank.unpause()
                    ranks.remove(rank)
            turns = {rank.status["turn"] for rank in ranks}
            stopped = [rank.status["paused"] for rank in ranks]
            if all(stopped) and (len(turns) == 1 or not insists):
                break
            waited = time.monotonic() - began
            # A rank that has not been told the turn may be what another is waiting for.
            is_known = max(turns) == turn or len(ranks) == 1
            if waited >= timeout and is_known:
                return False
            turn = max(turns)
            seconds = min(max(timeout - waited, 0), _ROUND_SECONDS) if is_known else 0.0
            # Ranks that take different numbers of steps may never meet.
            insists = insists and not (any(stopped) and waited > patience > 0)
        self.has_all_ranks = len(ranks) == ranks[0].about["ranks"] and len(turns) == 1
        if requester or len(ranks) > 1:
            for rank in ranks:
                rank.pause(rank.status["turn"], 0.0, requester, self.has_all_ranks)
        return True

    def _ask_to_stop(self, rank: Client, turn: int, seconds: float, insists: bool) -> bool:
        """Asks a rank to stop. Returns False for one of the others that must be left running."""
        if rank in self.clients:
            rank.pause(turn, seconds)
            return True
        with contextlib.suppress(errors.Error):
            rank.pause(turn, seconds)
            # Catching up with a rank that is far ahead would push the hit out of the ring.
            hit = self.hit
            return insists and not (hit and rank.steps.stop - hit[1] > rank.about["capacity"] // 2)
        return False

    def _end_broken_pause(self) -> None:
        """Lets all ranks go on if one has lost its pause, since that one will wait for them."""
        with self._lock:
            ranks = *self.clients, *self._others
            is_whole = all(rank.status["paused"] for rank in ranks)
            if self._pause_depth and self.has_all_ranks and not is_whole:
                for rank in ranks:
                    rank.unpause()

    def _end_pause_for_hit(self) -> None:
        with self._lock:
            self._pauses_for_hit = False
            self._release_if_unwanted()

    def _release_if_unwanted(self) -> None:
        if not (self._pause_depth or self._pauses_for_hit):
            for rank in (*self.clients, *self._others):
                rank.unpause()

    def _wait_for_hit(self, condition: str, names: _Names) -> tuple[int, int]:
        self.set_breakpoint(condition, _PROGRAM, names)
        while True:
            self.poll()
            if hit := self.hit:
                return hit
            if not self.has_breakpoint:
                self.set_breakpoint(condition, _PROGRAM, names)
            time.sleep(_HIT_POLL_SECONDS)


def _busy(name: str, timeout: float, why: str) -> BusyError:
    return BusyError(
        f"The trainer {name!r} is busy: no answer in {timeout:g} s. {why}, and may be compiling or "
        "evaluating. Try again, or give a longer timeout."
    )


def _describe(requester: str) -> str:
    """Says who has paused a trainer, well enough to find and end that process."""
    return f"{requester} (process {os.getpid()} on {socket.gethostname()})"


def _repeat(reference: "weakref.WeakMethod[Callable[[], None]]") -> None:
    """Has a thread call a method at each heartbeat, for as long as its object lives."""

    def run() -> None:
        while method := reference():
            method()
            del method
            time.sleep(_HEARTBEAT_SECONDS)

    threading.Thread(target=run, daemon=True).start()

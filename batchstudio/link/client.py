"""The viewer's end of the socket: it pauses a trainer, sets its breakpoint, and reads its ring."""

import contextlib
import dataclasses
import os
import pathlib
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history import measures
from batchstudio.history.model import model_files, models
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Origin
from batchstudio.history.schema.row import Field, Layout
from batchstudio.history.store import Request, Store, completed
from batchstudio.link import address, wire

_HEARTBEAT_SECONDS = wire.LEASE_SECONDS / 5
_HIT_POLL_SECONDS = 0.05
_CATCH_UP_SECONDS = 5.0
_PROGRAM = "a Python program"
_MAX_INDICES = 1 << 17


class GoneError(errors.Error):
    """The trainer has ended or died."""


class BusyError(errors.Error):
    """The trainer has not answered in time."""


class Client:
    """A connection to a trainer. Pauses can be nested, from any thread.

    The trainer ends this viewer's pause and breakpoint when the connection closes.

    Attributes:
        status: What came with the last answer. docs/attach.md lists its keys.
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
        self._has_breakpoint = False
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
                self._ask_until_ready("pause", timeout, why, who=who, announce=bool(requester))
            self._pause_depth += 1

    def unpause(self) -> None:
        """Undoes one `pause`. Training continues after the last."""
        with self._lock:
            self._pause_depth -= 1
            # If this message does not arrive, it is sent again or the connection is closed.
            with contextlib.suppress(errors.Error):
                if not self._pause_depth:
                    self.ask("unpause")

    def set_breakpoint(self, condition: str, requester: str) -> None:
        """Sets the breakpoint at which the trainer pauses. `status` reports a hit."""
        self.ask("breakpoint", condition=condition, who=_describe(requester))
        self._has_breakpoint = True

    def clear_breakpoint(self) -> None:
        """Clears the breakpoint, and ends the pause that it has caused."""
        self._has_breakpoint = False
        with contextlib.suppress(errors.Error):
            self.ask("breakpoint", condition=None, who="")

    def send_heartbeat(self) -> None:
        """Tells the trainer that this viewer is alive, if it has a pause or a breakpoint."""
        if self._must_stay_connected:
            with contextlib.suppress(errors.Error):
                self.ask("status")

    def __del__(self) -> None:
        self._disconnect()

    @property
    def _must_stay_connected(self) -> bool:
        return self._pause_depth > 0 or self._has_breakpoint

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

    The properties describe the trainer as it was at the last answer. `poll` brings them up to date.
    """

    def __init__(self, clients: Sequence[Client]) -> None:
        self.clients = clients
        self.timeout = clients[0].timeout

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
        for client in self.clients:
            client.ask("status")

    def pause(self, timeout: float, requester: str = "") -> None:
        """Pauses every rank, or none. See `Client.pause`."""
        self._let_ranks_reach_the_hit()
        with contextlib.ExitStack() as on_error:
            for client in self.clients:
                client.pause(timeout, requester)
                on_error.callback(client.unpause)
            on_error.pop_all()

    def unpause(self) -> None:
        for client in self.clients:
            client.unpause()

    def set_breakpoint(self, condition: str, requester: str) -> None:
        """Sets the breakpoint. A rank pauses itself when one of its envs meets it."""
        for client in self.clients:
            client.set_breakpoint(condition, requester)

    def clear_breakpoint(self) -> None:
        for client in self.clients:
            client.clear_breakpoint()

    def resume(self) -> None:
        """Ends the pause that the breakpoint has caused, and keeps the breakpoint."""
        for client in self.clients:
            client.ask("resume")

    @contextlib.contextmanager
    def paused(self, until: str | None) -> Iterator[tuple[int, int] | None]:
        """Pauses the trainer for a `with` block, at once or when `until` is met. Yields `hit`."""
        with contextlib.ExitStack() as undo:
            hit = None
            if until is not None:
                if not isinstance(until, str):
                    raise errors.Error(
                        "A trainer's breakpoint cannot be a function. Give the condition as text."
                    )
                undo.callback(self.clear_breakpoint)
                hit = self._wait_for_hit(until)
            self.pause(self.timeout, _PROGRAM)
            undo.callback(self.unpause)
            yield hit

    def _let_ranks_reach_the_hit(self) -> None:
        """Waits for the ranks that are behind, since joined ranks show only their common steps."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while (hit := self.hit) and time.monotonic() < deadline:
            _, step = hit
            running = (client for client in self.clients if not client.status["paused"])
            if all(step < range(*client.status["steps"]).stop for client in running):
                return
            time.sleep(_HIT_POLL_SECONDS)
            self.poll()

    def _wait_for_hit(self, condition: str) -> tuple[int, int]:
        self.set_breakpoint(condition, _PROGRAM)
        while True:
            self.poll()
            if hit := self.hit:
                return hit
            if not self.has_breakpoint:
                self.set_breakpoint(condition, _PROGRAM)
            time.sleep(_HIT_POLL_SECONDS)


class RemoteStore(Store):
    """Reads a trainer's ring over its socket, while the trainer is paused.

    `one_moment` pauses it. Each request is complete when the call returns.
    """

    is_remote = True

    def __init__(self, client: Client, origin: Origin) -> None:
        channels = client.about["channels"].items()
        layout = Layout({name: Field(shape, np.dtype(kind), 0) for name, (kind, shape) in channels})
        super().__init__(origin, layout, _env_ids(client), range(0), f"the trainer {client.name}")
        self.client = client
        self._models_version = 0

    @property
    def steps(self) -> range:
        return range(*self.client.status["steps"])

    @steps.setter
    def steps(self, _: range) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Ignores the value, because only the trainer decides which steps are in its ring."""

    @property
    def nbytes(self) -> int:
        return self.client.about["capacity"] * len(self.env_ids) * self.layout.row_bytes

    @contextlib.contextmanager
    def one_moment(self) -> Iterator[None]:
        self.client.pause(self.client.timeout)
        try:
            self.refresh()
            yield
        finally:
            self.client.unpause()

    def refresh(self) -> None:
        """Learns of new rows. During a pause it learns of changed models too."""
        if not self.client.status["paused"]:
            self.client.ask("status")
        elif (version := self.client.status["models"]) != self._models_version:
            old = self.origin.models
            newest = fetch_models(self.client, old.nominal, old.given_fields)
            newest = newest.from_version(self.origin.mujoco_version)
            self.origin = dataclasses.replace(self.origin, models=newest)
            self._models_version = version
        self.revision = self.client.status["revision"]

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        item = self.layout.record if channel is None else self.layout.record[channel]
        out = np.empty((len(steps), len(envs), *item.shape), item.base)
        if not out.nbytes:
            return completed(out)
        # One question may ask for only so much, so the result is fetched in rectangular pieces.
        max_items = max(wire.MAX_ROWS_BYTES // item.itemsize, 1)
        width = min(len(envs), max_items, _MAX_INDICES)
        height = min(max_items // width, _MAX_INDICES)
        for top in range(0, len(steps), height):
            for left in range(0, len(envs), width):
                wanted = {"steps": steps[top : top + height], "envs": envs[left : left + width]}
                piece = out[top : top + height, left : left + width]
                got = self._ask("rows", wanted, channel=channel)
                piece[...] = got.view(item.base).reshape(piece.shape)
        return completed(out)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        how = {"measure": measure, "reduce": reduce, "count": count, "highest": highest}
        return completed(self._ask("rank", {"steps": steps}, **how).view(measures.RANKED))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        got = self._ask("bands", {"steps": steps}, measure=measure, percents=list(percents))
        return completed(got.view(float).reshape(len(steps), len(percents)))

    def _ask(self, op: str, arrays: dict[str, np.ndarray], **more: Any) -> np.ndarray:
        return self.client.ask(op, arrays=arrays, **more)["arrays"]["bytes"]


def _env_ids(client: Client) -> np.ndarray:
    return client.about["first_env"] + np.arange(client.about["num_envs"])


def fetch_models(client: Client, model: mujoco.MjModel, known: Fields | None = None) -> Models:
    """Fetches the randomised fields at once, since a snapshot must outlive the trainer.

    `known` is `Models.given_fields` from an earlier call. Then only the changes are fetched.
    """
    arrays = client.ask("fields", only_changes=known is not None)["arrays"]
    fields = known or {name: array for name, array in arrays.items() if "/" not in name}
    others = {name: array for name, array in arrays.items() if "/" in name}
    ids = _env_ids(client)
    try:
        changes = models.changes_from_arrays(others, ids)
    except ValueError as error:
        raise wire.ProtocolError(f"The trainer's models cannot be read: {error}.") from error
    return Models(lambda: model, lambda: fields, ids, lambda: changes)


def fetch_model(client: Client) -> mujoco.MjModel:
    """Fetches the trainer's nominal model, whichever version of MuJoCo the trainer has."""
    files = client.ask("model", mujoco_version=mujoco.__version__)["arrays"]
    return model_files.unpack(files.get, "the trainer")


def _describe(requester: str) -> str:
    """Says who has paused a trainer, well enough to find and end that process."""
    return f"{requester} (process {os.getpid()} on {socket.gethostname()})"


def _send_heartbeats(reference: "weakref.ref[Client]") -> None:
    """Sends a client's heartbeats. It has only a weak reference, and ends with the client."""
    while client := reference():
        client.send_heartbeat()
        del client
        time.sleep(_HEARTBEAT_SECONDS)

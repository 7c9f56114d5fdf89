"""`Trainer`, which pauses a training run and sets its breakpoint, in all of its processes."""

import contextlib
import pathlib
import time
from collections.abc import Iterator, Sequence

from batchstudio import errors
from batchstudio.link.client import Client

_HIT_POLL_SECONDS = 0.05
_CATCH_UP_SECONDS = 5.0
_PROGRAM = "a Python program"


class Trainer:
    """The connections to a trainer's ranks. Most trainers have only one.

    The properties describe the trainer as it was at the last answer. `poll` brings them up to date.
    """

    def __init__(self, clients: Sequence[Client]) -> None:
        self.clients = clients
        self.timeout = clients[0].timeout

    @property
    def is_paused(self) -> bool:
        """Whether the trainer is paused for this viewer."""
        return all(client.status["held"] for client in self.clients)

    @property
    def is_armed(self) -> bool:
        """Whether the trainer has this viewer's breakpoint."""
        return all(client.status["armed"] for client in self.clients)

    @property
    def hit(self) -> tuple[int, int] | None:
        """The env and the step that have met this viewer's breakpoint first, if any."""
        hits = [tuple(client.status["hit"]) for client in self.clients if client.status["hit"]]
        return min(hits, key=lambda hit: hit[::-1], default=None)

    @property
    def paused_by(self) -> list[str]:
        """Who has paused the trainer, not counting short reads."""
        each = (who for client in self.clients for who in client.status.get("paused_by", ()))
        return list(dict.fromkeys(map(str, each)))

    @property
    def log_path(self) -> pathlib.Path | None:
        """The folder in which it keeps its run, on its own machine."""
        path = self.clients[0].about.get("log")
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

    def arm(self, condition: str, requester: str) -> None:
        """Sets the breakpoint. A rank pauses itself when one of its envs meets it."""
        for client in self.clients:
            client.arm(condition, requester)

    def disarm(self) -> None:
        for client in self.clients:
            client.disarm()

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
                undo.callback(self.disarm)
                hit = self._wait_for_hit(until)
            self.pause(self.timeout, _PROGRAM)
            undo.callback(self.unpause)
            yield hit

    def _let_ranks_reach_the_hit(self) -> None:
        """Waits for the ranks that are behind, since joined ranks show only their common steps."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while (hit := self.hit) and time.monotonic() < deadline:
            _, step = hit
            running = (client for client in self.clients if not client.status["held"])
            if all(step < range(*client.status["steps"]).stop for client in running):
                return
            time.sleep(_HIT_POLL_SECONDS)
            self.poll()

    def _wait_for_hit(self, condition: str) -> tuple[int, int]:
        self.arm(condition, _PROGRAM)
        while True:
            self.poll()
            if hit := self.hit:
                return hit
            if not self.is_armed:
                self.arm(condition, _PROGRAM)
            time.sleep(_HIT_POLL_SECONDS)

"""Keeps an eye on what is not shown: every env's health, and the selected env's episode ends."""

import dataclasses
import time

import numpy as np

from batchstudio.history.store import Request, Store

_POLL_SECONDS = 0.2


def _none() -> np.ndarray:
    return np.zeros(0, int)


@dataclasses.dataclass(frozen=True, eq=False)
class Findings:
    """What the last look found.

    Attributes:
        health: Each env's `health` at the cursor, by its position in `env_ids`.
        lately: The bits of `health` that are set in any row that is held.
        position: The env that the marks below belong to.
        ended: The steps at which the task ended its episode.
        truncated: The steps at which its episode ran out.
        sickened: The steps at which it turned unhealthy.
    """

    health: np.ndarray = dataclasses.field(default_factory=_none)
    lately: int = 0
    position: int = -1
    ended: np.ndarray = dataclasses.field(default_factory=_none)
    truncated: np.ndarray = dataclasses.field(default_factory=_none)
    sickened: np.ndarray = dataclasses.field(default_factory=_none)


class Watch:
    """Looks a few times a second, and never waits for the answer."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._findings = Findings()
        self._asked: tuple[int, range, int, int] | None = None
        self._asked_at = 0.0
        self._pending: list[Request] = []

    def look(self, position: int, step: int) -> Findings:
        """Returns the newest findings, and asks again if they are out of date."""
        if self._asked and self._pending and all(request.ready() for request in self._pending):
            _, steps, asked_position, _ = self._asked
            health, bits, done, truncated, own = (each.result().ravel() for each in self._pending)
            sickened = np.diff(own != 0, prepend=False) & (own != 0)
            marks = (done & ~truncated, truncated, sickened)
            marked = (steps.start + np.flatnonzero(mark) for mark in marks)
            self._findings = Findings(health, int(bits[0]), asked_position, *marked)
            self._pending = []
        if not self._pending and time.monotonic() - self._asked_at >= _POLL_SECONDS:
            self._ask(position, step)
        return self._findings

    def _ask(self, position: int, step: int) -> None:
        store = self._store
        with store.lock:
            wanted = store.revision, store.steps, position, step
            if wanted == self._asked or step not in store.steps:
                return
            past, env = np.arange(store.steps.start, store.steps.stop), np.array([position])
            self._pending = [
                store.request(np.array([step]), np.arange(len(store.env_ids)), "health"),
                store.health_bits(),
                *(store.request(past, env, name) for name in ("done", "truncated", "health")),
            ]
        self._asked, self._asked_at = wanted, time.monotonic()

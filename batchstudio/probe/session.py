"""What the host knows of a probe's tapes, and how viewers get the trainer to stand still."""

import abc
import threading
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.ring.jax_measures import Table
from batchstudio.history.store import Store
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.tape import Plan

Holder = object
"""Stands for one viewer."""

# A hit has a hold of its own, so that a read which happens to end just then does not undo it.
_HIT: Holder = object()


class Session(abc.ABC):
    """The trainer stands still for as long as any viewer holds it.

    Attributes:
        store: The ring. Where it is in a compiled loop, only a holder can read it.
        armed: The viewer whose breakpoint is set, if any.
        hit: The env and the step at which it was met, until that viewer resumes.
    """

    store: Store

    def __init__(self, plan: Plan, every: int, incidents: Incidents | None) -> None:
        self.plan, self.every, self._incidents = plan, every, incidents
        self.changed = threading.Condition()
        self.holders: set[Holder] = set()
        self.armed: Holder | None = None
        self.hit: tuple[int, int] | None = None
        self._table, self._tables = Table.blank(), 0
        self._closed = False

    def warm(self) -> None:  # noqa: B027
        """Compiles what a viewer will ask for, while the trainer goes on."""

    def hold(self, holder: Holder, seconds: float) -> bool:
        """Returns whether the trainer has come to stand still in time."""
        with self.changed:
            self._join(holder)
            self.changed.wait_for(lambda: self.still or self._closed, seconds)
            if not (held := self.still and not self._closed):
                self.release(holder)
            return held

    def release(self, holder: Holder) -> None:
        with self.changed:
            if holder in self.holders:
                self.holders.remove(holder)
                if not self.holders:
                    self._go_on()
                self.changed.notify_all()

    def arm(self, holder: Holder, table: Table | None) -> None:
        with self.changed:
            if self.armed not in (None, holder):
                if table is None:
                    return
                raise errors.Error("Another viewer has a breakpoint on this trainer.")
            if table is None:
                self.resume(holder)
            self.armed = None if table is None else holder
            self._table = table or Table.blank()
            self._tables += 1

    def resume(self, holder: Holder) -> None:
        """Lets go of the hold that this viewer's breakpoint has taken."""
        with self.changed:
            if holder is self.armed:
                self.hit = None
                self.release(_HIT)

    def close(self) -> None:
        with self.changed:
            self._closed = True
            for holder in list(self.holders):
                self.release(holder)

    @property
    @abc.abstractmethod
    def still(self) -> bool:
        """Whether the ring can be read as one moment."""

    @abc.abstractmethod
    def _go_on(self) -> None:
        """Is called when the last holder has let go."""

    def _join(self, holder: Holder) -> None:
        if not self._closed:
            self.holders.add(holder)

    def _met(self, env: Any, step: Any) -> None:
        """Stops the trainer for the viewer whose breakpoint was met."""
        if self.armed is not None:
            self.hit = min(filter(None, (self.hit, (int(env), int(step)))), key=lambda h: h[::-1])
            self._join(_HIT)


def held_steps(first: int, count: int, capacity: int) -> range:
    return range(first + max(count - capacity, 0), first + count)


def newly_flagged(flagged: np.ndarray, since: int) -> list[tuple[int, int]]:
    """Returns the positions and rows of the incidents from row `since` on, the earliest first."""
    positions = np.flatnonzero(flagged >= since)
    return sorted(
        zip(positions.tolist(), flagged[positions].tolist(), strict=True), key=lambda p: p[1]
    )

"""The Python side of a probe's tapes, and how viewers pause the trainer."""

import abc
import threading
from collections.abc import Hashable

import numpy as np

from batchstudio import errors
from batchstudio.history.ring.jax_conditions import ConditionTable
from batchstudio.history.store import Store
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.tape import Plan

Viewer = Hashable
"""Identifies who has paused the trainer: a viewer, or a breakpoint hit."""

# A hit pauses under its own identity, so that a read which ends just then does not undo the pause.
_HIT: Viewer = object()


class Session(abc.ABC):
    """The state that a trainer shares with its viewers. It is paused while anyone wants that.

    Attributes:
        store: The ring. If it is in a compiled loop, it can be read only during a pause.
        every: The steps between two checks for viewers, incidents and breakpoint hits.
        changed: Guards the session's state, and is notified when that changes.
        paused_by: Those who have asked for a pause.
        armed: The viewer whose breakpoint is set, if any.
        hit: The env and the step at which the breakpoint was met, until that viewer resumes.
    """

    store: Store

    def __init__(self, plan: Plan, every: int, incidents: Incidents | None) -> None:
        self.plan = plan
        self.every = every
        self._incidents = incidents
        self.changed = threading.Condition()
        self.paused_by: set[Viewer] = set()
        self.armed: Viewer | None = None
        self.hit: tuple[int, int] | None = None
        # The breakpoint, and a count of its changes.
        self._table = ConditionTable.blank()
        self._table_version = 0
        self._closed = False

    def warm(self) -> None:  # noqa: B027
        """Compiles what a viewer will ask for, while the trainer goes on."""

    def pause(self, viewer: Viewer, seconds: float) -> bool:
        """Pauses the trainer. Gives up and returns False if that takes over `seconds`."""
        with self.changed:
            self._add_pause(viewer)
            self.changed.wait_for(lambda: self.still or self._closed, seconds)
            paused = self.still and not self._closed
            if not paused:
                self.unpause(viewer)
            return paused

    def unpause(self, viewer: Viewer) -> None:
        """Ends one viewer's pause. The trainer continues when no other pause is left."""
        with self.changed:
            if viewer in self.paused_by:
                self.paused_by.remove(viewer)
                if not self.paused_by:
                    self._continue_training()
                self.changed.notify_all()

    def arm(self, viewer: Viewer, table: ConditionTable | None) -> None:
        """Sets a viewer's breakpoint, or clears it if `table` is None. Only one viewer can."""
        with self.changed:
            if self.armed not in (None, viewer):
                if table is None:
                    return
                raise errors.Error("Another viewer has a breakpoint on this trainer.")
            if table is None:
                self.resume(viewer)
            self.armed = None if table is None else viewer
            self._table = table or ConditionTable.blank()
            self._table_version += 1

    def resume(self, viewer: Viewer) -> None:
        """Ends the pause that this viewer's breakpoint has caused."""
        with self.changed:
            if viewer is self.armed:
                self.hit = None
                self.unpause(_HIT)

    def close(self) -> None:
        with self.changed:
            self._closed = True
            for viewer in list(self.paused_by):
                self.unpause(viewer)

    @property
    @abc.abstractmethod
    def still(self) -> bool:
        """Whether the ring is not being written, so that all reads see the same rows."""

    @abc.abstractmethod
    def _continue_training(self) -> None:
        """Lets the trainer continue. It is called when the last pause has ended."""

    def _add_pause(self, viewer: Viewer) -> None:
        if not self._closed:
            self.paused_by.add(viewer)

    def _pause_for_hit(self, env: int | np.integer, step: int | np.integer) -> None:
        """Pauses the trainer at a breakpoint hit. It keeps the hit of the lowest step, then env."""
        if self.armed is not None:
            if self.hit is None or (step, env) < (self.hit[1], self.hit[0]):
                self.hit = int(env), int(step)
            self._add_pause(_HIT)


def steps_in_ring(first: int, count: int, capacity: int) -> range:
    """Returns the steps that are in a ring after `count` rows, of which the first was `first`."""
    return range(first + max(count - capacity, 0), first + count)


def new_incidents(incident_rows: np.ndarray, since: int) -> list[tuple[int, int]]:
    """Returns (env position, row) for each incident from row `since` on, the earliest first."""
    positions = np.flatnonzero(incident_rows >= since)
    return sorted(
        zip(positions.tolist(), incident_rows[positions].tolist(), strict=True), key=lambda p: p[1]
    )

"""The Python side of a probe's tapes, and how viewers pause the trainer."""

import abc
import dataclasses
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.origin import Origin
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.probe.faults import LOG
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.run_log import RunLog
from batchstudio.probe.tape import Plan

Viewer = Hashable
"""Identifies who has paused the trainer: a viewer, or a breakpoint hit."""

# A hit pauses under its own identity, so that a read which ends just then does not undo the pause.
_HIT: Viewer = object()


_LONG_READ_SECONDS = 2.0


@dataclasses.dataclass
class Pause:
    """One viewer's pause.

    Attributes:
        who: The viewer, in words.
        began: The `time.monotonic` at which it asked.
        announced: Whether the pause has been logged. A short read is not.
    """

    who: str
    began: float = dataclasses.field(default_factory=time.monotonic)
    announced: bool = False


class Savers(NamedTuple):
    """What saves a probe's rows to the disk, if the user wants that."""

    incidents: Incidents | None = None
    log: RunLog | None = None


class Session(abc.ABC):
    """The state that a trainer shares with its viewers. It is paused while anyone wants that.

    Attributes:
        store: The ring. If it is in a compiled loop, it can be read only during a pause.
        every: The steps between two checks for viewers, incidents and breakpoint hits.
        changed: Guards the session's state, and is notified when that changes.
        paused_by: The pauses, by those who have asked for them.
        armed: The viewer whose breakpoint is set, if any.
        hit: The env and the step at which the breakpoint was met, until that viewer resumes.
        models_version: How many times the envs' models have been changed.
        first_step: The step of the first row. It is 0, unless the log continues a run.
    """

    store: RingStore

    def __init__(self, plan: Plan, every: int, savers: Savers) -> None:
        self.plan = plan
        self.every = every
        self._incidents, self.log = savers
        self.first_step = 0 if self.log is None else self.log.first_step
        self.changed = threading.Condition()
        self.paused_by: dict[Viewer, Pause] = {}
        self.armed: Viewer | None = None
        self._armed_by = ""
        self.hit: tuple[int, int] | None = None
        # The breakpoint, and a count of its changes.
        self._table = ConditionTable.blank()
        self._table_version = 0
        self._closed = False
        self.models_version = 0

    def warm(self) -> None:  # noqa: B027
        """Compiles what a viewer will ask for, while the trainer goes on."""

    def set_origin(self, origin: Origin) -> None:
        self.store.origin = origin
        self.models_version += 1

    def pause(self, viewer: Viewer, seconds: float, who: str, announce: bool) -> bool:
        """Pauses the trainer. Gives up and returns False if that takes over `seconds`."""
        with self.changed:
            self._add_pause(viewer, who)
            self.changed.wait_for(lambda: self.still or self._closed, seconds)
            paused = self.still and not self._closed and viewer in self.paused_by
            if not paused:
                self.unpause(viewer)
            elif announce:
                self.paused_by[viewer].who = who
                self._announce(self.paused_by[viewer])
            return paused

    def unpause(self, viewer: Viewer) -> None:
        """Ends one viewer's pause. The trainer continues when no other pause is left."""
        with self.changed:
            pause = self.paused_by.pop(viewer, None)
            if pause is None:
                return
            if not self.paused_by:
                self._continue_training()
            self.changed.notify_all()
            if pause.announced and not any(each.announced for each in self.paused_by.values()):
                LOG.warning("Training goes on, after %.0f s.", time.monotonic() - pause.began)

    def announce_long_pauses(self) -> None:
        """Logs each read that takes long."""
        with self.changed:
            for pause in self.paused_by.values():
                if self.still and time.monotonic() - pause.began > _LONG_READ_SECONDS:
                    self._announce(pause)

    def arm(self, viewer: Viewer, table: ConditionTable | None, who: str = "") -> None:
        """Sets a viewer's breakpoint, or clears it if `table` is None. Only one viewer can."""
        with self.changed:
            if self.armed not in (None, viewer):
                if table is None:
                    return
                raise errors.Error("Another viewer has a breakpoint on this trainer.")
            if table is None:
                self.resume(viewer)
            self.armed = None if table is None else viewer
            self._armed_by = who
            self._table = table or ConditionTable.blank()
            self._table_version += 1

    def resume(self, viewer: Viewer) -> None:
        """Ends the pause that this viewer's breakpoint has caused."""
        with self.changed:
            if viewer is self.armed:
                self.hit = None
                self.unpause(_HIT)

    @abc.abstractmethod
    def save_pending(self) -> None:
        """Saves the incidents and the part of the log that are pending. Any thread may call it."""

    def close(self) -> None:
        if not self._closed:
            self.save_pending()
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

    def _add_pause(self, viewer: Viewer, who: str) -> None:
        if not self._closed:
            self.paused_by.setdefault(viewer, Pause(who))

    def _announce(self, pause: Pause) -> None:
        if not pause.announced:
            pause.announced = True
            LOG.warning("Training is paused by %s.", pause.who)

    def _pause_for_hit(self, env: int | np.integer, step: int | np.integer) -> None:
        """Pauses the trainer at a breakpoint hit. It keeps the hit of the lowest step, then env."""
        if self.armed is not None and not self._closed:
            if self.hit is None or (step, env) < (self.hit[1], self.hit[0]):
                self.hit = int(env), int(step)
            self._add_pause(_HIT, f"the breakpoint of {self._armed_by}")
            self._announce(self.paused_by[_HIT])


def steps_in_ring(first: int, count: int, capacity: int) -> range:
    """Returns the steps that are in a ring after `count` rows, of which the first was `first`."""
    return range(first + max(count - capacity, 0), first + count)

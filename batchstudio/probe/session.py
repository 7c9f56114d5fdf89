"""The ring as a trainer shares it with its viewers, who can pause it and set a breakpoint."""

import abc
import dataclasses
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.origin import Origin
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.schema.arrays import Array
from batchstudio.probe.faults import LOG
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.run_log import RunLog
from batchstudio.probe.settings import this_rank
from batchstudio.probe.tape import Plan

Viewer = Hashable
"""Identifies who has paused the trainer: a viewer, or a breakpoint hit."""

# A hit pauses under its own identity, so that a read which ends just then does not undo the pause.
_HIT: Viewer = object()
_LONG_READ_SECONDS = 2.0

LOG_READER: Viewer = object()
"""The log pauses a tape's devices as a viewer does. It always ends that pause by itself."""

MAX_ALONE_SECONDS = 30.0
"""How long a rank stays paused while others of its job may be waiting for it in a collective."""

# After that it runs for this fraction of the time, or pauses in a row would add up for the others.
_REST_FRACTION = 0.25


@dataclasses.dataclass
class Pause:
    """One viewer's pause.

    Attributes:
        who: The viewer, in words.
        turn: Where the trainer stops. A turn is a point at which it can: before a row of a Python
            loop, or at a tape's regular call. All ranks count their turns in the same way.
        has_all_ranks: Whether the viewer has stopped every rank of the job at that turn. Then none
            waits in a collective, and the pause may last.
        began: The `time.monotonic` at which it asked.
        is_announced: Whether the pause has been logged. A short read is not.
    """

    who: str
    turn: int
    has_all_ranks: bool = False
    began: float = dataclasses.field(default_factory=time.monotonic)
    is_announced: bool = False


class Fetch(NamedTuple):
    """Some arrays on the ring's device, and a function that gets them in NumPy, as arguments."""

    arrays: Sequence[Array]
    take: Callable[..., None]


MakeFetch = Callable[[], Fetch | None]
"""Queues the device's work for a check, without waiting. It returns None if there is none."""


class Savers(NamedTuple):
    """What saves a probe's rows to the disk, if the user wants that."""

    incidents: Incidents | None
    log: RunLog | None

    @property
    def first_step(self) -> int:
        """The step of the first row. It is 0, unless the log continues a run."""
        return 0 if self.log is None else self.log.first_step


class Session(abc.ABC):
    """The state that a trainer shares with its viewers. It is paused while anyone wants that.

    Attributes:
        store: The ring. If it is in a compiled loop, it can be read only during a pause.
        every: The steps between two checks for viewers, incidents and breakpoint hits.
        changed: Guards the session's state, and is notified when that changes.
        paused_by: The pauses, by those who have asked for them.
        breakpoint_owner: The viewer whose breakpoint is set, if any.
        hit: The env and the step at which the breakpoint was met, until that viewer resumes.
        is_closed: Whether the probe has been closed, after which nobody can pause the trainer.
        models_version: How many times the envs' models have been changed.
        layout_version: How many times the channels or their types have changed.
        num_ranks: How many processes the job has, on all hosts.
        answers_when_idle: Whether the ring can be read while the trainer does other things.
    """

    store: RingStore
    answers_when_idle = False

    def __init__(self, plan: Plan, every: int, savers: Savers) -> None:
        self.plan = plan
        self.every = every
        self._incidents, self.log = savers
        self.changed = threading.Condition()
        self.paused_by: dict[Viewer, Pause] = {}
        self.breakpoint_owner: Viewer | None = None
        self._owner_in_words = ""
        self.hit: tuple[int, int] | None = None
        # The breakpoint, and a count of its changes.
        self._table = ConditionTable.blank()
        self._table_version = 0
        self.is_closed = False
        self.models_version = self.layout_version = 0
        self.num_ranks = this_rank().total
        self._alone_since: float | None = None
        self._rest_until = 0.0

    @property
    def announced_pauses(self) -> list[Pause]:
        """The pauses that have been logged, which are all but the short reads."""
        with self.changed:
            return [each for each in self.paused_by.values() if each.is_announced]

    def warm(self) -> None:  # noqa: B027
        """Compiles what a viewer will ask for, while the trainer goes on."""

    def set_origin(self, origin: Origin) -> None:
        self.store.origin = origin
        self.models_version += 1

    def pause(self, viewer: Viewer, wanted: Pause, seconds: float, announce: bool) -> None:
        """Has the trainer stop at a turn, or at its first one after that, and waits for `seconds`.

        The pause stays in force until `unpause`. Calling this again moves it.
        """
        with self.changed:
            if not self.paused_by and (rest := self._rest_until - time.monotonic()) > 0:
                self.changed.wait(min(rest, seconds))
                return
            if self.is_closed:
                return
            turn = max(wanted.turn, self._next_turn)
            pause = self.paused_by.setdefault(viewer, wanted)
            pause.turn = turn
            pause.has_all_ranks |= wanted.has_all_ranks
            if viewer is self.breakpoint_owner and _HIT in self.paused_by:
                self.paused_by[_HIT].turn = turn
            self._apply_pauses()
            self.changed.wait_for(
                lambda: self.has_stopped_for(viewer) or viewer not in self.paused_by, seconds
            )
            if announce and self.has_stopped_for(viewer):
                pause.who = wanted.who
                self._announce(pause)

    def has_stopped_for(self, viewer: Viewer) -> bool:
        """Returns whether the trainer has stopped where a viewer wants it, and so may be read."""
        with self.changed:
            pause = self.paused_by.get(viewer)
            return pause is not None and self._is_readable and pause.turn <= self._turn

    def unpause(self, viewer: Viewer) -> None:
        """Ends one viewer's pause. The trainer continues when no other pause is left."""
        with self.changed:
            pause = self.paused_by.pop(viewer, None)
            if pause is None:
                return
            self._apply_pauses()
            if pause.is_announced and not self.announced_pauses:
                LOG.warning("Training goes on, after %.0f s.", time.monotonic() - pause.began)

    def tick(self) -> None:
        """Logs each read that takes long, and ends the pauses that other ranks cannot wait for."""
        with self.changed:
            now = time.monotonic()
            for viewer, pause in self.paused_by.items():
                if self.has_stopped_for(viewer) and now - pause.began > _LONG_READ_SECONDS:
                    self._announce(pause)
            if self._alone_since is not None and now - self._alone_since > MAX_ALONE_SECONDS:
                LOG.warning("This rank's pause is ended, since the job's other ranks lack it.")
                self.end_pauses()

    def end_pauses(self) -> None:
        """Ends the viewers' pauses. That of the log stays, or the rows it is reading are lost."""
        with self.changed:
            self.hit = None
            for viewer in self.paused_by.keys() - {LOG_READER}:
                self.unpause(viewer)

    def set_breakpoint(self, viewer: Viewer, table: ConditionTable | None, who: str = "") -> None:
        """Sets a viewer's breakpoint, or clears it if `table` is None. Only one viewer can."""
        with self.changed:
            if self.breakpoint_owner not in (None, viewer):
                if table is None:
                    return
                raise errors.Error("Another viewer has a breakpoint on this trainer.")
            if table is None:
                self.resume(viewer)
            self.breakpoint_owner = None if table is None else viewer
            self._owner_in_words = who
            self._table = table or ConditionTable.blank()
            self._table_version += 1

    def resume(self, viewer: Viewer) -> None:
        """Ends the pause that this viewer's breakpoint has caused."""
        with self.changed:
            if viewer is self.breakpoint_owner:
                self.hit = None
                self.unpause(_HIT)

    @abc.abstractmethod
    def save_pending(self) -> None:
        """Saves the incidents and the part of the log that are pending. Any thread may call it."""

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.end_pauses()
            self.changed.notify_all()

    @property
    @abc.abstractmethod
    def _is_readable(self) -> bool:
        """Whether a read would wait for nothing else, and would see the same rows as the next."""

    @property
    @abc.abstractmethod
    def _is_held(self) -> bool:
        """Whether a pause is keeping the trainer, or one of its devices, from going on."""

    @property
    @abc.abstractmethod
    def _turn(self) -> int:
        """The turn at which the trainer is, if it is readable."""

    @property
    @abc.abstractmethod
    def _next_turn(self) -> int:
        """The first turn at which the trainer can stop."""

    @property
    def _wants_incidents(self) -> bool:
        return self._incidents is not None and self._incidents.is_enabled

    def _must_stop_at(self, turn: int) -> bool:
        return any(pause.turn <= turn for pause in self.paused_by.values())

    def _apply_pauses(self) -> None:
        """Follows each change of the pauses, and each stop of the trainer."""
        now = time.monotonic()
        has_all_ranks = any(pause.has_all_ranks for pause in self.paused_by.values())
        if self.num_ranks > 1 and self._is_held and not has_all_ranks:
            self._alone_since = self._alone_since or now
        elif self._alone_since is not None:
            self._rest_until = now + _REST_FRACTION * (now - self._alone_since)
            self._alone_since = None
        self.changed.notify_all()

    def _announce(self, pause: Pause) -> None:
        if not pause.is_announced:
            pause.is_announced = True
            LOG.warning("Training is paused by %s.", pause.who)

    def _pause_for_hit(self, env: int | np.integer, step: int | np.integer) -> None:
        """Pauses the trainer at a breakpoint hit. It keeps the hit of the lowest step, then env."""
        if self.breakpoint_owner is not None and not self.is_closed:
            if self.hit is None or (step, env) < (self.hit[1], self.hit[0]):
                self.hit = int(env), int(step)
            pause = Pause(f"the breakpoint of {self._owner_in_words}", self._next_turn)
            self._announce(self.paused_by.setdefault(_HIT, pause))

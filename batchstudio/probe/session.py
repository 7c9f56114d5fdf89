"""The ring as a trainer shares it with its viewers, who can pause it and set a breakpoint."""

import abc
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.origin import Origin
from batchstudio.history.ring import queries
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.ring.ring_store import RingArrays, RingStore
from batchstudio.history.schema.arrays import Array
from batchstudio.history.store import Query
from batchstudio.probe import sigterm
from batchstudio.probe.faults import LOG
from batchstudio.probe.incidents import FLOOD_STEPS, Incidents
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
        is_announced: Whether the pause has been logged. A short read is not.
    """

    who: str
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
    """

    store: RingStore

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
        self.models_version = 0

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

    def pause(self, viewer: Viewer, seconds: float, who: str, announce: bool) -> bool:
        """Pauses the trainer. Gives up and returns False if that takes over `seconds`."""
        with self.changed:
            self._add_pause(viewer, who)
            self.changed.wait_for(lambda: self.is_readable or self.is_closed, seconds)
            paused = self.is_readable and not self.is_closed and viewer in self.paused_by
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
            if pause.is_announced and not self.announced_pauses:
                LOG.warning("Training goes on, after %.0f s.", time.monotonic() - pause.began)

    def announce_long_pauses(self) -> None:
        """Logs each read that takes long."""
        with self.changed:
            for pause in self.paused_by.values():
                if self.is_readable and time.monotonic() - pause.began > _LONG_READ_SECONDS:
                    self._announce(pause)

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
            for viewer in list(self.paused_by):
                self.unpause(viewer)

    @property
    @abc.abstractmethod
    def is_readable(self) -> bool:
        """Whether the ring is not being written, so that all reads see the same rows."""

    @abc.abstractmethod
    def _continue_training(self) -> None:
        """Lets the trainer continue. It is called when the last pause has ended."""

    @property
    def _wants_incidents(self) -> bool:
        return self._incidents is not None and self._incidents.is_enabled

    def _add_pause(self, viewer: Viewer, who: str) -> None:
        if not self.is_closed:
            self.paused_by.setdefault(viewer, Pause(who))

    def _announce(self, pause: Pause) -> None:
        if not pause.is_announced:
            pause.is_announced = True
            LOG.warning("Training is paused by %s.", pause.who)

    def _pause_for_hit(self, env: int | np.integer, step: int | np.integer) -> None:
        """Pauses the trainer at a breakpoint hit. It keeps the hit of the lowest step, then env."""
        if self.breakpoint_owner is not None and not self.is_closed:
            if self.hit is None or (step, env) < (self.hit[1], self.hit[0]):
                self.hit = int(env), int(step)
            self._add_pause(_HIT, f"the breakpoint of {self._owner_in_words}")
            self._announce(self.paused_by[_HIT])


class LoopSession(Session):
    """The session of a Python loop. It owns its tape, so viewers can read between two writes.

    It checks for incidents and breakpoint hits only once in `every` steps, because a check waits
    for the device. This class is for NumPy and PyTorch.

    Attributes:
        fetches: What else is brought to the host with that one wait, and is handled first.
            With any of these, each block is checked.
    """

    def __init__(self, plan: Plan, every: int, savers: Savers, origin: Origin) -> None:
        super().__init__(plan, every, savers)
        first = savers.first_step
        self.store = RingStore(origin, plan.layout, self._allocate(), origin.models.env_ids)
        self.store.zero, self.store.steps = first, range(first, first)
        # The step that is the tape's row 0. It moves on by a lap now and then. See `Tape`.
        self._row_zero = first
        # The first steps that have not been checked for incidents, and tested for the breakpoint.
        self._unchecked = self._untested = first
        self._applied_table_version = 0
        self._breakpoint = self._table
        # Whether each env met the breakpoint in the last row that was tested.
        self._envs_meeting = np.zeros(plan.envs, bool)
        self.fetches: list[MakeFetch] = []
        self._one_writer = threading.RLock()
        self._is_writing = self._is_waiting = False
        # Set when a pause ends while the trainer waits. It then gets a step before the next pause.
        self._step_owed = False

    @property
    def is_readable(self) -> bool:
        return not self._is_writing

    @contextlib.contextmanager
    def trainers_turn(self) -> Iterator[None]:
        """Waits for any pause to end. No other begins, and SIGTERM waits, in the `with` block."""
        with self._one_writer:
            with self.changed:
                self._is_waiting = True
                self.changed.wait_for(lambda: self._step_owed or not self.paused_by)
                self._is_writing = True
                self._is_waiting = self._step_owed = False
                if self._applied_table_version != self._table_version:
                    self._applied_table_version = self._table_version
                    self._untested = self.store.steps.stop
                    self._breakpoint = self._table
                    self._envs_meeting = np.zeros(self.plan.envs, bool)
            try:
                with sigterm.postponed():
                    yield
            finally:
                with self.changed:
                    self._is_writing = False
                    self.changed.notify_all()

    def is_due(self, next_step: int) -> bool:
        """Returns whether the rows before that step must be written now, and then checked."""
        # Viewers wait for the first row.
        if not self.store.steps:
            return True
        is_watched = self._wants_incidents or bool(self._breakpoint.count)
        return (is_watched and self._is_check_step(next_step)) or self._is_log_due(next_step)

    def write(self, steps: range, make_block: Callable[[], Mapping[str, Array]]) -> None:
        """Writes the block of rows that has these steps. The caller has the ring's lock.

        A store's steps are consecutive. So if a block was lost, the next one drops the older rows.
        """
        store, lap = self.store, self.plan.lap
        start, stop = store.steps.start, store.steps.stop
        follows_a_loss = stop < steps.start
        if follows_a_loss:
            self.check_rows()
            if self.log is not None:
                self.log.read_and_skip(store, steps.start)
        try:
            with self.plan.library.computing():
                self._write_tape(make_block(), steps.start - self._row_zero, 0)
            start, stop = steps.start if follows_a_loss else start, steps.stop
        finally:
            # Even a write that has failed may have changed the slots of the oldest rows.
            store.steps = range(min(max(start, steps.stop - store.capacity), stop), stop)
            self._row_zero = store.zero + max((steps.stop - store.zero) // lap - 1, 0) * lap

    def finish_writing(self) -> None:
        """Returns once the arrays of the last block may be changed."""
        # PyTorch runs operations in the order in which they are queued, so it need not wait.

    def check(self) -> None:
        """Saves incidents, tests the breakpoint and lets the log read, as far as each is due."""
        next_step = self.store.steps.stop
        if self.fetches or self._is_check_step(next_step) or self._is_log_due(next_step):
            self.check_rows(may_put_off=True)
        if self.log is not None and self._is_log_due(next_step):
            with self.store.lock:
                self.log.read(self.store)

    def check_rows(self, may_put_off: bool = False) -> None:
        """Serves `fetches`, saves incidents and tests the breakpoint, with one wait for all.

        With `may_put_off`, a flood of incidents is looked at only once in several steps.
        """
        library = self.plan.library
        with self.store.lock:
            fetch_incidents = functools.partial(self._fetch_incidents, may_put_off)
            makers = *self.fetches, fetch_incidents, self._fetch_breakpoint
            with library.computing():
                fetches = [fetch for make in makers if (fetch := make())]
                arrays = [array for fetch in fetches for array in fetch.arrays]
                found = iter(library.to_host(arrays) if arrays else ())
            for fetch in fetches:
                fetch.take(*(next(found) for _ in fetch.arrays))

    def restart(self, mask: object) -> None:
        """Starts new episodes in the envs of a mask."""
        library = self.plan.library
        with self.store.lock, library.computing():
            before = self._tape.before.restarted(library.convert(mask))
            self._tape = self._tape._replace(before=before)

    def warm(self) -> None:
        self.store.warm(*Query)
        slots = np.zeros(self.every, np.int32)
        self.store.compile(queries.meets, self.plan.layout, slots, self._breakpoint)

    def pause(self, viewer: Viewer, seconds: float, who: str, announce: bool) -> bool:
        with self.changed:
            # Without this wait, a viewer that reads without a break would never let a step run.
            self.changed.wait_for(lambda: not self._step_owed, seconds)
            return super().pause(viewer, seconds, who, announce)

    def save_pending(self) -> None:
        self.check_rows()
        if self._incidents is not None:
            self._incidents.flush()
        if self.log is not None:
            with self.store.lock:
                self.log.flush(self.store)

    def _allocate(self) -> RingArrays:
        with self.plan.library.computing():
            self._tape = self.plan.blank()
        return RingArrays(self._tape.blocks)

    def _write_tape(self, block: Mapping[str, Array], row: int, checked: int) -> None:
        self._tape = self.plan.written(self._tape._replace(count=row), block)

    def _continue_training(self) -> None:
        self._step_owed = self._is_waiting

    def _is_check_step(self, next_step: int) -> bool:
        return (next_step - self.store.zero) % self.every == 0

    def _is_log_due(self, next_step: int) -> bool:
        return self.log is not None and self.log.is_due(next_step, self.plan.capacity)

    def _fetch_incidents(self, may_put_off: bool) -> Fetch | None:
        since, stop = self._unchecked, self.store.steps.stop
        incidents, zero = self._incidents, self._row_zero
        if incidents is None or not self._wants_incidents or since >= stop:
            return None
        is_early = stop - since < min(FLOOD_STEPS, self.plan.capacity // 4)
        if may_put_off and is_early and incidents.flooding_marks(since):
            return None
        self._unchecked = stop

        def save(rows: np.ndarray, marks: np.ndarray) -> None:
            incidents.save(self.store, rows, marks, since - zero, zero)

        return Fetch([self._tape.incident_rows, self._tape.marks], save)

    def _fetch_breakpoint(self) -> Fetch | None:
        store = self.store
        steps = range(max(self._untested, store.steps.start), store.steps.stop)[-self.every :]
        self._untested = store.steps.stop
        if not (self._breakpoint.count and steps):
            return None

        def find_hit(met: np.ndarray) -> None:
            met = met[: len(steps)]
            (row,), envs = np.split(queries.first_rising(met, self._envs_meeting), [1])
            self._envs_meeting = met[-1]
            if row >= 0:
                with self.changed:
                    self._pause_for_hit(store.env_ids[envs.argmax()], steps[row])

        return Fetch([self._meets(store.slots(np.asarray(steps), self.every))], find_hit)

    def _meets(self, slots: np.ndarray) -> Array:
        """Returns `[slots, envs]`: whether each row meets the breakpoint."""
        return queries.meets(self.plan.layout, self._tape.blocks, slots, self._breakpoint)

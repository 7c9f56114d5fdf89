"""The session of a Python loop: it writes and checks blocks of rows, and stops for viewers."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from batchstudio.history.origin import Origin
from batchstudio.history.ring import packing, queries
from batchstudio.history.ring.ring_store import RingArrays, RingStore
from batchstudio.history.schema.arrays import Array
from batchstudio.history.store import Query
from batchstudio.probe import sigterm
from batchstudio.probe.incidents import FLOOD_STEPS
from batchstudio.probe.session import Fetch, MakeFetch, Savers, Session
from batchstudio.probe.tape import Plan, Tape


class LoopSession(Session):
    """The session of a Python loop. It owns its tape, so viewers can read between two writes.

    A read from another thread would wait behind a collective that the trainer has queued, and would
    break the capture of a CUDA graph. Where either can be, viewers read only while the trainer's
    thread waits in `trainers_turn`.

    It checks for incidents and breakpoint hits only once in `every` steps, because a check waits
    for the device. This class is for NumPy and PyTorch.

    Attributes:
        fetches: What else is brought to the host with that one wait, and is handled first.
            With any of these, each block is checked.
    """

    def __init__(self, plan: Plan, every: int, savers: Savers, origin: Origin) -> None:
        super().__init__(plan, every, savers)
        first = savers.first_step
        self.store = RingStore(
            origin, plan.layout, self._allocate(plan.blank), origin.models.env_ids
        )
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
        self._rows_added = 0
        library = plan.library
        can_capture = library.name == "PyTorch" and library.place != "cpu"
        self.answers_when_idle = library.name == "NumPy" or not (self.num_ranks > 1 or can_capture)
        # Ranks must have their points at the same steps, so theirs depend only on what is due.
        if self.log is not None and self.answers_when_idle and self.num_ranks == 1:
            self.log.idle_store = self.store

    @contextlib.contextmanager
    def trainers_turn(self, *, adds_row: bool = True) -> Iterator[None]:
        """Waits for any pause to end. No other begins, and SIGTERM waits, in the `with` block."""
        with self._one_writer:
            try:
                while not self._begin_writing(adds_row):
                    self._wait_for_viewers()
                with sigterm.postponed():
                    yield
            finally:
                with self.changed:
                    self._is_writing = self._is_waiting = False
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
                self._write_tape(make_block(), steps.start - self._row_zero)
            start, stop = steps.start if follows_a_loss else start, steps.stop
        finally:
            # Even a write that has failed may have changed the slots of the oldest rows.
            store.steps = range(min(max(start, steps.stop - store.capacity), stop), stop)
            self._row_zero = store.zero + max((steps.stop - store.zero) // lap - 1, 0) * lap

    def adopt(self, plan: Plan, every: int, keeps_rows: bool) -> None:
        """Goes on with another plan, with or without the rows. Call it in the trainer's turn."""
        store = self.store
        with store.lock:
            self.check_rows()
            if self.log is not None:
                self.log.read(store)
            # The rows wait on the host, so that the device never has two rings.
            steps = store.steps[-plan.capacity if keeps_rows else len(store.steps) :]
            rows = np.zeros((0, plan.envs), plan.layout.record)
            if steps:
                rows = store.request(np.asarray(steps), np.arange(plan.envs)).result()
            slots = (np.asarray(steps, int) - self._row_zero) % plan.capacity
            blocks = packing.blocks_of(plan.layout, plan.capacity, slots, rows)
            if plan.layout != store.layout:
                self.layout_version += 1
                self.set_breakpoint(self.breakpoint_owner, None)
            self.plan, self.every = plan, every
            self._tape.blocks.clear()
            store.arrays = self._allocate(lambda: plan.continuing(self._tape, blocks))
            store.layout, store.capacity = plan.layout, plan.capacity
            store.zero, store.steps = self._row_zero, steps
            store.origin = dataclasses.replace(store.origin, dt=plan.make_row.dt)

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
        # A compile may use the device too.
        if not self.answers_when_idle:
            return
        self.store.warm(*Query)
        slots = np.zeros(self.every, np.int32)
        self.store.compile(queries.meets, self.plan.layout, slots, self._breakpoint)

    def save_pending(self) -> None:
        self.check_rows()
        if self._incidents is not None:
            self._incidents.flush()
        if self.log is not None:
            with self.store.lock:
                self.log.flush(self.store)

    def _allocate(self, make_tape: Callable[[], Tape]) -> RingArrays:
        with self.plan.library.computing():
            self._tape = make_tape()
        return RingArrays(self._tape.blocks)

    def _write_tape(self, block: Mapping[str, Array], row: int) -> None:
        self._tape = self.plan.written(self._tape._replace(count=row), block)

    @property
    def _is_readable(self) -> bool:
        return not self._is_writing and (self._is_waiting or self.answers_when_idle)

    @property
    def _is_held(self) -> bool:
        return self._is_waiting and self._must_stop_at(self._rows_added)

    @property
    def _turn(self) -> int:
        return self._rows_added

    @property
    def _next_turn(self) -> int:
        # It gets a step after each pause, or a viewer that reads without a break would allow none.
        is_leaving = self._is_waiting and not self._is_held
        return self._rows_added + is_leaving

    def _begin_writing(self, adds_row: bool) -> bool:
        """Returns False if the trainer has to wait first."""
        with self.changed:
            # Ranks stop only before a row, which is a point that all of them pass.
            if (adds_row or self.answers_when_idle) and self._must_stop_at(self._rows_added):
                return False
            self._is_writing, self._is_waiting = True, False
            self._rows_added += adds_row
            if self._applied_table_version != self._table_version:
                self._applied_table_version = self._table_version
                self._untested = self.store.steps.stop
                self._breakpoint = self._table
                self._envs_meeting = np.zeros(self.plan.envs, bool)
            return True

    def _wait_for_viewers(self) -> None:
        if not self.answers_when_idle:
            # Once this read is back, no collective is queued. If the device has failed, the trainer
            # learns that from its own next call.
            with contextlib.suppress(Exception):
                first = np.zeros(1, int)
                self.store.request(first + self.store.steps.start, first, "health").result()
        with self.changed:
            self._is_waiting = True
            self._apply_pauses()
            self.changed.wait_for(lambda: not self._is_held)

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
        """Returns `[slots, envs]`: whether each of some consecutive rows meets the breakpoint."""
        # The slots are counted on the device, because a copy from the host may wait for it.
        on_device = (self.plan.library.arange(len(slots)) + int(slots[0])) % self.plan.capacity
        return queries.meets(self.plan.layout, self._tape.blocks, on_device, self._breakpoint)

"""The session of a probe in a Python loop. It owns its tape, so viewers can read between writes."""

from collections.abc import Callable, Mapping

import numpy as np

from batchstudio.history.origin import Origin
from batchstudio.history.ring import packing
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.ring.ring_store import RingArrays, RingStore
from batchstudio.history.schema.arrays import Array, cast, to_numpy
from batchstudio.history.schema.row import Layout
from batchstudio.history.store import Query
from batchstudio.probe import incidents, sigterm
from batchstudio.probe.session import Savers, Session, Viewer, steps_in_ring
from batchstudio.probe.tape import Plan, first_hit


class TapeWriter:
    """Owns the tape of a Python loop, in NumPy or PyTorch.

    Attributes:
        arrays: The tape's ring, for reading.
        checked: The tape's row up to which the host has looked for incidents.
        rows_per_write: How many rows it collects before it writes them, unless it is flushed.
    """

    checked = 0
    rows_per_write = 1

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        with plan.library.computing():
            self.tape = plan.blank()
        self.arrays = RingArrays(self.tape.blocks)

    def write(self, arrays: Mapping[str, Array], borrowed: bool) -> None:
        """Adds a row. With `borrowed`, the caller may change the arrays once this has returned."""
        # PyTorch runs operations in the order in which they are queued, so it need not wait.
        with self._plan.library.computing():
            self.tape = self._plan.written(self.tape, arrays, self.checked)

    def flush(self) -> None:
        """Brings `tape` up to date, if the writer holds rows back."""

    def restart(self, envs: Array) -> None:
        """Starts new episodes in the envs of a mask."""
        self.flush()
        with self._plan.library.computing():
            self.tape = self.tape._replace(before=self.tape.before.restarted(envs))


class LoopSession(Session):
    """The session behind `Probe.record`.

    It checks for incidents and breakpoint hits only once in `every` steps, because a check waits
    for the device.
    """

    def __init__(
        self,
        plan: Plan,
        every: int,
        savers: Savers,
        origin: Origin,
        env_ids: np.ndarray,
        writer: TapeWriter,
    ) -> None:
        super().__init__(plan, every, savers)
        self.writer = writer
        self.store = self._ring = RingStore(origin, plan.layout, writer.arrays, env_ids)
        self._ring.steps = range(self.first_step, self.first_step)
        self._ring.zero = self.first_step
        # How many rows have been written, checked for incidents, and tested for the breakpoint.
        self._count = self._checked = self._tested = 0
        self._applied_table_version = 0
        self._breakpoint = self._table
        # Whether each env met the breakpoint in the last row that was tested.
        self._envs_meeting = np.zeros(plan.envs, bool)
        self._writing = self._waiting = False
        # Set when a pause ends while the trainer waits. It then gets a step before the next pause.
        self._step_owed = False

    @property
    def still(self) -> bool:
        return not self._writing

    def record(self, write: Callable[[], None]) -> None:
        """Waits for any pause to end, and then calls a function that gives the writer one row."""
        with self.changed:
            self._waiting = True
            self.changed.wait_for(lambda: self._step_owed or not self.paused_by)
            self._writing = True
            self._waiting = self._step_owed = False
            if self._applied_table_version != self._table_version:
                self._applied_table_version = self._table_version
                self._tested = self._count
                self._breakpoint = self._table
                self._envs_meeting = np.zeros(self.plan.envs, bool)
        capacity = self.plan.capacity
        try:
            with sigterm.postponed():
                with self._ring.lock:
                    write()
                    self._count += 1
                    self._ring.steps = steps_in_ring(self.first_step, self._count, capacity)
                if self._count % self.every == 0:
                    self._save_incidents()
                    self._test_breakpoint()
                if self.log is not None and self.log.is_due(self.store.steps, capacity):
                    with self._ring.lock:
                        self.log.read(self.store)
        finally:
            with self.changed:
                self._writing = False
                self.changed.notify_all()

    def restart(self, envs: object) -> None:
        """Starts new episodes in the envs of a mask, which were reset without being done."""
        with self._ring.lock:
            self.writer.restart(self.plan.library.convert(envs))

    def warm(self) -> None:
        self._ring.warm(*Query)
        self._ring.compile(_hit_and_meeting, *self._test_arguments)

    def pause(self, viewer: Viewer, seconds: float, who: str, announce: bool) -> bool:
        with self.changed:
            # Without this wait, a viewer that reads without a break would never let a step run.
            self.changed.wait_for(lambda: not self._step_owed, seconds)
            return super().pause(viewer, seconds, who, announce)

    def save_pending(self) -> None:
        self._save_incidents()
        if self.log is not None:
            with self._ring.lock:
                self.log.flush(self.store)

    def _save_incidents(self) -> None:
        with self._ring.lock:
            since, self._checked = self._checked, self._count
            if self._incidents is not None and self._incidents.wanted and since < self._count:
                self.writer.flush()
                tape, dropped = self.writer.tape, self._rows_dropped
                rows, severity = to_numpy(tape.incident_rows), to_numpy(tape.severity)
                found = incidents.found_since(
                    rows, severity, since - dropped, self.first_step + dropped
                )
                self._incidents.save(self.store, found)
                self.writer.checked = self._count - dropped

    def _continue_training(self) -> None:
        self._step_owed = self._waiting

    @property
    def _rows_dropped(self) -> int:
        """How many rows came before the tape's row 0. It grows with each lap after the second."""
        return max(self._count // self.plan.lap - 1, 0) * self.plan.lap

    def _test_breakpoint(self) -> None:
        if not self._breakpoint.count:
            return
        with self._ring.lock:
            found = self._ring.run(_hit_and_meeting, *self._test_arguments)
        (row, position), meeting = np.split(found.result(), [2])
        self._tested = self._count
        self._envs_meeting = meeting.astype(bool)
        if row >= 0:
            step = self.first_step + self._rows_dropped + int(row)
            with self.changed:
                self._pause_for_hit(int(self.store.env_ids[position]), step)

    @property
    def _test_arguments(self) -> tuple[Layout, ConditionTable, np.ndarray, np.ndarray]:
        since = max(self._tested, self.store.steps.start - self.first_step)
        rows = (np.array([since, self._count]) - self._rows_dropped).astype(np.int32)
        return self.plan.layout, self._breakpoint, self._envs_meeting, rows


def _hit_and_meeting(
    layout: Layout, blocks: packing.Blocks, table: ConditionTable, meeting: Array, rows: Array
) -> Array:
    """Returns both results of `first_hit` as one array: the row, the env, then a flag per env."""
    library = packing.library_of(blocks)
    since, count = library.numbers(rows)
    hit, meeting = first_hit(layout, blocks, table, meeting, since, count)
    return library.xp.concat([hit, cast(meeting, "int32")])

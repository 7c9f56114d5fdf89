"""The session of a probe in a Python loop. It owns its tape, so viewers can read between writes."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history.origin import Origin
from batchstudio.history.ring.jax_conditions import ConditionTable
from batchstudio.history.ring.jax_ring import Blocks
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Query
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.session import Session, Viewer, new_incidents, steps_in_ring
from batchstudio.probe.tape import Plan, Tape, first_hit


class LoopSession(Session):
    """The session behind `Probe.record`.

    It checks for incidents and breakpoint hits only once in `every` steps, because a check waits
    for the device.
    """

    def __init__(
        self,
        plan: Plan,
        every: int,
        incidents: Incidents | None,
        origin: Origin,
        env_ids: np.ndarray,
        home: jax.sharding.Sharding,
    ) -> None:
        """Allocates the ring on the devices of `home`. See `rows.ring_devices`."""
        super().__init__(plan, every, incidents)
        self._needs_x64 = any(field.dtype.itemsize > 4 for field in plan.layout.fields.values())
        self._home = home
        device, *others = home.device_set
        with jax.enable_x64(self._needs_x64), jax.default_device(None if others else device):
            # With several devices, the first write shards the ring in the same way as the data.
            self._tape: Tape = jax.device_put(plan.blank(), None if others else device)
        self._write = jax.jit(plan.written, donate_argnums=0)
        self.store = self._ring = RingStore(origin, plan.layout, self._tape.blocks, env_ids)
        self._ring.steps = range(0)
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

    def record(self, arrays: Mapping[str, jax.Array | np.ndarray], borrowed: bool) -> None:
        """Writes one row, after waiting for any pause to end.

        Args:
            arrays: The result of `rows.arrays_of`.
            borrowed: Whether the caller may change the arrays afterwards. If so, this waits until
                they have been copied.
        """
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
        try:
            with self._ring.lock, jax.enable_x64(self._needs_x64):
                self._tape = self._write(self._tape, jax.tree.map(self._on_ring_devices, arrays))
                self._ring.arrays.channels = self._tape.blocks
                self._count += 1
                self._ring.steps = steps_in_ring(0, self._count, self.plan.capacity)
                if borrowed:
                    jax.block_until_ready(self._tape)
            if self._count % self.every == 0:
                self._check()
        finally:
            with self.changed:
                self._writing = False
                self.changed.notify_all()

    def warm(self) -> None:
        self._ring.warm(*Query)
        self._ring.parts[0].compile(_hit_and_meeting, *self._test_arguments)

    def pause(self, viewer: Viewer, seconds: float) -> bool:
        with self.changed:
            # Without this wait, a viewer that reads without a break would never let a step run.
            self.changed.wait_for(lambda: not self._step_owed, seconds)
            return super().pause(viewer, seconds)

    def close(self) -> None:
        if not self._closed:
            self._check()
        super().close()

    def _on_ring_devices(self, array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        elsewhere = (
            isinstance(array, jax.Array) and array.sharding.device_set != self._home.device_set
        )
        return jax.device_put(array, self._home) if elsewhere else array

    def _continue_training(self) -> None:
        self._step_owed = self._waiting

    def _check(self) -> None:
        """Checks the new rows for incidents and for a breakpoint hit."""
        if self._incidents is not None and self._incidents.wanted:
            found = new_incidents(np.array(self._tape.incident_rows), self._checked)
            self._incidents.save(self.store, found)
        self._checked = self._count
        if self._breakpoint.count:
            with self._ring.lock:
                found = self._ring.parts[0].run(_hit_and_meeting, *self._test_arguments)
            (row, position), meeting = np.split(found.result(), [2])
            self._tested = self._count
            self._envs_meeting = meeting.astype(bool)
            if row >= 0:
                with self.changed:
                    self._pause_for_hit(int(self.store.env_ids[position]), row)

    @property
    def _test_arguments(self) -> tuple[Layout, ConditionTable, np.ndarray, np.ndarray]:
        rows = np.array([self._tested, self._count], np.int32)
        return self.plan.layout, self._breakpoint, self._envs_meeting, rows


def _hit_and_meeting(
    layout: Layout, blocks: Blocks, table: ConditionTable, meeting: jax.Array, rows: jax.Array
) -> jax.Array:
    """Returns both results of `first_hit` as one array: the row, the env, then a flag per env."""
    return jnp.concatenate(first_hit(layout, blocks, table, meeting, *rows))

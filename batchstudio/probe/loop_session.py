"""A probe in a Python loop. It owns its tape, so viewers can read whenever it is not written."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history.ring.jax_measures import Table
from batchstudio.history.ring.jax_ring import Blocks
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Origin, Query
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.session import Holder, Session, held_steps, newly_flagged
from batchstudio.probe.tape import Plan, Tape, first_hit


class LoopSession(Session):
    """It looks for incidents and hits every so many steps, since that waits for the device."""

    def __init__(
        self,
        plan: Plan,
        every: int,
        incidents: Incidents | None,
        origin: Origin,
        env_ids: np.ndarray,
        home: jax.sharding.Sharding,
    ) -> None:
        """`home` is where the ring goes. See `rows.home`."""
        super().__init__(plan, every, incidents)
        self._wide = any(field.dtype.itemsize > 4 for field in plan.layout.fields.values())
        self._home, (device, *others) = home, home.device_set
        with jax.enable_x64(self._wide), jax.default_device(None if others else device):
            # Over several devices, the first write spreads the ring as the data is spread.
            self._tape: Tape = jax.device_put(plan.blank(), None if others else device)
        self._write = jax.jit(plan.written, donate_argnums=0)
        self.store = self._ring = RingStore(origin, plan.layout, self._tape.blocks, env_ids)
        self._ring.steps = range(0)
        self._count = self._looked = self._tested = self._tables_sent = 0
        self._breakpoint, self._meeting = self._table, np.zeros(plan.envs, bool)
        self._writing = self._owed = self._waiting = False

    @property
    def still(self) -> bool:
        return not self._writing

    def record(self, arrays: Mapping[str, Any], borrowed: bool) -> None:
        """`borrowed` arrays may change once this returns, so their copy is waited for."""
        with self.changed:
            self._waiting = True
            self.changed.wait_for(lambda: self._owed or not self.holders)
            self._writing, self._waiting, self._owed = True, False, False
            if self._tables_sent != self._tables:
                self._tables_sent, self._tested = self._tables, self._count
                self._breakpoint, self._meeting = self._table, np.zeros(self.plan.envs, bool)
        try:
            with self._ring.lock, jax.enable_x64(self._wide):
                self._tape = self._write(self._tape, jax.tree.map(self._brought_home, arrays))
                self._ring.arrays.channels, self._count = self._tape.blocks, self._count + 1
                self._ring.steps = held_steps(0, self._count, self.plan.capacity)
                if borrowed:
                    jax.block_until_ready(self._tape)
            if self._count % self.every == 0:
                self._look()
        finally:
            with self.changed:
                self._writing = False
                self.changed.notify_all()

    def warm(self) -> None:
        self._ring.warm(*Query)
        self._ring.parts[0].compile(_hit_and_meeting, *self._test)

    def hold(self, holder: Holder, seconds: float) -> bool:
        with self.changed:
            # Or a viewer that reads without a break would keep the trainer from its step.
            self.changed.wait_for(lambda: not self._owed, seconds)
            return super().hold(holder, seconds)

    def close(self) -> None:
        if not self._closed:
            self._look()
        super().close()

    def _brought_home(self, array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        away = isinstance(array, jax.Array) and array.sharding.device_set != self._home.device_set
        return jax.device_put(array, self._home) if away else array

    def _go_on(self) -> None:
        self._owed = self._waiting

    def _look(self) -> None:
        if self._incidents is not None and self._incidents.wanted:
            found = newly_flagged(np.array(self._tape.flagged), self._looked)
            self._incidents.save(self.store, found)
        self._looked = self._count
        if self._breakpoint.count:
            with self._ring.lock:
                found = self._ring.parts[0].run(_hit_and_meeting, *self._test)
            (row, position), meeting = np.split(found.result(), [2])
            self._tested, self._meeting = self._count, meeting.astype(bool)
            if row >= 0:
                with self.changed:
                    self._met(self.store.env_ids[position], row)

    @property
    def _test(self) -> tuple[Layout, Table, np.ndarray, np.ndarray]:
        rows = np.array([self._tested, self._count], np.int32)
        return self.plan.layout, self._breakpoint, self._meeting, rows


def _hit_and_meeting(
    layout: Layout, blocks: Blocks, table: Table, meeting: jax.Array, rows: jax.Array
) -> jax.Array:
    return jnp.concatenate(first_hit(layout, blocks, table, meeting, *rows))

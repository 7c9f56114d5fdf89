"""A probe in a Python loop. It owns its tape, so viewers can read whenever it is not written."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from batchstudio.history.ring_store import RingStore
from batchstudio.history.store import Origin
from batchstudio.rl.probe.incidents import Incidents
from batchstudio.rl.probe.session import Holder, Session, held_steps, newly_flagged
from batchstudio.rl.probe.tape import NO_HIT, Plan, Tape


class LoopSession(Session):
    """It looks for incidents and hits every so many steps, since that waits for the device."""

    def __init__(
        self,
        plan: Plan,
        every: int,
        incidents: Incidents | None,
        origin: Origin,
        env_ids: np.ndarray,
        device: Any,
    ) -> None:
        """`device` is where the ring goes, or None for wherever the data is."""
        super().__init__(plan, every, incidents)
        self._wide = any(field.dtype.itemsize > 4 for field in plan.layout.fields.values())
        with jax.enable_x64(self._wide), jax.default_device(device):
            self._tape: Tape = jax.device_put(plan.blank(), device)
        self._write = jax.jit(plan.written, donate_argnums=0)
        self.store = self._ring = RingStore(origin, plan.layout, self._tape.blocks, env_ids)
        self._ring.steps = range(0)
        self._count = self._looked = self._tables_sent = 0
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
                self._tables_sent, met = self._tables, np.zeros(self.plan.envs, bool)
                self._tape = self._tape._replace(table=self._table, met=met, hit=NO_HIT)
        try:
            with self._ring.lock, jax.enable_x64(self._wide):
                self._tape = self._write(self._tape, arrays)
                self._ring.blocks, self._count = self._tape.blocks, self._count + 1
                self._ring.steps = held_steps(0, self._count, self.plan.capacity)
                if borrowed:
                    jax.block_until_ready(self._tape)
            if self._count % self.every == 0:
                self._look()
        finally:
            with self.changed:
                self._writing = False
                self.changed.notify_all()

    def hold(self, holder: Holder, seconds: float) -> bool:
        with self.changed:
            # Or a viewer that reads without a break would keep the trainer from its step.
            self.changed.wait_for(lambda: not self._owed, seconds)
            return super().hold(holder, seconds)

    def close(self) -> None:
        if not self._closed:
            self._look()
        super().close()

    def _go_on(self) -> None:
        self._owed = self._waiting

    def _look(self) -> None:
        if self._incidents is not None and self._incidents.wanted:
            found = newly_flagged(np.array(self._tape.flagged), self._looked)
            self._incidents.save(self.store, found)
        self._looked = self._count
        if self._table.count and (hit := np.array(self._tape.hit))[0] >= 0:
            self._tape = self._tape._replace(hit=NO_HIT)
            with self.changed:
                self._met(self.store.env_ids[hit[1]], hit[0])

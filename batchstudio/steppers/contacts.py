"""Computes a row's contacts with a forward pass of the engine that stepped it."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.history.contacts import Contacts
from batchstudio.history.schema import state
from batchstudio.steppers import compiling
from batchstudio.steppers.engines import warp_patches
from batchstudio.steppers.engines.engine import Engine, Slots


class ContactPass:
    """A forward pass that gives the contacts of one row.

    It runs on one env, so its cost does not grow with the batch. It compiles when first called.
    """

    def __init__(
        self,
        engine: Engine,
        model: mujoco.MjModel,
        base: mjx.Model,
        programs: dict[Hashable, Any],
    ) -> None:
        """`programs` is a compile cache. Passes that differ only in field values share an entry."""
        self._engine, self._model, self.base = engine, model, base
        self._programs = programs
        self._lock = threading.Lock()

    def __call__(self, own: Mapping[str, np.ndarray], row: Mapping[str, np.ndarray]) -> Contacts:
        """Returns the row's contacts, given the fields in which its model differs from `base`."""
        parts = state.of_row(self._model, row)
        base = self.base
        key = "contacts", id(base), frozenset(own)
        with self._lock:
            if key not in self._programs:
                # The entry keeps the model alive, so that no other object can get its id.
                self._programs[key] = self._compile(own, parts), base
        compiled, _ = self._programs[key]
        slots = jax.device_get(compiled(own, parts))
        pyramidal = self._model.opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL
        return _decoded(Slots(*(a[slots.active] for a in slots)), pyramidal, self._engine.name)

    def _compile(self, *example: Mapping[str, np.ndarray]) -> jax.stages.Compiled:
        def slots(own: dict[str, jax.Array], parts: dict[str, jax.Array]) -> Slots:
            return self._engine.slots(self._model, self.base.tree_replace(own), parts)

        with warp_patches.silenced(), compiling.disk_cache():
            lowered = jax.jit(slots).lower(*example)
            return compiling.announced(f"the {self._engine.name} contacts", lowered.compile)


def _decoded(slots: Slots, pyramidal: bool, source: str) -> Contacts:
    """Turns the forces of constraint rows into a force on each contact."""
    dim, rows = slots.dim[:, None], slots.rows.astype(float)
    if pyramidal:
        # Each friction direction has two edges of the pyramid, and all edges push outwards.
        rows = np.where(np.arange(10) < np.maximum(2 * (dim - 1), 1), rows, 0.0)
        tangents = (rows[:, 0:4:2] - rows[:, 1:4:2]) * slots.friction[:, :2]
        local = np.column_stack([rows.sum(axis=1), tangents])
    else:
        local = rows[:, :3]
    local = np.where(np.arange(3) < dim, local, 0.0)
    local[:, 0] -= slots.adhesion
    frame = slots.frame.astype(float)
    force = np.einsum("ci,cij->cj", local, frame)
    return Contacts(slots.geom, slots.pos.astype(float), frame[:, 0], local[:, 0], force, source)

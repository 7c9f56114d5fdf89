"""Computes what rows do not store, with a forward pass of the engine that stepped them."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.history import forward
from batchstudio.history.forward import CONTACTS, Contacts, Quantities
from batchstudio.history.model.models import Models
from batchstudio.history.schema import state
from batchstudio.history.schema.arrays import namespace
from batchstudio.steppers import compiling
from batchstudio.steppers.engines import warp_patches
from batchstudio.steppers.engines.engine import ContactSlots, DeviceEngine

_Arrays = Mapping[str, np.ndarray]
_OwnFields = Callable[[Models, np.ndarray, np.ndarray], _Arrays]
"""`fn(models, envs, steps)`, which gives `[rows, ...]` of the fields that differ from the base."""

# Warp takes milliseconds for each row on a CPU, and a batch cannot be stopped.
_ROWS_ON_A_CPU = {"mjx": 256, "warp": 64}
_ROWS_ON_AN_ACCELERATOR = 4096
# The limit on a batch's `Data`. The solver's scratch memory is a few times that.
_MAX_DATA_BYTES = 128 << 20


class EnginePass:
    """The `ForwardPass` of MJX or Warp. Each of its programs compiles when it is first needed.

    A frame's contacts are computed for that row alone, so their cost does not grow with the batch.
    """

    def __init__(
        self,
        engine: DeviceEngine,
        model: mujoco.MjModel,
        base: mjx.Model,
        own_fields: _OwnFields,
        programs: dict[Hashable, Any],
    ) -> None:
        """`programs` is a compile cache. Passes that differ only in field values share entries."""
        self._engine, self._model, self._base = engine, model, base
        self._own_fields = own_fields
        self._programs = programs
        self._pyramidal = bool(model.opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL)
        self._locks: dict[Hashable, threading.Lock] = {}

    def contacts(self, models: Models, env: int, step: int, row: _Arrays) -> Contacts:
        own = self._own_fields(models, np.array([env]), np.array([step]))
        parts = {part: value[None] for part, value in state.of_row(self._model, row).items()}
        found = self._run(self._slots, "contacts", own, parts)
        slots = ContactSlots(*(each[found.active] for each in found))
        local = _local_forces(slots._replace(rows=slots.rows.astype(float)), self._pyramidal)
        frame, pos = slots.frame.astype(float), slots.pos.astype(float)
        force = np.einsum("ci,cij->cj", local, frame)
        return Contacts(slots.geom, pos, frame[:, 0], local[:, 0], force, self._engine.name)

    def batch_size(self, models: Models) -> int:
        return self._batch_size

    def quantities(
        self, models: Models, envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
    ) -> Quantities:
        own = self._own_fields(models, envs, steps)
        parts = {
            part: rows[part]
            if 0 < value.size == rows[part][0].size
            else np.broadcast_to(value, (len(rows), *value.shape))
            for part, value in state.defaults(self._model).items()
        }

        def computed(
            indices: np.ndarray, size: int
        ) -> tuple[Quantities, np.ndarray, list[np.ndarray]]:
            padded = np.resize(indices, size)
            given = ({name: v[padded] for name, v in each.items()} for each in (own, parts))
            fields, dropped, slots = self._run(self._summary, "derived channels", *given)
            active, row, *rest = slots
            # A row whose contacts did not fit in the buffers of a batch is computed again alone.
            again = (dropped[: len(indices)] != 0) & (size > 1)
            used = active & (row < len(indices)) & ~np.resize(again, size)[row]
            contacts = [indices[row[used]], *(each[used] for each in rest)]
            return {n: np.array(v[: len(indices)]) for n, v in fields.items()}, again, contacts

        found, again, contacts = computed(np.arange(len(rows)), self._batch_size)
        for index in np.flatnonzero(again):
            alone, _, more = computed(np.array([index]), 1)
            contacts = [np.concatenate(pair) for pair in zip(contacts, more, strict=True)]
            for name, values in alone.items():
                found[name][index] = values[0]
        return found | {CONTACTS: forward.contact_table(len(rows), *contacts)}

    @functools.cached_property
    def _batch_size(self) -> int:
        is_cpu = jax.default_backend() == "cpu"
        wanted = _ROWS_ON_A_CPU[self._engine.name] if is_cpu else _ROWS_ON_AN_ACCELERATOR
        data = mjx.make_data(self._model, impl=self._engine.impl)
        return max(min(wanted, _MAX_DATA_BYTES // sum(a.nbytes for a in jax.tree.leaves(data))), 1)

    def _run(self, function: Callable[..., Any], what: str, own: _Arrays, parts: _Arrays) -> Any:
        key = what, id(self._base), frozenset(own), len(parts["qpos"])
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._programs:
                with warp_patches.no_overflow_warnings(), compiling.disk_cache():
                    lowered = jax.jit(function).lower(own, parts)
                    program = compiling.with_progress(
                        f"the {self._engine.name} {what}", lowered.compile
                    )
                # The entry keeps the model alive, so that no other object can get its id.
                self._programs[key] = program, self._base
        program, _ = self._programs[key]
        return jax.device_get(program(own, parts))

    def _forward(self, own: dict[str, jax.Array], parts: dict[str, jax.Array]) -> mjx.Data:
        count, limits = len(parts["qpos"]), state.SOLVER_LIMITS.items()
        base = self._base.tree_replace(
            {f"opt.{name}": max(getattr(self._base.opt, name), least) for name, least in limits}
        )

        def of_row(own: dict[str, jax.Array], parts: dict[str, jax.Array]) -> mjx.Data:
            return self._engine.forward(self._model, base.tree_replace(own), parts, count)

        return jax.vmap(of_row)(own, parts)

    def _slots(self, own: dict[str, jax.Array], parts: dict[str, jax.Array]) -> ContactSlots:
        return self._engine.slots(self._forward(own, parts))

    def _summary(
        self, own: dict[str, jax.Array], parts: dict[str, jax.Array]
    ) -> tuple[dict[str, jax.Array], jax.Array, tuple[jax.Array, ...]]:
        """Returns the fields of a batch of rows, their engine's `health`, and their contacts."""
        data = self._forward(own, parts)
        slots = self._engine.slots(data)
        force = _local_forces(slots, self._pyramidal)[:, 0]
        health = jax.numpy.broadcast_to(self._engine.health(data), data.time.shape)
        fields = {name: getattr(data, name) for name in forward.FIELDS}
        return fields, health, (slots.active, slots.row, slots.geom, slots.dist, force)


def _local_forces(slots: ContactSlots, pyramidal: bool) -> Any:
    """Turns the forces of constraint rows into `[n, 3]` forces in each contact's own frame."""
    xp, dim, rows = namespace(slots.rows), slots.dim[:, None], slots.rows
    if pyramidal:
        # Each friction direction has two edges of the pyramid, and all edges push outwards.
        rows = xp.where(np.arange(10) < xp.maximum(2 * (dim - 1), 1), rows, 0.0)
        normal = xp.sum(rows, axis=1)
        tangents = (rows[:, 0:4:2] - rows[:, 1:4:2]) * slots.friction[:, :2]
    else:
        normal, tangents = rows[:, 0], rows[:, 1:3]
    return xp.concat([(normal - slots.adhesion)[:, None], xp.where(dim > 1, tangents, 0.0)], axis=1)

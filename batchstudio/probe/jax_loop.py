"""The tape of a Python loop whose ring is in JAX."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from batchstudio import errors
from batchstudio.history.ring import jax_devices
from batchstudio.history.ring.jax_arrays import JaxArrays
from batchstudio.history.ring.jax_devices import Device
from batchstudio.history.schema.arrays import Array
from batchstudio.probe.loop_session import TapeWriter
from batchstudio.probe.tape import Plan


class JaxTapeWriter(TapeWriter):
    """Writes each row with a compiled program, to which the tape is donated."""

    def __init__(self, plan: Plan, qpos: Array) -> None:
        """Allocates the ring on the devices that `qpos` is on."""
        self._needs_x64 = any(field.dtype.itemsize > 4 for field in plan.layout.fields.values())
        self._sharding = _sharding_for(qpos)
        device, *others = self._sharding.device_set
        with jax.enable_x64(self._needs_x64), jax.default_device(None if others else device):
            # With several devices, the first write shards the ring in the same way as the data.
            self.tape = jax.device_put(plan.blank(), None if others else device)
        self._write = jax.jit(jax.named_scope("batchstudio.write")(plan.written), donate_argnums=0)
        self.arrays = JaxArrays(self.tape.blocks)

    def write(self, arrays: Mapping[str, Array], borrowed: bool) -> None:
        with jax.enable_x64(self._needs_x64):
            placed = jax.tree.map(self._on_ring_devices, arrays)
            self.tape = self._write(self.tape, placed, np.int32(self.checked))
            self.arrays.channels = self.tape.blocks
            if borrowed:
                jax.block_until_ready(self.tape)

    def _on_ring_devices(self, array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        elsewhere = (
            isinstance(array, jax.Array) and array.sharding.device_set != self._sharding.device_set
        )
        return jax.device_put(array, self._sharding) if elsewhere else array


def check_concrete(values: Iterable[object]) -> None:
    if any(isinstance(value, Tracer) for value in values):
        raise errors.Error("record is for a Python loop. Inside jit, use init and write.")


def keeping_doubles(arrays: Iterable[Array]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which JAX does not round NumPy's 64-bit arrays to 32 bits."""
    needs_x64 = any(isinstance(a, np.ndarray) and a.dtype.itemsize > 4 for a in arrays)
    return jax.enable_x64(needs_x64 or jax.enable_x64.value)


def first_device(qpos: Array) -> Device:
    """Returns the first of the devices that a loop's ring is on."""
    return min(_sharding_for(qpos).addressable_devices, key=lambda each: each.id)


def _sharding_for(qpos: Array) -> jax.sharding.Sharding:
    if not isinstance(qpos, jax.Array):
        backend = "cpu" if jax_devices.cpu_offered() else None
        return jax.sharding.SingleDeviceSharding(jax.local_devices(backend=backend)[0])
    if isinstance(qpos.sharding, jax.NamedSharding):
        return jax.NamedSharding(qpos.sharding.mesh, jax.P())
    return qpos.sharding

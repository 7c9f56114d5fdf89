"""The simulation that is measured."""

import dataclasses
import functools
import pathlib
from typing import Any

import numpy as np
from mujoco import mjx

from batchstudio.api.simulation import Simulation
from batchstudio.history.model.models import Models
from batchstudio.history.ring import jax_devices
from batchstudio.history.ring.jax_arrays import JaxArrays
from batchstudio.history.ring.ring_store import RingStore

HUMANOID = pathlib.Path(mjx.__file__).parent / "test_data" / "humanoid" / "humanoid.xml"


class Subject:
    """The user's options, and the simulation made from them when a section first needs it."""

    def __init__(self, options: dict[str, Any], mjlab_python: str | None = None) -> None:
        self.options = options
        self.mjlab_python = mjlab_python

    @functools.cached_property
    def sim(self) -> Simulation:
        return self.with_options()

    def with_options(self, **changes: Any) -> Simulation:
        """Returns a new simulation with some options changed."""
        return Simulation(**self.options | changes)

    def tiled(self, rows: int, envs: int) -> RingStore | None:
        """Returns a ring of the given size, filled by repeating the simulation's rows.

        No step has to be compiled for such a ring. It returns None if the ring would not fit.
        """
        store = self.sim.batch.store
        if 3 * rows * envs * store.layout.row_bytes > jax_devices.free_bytes():
            return None
        self.sim.step(max(store.capacity - len(store.steps), 0))
        slots, ids = np.arange(rows) % store.capacity, np.arange(envs)
        blocks = {k: block[slots][:, ids % len(store.env_ids)] for k, block in store.blocks.items()}
        models = Models(lambda: store.origin.models.nominal, dict, ids)
        ring = RingStore(
            dataclasses.replace(store.origin, models=models), store.layout, JaxArrays(blocks), ids
        )
        ring.steps = range(rows)
        return ring

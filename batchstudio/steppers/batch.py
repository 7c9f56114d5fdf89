"""The stepped batch: owns the compiled programs and the ring that they write."""

import warnings
from typing import Any

import jax
import numpy as np

from batchstudio.history.history import held_step
from batchstudio.history.ring_store import RingStore
from batchstudio.history.store import Origin
from batchstudio.steppers import backends, compiling, memory
from batchstudio.steppers.env import Task
from batchstudio.steppers.program import Program, Push, Rings


class Batch:
    """A task's envs on the default device. Everything is compiled by the time it is made.

    Attributes:
        store: The ring.
        resume_bytes: What is held on the device beside the channels, so that a rewind is exact.
        scratch_bytes: The memory that XLA sets aside while a step runs.
    """

    def __init__(self, task: Task, num_envs: int, history: float, seed: int) -> None:
        model, dt = task.env.mj_model, float(task.env.dt)
        engine = backends.of_model(task.env.mjx_model)
        backends.check_moves(model)
        for feature in engine.ignored(model):
            warnings.warn(feature, stacklevel=3)

        program = Program(task, num_envs)
        capacity = memory.capacity(history, dt)
        row_bytes = program.channels.row_bytes + program.resume.row_bytes
        memory.check(num_envs, capacity, dt, row_bytes, program.state_bytes)

        self._key = jax.random.PRNGKey(seed)
        xfrc = program.push_type.xfrc
        self._no_push = Push(np.int32(-1), np.zeros(xfrc.shape, xfrc.dtype))
        self._push = self._no_push
        shapes = jax.eval_shape(lambda: program.allocate(capacity))
        start = jax.jit(program.start, donate_argnums=0).lower(shapes, self._key)
        step = jax.jit(program.step, donate_argnums=0).lower(
            shapes, np.int32(0), np.int32(0), self._push
        )
        self._start, self._step = compiling.announced(
            f"the step of {num_envs:,} {task.name} envs for {jax.devices()[0].device_kind}",
            lambda: (start.compile(), step.compile()),
        )

        rings = self._start(jax.jit(program.allocate, static_argnums=0)(capacity), self._key)
        self._resume = rings.resume
        self.store = RingStore(
            Origin(model, dt, task.name, engine.name), program.channels, rings.channels
        )
        self.resume_bytes = capacity * num_envs * program.resume.row_bytes
        analysis: Any = self._step.memory_analysis()
        self.scratch_bytes: int = analysis.temp_size_in_bytes

    def step(self, count: int) -> jax.Array:
        """Queues `count` steps, and returns an array that is ready once they are done."""
        with self.store.lock:
            slot = self.store.steps[-1] % self.store.capacity
            rings, done = self._step(self._rings, np.int32(slot), np.int32(count), self._push)
            self._resume = rings.resume
            self.store.advance(rings.channels, count)
        return done

    def wait(self) -> None:
        with self.store.lock:
            jax.block_until_ready(self.store.blocks)

    def rewind(self, step: int) -> None:
        with self.store.lock:
            self.store.rewind(held_step(self.store, step))

    def reset(self) -> None:
        """Starts again from row 0, with the same seed."""
        with self.store.lock:
            rings = self._start(self._rings, self._key)
            self._resume = rings.resume
            self.store.restart(rings.channels)

    def push(self, env: int, xfrc: np.ndarray) -> None:
        """Makes `[nbody, 6]` world forces and torques one env's `xfrc_applied` until `release`."""
        self._push = Push(np.int32(env), xfrc.astype(self._no_push.xfrc.dtype))

    def release(self) -> None:
        self._push = self._no_push

    @property
    def _rings(self) -> Rings:
        return Rings(self.store.blocks, self._resume)

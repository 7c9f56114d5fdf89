"""The stepped batch: owns the compiled programs and the ring that they write."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history.history import held_step
from batchstudio.history.models import Models
from batchstudio.history.ring_store import RingStore
from batchstudio.history.store import Origin
from batchstudio.steppers import compiling, engine, memory, warp_faults
from batchstudio.steppers.contacts import ContactPass
from batchstudio.steppers.env import Task
from batchstudio.steppers.program import Inputs, Memory, Program, Push


class Batch:
    """A task's envs on the default device. Everything is compiled by the time it is made.

    Attributes:
        store: The ring.
        resume_bytes: What is held on the device beside the channels, so that a rewind is exact.
        scratch_bytes: The memory that XLA sets aside while a step runs.
    """

    _start: Any
    _step: Any
    _wake: Any

    def __init__(self, task: Task, num_envs: int, history: float, seed: int) -> None:
        model, dt = task.env.mj_model, float(task.env.dt)
        engine.check_moves(model)
        for feature in task.engine.ignored(model):
            warnings.warn(feature, stacklevel=3)
        self.task = task
        self._key = jax.random.PRNGKey(seed)
        self._no_push = Push(np.int32(-1), np.zeros((model.nbody, 6), jnp.result_type(float)))
        self._push = self._no_push

        with warp_faults.silenced():
            program = Program(task, num_envs, self._inputs)
            capacity = memory.capacity(history, dt)
            row_bytes = program.channels.row_bytes + program.resume.row_bytes
            memory.check(num_envs, capacity, dt, row_bytes, program.state_bytes)
            self._memory = self._compile(program, capacity, num_envs)

        origin = Origin(
            models=Models(model, task.randomised.on_host(task.env.mjx_model, num_envs)),
            dt=dt,
            task=task.name,
            backend=task.engine.name,
            contacts=ContactPass(task),
            remedies=task.engine.remedies(program.data_type),
        )
        self.store = RingStore(origin, program.channels, self._memory.channels)
        self.resume_bytes = capacity * num_envs * program.resume.row_bytes
        analysis: Any = self._step.memory_analysis()
        self.scratch_bytes: int = analysis.temp_size_in_bytes

    def step(self, count: int) -> jax.Array:
        """Queues `count` steps, and returns an array that is ready once they are done."""
        with self.store.lock:
            self._memory, done = self._step(self._memory, self._slot, np.int32(count), self._inputs)
            self.store.advance(self._memory.channels, count)
        return done

    def wait(self) -> None:
        with self.store.lock:
            jax.block_until_ready(self.store.blocks)

    def rewind(self, step: int) -> None:
        with self.store.lock:
            self.store.rewind(held_step(self.store, step))
            if self._wake is not None:
                self._memory = self._wake(self._memory, self._slot, self.task.randomised.fields)
                self.store.advance(self._memory.channels, 0)

    def reset(self) -> None:
        """Starts again from row 0, with the same seed."""
        with self.store.lock:
            self._memory = self._start(self._memory, self._key, self.task.randomised.fields)
            self.store.restart(self._memory.channels)

    def push(self, env: int, xfrc: np.ndarray) -> None:
        """Makes `[nbody, 6]` world forces and torques one env's `xfrc_applied` until `release`."""
        self._push = Push(np.int32(env), xfrc.astype(self._no_push.xfrc.dtype))

    def release(self) -> None:
        self._push = self._no_push

    @property
    def _inputs(self) -> Inputs:
        return Inputs(self._push, self.task.policy.params, self.task.randomised.fields)

    @property
    def _slot(self) -> np.int32:
        return np.int32(self.store.steps[-1] % self.store.capacity)

    def _compile(self, program: Program, capacity: int, num_envs: int) -> Memory:
        """Compiles the programs, and returns the memory with row 0 in it."""
        task, inputs, zero = self.task, self._inputs, np.int32(0)
        shapes = jax.eval_shape(lambda: program.allocate(capacity))

        def lowered(function: Any, *arguments: Any) -> Any:
            # An array that the program only overwrites must be kept, or it would move.
            return jax.jit(function, donate_argnums=0, keep_unused=True).lower(shapes, *arguments)

        start = lowered(program.start, self._key, inputs.fields)
        step = lowered(program.step, zero, zero, inputs)
        wakes = task.engine.needs_waking(task.env.mj_model)
        wake = lowered(program.wake, zero, inputs.fields) if wakes else None
        empty = jax.jit(program.allocate, static_argnums=0)(capacity)

        def compile_all() -> Memory:
            self._start, self._step = start.compile(), step.compile()
            self._wake = wake and wake.compile()
            held = self._start(empty, self._key, inputs.fields)
            if task.engine.opaque:
                # Such an engine builds its kernels when they first run.
                held, _ = self._step(held, zero, np.int32(1), inputs)
                held = self._start(held, self._key, inputs.fields)
            return jax.block_until_ready(held)

        device = jax.devices()[0].device_kind
        what = f"the {task.engine.name} step of {num_envs:,} {task.name} envs for {device}"
        return compiling.announced(what, compile_all)

"""The stepped batch: owns the compiled programs and the ring that they write."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from batchstudio import errors
from batchstudio.history.history import held_step
from batchstudio.history.models import Models
from batchstudio.history.ring_store import RingStore
from batchstudio.history.store import Origin
from batchstudio.steppers import compiling, engine, memory, options, warp_faults
from batchstudio.steppers.contacts import ContactPass
from batchstudio.steppers.env import Task
from batchstudio.steppers.hand import Noise
from batchstudio.steppers.program import Inputs, Memory, Program


class _Compiled(NamedTuple):
    """The methods of a `Program`. `wake` is None for an engine that needs none."""

    start: Any
    step: Any
    wake: Any


class Batch:
    """A task's envs on the default device. Everything is compiled by the time it is made.

    Attributes:
        store: The ring.
        noise: What is added to every env's action.
        resume_bytes: What is held on the device beside the channels, so that a rewind is exact.
    """

    def __init__(self, task: Task, num_envs: int, history: float, seed: int) -> None:
        model, dt = task.env.mj_model, float(task.env.dt)
        engine.check_moves(model)
        for feature in task.engine.ignored(model):
            warnings.warn(feature, stacklevel=3)
        self.task = task
        self.noise = Noise()
        self._key = jax.random.PRNGKey(seed)

        with warp_faults.silenced():
            self._program = program = Program(task, num_envs)
            capacity = memory.capacity(history, dt)
            row_bytes = program.channels.row_bytes + program.resume.row_bytes
            memory.check_buffers(num_envs * program.state_bytes, task.buffers)
            memory.check(num_envs, capacity, dt, row_bytes, program.state_bytes)
            compile_ = self._lower(program, capacity)
        self.release()
        empty = jax.jit(program.allocate, static_argnums=0)(capacity)
        self._compiled, self._held = compiling.announced(
            _what(program), lambda: self._first_row(compile_(), empty)
        )
        self._amend = jax.jit(program.amend, donate_argnums=0)
        self.store = RingStore(
            _origin(program, model, dt, task, seed), program.channels, self._held.channels
        )
        self.store.resume, self._memory = program.resume, self._held
        self.resume_bytes = capacity * num_envs * program.resume.row_bytes

    @property
    def scratch_bytes(self) -> int:
        """The memory that XLA sets aside while a step runs."""
        return self._compiled.step.memory_analysis().temp_size_in_bytes

    def step(self, count: int) -> jax.Array:
        """Queues `count` steps, and returns an array that is ready once they are done."""
        with self.store.lock:
            self._memory, done = self._compiled.step(
                self._memory, self._slot, np.int32(count), self._inputs
            )
            self.store.advance(count)
        return done

    def wait(self) -> None:
        with self.store.lock:
            jax.block_until_ready(self.store.blocks)

    def rewind(self, step: int) -> None:
        with self.store.lock:
            self.store.rewind(held_step(self.store, step))
            self._wake()

    def reset(self) -> None:
        """Starts again from row 0, with the same seed."""
        with self.store.lock:
            self._memory = self._compiled.start(self._memory, self._key, self._inputs.fields)
            self.store.restart()

    def hold(self, env: int, **inputs: np.ndarray) -> None:
        """Replaces some of one env's inputs at every step from now on. See `Hand`."""
        self._hand = jax.device_put(self._program.idle_hand.holding(env, inputs))

    def release(self) -> None:
        self.hold(-1)

    def amend(self, envs: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Overwrites channels of some envs' newest row, each given as `[envs, ...]`."""
        fields = self.store.layout.fields
        typed = {name: np.asarray(value, fields[name].dtype) for name, value in values.items()}
        with self.store.lock:
            blocks = self._amend(self._memory.channels, self._slot, envs.astype(np.int32), typed)
            self._memory = self._memory._replace(channels=blocks)
            self.store.revision += 1
            self._wake()

    def end_episodes(self, envs: np.ndarray) -> None:
        """Truncates some envs' episodes at the newest row, so that their next step starts anew."""
        with self.store.lock:
            rows = self.store.request(np.array([self.store.steps[-1]]), envs).result()[0]
            cut = rows["truncated"] | ~rows["done"]
            self.amend(envs, {"done": np.ones(len(envs), bool), "truncated": cut})

    def prepare_options(self, opt: Any) -> Callable[[], None]:
        """Makes ready to step with another `MjOption`. The batch may step on meanwhile.

        It returns the quick call that makes the change, and drops all rows but the newest.
        """
        origin, old = self.store.origin, self._program
        task, model = options.edited(self.task, origin.models.nominal, opt, old.num_envs)
        before, after = self.task.randomised, task.randomised
        program, compiled = old, self._compiled
        if after.base is not before.base or after.fields.keys() != before.fields.keys():
            with warp_faults.silenced(), compiling.disk_cache():
                program = _alike(old, task)
                compile_ = self._lower(program, self.store.capacity)
                compiled = compiling.announced(_what(program), compile_)
        dt = float(opt.timestep) if task.bare else origin.dt
        origin = _origin(program, model, dt, task, origin.seed)

        def change() -> None:
            with self.store.lock:
                if program is not old:
                    take_over = jax.jit(program.take_over, static_argnums=0, donate_argnums=1)
                    self._memory = take_over(old, self._memory, self._slot)
                self.task, self._program, self._compiled = task, program, compiled
                self.store.resume = program.resume
                self.store.begin_anew(origin)
                self._wake()

        return change

    @property
    def _memory(self) -> Memory:
        return self._held

    @_memory.setter
    def _memory(self, held: Memory) -> None:
        self._held, self.store.blocks, self.store.resume_blocks = held, held.channels, held.resume

    @property
    def _inputs(self) -> Inputs:
        return Inputs(self._hand, self.noise, self.task.policy.params, self.task.randomised.fields)

    @property
    def _slot(self) -> np.int32:
        return np.int32(self.store.steps[-1] % self.store.capacity)

    def _wake(self) -> None:
        if self._compiled.wake is not None:
            self._memory = self._compiled.wake(self._memory, self._slot, self._inputs.fields)

    def _lower(self, program: Program, capacity: int) -> Callable[[], _Compiled]:
        """Traces the programs on this thread, and returns the call that compiles them."""
        task, inputs, zero = program.task, program.idle_inputs, np.int32(0)
        shapes = jax.eval_shape(lambda: program.allocate(capacity))

        def lowered(function: Any, *arguments: Any) -> Any:
            # An array that the program only overwrites must be kept, or it would move.
            return jax.jit(function, donate_argnums=0, keep_unused=True).lower(shapes, *arguments)

        start = lowered(program.start, self._key, inputs.fields)
        step = lowered(program.step, zero, zero, inputs)
        wakes = task.engine.needs_waking(task.env.mj_model)
        wake = lowered(program.wake, zero, inputs.fields) if wakes else None
        return lambda: _Compiled(start.compile(), step.compile(), wake and wake.compile())

    def _first_row(self, compiled: _Compiled, empty: Memory) -> tuple[_Compiled, Memory]:
        inputs = self._inputs
        held = compiled.start(empty, self._key, inputs.fields)
        if self.task.engine.opaque:
            # Such an engine builds its kernels when they first run.
            held, _ = compiled.step(held, np.int32(0), np.int32(1), inputs)
            held = compiled.start(held, self._key, inputs.fields)
        return compiled, jax.block_until_ready(held)


def _alike(old: Program, task: Task) -> Program:
    """Returns the program of a task that differs from the old one's only in its options."""
    with contextlib.suppress(errors.Error):
        program = Program(task, old.num_envs)
        if program.channels.fields == old.channels.fields:
            return program
    raise errors.Error("It changes the shape of the backend's data. Set it in the model.")


def _what(program: Program) -> str:
    task, device = program.task, jax.devices()[0].device_kind
    return f"the {task.engine.name} step of {program.num_envs:,} {task.name} envs for {device}"


def _origin(program: Program, model: Any, dt: float, task: Task, seed: int | None) -> Origin:
    fields = task.randomised.on_host(task.env.mjx_model, program.num_envs)
    return Origin(
        models=Models(lambda: model, lambda: fields, np.arange(program.num_envs)),
        dt=dt,
        task=task.name,
        backend=task.engine.name,
        contacts=ContactPass(task.engine, task.env.mj_model, task.randomised),
        remedies=task.engine.remedies(program.data_type),
        seed=seed,
        recipe=task.recipe,
        maker=task,
    )

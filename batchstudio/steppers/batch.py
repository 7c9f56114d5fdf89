"""The stepped batch: owns the compiled programs and the ring that they write."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.history.indices import held_step
from batchstudio.history.model.models import Models
from batchstudio.history.ring.device_queue import fetched
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Origin, Query, Request
from batchstudio.steppers import compiling, devices, executables, memory, options
from batchstudio.steppers.contacts import ContactPass
from batchstudio.steppers.engines import engine, warp_patches
from batchstudio.steppers.env import Task
from batchstudio.steppers.executables import Executables
from batchstudio.steppers.overrides import Noise
from batchstudio.steppers.program import Inputs, Memory, Program
from batchstudio.steppers.sharding import BY_ENV, SHARED, EnvSharding

Row = Mapping[str, np.ndarray]


class Batch:
    """A task's envs on this host's devices. Everything is compiled by the time it is made.

    Its methods take envs by their positions in the store's `env_ids`.

    Attributes:
        store: The ring.
        noise: What is added to every env's action.
        resume_bytes: What is held on the device beside the channels, so that a rewind is exact.
    """

    @memory.explained()
    def __init__(
        self, task: Task, env_sharding: EnvSharding, history: float, seed: int, model: Any = None
    ) -> None:
        """`model` is the `MjModel` to show, where the task's options have been edited."""
        model, dt, num_envs = (
            model or task.env.mj_model,
            float(task.env.dt),
            env_sharding.per_device,
        )
        engine.check_moves(model)
        for feature in task.engine.ignored(model):
            warnings.warn(feature, stacklevel=3)
        if env_sharding.devices > 1 and task.engine.opaque:
            raise errors.Error(
                f"The {task.engine.name} backend cannot be spread over devices: its envs share one "
                "pool of contacts, which has no env axis. Use --backend mjx, or start one process "
                "for each device with --distributed."
            )
        self.task, self._env_sharding = task, env_sharding
        self.noise = Noise()
        capacity, models = memory.capacity(history, dt), task.randomised
        key = task.policy.kind, id(models.base), frozenset(models.fields), task.matmul_precision
        known = task.programs.get(
            key := (*key, task.buffers, num_envs, env_sharding.devices, capacity)
        )
        with warp_patches.silenced():
            program = known.program if known else Program(task, num_envs, env_sharding.platform)
            row_bytes = program.channels.row_bytes + program.resume.row_bytes
            memory.check_buffers(num_envs * program.state_bytes, task.buffers)
            memory.check(num_envs, capacity, dt, row_bytes, program.state_bytes, env_sharding.used)
            compile_ = (
                (lambda: known) if known else executables.lower(program, env_sharding, capacity)
            )
        keys = env_sharding.own(jax.random.split(jax.random.PRNGKey(seed), env_sharding.total))
        positions, qvel = np.arange(len(keys), dtype=np.int32), program.data_type.qvel
        self._keys, self._positions, self._qvel_noise, self._fields = env_sharding.put(
            (
                keys,
                positions,
                np.zeros((len(keys), qvel.shape[1]), qvel.dtype),
                task.randomised.fields,
            ),
            BY_ENV,
        )
        self._last_step: Request | None = None
        # The same few numbers go into step after step.
        self._on_device = functools.lru_cache(1024, typed=True)(
            lambda n: env_sharding.put(n, SHARED)
        )
        self._spent: list[Memory] = []
        self._start_row: tuple[Row, Row] | None = None
        self._overrides = env_sharding.put(program.no_overrides, SHARED)
        self._compiled, self._held = compiling.announced(
            self._what, lambda: self._first_row(compile_())
        )
        task.programs[key] = self._compiled
        origin = self._origin(program, model, dt, seed)
        self.store = RingStore(
            origin,
            program.channels,
            self._held.channels,
            env_sharding.env_ids,
            env_sharding.devices,
        )
        self.store.warm(Query.GRID)
        self._memory = self._held
        self.store.set_resume(program.resume)
        self.resume_bytes = capacity * len(keys) * program.resume.row_bytes

    @property
    def scratch_bytes(self) -> int:
        """The memory that XLA sets aside while a step runs."""
        return self._compiled.step.memory_analysis().temp_size_in_bytes

    def step(self, count: int) -> Request:
        """Queues `count` steps, and returns a request that is ready once they are done."""
        queue = self.store.arrays.queue
        queue.wait_for_room()
        # Freeing an array or sending one gives up the GIL. On the queue's thread, the device would
        # stand idle until it came back, so both are done here.
        del self._spent[:-1]
        with self.store.lock:
            inputs = self._inputs(self._start_row is not None and self.store.steps[-1] == 0)
            step, numbers = self._compiled.step, (self._slot, np.int32(count))
            slot, steps = map(self._on_device, numbers)

            def job() -> jax.Array:
                self._spent.append(self._held)
                self._memory, done = step(self._held, slot, steps, inputs)
                return done

            done = self._last_step = fetched(queue.write(job))
            self.store.advance(count)
        return done

    def wait(self) -> None:
        """Waits for the steps that are queued. Others can read and step meanwhile."""
        if self._last_step is not None:
            self._last_step.result()
        with self.store.lock:
            jax.block_until_ready(self._memory)

    def rewind(self, step: int) -> None:
        with self.store.lock:
            self.store.rewind(held_step(self.store, step))
            self._wake()

    def reset(self) -> None:
        """Starts again from row 0, with the same seed."""
        with self.store.lock:
            self._memory = self._compiled.start(self._memory, self._keys, self._fields)
            self.store.restart()
            if self._start_row is not None:
                self._memory = self._compiled.start_from(self._memory, *self._start_row)
                self._wake()

    def start_from(self, channels: Row, resume: Row, noise: float = 0.0, seed: int = 0) -> None:
        """Starts every env from one env's row from now on, with noise on `qvel` after it.

        What does not fit this batch's layouts is left as a reset gives it.
        """

        def fitting(layout: Layout, values: Row) -> Row:
            return {
                name: np.asarray(values[name], field.dtype)
                for name, field in layout.fields.items()
                if name in values and np.shape(values[name]) == field.shape
            }

        program, like = self._compiled.program, self._qvel_noise
        self._start_row = fitting(program.channels, channels), fitting(program.resume, resume)
        # Adding -0.0 changes no bit, not even that of a zero's sign.
        qvel_noise = (
            np.random.default_rng(seed).normal(0, noise, like.shape)
            if noise
            else -np.zeros(like.shape)
        )
        self._qvel_noise = self._env_sharding.put(qvel_noise.astype(like.dtype), BY_ENV)
        self.reset()

    def hold(self, env: int, **inputs: np.ndarray) -> None:
        """Replaces some of one env's inputs at every step from now on. See `InputOverrides`."""
        self._overrides = self._env_sharding.put(
            self._compiled.program.no_overrides.holding(env, inputs), SHARED
        )

    def release(self) -> None:
        self.hold(-1)

    def amend(self, envs: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Overwrites channels of some envs' newest row, each given as `[envs, ...]`."""
        fields = self.store.layout.fields
        typed = {name: np.asarray(value, fields[name].dtype) for name, value in values.items()}
        with self.store.lock:
            blocks = self._compiled.amend(
                self._memory.channels, self._slot, envs.astype(np.int32), typed, self._positions
            )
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
        origin, old = self.store.origin, self._compiled.program
        task, model = options.edited(self.task, origin.models.nominal, opt, len(self._keys))
        before, after = self.task.randomised, task.randomised
        program, compiled = old, self._compiled
        if after.base is not before.base or after.fields.keys() != before.fields.keys():
            with warp_patches.silenced(), compiling.disk_cache():
                program = _alike(old, task)
                compile_ = executables.lower(program, self._env_sharding, self.store.capacity)
                compiled = compiling.announced(self._what, compile_)
        dt = float(opt.timestep) if task.bare else origin.dt
        origin = self._origin(program, model, dt, origin.seed, task)

        @memory.explained()
        def change() -> None:
            with self.store.lock:
                if program is not old:
                    self._memory = compiled.take_over(old)(self._memory, self._slot)
                self.task, self._compiled = task, compiled
                self._fields = self._env_sharding.put(after.fields, BY_ENV)
                self.store.set_resume(program.resume)
                self.store.begin_anew(origin)
                self._wake()

        return change

    @property
    def _memory(self) -> Memory:
        """The memory after the steps that are queued. Hold the lock until it is replaced."""
        self.store.arrays.queue.wait()
        return self._held

    @_memory.setter
    def _memory(self, held: Memory) -> None:
        arrays = self.store.arrays
        self._held, arrays.channels, arrays.resume = held, held.channels, held.resume

    @property
    def _what(self) -> str:
        task, device = self.task, jax.local_devices()[0].device_kind
        return f"the {task.engine.name} step of {len(self._keys):,} {task.name} envs for {device}"

    def _inputs(self, add_qvel_noise: bool = False) -> Inputs:
        params, per_env = self.task.policy.params, (self._fields, self._positions, self._qvel_noise)
        noise = Noise(*map(self._on_device, self.noise))
        return Inputs(
            self._overrides, noise, params, *per_env, self._on_device(np.bool_(add_qvel_noise))
        )

    @property
    def _slot(self) -> np.int32:
        return np.int32(self.store.steps[-1] % self.store.capacity)

    def _wake(self) -> None:
        if self._compiled.wake is not None:
            self._memory = self._compiled.wake(self._memory, self._slot, self._fields)

    def _first_row(self, compiled: Executables) -> tuple[Executables, Memory]:
        held = compiled.start(compiled.allocate(), self._keys, self._fields)
        # A trial step builds Warp's kernels and takes the step's scratch memory. If there is too
        # little, the batch fails here, before anyone has left another batch for it.
        held, _ = compiled.step(held, np.int32(0), np.int32(1), self._inputs())
        held = compiled.start(jax.block_until_ready(held), self._keys, self._fields)
        return compiled, jax.block_until_ready(held)

    def _origin(
        self, program: Program, model: Any, dt: float, seed: int | None, task: Task | None = None
    ) -> Origin:
        task, ids = task or self.task, self._env_sharding.env_ids
        fields, first = task.randomised.on_host(task.env.mjx_model, len(ids)), int(ids[0])
        contacts = ContactPass(task.engine, task.env.mj_model, task.randomised, task.programs)
        return Origin(
            models=Models(lambda: model, lambda: fields, ids),
            dt=dt,
            task=task.name,
            backend=task.engine.name,
            contacts=lambda env, row: contacts(env - first, row),
            remedies=task.engine.remedies(program.data_type),
            seed=seed,
            recipe=task.recipe,
            maker=task,
            parent=task.parent,
            matmul_precision=task.matmul_precision,
            tf32=devices.uses_tf32(task.matmul_precision),
        )


def _alike(old: Program, task: Task) -> Program:
    """Returns the program of a task that differs from the old one's only in its options."""
    with contextlib.suppress(errors.Error):
        program = Program(task, old.num_envs, old.platform)
        if program.channels.fields == old.channels.fields:
            return program
    raise errors.Error("It changes the shape of the backend's data. Set it in the model.")

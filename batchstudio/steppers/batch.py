"""The stepped batch: owns the compiled programs and the ring that they write."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping

import jax
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.forward import ForwardPass, MujocoPass
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Parent, Signals
from batchstudio.history.region import checked_step
from batchstudio.history.ring import jax_devices, packing
from batchstudio.history.ring.jax_arrays import JaxArrays, fetched
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.schema import labels
from batchstudio.history.store import Query, Request
from batchstudio.steppers import compiling, options, placement
from batchstudio.steppers.compiling import Executables
from batchstudio.steppers.engines import engine, warp_patches
from batchstudio.steppers.forward import EnginePass
from batchstudio.steppers.placement import BY_ENV, SHARED, EnvSharding
from batchstudio.steppers.program import Inputs, Memory, Program
from batchstudio.steppers.task import Actor, Task, TaskOrigin
from batchstudio.steppers.transition import Noise

Row = Mapping[str, np.ndarray]


class Batch:
    """A task's envs on this process's devices. The constructor compiles the programs.

    The methods identify an env by its position in the store's `env_ids`.

    Attributes:
        store: The ring.
        compiled: The compiled programs.
        noise: The control noise that is added to every env's action.
        resume_bytes: The device memory used, beside the channels, to make a rewind exact.
    """

    @placement.explaining_out_of_memory()
    def __init__(
        self,
        task: Task,
        env_sharding: EnvSharding,
        model: mujoco.MjModel | None = None,
        parent: Parent | None = None,
    ) -> None:
        """Compiles the task, allocates the ring, and writes row 0.

        If the task's options have been edited, `model` is the edited model, which is the one shown.
        `parent` is given for a branch.
        """
        model = model or task.env.mj_model
        engine.check_has_dofs(model)
        for feature in task.engine.ignored(model):
            warnings.warn(feature, stacklevel=3)
        if env_sharding.devices > 1 and task.engine.opaque:
            raise errors.Error(
                f"The {task.engine.name} backend cannot be spread over devices: its envs share one "
                "pool of contacts, which has no env axis. Use --backend mjx, or start one process "
                "for each device with --distributed."
            )
        self._env_sharding = env_sharding
        self._parent = parent
        self.noise = Noise()
        capacity = packing.capacity_for(task.recipe.history, task.dt(model))
        with warp_patches.no_overflow_warnings():
            task, program = compiling.fitting_program(task, env_sharding, capacity)
            compile_ = compiling.cached_or_lowered(task, program, env_sharding, capacity)
        self.task = task
        first_key = jax.random.PRNGKey(task.recipe.seed)
        keys = env_sharding.own(jax.random.split(first_key, env_sharding.total))
        positions = np.arange(len(keys), dtype=np.int32)
        qvel = program.data_type.qvel
        qvel_noise = np.zeros((len(keys), qvel.shape[1]), qvel.dtype)
        self._keys, self._positions, self._qvel_noise, self._fields = env_sharding.put(
            (keys, positions, qvel_noise, task.randomised.fields), BY_ENV
        )
        self._last_step: Request | None = None
        # Steps take the same few scalars again and again, so their device copies are cached.
        self._on_device: Callable[..., jax.Array] = functools.lru_cache(1024, typed=True)(
            lambda n: env_sharding.put(n, SHARED)
        )
        self._donated: list[Memory] = []
        self._start_row: tuple[Row, Row] | None = None
        self._start_noise = 0.0, 0
        self._overrides = env_sharding.put(program.no_overrides, SHARED)
        self.compiled, self._latest_memory = compiling.with_progress(
            self._description, lambda: self._first_row(compile_())
        )
        origin = self._origin(task, program, model)
        self._ring = JaxArrays(self._latest_memory.channels, env_sharding.devices)
        self.store = RingStore(origin, program.channels, self._ring, env_sharding.env_ids)
        self.store.warm(Query.GRID)
        self._memory = self._latest_memory
        self.store.resume = program.resume
        self.resume_bytes = capacity * len(keys) * program.resume.row_bytes

    @property
    def scratch_bytes(self) -> int:
        """The memory that XLA sets aside while a step runs."""
        return self.compiled.step.memory_analysis().temp_size_in_bytes

    def step(self, count: int) -> Request:
        """Queues `count` steps, and returns a request that is ready once they are done."""
        queue = self._ring.queue
        queue.wait_for_room()
        # Freeing an array, or sending one to the device, releases the GIL. If the queue's thread
        # did that, the device would be idle until the thread had the GIL again. So both are done on
        # this thread.
        del self._donated[:-1]
        with self.store.lock:
            at_start_row = self._start_row is not None and self.store.steps[-1] == 0
            inputs = self._inputs(at_start_row)
            step = self.compiled.step
            slot = self._on_device(self._slot)
            steps = self._on_device(np.int32(count))

            def job() -> jax.Array:
                self._donated.append(self._latest_memory)
                self._memory, done = step(self._latest_memory, slot, steps, inputs)
                return done

            done = self._last_step = fetched(queue.write(job))
            self.store.advance(count)
        return done

    def wait(self) -> None:
        """Waits for the steps that are queued. Other threads can read and step meanwhile."""
        if self._last_step is not None:
            self._last_step.result()
        with self.store.lock:
            jax.block_until_ready(self._memory)

    def rewind(self, step: int) -> None:
        with self.store.lock:
            self.store.rewind(checked_step(self.store, step))
            self._wake()

    def reset(self) -> None:
        """Starts again from row 0, with the same seed."""
        with self.store.lock:
            self._memory = self.compiled.start(self._memory, self._keys, self._fields)
            self.store.restart()
            if self._start_row is not None:
                self._memory = self.compiled.start_from(self._memory, *self._start_row)
                self._wake()

    def start_from(self, channels: Row, resume: Row, noise: float = 0.0, seed: int = 0) -> None:
        """Resets the batch so that row 0 of every env is the given row. Later resets do so too.

        Gaussian noise with standard deviation `noise` is added to `qvel` before the first step.
        An entry that does not fit this batch's layouts keeps the value that a reset gives it.
        """
        self._start_noise = noise, seed
        shape, dtype = self._qvel_noise.shape, self._qvel_noise.dtype
        self._start_row = self.compiled.program.fitting(channels, resume)
        # Without noise, -0.0 is added. Unlike 0.0, it changes no bit, not even the sign of a zero.
        qvel_noise = (
            np.random.default_rng(seed).normal(0, noise, shape) if noise else -np.zeros(shape)
        )
        self._qvel_noise = self._env_sharding.put(qvel_noise.astype(dtype), BY_ENV)
        self.reset()

    def with_policy(self, policy: Actor) -> "Batch":
        """Returns a second batch at this one's row 0, with other weights. It needs no compile."""
        task = dataclasses.replace(self.task, policy=policy)
        other = Batch(task, self._env_sharding, self.store.origin.models.nominal)
        if self._start_row is not None:
            other.start_from(*self._start_row, *self._start_noise)
        return other

    def set_overrides(self, env: int, **inputs: np.ndarray) -> None:
        """Overrides some of one env's inputs at every later step. See `InputOverrides`."""
        self._overrides = self._env_sharding.put(
            self.compiled.program.no_overrides.with_inputs(env, inputs), SHARED
        )

    def clear_overrides(self) -> None:
        """Removes the input overrides that `set_overrides` has set."""
        self.set_overrides(-1)

    def amend(self, envs: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """Overwrites channels of some envs' newest row, each given as `[envs, ...]`."""
        fields = self.store.layout.fields
        typed = {name: np.asarray(value, fields[name].dtype) for name, value in values.items()}
        with self.store.lock:
            blocks = self.compiled.amend(
                self._memory.channels, self._slot, envs.astype(np.int32), typed, self._positions
            )
            self._memory = self._memory._replace(channels=blocks)
            self.store.revision += 1
            self._wake()

    def end_episodes(self, envs: np.ndarray) -> None:
        """Truncates some envs' episodes at the newest row, so that their next step resets them."""
        with self.store.lock:
            rows = self.store.request(np.array([self.store.steps[-1]]), envs).result()[0]
            truncated = rows["truncated"] | ~rows["done"]
            self.amend(envs, {"done": np.ones(len(envs), bool), "truncated": truncated})

    def prepare_options(self, opt: mujoco.MjOption) -> Callable[[], None]:
        """Compiles what is needed to step with other options. The batch may step meanwhile.

        Returns:
            A quick function that applies the options. It drops all rows but the newest.
        """
        old = self.compiled.program
        task, model = options.edited(
            self.task, self.store.origin.models.nominal, opt, len(self._keys)
        )
        before, after = self.task.randomised, task.randomised
        program, compiled = old, self.compiled
        if after.base is not before.base or after.fields.keys() != before.fields.keys():
            with warp_patches.no_overflow_warnings(), compiling.disk_cache():
                program = _with_same_channels(old, task)
                compile_ = compiling.lower(program, self._env_sharding, self.store.capacity)
                compiled = compiling.with_progress(self._description, compile_)
        origin = self._origin(task, program, model)

        @placement.explaining_out_of_memory()
        def change() -> None:
            with self.store.lock:
                if program is not old:
                    self._memory = compiled.take_over(old)(self._memory, self._slot)
                self.task, self.compiled = task, compiled
                self._fields = self._env_sharding.put(after.fields, BY_ENV)
                self.store.resume = program.resume
                self.store.replace_origin(origin)
                self._wake()

        return change

    @property
    def _memory(self) -> Memory:
        """The device memory after all queued steps. Keep the store locked until you replace it."""
        self._ring.queue.wait()
        return self._latest_memory

    @_memory.setter
    def _memory(self, latest: Memory) -> None:
        self._latest_memory = latest
        arrays = self._ring
        arrays.channels, arrays.resume = latest.channels, latest.resume

    @property
    def _description(self) -> str:
        task = self.task
        device = jax.local_devices()[0].device_kind
        return f"the {task.engine.name} step of {len(self._keys):,} {task.name} envs for {device}"

    def _inputs(self, at_start_row: bool = False) -> Inputs:
        # Each episode of a replay begins at the start row.
        replays = self._parent is not None and self._parent.replayed_steps > 0
        return Inputs(
            overrides=self._overrides,
            noise=Noise(*map(self._on_device, self.noise)),
            params=self.task.policy.params,
            fields=self._fields,
            envs=self._positions,
            qvel_noise=self._qvel_noise,
            add_qvel_noise=(
                self._on_device(np.bool_(at_start_row)),
                self._on_device(np.bool_(replays)),
            ),
        )

    @property
    def _slot(self) -> np.int32:
        """The ring slot of the newest row."""
        return np.int32(self.store.steps[-1] % self.store.capacity)

    def _wake(self) -> None:
        if self.compiled.wake is not None:
            self._memory = self.compiled.wake(self._memory, self._slot, self._fields)

    def _first_row(self, compiled: Executables) -> tuple[Executables, Memory]:
        arrays = compiled.start(compiled.allocate(), self._keys, self._fields)
        # A trial step builds Warp's kernels and allocates the step's scratch memory. If there is
        # too little memory, the batch fails here, before it has replaced a batch that works.
        arrays, _ = compiled.step(arrays, np.int32(0), np.int32(1), self._inputs())
        arrays = compiled.start(jax.block_until_ready(arrays), self._keys, self._fields)
        return compiled, jax.block_until_ready(arrays)

    def _origin(self, task: Task, program: Program, model: mujoco.MjModel) -> TaskOrigin:
        ids = self._env_sharding.env_ids
        first_id = int(ids[0])
        fields = task.randomised.to_numpy(task.env.mjx_model, len(ids))
        engine_fields = jax.device_get(task.randomised.fields)

        def own_fields(_: Models, envs: np.ndarray, steps: np.ndarray) -> Row:
            return {name: values[envs - first_id] for name, values in engine_fields.items()}

        forward: ForwardPass = MujocoPass()
        if isinstance(task.engine, engine.DeviceEngine):
            base = task.randomised.base
            forward = EnginePass(task.engine, task.env.mj_model, base, own_fields, task.programs)
        names = labels.of_task(task.env)
        replaced = program.obs_paths.keys() - program.recorded_obs
        return TaskOrigin(
            models=Models(lambda: model, lambda: fields, ids),
            dt=task.dt(model),
            task=task.name,
            backend=task.engine.name,
            forward=forward,
            remedies=task.engine.remedies(program.data_type),
            seed=task.recipe.seed,
            recipe=task.recipe.to_json(task.bare),
            live_task=task,
            parent=self._parent,
            matmul_precision=task.matmul_precision,
            tf32=jax_devices.uses_tf32(task.matmul_precision),
            components={name: each for name, each in names.items() if name not in replaced},
            signals=Signals(sees_obs=bool(program.obs_paths), has_truncated=True),
        )


def _with_same_channels(old: Program, task: Task) -> Program:
    """Returns the program of a task that differs from the old one's only in its options."""
    with contextlib.suppress(errors.Error):
        program = Program(task, old.num_envs, old.platform)
        if program.channels.fields == old.channels.fields:
            return program
    raise errors.Error("It changes the shape of the backend's data. Set it in the model.")

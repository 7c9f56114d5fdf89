"""Compiles a batch's programs through a cache on disk, and tells the user about a long wait."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import pathlib
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from batchstudio import errors
from batchstudio.base import long_jobs
from batchstudio.base.long_jobs import Worker
from batchstudio.history.ring import packing
from batchstudio.history.ring.jax_arrays import Blocks
from batchstudio.steppers import placement
from batchstudio.steppers.placement import BY_ENV, RING, SHARED, EnvSharding, Specs
from batchstudio.steppers.program import Inputs, Memory, Program
from batchstudio.steppers.task import Task

_T = TypeVar("_T")

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 3.0
_REMINDER_SECONDS = 30.0

# How each field of `Memory` and of `Inputs` is sharded, in the order of the fields.
_MEMORY: Any = Memory._make([RING, RING, SHARED])
_INPUTS: Any = Inputs._make([SHARED, SHARED, SHARED, BY_ENV, BY_ENV, BY_ENV, SHARED])


@dataclasses.dataclass(frozen=True)
class Executables:
    """The compiled form of each `Program` method of the same name.

    `allocate`, `amend`, `start_from` and `take_over` are small, and compile when first called.
    `wake` is None unless the engine `needs_waking`.
    """

    program: Program
    start: jax.stages.Compiled
    step: Any
    wake: jax.stages.Compiled | None
    allocate: Callable[[], Memory]
    amend: Callable[..., Blocks]
    start_from: Callable[..., Memory]
    take_over: Callable[[Program], Callable[..., Memory]]


def fitting_program(task: Task, env_sharding: EnvSharding, capacity: int) -> tuple[Task, Program]:
    """Traces a task, and refuses it if it does not fit. To make it fit, it leaves out `obs`."""
    num_envs, dt = env_sharding.per_device, float(task.env.dt)
    cached = task.programs.get(_cache_key(task, env_sharding, capacity))
    program = cached.program if cached else Program(task, num_envs, env_sharding.platform)
    row_bytes = program.channels.row_bytes + program.resume.row_bytes
    placement.check_buffers_fit(num_envs * program.state_bytes, task.recipe.buffers)
    try:
        placement.check_ring_fits(
            num_envs, capacity, dt, row_bytes, program.state_bytes, env_sharding.used
        )
    except errors.Error:
        if not program.recorded_obs:
            raise
        smaller = dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, obs=False))
        task, program = fitting_program(smaller, env_sharding, capacity)
        warnings.warn(packing.OBS_LEFT_OUT, stacklevel=5)
    return task, program


def cached_or_lowered(
    task: Task, program: Program, env_sharding: EnvSharding, capacity: int
) -> Callable[[], Executables]:
    """Like `lower`, but the result is kept in `task.programs`, or comes from there."""
    key = _cache_key(task, env_sharding, capacity)
    if key in task.programs:
        return lambda: task.programs[key]
    compile_ = lower(program, env_sharding, capacity)
    return lambda: task.programs.setdefault(key, compile_())


def _cache_key(task: Task, env_sharding: EnvSharding, capacity: int) -> Hashable:
    """Returns the key of a batch's `Executables` in `Task.programs`."""
    return (
        task.policy.cache_key,
        id(task.randomised.base),
        frozenset(task.randomised.fields),
        task.matmul_precision,
        task.recipe.buffers,
        task.recipe.obs,
        env_sharding.per_device,
        env_sharding.devices,
        capacity,
    )


def lower(program: Program, env_sharding: EnvSharding, capacity: int) -> Callable[[], Executables]:
    """Traces the program on this thread, and returns a function that compiles it."""
    task = program.task
    num_envs = env_sharding.devices * program.num_envs
    inputs = program.input_types(num_envs)
    keys = jax.ShapeDtypeStruct((num_envs, 2), np.uint32)
    allocate = _allocation(program, env_sharding, capacity)
    shapes = jax.eval_shape(allocate)
    on_memory = functools.partial(_on_memory, env_sharding)
    start = on_memory(program.start, BY_ENV, BY_ENV).lower(shapes, keys, inputs.fields)
    step = lower_step(program, env_sharding, capacity)
    wake = None
    if task.engine.needs_waking(task.env.mj_model):
        wake = on_memory(program.wake, SHARED, BY_ENV).lower(shapes, np.int32(0), inputs.fields)
    return lambda: Executables(
        program=program,
        start=start.compile(),
        step=step.compile(task.engine.compiler_options(program.num_envs, env_sharding.platform)),
        wake=None if wake is None else wake.compile(),
        allocate=allocate,
        amend=env_sharding.jit(
            program.amend, (RING, SHARED, SHARED, SHARED, BY_ENV), RING, donate_argnums=0
        ),
        start_from=on_memory(program.start_from, SHARED, SHARED),
        take_over=lambda old: on_memory(functools.partial(program.take_over, old), SHARED),
    )


def lower_step(program: Program, env_sharding: EnvSharding, capacity: int) -> jax.stages.Lowered:
    shapes = jax.eval_shape(_allocation(program, env_sharding, capacity))
    inputs = program.input_types(env_sharding.devices * program.num_envs)
    zero = np.int32(0)
    step = _on_memory(env_sharding, program.step, SHARED, SHARED, _INPUTS, gives=(_MEMORY, SHARED))
    return step.lower(shapes, zero, zero, inputs)


def _allocation(program: Program, env_sharding: EnvSharding, capacity: int) -> Callable[[], Memory]:
    return env_sharding.jit(lambda: program.allocate(capacity), (), _MEMORY)


def _on_memory(
    env_sharding: EnvSharding, function: Callable[..., Any], *takes: Specs, gives: Specs = _MEMORY
) -> jax.stages.Wrapped:
    """Jits a function whose first argument is the `Memory`, which is donated."""
    # Without `keep_unused`, an array that the program only overwrites would get a new address.
    return env_sharding.jit(function, (_MEMORY, *takes), gives, donate_argnums=0, keep_unused=True)


@contextlib.contextmanager
def disk_cache(folder: pathlib.Path | None = None) -> Iterator[None]:
    """Caches on disk what the block compiles. Without `folder`, a user's JAX cache comes first."""
    if folder is None and jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    ours = {
        "jax_compilation_cache_dir": str(
            folder or platformdirs.user_cache_path("batchstudio") / "jax"
        ),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    theirs = {name: jax.config.values[name] for name in ours}
    _configure(ours)
    try:
        yield
    finally:
        _configure(theirs)


def with_progress(what: str, compile_: Callable[[], _T]) -> _T:
    """Runs `compile_`. If that takes long, prints on stderr that `what` is being compiled.

    It runs on another thread, because XLA does not notice Ctrl-C.
    """
    began = time.monotonic()
    worker = Worker("compile")
    future = worker.submit(compile_)
    worker.close(wait=False)

    def is_done_within(seconds: float) -> bool:
        for _ in range(math.ceil(seconds / _POLL_SECONDS)):
            if concurrent.futures.wait([future], _POLL_SECONDS).done:
                return True
            long_jobs.raise_if_stopped()
        return False

    if not is_done_within(_QUIET_SECONDS):
        errors.say(
            f"Compiling {what}. The result is cached, so the next launch is quicker.", sys.stderr
        )
        while not is_done_within(_REMINDER_SECONDS):
            errors.say(f"Still compiling after {time.monotonic() - began:.0f} s.", sys.stderr)
        errors.say(f"Compiled in {time.monotonic() - began:.0f} s.", sys.stderr)
    return future.result()


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    # JAX decides at its first compile whether there is a cache, and must be told to look again.
    compilation_cache.reset_cache()

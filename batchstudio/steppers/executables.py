"""A `Program`'s methods, compiled for the devices that a batch is spread over."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from batchstudio.steppers.program import Inputs, Memory, Program
from batchstudio.steppers.sharding import BY_ENV, RING, SHARED, EnvSharding

_MEMORY: Any = Memory._make([RING, RING, SHARED])
_INPUTS: Any = Inputs._make([SHARED, SHARED, SHARED, BY_ENV, BY_ENV, BY_ENV, SHARED])


@dataclasses.dataclass(frozen=True)
class Executables:
    """The last four are small, and compile when first called. Few engines have a `wake`."""

    program: Program
    start: Any
    step: Any
    wake: Any
    allocate: Any
    amend: Any
    start_from: Any
    take_over: Callable[[Program], Any]


def lower_step(program: Program, env_sharding: EnvSharding, capacity: int) -> jax.stages.Lowered:
    shapes = jax.eval_shape(_allocation(program, env_sharding, capacity))
    inputs, zero = program.input_types(env_sharding.devices * program.num_envs), np.int32(0)
    step = _on_memory(env_sharding, program.step, SHARED, SHARED, _INPUTS, gives=(_MEMORY, SHARED))
    return step.lower(shapes, zero, zero, inputs)


def lower(program: Program, env_sharding: EnvSharding, capacity: int) -> Callable[[], Executables]:
    """Traces on this thread, and returns the call that compiles."""
    task, zero, count = program.task, np.int32(0), env_sharding.devices * program.num_envs
    inputs, keys = program.input_types(count), jax.ShapeDtypeStruct((count, 2), np.uint32)
    allocate = _allocation(program, env_sharding, capacity)
    shapes, on_memory = jax.eval_shape(allocate), functools.partial(_on_memory, env_sharding)
    start = on_memory(program.start, BY_ENV, BY_ENV).lower(shapes, keys, inputs.fields)
    step, wake = lower_step(program, env_sharding, capacity), None
    if task.engine.needs_waking(task.env.mj_model):
        wake = on_memory(program.wake, SHARED, BY_ENV).lower(shapes, zero, inputs.fields)
    return lambda: Executables(
        program,
        start.compile(),
        step.compile(),
        wake and wake.compile(),
        allocate,
        env_sharding.jit(
            program.amend, (RING, SHARED, SHARED, SHARED, BY_ENV), RING, donate_argnums=0
        ),
        on_memory(program.start_from, SHARED, SHARED),
        lambda old: on_memory(functools.partial(program.take_over, old), SHARED),
    )


def _allocation(program: Program, env_sharding: EnvSharding, capacity: int) -> Callable[[], Memory]:
    return env_sharding.jit(lambda: program.allocate(capacity), (), _MEMORY)


def _on_memory(env_sharding: EnvSharding, function: Any, *takes: Any, gives: Any = _MEMORY) -> Any:
    # An array that the program only overwrites must be kept, or it would move.
    return env_sharding.jit(function, (_MEMORY, *takes), gives, donate_argnums=0, keep_unused=True)

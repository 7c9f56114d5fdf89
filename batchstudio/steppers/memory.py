"""Refuses a batch that will not fit, before any of it is allocated."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import mujoco

from batchstudio import errors
from batchstudio.base.machine import size_text
from batchstudio.history.ring import jax_devices, packing
from batchstudio.history.ring.jax_devices import Device
from batchstudio.history.schema import state
from batchstudio.steppers.engines.engine import Buffers

# A step needs memory for the state that it reads, the one that it builds, and the solver's arrays.
_STATES_PER_STEP = 3
# How XLA, CUDA and Warp word a failed allocation.
_OUT_OF_MEMORY = r"(?i)RESOURCE_EXHAUSTED|out.of.memory|failed to allocate"


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns a failed allocation, which the checks here cannot rule out, into an `Error`."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not re.search(_OUT_OF_MEMORY, str(error)):
            raise
        raise errors.Error(
            "There is not enough free memory. Use fewer envs or a shorter history, or end what "
            f"else uses the device. {errors.describe(error).splitlines()[0]}"
        ) from error


def check(
    num_envs: int,
    rows: int,
    dt: float,
    row_bytes: int,
    state_bytes: int,
    used: Sequence[Device],
) -> None:
    """Refuses a ring of `rows` that does not fit beside the step, and says what would.

    Each device in `used` has `num_envs` envs. CPU devices all share the machine's memory.
    """
    free = min(map(jax_devices.free_bytes, used)) * (1 if used[0].platform == "cpu" else len(used))
    num_envs *= len(used)
    step_bytes = _STATES_PER_STEP * state_bytes
    per_env = rows * row_bytes + step_bytes
    if num_envs * per_env <= free:
        return
    # The advice leaves some room, since what is free changes from one launch to the next.
    room = 0.9 * free
    envs = int(room // per_env)
    seconds = ((room / num_envs - step_bytes) // row_bytes - 1) * dt
    fixes = [f"--history {packing.rounded_down(seconds)}"] if seconds > 0 else []
    fixes += [f"--num-envs {packing.rounded_down(envs)}"] if envs else []
    fix = f"It fits with {' or with '.join(fixes)}." if fixes else "Lower --history and --num-envs."
    raise errors.Error(
        f"{num_envs:,} envs with {(rows - 1) * dt:g} s of history need "
        f"{size_text(num_envs * per_env)} of memory ({size_text(num_envs * rows * row_bytes)} for "
        f"the ring), but {used[0].device_kind} has {size_text(free)} free. {fix}"
    )


def check_buffers(state_bytes: int, buffers: Buffers) -> None:
    """Refuses a batch whose step does not fit, if the user has chosen its buffers' sizes."""
    given = [f"--{name}" for name, size in vars(buffers).items() if size]
    if given and _STATES_PER_STEP * state_bytes > jax_devices.free_bytes():
        raise errors.Error(
            f"A step needs {size_text(_STATES_PER_STEP * state_bytes)} of memory, but "
            f"{size_text(jax_devices.free_bytes())} is free. "
            f"Lower {', '.join(given)} or --num-envs."
        )


def check_states_fit(num_envs: int, model: mujoco.MjModel) -> None:
    """Refuses a batch whose states alone do not fit.

    This is for code that must allocate before the sizes that `check` needs are known.
    """
    least = 4 * mujoco.mj_stateSize(model, state.INTEGRATION) * _STATES_PER_STEP * num_envs
    if least > jax_devices.free_bytes():
        raise errors.Error(
            f"{num_envs:,} envs need over {size_text(least)} of memory, but "
            f"{size_text(jax_devices.free_bytes())} is free. Lower --num-envs."
        )

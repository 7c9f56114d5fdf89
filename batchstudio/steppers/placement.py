"""Shards a batch's envs over devices and processes, and refuses a batch that will not fit there.

Each device runs the same program on its own envs. The devices do not communicate.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base.machine import size_text, usable_cores
from batchstudio.base.recipe import Buffers
from batchstudio.history.ring import jax_devices, packing
from batchstudio.history.ring.jax_devices import Device, count_cards
from batchstudio.history.schema import state
from batchstudio.steppers.engines import mjx

# On a CPU, a batched Cholesky runs in XLA's thread pool and waits for other threads of that pool.
# A step runs up to three at once, which deadlocks a pool of three threads or fewer. The size is
# set on import, because the pool is created when JAX first computes. A probe never imports this.
_MIN_THREADS = 4
if usable_cores() < _MIN_THREADS:
    os.environ.setdefault("PJRT_NPROC", str(_MIN_THREADS))

_Tree = TypeVar("_Tree")

Specs: TypeAlias = "jax.sharding.PartitionSpec | tuple[Specs, ...]"
"""How arrays are sharded: one spec for a whole pytree, or a tuple with specs for its parts."""

SHARED = jax.P()
"""Every device has the whole array."""
BY_ENV = jax.P("env")
"""For `[envs, ...]` arrays."""
RING = jax.P(None, "env")
"""For `[capacity, envs, ...]` arrays."""

# The environment variables in which MPI and Slurm give a process's rank on its machine.
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")

# A step needs memory for the state that it reads, the one that it builds, and the solver's arrays.
_STATES_PER_STEP = 3
# How XLA, CUDA and Warp word a failed allocation.
_OUT_OF_MEMORY = r"(?i)RESOURCE_EXHAUSTED|out.of.memory|failed to allocate"


class EnvSharding:
    """Which of a batch's envs belong to this process, and how they are split over its devices.

    Attributes:
        total: The number of envs in all processes.
        devices: The number of devices that this process uses.
        per_device: The number of envs on each device.
        env_ids: The ids of this process's envs.
        used: This process's devices that have envs.
        platform: JAX's name for the kind of the devices, such as `cpu`.
    """

    def __init__(self, total: int, devices: int = 1, *, alone: bool = False) -> None:
        """With `alone`, this process has the whole batch, even if there are other processes."""
        local = jax.local_devices()
        if jax.process_count() > 1:
            mjx.use_local_devices()
        hosts, host = (1, 0) if alone else (jax.process_count(), jax.process_index())
        if devices > len(local):
            raise errors.Error(
                f"--devices is {devices}, but JAX has {len(local)} here: {local[0].device_kind}."
            )
        parts = hosts * devices
        if total % parts:
            raise errors.Error(
                f"{total:,} envs cannot be shared evenly by {parts} devices. "
                f"Use --num-envs {total + -total % parts}."
            )
        self.total = total
        self.devices = devices
        self.per_device = total // parts
        self._own = range(host * total // hosts, (host + 1) * total // hosts)
        self.used = local[:devices]
        self.platform: str = local[0].platform
        self._mesh = jax.sharding.Mesh(np.array(self.used), ("env",))

    @property
    def env_ids(self) -> np.ndarray:
        return np.arange(self._own.start, self._own.stop)

    def own(self, tree: _Tree) -> _Tree:
        """Returns this process's part of `[total, ...]` arrays."""
        whole = len(self._own) == self.total
        return tree if whole else jax.tree.map(lambda a: a[self._own.start : self._own.stop], tree)

    def put(self, tree: Any, spec: Specs) -> Any:
        return jax.device_put(tree, self._shardings(spec) if self.devices > 1 else None)

    def jit(
        self, function: Callable[..., Any], takes: Specs, gives: Specs, **options: Any
    ) -> jax.stages.Wrapped:
        """Jits a function of one device's envs, given how its arguments and results are sharded."""
        if self.devices == 1:
            return jax.jit(function, **options)
        mapped = jax.shard_map(
            function, mesh=self._mesh, in_specs=takes, out_specs=gives, check_vma=False
        )
        shardings = {
            "in_shardings": self._shardings(takes),
            "out_shardings": self._shardings(gives),
        }
        return jax.jit(mapped, **shardings, **options)

    def _shardings(self, specs: Specs) -> Any:
        return jax.tree.map(lambda spec: jax.NamedSharding(self._mesh, spec), specs)


def split_cpu(count: int) -> None:
    """Splits the CPU into `count` devices, unless JAX has started or the user has set a count."""
    user_has_set = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if 1 < count <= 64 and not user_has_set and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def join_hosts(address: str | None, count: int | None, index: int | None, devices: int) -> None:
    """Connects to the other processes. JAX finds missing values in the cluster's environment."""
    split_cpu(devices)
    try:
        # By default, the first process would listen on every network interface.
        jax.distributed.initialize(
            address or None,
            count,
            index,
            local_device_ids=_own_cards(index, devices),
            coordinator_bind_address=address or None,
        )
    except (ValueError, RuntimeError) as error:
        raise errors.Error(
            f"Cannot join the other hosts: {errors.describe(error).splitlines()[0]} "
            "Give --distributed HOST:PORT, --num-hosts and --host-index."
        ) from error


def _own_cards(index: int | None, wanted: int) -> list[int] | None:
    """Returns this process's GPUs. The processes of a machine take them in turn, `wanted` each.

    By default, JAX gives a process one GPU in a cluster, and all of them outside one.
    """
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    cards = count_cards()
    if not cards:
        return None
    ranks = [int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ]
    # A given index has priority, since one job of a cluster may start several processes.
    turn = next(iter(ranks), 0) if index is None else index
    first = turn % max(cards // wanted, 1) * wanted
    return list(range(first, min(first + wanted, cards)))


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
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


def check_ring_fits(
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


def check_buffers_fit(state_bytes: int, buffers: Buffers) -> None:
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

    This is for code that must allocate before the sizes for `check_ring_fits` are known.
    """
    least = 4 * mujoco.mj_stateSize(model, state.INTEGRATION) * _STATES_PER_STEP * num_envs
    if least > jax_devices.free_bytes():
        raise errors.Error(
            f"{num_envs:,} envs need over {size_text(least)} of memory, but "
            f"{size_text(jax_devices.free_bytes())} is free. Lower --num-envs."
        )

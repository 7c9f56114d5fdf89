"""Spreads a batch's envs over devices. Each runs the same program on its own, and none talks."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from mujoco.mjx._src import io as mjx_io

from batchstudio import checks, errors
from batchstudio.steppers.devices import count_cards

SHARED, BY_ENV, RING = jax.P(), jax.P("env"), jax.P(None, "env")

# Where launchers put a process's number among those of its machine.
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def offer_cpus(count: int) -> None:
    """Splits the CPU into so many devices, if JAX has not started and has not been told to."""
    told = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if 1 < count <= 64 and not told and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def join(address: str | None, count: int | None, index: int | None, devices: int) -> None:
    """Meets the other hosts. What is left out, JAX finds in the cluster's environment."""
    if address is None or (address and not re.fullmatch(r".+:\d{1,5}", address)):
        raise errors.Error("Give the address at which the hosts meet: --distributed HOST:PORT.")
    if count is not None:
        checks.whole_number(
            "--host-index", index, 0, checks.whole_number("--num-hosts", count, 1) - 1
        )
    offer_cpus(devices)
    try:
        # By default, the first host would listen on every interface.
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
    """Returns this process's cards. The processes of a machine take them in turn, `wanted` each.

    Left to itself, JAX gives a process one card in a cluster, and all of them outside one.
    """
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or not (cards := count_cards()):
        return None
    ranks = [int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ]
    # An index that is given comes first, since one job of a cluster may start several processes.
    turn = next(iter(ranks), 0) if index is None else index
    first = turn % max(cards // wanted, 1) * wanted
    return list(range(first, min(first + wanted, cards)))


@functools.cache
def _keep_mjx_local() -> None:
    """MJX puts models and data on the first device of all hosts, which only one host can use."""
    resolve = mjx_io._resolve_device
    mjx_io._resolve_device = lambda impl: jax.local_devices(backend=resolve(impl).platform)[0]


class EnvSharding:
    """Which of a batch's envs are this host's, and on which of its devices.

    Attributes:
        total: The envs of all hosts.
        env_ids: This host's.
        used: This host's devices that have envs.
        platform: JAX's name for the kind of the devices, such as `cpu`.
    """

    def __init__(self, total: int, devices: int = 1, *, alone: bool = False) -> None:
        """`alone` keeps the whole batch here, whatever other hosts there are."""
        local = jax.local_devices()
        if jax.process_count() > 1:
            _keep_mjx_local()
        hosts, host = (1, 0) if alone else (jax.process_count(), jax.process_index())
        if devices > len(local):
            raise errors.Error(
                f"--devices is {devices}, but JAX has {len(local)} here: {local[0].device_kind}."
            )
        if total % (parts := hosts * devices):
            raise errors.Error(
                f"{total:,} envs cannot be shared evenly by {parts} devices. "
                f"Use --num-envs {total + -total % parts}."
            )
        self.total, self.devices, self.per_device = total, devices, total // parts
        self._own = range(host * total // hosts, (host + 1) * total // hosts)
        self.used = local[:devices]
        self.platform: str = local[0].platform
        self._mesh = jax.sharding.Mesh(np.array(self.used), ("env",))

    @property
    def env_ids(self) -> np.ndarray:
        return np.arange(self._own.start, self._own.stop)

    def own(self, tree: Any) -> Any:
        """Returns this host's part of arrays that run along all envs."""
        whole = len(self._own) == self.total
        return tree if whole else jax.tree.map(lambda a: a[self._own.start : self._own.stop], tree)

    def put(self, tree: Any, spec: Any) -> Any:
        return jax.device_put(tree, self._shardings(spec) if self.devices > 1 else None)

    def jit(self, function: Callable[..., Any], takes: Any, gives: Any, **options: Any) -> Any:
        """Compiles a function of one device's envs, given how its arrays lie across the devices."""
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

    def _shardings(self, specs: Any) -> Any:
        return jax.tree.map(lambda spec: jax.NamedSharding(self._mesh, spec), specs)

"""An H100 that XLA compiles for, although there is none. Import this before JAX has started."""

import jax
import numpy as np
from jax.experimental import topologies

from batchstudio.probe import jax_host_calls as host_calls
from batchstudio.steppers.placement import EnvSharding

# From NVIDIA's data sheet for the SXM card, under the names of XLA's `GpuDeviceInfoProto`.
_SPECIFICATION = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 << 30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 << 10,
    "registers_per_core_limit": 64 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
CALLBACK = "xla_ffi_python_gpu_callback"


def _card():
    # Starting the backends is what makes JAX load its CUDA plugin.
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    fields = " ".join(f"{name}: {value}" for name, value in _SPECIFICATION.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {fields} }}'
    found = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target)
    return jax.sharding.SingleDeviceSharding(found.devices[0])


def _callback(function, results, *arguments):
    """JAX registers a callback with a running backend. This is the call that it would emit."""
    leaves, tree = jax.tree.flatten(results)
    emit = jax.ffi.ffi_call(CALLBACK, leaves, has_side_effect=True)
    return jax.tree.unflatten(tree, emit(*jax.tree.leaves(arguments), index=np.uint64(0)))


CARD = _card()
host_calls.io_callback = _callback


def jit(function, **options):
    return jax.jit(function, in_shardings=CARD, out_shardings=CARD, **options)


def placed(tree):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=CARD), tree)


class OnCard(EnvSharding):
    """Has the product compile its own programs, with its own options, for the card."""

    def __init__(self, num_envs, donate=True):
        super().__init__(num_envs)
        self.platform, self._donate = "gpu", donate

    def jit(self, function, takes, gives, **options):
        return jit(function, **(options if self._donate else {}))

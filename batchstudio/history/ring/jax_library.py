"""JAX as a `Library`. Its arrays cannot be changed, and its control flow is traced."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from batchstudio.history.ring import jax_devices
from batchstudio.history.ring.library import Library
from batchstudio.history.schema.arrays import Array, ArrayT, is_on_gpu, is_warp_array, to_numpy

_T = TypeVar("_T")

_ALIGNMENT_BYTES = 16


class JaxLibrary(Library):
    """JAX. A traced array has no device, so the program that is compiled decides that."""

    name = "JAX"

    def __init__(self) -> None:
        self.xp = jnp
        self.device = None

    @property
    def place(self) -> str:
        return jax.local_devices()[0].device_kind

    def matmul_precision(self) -> tuple[str | None, bool]:
        precision = jax_devices.matmul_precision()
        return precision, jax_devices.uses_tf32(precision)

    def free_bytes(self) -> int:
        return jax_devices.free_bytes()

    def total_bytes(self) -> int:
        return jax_devices.total_bytes(jax.local_devices()[0])

    def convert(self, value: Any) -> Array:
        """Returns a JAX array, or a NumPy array for a value in CPU memory. `jit` takes both."""
        if not isinstance(value, jax.Array):
            if is_warp_array(value) and not value.size:
                value = np.zeros(value.shape, np.float32)
            elif is_on_gpu(value):
                value = jnp.from_dlpack(_contiguous(value))
            else:
                value = to_numpy(value)
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(value)
        return value.astype(np.float32) if value.dtype == jnp.bfloat16 else value

    def constant(self, array: Array) -> Array:
        return jax.lax.stop_gradient(jnp.asarray(array))

    def shapes_of_result(self, function: Callable[..., _T], *arguments: object) -> _T:
        return jax.eval_shape(function, *arguments)

    def put(self, block: Any, slot: Any, rows: Any) -> Any:
        # If the rows had two axes, a GPU might prefer them transposed, and so transpose the ring.
        flat = block.reshape(len(block), -1)
        return jax.lax.dynamic_update_index_in_dim(flat, rows.ravel(), slot, 0).reshape(block.shape)

    def take_rows(self, columns: Any, slots: Any) -> Any:
        return columns[slots]

    def finite_sums(self, values: Any) -> tuple[Any, Any]:
        is_finite = jnp.isfinite(values)
        return jnp.where(is_finite, values, 0).sum(-2), is_finite.sum(-2, dtype=values.dtype)

    def any_bits(self, array: Array) -> Array:
        return jnp.bitwise_or.reduce(jnp.asarray(array), axis=None)

    def map_over_envs(
        self, function: Callable[[Mapping[str, Array]], object], row: Mapping[str, Array]
    ) -> Array:
        return jax.vmap(lambda one: jnp.asarray(function(one)))(dict(row))

    def computing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def numbers(self, array: Array | npt.ArrayLike, like: Array | None = None) -> Any:
        return jnp.asarray(array, None if like is None else like.dtype)

    def fori_loop(self, start: Any, stop: Any, body: Callable[[Any, _T], _T], value: _T) -> _T:
        return jax.lax.fori_loop(start, stop, body, value)

    def switch(self, index: Any, branches: Sequence[Callable[[], _T]]) -> _T:
        if jnp.result_type(index) == jnp.bool:
            # A GPU computes both branches of a small `cond`, where a `switch` waits for the host.
            return jax.lax.cond(index, branches[1], branches[0])
        return jax.lax.switch(index, branches)

    def select(self, index: Any, branches: Sequence[Callable[[], ArrayT]]) -> ArrayT:
        stacked: Any = self.xp.stack([branch() for branch in branches])
        return stacked[index]


@runtime_checkable
class _TorchTensor(Protocol):
    def data_ptr(self) -> int: ...

    def clone(self) -> "_TorchTensor": ...


def _contiguous(tensor: Any) -> object:
    """Returns a contiguous, aligned version of another library's GPU array.

    JAX refuses a slice such as `obs[:, 0]`. PyTorch and Warp have `contiguous`, and CuPy `copy`.
    """
    tensor = tensor.detach() if hasattr(tensor, "detach") else tensor
    pack = getattr(tensor, "contiguous", None) or getattr(tensor, "copy", None)
    packed = pack() if pack else tensor
    # A slice such as `rewards[t]` is contiguous, but may begin at an address that XLA refuses.
    if isinstance(packed, _TorchTensor) and packed.data_ptr() % _ALIGNMENT_BYTES:
        return packed.clone()
    return packed

"""PyTorch as a `Library`. It is loaded only when a trainer hands over tensors or Warp's arrays."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import array_api_compat.torch
import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.ring.library import Library
from batchstudio.history.schema.arrays import (
    Array,
    cast,
    dtype_name,
    is_on_gpu,
    is_warp_array,
    to_numpy,
)

# NumPy has no bfloat16, and PyTorch cannot index its wider unsigned types.
_STORED_AS = {
    "torch.bfloat16": torch.float32,
    "torch.uint16": torch.int32,
    "torch.uint32": torch.int64,
    "torch.uint64": torch.int64,
}
# A norm copies at most this many of the ring's numbers at a time.
_NORM_VALUES = 1 << 23


class TorchLibrary(Library):
    """PyTorch, on one device."""

    name = "PyTorch"
    device: Any

    def __init__(self, device: "torch.device") -> None:
        self.xp = array_api_compat.torch
        self.device = device

    @property
    def place(self) -> str:
        return torch.cuda.get_device_name(self.device) if self._is_cuda else self.device.type

    def free_bytes(self) -> int:
        if not self._is_cuda:
            return super().free_bytes()
        unclaimed, _ = torch.cuda.mem_get_info(self.device)
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return unclaimed + cached

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1] if self._is_cuda else super().total_bytes()

    def convert(self, value: object) -> Array:
        tensor: Any = value if isinstance(value, torch.Tensor) else as_tensor(value)
        dtype = _STORED_AS.get(str(tensor.dtype), tensor.dtype)
        if (tensor.device, tensor.dtype) == (self.device, dtype):
            return tensor
        # A copy to the CPU must be complete before it is read.
        return tensor.to(self.device, dtype, non_blocking=self._is_cuda)

    def norm(self, block: Any, slots: Any, start: int, count: int, dtype: str) -> Array:
        if count == 1:
            return super().norm(block, slots, start, count, dtype)
        rows = block.shape[1] * (1 if isinstance(slots, int) else slots.numel())
        parts = block[:, :, start : start + count].split(max(_NORM_VALUES // rows, 1), dim=2)
        # The square of a large float32 would overflow.
        norms = (torch.linalg.vector_norm(part[slots].double(), dim=-1) for part in parts)
        return cast(functools.reduce(torch.hypot, norms), dtype)

    def to_host(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        as_bytes = [array.contiguous().view(-1).view(torch.uint8) for array in arrays]
        parts = np.split(to_numpy(torch.cat(as_bytes)), np.cumsum(list(map(len, as_bytes)))[:-1])
        return [
            part.copy().view(dtype_name(array)).reshape(tuple(array.shape))
            for part, array in zip(parts, arrays, strict=True)
        ]

    def take_rows(self, columns: Any, slots: Any) -> Any:
        return columns.index_select(0, slots)

    def finite_sums(self, values: Any) -> tuple[Any, Any]:
        # Zero times a value is NaN unless that is finite. `isfinite` takes five times as long.
        others = (values * 0).nan_to_num_(1).sum(dim=-2)
        return values.nan_to_num(0, 0, 0).sum(dim=-2), values.shape[-2] - others

    def map_over_envs(
        self, function: Callable[[Mapping[str, Array]], object], row: Mapping[str, Array]
    ) -> Array:
        return torch.vmap(function)(dict(row))

    def computing(self) -> contextlib.AbstractContextManager[object]:
        # A trainer may or may not be in this mode, and a ring that was allocated in it can be
        # written only in it. It also keeps the ring out of autograd's graph.
        return torch.inference_mode()

    def wait(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize(self.device)

    @property
    def _is_cuda(self) -> bool:
        return self.device.type == "cuda"


def as_tensor(value: Any) -> "torch.Tensor":
    """Returns another library's array as a tensor on the same device."""
    if is_warp_array(value) and not value.size:
        return torch.zeros(value.shape)
    if is_on_gpu(value) or is_warp_array(value):
        return torch.from_dlpack(value)
    # PyTorch refuses or warns about a NumPy array that is reversed or read-only, so it gets a copy.
    return torch.from_numpy(np.array(to_numpy(value)))


def write_count(tensor: "torch.Tensor") -> int | None:
    """Returns how often PyTorch has written to a tensor, or None if it does not count that."""
    return None if tensor.is_inference() else tensor._version


def copy_each(targets: "list[torch.Tensor]", sources: "list[torch.Tensor]") -> None:
    """Copies each source into its target with one operation. All must have the same type."""
    torch._foreach_copy_(targets, sources)

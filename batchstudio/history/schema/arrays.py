"""The types and helpers for code that is written once for NumPy, PyTorch and JAX.

Such code calls the functions of the array API standard, from the module that `namespace` returns.
"""

import math
import types
from typing import Any, Protocol, TypeVar

import array_api_compat
import numpy as np

_DLPACK_CPU = 1


class Array(Protocol):
    """An array of NumPy, PyTorch or JAX."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...

    def __invert__(self) -> Any: ...

    def __add__(self, other: Any, /) -> Any: ...

    def __sub__(self, other: Any, /) -> Any: ...

    def __mul__(self, other: Any, /) -> Any: ...

    def __and__(self, other: Any, /) -> Any: ...

    def __or__(self, other: Any, /) -> Any: ...

    def __ror__(self, other: Any, /) -> Any: ...

    def __lt__(self, other: Any, /) -> Any: ...

    def __gt__(self, other: Any, /) -> Any: ...

    def __ge__(self, other: Any, /) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
"""An array of one of those libraries, where a function returns the kind that it was given."""


def namespace(array: Array) -> types.ModuleType:
    """Returns the array API's functions for an array's library."""
    return array_api_compat.array_namespace(array)


def is_empty(array: Array) -> bool:
    return not math.prod(array.shape)


def reshaped(array: ArrayT, shape: tuple[int, ...]) -> ArrayT:
    """Reshapes an array. If the shape is right already, PyTorch is spared an operation."""
    return array if tuple(array.shape) == shape else namespace(array).reshape(array, shape)


def cast(array: ArrayT, dtype: str) -> ArrayT:
    """Converts an array to the type with that NumPy name, unless it has that type already."""
    xp = namespace(array)
    wanted = getattr(xp, dtype)
    return array if array.dtype == wanted else xp.astype(array, wanted)


def dtype_name(array: Array) -> str:
    """Returns NumPy's name for an array's type."""
    return str(array.dtype).removeprefix("torch.")


def to_numpy(value: Any) -> np.ndarray:
    """Returns a list, or an array of any library, as a NumPy array. It waits for the device."""
    if array_api_compat.is_torch_array(value):
        tensor: Any = value.detach().cpu()
        # NumPy has no bfloat16.
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if is_warp_array(value):
        return value.numpy()
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def is_on_gpu(value: object) -> bool:
    """Returns whether a value is an array, of any library, that is outside the CPU's memory."""
    device = getattr(value, "__dlpack_device__", None)
    return device is not None and device()[0] != _DLPACK_CPU


def is_warp_array(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "warp"

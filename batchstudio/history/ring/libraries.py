"""Finds the `Library` of an array. It loads PyTorch's and JAX's only when they are needed."""

import functools
from collections.abc import Hashable
from typing import Any

import array_api_compat

from batchstudio.history.ring.library import Library


def of(array: Any) -> Library:
    """Returns the library and the device of a JAX array or a tensor, and otherwise NumPy."""
    if array_api_compat.is_torch_array(array):
        return torch(array.device)
    return jax() if array_api_compat.is_jax_array(array) else numpy()


@functools.cache
def numpy() -> Library:
    return Library()


@functools.cache
def torch(device: Hashable) -> Library:
    from batchstudio.history.ring.torch_library import TorchLibrary

    return TorchLibrary(device)


@functools.cache
def jax() -> Library:
    from batchstudio.history.ring.jax_library import JaxLibrary

    return JaxLibrary()

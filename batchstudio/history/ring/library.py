"""`Library`: what the code that is written once needs from NumPy, PyTorch or JAX.

The array API covers the arithmetic. This class covers the rest: converting, writing in place, and
control flow. Its own methods are for NumPy.
"""

import contextlib
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import psutil

from batchstudio import errors
from batchstudio.errors import user_errors
from batchstudio.history.schema.arrays import Array, ArrayT, cast, reshaped, to_numpy

_T = TypeVar("_T")


class _OneEnv(Mapping[str, Array]):
    """One env's channels in a batch's row. It indexes only those that are asked for."""

    def __init__(self, row: Mapping[str, Array], env: int) -> None:
        self._row = row
        self._env = env

    def __getitem__(self, name: str) -> Array:
        return self._row[name][self._env]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)


class Library:
    """An array library, and the device on which a ring of that library lives.

    Attributes:
        xp: The array API's functions.
        device: The value for the `device` argument of those functions.
    """

    name = "NumPy"

    def __init__(self) -> None:
        from array_api_compat import numpy

        self.xp: types.ModuleType = numpy
        self.device: object = "cpu"

    @property
    def place(self) -> str:
        """The name of the device, for the user."""
        return "cpu"

    def matmul_precision(self) -> tuple[str | None, bool]:
        """Returns an origin's `matmul_precision` and `tf32`, which concern only JAX."""
        return None, False

    def free_bytes(self) -> int:
        """Returns how much more memory can be allocated on the device."""
        return psutil.virtual_memory().available

    def total_bytes(self) -> int:
        """Returns the size of the device's whole memory."""
        return psutil.virtual_memory().total

    def convert(self, value: object) -> Array:
        """Returns a list, or an array of any library, as an array on the device.

        The result may share the memory of `value`.
        """
        return to_numpy(value)

    def constant(self, array: Array) -> Array:
        """Returns a result of `convert` in a form through which no gradient flows."""
        return array

    def shapes_of_result(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Calls a function for the shapes and types of its result. JAX does not compute it."""
        with self.computing():
            return function(*arguments)

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> Any:
        return self.xp.full(shape, value, dtype=getattr(self.xp, dtype), device=self.device)

    def arange(self, count: int) -> Any:
        return self.xp.arange(count, dtype=self.xp.int32, device=self.device)

    def view(self, array: Any, dtype: str) -> Any:
        """Returns the bytes of a contiguous array as another type. The last axis changes length."""
        return array.view(getattr(self.xp, dtype))

    def put(self, block: Any, slot: Array | int, rows: Array) -> Any:
        """Returns `block` with `rows` at the index `slot`. The old block must not be used again."""
        block[slot] = rows
        return block

    def take_rows(self, columns: Any, slots: Any) -> Any:
        """Returns some slots of a slice of a block's columns. It is much faster than indexing."""
        is_narrow = columns.shape[2] < columns.strides[1] // columns.itemsize
        # The loop over the slots pays only if each has many envs.
        if is_narrow and columns.size and columns.shape[1] > len(slots):
            # NumPy copies the few numbers of each row faster if it takes them for one item.
            items = columns.view(f"V{columns.shape[2] * columns.itemsize}")
            return np.stack([items[slot] for slot in slots]).view(columns.dtype)
        return columns[slots]

    def finite_sums(self, values: Any) -> tuple[Any, Any]:
        """Returns the sum and the number of the finite values along the last axis but one."""
        sums = values.sum(axis=-2)
        if np.isfinite(sums).all():
            return sums, np.full_like(sums, values.shape[-2])
        is_finite = np.isfinite(values)
        return np.where(is_finite, values, 0).sum(axis=-2), is_finite.sum(axis=-2, dtype=sums.dtype)

    def any_bits(self, array: Array) -> Array:
        """Returns the bitwise OR of all the elements."""
        return np.bitwise_or.reduce(to_numpy(array), axis=None)

    def norm(self, block: Array, slots: Array | int, start: Any, count: Any, dtype: str) -> Array:
        """Returns `[slots, envs]`: the norm of some of a block's columns. One keeps its sign."""

        def add_column(index: int, norm: Array) -> Array:
            return self.xp.hypot(norm, cast(block[slots, :, index], dtype))

        first = cast(block[slots, :, start], dtype)
        return self.fori_loop(start + 1, start + count, add_column, first)

    def to_host(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """Returns some arrays in NumPy. It waits for the device once, however many they are."""
        return [to_numpy(array) for array in arrays]

    def map_over_envs(
        self, function: Callable[[Mapping[str, Array]], object], row: Mapping[str, Array]
    ) -> Array:
        """Calls a function of one env's channels for each env, and stacks the results."""
        envs = range(row["qpos"].shape[0])
        return np.array([function(_OneEnv(row, env)) for env in envs])

    def test_each_env(self, condition: Callable[..., object], row: Mapping[str, Array]) -> Array:
        """Returns whether each env meets the user's `fn(channels) -> bool`, given a batch's row."""
        hint = f" It is a {self.name} function, fn(channels) -> bool, for one env."
        with user_errors("The condition", hint):
            met = self.map_over_envs(condition, row)
        envs, *shape = met.shape
        if math.prod(shape) != 1:
            raise errors.Error(
                f"The condition gave the shape {tuple(shape)} for one env, not a bool."
            )
        return cast(reshaped(met, (envs,)), "bool")

    def computing(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which to compute. It changes nothing for other threads."""
        return np.errstate(all="ignore")

    def wait(self) -> None:
        """Waits for what other threads have queued on the device."""

    # A query is described by a few numbers. In JAX they are traced, so that one program answers
    # every query. The other libraries keep them on the host, so that using them never waits.

    def numbers(self, array: Array | npt.ArrayLike, like: Array | None = None) -> Any:
        """Returns a small NumPy array in the form for indexing and for the three methods below.

        If the numbers are to be compared with an array, give that as `like`.
        """
        return np.asarray(array).tolist()

    def fori_loop(self, start: Any, stop: Any, body: Callable[[Any, _T], _T], value: _T) -> _T:
        for index in range(start, stop):
            value = body(index, value)
        return value

    def switch(self, index: Any, branches: Sequence[Callable[[], _T]]) -> _T:
        return branches[int(index)]()

    def select(self, index: Any, branches: Sequence[Callable[[], ArrayT]]) -> ArrayT:
        """Like `switch`, for branches so cheap that JAX should compute them all."""
        return self.switch(index, branches)

"""The layout of a packed row: where each of its named arrays is stored."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import numpy.typing as npt


class Shaped(Protocol):
    """An array, or a description of one such as `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> npt.DTypeLike: ...


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of a row.

    Attributes:
        shape: Its shape for one env and step.
        dtype: Its type, which is never converted.
        start: Its first column among the fields of that type.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int

    @functools.cached_property
    def block(self) -> str:
        """The name of its block, which is that of its type."""
        return self.dtype.name

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


class Layout:
    """Packs a row's arrays side by side, into one block for each type.

    With this packing, a step costs the device one write per type, however many channels there
    are, and no byte is spent on padding.

    Attributes:
        fields: Each array by its name.
        widths: The number of columns in each block that has any, by the name of its type.
        record: The bytes of the blocks, in the order of `widths`, as a NumPy structured type.
    """

    def __init__(self, arrays: Mapping[str, Shaped]) -> None:
        """Lays out `arrays`, each of which has the shape and type of one env's values."""
        self.fields: dict[str, Field] = {}
        widths: dict[np.dtype, int] = {}
        for name, array in arrays.items():
            dtype = np.dtype(array.dtype)
            self.fields[name] = Field(tuple(array.shape), dtype, widths.get(dtype, 0))
            widths[dtype] = self.fields[name].columns.stop
        self.widths = {dtype.name: width for dtype, width in widths.items() if width}

        block_starts, size = {}, 0
        for dtype, width in widths.items():
            block_starts[dtype] = size
            size += width * dtype.itemsize
        fields = self.fields.values()
        self.record = np.dtype(
            {
                "names": list(self.fields),
                "formats": [(field.dtype, field.shape) for field in fields],
                "offsets": [block_starts[f.dtype] + f.start * f.dtype.itemsize for f in fields],
                "itemsize": size,
            }
        )
        self._hash = hash(self.record)

    def __eq__(self, other: object) -> bool:
        """Compares by value, so that rings with the same channels share their compiled queries."""
        return isinstance(other, Layout) and self.record == other.record

    def __hash__(self) -> int:
        return self._hash

    @property
    def row_bytes(self) -> int:
        return self.record.itemsize

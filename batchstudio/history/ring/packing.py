"""Sizes a ring's blocks, packs rows into them, and gathers them, in NumPy, PyTorch or JAX.

The blocks of a ring are `[capacity, envs, width]` arrays by the name of their type. Step `k` lies
in slot `k % capacity`. A JAX program that writes must have the blocks donated to it, or XLA copies
the whole ring on every call.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.base.machine import size_text
from batchstudio.history.ring import libraries
from batchstudio.history.ring.library import Library
from batchstudio.history.schema.arrays import Array, ArrayT, dtype_name, is_empty, reshaped
from batchstudio.history.schema.row import Field, Layout

OBS_LEFT_OUT = (
    "The observations are not recorded, because the ring would take too much memory with them. "
    "They are still checked for NaN. To record them, shorten the history."
)

Blocks = Mapping[str, Array]


class Rows(float):
    """A length of history in rows, for a caller who cannot know a task's `dt` beforehand."""


def library_of(blocks: Blocks) -> Library:
    return libraries.of(next(iter(blocks.values())))


def layout_of(batched: Mapping[str, Array] | Mapping[str, Any]) -> Layout:
    """Returns the layout of rows that come as `[envs, ...]` arrays, or as descriptions of them."""
    types = {name: np.dtype(dtype_name(array)) for name, array in batched.items()}
    return Layout({name: Field(tuple(batched[name].shape[1:]), types[name], 0) for name in types})


def allocate(library: Library, layout: Layout, capacity: int, num_envs: int) -> dict[str, Any]:
    return {
        dtype: library.full((capacity, num_envs, width), 0, dtype)
        for dtype, width in layout.widths.items()
    }


def packed(layout: Layout, row: Mapping[str, ArrayT]) -> dict[str, ArrayT]:
    """Returns every env's row, given as `[envs, ...]` arrays, as `[envs, width]` for each block."""
    columns: dict[str, list[ArrayT]] = {dtype: [] for dtype in layout.widths}
    for name, field in layout.fields.items():
        array = row[name]
        if not is_empty(array):
            columns[field.block].append(reshaped(array, (array.shape[0], math.prod(field.shape))))
    return {
        dtype: libraries.of(arrays[0]).xp.concat(arrays, axis=1)
        for dtype, arrays in columns.items()
    }


def write(
    layout: Layout, blocks: Mapping[str, ArrayT], slot: Array | int, row: Mapping[str, ArrayT]
) -> dict[str, ArrayT]:
    """Returns the blocks with every env's row in one slot. A block may have spare columns."""
    written = dict(blocks)
    for dtype, rows in packed(layout, row).items():
        block = blocks[dtype]
        library = libraries.of(block)
        if spare := block.shape[-1] - rows.shape[-1]:
            rows = library.xp.concat([rows, library.full((rows.shape[0], spare), 0, dtype)], axis=1)
        written[dtype] = library.put(block, slot, rows)
    return written


def blocks_of(
    layout: Layout, capacity: int, slots: np.ndarray, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns blocks with `[slots, envs]` of another layout's records. What they lack is NaN."""
    blocks = allocate(libraries.numpy(), layout, capacity, rows.shape[1])
    for name, field in layout.fields.items():
        if size := math.prod(field.shape):
            values = np.nan if field.dtype.kind == "f" else 0
            if name in (rows.dtype.names or ()):
                values = rows[name].reshape(*rows.shape, size)
            blocks[field.block][slots, :, field.columns] = values
    return blocks


def gather_rows(layout: Layout, blocks: Blocks, pairs: Array) -> Array:
    """Returns whole rows as `[n, row_bytes]` bytes, so that they need only one transfer.

    `pairs` is `[2, n]`: the slot and the env of each row.
    """
    library = library_of(blocks)
    pairs = library.convert(pairs)
    rows = [blocks[dtype][pairs[0], pairs[1], :width] for dtype, width in layout.widths.items()]
    return library.xp.concat([library.view(row, "uint8") for row in rows], axis=1)


def gather_columns(kind: tuple[str, int], blocks: Blocks, pairs: Array, start: Array) -> Array:
    """Returns `[n, width]` of one block's columns, from column `start` on.

    `kind` is the block's name and `width`. `pairs` is `[2, n]`: the slot and the env of each row.
    """
    library = library_of(blocks)
    pairs = library.convert(pairs)
    dtype, width = kind
    columns = library.arange(width) + library.numbers(start)
    return blocks[dtype][pairs[0][:, None], pairs[1][:, None], columns]


def any_bits(field: Field, blocks: Blocks, first_slot: Array, count: Array) -> Array:
    """Returns the OR of a scalar field over every env, and `count` slots from `first_slot` on."""
    library = library_of(blocks)
    values = blocks[field.block][:, :, field.start]
    capacity = values.shape[0]
    age = (library.arange(capacity) - library.numbers(first_slot)) % capacity
    return library.any_bits(library.xp.where((age < library.numbers(count))[:, None], values, 0))


def capacity_for(history: float, dt: float) -> int:
    """Returns how many rows span `history` seconds."""
    if isinstance(history, Rows):
        return int(history)
    return math.ceil(round(min(history / dt, 1e30), 6)) + 1


def too_long(step_bytes: int, rows: int, dt: float, free: int, place: str) -> errors.Error:
    """Returns the refusal of a probe's ring. The advice leaves half the memory for training."""
    seconds = (free / 2 // step_bytes - 1) * dt
    fix = f"history={rounded_down(seconds)}" if seconds > 0 else "fewer envs or channels"
    return errors.Error(
        f"A ring of {(rows - 1) * dt:g} s needs {size_text(rows * step_bytes)} of memory, but "
        f"{place} has {size_text(free)} free. It fits with {fix}."
    )


def rounded_down(value: float) -> str:
    """Returns `value` cut to two significant digits."""
    exponent = math.floor(math.log10(value)) - 1
    return f"{math.floor(value / 10**exponent) * 10**exponent:.12g}"

"""Measures, ranks and percentiles over a ring, in NumPy, PyTorch or JAX.

A query is described by an array of numbers, so in JAX one compiled program serves every query.
That lets a trainer, whose program is compiled before any query is known, answer them all.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio.history.query import measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.ring.packing import Blocks, library_of
from batchstudio.history.schema.arrays import Array, cast
from batchstudio.history.schema.layout import Layout

BAND_PERCENTILES = 3
"""The number of percentiles that one call of `bands` computes."""

CODE_SIZE = 4
"""The number of integers in which `encode` describes a measure."""

RANK_QUERY_SIZE = CODE_SIZE + 3
"""The number of integers in the query of `rank`: a code, and then a `_RankOptions`."""

_MIN, _MEAN, _SUM = map(measures.REDUCTIONS.index, ("min", "mean", "sum"))

_COMPOSITE = (measures.ENDED_EARLY, measures.FAILED)


class _RankOptions(NamedTuple):
    """The part of a ranking query that follows the measure's code.

    Attributes:
        num_slots: How many of the slots are real. The rest are padding.
        reduce: The reduction's index in `REDUCTIONS`.
        highest: Whether the highest value comes first.
    """

    num_slots: Any
    reduce: Any
    highest: Any


def encode(layout: Layout, measure: Measure) -> list[int]:
    """Encodes a measure as `[block, first column, number of columns, absolute]`.

    The composite measures are numbered after the blocks.
    """
    if measure.composite:
        return [len(layout.widths) + _COMPOSITE.index(measure), 0, 1, 0]
    field = layout.fields[measure.channel]
    taken = measure.columns(math.prod(field.shape))
    block = list(layout.widths).index(field.block)
    return [block, field.start + taken.start, taken.stop - taken.start, int(measure.absolute)]


def in_slots(
    layout: Layout, blocks: Blocks, coded: Array | Sequence[int], slots: Array | int
) -> Any:
    """Returns `[slots, envs]` of a measure, in single precision unless the ring has double."""
    library = library_of(blocks)
    xp = library.xp
    real = "float64" if {"float64", "int64"} & set(blocks) else "float32"
    branch, start, count, absolute = library.numbers(coded)[:CODE_SIZE]
    slots = slots if isinstance(slots, int) else library.convert(slots)

    def stored(block: Array) -> Array:
        def add_to_norm(index: int, norm: Array) -> Array:
            return xp.hypot(norm, cast(block[slots, :, index], real))

        found = cast(block[slots, :, start], real)
        first = library.select(absolute, [lambda: found, lambda: xp.abs(found)])
        return library.fori_loop(start + 1, start + count, add_to_norm, first)

    def composite(measure: Measure) -> Array:
        def read(name: str) -> Array:
            field = layout.fields[name]
            return blocks[field.block][slots, :, field.start]

        return cast(measures.combined(measure, read, layout.record), real)

    branches = [functools.partial(stored, blocks[dtype]) for dtype in layout.widths]
    branches += [functools.partial(composite, each) for each in _COMPOSITE]
    return library.switch(branch, branches)


def rank(layout: Layout, blocks: Blocks, asked: Array, slots: Array) -> Array:
    """Ranks the envs by a measure that is reduced over some slots.

    Args:
        layout: The ring's layout.
        blocks: The ring's blocks.
        asked: The query: a measure's code, and then the fields of `_RankOptions`.
        slots: The slots of ascending steps, with padding at the end.

    Returns:
        Rows of integers with a column for each env, in ranked order. `ranked` decodes them.
    """
    library = library_of(blocks)
    xp = library.xp
    count, reduce, highest = _RankOptions(*library.convert(asked)[CODE_SIZE:RANK_QUERY_SIZE])
    found = in_slots(layout, blocks, asked, slots)
    rows = library.arange(slots.shape[0])[:, None]

    def first(where: Array) -> Array:
        """Returns each env's first row in which `where` is true, or `count` if there is none."""
        # `argmax` would be several times slower on a CPU.
        return xp.min(xp.where(where & (rows < count), rows, count), axis=0)

    def extreme() -> tuple[Array, Array]:
        """Returns the row of the minimum or maximum, and an unused stand-in for the total."""
        signed = xp.where(reduce == _MIN, found, -found)
        return first(signed == xp.min(xp.where(rows < count, signed, xp.inf), axis=0)), found[0]

    def total() -> tuple[Array, Array]:
        """Returns the last row, and the sum or the mean."""
        summed = xp.sum(xp.where(rows < count, found, 0), axis=0)
        summed = summed / xp.astype(xp.where(reduce == _MEAN, count, 1), found.dtype)
        return xp.broadcast_to(count - 1, summed.shape), summed

    first_not_finite = first(~xp.isfinite(found))
    # In `REDUCTIONS`, only `min` and `max` come before `mean`.
    row, summed = library.switch(reduce >= _MEAN, [extreme, total])
    finite = first_not_finite == count
    row = xp.where(finite, row, first_not_finite)
    value_in_row = found[row, library.arange(found.shape[1])]
    value = xp.where(finite & ((reduce == _MEAN) | (reduce == _SUM)), summed, value_in_row)
    key = xp.where(finite, xp.nan_to_num(xp.where(highest != 0, -value, value)), -xp.inf)
    order = xp.argsort(key, stable=True)
    # A single array needs only one transfer, so each value is sent as its bits in one or two int32.
    words = xp.reshape(library.view(value[order], "int32"), (order.shape[0], -1)).T
    return xp.stack([cast(each, "int32") for each in (order, row[order], finite[order], *words)])


def ranked(found: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Decodes the result of `rank`, once it is in CPU memory, as `RANKED`."""
    positions, rows, finite, *words = found
    result = np.zeros(len(positions), measures.RANKED)
    result["position"] = positions
    result["finite"] = finite
    result["step"] = steps[rows]
    result["value"] = np.stack(words, axis=1).view(f"f{4 * len(words)}")[:, 0]
    return result


def bands(layout: Layout, blocks: Blocks, coded: Array, slots: Array, percents: Array) -> Array:
    """Returns `[slots, percents]` percentiles of the finite values."""
    return measures.percentiles(
        in_slots(layout, blocks, coded, slots), library_of(blocks).convert(percents)
    )

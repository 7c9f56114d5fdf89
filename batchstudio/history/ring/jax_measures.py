"""Measures, ranks and percentiles on the device, as pure functions over a ring.

The query is an array argument, so one compiled program serves every query. That lets a trainer,
whose program is compiled before any query is known, answer them all.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history.query import measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.ring.jax_ring import Blocks
from batchstudio.history.schema.layout import Layout

BAND_PERCENTILES = 3
"""The number of percentiles that one call of `bands` computes."""

CODE_SIZE = 4
"""The number of integers in which `encode` describes a measure."""

RANK_QUERY_SIZE = CODE_SIZE + 3
"""The number of integers in the query of `rank`: a code, and then a `_RankOptions`."""

_MIN, _MEAN, _SUM = map(measures.REDUCTIONS.index, ("min", "mean", "sum"))

_DERIVED = (measures.ENDED_EARLY, measures.FAILED)

Column = Callable[[jax.Array, jax.Array | int], jax.Array]
"""`fn(block, index)`, which returns one column of a block for the rows of interest."""


class _RankOptions(NamedTuple):
    """The part of a ranking query that follows the measure's code.

    Attributes:
        num_slots: How many of the slots are real. The rest are padding.
        reduce: The reduction's index in `REDUCTIONS`.
        highest: Whether the highest value comes first.
    """

    num_slots: jax.Array
    reduce: jax.Array
    highest: jax.Array


def encode(layout: Layout, measure: Measure) -> list[int]:
    """Encodes a measure as `[block, first column, number of columns, absolute]`.

    The derived measures are numbered after the blocks.
    """
    if measure.derived:
        return [len(layout.widths) + _DERIVED.index(measure), 0, 1, 0]
    field = layout.fields[measure.channel]
    count = math.prod(field.shape) if measure.component is None else 1
    block = list(layout.widths).index(field.dtype.name)
    return [block, field.start + (measure.component or 0), count, int(measure.absolute)]


def values(layout: Layout, blocks: Blocks, coded: jax.Array, column: Column) -> jax.Array:
    """Returns a measure of some rows, in single precision unless the ring has double."""
    real = jnp.float64 if {"float64", "int64"} & set(blocks) else jnp.float32
    branch, start, count, absolute = coded[:CODE_SIZE]

    def stored(block: jax.Array) -> jax.Array:
        def add_to_norm(index: jax.Array, norm: jax.Array) -> jax.Array:
            return jnp.hypot(norm, column(block, index).astype(real))

        found = column(block, start).astype(real)
        return jax.lax.fori_loop(
            start + 1, start + count, add_to_norm, jnp.where(absolute, jnp.abs(found), found)
        )

    def derived(measure: Measure) -> jax.Array:
        def read(name: str) -> jax.Array:
            return column(blocks[layout.fields[name].dtype.name], layout.fields[name].start)

        return measures.derive(measure, read).astype(real)

    branches = [functools.partial(stored, blocks[dtype]) for dtype in layout.widths]
    return jax.lax.switch(
        branch, branches + [functools.partial(derived, each) for each in _DERIVED]
    )


def in_slots(
    layout: Layout, blocks: Blocks, coded: jax.Array, slots: jax.Array | np.integer
) -> jax.Array:
    """Returns `[slots, envs]` of a measure."""
    return values(layout, blocks, coded, lambda block, index: block[slots, :, index])


def rank(layout: Layout, blocks: Blocks, asked: jax.Array, slots: jax.Array) -> jax.Array:
    """Ranks the envs by a measure that is reduced over some slots.

    Args:
        layout: The ring's layout.
        blocks: The ring's blocks.
        asked: The query: a measure's code, and then the fields of `_RankOptions`.
        slots: The slots of ascending steps, with padding at the end.

    Returns:
        Rows of integers with a column for each env, in ranked order. `ranked` decodes them.
    """
    options = _RankOptions(*asked[CODE_SIZE:RANK_QUERY_SIZE])
    count, reduce = options.num_slots, options.reduce
    found = in_slots(layout, blocks, asked, slots)
    rows = jnp.arange(len(slots), dtype=jnp.int32)[:, None]

    def first(where: jax.Array) -> jax.Array:
        """Returns each env's first row in which `where` is true, or `count` if there is none."""
        # `argmax` would be several times slower on a CPU.
        return jnp.where(where & (rows < count), rows, count).min(axis=0)

    def extreme() -> tuple[jax.Array, jax.Array]:
        """Returns the row of the minimum or maximum, and an unused stand-in for the total."""
        signed = jnp.where(reduce == _MIN, found, -found)
        return first(signed == jnp.where(rows < count, signed, jnp.inf).min(axis=0)), found[0]

    def total() -> tuple[jax.Array, jax.Array]:
        """Returns the last row, and the sum or the mean."""
        summed = jnp.where(rows < count, found, 0).sum(axis=0)
        summed = summed / jnp.where(reduce == _MEAN, count, 1)
        return jnp.full(len(summed), count - 1), summed

    first_not_finite = first(~jnp.isfinite(found))
    # In `REDUCTIONS`, only `min` and `max` come before `mean`.
    row, summed = jax.lax.cond(reduce < _MEAN, extreme, total)
    finite = first_not_finite == count
    row = jnp.where(finite, row, first_not_finite)
    value_in_row = jnp.take_along_axis(found, row[None], axis=0)[0]
    value = jnp.where(finite & ((reduce == _MEAN) | (reduce == _SUM)), summed, value_in_row)
    key = jnp.where(finite, jnp.nan_to_num(jnp.where(options.highest, -value, value)), -jnp.inf)
    order = jnp.argsort(key, stable=True)
    # A single array needs only one transfer, so each value is sent as its bits in one or two int32.
    words = value[order].view(jnp.int32).reshape(len(order), -1).T
    return jnp.stack([order, row[order], finite[order], *words], dtype=jnp.int32)


def ranked(found: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Decodes the result of `rank`, once it is in CPU memory, as `RANKED`."""
    positions, rows, finite, *words = found
    result = np.zeros(len(positions), measures.RANKED)
    result["position"] = positions
    result["finite"] = finite
    result["step"] = steps[rows]
    result["value"] = np.stack(words, axis=1).view(f"f{4 * len(words)}")[:, 0]
    return result


def bands(
    layout: Layout, blocks: Blocks, coded: jax.Array, slots: jax.Array, percents: jax.Array
) -> jax.Array:
    """Returns `[slots, percents]` percentiles of the finite values."""
    found = in_slots(layout, blocks, coded, slots)
    finite = jnp.isfinite(found)
    last = finite.sum(axis=1, keepdims=True) - 1
    ordered = jnp.sort(jnp.where(finite, found, jnp.inf), axis=1)
    index = percents.astype(found.dtype) * jnp.maximum(last, 0) / 100
    low, high = (
        jnp.take_along_axis(ordered, rounded(index).astype(jnp.int32), axis=1)
        for rounded in (jnp.floor, jnp.ceil)
    )
    interpolated = jnp.where(low == high, low, low * (1 - index % 1) + high * (index % 1))
    return jnp.where(last >= 0, interpolated, jnp.nan)

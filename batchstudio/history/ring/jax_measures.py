"""Measures, ranks, percentiles and conditions on the device, as pure functions over a ring.

What is asked for is an argument, so one program serves every question. That is what lets a
trainer, whose program is compiled before anyone asks, answer them all.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history.query import conditions, measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.ring.jax_ring import Blocks
from batchstudio.history.schema.layout import Layout

BAND_PERCENTILES = 3
"""The percentiles in one call of `bands`."""

_DERIVED = (measures.ENDED_EARLY, measures.FAILED)

Column = Callable[[jax.Array, Any], jax.Array]
"""Takes one column out of a block, for the rows that are meant."""


def code(layout: Layout, measure: Measure) -> list[int]:
    """Returns a measure as the block that it is in, its columns, and whether it has a sign."""
    if measure.derived:
        return [len(layout.widths) + _DERIVED.index(measure), 0, 1, 0]
    field = layout.fields[measure.channel]
    count = math.prod(field.shape) if measure.component is None else 1
    block = list(layout.widths).index(field.dtype.name)
    return [block, field.start + (measure.component or 0), count, int(measure.absolute)]


def values(layout: Layout, blocks: Blocks, coded: jax.Array, column: Column) -> jax.Array:
    """Returns a measure of some rows, in single precision unless the ring has double."""
    real = jnp.float64 if {"float64", "int64"} & set(blocks) else jnp.float32
    which, start, count, absolute = coded[:4]

    def stored(block: jax.Array) -> jax.Array:
        def grow(index: jax.Array, norm: jax.Array) -> jax.Array:
            return jnp.hypot(norm, column(block, index).astype(real))

        found = column(block, start).astype(real)
        return jax.lax.fori_loop(
            start + 1, start + count, grow, jnp.where(absolute, jnp.abs(found), found)
        )

    def derived(measure: Measure) -> jax.Array:
        def read(name: str) -> jax.Array:
            return column(blocks[layout.fields[name].dtype.name], layout.fields[name].start)

        return measures.derive(measure, read).astype(real)

    ways = [functools.partial(stored, blocks[dtype]) for dtype in layout.widths]
    return jax.lax.switch(which, ways + [functools.partial(derived, each) for each in _DERIVED])


def in_slots(layout: Layout, blocks: Blocks, coded: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns `[slots, envs]` of a measure."""
    return values(layout, blocks, coded, lambda block, index: block[slots, :, index])


def rank(layout: Layout, blocks: Blocks, asked: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns rows of integers with a column for each env, in ranked order. See `ranked`.

    `asked` is a `code`, then how many of the slots count, the index in `REDUCES`, and `highest`.
    """
    count, reduce, highest = asked[4:7]
    found = in_slots(layout, blocks, asked, slots)
    rows = jnp.arange(len(slots), dtype=jnp.int32)[:, None]

    def first(where: jax.Array) -> jax.Array:
        """Not `argmax`, which is several times slower on a CPU."""
        return jnp.where(where & (rows < count), rows, count).min(axis=0)

    def extreme() -> tuple[jax.Array, jax.Array]:
        signed = jnp.where(reduce == 0, found, -found)
        return first(signed == jnp.where(rows < count, signed, jnp.inf).min(axis=0)), found[0]

    def total() -> tuple[jax.Array, jax.Array]:
        summed = jnp.where(rows < count, found, 0).sum(axis=0) / jnp.where(reduce == 2, count, 1)
        return jnp.full(len(summed), count - 1), summed

    bad, (at, summed) = first(~jnp.isfinite(found)), jax.lax.cond(reduce < 2, extreme, total)
    finite = bad == count
    at = jnp.where(finite, at, bad)
    there = jnp.take_along_axis(found, at[None], axis=0)[0]
    value = jnp.where(finite & ((reduce == 2) | (reduce == 3)), summed, there)
    key = jnp.where(finite, jnp.nan_to_num(jnp.where(highest, -value, value)), -jnp.inf)
    order = jnp.argsort(key, stable=True)
    # One array makes one transfer, so each value travels as its bits, in one or two words.
    words = value[order].view(jnp.int32).reshape(len(order), -1).T
    return jnp.stack([order, at[order], finite[order], *words], dtype=jnp.int32)


def ranked(found: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns what `rank` gave, once it is on the host, as `RANKED`."""
    made = np.zeros(len(found[0]), measures.RANKED)
    made["position"], at, made["finite"], *words = found
    made["step"] = steps[at]
    made["value"] = np.stack(words, axis=1).view(f"f{4 * len(words)}")[:, 0]
    return made


def bands(
    layout: Layout, blocks: Blocks, coded: jax.Array, slots: jax.Array, percents: jax.Array
) -> jax.Array:
    """Returns `[slots, percents]` percentiles of the finite values."""
    found = in_slots(layout, blocks, coded, slots)
    finite = jnp.isfinite(found)
    last = finite.sum(axis=1, keepdims=True) - 1
    ordered = jnp.sort(jnp.where(finite, found, jnp.inf), axis=1)
    place = percents.astype(found.dtype) * jnp.maximum(last, 0) / 100
    low, high = (
        jnp.take_along_axis(ordered, rounded(place).astype(jnp.int32), axis=1)
        for rounded in (jnp.floor, jnp.ceil)
    )
    between = jnp.where(low == high, low, low * (1 - place % 1) + high * (place % 1))
    return jnp.where(last >= 0, between, jnp.nan)


class Table(NamedTuple):
    """A condition as arrays of a fixed size.

    Attributes:
        clauses: For each a `code`, the index of its comparison, and whether `or` follows it.
        limits: What each is compared with, as three singles that add up to a double.
        count: How many clauses there are.
    """

    clauses: Any
    limits: Any
    count: Any

    @classmethod
    def blank(cls) -> "Table":
        """Returns the table that nothing meets."""
        most = conditions.MAX_CLAUSES
        return cls(np.zeros((most, 6), np.int32), np.zeros((most, 3), np.float32), np.int32(0))

    @classmethod
    def of(cls, layout: Layout, condition: conditions.Condition | None) -> "Table":
        clauses, limits, _ = cls.blank()
        given = condition.clauses if condition else ()
        for index, clause in enumerate(given):
            comparison = list(conditions.COMPARISONS).index(clause.comparison)
            clauses[index] = *code(layout, clause.measure), comparison, clause.closes
            for part in range(3):
                limits[index, part] = clause.limit - limits[index].sum(dtype=float)
        return cls(clauses, limits, np.int32(len(given)))


def meets(layout: Layout, blocks: Blocks, slot: Any, table: Table) -> jax.Array:
    """Returns whether each env's row in a slot, or in each of several, meets a condition."""
    envs = (*jnp.shape(slot), next(iter(blocks.values())).shape[1])

    def test(index: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (any_group, this_group), clause = so_far, table.clauses[index]
        found = in_slots(layout, blocks, clause, slot)
        high, middle, low = table.limits[index].astype(found.dtype)
        limit = high + (middle + low)
        outcomes = jnp.stack([each(found, limit) for each in conditions.COMPARISONS.values()])
        this_group &= outcomes[clause[4]]
        return any_group | (this_group & (clause[5] > 0)), this_group | (clause[5] > 0)

    return jax.lax.fori_loop(0, table.count, test, (jnp.zeros(envs, bool), jnp.ones(envs, bool)))[0]

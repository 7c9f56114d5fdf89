"""Rankings, percentiles and conditions over a ring, in NumPy, PyTorch or JAX.

A query or a condition is described by arrays of numbers, so in JAX one program serves them all.
That lets a trainer, whose program is compiled before any query is known, answer them all.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio.history import conditions, measures, outliers
from batchstudio.history.measures import Measure
from batchstudio.history.ring.packing import Blocks, library_of
from batchstudio.history.schema.arrays import Array, ArrayT, cast, namespace
from batchstudio.history.schema.row import Layout

BAND_PERCENTILES = 3
"""The number of percentiles that one call of `bands` computes."""

CODE_SIZE = 4
"""The number of integers in which `encode` describes a measure."""

RANK_QUERY_SIZE = CODE_SIZE + 3
"""The number of integers in the query of `rank`: a code, and then a `_RankOptions`."""

_MIN, _MEAN, _SUM = map(measures.REDUCTIONS.index, ("min", "mean", "sum"))

_COMPOSITE = (measures.ENDED_EARLY, measures.FAILED)

# A row of `ConditionTable.clauses` is a code (see `encode`), and then these two columns.
_COMPARISON_COLUMN = CODE_SIZE
_CLOSES_COLUMN = CODE_SIZE + 1
_CLAUSE_SIZE = CODE_SIZE + 2
_LIMIT_TERMS = 3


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
        found = library.norm(block, slots, start, count, real)
        return library.select(absolute, [lambda: found, lambda: xp.abs(found)])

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


def extremes(layout: Layout, blocks: Blocks, asked: Array) -> Array:
    """Returns `Profile.extremes`. `asked` has the first slot, and the number of steps."""
    library = library_of(blocks)
    first_slot, count = library.numbers(asked)[:2]
    capacity = next(iter(blocks.values())).shape[0]

    def row(index: int) -> Array:
        slot = (first_slot + index) % capacity
        return outliers.columns(layout, {dtype: block[slot] for dtype, block in blocks.items()})

    first = outliers.Profile.of(row(0))
    return library.fori_loop(1, count, lambda i, so_far: so_far.after(row(i)), first).extremes()


class ConditionTable(NamedTuple):
    """A condition encoded as arrays of a fixed size, in NumPy, or in JAX inside a program.

    Attributes:
        clauses: For each clause, its measure's code, the index of its comparison, and whether it
            closes a group of clauses that are joined by `and`.
        limits: Each clause's limit, as three float32 values that add up to the float64 value. This
            lets a ring of doubles be compared at full precision.
        count: The number of clauses.
    """

    clauses: Any
    limits: Any
    count: Any

    @classmethod
    def blank(cls) -> "ConditionTable":
        """Returns a table with no clauses, which no row meets."""
        clauses = np.zeros((conditions.MAX_CLAUSES, _CLAUSE_SIZE), np.int32)
        limits = np.zeros((conditions.MAX_CLAUSES, _LIMIT_TERMS), np.float32)
        return cls(clauses, limits, np.int32(0))

    @classmethod
    def of(cls, layout: Layout, condition: conditions.Condition | None) -> "ConditionTable":
        clauses, limits, _ = cls.blank()
        given = condition.clauses if condition else ()
        for index, clause in enumerate(given):
            comparison = list(conditions.COMPARISONS).index(clause.comparison)
            clauses[index] = *encode(layout, clause.measure), comparison, clause.closes
            for part in range(_LIMIT_TERMS):
                limits[index, part] = clause.limit - limits[index].sum(dtype=float)
        return cls(clauses, limits, np.int32(len(given)))


def meets(layout: Layout, blocks: Blocks, slot: Array | int, table: ConditionTable) -> Any:
    """Returns whether each env's row in a slot, or in each of several, meets a condition."""
    library = library_of(blocks)
    clauses = library.numbers(table.clauses)
    slot = slot if isinstance(slot, int) else library.convert(slot)
    shape = (*getattr(slot, "shape", ()), next(iter(blocks.values())).shape[1])

    def test(index: int, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        # A group is a series of clauses joined by `and`. The condition is met if any group is.
        any_group, this_group = so_far
        clause = clauses[index]
        found = in_slots(layout, blocks, clause, slot)
        high, middle, low = library.numbers(table.limits, like=found)[index]
        limit = high + (middle + low)
        comparisons = [
            functools.partial(compare, found, limit) for compare in conditions.COMPARISONS.values()
        ]
        this_group = this_group & library.select(clause[_COMPARISON_COLUMN], comparisons)
        # A clause that closes its group adds the group to the result, and starts a new group.
        closes = clause[_CLOSES_COLUMN] > 0
        return any_group | (this_group & closes), this_group | closes

    initial = library.full(shape, False, "bool"), library.full(shape, True, "bool")
    met, _ = library.fori_loop(0, library.numbers(table.count), test, initial)
    return met


def first_rising(met: ArrayT, met_before: ArrayT) -> ArrayT:
    """Finds where a breakpoint triggers: where an env meets it, and did not in the row before.

    Args:
        met: `[rows, envs]`, whether each of some consecutive rows meets the condition.
        met_before: `[envs]`, the same for the row before those.

    Returns:
        `[1 + envs]`: the first such row, or -1 for none, and then 1 for each such env in it.
    """
    xp = namespace(met)
    # PyTorch has no `argmax` for booleans.
    rising = cast(met & ~xp.concat([met_before[None], met[:-1]]), "uint8")
    row = xp.argmax(xp.max(rising, axis=1))
    first = xp.reshape(xp.where(xp.max(rising) > 0, row, -1), (1,))
    return xp.concat([cast(first, "int32"), cast(rising[row], "int32")])

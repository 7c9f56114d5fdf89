"""Conditions and breakpoints over a ring, in NumPy, PyTorch or JAX.

A condition is an array argument, so in JAX setting another one needs no compile.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from batchstudio.history.query import conditions
from batchstudio.history.ring.packing import Blocks, library_of
from batchstudio.history.ring.queries import CODE_SIZE, encode, in_slots
from batchstudio.history.schema.arrays import Array, ArrayT, cast, namespace
from batchstudio.history.schema.layout import Layout

# A row of `ConditionTable.clauses` is a code (see `queries.encode`), and then these two columns.
_COMPARISON_COLUMN = CODE_SIZE
_CLOSES_COLUMN = CODE_SIZE + 1
_CLAUSE_SIZE = CODE_SIZE + 2
_LIMIT_TERMS = 3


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
    """Returns whether each env's row in a slot, or in each of several, meets a condition.

    A slot is the index of a row in the ring.
    """
    library = library_of(blocks)
    clauses = library.numbers(table.clauses)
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

"""Conditions and breakpoints on the device, as pure functions over a ring.

A condition is an array argument, so setting another one needs no compile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history.query import conditions
from batchstudio.history.ring.jax_measures import CODE_SIZE, encode, in_slots
from batchstudio.history.ring.jax_ring import Blocks
from batchstudio.history.schema.layout import Layout

# A row of `ConditionTable.clauses` is a code, followed by these two columns.
_COMPARISON_COLUMN = CODE_SIZE
_CLOSES_COLUMN = CODE_SIZE + 1
_CLAUSE_SIZE = CODE_SIZE + 2
_LIMIT_TERMS = 3


class ConditionTable(NamedTuple):
    """A condition encoded as arrays of a fixed size, in NumPy or in JAX.

    Attributes:
        clauses: For each clause, its measure's code, the index of its comparison, and whether it
            closes a group of clauses that are joined by `and`.
        limits: Each clause's limit, as three float32 values that add up to the float64 value.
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


def meets(
    layout: Layout, blocks: Blocks, slot: jax.Array | np.integer, table: ConditionTable
) -> jax.Array:
    """Returns whether each env's row in a slot, or in each of several, meets a condition."""
    shape = (*jnp.shape(slot), next(iter(blocks.values())).shape[1])

    def test(index: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # A group is a series of clauses joined by `and`. The condition is met if any group is.
        any_group, this_group = so_far
        clause = table.clauses[index]
        found = in_slots(layout, blocks, clause, slot)
        high, middle, low = table.limits[index].astype(found.dtype)
        limit = high + (middle + low)
        outcomes = jnp.stack([each(found, limit) for each in conditions.COMPARISONS.values()])
        this_group &= outcomes[clause[_COMPARISON_COLUMN]]
        # A clause that closes its group adds the group to the result, and starts a new group.
        any_group = any_group | (this_group & (clause[_CLOSES_COLUMN] > 0))
        this_group = this_group | (clause[_CLOSES_COLUMN] > 0)
        return any_group, this_group

    initial = jnp.zeros(shape, bool), jnp.ones(shape, bool)
    met, _ = jax.lax.fori_loop(0, table.count, test, initial)
    return met


def first_rising(met: jax.Array, met_before: jax.Array) -> jax.Array:
    """Finds where a breakpoint triggers: where an env meets it, and did not in the row before.

    Args:
        met: `[rows, envs]`, whether each of some consecutive rows meets the condition.
        met_before: `[envs]`, the same for the row before those.

    Returns:
        `[row, env]`: the first such row, or -1 if there is none, and its first such env.
    """
    rising = met & ~jnp.concatenate([met_before[None], met[:-1]])
    row = rising.any(axis=1).argmax()
    return jnp.stack([jnp.where(rising.any(), row, -1), rising[row].argmax()], dtype=jnp.int32)

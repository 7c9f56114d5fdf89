"""The tape, which is one device's ring with its counters, and the pure functions that write it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history.ring import jax_conditions, jax_ring
from batchstudio.history.ring.jax_conditions import ConditionTable
from batchstudio.history.schema.layout import Layout
from batchstudio.history.schema.state import Health
from batchstudio.probe import incidents, rows


class CheckState(NamedTuple):
    """What a tape remembers between two checks for incidents and breakpoint hits.

    Attributes:
        first: The step of the tape's first row.
        checked: How many rows the tape had at the last check.
        table: A viewer's breakpoint.
        met: Whether each env met the breakpoint in the last of those rows.
    """

    first: jax.Array
    checked: jax.Array
    table: ConditionTable
    met: jax.Array

    def packed(self) -> jax.Array:
        """Returns it as one array, since a GPU launches a copy for each output of a cond."""
        clauses, limits, count = self.table
        parts = self.first, self.checked, count, clauses, limits.view(jnp.int32), self.met
        return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=jnp.int32)

    @classmethod
    def unpacked(cls, packed: jax.Array) -> "CheckState":
        blank = ConditionTable.blank()
        ends = np.cumsum([3, blank.clauses.size, blank.limits.size])
        (first, checked, count), clauses, limits, met = jnp.split(packed, ends)
        limits = limits.view(jnp.float32).reshape(blank.limits.shape)
        table = ConditionTable(clauses.reshape(blank.clauses.shape), limits, count)
        return cls(first, checked, table, met.astype(bool))


class Tape(NamedTuple):
    """One device's ring, as a pytree for the carry of a compiled loop.

    Row `k` of a tape is in slot `k % capacity`, and is step `CheckState.first + k`.

    Attributes:
        blocks: The ring's arrays.
        count: How many rows have been written.
        before: What the next row needs from the earlier ones.
        severity: The severity of each env's worst incident. See `incidents.severity`.
        incident_rows: The row at which each env first had an incident of that severity, or -1.
        check_state: `CheckState`, packed.
    """

    blocks: jax_ring.Blocks
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    before: rows.RunningTotals
    severity: jax.Array
    incident_rows: jax.Array
    check_state: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The fixed description that all tapes of one probe share.

    Attributes:
        given: The shapes and types of the arrays that the trainer passes, for one device.
        make_row: Returns a row's channels, given those arrays and a tape's `before`.
        finds_incidents: Whether to check for incidents.
    """

    given: Mapping[str, jax.ShapeDtypeStruct]
    make_row: Callable[..., dict[str, jax.Array]]
    layout: Layout
    capacity: int
    finds_incidents: bool

    @property
    def envs(self) -> int:
        return self.given["qpos"].shape[0]

    def blank(self) -> Tape:
        def filled(shape: int | tuple[int, ...], value: int) -> jax.Array:
            return jnp.full(shape, value, jnp.int32)

        return Tape(
            blocks=jax_ring.allocate(self.layout, self.capacity, self.envs),
            count=filled((), 0),
            before=rows.RunningTotals.blank(self.envs),
            severity=filled(self.envs, 0),
            incident_rows=filled(self.envs, -1),
            check_state=CheckState(
                filled((), 0), filled((), 0), ConditionTable.blank(), filled(self.envs, 0)
            ).packed(),
        )

    @jax.named_scope("batchstudio.write")
    def written(self, tape: Tape, arrays: Mapping[str, Any]) -> Tape:
        """Returns the tape with one more row."""
        row = self.make_row(arrays, tape.before)
        row = {name: row[name].astype(field.dtype) for name, field in self.layout.fields.items()}
        slot = tape.count % self.capacity
        severity, incident_rows = tape.severity, tape.incident_rows
        blocks = jax_ring.write(self.layout, tape.blocks, slot, row)
        if self.finds_incidents:
            severity = jnp.maximum(severity, _severities(row))
            incident_rows = jnp.where(severity > tape.severity, tape.count, incident_rows)
        return tape._replace(
            blocks=blocks,
            count=tape.count + 1,
            before=tape.before.after(arrays, row),
            severity=severity,
            incident_rows=incident_rows,
        )


def first_hit(
    layout: Layout,
    blocks: jax_ring.Blocks,
    table: ConditionTable,
    met: jax.Array,
    since: jax.Array,
    count: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Tests the rows from `since` on that are still in the ring against the breakpoint `table`.

    `met` says which envs met it in the row before `since`.

    Returns:
        The row and the env of the first hit, or (-1, -1). Then, whether each env meets the
        breakpoint in the last row.
    """
    capacity = len(next(iter(blocks.values())))

    def test(row: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        hit, before = so_far
        now = jax_conditions.meets(layout, blocks, row % capacity, table)
        found, env = jax_conditions.first_rising(now[None], before)
        here = jnp.stack([row, env], dtype=jnp.int32)
        return jnp.where((found >= 0) & (hit[0] < 0), here, hit), now

    start = jnp.where(table.count > 0, jnp.maximum(since, count - capacity), count)
    return jax.lax.fori_loop(start, count, test, (jnp.full(2, -1, jnp.int32), met))


def plan(
    rest: Mapping[str, np.ndarray],
    dt: float,
    arrays: Mapping[str, Any],
    capacity: int,
    finds_incidents: bool,
    when: Callable[[dict[str, jax.Array]], jax.Array] | None,
) -> Plan:
    """Returns the plan for tapes that will be given arrays like `arrays`.

    Args:
        rest: The model's state at rest, for the parts that the trainer does not give.
        dt: The seconds per step.
        arrays: The result of `rows.arrays_of`.
        capacity: The number of rows in the ring.
        finds_incidents: Whether to check for incidents.
        when: Computes the `incident` channel from a batch's row.
    """

    def make_row(given: Mapping[str, Any], before: rows.RunningTotals) -> dict[str, jax.Array]:
        row = rows.row(rest, dt, given, before)
        return row if when is None else row | {"incident": when(row)}

    given = jax.eval_shape(lambda: {name: jnp.asarray(a) for name, a in arrays.items()})
    given = {name: jax.ShapeDtypeStruct(given[name].shape, given[name].dtype) for name in arrays}
    row = jax.eval_shape(
        lambda given: make_row(given, rows.RunningTotals.blank(len(given["qpos"]))), given
    )
    ordered = {name: row[name] for name in [*rest, *arrays, *row] if name in row}
    return Plan(given, make_row, jax_ring.layout_of(ordered), capacity, finds_incidents)


def _severities(row: Mapping[str, jax.Array]) -> jax.Array:
    """Returns the severity of each env's row.

    A full contact buffer marks every env. It counts as one incident, of the first env.
    """
    health = row["health"]
    own = health & (0xFF ^ int(Health.CONTACTS_DROPPED))
    health = jnp.where(jnp.arange(len(health)) == 0, health, own)
    return incidents.severity(health, row.get("incident", False)).astype(jnp.int32)

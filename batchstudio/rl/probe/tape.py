"""The tape: one device's ring and what goes with it, and the pure functions that write it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.history import ring, ring_measures
from batchstudio.history.layout import Layout
from batchstudio.history.ring_measures import Table
from batchstudio.history.state import Health
from batchstudio.rl.probe import incidents, rows

NO_HIT = np.full(2, -1, np.int32)


class Tape(NamedTuple):
    """Row `count` of a tape lies in slot `count % capacity`, and is step `first + count`.

    Attributes:
        episode_step: The steps of each env's episode so far.
        episode_reward: Their reward.
        grade: How grave the worst incident of each env has been. See `incidents.grade`.
        flagged: The row at which it first had one so grave, or -1.
        table: A viewer's breakpoint.
        met: Whether each env met it in the last row.
        hit: The row and the env at which it was met, or -1 twice.
    """

    blocks: ring.Blocks
    first: Any
    count: Any
    episode_step: Any
    episode_reward: Any
    grade: Any
    flagged: Any
    table: Table
    met: Any
    hit: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What all tapes of one probe share.

    Attributes:
        given: The shapes and types of what the trainer hands over, for one device.
        make_row: Takes that, and a tape's `episode_step` and `episode_reward`.
        flags: Whether incidents are looked for.
    """

    given: Mapping[str, Any]
    make_row: Callable[..., dict[str, jax.Array]]
    layout: Layout
    capacity: int
    flags: bool

    @property
    def envs(self) -> int:
        return self.given["qpos"].shape[0]

    def blank(self) -> Tape:
        def filled(shape: Any, value: int) -> jax.Array:
            return jnp.full(shape, value, jnp.int32)

        return Tape(
            blocks=ring.allocate(self.layout, self.capacity, self.envs),
            first=filled((), 0),
            count=filled((), 0),
            episode_step=filled(self.envs, 0),
            episode_reward=jnp.zeros(self.envs, jnp.float32),
            grade=filled(self.envs, 0),
            flagged=filled(self.envs, -1),
            table=jax.tree.map(jnp.array, Table.of(self.layout, None)),
            met=jnp.zeros(self.envs, bool),
            hit=jnp.array(NO_HIT),
        )

    def written(self, tape: Tape, arrays: Mapping[str, Any]) -> Tape:
        """Returns the tape with one more row."""
        row = self.make_row(arrays, tape.episode_step, tape.episode_reward)
        row = {name: row[name].astype(field.dtype) for name, field in self.layout.fields.items()}
        slot, grade, flagged = tape.count % self.capacity, tape.grade, tape.flagged
        blocks = ring.write(self.layout, tape.blocks, slot, row)
        if self.flags:
            grade = jnp.maximum(grade, _grade(row))
            flagged = jnp.where(grade > tape.grade, tape.count, flagged)
        met = ring_measures.meets(self.layout, blocks, slot, tape.table)
        rising = met & ~tape.met
        hit = jnp.stack([tape.count, rising.argmax().astype(jnp.int32)])
        totals = row["episode_reward"] if "reward" in row else tape.episode_reward
        return tape._replace(
            blocks=blocks,
            count=tape.count + 1,
            episode_step=jnp.where(row["done"], 0, row["episode_step"]),
            episode_reward=jnp.where(row["done"], 0, totals),
            grade=grade,
            flagged=flagged,
            met=met,
            hit=jnp.where(rising.any() & (tape.hit[0] < 0), hit, tape.hit),
        )


def plan(
    rest: Mapping[str, np.ndarray],
    dt: float,
    arrays: Mapping[str, Any],
    capacity: int,
    flags: bool,
    when: Callable[[dict[str, jax.Array]], jax.Array] | None,
) -> Plan:
    """`when` gives the `incident` channel of a batch's row."""

    def make_row(*given: Any) -> dict[str, jax.Array]:
        row = rows.row(rest, dt, *given)
        return row if when is None else row | {"incident": when(row)}

    given = jax.eval_shape(lambda: {name: jnp.asarray(a) for name, a in arrays.items()})
    given = {name: jax.ShapeDtypeStruct(given[name].shape, given[name].dtype) for name in arrays}
    counts, totals = (np.zeros(len(arrays["qpos"]), kind) for kind in (np.int32, np.float32))
    row = jax.eval_shape(make_row, given, counts, totals)
    ordered = {name: row[name] for name in [*rest, *arrays, *row]}
    return Plan(given, make_row, ring.layout_of(ordered), capacity, flags)


def _grade(row: Mapping[str, jax.Array]) -> jax.Array:
    """Dropped contacts mark every env, and are one incident: the first env's."""
    health = row["health"]
    own = health & (0xFF ^ int(Health.CONTACTS_DROPPED))
    health = jnp.where(jnp.arange(len(health)) == 0, health, own)
    return incidents.grade(health, row.get("incident", False)).astype(jnp.int32)

"""The tape, which is one device's ring with its counters, and the functions that write it.

They are written once for NumPy, PyTorch and JAX. In JAX they are pure. In the other two, `written`
changes the ring in place, and no function here waits for the device.

Rows are written in blocks. A block has the rows of consecutive steps as `[steps * envs, ...]`
arrays, and is computed as one large batch. In JAX, a block has one step.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchstudio.history.ring import packing, queries
from batchstudio.history.ring.library import Library
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import signals
from batchstudio.history.schema.arrays import Array, cast, dtype_name, namespace, reshaped
from batchstudio.history.schema.row import Layout
from batchstudio.history.schema.state import BAD_NUMBER, Health
from batchstudio.probe.inputs import FirstRow, is_image, without_values
from batchstudio.probe.row_maker import (
    Row,
    RowMaker,
    RunningTotals,
    offered_in,
)
from batchstudio.probe.step_clock import StepClock

# A tape counts its rows in an int32, so it takes about this many off the count now and then.
_LAP_ROWS = 2**29

MARKED_BY = ("health", "incident")
CONDITION = 256
"""The mark of a row that meets the user's condition. The others are the bits of `health`."""


class Tape(NamedTuple):
    """One device's ring. In JAX it is a pytree, for the carry of a compiled loop.

    Row `k` of a tape is in slot `k % capacity`. When the count of rows reaches two laps (see
    `Plan.lap`), every row's number goes down by one lap.

    Attributes:
        blocks: The ring's arrays.
        count: The number of the next row.
        before: What the next row needs from the earlier ones.
        marks: For each env, the bits of `marks_of` that would be no news. Those of a bad number are
            the last row's, so an env that recovers can have another. The rest stay set.
        incident_rows: The last row of the newest block in which each env had a new mark, or -1.
        check_state: In a compiled loop, the packed `jax_host_calls.CheckState`.
    """

    blocks: dict[str, Any]
    count: Any  # pyright: ignore[reportIncompatibleMethodOverride]
    before: RunningTotals
    marks: Any
    incident_rows: Any
    check_state: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The fixed description that all tapes of one probe share.

    Attributes:
        first: The first row that the trainer has given for one device. Of its arrays, only the
            shapes and types are kept.
        finds_incidents: Whether to check for incidents.
        clock: Finds the seconds of a step, if the user has not given them.
        room: The widths of the ring's blocks, if they have more columns than the layout needs.
    """

    first: FirstRow
    make_row: RowMaker
    layout: Layout
    capacity: int
    finds_incidents: bool
    clock: StepClock | None = None
    room: Mapping[str, int] | None = None

    @classmethod
    def of(
        cls, first: FirstRow, make_row: RowMaker, capacity: int, finds_incidents: bool
    ) -> "Plan":
        """Returns the plan for tapes that will be given rows like `first`."""
        library = make_row.library

        def trial(given: Mapping[str, Array]) -> tuple[Row, Row]:
            row, _ = make_row(given, make_row.start(given))
            return {name: library.constant(array) for name, array in given.items()}, row

        given, row = library.shapes_of_result(trial, first.arrays)
        ordered = {n: row[n] for n in [*make_row.at_rest, *first.arrays, *row] if n in row}
        first = first._replace(arrays={name: without_values(given[name]) for name in first.arrays})
        return cls(first, make_row, packing.layout_of(ordered), capacity, finds_incidents)

    @property
    def library(self) -> Library:
        return self.make_row.library

    @property
    def envs(self) -> int:
        return self.first.arrays["qpos"].shape[0]

    @property
    def offered_obs(self) -> list[str]:
        """The observations that the trainer offers, and that the user has not replaced."""
        given = self.first.arrays
        return list(signals.unreplaced(dict.fromkeys(offered_in(given)), given))

    def without_offered_obs(self) -> "Plan":
        """Returns a plan whose rows are checked in the same way, but stored without those."""
        left_out = self.offered_obs
        kept = {name: field for name, field in self.layout.fields.items() if name not in left_out}
        return dataclasses.replace(self, layout=Layout(kept))

    def with_room_for_floats(self) -> "Plan":
        """Returns a plan whose tapes have spare columns, in case some integers turn into floats.

        A tape is made before its first `write` is traced, and a loop cannot change its shapes.
        """
        spare = sum(
            math.prod(like.shape[1:])
            for name, like in self.first.arrays.items()
            if like.dtype.kind != "f"
            and name in self.layout.fields
            and name not in (*naming.ALWAYS, "reward")
            and not is_image(name, like)
        )
        floats = dtype_name(self.make_row.at_rest["time"])
        room = self.layout.widths | {floats: self.layout.widths.get(floats, 0) + spare}
        return dataclasses.replace(self, room=room)

    @property
    def widths(self) -> Mapping[str, int]:
        return self.room or self.layout.widths

    @property
    def step_bytes(self) -> int:
        """The memory that one row of every env takes in the ring."""
        return self.envs * sum(np.dtype(name).itemsize * n for name, n in self.widths.items())

    @functools.cached_property
    def lap(self) -> int:
        """A large number of rows that is a multiple of the capacity."""
        return max(_LAP_ROWS // self.capacity, 1) * self.capacity

    def blank(self) -> Tape:
        library = self.library
        return Tape(
            blocks={
                dtype: library.full((self.capacity, self.envs, width), 0, dtype)
                for dtype, width in self.widths.items()
            },
            count=library.numbers(0),
            before=self.make_row.start(self.first.arrays),
            marks=library.full((self.envs,), 0, "int32"),
            incident_rows=library.full((self.envs,), -1, "int32"),
        )

    def continuing(self, old: Tape, blocks: Mapping[str, np.ndarray]) -> Tape:
        """Returns a tape of this plan with these blocks, and the counters of another plan's."""
        before = self.make_row.start(self.first.arrays)
        known = {name: blank + math.nan for name, blank in before.after_reset.items()}
        known |= old.before.after_reset
        after_reset = {
            name: cast(known[name], dtype_name(blank)) for name, blank in before.after_reset.items()
        }
        clock = old.before.clock or before.clock
        return old._replace(
            blocks={dtype: self.library.convert(block) for dtype, block in blocks.items()},
            before=old.before._replace(after_reset=after_reset, clock=clock),
        )

    def written(self, tape: Tape, block: Mapping[str, Array]) -> Tape:
        """Returns the tape with a block's rows added. They must not outnumber its slots."""
        xp = self.library.xp
        steps = block["qpos"].shape[0] // self.envs
        rows, before = self.make_row(block, tape.before)
        rows = {name: cast(rows[name], field.block) for name, field in self.layout.fields.items()}
        # This is a product because `count` is traced in JAX, and a plain integer elsewhere.
        dropped = (tape.count >= 2 * self.lap - steps) * self.lap
        marks, incident_rows = tape.marks, tape.incident_rows
        if self.finds_incidents:
            marks, new = self._marks_after(rows, steps, marks)
            incident_rows = xp.where(new != 0, tape.count + steps - 1, incident_rows)
            incident_rows = xp.where(incident_rows >= dropped, incident_rows - dropped, -1)
        return tape._replace(
            blocks=self._stored(tape.blocks, tape.count % self.capacity, rows, steps),
            count=tape.count + steps - dropped,
            before=before,
            marks=marks,
            incident_rows=incident_rows,
        )

    def _marks_after(self, rows: Row, steps: int, known: Any) -> tuple[Array, Array]:
        """Returns `Tape.marks` after a block, and for each env a mark that is new in it, or 0."""
        xp = self.library.xp
        shape = (self.envs,) if steps == 1 else (steps, self.envs)
        read = {name: reshaped(rows[name], shape) for name in MARKED_BY if name in rows}
        marks = marks_of(read, self.library.arange(self.envs) == 0)
        lasting = known & ~BAD_NUMBER
        if steps == 1:
            return lasting | marks, marks & ~known
        before = xp.concat([known[None], marks[:-1] | lasting])
        new = xp.max(marks & ~before, axis=0)
        return lasting | (new & ~BAD_NUMBER) | marks[-1], new

    def _stored(self, ring: dict[str, Any], slot: Any, rows: Row, steps: int) -> dict[str, Any]:
        """Returns the ring's arrays with a block's rows in them, from `slot` on."""
        if steps == 1:
            return packing.write(self.layout, ring, slot, rows)
        # The channels are gathered in the ring itself, so that they are copied only once.
        size = steps * self.envs
        before_end = min(steps, self.capacity - slot)
        for dtype, width in self.layout.widths.items():
            columns = [
                reshaped(rows[name], (size, math.prod(field.shape)))
                for name, field in self.layout.fields.items()
                if field.block == dtype and math.prod(field.shape)
            ]
            if before_end == steps:
                slots = ring[dtype][slot : slot + steps].reshape(size, width)
                self.library.xp.concat(columns, axis=1, out=slots)
            else:
                block = self.library.xp.concat(columns, axis=1).reshape(steps, self.envs, width)
                ring[dtype][slot:] = block[:before_end]
                ring[dtype][: steps - before_end] = block[before_end:]
        return ring


def marks_of(channels: Mapping[str, Any], is_first_env: Any) -> Any:
    """Returns the bits of what is wrong with some rows. A bad number hides all the others."""
    health = cast(channels["health"], "int32")
    xp = namespace(health)
    # A full contact buffer marks every env. It counts as one incident, of the first env.
    others = xp.where(is_first_env, health, health & ~int(Health.CONTACTS_DROPPED))
    if "incident" in channels:
        others = xp.where(channels["incident"], others | CONDITION, others)
    bad = health & BAD_NUMBER
    return xp.where(bad != 0, bad, others)


def first_hit(
    layout: Layout,
    blocks: packing.Blocks,
    table: ConditionTable,
    met: Array,
    since: Any,
    count: Any,
) -> tuple[Array, Array]:
    """Tests the rows from `since` to `count` against the breakpoint. They must be in the ring.

    `met` says which envs met it in the row before `since`.

    Returns:
        The row and the env of the first hit, or (-1, -1). Then, whether each env meets the
        breakpoint in the last row.
    """
    library = packing.library_of(blocks)
    xp = library.xp
    capacity = next(iter(blocks.values())).shape[0]

    def test(row: int, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        hit, before = so_far
        now = queries.meets(layout, blocks, row % capacity, table)
        found = queries.first_rising(now[None], before)
        here = xp.stack([cast(found[0] + row, "int32"), cast(xp.argmax(found[1:]), "int32")])
        return xp.where((found[0] >= 0) & (hit[0] < 0), here, hit), now

    no_hit = library.full((2,), -1, "int32")
    return library.fori_loop(since, count, test, (no_hit, library.convert(met)))

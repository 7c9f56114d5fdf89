"""The tape, which is one device's ring with its counters, and the functions that write it.

They are written once for NumPy, PyTorch and JAX. In JAX they are pure. In the other two, `written`
changes the ring in place, and no function here waits for the device.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from batchstudio.history.ring import packing, queries
from batchstudio.history.ring.library import Library
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import signals
from batchstudio.history.schema.arrays import Array, cast, dtype_name, namespace, reshaped
from batchstudio.history.schema.channels import OFFERED
from batchstudio.history.schema.row import EpisodeTotals, Layout, complete
from batchstudio.history.schema.state import BAD_NUMBER, Health
from batchstudio.probe.inputs import WARP_COUNTERS, Overflows, Shapes, shapes_of

# A tape counts its rows in an int32, so it takes about this many off the count now and then.
_LAP_ROWS = 2**29

Row = dict[str, Array]


class RunningTotals(NamedTuple):
    """What a row needs from the rows before it, for each env.

    Attributes:
        episode: The totals of the env's episode so far.
        overflow: Warp's overflow bits, which stay set until the env is reset.
    """

    episode: EpisodeTotals[Array]
    overflow: Array

    @classmethod
    def blank(cls, library: Library, envs: int) -> "RunningTotals":
        steps, reward, overflow = (
            library.full((envs,), 0, dtype) for dtype in ("int32", "float32", "int32")
        )
        return cls(EpisodeTotals(steps, reward), overflow)

    def restarted(self, envs: Array) -> "RunningTotals":
        """Returns the totals after the envs of a mask have been reset."""
        overflow = namespace(envs).where(envs, 0, self.overflow)
        return RunningTotals(self.episode.restarted(envs), overflow)


class Tape(NamedTuple):
    """One device's ring. In JAX it is a pytree, for the carry of a compiled loop.

    Row `k` of a tape is in slot `k % capacity`. When the count of rows reaches two laps (see
    `Plan.lap`), every row's number goes down by one lap.

    Attributes:
        blocks: The ring's arrays.
        count: The number of the next row.
        before: What the next row needs from the earlier ones.
        severity: The severity of each env's worst incident: 2 for a bad number, 1 for any other
            incident, and otherwise 0. After an incident, only a more severe one counts as new. An
            env that has recovered from a bad number goes back to 1, so that it can have another.
        incident_rows: The row at which each env first had an incident of that severity, or -1.
        check_state: In a compiled loop, the packed `jax_host_calls.CheckState`.
    """

    blocks: dict[str, Any]
    count: Any  # pyright: ignore[reportIncompatibleMethodOverride]
    before: RunningTotals
    severity: Any
    incident_rows: Any
    check_state: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class RowMaker:
    """Makes a row of all the channels from the arrays that a trainer gives.

    Attributes:
        at_rest: The model's state at rest, for the parts that the trainer does not give.
        dt: The seconds per step.
        overflows: Warp's overflows, if the data is Warp's.
        when: Computes the `incident` channel from the other channels, if the user wants one.
    """

    library: Library
    at_rest: Mapping[str, Array]
    dt: float
    overflows: Overflows | None
    when: Callable[[Row], Array] | None

    def __call__(
        self, given: Mapping[str, Array], before: RunningTotals
    ) -> tuple[Row, RunningTotals]:
        """Returns the row, and what the next one needs from it."""
        xp = self.library.xp
        arrays = {name: self.library.constant(array) for name, array in given.items()}
        envs = arrays["qpos"].shape[0]
        arrays |= {
            name: reshaped(arrays[name], (envs,)) for name in naming.SCALARS if name in arrays
        }
        reward = arrays.get("reward")
        if reward is not None and dtype_name(reward) != "float64":
            arrays["reward"] = cast(reward, "float32")
        totals = before.episode.after_step(None if reward is None else cast(reward, "float32"))
        if "time" not in arrays:
            steps = arrays.get("episode_step", totals.steps)
            arrays["time"] = cast(steps, dtype_name(self.at_rest["time"])) * self.dt
        engine_health, overflow = 0, before.overflow
        if self.overflows is not None:
            engine_health, overflow = self.overflows.health(arrays, before.overflow)
        offered = {n: arrays.pop(OFFERED + n) for n in _offered(arrays)}
        channels = {name: array for name, array in arrays.items() if name not in WARP_COUNTERS}
        obs = signals.unreplaced(offered, channels)
        replaced = [array for name, array in offered.items() if name not in obs]
        health = signals.health(replaced, 1) | engine_health
        row = complete(channels | obs, totals, self.at_rest, health)
        if self.when is not None:
            row["incident"] = self.when(row)
        if self.overflows is not None:
            overflow = xp.where(row["done"], 0, overflow)
        episode = EpisodeTotals(row["episode_step"], totals.reward).restarted(row["done"])
        return row, RunningTotals(episode, overflow)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The fixed description that all tapes of one probe share.

    Attributes:
        given: The shapes and types of the arrays that the trainer passes, for one device.
        finds_incidents: Whether to check for incidents.
        aliases: For those of `given` that come under another tool's name, that name.
    """

    library: Library
    given: Shapes
    make_row: RowMaker
    layout: Layout
    capacity: int
    finds_incidents: bool
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def envs(self) -> int:
        return self.given["qpos"].shape[0]

    @property
    def offered_obs(self) -> list[str]:
        """The observations that the trainer offers, and that the user has not replaced."""
        return list(signals.unreplaced(dict.fromkeys(_offered(self.given)), self.given))

    def without_offered_obs(self) -> "Plan":
        """Returns a plan whose rows are checked in the same way, but stored without those."""
        left_out = self.offered_obs
        kept = {name: field for name, field in self.layout.fields.items() if name not in left_out}
        return dataclasses.replace(self, layout=Layout(kept))

    @functools.cached_property
    def lap(self) -> int:
        """A large number of rows that is a multiple of the capacity."""
        return max(_LAP_ROWS // self.capacity, 1) * self.capacity

    def blank(self) -> Tape:
        library = self.library
        return Tape(
            blocks=packing.allocate(library, self.layout, self.capacity, self.envs),
            count=library.numbers(0),
            before=RunningTotals.blank(library, self.envs),
            severity=library.full((self.envs,), 0, "int32"),
            incident_rows=library.full((self.envs,), -1, "int32"),
        )

    def written(self, tape: Tape, arrays: Mapping[str, Array], checked: Array | int) -> Tape:
        """Returns the tape with one more row. The host knows the incidents before row `checked`."""
        xp = self.library.xp
        row, before = self.make_row(arrays, tape.before)
        row = {name: cast(row[name], field.block) for name, field in self.layout.fields.items()}
        blocks = packing.write(self.layout, tape.blocks, tape.count % self.capacity, row)
        # This is a product because `count` is traced in JAX, and a plain integer elsewhere.
        dropped = (tape.count == 2 * self.lap - 1) * self.lap
        severity, incident_rows = tape.severity, tape.incident_rows
        if self.finds_incidents:
            now = self.severity(row)
            so_far = self.after_recovery(tape, now, checked)
            severity = xp.maximum(so_far, now)
            incident_rows = xp.where(severity > so_far, tape.count, incident_rows)
            incident_rows = xp.where(incident_rows >= dropped, incident_rows - dropped, -1)
        return tape._replace(
            blocks=blocks,
            count=tape.count + 1 - dropped,
            before=before,
            severity=severity,
            incident_rows=incident_rows,
        )

    def after_recovery(self, tape: Tape, now: Array, checked: Array | int) -> Array:
        """Returns the tape's `severity`, lowered for each env that has no bad number `now`."""
        has_recovered = (tape.severity > 1) & (now < 2) & (tape.incident_rows < checked)
        return self.library.xp.where(has_recovered, 1, tape.severity)

    def severity(self, row: Row) -> Array:
        """Returns each env's `Tape.severity` in one row, or in `[rows, envs]`."""
        # A full contact buffer marks every env. It counts as one incident, of the first env.
        health = row["health"]
        own = health & (0xFF ^ int(Health.CONTACTS_DROPPED))
        health = self.library.xp.where(self.library.arange(self.envs) == 0, health, own)
        is_incident = (health != 0) | row.get("incident", False)
        return cast(health & BAD_NUMBER != 0, "int32") + cast(is_incident, "int32")


def plan(
    make_row: RowMaker, arrays: Mapping[str, Array], capacity: int, finds_incidents: bool
) -> Plan:
    """Returns the plan for tapes that will be given arrays like `arrays`."""
    library = make_row.library

    def first_row(given: Mapping[str, Array]) -> tuple[Row, Row]:
        row, _ = make_row(given, RunningTotals.blank(library, given["qpos"].shape[0]))
        return {name: library.constant(array) for name, array in given.items()}, row

    given, row = library.shapes_of_result(first_row, arrays)
    ordered = {name: row[name] for name in [*make_row.at_rest, *arrays, *row] if name in row}
    shapes = shapes_of({name: given[name] for name in arrays})
    return Plan(library, shapes, make_row, packing.layout_of(ordered), capacity, finds_incidents)


def _offered(names: Iterable[str]) -> list[str]:
    return [name.removeprefix(OFFERED) for name in names if name.startswith(OFFERED + signals.OBS)]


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

"""Makes whole rows from the arrays that a trainer gives, in NumPy, PyTorch or JAX.

A block has the rows of consecutive steps as `[steps * envs, ...]` arrays, and is computed as one
large batch. No function here waits for the device.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from batchstudio.history import conditions
from batchstudio.history.ring import libraries, packing, queries
from batchstudio.history.ring.library import Library
from batchstudio.history.ring.queries import ConditionTable
from batchstudio.history.schema import autoreset, signals
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema.arrays import Array, cast, dtype_name, namespace, reshaped
from batchstudio.history.schema.channels import OFFERED
from batchstudio.history.schema.labels import Namer
from batchstudio.history.schema.row import EpisodeTotals, Layout, complete, episode_ends
from batchstudio.probe.inputs import MISSING, WARP_COUNTERS, WARP_OVERFLOW, Overflows

# The channels that every condition is given, since `ends early` needs them.
_ALWAYS_READ = ("done", "truncated", "health")

Row = dict[str, Array]


class RunningTotals(NamedTuple):
    """What a row needs from the rows before it, for each env.

    Attributes:
        episode: The totals of the env's episode so far.
        overflow: Warp's overflow bits, which stay set until the env is reset.
        after_reset: Those of the channels `AFTER_RESET` that the trainer gives.
        clock: What shows a reset by C MuJoCo, if the rows may have one.
    """

    episode: EpisodeTotals[Array]
    overflow: Array
    after_reset: Row
    clock: autoreset.Clock | None

    def restarted(self, envs: Array) -> "RunningTotals":
        """Returns the totals after the envs of a mask have been reset."""
        overflow = namespace(envs).where(envs, 0, self.overflow)
        clock = self.clock and self.clock.restarted(envs)
        return self._replace(episode=self.episode.restarted(envs), overflow=overflow, clock=clock)

    def for_each_step(self, block: Mapping[str, Array]) -> "RunningTotals":
        """Returns the totals before each row of a block that follows these, as `[steps * envs]`."""
        xp = namespace(self.overflow)

        def by_step(array: Array) -> Any:
            return xp.reshape(array, (-1, *self.overflow.shape))

        done = by_step(episode_ends(block, block["qpos"][:, 0])["done"])[:-1]
        rewards = by_step(cast(block["reward"], "float32")) if "reward" in block else None
        episode = self.episode.before_each_step(done, rewards)
        if WARP_OVERFLOW in block:
            left_set = xp.where(done, 0, by_step(block[WARP_OVERFLOW])[:-1])
            overflow = xp.concat([self.overflow, xp.reshape(left_set, (-1,))])
        else:
            overflow = xp.tile(self.overflow, (len(done) + 1,))
        return self._replace(episode=episode, overflow=overflow)

    def states_after_reset(self, block: Mapping[str, Array], envs: int) -> Row:
        """Returns a block's channels `AFTER_RESET`, given the totals before each of its rows."""
        steps: Any = self.episode.steps
        if not self.after_reset:
            return {}
        given = {
            name: cast(reshaped(block[name], (len(steps), kept.shape[1])), dtype_name(kept))
            for name, kept in self.after_reset.items()
        }
        library = libraries.of(steps)
        xp = library.xp
        if len(steps) == envs:
            begins = (steps == 0)[:, None]
            return {name: xp.where(begins, given[name], self.after_reset[name]) for name in given}
        # What was kept comes first, as step 0. Each row takes the step at which its episode began.
        count = len(steps) // envs + 1
        began = (library.arange(count)[1:, None] - steps.reshape(-1, envs)).clip(min=0)
        each_env = library.arange(envs)
        found = {}
        for name, kept in self.after_reset.items():
            candidates = xp.concat([kept, given[name]]).reshape(count, *kept.shape)
            found[name] = candidates[began, each_env].reshape(given[name].shape)
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class RowMaker:
    """Makes rows with all the channels from the arrays that a trainer gives.

    Attributes:
        at_rest: The model's state at rest, for the parts that the trainer does not give.
        dt: The seconds per step.
        overflows: Warp's overflows, if the data is Warp's.
        when: Computes the `incident` channel from the other channels, if the user wants one.
        resets: Finds the resets by C MuJoCo, if the rows may be from that.
    """

    library: Library
    at_rest: Mapping[str, Array]
    dt: float
    overflows: Overflows | None
    when: Callable[[Row], Array] | None
    resets: autoreset.Detector | None

    def start(self, like: Mapping[str, Array]) -> RunningTotals:
        """Returns the totals before the first of some rows, which have the channels of `like`."""
        envs, full = like["qpos"].shape[0], self.library.full
        steps, reward, overflow = (full((envs,), 0, each) for each in ("int32", "float32", "int32"))
        after_reset = {
            name: full((envs, *self.at_rest[part].shape), 0, dtype_name(self.at_rest[part]))
            for name, part in naming.AFTER_RESET.items()
            if name in like
        }
        clock = None
        if self.resets is not None and autoreset.can_show(like):
            clock = autoreset.Clock(*(full((envs,), 0, "float32") for _ in autoreset.Clock._fields))
        return RunningTotals(EpisodeTotals(steps, reward), overflow, after_reset, clock)

    def __call__(
        self, given: Mapping[str, Array], before: RunningTotals
    ) -> tuple[Row, RunningTotals]:
        """Returns a block's rows, and what the row after them needs."""
        xp = self.library.xp
        arrays = {name: self.library.constant(array) for name, array in given.items()}
        size, envs = arrays["qpos"].shape[0], before.overflow.shape[0]
        arrays |= {
            name: reshaped(arrays[name], (size,)) for name in naming.SCALARS if name in arrays
        }
        if size > envs:
            before = before.for_each_step(arrays)
        after_reset = before.states_after_reset(arrays, envs)
        arrays |= after_reset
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
        clock = before.clock
        if self.resets is not None and clock is not None:
            found, clock = self.resets.health(arrays, episode_ends(arrays, overflow)["done"], clock)
            engine_health = reshaped(found, (size,))
        # The NaN of a missing value is not the trainer's, so it is added after the health is known.
        blanks = {n.removeprefix(MISSING): arrays.pop(n) for n in given if n.startswith(MISSING)}
        offered = {n: arrays.pop(OFFERED + n) for n in offered_in(arrays)}
        channels = {name: array for name, array in arrays.items() if name not in WARP_COUNTERS}
        obs = signals.unreplaced(offered, channels)
        replaced = [array for name, array in offered.items() if name not in obs]
        health = signals.health(replaced, 1) | engine_health
        row = complete(channels | obs, totals, self.at_rest, health)
        row = {name.removeprefix(OFFERED): blank for name, blank in blanks.items()} | row
        if "reward" in blanks:
            row["reward"] = row["episode_reward"] = reshaped(blanks["reward"], (size,))
        if self.when is not None:
            row["incident"] = self.when(row)
        if self.overflows is not None:
            overflow = xp.where(row["done"], 0, overflow)
        episode = EpisodeTotals(row["episode_step"], totals.reward).restarted(row["done"])
        if size > envs:
            episode = EpisodeTotals(episode.steps[-envs:], episode.reward[-envs:])
            overflow = overflow[-envs:]
            after_reset = {name: array[-envs:] for name, array in after_reset.items()}
        return row, RunningTotals(episode, overflow, after_reset, clock)


class TextCondition:
    """Tests each env's row against a condition in text. It parses the text for the first row."""

    def __init__(self, text: str, namer: Namer) -> None:
        self._text = text
        self._namer = namer
        self._parsed: tuple[Layout, ConditionTable] | None = None

    def __call__(self, row: Row) -> Array:
        layout, table = self._parsed = self._parsed or self._parse(row)
        # The test reads a ring, so it is given one of a single row.
        blocks = {name: rows[None] for name, rows in packing.packed(layout, row).items()}
        return queries.meets(layout, blocks, 0, table)

    def _parse(self, row: Row) -> tuple[Layout, ConditionTable]:
        """Returns the layout of only the channels that the condition reads, and its table."""
        parsed = conditions.parse(self._text, packing.layout_of(row), self._namer)
        read = {*_ALWAYS_READ, *(clause.measure.channel for clause in parsed.clauses)}
        layout = packing.layout_of({name: array for name, array in row.items() if name in read})
        return layout, ConditionTable.of(layout, parsed)


def offered_in(names: Iterable[str]) -> list[str]:
    return [name.removeprefix(OFFERED) for name in names if name.startswith(OFFERED + signals.OBS)]

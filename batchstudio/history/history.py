"""`History`: the past of a batch, wherever its rows are."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio import checks, errors
from batchstudio.analysis import causes
from batchstudio.history import summary
from batchstudio.history.episodes import Episode, ended
from batchstudio.history.frame import Frame
from batchstudio.history.indices import checked_step, not_held, span, within
from batchstudio.history.query import conditions, measures
from batchstudio.history.recording import writer
from batchstudio.history.store import HostStore, Query, Store, blocks

Indices = int | Iterable[int] | None


class Hit(NamedTuple):
    """A search result: an env's index in the whole batch, and the step and value that matched."""

    env: int
    step: int
    value: float


class History:
    """The recorded rows of a batch. Get one from `Simulation.history` or `open`.

    Each call sees a consistent set of rows, even while another thread steps the batch.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def num_envs(self) -> int:
        """The number of envs in the history."""
        return len(self._store.env_ids)

    @property
    def env_ids(self) -> list[int]:
        """The indices, in the whole batch, of the envs in the history."""
        return self._store.env_ids.tolist()

    @property
    def dt(self) -> float:
        """Simulated seconds per step."""
        return self._store.origin.dt

    @property
    def channels(self) -> dict[str, tuple[int, ...]]:
        """Each channel's shape for one env and step."""
        return {name: field.shape for name, field in self._store.layout.fields.items()}

    @property
    def steps(self) -> range:
        """The steps that are in the history at this moment."""
        self._store.refresh()
        return self._store.steps

    def read(self, channel: str, envs: Indices = None, steps: Indices = None) -> np.ndarray:
        """Returns one channel as `[steps, envs, ...]`, in the order asked for. None means all."""
        if channel not in self._store.layout.fields:
            raise errors.unknown("channel", channel, self.channels)
        self._store.warm(channel)
        with self._store.lock:
            field = self._store.layout.fields[channel]
            positions = self._positions(envs)
            step_bytes = len(positions) * math.prod(field.shape) * field.dtype.itemsize
            request = self._store.request(self._steps(steps, step_bytes), positions, channel)
        return request.result()

    def frame(self, env: int, step: int = -1) -> Frame:
        """Returns one env at one step. A negative step counts from the newest, which is -1."""
        with self._store.lock:
            self._store.refresh()
            step = checked_step(self._store, step)
            request = self._store.request(np.array([step]), self._positions([env]))
        return Frame(self, int(env), step, request.result()[0, 0, ...])

    def rank(
        self,
        channel: str,
        reduce: str = "min",
        k: int = 8,
        *,
        order: str | None = None,
        steps: Indices = None,
        component: measures.Component = None,
    ) -> list[Hit]:
        """Ranks the envs by a channel, and returns the first `k`.

        The ranking is computed where the rows are stored. An env with a value that is not finite
        comes before all others, with the first such step. Ties are ordered by env. A simulation's
        row 0 does not count for `reward` or `metrics/*`.

        Args:
            channel: The channel to rank by. A vector is ranked by its norm, unless a component is
                given.
            reduce: `min`, `max`, `mean`, `sum` or `last`, over the steps. A hit's step is the
                first at the minimum or maximum, and otherwise the last.
            k: The largest number of envs to return.
            order: `highest` or `lowest` first. The default is `highest` for `max`, and `lowest`
                for the other reductions.
            steps: The steps to consider. The default is all of them.
            component: An index, or a name such as a joint's.
        """
        measure = self._measure(channel, component)
        k = checks.whole_number("k", k, 0)
        checks.names_among("reduction", [reduce], measures.REDUCTIONS)
        checks.names_among("order", [] if order is None else [order], ("highest", "lowest"))
        highest = reduce == "max" if order is None else order == "highest"
        return self._hits(self._rank(measure, steps, reduce, k, highest))

    def percentiles(
        self,
        channel: str,
        q: Sequence[float] = (5, 50, 95),
        *,
        steps: Indices = None,
        component: measures.Component = None,
    ) -> np.ndarray:
        """Returns percentiles of a channel over the envs, as `[steps, len(q)]`.

        Only finite values count. A step that has none gives NaN.
        """
        measure = self._measure(channel, component)
        percents = np.ravel(q).tolist()
        if not percents or any(
            checks.not_negative("A percentile", each) > 100 for each in percents
        ):
            raise errors.Error(f"Give percentiles from 0 to 100, not {q!r}.")
        self._store.warm(Query.BANDS)
        with self._store.lock:
            held = self._steps(steps, 8 * len(percents))
            if not len(held):
                return np.zeros((0, len(percents)))
            request = self._store.bands(measure, held, percents)
        return request.result()

    def failures(self, steps: Indices = None) -> list[Hit]:
        """Returns each env whose task ended an episode or whose state diverged, earliest first."""
        found = self._rank(measures.FAILED, steps, "max", self.num_envs, highest=True)
        return sorted(self._hits(found[found["value"] > 0]), key=lambda hit: hit.step)

    def causes(self, failing: Indices = None) -> list[causes.Cause]:
        """Returns the randomised parameters that separate failing envs from the rest, best first.

        The list is empty when no parameter is significant, allowing for how many were tested.

        Args:
            failing: The envs that count as failing. The default is the envs of `failures`.
        """
        failing = [hit.env for hit in self.failures()] if failing is None else failing
        study = causes.Study(self._store.origin.models, self._store.env_ids)
        return study.causes(self._positions(failing))

    @contextlib.contextmanager
    def paused(self, until: str | None = None) -> Iterator[Hit | None]:
        """Pauses a running trainer for the length of a `with` block. Other sources are unaffected.

        Args:
            until: A condition. Training first continues until an env meets it, and the block gets
                that `Hit`.
        """
        with self._store.paused(until) as hit:
            if hit:
                env, step = hit[:2]
                yield self._met(env, step, until)
            else:
                yield None

    def snapshot(self, envs: Indices = None, steps: range | None = None) -> "History":
        """Returns a fixed copy in CPU memory. Envs and steps keep their indices."""
        self._store.warm(Query.ROWS)
        with self._store.lock:
            positions = np.unique(self._positions(envs))
            step_bytes = len(positions) * self._store.layout.row_bytes
            steps = self._consecutive_steps(steps, positions, step_bytes)
            return History(HostStore.copied(self._store, steps, positions))

    def save(
        self,
        path: str | os.PathLike[str],
        envs: Indices = None,
        steps: range | None = None,
        *,
        force: bool = False,
    ) -> None:
        """Writes a recording, while a simulation waits. `force` allows replacing an old one."""
        with self._store.lock:
            positions = np.unique(self._positions(envs))
            steps = self._consecutive_steps(steps, positions, step_bytes=0)
            writer.save(self._store, path, steps, positions, force)

    def episodes(self) -> list[Episode]:
        """Returns the episodes that ended within `steps`, sorted by last step and then by env."""
        if_present = {"episode_reward"} & self.channels.keys()
        self._store.warm("done", "truncated", "episode_step", *if_present)
        with self._store.lock:
            step_blocks = blocks(self.steps, self.num_envs)
            return [episode for steps in step_blocks for episode in ended(self._store, steps)]

    def _repr_html_(self) -> str:
        try:
            return summary.table(summary.lines(summary.of(self._store)))
        except errors.Error as error:
            return summary.table({"task": self._store.origin.task, "error": str(error)})

    def _measure(self, channel: str, component: measures.Component) -> measures.Measure:
        store = self._store
        return measures.named(store.layout, lambda: store.origin.models.nominal, channel, component)

    def _rank(
        self, measure: measures.Measure, steps: Indices, reduce: str, count: int, highest: bool
    ) -> np.ndarray:
        """Returns the first `count` envs by a measure, as an array of `measures.RANKED`."""
        queries = [Query.RANK, Query.RANK_OF_ONE_STEP] if reduce == "last" else [Query.RANK]
        self._store.warm(*queries)
        with self._store.lock:
            held = np.unique(self._steps(steps, step_bytes=0))
            if undefined_in_row_0(self._store, measure.channel):
                held = held[held > 0]
            if not len(held) or not count:
                return np.zeros(0, measures.RANKED)
            request = self._store.rank(measure, held, reduce, min(count, self.num_envs), highest)
        return request.result()

    def _copy_from(self, env: int, step: int, most: int) -> HostStore:
        """Copies one env's row at `step`, and up to `most` of the rows that follow it."""
        store = self._store
        with store.lock:
            store.refresh()
            step = checked_step(store, step)
            steps = range(step, min(step + most + 1, store.steps.stop))
            return HostStore.copied(store, steps, self._positions([env]))

    def _met(self, env: int, step: int, condition: str | Callable[..., Any] | None) -> Hit:
        """Returns the `Hit` for an env that met a condition at a step.

        For a condition in text, the hit's value is that of the first measure that it compares.
        For a function, the value is 1.
        """
        if not isinstance(condition, str):
            return Hit(env, step, 1.0)
        store = self._store
        parsed = conditions.parse(condition, store.layout, lambda: store.origin.models.nominal)
        value = measures.values(parsed.clauses[0].measure, lambda name: self.read(name, env, step))
        return Hit(env, step, value.item())

    def _hits(self, ranked: np.ndarray) -> list[Hit]:
        ids = self._store.env_ids
        return [
            Hit(int(ids[position]), step, value) for position, step, value, _ in ranked.tolist()
        ]

    def __repr__(self) -> str:
        envs, steps = span(self._store.env_ids), span(self._store.steps)
        return f"<History of {self._store.origin.task}: envs {envs}, steps {steps}>"

    def _steps(self, steps: Indices, step_bytes: int) -> np.ndarray:
        """Checks the steps that a user asked for, and returns them as an array.

        It also checks that there is enough free CPU memory for `step_bytes` for each step.
        """
        held = self.steps
        wanted = within("step", held if steps is None else steps, held)
        checks.check_room("Those rows", len(wanted) * (step_bytes + 8), "Ask for fewer at a time.")
        if isinstance(wanted, range):
            return np.arange(wanted.start, wanted.stop, wanted.step)
        return wanted

    def _consecutive_steps(self, steps: Indices, positions: np.ndarray, step_bytes: int) -> range:
        """Like `_steps`, but refuses steps with gaps, and an empty choice of steps or envs."""
        held = self._steps(steps, step_bytes)
        if not len(held) or not len(positions) or (np.diff(held) != 1).any():
            raise errors.Error(
                f"Give at least one env and an unbroken run of steps, such as steps={self.steps}."
            )
        return range(held[0], held[-1] + 1)

    def _positions(self, envs: Indices) -> np.ndarray:
        """Returns the envs' positions in `env_ids`, given their indices in the whole batch."""
        ids = self._store.env_ids
        if envs is None:
            return np.arange(len(ids))
        wanted = np.array(within("env", envs, ids), np.int64)
        positions = np.searchsorted(ids, wanted)
        missing = wanted[ids[positions] != wanted]
        if len(missing):
            raise not_held("env", missing[0], ids)
        return positions


def history_of(source: Any) -> History:
    """Returns the history that a user gave, or the history of the simulation that they gave."""
    history = getattr(source, "history", source)
    if not isinstance(history, History):
        raise errors.Error(f"Give a History or a Simulation, not {type(source).__name__}.")
    return history


def store_of(history: History) -> Store:
    """Returns a history's store, for parts of this package that must read without blocking."""
    return history._store


def undefined_in_row_0(store: Store, channel: str) -> bool:
    """Returns whether only a step gives the channel a value, so that row 0 means nothing.

    That is so for the reward and metrics of a simulation, which is recognised by having a seed.
    """
    return store.origin.seed is not None and (channel == "reward" or channel.startswith("metrics/"))

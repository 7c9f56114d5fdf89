"""`BaseHistory`, which reads a store's rows, and `Frame`, which is one of them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history import derived, measures, region, search, summary
from batchstudio.history.episodes import Episode, ended
from batchstudio.history.forward import Contacts
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.origin import Parent
from batchstudio.history.recording import writer
from batchstudio.history.region import Indices, checked_step, span
from batchstudio.history.schema import state
from batchstudio.history.setup import TrainingSetup
from batchstudio.history.store import Query, Store, blocks


class Hit(NamedTuple):
    """A search result: an env's index in the whole batch, and the step and value that matched."""

    env: int
    step: int
    value: float


class PausableTrainer(Protocol):
    """A trainer in another process, which adds a history's rows."""

    @property
    def paused_by(self) -> list[str]:
        """Who has paused it, for the user."""
        ...

    def paused(
        self, until: str | None, names: Mapping[str, list[str]]
    ) -> contextlib.AbstractContextManager[tuple[int, int] | None]:
        """Pauses it, at once or when a condition is met. Gives the env and step that met it.

        `names` has the names in the condition that the trainer does not know, by their channels.
        """
        ...


class Frame:
    """One env at one step, in CPU memory. Get one from `History.frame`.

    Attributes:
        history: The history that the frame was read from.
        env: The env's index in the whole batch.
        step: The step.
        channels: The row's arrays by name.
    """

    def __init__(
        self,
        history: "BaseHistory",
        env: int,
        step: int,
        row: np.ndarray,
        scratch: mujoco.MjData | None = None,
    ) -> None:
        """Wraps a structured row. `scratch` is an `MjData` to reuse, to avoid allocating one."""
        self.history = history
        self.env = env
        self.step = step
        self.channels: dict[str, np.ndarray] = {name: row[name] for name in row.dtype.names or ()}
        # What produced the row. It is for batchstudio's own code, not for users' programs.
        self.origin = history.store.origin
        self._scratch = scratch

    @functools.cached_property
    def model(self) -> mujoco.MjModel:
        """The env's `MjModel` at this step. Frames share it, so copy it before changing it."""
        return self.origin.models.of(self.env, self.step)

    @property
    def nominal_model(self) -> mujoco.MjModel:
        """The model before it was randomised, which is the same for every env."""
        return self.origin.models.nominal

    @property
    def backend(self) -> str:
        """The name of the engine that computed the row."""
        return self.origin.backend

    @property
    def parent(self) -> Parent | None:
        """In a branch, the env that the branch was started from. Otherwise None."""
        return self.origin.parent

    @functools.cached_property
    def contacts(self) -> Contacts:
        """The active contacts, from the engine's forward pass on this row with the env's model.

        The first use compiles that pass. A state that has diverged has no contacts.
        """
        if int(self.channels["health"]) & state.DIVERGED:
            return Contacts.none(self.origin.backend)
        return self.origin.contacts_of(self.env, self.step, self.channels)

    @functools.cached_property
    def data(self) -> mujoco.MjData:
        """The row's state as an `MjData`, with derived quantities recomputed by C MuJoCo.

        Where the state has diverged (see the `health` channel), only poses are computed.
        """
        data = self._scratch or mujoco.MjData(self.model)
        state.load(self.model, data, self.channels)
        return data

    @property
    def kinematics(self) -> mujoco.MjData:
        """As `data`, but it may have only poses and velocities, which take far less time."""
        return self.data if "data" in vars(self) else self._moved

    @functools.cached_property
    def _moved(self) -> mujoco.MjData:
        model = self.model
        data = self._scratch = self._scratch or mujoco.MjData(model)
        state.put(model, data, self.channels)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_comVel(model, data)
        return data

    def __repr__(self) -> str:
        return f"<Frame of env {self.env} at step {self.step}>"


class BaseHistory:
    """Reads, ranks and copies rows. Every instance is a `History`, which adds the analyses."""

    def __init__(self, store: Store, trainer: PausableTrainer | None = None) -> None:
        # The other packages of batchstudio use these two. They are not for users' programs.
        self.store = store
        self.trainer = trainer

    @property
    def num_envs(self) -> int:
        """The number of envs in the history."""
        return len(self.store.env_ids)

    @property
    def env_ids(self) -> list[int]:
        """The indices, in the whole batch, of the envs in the history."""
        return self.store.env_ids.tolist()

    @property
    def dt(self) -> float:
        """Simulated seconds per step."""
        return self.store.origin.dt

    @property
    def setup(self) -> TrainingSetup:
        """How the training was set up at the last step: its command, config and changes so far."""
        last = self.steps.stop - 1
        return self.store.origin.at(last).setup

    @property
    def channels(self) -> dict[str, tuple[int, ...]]:
        """Each channel's shape for one env and step."""
        return {name: field.shape for name, field in self.store.layout.fields.items()}

    @property
    def derived(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the channels that are computed from the rows when they are asked for.

        It lists `contact(a)` for each body that collides. Geoms and `contact(a, b)` work too.
        """
        return derived.shapes(self.store)

    @property
    def steps(self) -> range:
        """The steps that are in the history at this moment."""
        self.store.refresh()
        return self.store.steps

    def read(self, channel: str, envs: Indices = None, steps: Indices = None) -> np.ndarray:
        """Returns one channel as `[steps, envs, ...]`, in the order asked for. None means all."""
        return search.read(self.store, channel, steps, region.positions_of(self.store, envs))

    def frame(self, env: int, step: int = -1) -> Frame:
        """Returns one env at one step. A negative step counts from the newest, which is -1."""
        with self.store.one_moment():
            self.store.refresh()
            step = checked_step(self.store, step)
            request = self.store.request(np.array([step]), region.positions_of(self.store, [env]))
            origin = self.store.origin
        frame = Frame(self, int(env), step, request.result()[0, 0, ...])
        # A trainer that has gone on meanwhile may have forgotten the models of this step.
        frame.origin = origin
        return frame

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
        measure = search.measure_of(self.store, channel, component)
        k = validation.whole_number("k", k, 0)
        validation.names_among("reduction", [reduce], measures.REDUCTIONS)
        validation.names_among("order", [] if order is None else [order], ("highest", "lowest"))
        highest = reduce == "max" if order is None else order == "highest"
        return self._hits(search.rank(self.store, measure, steps, reduce, k, highest))

    def percentiles(
        self,
        channel: str,
        q: Sequence[float] = (5, 50, 95),
        *,
        steps: Indices = None,
        component: measures.Component = None,
    ) -> np.ndarray:
        """Returns percentiles of a channel over the envs, as `[steps, len(q)]`.

        Only finite values count. A step that has none gives NaN. Of a run's clip, only the envs
        that were drawn at random count.
        """
        measure = search.measure_of(self.store, channel, component)
        percents = np.ravel(q).tolist()
        if not percents or any(
            validation.not_negative("A percentile", each) > 100 for each in percents
        ):
            raise errors.Error(f"Give percentiles from 0 to 100, not {q!r}.")
        return search.percentiles(self.store, measure, steps, percents)

    def failures(self, steps: Indices = None) -> list[Hit]:
        """Returns each env whose task ended an episode or that had a bad number, earliest first.

        An episode that ends with a flag such as `success` set does not count. Nor does a branch's
        row 0, because it is the source's.
        """
        found = search.rank(self.store, measures.FAILED, steps, "max", self.num_envs, highest=True)
        return sorted(self._hits(found[found["value"] > 0]), key=lambda hit: hit.step)

    @contextlib.contextmanager
    def paused(self, until: str | None = None) -> Iterator[Hit | None]:
        """Pauses a running trainer for the length of a `with` block. Other sources are unaffected.

        Args:
            until: A condition. Training first continues until an env meets it, and the block gets
                that `Hit`.
        """
        if self.trainer is None:
            if until is not None:
                raise errors.Error("until= is for a trainer. A Simulation has run_until.")
            yield None
            return
        with self.trainer.paused(until, search.inferred_names_in(self.store, until)) as hit:
            yield None if hit is None else breakpoint_hit(self, *hit, until)

    def snapshot(self, envs: Indices = None, steps: range | None = None) -> Self:
        """Returns a fixed copy in CPU memory. Envs and steps keep their indices."""
        self.store.warm(Query.ROWS)
        with self.store.one_moment():
            positions = np.unique(region.positions_of(self.store, envs))
            step_bytes = len(positions) * self.store.layout.row_bytes
            steps = self._consecutive_steps(steps, positions, step_bytes)
            copy = MemoryStore.copied(self.store, steps, positions)
            copy.origin = copy.origin.at(steps.stop - 1)
            return type(self)(copy)

    def save(
        self,
        path: str | os.PathLike[str],
        envs: Indices = None,
        steps: range | None = None,
        *,
        force: bool = False,
    ) -> None:
        """Writes a recording, while a simulation waits. `force` allows replacing an old one."""
        with self.store.one_moment():
            positions = np.unique(region.positions_of(self.store, envs))
            steps = self._consecutive_steps(steps, positions, step_bytes=0)
            writer.save(self.store, path, steps, positions, force)

    def episodes(self) -> list[Episode]:
        """Returns the episodes that ended within `steps`, sorted by last step and then by env."""
        if_present = {"episode_reward"} & self.channels.keys()
        self.store.warm("done", "truncated", "episode_step", *if_present)
        with self.store.one_moment():
            step_blocks = blocks(self.steps, self.num_envs)
            return [episode for steps in step_blocks for episode in ended(self.store, steps)]

    def _repr_html_(self) -> str:
        try:
            return summary.table(summary.lines(summary.of(self.store)))
        except errors.Error as error:
            return summary.table({"task": self.store.origin.task, "error": str(error)})

    def _hits(self, ranked: np.ndarray) -> list[Hit]:
        ids = self.store.env_ids
        return [
            Hit(int(ids[position]), step, value) for position, step, value, _ in ranked.tolist()
        ]

    def __repr__(self) -> str:
        envs, steps = span(self.store.env_ids), span(self.store.steps)
        task = errors.printable(self.store.origin.task)
        return f"<History of {task}: envs {envs}, steps {steps}>"

    def _consecutive_steps(self, steps: Indices, positions: np.ndarray, step_bytes: int) -> range:
        """Checks the steps, and also refuses gaps, and an empty choice of steps or envs."""
        wanted = region.checked_steps(self.store, steps, step_bytes)
        if not len(wanted) or not len(positions) or (np.diff(wanted) != 1).any():
            raise errors.Error(
                f"Give at least one env and an unbroken run of steps, such as steps={self.steps}."
            )
        return range(wanted[0], wanted[-1] + 1)


def breakpoint_hit(
    history: BaseHistory, env: int, step: int, condition: str | Callable[..., Any] | None
) -> Hit:
    """Returns the `Hit` for an env that met a breakpoint at a step.

    For a condition in text, the hit's value is that of the first measure that it compares. For a
    function, the value is 1.
    """
    if not isinstance(condition, str):
        return Hit(env, step, 1.0)
    measure = search.condition_of(history.store, condition, with_derived=True).clauses[0].measure
    value = measures.values(measure, lambda channel: history.read(channel, env, step))
    return Hit(env, step, value.item())

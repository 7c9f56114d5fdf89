"""`Store`, the interface to wherever a history's rows are kept, and `HostStore`, the simplest."""

import abc
import contextlib
import dataclasses
import enum
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from batchstudio import errors
from batchstudio.history.contacts import Contacts
from batchstudio.history.model.models import Models
from batchstudio.history.query import measures
from batchstudio.history.schema.layout import Layout

_BLOCK_VALUES = 1 << 21

_Steps = TypeVar("_Steps", range, np.ndarray)


def blocks(steps: _Steps, values_per_step: int) -> Iterator[_Steps]:
    """Splits steps into blocks that are small enough to read at once.

    The length of a block is a power of two, to suit the chunks of a recording.
    """
    fitting = _BLOCK_VALUES // max(values_per_step, 1)
    count = 1 << max(fitting.bit_length() - 1, 0)
    return (steps[start : start + count] for start in range(0, len(steps), count))


@dataclasses.dataclass(frozen=True)
class Request:
    """An array that may still be on its way to CPU memory.

    Attributes:
        result: Waits for the array and returns it.
        ready: Returns whether `result` would return without waiting.
    """

    result: Callable[[], np.ndarray]
    ready: Callable[[], bool] = lambda: True

    def then(self, finish: Callable[[np.ndarray], np.ndarray]) -> "Request":
        """Returns a request whose result is `finish` applied to the result of this one."""
        return Request(lambda: finish(self.result()), self.ready)


class Query(enum.Enum):
    """The kinds of query for which a store on a device compiles a program. See `Store.warm`."""

    GRID = enum.auto()
    ROWS = enum.auto()
    RANK = enum.auto()
    RANK_OF_ONE_STEP = enum.auto()
    BANDS = enum.auto()
    HEALTH_BITS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Parent:
    """The history that a branch was started from.

    Attributes:
        rows: The rows of the original env, from the row where the branch begins.
        note: How the branch differs from an exact rerun, if it does.
        replayed: For how many steps the branch repeats recorded inputs, or 0 if it runs the task.
    """

    rows: "Store"
    note: str
    replayed: int


@dataclasses.dataclass(frozen=True)
class Origin:
    """A description of what produced a store's rows.

    Attributes:
        models: Each env's `MjModel`.
        dt: Simulated seconds per step.
        task: The task's name.
        backend: The engine's name.
        contacts: Computes the contacts, given an env's index in the whole batch and its row.
        remedies: Advice for each bit of `health` whose cause an option can fix.
        seed: The simulation's seed, if it is known.
        recipe: The settings that build the task again, as JSON. It names no code of the user's.
        live_task: The task itself, if it is in this process.
        parent: For a branch, where it came from.
        matmul_precision: JAX's `jax_default_matmul_precision` for the task, if it is known.
        tf32: Whether the device multiplied float32 matrices in TF32 at that precision.
    """

    models: Models
    dt: float
    task: str
    backend: str
    contacts: Callable[[int, Mapping[str, np.ndarray]], Contacts]
    remedies: Mapping[int, str] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    live_task: Any = None
    parent: Parent | None = None
    matmul_precision: str | None = None
    tf32: bool = False


class Store(abc.ABC):
    """Keeps the rows of consecutive steps for some envs.

    Attributes:
        env_ids: The envs' indices in the whole batch, ascending.
        steps: The steps that are in the store at this moment.
        revision: Changes whenever a step that was in the store may come to mean another row.
        lock: While a thread has acquired it, the attributes above do not change.
        place: Where the rows are, in a word or two for the status line.
        resume: The layout of the extra state, beside the channels, that the task needs to continue
            from a row. It is None if the store does not keep that state.
        rows_immutable: Whether a row never changes once it is stored. If so, reading needs no lock.
    """

    resume: Layout | None = None
    rows_immutable = False

    def __init__(
        self, origin: Origin, layout: Layout, env_ids: np.ndarray, steps: range, place: str
    ) -> None:
        self.origin = origin
        self.layout = layout
        self.env_ids = env_ids
        self.steps = steps
        self.place = place
        self.revision = 0
        self.lock: contextlib.AbstractContextManager[Any] = threading.RLock()

    @property
    def fixed(self) -> bool:
        """Whether no row will be added."""
        return False

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The memory that the rows take."""

    @abc.abstractmethod
    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        """Asks for `[steps, envs, ...]` of one channel, or `[steps, envs]` of `layout.record`.

        The steps must be in the store. `envs` are positions in `env_ids`. The result has the rows
        as they were at the time of the request, and is a copy that the caller may change.
        """

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        """Asks for `[steps, envs]` of `resume.record`, if the store keeps that state."""
        raise NotImplementedError

    def warm(self, *queries: Query | str) -> None:  # noqa: B027
        """Compiles the programs that answer these queries, or that read channels of these names.

        Call it before taking the lock, so that a thread that steps never waits for the compiler.
        """

    def refresh(self) -> None:  # noqa: B027
        """Learns of rows that another process has added. It is cheap to call often."""

    def prepare(self, envs: np.ndarray) -> None:  # noqa: B027
        """Tells the store which envs a window is about to show."""

    def check(self) -> None:  # noqa: B027
        """Raises `Error` if rows are missing, as far as can be seen without reading them."""

    def close(self) -> None:  # noqa: B027
        """Tells the store that the window that showed it has closed."""

    def paused(self, until: str | None) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which a trainer that adds rows from another process is paused."""
        if until is not None:
            raise errors.Error("until= is for a trainer. A Simulation has run_until.")
        return contextlib.nullcontext()

    def health_bits(self) -> Request:
        """Asks for the bits of `health` that are set in any row of the store."""
        runs = self._runs(measures.Measure("health"), np.asarray(self.steps))
        return self._later(
            lambda: np.bitwise_or.reduce(
                [np.bitwise_or.reduce(run.astype(int), axis=None) for _, run in runs] or [0]
            )
        )

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        """Asks for the first `count` envs as `RANKED`, over ascending steps of the store."""
        runs = self._runs(measure, steps)
        return self._later(lambda: measures.first(measures.reduced(runs, reduce), count, highest))

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        """Asks for `[steps, percents]` percentiles over the envs."""
        runs = self._runs(measure, steps)
        return self._later(
            lambda: np.concatenate([measures.percentiles(run, percents) for _, run in runs])
        )

    def values(self, measure: measures.Measure, steps: np.ndarray) -> Request:
        """Asks for `[steps, envs]` of a measure, in a store that is one device's part of a ring."""
        raise NotImplementedError

    def _runs(
        self, measure: measures.Measure, steps: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of steps with their `[steps, envs]` values, to keep memory use bounded."""
        envs = np.arange(len(self.env_ids))
        width = 1 if measure.derived else math.prod(self.layout.fields[measure.channel].shape)

        def read(block: np.ndarray, channel: str) -> np.ndarray:
            return self.request(block, envs, channel).result()

        for block in blocks(steps, width * len(envs)):
            yield block, measures.values(measure, functools.partial(read, block))

    def _later(self, compute: Callable[[], np.ndarray]) -> Request:
        """Defers `compute` if rows never change. Otherwise runs it now, before they can change."""
        return Request(compute) if self.rows_immutable else completed(compute())


def merged(asked: Sequence[Request], merge: Callable[[list[np.ndarray]], np.ndarray]) -> Request:
    """Returns one request whose result is `merge` applied to the results of several."""
    return Request(
        lambda: merge([each.result() for each in asked]),
        lambda: all(each.ready() for each in asked),
    )


def completed(result: np.ndarray) -> Request:
    """Returns a request whose result is already known."""
    return Request(lambda: result)


class HostStore(Store):
    """A fixed set of rows in CPU memory."""

    rows_immutable = True

    def __init__(
        self, origin: Origin, layout: Layout, env_ids: np.ndarray, first: int, rows: np.ndarray
    ) -> None:
        """Takes `[steps, envs]` of `layout.record`, which begin at step `first`."""
        super().__init__(origin, layout, env_ids, range(first, first + len(rows)), "host")
        self._rows = self._resume_rows = rows

    @classmethod
    def copied(cls, source: Store, steps: range, envs: np.ndarray) -> "HostStore":
        """Copies consecutive steps of some envs, given as ascending positions, out of `source`."""
        rows = source.request(np.asarray(steps), envs).result()
        copy = cls(source.origin, source.layout, source.env_ids[envs], steps.start, rows)
        if source.resume is not None:
            copy.resume = source.resume
            copy._resume_rows = source.request_resume(np.asarray(steps), envs).result()
        return copy

    def episode(self) -> np.ndarray:
        """Returns the first env's rows, up to and including the first that ends an episode."""
        ends = np.flatnonzero(self._rows["done"][:, 0])
        stop = ends[0] + 1 if len(ends) else None
        return self._rows[:stop, 0]

    @property
    def fixed(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        rows = self._rows if channel is None else self._rows[channel]
        return completed(rows[np.ix_(steps - self.steps.start, envs)])

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return completed(self._resume_rows[np.ix_(steps - self.steps.start, envs)])

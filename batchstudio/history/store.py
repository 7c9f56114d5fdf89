"""What a `History` needs of the place where its rows are, and the simplest such place."""

import abc
import contextlib
import dataclasses
import enum
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.contacts import Contacts
from batchstudio.history.model.models import Models
from batchstudio.history.query import measures
from batchstudio.history.schema.layout import Layout

_BLOCK_VALUES = 1 << 21


def blocks(steps: Any, values_per_step: int) -> Iterator[Any]:
    """Cuts steps into runs that are small enough to read at once, and that suit chunks on disk."""
    count = 1 << max((_BLOCK_VALUES // max(values_per_step, 1)).bit_length() - 1, 0)
    return (steps[start : start + count] for start in range(0, len(steps), count))


@dataclasses.dataclass(frozen=True)
class Request:
    """Rows on their way to the host. `result` waits for them; `ready` says whether it would."""

    result: Callable[[], np.ndarray]
    ready: Callable[[], bool] = lambda: True

    def then(self, finish: Callable[[np.ndarray], np.ndarray]) -> "Request":
        """Returns the request for what `finish` makes of the result."""
        return Request(lambda: finish(self.result()), self.ready)


class Query(enum.Enum):
    """What a store on a device needs a program of its own for. See `Store.warm`."""

    GRID = enum.auto()
    ROWS = enum.auto()
    RANK = enum.auto()
    RANK_OF_ONE_STEP = enum.auto()
    BANDS = enum.auto()
    HEALTH_BITS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Parent:
    """What a branch has left.

    Attributes:
        rows: The one env, from the row where the branch begins.
        note: How the branch falls short of a rerun, if it does.
        replayed: For how many steps it repeats recorded inputs, or 0 if it runs the task.
    """

    rows: "Store"
    note: str
    replayed: int


@dataclasses.dataclass(frozen=True)
class Origin:
    """What made the rows.

    Attributes:
        models: Each env's `MjModel`.
        dt: Simulated seconds per step.
        task: The task's name.
        backend: The engine's name.
        contacts: Computes them for an env, by its index in the whole batch, and its row.
        remedies: What mends a bit of `health`, where an option does.
        seed: The simulation's, if it is known.
        recipe: What it takes to build the task again, as JSON. It names no code of the user's.
        maker: The task itself, if it is in this process.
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
    maker: Any = None
    parent: Parent | None = None
    matmul_precision: str | None = None
    tf32: bool = False


class Store(abc.ABC):
    """Holds a run of rows for some envs.

    Attributes:
        env_ids: The envs' indices in the whole batch, ascending.
        steps: The steps held now.
        revision: Changes whenever a step that was held may come to mean another row.
        lock: While it is held, nothing above changes.
        place: Where the rows are, in a word or two for the status line.
        resume: The layout of what the task needs beside the channels to run on, if that is kept.
        settled: Whether a row, once held, stays as it is. It can then be read without the lock.
    """

    resume: Layout | None = None
    settled = False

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

        The steps must be held. `envs` are positions in `env_ids`. The result is what was held at
        the time of the request, and is the caller's own.
        """

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        """Asks for `[steps, envs]` of `resume.record`, in a store that has it."""
        raise NotImplementedError

    def warm(self, *queries: Query | str) -> None:  # noqa: B027
        """Compiles what it takes to answer queries, or to read channels of those names.

        Call it before taking the lock, so that nobody who steps waits for the compiler.
        """

    def refresh(self) -> None:  # noqa: B027
        """Learns of rows that another process has added. It is cheap to call often."""

    def prepare(self, envs: np.ndarray) -> None:  # noqa: B027
        """Is told which envs a window is about to show."""

    def check(self) -> None:  # noqa: B027
        """Raises `Error` if rows are missing, as far as that shows without reading them."""

    def close(self) -> None:  # noqa: B027
        """Is told that the window on it has closed."""

    def paused(self, until: str | None) -> contextlib.AbstractContextManager[Any]:
        """Stops whoever adds rows from another process."""
        if until is not None:
            raise errors.Error("until= is for a trainer. A Simulation has run_until.")
        return contextlib.nullcontext()

    def health_bits(self) -> Request:
        """Asks for the bits of `health` that are set in any row that is held."""
        runs = self._runs(measures.Measure("health"), np.asarray(self.steps))
        return self._later(
            lambda: np.bitwise_or.reduce(
                [np.bitwise_or.reduce(run.astype(int), axis=None) for _, run in runs] or [0]
            )
        )

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        """Asks for the first `count` envs as `RANKED`, over ascending steps that are held."""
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

    def _runs(self, measure: measures.Measure, steps: np.ndarray) -> Iterator[Any]:
        """Streams steps with their `[steps, envs]` values, in bounded memory."""
        envs = np.arange(len(self.env_ids))
        width = 1 if measure.derived else math.prod(self.layout.fields[measure.channel].shape)
        for run in blocks(steps, width * len(envs)):
            yield (
                run,
                measures.values(
                    measure, lambda name, run=run: self.request(run, envs, name).result()
                ),
            )

    def _later(self, compute: Callable[[], np.ndarray]) -> Request:
        return Request(compute) if self.settled else at_hand(compute())


def merged(asked: Sequence[Request], merge: Callable[[list[np.ndarray]], np.ndarray]) -> Request:
    return Request(
        lambda: merge([each.result() for each in asked]),
        lambda: all(each.ready() for each in asked),
    )


def at_hand(result: np.ndarray) -> Request:
    return Request(lambda: result)


class HostStore(Store):
    """Rows in host memory that never change."""

    settled = True

    def __init__(
        self, origin: Origin, layout: Layout, env_ids: np.ndarray, first: int, rows: np.ndarray
    ) -> None:
        """Takes `[steps, envs]` of `layout.record`, which begin at step `first`."""
        super().__init__(origin, layout, env_ids, range(first, first + len(rows)), "host")
        self._rows = self._resume_rows = rows

    @classmethod
    def copied(cls, source: Store, steps: range, envs: np.ndarray) -> "HostStore":
        """Copies a run of steps of some envs, given as ascending positions, out of `source`."""
        rows = source.request(np.asarray(steps), envs).result()
        copy = cls(source.origin, source.layout, source.env_ids[envs], steps.start, rows)
        if source.resume is not None:
            copy.resume = source.resume
            copy._resume_rows = source.request_resume(np.asarray(steps), envs).result()
        return copy

    def episode(self) -> np.ndarray:
        """Returns the first env's rows, up to the first that ends an episode."""
        ends = np.flatnonzero(self._rows["done"][:, 0])
        return self._rows[: ends[0] + 1 if len(ends) else None, 0]

    @property
    def fixed(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        rows = self._rows if channel is None else self._rows[channel]
        return at_hand(rows[np.ix_(steps - self.steps.start, envs)])

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return at_hand(self._resume_rows[np.ix_(steps - self.steps.start, envs)])

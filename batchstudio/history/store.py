"""`Store`, the interface to wherever a history's rows are kept, and the joining of several."""

import abc
import contextlib
import dataclasses
import enum
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from batchstudio.history import measures
from batchstudio.history.origin import Origin
from batchstudio.history.schema.row import Layout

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


class Store(abc.ABC):
    """Keeps the rows of consecutive steps for some envs.

    Attributes:
        env_ids: The envs' indices in the whole batch, ascending.
        steps: The steps that are in the store at this moment.
        revision: Changes whenever a step that was in the store may come to mean another row.
        lock: Code in this process acquires it to change the attributes above. To read them and
            the rows that they describe, use `one_moment`.
        place: Where the rows are, in a word or two for the status line.
        resume: The layout of the extra state, beside the channels, that the task needs to continue
            from a row. It is None if the store does not keep that state.
        rows_immutable: Whether a row never changes once it is stored. If so, reading needs no lock.
        is_remote: Whether another process adds the rows, and waits while they are read.
    """

    resume: Layout | None = None
    rows_immutable = False
    is_remote = False

    def __init__(
        self, origin: Origin, layout: Layout, env_ids: np.ndarray, steps: range, place: str
    ) -> None:
        self.origin = origin
        self.layout = layout
        self.env_ids = env_ids
        self.steps = steps
        self.place = place
        self.revision = 0
        self.lock = threading.RLock()

    @property
    def fixed(self) -> bool:
        """Whether no row will be added."""
        return False

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The memory that the rows take."""

    @contextlib.contextmanager
    def one_moment(self) -> Iterator[None]:
        """Keeps the rows from changing inside a `with` block, so that several reads agree.

        Whatever adds the rows waits meanwhile: a simulation's thread, or an attached trainer.
        """
        with self.lock:
            yield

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

        Call it before `one_moment`, so that a thread that steps never waits for the compiler.
        """

    def refresh(self) -> None:  # noqa: B027
        """Learns of rows that another process has added. It is cheap to call often."""

    def check(self) -> None:  # noqa: B027
        """Raises `Error` if rows are missing, as far as can be seen without reading them."""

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
            lambda: np.concatenate(
                [measures.percentiles(run, np.array(percents)) for _, run in runs]
            )
        )

    def values(self, measure: measures.Measure, steps: np.ndarray) -> Request:
        """Asks for `[steps, envs]` of a measure, in a store that is one part of a batch."""
        raise NotImplementedError

    def _runs(
        self, measure: measures.Measure, steps: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of steps with their `[steps, envs]` values, to keep memory use bounded."""
        envs = np.arange(len(self.env_ids))
        width = 1 if measure.composite else math.prod(self.layout.fields[measure.channel].shape)

        def read(block: np.ndarray, channel: str) -> np.ndarray:
            return self.request(block, envs, channel).result()

        for block in blocks(steps, width * len(envs)):
            yield (
                block,
                measures.values(measure, functools.partial(read, block), self.layout.record),
            )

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


class JoinedStore(Store):
    """Several stores that act as one.

    A read goes only to the parts that have its envs. A ranking merges each part's best envs.

    Attributes:
        parts: The stores, in the order of their envs. They have the same layout.
    """

    def __init__(self, origin: Origin, parts: Sequence[Store], steps: range, place: str) -> None:
        env_ids = np.concatenate([part.env_ids for part in parts])
        super().__init__(origin, parts[0].layout, env_ids, steps, place)
        self.parts = parts
        self._starts = np.cumsum([0, *(len(part.env_ids) for part in parts[:-1])])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def common_steps(self) -> range:
        """Returns the steps that all of the parts have."""
        ranges = [part.steps for part in self.parts]
        return range(max(each.start for each in ranges), min(each.stop for each in ranges))

    def warm(self, *queries: Query | str) -> None:
        for part in self.parts:
            part.warm(*queries)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        return self._split(envs, lambda part, own: part.request(steps, own, channel))

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return self._split(envs, lambda part, own: part.request_resume(steps, own))

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.concatenate(found)
            joined["position"] += np.repeat(self._starts, list(map(len, found)))
            return measures.first(joined, count, highest)

        requests = [part.rank(measure, steps, reduce, count, highest) for part in self.parts]
        return merged(requests, merge)

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        if len(self.parts) == 1:
            return self.parts[0].bands(measure, steps, percents)
        if self.rows_immutable:
            return super().bands(measure, steps, percents)
        # Percentiles cannot be merged, so each device gives one number for each env and step.
        return merged(
            [part.values(measure, steps) for part in self.parts],
            lambda found: measures.percentiles(np.hstack(found, dtype=float), np.array(percents)),
        )

    def _split(self, envs: np.ndarray, ask: Callable[[Store, np.ndarray], Request]) -> Request:
        """Calls `ask(part, positions in that part)` for each part needed, and joins the results."""
        if len(self.parts) == 1 or not len(envs):
            return ask(self.parts[0], envs)
        part_of_env = np.searchsorted(self._starts, envs, "right") - 1
        needed = np.unique(part_of_env).tolist()

        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.empty((len(found[0]), len(envs), *found[0].shape[2:]), found[0].dtype)
            for index, piece in zip(needed, found, strict=True):
                joined[:, part_of_env == index] = piece
            return joined

        requests = [
            ask(self.parts[index], envs[part_of_env == index] - self._starts[index])
            for index in needed
        ]
        return merged(requests, merge)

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

from batchstudio import errors
from batchstudio.base import long_jobs
from batchstudio.history import measures, outliers
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Origin
from batchstudio.history.schema.channels import ORIGINAL_QPOS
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
    OUTLIERS = enum.auto()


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
    def nbytes(self) -> int:
        """The memory that the rows take."""
        return len(self.steps) * len(self.env_ids) * self.layout.row_bytes

    @property
    def sample(self) -> np.ndarray:
        """The positions of a clip's envs that were drawn at random. Other rows have none."""
        sample = self.origin.sample
        return np.flatnonzero(np.isin(self.env_ids, sample) if sample else ())

    @property
    def typical(self) -> np.ndarray:
        """The positions of the envs that best stand for the batch: the sample, or else all."""
        return sample if len(sample := self.sample) else np.arange(len(self.env_ids))

    @property
    def at_hand(self) -> np.ndarray:
        """The positions of the `typical` envs, or of the only ones whose rows can be read now."""
        return self.typical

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

        The steps must be in the store, so unless `rows_immutable`, ask inside `one_moment`. `envs`
        are positions in `env_ids`. The result has the rows as they were at the time of the request,
        and is a copy that the caller may change.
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
        """Asks for `[steps, percents]` percentiles over the `typical` envs."""
        runs, envs = self._runs(measure, steps), self.typical
        return self._later(
            lambda: np.concatenate(
                [measures.percentiles(run[:, envs], np.array(percents)) for _, run in runs]
            )
        )

    @property
    def is_branch(self) -> bool:
        """Whether its envs are copies of one env of another history, which they have as a ghost."""
        return self.origin.parent is not None or ORIGINAL_QPOS in self.layout.fields

    def outliers(self, steps: range) -> Request:
        """Asks for a list of `OUTLIER`: the envs that stand out most over some steps."""
        envs, profile = np.arange(len(self.env_ids)), None
        with np.errstate(all="ignore"):
            # A recording is read fastest in whole chunks, so these blocks are larger than others.
            for block in blocks(np.asarray(steps), len(envs) * self.layout.row_bytes // 64):
                long_jobs.raise_if_stopped()
                for row in self.request(block, envs).result():
                    values = outliers.columns_of_records(self.layout, row)
                    profile = profile.after(values) if profile else outliers.Profile.of(values)
            assert profile is not None
            return completed(outliers.decoded(self.layout, profile.extremes()))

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


class EnvSplit:
    """How a store's envs are split into consecutive parts, and how their answers are joined."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *sizes[:-1]])

    def request(self, envs: np.ndarray, ask: Callable[[int, np.ndarray], Request]) -> Request:
        """Calls `ask(part, positions in that part)` for each part needed, and joins the results."""
        if len(self._starts) == 1 or not len(envs):
            return ask(0, envs)
        part_of_env = np.searchsorted(self._starts, envs, "right") - 1
        needed = np.unique(part_of_env).tolist()

        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.empty((len(found[0]), len(envs), *found[0].shape[2:]), found[0].dtype)
            for part, piece in zip(needed, found, strict=True):
                joined[:, part_of_env == part] = piece
            return joined

        requests = [ask(part, envs[part_of_env == part] - self._starts[part]) for part in needed]
        return merged(requests, merge)

    def ranking(self, rankings: Sequence[Request], count: int, highest: bool) -> Request:
        """Returns the first `count` of all the envs, given the first of each part as `RANKED`."""
        return self.listed(rankings).then(lambda found: measures.first(found, count, highest))

    def listed(self, lists: Sequence[Request]) -> Request:
        """Joins a list of records from each part, each with the `position` of an env."""

        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.concatenate(found)
            joined["position"] += np.repeat(self._starts, list(map(len, found)))
            return joined

        return merged(lists, merge)


class JoinedStore(Store):
    """The recordings or the rings of a distributed run's processes, as one store.

    It has the steps that all of them have. A read goes only to the parts that have its envs.
    """

    def __init__(self, parts: Sequence[Store], place: str) -> None:
        """Takes stores of one kind and layout, in the order of their envs."""
        first, env_ids = parts[0], np.concatenate([part.env_ids for part in parts])
        origin = first.origin
        if any(part.origin.sample is not None for part in parts):
            sample = tuple(env for part in parts for env in part.origin.sample or ())
            origin = dataclasses.replace(origin, sample=sample)
        super().__init__(origin, first.layout, env_ids, range(0), place)
        self._parts = parts
        self._split = EnvSplit([len(part.env_ids) for part in parts])
        self._joined_models: list[Models] = []
        self.rows_immutable, self.is_remote = first.rows_immutable, first.is_remote
        self.resume = first.resume if all(part.resume for part in parts) else None
        self.refresh()

    @property
    def fixed(self) -> bool:
        return all(part.fixed for part in self._parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    @contextlib.contextmanager
    def one_moment(self) -> Iterator[None]:
        with contextlib.ExitStack() as moments:
            for part in self._parts:
                moments.enter_context(part.one_moment())
            self.refresh()
            # Only rings can drift apart. Recordings keep the steps that they had when opened.
            if not self.steps:
                raise errors.Error(
                    f"The ranks of {self.place} have no step in common. Name one of them, or give "
                    "their probes a longer history."
                )
            yield

    def refresh(self) -> None:
        for part in self._parts:
            part.refresh()
        with self.lock:
            ranges = [part.steps for part in self._parts]
            self.steps = range(max(r.start for r in ranges), min(r.stop for r in ranges))
            self.revision = sum(part.revision for part in self._parts)
            models = [part.origin.models for part in self._parts]
            if models != self._joined_models:
                self._joined_models = models
                self.origin = dataclasses.replace(self.origin, models=Models.joined(models))

    def check(self) -> None:
        for part in self._parts:
            part.check()

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        return self._split.request(envs, lambda i, own: self._parts[i].request(steps, own, channel))

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return self._split.request(envs, lambda i, own: self._parts[i].request_resume(steps, own))

    def health_bits(self) -> Request:
        return merged([part.health_bits() for part in self._parts], np.bitwise_or.reduce)

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        rankings = [part.rank(measure, steps, reduce, count, highest) for part in self._parts]
        return self._split.ranking(rankings, count, highest)

    def outliers(self, steps: range) -> Request:
        return self._split.listed([part.outliers(steps) for part in self._parts])

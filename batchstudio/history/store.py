"""What a `History` needs of the place where its rows are, and the simplest such place."""

import abc
import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchstudio.history.contacts import Contacts
from batchstudio.history.layout import Layout
from batchstudio.history.models import Models


@dataclasses.dataclass(frozen=True)
class Request:
    """Rows on their way to the host. `result` waits for them; `ready` says whether it would."""

    result: Callable[[], np.ndarray]
    ready: Callable[[], bool] = lambda: True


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


class Store(abc.ABC):
    """Holds a run of rows for some envs.

    Attributes:
        env_ids: The envs' indices in the whole batch, ascending.
        steps: The steps held now.
        revision: Changes whenever a step that was held may come to mean another row.
        lock: While it is held, nothing above changes.
        place: Where the rows are, in a word or two for the status line.
        resume: The layout of what the task needs beside the channels to run on, if that is kept.
    """

    resume: Layout | None = None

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

    @abc.abstractmethod
    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        """Asks for `[steps, envs, ...]` of one channel, or `[steps, envs]` of `layout.record`.

        The steps must be held. `envs` are positions in `env_ids`. The result is what was held at
        the time of the request, and is the caller's own.
        """

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        """Asks for `[steps, envs]` of `resume.record`, in a store that has it."""
        raise NotImplementedError

    def refresh(self) -> None:  # noqa: B027
        """Learns of rows that another process has added. It is cheap to call often."""

    @abc.abstractmethod
    def health_bits(self) -> Request:
        """Asks for the bits of `health` that are set in any row that is held."""


class HostStore(Store):
    """Rows in host memory that never change."""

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

    @property
    def fixed(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        rows = self._rows if channel is None else self._rows[channel]
        copy = rows[np.ix_(steps - self.steps.start, envs)]
        return Request(lambda: copy)

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        copy = self._resume_rows[np.ix_(steps - self.steps.start, envs)]
        return Request(lambda: copy)

    def health_bits(self) -> Request:
        return Request(lambda: np.bitwise_or.reduce(self._rows["health"], axis=None))

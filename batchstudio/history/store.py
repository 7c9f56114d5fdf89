"""What a `History` needs of the place where its rows are, and the simplest such place."""

import abc
import dataclasses
import threading
from collections.abc import Callable, Mapping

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
    """

    models: Models
    dt: float
    task: str
    backend: str
    contacts: Callable[[int, Mapping[str, np.ndarray]], Contacts]
    remedies: Mapping[int, str]


class Store(abc.ABC):
    """Holds a run of rows for some envs.

    Attributes:
        env_ids: The envs' indices in the whole batch, ascending.
        steps: The steps held now.
        revision: Changes whenever a step that was held may come to mean another row.
        lock: While it is held, nothing above changes.
        place: Where the rows are, in a word or two for the status line.
        fixed: Whether no row will ever be added.
    """

    fixed = False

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
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The memory that the rows take."""

    @abc.abstractmethod
    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        """Asks for `[steps, envs, ...]` of one channel, or `[steps, envs]` of `layout.record`.

        The steps must be held. `envs` are positions in `env_ids`. The result is what was held at
        the time of the request, and is the caller's own.
        """

    @abc.abstractmethod
    def health_bits(self) -> Request:
        """Asks for the bits of `health` that are set in any row that is held."""


class HostStore(Store):
    """Rows in host memory that never change."""

    fixed = True

    def __init__(self, source: Store, steps: range, envs: np.ndarray) -> None:
        """Copies a run of steps of some envs, given as ascending positions, out of `source`."""
        super().__init__(source.origin, source.layout, source.env_ids[envs], steps, "host")
        self._rows = source.request(np.asarray(steps), envs).result()

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        rows = self._rows if channel is None else self._rows[channel]
        copy = rows[np.ix_(steps - self.steps.start, envs)]
        return Request(lambda: copy)

    def health_bits(self) -> Request:
        return Request(lambda: np.bitwise_or.reduce(self._rows["health"], axis=None))

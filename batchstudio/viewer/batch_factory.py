"""What a window is given to show, and how it gets another batch when the model changes."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchstudio.history.store import Store
from batchstudio.steppers.batch import Batch


class Run(NamedTuple):
    """Rows, and the batch that adds to them if it is ours to step."""

    store: Store
    batch: Batch | None


class BatchFactory(abc.ABC):
    """Turns models into batches.

    Attributes:
        path: The model file of the first run, or nothing if it has none.
        title: For the window's title bar.
    """

    path = title = ""

    @abc.abstractmethod
    def first(self) -> Run:
        """Returns what to show if no plugin has a scene of its own."""

    @abc.abstractmethod
    def rebuilt(self, model: Any, path: str) -> Run:
        """Compiles a batch of another `MjModel`. Raises `Error` if it cannot."""

    @abc.abstractmethod
    def branched(self, store: Store, arguments: Mapping[str, Any]) -> Run:
        """Compiles a branch, given the arguments of `branch`. Raises `Error` if it cannot."""

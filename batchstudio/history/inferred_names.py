"""`InferredNames`, which keeps the names that the analysis finds for unnamed observations."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from batchstudio import errors
from batchstudio.history.schema import signals

ENOUGH_ROWS = 1152
"""More rows than this give no better names."""


class _HasRows(Protocol):
    """What is needed of a `Store`, which stands above this file."""

    steps: range

    @property
    def at_hand(self) -> np.ndarray: ...


class InferredNames:
    """Finds the names when they are first asked for, and again once there are twice the rows.

    A store and the copies of its rows share one of these, so a name from a finding or a plot is
    valid in all of them. It has no lock, since finding names takes a store's. Two threads that ask
    at once only do the same work.
    """

    def __init__(self) -> None:
        self._stores: tuple[weakref.ref[Any], ...] = ()
        self._find: Callable[[Any], Mapping[str, list[str]]] = lambda _: {}
        self._names: Mapping[str, list[str]] = {}
        self._rows_used = 0

    def offer(self, store: _HasRows, find: Callable[[Any], Mapping[str, list[str]]]) -> None:
        """Says that `find(store)` gives the names by channel. Nothing is read yet."""
        others = [each for each in self._stores if each() not in (None, store)]
        self._stores, self._find = (weakref.ref(store), *others), find

    def names(self, channel: str, given: list[str]) -> list[str]:
        """Returns `known`, after it has found the names if they are due."""
        store, rows = self._due(channel, given)
        if store is not None:
            # The trainer may be gone, or its clip may have moved on. Indices serve until later.
            with contextlib.suppress(errors.Error):
                self._names, self._rows_used = self._find(store), rows
        return self.known(channel, given)

    def known(self, channel: str, given: list[str]) -> list[str]:
        """Returns the names that have been found for a channel, or else the `given` ones."""
        found = self._names.get(channel, ())
        return list(found) if len(found) == len(given) else given

    def are_due(self, channel: str, given: list[str]) -> bool:
        """Returns whether `names` would read rows."""
        return self._due(channel, given)[0] is not None

    def _due(self, channel: str, given: list[str]) -> tuple[_HasRows | None, int]:
        """Returns the store to read, if any, and how many rows of it count."""
        best, most = None, min(2 * self._rows_used, ENOUGH_ROWS - 1)
        is_wanted = given and signals.kind_of(channel) == signals.OBS
        if is_wanted and self._rows_used < ENOUGH_ROWS and all(map(str.isdecimal, given)):
            # Of stores with enough rows the newest is taken: a copy, if a trainer's has one.
            for store in filter(None, (each() for each in self._stores)):
                if (rows := min(len(store.steps) * len(store.at_hand), ENOUGH_ROWS)) > most:
                    best, most = store, rows
        return best, most

"""Monitors what the shown rows leave out: every env's health, and the selected env's episodes."""

from typing import Any

import numpy as np

from batchstudio.history.history import History, store_of
from batchstudio.history.store import Query
from batchstudio.viewer.background_query import BackgroundQuery
from batchstudio.viewer.events import HealthReport, no_values

_POLL_SECONDS = 0.2


class HealthMonitor:
    """Queries the store a few times a second, and never waits for the answer."""

    def __init__(self, history: History) -> None:
        self._store = store_of(history)
        self._batch: BackgroundQuery[tuple[np.ndarray, int]] = BackgroundQuery(_POLL_SECONDS)
        self._marks: BackgroundQuery[tuple[Any, ...]] = BackgroundQuery(_POLL_SECONDS)

    def look(self, position: int, step: int) -> HealthReport:
        """Returns the newest findings, and asks again if they are out of date."""
        store = self._store
        batch = self._batch.poll(store.revision, lambda: self._health(step), (step, store.steps))
        marks = self._marks.poll(
            (store.revision, position), lambda: self._find(position), store.steps
        )
        health, health_bits = batch or (no_values(), 0)
        return (
            HealthReport(health, health_bits, *marks)
            if marks
            else HealthReport(health, health_bits)
        )

    def _health(self, step: int) -> tuple[np.ndarray, int]:
        """Returns each env's `health` at a step, and the bits that are set in any row."""
        store = self._store
        store.warm("health", Query.HEALTH_BITS)
        with store.lock:
            nearest = np.array([min(max(step, store.steps[0]), store.steps[-1])])
            health = store.request(nearest, np.arange(len(store.env_ids)), "health")
            bits = store.health_bits()
        return health.result()[0], int(bits.result())

    def _find(self, position: int) -> tuple[Any, ...]:
        """Returns the fields of `HealthReport` from `position` on, in their order."""
        store = self._store
        names = ["done", "truncated", "health"]
        if "incident" in store.layout.fields:
            names.append("incident")
        store.warm(*names)
        with store.lock:
            steps = np.arange(store.steps.start, store.steps.stop)
            env = np.array([position])
            requests = [store.request(steps, env, name) for name in names]
        done, truncated, *flags = (
            each.result().reshape(len(steps), -1).any(axis=1) for each in requests
        )
        onsets = (steps[np.diff(each, prepend=False) & each] for each in flags)
        return position, steps[done & ~truncated], steps[truncated], *onsets

"""Monitors what the shown rows leave out: every env's health, and the selected env's episodes."""

import dataclasses

import numpy as np

from batchstudio import errors
from batchstudio.history.schema import channels
from batchstudio.history.store import Query, Store
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.viewer.events import HealthReport, no_values
from batchstudio.viewer.jobs import BackgroundQuery

_POLL_SECONDS = 0.2


class HealthMonitor:
    """Queries the store a few times a second, and never waits for the answer."""

    def __init__(self, store: Store, trainer: TrainerControls | None = None) -> None:
        self._store = store
        self._trainer = trainer
        self._batch: BackgroundQuery[tuple[np.ndarray, int]] = BackgroundQuery(_POLL_SECONDS)
        self._marks: BackgroundQuery[HealthReport] = BackgroundQuery(_POLL_SECONDS)

    def poll(self, position: int, step: int) -> HealthReport:
        """Returns the newest report, and asks again if it is out of date."""
        store = self._store
        batch = self._batch.poll(store.revision, lambda: self._health(step), (step, store.steps))
        marks = self._marks.poll(
            (store.revision, position), lambda: self._find(position), store.steps
        )
        health, health_bits = batch or (no_values(), 0)
        return dataclasses.replace(marks or HealthReport(), health=health, health_bits=health_bits)

    def _health(self, step: int) -> tuple[np.ndarray, int]:
        """Returns each env's `health` at a step, and the bits that are set in any row."""
        store = self._store
        store.warm("health", Query.HEALTH_BITS)
        with store.one_moment():
            nearest = np.array([min(max(step, store.steps[0]), store.steps[-1])])
            health = store.request(nearest, np.arange(len(store.env_ids)), "health")
            bits = store.health_bits()
        try:
            return health.result()[0], int(bits.result())
        except errors.Error:
            if self._trainer is None:
                raise
            # A clip has the rows of only some envs, but the health of all.
            return self._trainer.store.clip.health, int(bits.result())

    def _find(self, position: int) -> HealthReport:
        """Returns a report with only the marks of one env."""
        store = self._store
        names = ["done", "truncated", "health"]
        if "incident" in store.layout.fields:
            names.append("incident")
        terminations = [n for n in store.layout.fields if n.startswith(channels.TERMINATIONS)]
        store.warm(*names, *terminations)
        with store.one_moment():
            steps = np.arange(store.steps.start, store.steps.stop)
            env = np.array([position])
            requests = [store.request(steps, env, name) for name in names]
            why = {name: store.request(steps, env, name) for name in terminations}
        flags_by_name = {name: request.result() for name, request in why.items()}
        done, truncated, *flags = (
            each.result().reshape(len(steps), -1).any(axis=1) for each in requests
        )
        turned_unhealthy, *incidents = (
            steps[np.diff(each, prepend=False) & each] for each in flags
        )
        return HealthReport(
            position=position,
            ended=steps[done & ~truncated],
            truncated=steps[truncated],
            turned_unhealthy=turned_unhealthy,
            incidents=incidents[0] if incidents else no_values(),
            reasons={
                int(steps[row]): channels.reason({n: v[row] for n, v in flags_by_name.items()})
                for row in np.flatnonzero(done).tolist()
            },
        )

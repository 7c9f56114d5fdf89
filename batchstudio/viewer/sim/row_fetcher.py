"""Copies the shown envs' rows, and every env's health, to CPU memory without waiting."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Collection
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.history.base_history import Frame
from batchstudio.history.schema import channels, state
from batchstudio.history.store import Query, Request, Store
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.viewer.events import HealthReport, no_values
from batchstudio.viewer.jobs import BackgroundQuery

_FETCH_SECONDS = 1 / 60
_MAX_IN_FLIGHT = 3
# The limit for reading env by env. A trainer that does not answer takes its whole timeout for each.
_RETRY_SECONDS = 0.5
_SEARCH_ROWS, _SEARCH_LIMIT = 64, 16_384
# The rows just before a divergence are finite, but the robot is often already out of sight.
# A pose is worth drawing only if all of `qvel` is below this.
_MAX_DRAWABLE_SPEED = 1e3

_HEALTH_POLL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True, eq=False)
class ShownRows:
    """The shown envs at one step. Their `MjData` are reused for the next `ShownRows`.

    Attributes:
        revision: The store's revision when the rows were requested.
        step: The step.
        frames: One for each env.
        poses: The frame to draw for each: its own, or an earlier one if it has diverged.
        unread: The envs whose rows could not be read, by position. Their frames contain NaN.
        problem: Why they could not be read.
    """

    revision: int
    step: int
    frames: list[Frame]
    poses: list[Frame]
    unread: Collection[int]
    problem: str


class _Selection(NamedTuple):
    revision: int
    step: int
    positions: tuple[int, ...]


class RowFetcher:
    """Fetches rows without waiting. Until the device answers, the previous rows stay shown."""

    def __init__(self, history: History, trainer: TrainerControls | None = None) -> None:
        self._trainer = trainer
        self._history = history
        self._store = history.store
        self._asked: _Selection | None = None
        self._asked_at = 0.0
        self._pending: collections.deque[tuple[_Selection, Request]] = collections.deque()
        self._shown: ShownRows | None = None
        self._scratch: list[mujoco.MjData] = []
        self._stand_ins: dict[tuple[int, int, int], Frame] = {}

    def show(self, positions: np.ndarray, step: int, *, wait: bool = False) -> ShownRows:
        """Asks for envs, by their positions in `env_ids`, and returns the newest rows of them.

        It waits if told to, or if there are no rows of these envs yet.
        """
        now = time.monotonic()
        new_envs = self._asked is None or self._asked.positions != tuple(positions.tolist())
        if new_envs and self._trainer is not None:
            self._trainer.show(positions)
        with self._store.one_moment():
            steps = self._store.steps
            step = min(max(step, steps[0]), steps[-1])
            wanted = _Selection(self._store.revision, step, tuple(positions.tolist()))
            wait = wait or new_envs
            room = len(self._pending) < _MAX_IN_FLIGHT and now - self._asked_at >= _FETCH_SECONDS
            if wanted != self._asked and (wait or room):
                self._pending.append((wanted, self._store.request(np.array([step]), positions)))
                self._asked, self._asked_at = wanted, now
        arrived = None
        while self._pending and (wait or self._pending[0][1].ready()):
            arrived = self._pending.popleft()
        if arrived is not None:
            selection, request = arrived
            try:
                self._shown = self._unpack(selection, request.result()[0])
            except errors.Error as error:
                rows, unread = self._read_env_by_env(selection)
                self._shown = self._unpack(selection, rows, unread, str(error))
        assert self._shown is not None
        return self._shown

    def _unpack(
        self, wanted: _Selection, rows: np.ndarray, unread: Collection[int] = (), problem: str = ""
    ) -> ShownRows:
        model = self._store.origin.models.nominal
        self._scratch += [mujoco.MjData(model) for _ in range(len(self._scratch), len(rows))]
        frames, poses, stand_ins = [], [], {}
        for slot, position in enumerate(wanted.positions):
            env, row = int(self._store.env_ids[position]), rows[slot, ...]
            frame = pose = Frame(self._history, env, wanted.step, row, self._scratch[slot])
            if position in unread:
                pose = self._at_rest(env, wanted.step)
            elif int(frame.channels["health"]) & state.DIVERGED:
                episode_start = wanted.step - int(frame.channels["episode_step"])
                key = wanted.revision, env, episode_start
                pose = self._stand_ins.get(key) or self._last_drawable(frame, position, row)
                stand_ins[key] = pose
            frames.append(frame)
            poses.append(pose)
        self._stand_ins = stand_ins
        return ShownRows(wanted.revision, wanted.step, frames, poses, unread, problem)

    def _last_drawable(self, frame: Frame, position: int, row: np.ndarray) -> Frame:
        """Returns the env's last pose worth drawing, or the rest pose if the history has none."""
        with self._store.one_moment(), contextlib.suppress(errors.Error):
            stored = self._store.steps
            earliest = max(stored.start, frame.step - _SEARCH_LIMIT)
            for stop in range(min(frame.step, stored.stop), earliest, -_SEARCH_ROWS):
                steps = np.arange(max(stop - _SEARCH_ROWS, stored.start), stop)
                rows = self._store.request(steps, np.array([position])).result()[:, 0]
                valid = rows["health"] & state.DIVERGED == 0
                slow = (np.abs(rows["qvel"]) < _MAX_DRAWABLE_SPEED).all(axis=1)
                drawable = np.flatnonzero(valid & slow)
                if len(drawable):
                    step, found = int(steps[drawable[-1]]), rows[drawable[-1], ...]
                    return Frame(self._history, frame.env, step, found)
        return self._at_rest(frame.env, frame.step)

    def _at_rest(self, env: int, step: int) -> Frame:
        row = np.zeros((), self._store.layout.record)
        for part, value in state.defaults(self._store.origin.models.of(env, step)).items():
            if row[part].size == value.size:
                row[part] = value.reshape(row[part].shape)
        return Frame(self._history, env, step, row)

    def _read_env_by_env(self, wanted: _Selection) -> tuple[np.ndarray, set[int]]:
        """Reads each env separately, and returns the rows and the positions that failed.

        The row of an env that failed is NaN and marked as not finite, so it cannot pass for data.
        """
        store, unread = self._store, set(wanted.positions)
        rows = np.zeros(len(unread), store.layout.record)
        deadline = time.monotonic() + _RETRY_SECONDS
        for name, field in store.layout.fields.items():
            rows[name] = np.nan if field.dtype.kind == "f" else 0
        rows["health"] = state.Health.NOT_FINITE
        for slot, position in enumerate(wanted.positions):
            with store.one_moment():
                if wanted.step not in store.steps or time.monotonic() > deadline:
                    break
                request = store.request(np.array([wanted.step]), np.array([position]))
            with contextlib.suppress(errors.Error):
                rows[slot] = request.result()[0, 0]
                unread.remove(position)
        return rows, unread


class HealthMonitor:
    """Queries the store a few times a second, and never waits for the answer."""

    def __init__(self, store: Store, trainer: TrainerControls | None = None) -> None:
        self._store = store
        self._trainer = trainer
        self._batch: BackgroundQuery[tuple[np.ndarray, int]] = BackgroundQuery(_HEALTH_POLL_SECONDS)
        self._marks: BackgroundQuery[HealthReport] = BackgroundQuery(_HEALTH_POLL_SECONDS)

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
        became_unhealthy, *incidents = (
            steps[np.diff(each, prepend=False) & each] for each in flags
        )
        return HealthReport(
            position=position,
            ended=steps[done & ~truncated],
            truncated=steps[truncated],
            became_unhealthy=became_unhealthy,
            incidents=incidents[0] if incidents else no_values(),
            reasons={
                int(steps[row]): channels.reason({n: v[row] for n, v in flags_by_name.items()})
                for row in np.flatnonzero(done).tolist()
            },
        )

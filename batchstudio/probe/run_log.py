"""Reads a probe's ring often enough to miss no step, and makes the points and clips of a run."""

import collections
import contextlib
import threading
import time
from collections.abc import Mapping

import numpy as np

from batchstudio.history.ring import totals
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.ring.totals import BIN_STEPS, Column, Totals
from batchstudio.history.runs import fine_curves, run_folder
from batchstudio.history.runs.run_folder import LateUpdate, Point
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.probe.clips import ClipSaver
from batchstudio.probe.faults import Faults
from batchstudio.probe.run_writer import RunWriter
from batchstudio.probe.worst_stretches import Bins, WorstStretches

# A ring is read about twice in each of its turns. These periods fall on the steps of its checks.
_READ_PERIODS = (128, 64, 32, 16, 8, 4, 2, 1)
_MAX_READ_SHARE = 0.55
# If the first interval has taken this long, it gets a point whenever its steps have doubled.
_EARLY_SECONDS, _MIN_EARLY_STEPS = 20.0, 8
# If there is still no point after this long, the trainer has paused, and a thread makes one.
_FIRST_POINT_SECONDS = 30.0
# With this many evenly spaced quantiles, each of `run_folder.PERCENTILES` is among them.
_QUANTILES = 81


class RunLog:
    """The log of one probe. Its session calls `read` whenever `is_due`, between two writes.

    Attributes:
        periods: A tape is read whenever its count of rows is a multiple of one of these. A trainer
            may add to them before its loop is traced.
        idle_store: The ring, if another thread may read it while the trainer does other things.
    """

    def __init__(
        self, writer: RunWriter, clips: ClipSaver, every: int, has_ranks: bool, faults: Faults
    ) -> None:
        self._every = every
        self.periods = [every]
        self._min_period = 1
        self.idle_store: RingStore | None = None
        self.path = writer.path
        self.first_step = writer.first_step
        self._writer = writer
        self._has_ranks = has_ranks
        self._clips = clips
        self._faults = faults
        self._lock = threading.RLock()
        self._next_step = self._last_read_step = writer.first_step
        self._rows_to_point = every
        self._reads_eagerly = False
        self._began: float | None = None
        self._early_rows = _MIN_EARLY_STEPS
        self._has_point_or_end = threading.Event()
        self._stretches = WorstStretches(clips)
        self._binner = _Binner()
        # What has come since the last point: its rows, each env's totals, and the fine curves.
        self._rows = 0
        self._by_env: dict[Column, np.ndarray] = {}
        self._fine: list[tuple[np.ndarray, dict[str, np.ndarray]]] = []
        self._learner = collections.defaultdict[str, list[float]](list)
        self._last_learner: dict[str, list[float]] = {}

    @property
    def has_clip(self) -> bool:
        """Whether this interval would have a clip even if its ring could not be read again."""
        return self._stretches.has_clip

    @property
    def next_interval(self) -> int:
        """The first step of the next interval."""
        return self._next_step + self._rows_to_point

    def expect_small_batch(self, block_steps: int) -> None:
        """Prepares for a long ring of a few envs, which is written in long blocks."""
        self._min_period = 2 * block_steps
        self._stretches.is_of_few_envs = True

    def is_due(self, next_step: int, capacity: int) -> bool:
        """Returns whether to read a ring that has the rows before that step."""
        period = next((each for each in _READ_PERIODS if each <= _MAX_READ_SHARE * capacity), 1)
        period = 1 if self._reads_eagerly else max(period, self._min_period)
        done, read = next_step - self.first_step, self._next_step - self.first_step
        is_early = self._is_early_point(next_step)
        return done // period > read // period or done - read >= self._rows_to_point or is_early

    def add_learner(self, values: Mapping[str, float]) -> None:
        """Takes statistics of one update. The next point has their means, as `learner/NAME`."""
        with self._lock:
            for name, value in values.items():
                self._learner[run_folder.LEARNER + name].append(value)

    def has_unread(self, steps: range) -> bool:
        return steps.stop > self._next_step

    def start_tape(self, first_step: int, old_steps: range) -> None:
        """Goes on with a new tape. If rows of the old one were lost, it reads more often."""
        with self._lock:
            self._reads_eagerly |= self.has_unread(old_steps) and bool(old_steps)
            self._next_step = first_step

    def read(self, store: RingStore, *, keep_spare: bool = False) -> None:
        """Takes in the new rows.

        With `keep_spare`, they are also kept as a clip, for a ring that may not be read again.
        """
        with self._lock, self._faults.contained("keep its log"):
            first, self._next_step = self._next_step, max(store.steps.stop, self._next_step)
            if (lost := store.steps.start - first) > 0:
                self._faults.log_once(
                    "rows lost to the log",
                    f"The log lacks {lost} steps, which had left the ring when the tape was "
                    "answered. Raise history, or call answer more often.",
                )
                self._rows_to_point = max(self._rows_to_point - lost, 1)
            unread = range(max(first, store.steps.start), store.steps.stop)
            while unread:
                steps, unread = unread[: self._rows_to_point], unread[self._rows_to_point :]
                self._rows_to_point = (self._rows_to_point - len(steps)) or self._every
                self._add(store, steps)
                if self._rows_to_point == self._every:
                    self._end_interval(store, steps[-1])
            if self._rows and self._is_early_point(self._next_step):
                self._end_interval(store, self._last_read_step)
            # If the trainer pauses before its first point, that needs a clip too.
            keep_spare |= not (self._has_point_or_end.is_set() or self.has_clip or self.idle_store)
            if keep_spare and self._rows:
                self._stretches.keep_spare(store)

    def read_and_skip(self, store: RingStore, step: int) -> None:
        """Takes in the new rows, and goes on at `step`, since the rows before that are lost."""
        with self._lock:
            self.read(store)
            self._rows_to_point = max(self._rows_to_point - (step - self._next_step), 1)
            self._next_step = step

    def flush(self, store: RingStore | None) -> None:
        """Ends the interval early, and waits for the disk. Give the ring if it can be read."""
        with self._lock, self._faults.contained("keep its log"):
            if store is not None:
                self.read(store)
            if self._rows:
                self._end_interval(store, self._last_read_step)
            elif self._learner:
                # The update that ends training, perhaps with a NaN, has no row after it.
                late = {n: self._last_learner.get(n, []) + new for n, new in self._learner.items()}
                self._writer.add(LateUpdate(self._last_read_step, _learner_curves(late)))
        self._writer.wait()

    def close(self) -> None:
        self._has_point_or_end.set()
        self._writer.close(self._next_step)

    def _ensure_first_point(self) -> None:
        """If no point comes in time, makes one of the ring's rows, or of those that were read."""
        if self._has_point_or_end.wait(_FIRST_POINT_SECONDS):
            return
        store = self.idle_store
        ring_lock = store.lock if store else contextlib.nullcontext()
        with ring_lock, self._lock, self._faults.contained("keep its log"):
            if store:
                self.read(store)
            if self._rows and not self._has_point_or_end.is_set():
                self._end_interval(store, self._last_read_step)

    def _is_early_point(self, next_step: int) -> bool:
        """Returns whether the rows before that step get a point, because the trainer is slow.

        The clock only decides whether, and the count of rows where, so that all ranks agree.
        """
        rows, now = next_step - self.first_step, time.monotonic()
        if self._began is None:
            self._began = now
            with self._faults.contained("keep its log"):
                threading.Thread(target=self._ensure_first_point, daemon=True).start()
        if now - self._began < _EARLY_SECONDS:
            self._early_rows = max(1 << rows.bit_length(), _MIN_EARLY_STEPS)
        return self._early_rows <= rows < self._every

    def _add(self, store: RingStore, steps: range) -> None:
        found = store.sum_up(steps)
        for column, sums in found.by_env.items():
            self._by_env[column] = self._by_env.get(column, 0) + sums
        self._rows += len(steps)
        self._last_read_step = steps[-1]
        bins = self._binner.add(steps, found)
        if len(bins.steps):
            self._fine.append((bins.steps, bins.curves))
            self._stretches.add(store, bins, steps[-1])

    def _end_interval(self, store: RingStore | None, step: int) -> None:
        self._writer.add(self._point(step))
        self._has_point_or_end.set()
        self._early_rows = 1 << (step + 1 - self.first_step).bit_length()
        self._by_env, self._fine, self._rows = {}, [], 0
        self._last_learner, self._learner = self._learner, collections.defaultdict(list)
        self._stretches.end_interval(store, step)

    def _point(self, step: int) -> Point:
        curves, samples, episodes = {}, {}, {}
        for (kind, name), sums in self._by_env.items():
            means = totals.means(sums)
            if kind == totals.REASON and sums[0].any():
                episodes[name] = int(sums[0].sum())
            elif kind == totals.CURVE and len(values := means[np.isfinite(means)]):
                found = np.percentile(values, run_folder.PERCENTILES)
                curves[name] = [float(f"{each:.8g}") for each in found]
                if self._has_ranks:
                    quantiles = np.quantile(values, np.linspace(0, 1, min(len(values), _QUANTILES)))
                    samples[name] = len(values), run_folder.packed(quantiles)
        curves |= _learner_curves(self._learner)
        tags, envs = self._clips.tagger.progress(step), self._by_env[totals.FAILED].shape[1]
        fine = fine_curves.for_point(step, self._fine)
        return Point(step, self._rows, tags, curves, episodes, samples, envs, fine)


def _learner_curves(updates: Mapping[str, list[float]]) -> dict[str, list[float]]:
    count = len(run_folder.PERCENTILES)
    return {name: [sum(values) / len(values)] * count for name, values in updates.items()}


class _Binner:
    """Makes whole bins of the totals of each read, which may begin or end inside one."""

    def __init__(self) -> None:
        # The step at which the last read ended, and its totals.
        self._last: tuple[int, Totals] | None = None

    def add(self, steps: range, found: Totals) -> Bins:
        """Returns the bins that end in some new steps. It adds the first one's earlier steps."""
        if self._last is not None and self._last[0] == steps.start and steps.start % BIN_STEPS:
            old = self._last[1]
            for column in found.by_bin.keys() & old.by_bin.keys():
                found.by_bin[column][:, 0] += old.by_bin[column][:, -1]
            found.rewards[:, 0] += old.rewards[:, -1]
            found.failures[0] += old.failures[-1]
        self._last = steps.stop, found
        firsts = np.arange(steps.start // BIN_STEPS, steps[-1] // BIN_STEPS + 1) * BIN_STEPS
        # A bin that lacks some steps would be noisier than its neighbours.
        is_whole = found.by_bin[totals.FAILED][1] == BIN_STEPS * found.failures.shape[1]
        rewards = totals.means(found.rewards[:, is_whole])
        names = {totals.FAILED: fine_curves.FAILED, totals.BEGUN: fine_curves.BEGUN}
        for column in found.by_bin:
            if column.kind == totals.REASON:
                names[column] = fine_curves.REASONS + column.name
            elif column.name.startswith(REWARD_TERMS):
                names[column] = column.name
        curves = {name: totals.means(found.by_bin[c][:, is_whole]) for c, name in names.items()}
        curves |= fine_curves.of_rewards(rewards)
        return Bins(firsts[is_whole], rewards, found.failures[is_whole], curves)

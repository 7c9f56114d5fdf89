"""Reads a probe's ring often enough to miss no step, and makes the points and clips of a run."""

import collections
import threading
from collections.abc import Mapping

import numpy as np

from batchstudio.history import measures, run_folder
from batchstudio.history.ring import queries
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.run_folder import Dip, Point
from batchstudio.probe.clips import ClipSaver, CopiedClip
from batchstudio.probe.dips import DipFinder
from batchstudio.probe.faults import LOG, Faults
from batchstudio.probe.run_writer import RunWriter

_MAX_STEPS_BETWEEN_READS = 128
_WORST, _MIDDLING, _BEST, _AT_RANDOM = 4, 2, 2, 16
# With this many evenly spaced quantiles, each of `run_folder.PERCENTILES` is among them.
_QUANTILES = 81


class RunLog:
    """The log of one probe. Its session calls `read` whenever `is_due`, between two writes.

    Attributes:
        periods: A tape is read whenever its count of rows is a multiple of one of these. A trainer
            may add to them before its loop is traced.
    """

    def __init__(
        self, writer: RunWriter, clips: ClipSaver, every: int, has_ranks: bool, faults: Faults
    ) -> None:
        self._every = every
        self.periods = [every]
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
        # The totals of each env since the last point, and the number of rows in them.
        self._by_env: np.ndarray | None = None
        self._rows = 0
        self._columns: queries.TotalColumns | None = None
        self._finder: DipFinder | None = None
        self._open_dips: dict[str, Dip] = {}
        self._has_clips = False
        self._learner = collections.defaultdict[str, list[float]](list)
        self._random = np.random.default_rng(0)
        self._spare_clip: CopiedClip | None = None

    def is_due(self, next_step: int, capacity: int) -> bool:
        """Returns whether to read a ring that has the rows before that step."""
        most = 1 if self._reads_eagerly else min(capacity // 2, _MAX_STEPS_BETWEEN_READS)
        return next_step - self._next_step >= min(max(most, 1), self._rows_to_point)

    def add_learner(self, values: Mapping[str, float]) -> None:
        """Takes statistics of one update. The next point has their means, as `learner/NAME`."""
        with self._lock:
            for name, value in values.items():
                self._learner[f"learner/{name}"].append(value)

    def has_unread(self, steps: range) -> bool:
        return steps.stop > self._next_step

    def start_tape(self, first_step: int, old_steps: range) -> None:
        """Goes on with a new tape. If rows of the old one were lost, it reads more often."""
        with self._lock:
            self._reads_eagerly |= self.has_unread(old_steps) and bool(old_steps)
            self._next_step = first_step
            if self._finder is not None:
                self._finder.restart()

    def read(self, store: RingStore, *, keep_spare: bool = False) -> None:
        """Takes in the new rows.

        With `keep_spare`, a clip is kept in memory until the run has one. That is for a ring that
        cannot be read once training has ended.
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
            if keep_spare and not self._has_clips and store.steps:
                self._spare_clip = self._periodic_clip(store, store.steps[-1])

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
        self._writer.wait()

    def close(self) -> None:
        self._writer.close(self._next_step)

    def _add(self, store: RingStore, steps: range) -> None:
        if self._finder is None:
            self._columns = queries.total_columns(store.layout)
            self._finder = DipFinder(self._columns, len(store.env_ids))
        by_env, by_step = store.sum_up(steps)
        self._by_env = by_env if self._by_env is None else self._by_env + by_env
        self._rows += len(steps)
        self._last_read_step = steps[-1]
        for dip in self._finder.add(steps, by_step):
            self._keep_dip(store, dip)

    def _end_interval(self, store: RingStore | None, step: int) -> None:
        self._writer.add(self._point(step))
        self._by_env, self._rows = None, 0
        clip = self._spare_clip if store is None else self._periodic_clip(store, step)
        if clip is not None:
            self._clips.save(clip)
        self._has_clips, self._spare_clip = True, None

    def _point(self, step: int) -> Point:
        assert self._by_env is not None and self._columns is not None
        means = queries.means(self._by_env)
        curves, samples = {}, {}
        for name, column in self._columns.curves.items():
            if len(values := means[np.isfinite(means[:, column]), column]):
                found = np.percentile(values, run_folder.PERCENTILES)
                curves[name] = [float(f"{each:.8g}") for each in found]
                if self._has_ranks:
                    quantiles = np.quantile(values, np.linspace(0, 1, min(len(values), _QUANTILES)))
                    samples[name] = len(values), run_folder.packed(quantiles)
        for name, values in self._learner.items():
            curves[name] = [sum(values) / len(values)] * len(run_folder.PERCENTILES)
        self._learner.clear()
        ended = self._by_env[:, 0].sum(axis=0)
        episodes = {name: int(ended[i]) for name, i in self._columns.reasons.items() if ended[i]}
        tags = self._clips.tagger.progress(step)
        return Point(step, self._rows, tags, curves, episodes, samples, len(self._by_env))

    def _keep_dip(self, store: RingStore, dip: Dip) -> None:
        """Saves the clip of a new dip. Of one that is known, only the journal is updated."""
        known = self._open_dips.get(dip.signal)
        if known is None or known.step != dip.step:
            window = range(max(dip.step, store.steps.start), store.steps.stop)
            by_reward = dip.signal == run_folder.REWARD
            clip = self._clip(store, run_folder.DIP, window, by_reward)
            self._clips.save(clip)
            tags = self._clips.tagger.progress(dip.step)
            known = dip._replace(noticed=clip.entry.step, env=clip.entry.envs[0], tags=tags)
            self._open_dips[dip.signal] = known
            LOG.warning(
                "The mean %s fell from %.3g to %.3g at step %d. A clip of it is in %s.",
                *(dip.signal, dip.level, dip.value, dip.step, self.path),
            )
        self._writer.add(dip._replace(noticed=known.noticed, env=known.env, tags=known.tags))

    def _periodic_clip(self, store: RingStore, step: int) -> CopiedClip:
        window = range(store.steps.start, step + 1)
        return self._clip(store, run_folder.PERIODIC, window, "reward" in store.layout.fields)

    def _clip(self, store: RingStore, why: str, window: range, by_reward: bool) -> CopiedClip:
        """Copies the ring up to the end of `window`, for the envs that stand out in that window."""
        measure = measures.Measure("reward") if by_reward else measures.FAILED
        count = len(store.env_ids)
        ranked = store.rank(measure, np.asarray(window), "mean", count, not by_reward).result()
        middle = max((count - _MIDDLING) // 2, _WORST)
        places = np.r_[:_WORST, middle : middle + _MIDDLING, count - _BEST : count]
        positions = ranked["position"][np.unique(places.clip(0, count - 1))]
        worst = ranked["value"][0] * (1 if by_reward else -1)
        score = float(np.nan_to_num(worst, nan=-np.finfo(float).max))
        sample = self._random.choice(count, min(_AT_RANDOM, count), replace=False).tolist()
        return self._clips.copy(store, why, window, positions, score, sample=sample)

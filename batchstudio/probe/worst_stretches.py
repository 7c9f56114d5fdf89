"""Chooses the stretches of an interval that the log keeps as clips, while the ring has them.

It only has to keep enough. Whether a stretch was a dip is decided when the run is read.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.runs import dips, fine_curves, run_folder
from batchstudio.probe.clips import ClipSaver, CopiedClip

_WORST, _MIDDLING, _BEST, _FAILING, _AT_RANDOM = 4, 2, 2, 2, 16
# Besides its deepest sag, an interval keeps this many that stand out. It keeps more of the batch's
# own, since each of those is likely to be a dip.
_MAX_STANDING_OUT, _MAX_OF_BATCH = 3, 8

# These count bins.
_LEVEL_BINS, _SMOOTHING_BINS, _KEPT_BINS = 16, 8, 512

# The rows of the signals. The last is the negative rate of failures, so that lower is worse in all.
_BATCH, _TAIL, _LOWEST, _SURVIVAL = range(4)
# A sag stands out if it is this share of its signal's scale, and this many times the noise.
_SHARES = np.array([[0.1], [0.2], [0.5], [0.5]])
_DEVIATIONS = 6.0
# A lesser sag of the batch is kept if it is beyond the noise, or has this part of that share.
_WORTH_KEEPING = 0.5
# A sag that goes on is copied again only if it has grown by this factor.
_DEEPER = 1.25
# Sags that come this close to each other are one.
_NEAR_STEPS = 64


class Bins(NamedTuple):
    """Some whole bins of steps.

    Attributes:
        steps: `[bins]`, the first step of each.
        rewards: `[bins, envs]`, each env's mean reward, or NaN.
        failures: `[bins, envs]`, how often each env failed.
        curves: `[bins]` for each of the fine curves.
    """

    steps: np.ndarray
    rewards: np.ndarray
    failures: np.ndarray
    curves: dict[str, np.ndarray]


@dataclasses.dataclass(eq=False)
class _Stretch:
    """A sag, and its clip.

    Attributes:
        steps: The steps in which it was at least half as deep as at its deepest.
        focus: The step at which it was deepest.
        signal: The signal in which it shows best.
        size: Its depth there. It stands out from 1 on.
        depth: How far the batch's reward was below its level.
    """

    steps: range
    focus: int
    signal: int
    size: float
    depth: float
    clip: CopiedClip | None = None

    def goes_on_as(self, new: "_Stretch") -> bool:
        """Returns whether a newer sag is this one, perhaps as another signal shows it."""
        if abs(new.focus - self.focus) <= _NEAR_STEPS:
            return True
        is_alike = new.signal == self.signal or self.steps.start - _NEAR_STEPS <= new.steps.start
        return is_alike and new.steps.start <= min(self.steps.stop, self.focus + _NEAR_STEPS)

    def is_deeper_than(self, other: "_Stretch") -> bool:
        if max(self.size, other.size) < 1:
            return self.depth > _DEEPER * other.depth
        return self.size > _DEEPER * other.size or other.size < 1


class WorstStretches:
    """Follows the bins of one probe, and holds the clips of the interval so far.

    Attributes:
        is_of_few_envs: Whether only a clear sag of the whole batch is kept. In a small batch, one
            env stands out all the time.
    """

    def __init__(self, clips: ClipSaver) -> None:
        self.is_of_few_envs = False
        self._clips = clips
        self._random = np.random.default_rng(0)
        self._held: list[_Stretch] = []
        self._spare: CopiedClip | None = None
        self._saved_steps: set[int] = set()
        # The recent bins, and those of them that are in the ring.
        self._steps = np.zeros(0, int)
        self._signals = np.zeros((len(_SHARES), 0))
        self._is_restart = np.zeros(0, bool)
        self._in_ring: list[Bins] = []
        # The highest level of each signal in this interval.
        self._level = np.full((len(_SHARES), 1), np.nan)

    @property
    def has_clip(self) -> bool:
        return bool(self._held) or self._spare is not None

    def add(self, store: RingStore, bins: Bins, last_step: int) -> None:
        """Takes new bins, and copies the rows up to `last_step` if they have a sag to keep."""
        self._remember(bins, store.steps.start)
        envs = len(store.env_ids)
        is_too_small = self.is_of_few_envs and envs < dips.MIN_EPISODES
        sags = [] if is_too_small else self._sags(len(bins.steps), envs)
        if self.is_of_few_envs:
            sags = [each for each in sags if each.signal == _BATCH and each.size >= 1]
        for new in sags:
            alike = [old for old in self._held if old.goes_on_as(new)]
            if all(map(new.is_deeper_than, alike)):
                # A sag that stood out keeps its clip, unless the new one will have those rows too.
                replaced = [old for old in alike if old.size < 1 or old.focus in store.steps]
                self._held = _kept([*(old for old in self._held if old not in replaced), new])
            for old in alike:
                old.steps = range(old.steps.start, max(old.steps.stop, new.steps.stop))
        margin = store.capacity // 4
        for each in self._held:
            # A sag is copied again if its clip has too little of what followed it.
            wanted = margin if each.size >= 1 else 2 * BIN_STEPS
            is_cut = each.clip is not None and each.clip.entry.step - each.focus < wanted
            can_wait = each.steps.start - store.steps.start >= margin // 2
            if each.clip is None or (is_cut and can_wait):
                each.clip = self._copy(store, last_step, each)
            # A trainer that is killed must not take a sag with it. This copy is the last.
            if each.size >= 1 and each.focus < store.steps.start:
                self._save(each.clip)

    def keep_spare(self, store: RingStore) -> None:
        """Copies the newest rows, in case the interval has no sag and ends without its ring."""
        if not self._held:
            self._spare = self._copy(store, store.steps[-1], None)

    def end_interval(self, store: RingStore | None, last_step: int) -> None:
        """Saves the interval's clips. With no sag, that is the ring as it is."""
        clips = [each.clip for each in self._held if each.clip is not None]
        if not clips:
            newest = self._spare if store is None else self._copy(store, last_step, None)
            clips = [] if newest is None else [newest]
        self._held, self._spare = [], None
        self._level[:] = np.nan
        for clip in sorted(clips, key=lambda each: (each.entry.step, each.entry.score)):
            self._save(clip)
        self._saved_steps.clear()

    def _save(self, clip: CopiedClip) -> None:
        # Two sags may have been copied with the same rows.
        if clip.entry.step not in self._saved_steps:
            self._saved_steps.add(clip.entry.step)
            self._clips.save(clip)

    def _remember(self, bins: Bins, oldest_step: int) -> None:
        names = fine_curves.BATCH, fine_curves.TAIL, fine_curves.LOWEST, fine_curves.FAILED
        signals = np.array([bins.curves[name] for name in names]) * [[1], [1], [1], [-1]]
        begun, failed = bins.curves[fine_curves.BEGUN], bins.curves[fine_curves.FAILED]
        is_restart = (begun - 2 * failed) * BIN_STEPS > 1 / 3
        self._steps = np.append(self._steps[-_KEPT_BINS:], bins.steps)
        self._signals = np.hstack([self._signals[:, -_KEPT_BINS:], signals])
        self._is_restart = np.append(self._is_restart[-_KEPT_BINS:], is_restart)
        self._in_ring = [*(old for old in self._in_ring if old.steps[-1] >= oldest_step), bins]

    def _sags(self, count: int, envs: int) -> list[_Stretch]:
        """Returns the sags that stand out in the newest `count` bins, the worst first.

        If none does, it returns the batch's deepest, unless that is only noise.
        """
        signals = np.array([fine_curves.filled(each) for each in self._signals])
        before = signals[:, :-count] if signals.shape[1] > count else signals
        latest = np.median(before[:, -_LEVEL_BINS:], axis=1, keepdims=True)
        self._level = np.fmax(self._level, latest)
        sags = self._level - signals
        # A fall that came at the same time of the last episode must not crowd out one that is new.
        new_sags = np.fmin(self._level, self._in_last_episode(signals)) - signals
        noise, least = self._noise_and_least(signals, before, envs)
        smoothed = np.array([_trailing_means(each, _SMOOTHING_BINS) for each in new_sags])
        # A mean must not make a sag go on after its end.
        smoothed = np.minimum(smoothed, new_sags)
        needed = np.maximum(least, _DEVIATIONS * noise)
        sizes = np.maximum(new_sags / needed, smoothed / np.maximum(least, needed / 2))[:, -count:]
        depth = float(sags[_BATCH, -count:].max())
        peaks = sizes.max(axis=1).tolist()
        found = [
            self._stretch(new_sags[signal], count, signal, peaks[signal], depth)
            for signal in np.argsort(peaks)[::-1].tolist()
            if peaks[signal] >= 1
        ]
        if found or depth < min(_WORTH_KEEPING * least[_BATCH, 0], _DEVIATIONS * noise[_BATCH, 0]):
            return found
        size = min(depth / needed[_BATCH, 0], 0.99)
        return [self._stretch(sags[_BATCH], count, _BATCH, size, depth)]

    def _stretch(
        self, sags: np.ndarray, count: int, signal: int, size: float, depth: float
    ) -> _Stretch:
        """Returns the stretch around the deepest of the newest `count` of one signal's sags."""
        deepest = len(sags) - count + int(sags[-count:].argmax())
        above = np.r_[-1, np.flatnonzero(sags < sags[deepest] / 2), len(sags)]
        first, last = above[above < deepest].max() + 1, above[above > deepest].min() - 1
        steps = range(self._steps[first], self._steps[last] + BIN_STEPS)
        return _Stretch(steps, int(self._steps[deepest]) + BIN_STEPS // 2, signal, size, depth)

    def _in_last_episode(self, signals: np.ndarray) -> np.ndarray:
        """Returns the signals as they were one episode earlier, if the envs restart together."""
        index = np.arange(signals.shape[1])
        restarts = index[self._is_restart & ~np.roll(self._is_restart, 1)]
        if len(restarts) < 2:
            return np.full_like(signals, np.nan)
        earlier = index - (restarts[-1] - restarts[-2])
        lowest = np.min([signals[:, (earlier + k).clip(0, index[-1])] for k in (-1, 0, 1)], axis=0)
        return np.where(earlier >= 0, lowest, np.nan)

    def _noise_and_least(
        self, signals: np.ndarray, before: np.ndarray, envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each signal's deviation in one bin, and its least sag that can stand out."""
        changes = np.diff(signals[:, -8 * _LEVEL_BINS :], prepend=signals[:, -1:])
        noise = np.median(np.abs(changes), axis=1, keepdims=True)
        batch, tail, lowest, survival = self._level[:, 0]
        rows = envs * BIN_STEPS
        noise[_SURVIVAL] = max(noise[_SURVIVAL, 0], np.sqrt(max(-survival * rows, 0.25)) / rows)
        # Some env is always doing badly, so the lowest one counts only if it is unusually low.
        noise[_LOWEST] = max(noise[_LOWEST, 0], (lowest - np.quantile(before[_LOWEST], 0.02)) / 2)
        scale = max(abs(batch), batch - tail)
        least = _SHARES * [[scale], [scale], [scale], [-survival]]
        least = np.maximum(least, np.finfo("f").eps)
        # Rounding is no sag.
        return np.maximum(noise, least / 1000), least

    def _copy(self, store: RingStore, last_step: int, stretch: _Stretch | None) -> CopiedClip:
        """Copies the ring up to a step, for the envs that stand out in a stretch or throughout."""
        rows = range(store.steps.start, last_step + 1)
        steps = rows if stretch is None else stretch.steps
        count = len(store.env_ids)
        rewards, failures = self._of_each_env(steps, count)
        positions = _chosen(rewards, failures, stretch is not None and stretch.signal == _SURVIVAL)
        sample = self._random.choice(count, min(_AT_RANDOM, count), replace=False).tolist()
        focus = rows.start if stretch is None else min(max(stretch.focus, rows.start), last_step)
        score = 0.0 if stretch is None else -stretch.size
        window = range(focus, rows.stop)
        clip = self._clips.copy(store, run_folder.PERIODIC, window, positions, score, sample=sample)
        return clip._replace(
            entry=clip.entry._replace(rows=len(rows), reward=rewards[positions[0]].item())
        )

    def _of_each_env(self, steps: range, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each env's mean reward and its number of failures, in the bins of some steps."""
        total, finite, failures = np.zeros((3, count))
        for bins in self._in_ring:
            is_wanted = (bins.steps + BIN_STEPS > steps.start) & (bins.steps < steps.stop)
            total += np.nansum(bins.rewards[is_wanted], axis=0)
            finite += np.isfinite(bins.rewards[is_wanted]).sum(axis=0)
            failures += bins.failures[is_wanted].sum(axis=0)
        # An env with no finite reward has an incident of its own, and is taken for a middling one.
        rewards = total / np.maximum(finite, 1)
        rewards[finite == 0] = np.median(rewards)
        return rewards, failures


def _chosen(rewards: np.ndarray, failures: np.ndarray, by_failures: bool) -> np.ndarray:
    """Returns the positions of the envs to keep, the worst first."""
    count = len(rewards)
    order = np.lexsort((rewards, -failures) if by_failures else (-failures, rewards))
    middle = max((count - _MIDDLING) // 2, _WORST)
    places = np.r_[:_WORST, middle : middle + _MIDDLING, count - _BEST : count]
    failing = np.argsort(-failures, kind="stable")[: min(_FAILING, np.count_nonzero(failures))]
    return order[np.isin(order, [*order[places.clip(0, count - 1)], *failing])]


def _kept(stretches: list[_Stretch]) -> list[_Stretch]:
    """Returns the one in which the batch sank deepest, and those that stand out most."""
    standing_out = sorted((each for each in stretches if each.size >= 1), key=lambda e: -e.size)
    of_batch = [each for each in standing_out if each.signal == _BATCH]
    deepest = max(stretches, key=lambda each: (each.depth, each.signal == _BATCH))
    kept = [deepest, *standing_out[:_MAX_STANDING_OUT], *of_batch[:_MAX_OF_BATCH]]
    return [each for each in stretches if each in kept]


def _trailing_means(values: np.ndarray, count: int) -> np.ndarray:
    return np.convolve(values, np.ones(count) / count)[: len(values)]

"""Finds what each number of a deployment holds, given what it should hold.

A script computes its numbers from the simulated state, so the right candidate fits to the last
digits, and no other does. That is why a dozen rows are enough. If the numbers have noise, a whole
term must speak for another candidate than training's.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.deployment.laws import Law
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.meaning.quantities import Quantity

FITTED, CONSTANT, CLIPPED, FILTERED, HELD = "fitted", "constant", "clipped", "filtered", "held"
CLOSE, UNEXPLAINED, UNCHECKED = "close", "unexplained", "unchecked"

_MIN_ROWS = 4
# A fit is exact if it misses by less than this share of the number's spread, beside rounding.
_EXACT, _ROUNDING = 1e-4, 3e-7
# Training's law holds if it misses by less than its noise times this, plus this share of its spread.
_NOISE, _SLACK = 1.5, 0.25
# In log-likelihoods: what another quantity costs a term, and another part a number.
_OTHER_QUANTITY, _OTHER_PART = 12.0, 9.0


class Column(NamedTuple):
    """One number of a quantity, `lag` steps ago. `position` is its place in the quantity."""

    quantity: str
    site: str | None
    part: str
    position: int
    lag: float


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """What a deployment has in the place of one law.

    Attributes:
        form: `FITTED` if it is `offset + scale * column`. `CLOSE` is within training's noise.
        miss: The root mean square by which training's law misses it.
        values: The number in each row.
        smoothing: The weight of its last value, if that is all of its filter.
        delay: The steps by which a filter makes it late, or for which it is held.
    """

    law: Law
    form: str
    values: np.ndarray
    miss: float = 0.0
    column: Column | None = None
    scale: float = 1.0
    offset: float = 0.0
    scale_error: float = 0.0
    level_error: float = 0.0
    centre: float = 0.0
    is_exact: bool = False
    smoothing: float | None = None
    delay: float = 0.0


class _Table(NamedTuple):
    """The regressions of some numbers on every column, each as `[numbers, columns]`."""

    count: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    noise: np.ndarray
    spread: np.ndarray
    centre: np.ndarray
    is_exact: np.ndarray


class Fitter:
    """Holds each candidate at each lag up to `reach`, with NaN in the rows that lack it."""

    def __init__(self, rows: Excerpt, candidates: Sequence[Quantity], reach: int) -> None:
        self._is_sound, age = rows.is_sound[:, 0], rows.age[:, 0]
        self.columns: list[Column] = []
        blocks, owners = [], []
        for number, (each, lag) in enumerate(itertools.product(candidates, range(reach + 1))):
            values = earlier(each.values[:, 0], lag)
            blocks.append(np.where((self._is_sound & (age >= lag))[:, None], values, np.nan))
            owners += [number] * len(each.parts)
            self.columns += [
                Column(each.name, each.site, part, at, lag + each.lag)
                for at, part in enumerate(each.parts)
            ]
        self._values, self._owners, self._age = np.hstack(blocks), np.array(owners), age
        self._names, self._sites, self._parts, self._positions, self._lags = (
            np.array(each) for each in zip(*self.columns, strict=True)
        )

    def readings(self, laws: Sequence[Law], seen: np.ndarray) -> list[Reading]:
        """Takes `[rows, laws]` numbers, in which NaN is a value that is not known."""
        seen = np.where(self._is_sound[:, None], seen, np.nan)
        trained = np.isin(self._names, [law.quantity for law in laws])
        terms = [[*g] for _, g in itertools.groupby(range(len(laws)), lambda at: laws[at].term)]
        found = [self._exact([laws[at] for at in t], seen[:, t], trained) for t in terms]
        # The policy's own outputs are exact even where every sensor has noise.
        has_noise = not any(
            each.is_exact and (each.law.noise > 1e-4 * each.law.spread or each.law.is_target)
            for term in found
            for each in term
        )
        return [each for term in found for each in self._inexact(term, has_noise)]

    def _own(self, law: Law) -> np.ndarray:
        """Returns the columns that are the law's own quantity, the likeliest first."""
        is_own = (self._names == law.quantity) & (self._parts == law.part)
        (own,) = np.nonzero(is_own & (self._lags // 1 == law.lag // 1))
        costs = np.abs(self._lags[own] - law.lag) + np.not_equal(self._sites[own], law.site)  # pyright: ignore
        return own[np.argsort(costs, kind="stable")]

    def _table(self, seen: np.ndarray) -> _Table:
        def centred(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            is_known = np.isfinite(values)
            means = np.nansum(values, axis=0) / np.maximum(is_known.sum(axis=0), 1)
            return np.where(is_known, values - means, 0), is_known.astype(float), means

        (y, has_y, y_mean), (x, has_x, x_mean) = centred(seen), centred(self._values)
        count = has_y.T @ has_x
        mean_y, mean_x = y.T @ has_x / count, has_y.T @ x / count
        var_y, var_x = (y * y).T @ has_x / count - mean_y**2, has_y.T @ (x * x) / count - mean_x**2
        centre, level = x_mean + mean_x, y_mean[:, None] + mean_y
        moves = var_x > (10 * _ROUNDING * np.abs(centre) + 1e-9) ** 2
        scale = np.where(moves, (y.T @ x / count - mean_x * mean_y) / var_x, 0)
        noise = np.sqrt(np.maximum(var_y - scale**2 * var_x, 0) * count / (count - 2))
        size, spread = np.sqrt(np.maximum(var_y, 0)), np.sqrt(np.maximum(var_x, 0))
        rounding = _ROUNDING * (np.abs(level) + np.abs(scale) * (np.abs(centre) + 1))
        noise = np.where(count >= _MIN_ROWS, np.maximum(noise, rounding), np.inf)
        is_exact = moves & (noise <= _EXACT * size + rounding) & (size > 30 * rounding)
        return _Table(count, scale, level - scale * centre, noise, spread, centre, is_exact)

    def _exact(self, laws: Sequence[Law], seen: np.ndarray, trained: np.ndarray) -> list[Reading]:
        """Returns a term's readings. Those without an exact fit are `UNEXPLAINED` for now."""
        table, found = self._table(seen), []
        scales = np.array([law.scale for law in laws])[:, None]
        is_plain = table.is_exact & np.isclose(table.scale, scales, 0.1)
        # Several quantities share single numbers, so the one that gives most of the term wins.
        in_place = table.is_exact & (self._positions == np.arange(len(laws))[:, None])
        votes = np.bincount(self._owners, (in_place * (1 + is_plain)).sum(axis=0))[self._owners]
        for at, law in enumerate(laws):
            reading = Reading(law, UNEXPLAINED, seen[:, at], self._miss(law, seen[:, at]))
            if table.is_exact[at].any():
                is_named = (self._names == law.quantity) & (self._parts == law.part)
                costs = 1e-3 * np.abs(self._lags - law.lag) - 0.1 * is_named - 0.3 * trained
                costs -= votes * (votes > len(laws) / 2) * law.is_checkable
                costs[self._own(law)[:1]] -= 0.01
                best = np.where(table.is_exact[at], costs + 1e-6 * self._owners, np.inf).argmin()
                reading = self._fitted(reading, table, at, int(best))
            found.append(reading)
        return found

    def _fitted(self, reading: Reading, table: _Table, at: int, column: int) -> Reading:
        count, scale, offset, noise, spread, centre, is_exact = (each[at, column] for each in table)
        return dataclasses.replace(
            reading,
            form=FITTED,
            column=self.columns[column],
            scale=float(scale),
            offset=float(offset),
            scale_error=float(noise / np.sqrt(count) / spread) if spread else math.inf,
            level_error=float(noise / np.sqrt(count)),
            centre=float(centre),
            is_exact=bool(is_exact),
        )

    def _expected(self, law: Law, at: int = 0) -> np.ndarray:
        """Returns what training's law gives in each row, by one of the law's own columns."""
        own = self._own(law)
        if not len(own):
            return np.full(len(self._values), np.nan)
        return law.offset + law.scale * self._values[:, own[min(at, len(own) - 1)]]

    def _miss(self, law: Law, seen: np.ndarray) -> float:
        """A sensor may be fresh or stale, so the better of the two counts."""
        return min(_rms(seen - self._expected(law, at)) for at in range(2))

    def _inexact(self, term: list[Reading], has_noise: bool) -> Iterator[Reading]:
        """Explains the rest of a term's numbers."""
        left = [r for r in term if r.form == UNEXPLAINED and r.law.is_checkable]
        left = [r for r in left if np.isfinite(r.values - self._expected(r.law)).sum() >= _MIN_ROWS]
        moving = [r for r in left if np.nanmax(r.values) > np.nanmin(r.values)]
        explained = {}
        for attempt in (self._clipped, self._held, *[self._noisy] * has_noise, self._filtered):
            if moving and not explained:
                explained = {each.law.index: each for each in attempt(left)}
        for each in term:
            law = each.law
            if law.index in explained or each.form == FITTED:
                yield explained.get(law.index, each)
                continue
            motion = _spread(self._expected(law))
            is_stuck = all(each is not r for r in moving) and motion > 0.02 * law.spread
            form = CLOSE if each.miss <= _NOISE * law.noise + _SLACK * law.spread else UNEXPLAINED
            form = CONSTANT if is_stuck else form
            yield dataclasses.replace(
                each, form=form if any(each is r for r in left) else UNCHECKED
            )

    def _clipped(self, readings: Sequence[Reading]) -> list[Reading]:
        found = []
        for each in readings:
            low, high = np.nanmin(each.values), np.nanmax(each.values)
            misses = (each.values - self._expected(each.law, at).clip(low, high) for at in (0, 1))
            is_limit = low < high or low != 0
            if is_limit and each.miss > 1e-3 * each.law.spread + 4 * min(map(_rms, misses)):
                excess = self._expected(each.law) - each.values
                side = float(np.sign(excess[np.nanargmax(np.abs(excess))]))
                found.append(dataclasses.replace(each, form=CLIPPED, delay=side))
        # A single number that stays put is also the expected one, clipped to its own range.
        return found if any(np.nanmax(r.values) > np.nanmin(r.values) for r in found) else []

    def _held(self, readings: Sequence[Reading]) -> list[Reading]:
        changes = np.diff(np.stack([each.values for each in readings], axis=1), axis=0)
        changes = changes[np.isfinite(changes).any(axis=1)]
        is_new = np.nan_to_num(changes).any(axis=1)
        if len(readings) < 2 or not len(changes) or not 0 < is_new.mean() < 0.7:
            return []
        return [dataclasses.replace(r, form=HELD, delay=1 / is_new.mean()) for r in readings]

    def _filtered(self, readings: Sequence[Reading]) -> list[Reading]:
        """Fits one filter to the whole term: of its last value, or of its last few inputs."""
        for lags, memory, at in itertools.product((1, 2, 3, 5), (1, 0), (0, 1)):
            blocks = []
            for each in readings:
                expected = self._expected(each.law, at)
                inputs = [earlier(expected, lag) for lag in range(lags)]
                block = np.stack([*inputs, *[earlier(each.values, 1)] * memory, each.values], 1)
                block = block[(self._age >= max(lags - 1, 1)) & np.isfinite(block).all(axis=1)]
                blocks += [block - block.mean(axis=0)] if len(block) else []
            rows = np.concatenate(blocks or [np.zeros((0, 2))])
            if lags + memory < 2 or len(rows) - len(blocks) < 2 * (lags + memory) + 2:
                continue
            weights = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0]
            plain = np.linalg.lstsq(rows[:, :1], rows[:, -1])[0]
            miss = _rms(rows[:, -1] - rows[:, :-1] @ weights)
            last = float(weights[-1]) if memory else 0.0
            if miss < 0.1 * _rms(rows[:, -1] - rows[:, :1] @ plain) and -0.05 < last < 0.999:
                delay = weights[:lags] @ np.arange(lags) / weights[:lags].sum() + last / (1 - last)
                changes = {"smoothing": last if lags == 1 else None, "delay": float(delay)}
                return [dataclasses.replace(r, form=FILTERED, **changes) for r in readings]
        return []

    def _noisy(self, readings: Sequence[Reading]) -> list[Reading]:
        """Takes the quantity that fits the whole term best, if what it leaves is training's noise."""
        table = self._table(np.stack([each.values for each in readings], axis=1))
        laws, numbers = [each.law for each in readings], np.arange(len(readings))
        own = np.array(
            [min(self._own(law), key=table.noise[at].__getitem__) for at, law in enumerate(laws)]
        )
        rows = table.count[numbers, own][:, None]
        gains = np.minimum(rows, table.count) * np.log(
            table.noise[numbers, own][:, None] / table.noise
        )
        gains = np.nan_to_num(gains, nan=-np.inf, neginf=-np.inf)
        # Another quantity, or the same at another lag, has the term's numbers in the same order.
        best, most = own, _OTHER_QUANTITY + len(laws)
        starts = np.flatnonzero(self._positions == 0)
        sizes = np.bincount(self._owners)[self._owners]
        for start in starts[sizes[starts] == sizes[own[0]]]:
            columns = start + self._positions[own]
            if (gain := gains[numbers, columns].sum()) > most:
                best, most = columns, gain
        siblings = np.where(self._owners == self._owners[own][:, None], gains, -np.inf)
        is_swapped = siblings.max(axis=1) > _OTHER_PART
        if siblings.max(axis=1) @ is_swapped > most:
            best = np.where(is_swapped, siblings.argmax(axis=1), own)
        if _rms(table.noise[numbers, best] / table.noise[numbers, own]) > 1 / _NOISE:
            best = np.where(is_swapped, siblings.argmax(axis=1), own)
        ratio = np.median(np.abs(table.scale[numbers, best] / [law.scale for law in laws]))
        allowed = [max(ratio, 1) * (_NOISE * law.noise + 0.02 * law.spread) for law in laws]
        if not _rms(table.noise[numbers, best] / allowed) <= 1:
            return []
        return [self._fitted(each, table, at, int(best[at])) for at, each in enumerate(readings)]


def _rms(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(np.sqrt(np.mean(known * known))) if known.size else math.nan


def _spread(values: np.ndarray) -> float:
    return _rms(values - np.nanmean(values)) if np.isfinite(values).any() else 0.0

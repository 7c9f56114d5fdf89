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
from batchstudio.analysis.meaning.quantities import ACTION, Quantity

FITTED, CONSTANT, CLIPPED, FILTERED, HELD = "fitted", "constant", "clip", "filter", "held"
ROTATED, SLEWED, NOISY = "rotated", "slewed", "noise"
RELATIVE = "relative"
CLOSE, UNEXPLAINED, UNCHECKED = "close", "unexplained", "unchecked"

# It takes more rows to believe in another candidate than in training's own.
_MIN_ROWS, _MIN_ROWS_OF_ANOTHER = 4, 6
# A fit is exact if it misses by less than this share of the number's spread, beside rounding.
_EXACT, _ROUNDING = 1e-4, 3e-7
# A number must vary by this share of its size to be taken for another quantity.
_MIN_MOTION = 1e-3
# Training's law holds if it misses by less than its noise times this, and a share of its spread.
_NOISE, _SLACK, _SLACK_OF_TARGETS = 1.5, 0.25, 0.05
# In log-likelihoods: what another quantity costs a term, and another part a number.
_OTHER_QUANTITY, _OTHER_PART = 12.0, 9.0


class Candidate(NamedTuple):
    """One number of a quantity, `lag` steps ago. `position` is its place in the quantity."""

    quantity: str
    site: str | None
    part: str
    position: int
    lag: float


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """What a deployment has in the place of one law.

    Attributes:
        form: `FITTED` if it is `offset + scale * column`. `CLOSE` is within training's noise.
        miss: The root mean square by which training's law misses it.
        values: The number in each row.
        trained: What training would have made of the same state, or NaN where that is not known.
        smoothing: The weight of its last value, if that is all of its filter.
        amount: The steps by which a filter makes it late, or for which it is held; the side at
            which it is clipped, as a sign; the limit of its change; the degrees by which its
            frame is turned; its noise; or what an action is added to, as `Law.added_to` says it.
    """

    law: Law
    form: str
    values: np.ndarray
    trained: np.ndarray
    miss: float = 0.0
    column: Candidate | None = None
    scale: float = 1.0
    offset: float = 0.0
    scale_error: float = 0.0
    level_error: float = 0.0
    centre: float = 0.0
    is_exact: bool = False
    smoothing: float | None = None
    amount: float = 0.0

    def unchecked(self) -> "Fit":
        return Fit(self.law, UNCHECKED, self.values, self.trained)

    @property
    def relative_miss(self) -> float:
        """`miss` in units of the number's spread in training. An unknown one counts as 1."""
        return float(np.nan_to_num(self.miss / (self.law.spread + 1e-9), nan=1))

    @property
    def shift(self) -> float:
        """By how much the number is too high, in its quantity's unit, such as radians."""
        law = self.law
        # The better known of the two scales carries both sides' means to the same place.
        scale = self.scale if self.scale_error < law.scale_error else law.scale
        own = self.offset + self.scale * self.centre + scale * (law.centre - self.centre)
        return (own - law.offset - law.scale * law.centre) / law.unit

    @property
    def shift_error(self) -> float:
        law = self.law
        of_scale = min(self.scale_error, law.scale_error) * (law.centre - self.centre)
        return math.hypot(self.level_error, law.level_error, of_scale) / law.unit


class _Table(NamedTuple):
    """The regressions of some numbers on every column, each as `[numbers, columns]`."""

    rows: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    noise: np.ndarray
    spread: np.ndarray
    centre: np.ndarray
    is_exact: np.ndarray


class Fitter:
    """Holds each candidate at each lag up to `reach`, with NaN in the rows that lack it."""

    def __init__(self, rows: Excerpt, candidates: Sequence[Quantity], reach: int) -> None:
        # A trainer's last row of an episode may have the next one's observation.
        self._is_sound, age = rows.is_sound[:, 0] & (rows["done"][:, 0, 0] == 0), rows.age[:, 0]
        self._is_log = bool(rows.origin.logged)
        self.columns: list[Candidate] = []
        self._own_columns: dict[Law, np.ndarray] = {}
        blocks, owners = [], []
        for number, (each, lag) in enumerate(itertools.product(candidates, range(reach + 1))):
            values = earlier(each.values[:, 0], lag)
            blocks.append(np.where((self._is_sound & (age >= lag))[:, None], values, np.nan))
            owners += [number] * len(each.parts)
            self.columns += [
                Candidate(each.name, each.site, part, at, lag + each.lag)
                for at, part in enumerate(each.parts)
            ]
        self._values, self._owners, self._age = np.hstack(blocks), np.array(owners), age
        self._names, self._sites, self._parts, self._positions, self._lags = (
            np.array(each) for each in zip(*self.columns, strict=True)
        )

    def fits(self, laws: Sequence[Law], seen: np.ndarray) -> list[Fit]:
        """Takes `[rows, laws]` numbers, in which NaN is a value that is not known."""
        seen = np.where(self._is_sound[:, None], seen, np.nan)
        self._is_trained = np.isin(self._names, [law.quantity for law in laws])
        terms = [[*g] for _, g in itertools.groupby(range(len(laws)), lambda at: laws[at].term)]
        found = [self._exact([laws[at] for at in t], seen[:, t]) for t in terms]
        # The policy's own outputs are exact even where every sensor has noise.
        sensed = [r for term in found for r in term if r.law.quantity != ACTION]
        has_noise = self._is_log or (bool(sensed) and not any(r.is_exact for r in sensed))
        return [each for term in found for each in self._inexact(term, has_noise)]

    def _own(self, law: Law) -> np.ndarray:
        """Returns the columns that are the law's own quantity, the likeliest first."""
        if law not in self._own_columns:
            is_own = (self._names == law.quantity) & (self._parts == law.part)
            (own,) = np.nonzero(is_own & (self._lags // 1 == law.lag // 1))
            costs = np.abs(self._lags[own] - law.lag) + (self._sites[own] != law.site)
            self._own_columns[law] = own[np.argsort(costs, kind="stable")]
        return self._own_columns[law]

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

    def _exact(self, laws: Sequence[Law], seen: np.ndarray) -> list[Fit]:
        """Returns a term's fits. Those without an exact fit are `UNEXPLAINED` for now."""
        table, found = self._table(seen), []
        for at, law in enumerate(laws):
            is_own = np.isin(np.arange(len(self.columns)), self._own(law))
            # Near its extreme, gravity's z is a linear function of several other numbers.
            is_clear = _spread(seen[:, at]) > _MIN_MOTION * np.nan_to_num(_rms(seen[:, at]))
            table.is_exact[at] &= is_own | (is_clear & (table.rows[at] >= _MIN_ROWS_OF_ANOTHER))
        is_plain = np.isclose(table.scale, np.array([law.scale for law in laws])[:, None], 0.1)
        is_plain |= self._names == laws[0].quantity
        # Several quantities share single numbers, so the one that gives most of the term wins.
        in_place = table.is_exact & (self._positions == np.arange(len(laws))[:, None])
        votes = np.bincount(self._owners, (in_place * (1 + is_plain)).sum(axis=0))[self._owners]
        for at, law in enumerate(laws):
            fit = self._unexplained(law, seen[:, at])
            if table.is_exact[at].any():
                is_named = (self._names == law.quantity) & (self._parts == law.part)
                costs = (
                    1e-3 * np.abs(self._lags - law.lag) - 0.1 * is_named - 0.3 * self._is_trained
                )
                costs -= votes * (votes > len(laws) / 2) * law.is_checkable
                costs[self._own(law)[:1]] -= 0.01
                best = np.where(table.is_exact[at], costs + 1e-6 * self._owners, np.inf).argmin()
                fit = self._fitted(fit, table, at, int(best))
            found.append(fit)
        return found

    def _fitted(self, fit: Fit, table: _Table, at: int, column: int) -> Fit:
        count, scale, offset, noise, spread, centre, is_exact = (each[at, column] for each in table)
        # A few rows can make noise look smaller than it is.
        noise = noise if is_exact else max(noise, fit.law.noise)
        return dataclasses.replace(
            fit,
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

    def _unexplained(self, law: Law, seen: np.ndarray) -> Fit:
        # A sensor may be fresh or stale, so the better of the two counts.
        own, other = (self._expected(law, at) for at in range(2))
        miss = min(_rms(seen - own), _rms(seen - other))
        trained = own.clip(*law.span) if law.is_clipped else own
        if law.smoothing:
            trained = trained + law.smoothing * (earlier(seen, 1) - trained)
        return Fit(law, UNEXPLAINED, seen, trained, miss)

    def _inexact(self, term: list[Fit], has_noise: bool) -> Iterator[Fit]:
        """Explains the rest of a term's numbers."""
        left = [r for r in term if r.form == UNEXPLAINED and r.law.is_checkable]
        left = [r for r in left if np.isfinite(r.values - self._expected(r.law)).sum() >= _MIN_ROWS]
        attempts = [self._between_limits, self._filtered, self._clipped, self._held, self._slewed]
        attempts += [self._within_noise, self._noisy] if has_noise else []
        # A turn about one axis leaves that number as it is, so it takes the whole term.
        explained = {each.law: each for each in self._rotated(term)} if left else {}
        left = [each for each in left if each.law not in explained]
        for attempt in [*attempts, self._drowned]:
            if any(_moves(each) and each.miss > each.law.negligible for each in left):
                explained |= {each.law: each for each in attempt(left)}
                left = [each for each in left if each.law not in explained]
        for each in left:
            law = each.law
            slack = _SLACK_OF_TARGETS if law.is_target and not self._is_log else _SLACK
            form = CLOSE if each.miss <= _NOISE * law.noise + slack * law.spread else UNEXPLAINED
            if not _moves(each) and _spread(self._expected(law)) > 0.02 * law.spread:
                form = CONSTANT
            explained[law] = dataclasses.replace(each, form=form)
        for each in term:
            unchecked = dataclasses.replace(each, form=UNCHECKED)
            yield explained.get(each.law, each if each.form == FITTED else unchecked)

    def _between_limits(self, fits: Sequence[Fit]) -> list[Fit]:
        """Fits numbers without their highest and lowest values, which may have been clipped."""
        seen = np.stack([each.values for each in fits], axis=1)
        is_inside = (seen > np.nanmin(seen, axis=0)) & (seen < np.nanmax(seen, axis=0))
        found = self._exact([each.law for each in fits], np.where(is_inside, seen, np.nan))
        # Where the rest is as in training, the clipping is the only difference.
        return [
            dataclasses.replace(new, miss=old.miss)
            for old, new in zip(fits, found, strict=True)
            if new.is_exact and new.miss > 0.03 * new.law.spread + new.law.negligible
        ]

    def _rotated(self, fits: Sequence[Fit]) -> list[Fit]:
        """Fits a vector to the right one, turned by a fixed rotation."""
        if [each.law.part for each in fits] != ["x", "y", "z"]:
            return []
        for at in (0, 1):
            pairs = [(self._expected(r.law, at) - r.law.offset, r.values) for r in fits]
            rows = np.array(pairs).transpose(2, 1, 0)
            given, seen = rows[np.isfinite(rows).all(axis=(1, 2))].transpose(1, 0, 2)
            left, _, right = np.linalg.svd(seen.T @ given)
            turned = given @ (turn := left @ right).T
            misses = seen - turned * (seen * turned).sum() / (turned * turned).sum()
            degrees = math.degrees(math.acos(np.clip((np.trace(turn) - 1) / 2, -1, 1)))
            if _rms(misses) < 10 * _EXACT * _rms(seen - seen.mean(axis=0)) and degrees > 0.5:
                return [dataclasses.replace(r, form=ROTATED, amount=degrees) for r in fits]
        return []

    def _slewed(self, fits: Sequence[Fit]) -> list[Fit]:
        """Finds numbers that may change by only so much in one step."""
        changes = [np.nan_to_num(np.abs(np.diff(each.values))) for each in fits]
        limit = np.max(changes)
        counts = [np.count_nonzero(each > (1 - _EXACT) * limit) for each in changes]
        found = [each for each, count in zip(fits, counts, strict=True) if count]
        is_limit = sum(counts) >= 4 and all(len(np.unique(r.values)) > 4 for r in found)
        return (
            [dataclasses.replace(r, form=SLEWED, amount=float(limit)) for r in found]
            if is_limit
            else []
        )

    def _within_noise(self, fits: Sequence[Fit]) -> list[Fit]:
        """Accepts a term that training's law misses by no more than training's noise."""
        allowed = [_NOISE * each.law.noise + 0.03 * each.law.spread for each in fits]
        shares = np.array([each.miss for each in fits]) / allowed
        is_close = _rms(shares) <= 1 and shares.max() <= 2
        return [dataclasses.replace(each, form=CLOSE) for each in fits if is_close]

    def _drowned(self, fits: Sequence[Fit]) -> list[Fit]:
        """Finds a term that has far more white noise than in training."""
        misses = np.stack([each.values - self._expected(each.law) for each in fits], axis=1)
        noise, trained = _rms(misses), _rms(np.array([each.law.noise for each in fits]))
        spread = _rms(np.array([each.law.spread for each in fits]))
        # The differences of white noise are greater than it by the root of 2.
        is_white = 1.2 < _rms(np.diff(misses, axis=0)) / noise < 1.6
        signal = np.stack([self._expected(each.law) for each in fits], axis=1)
        signal -= np.nanmean(signal, axis=0)
        is_white &= abs(np.nanmean(misses * signal)) < 0.4 * noise * _rms(signal)
        if not is_white or noise < max(2 * trained, _SLACK * spread) or fits[0].law.is_target:
            return []
        return [dataclasses.replace(each, form=NOISY, amount=noise) for each in fits]

    def _clipped(self, fits: Sequence[Fit]) -> list[Fit]:
        found = []
        for each in fits:
            low, high = np.nanmin(each.values), np.nanmax(each.values)
            misses = (each.values - self._expected(each.law, at).clip(low, high) for at in (0, 1))
            is_limit = low < high or low != 0
            if (
                is_limit
                and not each.law.smoothing
                and each.miss > each.law.negligible + 4 * min(map(_rms, misses))
            ):
                excess = self._expected(each.law) - each.values
                side = float(np.sign(excess[np.nanargmax(np.abs(excess))]))
                found.append(dataclasses.replace(each, form=CLIPPED, amount=side))
        # A single number that stays put is also the expected one, clipped to its own range.
        return found if any(map(_moves, found)) else []

    def _held(self, fits: Sequence[Fit]) -> list[Fit]:
        changes = np.diff(np.stack([each.values for each in fits], axis=1), axis=0)
        changes = changes[np.isfinite(changes).any(axis=1)]
        is_new = np.nan_to_num(changes).any(axis=1)
        if len(fits) < 2 or not len(changes) or not 0 < is_new.mean() < 0.7:
            return []
        return [dataclasses.replace(r, form=HELD, amount=1 / is_new.mean()) for r in fits]

    def _filtered(self, fits: Sequence[Fit]) -> list[Fit]:
        """Fits one filter to the whole term: of its last value, or of its last few inputs."""
        for lags, memory in itertools.product((1, 2, 3, 5), (1, 0)):
            tried = (self._filter(fits, lags, memory, at) for at in (0, 1) if lags + memory > 1)
            left, weights = min(tried, key=lambda each: each[0], default=(1, np.zeros(1)))
            last = float(weights[-1]) if memory else 0.0
            if left < 0.1 and -0.05 < last < 0.999:
                delay = weights[:lags] @ np.arange(lags) / weights[:lags].sum() + last / (1 - last)
                changes = {"smoothing": last if lags == 1 else None, "amount": float(delay)}
                gain = float(weights[:lags].sum() / (1 - last))
                return [
                    dataclasses.replace(r, form=FILTERED, scale=gain * r.law.scale, **changes)
                    for r in fits
                    if 0 < delay < 100 and gain > 0
                ]
        return []

    def _filter(
        self, fits: Sequence[Fit], lags: int, memory: int, at: int
    ) -> tuple[float, np.ndarray]:
        """Returns the share that a filter leaves of what a plain factor misses, and its weights."""
        blocks = []
        for each in fits:
            inputs = [earlier(self._expected(each.law, at), lag) for lag in range(lags)]
            block = np.stack([*inputs, *[earlier(each.values, 1)] * memory, each.values], 1)
            block = block[(self._age >= max(lags - 1, 1)) & np.isfinite(block).all(axis=1)]
            blocks += [block - block.mean(axis=0)] if len(block) else []
        if sum(len(each) - 1 for each in blocks) < 2 * (lags + memory) + 2:
            return 1.0, np.zeros(1)
        given, seen = np.split(np.concatenate(blocks), [-1], axis=1)
        weights, plain = (np.linalg.lstsq(each, seen)[0] for each in (given, given[:, :1]))
        misses = _rms(seen - given @ weights), _rms(seen - given[:, :1] @ plain)
        return misses[0] / (misses[1] + 1e-30), weights[:, 0]

    def _noisy(self, fits: Sequence[Fit]) -> list[Fit]:
        """Takes the quantity that fits the whole term best, if it leaves only training's noise."""
        table = self._table(np.stack([each.values for each in fits], axis=1))
        laws, numbers = [each.law for each in fits], np.arange(len(fits))
        own = np.array(
            [min(self._own(law), key=table.noise[at].__getitem__) for at, law in enumerate(laws)]
        )
        rows = table.rows[numbers, own][:, None]
        gains = np.minimum(rows, table.rows) * np.log(
            table.noise[numbers, own][:, None] / table.noise
        )
        gains = np.nan_to_num(gains, nan=-np.inf, neginf=-np.inf)
        # Another quantity, or the same at another lag, has the term's numbers in the same order.
        best, most = own, _OTHER_QUANTITY + len(laws)
        starts = np.flatnonzero(self._positions == 0)
        sizes = np.bincount(self._owners)[self._owners]
        for start in starts[sizes[starts] == sizes[own[0]]]:
            columns = start + self._positions[own]
            ratios = table.scale[numbers, columns] / [law.scale for law in laws]
            is_plain = self._names[start] == laws[0].quantity or (np.abs(ratios - 1) < 0.5).all()
            if is_plain and (gain := gains[numbers, columns].sum()) > most:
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
        return [self._fitted(each, table, at, int(best[at])) for at, each in enumerate(fits)]


def _moves(fit: Fit) -> bool:
    return bool(np.nanmax(fit.values) > np.nanmin(fit.values))


def _rms(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(np.sqrt(np.mean(known * known))) if known.size else math.nan


def _spread(values: np.ndarray) -> float:
    return _rms(values - np.nanmean(values)) if np.isfinite(values).any() else 0.0

"""Matches the numbers of an observation with quantities, and fits each one's scale and noise.

The observation is always regressed on the clean quantity. The other way round, its noise would
shrink the scale.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.meaning.quantities import COMMAND, INPUTS, Quantity

MIN_ROWS = 10
# No fit counts as better than this share of the variance missed, so that exact fits tie.
_EXACT = 1e-6
# The costs are log-likelihoods. That of a term is about the log of the number of choices.
_TERM_COST, _SINGLE_COST, _LAG_COST, _ORDER_COST = 12.0, 17.0, 1.0, 4.0
# The share of the variance that a law may miss, beside noise, in a term and in a lone number.
_TERM_MISS, _LONE_MISS = 0.03, 1e-3
# Rows that have no accelerations tell only roughly what a sensor read one physics step earlier.
_STALE_MISS = 0.2
_MAX_BIAS = 0.15
_ECHO = 5.0
_SURE = 5.0  # standard errors


class Match(NamedTuple):
    """`observation = offset + scale * quantity.values[..., part]` of `lag` rows before."""

    quantity: Quantity
    part: int
    lag: int
    scale: float
    offset: float
    noise: float
    clip: tuple[float, float] | None


class _Guess(NamedTuple):
    """The numbers from `start` on may hold these parts of a quantity."""

    start: int
    quantity: int
    parts: list[int]
    lag: int


class _FittedRows:
    """Picks the usable rows of `[steps, envs, n]` arrays, in the order of their episodes."""

    def __init__(self, rows: Excerpt, is_used: np.ndarray) -> None:
        self._envs, self._steps = np.nonzero(is_used.T)
        first_steps = self._steps - rows.age[self._steps, self._envs]
        begins = np.append(True, (np.diff(self._envs) != 0) | (np.diff(first_steps) != 0))
        self._starts, self._of_row = np.flatnonzero(begins), np.cumsum(begins) - 1
        self.size = len(self._steps)
        self.freedom = self.size - len(self._starts)

    def of(self, values: np.ndarray, lag: int = 0) -> np.ndarray:
        return values[self._steps - lag, self._envs]

    def means(self, values: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        """Returns for each row the mean of its episode, over the entries where `counts` is set."""
        counts = np.ones((len(values), 1), bool) if counts is None else counts
        sums = np.add.reduceat(values * counts, self._starts)
        sizes = np.add.reduceat(counts, self._starts, dtype=int)
        return (sums / np.maximum(sizes, 1))[self._of_row]


def _unit(centred: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Scales columns to a length of 1. One that varies only by rounding becomes 0."""
    lengths = np.linalg.norm(centred, axis=0)
    floor = 1e-6 * np.linalg.norm(values, axis=0) + 1e-7 * np.sqrt(len(values))
    return centred * np.where(lengths > floor, 1 / lengths, 0)


def _levels(values: np.ndarray) -> np.ndarray:
    """Returns how many different values each column has."""
    return 1 + (np.diff(np.sort(values, axis=0), axis=0) != 0).sum(axis=0)


class Matcher:
    """Matches `[steps, envs, n]` observations with quantities, at lags up to `reach`."""

    def __init__(
        self, rows: Excerpt, observed: np.ndarray, quantities: Sequence[Quantity], reach: int
    ) -> None:
        self._quantities, self._lags = quantities, range(reach + 1)
        self._firsts = np.cumsum([0, *(len(each.parts) for each in quantities)])
        self._held = np.nan_to_num(np.dstack([each.values for each in quantities]))
        is_finite = np.isfinite(observed)
        # A number that is seldom finite stays unknown, and must not cost the others their rows.
        is_lost = is_finite[rows.is_sound].sum(axis=0) < 0.9 * rows.is_sound.sum()
        self._observed = np.where(is_finite & ~is_lost, observed, 0)
        # A last row may have the next episode's observation, and the newest has no next command.
        is_used = rows.is_sound & (rows.age >= reach) & (earlier(rows.age, -1) > rows.age)
        self._episodes = _FittedRows(rows, is_used & (is_finite | is_lost).all(axis=2))
        self._within: list[np.ndarray] = []

    def terms(self) -> list[dict[int, Match]]:
        """Returns the matches of each term that was found, by their places in the observation."""
        if self._episodes.size < MIN_ROWS:
            return []
        scores, is_whole_fit = self._scores()
        guesses = self._joined(self._segments(scores), scores)
        found = [term for guess in guesses if (term := self._confirmed(guess, is_whole_fit))]
        return [term for term in found if not _is_echo(term, found)]

    def _scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[lags, observed, held]` log-likelihoods, and which are of uncentred fits.

        Centring by episode removes an encoder's bias, but also a command. So a fit of the values
        as they are counts too, if it is exact.
        """
        episodes, scores, is_whole_fit = self._episodes, [], []
        seen = episodes.of(self._observed)
        within, whole = _unit(seen - episodes.means(seen), seen), _unit(seen - seen.mean(0), seen)
        # Any two signals that take only a few values may line up by chance.
        is_varied = _levels(seen) > 3
        is_command = np.repeat(
            [each.name.startswith(COMMAND) for each in self._quantities], np.diff(self._firsts)
        )
        for lag in self._lags:
            held = episodes.of(self._held, lag)
            self._within.append(_unit(held - episodes.means(held), held))
            missed = np.maximum(1 - np.square(within.T @ self._within[-1]), _EXACT)
            # Chance alone gives a score of a half. Weak evidence must not add up to a term.
            score = -episodes.freedom / 2 * np.log(missed) - 1
            is_exact = np.square(whole.T @ _unit(held - held.mean(axis=0), held)) > 1 - _EXACT
            is_exact &= is_varied[:, None]
            commands = held[:, is_command]
            squares = np.square(seen).sum(axis=0)[:, None] + np.square(commands).sum(axis=0)
            is_equal = squares - 2 * seen.T @ commands <= 1e-9 * squares
            is_exact[:, is_command] |= is_equal & (squares > 0)
            score[:, is_command] += is_equal
            scores.append(np.where(is_exact, -episodes.size / 2 * np.log(_EXACT), score))
            is_whole_fit.append(is_exact)
        return np.stack(scores), np.stack(is_whole_fit)

    def _segments(self, scores: np.ndarray) -> list[_Guess]:
        """Divides the observation into whole quantities, single numbers and gaps, at the best sum.

        Whole quantities carry their weak parts along. Gravity's z hardly moves, and the diagonal
        legs of a trot move alike, so neither can be placed alone.
        """
        size, count = scores.shape[1], len(self._quantities)
        order = _ORDER_COST * np.log1p(np.arange(count))
        lag_costs = _LAG_COST * np.arange(len(scores))[:, None]
        # The gain of each quantity that begins at each place, at its best lag.
        gains, lags = np.full((size, count), -np.inf), np.zeros((size, count), int)
        for index, (first, stop) in enumerate(itertools.pairwise(self._firsts)):
            if (places := size - (stop - first) + 1) > 0:
                parts = (scores[:, at : at + places, first + at] for at in range(stop - first))
                total = sum(parts) - lag_costs - order[index] - _TERM_COST
                gains[:places, index], lags[:places, index] = total.max(0), total.argmax(0)
        sizes = np.diff(self._firsts)
        owners = np.repeat(np.arange(count), sizes)
        singles = scores - lag_costs[..., None] - order[owners] - _SINGLE_COST
        best = np.zeros(size + sizes.max() + 1)
        choices: list[_Guess | None] = [None] * size
        for start in reversed(range(size)):
            totals = gains[start] + best[start + sizes]
            index = int(totals.argmax())
            lag, column = divmod(int(singles[:, start].argmax()), len(owners))
            owner = int(owners[column])
            single = _Guess(start, owner, [int(column - self._firsts[owner])], lag)
            best[start], choices[start] = max(
                (best[start + 1], None),
                (totals[index], _Guess(start, index, [*range(sizes[index])], lags[start, index])),
                (best[start + 1] + singles[lag, start, column], single),
                key=lambda each: each[0],
            )
        found, start = [], 0
        while start < size:
            guess = choices[start]
            found += [guess] if guess else []
            start += len(guess.parts) if guess else 1
        return found

    def _joined(self, guesses: list[_Guess], scores: np.ndarray) -> list[_Guess]:
        """Joins neighbours into terms, as for joints in an order of the task's own."""
        found: list[_Guess] = []
        for guess in guesses:
            own = scores[guess.lag, guess.start, slice(*self._firsts[guess.quantity :][:2])]
            # A single number that fits two joints equally well is not known.
            if len(guess.parts) == 1 and (own > own[guess.parts[0]] - 3).sum() > 1:
                continue
            last = found[-1] if found else None
            if (
                last
                and last.start + len(last.parts) == guess.start
                and (last.quantity, last.lag) == (guess.quantity, guess.lag)
                and set(last.parts).isdisjoint(guess.parts)
            ):
                last.parts.extend(guess.parts)
            else:
                found.append(guess)
        return found

    def _confirmed(self, guess: _Guess, is_whole_fit: np.ndarray) -> dict[int, Match]:
        """Fits a term, and returns those of its numbers that are the quantity plus noise."""
        episodes, quantity = self._episodes, self._quantities[guess.quantity]
        places = guess.start + np.arange(len(guess.parts))
        columns = self._firsts[guess.quantity] + guess.parts
        seen = episodes.of(self._observed[..., places])
        held = episodes.of(self._held[..., columns], guess.lag)
        is_free = ~_is_clipped(seen, held)
        count = np.maximum(is_free.sum(axis=0), 1)

        def mean(values: np.ndarray) -> np.ndarray:
            return (values * is_free).sum(axis=0) / count

        def centred(values: np.ndarray) -> np.ndarray:
            is_whole = is_whole_fit[guess.lag, places, columns]
            return is_free * (
                values - np.where(is_whole, mean(values), episodes.means(values, is_free))
            )

        x, y = centred(held), centred(seen)
        freedom = np.maximum(count - (episodes.size - episodes.freedom), count / 2)
        moves, varies = _unit(x, held).any(axis=0), _unit(y, seen).any(axis=0)
        motion = np.where(moves, mean(x * x), np.inf)
        scale = mean(x * y) / motion
        # The floor is the rounding of float32, which keeps exact fits from having no error at all.
        noise = mean(np.square(y - scale * x)) * count / freedom + 1e-12 * mean(seen * seen)
        error = np.where(moves & varies, np.sqrt(noise / motion / count), np.inf)
        pooled, is_pooled = _pooled(scale, error)
        is_strong = np.abs(scale) > _SURE * error
        is_equal = np.isclose(seen, held, 1e-4, 1e-9).all(axis=0)
        if pooled is None and quantity.name.startswith(COMMAND) and is_equal.all():
            pooled = 1.0
        if pooled is None:
            return {}
        scale = np.where(is_strong & ~is_pooled, scale, pooled)
        misses = y - scale * x
        noise = mean(misses * misses) * count / freedom
        signal = scale**2 * mean(x * x)
        offsets = episodes.means(seen - scale * held, is_free)
        offset = mean(offsets)
        chance = 9 * noise * (1 - episodes.freedom / episodes.size) * episodes.size / count
        bias = np.sqrt(np.maximum(mean(np.square(offsets - offset)) - chance, 0))
        is_valid = bias <= np.abs(scale) * (_MAX_BIAS if quantity.is_measured else 0.005)
        is_term = len(places) > 1 and (len(places) == len(quantity.parts) or is_pooled.mean() > 0.7)
        allowed = _TERM_MISS if is_term else _LONE_MISS
        if quantity.is_measured and len(places) == len(quantity.parts) > 2 and is_strong.all():
            allowed = _STALE_MISS if np.ptp(scale) < 0.25 * abs(pooled) else allowed
        is_valid &= self._patterned(misses, freedom) * noise <= allowed * signal + 1e-12
        # A flag may follow a quantity closely, but does not hold it.
        is_valid &= ~varies | (_levels(seen) > 3) | (noise <= _EXACT * signal)
        if quantity.name.startswith(INPUTS):
            is_valid &= noise < _LONE_MISS * signal + 1e-12
        elif not is_term:
            is_valid &= noise < signal + 1e-12
        # A part with no evidence of its own must look like the others: as noisy, or as exact.
        usual = np.median(noise[is_strong] if is_strong.any() else noise)
        is_alike = (noise <= 9 * usual + 1e-12) & (usual <= 9 * noise + 1e-12)
        is_centred = np.abs(offset) <= np.abs(scale) * 1e-3
        is_valid &= is_strong | np.where(varies, is_alike, ~moves & (is_centred | (usual < 1e-12)))
        if not (is_valid & (is_strong | is_equal)).any() and is_valid.mean() < 0.9:
            return {}
        ends = zip(seen.min(axis=0).tolist(), seen.max(axis=0).tolist(), strict=True)
        clips = [None if is_free[:, at].all() else end for at, end in enumerate(ends)]
        return {
            int(places[at]): Match(
                quantity,
                guess.parts[at],
                int(guess.lag),
                float(scale[at]),
                float(offset[at]),
                float(np.sqrt(noise[at])),
                clips[at],
            )
            for at in np.flatnonzero(is_valid).tolist()
        }

    def _patterned(self, misses: np.ndarray, freedom: np.ndarray) -> np.ndarray:
        """Returns the share of each column's variance that is surely not noise.

        Noise has no memory, and is related to no quantity at any lag.
        """
        unit = _unit(misses, misses)
        memory = (unit[1:] * unit[:-1]).sum(axis=0) - 4 / np.sqrt(freedom)
        related = np.max([np.square(unit.T @ each).max(axis=1) for each in self._within], axis=0)
        return np.maximum(np.maximum(memory, related - 30 / freedom), 0)


def _is_echo(term: dict[int, Match], terms: Sequence[dict[int, Match]]) -> bool:
    """Returns whether a term is a faint trace of a quantity that another holds at a larger scale.

    The rays of a height scan, for example, move a little with the joints.
    """
    own = term.values()
    name = next(iter(own)).quantity.name
    scales = [abs(e.scale) for other in terms for e in other.values() if e.quantity.name == name]
    return all(
        _ECHO * abs(each.scale) < max(scales)
        and abs(each.scale) * np.nanstd(each.quantity.values[..., each.part]) < each.noise
        for each in own
    )


def _is_clipped(seen: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Returns where a number stays at its highest or lowest value while the quantity moves on."""
    found = np.zeros(seen.shape, bool)
    for is_at_end in (seen == seen.max(axis=0), seen == seen.min(axis=0)):
        highest = np.where(is_at_end, held, -np.inf).max(axis=0)
        spread = highest - np.where(is_at_end, held, np.inf).min(axis=0)
        found |= is_at_end & (is_at_end.sum(axis=0) > 3) & (spread > 0.1 * held.std(axis=0) + 1e-6)
    return found & ((~found).sum(axis=0) >= MIN_ROWS)


def _pooled(scale: np.ndarray, error: np.ndarray) -> tuple[float | None, np.ndarray]:
    """Returns the scale that most of a term's numbers share, unless it may be 0, and which do."""
    is_known = np.isfinite(error)
    if not is_known.any():
        return None, is_known
    is_strong = np.abs(scale) > _SURE * error
    voters = np.sort(scale[is_strong if is_strong.any() else is_known])
    middle = voters[len(voters) // 2]
    is_pooled = is_known & (np.abs(scale - middle) <= 4 * error + 0.03 * abs(middle))
    weights = is_pooled / np.square(error)
    pooled = float(weights @ scale / weights.sum())
    is_sure = abs(pooled) * np.sqrt(weights.sum()) > _SURE or is_strong.any()
    return pooled if is_sure else None, is_pooled

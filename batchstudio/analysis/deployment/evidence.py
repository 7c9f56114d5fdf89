"""Asks training's rows whether they really speak against what a deployment does.

Training's meaning is a fit to noisy rows. It may take a small tilt for gravity where the task has
Euler angles, or follow a number only by chance. A mismatch must not rest on that.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.deployment import candidates, fitting
from batchstudio.analysis.deployment.fitting import Candidate, Fit
from batchstudio.analysis.deployment.laws import Law
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier

# Training's law must be better than the deployment's by this log-likelihood.
_DECISIVE = 10.0
# A law is only rough if what it misses has this correlation from one row to the next.
_PATTERNED = 0.3
_NEEDS_A_TRUE_LAW = fitting.FILTERED, fitting.NOISY, fitting.SLEWED, fitting.UNEXPLAINED


class _Regression(NamedTuple):
    scale: float
    offset: float
    centre: float
    noise: float
    memory: float
    rows: int


class Evidence:
    """Training's rows, with the policy's inputs in them as `[steps, envs, numbers]`."""

    def __init__(self, rows: Excerpt, seen: np.ndarray, action_names: Sequence[str]) -> None:
        self._rows, self._seen = rows, seen
        self._held = [*candidates.of_actions(rows, action_names), *candidates.of_state(rows)]

    def with_filter(self, law: Law) -> Law:
        """Returns a law with the low-pass filter that training has on its number, if it has one."""
        if law.noise < 0.01 * law.spread or law.lag >= 2:
            return law
        if (x := self._values(dataclasses.replace(law, lag=law.lag % 1))) is None:
            return law
        y = self._seen[..., law.index]
        rows = np.stack([x, earlier(y, 1), 1 + 0 * y, y], axis=2)[self._is_inner(2)]
        rows = rows[np.isfinite(rows).all(axis=1)]
        scale, last, offset = weights = np.linalg.lstsq(rows[:, :3], rows[:, 3])[0]
        noise = float(np.std(rows[:, 3] - rows[:, :3] @ weights))
        if not (len(rows) > 30 and noise < 0.3 * law.noise and 0.03 < last < 0.999):
            return law
        line = {"scale": scale / (1 - last), "offset": offset / (1 - last), "lag": law.lag % 1}
        return dataclasses.replace(law, **line, smoothing=last, noise=noise)

    def weighed(self, fits: Sequence[Fit]) -> list[Fit]:
        """Returns the fits, with those that training cannot contradict made harmless."""
        groups = collections.defaultdict[tuple[str, str], list[Fit]](list)
        for each in fits:
            if each.column and _identity(each.column) != _identity(each.law):
                groups[each.law.quantity, each.column.quantity].append(each)
        changed = {old: new for group in groups.values() for old, new in self._reread(group)}
        for each in fits:
            if (
                each.form in _NEEDS_A_TRUE_LAW
                and not each.law.smoothing
                and self._is_rough(each.law)
            ):
                changed[each] = each.unchecked()
        return [changed.get(each, each) for each in fits]

    def _reread(self, group: Sequence[Fit]) -> list[tuple[Fit, Fit]]:
        """Makes the deployment's quantity the law of some numbers, if it fits training as well."""
        pairs = [
            (self._regression(each.law, each.law), self._regression(each.law, each.column))
            for each in group
        ]
        if not group[0].law.quantity:
            # What is not known in training is another term only if it is surely not this one.
            unsure = zip(group, pairs, strict=True)
            return [
                (each, each.unchecked())
                for each, (_, other) in unsure
                if other is None or other.noise < 0.7 * each.law.spread or not each.law.spread
            ]
        known = [(own, other) for own, other in pairs if own and other]
        lead = sum(min(a.rows, b.rows) * math.log(b.noise / a.noise) for a, b in known)
        if len(known) < len(pairs) or lead > _DECISIVE:
            return []
        found = []
        for each, (_, other) in zip(group, known, strict=True):
            assert each.column is not None
            quantity, site, part, _, lag = each.column
            law = dataclasses.replace(each.law, quantity=quantity, site=site, part=part, lag=lag)
            if (quantity, part) != (each.law.quantity, each.law.part):
                line = {name: getattr(other, name) for name in ("scale", "offset", "centre")}
                error = each.law.scale_error * abs(other.scale / each.law.scale)
                law = dataclasses.replace(law, **line, scale_error=error)
            found.append((each, dataclasses.replace(each, law=law)))
        return found

    def _is_rough(self, law: Law) -> bool:
        own = self._regression(law, law)
        return own is not None and own.memory > _PATTERNED and own.noise > 1e-3 * law.spread

    def _values(self, held: Law | Candidate) -> np.ndarray | None:
        """Returns one number of a quantity as `[steps, envs]`, with NaN where it is not known."""
        named = (q for q in self._held if (q.name, q.site) == (held.quantity, held.site))
        usable = [q for q in named if held.part in q.parts and held.lag >= q.lag]
        if not usable:
            return None
        quantity = min(usable, key=lambda q: abs(held.lag % 1 - q.lag % 1))
        lag = math.floor(held.lag - quantity.lag + 0.5)
        values = earlier(quantity.values[..., quantity.parts.index(held.part)], lag)
        return np.where(self._is_inner(lag), values, np.nan)

    def _is_inner(self, lag: int) -> np.ndarray:
        """An episode's last row may have the next one's observation."""
        age = self._rows.age
        return self._rows.is_sound & (age >= lag) & (earlier(age, -1) > age)

    def _regression(self, law: Law, held: Law | Candidate | None) -> _Regression | None:
        """Regresses a number on a quantity. Each env's own mean is taken off."""
        if held is None or (x := self._values(held)) is None:
            return None
        pair = np.stack([x, self._seen[..., law.index]])
        is_used = np.isfinite(pair).all(axis=0)
        if is_used.sum() < 10:
            return None
        means = np.where(is_used, pair, 0).sum(axis=1) / np.maximum(is_used.sum(axis=0), 1)
        x, y = np.where(is_used, pair - means[:, None], 0)
        scale = float((x * y).sum() / max((x * x).sum(), 1e-30))
        misses, (centre, level) = y - scale * x, pair[:, is_used].mean(axis=1)
        power = (misses * misses).sum() + 1e-8 * (y * y).sum() + 1e-30
        memory, count = (misses[1:] * misses[:-1]).sum() / power, int(is_used.sum())
        noise = math.sqrt(power / count)
        return _Regression(scale, level - scale * centre, centre, noise, memory, count)


def _identity(held: Law | Candidate) -> tuple[str, str, int]:
    return held.quantity, held.part, math.floor(held.lag)

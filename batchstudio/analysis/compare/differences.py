"""The difference between two means over envs, with its confidence interval."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

CHANCE = 0.05


class Difference(NamedTuple):
    """The means in both histories, `b - a`, and the ends of that difference's 95% interval."""

    a: float
    b: float
    difference: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0


def of_means(a: np.ndarray, b: np.ndarray, paired: bool, tests: int = 1) -> Difference:
    """Returns Student's interval for pairs, or else Welch's.

    With several `tests`, it is widened so that the chance applies to all of them together.
    """
    samples = [b - a] if paired else [a, b]
    margin = math.inf
    if min(map(len, samples)) > 1:
        variances = np.array([each.var(ddof=1) / len(each) for each in samples])
        margin = math.sqrt(variances.sum())
        if margin:
            shares = variances / variances.sum()
            freedom = 1 / (shares**2 / [len(each) - 1 for each in samples]).sum()
            margin *= float(special.stdtrit(freedom, 1 - CHANCE / tests / 2))
    change = float(b.mean() - a.mean())
    return Difference(float(a.mean()), float(b.mean()), change, change - margin, change + margin)


def of_shares(a: np.ndarray, b: np.ndarray, paired: bool) -> Difference:
    """Takes a flag for each env. The intervals are Agresti and Min's, and Agresti and Caffo's.

    Both add two imagined envs, so that no failure in a few envs does not pass for certainty.
    """
    if paired:
        count = len(a) + 2
        worse, better = (np.count_nonzero(each) + 0.5 for each in (b & ~a, a & ~b))
        centre = (worse - better) / count
        variance = ((worse + better) / count - centre**2) / count
    else:
        counts = np.array([len(a), len(b)]) + 2
        shares = (np.array([a.sum(), b.sum()]) + 1) / counts
        centre, variance = shares[1] - shares[0], (shares * (1 - shares) / counts).sum()
    margin = special.ndtri(1 - CHANCE / 2) * math.sqrt(variance)
    change = float(b.mean() - a.mean())
    low, high = np.clip(
        [min(centre - margin, change), max(centre + margin, change)], -1, 1
    ).tolist()
    return Difference(float(a.mean()), float(b.mean()), change, low, high)

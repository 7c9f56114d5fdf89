"""Finds the randomised parameters that separate the failing envs from the rest.

This is a permutation test. Each parameter gets the rank-sum statistic of the failing envs. It is
significant if fewer than one in a hundred random groups of that size score as high on any
parameter at all. That allows for the number of parameters tested, for ties, and for parameters
that are correlated.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.model.models import Models
from batchstudio.history.schema import labels

_SHUFFLES = 499
_SIGNIFICANCE_LEVEL = 0.01


class Cause(NamedTuple):
    """A model parameter whose values differ significantly between the failing envs and the rest.

    Attributes:
        name: The parameter in words, such as `friction of foot_fl`.
        field: The `MjModel` field that it is in.
        where: Its index in that field.
        failing: Its mean in the failing envs.
        others: Its mean in the rest.
        chance: The p-value: how often a random group of envs differs as much, on any parameter.
    """

    name: str
    field: str
    where: tuple[int, ...]
    failing: float
    others: float
    chance: float

    def __str__(self) -> str:
        pair = self.failing, self.others
        # Use the fewest digits that show a difference between the two means.
        digits = next((n for n in range(2, 8) if len({f"{x:.{n}g}" for x in pair}) > 1), 8)
        return f"{self.name}: failing {self.failing:.{digits}g}, others {self.others:.{digits}g}"


class Study:
    """The model parameters that vary among some envs, prepared for the test.

    Attributes:
        places: The field and the index of each parameter.
        table: The parameters' values, as `[envs, parameters]`.
    """

    def __init__(self, models: Models, env_ids: np.ndarray, steps: np.ndarray) -> None:
        """Takes each env's model at its own one of `steps`."""
        self._model = models.nominal
        columns = []
        self.places: list[tuple[str, tuple[int, ...]]] = []
        for field, values in models.fields_of(env_ids, steps).items():
            for where in np.argwhere((values != values[0]).any(axis=0)).tolist():
                self.places.append((field, tuple(where)))
                columns.append(values[:, *where])
        if not columns:
            raise errors.Error("These envs all have the same model. Start with --randomize.")
        self.table = np.array(columns, float).T
        ranks = np.array([_ranks(column) for column in columns]).T
        deviation = np.maximum(ranks.std(axis=0), 1e-9)
        self._scores = np.ascontiguousarray((ranks - ranks.mean(axis=0)) / deviation, np.float32)

    def causes(self, failing: np.ndarray) -> list[Cause]:
        """Returns the significant parameters, best first, given the failing envs' positions."""
        fails = np.isin(np.arange(len(self.table)), failing)
        if fails.all() or not fails.any():
            return []
        # A group and its complement have the same statistic, so draw the smaller one.
        size = min(fails.sum(), (~fails).sum())
        random = np.random.default_rng(0)
        groups = (random.choice(len(fails), size, replace=False) for _ in range(_SHUFFLES))
        random_maxima = np.array([self._statistics(group).max() for group in groups])
        statistics = self._statistics(fails)
        chances = ((random_maxima[:, None] >= statistics * (1 - 1e-4)).sum(axis=0) + 1) / (
            _SHUFFLES + 1
        )
        return [
            Cause(
                labels.parameter(self._model, *self.places[index]),
                self.places[index][0],
                self.places[index][1],
                float(self.table[fails, index].mean()),
                float(self.table[~fails, index].mean()),
                float(chances[index]),
            )
            for index in np.argsort(-statistics, kind="stable").tolist()
            if chances[index] <= _SIGNIFICANCE_LEVEL
        ]

    def _statistics(self, group: np.ndarray) -> np.ndarray:
        """Returns, for each parameter, the absolute sum of a group's standardised ranks."""
        return np.abs(self._scores[group].sum(axis=0, dtype=float))


def steps_to_compare(
    env_ids: np.ndarray, newest: int, first_failures: Mapping[int, int]
) -> np.ndarray:
    """Returns the step at which each env's model counts: its first failure, or else the newest."""
    return np.array([first_failures.get(env, newest) for env in env_ids.tolist()])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns the rank of each value. Equal values get the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[which]

"""Which randomised parameters tell the failing envs from the rest.

Each parameter gets the rank-sum statistic of the failing envs. It stands out if fewer than one in
a hundred random groups of that size do as well on any parameter at all. That allows for how many
were tried, and for ties and for parameters that move together.
"""

from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.model.models import Models
from batchstudio.history.schema import labels

_SHUFFLES, _LEVEL = 499, 0.01


class Cause(NamedTuple):
    """One number of the model.

    Attributes:
        name: Such as `friction of foot_fl`.
        field: The `MjModel` field that it is in.
        where: Its index there.
        failing: Its mean in the failing envs.
        others: Its mean in the rest.
        chance: How often a random group of envs stands out as much, on any parameter.
    """

    name: str
    field: str
    where: tuple[int, ...]
    failing: float
    others: float
    chance: float

    def __str__(self) -> str:
        pair = self.failing, self.others
        digits = next((n for n in range(2, 8) if len({f"{x:.{n}g}" for x in pair}) > 1), 8)
        return f"{self.name}: failing {self.failing:.{digits}g}, others {self.others:.{digits}g}"


class Study:
    """The parameters that differ between some envs.

    Attributes:
        places: The field and index of each.
        table: Their values, as `[envs, parameters]`.
    """

    def __init__(self, models: Models, env_ids: np.ndarray) -> None:
        self._model, columns = models.nominal, []
        self.places: list[tuple[str, tuple[int, ...]]] = []
        for field, values in models.fields_of(env_ids).items():
            for where in np.argwhere((values != values[0]).any(axis=0)).tolist():
                self.places.append((field, tuple(where)))
                columns.append(values[:, *where])
        if not columns:
            raise errors.Error("These envs all have the same model. Start with --randomize.")
        self.table = np.array(columns, float).T
        ranks = np.array([_ranks(column) for column in columns]).T
        spread = np.maximum(ranks.std(axis=0), 1e-9)
        self._scores = np.ascontiguousarray((ranks - ranks.mean(axis=0)) / spread, np.float32)

    def causes(self, failing: np.ndarray) -> list[Cause]:
        """Takes the failing envs' positions."""
        fails = np.isin(np.arange(len(self.table)), failing)
        if fails.all() or not fails.any():
            return []
        size, random = min(fails.sum(), (~fails).sum()), np.random.default_rng(0)
        groups = (random.choice(len(fails), size, replace=False) for _ in range(_SHUFFLES))
        by_luck = np.array([self._strengths(group).max() for group in groups])
        strengths = self._strengths(fails)
        chances = ((by_luck[:, None] >= strengths * (1 - 1e-4)).sum(axis=0) + 1) / (_SHUFFLES + 1)
        return [
            Cause(
                labels.parameter(self._model, *self.places[index]),
                self.places[index][0],
                self.places[index][1],
                float(self.table[fails, index].mean()),
                float(self.table[~fails, index].mean()),
                float(chances[index]),
            )
            for index in np.argsort(-strengths, kind="stable").tolist()
            if chances[index] <= _LEVEL
        ]

    def _strengths(self, group: np.ndarray) -> np.ndarray:
        return np.abs(self._scores[group].sum(axis=0, dtype=float))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[which]

"""Finds the parameters that separate a group of envs, such as those that failed, from the rest.

A parameter is a randomised number of the model, a command, or a number of the starting state.

This is a permutation test. Each parameter gets the rank-sum statistic of the group. It is
significant if fewer than one in a hundred random groups of that size score as high on any
parameter at all. That allows for the number of parameters tested, for ties, and for parameters
that are correlated.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.model.models import Models
from batchstudio.history.region import Region
from batchstudio.history.schema import labels

_START = ("qpos", "qvel")
_SHUFFLES = 499
_SIGNIFICANCE_LEVEL = 0.01
# A larger group needs no more arithmetic to be seen to be large enough.
_ALWAYS_ENOUGH = 16


class Cause(NamedTuple):
    """A parameter whose values differ significantly between the failing envs and the rest.

    Attributes:
        name: The parameter in words, such as `friction of foot_fl`.
        field: The `MjModel` field that it is in, or its channel if it is not `in_model`.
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

    @property
    def in_model(self) -> bool:
        """Whether it is a number of the model, and not a command or a starting state."""
        return self.field not in _START and not _is_command(self.field)

    def means_text(self) -> tuple[str, str]:
        """Returns `failing` and `others` with the fewest digits that show a difference."""
        pair = self.failing, self.others
        digits = next((n for n in range(2, 8) if len({f"{x:.{n}g}" for x in pair}) > 1), 8)
        return f"{self.failing:.{digits}g}", f"{self.others:.{digits}g}"

    def __str__(self) -> str:
        failing, others = self.means_text()
        return errors.printable(f"{self.name}: failing {failing}, others {others}")


class Parameter(NamedTuple):
    """The first three members of a `Cause`, and each env's value. That is NaN where not known."""

    name: str
    field: str
    where: tuple[int, ...]
    values: np.ndarray


class Study:
    """The parameters that vary among some envs, prepared for the test."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = [each for each in parameters if _varies(each.values)]
        if not self.parameters:
            raise errors.Error(
                "No parameter of the model, command or starting state is known to differ between "
                "these envs. A simulation varies its models with --randomize."
            )
        scores = [_scores(each.values) for each in self.parameters]
        self._scores = np.ascontiguousarray(np.transpose(scores), np.float32)

    def causes(self, failing: np.ndarray) -> list[Cause]:
        """Returns the significant parameters, best first, given which envs are in the group."""
        # A group and its complement have the same statistic, so draw the smaller one.
        size = min(failing.sum(), (~failing).sum())
        if not size:
            return []
        random = np.random.default_rng(0)
        groups = (random.choice(len(failing), size, replace=False) for _ in range(_SHUFFLES))
        random_maxima = np.array([self._statistics(group).max() for group in groups])
        statistics = self._statistics(failing)
        as_high = (random_maxima[:, None] >= statistics * (1 - 1e-4)).sum(axis=0)
        chances = (as_high + 1) / (_SHUFFLES + 1)
        # Of a number and its size, only the better one is listed.
        found: dict[tuple[str, tuple[int, ...]], Cause] = {}
        for index in np.argsort(-statistics, kind="stable").tolist():
            if chances[index] <= _SIGNIFICANCE_LEVEL:
                name, field, where, values = self.parameters[index]
                own, others = (float(np.nanmean(values[each])) for each in (failing, ~failing))
                found.setdefault(
                    (field, where), Cause(name, field, where, own, others, float(chances[index]))
                )
        return list(found.values())

    def too_few(self, failing: np.ndarray) -> str:
        """Returns a sentence that says so if even a perfect cause could not be told from chance."""
        count, size = len(failing), int(min(failing.sum(), (~failing).sum()))
        # A parameter puts a given group at one of its two ends with this chance.
        chance = 2 / math.comb(count, min(size, _ALWAYS_ENOUGH))
        if not size or chance * len(self.parameters) <= _SIGNIFICANCE_LEVEL:
            return ""
        return (
            f"{failing.sum():,} of {count:,} envs are too few to tell a cause from chance. Use "
            "more envs, or a larger group."
        )

    def values_of(self, cause: Cause) -> np.ndarray:
        return next(each.values for each in self.parameters if each[:3] == cause[:3])

    def _statistics(self, group: np.ndarray) -> np.ndarray:
        """Returns, for each parameter, the absolute sum of a group's standardised ranks."""
        return np.abs(self._scores[group].sum(axis=0, dtype=float))


def envs_to_compare(whole: Region, group: np.ndarray | list[int]) -> Region:
    """Returns the envs of a group, given their ids, and those that stand for the rest of the batch.

    A clip's picked envs may be in the group, since they were not picked for their parameters.
    """
    members = np.flatnonzero(np.isin(whole.store.env_ids, group))
    return whole._replace(positions=np.union1d(whole.store.typical, members))


def steps_to_compare(region: Region, first_failures: Mapping[int, int]) -> np.ndarray:
    """Returns the step at which each env counts: its first failure, or else the newest."""
    return np.array([first_failures.get(env, region.steps[-1]) for env in region.envs.tolist()])


def of_models(models: Models, envs: np.ndarray, steps: np.ndarray) -> list[Parameter]:
    """Returns the numbers in which the envs' models differ, each env's at its own step."""
    return [
        Parameter(labels.parameter(models.nominal, field, where), field, where, values[:, *where])
        for field, values in models.fields_of(envs, steps).items()
        for where in map(tuple, np.argwhere((values != values[0]).any(axis=0)).tolist())
    ]


def of_rows(region: Region, steps: np.ndarray) -> list[Parameter]:
    """Returns each env's commands at its own step, and the state in which that episode began."""
    rows = region.at(steps)
    commands = {name: rows[name] for name in rows.dtype.names or () if _is_command(name)}
    found = _parameters(region, commands, "{}")
    # Only a source's first episodes have a row from before their first step. So that all envs are
    # alike, that row is used only if all have it.
    starts = steps - rows["episode_step"]
    is_known = starts + 1 >= region.steps.start
    first = region.at(np.clip(starts, region.steps.start, steps))
    if (first["episode_step"][is_known] != 0).any():
        is_known &= starts < steps
        first = region.at(np.clip(starts + 1, region.steps.start, steps))
    states = {name: np.where(is_known[:, None], first[name], np.nan) for name in _START}
    return found + _parameters(region, states, "{} at the start")


def _parameters(region: Region, arrays: Mapping[str, np.ndarray], form: str) -> list[Parameter]:
    """Returns each number of some channels, and also the size of each that has both signs."""
    found: dict[bytes, Parameter] = {}
    for channel, array in arrays.items():
        shape = array.shape[1:]
        names = region.store.origin.component_names(channel, shape)
        for name, where in zip(names, np.ndindex(shape), strict=True):
            text = form.format(f"{channel}[{name}]" if shape else channel)
            values = array[:, *where].astype(float)
            values[~np.isfinite(values)] = np.nan
            each = Parameter(text, channel, where, values)
            # A trainer may have the same command under two names.
            found.setdefault(values.tobytes(), each)
            if (values < 0).any() and (values > 0).any():
                size = each._replace(name=f"size of {text}", values=np.abs(values))
                found.setdefault(size.values.tobytes(), size)
    return list(found.values())


def _is_command(channel: str) -> bool:
    return channel == "command" or channel.startswith("commands/")


def _varies(values: np.ndarray) -> bool:
    known = values[np.isfinite(values)]
    return bool((known != known[:1]).any())


def _scores(values: np.ndarray) -> np.ndarray:
    """Returns the standardised ranks. Equal values share a rank, and an unknown value gets 0."""
    is_known = np.isfinite(values)
    _, which, counts = np.unique(values[is_known], return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2)[which]
    scores = np.zeros(len(values))
    scores[is_known] = ranks - ranks.mean()
    return scores / scores.std()

"""Finds the parameters that separate a group of envs, such as those that failed, from the rest.

A parameter is a randomised number of the model, a command, or a number of the starting state.

This is a permutation test. Each parameter gets the sum of the group's ranks, and the same with
weights that stress either end of its range. It is significant if fewer than one in a hundred random
groups of that size score as high on any parameter at all. That allows for the number of parameters
tested, for ties, and for parameters that are correlated.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis import numerics, randomised
from batchstudio.analysis.randomised import Parameter
from batchstudio.history.model.models import Models
from batchstudio.history.region import Region
from batchstudio.history.schema import channels

_START = ("qpos", "qvel")
_SHUFFLES = 999
# Parameters whose ranks correlate as much as this are copies, or else one follows from the other.
_COPIES, _LINKED = 0.97, 0.7
# A first row stands for the start if the envs differ by this many times the motion of a step.
_MIN_SPREAD = 5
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
        copies: The causes that are drawn together with it, and that `name` has too.
    """

    name: str
    field: str
    where: tuple[int, ...]
    failing: float
    others: float
    chance: float
    copies: "tuple[Cause, ...]" = ()

    @property
    def in_model(self) -> bool:
        """Whether it is a number of the model, and not a command or a starting state."""
        return self.field not in _START and not channels.is_command(self.field)

    def means_text(self) -> tuple[str, str]:
        """Returns `failing` and `others` with the fewest digits that show a difference."""
        pair = self.failing, self.others
        digits = next((n for n in range(2, 8) if len({f"{x:.{n}g}" for x in pair}) > 1), 8)
        return f"{self.failing:.{digits}g}", f"{self.others:.{digits}g}"

    def __str__(self) -> str:
        failing, others = self.means_text()
        return errors.printable(f"{self.name}: failing {failing}, others {others}")


class Study:
    """The parameters that vary among some envs, prepared for the test."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = [each for each in parameters if _varies(each)]
        if not self.parameters:
            raise errors.Error(
                "No parameter of the model, command or starting state is known to differ between "
                "these envs. A simulation varies its models with --randomize."
            )
        scores = [_scores(each.values) for each in self.parameters]
        # `[envs, 3, parameters]`
        self._scores = np.ascontiguousarray(np.transpose(scores), np.float32)

    def causes(self, failing: np.ndarray) -> list[Cause]:
        """Returns the significant parameters, best first, given which envs are in the group."""
        if failing.all() or not failing.any():
            return []
        random = np.random.default_rng(0)
        groups = np.vstack([failing, random.permuted(np.tile(failing, (_SHUFFLES, 1)), axis=1)])
        sums = np.tensordot(groups.astype(np.float32), self._scores, 1)
        # The ranks and the ends are two tests, which share the chance of a false alarm.
        tests = np.stack([np.abs(sums[:, 0]), sums[:, 1:].max(axis=1)], axis=1)
        own, random_maxima = tests[0], tests[1:].max(axis=2, keepdims=True)
        as_high = (random_maxima >= own * (1 - 1e-4)).sum(axis=0).min(axis=0)
        chances = 2 * (as_high + 1) / (_SHUFFLES + 1)
        order = np.argsort(-(own / random_maxima.mean(axis=0)).max(axis=0), kind="stable")
        left = order[chances[order] <= _SIGNIFICANCE_LEVEL]
        ranks, found = self._scores[:, 0], []

        def cause_of(index: int) -> Cause:
            name, field, where, values = self.parameters[index]
            own_mean, others = (float(np.nanmean(values[each])) for each in (failing, ~failing))
            return Cause(name, field, where, own_mean, others, float(chances[index]))

        while len(left):
            cause = cause_of(best := left[0])
            correlations = np.abs(ranks[:, best] @ ranks[:, left]) / len(ranks)
            if cause.in_model:
                together = left[correlations >= _COPIES]
                copies = tuple(each for each in map(cause_of, together[1:]) if each.in_model)
                name = randomised.name_of(self.parameters[each] for each in together)
                cause = cause._replace(name=name, copies=copies)
            found.append(cause)
            # Of a number and its size, only the better one is listed.
            is_same = [self.parameters[each][1:3] == cause[1:3] for each in left]
            left = left[(correlations < _LINKED) & ~np.array(is_same)]
        return found

    def too_few(self, failing: np.ndarray) -> str:
        """Returns a sentence that says so if even a perfect cause could not be told from chance."""
        count, size = len(failing), int(min(failing.sum(), (~failing).sum()))
        # A parameter puts a given group at one of its two ends with this chance.
        chance = 2 / math.comb(count, min(size, _ALWAYS_ENOUGH))
        if not size or 2 * chance * len(self.parameters) <= _SIGNIFICANCE_LEVEL:
            return ""
        return (
            f"{failing.sum():,} of {count:,} envs are too few to tell a cause from chance. Use "
            "more envs, or a larger group."
        )

    def values_of(self, cause: Cause) -> np.ndarray:
        own = [each for each in self.parameters if each[1:3] == cause[1:3]]
        return next((each for each in own if each.name == cause.name), own[0]).values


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
    return randomised.parameters(models, models.fields_of(envs, steps))


def of_rows(region: Region, steps: np.ndarray) -> list[Parameter]:
    """Returns each env's commands at its own step, and the state in which that episode began."""
    rows = region.at(steps)
    commands = {name: rows[name] for name in rows.dtype.names or () if channels.is_command(name)}
    found = _parameters(region, commands, "{}")
    return found + _parameters(region, _starts(region, steps, rows), "{} at the start")


def _starts(region: Region, steps: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the `qpos` and `qvel` with which the episodes of some rows began, or NaN."""
    if (
        channels.RESET_QPOS in region.store.layout.fields
        and np.isfinite(rows[channels.RESET_QPOS]).any()
    ):
        return {
            part: rows[name]
            for name, part in channels.AFTER_RESET.items()
            if name in (rows.dtype.names or ())
        }
    # Only a source's first episodes have a row from before their first step. So that all envs are
    # alike, that row is used only if all have it.
    starts = steps - rows["episode_step"]
    is_known = starts + 1 >= region.steps.start
    first = region.at(np.clip(starts, region.steps.start, steps))
    if not first["episode_step"][is_known].any():
        return {name: np.where(is_known[:, None], first[name], np.nan) for name in _START}
    # After a step, the velocities are effects, and so are the positions that hardly differ.
    first = region.at(np.clip(starts + 1, region.steps.start, steps))
    is_known &= (starts < steps) & np.isfinite(first["qvel"]).all(axis=1)
    if not is_known.any():
        return {}
    origin = region.store.origin
    model, speeds = origin.models.nominal, np.abs(first["qvel"][is_known]).max(axis=0)
    of_joint = np.maximum.reduceat(speeds, model.jnt_dofadr) if model.njnt else speeds
    motion = origin.dt * np.repeat(of_joint, np.diff([*model.jnt_qposadr, model.nq]))
    is_start = np.ptp(first["qpos"][is_known], axis=0) > _MIN_SPREAD * motion
    return {"qpos": np.where(is_known[:, None] & is_start, first["qpos"], np.nan)}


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


def _varies(parameter: Parameter) -> bool:
    # A state that should be 0 has the rounding errors of the numbers around it.
    return bool(randomised.varies(parameter.values, floor=parameter.field in _START))


def _scores(values: np.ndarray) -> np.ndarray:
    """Returns `[3, envs]`: the ranks, and scores that stress the highest and the lowest values.

    The last two find a cause behind only some of the failures. Each is standardised. Values that
    are equal but for rounding share a rank, and an unknown value gets 0.
    """
    is_known = np.isfinite(values)
    known = values[is_known].astype(float)
    levels = np.round(known / (randomised.ROUNDING * np.abs(known).max()))
    shares = numerics.ranks(levels)
    own = np.stack([shares, -np.log1p(-shares), -np.log(shares)])
    scores = np.zeros((3, len(values)))
    scores[:, is_known] = own - own.mean(axis=1, keepdims=True)
    return scores / scores.std(axis=1, keepdims=True)

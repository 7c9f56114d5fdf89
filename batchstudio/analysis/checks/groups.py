"""Says which reward terms and parameters set the worst envs apart.

Of a clip, only the sample counts as the batch. It is small, so neither check goes over a whole run.
"""

import math
from collections.abc import Iterator

import numpy as np

from batchstudio import errors
from batchstudio.analysis import causes
from batchstudio.analysis.checks.registry import (
    NOTE,
    Finding,
    check,
    counted,
    not_examined,
)
from batchstudio.history import measures
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region, positions_of
from batchstudio.history.schema import channels, signals

_MIN_ENVS = 8
_MIN_STEPS = 10
# Some envs are always the worst. They count only if they lack this share of a typical reward.
_MIN_SHORTFALL = 0.25
_MIN_TERM_SHARE = 0.25
# Harder commands and starts always fail more often. That counts only if it settles this share of
# the comparisons between a failing env and another.
_MIN_SEPARATION = 0.9
_MAX_CAUSES = 3


@check(title="Low reward", overlay="trail", order=80, clips="none")
def reward_term(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields the terms in which the worst tenth of the envs loses most, if `env` is among them."""
    means = _Means(Region.typical(history.store))
    rows, worst = means.rows, means.worst_tenth()
    examples = worst & _is_asked(rows, env)
    if not examples.any():
        return
    gaps = {n: means.of[n][~worst].mean() - means.of[n][worst].mean() for n in means.terms}
    total = sum(gap for gap in gaps.values() if gap > 0)
    for name in sorted(gaps, key=gaps.__getitem__, reverse=True):
        if gaps[name] <= _MIN_TERM_SHARE * total:
            return
        mean, share = means.of[name], gaps[name] / total
        example = int(rows.envs[np.where(examples, mean, np.inf).argmin()])
        own = rows._replace(positions=positions_of(rows.store, example))
        runs = ((steps, arrays[name].astype(float)) for steps, arrays in own.blocks(name))
        step = measures.reduced(runs, "min")["step"][0]
        count, low, others = int(worst.sum()), mean[worst].mean(), mean[~worst].mean()
        text = (
            f"In the {counted(count, 'env')} with the lowest reward, the term "
            f"{name.removeprefix(channels.REWARD_TERMS)} averages {low:.3g}, against {others:.3g} "
            f"in the others. That is {share:.0%} of what they lose. Look at what they do, and at "
            "that term's weight."
        )
        values = {"envs": count, "mean": low, "others": others, "share": share}
        yield Finding("reward_term", NOTE, text, example, step, name, None, values)


@check(title="What set them apart", overlay="trail", order=90, clips="none")
def cause(history: BaseHistory, env: int | None) -> list[Finding]:
    """Returns the parameters of the envs that failed, or else of the worst, if `env` is one."""
    rows = Region.of(history.store)
    if len(rows.positions) < _MIN_ENVS:
        text = f"To say what sets the worst envs apart takes {_MIN_ENVS} envs or more."
        return [not_examined(text, needed_envs=_MIN_ENVS)] if len(rows.positions) > 1 else []
    failures = {hit.env: hit.step for hit in history.failures(rows.steps)}
    rows = causes.envs_to_compare(rows, list(failures))
    failed, asked = np.isin(rows.envs, list(failures)), _is_asked(rows, env)
    steps = causes.steps_to_compare(rows, failures)
    of_models = causes.of_models(rows.store.origin.models, rows.envs, steps)
    if (failed & asked).any():
        parameters = [*of_models, *causes.of_rows(rows, steps)]
        if found := _causes(rows, parameters, failed, asked, steps, "that failed"):
            return found
    worst = _Means(rows).worst_tenth()
    if not (worst & asked).any():
        return []
    return _causes(rows, of_models, worst, asked, steps, "with the lowest reward")


def _is_asked(rows: Region, env: int | None) -> np.ndarray:
    return np.ones(len(rows.positions), bool) if env is None else rows.envs == env


class _Means:
    """Each env's mean of the reward and of its terms, over the rows in which they are finite."""

    def __init__(self, rows: Region) -> None:
        fields = rows.store.layout.fields
        self.terms = [
            n for n in fields if n.startswith(channels.REWARD_TERMS) and not fields[n].shape
        ]
        self._names = [*self.terms, *fields.keys() & {"reward"}]
        # A simulation's row 0 has no reward.
        self.rows = rows._replace(steps=rows.steps[1:])
        sums, sizes, counts = np.zeros((3, len(self._names), len(rows.positions)))
        for _, arrays in self.rows.blocks(*self._names) if self._names else ():
            values = np.stack(list(arrays.values()), dtype=float)
            finite = np.isfinite(values)
            sums += values.sum(axis=1, where=finite)
            sizes += np.abs(values).sum(axis=1, where=finite)
            counts += finite.sum(axis=1)
        self.of = dict(zip(self._names, sums / np.maximum(counts, 1), strict=True))
        self._sizes = dict(zip(self._names, sizes / np.maximum(counts, 1), strict=True))
        self._is_known = (counts >= _MIN_STEPS).all(axis=0)

    def worst_tenth(self) -> np.ndarray:
        """Returns which envs are the tenth with the lowest reward, if that is much lower."""
        known = np.flatnonzero(self._is_known)
        worst = np.zeros(len(self.rows.positions), bool)
        if not self._names or len(known) < _MIN_ENVS:
            return worst
        names = ["reward"] if "reward" in self.of else self.terms
        reward, size = (np.sum([each[n] for n in names], axis=0) for each in (self.of, self._sizes))
        lowest, others = np.split(known[np.argsort(reward[known])], [math.ceil(len(known) / 10)])
        shortfall = reward[others].mean() - reward[lowest].mean()
        worst[lowest] = shortfall > _MIN_SHORTFALL * size[others].mean()
        return worst


def _causes(
    rows: Region,
    parameters: list[causes.Parameter],
    group: np.ndarray,
    asked: np.ndarray,
    steps: np.ndarray,
    which: str,
) -> list[Finding]:
    try:
        study = causes.Study(parameters)
    except errors.Error:
        return []
    found = []
    for cause in study.causes(group):
        values = study.values_of(cause) * (1 if cause.failing > cause.others else -1)
        if not cause.in_model and _separation(values, group) < _MIN_SEPARATION:
            continue
        column = int(np.where(group & asked & np.isfinite(values), values, -np.inf).argmax())
        column = column if (group & asked)[column] else int((group & asked).argmax())
        channel, component = None, None
        if not cause.in_model:
            channel, shape = cause.field, rows.store.layout.fields[cause.field].shape
            index = int(np.ravel_multi_index(cause.where, shape)) if shape else 0
            component = signals.component(channel, shape, index, rows.store.origin.component_names)
        failing, others = cause.means_text()
        text = (
            f"In the {counted(int(group.sum()), 'env')} {which}, {cause.name} averages {failing}, "
            f"against {others} in the others. Of random groups, {cause.chance:.1%} or fewer differ "
            "as much. Test it with a branch, or narrow that range."
        )
        numbers = {"envs": group.sum(), "mean": cause.failing, "others": cause.others}
        place = rows.envs[column], steps[column], channel, component
        found.append(Finding("cause", NOTE, text, *place, numbers | {"chance": cause.chance}))
    return found[:_MAX_CAUSES]


def _separation(values: np.ndarray, group: np.ndarray) -> float:
    """Returns how often an env of the group has a higher value than an env outside it."""
    own, others = (values[each & np.isfinite(values)] for each in (group, ~group))
    return float(np.searchsorted(np.sort(others), own).sum() / max(len(own) * len(others), 1))

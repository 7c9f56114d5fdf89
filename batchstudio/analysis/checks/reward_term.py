"""Says in which terms of the reward the worst envs lose. Of a clip, only the sample counts."""

import math
from collections.abc import Iterator

import numpy as np

from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import NOTE, Finding, check
from batchstudio.analysis.wording import counted
from batchstudio.history import measures
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region, positions_of
from batchstudio.history.schema import channels

_MIN_ENVS = 8
_MIN_STEPS = 10
# Some envs are always the worst. They count only if they lack this share of a typical reward.
_MIN_SHORTFALL = 0.25
_MIN_TERM_SHARE = 0.25


@check(title="Low reward", overlay="trail", order=80, clips="none")
def reward_term(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields the terms in which the worst tenth of the envs loses most, if `env` is among them."""
    means = EnvMeans(Region.typical(history.store))
    rows, worst = means.rows, means.worst_tenth()
    examples = worst if env is None else worst & (rows.envs == env)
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
        topic = name.removeprefix(channels.REWARD_TERMS)
        values = {"envs": count, "mean": low, "others": others, "share": share}
        title, group = f"Each env's mean of the term {topic}", "those with the lowest reward"
        shown = evidence.against_others(title, rows.envs, mean, worst, group)
        place = example, step, name, None
        yield Finding("reward_term", NOTE, text, *place, values, topic=topic, evidence=[shown])


class EnvMeans:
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

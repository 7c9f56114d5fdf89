"""Says how two evaluations differ, and which of several checkpoints is the best."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.analysis import compare
from batchstudio.analysis.compare import Difference
from batchstudio.analysis.wording import filled
from batchstudio.evaluation import wording
from batchstudio.evaluation.report import Evaluation
from batchstudio.evaluation.trials import Outcomes
from batchstudio.evaluation.wording import Table, number

_Z = 1.96
# Each measure is a mean of one value for each env. Those are under this key of `episodes`.
_OF_ENVS = {
    "failure_rate": "failed",
    "success_rate": "succeeded",
    "mean_reward": "mean_reward",
    "mean_return": "return",
}
_WORDS = {
    "failure_rate": ("The share of envs that fail", ".1%"),
    "success_rate": ("The share of envs that succeed", ".1%"),
    "mean_reward": ("The reward in a step", ".3g"),
    "mean_return": ("The return", ".4g"),
}
_SAME_ENVS = "task", "backend", "seed", "num_envs", "seconds"

Episodes = Mapping[str, Any]


def episodes_of(outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Returns each env's values, for the measures that the task has."""
    values = outcomes.failed, outcomes.succeeded, outcomes.mean_reward, outcomes.total
    return {key: v for key, v in zip(_OF_ENVS.values(), values, strict=True) if v is not None}


def measures(episodes: Episodes) -> dict[str, Any]:
    """Returns each measure, and their 95% `intervals`: Wilson's for a share, or else Student's."""
    found, intervals = {}, {}
    for name, key in _OF_ENVS.items():
        if key not in episodes:
            continue
        values = np.asarray(episodes[key])
        mean, count = float(values.mean()), len(values)
        if values.dtype == bool:
            centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
            margin = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
            intervals[name] = max(min(centre - margin, mean), 0), min(max(centre + margin, mean), 1)
        else:
            intervals[name] = compare.difference_of_means(0 * values, values, paired=True)[3:]
        found[name] = mean
    return found | {"intervals": intervals}


def differences(a: Episodes, b: Episodes, paired: bool, tests: int = 1) -> dict[str, Difference]:
    found = {}
    for name, key in _OF_ENVS.items():
        if key in a and key in b:
            first, second = np.asarray(a[key]), np.asarray(b[key])
            if first.dtype == bool:
                found[name] = compare.difference_of_shares(first, second, paired)
            else:
                found[name] = compare.difference_of_means(first, second, paired, tests)
    return found


def ranked(tried: Mapping[str, Episodes]) -> dict[str, Any]:
    """Ranks checkpoints that ran with the same seeds, given the oldest first.

    The return decides, among those that do not clearly fail more or succeed less than another.
    Otherwise a policy that ends its episodes to escape a cost would win.
    """

    def is_worse(own: Episodes, other: Episodes) -> bool:
        found = differences(other, own, paired=True)
        fails, succeeds = found["failure_rate"], found.get("success_rate")
        return fails.low > 0 or (succeeds is not None and succeeds.high < 0)

    def score(name: str) -> tuple[float, float]:
        own = tried[name]
        beaten = sum(is_worse(own, other) for other in tried.values())
        return -beaten, float(
            np.mean(own["return"]) if "return" in own else -np.mean(own["failed"])
        )

    *_, second, best = sorted(tried, key=score)
    # The best of many is ahead partly by luck, so the interval allows for every rival.
    lead = differences(tried[second], tried[best], paired=True, tests=len(tried) - 1)
    earns_more = "mean_return" in lead and lead["mean_return"].low > 0
    return {
        "best": best,
        "runner_up": second,
        "is_beyond_chance": earns_more or is_worse(tried[second], tried[best]),
        "tried": [{"name": name, **measures(each)} for name, each in tried.items()],
    }


@dataclasses.dataclass(frozen=True)
class EvaluationComparison:
    """How a second evaluation differs from the first. Printing it gives a summary.

    Attributes:
        differences: Those of the failures, the successes, the reward and the return.
        is_paired: Whether both have the same envs, which takes fewer of them to show a difference.
    """

    a: Evaluation
    b: Evaluation
    differences: Mapping[str, Difference]
    is_paired: bool

    @classmethod
    def of(cls, a: Evaluation, b: Evaluation) -> "EvaluationComparison":
        is_paired = all(a[key] == b[key] for key in _SAME_ENVS)
        return cls(a, b, differences(a["episodes"], b["episodes"], is_paired), is_paired)

    def to_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"is_paired": self.is_paired}
        found |= {
            name: d._asdict() | {"is_clear": d.is_clear} for name, d in self.differences.items()
        }
        for key, columns in _COMPARED.items():
            if pairs := self._pairs(key):
                found[key] = {n: {c: [x[c], y[c]] for c in columns} for n, (x, y) in pairs.items()}
        if pairs := self._pairs("relies_on"):
            found["relies_on"] = pairs
        if "power" in self.a and "power" in self.b:
            found["power"] = [self.a["power"], self.b["power"]]
        return found | {"findings": {side: list(self._only_in(side)) for side in "ab"}}

    def __str__(self) -> str:
        lines = [
            f"{side}: {e['policy']} in {e['task']}" for side, e in (("A", self.a), ("B", self.b))
        ]
        if other := [key for key in _SAME_ENVS if self.a[key] != self.b[key]]:
            lines.append(f"They differ in {', '.join(other)}, so their envs are not paired.")
        for name, each in self.differences.items():
            lines.append(filled(compare.sentence(_WORDS[name][0], each, _WORDS[name][1])))
        if "power" in self.a and "power" in self.b:
            ends = (number(each["power"], "W") for each in (self.a, self.b))
            lines.append("The power goes from {} to {}.".format(*ends))
        parts = ["\n".join(lines), *map(str, self._tables())]
        for side in "ab":
            texts = (f"Only in {side.upper()}: {each['text']}" for each in self._only_in(side))
            parts += map(filled, texts)
        return errors.printable("\n\n".join(parts))

    def _pairs(self, key: str) -> dict[str, tuple[Any, Any]]:
        first, second = self.a.get(key, {}), self.b.get(key, {})
        return {name: (first[name], second[name]) for name in first if name in second}

    def _tables(self) -> Iterator[Table]:
        """Yields the tables that both have, with both values in each cell where they differ."""
        first, second = wording.tables(self.a), wording.tables(self.b)
        for key in (*_COMPARED, "relies_on"):
            if key in first and key in second:
                others = {row[0]: row for row in second[key].rows}
                rows = [
                    [
                        x if x == y else f"{x} -> {y}"
                        for x, y in zip(row, others[row[0]], strict=True)
                    ]
                    for row in first[key].rows
                    if row[0] in others
                ]
                yield Table(f"{first[key].title} (A -> B)", rows)

    def _only_in(self, side: str) -> Iterator[wording.Data]:
        own, other = (self.a, self.b) if side == "a" else (self.b, self.a)
        keys = {each["key"] for each in wording.alarms(other)}
        return (each for each in wording.alarms(own) if each["key"] not in keys)


_COMPARED = {
    "tracking": ("gain", "rmse"),
    "feet": ("duty", "clearance", "slip", "peak_force"),
    "limits": ("holds", "fails"),
}

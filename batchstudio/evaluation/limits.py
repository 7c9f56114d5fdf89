"""Finds the value of each condition at which a policy starts to fail."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from batchstudio.analysis.history import History
from batchstudio.evaluation import trials
from batchstudio.evaluation.conditions import OperatingCondition
from batchstudio.evaluation.driver import Driver, Trial
from batchstudio.evaluation.trials import Group, Outcomes
from batchstudio.history.schema.json_text import Json

FAILING_SHARE = 0.25
# Each refinement divides the gap between what holds and what fails into four.
_REFINEMENTS, _BETWEEN = 2, 3
# An env that goes on has failed if it loses this share of its advantage. A robot with a base is
# paid much for merely standing, so it must lose a share of its whole reward too.
_LOST_ADVANTAGE, _LOST_REWARD = 0.75, 0.5
_STANDARD_ERRORS, _MIN_ADVANTAGE = 4.0, 0.05
_RELIABLE, _MIN_GOOD = 0.9, 0.25


@dataclasses.dataclass(frozen=True)
class Standard:
    """Says which envs have failed. Many tasks end no episode when a robot collapses or lets go.

    Attributes:
        own: How the envs did under the task's own conditions. Each one's position is its seed.
        advantage: How much more a step pays there than with actions of 0, or None if not clearly.
        needs_success: Whether nearly all of them succeed, so that an env which does not has failed.
            The reward then does not count.
        has_base: Whether the robot walks or drives.
        beats_idling: Whether the policy does clearly better in any way than actions of 0.
    """

    own: Outcomes
    advantage: float | None
    needs_success: bool
    has_base: bool
    beats_idling: bool

    @classmethod
    def of(cls, own: Outcomes, whole: Outcomes, idle: Outcomes, has_base: bool) -> "Standard":
        """`own` and `idle` are of one trial's length, and `whole` is of the whole episode."""
        if whole.succeeded is not None and whole.succeeded.mean() >= _RELIABLE:
            return cls(whole, None, True, has_base, True)
        advantage = None
        if own.settled is not None and idle.settled is not None:
            gains = own.settled[: len(idle.length)] - idle.settled
            chance = _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
            if gains.mean() > max(chance, _MIN_ADVANTAGE * np.abs(own.settled).mean()):
                advantage = float(gains.mean())
        lasts_longer = idle.failed.mean() - own.failed.mean() >= FAILING_SHARE
        return cls(own, advantage, False, has_base, bool(advantage or lasts_longer))

    def is_failing_already(self, whole: Outcomes) -> bool:
        """Returns whether the policy fails under the task's own conditions, given its episodes."""
        is_good = ~whole.failed if whole.succeeded is None else whole.succeeded
        return bool(is_good.mean() < _MIN_GOOD or self.failed(self.own).mean() >= FAILING_SHARE)

    def failed(self, outcomes: Outcomes) -> np.ndarray:
        return self.ways(outcomes) != ""

    def ways(self, outcomes: Outcomes) -> np.ndarray:
        """Returns how each env has failed, or "", given one for each of the first seeds."""
        ways, own = np.full(len(outcomes.failed), "", object), self.own.settled
        if self.needs_success and outcomes.succeeded is not None:
            ways[~outcomes.succeeded] = "no success"
        if self.advantage and own is not None and outcomes.settled is not None:
            own = own[: len(ways)]
            least = np.maximum(
                self.has_base * _LOST_REWARD * np.abs(own), _LOST_ADVANTAGE * self.advantage
            )
            ways[own - outcomes.settled > least] = "reward lost"
        ways[outcomes.failed] = "episode ended"
        return ways

    def __str__(self) -> str:
        ways = ["the task ends its episode"] + ["it does not succeed"] * self.needs_success
        if self.advantage:
            loses = "loses half of its reward, and " * self.has_base
            ways.append(f"it {loses}comes to earn little more than actions of 0 do")
        return f"An env fails if {', or if '.join(ways)}."


def do_nothing(trial: Trial, envs: np.ndarray) -> None:
    trial.cues.action[:, envs] = 0


class Limit:
    """The search along one condition.

    Attributes:
        clip: An env that has failed at the mildest value that fails.
        way: How that env has failed.
    """

    def __init__(self, condition: OperatingCondition, standard: Standard) -> None:
        self.condition, self._standard = condition, standard
        self.clip: History | None = None
        self.way: str | None = None
        values = condition.rounded(condition.values)
        self._failed: dict[float, np.ndarray] = {}
        if condition.own is not None:
            (own,) = condition.rounded([condition.own])
            self._failed[own], values = standard.failed(standard.own), [own, *values]
        self._sign = 1 if values[-1] > values[0] else -1
        self.untried = [each for each in values if each not in self._failed]

    def add(self, value: float, group: Group) -> None:
        failed = self._failed[value] = self._standard.failed(group.outcomes)
        if failed.mean() >= FAILING_SHARE and (self.clip is None or value == self.ends[1]):
            # An env that the task has ended shows most, above all if it would have lasted.
            is_new = ~self._standard.own.failed[: len(failed)]
            seed = int(np.argmax(failed * (1 + group.outcomes.failed + 2 * is_new)))
            self.clip = group.clip(seed, {self.condition.key: value})
            self.way = self._standard.ways(group.outcomes)[seed]

    @property
    def _tried(self) -> list[float]:
        return sorted(self._failed, key=lambda value: self._sign * value)

    @property
    def ends(self) -> tuple[float | None, float | None]:
        """The mildest value that fails comes second, after the value that was tried before it."""
        holds = None
        for value in self._tried:
            if self._failed[value].mean() >= FAILING_SHARE:
                return holds, value
            holds = value
        return holds, None

    def refine(self) -> None:
        holds, fails = self.ends
        between = [] if holds is None or fails is None else np.linspace(holds, fails, _BETWEEN + 2)
        self.untried = [v for v in self.condition.rounded(between) if v not in self._failed]

    @property
    def has_failures(self) -> bool:
        return any(each.any() for each in self._failed.values())

    def to_json(self, can_fail: bool) -> dict[str, Json]:
        """If no env could have failed, no value is known to hold."""
        condition, (holds, fails) = self.condition, self.ends
        return {
            "holds": holds if can_fail else None,
            "fails": fails,
            "way": self.way,
            "clip": None,
            "trained": condition.trained,
            "label": condition.label,
            "unit": condition.unit,
            "values": self._tried,
            "failure_rates": [float(self._failed[value].mean()) for value in self._tried],
            "envs": [len(self._failed[value]) for value in self._tried],
        }


def search(
    driver: Driver, steps: int, conditions: Sequence[OperatingCondition], standard: Standard
) -> list[Limit]:
    """Tries each condition's values, and then twice more between what holds and what fails."""
    limits = [Limit(each, standard) for each in conditions]
    for title in ("Trying the conditions", *["Refining the limits"] * _REFINEMENTS):
        wanted = [(limit, value) for limit in limits for value in limit.untried]
        setups = [functools.partial(_impose, limit.condition, value) for limit, value in wanted]
        groups = trials.in_groups(driver, title, steps, setups)
        for (limit, value), group in zip(wanted, groups, strict=True):
            limit.add(value, group)
        for limit in limits:
            limit.refine()
    return limits


def _impose(condition: OperatingCondition, value: float, trial: Trial, envs: np.ndarray) -> None:
    condition.impose(trial, envs, value)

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
_RELIABLE = 0.9


@dataclasses.dataclass(frozen=True)
class Standard:
    """Says which envs have failed. Many tasks end no episode when a robot collapses or lets go.

    Attributes:
        own: How the envs did under the task's own conditions. Each one's position is its seed.
        advantage: How much more a step pays there than with actions of 0, or None if not clearly.
        needs_success: Whether nearly all of them succeed, so that an env which does not has failed.
        has_base: Whether the robot walks or drives.
    """

    own: Outcomes
    advantage: float | None
    needs_success: bool
    has_base: bool

    @classmethod
    def of(cls, own: Outcomes, idle: Outcomes, has_base: bool) -> "Standard":
        advantage = None
        if own.settled is not None and idle.settled is not None:
            gains = own.settled[: len(idle.length)] - idle.settled
            chance = _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
            if gains.mean() > max(chance, _MIN_ADVANTAGE * np.abs(own.settled).mean()):
                advantage = float(gains.mean())
        needs_success = own.succeeded is not None and bool(own.succeeded.mean() >= _RELIABLE)
        return cls(own, advantage, needs_success, has_base)

    def failed(self, outcomes: Outcomes) -> np.ndarray:
        """Returns whether each env has failed, given one for each of the first seeds."""
        failed, own = outcomes.failed.copy(), self.own.settled
        if self.needs_success and outcomes.succeeded is not None:
            failed |= ~outcomes.succeeded
        if self.advantage and own is not None and outcomes.settled is not None:
            own = own[: len(failed)]
            least = np.maximum(
                self.has_base * _LOST_REWARD * np.abs(own), _LOST_ADVANTAGE * self.advantage
            )
            failed |= own - outcomes.settled > least
        return failed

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
    """

    def __init__(self, condition: OperatingCondition, standard: Standard) -> None:
        self.condition, self._standard = condition, standard
        self.clip: History | None = None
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

    def to_json(self) -> dict[str, Json]:
        condition, (holds, fails) = self.condition, self.ends
        return {
            "holds": holds,
            "fails": fails,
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

"""One line of the benchmark, and the timing that goes into it."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

NOT_MEASURED = "not measured"
SAME = 1.25
"""The target for two timings that should be the same, which leaves room for noise."""


@dataclasses.dataclass(frozen=True)
class Figure:
    """A measurement and its baseline. The target applies to their ratio.

    Attributes:
        key: A stable name, for programs.
        what: What is divided by what, for people.
        value: The ratio's numerator, or None if it cannot be measured on this machine.
        beside: The baseline, which is the ratio's denominator.
        unit: The unit of both.
        at_least: The target for the ratio, if it should be high.
        at_most: The target for the ratio, if it should be low.
    """

    key: str
    what: str
    value: float | None
    beside: float | None
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.value is None or not self.beside else self.value / self.beside

    @property
    def met(self) -> bool | None:
        """Whether the target is met; None where there is no target or no measurement."""
        if self.ratio is None or (self.at_least is None and self.at_most is None):
            return None
        return (self.at_least or 0) <= self.ratio <= (self.at_most or np.inf)

    def as_json(self) -> dict[str, Any]:
        entry = dataclasses.asdict(self) | {"ratio": self.ratio, "met": self.met}
        if self.ratio is None:
            entry |= dict.fromkeys(("value", "beside", "ratio"), NOT_MEASURED)
        return entry


def median_seconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    return paired_medians(all_seconds(calls, rounds))


def paired_medians(rounds: np.ndarray) -> list[float]:
    """Returns a median for each column of `[rounds, columns]` measurements.

    The last column gets its plain median. Each other column gets that times its median ratio to the
    last column within a round. A machine's speed drifts between rounds, and the ratio cancels that
    drift.
    """
    return (np.median(rounds / rounds[:, -1:], axis=0) * np.median(rounds[:, -1])).tolist()


def all_seconds(calls: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    """Returns the `[rounds, calls]` seconds that each call takes, after one round to warm up.

    The calls take turns, so that a busy period of the machine affects them equally.
    """
    seconds = np.zeros((rounds + 1, len(calls)))
    for turn in range(rounds + 1):
        for index in np.roll(np.arange(len(calls)), turn).tolist():
            began = time.perf_counter()
            calls[index]()
            seconds[turn, index] = time.perf_counter() - began
    return seconds[1:]

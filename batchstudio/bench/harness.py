"""What every section is made of: the workload, a way to time it, and the resulting figure."""

import dataclasses
import functools
import json
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mujoco import mjx

from batchstudio.api.simulation import Simulation
from batchstudio.history.model.models import Models
from batchstudio.history.ring import jax_devices
from batchstudio.history.ring.jax_arrays import JaxArrays
from batchstudio.history.ring.ring_store import RingStore

HUMANOID = pathlib.Path(mjx.__file__).parent / "test_data" / "humanoid" / "humanoid.xml"
RATE = "env-steps/s"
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
        interval: The ratio's 95% confidence interval, where noise may be as large as the cost.
    """

    key: str
    what: str
    value: float | None
    beside: float | None
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    interval: tuple[float, float] | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.value is None or not self.beside else self.value / self.beside

    @property
    def met(self) -> bool | None:
        """Whether the target is met; None where there is no target or no measurement."""
        if self.ratio is None or (self.at_least is None and self.at_most is None):
            return None
        return bool((self.at_least or 0) <= self.ratio <= (self.at_most or np.inf))

    def as_json(self) -> dict[str, Any]:
        entry = dataclasses.asdict(self) | {"ratio": self.ratio, "met": self.met}
        if self.ratio is None:
            entry |= dict.fromkeys(("value", "beside", "ratio"), "not measured")
        return entry


@dataclasses.dataclass
class Workload:
    """The user's options, and the simulation made from them when a section first needs it.

    `pythons` has the Python of each trainer, by the option that has given it, such as `--mjlab`.
    """

    options: dict[str, Any]
    pythons: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def sim(self) -> Simulation:
        return self.with_options()

    def with_options(self, **changes: Any) -> Simulation:
        """Returns a new simulation with some options changed."""
        return Simulation(**self.options | changes)

    def tiled(self, rows: int, envs: int) -> RingStore | None:
        """Returns a ring of the given size, filled by repeating the simulation's rows.

        No step has to be compiled for such a ring. It returns None if the ring would not fit.
        """
        store = self.sim.batch.store
        if 3 * rows * envs * store.layout.row_bytes > jax_devices.free_bytes():
            return None
        self.sim.step(max(store.capacity - len(store.steps), 0))
        slots, ids = np.arange(rows) % store.capacity, np.arange(envs)
        blocks = {k: block[slots][:, ids % len(store.env_ids)] for k, block in store.blocks.items()}
        models = Models(lambda: store.origin.models.nominal, dict, ids)
        ring = RingStore(
            dataclasses.replace(store.origin, models=models), store.layout, JaxArrays(blocks), ids
        )
        ring.steps = range(rows)
        return ring


def step(sim: Simulation, count: int) -> None:
    """Takes the steps, and waits for them."""
    sim.step(count)
    sim.wait()


def step_from_reset(sim: Simulation, count: int) -> None:
    """Takes the same steps at each call. A step costs more once the robots lie on the floor."""
    sim.batch.reset()
    step(sim, count)


def steps_in(seconds: float, sim: Simulation, trial_steps: int, rounds: int) -> float:
    """Returns how many steps fit in `seconds`, judging by some rounds of `trial_steps`."""
    (trial_seconds,) = median_seconds([lambda: step(sim, trial_steps)], rounds)
    return trial_steps * seconds / trial_seconds


def median_seconds(calls: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    return paired_medians(all_seconds(calls, rounds))


def paired_medians(rounds: np.ndarray) -> np.ndarray:
    """Returns a median for each column of `[rounds, columns]` measurements.

    The last column gets its plain median. Each other column gets that times its median ratio to the
    last column within a round. A machine's speed drifts between rounds, and the ratio cancels that
    drift.
    """
    return np.median(rounds / rounds[:, -1:], axis=0) * np.median(rounds[:, -1])


def ratio_interval(above: np.ndarray, below: np.ndarray) -> tuple[float, float]:
    """Returns a 95% confidence interval for the ratio of two sums, by resampling their pairs."""
    drawn = np.random.default_rng(0).integers(len(above), size=(10_000, len(above)))
    low, high = np.percentile(above[drawn].sum(axis=1) / below[drawn].sum(axis=1), [2.5, 97.5])
    return float(low), float(high)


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


def program(function: Callable[..., None], *arguments: str | int) -> str:
    """Returns a Python program that imports a function and calls it."""
    return f"import {function.__module__} as module; module.{function.__name__}(*{arguments!r})"


def in_new_process(code: str, environment: Mapping[str, str] | None = None) -> Any:
    """Runs a Python program, and returns the JSON in the last line that it prints."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The process that was to be measured failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])

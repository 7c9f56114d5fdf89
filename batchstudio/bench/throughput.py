"""Measures the throughput of stepping with the ring, against a bare scan."""

import contextlib
import math

import jax

from batchstudio import errors
from batchstudio.api.simulation import Simulation
from batchstudio.bench.bare import BareScan
from batchstudio.bench.figure import Figure, median_seconds
from batchstudio.bench.subject import Subject

_RUN_SECONDS = 0.25
_MIN_STEPS = 10
_ROUNDS = 30


def measure(subject: Subject) -> list[Figure]:
    """Measures the task's backend, and Warp too if none was chosen and the task runs on it."""
    backend = subject.sim.batch.store.origin.backend
    platform = "cpu" if jax.default_backend() == "cpu" else "gpu"
    found = {platform if backend == "mjx" else backend: rates(subject.sim)}
    if "backend" not in subject.options and "warp" not in found:
        with contextlib.suppress(errors.Error):
            found["warp"] = rates(subject.with_options(backend="warp"))
    return [
        Figure(
            f"throughput_{key}",
            f"throughput of {where}: with the ring / a bare scan",
            *found.get(key, (None, None)),
            "env-steps/s",
            at_least=target,
        )
        for key, where, target in (
            ("cpu", "MJX on a CPU", 0.97),
            ("gpu", "MJX on a GPU", 0.99),
            ("warp", "Warp", 0.97),
        )
    ]


def rates(sim: Simulation) -> tuple[float, float]:
    """Returns the env-steps per second of a simulation, and of its task in a bare scan."""

    def ours(count: int) -> None:
        sim.step(count)
        sim.wait()

    (trial_seconds,) = median_seconds([lambda: ours(_MIN_STEPS)], 3)
    count = math.ceil(_MIN_STEPS * max(_RUN_SECONDS / trial_seconds, 1))
    bare = BareScan(sim.batch.task, sim.history.num_envs, count)
    with_ring, without = median_seconds([lambda: ours(count), bare.run], _ROUNDS)
    return count * sim.history.num_envs / with_ring, count * sim.history.num_envs / without

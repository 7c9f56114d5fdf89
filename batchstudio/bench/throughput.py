"""Stepping with the ring, beside a bare scan."""

import math

import jax

from batchstudio.api import Simulation
from batchstudio.bench.bare import BareScan
from batchstudio.bench.figure import Figure, median_seconds

_RUN_SECONDS = 0.25
_ROUNDS = 30


def measure(sim: Simulation) -> list[Figure]:
    def ours(count: int) -> None:
        sim.step(count)
        sim.wait()

    (ten_steps,) = median_seconds([lambda: ours(10)], 3)
    count = math.ceil(10 * _RUN_SECONDS / ten_steps)
    bare = BareScan(sim._task, sim.history.num_envs, count)
    seconds = median_seconds([lambda: ours(count), bare.run], _ROUNDS)
    rates = [count * sim.history.num_envs / each for each in seconds]

    here = "CPU" if jax.default_backend() == "cpu" else "GPU"
    return [
        Figure(
            f"throughput_{device.lower()}",
            f"throughput on a {device}: with the ring / a bare scan",
            rates[0] if device == here else None,
            rates[1] if device == here else None,
            "env-steps/s",
            at_least=target,
        )
        for device, target in (("CPU", 0.97), ("GPU", 0.99))
    ]

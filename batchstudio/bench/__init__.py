"""Measures what batchstudio costs, each time beside what it is compared with, in one run."""

import importlib.metadata
import platform
import sys
from typing import Any

import jax
import psutil

from batchstudio import api
from batchstudio.bench import fetching, footprint, startup, throughput
from batchstudio.bench.figure import Figure


def run(options: dict[str, Any]) -> tuple[dict[str, Any], list[Figure]]:
    """Returns a description of the run, and its figures. `options` are a `Simulation`'s."""
    # First, while this process has not yet taken the accelerator's memory.
    _say("the time to the first frame")
    launches = startup.measure(options)
    sim = api.Simulation(**options)
    figures: list[Figure] = []
    for what, section in (
        ("throughput", throughput),
        ("fetching", fetching),
        ("memory", footprint),
    ):
        _say(what)
        figures += section.measure(sim)
    origin = sim._batch.store.origin
    setup = {
        "task": origin.task,
        "backend": origin.backend,
        "num_envs": sim.history.num_envs,
        "rows": sim._batch.store.capacity,
        "device": jax.devices()[0].device_kind,
        "cores": psutil.cpu_count(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("jax", "mujoco")},
    }
    return setup, figures + launches


def _say(what: str) -> None:
    print(f"Measuring {what}.", file=sys.stderr, flush=True)

"""Measures what batchstudio costs. Each figure is compared with a baseline from the same run."""

import importlib.metadata
import platform
import sys
from collections.abc import Sequence
from typing import Any

from batchstudio.base import validation
from batchstudio.base.machine import usable_cores
from batchstudio.bench.figure import Figure

# Each section's module. Those that start other processes come first, before this one takes the
# accelerator's memory.
_SECTIONS = {
    "startup": "startup",
    "lite": "frame_rate",
    "mjlab": "mjlab",
    "log": "log",
    "restarts": "restarts",
    "throughput": "throughput",
    "mujoco": "c_mujoco",
    "pacing": "pacing",
    "fetching": "fetching",
    "memory": "footprint",
    "contacts": "contacts",
    "derived": "derived",
    "checkpoints": "checkpoints",
    "panels": "panels",
    "overlays": "overlays",
    "recording": "recording",
    "rollouts": "rollouts",
    "shards": "shards",
    "searching": "searching",
    "training": "training",
}


def run(
    options: dict[str, Any], only: Sequence[str] | None, mjlab_python: str | None = None
) -> tuple[dict[str, Any], list[Figure]]:
    """Returns a description of the run, and its figures. `options` are a `Simulation`'s."""
    wanted = validation.names_among("section", only or _SECTIONS, _SECTIONS)
    # These are loaded only now, so that a mistyped section is refused at once.
    import jax

    from batchstudio.bench.subject import Subject

    sections = {name: importlib.import_module(f"{__name__}.{_SECTIONS[name]}") for name in wanted}
    subject = Subject(options, mjlab_python)
    figures = []
    for name in _SECTIONS:
        if name in wanted:
            print(f"Measuring {name}.", file=sys.stderr, flush=True)
            figures += sections[name].measure(subject)
    store = subject.sim.batch.store
    setup = {
        "task": store.origin.task,
        "backend": store.origin.backend,
        "num_envs": len(store.env_ids),
        "rows": store.capacity,
        "device": jax.local_devices()[0].device_kind,
        "cores": usable_cores(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("jax", "mujoco")},
    }
    return setup, figures

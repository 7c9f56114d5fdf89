"""Measures what batchstudio costs. Each figure is compared with a baseline from the same run."""

import importlib.metadata
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from batchstudio.base import machine, validation

if TYPE_CHECKING:
    from batchstudio.bench.harness import Figure

# The module that has each section's function, `measure_<section>`. Those that start other
# processes come first, before this one takes the accelerator's memory.
_SECTIONS = {
    "startup": "startup",
    "lite": "window",
    "mjlab": "training",
    "mjlab_more": "training",
    "isaac_lab": "training",
    "sb3": "training",
    "log": "training",
    "restarts": "throughput",
    "throughput": "throughput",
    "mujoco": "throughput",
    "pacing": "window",
    "fetching": "ring",
    "memory": "ring",
    "contacts": "ring",
    "derived": "ring",
    "checkpoints": "startup",
    "panels": "window",
    "overlays": "window",
    "recording": "recordings",
    "rollouts": "recordings",
    "shards": "recordings",
    "searching": "ring",
    "explain": "explaining",
    "training": "training",
}


def run(
    options: dict[str, Any],
    only: Sequence[str] | None,
    pythons: Mapping[str, str],
    on_figure: Callable[["Figure"], None],
) -> dict[str, Any]:
    """Hands on each figure as soon as it is measured, and returns a description of the run.

    `options` are a `Simulation`'s, and `pythons` are `Workload`'s.
    """
    wanted = validation.names_among("section", only or _SECTIONS, _SECTIONS)
    # These are loaded only now, so that a mistyped section is refused at once.
    import jax

    from batchstudio.bench.harness import Workload

    modules = {name: importlib.import_module(f"{__name__}.{_SECTIONS[name]}") for name in wanted}
    workload = Workload(options, pythons)
    for name in _SECTIONS:
        if name in wanted:
            print(f"Measuring {name}.", file=sys.stderr, flush=True)
            for figure in getattr(modules[name], f"measure_{name}")(workload):
                on_figure(figure)
    store = workload.sim.batch.store
    return {
        "task": store.origin.task,
        "backend": store.origin.backend,
        "num_envs": len(store.env_ids),
        "rows": store.capacity,
        "device": jax.local_devices()[0].device_kind,
        "cores": machine.usable_cores(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("jax", "mujoco")},
    }

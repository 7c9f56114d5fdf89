"""A flight recorder and debugger for batched MuJoCo.

Each public name is loaded on first use, so importing the package loads neither JAX nor MuJoCo.
"""

import importlib
from typing import TYPE_CHECKING, Any

from batchstudio.base import machine

if TYPE_CHECKING:
    from batchstudio import overlays
    from batchstudio.analysis.compare.comparison import compare
    from batchstudio.analysis.cross_check.comparison import cross_check
    from batchstudio.api.branching import branch
    from batchstudio.api.rendering import render
    from batchstudio.api.runs import Run
    from batchstudio.api.simulation import Simulation
    from batchstudio.api.sources import from_arrays, from_states, open
    from batchstudio.api.window import plugins, view
    from batchstudio.errors import Error
    from batchstudio.history.episodes import Episode
    from batchstudio.history.frame import Frame
    from batchstudio.history.history import History, Hit
    from batchstudio.probe.probe import Probe
    from batchstudio.probe.trainers.watch import watch
    from batchstudio.probe.workarounds import apply_workarounds
    from batchstudio.steppers.env import Recurrent
    from batchstudio.steppers.launchers import Launcher

__all__ = [
    "Episode",
    "Error",
    "Frame",
    "History",
    "Hit",
    "Launcher",
    "Probe",
    "Recurrent",
    "Run",
    "Simulation",
    "apply_workarounds",
    "branch",
    "compare",
    "cross_check",
    "from_arrays",
    "from_states",
    "open",
    "overlays",
    "plugins",
    "render",
    "view",
    "watch",
]

_NAMES_BY_MODULE = {
    "api.branching": ("branch",),
    "api.rendering": ("render",),
    "api.runs": ("Run",),
    "api.simulation": ("Simulation",),
    "probe.workarounds": ("apply_workarounds",),
    "api.sources": ("from_arrays", "from_states", "open"),
    "api.window": ("plugins", "view"),
    "errors": ("Error",),
    "analysis.cross_check.comparison": ("cross_check",),
    "history.frame": ("Frame",),
    "history.history": ("History", "Hit"),
    "history.episodes": ("Episode",),
    "probe.probe": ("Probe",),
    "probe.trainers.watch": ("watch",),
    "steppers.env": ("Recurrent",),
    "analysis.compare.comparison": ("compare",),
    "steppers.launchers": ("Launcher",),
}


# The names that `batchstudio-probe` lacks the dependencies for.
_FULL_ONLY = (
    "Launcher",
    "Recurrent",
    "Simulation",
    "branch",
    "compare",
    "plugins",
    "render",
    "view",
)


def __getattr__(name: str) -> Any:
    if name == "overlays":
        return importlib.import_module(f"{__name__}.overlays")
    if name in _FULL_ONLY and machine.has_only_probe():
        return lambda *_, **__: machine.require_full_install(f"batchstudio.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

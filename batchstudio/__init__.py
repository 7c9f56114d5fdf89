"""A flight recorder and debugger for batched MuJoCo.

Each public name is loaded on first use, so importing the package loads neither JAX nor MuJoCo.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchstudio import overlays
    from batchstudio.api import Simulation, apply_workarounds, plugins, view
    from batchstudio.errors import Error
    from batchstudio.history.frame import Frame
    from batchstudio.history.history import Episode, History
    from batchstudio.steppers.launchers import Launcher

__all__ = [
    "Episode",
    "Error",
    "Frame",
    "History",
    "Launcher",
    "Simulation",
    "apply_workarounds",
    "overlays",
    "plugins",
    "view",
]

_HOMES = {
    "Episode": "history.history",
    "Error": "errors",
    "Frame": "history.frame",
    "History": "history.history",
    "Launcher": "steppers.launchers",
    "Simulation": "api",
    "apply_workarounds": "api",
    "plugins": "api",
    "view": "api",
}


def __getattr__(name: str) -> Any:
    if name == "overlays":
        return importlib.import_module(f"{__name__}.overlays")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

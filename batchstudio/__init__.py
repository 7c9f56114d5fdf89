"""A flight recorder and debugger for batched MuJoCo.

Each public name is loaded on first use, so importing the package loads neither JAX nor MuJoCo.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from batchstudio.base import machine

# These two blocks are the only list of the public names. Editors read them as imports, and
# `_public_names` reads them as text. `name as name` marks a name as public for type checkers.
if TYPE_CHECKING:
    from batchstudio import overlays as overlays
    from batchstudio.analysis.checks.registry import Finding as Finding
    from batchstudio.analysis.checks.registry import check as check
    from batchstudio.analysis.cross_check import cross_check as cross_check
    from batchstudio.analysis.history import History as History
    from batchstudio.api.comparing import compare as compare
    from batchstudio.api.probe import Probe as Probe
    from batchstudio.api.runs import Run as Run
    from batchstudio.api.sources import from_arrays as from_arrays
    from batchstudio.api.sources import from_states as from_states
    from batchstudio.api.sources import open as open
    from batchstudio.api.watching import watch as watch
    from batchstudio.errors import Error as Error
    from batchstudio.evaluation.report import Evaluation as Evaluation
    from batchstudio.history.base_history import Frame as Frame
    from batchstudio.history.base_history import Hit as Hit
    from batchstudio.history.episodes import Episode as Episode
    from batchstudio.probe.settings import EnvDescription as EnvDescription
    from batchstudio.trainers.adapter import Adapter as Adapter
    from batchstudio.trainers.workarounds import apply_workarounds as apply_workarounds

# `batchstudio-probe` lacks the dependencies for these.
if TYPE_CHECKING:
    from batchstudio.api.branching import branch as branch
    from batchstudio.api.evaluating import evaluate as evaluate
    from batchstudio.api.rendering import render as render
    from batchstudio.api.simulation import Simulation as Simulation
    from batchstudio.api.window import plugins as plugins
    from batchstudio.api.window import view as view
    from batchstudio.base.env import Recurrent as Recurrent
    from batchstudio.steppers.launchers import Launcher as Launcher


@functools.cache
def _public_names() -> dict[str, tuple[str, bool]]:
    """Returns each public name's module, and whether the name needs the full install."""
    import ast
    import pathlib

    statements = ast.parse(pathlib.Path(__file__).read_bytes()).body
    light, full = (each for each in statements if isinstance(each, ast.If))
    return {
        line.names[0].name: (str(line.module), block is full)
        for block in (light, full)
        for line in block.body
        if isinstance(line, ast.ImportFrom)
    }


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name not in _public_names():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, needs_full_install = _public_names()[name]
    if needs_full_install and machine.has_only_probe():
        return lambda *_, **__: machine.require_full_install(f"batchstudio.{name}")
    if module == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(importlib.import_module(module), name)


def __dir__() -> list[str]:
    return sorted(_public_names())

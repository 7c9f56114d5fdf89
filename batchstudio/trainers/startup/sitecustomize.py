"""Python runs this as each process of a `batchstudio run` starts.

It imports nothing of ours until a trainer is imported. Any Python that the command starts runs it,
so it needs only the standard library, and no recent syntax.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType

# The function of `automatic` that patches each module.
_PATCHES = {
    "mjlab.envs.manager_based_rl_env": "patch_mjlab",
    "mujoco_playground._src.wrapper_torch": "patch_playground",
    "brax.training.agents.ppo.train": "patch_brax",
    "brax.training.agents.sac.train": "patch_brax",
}


def _patch(module: ModuleType, function: str) -> None:
    try:
        from batchstudio.api import watching

        getattr(watching, function)(module)
    except ImportError as error:
        text = (
            f"{sys.executable} cannot load the probe ({error}). Install or upgrade "
            "batchstudio-probe in that environment."
        )
        print(f"batchstudio: {text} Training goes on.", file=sys.stderr)
        try:
            with open(json.loads(os.environ["BATCHSTUDIO_RUN"])["report_file"], "a") as file:
                file.write(json.dumps(text) + "\n")
        except OSError:
            pass


class _Finder:
    """Finds the trainers' modules as Python would, and patches each one once it has run."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None", target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name not in _PATCHES or "BATCHSTUDIO_RUN" not in os.environ:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch(module, _PATCHES[name])

        spec.loader.exec_module = execute_and_patch
        return spec


def _run_hidden_sitecustomize() -> None:
    """Runs the module of the same name that this one hides, if there is one."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder)
_run_hidden_sitecustomize()

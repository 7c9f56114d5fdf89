"""Python runs this as each process of a `batchstudio run` starts.

It imports nothing of ours until a trainer is imported. Any Python that the command starts runs it,
so it needs only the standard library, and no recent syntax.
"""

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType

_LAUNCH = json.loads(os.environ.get("BATCHSTUDIO_RUN", "{}"))
_IS_DEPLOYMENT = bool(_LAUNCH.get("journals"))

# These modules do not import MuJoCo, and the probe does. A script may set `MUJOCO_GL` after it has
# imported them, so each is patched only once an env of its class has been made.
_VECTOR_ADAPTERS = "batchstudio.trainers.gymnasium"
_VECTOR_ENVS = {
    "gymnasium.vector.async_vector_env": "AsyncVectorEnv",
    "gymnasium.vector.sync_vector_env": "SyncVectorEnv",
    "stable_baselines3.common.vec_env.dummy_vec_env": "DummyVecEnv",
    "stable_baselines3.common.vec_env.subproc_vec_env": "SubprocVecEnv",
}


def _adapter_modules() -> "dict[str, str]":
    """Returns the module of each adapter, by the module of its trainer.

    It is "" where only the Python of `run` has the adapter.
    """
    found = dict.fromkeys(_LAUNCH.get("modules", ()), "")
    if _LAUNCH and sys.version_info >= (3, 11):
        from importlib import metadata

        group = "batchstudio.deployments" if _IS_DEPLOYMENT else "batchstudio.trainers"
        points = metadata.entry_points(group=group)
        found.update((point.name, point.value.partition(":")[0].strip()) for point in points)
    return found


def _patch(module: ModuleType) -> None:
    try:
        if _IS_DEPLOYMENT:
            from batchstudio.trainers.deployment.script import patch
        else:
            from batchstudio.api.watching import patch
    except Exception as error:
        text = (
            f"{sys.executable} cannot load the probe ({error}). Install or upgrade "
            "batchstudio-probe in that environment."
        )
        path, inode = _LAUNCH["report_file"]
        with contextlib.suppress(OSError):
            if os.stat(path).st_ino == inode:
                with open(path, "a") as file:
                    file.write(json.dumps(["error" if _LAUNCH["job"] else "env", text]) + "\n")
        # A command that was started to be taken over must not train.
        if _LAUNCH["job"]:
            os._exit(2)
        if not _IS_DEPLOYMENT:
            print(f"batchstudio: {text} Training goes on.", file=sys.stderr)
    else:
        patch(module)


def _patch_after_first_env(module: ModuleType, env_class: type) -> None:
    initialise = env_class.__init__
    unpatched = [module]

    @functools.wraps(initialise)
    def initialise_and_patch(env: object, *arguments: object, **options: object) -> None:
        initialise(env, *arguments, **options)
        if unpatched:
            _patch(unpatched.pop())

    env_class.__init__ = initialise_and_patch


class _Finder:
    """Finds the trainers' modules as Python would, and patches each one once it has run.

    If it is the adapter's own module that imports the trainer, the patch waits for that one too.
    """

    def __init__(self) -> None:
        self._adapters = _adapter_modules()
        self._names = {*self._adapters, *self._adapters.values()}
        self._running: set[str] = set()
        self._unpatched: list[ModuleType] = []

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name not in self._names or "BATCHSTUDIO_RUN" not in os.environ:
            return None
        # A package that was installed as editable may have a finder of its own.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            self._running.add(module.__name__)
            try:
                execute(module)
            finally:
                self._running.discard(module.__name__)
            # A zip file has one loader for all of its modules.
            if module.__name__ == name and name in self._adapters:
                self._unpatched.append(module)
            ready = [m for m in self._unpatched if self._adapters[m.__name__] not in self._running]
            self._unpatched = [each for each in self._unpatched if each not in ready]
            for each in ready:
                self._patch_in_time(each)

        spec.loader.exec_module = execute_and_patch
        return spec

    def _patch_in_time(self, module: ModuleType) -> None:
        env_class = getattr(module, _VECTOR_ENVS.get(module.__name__, ""), None)
        if env_class and self._adapters[module.__name__] == _VECTOR_ADAPTERS:
            _patch_after_first_env(module, env_class)
        else:
            _patch(module)


def _run_hidden_sitecustomize() -> None:
    """Runs the module of the same name that this one hides, if there is one."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_hidden_sitecustomize()

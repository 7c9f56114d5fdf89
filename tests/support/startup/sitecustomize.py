"""Makes the suite's processes quicker. `conftest.py` has Python run this as each one starts."""

import gc
import importlib.machinery
import os
import sys


def _freeze_what_is_imported(_mjx):
    """Spares the garbage collector from visiting a million lasting objects again and again."""
    gc.freeze()


def _build_kernels_quickly(config):
    """Warp takes five times as long to build its CPU kernels if it optimises them."""
    # A GPU is tested with the kernels that users get.
    if not os.path.exists("/dev/nvidiactl"):
        config.optimization_level = 0
        config.cpu_compiler_flags = ""


_AFTER_IMPORT = {"mujoco.mjx": _freeze_what_is_imported, "warp.config": _build_kernels_quickly}


class _AfterImport:
    """Calls a function once a module is imported, so that no process imports one needlessly."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _AFTER_IMPORT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module):
            execute(module)
            _AFTER_IMPORT[name](module)

        spec.loader.exec_module = execute_and_call
        return spec


sys.meta_path.insert(0, _AfterImport)
# Importing and tracing make many objects and little garbage. The default is 700.
gc.set_threshold(50_000)
if os.environ.get("BATCHSTUDIO_TEST_WITHOUT_WARP"):
    # Python then acts as if it were not installed.
    sys.modules["warp"] = None

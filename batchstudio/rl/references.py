"""Finds the user's function from `module:name` or `file.py:name`."""

import importlib
import importlib.util
import pathlib
import sys
from types import ModuleType
from typing import Any

from batchstudio import errors


def is_reference(text: str) -> bool:
    module, _, name = text.rpartition(":")
    return bool(module) and name.isidentifier()


def load(reference: str, *kinds: type) -> Any:
    """Imports a module or runs a file, and returns the callable, or one of `kinds`, that it has."""
    source, _, name = reference.rpartition(":")
    try:
        module = _run_file(source) if source.endswith(".py") else _import(source)
    except errors.Error:
        raise
    except Exception as error:
        raise errors.Error(f"Cannot import {source}: {errors.describe(error)}") from error
    found = getattr(module, name, None)
    if not callable(found) and not isinstance(found, kinds):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise errors.unknown(f"function in {source}:", name, own)
    return found


def _import(name: str) -> ModuleType:
    # `python -m batchstudio` finds modules in the working folder, so `batchstudio` must too.
    _add_to_sys_path(pathlib.Path.cwd())
    return importlib.import_module(name)


def _run_file(source: str) -> ModuleType:
    """Runs a file as a module. It runs only once, even if the task and the policy both name it."""
    path = pathlib.Path(source).expanduser().resolve()
    if not path.is_file():
        raise errors.Error(f"The file {source} does not exist. Check the path.")
    # The module is named by its path, so that a file called `random.py` replaces no library.
    name = f"batchstudio_file:{path}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        _add_to_sys_path(path.parent)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_sys_path(folder: pathlib.Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

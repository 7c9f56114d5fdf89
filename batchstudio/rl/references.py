"""Finds the user's function from `module:name` or `file.py:name`."""

import importlib
import importlib.util
import pathlib
import sys
from types import ModuleType
from typing import Any

from batchstudio import errors
from batchstudio.base import validation


def is_reference(text: str) -> bool:
    module, _, name = text.rpartition(":")
    return bool(module) and name.isidentifier()


def names_module(text: object) -> bool:
    """Returns whether a value is a reference of the form `module:name`, and not a file's."""
    return isinstance(text, str) and is_reference(text) and not _source(text).endswith(".py")


def check(reference: str) -> None:
    """Raises `Error` if a reference's file or package is missing. It runs none of their code."""
    source = _source(reference)
    if source.endswith(".py"):
        validation.check_file("The file", pathlib.Path(source).expanduser())
        return
    _search_working_folder()
    package = source.partition(".")[0]
    if package and package not in sys.modules and importlib.util.find_spec(package) is None:
        raise errors.Error(
            f"Cannot import {source}: No module named {package!r}. Install it, or give its file as "
            "file.py:name."
        )


def load(reference: str, *kinds: type) -> Any:
    """Imports a module or runs a file, and returns the callable, or one of `kinds`, that it has."""
    check(reference)
    source, _, name = reference.rpartition(":")
    try:
        module = _run_file(source) if source.endswith(".py") else importlib.import_module(source)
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


def _source(reference: str) -> str:
    return reference.rpartition(":")[0]


def _search_working_folder() -> None:
    # `python -m batchstudio` finds modules in the working folder, so `batchstudio` must too.
    _add_to_sys_path(pathlib.Path.cwd())


def _run_file(source: str) -> ModuleType:
    """Runs a file as a module. It runs only once, even if the task and the policy both name it."""
    path = pathlib.Path(source).expanduser().resolve()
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

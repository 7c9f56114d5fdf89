"""Loads the user's Studio plugins, and has Studio reload them when their files are saved."""

import contextlib
import os
import pathlib
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from mujoco.studio import hot_reload, messages, plugin

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.overlays import registry
from batchstudio.viewer import plugin_guard


def load(given: str | Iterable[Any]) -> list[plugin.Plugin]:
    """Returns the plugin instances.

    Args:
        given: Plugin instances, plugin classes and paths of files. A single string is one path,
            or several with commas between them.
    """
    if isinstance(given, str):
        given = (
            [given] if os.path.isfile(given) else [p.strip() for p in given.split(",") if p.strip()]
        )
    plugins, files = [], set()
    for each in given:
        if not isinstance(each, str | os.PathLike):
            with _reporting_errors(repr(each)):
                plugins.append(each() if isinstance(each, type) else each)
        elif (path := pathlib.Path(each).expanduser().absolute()) not in files:
            files.add(path)
            plugins += _from_file(path)
    try:
        plugin.split_plugins(plugins)
    except TypeError as error:
        raise errors.Error(str(error)) from error
    return plugins


def may_have_scene(plugins: Iterable[plugin.Plugin]) -> bool:
    """Returns whether one of the user's plugins handles model loading, and may supply a scene."""
    return plugin_guard.handles(list(plugins), messages.LoadModelEvent)


def reloaded(wanted: str, plugins: list[plugin.Plugin]) -> str:
    """Returns the value of `--hot-reload`, with `all` and `plugins` expanded into names.

    Only the user's plugins are named, so that Studio does not reload batchstudio's own.
    """
    user_names = [type(each).__name__ for each in plugins]
    names = validation.names_among(
        "value of --hot-reload:", wanted, ["all", "plugins", "model", *user_names]
    )
    groups = {"all": ["model", *user_names], "plugins": user_names}
    return ",".join(each for name in names for each in groups.get(name, [name]))


@contextlib.contextmanager
def reloading(what: str) -> Iterator[None]:
    """Enables Studio's hot reload of `what` inside the `with` block."""
    hot_reload.enable(what)
    try:
        yield
    finally:
        hot_reload.enable("")


def _from_file(path: pathlib.Path) -> list[plugin.Plugin]:
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise errors.Error(f"The plugin file {path} {cause}. Check the path.")
    if path.suffix != ".py" or "." in path.stem:
        raise errors.Error(f"The plugin file {path} must be named NAME.py, with no other dot.")
    before = dict(registry.USERS)
    with _reporting_errors(str(path)):
        try:
            return plugin.load_plugins([path])
        except ValueError as error:
            # A file may register overlays and define no plugin.
            if before == registry.USERS or "defines no" not in str(error):
                raise
            return []


@contextlib.contextmanager
def _reporting_errors(name: str) -> Iterator[None]:
    """Turns any exception into an `errors.Error` that names the plugin and the line in its file."""
    try:
        yield
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == name]
        place = f", line {lines[-1]}" if lines else ""
        raise errors.Error(
            f"Cannot load the plugin {name}{place}: {errors.describe(error)}"
        ) from error

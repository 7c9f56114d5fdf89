"""Loads the user's Studio plugins, and keeps an exception in one from closing the window."""

import contextlib
import logging
import os
import pathlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mujoco.studio import (
    hot_reload,
    messages,
    plugin,
    plugin_registry,
    sim_history,
    step_control,
    ux,
)

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.overlays import registry
from batchstudio.viewer import studio_internals
from batchstudio.viewer.events import NoticeEvent

_LOG = logging.getLogger("batchstudio")
_FIRST_PRIORITY = messages.Priority.CRITICAL * 10
_IMGUI_FRAME_EVENTS = messages.UpdateEvent, messages.BuildGuiEvent, messages.HostGuiEvent

_Handler = Callable[[messages.Message], bool | None]


def load(given: str | Iterable[Any]) -> list[plugin.Plugin]:
    """Returns the plugin instances.

    Args:
        given: Plugin instances, plugin classes and paths of files. A single string is one path,
            or several with commas between them.
    """
    if isinstance(given, str):
        paths = [given] if os.path.isfile(given) else map(str.strip, given.split(","))
        given = [path for path in paths if path]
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
    return handles(list(plugins), messages.LoadModelEvent)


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


def is_users(owner: Any) -> bool:
    """Returns whether a plugin is the user's, and not one of ours or Studio's."""
    return type(owner).__module__.partition(".")[0] not in ("batchstudio", "mujoco", "builtins")


def handles(plugins: list[Any], *kinds: type) -> bool:
    """Returns whether a user's plugin has a handler for one of those messages."""
    handled = [studio_internals.handled_messages(each) for each in plugins if is_users(each)]
    return any(kind in own for own in handled for kind in kinds)


class _Guard:
    """Wraps a registry's handlers, and again whenever a hot reload rebuilds them."""

    def __init__(
        self, registry: plugin_registry.PluginRegistry, notify: Callable[[NoticeEvent], None]
    ) -> None:
        self._notify = notify
        self._reported: set[tuple[type, str]] = set()
        self._studio_wrappers: dict[str, Callable[..., Any]] = {}
        self._rebuild = studio_internals.replace_rebuild(registry, self._rebuild_guarded)
        registry.rebuild_handlers()

    def _rebuild_guarded(self, **wrappers: Callable[..., Any]) -> None:
        """Rebuilds the registry's handlers, with a guard around each of the user's.

        After a hot reload, Studio passes its own wrappers for the plugins that it has replaced.
        Those go inside ours.
        """
        self._studio_wrappers = wrappers = wrappers or self._studio_wrappers

        def wrap(owner: Any, handler: _Handler) -> _Handler:
            inner = wrappers["wrap"](owner, handler) if wrappers else handler
            return self._handler(owner, inner, handler.__name__) if is_users(owner) else inner

        def wrap_callback(owner: Any, build: Callable[[], None], name: str) -> Callable[[], None]:
            inner = wrappers["wrap_callback"](owner, build, name) if wrappers else build
            return self._panel(owner, inner, name) if is_users(owner) else inner

        self._rebuild(wrap=wrap, wrap_callback=wrap_callback)

    def _handler(self, owner: Any, handler: _Handler, name: str) -> _Handler:
        def guarded(message: messages.Message) -> bool | None:
            try:
                return handler(message)
            except plugin_registry.HandledPluginError:
                raise
            except Exception as error:
                if isinstance(message, _IMGUI_FRAME_EVENTS):
                    ux.unwind_imgui_frame()
                self._report(owner, name, error)

        return guarded

    def _panel(self, owner: Any, build: Callable[[], None], name: str) -> Callable[[], None]:
        def guarded() -> None:
            # A panel that has failed stays empty, since each failure skips the panels after it.
            if (type(owner), name) in self._reported:
                return
            try:
                build()
            except plugin_registry.HandledPluginError:
                raise
            except Exception as error:
                self._report(owner, name, error)
                raise plugin_registry.HandledPluginError from error

        return guarded

    def _report(self, owner: Any, name: str, error: Exception) -> None:
        if (type(owner), name) not in self._reported:
            self._reported.add((type(owner), name))
            who = f"{type(owner).__qualname__}.{name}"
            # The first entry of the traceback is the guard's own.
            plugin_traceback = error.__traceback__ and error.__traceback__.tb_next
            lines = traceback.format_exception(type(error), error, plugin_traceback)
            trace = "".join(lines).rstrip()
            _LOG.error("%s failed. Its repeats are not shown.\n%s", who, trace)
            self._notify(NoticeEvent(f"{who} failed. See the console."))


class ViewerGuard(plugin.ViewerPlugin):
    """Guards the viewer thread. It dispatches the first event again, so that is guarded too."""

    _guard: _Guard | None = None

    @messages.handler(priority=_FIRST_PRIORITY)
    def _on_init(self, event: plugin.ViewerInitEvent) -> bool:
        if self._guard is not None:
            return False
        self._guard = _Guard(event.viewer.plugins, event.viewer.dispatch)
        event.viewer.dispatch(event)
        return True


class SimGuard(plugin.SimPlugin):
    """Guards the sim thread, and removes the two Studio plugins that ours replace."""

    _guard: _Guard | None = None

    @messages.handler(priority=_FIRST_PRIORITY)
    def _on_init(self, event: plugin.SimInitEvent) -> bool:
        if self._guard is not None:
            return False
        registry = studio_internals.sim_registry(event.handle)
        replaced = step_control.StepControl, sim_history.SimHistory
        registry.plugins = [each for each in registry.plugins if not isinstance(each, replaced)]
        self._guard = _Guard(registry, event.handle.send_to_viewer)
        event.handle.dispatch(event)
        return True

"""Keeps an exception in a user's plugin from closing the window and losing the history."""

import logging
import traceback
from collections.abc import Callable
from typing import Any

from mujoco.studio import messages, plugin, plugin_registry, sim_history, step_control, ux

from batchstudio.viewer import studio_internals
from batchstudio.viewer.events import NoticeEvent

_LOG = logging.getLogger("batchstudio")
_FIRST_PRIORITY = messages.Priority.CRITICAL * 10
_IMGUI_FRAME_EVENTS = messages.UpdateEvent, messages.BuildGuiEvent, messages.HostGuiEvent

_Handler = Callable[[messages.Message], bool | None]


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

"""Keeps an exception in a user's plugin from closing the window, and the history with it."""

import logging
import traceback
from collections.abc import Callable
from typing import Any

from mujoco.studio import messages, plugin, plugin_registry, sim_history, step_control, ux

from batchstudio.viewer.events import NoticeEvent

_LOG = logging.getLogger("batchstudio")
_FIRST = messages.Priority.CRITICAL * 10
_IN_A_FRAME = messages.UpdateEvent, messages.BuildGuiEvent, messages.HostGuiEvent


def is_users(owner: Any) -> bool:
    return type(owner).__module__.partition(".")[0] not in ("batchstudio", "mujoco", "builtins")


def handles(plugins: list[Any], *kinds: type) -> bool:
    """Returns whether a user's plugin has a handler for one of those messages."""
    handlers = [plugin_registry._discover_handlers(each) for each in plugins if is_users(each)]
    return any(info.message_type in kinds for own in handlers for info, _ in own)


class _Guard:
    """Wraps a registry's handlers, and again whenever a hot reload rebuilds them."""

    def __init__(self, registry: Any, tell: Callable[[NoticeEvent], None]) -> None:
        self._tell = tell
        self._told: set[tuple[type, str]] = set()
        self._rebuild = registry.rebuild_handlers
        self._studios: dict[str, Any] = {}
        registry.rebuild_handlers = self._rebuild_guarded
        registry.rebuild_handlers()

    def _rebuild_guarded(self, **studios: Any) -> None:
        """Studio's own wrappers, which it gives the plugins that it has swapped, go inside ours."""
        self._studios = studios = studios or self._studios

        def wrap(owner: Any, handler: Any) -> Any:
            inner = studios["wrap"](owner, handler) if studios else handler
            return self._handler(owner, inner, handler.__name__) if is_users(owner) else inner

        def wrap_callback(owner: Any, build: Any, name: str) -> Any:
            inner = studios["wrap_callback"](owner, build, name) if studios else build
            return self._panel(owner, inner, name) if is_users(owner) else inner

        self._rebuild(wrap=wrap, wrap_callback=wrap_callback)

    def _handler(self, owner: Any, handler: Callable[[Any], Any], name: str) -> Any:
        def guarded(message: Any) -> Any:
            try:
                return handler(message)
            except plugin_registry.HandledPluginError:
                raise
            except Exception as error:
                if isinstance(message, _IN_A_FRAME):
                    ux.unwind_imgui_frame()
                self._report(owner, name, error)

        return guarded

    def _panel(self, owner: Any, build: Callable[[], None], name: str) -> Callable[[], None]:
        def guarded() -> None:
            # One that has failed is left empty, since each failure costs the panels after it.
            if (type(owner), name) in self._told:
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
        if (type(owner), name) not in self._told:
            self._told.add((type(owner), name))
            who = f"{type(owner).__qualname__}.{name}"
            theirs = error.__traceback__ and error.__traceback__.tb_next
            trace = "".join(traceback.format_exception(type(error), error, theirs)).rstrip()
            _LOG.error("%s failed. Its repeats are not shown.\n%s", who, trace)
            self._tell(NoticeEvent(f"{who} failed. See the console."))


class ViewerGuard(plugin.ViewerPlugin):
    """Guards the viewer thread. It sends the first event round again, so that is guarded too."""

    _guard: _Guard | None = None

    @messages.handler(priority=_FIRST)
    def _on_init(self, event: plugin.ViewerInitEvent) -> bool:
        if self._guard is not None:
            return False
        self._guard = _Guard(event.viewer.plugins, event.viewer.dispatch)
        event.viewer.dispatch(event)
        return True


class SimGuard(plugin.SimPlugin):
    """Guards the sim thread, and takes out the two of Studio's plugins that ours replace."""

    _guard: _Guard | None = None

    @messages.handler(priority=_FIRST)
    def _on_init(self, event: plugin.SimInitEvent) -> bool:
        if self._guard is not None:
            return False
        registry, replaced = (
            event.handle._sim_plugins,
            (step_control.StepControl, sim_history.SimHistory),
        )
        registry.plugins = [each for each in registry.plugins if not isinstance(each, replaced)]
        self._guard = _Guard(registry, event.handle.send_to_viewer)
        event.handle.dispatch(event)
        return True

"""Every use of MuJoCo Studio's private names, and every patch of it.

Check this package first when Studio has a new version. `web_viewer` has the web viewer's part.
"""

import abc
import collections.abc
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, SupportsInt

import mujoco
import numpy as np
from mujoco.studio import app, batch, plugin, plugin_registry, viewer_protocol
from mujoco.studio.dear_imgui import dear_imgui
from mujoco.studio.viewer_handle import ViewerHandle

from batchstudio.base import patching

# Despite its name this opens a window. Studio's default aborts with "Target not found".
NATIVE_GFX = "opengl_headless"

EditContext = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes the context at whose end the app sends the user's edits to the sim thread."""


def sim_registry(handle: ViewerHandle) -> plugin_registry.PluginRegistry:
    """Returns the registry of the sim thread's plugins."""
    return handle._sim_plugins


def handled_messages(owner: plugin.Plugin) -> list[type]:
    """Returns the kinds of message for which a plugin has a handler."""
    return [info.message_type for info, _ in plugin_registry._discover_handlers(owner)]


def replace_rebuild(
    registry: plugin_registry.PluginRegistry, rebuild: Callable[..., None]
) -> Callable[..., None]:
    """Makes a registry call `rebuild` to rebuild its handlers, and returns its own method."""
    own = registry.rebuild_handlers
    registry.rebuild_handlers = rebuild
    return own


def is_keeping_state(handle: ViewerHandle) -> bool:
    """Returns whether the model that is being set is a hot reload, which keeps the state."""
    return handle._kept_state is not None


def watched_files(handle: ViewerHandle) -> Sequence[str]:
    """Returns the files of the model that Studio watches for a hot reload."""
    return handle._watched


def shown_ids(handle: ViewerHandle) -> np.ndarray:
    """Returns the positions of the envs that the viewer has asked the sim thread for."""
    ids = handle._shown_ids()
    assert ids is not None, "Studio has no batch."
    return ids


def workspace_rect(studio_app: app.App) -> tuple[float, float, float, float] | None:
    """Returns the (x, y, width, height) of the area that none of the app's docks covers."""
    return studio_app._workspace_rect


def ignore_keys_while(studio_app: app.App, taken: Callable[[], bool]) -> None:
    """Keeps the app from reading the keyboard in each frame in which `taken` returns True."""
    own = studio_app.handle_keyboard_events
    studio_app.handle_keyboard_events = lambda: taken() or own()


def wrap_edits(
    studio_app: app.App, wrap: Callable[[EditContext], contextlib.AbstractContextManager[None]]
) -> None:
    """Makes the app draw its editors in the context `wrap(own)`, in place of `own()`."""
    studio_app._send_if_changes = functools.partial(wrap, studio_app._send_if_changes)


def without_simulation_menu(studio_app: app.App) -> app.App:
    """Keeps the app from drawing its empty Simulation menu, and returns the app.

    A plugin that adds items to a menu of that name still gets the menu.
    """
    own_gui, own_menu = studio_app.build_gui, dear_imgui.BeginMenu

    def begin_menu(label: str, enabled: bool = True) -> bool:
        return label != "Simulation" and own_menu(label, enabled)

    def build_gui() -> None:
        with patching.replaced(dear_imgui, "BeginMenu", begin_menu):
            own_gui()

    studio_app.build_gui = build_gui
    return studio_app


def replaced_imgui_begin(
    begin: Callable[[str, bool | None, SupportsInt], tuple[bool, bool | None]],
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which plugins that open an ImGui window call `begin`."""
    return patching.replaced(dear_imgui, "Begin", begin)


def native_viewer_class() -> type[viewer_protocol.Viewer]:
    """Imports Studio's native window with the workarounds that it needs, and returns its class."""
    # Filament's shaders ask for OpenGL 4.6, and Mesa offers 4.5 though it can run them.
    os.environ.setdefault("MESA_GL_VERSION_OVERRIDE", "4.6")
    # Studio's renderer imports `Buffer`, which came with Python 3.12. It is only given arrays.
    buffer: Any = getattr(collections.abc, "Buffer", np.ndarray)
    with patching.replaced(collections.abc, "Buffer", buffer):
        from mujoco.studio import native_viewer
    return native_viewer.NativeViewer


class PlacedBatch(batch.Batch):
    """Studio's grid of envs, for a subclass that decides where each one is drawn."""

    @property
    def positions(self) -> list[int]:
        """The envs that are being drawn, in the order of their cells."""
        return self._ids.tolist()

    @property
    def shown_states(self) -> np.ndarray | None:
        """Their states as `[shown, ...]`, with `qpos` first. It is None until they have arrived."""
        return self._states

    @abc.abstractmethod
    def offsets(self, model: mujoco.MjModel) -> np.ndarray:
        """Returns the `[shown, 3]` shifts from each env's world frame to the scene's."""

    def _offsets(self, model: mujoco.MjModel) -> np.ndarray:
        return self.offsets(model)

"""Asks the display what OpenGL it has."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import re
import warnings
from typing import Any

import glfw

_GL_RENDERER, _GL_VERSION = 0x1F01, 0x1F02
_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader", "software", "gdi generic")


@dataclasses.dataclass(frozen=True)
class OpenGl:
    """A display's OpenGL. Both are empty where it has none."""

    renderer: str = ""
    version: str = ""

    @property
    def software(self) -> bool:
        return any(name in self.renderer.lower() for name in _SOFTWARE)

    @property
    def old(self) -> bool:
        """Whether it is older than Studio's shaders need."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:2])) < (4, 5)


def probe() -> OpenGl | None:
    """Returns None where there is no display that answers."""
    return _probed(os.environ.get("DISPLAY"), os.environ.get("WAYLAND_DISPLAY"))


@functools.cache
def _probed(*displays: str | None) -> OpenGl | None:
    """Asks once: Xvfb resets when its last client leaves, and refuses the next for a while."""
    with warnings.catch_warnings(), contextlib.ExitStack() as closing:
        warnings.simplefilter("ignore", glfw.GLFWError)
        # Mesa must be unloaded again, so that it reads the settings that Studio needs.
        closing.callback(glfw.terminate)
        if not glfw.init():
            return None
        glfw.window_hint(glfw.VISIBLE, False)
        window = glfw.create_window(16, 16, "", None, None)
        if not window:
            return OpenGl()
        glfw.make_context_current(window)
        get = function("glGetString", ctypes.c_char_p, ctypes.c_uint)
        return OpenGl(get(_GL_RENDERER).decode(), get(_GL_VERSION).decode())


def function(name: str, *signature: Any) -> Any:
    """Returns an OpenGL function of glfw's current context. The result's type comes first."""
    return ctypes.cast(glfw.get_proc_address(name), ctypes.CFUNCTYPE(*signature))

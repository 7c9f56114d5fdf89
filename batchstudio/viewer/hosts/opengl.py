"""Finds out which OpenGL the display has, and uploads pictures to it."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import re
import sys
import warnings
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

import glfw

_GL_RENDERER, _GL_VERSION = 0x1F01, 0x1F02
_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader", "software", "gdi generic")

MAIN_THREAD_ONLY = "macOS allows a window only on the main thread, which runs the simulation"
"""Why there is no native window on macOS."""

_TEXTURE_2D, _BYTES, _ALIGNMENT = 0x0DE1, 0x1401, 0x0CF5
_MAGNIFY, _MINIFY, _LINEAR = 0x2800, 0x2801, 0x2601
_FORMATS = {1: 0x1909, 3: 0x1907, 4: 0x1908}


@dataclasses.dataclass(frozen=True)
class OpenGl:
    """The renderer and version of a display's OpenGL. Both are empty if it has no OpenGL."""

    renderer: str = ""
    version: str = ""

    @property
    def software(self) -> bool:
        return any(name in self.renderer.lower() for name in _SOFTWARE)

    @property
    def old(self) -> bool:
        """Whether it is older than Studio's shaders need."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:2])) < (4, 5)


def is_macos() -> bool:
    return sys.platform == "darwin"


def probe() -> OpenGl | None:
    """Returns the display's OpenGL, or None if there is no display that a viewer can open on."""
    if is_macos():
        return None
    return _probed(os.environ.get("DISPLAY"), os.environ.get("WAYLAND_DISPLAY"))


def upload_texture(texture: int, pixels: bytes, width: int, height: int, channels: int) -> int:
    """Fills a texture of the current context, or a new one if it is 0, and returns its id."""
    if len(pixels) != width * height * channels:
        raise ValueError(f"{len(pixels)} bytes are not {width} x {height} x {channels}.")
    name, layout = ctypes.c_uint(texture), _FORMATS[channels]
    if not texture:
        _function("glGenTextures", None, c_int, c_void_p)(1, ctypes.byref(name))
    _function("glBindTexture", None, c_int, c_int)(_TEXTURE_2D, name.value)
    for kind in (_MAGNIFY, _MINIFY):
        _function("glTexParameteri", None, c_int, c_int, c_int)(_TEXTURE_2D, kind, _LINEAR)
    _function("glPixelStorei", None, c_int, c_int)(_ALIGNMENT, 1)
    fill = _function("glTexImage2D", None, *[c_int] * 8, ctypes.c_char_p)
    fill(_TEXTURE_2D, 0, layout, width, height, 0, layout, _BYTES, bytes(pixels))
    return name.value


@functools.cache
def _probed(*displays: str | None) -> OpenGl | None:
    """Opens a hidden window to read the display's OpenGL. `displays` is only the cache key.

    The result is cached, because Xvfb resets when its last client leaves, and then refuses new
    clients for a while.
    """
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
        get = _function("glGetString", ctypes.c_char_p, ctypes.c_uint)
        return OpenGl(get(_GL_RENDERER).decode(), get(_GL_VERSION).decode())


def _function(name: str, *signature: Any) -> Callable[..., Any]:
    """Returns an OpenGL function of glfw's current context.

    `signature` is the ctypes type of the result, followed by those of the arguments.
    """
    return ctypes.cast(glfw.get_proc_address(name), ctypes.CFUNCTYPE(*signature))

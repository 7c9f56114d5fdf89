"""Asks the display what OpenGL it has."""

import contextlib
import ctypes
import dataclasses
import re
import warnings
from collections.abc import Iterator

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
    with _glfw() as started:
        if not started:
            return None
        glfw.window_hint(glfw.VISIBLE, False)
        window = glfw.create_window(16, 16, "", None, None)
        if not window:
            return OpenGl()
        glfw.make_context_current(window)
        signature = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint)
        get = ctypes.cast(glfw.get_proc_address("glGetString"), signature)
        return OpenGl(get(_GL_RENDERER).decode(), get(_GL_VERSION).decode())


@contextlib.contextmanager
def _glfw() -> Iterator[bool]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", glfw.GLFWError)
        try:
            yield bool(glfw.init())
        finally:
            glfw.terminate()

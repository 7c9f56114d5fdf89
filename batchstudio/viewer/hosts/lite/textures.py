"""Uploads pictures for the lite window's panels."""

import ctypes
from ctypes import c_int, c_void_p

from batchstudio.viewer.hosts.opengl import function

_TEXTURE_2D, _BYTES, _ALIGNMENT = 0x0DE1, 0x1401, 0x0CF5
_MAGNIFY, _MINIFY, _LINEAR = 0x2800, 0x2801, 0x2601
_FORMATS = {1: 0x1909, 3: 0x1907, 4: 0x1908}


def upload(texture: int, pixels: bytes, width: int, height: int, channels: int) -> int:
    """Fills a texture of the current context, or a new one if it is 0, and returns its id."""
    if len(pixels) != width * height * channels:
        raise ValueError(f"{len(pixels)} bytes are not {width} x {height} x {channels}.")
    name, layout = ctypes.c_uint(texture), _FORMATS[channels]
    if not texture:
        function("glGenTextures", None, c_int, c_void_p)(1, ctypes.byref(name))
    function("glBindTexture", None, c_int, c_int)(_TEXTURE_2D, name.value)
    for kind in (_MAGNIFY, _MINIFY):
        function("glTexParameteri", None, c_int, c_int, c_int)(_TEXTURE_2D, kind, _LINEAR)
    function("glPixelStorei", None, c_int, c_int)(_ALIGNMENT, 1)
    fill = function("glTexImage2D", None, *[c_int] * 8, ctypes.c_char_p)
    fill(_TEXTURE_2D, 0, layout, width, height, 0, layout, _BYTES, bytes(pixels))
    return name.value

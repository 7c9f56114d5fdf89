"""Imports Studio's native window, with the workarounds that it needs."""

import collections.abc
import os
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np

if TYPE_CHECKING:
    from mujoco.studio import viewer_protocol

# Despite its name this opens a window. Studio's default aborts with "Target not found".
GFX = "opengl_headless"


def viewer_class() -> "type[viewer_protocol.Viewer]":
    """Returns Studio's `NativeViewer` class."""
    # Filament's shaders ask for OpenGL 4.6, and Mesa offers 4.5 though it can run them.
    os.environ.setdefault("MESA_GL_VERSION_OVERRIDE", "4.6")
    # Studio's renderer imports `Buffer`, which came with Python 3.12. It is only given arrays.
    buffer = getattr(collections.abc, "Buffer", np.ndarray)
    with mock.patch.object(collections.abc, "Buffer", buffer, create=True):
        from mujoco.studio import native_viewer
    return native_viewer.NativeViewer

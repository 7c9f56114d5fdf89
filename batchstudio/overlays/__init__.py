"""Overlays: each is a function that draws one `Frame` on a `Canvas`."""

from batchstudio.overlays.canvas import Canvas, Shape
from batchstudio.overlays.registry import draw, names, register

__all__ = ["Canvas", "Shape", "draw", "names", "register"]

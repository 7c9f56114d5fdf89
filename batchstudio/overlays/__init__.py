"""Overlays: each is a function that draws one `Frame` on a `Canvas`."""

from collections.abc import Callable, Iterable

from batchstudio import errors
from batchstudio.history import state
from batchstudio.history.frame import Frame
from batchstudio.overlays import command
from batchstudio.overlays.canvas import Canvas, Shape

__all__ = ["Canvas", "Shape", "draw", "names"]

_OVERLAYS: dict[str, Callable[[Frame, Canvas], None]] = {"command": command.draw}


def names() -> list[str]:
    """Returns the overlays on offer."""
    return list(_OVERLAYS)


def draw(frame: Frame, overlays: Iterable[str]) -> Canvas:
    """Returns the named overlays of one frame. A state that has diverged has nothing to draw."""
    canvas = Canvas()
    for name in errors.names_among("overlay", overlays, _OVERLAYS):
        if not frame.channels["health"] & state.DIVERGED:
            _OVERLAYS[name](frame, canvas)
    return canvas

"""A context of Studio's ImGui that is never drawn, so that any plugin runs in the lite window."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from typing import Any, SupportsInt

from mujoco.studio import ux
from mujoco.studio.dear_imgui import dear_imgui as imgui
from mujoco.studio.implot import implot

from batchstudio.viewer import studio_internals

_BEGIN = imgui.Begin
# ImGui saves window settings in the working folder, and the binding cannot turn that off.
_UNSAVED = int(imgui.WindowFlags.NoSavedSettings)


@functools.cache
def _contexts() -> tuple[Any, Any]:
    """Returns the ImGui and ImPlot contexts.

    They last as long as the process, because destroying them saves the settings.
    """
    context = imgui.CreateContext()
    imgui.SetCurrentContext(context)
    implot.set_imgui_context(context)
    io = imgui.GetIO()
    io.ConfigFlags |= int(imgui.ConfigFlags.DockingEnable)
    io.BackendFlags |= int(imgui.BackendFlags.RendererHasTextures)
    io.DisplaySize = imgui.Vec2(1, 1)
    # ImGui saves its own implicit window once, after five seconds' worth of frames.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for _ in range(round(6 / io.DeltaTime)):
            imgui.NewFrame()
            imgui.Render()
    return context, implot.CreateContext()


def _make_current() -> None:
    context, plots = _contexts()
    imgui.SetCurrentContext(context)
    for module in (ux, implot):
        module.set_imgui_context(context)
        module.set_implot_context(plots)


class HiddenImGui:
    """Runs frames of the hidden context, and records what plugins draw in it.

    Attributes:
        titles: The titles of the windows that plugins have opened in this frame.
    """

    def __init__(self) -> None:
        _make_current()
        self.titles: list[str] = []
        self._in_frame = False
        self._patch = contextlib.ExitStack()
        self._patch.enter_context(studio_internals.replaced_imgui_begin(self._begin))

    def begin_frame(self, width: float, height: float) -> None:
        imgui.GetIO().DisplaySize = imgui.Vec2(width, height)
        self.titles = []
        self._in_frame = True
        imgui.NewFrame()

    def end_frame(self) -> None:
        if self._in_frame:
            self._in_frame = False
            ux.unwind_imgui_frame()
            imgui.Render()

    def draws(self, build: Callable[[], None]) -> bool:
        """Builds a hosted panel, and returns whether it has put anything into Studio's ImGui."""
        _BEGIN("hosted", None, _UNSAVED)
        before = imgui.GetCursorPosY()
        build()
        moved = imgui.GetCursorPosY() != before
        imgui.End()
        return moved

    def close(self) -> None:
        self.end_frame()
        self._patch.close()

    def _begin(
        self, name: str, p_open: bool | None = None, flags: SupportsInt = 0
    ) -> tuple[bool, bool | None]:
        self.titles.append(name)
        return _BEGIN(name, p_open, int(flags) | _UNSAVED)

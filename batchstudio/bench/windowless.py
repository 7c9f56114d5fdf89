"""The whole window with no renderer and no threads, so that its Python can be timed and tested."""

from typing import Any

from mujoco.studio import (
    hot_reload,
    launch_thread,
    messages,
    plugin,
    ux,
    viewer_handle,
    viewer_protocol,
)
from mujoco.studio.dear_imgui import dear_imgui as imgui


class _Viewer(viewer_protocol.Viewer):
    dropped = ""

    def prepare_next_frame(self) -> bool:
        imgui.NewFrame()
        return True

    def sync(self) -> None:
        imgui.Render()

    def get_drop_file(self) -> str:
        dropped, self.dropped = self.dropped, ""
        return dropped

    def upload_image(self, tex_id: int, img: str | bytes, width: int, height: int, bpp: int) -> int:
        return 1


class Windowless:
    """Both of the window's loops, run by the caller. ImGui saves settings in the working folder."""

    def __init__(self, plugins: list[Any]) -> None:
        self._context = imgui.CreateContext()
        imgui.SetCurrentContext(self._context)
        ux.set_imgui_context(self._context)
        io = imgui.GetIO()
        io.DisplaySize = imgui.Vec2(1280, 800)
        io.ConfigFlags |= int(imgui.ConfigFlags.DockingEnable)
        io.BackendFlags |= int(imgui.BackendFlags.RendererHasTextures)
        viewer_plugins, sim_plugins = plugin.split_plugins(plugins)
        viewer_end, sim_end = launch_thread.make_thread_endpoints()
        self.viewer = _Viewer(viewer_protocol.ViewerConfig(), viewer_end, plugins=viewer_plugins)
        self.viewer.dispatch(viewer_protocol.ViewerInitEvent(viewer=self.viewer))
        self.handle = viewer_handle.ViewerHandle(sim_end, sim_plugins=sim_plugins)

    def draw(self) -> None:
        """Runs the viewer thread's loop once. `handle.sync` does that for the sim thread."""
        viewer = self.viewer
        hot_reload.tick(viewer.plugins, viewer)
        viewer.prepare_next_frame()
        for message in [*viewer.get_sim_events(), *viewer.get_sim_snapshots()]:
            viewer.dispatch(message)
        viewer.dispatch(messages.UpdateEvent())
        viewer.dispatch_gui()
        viewer.sync()

    def close(self) -> None:
        self.handle.close()
        self.viewer.close()
        imgui.DestroyContext(self._context)

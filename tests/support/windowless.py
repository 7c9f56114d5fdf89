"""The whole window, with Studio's app and ImGui, but no renderer and no threads."""

import time
from unittest import mock

import numpy as np
from mujoco.studio import launch_thread, messages, plugin, ux, viewer_handle, viewer_protocol
from mujoco.studio.dear_imgui import dear_imgui as imgui

from batchstudio import api
from batchstudio.viewer import hosts, window
from batchstudio.viewer.options import WindowOptions


class _Viewer(viewer_protocol.Viewer):
    def prepare_next_frame(self):
        imgui.NewFrame()
        return True

    def sync(self):
        imgui.Render()

    def get_drop_file(self):
        return ""

    def upload_image(self, tex_id, img, width, height, bpp):
        return 1


class _Input:
    """Answers Python's questions about keys and the mouse. Widgets do not see it.

    Studio's binding has no way to feed ImGui itself.
    """

    def __init__(self, io):
        self._io = io
        self.KeyCtrl = False
        self.MousePos = imgui.Vec2(0, 0)
        self.down = set()
        self.end_frame()
        self.patch = mock.patch.multiple(
            imgui,
            GetIO=lambda: self,
            IsKeyPressed=lambda key: int(key) == self.key,
            IsKeyChordPressed=lambda key: int(key) == self.key,
            IsAnyMouseDown=lambda: bool(self.down),
            IsMouseDown=lambda button: int(button) in self.down,
            IsMouseClicked=lambda button: int(button) in self.down - self._before,
            IsMouseReleased=lambda button: int(button) in self._before - self.down,
        )

    def __getattr__(self, name):
        return getattr(self._io, name)

    def end_frame(self):
        self.key, self.MouseDelta, self._before = None, imgui.Vec2(0, 0), set(self.down)


class Windowless:
    """Each `frame` runs the sim thread's loop once, and then the viewer thread's."""

    def __init__(self, source, plugins=()):
        self._context = imgui.CreateContext()
        imgui.SetCurrentContext(self._context)
        ux.set_imgui_context(self._context)
        io = imgui.GetIO()
        io.DisplaySize = imgui.Vec2(1280, 800)
        io.ConfigFlags |= int(imgui.ConfigFlags.DockingEnable)
        io.BackendFlags |= int(imgui.BackendFlags.RendererHasTextures)
        self.input = _Input(io)
        self.input.patch.start()

        stepped = isinstance(source, api.Simulation)
        history, batch = (source.history, source._batch) if stepped else (source, None)
        self.app = window.studio_app()
        own = hosts.own_plugins(history, batch, WindowOptions())
        (self._window,) = (each for each in own if isinstance(each, window.Window))
        viewer_plugins, sim_plugins = plugin.split_plugins([self.app, *own, *plugins])
        viewer_end, sim_end = launch_thread.make_thread_endpoints()
        self.viewer = _Viewer(viewer_protocol.ViewerConfig(), viewer_end, plugins=viewer_plugins)
        self.viewer.dispatch(viewer_protocol.ViewerInitEvent(viewer=self.viewer))
        self.handle = viewer_handle.ViewerHandle(sim_end, sim_plugins=sim_plugins)
        self.frame(5)

    def close(self):
        self.input.patch.stop()
        self.handle.close()
        imgui.DestroyContext(self._context)

    @property
    def controls(self):
        return self._window._parts[0]

    @property
    def report(self):
        return self.controls.report

    def frame(self, count=1):
        viewer = self.viewer
        for _ in range(count):
            self.handle.sync()
            viewer.prepare_next_frame()
            for message in [*viewer.get_sim_events(), *viewer.get_sim_snapshots()]:
                viewer.dispatch(message)
            viewer.dispatch(messages.UpdateEvent())
            viewer.dispatch_gui()
            viewer.sync()
            self.input.end_frame()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "The window never got there."
            self.frame()

    def pause_at(self, step):
        self.controls.seek(step)
        self.until(lambda: self.report.paused and self.report.step == step)
        self.frame(2)

    def key(self, key):
        self.input.key = int(key)
        self.frame(3)

    def move(self, pixel):
        x, y, old = *map(float, pixel), self.input.MousePos
        self.input.MouseDelta = imgui.Vec2(x - old.x, y - old.y)
        self.input.MousePos = imgui.Vec2(x, y)
        self.frame(2)

    def button(self, down, button=0):
        (self.input.down.add if down else self.input.down.discard)(button)
        self.frame(2)

    def click(self, pixel):
        self.move(pixel)
        self.button(True)
        self.button(False)

    def pixel_of(self, position):
        """Where a shown env's robot is on screen."""
        grid = self.viewer.batch
        offset = grid.offsets(self.viewer.model)[grid.positions.index(position)]
        point = self.report.cells[position].crown + offset
        camera = self._window._parts[1]._camera
        return camera.project(np.array([point]), self._window._screen())[0]

"""The window with no renderer, and a user at it."""

import time
from unittest import mock

import numpy as np
from mujoco.studio import app
from mujoco.studio.dear_imgui import dear_imgui as imgui

from batchstudio.api.source_factory import SourceFactory
from batchstudio.bench import window as benchmark
from batchstudio.viewer import user_plugins
from batchstudio.viewer.hosts import launch
from batchstudio.viewer.options import WindowOptions
from batchstudio.viewer.ui import window


class _Input:
    """Answers Python's questions about keys and the mouse. Widgets do not see it.

    Studio's binding has no way to feed ImGui itself.
    """

    def __init__(self, io):
        self._io = io
        self.KeyCtrl = self.KeyShift = False
        self.MousePos = imgui.Vec2(0, 0)
        self.down = set()
        self.end_frame()
        self.patch = mock.patch.multiple(
            imgui,
            GetIO=lambda: self,
            IsKeyPressed=lambda key, repeat=True: int(key) == self.key,
            IsKeyDown=lambda key: int(key) == self.key,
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


class Windowless(benchmark.Windowless):
    """Each `frame` runs the sim thread's loop once, and then the viewer thread's."""

    def __init__(self, source, plugins=(), **options):
        """`source` may be a list of plugins, which is then all that runs."""
        if not isinstance(source, list):
            factory = source if isinstance(source, SourceFactory) else SourceFactory(source)
            options = WindowOptions("studio", plugins=user_plugins.load(plugins), **options)
            source = launch.all_plugins(factory, options)
        super().__init__(source)
        self.plugins = source
        self.input = _Input(imgui.GetIO())
        self.input.patch.start()
        self.frame(5)

    def close(self):
        self.input.patch.stop()
        super().close()

    def find(self, name):
        (found,) = (each for each in self.plugins if type(each).__name__ == name)
        return found

    @property
    def app(self):
        return self.find(app.App.__name__)

    @property
    def _window(self):
        return self.find(window.Window.__name__)

    @property
    def notice(self):
        return self._window._notice

    @property
    def controls(self):
        return self._window._parts and self._window._parts.controls

    @property
    def report(self):
        return self.controls.report

    @property
    def scene_notes(self):
        return self._window._parts.viewport.notes

    def agree(self):
        """Says yes to the question that the window has asked."""
        question = self._window._workspace.question
        assert question.loss is not None
        question.answer(agrees=True)
        self.frame(2)

    def write(self, path, scope=None):
        """Fills in the open Save dialog, presses Write, and returns the problem, if any."""
        saver = self.controls.saver
        saver.rename(str(path))
        saver.scope = scope or saver.scope
        saver.write()
        # In a frame, the field that has the focus would put its own text back.
        assert saver.query._idle.wait(180)
        return saver.query.problem

    def open_panel(self, name):
        """Brings one of our panels that keep state to the front of its dock, and returns it."""
        hosted = self.viewer.hosted_gui(f"batchstudio.{name}")
        hosted.open = True
        self.frame(2)
        imgui.SetWindowFocus(hosted.name)
        self.frame(2)
        return self._window._parts.panels[f"batchstudio.{name}"]

    def frame(self, count=1):
        for _ in range(count):
            self.handle.sync()
            self.draw()
            self.input.end_frame()

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, "The window never got there."
            self.frame()

    def pause_at(self, step):
        self.controls.seek(step)
        self.until(lambda: self.report.paused and self.report.step == step)
        self.frame(2)

    def step_on(self, count):
        """Takes single steps, and ends paused on the last."""
        last = self.report.step + count
        for _ in range(count):
            self.controls.step_forward()
        self.until(lambda: self.report.step == last)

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

    def pixel_of(self, position, point=None):
        """Where a shown env's robot, or a point in its world frame, is on screen."""
        grid = self.viewer.batch
        offset = grid.offsets(self.viewer.model)[grid.positions.index(position)]
        point = (self.report.cells[position].label_point if point is None else point) + offset
        camera = self._window._parts[1]._camera
        return camera.project(np.array([point]), self._window._screen())[0]

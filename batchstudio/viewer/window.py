"""The viewer thread's side of the window: our grid, panels and status line in Studio's app."""

import pathlib

from mujoco.studio import app, messages, plugin, ux
from mujoco.studio.dear_imgui import dear_imgui as imgui

from batchstudio.history.store import Store
from batchstudio.viewer import batch_panel, status, timeline
from batchstudio.viewer.camera import Screen
from batchstudio.viewer.checkpoints import CheckpointsSnapshot
from batchstudio.viewer.controls import Controls
from batchstudio.viewer.grid import Grid
from batchstudio.viewer.inputs import Inputs
from batchstudio.viewer.report import Report
from batchstudio.viewer.viewport import Viewport
from batchstudio.viewer.widgets import Widgets

_BATCH, _TIMELINE = "batchstudio.batch", "batchstudio.timeline"
_TIMELINE_EMS = 7.2
# ImGui takes a few frames to settle its docks.
_SETTLING_FRAMES = 3


def studio_app() -> app.App:
    """Returns Studio's app, with room made for our panels. Its own are in the View menu."""
    docks = {_BATCH: "left", _TIMELINE: "bottom"}
    panels = {name: app.HostedGuiConfig(dock=dock) for name, dock in docks.items()}
    return app.App(app.Config(show_options=False, show_inspector=False, hosted_guis=panels))


class Window(plugin.ViewerPlugin):
    """Does nothing until the sim thread's first report."""

    def __init__(self, store: Store, steppable: bool, overlays: tuple[str, ...]) -> None:
        self._store = store
        self._steppable = steppable
        self._overlays = overlays
        self._ui = Widgets()
        self._app: app.App | None = None
        self._parts: tuple[Controls, Viewport, Inputs] | None = None
        self._frames = 0

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _on_init(self, _: plugin.ViewerInitEvent) -> None:
        self.viewer.batch = Grid()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_app(self, event: app.InitEvent) -> None:
        self._app = event.app

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_report(self, report: Report) -> None:
        if self._parts is None:
            controls = Controls(self.viewer, self._store, self._steppable, self._overlays, report)
            self._parts = controls, Viewport(self.viewer, controls), Inputs(self.viewer, controls)
        self._parts[0].report = report
        if self._app is not None:
            self._app.status = status.line(self._store, report)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_checkpoints(self, snapshot: CheckpointsSnapshot) -> None:
        if self._parts is not None:
            self._parts[0].checkpoints = snapshot

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _before_studio(self, _: messages.UpdateEvent) -> None:
        if self._parts is not None:
            self._parts[2].before_studio(self._screen())

    @messages.handler(priority=messages.Priority.LOWEST)
    def _after_studio(self, _: messages.UpdateEvent) -> None:
        if self._parts is not None:
            self._parts[2].after_studio()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_build_gui(self, _: messages.BuildGuiEvent) -> None:
        if self._parts is None:
            return
        controls, viewport, _inputs = self._parts
        if self._frames == 0:
            self._fit_timeline()
        if self._frames < _SETTLING_FRAMES:
            viewport.reframe()
        self._frames += 1
        self.submit_hosted_gui(f"Batch###{_BATCH}", lambda: batch_panel.draw(self._ui, controls))
        self.submit_hosted_gui(f"Timeline###{_TIMELINE}", lambda: timeline.draw(self._ui, controls))

    # Last of all, since users' plugins clear `extra_geoms` in any of the events before.
    @messages.handler(priority=messages.Priority.LOWEST - 1)
    def _on_host_gui(self, _: messages.HostGuiEvent) -> None:
        if self._parts is not None:
            self._parts[1].draw(self._ui, self._screen(), imgui.GetIO().DeltaTime)

    def _screen(self) -> Screen:
        size, bar = imgui.GetIO().DisplaySize, self.viewer.status_bar_window
        width, height = max(size.x, 1.0), max(size.y - (bar[3] if bar else 0.0), 1.0)
        clear = self._app._workspace_rect if self._app is not None else None
        whole = 0.0, 0.0, width, height
        return Screen(width, height, clear if clear and min(clear[2:]) > 0 else whole)

    def _fit_timeline(self) -> None:
        """Shrinks the bottom dock to the timeline, unless the user has a saved layout with it."""
        saved = pathlib.Path(ux.get_default_ini_path())
        dock = ux.get_dock_nodes().get("console")
        if dock and not (saved.is_file() and _TIMELINE.encode() in saved.read_bytes()):
            size = imgui.Vec2(imgui.GetIO().DisplaySize.x, _TIMELINE_EMS * self._ui.em)
            imgui.DockBuilderSetNodeSize(dock, size)

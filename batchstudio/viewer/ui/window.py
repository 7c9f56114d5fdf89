"""The viewer thread's side of the window: our grid, panels, keys and status line, in any host."""

import contextlib
import dataclasses
import functools
import pathlib
import time
from typing import Any, NamedTuple

from mujoco.studio import app, batch_fields, messages, plugin, ux
from mujoco.studio.dear_imgui import dear_imgui

from batchstudio.overlays.registry import Choice
from batchstudio.viewer.events import (
    BranchFailedEvent,
    CheckpointsSnapshot,
    JumpEvent,
    NoticeEvent,
    Report,
)
from batchstudio.viewer.options import WindowOptions
from batchstudio.viewer.scene import viewport
from batchstudio.viewer.scene.camera import Screen
from batchstudio.viewer.scene.grid import Grid
from batchstudio.viewer.scene.viewport import Viewport
from batchstudio.viewer.ui import docking, keys, panel_list, status
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.mouse import Mouse
from batchstudio.viewer.ui.widgets import Widgets

_DOCKS = {name: panel.side for name, panel in panel_list.ALL.items()}
# ImGui takes a few frames to settle its docks.
_SETTLING_FRAMES = 3


class _Parts(NamedTuple):
    controls: Controls
    viewport: Viewport
    mouse: Mouse
    panels: panel_list.Panels


def studio_app() -> app.App:
    """Returns Studio's app, with room made for our panels. Its own are in the View menu."""
    return app.App(app.Config(show_options=False, show_inspector=False))


class Window(plugin.ViewerPlugin):
    """Has its parts from a batch's first report until the model changes."""

    def __init__(self, options: WindowOptions) -> None:
        self._options = dataclasses.replace(options, overlays=Choice.parse(options.overlays))
        self._ui = Widgets(dear_imgui)
        self._app: Any = None
        self._docking: docking.Docking | None = None
        self._closing = contextlib.ExitStack()
        self._parts: _Parts | None = None
        self._model: Any = None
        self._framed: object = None
        self._dressed: int | None = None
        self._notice, self._notice_until = "", 0.0
        self._took_key = False
        self._frames = 0
        self._jump: JumpEvent | None = None

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _on_init(self, _: plugin.ViewerInitEvent) -> None:
        self.viewer.batch = Grid()
        self._ui = Widgets(getattr(self.viewer, "imgui", dear_imgui))

    @messages.handler(priority=messages.Priority.LOWEST)
    def _after_init(self, _: plugin.ViewerInitEvent) -> None:
        """Hosts the panels, unless Studio's app or a plugin has offered to and is able to."""
        viewer, in_studio = self.viewer, self._ui.imgui is dear_imgui
        if in_studio and viewer.gui_host is not None:
            return
        viewer.gui_host, viewer.show_status_bar = viewer.gui_host or self, False
        self._docking = docking.Docking(viewer, self._ui, _DOCKS, self._options.minimal)
        self._closing.callback(self._docking.close)
        if in_studio:
            self._closing.callback(docking.StudioLayout().close)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_app(self, event: app.InitEvent) -> None:
        self._app, studios_keys = event.app, event.app.handle_keyboard_events
        self._app.handle_keyboard_events = lambda: self._took_key or studios_keys()
        for name, dock in _DOCKS.items():
            self._app.config.hosted_guis.setdefault(name, app.HostedGuiConfig(dock=dock))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        self._closing.close()
        self._drop_parts()

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _on_model(self, event: messages.ModelEvent) -> None:
        self._drop_parts()
        self._model, self._dressed = event.model, None
        self.viewer.perturb.select = self.viewer.perturb.active = 0

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_report(self, report: Report) -> None:
        viewer = self.viewer
        if report.model is not self._model:
            return
        if self._parts is None:
            controls = Controls(viewer, self._options, report, self._app is not None)
            # A model that is loaded again keeps the camera.
            framed = viewer.model_path, len(report.cells)
            scene = Viewport(viewer, controls, keep_camera=self._framed == framed)
            mouse = Mouse(viewer, self._ui.imgui, controls)
            self._parts = _Parts(controls, scene, mouse, panel_list.Panels(controls))
            self._framed = framed
        self._parts.controls.take(report)
        if host := self._app or self._docking:
            host.status = status.line(report)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_notice(self, event: NoticeEvent) -> None:
        text = (
            event.text.replace("the console", "the terminal")
            if self._options.minimal
            else event.text
        )
        self._notice, self._notice_until = text, time.monotonic() + event.seconds

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_jump(self, event: JumpEvent) -> None:
        self._jump = event

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_branch_failed(self, event: BranchFailedEvent) -> None:
        if self._parts is not None:
            self._parts.controls.branch_problem = event.text

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_checkpoints(self, snapshot: CheckpointsSnapshot) -> None:
        if self._parts is not None:
            self._parts.controls.checkpoints = snapshot

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _update_appearance(self, _: messages.UpdateEvent) -> None:
        """Makes the viewer's model the selected env's. Studio does so only for what it draws."""
        if self._parts is not None and self._dressed != self._parts.controls.selected:
            store, self._dressed = self._parts.controls.store, self._parts.controls.selected
            models, env = store.origin.models, int(store.env_ids[self._dressed])
            models.dress(
                self.viewer.model, env, batch_fields.SUPPORTED_MODEL_FIELDS | models.options
            )

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_update(self, _: messages.UpdateEvent) -> None:
        if self._app is None and (dropped := self.viewer.get_drop_file()):
            self.viewer.send_to_sim(messages.LoadModelEvent(dropped))
        self._took_key = False
        if self._parts is not None:
            controls = self._parts.controls
            if (
                self._jump
                and self._jump.store is controls.store
                and controls.grid.nsim == controls.num_envs
            ):
                controls.jump(self._jump.position)
                self._jump = None
            self._took_key = keys.press(self._ui.imgui, self._parts.controls)
            self._parts.mouse.before_studio(self._screen())
            if self._app is None:
                self._parts.mouse.in_studios_place(self._screen())

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _before_gui(self, _: messages.BuildGuiEvent) -> None:
        if self._docking is not None:
            self._docking.begin()

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_build_gui(self, _: messages.BuildGuiEvent) -> None:
        if self._parts is not None:
            if self._frames == 0 and self._app is not None:
                self._fit_timeline()
            if self._frames < _SETTLING_FRAMES:
                self._parts.viewport.reframe()
            self._frames += 1
        for name, panel in panel_list.ALL.items():
            if panel.in_minimal or not self._options.minimal:
                draw = functools.partial(self._draw, name)
                self.submit_hosted_gui(f"{panel.title}###{name}", draw, default_open=panel.opens)

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_host_gui(self, event: messages.HostGuiEvent) -> None:
        if self._docking is not None:
            self._docking.host(event)

    # Last of all, since users' plugins clear `extra_geoms` in any of the events before.
    @messages.handler(priority=messages.Priority.LOWEST - 1)
    def _after_gui(self, _: messages.HostGuiEvent) -> None:
        screen = self._screen()
        if self._parts is not None:
            self._parts.mouse.after_studio()
            self._parts.viewport.draw(self._ui, screen, self._ui.imgui.GetIO().DeltaTime)
        if self._parts is not None and self._parts.controls.report.problem:
            viewport.announce(self._ui, screen, self._parts.controls.report.problem)
        elif self._notice and time.monotonic() < self._notice_until:
            viewport.announce(self._ui, screen, self._notice)

    def _drop_parts(self) -> None:
        if self._parts is not None:
            overlays = self._parts.controls.overlays
            if self._parts.controls.store.origin.parent is not None:
                overlays = overlays.switched("ghost", on="ghost" in self._options.overlays.names)
            self._options = dataclasses.replace(self._options, overlays=overlays)
            self._parts.panels.close()
            self._parts = None

    def _draw(self, name: str) -> None:
        if self._parts is not None:
            self._parts.panels.draw(name, self._ui)

    def _screen(self) -> Screen:
        size, bar = self._ui.imgui.GetIO().DisplaySize, self.viewer.status_bar_window
        width, height = max(size.x, 1.0), max(size.y - (bar[3] if bar else 0.0), 1.0)
        clear = self._app._workspace_rect if self._app else self._docking and self._docking.clear
        whole = 0.0, 0.0, width, height
        return Screen(width, height, clear if clear and min(clear[2:]) > 0 else whole)

    def _fit_timeline(self) -> None:
        """Shrinks the bottom dock to the timeline, unless the user has a saved layout with it."""
        saved = pathlib.Path(ux.get_default_ini_path())
        dock = ux.get_dock_nodes().get("console")
        if dock and not (saved.is_file() and docking.TIMELINE.encode() in saved.read_bytes()):
            width = dear_imgui.GetIO().DisplaySize.x
            dear_imgui.DockBuilderSetNodeSize(
                dock, dear_imgui.Vec2(width, docking.TIMELINE_EMS * self._ui.em)
            )

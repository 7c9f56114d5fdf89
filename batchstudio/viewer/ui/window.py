"""The window's plugin on the viewer thread: the grid, panels, keys and status line."""

import contextlib
import dataclasses
import functools
import pathlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import mujoco
from mujoco.studio import app, batch_fields, messages, plugin, ux
from mujoco.studio.dear_imgui import dear_imgui

from batchstudio.analysis.checks.registry import LoggedRun
from batchstudio.history.store import Store
from batchstudio.link.trainer_controls import TrainerControls
from batchstudio.overlays.registry import Choice
from batchstudio.rendering import appearance
from batchstudio.viewer import studio_internals
from batchstudio.viewer.events import (
    BranchFailedEvent,
    CheckpointsSnapshot,
    JumpEvent,
    NoticeEvent,
    Report,
)
from batchstudio.viewer.options import WindowOptions
from batchstudio.viewer.panels import overlay_panel, timeline
from batchstudio.viewer.panels.batch_panel import BatchPanel
from batchstudio.viewer.panels.cameras_panel import CamerasPanel
from batchstudio.viewer.panels.debug_panel import DebugPanel
from batchstudio.viewer.panels.findings_panel import FindingsPanel
from batchstudio.viewer.panels.plots_panel import PlotsPanel
from batchstudio.viewer.panels.run_strip import RunStrip
from batchstudio.viewer.scene import tags
from batchstudio.viewer.scene.banner import Banner
from batchstudio.viewer.scene.camera import Screen
from batchstudio.viewer.scene.grid import Grid
from batchstudio.viewer.scene.viewport import Viewport
from batchstudio.viewer.ui import docking, inputs, question, status
from batchstudio.viewer.ui.controls import CAMERAS, HELP, Controls
from batchstudio.viewer.ui.inputs import Mouse
from batchstudio.viewer.ui.question import Loss
from batchstudio.viewer.ui.widgets import Widgets
from batchstudio.viewer.ui.workspace import Workspace

# ImGui takes a few frames to settle its docks.
_SETTLING_FRAMES = 4
_OUTCOME_SECONDS = 15.0


class Panel(NamedTuple):
    """The description of one panel.

    Attributes:
        side: The side of the window on which it is first docked.
        draws: A function `fn(ui, controls)`. For a panel that keeps state, it is a class with
            `draw` and `close` methods.
        opens: Whether it is open on the first launch.
        in_minimal: Whether it is also there with `--minimal`.
    """

    title: str
    side: str
    draws: Callable[..., Any]
    opens: bool = True
    in_minimal: bool = False


_BATCH, _FINDINGS, _PLOTS = "batchstudio.batch", "batchstudio.findings", "batchstudio.plots"
PANELS = {
    _BATCH: Panel("Batch", "left", BatchPanel),
    _FINDINGS: Panel("Findings", "left", FindingsPanel),
    _PLOTS: Panel("Plots", "right", PlotsPanel),
    "batchstudio.overlays": Panel("Overlays", "right", overlay_panel.OverlayPanel),
    "batchstudio.debug": Panel("Debug", "right", DebugPanel),
    CAMERAS: Panel("Cameras", "right", CamerasPanel, opens=False),
    docking.TIMELINE: Panel("Timeline", "bottom", timeline.draw, in_minimal=True),
    HELP: Panel("Help", "right", inputs.HelpPanel, opens=False, in_minimal=True),
}


class Panels:
    """The panels of one batch. A panel that keeps state is created when it is first drawn.

    Attributes:
        raised: The panels that the window is to bring to the front of their docks.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._instances: dict[str, Any] = {}
        self.raised: list[str] = []

    def __getitem__(self, name: str) -> Any:
        if name not in self._instances:
            self._instances[name] = PANELS[name].draws(self._controls)
        return self._instances[name]

    def open_on_first_finding(self) -> None:
        self[_FINDINGS].open_on_first()
        self.raised.append(_FINDINGS)

    def update(self) -> None:
        """Does the work of each frame that does not depend on a panel being shown."""
        controls = self._controls
        if _FINDINGS in self._instances or controls.run is not None:
            self[_FINDINGS].update()
        if controls.wanted_plot is not None:
            self[_PLOTS].show_first(*controls.wanted_plot)
            self.raised.append(_PLOTS)
            controls.wanted_plot = None

    def draw(self, name: str, ui: Widgets) -> None:
        if isinstance(PANELS[name].draws, type):
            self[name].draw(ui)
        else:
            PANELS[name].draws(ui, self._controls)

    def close(self) -> None:
        for panel in self._instances.values():
            panel.close()


class _Parts(NamedTuple):
    """The objects that the window creates again for each batch."""

    controls: Controls
    viewport: Viewport
    mouse: Mouse
    panels: Panels
    banner: Banner


def studio_app() -> app.App:
    """Returns Studio's app with its own panels hidden, to make room. Its View menu has them."""
    return app.App(app.Config(show_options=False, show_inspector=False))


class Window(plugin.ViewerPlugin):
    """The Studio plugin that draws batchstudio's interface, in any viewer.

    It creates its `_Parts` on a batch's first report, and drops them when the model changes.
    """

    def __init__(self, options: WindowOptions, run: LoggedRun | None) -> None:
        self._run = run
        self._run_strip: RunStrip | None = None
        self._workspace = Workspace()
        self._options = dataclasses.replace(options, overlays=Choice.parse(options.overlays))
        self._docks = {
            name: "none" if options.floating else panel.side for name, panel in PANELS.items()
        }
        self._ui = Widgets(dear_imgui)
        self._app: app.App | None = None
        self._docking: docking.Docking | None = None
        self._closing = contextlib.ExitStack()
        self._closing.callback(self._workspace.saver.close)
        self._parts: _Parts | None = None
        self._model: mujoco.MjModel | None = None
        self._framed_for: object = None
        # Identifies the env's values that the viewer's model has.
        self._appearance_key: object = None
        self._notice, self._notice_until = "", 0.0
        self._keys_are_taken = False
        self._frames = 0
        self._jump: JumpEvent | None = None
        # It is kept while a branch is shown or is being compiled.
        self._trainer: TrainerControls | None = None
        self._opened_on_finding: Store | None = None

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _on_init(self, _: plugin.ViewerInitEvent) -> None:
        self.viewer.batch = Grid()
        self._ui = Widgets(getattr(self.viewer, "imgui", dear_imgui))
        if self._run is not None:
            self._run_strip = RunStrip(
                self.viewer, self._run, functools.partial(self._ask, Loss.BRANCH)
            )
            self._closing.callback(self._run_strip.close)

    @messages.handler(priority=messages.Priority.LOWEST)
    def _after_init(self, _: plugin.ViewerInitEvent) -> None:
        """Docks the panels, unless Studio's app or a plugin has offered to and is able to."""
        viewer = self.viewer
        in_studio = self._ui.imgui is dear_imgui
        if in_studio and viewer.gui_host is not None:
            return
        viewer.gui_host = viewer.gui_host or self
        viewer.show_status_bar = False
        self._docking = docking.Docking(viewer, self._ui, self._docks, self._options.minimal)
        self._closing.callback(self._docking.close)
        if in_studio:
            self._closing.enter_context(docking.studio_layout())

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_app(self, event: app.InitEvent) -> None:
        self._app = event.app
        studio_internals.ignore_keys_while(event.app, lambda: self._keys_are_taken)
        question.ask_before_losses(event.app, self._ask)
        for name, dock in self._docks.items():
            event.app.config.hosted_guis.setdefault(name, app.HostedGuiConfig(dock=dock))

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_exit(self, _: messages.ExitEvent) -> None:
        self._closing.close()
        self._drop_parts()

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _on_model(self, event: messages.ModelEvent) -> None:
        self._drop_parts()
        self._model = event.model
        self._appearance_key = None
        self.viewer.perturb.select = self.viewer.perturb.active = 0

    @messages.handler(priority=messages.Priority.CRITICAL)
    def _on_own_model(self, event: messages.PostModelEvent) -> None:
        appearance.dim_floors(event.model)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_report(self, report: Report) -> None:
        viewer = self.viewer
        if report.model is not self._model:
            return
        if self._parts is None:
            has_app, strip = self._app is not None, self._run_strip
            controls = Controls(viewer, self._options, report, has_app, strip, self._workspace)
            scene, panels = Viewport(viewer, controls, self._framed_for), Panels(controls)
            mouse = Mouse(viewer, self._ui.imgui, controls)
            banner = Banner(controls, lambda: panels[_BATCH].branch_outcome())
            self._parts = _Parts(controls, scene, mouse, panels, banner)
        self._parts.controls.update(report)
        self._trainer = report.trainer or self._trainer
        status_owner = self._app or self._docking
        if status_owner:
            status_owner.status = status.line(report)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_notice(self, event: NoticeEvent) -> None:
        text = event.text
        if self._options.minimal:
            text = text.replace("the console", "the terminal")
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
        """Copies the selected env's values into the viewer's model.

        Studio does this itself only for the fields that it draws.
        """
        if self._parts is None:
            return
        controls = self._parts.controls
        models, env = controls.store.origin.models, controls.selected_env
        step = controls.report.step
        key = models, env, models.last_change(env, step)
        if key != self._appearance_key:
            self._appearance_key = key
            left_to_studio = batch_fields.SUPPORTED_MODEL_FIELDS | models.options
            models.apply_fields(self.viewer.model, env, step, but=left_to_studio)

    @messages.handler(priority=messages.Priority.LIBRARY)
    def _on_update(self, _: messages.UpdateEvent) -> None:
        # This event comes only with a frame that is drawn, and so not while a browser is silent.
        if self._trainer is not None:
            self._trainer.mark_seen()
        # This takes the file before Studio's app can, which would load it with no question.
        if dropped := self.viewer.get_drop_file():
            self._ask(
                Loss.RELOAD, lambda: self.viewer.send_to_sim(messages.LoadModelEvent(dropped))
            )
        self._keys_are_taken = False
        if self._parts is not None:
            controls = self._parts.controls
            self._update_panels(self._parts)
            is_in_dialog = self._ui.is_typing or controls.saver.is_open
            self._keys_are_taken = is_in_dialog or inputs.press(self._ui.imgui, controls)
            self._parts.mouse.before_studio(self._screen())
            if self._app is None:
                self._parts.mouse.replaces_studio(self._screen())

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
            else:
                self._raise_panel(self._parts.panels)
            self._frames += 1
        for name, panel in PANELS.items():
            if panel.in_minimal or not self._options.minimal:
                draw = functools.partial(self._draw, name)
                self.submit_hosted_gui(f"{panel.title}###{name}", draw, default_open=panel.opens)

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_host_gui(self, event: messages.HostGuiEvent) -> None:
        if self._docking is not None:
            self._docking.draw_panels(event)

    # This runs last, because users' plugins may clear `extra_geoms` in any earlier event.
    @messages.handler(priority=messages.Priority.LOWEST - 1)
    def _after_gui(self, _: messages.HostGuiEvent) -> None:
        screen = self._screen()
        self._workspace.question.draw(self._ui)
        if outcome := self._workspace.saver.draw(self._ui):
            self._on_notice(NoticeEvent(outcome, _OUTCOME_SECONDS))
        if self._parts is not None:
            screen = self._parts.banner.draw(self._ui, screen)
            self._parts.mouse.after_studio()
            self._parts.viewport.draw(self._ui, screen, self._ui.imgui.GetIO().DeltaTime)
        if self._parts is not None and self._parts.controls.report.problem:
            tags.announce(self._ui, screen, self._parts.controls.report.problem)
        elif self._notice and time.monotonic() < self._notice_until:
            tags.announce(self._ui, screen, self._notice)

    def _ask(self, loss: Loss, action: Callable[[], None]) -> None:
        if self._parts is None:
            action()
        else:
            self._parts.controls.ask(loss, action)

    def _update_panels(self, parts: _Parts) -> None:
        controls, panels = parts.controls, parts.panels
        is_ready = controls.grid.nsim == controls.num_envs
        if is_ready:
            controls.restore_view()
        if is_ready and self._jump and self._jump.store is controls.store:
            controls.jump(self._jump.position)
            self._jump = None
        if self._run_strip is not None:
            self._run_strip.update(controls.report)
        is_new = controls.store is not self._opened_on_finding
        if is_ready and is_new and (controls.store.origin.incident or controls.report.findings):
            self._opened_on_finding = controls.store
            panels.open_on_first_finding()
        panels.update()

    def _raise_panel(self, panels: Panels) -> None:
        """Brings one panel to the front of its dock. ImGui takes only one in a frame."""
        if panels.raised and (panel := self.viewer.hosted_gui(panels.raised.pop(0))):
            panel.open = True
            self._ui.imgui.SetWindowFocus(panel.name)

    def _drop_parts(self) -> None:
        """Closes the panels, and keeps the user's choice of overlays for the next batch."""
        self._workspace.question.answer(agrees=False)
        if self._parts is not None:
            overlays = self._parts.controls.overlays
            if self._parts.controls.needs_ghost:
                overlays = overlays.switched("ghost", on="ghost" in self._options.overlays.names)
            self._options = dataclasses.replace(self._options, overlays=overlays)
            self._parts.controls.remember_view()
            self._framed_for = self._parts.viewport.framed_for
            self._parts.panels.close()
            self._parts = None

    def _draw(self, name: str) -> None:
        if self._parts is not None:
            if name == docking.TIMELINE and self._frames < _SETTLING_FRAMES:
                strip = self._run_strip
                docking.make_room_for_run(self._ui, strip.height_ems if strip else 0.0)
            self._parts.panels.draw(name, self._ui)

    def _screen(self) -> Screen:
        size = self._ui.imgui.GetIO().DisplaySize
        bar_height = 0.0
        if status_bar := self.viewer.status_bar_window:
            *_, bar_height = status_bar
        width, height = max(size.x, 1.0), max(size.y - bar_height, 1.0)
        uncovered = None
        if self._app:
            uncovered = studio_internals.workspace_rect(self._app)
        elif self._docking:
            uncovered = self._docking.uncovered
        if not uncovered or min(uncovered[2:]) <= 0:
            uncovered = 0.0, 0.0, width, height
        return Screen(width, height, uncovered)

    def _fit_timeline(self) -> None:
        """Shrinks the bottom dock to the timeline, unless the user has a saved layout with it."""
        saved = pathlib.Path(ux.get_default_ini_path())
        dock = ux.get_dock_nodes().get("console")
        if dock and not (saved.is_file() and docking.TIMELINE.encode() in saved.read_bytes()):
            width = dear_imgui.GetIO().DisplaySize.x
            dear_imgui.DockBuilderSetNodeSize(
                dock, dear_imgui.Vec2(width, docking.TIMELINE_EMS * self._ui.em)
            )

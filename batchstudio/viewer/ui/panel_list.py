"""The list of panels: each one's title, where it first appears, and what draws it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from batchstudio.viewer.panels import overlay_panel, timeline
from batchstudio.viewer.panels.batch_panel import BatchPanel
from batchstudio.viewer.panels.cameras_panel import CamerasPanel
from batchstudio.viewer.panels.debug_panel import DebugPanel
from batchstudio.viewer.panels.findings_panel import FindingsPanel
from batchstudio.viewer.panels.plots_panel import PlotsPanel
from batchstudio.viewer.ui import docking, inputs
from batchstudio.viewer.ui.controls import CAMERAS, HELP, Controls
from batchstudio.viewer.ui.widgets import Widgets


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


_FINDINGS, _PLOTS = "batchstudio.findings", "batchstudio.plots"
ALL = {
    "batchstudio.batch": Panel("Batch", "left", BatchPanel),
    _FINDINGS: Panel("Findings", "left", FindingsPanel),
    _PLOTS: Panel("Plots", "right", PlotsPanel),
    "batchstudio.overlays": Panel("Overlays", "right", overlay_panel.draw),
    "batchstudio.debug": Panel("Debug", "right", DebugPanel),
    CAMERAS: Panel("Cameras", "right", CamerasPanel, opens=False),
    docking.TIMELINE: Panel("Timeline", "bottom", timeline.draw, in_minimal=True),
    HELP: Panel("Help", "right", inputs.draw_help, opens=False, in_minimal=True),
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
            self._instances[name] = ALL[name].draws(self._controls)
        return self._instances[name]

    def open_incident(self) -> None:
        self[_FINDINGS].open_incident()
        self.raised.append(_FINDINGS)

    def update(self) -> None:
        """Does the work of each frame that does not depend on a panel being shown."""
        controls = self._controls
        if _FINDINGS in self._instances:
            self[_FINDINGS].update()
        if controls.wanted_plot is not None:
            self[_PLOTS].show_first(*controls.wanted_plot)
            self.raised.append(_PLOTS)
            controls.wanted_plot = None

    def draw(self, name: str, ui: Widgets) -> None:
        if isinstance(ALL[name].draws, type):
            self[name].draw(ui)
        else:
            ALL[name].draws(ui, self._controls)

    def close(self) -> None:
        for panel in self._instances.values():
            panel.close()

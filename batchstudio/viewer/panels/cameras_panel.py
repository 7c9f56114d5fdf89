"""The Cameras panel: what a camera of the selected env sees, in each capture mode."""

import numpy as np

from batchstudio.rendering import capture
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Picture, Widgets

_WIDTH, _HEIGHT = 240, 180


class CamerasPanel:
    """The Cameras panel. It renders on its own thread, and only while it is visible.

    Attributes:
        camera: The name of the chosen camera.
        query: Renders an image for each capture mode.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._names = capture.camera_names(controls.store.origin.models.nominal)
        self.camera = self._names[0]
        self.query: BackgroundQuery[dict[str, np.ndarray]] = BackgroundQuery(rest=0.05)
        self._capture: capture.Capture | None = None
        self._pictures = {mode: Picture(controls.upload_image) for mode in capture.MODES}

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        self.camera = ui.select("camera", self.camera, self._names, 10)
        env, camera, step = controls.selected_env, self.camera, controls.report.step
        moment = step, controls.store.revision
        shots = self.query.poll((env, camera), lambda: self._render(env, step, camera), moment)
        ui.error(self.query.problem)
        width = (ui.room - ui.em / 2) / 2
        for index, (mode, shot) in enumerate((shots or {}).items()):
            if index % 2:
                ui.same_line()
            with ui.group():
                ui.text(mode, widgets.MUTED)
                ui.picture(self._pictures[mode].showing(shot), width, width * _HEIGHT / _WIDTH)

    def close(self) -> None:
        self.query.close(lambda: self._capture and self._capture.close())

    def _render(self, env: int, step: int, camera: str) -> dict[str, np.ndarray]:
        """Returns a colour image for each capture mode. It runs on the query's thread."""
        models = self._controls.store.origin.models
        frame = self._controls.history.frame(env, step)
        renderer = self._capture = self._capture or capture.Capture(models, _WIDTH, _HEIGHT)
        return {
            mode: capture.coloured(models.nominal, renderer.render(frame, camera, mode), mode)
            for mode in capture.MODES
        }

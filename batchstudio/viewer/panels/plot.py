"""One plot of the Plots panel: its drop-downs, and its chart and legend or its image."""

import numpy as np

from batchstudio.history.schema.channels import DIFFERENCE, GHOST
from batchstudio.viewer.panels import image_channels
from batchstudio.viewer.panels.channel_picker import NORM, ChannelPicker
from batchstudio.viewer.panels.chart import Chart, Curves, Series
from batchstudio.viewer.panels.plot_curves import CurveFetcher
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Picture, Widgets

_HEIGHT_EMS, _IMAGE_EMS = 7.5, 10.0
_LEGEND_EMS = 14.0
_BUTTON_EMS = 1.6


class Plot:
    """Shows what its picker has chosen of the selected env.

    Attributes:
        is_large: Whether it is drawn in a window of its own, over the scene.
        is_removed: Whether the user has removed it.
        pixels: The image that it has shown last, if its channel is one.
    """

    def __init__(self, controls: Controls, picker: ChannelPicker) -> None:
        self._controls = controls
        self.picker = picker
        self.fetcher = CurveFetcher()
        self.is_large = self.is_removed = False
        self.pixels: np.ndarray | None = None
        self._chart = Chart(controls.store.origin.dt)
        self._picture = Picture(controls.upload_image)
        self._image_bytes: list[bytes] = []

    @property
    def is_image(self) -> bool:
        return self.picker.component is None and self._holds_image

    @property
    def _holds_image(self) -> bool:
        field = self._controls.store.layout.fields.get(self.picker.channel)
        return field is not None and image_channels.is_image(field.shape)

    def draw(self, ui: Widgets, key: str, curves: Curves | None) -> None:
        self._draw_header(ui, key)
        if self.is_large:
            self._draw_large(ui, key, curves)
        elif self.is_image:
            self._draw_image(ui, _IMAGE_EMS)
        else:
            self._draw_chart(ui, key, curves, _HEIGHT_EMS)
            self._draw_legend(ui, curves)

    def _draw_header(self, ui: Widgets, key: str) -> None:
        picker, room = self.picker, ui.room / ui.em - 2 * (_BUTTON_EMS + 0.45)
        picker.draw_channel(ui, key, room * 0.45 if picker.is_vector else room)
        if picker.is_vector:
            ui.same_line()
            picker.draw_component(
                ui, key, room * 0.55 - 0.4, "picture" if self._holds_image else NORM
            )
        ui.same_line()
        label = f"{widgets.ENLARGE}###{key}large"
        self.is_large ^= ui.button(label, "Show it large", width=_BUTTON_EMS, lit=self.is_large)
        ui.same_line()
        label = f"{widgets.REMOVE}###{key}gone"
        self.is_removed = ui.button(label, "Remove this plot", width=_BUTTON_EMS)
        picker.draw_contact_pair(ui, key)

    def _draw_large(self, ui: Widgets, key: str, curves: Curves | None) -> None:
        imgui, size = ui.imgui, ui.imgui.GetIO().DisplaySize
        imgui.SetNextWindowPos(imgui.Vec2(0.08 * size.x, 0.1 * size.y), imgui.Cond.Appearing)
        imgui.SetNextWindowSize(imgui.Vec2(0.68 * size.x, 0.6 * size.y), imgui.Cond.Appearing)
        flags = int(imgui.WindowFlags.NoSavedSettings) | int(imgui.WindowFlags.NoDocking)
        is_expanded, self.is_large = imgui.Begin(f"Plot###{key}window", True, flags)
        if is_expanded:
            ui.text(f"{self.picker.channel} of env {self._controls.selected_env}")
            height = imgui.GetContentRegionAvail().y / ui.em
            if self.is_image:
                self._draw_image(ui, height)
            else:
                with ui.column("chart", ui.room / ui.em - _LEGEND_EMS):
                    self._draw_chart(ui, key, curves, height)
                ui.same_line()
                with ui.column("legend", 0):
                    self._draw_legend(ui, curves)
        imgui.End()

    def _draw_chart(self, ui: Widgets, key: str, curves: Curves | None, height: float) -> None:
        step = self._chart.draw(ui, f"{key}chart", curves, self._controls.report.step, height)
        if step is not None:
            self._controls.seek(step)

    def _draw_legend(self, ui: Widgets, curves: Curves | None) -> None:
        """Lists the lines, with their values under the mouse or else at the cursor."""
        if curves is None:
            return
        index = self._chart.hovered
        if index is None:
            index = self._controls.report.step - curves.steps.start
        index = min(max(index, 0), len(curves.steps) - 1)
        # A line and its ghost share a row.
        rows: dict[str, list[Series]] = {}
        for each in curves.series:
            rows.setdefault(each.ghost_of or each.name, []).append(each)
        has_dashes = any(each.ghost_of for each in curves.series)
        if has_dashes:
            ui.text("Dashed: the ghost", widgets.MUTED)
            ui.hint("own / ghost")
        for name, lines in rows.items():
            values = {bool(each.ghost_of): widgets.number(each.values[index]) for each in lines}
            own, ghost = values.get(False, "none"), values.get(True, "none")
            room = ui.room - (9.5 if has_dashes else 4.5) * ui.em
            ui.text(ui.fitted(name, room), lines[0].colour)
            if len(curves.series) > 1 and ui.imgui.IsItemHovered():
                self._chart.emphasised = name
            ui.hint(f"{own} / {ghost}" if has_dashes else own)
        for note in curves.notes:
            ui.text(note, widgets.MUTED, wrap=True)

    def _draw_image(self, ui: Widgets, max_height: float) -> None:
        controls = self._controls
        cell = controls.report.cells.get(controls.selected)
        if cell is None or controls.selected in controls.report.unread:
            return
        channel = self.picker.channel
        images = [cell.channels[channel]]
        if controls.store.origin.has_ghost and not channel.startswith((GHOST, DIFFERENCE)):
            ghost = cell.channels.get(GHOST + channel)
            if ghost is not None and ghost.shape == images[0].shape:
                images.append(ghost)
                note = "The ghost's is on the right."
            elif ghost is not None:
                note = f"The ghost's has another size. Plot {GHOST}{channel} to see it."
            else:
                note = f"The ghost has no {channel}."
            ui.text(note, widgets.MUTED, wrap=True)
        content = [each.tobytes() for each in images]
        if content != self._image_bytes:
            self._image_bytes, self.pixels = content, image_channels.pixels(*images)
        assert self.pixels is not None
        height, width, _ = self.pixels.shape
        scale = min(ui.room / width, max_height * ui.em / height)
        ui.picture(self._picture.showing(self.pixels), scale * width, scale * height)

"""The Plots panel: the channels of the selected env against the percentiles of the batch."""

import functools

import numpy as np

from batchstudio.analysis.checks.registry import Finding
from batchstudio.history import search
from batchstudio.history.measures import Measure
from batchstudio.history.schema.channels import DIFFERENCE, GHOST
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import evidence_view, run_chart
from batchstudio.viewer.panels.channel_picker import NORM, ChannelPicker, is_offered
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves
from batchstudio.viewer.panels.legend import Legend
from batchstudio.viewer.panels.plot_curves import (
    GROUPS,
    MAX_SERIES,
    CurveFetcher,
    derived_curves,
    group_measures,
    plotted_steps,
)
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Picture, Widgets
from batchstudio.viewer.ui.workspace import Picked

_MIN_IMAGE_SIDE = 8
_IMAGE_DEPTHS = (1, 3, 4)
_MIN_SHOWN_SIDE = 256

_CHART_EMS, _IMAGE_EMS = 7.5, 10.0
_LEGEND_EMS = 14.0
_BUTTON_EMS = 1.6

_MAX_PLOTS = 8
# A derived channel costs a forward pass for each row, so its band is of this many envs at most.
_MAX_BAND_ENVS = 32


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
        self._legend, self._legend_of = Legend(self._chart), ""
        self._picture = Picture(controls.upload_image)
        self._image_bytes: list[bytes] = []

    @property
    def is_image(self) -> bool:
        return self.picker.component is None and self._holds_image

    @property
    def _holds_image(self) -> bool:
        field = self._controls.store.layout.fields.get(self.picker.channel)
        return field is not None and is_image(field.shape)

    def draw(self, ui: Widgets, key: str, curves: Curves | None, num_lines: int) -> None:
        """Draws it. Until the curves come, it leaves room for `num_lines` in the legend."""
        self._draw_header(ui, key)
        if self._legend_of != self.picker.channel:
            self._legend, self._legend_of = Legend(self._chart), self.picker.channel
        if self.is_large:
            self._draw_large(ui, key, curves)
        elif self.is_image:
            self._draw_image(ui, _IMAGE_EMS)
        else:
            self._draw_chart(ui, key, curves, _CHART_EMS)
            self._legend.draw(ui, key, curves, self._controls.report.step, num_lines)

    def _draw_header(self, ui: Widgets, key: str) -> None:
        picker, room = self.picker, ui.room / ui.em - 2 * (_BUTTON_EMS + 0.45)
        whole = "picture" if self._holds_image else NORM
        part = whole if picker.component is None else picker.name
        # Each drop-down gets room for its text, and for an arrow that is as wide as four letters.
        share = (len(picker.channel) + 4) / (len(picker.channel) + len(part) + 8)
        share = min(max(share, 0.35), 0.65) if picker.is_vector else 1.0
        picker.draw_channel(ui, key, room * share)
        if picker.is_vector:
            ui.same_line()
            picker.draw_component(ui, key, room * (1 - share) - 0.4, whole)
        ui.same_line()
        label = f"{widgets.ENLARGE}###{key}large"
        self.is_large ^= ui.button(
            label, "Show it large", width=_BUTTON_EMS, is_active=self.is_large
        )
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
                    self._legend.draw(ui, key, curves, self._controls.report.step, 1)
        imgui.End()

    def _draw_chart(self, ui: Widgets, key: str, curves: Curves | None, height: float) -> None:
        if not ui.imgui.IsRectVisible(ui.imgui.Vec2(1.0, height * ui.em)):
            curves = None
        step = self._chart.draw(ui, f"{key}chart", curves, self._controls.report.step, height)
        if step is not None:
            self._controls.seek(step)

    def _draw_image(self, ui: Widgets, max_height: float) -> None:
        controls = self._controls
        if (cell := controls.selected_cell) is None:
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
            ui.note(note)
        content = [each.tobytes() for each in images]
        if content != self._image_bytes:
            self._image_bytes, self.pixels = content, pixels(*images)
        assert self.pixels is not None
        height, width, _ = self.pixels.shape
        scale = min(ui.room / width, max_height * ui.em / height)
        ui.picture(self._picture.showing(self.pixels), scale * width, scale * height)


# Each plot with what it measures, and the name of its line.
_Wanted = list[tuple[Plot, list[Measure], str]]


class PlotsPanel:
    """The Plots panel. It fetches rows only while it is visible.

    Attributes:
        query: Fetches the curves of the recorded channels.
        derived_query: Computes those of the derived channels, which may take long.
        finding: The finding whose evidence is at the top, if any.
        exhibits: The views of what its check has computed.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        store = controls.store
        groups = {name: group_measures(store, name) for name in GROUPS}
        self._groups = {name: members for name, members in groups.items() if members}
        self._group_sizes = {
            name: min(len({each.channel.removeprefix(GHOST) for each in members}), MAX_SERIES)
            for name, members in self._groups.items()
        }
        kept = controls.workspace.plots or []
        usable = [each for each in kept if each.channel in self._groups or is_offered(store, each)]
        # These are kept for the history that has them, as after a branch.
        self._absent = [each for each in kept if each not in usable]
        self.plots: list[Plot] = []
        self._first_picks = (
            usable if usable or controls.workspace.plots == [] else self._default_picks()
        )
        for picked in self._first_picks:
            self.add(*picked)
        self.query: BackgroundQuery[dict[Plot, Curves]] = BackgroundQuery(rest=0.15)
        self.derived_query: BackgroundQuery[dict[Plot, Curves]] = BackgroundQuery(rest=0.5)
        self.finding: Finding | None = None
        self.exhibits: list[evidence_view.LinesView | evidence_view.SpreadView] = []
        self._of_finding: Plot | None = None
        self._scrolls_up = self._is_on_strip = False
        self._wanted: list[_Wanted] = [[], []]
        self._wanted_key: object = None
        self._band = self._band_envs()
        whose = "batch" if controls.report.clip is None else "clip"
        self._band_words = f"and the {'sample' if len(store.sample) else whose}'s 5 to 95%"

    def add(self, channel: str, component: str | int | None = None) -> Plot:
        picker = ChannelPicker(self._controls.store, channel, component, list(self._groups))
        self.plots.append(Plot(self._controls, picker))
        return self.plots[-1]

    def show_first(
        self, channel: str | None, component: str | int | None, finding: Finding | None = None
    ) -> None:
        """Puts a finding's evidence and its plot at the top, in place of the last finding's."""
        self.plots = [plot for plot in self.plots if plot is not self._of_finding]
        self.finding, self._of_finding, self._scrolls_up = finding, None, True
        exhibits, strip = finding.exhibits if finding else (), self._controls.run
        curves = () if strip is None else run_chart.names_of(strip.index)
        self._is_on_strip = finding is not None and finding.channel in curves
        self.exhibits = [evidence_view.view_of(self._controls, each) for each in exhibits]
        if channel is not None:
            self._of_finding = self.add(channel, component)
            self.plots.insert(0, self.plots.pop())

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        self.plots = [plot for plot in self.plots if not plot.is_removed]
        found = self._poll()
        if self._scrolls_up:
            self._scrolls_up = False
            ui.imgui.SetScrollY(0.0)
        ui.text(f"Env {controls.selected_env}", COLOURS[0])
        if controls.num_envs > 1:
            ui.same_line()
            ui.text(self._band_words, widgets.MUTED)
        widgets.progress_bar(ui, "plots", self.derived_query)
        first = self.plots[:1] if self._of_finding in self.plots else []
        if self.finding is not None:
            self._draw_evidence(ui, self.finding, has_plot=bool(first))
        for index, plot in enumerate(self.plots):
            if index == len(first) and self.finding is not None:
                ui.heading("Other plots")
            plot.draw(ui, f"plot{index}", found.get(plot), self._num_lines(plot.picker))
            if plot.picker.is_derived and len(self._band) < controls.num_envs:
                ui.text(f"The band is of {len(self._band)} envs.", widgets.MUTED)
        if ui.button(f"{widgets.ADD} Add a plot", enabled=len(self.plots) < _MAX_PLOTS):
            self.add("qpos", 0)
        ui.error(self.query.problem or self.derived_query.problem)

    def close(self) -> None:
        self.query.close()
        self.derived_query.close()
        picks = [plot.picker.picked for plot in self.plots if plot is not self._of_finding]
        if picks != self._first_picks:
            self._controls.workspace.plots = picks + self._absent

    def _default_picks(self) -> list[Picked]:
        fields = self._controls.store.layout.fields
        # With two axes, a channel is as likely to be a history of observations.
        images = [
            name for name, field in fields.items() if len(field.shape) > 2 and is_image(field.shape)
        ]
        reward = [name for name in ["reward"] if name in fields and not fields[name].shape]
        return [Picked(name) for name in (*images[:1], *reward, *list(self._groups)[:1], "qvel")]

    def _band_envs(self) -> np.ndarray:
        """Returns the envs over which the band of a derived channel is computed."""
        readable = self._controls.readable
        envs = np.arange(self._controls.num_envs) if readable is None else readable
        return envs[:: -(-len(envs) // _MAX_BAND_ENVS)]

    def _draw_evidence(self, ui: Widgets, finding: Finding, has_plot: bool) -> None:
        is_closed = ui.button(f"{widgets.REMOVE}###evidence", "Remove its plots", width=_BUTTON_EMS)
        ui.same_line()
        title = f"{finding.severity.capitalize()}: {finding.title or finding.kind}"
        ui.text(title, evidence_view.SEVERITY_COLOURS[finding.severity], wrap=True)
        for index, view in enumerate(self.exhibits):
            view.draw(ui, f"exhibit{index}")
        if not (self.exhibits or has_plot):
            ui.note("The run's strip has its curve." if self._is_on_strip else "No plot shows it.")
        if is_closed:
            self.show_first(None, None)

    def _num_lines(self, picker: ChannelPicker) -> int:
        """Returns how many rows a plot's legend has at least."""
        return self._group_sizes.get(picker.channel, 1)

    def _poll(self) -> dict[Plot, Curves]:
        """Returns the curves that have come, and asks for those that are out of date."""
        controls, store = self._controls, self._controls.store
        picks = [(plot, plot.picker.channel, plot.picker.name) for plot in self.plots]
        if self._wanted_key != picks:
            self._wanted_key, self._wanted = picks, [[], []]
            for plot in (each for each in self.plots if not each.is_image):
                entry = plot, self._measures(plot.picker), plot.picker.name
                self._wanted[plot.picker.is_derived].append(entry)
        (recorded, derived), position, cursor = (
            self._wanted,
            controls.selected,
            controls.report.step,
        )
        if derived and controls.trainer is not None:
            self._band = self._band_envs()
        band = self._band

        def of_recorded() -> dict[Plot, Curves]:
            return {
                plot: plot.fetcher.curves(store, own, name, position, cursor)
                for plot, own, name in recorded
            }

        def of_derived() -> dict[Plot, Curves]:
            return {
                plot: derived_curves(store, own[0], name, position, cursor, band)
                for plot, own, name in derived
            }

        moment, found = (store.revision, plotted_steps(store, "", cursor)), {}
        for query, wanted, job in (
            (self.query, recorded, of_recorded),
            (self.derived_query, derived, of_derived),
        ):
            query.poll((position, wanted), job, moment if wanted else None)
            found |= query.result_for((position, wanted)) or {}
        return found

    def _measures(self, picker: ChannelPicker) -> list[Measure]:
        if picker.channel in self._groups:
            return self._groups[picker.channel]
        return [search.measure_of(self._controls.store, picker.channel, picker.component)]


@functools.cache
def is_image(shape: tuple[int, ...]) -> bool:
    """Returns whether a shape is `[H, W]`, or has 1, 3 or 4 colours before or after those."""
    return _colours_last(np.broadcast_to(0, shape)) is not None


def pixels(*images: np.ndarray) -> np.ndarray:
    """Returns images of one shape side by side, as `[H, W, 3]` bytes.

    Bytes and values from 0 to 1 are shown as they are. Others, such as depths, are scaled from the
    least to the greatest of all. A value that is not finite is red. A small image is enlarged, so
    that it stays sharp.
    """
    image = np.hstack([each for each in map(_colours_last, images) if each is not None])
    image = np.broadcast_to(image[..., :3], (*image.shape[:2], 3))
    if image.dtype != np.uint8:
        is_finite = np.isfinite(image).all(axis=2, keepdims=True)
        image = np.where(is_finite, image.astype(float), np.nan)
        low, high = (np.nanmin(image), np.nanmax(image)) if is_finite.any() else (0, 1)
        if low < 0 or high > 1:
            image = (image - low) / ((high - low) or 1)
        image = np.where(is_finite, np.round(255 * image), [255, 0, 0]).astype(np.uint8)
    factor = max(_MIN_SHOWN_SIDE // max(image.shape[:2]), 1)
    return image.repeat(factor, axis=0).repeat(factor, axis=1)


def _colours_last(values: np.ndarray) -> np.ndarray | None:
    image = np.atleast_3d(np.squeeze(values))
    if image.ndim == 3 and image.shape[0] in _IMAGE_DEPTHS:
        image = np.moveaxis(image, 0, 2)
    is_valid = (
        image.ndim == 3
        and min(image.shape[:2]) >= _MIN_IMAGE_SIDE
        and image.shape[2] in _IMAGE_DEPTHS
    )
    return image if is_valid else None

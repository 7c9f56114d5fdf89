"""The Plots panel: the channels of the selected env against the percentiles of the batch."""

import dataclasses

import numpy as np

from batchstudio import errors
from batchstudio.analysis.ghost_store import GhostStore
from batchstudio.history import measures, search
from batchstudio.history.derived import Reading, find
from batchstudio.history.measures import Measure
from batchstudio.history.schema.channels import DIFFERENCE, GHOST
from batchstudio.history.store import Query, Store
from batchstudio.link.live_clips import BandsQuery
from batchstudio.link.trainer_controls import Availability, order
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.channel_picker import NORM, ChannelPicker, is_offered
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Picture, Widgets
from batchstudio.viewer.ui.workspace import Picked

TERMS, METRICS = "(reward terms)", "(all metrics)"
GROUPS = {TERMS: "metrics/reward/", METRICS: "metrics/"}
"""The plots of several channels, and what the names of those begin with."""

_PERCENTILES = (5, 50, 95)
_MAX_STEPS, _MAX_SERIES = 600, 48
# While a batch runs, a plot's lines keep their order and colours for this many steps.
_STEPS_IN_ORDER = 150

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
        self._picture = Picture(controls.upload_image)
        self._image_bytes: list[bytes] = []

    @property
    def is_image(self) -> bool:
        return self.picker.component is None and self._holds_image

    @property
    def _holds_image(self) -> bool:
        field = self._controls.store.layout.fields.get(self.picker.channel)
        return field is not None and is_image(field.shape)

    def draw(self, ui: Widgets, key: str, curves: Curves | None) -> None:
        self._draw_header(ui, key)
        if self.is_large:
            self._draw_large(ui, key, curves)
        elif self.is_image:
            self._draw_image(ui, _IMAGE_EMS)
        else:
            self._draw_chart(ui, key, curves, _CHART_EMS)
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
            ui.note(note)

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


class PlotsPanel:
    """The Plots panel. It fetches rows only while it is visible.

    Attributes:
        query: Fetches the curves of the recorded channels.
        derived_query: Computes those of the derived channels, which may take long.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        store = controls.store
        groups = {name: _group_measures(store, name) for name in GROUPS}
        self._groups = {name: members for name, members in groups.items() if members}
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
        self._of_finding: Plot | None = None

    def add(self, channel: str, component: str | int | None = None) -> Plot:
        picker = ChannelPicker(self._controls.store, channel, component, list(self._groups))
        self.plots.append(Plot(self._controls, picker))
        return self.plots[-1]

    def show_first(self, channel: str, component: str | int | None) -> None:
        """Puts a finding's plot at the top, in place of the last finding's."""
        self.plots = [plot for plot in self.plots if plot is not self._of_finding]
        self._of_finding = self.add(channel, component)
        self.plots.insert(0, self.plots.pop())

    def draw(self, ui: Widgets) -> None:
        controls, band = self._controls, self._band_envs()
        found = self._poll(self.query, None) | self._poll(self.derived_query, band)
        ui.text(f"Env {controls.selected_env}", COLOURS[0])
        if controls.num_envs > 1:
            ui.same_line()
            whose = "batch" if controls.report.clip is None else "clip"
            whose = "sample" if len(controls.store.sample) else whose
            ui.text(f"and the {whose}'s 5 to 95%", widgets.MUTED)
        widgets.progress_bar(ui, "plots", self.derived_query)
        self.plots = [plot for plot in self.plots if not plot.is_removed]
        for index, plot in enumerate(self.plots):
            plot.draw(ui, f"plot{index}", found.get(plot))
            if plot in found and plot.picker.is_derived and len(band) < controls.num_envs:
                ui.text(f"The band is of {len(band)} envs.", widgets.MUTED)
        ui.error(self.query.problem or self.derived_query.problem)
        if ui.button(f"{widgets.ADD} Add a plot", enabled=len(self.plots) < _MAX_PLOTS):
            self.add("qpos", 0)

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

    def _poll(
        self, query: BackgroundQuery[dict[Plot, Curves]], band: np.ndarray | None
    ) -> dict[Plot, Curves]:
        """Returns the curves of the derived channels if `band` is given, or else of the others."""
        store = self._controls.store
        position, cursor = self._controls.selected, self._controls.report.step
        plots = [plot for plot in self.plots if plot.picker.is_derived == (band is not None)]
        plots = [plot for plot in plots if not plot.is_image]
        wanted = [(plot, self._measures(plot.picker), plot.picker.name) for plot in plots]

        def job() -> dict[Plot, Curves]:
            return {
                plot: plot.fetcher.curves(store, own, name, position, cursor)
                if band is None
                else _derived_curves(store, own[0], name, position, cursor, band)
                for plot, own, name in wanted
            }

        moment = store.revision, _plotted_steps(store, "", cursor)
        query.poll((position, wanted), job, moment if plots else None)
        return query.result_for((position, wanted)) or {}

    def _measures(self, picker: ChannelPicker) -> list[Measure]:
        if picker.channel in self._groups:
            return self._groups[picker.channel]
        return [search.measure_of(self._controls.store, picker.channel, picker.component)]


class CurveFetcher:
    """Fetches the curves of recorded channels, for one plot."""

    def __init__(self) -> None:
        # The percentiles from the last fetch: their cache key, their steps and their values.
        self._bands: tuple[object, range, np.ndarray] = None, range(0), np.zeros((0, 3))
        self._order: tuple[object, list[str]] = None, []

    def curves(
        self, store: Store, wanted: list[Measure], name: str, position: int, cursor: int
    ) -> Curves:
        """Fetches one env's values and, for a single measure, the batch's percentiles.

        Percentiles are cached, so only those of new steps are requested.
        """
        # A trainer's clip has the env's rows, but percentiles only if they were ordered in time.
        has_bands = (
            len(wanted) == 1
            and len(store.env_ids) > 1
            and order(store, BandsQuery(wanted[0], _PERCENTILES)) is Availability.READY
        )
        store.warm(Query.BANDS, *(each.channel for each in wanted))
        with store.one_moment():
            steps = _plotted_steps(store, wanted[0].channel, cursor)
            key = store.revision, wanted
            requests = {
                m.channel: store.request(np.asarray(steps), np.array([position]), m.channel)
                for m in wanted
            }
            cached_key, cached_steps, bands = self._bands
            if cached_key == key and steps.start in cached_steps:
                bands = bands[steps.start - cached_steps.start :]
            else:
                bands = bands[:0]
            new_steps = np.asarray(steps[len(bands) :])
            new_bands = None
            if len(new_steps) and has_bands:
                new_bands = store.bands(wanted[0], new_steps, _PERCENTILES)
        values = [
            measures.values(each, lambda channel: requests[channel].result())[:, 0]
            for each in wanted
        ]
        if name in GROUPS:
            lines = dict(zip((each.channel for each in wanted), values, strict=True))
            order_key = key, position, steps.stop // _STEPS_IN_ORDER
            curves = self._of_group(store, GROUPS[name], steps, lines, order_key)
        else:
            curves = _of_one(store, wanted[0], name, steps, position, values[0])
        if not has_bands:
            return curves
        bands = np.concatenate([bands, new_bands.result()]) if new_bands else bands[: len(steps)]
        self._bands = key, steps, bands
        return dataclasses.replace(curves, bands=bands)

    def _of_group(
        self, store: Store, start: str, steps: range, lines: dict[str, np.ndarray], key: object
    ) -> Curves:
        """Gives each channel a colour, which the dashed line of its ghost shares."""
        prefix = GHOST if _has_ghost(store) else ""
        if self._order[0] != key:
            # The largest come first, and the order changes only with the key.
            values = np.array(list(lines.values()))
            sizes = np.where(np.isfinite(values), np.abs(values), np.inf).mean(axis=1)
            by_size = (
                list(lines)[i].removeprefix(prefix) for i in np.argsort(-sizes, kind="stable")
            )
            self._order = key, list(dict.fromkeys(by_size))
        series, notes, channels = [], [], self._order[1]
        colours = [*COLOURS, *[widgets.MUTED] * _MAX_SERIES]
        for channel, colour in zip(channels, colours[:_MAX_SERIES], strict=False):
            name = channel.removeprefix(start)
            if channel in lines:
                series.append(Series(name, lines[channel], colour))
            if prefix and prefix + channel in lines:
                series.append(Series(f"{name} (ghost)", lines[prefix + channel], colour, name))
            elif prefix:
                notes.append(f"The ghost has no {name}.")
        if len(channels) > _MAX_SERIES:
            notes.append(f"The {len(channels) - _MAX_SERIES:,} smallest are left out.")
        return Curves(steps, series, notes=notes)


def _group_measures(store: Store, name: str) -> list[Measure]:
    """Returns what one of `GROUPS` plots. In a comparison, that includes the ghost's channels."""
    starts = GROUPS[name], *[GHOST + GROUPS[name]] * _has_ghost(store)
    fields = store.layout.fields
    return [Measure(each) for each in fields if each.startswith(starts) and not fields[each].shape]


def _has_ghost(store: Store) -> bool:
    """Returns whether the rows are those of a comparison, which may have been saved."""
    return GHOST + "qpos" in store.layout.fields


def _saved_ghost(store: Store, measure: Measure, steps: range, position: int) -> np.ndarray:
    """Returns the ghost's values in a saved comparison, which lacks the ghost's model."""
    channel = GHOST + measure.channel
    if channel not in store.layout.fields:
        raise errors.Error(f"The saved ghost has no {measure.channel}.")
    if measure.component is not None:
        # The ghost's components may be in another order, and their names are not saved.
        raise errors.Error(f"Plot {channel} to see the ghost's.")
    values = search.read(store, channel, np.asarray(steps), np.array([position]))
    return measures.of_array(measure, values)[:, 0]


def _of_one(
    store: Store, measure: Measure, name: str, steps: range, position: int, values: np.ndarray
) -> Curves:
    """Returns the line of one measure, with the ghost's or else the reason why it has none."""
    own = Series(name, values, COLOURS[0])
    if not _has_ghost(store) or measure.channel.startswith((GHOST, DIFFERENCE)):
        return Curves(steps, [own])
    try:
        if isinstance(store, GhostStore):
            ghost = store.ghost_values(measure, steps, position)
        else:
            ghost = _saved_ghost(store, measure, steps, position)
    except errors.Error as error:
        return Curves(steps, [own], notes=[str(error)])
    return Curves(steps, [own, Series("ghost", ghost, COLOURS[1])])


def _derived_curves(
    store: Store, measure: Measure, name: str, position: int, cursor: int, band: np.ndarray
) -> Curves:
    """Computes one env's values of a derived channel, and the percentiles of the envs `band`."""
    positions = np.union1d(band, [position])
    store.warm(Query.ROWS)
    with store.one_moment():
        steps = _plotted_steps(store, measure.channel, cursor)
        reading = Reading(store, find(store, measure.channel), steps, positions)
    values = np.concatenate([measures.of_array(measure, each) for _, each in reading.blocks()])
    own = values[:, np.searchsorted(positions, position)]
    curves = _of_one(store, measure, name, steps, position, own)
    bands = measures.percentiles(values[:, np.isin(positions, band)], np.array(_PERCENTILES))
    return dataclasses.replace(curves, bands=bands if len(band) > 1 else None)


def _plotted_steps(store: Store, channel: str, cursor: int) -> range:
    """Returns the steps to plot: all of them, or at most `_MAX_STEPS` around the cursor.

    That range moves in jumps of a quarter of its length, rather than with every step.
    """
    steps = store.steps
    if len(steps) > 1 and steps.start == 0 and search.undefined_in_row_0(store, channel):
        steps = steps[1:]
    leap = _MAX_STEPS // 4
    stop = min(max((cursor // leap + 3) * leap, steps.start + _MAX_STEPS), steps.stop)
    return range(max(stop - _MAX_STEPS, steps.start), stop)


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

"""The Plots panel: the selected env's channels against the batch's percentiles."""

import numpy as np

from batchstudio import errors
from batchstudio.history import search
from batchstudio.history.derived import catalogue
from batchstudio.history.derived.reading import Reading
from batchstudio.history.query import measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.schema.channels import GHOST
from batchstudio.history.store import Query, Store
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import progress_bar
from batchstudio.viewer.panels.channel_picker import ChannelPicker
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

TERMS, METRICS = "(reward terms)", "(all metrics)"

_PERCENTILES = (5, 50, 95)
_MAX_STEPS, _MAX_PLOTS, _MAX_SERIES = 600, 8, 24
_HEIGHT = 7.0
# A derived channel costs a forward pass for each row, so its band is of this many envs at most.
_MAX_BAND_ENVS = 32


class Plot:
    """One chart, and the picker that chooses its channel."""

    def __init__(self, picker: ChannelPicker) -> None:
        self.picker = picker
        self.chart = Chart()
        # The percentiles from the last fetch: their cache key, their steps and their values.
        self._bands: tuple[object, range, np.ndarray] = None, range(0), np.zeros((0, 3))

    def curves(
        self, store: Store, wanted: list[Measure], name: str, position: int, cursor: int
    ) -> Curves:
        """Fetches one env's values and, for a single measure, the batch's percentiles.

        Percentiles are cached, so only those of new steps are requested.
        """
        has_bands = len(wanted) == 1 and len(store.env_ids) > 1
        names = [
            each.channel.rpartition("/")[2] if name in (TERMS, METRICS) else name for each in wanted
        ]
        ghost = wanted[0]._replace(channel=GHOST + wanted[0].channel)
        if store.origin.has_ghost and len(wanted) == 1 and ghost.channel in store.layout.fields:
            wanted, names = [*wanted, ghost], [name, "ghost"]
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
        series = [
            Series(
                names[index],
                measures.values(each, lambda channel: requests[channel].result())[:, 0],
                COLOURS[index % len(COLOURS)],
            )
            for index, each in enumerate(wanted)
        ]
        try:
            bands = (
                np.concatenate([bands, new_bands.result()]) if new_bands else bands[: len(steps)]
            )
        except errors.NotInHistoryError:
            raise
        except errors.Error:
            # A clip kept with the Hold button has the env's rows, but not the whole batch's.
            return Curves(steps, series)
        self._bands = key, steps, bands
        return Curves(steps, series, bands if has_bands else None)


def _derived_curves(
    store: Store, measure: Measure, name: str, position: int, cursor: int, band: np.ndarray
) -> Curves:
    """Computes one env's values of a derived channel, and the percentiles of the envs `band`."""
    positions = np.union1d(band, [position])
    store.warm(Query.ROWS)
    with store.one_moment():
        steps = _plotted_steps(store, measure.channel, cursor)
        reading = Reading(store, catalogue.find(store, measure.channel), steps, positions)
    values = np.concatenate([measures.of_array(measure, each) for _, each in reading.blocks()])
    series = Series(name, values[:, np.searchsorted(positions, position)], COLOURS[0])
    bands = measures.percentiles(values[:, np.isin(positions, band)], np.array(_PERCENTILES))
    return Curves(steps, [series], bands if len(band) > 1 else None)


class PlotsPanel:
    """The Plots panel. It fetches rows only while it is visible.

    Attributes:
        query: Fetches the curves of the recorded channels.
        derived_query: Computes those of the derived channels, which may take long.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        store = controls.store
        scalars = [name for name, field in store.layout.fields.items() if not field.shape]
        groups = {TERMS: "metrics/reward/", METRICS: "metrics/"}
        groups = {key: [n for n in scalars if n.startswith(start)] for key, start in groups.items()}
        self._groups = {key: names[:_MAX_SERIES] for key, names in groups.items() if names}
        first = ["reward"] if "reward" in scalars else []
        first += [*list(self._groups)[:1], "qvel"]
        self.plots = [Plot(ChannelPicker(store, name, list(self._groups))) for name in first]
        self.query: BackgroundQuery[dict[Plot, Curves]] = BackgroundQuery(rest=0.15)
        self.derived_query: BackgroundQuery[dict[Plot, Curves]] = BackgroundQuery(rest=0.5)
        self._of_finding: Plot | None = None

    def add(self, channel: str, component: str | int | None = None) -> Plot:
        self.plots.append(Plot(ChannelPicker(self._controls.store, channel, list(self._groups))))
        self.plots[-1].picker.choose(channel, component)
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
            ui.text(f"and the {whose}'s 5 to 95%", widgets.MUTED)
        progress_bar.draw(ui, "plots", self.derived_query)
        for index, plot in enumerate(list(self.plots)):
            self._draw(ui, f"plot{index}", plot, found.get(plot))
            if plot in found and plot.picker.is_derived and len(band) < controls.num_envs:
                ui.text(f"The band is of {len(band)} envs.", widgets.MUTED)
        if problem := self.query.problem or self.derived_query.problem:
            ui.text(problem, widgets.DANGER, wrap=True)
        if ui.button(f"{widgets.ADD} Add a plot", enabled=len(self.plots) < _MAX_PLOTS):
            self.add("qpos", 0)

    def close(self) -> None:
        self.query.close()
        self.derived_query.close()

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
        wanted = [(plot, self._measures(plot.picker), plot.picker.name) for plot in plots]

        def job() -> dict[Plot, Curves]:
            return {
                plot: plot.curves(store, own, name, position, cursor)
                if band is None
                else _derived_curves(store, own[0], name, position, cursor, band)
                for plot, own, name in wanted
            }

        moment = store.revision, _plotted_steps(store, "", cursor)
        found = query.poll((position, wanted), job, moment if plots else None)
        # Curves that take long would otherwise stay under the name of another env or channel.
        is_stale = query.result_key != (position, wanted) and band is not None
        return {} if found is None or query.problem or is_stale else found

    def _measures(self, picker: ChannelPicker) -> list[Measure]:
        if picker.channel in self._groups:
            return [Measure(name) for name in self._groups[picker.channel]]
        return [search.measure_of(self._controls.store, picker.channel, picker.component)]

    def _draw(self, ui: Widgets, key: str, plot: Plot, curves: Curves | None) -> None:
        picker = plot.picker
        room = ui.room / ui.em - 2.1
        cursor = self._controls.report.step
        picker.draw_channel(ui, key, room * 0.42 if picker.is_vector else room)
        if picker.is_vector:
            ui.same_line()
            picker.draw_component(ui, key, room * 0.58 - 0.4)
        ui.same_line()
        if ui.button(f"{widgets.REMOVE}###{key}gone", "Remove this plot", width=1.6):
            self.plots.remove(plot)
        picker.draw_contact_pair(ui, key)
        if (step := plot.chart.draw(ui, f"{key}chart", curves, cursor, _HEIGHT)) is not None:
            self._controls.seek(step)
        if curves is None:
            return
        index = min(max(cursor - curves.steps.start, 0), len(curves.steps) - 1)
        for each in curves.series:
            ui.text(ui.fitted(each.name, ui.room - 4.5 * ui.em), each.colour)
            ui.hint(widgets.number(each.values[index]))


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

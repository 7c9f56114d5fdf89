"""The Plots panel: the selected env's channels against the batch's percentiles."""

import numpy as np

from batchstudio import errors
from batchstudio.history.query import measures
from batchstudio.history.query.measures import Measure
from batchstudio.history.search import undefined_in_row_0
from batchstudio.history.store import Query, Store
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.channel_picker import ChannelPicker
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

TERMS, METRICS = "(reward terms)", "(all metrics)"

_PERCENTILES = (5, 50, 95)
_MAX_STEPS, _MAX_PLOTS, _MAX_SERIES = 600, 8, 24
_HEIGHT = 7.0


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
            if len(new_steps) and len(wanted) == 1:
                new_bands = store.bands(wanted[0], new_steps, _PERCENTILES)
        series = [
            Series(
                each.channel.rpartition("/")[2] if name in (TERMS, METRICS) else name,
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
        return Curves(steps, series, bands if len(wanted) == 1 else None)


class PlotsPanel:
    """The Plots panel. It fetches rows only while it is visible.

    Attributes:
        query: Fetches the curves of each plot.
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

    def add(self, channel: str, component: int | None = None) -> Plot:
        self.plots.append(Plot(ChannelPicker(self._controls.store, channel, list(self._groups))))
        self.plots[-1].picker.component = component
        return self.plots[-1]

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        position, cursor = controls.selected, controls.report.step
        wanted = [(plot, self._measures(plot.picker), plot.picker.name) for plot in self.plots]
        found = self.query.poll(
            (position, wanted),
            lambda: {
                plot: plot.curves(store, plot_measures, name, position, cursor)
                for plot, plot_measures, name in wanted
            },
            (store.revision, _plotted_steps(store, "", cursor)),
        )
        ui.text(f"Env {controls.selected_env}", COLOURS[0])
        ui.same_line()
        ui.text("and the batch's 5 to 95%", widgets.MUTED)
        for index, plot in enumerate(list(self.plots)):
            curves = found.get(plot) if found and not self.query.problem else None
            self._draw(ui, f"plot{index}", plot, curves)
        if self.query.problem:
            ui.text(self.query.problem, widgets.DANGER, wrap=True)
        if ui.button(f"{widgets.ADD} Add a plot", enabled=len(self.plots) < _MAX_PLOTS):
            self.add("qpos", 0)

    def close(self) -> None:
        self.query.close()

    def _measures(self, picker: ChannelPicker) -> list[Measure]:
        if picker.channel in self._groups:
            return [Measure(name) for name in self._groups[picker.channel]]
        return [measures.checked(self._controls.store.layout, picker.channel, picker.component)]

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
    if len(steps) > 1 and steps.start == 0 and undefined_in_row_0(store, channel):
        steps = steps[1:]
    leap = _MAX_STEPS // 4
    stop = min(max((cursor // leap + 3) * leap, steps.start + _MAX_STEPS), steps.stop)
    return range(max(stop - _MAX_STEPS, steps.start), stop)

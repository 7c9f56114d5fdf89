"""The Plots panel: the selected env's channels against the batch's percentiles."""

import numpy as np

from batchstudio.history import search
from batchstudio.history.query.measures import Measure
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import image_channels, plot_curves
from batchstudio.viewer.panels.channel_picker import ChannelPicker, is_offered
from batchstudio.viewer.panels.chart import COLOURS, Curves
from batchstudio.viewer.panels.plot import Plot
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets
from batchstudio.viewer.ui.workspace import Picked

_MAX_PLOTS = 8
# A derived channel costs a forward pass for each row, so its band is of this many envs at most.
_MAX_BAND_ENVS = 32


class PlotsPanel:
    """The Plots panel. It fetches rows only while it is visible.

    Attributes:
        query: Fetches the curves of the recorded channels.
        derived_query: Computes those of the derived channels, which may take long.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        store = controls.store
        groups = {name: plot_curves.group(store, name) for name in plot_curves.GROUPS}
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
        picker = ChannelPicker(self._controls.store, channel, list(self._groups))
        picker.choose(channel, component)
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
            name
            for name, field in fields.items()
            if len(field.shape) > 2 and image_channels.is_image(field.shape)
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
                else plot_curves.derived(store, own[0], name, position, cursor, band)
                for plot, own, name in wanted
            }

        moment = store.revision, plot_curves.plotted_steps(store, "", cursor)
        query.poll((position, wanted), job, moment if plots else None)
        return query.result_for((position, wanted)) or {}

    def _measures(self, picker: ChannelPicker) -> list[Measure]:
        if picker.channel in self._groups:
            return self._groups[picker.channel]
        return [search.measure_of(self._controls.store, picker.channel, picker.component)]

"""The Batch panel's heat map, which has a cell for every env, and its list of the worst envs."""

import math

import numpy as np

from batchstudio.history.schema.channels import DIFFERENCE, GHOST
from batchstudio.history.store import Store
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import heat_map_data
from batchstudio.viewer.panels.channel_picker import ChannelPicker, is_offered
from batchstudio.viewer.panels.heat_map_data import NOW, PALETTE, HeatMapData
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Area, Picture, Point, Widgets
from batchstudio.viewer.ui.workspace import Picked, Ranking

_REDUCES = (NOW, "min", "max", "mean", "sum")
# Each order is `Ranking.highest` and `Ranking.failures_first`.
_ORDERS = (False, True), (True, True), (False, False), (True, False)
_ORDER_NAMES = "failed, then lowest", "failed, then highest", "lowest first", "highest first"
_MAX_LISTED = 5
_MAX_MARKS = 64
_MAX_CELL_EMS = 1.6


class HeatMap:
    """Draws the heat map, its legend and the list of the worst envs.

    Attributes:
        ranking: What is shown. Change it with `choose`.
        query: Computes the `HeatMapData`.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        store, kept = controls.store, controls.workspace.ranking
        is_usable = kept and not store.origin.has_ghost and is_offered(store, kept.picked)
        self.ranking = kept if kept and is_usable else _first_ranking(store)
        self._picker = ChannelPicker(store, self.ranking.picked.channel)
        self._picker.choose(*self.ranking.picked)
        self.query: BackgroundQuery[HeatMapData] = BackgroundQuery(rest=0.25)
        self.area: Area | None = None
        self._map, self._legend = Picture(controls.upload_image), Picture(controls.upload_image)
        self._ramp = PALETTE[None]

    def choose(self, ranking: Ranking) -> None:
        if ranking != self.ranking:
            self.ranking = ranking
            self._picker.choose(*ranking.picked)
            if not self._controls.store.origin.has_ghost:
                self._controls.workspace.ranking = ranking

    def fill(self, which: str) -> None:
        """Fills the grid with the `worst`, the `best` or a `random` sample."""
        controls, data = self._controls, self.query.result
        order = np.random.default_rng().permutation(controls.num_envs)
        if which != "random" and data is not None and len(data.ranked):
            worst_first = data.ranked["position"]
            order = worst_first if which == "worst" else worst_first[::-1]
        controls.fill(order[: controls.grid.shown_nsim].tolist())

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        width = round(ui.room)
        self._draw_settings(ui)
        step, health = controls.report.step, controls.report.health_report.health
        ranking, layout = self.ranking, (_columns(controls.num_envs, width, ui.em), width)
        self.query.poll(
            (ranking, layout),
            lambda: heat_map_data.compute(store, ranking, step, health, controls.readable, *layout),
            (
                store.revision,
                store.steps,
                step if ranking.reduce == NOW else None,
                health.tobytes(),
            ),
        )
        widgets.progress_bar(ui, "heat", self.query)
        data = self.query.result_for((ranking, layout))
        if self.query.problem:
            ui.text(self.query.problem, widgets.WARNING, wrap=True)
        if data is not None:
            controls.ranking = data.ranked["position"]
            self._draw_cells(ui, data)
            self._draw_legend(ui, data)
            if 0 < len(data.ranked) < controls.num_envs:
                text = f"Only the clip's {len(data.ranked)} envs. {controls.way_to_all_envs}"
                ui.text(text, widgets.MUTED, wrap=True)
            is_of_ghost = ranking.picked.channel.startswith((GHOST, DIFFERENCE))
            if store.origin.has_ghost and not is_of_ghost:
                ui.text("These values are without the ghost.", widgets.MUTED, wrap=True)
            self._draw_worst(ui, data)

    def _draw_settings(self, ui: Widgets) -> None:
        room, picker = ui.room / ui.em, self._picker
        _, reduce, highest, failures_first = self.ranking
        if picker.draw_channel(ui, "heat", room - 5.2):
            highest, failures_first = "reward" not in picker.channel, False
            if reduce in ("min", "max"):
                reduce = "max" if highest else "min"
        ui.same_line()
        if (picked := ui.choice("reduce", reduce, _REDUCES, 4.8)) is not None:
            reduce = _REDUCES[picked]
            # Of a reward, the lowest is the worst however it is reduced.
            if "reward" not in picker.channel:
                highest = {"min": False, "max": True}.get(reduce, highest)
        ui.tip("Each env's value at the cursor, or over all the steps in the history")
        if picker.is_vector:
            picker.draw_component(ui, "heat", room)
        picker.draw_contact_pair(ui, "heat")
        self.choose(Ranking(picker.picked, reduce, highest, failures_first))

    def _draw_cells(self, ui: Widgets, data: HeatMapData) -> None:
        controls, columns = self._controls, data.columns
        side, rows = ui.room / columns, math.ceil(controls.num_envs / columns)
        area = self.area = ui.area("map", rows * side / ui.em, self._map.showing(data.pixels))
        paint = ui.painter()

        def corners(position: int, least: float) -> tuple[Point, Point]:
            row, column = divmod(position, columns)
            half = max(side, least) / 2
            x, y = area.x + (column + 0.5) * side, area.y + (row + 0.5) * side
            return (x - half, y - half), (x + half, y + half)

        for position in data.failed.tolist() if len(data.failed) <= _MAX_MARKS else ():
            paint.outline(*corners(position, 0.3 * ui.em), widgets.WARNING, ui.em / 8)
        for position in data.unhealthy[:_MAX_MARKS].tolist():
            # The white dot marks the cell for people who see red as dark.
            low, high = corners(position, 0.45 * ui.em)
            paint.box(low, high, widgets.DANGER)
            paint.disc(
                np.add(low, high).dot(0.5).tolist(), max(side / 5, 0.1 * ui.em), widgets.WHITE
            )
        paint.outline(*corners(controls.selected, 0.5 * ui.em), (0.0, 0.0, 0.0, 1.0), ui.em / 4)
        paint.outline(*corners(controls.selected, 0.5 * ui.em), widgets.WHITE, ui.em / 9)
        column, row = int((area.mouse[0] - area.x) // side), int((area.mouse[1] - area.y) // side)
        position = row * columns + column
        if area.hovered and 0 <= column < columns and 0 <= position < controls.num_envs:
            is_ranked = position in data.ranked["position"]
            value = data.text(data.values[position]) if is_ranked else "not computed"
            text = f"env {controls.store.env_ids[position]}: {value}"
            text += ", failed" if position in data.failed else ""
            ui.popup(f"{text}, unhealthy" if position in data.unhealthy else text)
            if area.clicked:
                controls.jump(position)

    def _draw_legend(self, ui: Widgets, data: HeatMapData) -> None:
        low, high = data.span
        if low == high:
            has_any = np.isfinite(np.delete(data.values, data.unhealthy)).any()
            ui.text(f"All are {data.text(low)}" if has_any else "", widgets.MUTED)
        else:
            ui.picture(self._legend.showing(self._ramp), ui.room, 0.4 * ui.em)
            ui.text(data.text(low), widgets.MUTED)
        if len(data.unhealthy):
            ui.same_line()
            ui.text(f"   {len(data.unhealthy):,} unhealthy", widgets.DANGER)
        elif len(data.failed):
            ui.same_line()
            ui.text(f"   {len(data.failed):,} failed", widgets.WARNING)
        if low != high:
            ui.hint(data.text(high))

    def _draw_worst(self, ui: Widgets, data: HeatMapData) -> None:
        controls, ranking = self._controls, self.ranking
        ui.label("Worst")
        ui.same_line(3.5)
        shown = _ORDERS.index((ranking.highest, ranking.failures_first))
        picked = ui.choice("order", _ORDER_NAMES[shown], _ORDER_NAMES, ui.room / ui.em)
        if picked is not None:
            self.choose(Ranking(ranking.picked, ranking.reduce, *_ORDERS[picked]))
        for index, (position, step, value, finite) in enumerate(data.worst(_MAX_LISTED).tolist()):
            env, has_failed = controls.store.env_ids[position], position in data.failed
            cells = (0.7, f"env {env}"), (5.3, data.text(value)), (9.2, f"step {step:,}")
            colour = widgets.WARNING if has_failed else None
            if not finite or position in data.unhealthy:
                colour = widgets.DANGER
            if ui.item(f"worst{index}", cells, position == controls.selected, colour):
                controls.jump(position, step)
            ui.tip("Go to its first failure" if has_failed else "Go to that env and step")
        ui.label("Grid")
        for at, which in ((3.5, "worst"), (0, "best"), (0, "random")):
            ui.same_line(at)
            if ui.button(which, "Fill the grid with these"):
                self.fill(which)


def _first_ranking(store: Store) -> Ranking:
    """Returns a ranking that tells envs apart. A reward that is clipped has one minimum in all."""
    prefix = DIFFERENCE if store.origin.has_ghost else ""
    if prefix + "reward" in store.layout.fields:
        return Ranking(Picked(prefix + "reward"), "mean", False, not prefix)
    return Ranking(Picked(prefix + "qpos" if prefix else "qvel"), "max", True, not prefix)


def _columns(count: int, width: int, em: float) -> int:
    """Returns the number of columns for a map about twice as wide as it is high.

    A cell is at least one pixel wide, and at most `_MAX_CELL_EMS`.
    """
    return max(
        min(math.ceil(math.sqrt(2 * count)), width), math.ceil(width / (_MAX_CELL_EMS * em)), 1
    )

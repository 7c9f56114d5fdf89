"""The Batch panel's heat map, which has a cell for every env, and its list of the worst envs."""

import dataclasses
import math

import numpy as np

from batchstudio.history import search
from batchstudio.history.schema.channels import DIFFERENCE
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import progress_bar
from batchstudio.viewer.panels.channel_picker import ChannelPicker
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Area, Picture, Widgets

NOW = "now"

_REDUCES = (NOW, "min", "max", "mean", "sum")
# Points along the viridis colour map, whose lightness rises steadily even for colour-blind people.
_ANCHORS = np.array(
    [(68, 1, 84), (65, 68, 135), (42, 120, 142), (34, 168, 132), (122, 209, 81), (253, 231, 37)]
)
PALETTE = np.column_stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_ANCHORS)), c) for c in _ANCHORS.T]
).astype(np.uint8)
UNHEALTHY = (255, 40, 40)
_BLANK = (45, 47, 52)
_MAX_LISTED = 5
_MAX_MARKS = 64
_MAX_CELL_EMS = 1.6


@dataclasses.dataclass(frozen=True, eq=False)
class HeatMapData:
    """The data of one heat map: a value for every env, and the image.

    Attributes:
        ranked: The envs as `measures.RANKED` records, the worst first.
        values: Each env's value, by its position in `env_ids`.
        span: The values at the two ends of the palette.
        unhealthy: The positions of the unhealthy envs.
        pixels: The image, whose cells are square and in reading order.
        columns: The number of cells across the image.
    """

    ranked: np.ndarray
    values: np.ndarray
    span: tuple[float, float]
    unhealthy: np.ndarray
    pixels: np.ndarray
    columns: int


class HeatMap:
    """Draws the heat map, its legend and the list of the worst envs.

    Attributes:
        picker: The channel and component that are shown.
        reduce: How each env's steps are reduced to one value, or `NOW` for the cursor's step.
        highest: Whether the highest values are the worst.
        query: Computes the `HeatMapData`.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        has_reward = "reward" in controls.store.layout.fields
        self.picker = ChannelPicker(controls.store, "reward" if has_reward else "qvel")
        self.reduce, self.highest = ("min", False) if has_reward else ("max", True)
        if controls.store.origin.has_ghost:
            by_reward = DIFFERENCE + "reward" in controls.store.layout.fields
            self.picker.choose(DIFFERENCE + ("reward" if by_reward else "qpos"))
            self.reduce, self.highest = ("mean", False) if by_reward else ("max", True)
        self.query: BackgroundQuery[HeatMapData] = BackgroundQuery(rest=0.25)
        self.area: Area | None = None
        self._map, self._legend = Picture(controls.upload_image), Picture(controls.upload_image)
        self._ramp = PALETTE[None]

    def fill(self, which: str) -> None:
        """Fills the grid with the `worst`, the `best` or a `random` sample."""
        controls, data = self._controls, self.query.result
        order = np.random.default_rng().permutation(controls.num_envs)
        if which != "random" and data is not None and len(data.ranked):
            worst_first = data.ranked["position"]
            order = worst_first if which == "worst" else worst_first[::-1]
        controls.fill(order[: controls.grid.shown_nsim].tolist())

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        width = round(ui.room)
        self._draw_settings(ui)
        step, health = controls.report.step, controls.report.health_report.health
        what = self.picker.channel, self.picker.component, self.reduce, self.highest
        layout = _columns(controls.num_envs, width, ui.em), width
        data = self.query.poll(
            (what, layout),
            lambda: self._compute(*what, *layout, step, health),
            (
                controls.store.revision,
                controls.store.steps,
                step if self.reduce == NOW else None,
                health.tobytes(),
            ),
        )
        progress_bar.draw(ui, "heat", self.query)
        if self.query.problem:
            ui.text(self.query.problem, widgets.WARNING, wrap=True)
        # A quick answer replaces the old map with no flicker. A slow one must not leave it on show.
        is_stale = self.query.result_key != (what, layout)
        if data is not None and not (is_stale and (self.picker.is_derived or self.query.problem)):
            controls.ranking = data.ranked["position"]
            self._draw_cells(ui, data)
            self._draw_legend(ui, data)
            if 0 < len(data.ranked) < controls.num_envs:
                text = f"Computed for the clip's {len(data.ranked)} envs. Pause training for all."
                ui.text(text, widgets.MUTED, wrap=True)
            self._draw_worst(ui, data)

    def _draw_settings(self, ui: Widgets) -> None:
        room = ui.room / ui.em
        if self.picker.draw_channel(ui, "heat", room - 5.2):
            self.highest = "reward" not in self.picker.channel
            if self.reduce in ("min", "max"):
                self.reduce = "max" if self.highest else "min"
        ui.same_line()
        if (picked := ui.choice("reduce", self.reduce, _REDUCES, 4.8)) is not None:
            self.reduce = _REDUCES[picked]
            self.highest = {"min": False, "max": True}.get(self.reduce, self.highest)
        ui.tip("Each env's value at the cursor, or over all the steps in the history")
        if self.picker.is_vector:
            self.picker.draw_component(ui, "heat", room)
        self.picker.draw_contact_pair(ui, "heat")

    def _compute(
        self,
        channel: str,
        component: int | None,
        reduce: str,
        highest: bool,
        columns: int,
        width: int,
        step: int,
        health: np.ndarray,
    ) -> HeatMapData:
        store, count = self._controls.store, self._controls.num_envs
        measure = search.measure_of(store, channel, component)
        steps, reduction = ([step], "last") if reduce == NOW else (None, reduce)
        among = self._controls.readable
        if among is not None and not search.is_derived(store, measure):
            # A clip ranks the batch only over all of its steps, so "now" is its newest step.
            steps = None
        ranked = search.rank(store, measure, steps, reduction, count, highest, among)
        values = np.full(count, np.nan)
        values[ranked["position"]] = ranked["value"]
        unhealthy = np.zeros(count, bool)
        unhealthy[ranked["position"]] = ~ranked["finite"]
        unhealthy[np.flatnonzero(health)] = True
        healthy = np.isfinite(ranked["value"]) & ~unhealthy[ranked["position"]]
        low, high = _palette_range(ranked["value"][healthy])
        # If the range is empty, every env gets the middle of the palette.
        shade_range = [0.5, 0.5] if low == high else [0.0, 1.0]
        shades = np.nan_to_num(np.interp(values, [low, high], shade_range))
        rows = math.ceil(count / columns)
        colours = np.full((rows * columns, 3), _BLANK, np.uint8)
        colours[ranked["position"]] = PALETTE[(255 * shades[ranked["position"]]).astype(int)]
        colours[:count][unhealthy] = UNHEALTHY
        pixels = _enlarged(colours.reshape(-1, columns, 3), width)
        return HeatMapData(ranked, values, (low, high), np.flatnonzero(unhealthy), pixels, columns)

    def _draw_cells(self, ui: Widgets, data: HeatMapData) -> None:
        controls, columns = self._controls, data.columns
        side, rows = ui.room / columns, math.ceil(controls.num_envs / columns)
        area = self.area = ui.area("map", rows * side / ui.em, self._map.showing(data.pixels))
        paint = ui.painter()

        def corners(position: int, least: float) -> tuple[widgets.Point, widgets.Point]:
            row, column = divmod(position, columns)
            half = max(side, least) / 2
            x, y = area.x + (column + 0.5) * side, area.y + (row + 0.5) * side
            return (x - half, y - half), (x + half, y + half)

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
            value = widgets.number(data.values[position]) if is_ranked else "not computed"
            text = f"env {controls.store.env_ids[position]}: {value}"
            ui.popup(f"{text}, unhealthy" if position in data.unhealthy else text)
            if area.clicked:
                controls.jump(position)

    def _draw_legend(self, ui: Widgets, data: HeatMapData) -> None:
        ui.picture(self._legend.showing(self._ramp), ui.room, 0.4 * ui.em)
        ui.text(widgets.number(data.span[0]), widgets.MUTED)
        if len(data.unhealthy):
            ui.same_line()
            ui.text(f"   {len(data.unhealthy):,} unhealthy", widgets.DANGER)
        ui.hint(widgets.number(data.span[1]))

    def _draw_worst(self, ui: Widgets, data: HeatMapData) -> None:
        controls = self._controls
        ui.label("Worst")
        ui.same_line(3.5)
        orders = "lowest first", "highest first"
        shown = "highest first" if self.highest else "lowest first"
        if (picked := ui.choice("order", shown, orders, 9)) is not None:
            self.highest = bool(picked)
        listed = data.ranked[:_MAX_LISTED].tolist()
        for index, (position, step, value, finite) in enumerate(listed):
            env = controls.store.env_ids[position]
            cells = (0.7, f"env {env}"), (5.3, widgets.number(value)), (9.2, f"step {step:,}")
            if ui.item(
                f"worst{index}",
                cells,
                position == controls.selected,
                None if finite else widgets.DANGER,
            ):
                controls.jump(position, step)
            ui.tip("Go to that env and step")
        ui.label("Grid")
        for at, which in ((3.5, "worst"), (0, "best"), (0, "random")):
            ui.same_line(at)
            if ui.button(which, "Fill the grid with these"):
                self.fill(which)


def _palette_range(ordered: np.ndarray) -> list[float]:
    """Returns the low and the high end of the palette, for sorted values.

    It leaves out the most extreme 0.5% at each end, unless all the rest are equal. Otherwise, one
    diverging env would use up the whole palette.
    """
    if not len(ordered):
        return [0.0, 0.0]
    cut = len(ordered) // 200
    if ordered[cut] == ordered[-1 - cut]:
        cut = 0
    return sorted(ordered[[cut, -1 - cut]].tolist())


def _columns(count: int, width: int, em: float) -> int:
    """Returns the number of columns for a map about twice as wide as it is high.

    A cell is at least one pixel wide, and at most `_MAX_CELL_EMS`.
    """
    return max(
        min(math.ceil(math.sqrt(2 * count)), width), math.ceil(width / (_MAX_CELL_EMS * em)), 1
    )


def _enlarged(cells: np.ndarray, width: int) -> np.ndarray:
    """Scales the map to `width` pixels, with lines between the cells if they are large enough."""
    side = width / cells.shape[1]
    down, across = (
        np.minimum((np.arange(max(round(count * side), 1)) + 0.5) / side, count - 1).astype(int)
        for count in cells.shape[:2]
    )
    pixels = cells[down][:, across]
    if side >= 6:
        pixels[np.diff(down, append=-1) != 0] = pixels[:, np.diff(across, append=-1) != 0] = _BLANK
    return pixels

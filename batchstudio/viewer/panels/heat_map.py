"""The heat map of the Batch panel, which has a cell for every env, and its list of the worst."""

import dataclasses
import functools
import math

import numpy as np

from batchstudio.history import measures, search
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.schema.channels import DIFFERENCE, GHOST
from batchstudio.history.store import Store
from batchstudio.link.live_clips import RankQuery
from batchstudio.link.trainer_controls import Availability, order
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.channel_picker import ChannelPicker, is_offered
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Area, Colour, Picture, Pixel, Widgets
from batchstudio.viewer.ui.workspace import Picked, Ranking

NOW = "now"

# Points along the viridis colour map, whose lightness rises steadily even for colour-blind people.
_ANCHORS = np.array(
    [(68, 1, 84), (65, 68, 135), (42, 120, 142), (34, 168, 132), (122, 209, 81), (253, 231, 37)]
)
_PALETTE = np.column_stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_ANCHORS)), c) for c in _ANCHORS.T]
).astype(np.uint8)
UNHEALTHY = (255, 40, 40)
_BLANK = (45, 47, 52)
EQUAL = (120, 124, 132)
# Sums in single precision differ by about this share through rounding alone.
_ROUNDING, _LEAST_DIFFERENCE = 1e-5, 1e-12

_REDUCES = (NOW, "min", "max", "mean", "sum")
# Each order is `Ranking.highest` and `Ranking.failures_first`.
_ORDERS = (False, True), (True, True), (False, False), (True, False)
_ORDER_NAMES = "failed, then lowest", "failed, then highest", "lowest first", "highest first"
_MAX_LISTED = 5
_MAX_MARKS = 64
_MAX_CELL_EMS = 1.6


@dataclasses.dataclass(frozen=True, eq=False)
class HeatMapData:
    """The data of one heat map.

    Attributes:
        ranked: The envs as `measures.RANKED` records, the worst first.
        values: Each env's value, by its position in `env_ids`.
        span: The values at the two ends of the palette. They are equal if all envs are alike.
        unhealthy: The positions of the unhealthy envs.
        failed: The positions of the envs that have failed, if those come first.
        pixels: The image, whose cells are square and in reading order.
        columns: The number of cells across the image.
    """

    ranked: np.ndarray
    values: np.ndarray
    span: tuple[float, float]
    unhealthy: np.ndarray
    failed: np.ndarray
    pixels: np.ndarray
    columns: int

    def text(self, value: float) -> str:
        """Formats a value with enough digits to tell the two ends of the palette apart."""
        return widgets.number(value, self._digits)

    @functools.cached_property
    def _digits(self) -> int:
        return widgets.digits_to_tell_apart(*self.span)

    @functools.cached_property
    def listed(self) -> list[tuple[int, int, str, Colour | None, bool]]:
        """The worst envs: each one's position, step, value, colour, and whether it has failed."""
        rows = []
        for position, step, value, finite in self.worst(_MAX_LISTED).tolist():
            has_failed = position in self.failed
            colour = widgets.WARNING if has_failed else None
            if not finite or position in self.unhealthy:
                colour = widgets.DANGER
            rows.append((position, step, self.text(value), colour, has_failed))
        return rows

    def worst(self, count: int) -> np.ndarray:
        """Returns the first of `ranked`. If all values are alike, none is worse for its value."""
        first, (low, high) = self.ranked[:count], self.span
        stands_out = np.isin(first["position"], np.concatenate([self.failed, self.unhealthy]))
        return first[stands_out] if low == high else first


def _compute(
    store: Store,
    ranking: Ranking,
    step: int,
    health: np.ndarray,
    readable: np.ndarray | None,
    columns: int,
    width: int,
) -> HeatMapData | None:
    """Computes a map that is `width` pixels wide, or returns None until a clip brings its values.

    Args:
        store: The rows.
        ranking: What to show.
        step: The cursor.
        health: Each env's `health`.
        readable: The envs whose rows can be read, if that is not all of them.
        columns: The number of cells across.
        width: The width of the image.
    """
    count = len(store.env_ids)
    measure = search.measure_of(store, *ranking.picked)
    steps, reduce = (
        (range(step, step + 1), "last") if ranking.reduce == NOW else (None, ranking.reduce)
    )
    ranked = _rank(store, measure, steps, reduce, ranking.highest, readable)
    failures = np.zeros(0, measures.RANKED)
    if ranking.failures_first:
        failures = _rank(store, measures.FAILED, None, "max", True, readable)
    if ranked is None or failures is None:
        return None
    values = np.full(count, np.nan)
    values[ranked["position"]] = ranked["value"]
    unhealthy = np.zeros(count, bool)
    unhealthy[ranked["position"]] = ~ranked["finite"]
    unhealthy[np.flatnonzero(health)] = True
    healthy = np.isfinite(ranked["value"]) & ~unhealthy[ranked["position"]]
    low, high = _palette_range(ranked["value"][healthy])

    colours = np.full((math.ceil(count / columns) * columns, 3), _BLANK, np.uint8)
    shades = np.nan_to_num(np.interp(ranked["value"], [low, high], [0, 255])).astype(int)
    colours[ranked["position"]] = EQUAL if low == high else _PALETTE[shades]
    colours[:count][unhealthy] = UNHEALTHY
    pixels = _enlarged(colours.reshape(-1, columns, 3), width)

    if ranking.failures_first:
        seen = failures if readable is not None else _with_lead(store, failures, unhealthy)
        ranked = measures.failures_first(ranked, seen)
    failed = failures["position"][failures["value"] > 0]
    return HeatMapData(
        ranked, values, (low, high), np.flatnonzero(unhealthy), failed, pixels, columns
    )


def _with_lead(store: Store, failures: np.ndarray, unhealthy: np.ndarray) -> np.ndarray:
    """Replaces each fall whose start has left the history by the env's next, if it has one."""
    later = store.steps[round(1 / store.origin.dt) :]
    if not (store.steps.start and later):
        return failures
    found = search.rank(store, measures.FAILED, later, "max", len(store.env_ids), highest=True)
    found = found[(found["value"] > 0) & ~unhealthy[found["position"]]]
    return np.concatenate([found, failures[~np.isin(failures["position"], found["position"])]])


def _rank(
    store: Store,
    measure: measures.Measure,
    steps: range | None,
    reduce: str,
    highest: bool,
    readable: np.ndarray | None,
) -> np.ndarray | None:
    """Ranks all envs, or only a clip's own where the trainer cannot be asked about the others.

    It returns None if it has ordered the ranking, and the next clip will bring it.
    """
    count = len(store.env_ids)
    if readable is None or search.is_derived(store, measure):
        return search.rank(store, measure, steps, reduce, count, highest, readable)
    if steps is None:
        match order(store, RankQuery(measure, reduce, count, highest)):
            case Availability.READY:
                return search.rank(store, measure, None, reduce, count, highest)
            case Availability.COMING:
                return None
    clip = MemoryStore.copied(store, steps or store.steps, readable)
    ranked = search.rank(clip, measure, None, reduce, count, highest)
    ranked["position"] = readable[ranked["position"]]
    return ranked


def _palette_range(ordered: np.ndarray) -> list[float]:
    """Returns the low and the high end of the palette, for sorted values.

    It leaves out the most extreme 0.5% at each end, unless all the rest are alike. Otherwise, one
    diverging env would use up the whole palette. Values that differ only by rounding give one end.
    """
    if not len(ordered):
        return [0.0, 0.0]
    for cut in (len(ordered) // 200, 0):
        low, high = sorted(ordered[[cut, -1 - cut]].tolist())
        if not math.isclose(low, high, rel_tol=_ROUNDING, abs_tol=_LEAST_DIFFERENCE):
            return [low, high]
    return [float(ordered[0])] * 2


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
        self._picker = ChannelPicker(store, *self.ranking.picked)
        self.query: BackgroundQuery[HeatMapData | None] = BackgroundQuery(rest=0.25)
        self.area: Area | None = None
        self._map, self._legend = Picture(controls.upload_image), Picture(controls.upload_image)
        self._ramp = _PALETTE[None]

    def choose(self, ranking: Ranking) -> None:
        if ranking != self.ranking:
            self.ranking = ranking
            self._picker.choose(*ranking.picked)
            if not self._controls.store.origin.has_ghost:
                self._controls.workspace.ranking = ranking

    def fill(self, which: str) -> None:
        """Fills the grid with the `worst`, the `best` or a `random` sample."""
        controls, data = self._controls, self.query.result
        positions = np.random.default_rng().permutation(controls.num_envs)
        if which != "random" and data is not None and len(data.ranked):
            worst_first = data.ranked["position"]
            positions = worst_first if which == "worst" else worst_first[::-1]
        controls.fill(positions[: controls.grid.shown_nsim].tolist())

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        width = round(ui.room)
        self._draw_settings(ui)
        step, health = controls.report.step, controls.report.health_report.health
        ranking, layout = self.ranking, (_columns(controls.num_envs, width, ui.em), width)
        cursor = step if ranking.reduce == NOW else None
        self.query.poll(
            (ranking, layout),
            lambda: _compute(store, ranking, step, health, controls.readable, *layout),
            (store.revision, store.steps, cursor, health.tobytes(), controls.takes_clips),
        )
        widgets.progress_bar(ui, "heat", self.query)
        data = self.query.result_for((ranking, layout))
        # Each part keeps its room while there is no data, so that nothing moves when that comes.
        if data is None:
            height = _map_ems(ui, controls.num_envs, layout[0])
            with ui.column("no map", 0, height):
                ui.text(self.query.problem, widgets.WARNING, wrap=True)
        else:
            controls.ranking = data.ranked["position"]
            self._draw_cells(ui, data)
        self._draw_legend(ui, data)
        is_of_ghost = ranking.picked.channel.startswith((GHOST, DIFFERENCE))
        if store.origin.has_ghost and not is_of_ghost:
            ui.note("These values are without the ghost.")
        self._draw_worst(ui, data)
        if data is not None and 0 < len(data.ranked) < controls.num_envs:
            ui.note(f"Only the clip's {len(data.ranked)} envs. {controls.way_to_all_envs}")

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
        side, height = ui.room / columns, _map_ems(ui, controls.num_envs, columns)
        area = self.area = ui.area("map", height, self._map.showing(data.pixels))
        paint = ui.painter()

        def corners(position: int, least: float) -> tuple[Pixel, Pixel]:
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

    def _draw_legend(self, ui: Widgets, data: HeatMapData | None) -> None:
        low, high = (0, 0) if data is None else data.span
        ui.area("legend", 0.4, None if low == high else self._legend.showing(self._ramp))
        if data is None:
            ui.text("")
            return
        if low == high:
            has_any = np.isfinite(np.delete(data.values, data.unhealthy)).any()
            ui.text(f"All are {data.text(low)}" if has_any else "", widgets.MUTED)
        else:
            ui.text(data.text(low), widgets.MUTED)
        if len(data.unhealthy):
            ui.same_line()
            ui.text(f"   {len(data.unhealthy):,} unhealthy", widgets.DANGER)
        elif len(data.failed):
            ui.same_line()
            ui.text(f"   {len(data.failed):,} failed", widgets.WARNING)
        if low != high:
            ui.hint(data.text(high))

    def _draw_worst(self, ui: Widgets, data: HeatMapData | None) -> None:
        controls, ranking = self._controls, self.ranking
        ui.label("Worst")
        ui.same_line(3.5)
        shown = _ORDERS.index((ranking.highest, ranking.failures_first))
        picked = ui.choice("order", _ORDER_NAMES[shown], _ORDER_NAMES, ui.room / ui.em)
        if picked is not None:
            self.choose(Ranking(ranking.picked, ranking.reduce, *_ORDERS[picked]))
        listed = [] if data is None else data.listed
        for index, (position, step, value, colour, has_failed) in enumerate(listed):
            env = controls.store.env_ids[position]
            cells = (0.7, f"env {env}"), (5.3, value), (9.2, f"step {step:,}")
            if ui.item(f"worst{index}", cells, position == controls.selected, colour):
                controls.jump(position, step)
            ui.tip("Go to its failure" if has_failed else "Go to that env and step")
        for _ in range(len(listed), min(_MAX_LISTED, controls.num_envs)):
            ui.text("")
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


def _map_ems(ui: Widgets, count: int, columns: int) -> float:
    """Returns the height of the map, which is a whole number of pixels."""
    return max(round(math.ceil(count / columns) * ui.room / columns), 4) / ui.em


def _columns(count: int, width: int, em: float) -> int:
    """Returns the number of columns for a map about twice as wide as it is high.

    A cell is at least one pixel wide, and at most `_MAX_CELL_EMS`.
    """
    return max(
        min(math.ceil(math.sqrt(2 * count)), width), math.ceil(width / (_MAX_CELL_EMS * em)), 1
    )

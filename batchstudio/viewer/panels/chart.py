"""A small line chart over steps. Its pixels are computed again only when something changes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Area, Colour, Painter, Pixel, Widgets

# Okabe and Ito's colours, which colour-blind people can tell apart.
COLOURS: tuple[Colour, ...] = tuple(
    (r / 255, g / 255, b / 255, 1.0)
    for r, g, b in (
        *((40, 150, 240), (230, 159, 0), (0, 158, 115), (204, 121, 167)),
        *((213, 94, 0), (86, 180, 233), (190, 175, 30)),
    )
)
_BAND_PIXELS, _LINE_PIXELS, _DASH_PIXELS = 4, 2, 5
_TIP_PIXELS = 0.05
_LABEL_EMS = 1.15
_LEAST_LOGARITHMIC = 1e-9
_MAX_IN_TOOLTIP = 3
_MAX_DASHES = 100
# Values in single precision that differ by this share differ only in their last digit.
_ROUNDING = 3e-7


class Series(NamedTuple):
    """One line. `ghost_of` names the line whose ghost it is, and such a line is dashed."""

    name: str
    values: np.ndarray
    colour: Colour
    ghost_of: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Curves:
    """The data of one chart.

    Attributes:
        steps: The steps along the x axis.
        series: The lines, each with a value for each step.
        bands: `[steps, 3]`, a low, the middle and a high percentile over the envs.
        logarithmic: Whether the y axis is logarithmic.
        notes: Sentences that say which lines are missing, and why.
        marks_gaps: Whether a named line's values that are not finite are marked as bad numbers.
    """

    steps: range
    series: Sequence[Series]
    bands: np.ndarray | None = None
    logarithmic: bool = False
    notes: Sequence[str] = ()
    marks_gaps: bool = True


class Scale(NamedTuple):
    """A y axis: the lowest and the highest value that it shows."""

    low: float
    high: float
    logarithmic: bool = False

    @classmethod
    def of(cls, *charts: Curves) -> "Scale":
        """Returns the axis on which some curves fit. It is logarithmic if the first asks for it."""
        parts = [_without_spikes(each.bands) for each in charts if each.bands is not None]
        parts += [line.values for each in charts for line in each.series]
        shown = np.concatenate([np.zeros(0), *parts])
        if logarithmic := charts[0].logarithmic:
            shown = np.maximum(shown, _LEAST_LOGARITHMIC)
        finite = shown[np.isfinite(shown)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        return cls(low, low if math.isclose(low, high, rel_tol=_ROUNDING) else high, logarithmic)

    def labels(self) -> list[str]:
        """Returns the lowest value as text, and then the highest if that is another."""
        digits = widgets.digits_to_tell_apart(self.low, self.high)
        return [widgets.number(each, digits) for each in dict.fromkeys((self.low, self.high))]

    def pixels(self, values: np.ndarray, top: float, bottom: float) -> np.ndarray:
        """Returns the heights of values. Those beyond the axis are at its ends."""
        low, high, values = self.low, self.high, np.asarray(values, float)
        values = np.where(np.isfinite(values), values.clip(low, high), np.nan)
        if self.logarithmic and high > low:
            low, high, values = math.log(low), math.log(high), np.log(values)
        shares = (values - low) / (high - low) if high > low else 0 * values + 0.5
        return bottom - (bottom - top) * shares


class ChartShapes:
    """Boxes, lines and texts whose pixels are computed once, to be drawn in many frames."""

    def __init__(self, ui: Widgets) -> None:
        self._paint, self._em = ui.painter(), ui.em
        self._boxes: list[tuple[list[Any], list[Any], Colour]] = []
        self._lines: list[tuple[str, list[Any], Colour, float]] = []
        self._texts: list[tuple[Pixel, str, Colour]] = []

    def add_boxes(self, corners: ArrayLike, colour: Colour) -> None:
        """Takes the left, top, right and bottom of each box."""
        corners = np.reshape(corners, (-1, 4))
        corners, points = corners[np.isfinite(corners).all(axis=1)], self._paint.points
        self._boxes.append((points(corners[:, :2]), points(corners[:, 2:]), colour))

    def add_text(self, x: float, y: float, text: str, colour: Colour = widgets.MUTED) -> None:
        self._texts.append(((round(x), round(y)), text, colour))

    def add_curves(
        self, curves: Curves, xs: np.ndarray, scale: Scale, top: float, bottom: float
    ) -> None:
        """Adds a band and its lines between two heights. `xs` has the pixel of each step."""
        # The first series is the most important, so it is drawn last, on top.
        series = list(curves.series)[::-1]
        if curves.bands is not None and len(curves.bands):
            series.insert(0, Series("", curves.bands[:, 1], widgets.MUTED))
            lows, _, highs = scale.pixels(curves.bands, top, bottom).T
            self.add_boxes(_band(xs, highs, lows), widgets.faded(widgets.MUTED, 0.3))
        for each in series:
            heights = scale.pixels(each.values, top, bottom)
            # A gap is a run of values that are not finite. Its start and its stop alternate here.
            gap_edges = np.flatnonzero(np.diff(np.isfinite(heights), prepend=True, append=True))
            width = max(self._em / (16 if each.colour == widgets.MUTED else 10), 1)
            for run in filter(len, np.split(np.column_stack([xs, heights]), gap_edges)[::2]):
                line, name = _thinned(run), each.ghost_of or each.name
                self._lines += [
                    (name, self._paint.points(_with_flat_tips(piece)), each.colour, width)
                    for piece in (_dashes(line) if each.ghost_of else [line])
                ]
            if each.name and len(gap_edges) and curves.marks_gaps:
                lefts, rights = xs[gap_edges[::2]] - 1, xs[gap_edges[1::2] - 1] + 1
                corners = np.column_stack(np.broadcast_arrays(lefts, top, rights, bottom))
                self.add_boxes(corners, widgets.faded(widgets.DANGER, 0.25))

    def draw(self, paint: Painter) -> None:
        for lows, highs, colour in self._boxes:
            paint.boxes(lows, highs, colour)
        for _, points, colour, width in self._lines:
            paint.line(points, colour, width)
        for corner, text, colour in self._texts:
            paint.text(corner, text, colour)

    def emphasise(self, paint: Painter, line: str, text_colour: Colour) -> None:
        """Draws a line and its ghost again, thicker. A grey one gets the colour of text."""
        for name, points, colour, _ in self._lines:
            if name == line:
                paint.line(points, text_colour if colour == widgets.MUTED else colour, self._em / 5)


class Chart:
    """Draws `Curves`, with a vertical line at the cursor.

    Attributes:
        hovered: The index of the step under the mouse, if the mouse is over the chart.
        emphasised: The name of a series to draw thicker. The chart sets it while it is hovered.
    """

    def __init__(self, dt: float | None = None) -> None:
        """With `dt`, the seconds of one step, the chart has a time axis below it."""
        self._dt = dt
        self.hovered: int | None = None
        self.emphasised = ""
        self._layout_key: object = None
        self._layout: tuple[ChartShapes, Scale] | None = None

    def draw(
        self, ui: Widgets, key: str, curves: Curves | None, cursor: int, height: float
    ) -> int | None:
        """Draws the chart, and returns the step that the user is pressing on, if any."""
        area, paint, em, ink = ui.area(key, height), ui.painter(), ui.em, ui.text_colour
        if self._dt is not None:
            area = area._replace(height=area.height - em)
        paint.background(area, widgets.faded(ink, 0.06))
        if curves is None:
            return None
        # The labels have a line of their own above and below the curves.
        top, bottom = area.y + _LABEL_EMS * em, area.y + area.height - _LABEL_EMS * em
        layout_key = curves, area.rect, em, ink
        if self._layout is None or self._layout_key != layout_key:
            self._layout_key = layout_key
            self._layout = self._laid_out(ui, area, curves, top, bottom)
        (shapes, scale), steps = self._layout, curves.steps
        index = round(min(max((area.mouse[0] - area.x) / area.width, 0), 1) * (len(steps) - 1))
        self.hovered = index if area.hovered else None
        if area.hovered:
            values = np.array([each.values[index] for each in curves.series])
            self._describe(ui, curves, index, scale.pixels(values, top, bottom) - area.mouse[1])
        shapes.draw(paint)
        if self.emphasised:
            shapes.emphasise(paint, self.emphasised, ink)
            self.emphasised = ""
        if cursor >= steps.start:
            share = min((cursor - steps.start) / max(steps[-1] - steps.start, 1), 1)
            x = area.x + (area.width - 1) * share
            paint.box((x, top - 2), (x + 1, bottom + 2), widgets.faded(ink, 0.7))
        return steps[index] if area.pressed else None

    def _describe(self, ui: Widgets, curves: Curves, index: int, offsets: np.ndarray) -> None:
        """Shows the values under the mouse. Of many lines, it shows only the nearest."""
        named = [each for each in curves.series if each.name]
        if len(named) > _MAX_IN_TOOLTIP:
            named = [curves.series[int(np.nan_to_num(np.abs(offsets), nan=np.inf).argmin())]]
            self.emphasised = named[0].ghost_of or named[0].name
        step = curves.steps[index]
        time = f", {format_seconds(step * self._dt, self._dt)}" if self._dt else ""
        lines = [f"{each.name}: {widgets.number(each.values[index])}" for each in named]
        if curves.bands is not None:
            lines.append("5, 50, 95%: " + ", ".join(map(widgets.number, curves.bands[index])))
        ui.popup("\n".join([f"step {step:,}{time}", *lines]))

    def _laid_out(
        self, ui: Widgets, area: Area, curves: Curves, top: float, bottom: float
    ) -> tuple[ChartShapes, Scale]:
        shapes, scale, steps, dt = ChartShapes(ui), Scale.of(curves), curves.steps, self._dt
        below = area.y + area.height
        for y, text in zip((below - ui.em, area.y), scale.labels(), strict=False):
            shapes.add_text(area.x + 3, y, text)
        if dt is not None:
            widest, grid = ui.text_width(format_seconds(steps[-1] * dt, dt)) + 1.5 * ui.em, []
            for step, text in time_ticks(steps[0], steps[-1], dt, area.width / widest):
                x = round(area.x + area.width * (step - steps[0]) / max(len(steps) - 1, 1))
                width = ui.text_width(text)
                left = min(max(x - width / 2, area.x), area.x + area.width - width)
                shapes.add_text(left, below, text)
                grid.append((x, top, x + 1, bottom))
            shapes.add_boxes(grid, widgets.faded(ui.text_colour, 0.08))
        xs = area.x + np.linspace(0, area.width, len(steps))
        shapes.add_curves(curves, xs, scale, top, bottom)
        return shapes, scale


def _without_spikes(bands: np.ndarray) -> np.ndarray:
    """Returns a band's values without its rare spikes, which would flatten the lines."""
    ordered = np.sort(bands[np.isfinite(bands)])
    cut = len(ordered) // 100
    return ordered[cut : len(ordered) - cut]


def _band(xs: np.ndarray, tops: np.ndarray, bottoms: np.ndarray) -> np.ndarray:
    """Returns the corners of a band's boxes. Each costs a call, so equal neighbours are joined."""
    columns = np.column_stack(_spans(xs, tops.round(), bottoms.round(), _BAND_PIXELS))
    lefts, tops, bottoms = columns[np.diff(columns[:, 1:], axis=0, prepend=np.nan).any(axis=1)].T
    return np.column_stack([lefts, tops, np.append(lefts[1:], xs[-1]), bottoms])


def _with_flat_tips(points: np.ndarray) -> np.ndarray:
    """Splits each turn of over 90 degrees in two, and makes a lone point a short line.

    ImGui mitres a line's corners. At a sharp one the line thins to nothing, and shows as dots.
    """
    if len(points) == 1:
        return points + np.array([[-1, 0], [1, 0]])
    moves = np.diff(points, axis=0)
    is_tip = np.concatenate([[False], (moves[:-1] * moves[1:]).sum(axis=1) < 0, [False]])
    split = np.repeat(points, 1 + is_tip, axis=0)
    split[np.cumsum(1 + is_tip)[is_tip] - 1, 0] += _TIP_PIXELS
    return split


def _spans(
    xs: np.ndarray, tops: np.ndarray, bottoms: np.ndarray, pixels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Groups points into columns `pixels` wide, and returns each one's left, top and bottom."""
    starts = np.unique((xs - xs[0]) // pixels, return_index=True)[1]
    return np.round(xs[starts]), np.fmin.reduceat(tops, starts), np.fmax.reduceat(bottoms, starts)


def _dashes(points: np.ndarray) -> list[np.ndarray]:
    """Cuts a line into dashes of equal length along it. A very long one has longer dashes."""
    if len(points) < 2:
        return [points]
    along = np.append(0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1)))
    dash = max(_DASH_PIXELS, along[-1] / _MAX_DASHES)
    dashes = []
    for start in np.arange(0, along[-1], 1.7 * dash):
        inside = along[(along > start) & (along < start + dash)]
        stops = [start, *inside, start + dash]
        dashes.append(np.column_stack([np.interp(stops, along, axis) for axis in points.T]))
    return dashes


def _thinned(points: np.ndarray) -> np.ndarray:
    """Reduces a line to about one point for each pixel, and keeps every spike."""
    if len(points) < 2 or len(points) <= 1.5 * np.ptp(points[:, 0]):
        return points
    xs, tops, bottoms = _spans(points[:, 0], points[:, 1], points[:, 1], _LINE_PIXELS)
    rising = (np.diff(tops, append=tops[-1]) < 0)[:, None]
    heights = np.where(rising, np.column_stack([bottoms, tops]), np.column_stack([tops, bottoms]))
    return np.column_stack([(xs[:, None] + [0, 1]).ravel(), heights.ravel()])


def time_ticks(first: int, last: int, dt: float, most: float) -> list[tuple[float, str]]:
    """Returns at most about `most` round times between two steps, each as a step and a label."""
    least = max((last - first) * dt / max(most, 1), dt)
    interval = round_interval(least)
    counts = range(math.ceil(first * dt / interval), math.floor(last * dt / interval + 1e-9) + 1)
    return [(n * interval / dt, format_seconds(n * interval, interval)) for n in counts]


def round_interval(least: float) -> float:
    """Returns the next number from `least` on that is 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(n * power for n in (1, 2, 5, 10) if n * power >= least * 0.999)


def format_seconds(time: float, interval: float) -> str:
    """Formats a time with as many decimal places as steps of `interval` need."""
    decimals = max(-math.floor(math.log10(interval) + 1e-6), 0)
    return f"{time:,.{decimals}f} s"

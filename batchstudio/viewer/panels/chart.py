"""A small line chart over steps. Its pixels are computed again only when something changes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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
        bands: `[steps, 3]`, the batch's low, middle and high percentiles.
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
        self._layout_key: tuple[Curves, tuple[float, ...], float] | None = None
        self._lines: list[tuple[str, list[Any], Colour, float]] = []
        self._boxes: list[tuple[list[Any], list[Any], Colour]] = []
        self._labels: list[tuple[Pixel, str]] = []
        self._heights = np.zeros((0, 0))

    def draw(
        self, ui: Widgets, key: str, curves: Curves | None, cursor: int, height: float
    ) -> int | None:
        """Draws the chart, and returns the step that the user is pressing on, if any."""
        area, paint = ui.area(key, height), ui.painter()
        if self._dt is not None:
            area = area._replace(height=area.height - ui.em)
        paint.background(area, widgets.faded(ui.text_colour, 0.06))
        if curves is None:
            return None
        layout_key = curves, area.rect, ui.em
        if self._layout_key != layout_key:
            self._layout_key = layout_key
            self._lay_out(ui, area, curves)
        steps = curves.steps
        index = round(min(max((area.mouse[0] - area.x) / area.width, 0), 1) * (len(steps) - 1))
        self.hovered = index if area.hovered else None
        if area.hovered:
            self._describe(ui, curves, index, area.mouse[1])
        for lows, highs, colour in self._boxes:
            paint.boxes(lows, highs, colour)
        for _, points, colour, width in self._lines:
            paint.line(points, colour, width)
        for name, points, colour, _ in self._lines if self.emphasised else ():
            if name == self.emphasised:
                paint.line(points, ui.text_colour if colour == widgets.MUTED else colour, ui.em / 5)
        self.emphasised = ""
        for corner, text in self._labels:
            paint.text(corner, text, widgets.MUTED)
        if cursor >= steps.start:
            x = area.x + (area.width - 1) * min(
                (cursor - steps.start) / max(steps[-1] - steps.start, 1), 1
            )
            paint.box(
                (x, area.y), (x + 1, area.y + area.height), widgets.faded(ui.text_colour, 0.7)
            )
        return steps[index] if area.pressed else None

    def _describe(self, ui: Widgets, curves: Curves, index: int, y: float) -> None:
        """Shows the values under the mouse. Of many lines, it shows only the nearest."""
        named = [each for each in curves.series if each.name]
        if len(named) > _MAX_IN_TOOLTIP:
            distances = np.nan_to_num(np.abs(self._heights[:, index] - y), nan=np.inf)
            named = [curves.series[int(distances.argmin())]]
            self.emphasised = named[0].ghost_of or named[0].name
        step = curves.steps[index]
        time = f", {format_seconds(step * self._dt, self._dt)}" if self._dt else ""
        lines = [f"{each.name}: {widgets.number(each.values[index])}" for each in named]
        if curves.bands is not None:
            lines.append("batch 5, 50, 95%: " + ", ".join(map(widgets.number, curves.bands[index])))
        ui.popup("\n".join([f"step {step:,}{time}", *lines]))

    def _lay_out(self, ui: Widgets, area: Area, curves: Curves) -> None:
        """Computes the pixels of the lines and boxes, and the labels of the axes."""
        paint = ui.painter()
        scaled = _logarithm if curves.logarithmic else np.asarray
        bands = np.zeros((0, 3)) if curves.bands is None else curves.bands
        shown = scaled(
            np.concatenate([_without_spikes(bands), *(each.values for each in curves.series)])
        )
        finite = shown[np.isfinite(shown)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        if math.isclose(low, high, rel_tol=_ROUNDING):
            high = low
        least, most = (10**low, 10**high) if curves.logarithmic else (low, high)
        digits, bottom = widgets.digits_to_tell_apart(least, most), area.y + area.height
        self._labels = [((area.x + 3, bottom - ui.em), widgets.number(least, digits))]
        if high > low:
            self._labels.append(((area.x + 3, area.y), widgets.number(most, digits)))
        xs = area.x + np.linspace(0, area.width, len(curves.steps))

        # The labels have a line of their own above and below the curves.
        def ys(values: np.ndarray) -> np.ndarray:
            fractions = (
                (scaled(values) - low) / (high - low) if high > low else 0 * scaled(values) + 0.5
            )
            heights = bottom - ui.em - (area.height - 2 * ui.em) * fractions
            return np.where(np.isfinite(heights), heights.clip(area.y, bottom), np.nan)

        self._lines, self._boxes = [], []
        if self._dt is not None:
            self._add_time_axis(ui, area, curves.steps, self._dt)
        self._heights = np.array([ys(each.values) for each in curves.series])
        # The first series is the most important, so it is drawn last, on top.
        series = list(curves.series)[::-1]
        if len(bands):
            band_low, band_middle, band_high = bands.T
            series.insert(0, Series("", band_middle, widgets.MUTED))
            lefts, tops, bottoms = _spans(xs, ys(band_high), ys(band_low), _BAND_PIXELS)
            rights = np.append(lefts[1:], area.x + area.width)
            self._add_boxes(paint, lefts, tops, rights, bottoms, widgets.faded(widgets.MUTED, 0.3))
        for each in series:
            heights = ys(each.values)
            # A gap is a run of values that are not finite. Its start and its stop alternate here.
            gap_edges = np.flatnonzero(np.diff(np.isfinite(heights), prepend=True, append=True))
            width = ui.em / (16 if each.colour == widgets.MUTED else 10)
            for run in np.split(np.column_stack([xs, heights]), gap_edges)[::2]:
                self._lines += [
                    (each.ghost_of or each.name, paint.points(piece), each.colour, width)
                    for piece in (_dashes(_thinned(run)) if each.ghost_of else [_thinned(run)])
                ]
            if each.name and len(gap_edges) and curves.marks_gaps:
                lefts, rights = xs[gap_edges[::2]] - 1, xs[gap_edges[1::2] - 1] + 1
                top = np.full_like(lefts, area.y)
                colour = widgets.faded(widgets.DANGER, 0.25)
                self._add_boxes(paint, lefts, top, rights, top + area.height, colour)

    def _add_time_axis(self, ui: Widgets, area: Area, steps: range, dt: float) -> None:
        bottom, paint = area.y + area.height, ui.painter()
        widest = ui.text_width(format_seconds(steps[-1] * dt, dt)) + 1.5 * ui.em
        for step, text in time_ticks(steps[0], steps[-1], dt, area.width / widest):
            x = area.x + area.width * (step - steps[0]) / max(len(steps) - 1, 1)
            width = ui.text_width(text)
            left = min(max(x - width / 2, area.x), area.x + area.width - width)
            self._labels.append(((round(left), bottom), text))
            corners = np.array([[x, area.y, x + 1, bottom]]).round()
            self._add_boxes(paint, *corners.T, colour=widgets.faded(ui.text_colour, 0.08))

    def _add_boxes(
        self,
        paint: Painter,
        left: np.ndarray,
        top: np.ndarray,
        right: np.ndarray,
        bottom: np.ndarray,
        colour: Colour,
    ) -> None:
        corners = np.column_stack([left, top, right, bottom])
        corners = corners[np.isfinite(corners).all(axis=1)]
        self._boxes.append((paint.points(corners[:, :2]), paint.points(corners[:, 2:]), colour))


def _without_spikes(bands: np.ndarray) -> np.ndarray:
    """Returns a band's values without its rare spikes, which would flatten the lines."""
    ordered = np.sort(bands[np.isfinite(bands)])
    cut = len(ordered) // 100
    return ordered[cut : len(ordered) - cut]


def _logarithm(values: np.ndarray) -> np.ndarray:
    return np.log10(np.maximum(values, 1e-9))


def _spans(
    xs: np.ndarray, tops: np.ndarray, bottoms: np.ndarray, pixels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Groups points into columns `pixels` wide, and returns each one's left, top and bottom."""
    starts = np.unique((xs - xs[0]) // pixels, return_index=True)[1]
    return np.round(xs[starts]), np.fmin.reduceat(tops, starts), np.fmax.reduceat(bottoms, starts)


def _dashes(points: np.ndarray) -> list[np.ndarray]:
    """Cuts a line into dashes of equal length along it. A very long one has longer dashes."""
    if len(points) < 2:
        return []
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
    power = 10.0 ** math.floor(math.log10(least))
    interval = next(n * power for n in (1, 2, 5, 10) if n * power >= least * 0.999)
    counts = range(math.ceil(first * dt / interval), math.floor(last * dt / interval + 1e-9) + 1)
    return [(n * interval / dt, format_seconds(n * interval, interval)) for n in counts]


def format_seconds(time: float, interval: float) -> str:
    """Formats a time with as many decimal places as steps of `interval` need."""
    decimals = max(-math.floor(math.log10(interval) + 1e-6), 0)
    return f"{time:,.{decimals}f} s"

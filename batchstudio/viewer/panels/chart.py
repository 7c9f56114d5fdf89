"""A small line chart over steps. Its pixels are computed again only when something changes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Area, Colour, Widgets

# Okabe and Ito's colours, which colour-blind people can tell apart.
COLOURS: tuple[Colour, ...] = tuple(
    (r / 255, g / 255, b / 255, 1.0)
    for r, g, b in (
        *((40, 150, 240), (230, 159, 0), (0, 158, 115), (204, 121, 167)),
        *((213, 94, 0), (86, 180, 233), (190, 175, 30)),
    )
)
_BAND_PIXELS, _LINE_PIXELS = 4, 2


class Series(NamedTuple):
    name: str
    values: np.ndarray
    colour: Colour


@dataclasses.dataclass(frozen=True, eq=False)
class Curves:
    """The data of one chart.

    Attributes:
        steps: The steps along the x axis.
        series: The lines, each with a value for each step.
        bands: `[steps, 3]`, the batch's low, middle and high percentiles.
        logarithmic: Whether the y axis is logarithmic.
    """

    steps: range
    series: Sequence[Series]
    bands: np.ndarray | None = None
    logarithmic: bool = False


class Chart:
    """Draws `Curves`, with a vertical line at the cursor."""

    def __init__(self) -> None:
        self._layout_key: tuple[Curves, tuple[float, ...], float] | None = None
        self._lines: list[tuple[list[Any], Colour, float]] = []
        self._boxes: list[tuple[list[Any], list[Any], Colour]] = []
        self._axis_labels = "", ""

    def draw(
        self, ui: Widgets, key: str, curves: Curves | None, cursor: int, height: float
    ) -> int | None:
        """Draws the chart, and returns the step that the user is pressing on, if any."""
        area, paint = ui.area(key, height), ui.painter()
        right, bottom = area.x + area.width, area.y + area.height
        paint.box((area.x, area.y), (right, bottom), widgets.faded(ui.ink, 0.06), 3)
        if curves is None:
            return None
        layout_key = curves, area.rect, ui.em
        if self._layout_key != layout_key:
            self._layout_key = layout_key
            self._lay_out(ui, area, curves)
        for lows, highs, colour in self._boxes:
            paint.boxes(lows, highs, colour)
        for points, colour, width in self._lines:
            paint.line(points, colour, width)
        for y, text in zip((bottom - ui.em, area.y), self._axis_labels, strict=True):
            paint.text((area.x + 3, y), text, widgets.MUTED)
        steps = curves.steps
        if cursor >= steps.start:
            x = area.x + (area.width - 1) * min(
                (cursor - steps.start) / max(steps[-1] - steps.start, 1), 1
            )
            paint.box((x, area.y), (x + 1, bottom), widgets.faded(ui.ink, 0.7))
        index = round(min(max((area.mouse[0] - area.x) / area.width, 0), 1) * (len(steps) - 1))
        if area.hovered:
            ui.popup(_tooltip(curves, index))
        return steps[index] if area.pressed else None

    def _lay_out(self, ui: Widgets, area: Area, curves: Curves) -> None:
        """Computes the pixels of the lines and boxes, and the labels of the y axis."""
        paint = ui.painter()
        scaled = _logarithm if curves.logarithmic else np.asarray
        bands = np.zeros((0, 3)) if curves.bands is None else curves.bands
        shown = scaled(np.concatenate([bands.ravel(), *(each.values for each in curves.series)]))
        finite = shown[np.isfinite(shown)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        least, most = (10**low, 10**high) if curves.logarithmic else (low, high)
        self._axis_labels = widgets.number(least), widgets.number(most) if high > low else ""
        xs = area.x + np.linspace(0, area.width, len(curves.steps))

        # The labels have a line of their own above and below the curves.
        def ys(values: np.ndarray) -> np.ndarray:
            fractions = (
                (scaled(values) - low) / (high - low) if high > low else 0 * scaled(values) + 0.5
            )
            return area.y + area.height - ui.em - (area.height - 2 * ui.em) * fractions

        self._lines, self._boxes = [], []
        series = list(curves.series)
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
                self._lines.append((paint.points(_thinned(run)), each.colour, width))
            if each.name and len(gap_edges):
                lefts, rights = xs[gap_edges[::2]] - 1, xs[gap_edges[1::2] - 1] + 1
                top = np.full_like(lefts, area.y)
                colour = widgets.faded(widgets.DANGER, 0.25)
                self._add_boxes(paint, lefts, top, rights, top + area.height, colour)

    def _add_boxes(
        self,
        paint: widgets.Painter,
        left: np.ndarray,
        top: np.ndarray,
        right: np.ndarray,
        bottom: np.ndarray,
        colour: Colour,
    ) -> None:
        corners = np.column_stack([left, top, right, bottom])
        corners = corners[np.isfinite(corners).all(axis=1)]
        self._boxes.append((paint.points(corners[:, :2]), paint.points(corners[:, 2:]), colour))


def _logarithm(values: np.ndarray) -> np.ndarray:
    return np.log10(np.maximum(values, 1e-9))


def _spans(
    xs: np.ndarray, tops: np.ndarray, bottoms: np.ndarray, pixels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Groups points into columns `pixels` wide, and returns each one's left, top and bottom."""
    starts = np.unique((xs - xs[0]) // pixels, return_index=True)[1]
    return np.round(xs[starts]), np.fmin.reduceat(tops, starts), np.fmax.reduceat(bottoms, starts)


def _thinned(points: np.ndarray) -> np.ndarray:
    """Reduces a line to about one point for each pixel, and keeps every spike."""
    if len(points) < 2 or len(points) <= 1.5 * np.ptp(points[:, 0]):
        return points
    xs, tops, bottoms = _spans(points[:, 0], points[:, 1], points[:, 1], _LINE_PIXELS)
    rising = (np.diff(tops, append=tops[-1]) < 0)[:, None]
    heights = np.where(rising, np.column_stack([bottoms, tops]), np.column_stack([tops, bottoms]))
    return np.column_stack([(xs[:, None] + [0, 1]).ravel(), heights.ravel()])


def _tooltip(curves: Curves, index: int) -> str:
    named = (each for each in curves.series if each.name)
    lines = [f"{each.name}: {widgets.number(each.values[index])}" for each in named]
    if curves.bands is not None:
        lines.append("batch 5, 50, 95%: " + ", ".join(map(widgets.number, curves.bands[index])))
    return "\n".join([f"step {curves.steps[index]:,}", *lines])

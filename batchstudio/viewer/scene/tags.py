"""The text over the scene: the labels of envs and ghosts, the overlays' notes, and notices."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np

from batchstudio.overlays.canvas import SceneLabel
from batchstudio.viewer.scene.camera import Screen
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Colour, Painter, Pixel, Widgets

PLAIN: Colour = (0.08, 0.09, 0.11, 0.6)
_BLACK: Colour = (0.0, 0.0, 0.0, 1.0)
_NOTICE: Colour = (0.55, 0.3, 0.02, 0.95)
_MAX_NOTE_LINES = 8


def draw_envs(
    ui: Widgets, paint: Painter, screen: Screen, feet: np.ndarray, tags: list[tuple[str, Colour]]
) -> None:
    """Labels each env at the pixel of its feet. Over its head, it would cover the env behind."""
    em = ui.em
    pixels = feet + np.array([0.0, 0.3 * em])
    distances = screen.off_centre(pixels).tolist()
    for (text, fill), middle, distance in zip(tags, pixels.tolist(), distances, strict=True):
        if distance <= 1:
            _draw_tag(paint, middle, text, ui.text_width(text), em, fill, widgets.WHITE)


def draw_ghosts(
    ui: Widgets, paint: Painter, screen: Screen, heads: np.ndarray, labels: Sequence[SceneLabel]
) -> None:
    """Names ghosts over the pixels of their heads, or at the scene's edge if they have left it."""
    em, (left, top, width, height) = ui.em, screen.uncovered
    for row, (label, (x, y)) in enumerate(zip(labels, heads.tolist(), strict=True)):
        if math.isfinite(x + y):
            text = ui.fitted(label.text, width - 2 * em, keep_end=False)
            size = ui.text_width(text)
            x = min(max(x, left + size / 2 + em), left + width - size / 2 - em)
            y = min(max(y - 2 * em, top + 2.4 * em), top + height - em) - 1.4 * em * row
            _draw_tag(paint, (x, y), text, size, em, (*label.rgb, 0.9), _BLACK)


def draw_notes(ui: Widgets, paint: Painter, screen: Screen, notes: list[str]) -> None:
    """Shows lines of text in the lower left corner of the scene."""
    em, (x, y, width, height) = ui.em, screen.uncovered
    lines = [line for note in notes for line in ui.lines(note, width - 2 * em)[:3]]
    for index, line in enumerate(reversed(lines[:_MAX_NOTE_LINES])):
        left, top = round(x + em / 2), round(y + height - (1.8 + 1.3 * index) * em)
        paint.box((left, top), (left + ui.text_width(line) + em, top + round(1.3 * em)), PLAIN)
        paint.text((left + round(em / 2), top + round(0.15 * em)), line, widgets.WHITE)


def announce(ui: Widgets, screen: Screen, text: str) -> None:
    """Shows a notice at the top of the scene."""
    x, y, width, _ = screen.uncovered
    em, paint = ui.em, ui.scene_painter()
    lines = textwrap.wrap(text, max(int(1.5 * width / em), 20), max_lines=4)
    half, middle = max(map(ui.text_width, lines)) / 2, x + width / 2
    bottom = y + (1.8 + 1.2 * len(lines)) * em
    paint.box((middle - half - em, y + em), (middle + half + em, bottom), _NOTICE, em / 3)
    for index, line in enumerate(lines):
        corner = round(middle - half), round(y + (1.5 + 1.2 * index) * em)
        paint.text(corner, line, widgets.WHITE)


def _draw_tag(
    paint: Painter, middle: Pixel, text: str, width: float, em: float, fill: Colour, ink: Colour
) -> None:
    (x, y), wide, tall = middle, width / 2 + em / 3, 0.65 * em
    paint.box((x - wide, y - tall), (x + wide, y + tall), fill, em / 4)
    paint.text((round(x - width / 2), round(y - em / 2)), text, ink)

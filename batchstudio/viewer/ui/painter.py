"""Draws shapes and text in screen pixels, at once or from a recording of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Colour = tuple[float, float, float, float]
Pixel = Sequence[float]


class Area(NamedTuple):
    """A rectangle to draw in and drag over. Positions and sizes are in screen pixels.

    Attributes:
        pressed: Whether the mouse button was pressed on it and is still down, or was just released.
    """

    x: float
    y: float
    width: float
    height: float
    mouse: tuple[float, float]
    pressed: bool
    hovered: bool
    clicked: bool

    @property
    def rect(self) -> tuple[float, float, float, float]:
        return self.x, self.y, self.width, self.height


class Painter:
    """Draws shapes and text on an ImGui draw list, in screen pixels."""

    def __init__(self, imgui: Any, draw_list: Any) -> None:
        self._vec2 = imgui.Vec2
        self._list = draw_list

    def box(self, low: Pixel, high: Pixel, colour: Colour, rounding: float = 0.0) -> None:
        self._list.AddRectFilled(self._vec2(*low), self._vec2(*high), packed(colour), rounding)

    def background(self, area: Area, colour: Colour) -> None:
        self.box((area.x, area.y), (area.x + area.width, area.y + area.height), colour, 3)

    def disc(self, centre: Pixel, radius: float, colour: Colour) -> None:
        self._list.AddCircleFilled(self._vec2(*centre), radius, packed(colour))

    def outline(self, low: Pixel, high: Pixel, colour: Colour, width: float) -> None:
        self._list.AddRect(self._vec2(*low), self._vec2(*high), packed(colour), 0, width)

    def points(self, pixels: np.ndarray) -> list[Any]:
        """Converts `[n, 2]` pixels for `line` and `boxes`. This is slow, so keep the result."""
        return [self._vec2(x, y) for x, y in pixels.tolist()]

    def line(self, points: list[Any], colour: Colour, width: float) -> None:
        self._list.AddPolyline(points, packed(colour), width, 0)

    def boxes(self, lows: list[Any], highs: list[Any], colour: Colour) -> None:
        add, fill = self._list.AddRectFilled, packed(colour)
        for low, high in zip(lows, highs, strict=True):
            add(low, high, fill)

    def text(self, corner: Pixel, text: str, colour: Colour) -> None:
        self._list.AddText(self._vec2(*corner), packed(colour), text)

    def replay(self, drawing: "Drawing") -> None:
        for name, arguments in drawing.calls:
            getattr(self._list, name)(*arguments)


class Drawing(Painter):
    """Notes what is painted on it, for `Painter.replay`. That is far faster than painting again."""

    def __init__(self, imgui: Any) -> None:
        self.calls: list[tuple[str, tuple[Any, ...]]] = []
        super().__init__(imgui, _NotingList(self.calls))


class _NotingList:
    """Stands in for a draw list, and notes the calls of its methods."""

    def __init__(self, calls: list[tuple[str, tuple[Any, ...]]]) -> None:
        self._calls = calls

    def __getattr__(self, name: str) -> Callable[..., None]:
        def note(*arguments: Any) -> None:
            self._calls.append((name, arguments))

        setattr(self, name, note)
        return note


@functools.lru_cache(maxsize=256)
def packed(colour: Colour) -> int:
    """Returns a colour as the 32-bit integer that ImGui takes."""
    return int.from_bytes(bytes(round(255 * part) for part in colour), "little")

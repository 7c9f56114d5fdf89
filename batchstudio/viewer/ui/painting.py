"""Shapes, text and pictures on ImGui's draw lists, for the panels and the scene."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Colour = tuple[float, float, float, float]
Point = Sequence[float]


class Painter:
    """Draws shapes and text on an ImGui draw list, in screen pixels."""

    def __init__(self, imgui: Any, draw_list: Any) -> None:
        self._imgui = imgui
        self._list = draw_list

    def box(self, low: Point, high: Point, colour: Colour, rounding: float = 0.0) -> None:
        self._list.AddRectFilled(
            self._imgui.Vec2(*low), self._imgui.Vec2(*high), packed(colour), rounding
        )

    def disc(self, centre: Point, radius: float, colour: Colour) -> None:
        self._list.AddCircleFilled(self._imgui.Vec2(*centre), radius, packed(colour))

    def outline(self, low: Point, high: Point, colour: Colour, width: float) -> None:
        self._list.AddRect(
            self._imgui.Vec2(*low), self._imgui.Vec2(*high), packed(colour), 0, width
        )

    def points(self, pixels: np.ndarray) -> list[Any]:
        """Converts `[n, 2]` pixels for `line` and `boxes`. This is slow, so keep the result."""
        return [self._imgui.Vec2(x, y) for x, y in pixels.tolist()]

    def line(self, points: list[Any], colour: Colour, width: float) -> None:
        self._list.AddPolyline(points, packed(colour), width, 0)

    def boxes(self, lows: list[Any], highs: list[Any], colour: Colour) -> None:
        add, fill = self._list.AddRectFilled, packed(colour)
        for low, high in zip(lows, highs, strict=True):
            add(low, high, fill)

    def text(self, corner: Point, text: str, colour: Colour) -> None:
        self._list.AddText(self._imgui.Vec2(*corner), packed(colour), text)


class Picture:
    """A texture, which is uploaded again only when it is given another array."""

    def __init__(self, upload: Callable[..., int]) -> None:
        """Takes a viewer's `upload_image` method."""
        self._upload = upload
        self._pixels: np.ndarray | None = None
        self.texture = 0

    def showing(self, pixels: np.ndarray) -> "Picture":
        """Sets the image to an `[H, W, 3]` array of bytes, and returns this picture."""
        if pixels is not self._pixels:
            height, width, _ = pixels.shape
            self._pixels = pixels
            opaque = np.dstack([pixels, np.full((height, width), 255, np.uint8)])
            self.texture = self._upload(self.texture, opaque.tobytes(), width, height, 4)
        return self


@functools.lru_cache(maxsize=256)
def packed(colour: Colour) -> int:
    """Returns a colour as the 32-bit integer that ImGui takes."""
    return int.from_bytes(bytes(round(255 * part) for part in colour), "little")

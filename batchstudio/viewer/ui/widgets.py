"""The few widgets that our panels need, on either ImGui. No text is used as a format or an id."""

import contextlib
import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Colour = tuple[float, float, float, float]
Point = Sequence[float]

ACCENT: Colour = (0.13, 0.5, 0.95, 1.0)
WARNING: Colour = (0.93, 0.5, 0.05, 1.0)
DANGER: Colour = (0.87, 0.16, 0.16, 1.0)
MUTED: Colour = (0.52, 0.54, 0.58, 1.0)
WHITE: Colour = (1.0, 1.0, 1.0, 1.0)

# Font Awesome, which Studio merges into its font.
PLAY, PAUSE, BACK, FORWARD, RESET = "\uf04b", "\uf04c", "\uf048", "\uf051", "\uf0e2"
SAVE, ADD = "\uf0c7", "\uf067"
PREVIOUS, NEXT, REMOVE, TICK = "\uf053", "\uf054", "\uf00d", "\uf00c"


class Area(NamedTuple):
    """A rectangle to draw in and drag over. `mouse` is in screen pixels, as `x` and `y` are."""

    x: float
    y: float
    width: float
    height: float
    mouse: tuple[float, float]
    held: bool
    hovered: bool
    clicked: bool


class Painter:
    """Draws in screen pixels."""

    def __init__(self, imgui: Any, draw_list: Any) -> None:
        self._imgui = imgui
        self._list = draw_list

    def box(self, low: Point, high: Point, colour: Colour, rounding: float = 0.0) -> None:
        self._list.AddRectFilled(
            self._imgui.Vec2(*low), self._imgui.Vec2(*high), _packed(colour), rounding
        )

    def disc(self, centre: Point, radius: float, colour: Colour) -> None:
        self._list.AddCircleFilled(self._imgui.Vec2(*centre), radius, _packed(colour))

    def outline(self, low: Point, high: Point, colour: Colour, width: float) -> None:
        self._list.AddRect(
            self._imgui.Vec2(*low), self._imgui.Vec2(*high), _packed(colour), 0, width
        )

    def points(self, pixels: np.ndarray) -> list[Any]:
        """Returns `[n, 2]` pixels as the calls below take them. Keep them, since this is slow."""
        return [self._imgui.Vec2(x, y) for x, y in pixels.tolist()]

    def line(self, points: list[Any], colour: Colour, width: float) -> None:
        self._list.AddPolyline(points, _packed(colour), width, 0)

    def boxes(self, lows: list[Any], highs: list[Any], colour: Colour) -> None:
        add, packed = self._list.AddRectFilled, _packed(colour)
        for low, high in zip(lows, highs, strict=True):
            add(low, high, packed)

    def text(self, corner: Point, text: str, colour: Colour) -> None:
        self._list.AddText(self._imgui.Vec2(*corner), _packed(colour), text)


class Picture:
    """A texture, which is uploaded again only when it is given another array."""

    def __init__(self, upload: Callable[..., int]) -> None:
        """Takes a viewer's `upload_image`."""
        self._upload = upload
        self._pixels: np.ndarray | None = None
        self.texture = 0

    def showing(self, pixels: np.ndarray) -> "Picture":
        """Takes `[H, W, 3]` bytes."""
        if pixels is not self._pixels:
            self._pixels, (height, width, _) = pixels, pixels.shape
            opaque = np.dstack([pixels, np.full((height, width), 255, np.uint8)])
            self.texture = self._upload(self.texture, opaque.tobytes(), width, height, 4)
        return self


class Widgets:
    """Sizes are in ems, the height of the font, so that they follow the display's scale.

    Attributes:
        imgui: Studio's binding, or one that is spelled like it.
    """

    def __init__(self, imgui: Any) -> None:
        self.imgui = imgui
        self._text_colour = imgui.Col.Text
        self._resting = int(imgui.HoveredFlags.DelayNormal) | int(
            imgui.HoveredFlags.AllowWhenDisabled
        )
        self._wrapped = functools.lru_cache(512)(self._wrap)

    @property
    def em(self) -> float:
        return self.imgui.GetFontSize()

    @property
    def room(self) -> float:
        """The pixels that are left on this line."""
        return max(self.imgui.GetContentRegionAvail().x, 1.0)

    def text_width(self, text: str) -> float:
        return self.imgui.CalcTextSize(text).x

    def text(self, text: str, colour: Colour | None = None, *, wrap: bool = False) -> None:
        text = self._wrapped(text, round(self.room), self.em) if wrap else text
        if colour is None:
            self.imgui.TextUnformatted(text)
            return
        self.imgui.PushStyleColor(self._text_colour, _packed(colour))
        self.imgui.TextUnformatted(text)
        self.imgui.PopStyleColor()

    def _wrap(self, text: str, room: int, em: float) -> str:
        """Studio's ImGui wraps in the middle of words. `em` is there to key the cache."""
        lines = []
        for paragraph in text.split("\n"):
            widths = range(max(round(room / em * 3), 1), 0, -1)
            tries = (textwrap.wrap(paragraph, width) or [""] for width in widths)
            lines += next(
                (own for own in tries if max(map(self.text_width, own)) <= room), [paragraph]
            )
        return "\n".join(lines)

    def label(self, text: str, colour: Colour | None = None) -> None:
        """Text that is level with the widgets on its line."""
        self.imgui.AlignTextToFramePadding()
        self.text(text, colour)

    def heading(self, text: str) -> None:
        self.imgui.Spacing()
        self.imgui.SeparatorText(text)

    def same_line(self, at: float = 0.0) -> None:
        self.imgui.SameLine(at * self.em)

    def indent(self, to: float) -> None:
        """Starts this line further in."""
        self.imgui.SetCursorPosX(to * self.em)

    def hint(self, text: str) -> None:
        """Ends the last line with a faint word at the right edge, such as a key."""
        if text:
            self.imgui.SameLine()
            spare = self.imgui.GetContentRegionAvail().x - self.text_width(text)
            self.imgui.SetCursorPosX(self.imgui.GetCursorPosX() + max(spare, 0))
            self.text(text, MUTED)

    def button(
        self,
        label: str,
        tip: str = "",
        *,
        width: float = 0,
        enabled: bool = True,
        lit: bool = False,
    ) -> bool:
        self.imgui.BeginDisabled(not enabled)
        colours = {"Button": ACCENT, "ButtonHovered": ACCENT, "Text": WHITE} if lit else {}
        for name, colour in colours.items():
            self.imgui.PushStyleColor(getattr(self.imgui.Col, name), _packed(colour))
        pressed = self.imgui.Button(label, self.imgui.Vec2(width * self.em, 0))
        self.imgui.PopStyleColor(len(colours))
        self.imgui.EndDisabled()
        self.tip(tip)
        return pressed

    def checkbox(self, key: str, label: str, value: bool) -> bool:
        value = self.imgui.Checkbox(f"##{key}", value)[1]
        self.imgui.SameLine()
        self.text(label)
        return value != self.imgui.IsItemClicked()

    def choice(self, key: str, shown: str, options: Sequence[str], width: float) -> int | None:
        """Returns the index of the option that the user has just picked."""
        picked = None
        corner, paint = self.imgui.GetCursorScreenPos(), self.painter()
        self.imgui.SetNextItemWidth(width * self.em)
        if self.imgui.BeginCombo(f"##{key}", "", int(self.imgui.ComboFlags.HeightLarge)):
            for index, option in enumerate(options):
                left = self.imgui.GetCursorPosX()
                if self.imgui.Selectable(f"##{index}", option == shown):
                    picked = index
                self.imgui.SameLine(left)
                self.text(option)
            self.imgui.EndCombo()
        padding = self.imgui.GetStyle().FramePadding
        shown = self.fitted(shown, width * self.em - self.imgui.GetFrameHeight() - padding.x)
        paint.text((corner.x + padding.x, corner.y + padding.y), shown, self.ink)
        return picked

    def fitted(self, text: str, pixels: float) -> str:
        """Returns the end of a text, which in a channel's name says the most, as far as it fits."""
        if (width := self.text_width(text)) <= pixels:
            return text
        return ".." + text[-max(int(len(text) * pixels / width) - 1, 1) :]

    def entry(self, key: str, shown: str, width: float) -> str | None:
        """Returns what the user typed, once they press Enter."""
        self.imgui.SetNextItemWidth(width * self.em)
        flags = int(self.imgui.InputTextFlags.EnterReturnsTrue) | int(
            self.imgui.InputTextFlags.AutoSelectAll
        )
        entered, text = self.imgui.InputText(f"##{key}", shown, flags)
        return text if entered else None

    def field(self, key: str, text: str, width: float, hint: str = "") -> tuple[str, bool]:
        """Returns the text as it now stands, and whether Enter was pressed in it."""
        imgui = self.imgui
        corner, padding = imgui.GetCursorScreenPos(), imgui.GetStyle().FramePadding
        imgui.SetNextItemWidth(width * self.em or -1)
        text = imgui.InputText(f"##{key}", text)[1]
        if hint and not text:
            self.painter().text((corner.x + padding.x, corner.y + padding.y), hint, MUTED)
        enters = imgui.Key.Enter, imgui.Key.KeypadEnter
        return text, imgui.IsItemDeactivated() and any(map(imgui.IsKeyDown, enters))

    def picture(self, picture: Picture, width: float, height: float) -> None:
        """Its size is in pixels."""
        self.imgui.Image(picture.texture, self.imgui.Vec2(width, height))

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        self.imgui.BeginGroup()
        yield
        self.imgui.EndGroup()

    def slider(self, key: str, value: float, low: float, high: float, decimals: int = 2) -> float:
        """Takes the rest of the line."""
        self.imgui.SetNextItemWidth(-1)
        moved, new = self.imgui.SliderFloat(f"##{key}", value, low, high, f"%.{decimals}f")
        return min(max(new, low), high) if moved else value

    def area(self, key: str, height: float, picture: Picture | None = None) -> Area:
        """Takes the panel's whole width, and fills it with a picture if one is given."""
        imgui = self.imgui
        corner, mouse = imgui.GetCursorScreenPos(), imgui.GetMousePos()
        size = self.room, max(height * self.em, 1.0)
        if picture is not None:
            self.picture(picture, *size)
            imgui.SetCursorScreenPos(corner)
        clicked = imgui.InvisibleButton(key, imgui.Vec2(*size))
        held = clicked or imgui.IsItemActive()
        return Area(
            corner.x, corner.y, *size, (mouse.x, mouse.y), held, imgui.IsItemHovered(), clicked
        )

    def item(
        self,
        key: str,
        cells: Sequence[tuple[float, str]],
        chosen: bool,
        colour: Colour | None = None,
    ) -> bool:
        """A line of a list, with each text so many ems in. It returns whether it was clicked."""
        clicked = self.imgui.Selectable(f"##{key}", chosen)
        for at, text in cells:
            self.same_line(at)
            self.text(text, colour)
        return clicked

    def popup(self, text: str) -> None:
        """Shows a word beside the mouse at once."""
        if self.imgui.BeginTooltip():
            self.text(text)
            self.imgui.EndTooltip()

    def tip(self, text: str) -> None:
        """Explains the last widget while the mouse rests on it."""
        if text and self.imgui.IsItemHovered(self._resting):
            self.popup(text)

    @contextlib.contextmanager
    def table(self, key: str, first: float = 0.0) -> Iterator[None]:
        """Two columns, to be filled by `row`. The first fits its text unless given a width."""
        if self.imgui.BeginTable(key, 2, int(self.imgui.TableFlags.SizingFixedFit)):
            self.imgui.TableSetupColumn(
                "name", int(self.imgui.TableColumnFlags.WidthFixed), first * self.em
            )
            self.imgui.TableSetupColumn("value", int(self.imgui.TableColumnFlags.WidthStretch))
            yield
            self.imgui.EndTable()
        else:
            yield

    def row(self, name: str, value: str, colour: Colour | None = None) -> None:
        if self.imgui.TableGetColumnCount():
            self.imgui.TableNextColumn()
            self.text(name, MUTED)
            self.imgui.TableNextColumn()
            self.text(value, colour, wrap=self.text_width(value) > self.room)

    def painter(self) -> Painter:
        """Draws on the panel."""
        return Painter(self.imgui, self.imgui.GetWindowDrawList())

    def scene_painter(self) -> Painter:
        """Draws over the scene, and under every panel."""
        return Painter(self.imgui, self.imgui.GetBackgroundDrawList())

    @property
    def ink(self) -> Colour:
        """The theme's colour for text."""
        colour = self.imgui.GetStyleColorVec4(self.imgui.Col.Text)
        return colour.x, colour.y, colour.z, colour.w


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"


def faded(colour: Colour, alpha: float) -> Colour:
    return (*colour[:3], alpha)


@functools.lru_cache(maxsize=256)
def _packed(colour: Colour) -> int:
    return int.from_bytes(bytes(round(255 * part) for part in colour), "little")

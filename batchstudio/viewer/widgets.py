"""The few widgets that our panels need, on Studio's ImGui. No text is used as a format or an id."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mujoco.studio.dear_imgui import dear_imgui as imgui

Colour = tuple[float, float, float, float]
Point = Sequence[float]

ACCENT: Colour = (0.13, 0.5, 0.95, 1.0)
WARNING: Colour = (0.93, 0.5, 0.05, 1.0)
DANGER: Colour = (0.87, 0.16, 0.16, 1.0)
MUTED: Colour = (0.47, 0.49, 0.53, 1.0)
WHITE: Colour = (1.0, 1.0, 1.0, 1.0)

# Font Awesome, which Studio merges into its font.
PLAY, PAUSE, BACK, FORWARD, RESET = "\uf04b", "\uf04c", "\uf048", "\uf051", "\uf0e2"
PREVIOUS, NEXT = "\uf053", "\uf054"


class Area(NamedTuple):
    """A rectangle to draw in and drag over. `mouse` is in screen pixels, as `x` and `y` are."""

    x: float
    y: float
    width: float
    height: float
    mouse: tuple[float, float]
    held: bool


class Painter:
    """Draws in screen pixels."""

    def __init__(self, draw_list: Any) -> None:
        self._list = draw_list

    def box(self, low: Point, high: Point, colour: Colour, rounding: float = 0.0) -> None:
        self._list.AddRectFilled(imgui.Vec2(*low), imgui.Vec2(*high), _packed(colour), rounding)

    def disc(self, centre: Point, radius: float, colour: Colour) -> None:
        self._list.AddCircleFilled(imgui.Vec2(*centre), radius, _packed(colour))

    def text(self, corner: Point, text: str, colour: Colour) -> None:
        self._list.AddText(imgui.Vec2(*corner), _packed(colour), text)


class Widgets:
    """Sizes are in ems, the height of the font, so that they follow the display's scale."""

    @property
    def em(self) -> float:
        return imgui.GetFontSize()

    def text_width(self, text: str) -> float:
        return imgui.CalcTextSize(text).x

    def text(self, text: str, colour: Colour | None = None, *, wrap: bool = False) -> None:
        imgui.PushTextWrapPos(0.0 if wrap else -1.0)
        imgui.PushStyleColor(imgui.Col.Text, _packed(colour or self.ink))
        imgui.TextUnformatted(text)
        imgui.PopStyleColor()
        imgui.PopTextWrapPos()

    def label(self, text: str, colour: Colour | None = None) -> None:
        """Text that is level with the widgets on its line."""
        imgui.AlignTextToFramePadding()
        self.text(text, colour)

    def heading(self, text: str) -> None:
        imgui.Spacing()
        imgui.SeparatorText(text)

    def same_line(self, at: float = 0.0) -> None:
        imgui.SameLine(at * self.em)

    def button(self, label: str, tip: str = "", *, width: float = 0, enabled: bool = True) -> bool:
        imgui.BeginDisabled(not enabled)
        pressed = imgui.Button(label, imgui.Vec2(width * self.em, 0))
        imgui.EndDisabled()
        self.tip(tip)
        return pressed

    def checkbox(self, key: str, label: str, value: bool) -> bool:
        value = imgui.Checkbox(f"##{key}", value)[1]
        imgui.SameLine()
        self.text(label)
        return value != imgui.IsItemClicked()

    def choice(self, key: str, shown: str, options: Sequence[str], width: float) -> int | None:
        """Returns the index of the option that the user has just picked."""
        picked = None
        corner, paint = imgui.GetCursorScreenPos(), self.painter()
        imgui.SetNextItemWidth(width * self.em)
        if imgui.BeginCombo(f"##{key}", "", int(imgui.ComboFlags.HeightLarge)):
            for index, option in enumerate(options):
                left = imgui.GetCursorPosX()
                if imgui.Selectable(f"##{index}", option == shown):
                    picked = index
                imgui.SameLine(left)
                self.text(option)
            imgui.EndCombo()
        padding = imgui.GetStyle().FramePadding
        paint.text((corner.x + padding.x, corner.y + padding.y), shown, self.ink)
        return picked

    def entry(self, key: str, shown: str, width: float) -> str | None:
        """Returns what the user typed, once they press Enter."""
        imgui.SetNextItemWidth(width * self.em)
        flags = int(imgui.InputTextFlags.EnterReturnsTrue) | int(imgui.InputTextFlags.AutoSelectAll)
        entered, text = imgui.InputText(f"##{key}", shown, flags)
        return text if entered else None

    def area(self, key: str, height: float) -> Area:
        """Takes the panel's whole width."""
        corner, mouse = imgui.GetCursorScreenPos(), imgui.GetMousePos()
        size = max(imgui.GetContentRegionAvail().x, 1.0), height * self.em
        held = imgui.InvisibleButton(key, imgui.Vec2(*size)) or imgui.IsItemActive()
        return Area(corner.x, corner.y, *size, (mouse.x, mouse.y), held)

    def tip(self, text: str) -> None:
        """Explains the last widget while the mouse rests on it."""
        flags = int(imgui.HoveredFlags.DelayNormal) | int(imgui.HoveredFlags.AllowWhenDisabled)
        if text and imgui.IsItemHovered(flags) and imgui.BeginTooltip():
            self.text(text)
            imgui.EndTooltip()

    @contextlib.contextmanager
    def table(self, key: str) -> Iterator[None]:
        """Two columns, to be filled by `row`."""
        if imgui.BeginTable(key, 2, int(imgui.TableFlags.SizingFixedFit)):
            imgui.TableSetupColumn("name", int(imgui.TableColumnFlags.WidthFixed))
            imgui.TableSetupColumn("value", int(imgui.TableColumnFlags.WidthStretch))
            yield
            imgui.EndTable()
        else:
            yield

    def row(self, name: str, value: str, colour: Colour | None = None) -> None:
        if imgui.TableGetColumnCount():
            imgui.TableNextColumn()
            self.text(name, MUTED)
            imgui.TableNextColumn()
            self.text(value, colour, wrap=True)

    def painter(self) -> Painter:
        """Draws on the panel."""
        return Painter(imgui.GetWindowDrawList())

    def scene_painter(self) -> Painter:
        """Draws over the scene, and under every panel."""
        return Painter(imgui.GetBackgroundDrawList())

    @property
    def ink(self) -> Colour:
        """The theme's colour for text."""
        colour = imgui.GetStyleColorVec4(imgui.Col.Text)
        return colour.x, colour.y, colour.z, colour.w


def faded(colour: Colour, alpha: float) -> Colour:
    return (*colour[:3], alpha)


def _packed(colour: Colour) -> int:
    return imgui.ColorConvertFloat4ToU32(imgui.Vec4(*colour))

"""The widgets that panels draw, for both Studio's ImGui and the lite window's.

Text to be displayed is never passed to ImGui as a format string or as an id.
"""

import contextlib
import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui.painter import Area as Area
from batchstudio.viewer.ui.painter import Colour as Colour
from batchstudio.viewer.ui.painter import Painter as Painter
from batchstudio.viewer.ui.painter import Pixel as Pixel
from batchstudio.viewer.ui.painter import packed

ACCENT: Colour = (0.13, 0.5, 0.95, 1.0)
WARNING: Colour = (0.93, 0.5, 0.05, 1.0)
DANGER: Colour = (0.87, 0.16, 0.16, 1.0)
# `DANGER` is a fill for white text. As text on a dark theme, it would be too dim to read.
_DANGER_ON_DARK: Colour = (1.0, 0.48, 0.45, 1.0)
MUTED: Colour = (0.52, 0.54, 0.58, 1.0)
WHITE: Colour = (1.0, 1.0, 1.0, 1.0)

# A text box gets the keyboard only a few frames after it has asked for it.
_FOCUS_FRAMES = 5
_MAX_UNSEARCHED, _MAX_LISTED = 12, 512

# Icons from Font Awesome, which Studio merges into its font.
PLAY, PAUSE, BACK, FORWARD, RESET = "\uf04b", "\uf04c", "\uf048", "\uf051", "\uf0e2"
SAVE, ADD, ENLARGE = "\uf0c7", "\uf067", "\uf065"
PREVIOUS, NEXT, REMOVE, TICK = "\uf053", "\uf054", "\uf00d", "\uf00c"

# A shorter job shows no progress, or the bar would flicker with each one.
_PROGRESS_DELAY_SECONDS = 1.0
_STOP_BUTTON_EMS = 3.4


class _ErrorPlace(NamedTuple):
    """In which frame an error message was drawn, and where, in screen pixels."""

    frame: int
    left: float
    right: float
    top: float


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


class Widgets:
    """Draws widgets with ImGui.

    Sizes are in ems (the height of the font), so that they follow the display's scale.

    Attributes:
        imgui: Studio's ImGui binding, or another binding with the same names.
    """

    def __init__(self, imgui: Any) -> None:
        self.imgui = imgui
        self._text_style = imgui.Col.Text
        hovered = imgui.HoveredFlags
        self._tip_hover_flags = int(hovered.DelayNormal) | int(hovered.AllowWhenDisabled)
        self._combo_flags = int(imgui.ComboFlags.HeightLarge)
        self._wrapped = functools.lru_cache(512)(self._wrap)
        self._search = ""
        self._focus_asked_at = -_FOCUS_FRAMES
        self._last_error = _ErrorPlace(-2, 0.0, 0.0, 0.0)

    @property
    def em(self) -> float:
        return self.imgui.GetFontSize()

    @property
    def room(self) -> float:
        """The width that is left on this line, in pixels."""
        return max(self.imgui.GetContentRegionAvail().x, 1.0)

    @property
    def is_typing(self) -> bool:
        """Whether a text box has the keyboard, or is about to get it."""
        is_coming = self.imgui.GetFrameCount() - self._focus_asked_at < _FOCUS_FRAMES
        return is_coming or self.imgui.GetIO().WantCaptureKeyboard

    def text_width(self, text: str) -> float:
        return self.imgui.CalcTextSize(text).x

    def text(self, text: str, colour: Colour | None = None, *, wrap: bool = False) -> None:
        text = self._wrapped(text, round(self.room), self.em) if wrap else text
        if colour is None:
            self.imgui.TextUnformatted(text)
            return
        self.imgui.PushStyleColor(self._text_style, packed(self.legible(colour)))
        self.imgui.TextUnformatted(text)
        self.imgui.PopStyleColor()

    def note(self, text: str) -> None:
        """Draws a paragraph of faint text."""
        self.text(text, MUTED, wrap=True)

    def error(self, text: str) -> None:
        """Draws an error message, if there is one. No tooltip will cover it."""
        if text:
            corner = self.imgui.GetCursorScreenPos()
            right = corner.x + self.room
            self._last_error = _ErrorPlace(self.imgui.GetFrameCount(), corner.x, right, corner.y)
            self.text(text, DANGER, wrap=True)

    def legible(self, colour: Colour) -> Colour:
        """Returns the shade of a colour in which text can be read on the present theme."""
        return _DANGER_ON_DARK if colour is DANGER and self.text_colour[0] > 0.5 else colour

    def _wrap(self, text: str, room: int, em: float) -> str:
        """Wraps text between words, to fit in `room` pixels.

        Studio's ImGui would wrap in the middle of words. `em` is a parameter so that it is part
        of the cache key.
        """
        lines = []
        for paragraph in text.split("\n"):
            widths = range(max(round(room / em * 3), 1), 0, -1)
            tries = (textwrap.wrap(paragraph, width) or [""] for width in widths)
            fitting = (wrapped for wrapped in tries if max(map(self.text_width, wrapped)) <= room)
            lines += next(fitting, [paragraph])
        return "\n".join(lines)

    def lines(self, text: str, pixels: float) -> list[str]:
        """Returns a text's lines, wrapped to that width."""
        return self._wrapped(text, round(pixels), self.em).split("\n")

    def label(self, text: str, colour: Colour | None = None) -> None:
        """Draws text that is vertically aligned with the widgets on its line."""
        self.imgui.AlignTextToFramePadding()
        self.text(text, colour)

    def heading(self, text: str) -> None:
        self.imgui.Spacing()
        self.imgui.SeparatorText(text)

    def same_line(self, at: float = 0.0) -> None:
        self.imgui.SameLine(at and at * self.em)

    def indent(self, to: float) -> None:
        """Starts this line `to` ems from the left edge."""
        self.imgui.SetCursorPosX(to * self.em)

    def hint(self, text: str, colour: Colour | None = MUTED) -> None:
        """Adds faint text, such as a key's name, at the right edge of the previous line."""
        if text:
            self.imgui.SameLine()
            spare = self.imgui.GetContentRegionAvail().x - self.text_width(text)
            self.imgui.SetCursorPosX(self.imgui.GetCursorPosX() + max(spare, 0))
            self.text(text, colour)

    def button(
        self,
        label: str,
        tip: str = "",
        *,
        width: float = 0,
        enabled: bool = True,
        is_active: bool = False,
    ) -> bool:
        imgui = self.imgui
        if not enabled:
            imgui.BeginDisabled(True)
        if is_active:
            for name, colour in (("Button", ACCENT), ("ButtonHovered", ACCENT), ("Text", WHITE)):
                imgui.PushStyleColor(getattr(imgui.Col, name), packed(colour))
        pressed = imgui.Button(label, imgui.Vec2(width and width * self.em, 0))
        if is_active:
            imgui.PopStyleColor(3)
        if not enabled:
            imgui.EndDisabled()
        self.tip(tip)
        return pressed

    def checkbox(self, key: str, label: str, value: bool) -> bool:
        value = self.imgui.Checkbox(f"##{key}", value)[1]
        self.imgui.SameLine()
        self.text(label)
        # A click on the label toggles the box too.
        return not value if self.imgui.IsItemClicked() else value

    def choice(self, key: str, shown: str, options: Sequence[str], width: float) -> int | None:
        """Draws a drop-down, and returns the index of the option just picked, if any."""
        imgui, picked, pixels = self.imgui, None, width * self.em
        corner, paint = imgui.GetCursorScreenPos(), self.painter()
        imgui.SetNextItemWidth(pixels)
        if imgui.BeginCombo(f"##{key}", "", self._combo_flags):
            picked = self._options(shown, options)
            imgui.EndCombo()
        padding = imgui.GetStyle().FramePadding
        across, down = padding.x, padding.y
        shown = self.fitted(shown, pixels - imgui.GetFrameHeight() - across)
        paint.text((corner.x + across, corner.y + down), shown, self.text_colour)
        return picked

    def select(self, key: str, value: str, options: Sequence[str], width: float) -> str:
        """Draws a drop-down, and returns the option just picked, or else `value`."""
        picked = self.choice(key, value, options, width)
        return value if picked is None else options[picked]

    def _options(self, shown: str, options: Sequence[str]) -> int | None:
        """Draws a drop-down's list. A long one has a search box, where Enter takes the first."""
        imgui, picked = self.imgui, None
        matches = range(len(options))
        if len(options) > _MAX_UNSEARCHED:
            if imgui.IsWindowAppearing():
                self._search = ""
                self.focus_next()
            self._search, entered = self.field("search", self._search, 14, "Search")
            matches = matching(options, self._search)
            if not matches:
                self.text("Nothing matches.", MUTED)
            elif entered:
                picked = matches[0]
                imgui.CloseCurrentPopup()
        for index in matches[:_MAX_LISTED]:
            left = imgui.GetCursorPosX()
            if imgui.Selectable(f"##{index}", options[index] == shown):
                picked = index
            imgui.SameLine(left)
            self.text(options[index])
        if len(matches) > _MAX_LISTED:
            self.text(f"Search to find {len(matches) - _MAX_LISTED:,} more.", MUTED)
        return picked

    def fitted(self, text: str, pixels: float, *, keep_end: bool = True) -> str:
        """Shortens a text to fit. The end says the most in a channel's name."""
        width = self.text_width(text)
        if width <= pixels:
            return text
        kept = max(int(len(text) * pixels / width) - 1, 1)
        return ".." + text[-kept:] if keep_end else text[:kept] + ".."

    def entry(self, key: str, shown: str, width: float) -> str | None:
        """Draws a text box, and returns its text when the user presses Enter, or else None."""
        self.imgui.SetNextItemWidth(width * self.em)
        flags = self.imgui.InputTextFlags
        on_enter = int(flags.EnterReturnsTrue) | int(flags.AutoSelectAll)
        entered, text = self.imgui.InputText(f"##{key}", shown, on_enter)
        return text if entered else None

    def field(self, key: str, text: str, width: float, hint: str = "") -> tuple[str, bool]:
        """Draws a text box, and returns its current text and whether Enter was pressed in it.

        With a `width` of 0, the box takes the rest of the line.
        """
        imgui = self.imgui
        corner, padding = imgui.GetCursorScreenPos(), imgui.GetStyle().FramePadding
        imgui.SetNextItemWidth(width * self.em if width else -1)
        text = imgui.InputText(f"##{key}", text)[1]
        if hint and not text:
            self.painter().text((corner.x + padding.x, corner.y + padding.y), hint, MUTED)
        enters = imgui.Key.Enter, imgui.Key.KeypadEnter
        return text, imgui.IsItemDeactivated() and any(map(imgui.IsKeyDown, enters))

    def keep_focus(self) -> None:
        """Gives the keyboard back to the text box that was just drawn, so that it can be mended."""
        self._focus(-1)

    def focus_next(self) -> None:
        """Gives the keyboard to the text box that is drawn next."""
        self._focus(0)

    def _focus(self, offset: int) -> None:
        self.imgui.SetKeyboardFocusHere(offset)
        self._focus_asked_at = self.imgui.GetFrameCount()

    def picture(self, picture: Picture, width: float, height: float) -> None:
        """Draws a picture. Its size is in pixels."""
        self.imgui.Image(picture.texture, self.imgui.Vec2(width, height))

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        self.imgui.BeginGroup()
        yield
        self.imgui.EndGroup()

    @contextlib.contextmanager
    def column(self, key: str, width: float, height: float = 0) -> Iterator[None]:
        """Opens a part of a window that scrolls by itself. A size of 0 takes the rest."""
        self.imgui.BeginChild(key, self.imgui.Vec2(width * self.em, height * self.em))
        yield
        self.imgui.EndChild()

    def slider(self, key: str, value: float, low: float, high: float, decimals: int = 2) -> float:
        """Draws a slider over the rest of the line, and returns its value."""
        # The value stands beside the slider, since the handle would cover it inside.
        widest = max(self.text_width(f"{end:.{decimals}f}") for end in (low, high))
        self.imgui.SetNextItemWidth(max(self.room - max(widest, 2.3 * self.em) - self.em / 2, 1))
        moved, new = self.imgui.SliderFloat(f"##{key}", value, low, high, "")
        self.hint(f"{value:.{decimals}f}", None)
        return min(max(new, low), high) if moved else value

    def area(self, key: str, height: float, picture: Picture | None = None) -> Area:
        """Reserves an area as wide as the panel, and fills it with a picture if one is given."""
        imgui = self.imgui
        corner, mouse = imgui.GetCursorScreenPos(), imgui.GetMousePos()
        size = self.room, max(height * self.em, 1.0)
        if picture is not None:
            self.picture(picture, *size)
            imgui.SetCursorScreenPos(corner)
        clicked = imgui.InvisibleButton(key, imgui.Vec2(*size))
        pressed = clicked or imgui.IsItemActive()
        return Area(
            corner.x, corner.y, *size, (mouse.x, mouse.y), pressed, imgui.IsItemHovered(), clicked
        )

    def item(
        self,
        key: str,
        cells: Sequence[tuple[float, str]],
        chosen: bool,
        colour: Colour | None = None,
    ) -> bool:
        """Draws one line of a list, and returns whether it was clicked.

        Each of `cells` is a distance from the left edge in ems, and the text to put there.
        """
        clicked = self.imgui.Selectable(f"##{key}", chosen)
        for at, text in cells:
            self.same_line(at)
            self.text(text, colour)
        return clicked

    def card(self, key: str, title: str, text: str, colour: Colour, chosen: bool) -> bool:
        """Draws a box with a title and a paragraph, and returns whether it was clicked."""
        margin = 0.4 * self.em
        text = self._wrapped(text, round(self.room - 3 * margin), self.em)
        area, paint = self.area(key, text.count("\n") + 3.0), self.painter()
        grey = faded(self.text_colour, 0.12 if area.hovered else 0.06)
        paint.background(area, faded(ACCENT, 0.2) if chosen else grey)
        paint.box((area.x, area.y), (area.x + margin / 2, area.y + area.height), colour)
        paint.text((area.x + 1.5 * margin, area.y + margin), title, self.legible(colour))
        paint.text((area.x + 1.5 * margin, area.y + 1.5 * margin + self.em), text, self.text_colour)
        return area.clicked

    def popup(self, text: str) -> None:
        """Shows a tooltip beside the mouse, with no delay."""
        if self.imgui.BeginTooltip():
            self.text(text)
            self.imgui.EndTooltip()

    def tip(self, text: str) -> None:
        """Shows a tooltip while the mouse rests on the previous widget."""
        if text and self.imgui.IsItemHovered(self._tip_hover_flags):
            mouse, error = self.imgui.GetMousePos(), self._last_error
            is_shown = error.frame >= self.imgui.GetFrameCount() - 1
            is_near = error.left <= mouse.x <= error.right and 0 < error.top - mouse.y < 4 * self.em
            if not (is_shown and is_near):
                self.popup(text)

    @contextlib.contextmanager
    def table(self, key: str) -> Iterator[None]:
        """Opens a table of two columns, to be filled by `row`. The first one fits its text."""
        if self.imgui.BeginTable(key, 2, int(self.imgui.TableFlags.SizingFixedFit)):
            self.imgui.TableSetupColumn("name", int(self.imgui.TableColumnFlags.WidthFixed), 0)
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
        """Returns a painter that draws on the current panel."""
        return Painter(self.imgui, self.imgui.GetWindowDrawList())

    def scene_painter(self) -> Painter:
        """Returns a painter that draws over the scene and under every panel."""
        return Painter(self.imgui, self.imgui.GetBackgroundDrawList())

    @property
    def text_colour(self) -> Colour:
        """The theme's colour for text."""
        colour = self.imgui.GetStyleColorVec4(self._text_style)
        return colour.x, colour.y, colour.z, colour.w


def matching(options: Sequence[str], search: str) -> list[int]:
    """Returns the indices of the options that have every word of a search, in any case."""
    words = search.casefold().split()
    return [i for i, each in enumerate(options) if all(w in each.casefold() for w in words)]


def number(value: float, digits: int = 3) -> str:
    """Formats a number with at least `digits` significant digits."""
    # Adding 0 turns -0.0 into 0.0.
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e6 else f"{value + 0:.{digits}g}"


def digits_to_tell_apart(low: float, high: float) -> int:
    """Returns the number of significant digits with which two numbers look different."""
    return next((n for n in range(3, 10) if number(low, n) != number(high, n)), 3)


def faded(colour: Colour, alpha: float) -> Colour:
    return (*colour[:3], alpha)


def progress_bar(ui: Widgets, key: str, query: BackgroundQuery[Any]) -> None:
    """Shows how far a long job has come, with a button that stops it.

    It takes one line even when there is no job, so that nothing moves under the mouse.
    """
    meter, area = query.meter, ui.area(f"{key}progress", 1.0)
    if query.is_stopped:
        text, verb, action = "Stopped.", "Go on", query.run_again
    elif meter.what and query.seconds_busy > _PROGRESS_DELAY_SECONDS:
        text, verb, action = meter.what, "Stop", query.stop
    else:
        return
    paint, right, bottom = ui.painter(), area.x + area.width, area.y + area.height
    button = right - _STOP_BUTTON_EMS * ui.em
    room = button - area.x - ui.em / 4
    for share, colour in ((1.0, faded(MUTED, 0.15)), (meter.fraction, faded(ACCENT, 0.4))):
        paint.box((area.x, area.y), (area.x + share * room, bottom), colour, 2)
    paint.text((area.x + 2, area.y), ui.fitted(text, room - 4, keep_end=False), ui.text_colour)
    paint.box((button, area.y), (right, bottom), ACCENT, 2)
    paint.text((round((button + right - ui.text_width(verb)) / 2), area.y), verb, WHITE)
    if area.mouse[0] < button:
        is_starting = not (meter.fraction or query.is_stopped)
        ui.tip(f"{text}. The first time, it may have to compile." if is_starting else text)
    elif area.clicked:
        action()

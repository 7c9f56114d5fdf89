"""The banner over the scene, which says what a branch or a comparison is, and leads back."""

from collections.abc import Callable
from typing import NamedTuple

from batchstudio.overlays import ghosts
from batchstudio.viewer.scene.camera import Screen
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Colour, Widgets

_MAX_LINES = 9
_LINE_EMS, _MARGIN_EMS = 1.15, 0.4
_FLAGS = "NoDecoration", "NoMove", "NoDocking", "NoSavedSettings", "NoFocusOnAppearing"


class _Content(NamedTuple):
    title: str
    sentences: list[tuple[str, Colour | None]]
    way_back: str


class Banner:
    """Draws the banner, whichever panels are open. Other rows have none.

    Attributes:
        lines: The text that was drawn last.
    """

    def __init__(self, controls: Controls, outcome: Callable[[], str]) -> None:
        """`outcome` returns a sentence on how a branch's copies have done so far."""
        self._controls = controls
        self._outcome = outcome
        parent = controls.store.origin.parent
        failure = parent and parent.seconds_to_failure()
        self._original = "did not fail" if failure is None else f"failed after {failure:.1f} s"
        self.lines: list[str] = []

    def draw(self, ui: Widgets, screen: Screen) -> Screen:
        """Draws it along the top of the scene, and returns what it leaves of the screen."""
        if (content := self._content()) is None:
            return screen
        imgui, em, (x, y, width, height) = ui.imgui, ui.em, screen.uncovered
        margin, row = round(_MARGIN_EMS * em), round(_LINE_EMS * em)
        room = max(width - 3 * margin, em)
        can_go_back = self._controls.report.can_go_back
        label = f"{widgets.PREVIOUS} {content.way_back}"
        button = ui.text_width(label) + em if can_go_back else 0.0
        lines = [(line, widgets.ACCENT) for line in ui.lines(content.title, room)]
        body = [(part, c) for text, c in content.sentences for part in ui.lines(text, room)]
        if len(body) > _MAX_LINES:
            body[_MAX_LINES - 1 :] = [("The Batch panel has the rest.", widgets.MUTED)]
        lines += body
        self.lines = [line for line, _ in lines]

        # The button has a line of its own, above the text, only if it does not fit by the title.
        bar = imgui.GetFrameHeight()
        is_beside = not can_go_back or ui.text_width(self.lines[0]) + button + margin <= room
        top = y + margin + (0 if is_beside else bar + margin / 2)
        first_row = bar + 2 if is_beside else row
        bottom = top + first_row + row * (len(lines) - 1) + margin
        imgui.SetNextWindowPos(imgui.Vec2(x, y))
        imgui.SetNextWindowSize(imgui.Vec2(width, bottom - y))
        flags = sum(int(getattr(imgui.WindowFlags, name)) for name in _FLAGS)
        imgui.Begin("##batchstudio.banner", None, flags)
        paint, left = ui.painter(), x + 1.5 * margin
        for index, (line, colour) in enumerate(lines):
            indent = button + margin if can_go_back and is_beside and not index else 0
            down = first_row + row * (index - 1) if index else (first_row - em) // 2
            corner = round(left + indent), round(top + down)
            paint.text(corner, line, colour or ui.text_colour)
        # It is on the left, since Studio's gizmo may come to lie over the right corner.
        imgui.SetCursorScreenPos(imgui.Vec2(left, y + margin))
        if not can_go_back:
            ui.text("")
        elif ui.button(f"{label}###back", width=button / em):
            self._controls.go_back()
        imgui.End()
        return screen._replace(uncovered=(x, bottom, width, max(y + height - bottom, 1.0)))

    def _content(self) -> _Content | None:
        origin = self._controls.store.origin
        if origin.has_ghost:
            own, ghost = origin.sides
            sides = [
                (f"Solid: {own}", (*ghosts.OWN, 1.0)),
                (f"Ghost: {ghost}", (*ghosts.OTHER, 1.0)),
            ]
            return _Content("Comparison", [*sides], "Back to the batch")
        if (parent := origin.parent) is None:
            return None
        title = f"Branch of env {parent.env}, step {parent.first_step:,}, of {parent.source}"
        # Each has its own line, so that a count that grows does not change the banner's height.
        outcomes = self._outcome(), f"The original, drawn as a ghost, {self._original}."
        replay = ["It replays the recorded inputs."] if parent.replayed_steps else []
        sentences = [*outcomes, *(parent.changes or ["Nothing was changed."]), *replay]
        return _Content(title, [(text, None) for text in sentences], "Back to the original")

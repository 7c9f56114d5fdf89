"""The part of the Debug panel that sets breakpoints."""

from typing import Any

from batchstudio import errors
from batchstudio.history.query import conditions
from batchstudio.history.store import Store
from batchstudio.link.clips import ClipStore
from batchstudio.steppers import breakpoints
from batchstudio.viewer.events import BreakpointsEvent
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

_SWITCHES = {"unhealthy": "An env turns unhealthy", "ends early": "An env ends early"}


class Breakpoints:
    """Text is read here, so that a mistake shows beside the field and the run goes on.

    Attributes:
        complaint: What was wrong with the last text, if anything.
    """

    def __init__(self, viewer: Any, store: Store, given: tuple[Any, ...]) -> None:
        self._viewer, self._store = viewer, store
        self.set = given
        self.complaint = self._typed = ""

    def add(self, text: str) -> bool:
        store, text = self._store, text.strip()
        try:
            breakpoints.checked(store, text)
            if isinstance(store, ClipStore):
                breakpoints.checked(store, " or ".join([*self.set, text]))
            self._send(dict.fromkeys([*self.set, text]))
            self.complaint = ""
        except conditions.ParseError as error:
            self.complaint = f"{text[: error.place]}>>{text[error.place :]}\n{error.cause}"
        except errors.Error as error:
            self.complaint = str(error)
        return not self.complaint

    def remove(self, which: Any) -> None:
        self._send(each for each in self.set if each != which)

    def draw(self, ui: Widgets) -> None:
        ui.heading("Stop when")
        for text, label in _SWITCHES.items():
            if ui.checkbox(text, label, text in self.set) != (text in self.set):
                (self.remove if text in self.set else self.add)(text)
        for index, each in enumerate(self.set):
            if each not in _SWITCHES:
                if ui.button(f"{widgets.REMOVE}###breakpoint{index}", "Remove it"):
                    self.remove(each)
                ui.same_line()
                ui.label(breakpoints.describe(each))
        self._typed, entered = ui.field("condition", self._typed, 0, "reward < -1")
        ui.tip(
            ""
            if self.complaint
            else "Type a condition, and press Enter. It may have abs(qpos[2]), and, or"
        )
        if entered and self._typed.strip() and self.add(self._typed):
            self._typed = ""
        if self.complaint:
            ui.text(self.complaint, widgets.DANGER, wrap=True)

    def _send(self, given: Any) -> None:
        self.set = tuple(given)
        self._viewer.send_to_sim(BreakpointsEvent(self.set))

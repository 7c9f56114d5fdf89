"""The part of the Debug panel that sets breakpoints."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from batchstudio import errors
from batchstudio.history.query import conditions
from batchstudio.steppers import breakpoints
from batchstudio.steppers.breakpoints import Breakpoint
from batchstudio.viewer.events import BreakpointsEvent, Report
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

if TYPE_CHECKING:
    from mujoco.studio import viewer_protocol

_SWITCHES = {"unhealthy": "An env turns unhealthy", "ends early": "An env ends early"}


class Breakpoints:
    """The list of breakpoints, and the widgets that edit it.

    A condition is parsed here, so that a mistake is shown beside the text box and the run goes on.

    Attributes:
        set: The breakpoints that are set.
        problem: What was wrong with the last condition that was typed, if anything.
    """

    def __init__(self, viewer: "viewer_protocol.Viewer", report: Report) -> None:
        self._viewer = viewer
        self._store = report.store
        self._for_trainer = report.trainer is not None
        self.set = report.breakpoints
        self.problem = self._typed = ""

    def add(self, text: str) -> bool:
        """Adds a breakpoint and returns True, or sets `problem` and returns False."""
        store = self._store
        text = text.strip()
        try:
            breakpoints.checked(store, text, for_trainer=self._for_trainer)
            if self._for_trainer:
                # A trainer gets them all as one condition, whose length is limited.
                breakpoints.checked(store, " or ".join([*map(str, self.set), text]))
            self._send(dict.fromkeys([*self.set, text]))
            self.problem = ""
        except conditions.ParseError as error:
            self.problem = f"At {text[error.place :] or 'the end'}: {error.cause}"
        except errors.Error as error:
            self.problem = str(error)
        return not self.problem

    def remove(self, which: Breakpoint) -> None:
        self._send(each for each in self.set if each != which)

    def draw(self, ui: Widgets) -> None:
        ui.heading("Stop when")
        for text, label in _SWITCHES.items():
            was_on = text in self.set
            is_on = ui.checkbox(text, label, was_on)
            if is_on and not was_on:
                self.add(text)
            elif was_on and not is_on:
                self.remove(text)
        for index, each in enumerate(self.set):
            if each not in _SWITCHES:
                if ui.button(f"{widgets.REMOVE}###breakpoint{index}", "Remove it"):
                    self.remove(each)
                ui.same_line()
                ui.label(breakpoints.describe(each))
        self._typed, entered = ui.field("condition", self._typed, 0, "reward < -1")
        if entered and self._typed.strip():
            if self.add(self._typed):
                self._typed = ""
            else:
                ui.keep_focus()
        if not self.problem:
            ui.tip(
                "Type a condition, and press Enter. It may have nan(obs), contact(a, b), and, or"
            )
        ui.error(self.problem)

    def _send(self, given: Iterable[Breakpoint]) -> None:
        self.set = tuple(given)
        self._viewer.send_to_sim(BreakpointsEvent(self.set))

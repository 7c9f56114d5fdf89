"""The window's launchers, and the part of the Overlays panel that adds and fires them."""

import logging
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from batchstudio import errors
from batchstudio.history.schema import labels
from batchstudio.steppers import launchers
from batchstudio.steppers.launchers import Launcher
from batchstudio.viewer.events import LaunchEvent, NoticeEvent
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

if TYPE_CHECKING:
    import mujoco
    from mujoco.studio import viewer_protocol

_KINDS = ("impulse", "target")
_TIPS = {"impulse": "x y z in newton seconds", "target": "x y z in metres, or a body's name"}


class LauncherList:
    """The list of launchers: the model's, those given from Python, and those added in the panel."""

    def __init__(
        self, viewer: "viewer_protocol.Viewer", model: "mujoco.MjModel", given: Iterable[Launcher]
    ) -> None:
        self._viewer, self._model = viewer, model
        self.launchers: list[Launcher] = []
        self.problem = self._typed = ""
        names = labels.given_names(model, "body")
        self._bodies = [
            name for body, name in enumerate(names) if name and model.body_treeid[body] >= 0
        ]
        self._body = self._bodies[0] if self._bodies else ""
        self._kind = _KINDS[0]
        for find in (lambda: launchers.of_model(model), lambda: launchers.checked(model, given)):
            try:
                self.launchers += find()
            except errors.Error as error:
                self.problem = str(error)
                logging.getLogger("batchstudio").warning("%s", error)

    def fire(self, position: int | None) -> None:
        """Fires every launcher in the env at that position, or in all envs if it is None."""
        if self.launchers:
            self._viewer.send_to_sim(LaunchEvent(position, tuple(self.launchers)))
        else:
            self._viewer.dispatch(NoticeEvent("There is no launcher. Add one under Overlays."))

    def add(self, body: str, kind: str, text: str) -> None:
        """Adds an `impulse` or a `target` launcher from typed text, or sets `problem`."""
        words = re.findall(r"[^\s,()\[\]]+", text)
        value: Any = words if kind == "impulse" or len(words) == 3 else text.strip()
        try:
            self.launchers += launchers.checked(self._model, [Launcher(body, **{kind: value})])
            self.problem = ""
        except errors.Error as error:
            self.problem = str(error)

    def draw(self, ui: Widgets, selected: int) -> None:
        for index, launcher in enumerate(list(self.launchers)):
            if ui.button(f"{widgets.REMOVE}###launcher{index}", "Remove it"):
                del self.launchers[index]
            ui.same_line()
            ui.text(_described(launcher), wrap=True)
        if self._bodies:
            if (picked := ui.choice("launched", self._body, self._bodies, 7.5)) is not None:
                self._body = self._bodies[picked]
            ui.same_line()
            if (picked := ui.choice("launch", self._kind, _KINDS, 5.8)) is not None:
                self._kind = _KINDS[picked]
            ui.label("x y z", widgets.MUTED)
            ui.same_line()
            self._typed, entered = ui.field("launcher", self._typed, 11)
            if entered:
                self.add(self._body, self._kind, self._typed)
                if self.problem:
                    ui.keep_focus()
                else:
                    self._typed = ""
            ui.tip(f"Type {_TIPS[self._kind]}, and press Enter to add the launcher")
        ui.error(self.problem)
        for label, position in (("Fire (F)", selected), ("In all (Shift+F)", None)):
            if position is None:
                ui.same_line()
            if ui.button(label, enabled=bool(self.launchers)):
                self.fire(position)


def _described(launcher: Launcher) -> str:
    value = launcher.impulse or launcher.target or ""
    amount = value if isinstance(value, str) else " ".join(f"{each:g}" for each in value)
    return f"{launcher.body} at {amount}" if launcher.target else f"{launcher.body} by {amount} N s"

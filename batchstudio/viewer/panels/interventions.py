"""What the user sets to act on a running batch: breakpoints, launchers and steering."""

import logging
import math
import re
from collections.abc import Iterable
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import viewer_protocol

from batchstudio import errors
from batchstudio.history import conditions
from batchstudio.history.schema import labels
from batchstudio.steppers import breakpoints, launchers
from batchstudio.steppers.breakpoints import Breakpoint
from batchstudio.steppers.launchers import Launcher
from batchstudio.viewer.events import (
    BreakpointsEvent,
    ClearOverridesEvent,
    LaunchEvent,
    NoticeEvent,
    Report,
    SteerEvent,
)
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

_BREAKPOINT_SWITCHES = {"unhealthy": "An env turns unhealthy", "ends early": "An env ends early"}

_LAUNCHER_KINDS = ("impulse", "target")
_TYPING_TIPS = {"impulse": "x y z in newton seconds", "target": "x y z in metres, or a body's name"}

_VELOCITY = ("forward", "left", "turn")
_MAX_SLIDERS = 12
_NUDGE = 0.1
_OVERRIDE_NAMES = {"action": "ctrl"}


class Breakpoints:
    """The list of breakpoints, and the widgets that edit it.

    A condition is parsed here, so that a mistake is shown beside the text box and the run goes on.

    Attributes:
        set: The breakpoints that are set.
        problem: What was wrong with the last condition that was typed, if anything.
    """

    def __init__(self, viewer: viewer_protocol.Viewer, report: Report) -> None:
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
        for text, label in _BREAKPOINT_SWITCHES.items():
            was_on = text in self.set
            is_on = ui.checkbox(text, label, was_on)
            if is_on and not was_on:
                self.add(text)
            elif was_on and not is_on:
                self.remove(text)
        for index, each in enumerate(self.set):
            if each not in _BREAKPOINT_SWITCHES:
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


class LauncherList:
    """The list of launchers: the model's, those given from Python, and those added in the panel."""

    def __init__(
        self, viewer: viewer_protocol.Viewer, model: mujoco.MjModel, given: Iterable[Launcher]
    ) -> None:
        self._viewer, self._model = viewer, model
        self.launchers: list[Launcher] = []
        self.problem = self._typed = ""
        names = labels.given_names(model, "body")
        self._bodies = [
            name for body, name in enumerate(names) if name and model.body_treeid[body] >= 0
        ]
        self._body = self._bodies[0] if self._bodies else ""
        self._kind = _LAUNCHER_KINDS[0]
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
            self._body = ui.select("launched", self._body, self._bodies, 7.5)
            ui.same_line()
            self._kind = ui.select("launch", self._kind, _LAUNCHER_KINDS, 5.8)
            ui.label("x y z", widgets.MUTED)
            ui.same_line()
            self._typed, entered = ui.field("launcher", self._typed, 11)
            if entered:
                self.add(self._body, self._kind, self._typed)
                if self.problem:
                    ui.keep_focus()
                else:
                    self._typed = ""
            ui.tip(f"Type {_TYPING_TIPS[self._kind]}, and press Enter to add the launcher")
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


class Steering:
    """The command sliders. They show the task's own command until the user moves one.

    Attributes:
        command: The selected env's command, flattened, or None if there is none to steer.
    """

    def __init__(self, viewer: viewer_protocol.Viewer) -> None:
        self._viewer = viewer
        self.command: np.ndarray | None = None
        self._shape: tuple[int, ...] = ()
        self._env_position = 0  # the selected env's index into `env_ids`
        self._overridden = False
        self._slider_limits = np.ones(1)

    def follow(self, report: Report, selected: int) -> None:
        """Copies the selected env's command from a report, unless the user has overridden it."""
        if selected != self._env_position:
            self._env_position, self._overridden = selected, False
        cell = report.cells.get(selected)
        command = None if cell is None else cell.channels.get("command")
        if command is None or self._overridden or not 0 < command.size <= _MAX_SLIDERS:
            return
        self._shape = command.shape
        self.command = np.nan_to_num(command.ravel().astype(float))
        # A task does not declare its command's range, so the sliders cover the values seen so far.
        self._slider_limits = np.maximum(self._slider_limits, np.ceil(2 * np.abs(self.command)) / 2)

    def nudge(self, component: int, sign: int) -> None:
        """Moves one component of the command up (`sign=1`) or down (`sign=-1`) by one notch."""
        if self.command is not None and component < len(self.command):
            moved = self.command[component] + sign * _NUDGE
            self._set(component, round(moved / _NUDGE) * _NUDGE)

    def clear_overrides(self) -> None:
        """Clears the user's overrides, so that the task and its policy control the env again."""
        self._overridden = False
        self._viewer.send_to_sim(ClearOverridesEvent())

    def draw(self, ui: Widgets, overridden: tuple[str, ...]) -> None:
        """Draws the sliders. `overridden` names the inputs that the user overrides."""
        if self.command is not None:
            ui.heading("Command")
            for index, value in enumerate(self.command.tolist()):
                ui.label(_VELOCITY[index] if self._shape in ((2,), (3,)) else str(index))
                ui.same_line(5)
                limit = float(self._slider_limits[index])
                moved = ui.slider(f"command{index}", value, -limit, limit)
                if not math.isclose(moved, value):
                    self._set(index, moved)
        names = [_OVERRIDE_NAMES.get(name, name) for name in overridden if name != "xfrc_applied"]
        if names:
            if ui.button("Hand back", "Give these back to the task and its policy (X)"):
                self.clear_overrides()
            ui.same_line()
            ui.label(", ".join(names), widgets.WARNING)

    def _set(self, component: int, value: float) -> None:
        assert self.command is not None
        self._slider_limits[component] = max(self._slider_limits[component], abs(value))
        self.command[component] = value
        self._overridden = True
        self._viewer.send_to_sim(
            SteerEvent(self._env_position, self.command.reshape(self._shape).copy())
        )

"""Steers the selected env's `command` by hand, and the part of the Batch panel that does it."""

import math
from typing import Any

import numpy as np

from batchstudio.viewer.events import ClearOverridesEvent, Report, SteerEvent
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

_VELOCITY = ("forward", "left", "turn")
_MAX_SLIDERS = 12
_NUDGE = 0.1
_WORDS = {"action": "ctrl"}


class Steering:
    """Shows the task's own command until the user moves it.

    Attributes:
        command: The selected env's, flat, or None if there is none to steer.
    """

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self.command: np.ndarray | None = None
        self._shape: tuple[int, ...] = ()
        self._position = 0
        self._by_hand = False
        self._reach = np.ones(1)

    def follow(self, report: Report, selected: int) -> None:
        if selected != self._position:
            self._position, self._by_hand = selected, False
        cell = report.cells.get(selected)
        own = None if cell is None else cell.channels.get("command")
        if own is None or self._by_hand or not 0 < own.size <= _MAX_SLIDERS:
            return
        self._shape, self.command = own.shape, np.nan_to_num(own.ravel().astype(float))
        # A task does not say what it may command, so the sliders reach as far as it has.
        self._reach = np.maximum(self._reach, np.ceil(2 * np.abs(self.command)) / 2)

    def nudge(self, component: int, sign: int) -> None:
        if self.command is not None and component < len(self.command):
            moved = self.command[component] + sign * _NUDGE
            self._set(component, round(moved / _NUDGE) * _NUDGE)

    def hand_back(self) -> None:
        self._by_hand = False
        self._viewer.send_to_sim(ClearOverridesEvent())

    def draw(self, ui: Widgets, held: tuple[str, ...]) -> None:
        if self.command is not None:
            ui.heading("Command")
            for index, value in enumerate(self.command.tolist()):
                ui.label(_VELOCITY[index] if self._shape in ((2,), (3,)) else str(index))
                ui.same_line(5)
                reach = float(self._reach[index])
                moved = ui.slider(f"command{index}", value, -reach, reach)
                if not math.isclose(moved, value):
                    self._set(index, moved)
        if names := [_WORDS.get(name, name) for name in held if name != "xfrc_applied"]:
            if ui.button("Hand back", "Give these back to the task and its policy (X)"):
                self.hand_back()
            ui.same_line()
            ui.label(", ".join(names), widgets.WARNING)

    def _set(self, component: int, value: float) -> None:
        assert self.command is not None
        self._reach[component] = max(self._reach[component], abs(value))
        self.command[component], self._by_hand = value, True
        self._viewer.send_to_sim(
            SteerEvent(self._position, self.command.reshape(self._shape).copy())
        )

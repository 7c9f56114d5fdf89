"""The part of the Batch panel with which the user overrides the selected env's `command`."""

import math
from typing import TYPE_CHECKING

import numpy as np

from batchstudio.viewer.events import ClearOverridesEvent, Report, SteerEvent
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

if TYPE_CHECKING:
    from mujoco.studio import viewer_protocol

_VELOCITY = ("forward", "left", "turn")
_MAX_SLIDERS = 12
_NUDGE = 0.1
_DISPLAY_NAMES = {"action": "ctrl"}


class Steering:
    """The command sliders. They show the task's own command until the user moves one.

    Attributes:
        command: The selected env's command, flattened, or None if there is none to steer.
    """

    def __init__(self, viewer: "viewer_protocol.Viewer") -> None:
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
        names = [_DISPLAY_NAMES.get(name, name) for name in overridden if name != "xfrc_applied"]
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

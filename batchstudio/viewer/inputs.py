"""The mouse and keys that we add to Studio's: select by click or key, and push by Ctrl-drag."""

from typing import Any

import numpy as np
from mujoco.studio.dear_imgui import dear_imgui as imgui

from batchstudio.steppers.plugin import PushSnapshot
from batchstudio.viewer.camera import Screen
from batchstudio.viewer.controls import Controls

# A press that travels further than this, in pixels, is a drag of the camera.
_CLICK_SLACK = 4.0


class Inputs:
    """`before_studio` and `after_studio` go round Studio's own handling of each frame's input."""

    def __init__(self, viewer: Any, controls: Controls) -> None:
        self._viewer = viewer
        self._controls = controls
        self._pressed_at: np.ndarray | None = None
        self._pushing = False

    def before_studio(self, screen: Screen) -> None:
        io = imgui.GetIO()
        if not io.WantCaptureKeyboard:
            self._keys()
        mouse = np.array([io.MousePos.x, io.MousePos.y])
        left, right = imgui.MouseButton.Left, imgui.MouseButton.Right
        if imgui.IsMouseClicked(left) or imgui.IsMouseClicked(right):
            self._pressed_at = None
            if io.KeyCtrl and not io.WantCaptureMouse:
                self._grab(mouse, screen)
            elif imgui.IsMouseClicked(left) and not io.WantCaptureMouse:
                self._pressed_at = mouse
        if self._pressed_at is not None and imgui.IsMouseReleased(left):
            if np.abs(mouse - self._pressed_at).max() <= _CLICK_SLACK:
                self._select(mouse, screen)
            self._pressed_at = None

    def after_studio(self) -> None:
        """Sends the force that Studio has worked out from a drag on to the device."""
        viewer, controls = self._viewer, self._controls
        # Studio misses the end of a drag that is let go over a panel.
        if not imgui.IsAnyMouseDown():
            viewer.perturb.active = 0
        pushing = bool(viewer.perturb.active) and not controls.report.paused
        if pushing or self._pushing:
            xfrc = viewer.data.xfrc_applied.copy() if pushing else None
            viewer.send_to_sim(PushSnapshot(controls.selected, xfrc))
        self._pushing = pushing

    def _keys(self) -> None:
        controls, page = self._controls, self._controls.grid.shown_nsim
        for key, move in (
            (imgui.Key.UpArrow, -1),
            (imgui.Key.DownArrow, 1),
            (imgui.Key.PageUp, -page),
            (imgui.Key.PageDown, page),
        ):
            if imgui.IsKeyPressed(key):
                controls.select(controls.selected + move)

    def _select(self, mouse: np.ndarray, screen: Screen) -> Any:
        """Selects the env under the mouse, and returns what was hit in it, if anything."""
        viewer = self._viewer
        x, y = mouse / [screen.width, screen.height]
        aspect = screen.width / screen.height
        hit, position = viewer.batch.pick(
            viewer.model, viewer.data, viewer.camera, x, y, aspect, viewer.vis_options
        )
        # Every env has the same floor, so a hit on it says nothing.
        if hit.body <= 0:
            return None
        self._controls.select(position)
        return hit

    def _grab(self, mouse: np.ndarray, screen: Screen) -> None:
        """Takes hold of the body under the mouse, which in Studio needs a double click first."""
        hit = self._select(mouse, screen)
        if hit is not None:
            data, perturb = self._viewer.data, self._viewer.perturb
            perturb.select = hit.body
            perturb.localpos = (hit.point - data.xpos[hit.body]) @ data.xmat[hit.body].reshape(3, 3)

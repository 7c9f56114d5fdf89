"""Mouse input: a click selects an env, Ctrl-drag pushes a body, and other drags move the camera."""

import copy
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np
from mujoco.studio import ux, viewer_protocol, viewer_utils

from batchstudio.viewer.events import PullSnapshot
from batchstudio.viewer.scene.camera import Screen
from batchstudio.viewer.ui.controls import Controls

if TYPE_CHECKING:
    from mujoco.studio.dear_imgui import dear_imgui

# A press that travels further than this, in pixels, is a drag of the camera.
_CLICK_SLACK = 4.0
_ZOOM_PER_NOTCH = 0.05
_MOVES = mujoco.mjtMouse


class Mouse:
    """Handles the mouse in each frame, with Studio's ImGui or the lite window's."""

    def __init__(self, viewer: viewer_protocol.Viewer, imgui: Any, controls: Controls) -> None:
        self._viewer = viewer
        self._imgui = imgui
        self._controls = controls
        self._pressed_at: np.ndarray | None = None
        self._camera_at_press: mujoco.MjvCamera | None = None
        self._pulling = False
        self._grabbed_body: int | None = None

    def before_studio(self, screen: Screen) -> None:
        """Selects an env on a click, or a body on a Ctrl-click, before Studio reads the mouse."""
        imgui = self._imgui
        io = imgui.GetIO()
        mouse = np.array([io.MousePos.x, io.MousePos.y])
        left, right = imgui.MouseButton.Left, imgui.MouseButton.Right
        if imgui.IsMouseClicked(left) or imgui.IsMouseClicked(right):
            self._pressed_at = None
            if io.KeyCtrl and not io.WantCaptureMouse:
                self._grab(mouse, screen)
                # At a low frame rate, Studio would count the move to the body as a drag, and its
                # force would throw the body. So for this frame, Studio sees no selection.
                perturb = self._viewer.perturb
                self._grabbed_body = perturb.select
                perturb.select = perturb.active = 0
            elif imgui.IsMouseClicked(left) and not io.WantCaptureMouse:
                self._pressed_at = mouse
                self._camera_at_press = copy.copy(self._viewer.camera)
        if self._pressed_at is not None and imgui.IsMouseReleased(left):
            if np.abs(mouse - self._pressed_at).max() <= _CLICK_SLACK:
                self._select(mouse, screen)
            self._pressed_at = None
        # Studio misses the end of a drag that is released over a panel.
        if not imgui.IsAnyMouseDown():
            self._viewer.perturb.active = 0

    def after_studio(self) -> None:
        """Sends the state of a Ctrl-drag to the sim thread, after Studio has updated it."""
        if self._camera_at_press is not None:
            # Studio counts a move in the frame of the press as a drag. The camera would turn, and
            # the release would no longer be on the robot that was clicked.
            for name in ("azimuth", "elevation", "lookat"):
                setattr(self._viewer.camera, name, getattr(self._camera_at_press, name))
            self._camera_at_press = None
        perturb = self._viewer.perturb
        if self._grabbed_body is not None:
            perturb.select = self._grabbed_body
            self._grabbed_body = None
        if perturb.active or self._pulling:
            self._pulling = bool(perturb.active)
            self._viewer.send_to_sim(PullSnapshot(copy.copy(perturb) if perturb.active else None))

    def replaces_studio(self, screen: Screen) -> None:
        """Handles drags and the wheel when Studio's app is not there to do it.

        Studio's code for this cannot be reused, because it reads only Studio's own ImGui.
        """
        viewer, imgui = self._viewer, self._imgui
        io, buttons = imgui.GetIO(), imgui.MouseButton
        if not io.WantCaptureMouse:
            # For each button, the move without Shift and the move with it.
            moves = {
                buttons.Left: (_MOVES.mjMOUSE_ROTATE_V, _MOVES.mjMOUSE_ROTATE_H),
                buttons.Right: (_MOVES.mjMOUSE_MOVE_V, _MOVES.mjMOUSE_MOVE_H),
                buttons.Middle: (_MOVES.mjMOUSE_ZOOM, _MOVES.mjMOUSE_ZOOM),
            }
            active_moves = [
                pair[io.KeyShift] for button, pair in moves.items() if imgui.IsMouseDown(button)
            ]
            # The move to the point where the button goes down is not part of the drag.
            dragging = active_moves and not any(map(imgui.IsMouseClicked, moves))
            if dragging and io.KeyCtrl:
                self._pull(active_moves[0], io.MouseDelta, screen)
            elif dragging:
                delta = io.MouseDelta
                self._move_camera(active_moves[0], delta.x / screen.height, delta.y / screen.height)
            if io.MouseWheel:
                self._move_camera(_MOVES.mjMOUSE_ZOOM, 0.0, _ZOOM_PER_NOTCH * io.MouseWheel)
        viewer_utils.apply_perturb(viewer, viewer.model, viewer.data, self._controls.report.paused)

    def _move_camera(self, move: mujoco.mjtMouse, across: float, down: float) -> None:
        viewer = self._viewer
        # A browser moves its own camera.
        if viewer.client_camera is None:
            mujoco.mjv_moveCamera(viewer.model, move, across, down, viewer.camera)

    def _pull(self, move: mujoco.mjtMouse, delta: "dear_imgui.Vec2", screen: Screen) -> None:
        """Moves or rotates the perturbation's target for one frame of a Ctrl-drag."""
        viewer, kinds = self._viewer, mujoco.mjtPertBit
        if viewer.perturb.select <= 0 or move == _MOVES.mjMOUSE_ZOOM:
            return
        camera = copy.copy(viewer.camera)
        offset = viewer.batch.active_offset(viewer.model)
        if offset is not None and camera.type == mujoco.mjtCamera.mjCAMERA_FREE:
            camera.lookat[:] -= offset
        turns = move in (_MOVES.mjMOUSE_ROTATE_V, _MOVES.mjMOUSE_ROTATE_H)
        kind = int(kinds.mjPERT_ROTATE if turns else kinds.mjPERT_TRANSLATE)
        scene = viewer.model, viewer.data, camera, viewer.perturb
        if viewer.perturb.active != kind:
            ux.InitPerturb(*scene, kind)
        width, height = screen.width, screen.height
        ux.MovePerturb(*scene, int(move), delta.x / width, delta.y / height, width / height)

    def _select(self, mouse: np.ndarray, screen: Screen) -> "ux.PickResult | None":
        """Selects the env under the mouse, and returns what was hit in it, if anything."""
        viewer = self._viewer
        x, y = mouse / [screen.width, screen.height]
        aspect = screen.width / screen.height
        hit, position = viewer.batch.pick(
            viewer.model, viewer.data, viewer.camera, x, y, aspect, viewer.vis_options
        )
        # Every env has the same floor, so a hit on it does not identify an env.
        if hit.body <= 0:
            return None
        self._controls.select(position)
        return hit

    def _grab(self, mouse: np.ndarray, screen: Screen) -> None:
        """Selects the body under the mouse for a drag. Studio alone needs a double click first."""
        hit = self._select(mouse, screen)
        if hit is not None:
            data, perturb = self._viewer.data, self._viewer.perturb
            perturb.select = hit.body
            perturb.localpos = (hit.point - data.xpos[hit.body]) @ data.xmat[hit.body].reshape(3, 3)

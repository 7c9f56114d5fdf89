"""Aims the camera at the grid, keeps the selected env in sight, and projects points to pixels."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import mujoco
import numpy as np
from mujoco.studio import ux

if TYPE_CHECKING:
    from mujoco.studio import viewer_protocol

_AZIMUTH, _ELEVATION, _LOW_ELEVATION = 100.0, -36.0, -20.0
_GLIDE_SECONDS = 0.15
# A browser zooms by itself, and a move from here would undo the turns of the wheel that follow.
_WEB_ZOOM_SECONDS = 0.4


class Screen(NamedTuple):
    """The scene's size in pixels. `uncovered` is the (x, y, width, height) that no panel covers."""

    width: float
    height: float
    uncovered: tuple[float, float, float, float]

    def off_centre(self, pixels: np.ndarray) -> np.ndarray:
        """Returns how far points are from the middle of the uncovered part, where 1 is its edge.

        A NaN point, which is behind the camera, gives infinity.
        """
        x, y, width, height = self.uncovered
        half = np.array([width, height]) / 2
        return np.fmin((np.abs(pixels - [x, y] - half) / half).max(axis=-1), np.inf)


class Camera:
    """Frames and follows with the viewer's free camera.

    It moves the camera only when it has to, because a move cancels a drag in the web viewer.
    """

    def __init__(self, viewer: "viewer_protocol.Viewer") -> None:
        self._viewer = viewer
        self._last_target: np.ndarray | None = None
        self._remaining_move = np.zeros(3)
        self._distance: float | None = None
        self._zoomed_at = math.inf

    def project(self, points: np.ndarray, screen: Screen) -> np.ndarray:
        """Returns the pixels of `[n, 3]` points of the scene, or NaN where behind the camera."""
        eye, axes, half_height = self._view(screen)
        in_camera_frame = (points - eye) @ axes.T
        depth = np.where(in_camera_frame[:, 2:] > 1e-6, in_camera_frame[:, 2:], np.nan)
        scale = screen.height / 2 / half_height(depth)
        return np.array([screen.width, screen.height]) / 2 + in_camera_frame[:, :2] * scale

    def frame(self, points: np.ndarray, screen: Screen, *, low: bool = False) -> None:
        """Looks down on `[n, 3]` points, so that they fill the uncovered part of the screen."""
        camera = self._viewer.camera
        camera.type = mujoco.mjtCamera.mjCAMERA_FREE
        camera.azimuth, camera.elevation = _AZIMUTH, _LOW_ELEVATION if low else _ELEVATION
        camera.lookat[:] = points.mean(axis=0)
        camera.distance = 3 * float(np.linalg.norm(np.ptp(points, axis=0)))
        # With perspective, centring changes the fit and fitting changes the centre, so iterate.
        for _ in range(12):
            pixels = self.project(points, screen)
            middle = (np.nanmin(pixels, axis=0) + np.nanmax(pixels, axis=0)) / 2
            camera.lookat[:] += self._pan(middle, screen)
            filled = min(screen.off_centre(self.project(points, screen)).max() / 0.95, 4.0)
            camera.distance *= math.sqrt(filled)
        self._remaining_move[:] = 0
        self._last_target = self._distance = None

    def centre(self, target: np.ndarray, screen: Screen) -> None:
        """Starts a smooth move that brings a point to the middle of the uncovered part."""
        middle = np.array([screen.width, screen.height]) / 2
        self._remaining_move = target + self._pan(middle, screen) - self._viewer.camera.lookat

    def follow(self, target: np.ndarray, slack: float, screen: Screen) -> None:
        """Centres a target that has moved by over `slack` metres and is leaving the screen.

        A target that does not move is not followed, so that the user can look away from it.
        """
        camera = self._viewer.camera
        if camera.type != mujoco.mjtCamera.mjCAMERA_FREE:
            return
        if self._last_target is None:
            self._last_target = target
        if np.linalg.norm(target - self._last_target) > slack:
            self._last_target = target
            if screen.off_centre(self.project(target[None], screen))[0] > 0.85:
                self.centre(target, screen)

    def centre_after_zoom(self, target: np.ndarray, screen: Screen) -> None:
        """Centres a target when the user has zoomed. A zoom alone would push it off the screen."""
        camera, now = self._viewer.camera, time.monotonic()
        if self._distance and not math.isclose(camera.distance, self._distance, rel_tol=1e-3):
            self._zoomed_at = now
        self._distance = camera.distance
        wait = 0.0 if self._viewer.client_camera is None else _WEB_ZOOM_SECONDS
        if now >= self._zoomed_at + wait and camera.type == mujoco.mjtCamera.mjCAMERA_FREE:
            self._zoomed_at = math.inf
            self.centre(target, screen)

    def glide(self, seconds: float) -> None:
        """Advances the smooth move that `centre` started by `seconds`."""
        camera = self._viewer.camera
        if np.linalg.norm(self._remaining_move) > 0.002 * camera.distance:
            move = self._remaining_move * -math.expm1(-seconds / _GLIDE_SECONDS)
            camera.lookat[:] += move
            self._remaining_move -= move

    def _pan(self, pixel: np.ndarray, screen: Screen) -> np.ndarray:
        """Returns the move that brings what is at `pixel` to the middle of the uncovered part."""
        _, axes, half_height = self._view(screen)
        x, y, width, height = screen.uncovered
        metres_per_pixel = half_height(self._viewer.camera.distance) / (screen.height / 2)
        return metres_per_pixel * (pixel - [x + width / 2, y + height / 2]) @ axes[:2]

    def _view(
        self, screen: Screen
    ) -> tuple[np.ndarray, np.ndarray, Callable[..., np.ndarray | float]]:
        """Returns the camera's geometry.

        Returns:
            Its position, a matrix whose rows are its right, down and forward axes, and a function
            from a depth to half of the view's height at that depth.
        """
        viewer, aspect = self._viewer, screen.width / screen.height
        gl_camera = ux.view_camera(viewer.model, viewer.data, viewer.camera, aspect)
        eye = np.array(gl_camera.pos, float)
        offset = viewer.batch.active_offset(viewer.model)
        if viewer.camera.type != mujoco.mjtCamera.mjCAMERA_FREE and offset is not None:
            eye += offset
        axes = np.array([gl_camera.up, -gl_camera.up, gl_camera.forward], float)
        mujoco.mju_cross(axes[0], axes[1], axes[2])
        half = (gl_camera.frustum_top - gl_camera.frustum_bottom) / 2
        if gl_camera.orthographic:
            return eye, axes, lambda depth: half + 0 * depth
        return eye, axes, lambda depth: half * depth / gl_camera.frustum_near

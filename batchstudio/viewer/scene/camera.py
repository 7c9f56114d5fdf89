"""Aims the camera at the grid or along keyframes, and projects points to pixels."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco.studio import ux, viewer_protocol

_AZIMUTH, _ELEVATION, _LOW_ELEVATION = 100.0, -36.0, -20.0
_GLIDE_SECONDS = 0.15
# A browser zooms by itself, and a move from here would undo the turns of the wheel that follow.
_WEB_ZOOM_SECONDS = 0.4

_SECONDS_PER_VIEW = 3.0
_AZIMUTH_INDEX = 4

View = np.ndarray
"""Six numbers: lookat (x, y, z) from the selected env's middle, distance, azimuth and elevation."""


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

    def __init__(self, viewer: viewer_protocol.Viewer) -> None:
        self._viewer = viewer
        self._last_target: np.ndarray | None = None
        self._remaining_move = np.zeros(3)
        self._distance: float | None = None
        self._zoomed_at = math.inf
        # The screen for which it has last framed, and where that left it.
        self._framed: tuple[Screen, list[float]] | None = None

    def has_lost_its_fit(self, screen: Screen) -> bool:
        """Returns whether the scene has another size than it was framed for.

        That does not count once the user has turned, zoomed or panned.
        """
        if self._framed is None or self._framed[0] == screen:
            return False
        return bool(np.allclose(self._placement(), self._framed[1], 1e-4, 1e-4))

    def project(self, points: np.ndarray, screen: Screen) -> np.ndarray:
        """Returns the pixels of `[n, 3]` points of the scene, or NaN where behind the camera."""
        eye, axes, half_height = self._view(screen)
        in_camera_frame = (points - eye) @ axes.T
        depth = np.where(in_camera_frame[:, 2:] > 1e-6, in_camera_frame[:, 2:], np.nan)
        scale = screen.height / 2 / half_height(depth)
        return np.array([screen.width, screen.height]) / 2 + in_camera_frame[:, :2] * scale

    def frame(
        self, points: np.ndarray, screen: Screen, *, low: bool = False, turns: bool = True
    ) -> None:
        """Looks down on `[n, 3]` points, so that they fill the uncovered part of the screen.

        Without `turns`, the camera keeps its angles.
        """
        camera = self._viewer.camera
        camera.type = mujoco.mjtCamera.mjCAMERA_FREE
        if turns:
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
        self._framed = screen, self._placement()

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
            # A move that is under way would end where the target no longer is.
            if self._is_gliding or screen.off_centre(self.project(target[None], screen))[0] > 0.85:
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
        if self._is_gliding:
            move = self._remaining_move * -math.expm1(-seconds / _GLIDE_SECONDS)
            self._viewer.camera.lookat[:] += move
            self._remaining_move -= move

    @property
    def _is_gliding(self) -> bool:
        return bool(np.linalg.norm(self._remaining_move) > 0.002 * self._viewer.camera.distance)

    def _placement(self) -> list[float]:
        camera = self._viewer.camera
        return [int(camera.type), *camera.lookat, camera.distance, camera.azimuth, camera.elevation]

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


class KeyframeCamera:
    """Animates the viewer's free camera, and restores the orbit camera when it is switched off.

    Attributes:
        is_on: Whether the keyframe camera is on.
        views: The views that the user has saved.
    """

    def __init__(self, viewer: viewer_protocol.Viewer) -> None:
        self._viewer = viewer
        self.is_on = False
        self.views: list[View] = []
        self._middle = np.zeros(3)
        self._orbit_view: View | None = None
        self._start = np.zeros(6)
        self._progress = 0.0

    def toggle(self) -> None:
        self.is_on = not self.is_on

    def save(self) -> None:
        self.views.append(self._current_view())

    def move(self, middle: np.ndarray, offset: np.ndarray, side: float, seconds: float) -> bool:
        """Advances the camera by one frame.

        Args:
            middle: The middle of the selected env, in the scene's frame.
            offset: The shift from that env's world frame to the scene's.
            side: The size of what the camera looks at, in metres.
            seconds: The time since the previous frame.

        Returns:
            Whether the keyframe camera has just been switched off.
        """
        viewer = self._viewer
        self._middle = middle
        if not self.is_on:
            orbit, self._orbit_view = self._orbit_view, None
            if orbit is not None:
                self._set_view(np.append(np.zeros(3), orbit[3:]))
            return orbit is not None
        if self._orbit_view is None:
            viewer.camera_index = ux.set_camera(viewer.model, viewer.camera, ux.TUMBLE_CAMERA_IDX)
            self._orbit_view = self._start = self._current_view()
            self._progress = 0.0
        views = self.views or self._model_camera_views(offset, side) or _views_around(side)
        self._progress += seconds / _SECONDS_PER_VIEW
        segment, fraction = int(self._progress), self._progress % 1
        start = views[(segment - 1) % len(views)] if segment else self._start
        change = views[segment % len(views)] - start
        change[_AZIMUTH_INDEX] = math.remainder(change[_AZIMUTH_INDEX], 360)
        # Smoothstep, so that the camera starts and stops gently.
        self._set_view(start + change * fraction**2 * (3 - 2 * fraction))
        return False

    def _current_view(self) -> View:
        camera = self._viewer.camera
        angles = camera.azimuth, camera.elevation
        return np.array([*(camera.lookat - self._middle), camera.distance, *angles])

    def _set_view(self, view: View) -> None:
        camera = self._viewer.camera
        camera.type = mujoco.mjtCamera.mjCAMERA_FREE
        camera.lookat[:] = self._middle + view[:3]
        camera.distance, camera.azimuth, camera.elevation = view[3:]

    def _model_camera_views(self, offset: np.ndarray, side: float) -> list[View]:
        """Returns the views of the model's cameras, without roll, which a free camera lacks."""
        data = self._viewer.data
        views = []
        for position, rotation in zip(data.cam_xpos, data.cam_xmat, strict=True):
            eye = position + offset - self._middle
            # A camera looks along its -z axis, and z is the third column of the flat matrix.
            ahead = -rotation[2::3]
            distance = max(-float(eye @ ahead), side / 2)
            angles = math.atan2(ahead[1], ahead[0]), math.atan2(ahead[2], math.hypot(*ahead[:2]))
            views.append(np.array([*(eye + distance * ahead), distance, *np.degrees(angles)]))
        return views


def _views_around(side: float) -> list[View]:
    """Returns four views from around the env, for a model that has no cameras."""
    return [np.array([0, 0, 0, 3 * side, azimuth, -20.0]) for azimuth in (135, 225, 315, 45)]

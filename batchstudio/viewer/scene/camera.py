"""Frames the grid, keeps the selected env in sight, and says where a point falls on screen."""

import math
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.studio import ux

_AZIMUTH, _ELEVATION = 100.0, -36.0
_GLIDE_SECONDS = 0.15


class Screen(NamedTuple):
    """The scene's size in pixels, and the (x, y, width, height) of it that no panel covers."""

    width: float
    height: float
    clear: tuple[float, float, float, float]

    def strays(self, pixels: np.ndarray) -> np.ndarray:
        """Returns how far points are from the middle of the clear part: 1 is on its edge."""
        x, y, width, height = self.clear
        half = np.array([width, height]) / 2
        return np.fmin((np.abs(pixels - [x, y] - half) / half).max(axis=-1), np.inf)


class Camera:
    """Moves the viewer's free camera only when it has to, since that cancels a drag on the web."""

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self._seen: np.ndarray | None = None
        self._glide = np.zeros(3)

    def project(self, points: np.ndarray, screen: Screen) -> np.ndarray:
        """Returns the pixels of `[n, 3]` points of the scene; NaN for those behind the camera."""
        eye, axes, half_height = self._lens(screen)
        seen = (points - eye) @ axes.T
        depth = np.where(seen[:, 2:] > 1e-6, seen[:, 2:], np.nan)
        scale = screen.height / 2 / half_height(depth)
        return np.array([screen.width, screen.height]) / 2 + seen[:, :2] * scale

    def frame(self, points: np.ndarray, screen: Screen) -> None:
        """Looks down on `[n, 3]` points, so that they fill the clear part of the screen."""
        camera = self._viewer.camera
        camera.type = mujoco.mjtCamera.mjCAMERA_FREE
        camera.azimuth, camera.elevation = _AZIMUTH, _ELEVATION
        camera.lookat[:] = points.mean(axis=0)
        camera.distance = 3 * float(np.linalg.norm(np.ptp(points, axis=0)))
        # Perspective ties the two together, so centring and fitting take turns.
        for _ in range(12):
            pixels = self.project(points, screen)
            middle = (np.nanmin(pixels, axis=0) + np.nanmax(pixels, axis=0)) / 2
            camera.lookat[:] += self._pan(middle, screen)
            filled = min(screen.strays(self.project(points, screen)).max() / 0.95, 4.0)
            camera.distance *= math.sqrt(filled)
        self._glide[:] = 0
        self._seen = None

    def centre(self, target: np.ndarray, screen: Screen) -> None:
        """Glides until a point is in the middle of the clear part of the screen."""
        middle = np.array([screen.width, screen.height]) / 2
        self._glide = target + self._pan(middle, screen) - self._viewer.camera.lookat

    def follow(self, target: np.ndarray, slack: float, screen: Screen) -> None:
        """Glides to a target that has moved by over `slack` metres and is leaving the screen.

        A target that stays put is left alone, so the user can look away from it.
        """
        camera = self._viewer.camera
        if camera.type != mujoco.mjtCamera.mjCAMERA_FREE:
            return
        if self._seen is None:
            self._seen = target
        if np.linalg.norm(target - self._seen) > slack:
            self._seen = target
            if screen.strays(self.project(target[None], screen))[0] > 0.85:
                self.centre(target, screen)

    def glide(self, seconds: float) -> None:
        camera = self._viewer.camera
        if np.linalg.norm(self._glide) > 0.002 * camera.distance:
            move = self._glide * -math.expm1(-seconds / _GLIDE_SECONDS)
            camera.lookat[:] += move
            self._glide -= move

    def _pan(self, pixel: np.ndarray, screen: Screen) -> np.ndarray:
        """Returns the move that brings what is at `pixel` to the middle of the clear part."""
        _, axes, half_height = self._lens(screen)
        x, y, width, height = screen.clear
        metres = half_height(self._viewer.camera.distance) / (screen.height / 2)
        return metres * (pixel - [x + width / 2, y + height / 2]) @ axes[:2]

    def _lens(self, screen: Screen) -> tuple[np.ndarray, np.ndarray, Any]:
        """Returns the eye, its right, down and forward, and the view's half height by depth."""
        viewer, aspect = self._viewer, screen.width / screen.height
        lens = ux.view_camera(viewer.model, viewer.data, viewer.camera, aspect)
        eye = np.array(lens.pos, float)
        offset = viewer.batch.active_offset(viewer.model)
        if viewer.camera.type != mujoco.mjtCamera.mjCAMERA_FREE and offset is not None:
            eye += offset
        axes = np.array([lens.up, -lens.up, lens.forward], float)
        mujoco.mju_cross(axes[0], axes[1], axes[2])
        half = (lens.frustum_top - lens.frustum_bottom) / 2
        if lens.orthographic:
            return eye, axes, lambda depth: half + 0 * depth
        return eye, axes, lambda depth: half * depth / lens.frustum_near

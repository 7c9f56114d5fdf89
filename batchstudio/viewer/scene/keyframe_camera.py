"""The keyframe camera, which moves smoothly through a list of views of the selected env."""

import math
from typing import TYPE_CHECKING

import mujoco
import numpy as np
from mujoco.studio import ux

if TYPE_CHECKING:
    from mujoco.studio import viewer_protocol

_SECONDS_PER_VIEW = 3.0
_AZIMUTH_INDEX = 4

View = np.ndarray
"""Six numbers: lookat (x, y, z) from the selected env's middle, distance, azimuth and elevation."""


class KeyframeCamera:
    """Animates the viewer's free camera, and restores the orbit camera when it is switched off.

    Attributes:
        touring: Whether the keyframe camera is on.
        views: The views that the user has saved.
    """

    def __init__(self, viewer: "viewer_protocol.Viewer") -> None:
        self._viewer = viewer
        self.touring = False
        self.views: list[View] = []
        self._middle = np.zeros(3)
        self._orbit_view: View | None = None
        self._start = np.zeros(6)
        self._progress = 0.0

    def toggle(self) -> None:
        self.touring = not self.touring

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
        if not self.touring:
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

"""The keyframe camera, which glides through views of the selected env."""

import math
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import ux

_LEG_SECONDS = 3.0
_AZIMUTH = 4

View = np.ndarray
"""What is looked at, from the middle of the selected env; then distance, azimuth and elevation."""


class KeyframeCamera:
    """Moves the viewer's free camera, and gives it back as the orbit camera that it was.

    Attributes:
        touring: Whether the keyframe camera is on.
        views: Those that the user has saved.
    """

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self.touring = False
        self.views: list[View] = []
        self._middle = np.zeros(3)
        self._orbit: View | None = None
        self._start = np.zeros(6)
        self._progress = 0.0

    def toggle(self) -> None:
        self.touring = not self.touring

    def save(self) -> None:
        self.views.append(self._present())

    def move(self, middle: np.ndarray, offset: np.ndarray, side: float, seconds: float) -> bool:
        """Takes the selected env's middle and offset in the scene. Returns whether a tour ended."""
        viewer, self._middle = self._viewer, middle
        if not self.touring:
            orbit, self._orbit = self._orbit, None
            if orbit is not None:
                self._look(np.append(np.zeros(3), orbit[3:]))
            return orbit is not None
        if self._orbit is None:
            viewer.camera_index = ux.set_camera(viewer.model, viewer.camera, ux.TUMBLE_CAMERA_IDX)
            self._orbit = self._start = self._present()
            self._progress = 0.0
        views = self.views or self._cameras(offset, side) or _round(side)
        self._progress += seconds / _LEG_SECONDS
        leg, share = int(self._progress), self._progress % 1
        start = views[(leg - 1) % len(views)] if leg else self._start
        way = views[leg % len(views)] - start
        way[_AZIMUTH] = math.remainder(way[_AZIMUTH], 360)
        self._look(start + way * share**2 * (3 - 2 * share))
        return False

    def _present(self) -> View:
        camera = self._viewer.camera
        angles = camera.azimuth, camera.elevation
        return np.array([*(camera.lookat - self._middle), camera.distance, *angles])

    def _look(self, view: View) -> None:
        camera = self._viewer.camera
        camera.type, camera.lookat[:] = mujoco.mjtCamera.mjCAMERA_FREE, self._middle + view[:3]
        camera.distance, camera.azimuth, camera.elevation = view[3:]

    def _cameras(self, offset: np.ndarray, side: float) -> list[View]:
        """Returns the views of the model's cameras, which a free camera can take but for a roll."""
        data, views = self._viewer.data, []
        for place, turn in zip(data.cam_xpos, data.cam_xmat, strict=True):
            eye, ahead = place + offset - self._middle, -turn[2::3]
            distance = max(-float(eye @ ahead), side / 2)
            angles = math.atan2(ahead[1], ahead[0]), math.atan2(ahead[2], math.hypot(*ahead[:2]))
            views.append(np.array([*(eye + distance * ahead), distance, *np.degrees(angles)]))
        return views


def _round(side: float) -> list[View]:
    return [np.array([0, 0, 0, 3 * side, azimuth, -20.0]) for azimuth in (135, 225, 315, 45)]

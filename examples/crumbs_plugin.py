"""A viewer plugin with a panel and an overlay. It runs in stock Studio too.

batchstudio --viewer studio --plugins examples/crumbs_plugin.py --hot-reload
"""

import collections

import mujoco
import numpy as np
from mujoco.studio import messages, plugin
from mujoco.studio.dear_imgui import dear_imgui as imgui


class Crumbs(plugin.ViewerPlugin):
    """Drops a crumb wherever the selected env's first body has been."""

    def __init__(self) -> None:
        self.radius = 0.015
        self._crumbs: collections.deque[np.ndarray] = collections.deque(maxlen=40)

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        here = self.viewer.data.xpos[min(1, self.viewer.model.nbody - 1)].copy()
        if not self._crumbs or np.linalg.norm(here - self._crumbs[-1]) > 3 * self.radius:
            self._crumbs.append(here)
        self.viewer.extra_geoms.clear()
        for crumb in self._crumbs:
            geom, size = mujoco.MjvGeom(), np.full(3, self.radius)
            pink = np.array([1.0, 0.2, 0.6, 1.0], np.float32)
            mujoco.mjv_initGeom(
                geom, mujoco.mjtGeom.mjGEOM_SPHERE, size, crumb, np.eye(3).ravel(), pink
            )
            self.viewer.extra_geoms.append(geom)

    @messages.handler
    def on_build_gui(self, _: messages.BuildGuiEvent) -> None:
        self.submit_hosted_gui("Crumbs", self.build_gui)

    def build_gui(self) -> None:
        _, self.radius = imgui.SliderFloat("radius", self.radius, 0.005, 0.05)
        if imgui.Button("Sweep up"):
            self._crumbs.clear()

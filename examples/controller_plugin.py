"""A controller on the host that drives the selected env of a bare model.

batchstudio --plugins examples/scene_plugin.py,examples/controller_plugin.py
"""

import numpy as np
from mujoco.studio import messages, plugin


class Wave(plugin.SimPlugin):
    """Makes each motor's hinge follow a slow sine. Try other gains with --hot-reload."""

    stiffness = 6.0
    damping = 0.15

    @messages.handler
    def on_pre_step(self, event: messages.PreStepEvent) -> None:
        model, data = event.model, event.data
        joints = model.actuator_trnid[:, 0]
        angle, speed = data.qpos[model.jnt_qposadr[joints]], data.qvel[model.jnt_dofadr[joints]]
        wanted = 0.5 * np.sin(2 * data.time - np.arange(model.nu))
        data.ctrl[:] = self.stiffness * (wanted - angle) - self.damping * speed

"""A plugin that notes what each frame knows of the mouse, so that a test can wait for its input.

It appends a line of JSON for each frame to the file that `BATCHSTUDIO_TEST_FRAMES` names.
"""

import json
import os
import time

from mujoco.studio import messages, plugin
from mujoco.studio.dear_imgui import dear_imgui

# A window that drew as fast as it could would take both cores from the other tests.
_MIN_FRAME_SECONDS = 0.15


class FrameLog(plugin.ViewerPlugin):
    _began = 0.0

    @messages.handler
    def note(self, _: messages.UpdateEvent):
        imgui = getattr(self.viewer, "imgui", dear_imgui)
        io = imgui.GetIO()
        buttons = {"left": imgui.MouseButton.Left, "right": imgui.MouseButton.Right}
        held = [name for name, button in buttons.items() if imgui.IsMouseDown(button)]
        frame = {
            "mouse": [io.MousePos.x, io.MousePos.y],
            "held": held,
            "time": self.viewer.data.time,
        }
        with open(os.environ["BATCHSTUDIO_TEST_FRAMES"], "a") as log:
            print(json.dumps(frame), file=log)
        time.sleep(max(self._began + _MIN_FRAME_SECONDS - time.monotonic(), 0))
        self._began = time.monotonic()

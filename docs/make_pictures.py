"""Makes the docs' picture. Run it with `xvfb-run -s "-screen 0 1280x800x24"`."""

import os
import pathlib
import tempfile

from mujoco.studio import messages, plugin
from PIL import ImageGrab

import batchstudio as bs
from batchstudio.steppers.plugin import SeekEvent


class Photographer(plugin.ViewerPlugin):
    """Selects an env, goes to a step, saves the screen and closes the window."""

    def __init__(self, env: int, step: int) -> None:
        self._env, self._step, self._frames = env, step, 0

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        viewer = self.viewer
        self._frames += 1
        if self._frames == 1:
            viewer.send_to_sim(SeekEvent(self._step))
        if self._frames == 5:
            with viewer.send_if_changes(viewer.batch.select_snapshot):
                viewer.batch.set_active_sim(self._env, viewer.model, viewer.data)
        if self._frames == 12:
            ImageGrab.grab().save(pathlib.Path(__file__).with_name("window.png"), optimize=True)
            viewer.dispatch(messages.ExitEvent())


sim = bs.Simulation("quadruped")
while not (falls := [e for e in sim.history.episodes() if 3 <= e.env < 9 and not e.truncated]):
    sim.step(10)
sim.step(90)
with tempfile.TemporaryDirectory() as os.environ["HOME"]:
    bs.view(sim, plugins=[Photographer(falls[0].env, falls[0].steps[-4])])

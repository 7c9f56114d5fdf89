"""The lite window's frame rate beside Studio's, on the same 16 humanoids."""

import os
import subprocess
import sys
import tempfile
import time

from mujoco.studio import messages, plugin
from mujoco.studio import sim as studio_sim

from batchstudio.api.simulation import Simulation
from batchstudio.api.window import view
from batchstudio.bench.figure import Figure
from batchstudio.bench.panels import ShowsSixteen
from batchstudio.bench.subject import HUMANOID, Subject
from batchstudio.viewer.hosts import opengl

_WARM_FRAMES, _SECONDS = 10, 5.0


def measure(subject: Subject) -> list[Figure]:
    """It takes a display with software OpenGL, such as `xvfb-run` gives."""
    found, rates = opengl.probe(), [None, None]
    if found and found.software:
        rates = [_rate(viewer) for viewer in ("lite", "studio")]
    what = "frame rate on software OpenGL: lite / Studio"
    return [Figure("frame_rate", what, rates[0], rates[1], "frames/s", at_least=3)]


def _rate(viewer: str) -> float:
    """Each has a process, since a second Studio window crashes one, and a layout of its own."""
    command = [sys.executable, "-c", f"import {__name__} as m; m.watch({viewer!r})"]
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    with tempfile.TemporaryDirectory() as home:
        folders = {"HOME": home, "XDG_CONFIG_HOME": home, "XDG_CACHE_HOME": cache}
        return float(subprocess.check_output(command, env=os.environ | folders).split()[-1])


def watch(viewer: str) -> None:
    """Plays the humanoids' fall, and prints the frame rate."""
    sim = Simulation(HUMANOID, num_envs=16, history=60, policy="random")
    sim.step(200)
    sim.wait()
    view(sim.history.snapshot(), viewer=viewer, plugins=[ShowsSixteen(False), _Counter()])


class _Counter(plugin.ViewerPlugin):
    _frames, _began = -_WARM_FRAMES, 0.0

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        self._frames += 1
        if self._frames <= 0:
            self._began = time.monotonic()
        if self._frames % 5 == 0:
            self.viewer.send_to_sim(messages.RequestPauseEvent(studio_sim.PauseState.UNPAUSED))
        if (seconds := time.monotonic() - self._began) > _SECONDS:
            print(self._frames / seconds, flush=True)
            self.viewer.dispatch(messages.ExitEvent())

"""Measures the lite window's frame rate, against Studio's, on the same 16 humanoids."""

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
    """Measures only on a display with software OpenGL, such as the one that `xvfb-run` gives."""
    found = opengl.probe()
    lite = studio = None
    if found and found.software:
        lite, studio = _rate("lite"), _rate("studio")
    what = "frame rate on software OpenGL: lite / Studio"
    return [Figure("frame_rate", what, lite, studio, "frames/s", at_least=3)]


def _rate(viewer: str) -> float:
    """Returns a viewer's frame rate, measured in a new process with its own saved layout.

    A second Studio window in the same process would crash it.
    """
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
    _frames = -_WARM_FRAMES
    _began = 0.0

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        self._frames += 1
        if self._frames <= 0:
            self._began = time.monotonic()
        if self._frames % 5 == 0:
            self.viewer.send_to_sim(messages.RequestPauseEvent(studio_sim.PauseState.UNPAUSED))
        seconds = time.monotonic() - self._began
        if seconds > _SECONDS:
            print(self._frames / seconds, flush=True)
            self.viewer.dispatch(messages.ExitEvent())

"""The Python that a frame of the window costs, beside a frame at 60 Hz."""

import contextlib
import math
import tempfile
import time

import numpy as np
from mujoco.studio import messages, plugin
from mujoco.studio import sim as studio_sim

from batchstudio.api.simulation import Simulation
from batchstudio.api.window import SourceFeed
from batchstudio.bench.figure import SAME, Figure
from batchstudio.bench.subject import Subject
from batchstudio.bench.windowless import Windowless
from batchstudio.steppers.plugin import SeekEvent
from batchstudio.viewer import hosts
from batchstudio.viewer.options import WindowOptions

_FRAME_SECONDS = 1 / 60
_SHOWN, _ROUNDS, _FRAMES = 16, 6, 30


class ShowsSixteen(plugin.ViewerPlugin):
    """Fills the grid, and opens every panel if asked to."""

    def __init__(self, all_panels: bool) -> None:
        self._all_panels = all_panels

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        with self.viewer.send_if_changes(self.viewer.batch.select_snapshot):
            if self.viewer.batch.nsim:
                self.viewer.batch.shown_nsim = min(_SHOWN, self.viewer.batch.nsim)
        for panel in self.viewer.hosted_guis:
            panel.open |= self._all_panels


def measure(subject: Subject) -> list[Figure]:
    sims = subject.sim, subject.but(num_envs=10 * subject.sim.history.num_envs, naconmax=None)
    for sim in sims:
        sim.step(math.ceil(2 * _FRAMES * _FRAME_SECONDS / sim.history.dt))
        sim.wait()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        rounds = [[_frame_seconds(sim) for sim in sims] for _ in range(_ROUNDS)]
    given, larger = (1000 * np.median(rounds, axis=0)).tolist()
    what = f"the window's Python, {_SHOWN} envs shown"
    return [
        Figure("frame", f"{what} / a 60 Hz frame", given, 1000 * _FRAME_SECONDS, "ms", None, 0.25),
        Figure(
            "frame_10x", f"{what}: 10 times the envs / as given", larger, given, "ms", None, SAME
        ),
    ]


def _frame_seconds(sim: Simulation) -> float:
    """Returns the CPU time of both threads' loops for each frame, while the ring is replayed."""
    own = hosts.own_plugins(SourceFeed(sim.history), WindowOptions())
    window, seconds = Windowless([*own, ShowsSixteen(all_panels=True)]), []
    window.handle.dispatch(SeekEvent(0))
    window.handle.dispatch(messages.RequestPauseEvent(studio_sim.PauseState.UNPAUSED))
    for _ in range(_FRAMES + 5):
        began, spent = time.monotonic(), time.thread_time()
        window.draw()
        while time.monotonic() - began < _FRAME_SECONDS:
            window.handle.sync()
        seconds.append((time.thread_time() - spent) * _FRAME_SECONDS / (time.monotonic() - began))
    window.close()
    return float(np.mean(seconds[5:]))

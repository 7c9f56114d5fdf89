"""Times the Python code in one frame of the window, against a frame at 60 Hz."""

import contextlib
import math
import tempfile
import time

import jax
import numpy as np
from mujoco.studio import messages, plugin
from mujoco.studio import sim as studio_sim

from batchstudio.analysis.history import History
from batchstudio.api.simulation import Simulation
from batchstudio.api.source_factory import SourceFactory
from batchstudio.bench.figure import SAME, Figure
from batchstudio.bench.subject import Subject
from batchstudio.bench.windowless import Windowless
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.steppers.player import SeekEvent, SpeedEvent
from batchstudio.viewer.hosts import launch
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.options import WindowOptions
from batchstudio.viewer.ui.controls import CAMERAS

_FRAME_SECONDS = 1 / 60
_SHOWN = 16
_ROUNDS, _FRAMES = 5, 120
_MANY_ENVS = 16_384


class ShowsSixteen(plugin.ViewerPlugin):
    """Shows 16 envs in the grid, and opens the panels if `all_panels` is set.

    The Cameras panel stays closed, since its time is the renderer's.
    """

    def __init__(self, all_panels: bool) -> None:
        self._all_panels = all_panels

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        with self.viewer.send_if_changes(self.viewer.batch.select_snapshot):
            if self.viewer.batch.nsim:
                self.viewer.batch.shown_nsim = min(_SHOWN, self.viewer.batch.nsim)
        for panel in self.viewer.hosted_guis:
            panel.open |= self._all_panels and panel.id != CAMERAS


def measure(subject: Subject) -> list[Figure]:
    store = subject.sim.batch.store
    sizes = len(store.env_ids), 10 * len(store.env_ids), _MANY_ENVS
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        given, larger, many = (
            ring and 1000 * _frame_seconds(ring)
            for ring in (subject.tiled(store.capacity, n) for n in sizes)
        )
        watched, alone = _rates(subject.sim)
    what = "the window's Python, all panels"
    frame = 1000 * _FRAME_SECONDS
    target = None if jax.default_backend() == "cpu" else 0.95
    return [
        Figure("frame", f"{what} / a 60 Hz frame", given, frame, "ms", at_most=0.25),
        Figure(
            "frame_10x", f"{what}: 10 times the envs / as given", larger, given, "ms", at_most=SAME
        ),
        Figure(
            "frame_many",
            f"{what}, {_MANY_ENVS:,} envs / a 60 Hz frame",
            many,
            frame,
            "ms",
            at_most=1 / 3,
        ),
        Figure(
            "watched",
            "throughput: with a window / headless",
            watched,
            alone,
            "env-steps/s",
            at_least=target,
        ),
    ]


def _frame_seconds(store: RingStore) -> float:
    """Returns the CPU time per frame of both threads' loops and of the panels' queries.

    The ring advances in real time, as if it were stepped. No panel is hidden behind another.
    """
    own = launch.own_plugins(SourceFactory(History(store)), WindowOptions(floating=True))
    shown = Windowless([*own, ShowsSixteen(all_panels=True)])
    seconds = []
    for _ in range(_ROUNDS):
        began, cpu_began = time.monotonic(), time.thread_time() + BackgroundQuery.cpu_seconds
        first = store.steps[-1]
        for _ in range(_FRAMES):
            due = first + int((time.monotonic() - began) / store.origin.dt)
            with store.lock:
                store.advance(due - store.steps[-1])
            _one_frame(shown)
        seconds.append((time.thread_time() + BackgroundQuery.cpu_seconds - cpu_began) / _FRAMES)
    shown.close()
    return float(np.median(seconds[2:]))


def _one_frame(shown: Windowless) -> None:
    began = time.monotonic()
    shown.draw()
    shown.handle.sync()
    while time.monotonic() - began < _FRAME_SECONDS:
        shown.handle.sync()


def _rates(sim: Simulation) -> tuple[float, float]:
    """Returns the env-steps per second at full speed, with a window (no renderer) and with none."""
    shown = Windowless(
        [*launch.own_plugins(SourceFactory(sim), WindowOptions()), ShowsSixteen(False)]
    )
    shown.handle.dispatch(SpeedEvent(math.inf))
    rates = []
    for _ in range(_ROUNDS):
        began, first = time.monotonic(), sim.history.steps[-1]
        for _ in range(_FRAMES):
            _one_frame(shown)
        sim.wait()
        middle, count = time.monotonic(), sim.history.steps[-1] - first
        sim.step(count)
        sim.wait()
        shown.handle.dispatch(SeekEvent(sim.history.steps[-1]))
        shown.handle.dispatch(messages.RequestPauseEvent(studio_sim.PauseState.UNPAUSED))
        rates.append([count / (middle - began), count / (time.monotonic() - middle)])
    shown.close()
    watched, alone = (np.median(rates[1:], axis=0) * sim.history.num_envs).tolist()
    return watched, alone

"""Measures the window: its Python in each frame, its overlays, its pacing and its frame rate."""

import contextlib
import dataclasses
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco.studio import (
    hot_reload,
    launch_thread,
    messages,
    plugin,
    ux,
    viewer_handle,
    viewer_protocol,
)
from mujoco.studio import sim as studio_sim
from mujoco.studio.dear_imgui import dear_imgui as imgui
from mujoco.studio.implot import implot

from batchstudio import overlays
from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.api.simulation import Simulation
from batchstudio.api.source_factory import SourceFactory
from batchstudio.api.window import view
from batchstudio.bench import harness
from batchstudio.bench.harness import RATE, SAME, Figure, Workload
from batchstudio.history.model import model_files
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.overlays.registry import Choice
from batchstudio.rendering import appearance, geoms
from batchstudio.steppers.player import Player, SeekEvent, SpeedEvent
from batchstudio.steppers.program import Inputs, Memory
from batchstudio.viewer.hosts import launch, opengl
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.options import WindowOptions
from batchstudio.viewer.ui.controls import CAMERAS

_FRAME_MS = 1000 / 60
_ROUNDS, _FRAMES = 5, 120
_PACING_SETTLE_SECONDS, _PACING_SECONDS = 1.0, 4.0


def measure_panels(workload: Workload) -> Iterator[Figure]:
    """Times the Python code in one frame of the window, against a frame at 60 Hz."""
    store = workload.sim.batch.store
    sizes = len(store.env_ids), 10 * len(store.env_ids), 16_384
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        rings = (workload.tiled(store.capacity, envs) for envs in sizes)
        given, larger, many = (ring and 1000 * _frame_seconds(ring) for ring in rings)
        ring = workload.tiled(store.capacity, sizes[0])
        paused = ring and 1000 * _frame_seconds(ring, is_paused=True)
        watched, alone = _rates(workload.sim)
    python = "the window's Python, all panels"
    yield Figure("frame", f"{python} / a 60 Hz frame", given, _FRAME_MS, "ms", at_most=0.45)
    what = f"{python}, paused / a 60 Hz frame"
    yield Figure("frame_paused", what, paused, _FRAME_MS, "ms", at_most=0.24)
    what = f"{python}: 10 times the envs / as given"
    yield Figure("frame_10x", what, larger, given, "ms", at_most=SAME)
    what = f"{python}, {sizes[-1]:,} envs / a 60 Hz frame"
    yield Figure("frame_many", what, many, _FRAME_MS, "ms", at_most=1 / 3)
    what = "throughput: with a window / headless"
    target = None if jax.default_backend() == "cpu" else 0.95
    yield Figure("watched", what, watched, alone, RATE, at_least=target)


def _frame_seconds(store: RingStore, *, is_paused: bool = False) -> float:
    """Returns the CPU time per frame of both threads' loops and of the panels' queries.

    The ring advances in real time, as if it were stepped, unless the window is paused. No panel is
    hidden behind another.
    """
    own = launch.own_plugins(SourceFactory(History(store)), WindowOptions(floating=True))
    shown = Windowless([*own, _ShowsSixteen(all_panels=True)])
    if is_paused:
        shown.handle.dispatch(messages.RequestPauseEvent(studio_sim.PauseState.NORMAL_PAUSED))
    seconds = []
    for _ in range(_ROUNDS):
        began, cpu_began = time.monotonic(), time.thread_time() + BackgroundQuery.cpu_seconds
        first = store.steps[-1]
        for _ in range(_FRAMES):
            due = first + int((time.monotonic() - began) / store.origin.dt)
            if not is_paused:
                with store.lock:
                    store.advance(due - store.steps[-1])
            _one_frame(shown)
        seconds.append((time.thread_time() + BackgroundQuery.cpu_seconds - cpu_began) / _FRAMES)
    shown.close()
    return float(np.median(seconds[2:]))


def _one_frame(shown: "Windowless") -> None:
    began = time.monotonic()
    shown.draw()
    shown.handle.sync()
    while time.monotonic() - began < _FRAME_MS / 1000:
        shown.handle.sync()


def _rates(sim: Simulation) -> np.ndarray:
    """Returns the env-steps per second at full speed, with a window (no renderer) and with none."""
    shown = Windowless([*launch.own_plugins(SourceFactory(sim), WindowOptions()), _ShowsSixteen()])
    shown.handle.dispatch(SpeedEvent(math.inf))
    rates = []
    for _ in range(_ROUNDS):
        began, first = time.monotonic(), sim.history.steps[-1]
        for _ in range(_FRAMES):
            _one_frame(shown)
        sim.wait()
        middle, count = time.monotonic(), sim.history.steps[-1] - first
        harness.step(sim, count)
        shown.handle.dispatch(SeekEvent(sim.history.steps[-1]))
        shown.handle.dispatch(messages.RequestPauseEvent(studio_sim.PauseState.UNPAUSED))
        rates.append([count / (middle - began), count / (time.monotonic() - middle)])
    shown.close()
    return np.median(rates[1:], axis=0) * sim.history.num_envs


def measure_overlays(workload: Workload) -> Iterator[Figure]:
    """Times all overlays on one falling humanoid, from its row to the viewer's geoms."""
    model = model_files.load(harness.HUMANOID)
    data = mujoco.MjData(model)
    qpos = np.zeros((900, model.nq))
    for row in qpos:
        mujoco.mj_step(model, data)
        row[:] = data.qpos
    history = sources.from_arrays(model, qpos=qpos)
    frames = [history.frame(0, step) for step in history.steps[::3]]
    for frame in frames:
        _ = frame.contacts, frame.data  # Computed first, since this is not the overlays' work.
    choice = Choice.parse(overlays.names())
    pool = geoms.Pool(model, 2000)
    upcoming, per_round = iter(frames), 10

    def draw() -> None:
        for frame in itertools.islice(upcoming, per_round):
            canvas = choice.draw(frame)
            appearance.of(frame.origin.models, [0], frame.step, [canvas.changed_fields])
            pool.fill(geoms.of_shapes(model, canvas.table()))
            pool.others(pool.filled)

    (seconds,) = harness.median_seconds([draw], len(frames) // per_round - 1)
    what = "all overlays on a humanoid / a 60 Hz frame"
    yield Figure("overlays", what, 1000 * seconds / per_round, _FRAME_MS, "ms", at_most=0.25)


def measure_pacing(_: Workload) -> Iterator[Figure]:
    """Measures how busy the window keeps a device that blocks its caller, as a GPU does.

    A sleep of 1 ms in each step simulates the device, and a sleep in each tick the CPU's work.
    """
    xml = '<mujoco><worldbody><body><joint/><geom size="1"/></body></worldbody></mujoco>'
    batch = Simulation(mujoco.MjModel.from_xml_string(xml), num_envs=1).batch
    compiled = batch.compiled
    busy_spans = []

    def blocking_step(
        memory: Memory, slot: jax.Array, count: jax.Array, inputs: Inputs
    ) -> tuple[Memory, jax.Array]:
        # One real step keeps the arrays valid, and its time counts as idle.
        result = compiled.step(memory, slot, np.int32(1), inputs)
        began, seconds = time.monotonic(), int(count) / 1000
        time.sleep(seconds)
        busy_spans.append((began, began + seconds))
        return result

    batch.compiled = dataclasses.replace(compiled, step=blocking_step)
    for tick_ms in (2, 5, 10, 20):
        player = Player(batch.store, batch)
        start = time.monotonic() + _PACING_SETTLE_SECONDS
        player.speed = math.inf
        while time.monotonic() < start + _PACING_SECONDS:
            player.tick()
            time.sleep(tick_ms / 1000)
        batch.wait()
        busy = np.diff(np.clip(busy_spans, start, start + _PACING_SECONDS)).sum()
        what = f"a blocking device, with {tick_ms} ms for each tick: time busy / all"
        yield Figure(f"busy_{tick_ms}", what, busy, _PACING_SECONDS, "s", at_least=0.95)


def measure_lite(_: Workload) -> Iterator[Figure]:
    """Measures the lite window against Studio's, only on software OpenGL, as `xvfb-run` gives."""
    found = opengl.probe()
    lite = studio = None
    if found and found.software:
        lite, studio = _frame_rate("lite"), _frame_rate("studio")
    what = "frame rate on software OpenGL: lite / Studio"
    yield Figure("frame_rate", what, lite, studio, "frames/s", at_least=3)


def _frame_rate(viewer: str) -> float:
    """Returns a viewer's frame rate, measured in a new process with its own saved layout.

    A second Studio window in the same process would crash it.
    """
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    with tempfile.TemporaryDirectory() as home:
        folders = {"HOME": home, "XDG_CONFIG_HOME": home, "XDG_CACHE_HOME": cache}
        return harness.in_new_process(harness.program(_play_fall, viewer), os.environ | folders)


def _play_fall(viewer: str) -> None:
    """Plays the fall of 16 humanoids, and prints the frame rate."""
    sim = Simulation(harness.HUMANOID, num_envs=16, history=60, policy="random")
    harness.step(sim, 200)
    view(sim.history.snapshot(), viewer=viewer, plugins=[_ShowsSixteen(), _FrameCounter()])


class _FrameCounter(plugin.ViewerPlugin):
    """Counts frames for 5 s, after 10 to warm up. Then it prints their rate and ends the window."""

    _frames = -10
    _began = 0.0

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        self._frames += 1
        if self._frames <= 0:
            self._began = time.monotonic()
        if self._frames % 5 == 0:
            self.viewer.send_to_sim(messages.RequestPauseEvent(studio_sim.PauseState.UNPAUSED))
        seconds = time.monotonic() - self._began
        if seconds > 5:
            print(self._frames / seconds, flush=True)
            self.viewer.dispatch(messages.ExitEvent())


class _ShowsSixteen(plugin.ViewerPlugin):
    """Shows 16 envs in the grid, and opens the panels if `all_panels` is set.

    The Cameras panel stays closed, since its time is the renderer's.
    """

    def __init__(self, all_panels: bool = False) -> None:
        self._all_panels = all_panels

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        with self.viewer.send_if_changes(self.viewer.batch.select_snapshot):
            if self.viewer.batch.nsim:
                self.viewer.batch.shown_nsim = min(16, self.viewer.batch.nsim)
        for panel in self.viewer.hosted_guis:
            panel.open |= self._all_panels and panel.id != CAMERAS


class _ViewerWithoutRenderer(viewer_protocol.Viewer):
    dropped = ""

    def prepare_next_frame(self) -> bool:
        imgui.NewFrame()
        return True

    def sync(self) -> None:
        imgui.Render()

    def get_drop_file(self) -> str:
        dropped, self.dropped = self.dropped, ""
        return dropped

    def upload_image(self, tex_id: int, img: str | bytes, width: int, height: int, bpp: int) -> int:
        return 1


class Windowless:
    """The whole window with no renderer and no threads, so that its Python can be timed and tested.

    The caller runs both of its loops. ImGui saves settings in the working folder.
    """

    def __init__(self, plugins: list[Any]) -> None:
        self._context = imgui.CreateContext()
        imgui.SetCurrentContext(self._context)
        # Studio's modules would otherwise go on using the freed contexts of an earlier viewer.
        for module in (ux, implot):
            module.set_imgui_context(self._context)
            module.set_implot_context(0)
        io = imgui.GetIO()
        io.DisplaySize = imgui.Vec2(1280, 800)
        io.ConfigFlags |= int(imgui.ConfigFlags.DockingEnable)
        io.BackendFlags |= int(imgui.BackendFlags.RendererHasTextures)
        viewer_plugins, sim_plugins = plugin.split_plugins(plugins)
        viewer_end, sim_end = launch_thread.make_thread_endpoints()
        self.viewer = _ViewerWithoutRenderer(
            viewer_protocol.ViewerConfig(), viewer_end, plugins=viewer_plugins
        )
        self.viewer.dispatch(viewer_protocol.ViewerInitEvent(viewer=self.viewer))
        self.handle = viewer_handle.ViewerHandle(sim_end, sim_plugins=sim_plugins)

    def draw(self) -> None:
        """Runs the viewer thread's loop once. `handle.sync` does that for the sim thread."""
        viewer = self.viewer
        hot_reload.tick(viewer.plugins, viewer)
        viewer.prepare_next_frame()
        for message in [*viewer.get_sim_events(), *viewer.get_sim_snapshots()]:
            viewer.dispatch(message)
        viewer.dispatch(messages.UpdateEvent())
        viewer.dispatch_gui()
        viewer.sync()

    def close(self) -> None:
        self.handle.close()
        self.viewer.close()
        imgui.DestroyContext(self._context)

"""Makes the pictures of a run, an incident and a comparison. Run it like `make_pictures.py`."""

import os
import pathlib
import subprocess
import sys
import tempfile
import time

from mujoco.studio import messages, plugin
from PIL import ImageGrab

import batchstudio as bs
from batchstudio.steppers.transition import Noise
from batchstudio.viewer.ui.window import Window

HERE = pathlib.Path(__file__).absolute().parent
SECONDS_TO_SETTLE = 15


class Photographer(plugin.ViewerPlugin):
    """Takes one picture of the window once a run has been examined, and closes it."""

    def __init__(self, name: str) -> None:
        self._path = HERE / "pictures" / f"{name}.png"
        self._due = time.monotonic() + SECONDS_TO_SETTLE

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        window = next(each for each in self.viewer.plugins.plugins if isinstance(each, Window))
        run = window._parts and window._parts.controls.run
        if run and run.examining.result is None:
            self._due = time.monotonic() + SECONDS_TO_SETTLE
        if time.monotonic() > self._due:
            self._due = float("inf")
            ImageGrab.grab().save(self._path, optimize=True)
            self.viewer.dispatch(messages.ExitEvent())


def run_with_a_dip() -> bs.Run:
    """Logs trotting robots whose actions are noisy for two seconds."""
    sim = bs.Simulation("quadruped", backend="mujoco", num_envs=32)
    history = sim.history
    terms = [name for name in history.channels if name.startswith("metrics/")]
    names = ["qpos", "qvel", "ctrl", "reward", "done", "truncated", "command", *terms]
    with bs.Probe(history.frame(0).model, dt=history.dt, log="run", log_every=100) as probe:
        for first in range(1, 3000, 100):
            sim.batch.noise = Noise.of(0.7 * (first == 1801), 0.1, history.dt)
            sim.step(100)
            rows = {name: history.read(name, steps=range(first, first + 100)) for name in names}
            for index in range(100):
                probe.record({name: values[index] for name, values in rows.items()})
    return bs.Run("run")


def trot(*, noise: float) -> bs.History:
    sim = bs.Simulation("quadruped", backend="mujoco", num_envs=16)
    sim.batch.noise = Noise.of(noise, 0.1, sim.history.dt)
    sim.step(150)
    return sim.history.snapshot(steps=range(150))


def show(name: str) -> None:
    if name == "run":
        source, ghost = run_with_a_dip(), None
    elif name == "compare":
        source, ghost = trot(noise=0), trot(noise=0.05)
    else:
        trainer = [sys.executable, str(HERE.parent / "examples" / "nan_at_night.py")]
        # The trainer ends with an error, as the tutorial says.
        subprocess.call(
            [sys.executable, "-m", "batchstudio", "run", "--incidents=saved", "--", *trainer]
        )
        source, ghost = bs.Run("saved"), None
    bs.view(source, ghost=ghost, viewer="lite", plugins=[Photographer(name)])


for picture in sys.argv[1:] or ("run", "compare", "nan"):
    with tempfile.TemporaryDirectory() as os.environ["XDG_CONFIG_HOME"]:
        os.chdir(os.environ["XDG_CONFIG_HOME"])
        show(picture)

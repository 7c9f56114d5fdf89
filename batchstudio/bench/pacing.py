"""Measures how busy the window's pacing keeps a device that blocks its caller, as a GPU does."""

import dataclasses
import math
import time

import jax
import mujoco
import numpy as np

from batchstudio.api.simulation import Simulation
from batchstudio.bench.figure import Figure
from batchstudio.bench.subject import Subject
from batchstudio.steppers.player import Player
from batchstudio.steppers.program import Inputs, Memory

_MODEL = '<mujoco><worldbody><body><joint/><geom size="1"/></body></worldbody></mujoco>'
_HOST_MILLISECONDS = (2, 5, 10, 20)
_STEP_SECONDS, _SETTLE_SECONDS, _RUN_SECONDS = 0.001, 1.0, 4.0


def measure(_: Subject) -> list[Figure]:
    """Simulates the device by a sleep in each step, and the CPU's work by a sleep in each tick."""
    batch = Simulation(mujoco.MjModel.from_xml_string(_MODEL), num_envs=1).batch
    compiled = batch.compiled
    busy_spans = []

    def blocking_step(
        memory: Memory, slot: jax.Array, count: jax.Array, inputs: Inputs
    ) -> tuple[Memory, jax.Array]:
        # One real step keeps the arrays valid, and its time counts as idle.
        result = compiled.step(memory, slot, np.int32(1), inputs)
        began, seconds = time.monotonic(), int(count) * _STEP_SECONDS
        time.sleep(seconds)
        busy_spans.append((began, began + seconds))
        return result

    batch.compiled = dataclasses.replace(compiled, step=blocking_step)
    figures = []
    for milliseconds in _HOST_MILLISECONDS:
        player = Player(batch.store, batch)
        start = time.monotonic() + _SETTLE_SECONDS
        player.speed = math.inf
        while time.monotonic() < start + _RUN_SECONDS:
            player.tick()
            time.sleep(milliseconds / 1000)
        batch.wait()
        busy = float(np.diff(np.clip(busy_spans, start, start + _RUN_SECONDS)).sum())
        what = f"a blocking device, with {milliseconds} ms for each tick: time busy / all"
        figures.append(Figure(f"busy_{milliseconds}", what, busy, _RUN_SECONDS, "s", at_least=0.95))
    return figures

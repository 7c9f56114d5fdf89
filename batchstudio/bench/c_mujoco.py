"""Measures the mujoco backend against `mujoco.rollout`, on the same cores."""

import mujoco
import numpy as np
from mujoco import rollout

from batchstudio.api.simulation import Simulation
from batchstudio.base.machine import usable_cores
from batchstudio.bench.figure import Figure, median_seconds
from batchstudio.bench.subject import HUMANOID, Subject

_SIZES = (32, 256)
_STEPS, _ROUNDS = 250, 9


def measure(subject: Subject) -> list[Figure]:
    model = mujoco.MjModel.from_xml_path(str(HUMANOID))
    return [_figure(model, envs) for envs in _SIZES]


def _figure(model: mujoco.MjModel, envs: int) -> Figure:
    sim = Simulation(model, backend="mujoco", num_envs=envs, policy="zero")
    datas = [mujoco.MjData(model) for _ in range(usable_cores())]
    physics = mujoco.mjtState.mjSTATE_FULLPHYSICS
    start = np.empty(mujoco.mj_stateSize(model, physics))
    mujoco.mj_getState(model, datas[0], start, physics)

    # Both start from the reset, since a step costs more once the robots lie on the floor.
    def ours() -> None:
        sim.batch.reset()
        sim.step(_STEPS)
        sim.wait()

    with rollout.Rollout(nthread=len(datas)) as pool:
        starts = np.tile(start, (envs, 1))
        seconds = median_seconds(
            [ours, lambda: pool.rollout(model, datas, starts, nstep=_STEPS)], _ROUNDS
        )
    with_ring, without = (envs * _STEPS / each for each in seconds)
    what = f"{envs} humanoids in C MuJoCo: with the ring / mujoco.rollout"
    return Figure(f"c_mujoco_{envs}", what, with_ring, without, "env-steps/s", at_least=0.8)

"""A batch whose numbers are known, for the tests of runs. As a program, it logs until killed."""

import sys

import mujoco
import numpy as np

import batchstudio as bs

XML = """<mujoco model="ball"><worldbody><geom type="plane" size="0 0 1"/>
<body pos="0 0 .2"><joint type="slide" axis="1 0 0"/><geom size=".2" rgba="1 0 0 1"/></body>
</worldbody></mujoco>"""
MODEL = mujoco.MjModel.from_xml_string(XML)
ENVS, DT = 12, 0.02


def rows(steps, envs=ENVS, dips=(), falls=(), seed=0):
    """Returns `[steps, envs]` channels. An env with a higher index has a higher reward.

    In each range of `dips` the term `speed` is lost, and env 5 loses more. In each range of `falls`
    the envs trip often. Otherwise an episode has 40 steps, and the envs are out of phase.
    """
    rng = np.random.default_rng(seed)
    speed = 1 + np.arange(envs) / envs / 4 + 0.05 * rng.normal(size=(steps, envs))
    alive = np.full((steps, envs), 0.5)
    for dip in dips:
        speed[dip] = -1.0 * (np.arange(envs) == 5)
    tripped = np.zeros((steps, envs), bool)
    for fall in falls:
        tripped[fall] = rng.random((len(fall), envs)) < 0.2
    truncated = (np.arange(steps)[:, None] + 3 * np.arange(envs)) % 40 == 39
    floats = {"reward": speed + alive, "metrics/reward/speed": speed, "metrics/reward/alive": alive}
    floats["qpos"] = np.broadcast_to(np.arange(steps)[:, None, None] / 1024, (steps, envs, 1))
    ends = {"done": tripped, "truncated": truncated & ~tripped, "termination/tripped": tripped}
    return {name: each.astype(np.float32) for name, each in floats.items()} | ends


def record(probe, table):
    for step in range(len(table["qpos"])):
        probe.record({name: each[step] for name, each in table.items()})


def log(folder, table, history=1.0, **options):
    with bs.Probe(MODEL, history=history, dt=DT, log=folder, **options) as probe:
        record(probe, table)
    return bs.Run(folder)


def eventful(folder):
    """Returns a run with four intervals, a dip from step 500, and an incident at step 700."""
    table = rows(800, dips=[range(500, 530)])
    table["reward"][700, 9] = np.nan
    with bs.Probe(MODEL, history=1.0, dt=DT, log=folder, log_every=200) as probe:
        for step in range(800):
            probe.tag(train_step=10 * step)
            probe.record({name: each[step] for name, each in table.items()})
    return bs.Run(folder)


if __name__ == "__main__":
    probe = bs.Probe(MODEL, history=1.0, dt=DT, log=sys.argv[1], log_every=100)
    while True:
        record(probe, rows(100))

"""The rows of `format3.zip` and `run1.zip`. As a program, it writes both into the working folder.

They were written by commit 8b7dd41, and must never be written again: they stand for users' files.
A new format gets a fixture of its own.
"""

import os
import pathlib
import shutil
import socket
import tempfile

import mujoco
import numpy as np

import batchstudio as bs

XML = """<mujoco model="sled"><worldbody><geom name="floor" type="plane" size="0 0 1"/>
<body name="sled" pos="0 0 .2"><joint name="x" type="slide" axis="1 0 0"/><geom size=".2" mass="1"/>
</body></worldbody></mujoco>"""
ENVS_PER_RANK, DT, EVERY = 6, 0.02, 200
DIP, NAN_STEP, NAN_ENV = range(500, 530), 700, 9
CHANGE_STEP, RESUME_STEP, END_STEP = 380, 800, 1000
SHARDED_STEPS = 1600


def rows(steps, envs):
    """Returns `[steps, envs]` channels. The reward has a dip, and one NaN."""
    step, env = np.meshgrid(steps, envs, indexing="ij")
    speed = np.where(np.isin(step, DIP), 0, 1 + (step * 7 + env * 3) % 5 / 64) + env / 32
    reward = np.where((step == NAN_STEP) & (env == NAN_ENV), np.nan, speed + 0.5)
    floats = {"reward": reward, "metrics/reward/speed": speed}
    floats["qpos"] = (step / 1024 + env)[..., None]
    return {name: each.astype(np.float32) for name, each in floats.items()} | {
        "truncated": (step + 3 * env) % 40 == 39
    }


def mass(env, step):
    """Returns the sled's mass, which changes once in the envs with an odd index."""
    return 1.0 + env + 100 * (env % 2 == 1 and step >= CHANGE_STEP)


def _train(steps, envs, then=lambda probe: None, **options):
    def masses(step):
        return {"body_mass": np.array([[0, mass(env, step)] for env in envs])}

    model, table = mujoco.MjModel.from_xml_string(XML), rows(steps, envs)
    with bs.Probe(model, dt=DT, model=masses(steps[0]), **options) as probe:
        for index, step in enumerate(steps):
            if step == CHANGE_STEP:
                probe.set_models(masses(step))
            probe.tag(train_step=10 * step, kl=float("nan"), best=float("-inf"), note="größer")
            probe.record({name: each[index] for name, each in table.items()})
        then(probe)


if __name__ == "__main__":
    socket.gethostname = lambda: "node"
    _train(range(SHARDED_STEPS), range(2), lambda p: p.history().save("format3.zip"), history=32)
    with tempfile.TemporaryDirectory() as temporary:
        run = pathlib.Path(temporary)
        for part in (range(RESUME_STEP), range(RESUME_STEP, END_STEP)):
            for rank in range(2):
                os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2"}
                own = range(rank * ENVS_PER_RANK, (rank + 1) * ENVS_PER_RANK)
                _train(part, own, history=1.0, log=run, log_every=EVERY)
        shutil.make_archive("run1", "zip", run)

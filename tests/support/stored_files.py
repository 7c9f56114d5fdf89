"""The rows of `format3.zip`, `format4.zip`, `run1.zip` and `run2.zip`.

`format3.zip` and `run1.zip` were written by commit 8b7dd41. None must ever be written again: they
stand for users' files. A new format gets a fixture of its own, which this writes when it is run.
"""

import os
import shutil
import tempfile
from unittest import mock

import mujoco
import numpy as np

import batchstudio as bs
from batchstudio.history.model import model_files
from batchstudio.history.recording import files
from batchstudio.history.runs import run_folder
from batchstudio.history.setup import TrainingSetup
from batchstudio.probe.invocation import Invocation

XML = """<mujoco model="sled"><worldbody><geom name="floor" type="plane" size="0 0 1"/>
<body name="sled" pos="0 0 .2"><joint name="x" type="slide" axis="1 0 0"/><geom size=".2" mass="1"/>
</body></worldbody></mujoco>"""
ENVS_PER_RANK, DT, EVERY = 6, 0.02, 200
DIP, NAN_STEP, NAN_ENV = range(500, 530), 700, 9
CHANGE_STEP, RESUME_STEP, END_STEP = 380, 800, 1000
SHARDED_STEPS, SHORT_STEPS = 1600, range(CHANGE_STEP - 4, CHANGE_STEP + 4)
PLUGIN = """<extension><plugin plugin="mujoco.pid"/></extension>
<actuator><plugin joint="x" plugin="mujoco.pid"><config key="kp" value="4"/></plugin></actuator>"""
EDITED_FRICTION = 0.123456789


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


def write_fixture(path):
    """Records a few steps around the change of the masses. The plugin makes it keep its source."""
    spec = mujoco.MjSpec.from_string(XML.replace("</mujoco>", PLUGIN + "</mujoco>"))
    model = model_files.resolve(spec)
    model.geom_friction[0, 0] = EDITED_FRICTION

    def masses(step):
        return {"body_mass": np.array([[0, mass(env, step)] for env in range(2)])}

    table = rows(range(CHANGE_STEP + 4), range(2))
    with bs.Probe(model, dt=DT, model=masses(0), history=1.0) as probe:
        for step in range(CHANGE_STEP + 4):
            if step == CHANGE_STEP:
                probe.set_models(masses(step))
            probe.record({name: each[step] for name, each in table.items()})
        probe.history().save(path, steps=SHORT_STEPS)


def write_run(path):
    """Logs two ranks, with a resume, a changed setting and the learner's curves."""
    model = mujoco.MjModel.from_xml_string(XML)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("socket.gethostname", lambda: "node"),
        mock.patch.object(Invocation, "setup", lambda _: TrainingSetup("python train.py", "/lab")),
    ):
        for steps in (range(RESUME_STEP), range(RESUME_STEP, END_STEP)):
            probes = []
            for rank in range(2):
                with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2"):
                    probes.append(bs.Probe(model, history=1.0, dt=DT, log=folder, log_every=EVERY))
                    log_steps(probes[rank], rank, steps[:1])
            for rank, probe in enumerate(probes):
                log_steps(probe, rank, steps[1:])
            for probe in probes:
                probe.close()
        shutil.make_archive(path.removesuffix(".zip"), "zip", folder)


def log_steps(probe, rank, steps):
    envs = range(rank * ENVS_PER_RANK, (rank + 1) * ENVS_PER_RANK)
    for step in steps:
        probe.set_models({"body_mass": np.array([[0, mass(env, step)] for env in envs])})
        probe.tag(train_step=10 * step, settings={"weights": {"speed": 1 + (step >= CHANGE_STEP)}})
        probe.log_learner(kl=step // EVERY / 64)
        probe.record({name: each[0] for name, each in rows([step], envs).items()})


if __name__ == "__main__":
    write_fixture(f"format{files.VERSION}.zip")
    write_run(f"run{run_folder.FORMAT}.zip")

"""Writes a run of mjlab's Go1 with a history: `python -m tests.deployments.go1_training FOLDER`.

It needs the Python with mjlab. The actions are random, as at the start of a training.
"""

import contextlib
import pathlib
import shutil
import sys

import mjlab.tasks  # noqa: F401
import torch
from mjlab.asset_zoo.robots.unitree_go1.go1_constants import GO1_XML
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg

import batchstudio as bs

ENVS, STEPS, HISTORY = 12, 72, 3


def write(folder):
    """Also copies mjlab's file of the robot, from which the deployment's model is derived."""
    shutil.copy(GO1_XML, folder / "mjlab.xml")
    torch.set_num_threads(1)
    config = load_env_cfg("Mjlab-Velocity-Flat-Unitree-Go1")
    config.seed, config.scene.num_envs = 1, ENVS
    config.observations["actor"].history_length = HISTORY
    env = ManagerBasedRlEnv(config, "cpu")
    probe = bs.watch(env, history=STEPS * env.step_dt, log=folder / "run", log_every=STEPS)
    with contextlib.closing(env), torch.inference_mode():
        probe.tag(policy_obs="obs/actor")
        env.reset()
        for _ in range(STEPS):
            env.step(0.7 * torch.randn(ENVS, 12))


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))

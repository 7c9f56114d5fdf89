"""Two ranks under torchrunx. The second gets a NaN, on which RSL-RL raises.

The first stands for a rank that waits in a collective. It has an incident of its own, and ends
only once the file `go` exists.
"""

import logging
import os
import pathlib
import time

import mujoco
import torch
import torchrunx
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import batchstudio as bs

XML = '<mujoco><worldbody><body><joint/><geom size="1"/></body></worldbody></mujoco>'


class Env:
    num_envs, num_actions, max_episode_length, device, cfg = 4, 1, 100, "cpu", None

    def __init__(self, probe):
        self.probe, self.steps = probe, 0

    def get_observations(self):
        return TensorDict({"actor": torch.zeros(4, 1)}, batch_size=[4])

    def step(self, action):
        reward = torch.ones(4)
        reward[2] = torch.nan if self.steps == 5 else 1
        self.probe.record({"qpos": torch.zeros(4, 1)}, action=action, reward=reward)
        self.steps += 1
        return self.get_observations(), reward, torch.zeros(4, dtype=torch.long), {}


def work():
    # Rows are checked as seldom as on a GPU.
    probe = bs.Probe(mujoco.MjModel.from_xml_string(XML), log="run", answer_every=16)
    if os.environ["RANK"] == "0":
        probe.record({"qpos": torch.full((4, 1), torch.nan)})
        probe.close()
        while not pathlib.Path("go").exists():
            time.sleep(0.1)
        return
    # RSL-RL's own ranks need GPUs.
    probe.record({"qpos": torch.zeros(4, 1)}, action=torch.zeros(4, 1), reward=torch.ones(4))
    del os.environ["WORLD_SIZE"]
    model = {"class_name": "MLPModel", "hidden_dims": [4]}
    config = {
        "num_steps_per_env": 24,
        "save_interval": 100,
        "obs_groups": {"actor": ["actor"], "critic": ["actor"]},
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
    }
    OnPolicyRunner(Env(probe), config).learn(1)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    torchrunx.Launcher(hostnames=["localhost"], workers_per_host=2, backend=None).run(work)

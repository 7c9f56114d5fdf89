"""RSL-RL's PPO on a toy env, without and with a probe. It prints what it found as its last line.

The argument is a folder. It runs with version 5 and with version 6.
"""

import json
import pathlib
import sys
import types

import mujoco
import torch
from rsl_rl.runners import OnPolicyRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict import TensorDict

import batchstudio as bs
from batchstudio.trainers.rsl_rl import RunnerFinder

FOLDER, ENVS, STEPS = pathlib.Path(sys.argv[1]), 8, 4
XML = '<mujoco><worldbody><body><joint/><geom size=".1"/></body></worldbody></mujoco>'


class Toy:
    num_envs, num_actions, device, max_episode_length = ENVS, 1, "cpu", 100
    cfg = types.SimpleNamespace()

    def __init__(self, probe):
        self.probe, self.qpos = probe, torch.linspace(-1, 1, ENVS)[:, None]
        self.finder = probe and RunnerFinder(probe.recorder)

    def get_observations(self):
        return TensorDict({"noisy": self.qpos + 0.1, "clean": self.qpos}, [ENVS])

    def step(self, action):
        self.qpos = self.qpos + 0.1 * action
        reward = -self.qpos[:, 0].abs()
        if self.probe:
            self.finder.before_step()
            self.probe.record({"qpos": self.qpos}, reward=reward)
        return self.get_observations(), reward, torch.zeros(ENVS), {}


def train(schedule, probe, log_dir=None):
    """Returns the policy's weights, and the mean KL of each mini-batch that was computed."""
    torch.manual_seed(0)
    network = {"class_name": "MLPModel", "hidden_dims": [4]}
    ppo = {"num_learning_epochs": 2, "num_mini_batches": 2, "schedule": schedule, "rnd_cfg": None}
    config = {
        "num_steps_per_env": STEPS,
        "save_interval": 9,
        "obs_groups": {"actor": ["noisy"], "critic": ["noisy", "clean"]},
        "algorithm": {"class_name": "PPO", **ppo},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    runner = OnPolicyRunner(Toy(probe), config, log_dir)
    policy, kls = runner.alg.get_policy(), []
    own = policy.get_kl_divergence
    policy.get_kl_divergence = lambda *both: kls.append(own(*both)) or kls[-1]
    runner.learn(3)
    if log_dir:
        runner.logger.writer.flush()
    return [each.tolist() for each in policy.parameters()], [each.mean().item() for each in kls]


found = {}
for schedule in ("adaptive", "fixed"):
    weights, kls = train(schedule, None)
    model, board = mujoco.MjModel.from_xml_string(XML), str(FOLDER / f"{schedule}-board")
    with bs.Probe(model, log=FOLDER / schedule, log_every=STEPS // 2) as probe:
        is_same = train(schedule, probe, board)[0] == weights
    events = EventAccumulator(board).Reload()
    curves = {tag: [e.value for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    found[schedule] = {"is_same": is_same, "kls": kls, "board": curves}
print(json.dumps(found))

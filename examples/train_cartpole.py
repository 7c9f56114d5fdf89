"""Trains Playground's CartpoleBalance with Brax's PPO, in a few minutes on two cores.

    python examples/train_cartpole.py checkpoints

From another terminal, see the very envs that it learns from, or run its newest checkpoint:

    batchstudio attach
    batchstudio --env CartpoleBalance --policy checkpoints
"""

import argparse
import functools
import pathlib
from typing import Any

from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo
from mujoco_playground import registry, wrapper

import batchstudio as bs

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=pathlib.Path, nargs="?", default="checkpoints")
parser.add_argument("--steps", type=int, default=1_600_000)
parser.add_argument("--checkpoints", type=int, default=10)
options = parser.parse_args()
if any(options.folder.glob("*")):
    parser.error(f"{options.folder} is not empty, and Brax would overwrite its checkpoints")


def report(step: int, metrics: dict[str, Any]) -> None:
    print(f"step {step:>9,}: {metrics['eval/episode_reward']:.0f} of 300", flush=True)


env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
ppo.train(
    env,
    wrap_env_fn=bs.Probe(env.mj_model, "ppo").wrap(wrapper.wrap_for_brax_training),
    num_timesteps=options.steps,
    num_evals=options.checkpoints + 1,
    # Short episodes keep the pole near the top, where there is something to learn.
    episode_length=300,
    # Deciding less often shortens the horizon. The policy is as good when it acts at every step.
    action_repeat=4,
    deterministic_eval=True,
    num_envs=128,
    num_eval_envs=16,
    unroll_length=16,
    batch_size=16,
    num_minibatches=8,
    num_updates_per_batch=8,
    learning_rate=1e-3,
    discounting=0.97,
    entropy_cost=1e-3,
    reward_scaling=0.1,
    normalize_observations=True,
    network_factory=functools.partial(
        networks.make_ppo_networks,
        policy_hidden_layer_sizes=(32, 32),
        value_hidden_layer_sizes=(64, 64),
    ),
    save_checkpoint_path=options.folder.absolute(),
    progress_fn=report,
)

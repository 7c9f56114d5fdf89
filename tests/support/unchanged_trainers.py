"""JAX trainers with no probe in them, for `batchstudio run`. Each has 4 envs and 4-step episodes.

The argument is the folder of incidents. After each trainer, those are moved to a folder of its name.
"""

import functools
import importlib
import pathlib
import sys

import jax.numpy as jnp
import mujoco
from brax import envs
from brax.io import mjcf
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac.train import train as train_sac
from mujoco_playground import wrapper

from tests.support import trainers
from tests.support.running import ROOT

FOLDER = pathlib.Path(sys.argv[1])
SMALL = {"episode_length": 4, "num_envs": 4, "num_eval_envs": 2, "batch_size": 4}
train_ppo = functools.partial(
    ppo.train, num_timesteps=32, unroll_length=8, num_minibatches=1, run_evals=False, **SMALL
)


class Stick(envs.PipelineEnv):
    """An env in Brax's own style, which edits its `System` and not its `MjModel`."""

    def __init__(self):
        system = mjcf.load_model(mujoco.MjModel.from_xml_string(trainers.POLE))
        super().__init__(system.replace(dof_damping=jnp.array([0.5])), backend="mjx", n_frames=2)

    def reset(self, rng):
        zero = jnp.zeros(())
        return envs.State(self.pipeline_init(jnp.ones(1), jnp.zeros(1)), jnp.ones(1), zero, zero)

    def step(self, state, action):
        data = self.pipeline_step(state.pipeline_state, action)
        return state.replace(pipeline_state=data, obs=data.qpos)


def keep_as(name):
    (FOLDER / name).mkdir()
    for path in FOLDER.glob("*.zarr"):
        path.rename(FOLDER / name / path.name)


def rsl_rl():
    import torch

    from batchstudio.api import watching

    # Playground has imported its wrapper already, when it could not find PyTorch.
    sys.modules.pop("mujoco_playground._src.wrapper_torch")
    wrapper_torch = importlib.import_module("mujoco_playground._src.wrapper_torch")

    def rollout(env):
        env.reset()
        return torch.stack([env.step(torch.full((4, 1), 0.1 * k))[0]["state"] for k in range(9)])

    env = wrapper_torch.RSLRLBraxWrapper(trainers.pole(), 4, 0, 4, 1, trainers.heavier)
    watched = rollout(env)
    (probe,) = watching._envs
    probe.close()
    print("rsl_rl same", torch.equal(watched, rollout(env)))


playground = {"wrap_env_fn": wrapper.wrap_for_brax_training, "randomization_fn": trainers.heavier}
train_ppo(trainers.pole(), **playground)
keep_as("ppo")
train_sac(trainers.pole(), 64, max_replay_size=64, **SMALL, **playground)
keep_as("sac")
train_ppo(Stick(), randomization_fn=trainers.heavier)
keep_as("own_env")
train_ppo(envs.get_environment("fast"), num_timesteps=0)
print("foreign trained")
# PyTorch is installed only in the environment of the tests that has mjlab.
sys.path += map(str, ROOT.glob(".venv/probe-3.11/lib/*/site-packages"))
rsl_rl()
keep_as("rsl_rl")

"""A Brax script with nothing of batchstudio's in it. It saves its checkpoints in its argument."""

import functools
import pathlib
import sys

from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo
from mujoco_playground import wrapper

from tests.support import trainers

FOLDER = pathlib.Path(sys.argv[1])
try:
    ppo.train(
        trainers.pole(),
        wrap_env_fn=wrapper.wrap_for_brax_training,
        randomization_fn=trainers.heavier,
        num_timesteps=640,
        num_evals=3,
        run_evals=False,
        episode_length=80,
        action_repeat=2,
        num_envs=4,
        unroll_length=8,
        batch_size=4,
        num_minibatches=1,
        normalize_observations=True,
        network_factory=functools.partial(
            networks.make_ppo_networks, policy_hidden_layer_sizes=(5,)
        ),
        save_checkpoint_path=FOLDER / "checkpoints",
    )
finally:
    (FOLDER / "saved_at_the_end").touch()

"""Trains a pendulum to swing up with Brax's PPO. It has a bug, which the tutorial finds.

batchstudio run --incidents incidents -- python examples/nan_at_night.py
"""

import functools

import jax
import jax.numpy as jnp
import mujoco
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo
from mujoco import mjx
from mujoco_playground import State, wrapper

XML = """
<mujoco model="swing_up">
  <option timestep="0.02"/>
  <worldbody>
    <light type="directional" dir="0.2 0.5 -1"/>
    <geom type="plane" size="0 0 1" contype="0" conaffinity="0"/>
    <body pos="0 0 0.7">
      <joint name="swing" axis="0 1 0" damping="0.01"/>
      <geom type="capsule" fromto="0 0 0 0 0 -0.5" size="0.015" mass="0"/>
      <geom pos="0 0 -0.5" size="0.06" mass="0.5" rgba="0.95 0.5 0.12 1"/>
    </body>
  </worldbody>
  <actuator><motor name="motor" joint="swing" gear="0.7" ctrlrange="-1 1"/></actuator>
</mujoco>
"""
GRAVITY, LENGTH = 9.81, 0.5


class SwingUp:
    """One env. The reward is the height of the bob."""

    action_size = 1
    observation_size = 4

    def __init__(self) -> None:
        self.mj_model = mujoco.MjModel.from_xml_string(XML)
        self.mjx_model = mjx.put_model(self.mj_model)
        self.dt = self.mj_model.opt.timestep
        self.unwrapped = self
        self.component_names = {"obs": ["cos", "sin", "speed", "missing_speed"]}

    def reset(self, rng: jax.Array) -> State:
        angle = jax.random.uniform(rng, (1,), minval=-0.5, maxval=0.5)
        data = mjx.make_data(self.mj_model).replace(qpos=angle)
        return State(data, self._observe(data), jnp.zeros(()), jnp.zeros(()), {}, {})

    def step(self, state: State, action: jax.Array) -> State:
        data = mjx.step(self.mjx_model, state.data.replace(ctrl=action))
        return state.replace(data=data, obs=self._observe(data), reward=-jnp.cos(data.qpos[0]))

    def _observe(self, data: mjx.Data) -> jax.Array:
        angle, speed = data.qpos[0], data.qvel[0]
        # This tells the policy how far it is from having enough energy to reach the top.
        needed = 2 * GRAVITY / LENGTH * (1 + jnp.cos(angle))
        missing_speed = jnp.sqrt(needed - speed**2)
        return jnp.array([jnp.cos(angle), jnp.sin(angle), speed, missing_speed])


def report(step: int, metrics: dict[str, float]) -> None:
    print(f"step {step:>7,}: reward {metrics['eval/episode_reward']:.0f}", flush=True)


ppo.train(
    SwingUp(),
    wrap_env_fn=wrapper.wrap_for_brax_training,
    num_timesteps=160_000,
    num_evals=6,
    episode_length=200,
    num_envs=64,
    num_eval_envs=16,
    unroll_length=20,
    batch_size=16,
    num_minibatches=4,
    learning_rate=1e-3,
    discounting=0.97,
    normalize_observations=True,
    network_factory=functools.partial(
        networks.make_ppo_networks,
        policy_hidden_layer_sizes=(32, 32),
        value_hidden_layer_sizes=(32, 32),
    ),
    progress_fn=report,
)

"""A task and a policy of your own: a pendulum that is pumped up by a weak motor.

batchstudio --env examples/own_task.py:Pendulum --policy examples/own_task.py:pump
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

XML = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <light type="directional" dir="0.2 0.5 -1"/>
    <geom type="plane" size="0 0 1" contype="0" conaffinity="0"/>
    <body pos="0 0 0.7">
      <joint name="swing" axis="0 1 0" damping="0.01"/>
      <geom type="capsule" fromto="0 0 0 0 0 -0.5" size="0.015" mass="0.05"/>
      <geom pos="0 0 -0.5" size="0.06" mass="0.5" rgba="0.95 0.5 0.12 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="swing" gear="0.5" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


class State(NamedTuple):
    """Any pytree with these six attributes will do, such as Playground's `State`."""

    data: mjx.Data
    obs: jax.Array
    reward: jax.Array
    done: jax.Array
    metrics: dict[str, Any]
    info: dict[str, Any]


class Pendulum:
    """One env. An episode ends when the bob goes over the top."""

    action_size = 1
    episode_length = 1000

    def __init__(self) -> None:
        self.mj_model = mujoco.MjModel.from_xml_string(XML)
        self.mjx_model = mjx.put_model(self.mj_model)
        self.dt = self.mj_model.opt.timestep

    def reset(self, rng: jax.Array) -> State:
        angle = jax.random.uniform(rng, (1,), minval=-1.0, maxval=1.0)
        return self._state(mjx.make_data(self.mj_model).replace(qpos=angle))

    def step(self, state: State, action: jax.Array) -> State:
        return self._state(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))

    def _state(self, data: mjx.Data) -> State:
        angle, speed = data.qpos[0], data.qvel[0]
        obs, over = jnp.array([angle, speed]), jnp.abs(angle) > jnp.pi
        return State(data, obs, -jnp.cos(angle), over, {"speed": jnp.abs(speed)}, {})


def pump(obs: jax.Array, rng: jax.Array) -> jax.Array:
    """Pushes the way that the bob is going."""
    return jnp.sign(obs[1:])

"""The `cartpole` task: keep a pole up on a cart, in a gusty wind."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from batchstudio.base.env import State
from batchstudio.rl.tasks import physics

_RAIL_END_METRES = 0.85
_FALLEN_RADIANS = 0.8
_GUST_NEWTON_METRES = 0.12
_GAINS = np.array([0.35, 3.6, 0.42, 0.7])


def balance(obs: jax.Array, rng: jax.Array) -> jax.Array:
    """Drives the cart under the pole, and slowly back to the middle."""
    del rng
    return jnp.clip(obs @ _GAINS, -1.0, 1.0)[None]


class Cartpole(physics.Physics):
    """A pole on a cart.

    `obs` is the cart's position, the pole's angle and their rates. The action drives the cart.
    An episode ends when the pole leans past 0.8 rad or the cart reaches an end of its rail.
    """

    summary = "Keeps a pole up in a gusty wind. Compiles in seconds."
    episode_length = 500
    controller = staticmethod(balance)
    component_names: ClassVar = {"obs": ("position", "angle", "velocity", "angular_velocity")}

    def __init__(self, backend: str = "mjx") -> None:
        super().__init__(physics.built_in_model("cartpole"), backend)

    def reset(self, rng: jax.Array) -> State:
        rng, pose_key = jax.random.split(rng)
        qpos = jax.random.uniform(pose_key, (2,), minval=-0.25, maxval=0.25)
        return _state(self.start.replace(qpos=qpos), rng)

    def step(self, state: State, action: jax.Array) -> State:
        rng, gust_key = jax.random.split(state.info["rng"])
        gust = jnp.array([0.0, _GUST_NEWTON_METRES * jax.random.normal(gust_key)])
        data = state.data.replace(ctrl=action, qfrc_applied=gust)
        return _state(mjx.step(self.mjx_model, data), rng)


def _state(data: mjx.Data, rng: jax.Array) -> State:
    position, angle = data.qpos
    done = (jnp.abs(position) > _RAIL_END_METRES) | (jnp.abs(angle) > _FALLEN_RADIANS)
    obs = jnp.concatenate([data.qpos, data.qvel])
    return State(data, obs, jnp.cos(angle), done, {"lean": jnp.abs(angle)}, {"rng": rng})

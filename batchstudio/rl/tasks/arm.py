"""The `arm` task: four muscles bring a hand to one target after another."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from batchstudio.base.env import State
from batchstudio.rl.tasks import physics

# These match models/arm.xml.
_SHOULDER = np.array([0.0, 0.0, 0.6])
_LINKS = np.array([0.25, 0.24])

_GOAL_LOW, _GOAL_HIGH = np.array([-0.3, 0.1]), np.array([1.1, 1.7])
_GOAL_STEPS = 75
_STIFFNESS = np.array([2.2, 1.2])
_DAMPING = np.array([0.3, 0.1])
_RESTING_EXCITATION = 0.08


def reach(obs: dict[str, jax.Array], rng: jax.Array) -> jax.Array:
    """Excites the flexor of a joint that is short of its goal, and the extensor of one past it."""
    del rng
    pull = _STIFFNESS * (obs["goal"] - obs["angles"]) - _DAMPING * obs["rates"]
    return jnp.clip(_RESTING_EXCITATION + jnp.concatenate([pull, -pull]), 0.0, 1.0)


class Arm(physics.Physics):
    """A two-link arm with four muscles.

    The action is the excitation, from 0 to 1, of the two flexors and then the two extensors.
    """

    summary = "Reaches for targets with muscles that wrap its joints. Press 7."
    episode_length = 600
    controller = staticmethod(reach)
    component_names: ClassVar = dict.fromkeys(
        ("obs/goal", "obs/angles", "obs/rates"), ("shoulder", "elbow")
    )

    def __init__(self, backend: str = "mjx") -> None:
        super().__init__(physics.built_in_model("arm"), backend, substeps=4)

    def reset(self, rng: jax.Array) -> State:
        rng, goal_key, phase_key = jax.random.split(rng, 3)
        age = jax.random.randint(phase_key, (), 0, _GOAL_STEPS // 2)
        return _state(self.start, {"rng": rng, "goal": _random_goal(goal_key), "age": age})

    def step(self, state: State, action: jax.Array) -> State:
        rng, goal_key = jax.random.split(state.info["rng"])
        age = (state.info["age"] + 1) % _GOAL_STEPS
        goal = jnp.where(age == 0, _random_goal(goal_key), state.info["goal"])
        data = self.advance(state.data.replace(ctrl=action))
        return _state(data, {"rng": rng, "goal": goal, "age": age})


def _random_goal(rng: jax.Array) -> jax.Array:
    return jax.random.uniform(rng, (2,), minval=_GOAL_LOW, maxval=_GOAL_HIGH)


def _hand_position(angles: jax.Array) -> jax.Array:
    link_angles = jnp.cumsum(angles)
    return (
        jnp.array([jnp.sin(link_angles) @ _LINKS, 0.0, -jnp.cos(link_angles) @ _LINKS]) + _SHOULDER
    )


def _state(data: mjx.Data, info: dict[str, jax.Array]) -> State:
    target = _hand_position(info["goal"])
    miss = jnp.linalg.norm(_hand_position(data.qpos) - target)
    obs = {"goal": info["goal"], "angles": data.qpos, "rates": data.qvel}
    data = data.replace(mocap_pos=target[None])
    return State(data, obs, jnp.exp(-10 * miss), jnp.zeros((), bool), {"miss": miss}, info)

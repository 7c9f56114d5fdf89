"""A bare model as an `Env`: one step is one physics step, and the action is `ctrl`."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.rl.tasks.physics import Physics
from batchstudio.steppers.env import State


class ModelTask(Physics):
    """A task made from a bare model.

    It starts at `qpos0` or a keyframe. Its `obs` is `qpos` then `qvel`, and it has no reward.
    """

    def __init__(
        self, model: mujoco.MjModel, backend: str, keyframe: str | None, reset_noise: float
    ) -> None:
        super().__init__(model, backend, keyframe)
        self._reset_noise = reset_noise

    @property
    def random_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The range from which the `random` policy draws each `ctrl`: `ctrlrange`, or -1 to 1."""
        low, high = self.mj_model.actuator_ctrlrange.T
        return np.where(low < high, low, -1.0), np.where(low < high, high, 1.0)

    def reset(self, rng: jax.Array) -> State:
        data = self.start
        if self._reset_noise:
            noise = self._reset_noise * jax.random.normal(rng, data.qvel.shape)
            data = data.replace(qvel=data.qvel + noise)
        return _state(data)

    def step(self, state: State, action: jax.Array) -> State:
        return _state(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))


def _state(data: mjx.Data) -> State:
    return State(data, jnp.concatenate([data.qpos, data.qvel]), None, jnp.zeros((), bool), {}, {})

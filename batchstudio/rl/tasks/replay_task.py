"""A task that repeats one env's recorded inputs, for a branch that lacks the task's own state."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.history.schema import channels
from batchstudio.history.schema import state as integration
from batchstudio.rl.tasks.physics import Physics
from batchstudio.steppers.env import State, StateLike


class ReplayTask(Physics):
    """A task that applies the inputs of recorded rows, one row in each step.

    Each episode starts at the first row, and is truncated at the last. There is no reward. Its
    `obs` is `qpos` then `qvel`, as for a bare model.
    """

    def __init__(
        self, model: mujoco.MjModel, backend: str, dt: float, rows: np.ndarray, acts: bool
    ) -> None:
        """With `acts`, the policy's action replaces the recorded `ctrl`."""
        super().__init__(model, backend, substeps=integration.substeps(model, dt))
        self._rows, self._acts = rows, acts

    def reset(self, rng: jax.Array) -> State:
        index = jnp.zeros((), jnp.int32)
        return _state(self._with_recorded(self.start, integration.PARTS, index), index)

    def step(self, state: State, action: jax.Array) -> State:
        index = jnp.minimum(state.info["index"] + 1, len(self._rows) - 1)
        data = self._with_recorded(state.data, integration.INPUTS, index)
        data = self.advance(data.replace(ctrl=action) if self._acts else data)
        if channels.PUSH in (self._rows.dtype.names or ()):
            push = jnp.asarray(self._rows[channels.PUSH], data.qvel.dtype)[index]
            data = data.replace(qvel=data.qvel + push)
        return _state(data, index)

    def is_at_last_row(self, state: StateLike) -> jax.Array:
        return state.info["index"] == len(self._rows) - 1

    def _with_recorded(self, data: mjx.Data, parts: tuple[str, ...], index: jax.Array) -> mjx.Data:
        own = {part: getattr(data, part) for part in parts}
        return data.replace(
            **{
                part: jnp.asarray(self._rows[part], like.dtype)[index].reshape(like.shape)
                for part, like in own.items()
                if 0 < like.size == self._rows[part][0].size
            }
        )


def _state(data: mjx.Data, index: jax.Array) -> State:
    obs = jnp.concatenate([data.qpos, data.qvel])
    return State(data, obs, None, jnp.zeros((), bool), {}, {"index": index})

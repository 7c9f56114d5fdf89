"""The `pile` task: boxes are stacked carelessly, and a launcher throws a ball at them."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.base.env import State
from batchstudio.rl.tasks import physics

# Where the three boxes' positions are in `qpos`, from the bottom up.
_BOXES = np.array([0, 7, 14])
_MAX_OFFSET = 0.075
_STANDING_HEIGHT = 0.3


class Pile(physics.Physics):
    """A stack of three boxes. There is no action. The reward is 1 while the top box is on top."""

    summary = "Props that stack and topple. Press F to throw the ball, and 6 for islands."
    episode_length = 400

    def __init__(self, backend: str = "mjx") -> None:
        model = physics.built_in_model("pile")
        if backend == "warp":
            model.opt.enableflags |= int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        super().__init__(model, backend, substeps=2)

    def reset(self, rng: jax.Array) -> State:
        offsets = jax.random.uniform(rng, (3, 2), minval=-_MAX_OFFSET, maxval=_MAX_OFFSET)
        xy_indices = _BOXES[:, None] + np.arange(2)
        return _state(self.start.replace(qpos=self.start.qpos.at[xy_indices].add(offsets)))

    def step(self, state: State, action: jax.Array) -> State:
        return _state(self.advance(state.data))


def _state(data: mjx.Data) -> State:
    height = data.qpos[_BOXES[-1] + 2]
    standing = (height > _STANDING_HEIGHT).astype(float)
    return State(data, data.qpos, standing, jnp.zeros((), bool), {"height": height}, {})

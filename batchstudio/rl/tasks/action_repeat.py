"""`ActionRepeat`, which makes one step of the agent out of several steps of a task."""

import math
from typing import Any

import jax

from batchstudio.history.model import playground_internals
from batchstudio.steppers.env import Env, StateLike


class ActionRepeat:
    """Repeats each action for several steps and sums the rewards, like Brax's training."""

    def __init__(self, env: Env, repeat: int) -> None:
        self.inner, self._repeat = env, repeat
        self.unwrapped = getattr(env, "unwrapped", env)
        self.dt = env.dt * repeat
        length = getattr(env, "episode_length", playground_internals.episode_length(env))
        self.episode_length = length and math.ceil(length / repeat)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def step(self, state: StateLike, action: jax.Array) -> StateLike:
        def once(state: StateLike, _: None) -> tuple[StateLike, jax.Array | None]:
            state = self.inner.step(state, action)
            return state, state.reward

        state, rewards = jax.lax.scan(once, state, length=self._repeat)
        if rewards is None:
            return state
        # A state may be any kind of pytree, so its reward is found as one of its leaves.
        return jax.tree.map(lambda leaf: rewards.sum() if leaf is state.reward else leaf, state)

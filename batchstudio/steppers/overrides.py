"""The user's inputs to a running batch: overrides for one env, and noise on every action."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.steppers.env import StateLike
from batchstudio.steppers.task import Task

FORCES = ("xfrc_applied", "qfrc_applied")

# Makes the noise's random keys differ from those that the policy and the next reset draw.
_NOISE_STREAM = 0xD21F7


class InputOverrides(NamedTuple):
    """Inputs that replace one env's own.

    Attributes:
        env: The env's position, or -1 for none.
        values: The `FORCES`, `action`, and `command` if the task has one.
        active: Whether each input is overridden. For `action`, there is a flag for each component.
    """

    env: jax.Array | np.int32
    values: dict[str, Any]
    active: dict[str, Any]

    @classmethod
    def idle(cls, states: StateLike, action_size: int) -> "InputOverrides":
        """Returns overrides that replace nothing, given the shapes of a batch of `State`s."""
        batched = {name: getattr(states.data, name) for name in FORCES}
        command = states.info.get("command")
        if hasattr(command, "shape"):
            batched["command"] = command
        values = {name: np.zeros(each.shape[1:], each.dtype) for name, each in batched.items()}
        active: dict[str, Any] = dict.fromkeys(values, np.False_)
        values["action"] = np.zeros(action_size, jnp.result_type(float))
        return cls(np.int32(-1), values, active | {"action": np.zeros(action_size, bool)})

    def with_inputs(self, env: int, inputs: Mapping[str, np.ndarray]) -> "InputOverrides":
        """Returns a copy of these idle overrides that applies `inputs` to one env.

        An action may be a masked array. Its masked components are not overridden.
        """
        values, active = dict(self.values), dict(self.active)
        for name, value in inputs.items():
            values[name] = np.ma.filled(value, 0).astype(values[name].dtype)
            active[name] = ~np.ma.getmaskarray(value) if name == "action" else np.True_
        return InputOverrides(np.int32(env), values, active)

    def on(self, env: jax.Array) -> "InputOverrides":
        """Returns the overrides for one env: active only if it is the selected env."""
        return self._replace(
            active={k: active & (env == self.env) for k, active in self.active.items()}
        )

    def over(self, name: str, own: jax.Array) -> jax.Array:
        """Returns the override of an input where it is active, and the env's `own` elsewhere."""
        return jnp.where(self.active[name], self.values[name], own)


class Noise(NamedTuple):
    """Studio's control noise: an Ornstein-Uhlenbeck drift that is added to each env's action.

    Attributes:
        scale: Its standard deviation, in halves of the action's range. At 0 there is none.
        persistence: The fraction of the drift that lasts from one step to the next.
    """

    scale: jax.Array | np.float32 = np.float32(0)
    persistence: jax.Array | np.float32 = np.float32(0)

    @classmethod
    def of(cls, scale: float, seconds: float, dt: float) -> "Noise":
        return cls(np.float32(scale), np.float32(math.exp(-dt / seconds) if seconds > 0 else 0))

    def drifted(self, task: Task, drift: jax.Array, key: jax.Array, env: jax.Array) -> jax.Array:
        """Returns one env's drift after one more step.

        It is drawn from the env's key, so a rewind repeats it. The envs of a branch all have the
        same key, so the env's position goes into the draw too.
        """
        low, high = _limits(task)
        limited = np.isfinite(low)
        half = np.where(limited, high, 1) / 2 - np.where(limited, low, -1) / 2
        # Without a policy, the drift is centred on the middle of the range, as in Studio.
        centre = np.where(limited & task.policy.idle, low + half, 0)
        reach = np.where(limited, half, np.inf)

        def drawn() -> jax.Array:
            std = self.scale * jnp.sqrt(1 - self.persistence**2) * half
            own_key = jax.random.fold_in(jax.random.fold_in(key, _NOISE_STREAM), env)
            increment = std * jax.random.normal(own_key, drift.shape)
            moved = self.persistence * drift + (1 - self.persistence) * centre + increment
            return jnp.clip(moved, centre - reach, centre + reach).astype(drift.dtype)

        # On a GPU, a conditional waits for the CPU, which costs more than the draw that it skips.
        return jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(self.scale > 0, drawn, lambda: jnp.zeros_like(drift)),
            default=lambda: jnp.where(self.scale > 0, drawn(), 0),
        )

    def added(self, task: Task, action: jax.Array, drift: jax.Array) -> jax.Array:
        """Returns the action plus the drift, clipped to its range, or unchanged if noise is off."""
        return jnp.where(self.scale > 0, jnp.clip(action + drift, *_limits(task)), action)


def _limits(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Returns each action's lower and upper limit. They are known only for a bare model."""
    size = task.env.action_size
    low, high = task.env.mj_model.actuator_ctrlrange.T if task.bare else np.zeros((2, size))
    return np.where(low < high, low, -np.inf), np.where(low < high, high, np.inf)

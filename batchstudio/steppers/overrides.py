"""What the user does to a batch as it runs: holding one env's inputs, and noise on every action."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.steppers.env import Task

FORCES = ("xfrc_applied", "qfrc_applied")

# Keeps the noise's keys apart from those that the policy and the next reset draw.
_NOISE_STREAM = 0xD21F7


class InputOverrides(NamedTuple):
    """Inputs that replace one env's own.

    Attributes:
        env: Which, or -1 for none.
        values: The `FORCES`, `action`, and `command` if the task has one.
        held: Whether each is replaced. For `action`, it says so of each component.
    """

    env: Any
    values: dict[str, Any]
    held: dict[str, Any]

    @classmethod
    def idle(cls, states: Any, action_size: int) -> "InputOverrides":
        """Returns a hand that holds nothing, given the shapes of a batch of `State`s."""
        batched = {name: getattr(states.data, name) for name in FORCES}
        if hasattr(command := states.info.get("command"), "shape"):
            batched["command"] = command
        values = {name: np.zeros(each.shape[1:], each.dtype) for name, each in batched.items()}
        held: dict[str, Any] = dict.fromkeys(values, np.False_)
        values["action"] = np.zeros(action_size, jnp.result_type(float))
        return cls(np.int32(-1), values, held | {"action": np.zeros(action_size, bool)})

    def holding(self, env: int, inputs: Mapping[str, np.ndarray]) -> "InputOverrides":
        """Returns this idle hand with `inputs`. The masked components of an action stay free."""
        values, held = dict(self.values), dict(self.held)
        for name, value in inputs.items():
            values[name] = np.ma.filled(value, 0).astype(values[name].dtype)
            held[name] = ~np.ma.getmaskarray(value) if name == "action" else np.True_
        return InputOverrides(np.int32(env), values, held)

    def on(self, env: jax.Array) -> "InputOverrides":
        """Returns the hand as one env feels it."""
        return self._replace(held={k: held & (env == self.env) for k, held in self.held.items()})

    def over(self, name: str, own: jax.Array) -> jax.Array:
        return jnp.where(self.held[name], self.values[name], own)


class Noise(NamedTuple):
    """Studio's control noise: an Ornstein-Uhlenbeck drift that is added to each env's action.

    Attributes:
        scale: Its standard deviation, in halves of the action's range. At 0 there is none.
        kept: The share of the drift that lasts from one step to the next.
    """

    scale: Any = np.float32(0)
    kept: Any = np.float32(0)

    @classmethod
    def of(cls, scale: float, seconds: float, dt: float) -> "Noise":
        return cls(np.float32(scale), np.float32(math.exp(-dt / seconds) if seconds > 0 else 0))

    def drifted(self, task: Task, drift: jax.Array, key: jax.Array, env: jax.Array) -> jax.Array:
        """Returns one env's drift a step on. It comes of the env's key, so a rewind repeats it.

        The copies in a branch have the same key, so the env's position goes into the draw too.
        """
        low, high = _limits(task)
        limited = np.isfinite(low)
        half = np.where(limited, high, 1) / 2 - np.where(limited, low, -1) / 2
        # With no policy to wander round, it wanders round the middle of the range, as in Studio.
        centre = np.where(limited & task.policy.idle, low + half, 0)
        reach = np.where(limited, half, np.inf)

        def drawn() -> jax.Array:
            spread = self.scale * jnp.sqrt(1 - self.kept**2) * half
            own_key = jax.random.fold_in(jax.random.fold_in(key, _NOISE_STREAM), env)
            kick = spread * jax.random.normal(own_key, drift.shape)
            moved = self.kept * drift + (1 - self.kept) * centre + kick
            return jnp.clip(moved, centre - reach, centre + reach).astype(drift.dtype)

        # On a GPU a conditional waits for the host, which costs more than the draw that it spares.
        return jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(self.scale > 0, drawn, lambda: jnp.zeros_like(drift)),
            default=lambda: jnp.where(self.scale > 0, drawn(), 0),
        )

    def added(self, task: Task, action: jax.Array, drift: jax.Array) -> jax.Array:
        return jnp.where(self.scale > 0, jnp.clip(action + drift, *_limits(task)), action)


def _limits(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ends of each action's range. Only a bare model's are known."""
    size = task.env.action_size
    low, high = task.env.mj_model.actuator_ctrlrange.T if task.bare else np.zeros((2, size))
    return np.where(low < high, low, -np.inf), np.where(low < high, high, np.inf)

"""Turns the value of `--policy` into a function."""

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.rl import references
from batchstudio.steppers.env import Env, Policy


def resolve(policy: str | Policy | None, env: Env) -> Policy:
    """Returns the policy that is named. None is the task's own controller, or else `zero`."""
    shape = (env.action_size,)
    if policy is None:
        policy = getattr(env, "controller", None) or "zero"
    if callable(policy):
        return policy
    if policy == "zero":
        return lambda obs, rng: jnp.zeros(shape)
    if policy == "random":
        low, high = getattr(env, "random_range", (-1.0, 1.0))
        return lambda obs, rng: jax.random.uniform(rng, shape, minval=low, maxval=high)
    if isinstance(policy, str) and references.is_reference(policy):
        return references.load(policy)
    raise errors.unknown(
        "policy", policy, ["zero", "random", "module:function", "file.py:function"]
    )

"""Turns the value of `--policy` into something that acts."""

import os
import pathlib
from typing import Any, cast

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.rl import references
from batchstudio.rl.policies.checkpoints import CheckpointPolicy
from batchstudio.steppers.env import Actor, Env, Policy

_BUILT_IN = ("zero", "random")


class _Function(Actor):
    def __init__(self, function: Policy, idle: bool) -> None:
        self._function = function
        self.idle = idle

    def act(self, params: Any, obs: Any, rng: jax.Array) -> jax.Array:
        return self._function(obs, rng)


def resolve(policy: Any, env: Env, stochastic: bool) -> Actor:
    """Returns the policy that is named. None is the task's own controller, or else `zero`."""
    if isinstance(policy, str) and policy.endswith(".py"):
        raise errors.Error(f"Name the function in that file too: --policy {policy}:function.")
    if _is_folder(policy):
        return CheckpointPolicy(pathlib.Path(policy).expanduser(), env.action_size, stochastic)
    policy = getattr(env, "controller", "zero") if policy is None else policy
    function = _function(policy, env)
    if stochastic:
        raise errors.Error("--stochastic is for a checkpoint. Give one as --policy.")
    return _Function(function, idle=policy == "zero")


def _is_folder(policy: Any) -> bool:
    if not isinstance(policy, str):
        return isinstance(policy, os.PathLike)
    if policy in _BUILT_IN:
        return False
    return os.path.exists(policy) or (os.sep in policy and not references.is_reference(policy))


def _function(policy: Any, env: Env) -> Policy:
    shape = (env.action_size,)
    if callable(policy):
        return cast(Policy, policy)
    if policy == "zero":
        return lambda obs, rng: jnp.zeros(shape)
    if policy == "random":
        low, high = getattr(env, "random_range", (-1.0, 1.0))
        return lambda obs, rng: jax.random.uniform(rng, shape, minval=low, maxval=high)
    if isinstance(policy, str) and references.is_reference(policy):
        return references.load(policy)
    forms = ["a checkpoint folder", "module:function", "file.py:function"]
    raise errors.unknown("policy", policy, [*_BUILT_IN, *forms])

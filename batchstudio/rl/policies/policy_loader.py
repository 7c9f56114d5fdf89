"""Turns the value of `--policy` into an `Actor`."""

import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.rl import references
from batchstudio.rl.policies.checkpoints import CheckpointPolicy
from batchstudio.steppers.env import Actor, Env, Policy
from batchstudio.steppers.recipe import PolicySpec

_BUILT_IN = ("zero", "random")


class _FunctionActor(Actor):
    def __init__(self, function: Policy, idle: bool) -> None:
        self._function = function
        self.idle = idle

    def act(self, params: Any, obs: Any, rng: jax.Array) -> jax.Array:
        return self._function(obs, rng)


def resolve(policy: PolicySpec | None, env: Env, stochastic: bool) -> Actor:
    """Returns the actor for `policy`. None means the task's own controller, or else `zero`."""
    if isinstance(policy, str) and policy.endswith(".py"):
        raise errors.Error(f"Name the function in that file too: --policy {policy}:function.")
    if isinstance(policy, str | os.PathLike) and _is_folder(policy):
        return CheckpointPolicy(pathlib.Path(policy).expanduser(), env.action_size, stochastic)
    policy = getattr(env, "controller", "zero") if policy is None else policy
    function = _function(policy, env)
    if stochastic:
        raise errors.Error("--stochastic is for a checkpoint. Give one as --policy.")
    return _FunctionActor(function, idle=policy == "zero")


def _is_folder(policy: str | os.PathLike[str]) -> bool:
    if not isinstance(policy, str):
        return True
    if policy in _BUILT_IN:
        return False
    return os.path.exists(policy) or (os.sep in policy and not references.is_reference(policy))


def _function(policy: PolicySpec | None, env: Env) -> Policy:
    shape = (env.action_size,)
    if callable(policy):
        return policy
    if policy == "zero":
        return lambda obs, rng: jnp.zeros(shape)
    if policy == "random":
        low, high = getattr(env, "random_range", (-1.0, 1.0))
        return lambda obs, rng: jax.random.uniform(rng, shape, minval=low, maxval=high)
    if isinstance(policy, str) and references.is_reference(policy):
        return references.load(policy)
    forms = ["a checkpoint folder", "module:function", "file.py:function"]
    raise errors.unknown("policy", policy, [*_BUILT_IN, *forms])

"""Turns the value of `--policy` into an `Actor`."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.base.env import Env, Policy, PolicyMemory, Recurrent
from batchstudio.base.recipe import PolicySpec
from batchstudio.errors import user_errors
from batchstudio.rl import choices
from batchstudio.rl.policies import checkpoints, onnx_policy
from batchstudio.rl.tasks.physics import ModelTask, ReplayTask
from batchstudio.steppers.task import Actor, why_actions_are_lost


class _FunctionActor(Actor):
    hint = " A policy is fn(obs, rng) -> action, for one env."

    def __init__(self, function: Policy, idle: bool) -> None:
        self._function = function
        self.idle = idle

    def act(
        self, params: None, obs: Any, memory: PolicyMemory, rng: jax.Array
    ) -> tuple[jax.Array, PolicyMemory]:
        return self._function(obs, rng), memory


class _RecurrentActor(Actor):
    hint = " Recurrent takes step(obs, memory, rng) -> (action, memory), for one env."

    def __init__(self, policy: Recurrent) -> None:
        self._step = policy.step
        with user_errors("The policy's initial memory", " It must be arrays of numbers."):
            self._initial = jax.tree.map(jnp.asarray, policy.initial)

    def initial_memory(self) -> PolicyMemory:
        return self._initial

    def act(
        self, params: None, obs: Any, memory: PolicyMemory, rng: jax.Array
    ) -> tuple[jax.Array, PolicyMemory]:
        result = self._step(obs, memory, rng)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise errors.Error(f"The policy did not return an action and a memory.{self.hint}")
        return result


def resolve(
    policy: PolicySpec | None, env: Env, stochastic: bool = False, obs_key: str | None = None
) -> Actor:
    """Returns the actor for `policy`. None means the task's own controller, or else `zero`."""
    choices.check_policy(policy, stochastic, obs_key)
    is_bare = isinstance(env, ModelTask | ReplayTask)
    if policy not in (None, "zero") and (cause := why_actions_are_lost(env, is_bare)):
        warnings.warn(f"The policy has no effect, because {cause}", stacklevel=4)
    path = choices.policy_path(policy)
    if path is not None and choices.is_onnx_path(path):
        return onnx_policy.OnnxPolicy(path, env, obs_key)
    if path is not None:
        return checkpoints.CheckpointPolicy(path, env.action_size, stochastic)
    policy = getattr(env, "controller", "zero") if policy is None else policy
    function = _function(policy, env)
    if isinstance(function, Recurrent):
        return _RecurrentActor(function)
    return _FunctionActor(function, idle=policy == "zero")


def _function(policy: PolicySpec | None, env: Env) -> Policy | Recurrent:
    shape = (env.action_size,)
    if callable(policy) or isinstance(policy, Recurrent):
        return policy
    if policy == "zero":
        return lambda obs, rng: jnp.zeros(shape)
    if policy == "random":
        low, high = getattr(env, "random_range", (-1.0, 1.0))
        return lambda obs, rng: jax.random.uniform(rng, shape, minval=low, maxval=high)
    if choices.is_reference(policy):
        return choices.load_reference(policy, Recurrent)
    raise choices.unknown_policy(policy)

"""Turns the value of `--policy` into an `Actor`."""

import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.rl import references
from batchstudio.rl.policies import checkpoints, onnx_policy
from batchstudio.steppers.env import Actor, Env, Memory, Policy, Recurrent
from batchstudio.steppers.recipe import PolicySpec
from batchstudio.user_code import user_errors

_BUILT_IN = ("zero", "random")


class _FunctionActor(Actor):
    hint = " A policy is fn(obs, rng) -> action, for one env."

    def __init__(self, function: Policy, idle: bool) -> None:
        self._function = function
        self.idle = idle

    def act(
        self, params: None, obs: Any, memory: Memory, rng: jax.Array
    ) -> tuple[jax.Array, Memory]:
        return self._function(obs, rng), memory


class _RecurrentActor(Actor):
    hint = " Recurrent takes step(obs, memory, rng) -> (action, memory), for one env."

    def __init__(self, policy: Recurrent) -> None:
        self._step = policy.step
        with user_errors("The policy's initial memory", " It must be arrays of numbers."):
            self._initial = jax.tree.map(jnp.asarray, policy.initial)

    def initial_memory(self) -> Memory:
        return self._initial

    def act(
        self, params: None, obs: Any, memory: Memory, rng: jax.Array
    ) -> tuple[jax.Array, Memory]:
        result = self._step(obs, memory, rng)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise errors.Error(f"The policy did not return an action and a memory.{self.hint}")
        return result


def resolve(
    policy: PolicySpec | None, env: Env, stochastic: bool = False, obs_key: str | None = None
) -> Actor:
    """Returns the actor for `policy`. None means the task's own controller, or else `zero`."""
    if isinstance(policy, str) and policy.endswith(".py"):
        raise errors.Error(f"Name the function in that file too: --policy {policy}:function.")
    path = _path_of(policy)
    is_onnx = path is not None and _is_onnx(path)
    if stochastic and (path is None or is_onnx):
        raise errors.Error("--stochastic is for a checkpoint of Brax's. Give one as --policy.")
    if obs_key is not None and not is_onnx:
        raise errors.Error("--policy-obs is for an ONNX file. Give one as --policy.")
    if path is not None and is_onnx:
        return onnx_policy.OnnxPolicy(path, env.action_size, obs_key)
    if path is not None:
        return checkpoints.CheckpointPolicy(path, env.action_size, stochastic)
    policy = getattr(env, "controller", "zero") if policy is None else policy
    function = _function(policy, env)
    if isinstance(function, Recurrent):
        return _RecurrentActor(function)
    return _FunctionActor(function, idle=policy == "zero")


def _path_of(policy: PolicySpec | None) -> pathlib.Path | None:
    if isinstance(policy, str) and policy not in _BUILT_IN:
        looks_like_one = os.sep in policy or policy.lower().endswith(onnx_policy.SUFFIX)
        if os.path.exists(policy) or (looks_like_one and not references.is_reference(policy)):
            return pathlib.Path(policy).expanduser()
    return pathlib.Path(policy).expanduser() if isinstance(policy, os.PathLike) else None


def _is_onnx(path: pathlib.Path) -> bool:
    """Returns whether a path is an ONNX file, or a folder of them with no checkpoint of Brax's."""
    if not path.is_dir():
        return path.suffix.lower() == onnx_policy.SUFFIX
    has_brax = any(path.glob("*_network_config.json")) or checkpoints.complete_in(path)
    return not has_brax and bool(onnx_policy.files_in(path))


def _function(policy: PolicySpec | None, env: Env) -> Policy | Recurrent:
    shape = (env.action_size,)
    if callable(policy) or isinstance(policy, Recurrent):
        return policy
    if policy == "zero":
        return lambda obs, rng: jnp.zeros(shape)
    if policy == "random":
        low, high = getattr(env, "random_range", (-1.0, 1.0))
        return lambda obs, rng: jax.random.uniform(rng, shape, minval=low, maxval=high)
    if isinstance(policy, str) and references.is_reference(policy):
        return references.load(policy, Recurrent)
    forms = ["a checkpoint folder", "file.onnx", "module:function", "file.py:function"]
    raise errors.unknown("policy", policy, [*_BUILT_IN, *forms])

"""MuJoCo Playground's tasks, by name. Playground is loaded only when one is asked for."""

import ast
import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.base.env import Env, Randomize, StateLike
from batchstudio.base.recipe import Buffers
from batchstudio.history.model import playground_internals
from batchstudio.history.origin import Origin, Tags
from batchstudio.history.setup import dotted
from batchstudio.steppers.engines import mjx
from batchstudio.steppers.engines.engine import Engine

if TYPE_CHECKING:
    from ml_collections import ConfigDict

# A task's `naconmax` is meant for the batch that it is trained with, which has at least this many
# envs.
_TRAINING_ENVS = 2048
_MAX_CONTACTS_PER_ENV = 64
_BATCH_SETTINGS = ("impl", "naconmax", "naccdmax", "njmax", "action_repeat", "vision_config.nworld")


def load(
    name: str, engine: Engine, settings: Mapping[str, Any], num_envs: int, buffers: Buffers
) -> Any:
    """Returns a task's `Env`, with the user's settings and with buffers sized for this batch."""
    from mujoco_playground import registry

    config: Any = registry.get_default_config(name)
    config.impl = engine.impl
    if "naconmax" in config:
        scaled = math.ceil(config.naconmax * max(num_envs / _TRAINING_ENVS, 1))
        config.naconmax = buffers.naconmax or min(scaled, _MAX_CONTACTS_PER_ENV * num_envs)
    if "njmax" in config and buffers.njmax:
        config.njmax = buffers.njmax
    _apply(name, config, settings)
    if config.get("vision"):
        raise errors.Error(
            f"With vision, {name} renders all of its envs in one call of Warp's batch renderer, "
            "and batchstudio resets a few envs at a time. Use --set vision=false. To see such a "
            "training run, use `batchstudio run`."
        )
    if not 0 < config.sim_dt <= config.ctrl_dt:
        raise errors.Error(
            f"sim_dt must be above 0 and at most ctrl_dt, or {name} would take no physics step. "
            f"They are {config.sim_dt} and {config.ctrl_dt}."
        )
    try:
        with contextlib.redirect_stdout(sys.stderr):
            env: Any = registry.load(name, config)
    except NotImplementedError as error:
        raise mjx.unsupported_model_error(error) from error
    except (subprocess.CalledProcessError, OSError) as error:
        raise errors.Error(
            f"{name} needs the meshes of MuJoCo Menagerie, and they could not be downloaded "
            f"({errors.describe(error)}) Run it again with git and a network, or put a copy of "
            f"Menagerie at {playground_internals.menagerie_path()}."
        ) from error
    except Exception as error:
        cause = " ".join(errors.describe(error).split())
        hint = ""
        if "opening file" in cause:
            hint = f" If a download was cut short, delete {playground_internals.menagerie_path()}."
        raise errors.Error(f"Playground could not build {name}: {cause}.{hint}") from error
    vars(env)["randomize"] = _randomiser(name)
    repeat = validation.whole_number("action_repeat", config.get("action_repeat", 1), 1)
    return env if repeat == 1 else ActionRepeat(env, repeat)


def has(name: str) -> bool:
    return any(name in suite for suite in playground_internals.task_names().values())


def changed_settings(name: str, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a task's recorded settings that are not its defaults, by their dotted keys.

    It leaves out the ones that belong to the engine or to the size of the batch.
    """
    from mujoco_playground import registry

    defaults = dotted(registry.get_default_config(name).to_dict())
    return {
        key: value
        for key, value in dotted(dict(recorded)).items()
        if key in defaults
        and key not in _BATCH_SETTINGS
        and json.dumps(value) != json.dumps(defaults[key], default=lambda array: array.tolist())
    }


class Offer(NamedTuple):
    """A Playground task's name and settings, and its checkpoint if that is on this machine."""

    task: str
    settings: Tags
    checkpoint: str


def offer_of(origin: Origin) -> Offer | None:
    """Returns the task that a Brax run's tags name. A branch runs it only if the user agrees."""
    task, settings, path = (origin.tags.get(name) for name in ("task", "settings", "checkpoint"))
    # Tags may come from anyone, so they can name only a registered task and a folder of weights.
    if not (isinstance(task, str) and task.isalnum()):
        return None
    if not (isinstance(settings, Mapping) and "ctrl_dt" in settings):
        return None
    return Offer(task, settings, path if isinstance(path, str) and os.path.isdir(path) else "")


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


def _randomiser(name: str) -> Randomize | None:
    from mujoco_playground import registry

    # Playground prints a message if a task has no randomiser.
    with contextlib.redirect_stdout(None):
        return registry.get_domain_randomizer(name)


def _apply(name: str, config: "ConfigDict", settings: Mapping[str, Any]) -> None:
    """Sets dotted keys in the config. Text is parsed, unless the setting's default is text too."""
    known = dotted(config.to_dict())
    for key, value in settings.items():
        if key not in known:
            raise errors.unknown(f"setting of {name}:", key, known)
        if key == "impl" and value != config.impl:
            raise errors.Error("Choose the engine with --backend, not with --set impl.")
        if isinstance(value, str) and not isinstance(known[key], str):
            value = _parsed(value, known[key])
        try:
            config.update_from_flattened_dict({key: value})
        except (TypeError, ValueError) as error:
            raise errors.Error(
                f"The setting {key} of {name} takes a value like {known[key]!r}, not {value!r}."
            ) from error


def _parsed(text: str, default: Any) -> Any:
    """Returns text parsed as a Python literal, or unchanged if it is not one."""
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text.strip(), text.strip()))
    except (ValueError, SyntaxError):
        return text
    whole = type(default) is int and isinstance(value, float) and value.is_integer()
    return int(value) if whole else value

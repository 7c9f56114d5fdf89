"""Turns the value of `--env` into an `Env`."""

import inspect
import os
import pathlib
from collections.abc import Callable
from typing import Any

import mujoco

from batchstudio import errors
from batchstudio.rl import model_task, references
from batchstudio.rl.cartpole import Cartpole
from batchstudio.rl.quadruped import Quadruped
from batchstudio.steppers import backends
from batchstudio.steppers.env import ENV_MEMBERS, Env

BUILT_IN: dict[str, Callable[..., Env]] = {"quadruped": Quadruped, "cartpole": Cartpole}


def resolve(
    task: Any, backend: str | None, keyframe: str | None, reset_noise: float
) -> tuple[str, Env]:
    """Returns a task's name and its `Env`, built for `backend` if one is given."""
    if backend is not None:
        backends.named(backend)
    if isinstance(task, mujoco.MjModel):
        name = task.names.partition(b"\0")[0].decode(errors="replace")
        return name, model_task.ModelTask(task, backend or "mjx", keyframe, reset_noise)
    if _is_model_file(task):
        path = pathlib.Path(task).expanduser()
        model = model_task.load_model(path)
        return path.name, model_task.ModelTask(model, backend or "mjx", keyframe, reset_noise)

    name, env = (task, _build(task, backend)) if isinstance(task, str) else (_type_name(task), task)
    if keyframe is not None or reset_noise:
        raise errors.Error(
            f"--keyframe and --reset-noise are for model files. {name} resets itself: "
            "leave them out."
        )
    _check(name, env, backend)
    return name, env


def episode_length(env: Env) -> int | None:
    """Returns the task's own limit. Playground keeps it in the task's config."""
    config = getattr(env, "_config", None)
    return getattr(env, "episode_length", None) or getattr(config, "episode_length", None)


def _is_model_file(task: Any) -> bool:
    if isinstance(task, os.PathLike):
        return True
    if not isinstance(task, str) or task in BUILT_IN or references.is_reference(task):
        return False
    return task.lower().endswith(model_task.SUFFIXES) or os.sep in task or os.path.isfile(task)


def _build(task: str, backend: str | None) -> Any:
    if task in BUILT_IN:
        return BUILT_IN[task](backend or "mjx")
    if not references.is_reference(task):
        raise errors.unknown("task", task, [*BUILT_IN, "a model file", "module:factory"])
    factory = references.load(task)
    try:
        backend_parameter = inspect.signature(factory).parameters.get("backend")
        if backend_parameter is None or (
            backend is None and backend_parameter.default is not inspect.Parameter.empty
        ):
            return factory()
        return factory(backend=backend or "mjx")
    except errors.Error:
        raise
    except Exception as error:
        raise errors.Error(f"The factory {task} failed: {errors.describe(error)}") from error


def _type_name(env: Any) -> str:
    return type(getattr(env, "unwrapped", env)).__name__


def _check(name: str, env: Any, backend: str | None) -> None:
    missing = [member for member in ENV_MEMBERS if not hasattr(env, member)]
    if missing:
        raise errors.Error(
            f"The task {name} is not an Env: it has no {', '.join(missing)}. "
            f"An Env has {', '.join(ENV_MEMBERS)}."
        )
    if not errors.not_negative(f"The dt of {name}", float(env.dt)):
        raise errors.Error(f"The dt of {name} is 0. It must be the seconds that one step takes.")
    own = backends.of_model(env.mjx_model).name
    if backend not in (None, own):
        raise errors.Error(
            f"The task {name} was built for the {own} backend, not for {backend}. "
            "Leave out --backend, or build it for that one."
        )

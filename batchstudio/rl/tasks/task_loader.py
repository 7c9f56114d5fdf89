"""Turns the value of `--env` into an `Env`."""

import dataclasses
import inspect
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import mujoco

from batchstudio import checks, errors
from batchstudio.history.model import model_files
from batchstudio.rl import references
from batchstudio.rl.tasks import playground
from batchstudio.rl.tasks.arm import Arm
from batchstudio.rl.tasks.cartpole import Cartpole
from batchstudio.rl.tasks.model_task import ModelTask
from batchstudio.rl.tasks.pile import Pile
from batchstudio.rl.tasks.quadruped import Quadruped
from batchstudio.steppers.engines import backends
from batchstudio.steppers.engines.engine import Buffers
from batchstudio.steppers.env import ENV_MEMBERS, Actor, Env, Task
from batchstudio.steppers.randomised import Randomised, Randomize

BUILT_IN: dict[str, Any] = {"quadruped": Quadruped, "cartpole": Cartpole, "arm": Arm, "pile": Pile}

TaskSpec = str | os.PathLike[str] | mujoco.MjModel | Env
"""A task's name, a reference to its factory, a model file, a model, or the `Env` itself."""


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """The arguments of a `Simulation` that go into building its `Env`."""

    backend: str | None = None
    num_envs: int = 1
    keyframe: str | None = None
    reset_noise: float = 0.0
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    buffers: Buffers = dataclasses.field(default_factory=Buffers)


def resolve(task: Any, options: TaskOptions) -> tuple[str, Env]:
    """Returns a task's name and its `Env`, built for the backend if one is given.

    `task` should be a `TaskSpec`. Anything else is refused.
    """
    engine = backends.named(options.backend or "mjx")
    bare = isinstance(task, mujoco.MjModel) or _is_model_file(task)
    named = isinstance(task, str) and not bare and not references.is_reference(task)
    from_playground = named and task not in BUILT_IN
    if from_playground:
        _check_in_playground(task)
    elif options.settings:
        raise errors.Error("--set is for Playground's tasks. This one has no settings.")
    if not bare and (options.keyframe is not None or options.reset_noise):
        raise errors.Error(
            "--keyframe and --reset-noise are for model files. This task resets itself: "
            "leave them out."
        )

    if bare:
        name, model = _model(task)
        env = ModelTask(model, engine.name, options.keyframe, options.reset_noise)
    elif from_playground:
        name = task
        env = playground.load(task, engine, options.settings, options.num_envs, options.buffers)
    elif isinstance(task, str):
        name = task
        env = BUILT_IN[task](engine.name) if named else _build(task, options.backend)
    else:
        name, env = _type_name(task), task
    _check(name, env, options.backend)
    model_files.remember_task(env)
    return name, env


def randomiser(name: str, env: Env, wanted: bool | str | Randomize | None) -> Randomize | None:
    """Returns the function that `--randomize` names. True means the task's own."""
    if not wanted:
        return None
    if callable(wanted):
        return wanted
    if isinstance(wanted, str) and references.is_reference(wanted):
        return references.load(wanted)
    if wanted is not True:
        raise errors.unknown("randomiser", wanted, ["module:function", "file.py:function"])
    own = getattr(env, "randomize", None)
    if own is None:
        raise errors.Error(
            f"{name} has no randomiser of its own. Give yours as --randomize file.py:function."
        )
    return own


def assembled(name: str, env: Env, policy: Actor, episode_length: int | None, **more: Any) -> Task:
    """Returns the `Task` for an `Env`. `more` sets other attributes of the task.

    An `episode_length` of None means the `Env`'s own limit.
    """
    if episode_length is None:
        # Playground keeps it in the task's config.
        own = getattr(getattr(env, "_config", None), "episode_length", None)
        episode_length = getattr(env, "episode_length", own)
    if episode_length is not None:
        episode_length = checks.whole_number("The task's episode_length", episode_length, 1)
    defaults: dict[str, Any] = {
        "randomised": Randomised(env.mjx_model, {}),
        "buffers": Buffers(),
        "channels": None,
    }
    engine = backends.of_model(env.mjx_model)
    bare = isinstance(env, ModelTask)
    return Task(name, env, bare, engine, policy, episode_length=episode_length, **defaults | more)


def model_file(task: TaskSpec | None) -> str:
    """Returns the absolute path of a task that is a model file, and otherwise an empty string."""
    if isinstance(task, str | os.PathLike) and _is_model_file(task):
        return os.path.abspath(os.path.expanduser(task))
    return ""


def _is_model_file(task: TaskSpec) -> bool:
    if isinstance(task, os.PathLike):
        return True
    if not isinstance(task, str) or task in BUILT_IN or references.is_reference(task):
        return False
    return task.lower().endswith(model_files.SUFFIXES) or os.sep in task or os.path.isfile(task)


def _model(task: str | os.PathLike[str] | mujoco.MjModel) -> tuple[str, mujoco.MjModel]:
    if isinstance(task, mujoco.MjModel):
        return model_files.name_of(task), task
    path = pathlib.Path(task).expanduser()
    return path.name, model_files.load(path)


def _check_in_playground(task: str) -> None:
    offered = [name for suite in playground.names().values() for name in suite]
    if task not in offered:
        install = f" Playground's tasks need: {errors.install_command('playground')}"
        raise errors.Error(
            f"Unknown task {task!r}.{errors.suggestion(task, [*BUILT_IN, *offered])} "
            f"`batchstudio envs` lists the tasks.{'' if offered else install}"
        )


def _build(task: str, backend: str | None) -> Env:
    """Calls the user's factory, with the backend if the factory has a `backend` parameter."""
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


def _type_name(env: Env) -> str:
    return type(getattr(env, "unwrapped", env)).__name__


def _check(name: str, env: Env, backend: str | None) -> None:
    missing = [member for member in ENV_MEMBERS if not hasattr(env, member)]
    if missing:
        raise errors.Error(
            f"The task {name} is not an Env: it has no {', '.join(missing)}. "
            f"An Env has {', '.join(ENV_MEMBERS)}."
        )
    if not checks.not_negative(f"The dt of {name}", float(env.dt)):
        raise errors.Error(f"The dt of {name} is 0. It must be the seconds that one step takes.")
    own = backends.of_model(env.mjx_model).name
    if backend not in (None, own):
        raise errors.Error(
            f"The task {name} was built for the {own} backend, not for {backend}. "
            "Leave out --backend, or build it for that one."
        )

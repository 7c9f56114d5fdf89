"""Turns the value of `--env` into an `Env`."""

import inspect
import os
from typing import Any

import mujoco

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.base.env import ENV_MEMBERS, Env, Randomize
from batchstudio.base.recipe import Recipe, TaskSpec
from batchstudio.history.model import model_files, playground_internals
from batchstudio.rl import choices
from batchstudio.rl.tasks import playground
from batchstudio.rl.tasks.arm import Arm
from batchstudio.rl.tasks.cartpole import Cartpole
from batchstudio.rl.tasks.physics import ModelTask, ReplayTask
from batchstudio.rl.tasks.pile import Pile
from batchstudio.rl.tasks.playground import ActionRepeat
from batchstudio.rl.tasks.quadruped import Quadruped
from batchstudio.steppers.engines import backends
from batchstudio.steppers.task import Actor, Randomised, Task

BUILT_IN: dict[str, Any] = {"quadruped": Quadruped, "cartpole": Cartpole, "arm": Arm, "pile": Pile}


def resolve(recipe: Recipe, envs_per_device: int = 1) -> tuple[str, Env]:
    """Returns the name and the `Env` of a recipe's task, on the recipe's backend if it has one."""
    task: Any = recipe.task  # The user may have given anything. It is checked below.
    engine = backends.named(recipe.backend or "mjx")
    choices.check_task(recipe)
    path = choices.model_path(task)
    if path or isinstance(task, mujoco.MjModel):
        model = model_files.load(path) if path else task
        name = path.name if path else model_files.name_of(model)
        env = ModelTask(model, engine.name, recipe.keyframe, recipe.reset_noise)
    elif choices.is_from_playground(task):
        name = task
        env = playground.load(task, engine, recipe.settings or {}, envs_per_device, recipe.buffers)
    elif isinstance(task, str):
        name = task
        env = BUILT_IN[task](engine.name) if task in BUILT_IN else _build(task, recipe.backend)
    else:
        name, env = _type_name(task), task
    _check(name, env, recipe.backend)
    playground_internals.remember_model_source(env)
    return errors.printable(name), env


def randomiser(name: str, env: Env, wanted: bool | str | Randomize | None) -> Randomize | None:
    """Returns the function that `--randomize` names. True means the task's own."""
    choices.check_randomiser(wanted)
    if not wanted:
        return None
    if callable(wanted):
        return wanted
    if isinstance(wanted, str):
        return choices.load_reference(wanted)
    own = getattr(env, "randomize", None)
    if own is None:
        raise errors.Error(
            f"{name} has no randomiser of its own. Give yours as --randomize file.py:function."
        )
    return own


def make_task(recipe: Recipe, name: str, env: Env, policy: Actor) -> Task:
    """Returns the `Task` for the results of `resolve`. The models are not randomised yet."""
    length = recipe.episode_length
    if length is None:
        length = getattr(env, "episode_length", playground_internals.episode_length(env))
    if length is not None:
        length = validation.whole_number("The task's episode_length", length, 1)
    inner = env.inner if isinstance(env, ActionRepeat) else env
    return Task(
        name=name,
        recipe=recipe,
        env=env,
        bare=isinstance(env, ModelTask),
        engine=backends.of_model(env.mjx_model, recipe.backend),
        policy=policy,
        randomised=Randomised(env.mjx_model, {}),
        episode_length=length,
        has_obs=not isinstance(inner, ModelTask | ReplayTask),
    )


def model_file(task: TaskSpec) -> str:
    """Returns the absolute path of a task that is a model file, and otherwise an empty string."""
    path = choices.model_path(task)
    return os.path.abspath(path) if path else ""


def _build(task: str, backend: str | None) -> Env:
    """Calls the user's factory, with the backend if the factory has a `backend` parameter."""
    factory = choices.load_reference(task)
    try:
        backend_parameter = inspect.signature(factory).parameters.get("backend")
        if backend_parameter is None or (
            backend is None and backend_parameter.default is not inspect.Parameter.empty
        ):
            return factory()
        # C MuJoCo runs a task that is built for MJX.
        return factory(backend="warp" if backend == "warp" else "mjx")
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
    if not validation.not_negative(f"The dt of {name}", float(env.dt)):
        raise errors.Error(f"The dt of {name} is 0. It must be the seconds that one step takes.")
    own = backends.of_model(env.mjx_model, backend).name
    if backend not in (None, own):
        raise errors.Error(
            f"The task {name} was built for the {own} backend, not for {backend}. "
            "Leave out --backend, or build it for that one."
        )

"""Says what kind of task, policy or randomiser the user has named, and refuses a wrong one.

It loads no JAX and runs none of the user's code, so a command can call it before it loads those.
"""

import os
import pathlib

import mujoco

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.model import model_files, playground_internals
from batchstudio.history.schema import labels
from batchstudio.rl import policy_files, references

BUILT_IN_TASKS = ("quadruped", "cartpole", "arm", "pile")
_BUILT_IN_POLICIES = ("zero", "random")
_POLICY_FORMS = ("a checkpoint folder", "file.onnx", "module:function", "file.py:function")


def model_path(task: object) -> pathlib.Path | None:
    """Returns the path of a task that is a model file, and otherwise None."""
    if isinstance(task, str) and task not in BUILT_IN_TASKS and not references.is_reference(task):
        if task.lower().endswith(model_files.SUFFIXES) or os.sep in task or os.path.isfile(task):
            return pathlib.Path(task).expanduser()
    elif isinstance(task, os.PathLike):
        return pathlib.Path(task).expanduser()
    return None


def is_from_playground(task: object) -> bool:
    """Returns whether a task is a name that only Playground could have."""
    is_name = isinstance(task, str) and not references.is_reference(task) and not model_path(task)
    return is_name and task not in BUILT_IN_TASKS


def check_task(task: object, *, has_settings: bool, has_own_start: bool) -> None:
    """Raises `Error` if there is no such task, or if it is given options that it does not take.

    Args:
        task: The value of `--env`.
        has_settings: Whether `--set` is given.
        has_own_start: Whether `--keyframe` or `--reset-noise` is given.
    """
    if is_from_playground(task):
        _check_in_playground(str(task))
    elif has_settings:
        raise errors.Error("--set is for Playground's tasks. This one has no settings.")
    if has_own_start and not isinstance(task, mujoco.MjModel) and not model_path(task):
        raise errors.Error(
            "--keyframe and --reset-noise are for model files. This task resets itself: "
            "leave them out."
        )
    if isinstance(task, str) and references.is_reference(task):
        references.check(task)


def keyframe_id(model: mujoco.MjModel, keyframe: str) -> int:
    """Finds a keyframe by its name, or by its number if it has no name."""
    names = labels.names_or_ids(model, "key")
    if str(keyframe) not in names:
        raise errors.unknown("keyframe", keyframe, names)
    return names.index(str(keyframe))


def policy_path(policy: object) -> pathlib.Path | None:
    """Returns the path of a policy that is a checkpoint or ONNX, and otherwise None."""
    if isinstance(policy, str) and policy not in _BUILT_IN_POLICIES:
        looks_like_one = os.sep in policy or policy.lower().endswith(policy_files.SUFFIXES)
        if os.path.exists(policy) or (looks_like_one and not references.is_reference(policy)):
            return pathlib.Path(policy).expanduser()
    return pathlib.Path(policy).expanduser() if isinstance(policy, os.PathLike) else None


def check_policy(policy: object, stochastic: bool, obs_key: str | None) -> None:
    """Raises `Error` if there is no such policy, or if it does not take the options given."""
    if isinstance(policy, str) and policy.endswith(".py"):
        raise errors.Error(f"Name the function in that file too: --policy {policy}:function.")
    path = policy_path(policy)
    if path is not None:
        policy_files.check_not_pytorch(path)
    is_onnx = path is not None and policy_files.is_onnx(path)
    if stochastic and (path is None or is_onnx):
        raise errors.Error("--stochastic is for a checkpoint of Brax's. Give one as --policy.")
    if obs_key is not None and not is_onnx:
        raise errors.Error("--policy-obs is for an ONNX file. Give one as --policy.")
    if path is not None and is_onnx:
        validation.require_extra("onnx", "An ONNX policy", "onnx")
        if not path.is_dir():
            validation.check_file("The policy", path)
    elif path is not None:
        policy_files.checkpoint_at(path)
        validation.require_extra("playground", "A Brax checkpoint", "brax", "orbax")
    elif isinstance(policy, str) and policy not in _BUILT_IN_POLICIES:
        if not references.is_reference(policy):
            raise unknown_policy(policy)
        references.check(policy)


def unknown_policy(policy: object) -> errors.Error:
    return errors.unknown("policy", policy, [*_BUILT_IN_POLICIES, *_POLICY_FORMS])


def check_randomiser(wanted: object) -> None:
    """Raises `Error` unless the value of `--randomize` is off, True, a function or a reference."""
    if isinstance(wanted, str) and references.is_reference(wanted):
        references.check(wanted)
    elif wanted and wanted is not True and not callable(wanted):
        raise errors.unknown("randomiser", wanted, ["module:function", "file.py:function"])


def _check_in_playground(task: str) -> None:
    offered = [name for suite in playground_internals.task_names().values() for name in suite]
    if task not in offered:
        install = f" Playground's tasks need: {errors.install_command('playground')}"
        raise errors.Error(
            f"Unknown task {task!r}.{errors.suggestion(task, [*BUILT_IN_TASKS, *offered])} "
            f"`batchstudio envs` lists the tasks.{'' if offered else install}"
        )

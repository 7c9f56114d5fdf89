"""Finds the task, policy or randomiser that the user has named, and refuses a wrong one.

It loads no JAX, and its checks run none of the user's code. So a command can check its options
before it loads either.
"""

import importlib
import importlib.util
import json
import os
import pathlib
import re
import sys
import zipfile
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard

import mujoco

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.base.recipe import BUILT_IN_TASKS, Recipe
from batchstudio.history.model import model_files, playground_internals
from batchstudio.history.schema import labels
from batchstudio.history.schema.json_text import Json

_BUILT_IN_POLICIES = ("zero", "random")
_POLICY_FORMS = ("a checkpoint folder", "file.onnx", "module:function", "file.py:function")

ONNX_SUFFIX = ".onnx"
_PYTORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".jit")
_POLICY_SUFFIXES = (ONNX_SUFFIX, *_PYTORCH_SUFFIXES)

# Before PyTorch wrote zip files, it began each file with a pickle of this number.
_OLD_PYTORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_HEAD_BYTES = 1 << 20

_BRAX_CONFIGS = {"ppo_network_config.json": "ppo", "sac_network_config.json": "sac"}


def check(recipe: Recipe) -> None:
    """Raises `Error` for whatever is wrong with a recipe's task, policy or randomiser."""
    check_task(recipe)
    if path := model_path(recipe.task):
        model = model_files.load(path)
        if recipe.keyframe is not None:
            keyframe_id(model, recipe.keyframe)
    # A module may be found only once the user's code before it has run, as one beside its file is.
    if not (is_reference(recipe.task) and _names_module(recipe.policy)):
        check_policy(recipe.policy, recipe.stochastic, recipe.policy_obs)
    if not _names_module(recipe.randomize):
        check_randomiser(recipe.randomize)


def check_task(recipe: Recipe) -> None:
    """Raises `Error` if there is no such task, or if it is given options that it does not take."""
    task = recipe.task
    if is_from_playground(task):
        _check_in_playground(str(task))
    elif recipe.settings:
        raise errors.Error("--set is for Playground's tasks. This one has no settings.")
    has_own_start = recipe.keyframe is not None or recipe.reset_noise
    if has_own_start and not isinstance(task, mujoco.MjModel) and not model_path(task):
        raise errors.Error(
            "--keyframe and --reset-noise are for model files. This task resets itself: "
            "leave them out."
        )
    if is_reference(task):
        _check_reference(task)


def model_path(task: object) -> pathlib.Path | None:
    """Returns the path of a task that is a model file, and otherwise None."""
    if isinstance(task, str) and task not in BUILT_IN_TASKS and not is_reference(task):
        if task.lower().endswith(model_files.SUFFIXES) or os.sep in task or os.path.isfile(task):
            return pathlib.Path(task).expanduser()
    elif isinstance(task, os.PathLike):
        return pathlib.Path(task).expanduser()
    return None


def is_from_playground(task: object) -> bool:
    """Returns whether a task is a name that only Playground could have."""
    is_name = isinstance(task, str) and not is_reference(task) and not model_path(task)
    return is_name and task not in BUILT_IN_TASKS


def _check_in_playground(task: str) -> None:
    offered = [name for suite in playground_internals.task_names().values() for name in suite]
    if task.lower().startswith("mjlab-"):
        raise errors.Error(
            f"{task} is a task of mjlab's, which runs only in its trainer's own env. Use "
            f"`batchstudio run -- train {task}` to see it, and `batchstudio evaluate --checkpoint "
            f"MODEL.pt -- train {task}` to try a policy."
        )
    if task not in offered:
        install = f" Playground's tasks need: {errors.install_command('playground')}"
        raise errors.Error(
            f"Unknown task {task!r}.{errors.suggestion(task, [*BUILT_IN_TASKS, *offered])} "
            f"`batchstudio envs` lists the tasks.{'' if offered else install}"
        )


def keyframe_id(model: mujoco.MjModel, keyframe: str) -> int:
    """Finds a keyframe by its name, or by its number if it has no name."""
    names = labels.names_or_ids(model, "key")
    if str(keyframe) not in names:
        raise errors.unknown("keyframe", keyframe, names)
    return names.index(str(keyframe))


def check_randomiser(wanted: object) -> None:
    """Raises `Error` unless the value of `--randomize` is off, True, a function or a reference."""
    if is_reference(wanted):
        _check_reference(wanted)
    elif wanted and wanted is not True and not callable(wanted):
        raise errors.unknown("randomiser", wanted, ["module:function", "file.py:function"])


def check_policy(policy: object, stochastic: bool, obs_key: str | None) -> None:
    """Raises `Error` if there is no such policy, or if it does not take the options given."""
    if isinstance(policy, str) and policy.endswith(".py"):
        raise errors.Error(f"Name the function in that file too: --policy {policy}:function.")
    path = policy_path(policy)
    if path is not None:
        _check_not_pytorch(path)
    is_onnx = path is not None and is_onnx_path(path)
    if stochastic and (path is None or is_onnx):
        raise errors.Error("--stochastic is for a checkpoint of Brax's. Give one as --policy.")
    if obs_key is not None and not is_onnx:
        raise errors.Error("--policy-obs is for an ONNX file. Give one as --policy.")
    if path is not None and is_onnx:
        validation.require_extra("onnx", "An ONNX policy", "onnx")
        if not path.is_dir():
            validation.check_file("The policy", path)
    elif path is not None:
        checkpoint_at(path)
        validation.require_extra("playground", "A Brax checkpoint", "brax", "orbax")
    elif isinstance(policy, str) and policy not in _BUILT_IN_POLICIES:
        if not is_reference(policy):
            raise unknown_policy(policy)
        _check_reference(policy)


def unknown_policy(policy: object) -> errors.Error:
    return errors.unknown("policy", policy, [*_BUILT_IN_POLICIES, *_POLICY_FORMS])


def policy_path(policy: object) -> pathlib.Path | None:
    """Returns the path of a policy that is a checkpoint or ONNX, and otherwise None."""
    if isinstance(policy, str) and policy not in _BUILT_IN_POLICIES:
        looks_like_one = os.sep in policy or policy.lower().endswith(_POLICY_SUFFIXES)
        if os.path.exists(policy) or (looks_like_one and not is_reference(policy)):
            return pathlib.Path(policy).expanduser()
    return pathlib.Path(policy).expanduser() if isinstance(policy, os.PathLike) else None


class Checkpoint(NamedTuple):
    """A checkpoint's folder, its algorithm (`ppo` or `sac`), and the config of its network."""

    path: pathlib.Path
    algorithm: str
    config: dict[str, Json]


def is_onnx_path(path: pathlib.Path) -> bool:
    """Returns whether a path is an ONNX file, or a folder of them with no checkpoint of Brax's."""
    if not path.is_dir():
        return path.suffix.lower() == ONNX_SUFFIX
    has_brax = any(path.glob("*_network_config.json")) or checkpoints_in(path)
    return not has_brax and bool(onnx_files_in(path))


def _check_not_pytorch(path: pathlib.Path) -> None:
    """Raises `Error` for a file of PyTorch's, or for a folder that has no other policy."""
    if path.is_dir():
        saved = [each for each in path.iterdir() if each.suffix.lower() in _PYTORCH_SUFFIXES]
        if not saved or is_onnx_path(path) or _complete_checkpoint(path) or checkpoints_in(path):
            return
        path = max(saved, key=_numbers_in_name)
    elif path.suffix.lower() in _PYTORCH_SUFFIXES:
        validation.check_file("The policy", path)
    if found := _pytorch_kind(path):
        kind, fix = found
        # mjlab exports beside its checkpoints, and Isaac Lab into the folder `exported`.
        exported = [*onnx_files_in(path.parent / "exported"), *onnx_files_in(path.parent)]
        offer = f" If {exported[-1]} is this policy's export, give that." if exported else ""
        raise errors.Error(
            f"{path} is {kind}, and batchstudio does not run PyTorch. Export it to ONNX with "
            f"{fix}, and give the .onnx file as --policy.{offer}"
        )


def _pytorch_kind(path: pathlib.Path) -> tuple[str, str] | None:
    """Returns what a file of PyTorch's is, and how to export it. Nothing in it is unpickled."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        members = []
        if head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = [name.partition("/")[2] for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        return None
    if "constants.pkl" in members:
        return "a TorchScript file", (
            "torch.onnx.export(torch.jit.load(FILE), (obs,), 'policy.onnx', dynamo=False), or "
            "with the trainer's own exporter if it has memory"
        )
    if "archive_format" in members:
        return (
            "a file of torch.export",
            "torch.onnx.export(torch.export.load(FILE), f='policy.onnx')",
        )
    if "data.pkl" not in members and _OLD_PYTORCH_MAGIC not in head[:32]:
        return None
    # The pickle is the first part of the file and is not compressed, so its keys can be seen.
    if re.search(rb"(actor|model|student)_state_dict", head) and b"infos" in head:
        return "a checkpoint of RSL-RL's", (
            "runner.load(FILE) and runner.export_policy_to_onnx(FOLDER), or Isaac Lab's play.py"
        )
    return "a file of torch.save", "torch.onnx.export, after loading it into its network"


def onnx_files_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns a folder's ONNX files, by the numbers in their names, and then by their age."""
    named = (path for path in folder.glob("[!.]*") if path.suffix.lower() == ONNX_SUFFIX)
    return sorted(
        (path for path in named if path.is_file()),
        key=lambda path: (_numbers_in_name(path), path.stat().st_mtime_ns),
    )


def _numbers_in_name(path: pathlib.Path) -> list[int]:
    return list(map(int, re.findall(r"\d+", path.stem)))


def checkpoints_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns the checkpoints in a folder that are completely written, the oldest first."""
    found = [
        path for path in folder.glob("*") if path.name.isdecimal() and _complete_checkpoint(path)
    ]
    return sorted(found, key=lambda path: int(path.name))


def checkpoint_at(path: pathlib.Path) -> Checkpoint:
    """Returns the checkpoint at `path`, or the newest in it. Raises `Error` if there is none."""
    if not path.is_dir():
        if path.exists():
            raise errors.Error(
                f"The checkpoint folder {path} is a file. A policy in one file must be an .onnx, "
                "such as the one that RSL-RL exports."
            )
        raise errors.Error(f"The checkpoint folder {path} does not exist. Check the path.")
    for candidate in (path, *checkpoints_in(path)[-1:]):
        if found := _complete_checkpoint(candidate):
            return found
    if (path / "_METADATA").exists() or any(each.name.isdecimal() for each in path.iterdir()):
        raise errors.Error(
            f"The checkpoint in {path} is cut off, or is not Brax's: it has no whole "
            f"{' or '.join(_BRAX_CONFIGS)}. Wait for training to finish it, or give an earlier one."
        )
    raise errors.Error(
        f"There is no checkpoint in {path}. Give the folder that Brax saves to, which holds "
        "folders such as 000001000000, or give one of those."
    )


def _complete_checkpoint(path: pathlib.Path) -> Checkpoint | None:
    """Returns the checkpoint at `path` if it is complete. Brax writes the config last."""
    for name, algorithm in _BRAX_CONFIGS.items():
        try:
            config = dict(json.loads((path / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            continue
        return Checkpoint(path.absolute(), algorithm, config)
    return None


def is_reference(value: object) -> TypeGuard[str]:
    """Returns whether a value has the form `module:name` or `file.py:name`."""
    module, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    return bool(module) and name.isidentifier()


def _names_module(text: object) -> bool:
    """Returns whether a value is a reference of the form `module:name`, and not a file's."""
    return is_reference(text) and not _module_of(text).endswith(".py")


def _check_reference(reference: str) -> None:
    """Raises `Error` if a reference's file or package is missing. It runs none of their code."""
    source = _module_of(reference)
    if source.endswith(".py"):
        validation.check_file("The file", pathlib.Path(source).expanduser())
        return
    # `python -m batchstudio` finds modules in the working folder, so `batchstudio` must too.
    _add_to_sys_path(pathlib.Path.cwd())
    package = source.partition(".")[0]
    if package and package not in sys.modules and importlib.util.find_spec(package) is None:
        raise errors.Error(
            f"Cannot import {source}: No module named {package!r}. Install it, or give its file as "
            "file.py:name."
        )


def load_reference(reference: str, *kinds: type) -> Any:
    """Imports a module or runs a file, and returns the callable, or one of `kinds`, that it has."""
    _check_reference(reference)
    source, _, name = reference.rpartition(":")
    try:
        module = run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except errors.Error:
        raise
    except Exception as error:
        raise errors.Error(f"Cannot import {source}: {errors.describe(error)}") from error
    found = getattr(module, name, None)
    if not callable(found) and not isinstance(found, kinds):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise errors.unknown(f"function in {source}:", name, own)
    return found


def _module_of(reference: str) -> str:
    return reference.rpartition(":")[0]


def run_file(source: str) -> ModuleType:
    """Runs a file as a module. It runs only once, even if the task and the policy both name it."""
    path = pathlib.Path(source).expanduser().resolve()
    # The module is named by its path, so that a file called `random.py` replaces no library.
    name = f"batchstudio_file:{path}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        _add_to_sys_path(path.parent)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_sys_path(folder: pathlib.Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

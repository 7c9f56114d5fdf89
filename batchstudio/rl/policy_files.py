"""Finds the files of a policy: Brax's checkpoints, and ONNX files. It loads no JAX."""

import json
import pathlib
import re
from typing import NamedTuple

from batchstudio import errors
from batchstudio.history.schema.json_text import Json

ONNX_SUFFIX = ".onnx"

_CONFIGS = {"ppo_network_config.json": "ppo", "sac_network_config.json": "sac"}


class Checkpoint(NamedTuple):
    """A checkpoint's folder, its algorithm (`ppo` or `sac`), and the config of its network."""

    path: pathlib.Path
    algorithm: str
    config: dict[str, Json]


def is_onnx(path: pathlib.Path) -> bool:
    """Returns whether a path is an ONNX file, or a folder of them with no checkpoint of Brax's."""
    if not path.is_dir():
        return path.suffix.lower() == ONNX_SUFFIX
    has_brax = any(path.glob("*_network_config.json")) or checkpoints_in(path)
    return not has_brax and bool(onnx_files_in(path))


def onnx_files_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns a folder's ONNX files, by the numbers in their names, and then by their age."""
    named = (path for path in folder.glob("[!.]*") if path.suffix.lower() == ONNX_SUFFIX)
    return sorted(
        (path for path in named if path.is_file()),
        key=lambda path: (list(map(int, re.findall(r"\d+", path.stem))), path.stat().st_mtime_ns),
    )


def checkpoints_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns the checkpoints in a folder that are completely written, the oldest first."""
    found = [path for path in folder.glob("*") if path.name.isdecimal() and _complete(path)]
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
        if found := _complete(candidate):
            return found
    if (path / "_METADATA").exists() or any(each.name.isdecimal() for each in path.iterdir()):
        raise errors.Error(
            f"The checkpoint in {path} is cut off, or is not Brax's: it has no whole "
            f"{' or '.join(_CONFIGS)}. Wait for training to finish it, or give an earlier one."
        )
    raise errors.Error(
        f"There is no checkpoint in {path}. Give the folder that Brax saves to, which holds "
        "folders such as 000001000000, or give one of those."
    )


def _complete(path: pathlib.Path) -> Checkpoint | None:
    """Returns the checkpoint at `path` if it is complete. Brax writes the config last."""
    for name, algorithm in _CONFIGS.items():
        try:
            config = dict(json.loads((path / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            continue
        return Checkpoint(path.absolute(), algorithm, config)
    return None

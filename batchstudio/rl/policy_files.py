"""Finds the files of a policy: Brax's checkpoints, and ONNX files. It loads no JAX."""

import json
import pathlib
import re
import zipfile
from typing import NamedTuple

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.schema.json_text import Json

ONNX_SUFFIX = ".onnx"
_PYTORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".jit")
SUFFIXES = (ONNX_SUFFIX, *_PYTORCH_SUFFIXES)

# Before PyTorch wrote zip files, it began each file with a pickle of this number.
_OLD_PYTORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_HEAD_BYTES = 1 << 20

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


def check_not_pytorch(path: pathlib.Path) -> None:
    """Raises `Error` for a file of PyTorch's, or for a folder that has no other policy."""
    if path.is_dir():
        saved = [each for each in path.iterdir() if each.suffix.lower() in _PYTORCH_SUFFIXES]
        if not saved or is_onnx(path) or _complete(path) or checkpoints_in(path):
            return
        path = max(saved, key=_numbers)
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
        key=lambda path: (_numbers(path), path.stat().st_mtime_ns),
    )


def _numbers(path: pathlib.Path) -> list[int]:
    return list(map(int, re.findall(r"\d+", path.stem)))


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

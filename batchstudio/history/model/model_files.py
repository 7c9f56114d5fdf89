"""Loads models, remembers their sources, and turns both into self-contained bytes."""

import functools
import pathlib
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import mujoco_log

SUFFIXES = (".xml", ".urdf", ".mjz", ".mjb")

Source = Callable[[Any], Any]
"""Given an `MjVfs`, it returns a model's `MjSpec` again, or the bytes of its MJZ."""

_sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()


def load(path: pathlib.Path) -> Any:
    """Returns the `MjModel` in an XML, URDF, MJZ or MJB file."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise errors.Error(f"The model file {path} {cause}. Check the path.")
    # Why an MJB does not load comes as a warning.
    with mujoco_log.captured_warnings() as said:
        try:
            if path.suffix.lower() == ".mjb":
                return mujoco.MjModel.from_binary_path(str(path))
            # An MJZ mounts its meshes in the VFS while it is parsed, and compiling needs them.
            with mujoco.MjVfs() as vfs:
                return remember(_parsed(path, vfs).compile(vfs=vfs), str(path))
        except (ValueError, mujoco.FatalError) as error:
            cause = " ".join(". ".join([*said, str(error)]).split())
            raise errors.Error(f"Cannot load the model {path}: {cause}") from error


def resolve(model: Any) -> Any:
    """Returns the `MjModel` of an `MjModel`, an `MjSpec` or a path."""
    if isinstance(model, mujoco.MjSpec):
        spec = model.copy()
        return remember(spec.compile(), lambda _: spec)
    if isinstance(model, str | pathlib.PurePath):
        return load(pathlib.Path(model).expanduser())
    if not isinstance(model, mujoco.MjModel):
        raise errors.Error(f"Give an MjModel, an MjSpec or a path, not {type(model).__name__}.")
    return model


def name_of(model: Any) -> str:
    return model.names.partition(b"\0")[0].decode(errors="replace")


def remember(model: Any, source: Source | str | None) -> Any:
    """Notes where a model came from, unless that is known, and returns the model."""
    if source:
        _sources.setdefault(model, _in_file(source) if isinstance(source, str) else source)
    return model


def remember_task(env: Any) -> None:
    """Notes the source of a Playground task's model."""
    path, assets = str(getattr(env, "xml_path", "")), getattr(env, "_model_assets", None)
    if path:
        given = {"assets": assets} if assets else {}
        remember(env.mj_model, lambda _: mujoco.MjSpec.from_file(path, **given))


def source_of(model: Any) -> Source | None:
    return _sources.get(model)


def to_mjb(model: Any) -> np.ndarray:
    whole = mujoco.mj_embedAssets(model)
    mujoco.mj_saveModel(whole, None, buffer := np.empty(mujoco.mj_sizeModel(whole), np.uint8))
    return buffer


def from_mjb(data: bytes) -> Any:
    with mujoco_log.captured_warnings():
        return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": data})


def to_mjz(model: Any, source: Source) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns a model's source, and the fields in which the model differs from what that gives.

    An MJZ rounds its numbers, and knows nothing of edits that were made after compiling.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        mujoco.MjVfs() as vfs,
        mujoco_log.captured_warnings(),
    ):
        path, data = pathlib.Path(folder, "model.mjz"), source(vfs)
        if isinstance(data, mujoco.MjSpec):
            data.encode(str(path), data.compile(vfs=vfs))
            data = path.read_bytes()
    live, rebuilt = _fields(mujoco.mj_embedAssets(model)), _fields(from_mjz(data, {}))
    edits = {name: value for name, value in live.items() if not _same(value, rebuilt[name])}
    if misfits := [name for name, value in edits.items() if value.shape != rebuilt[name].shape]:
        raise errors.Error(f"its files now give another {misfits[0]}")
    return np.frombuffer(data, np.uint8), edits


def from_mjz(data: bytes, edits: Mapping[str, np.ndarray]) -> Any:
    """An edit that does not fit, as it may not in another version of MuJoCo, is passed over."""
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "model.mjz")).write_bytes(data)
        model = remember(mujoco.mj_embedAssets(load(path)), lambda _: data)
    own = _fields(model)
    for name, value in edits.items():
        if name in own and own[name].shape == value.shape:
            set_field(model, name, value if value.ndim else value.item())
    return model


def get_field(model: Any, name: str) -> Any:
    """Returns a field by its dotted name, or None."""
    return functools.reduce(lambda part, key: getattr(part, key, None), name.split("."), model)


def set_field(model: Any, name: str, value: Any) -> None:
    owner, _, field = name.rpartition(".")
    setattr(get_field(model, owner) if owner else model, field, value)


def _in_file(name: str) -> Source:
    path = pathlib.Path(name).absolute()
    if path.suffix.lower() == ".mjz":
        return lambda _: path.read_bytes()
    return functools.partial(_parsed, path)


def _parsed(path: pathlib.Path, vfs: Any) -> Any:
    """MuJoCo chooses its parser by the suffix, which it knows only in lower case."""
    name = str(path.with_suffix(path.suffix.lower()))
    if name != str(path):
        vfs[name] = path.read_bytes()
    return mujoco.MjSpec.from_file(name, vfs=vfs)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def _fields(part: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """Returns all numbers that can be set, but for where names and paths are kept."""
    found = {}
    for name, member in vars(type(part)).items():
        if name.startswith(("_", "name")) or "path" in name or not isinstance(member, property):
            continue
        value = getattr(part, name)
        if isinstance(value, np.ndarray | int | float):
            found |= {prefix + name: np.asarray(value)} if member.fset else {}
        elif prefix == "vis." or name in ("opt", "vis", "stat"):
            found |= _fields(value, f"{prefix}{name}.")
    return found

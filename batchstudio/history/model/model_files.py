"""Loads models, remembers their sources, and serialises both as self-contained bytes."""

import contextlib
import functools
import os
import pathlib
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.model import mujoco_log
from batchstudio.history.schema import labels

SUFFIXES = (".xml", ".urdf", ".mjz", ".mjb")

# Earlier versions of MuJoCo cannot pack a model's source with its assets.
_KEEPS_SOURCES = hasattr(mujoco, "mj_embedAssets")

SourceLoader = Callable[["mujoco.MjVfs"], Any]
"""A function that reads a model's source again, as an `MjSpec` or as the bytes of an MJZ."""

_sources: weakref.WeakKeyDictionary[mujoco.MjModel, SourceLoader] = weakref.WeakKeyDictionary()


def load(path: pathlib.Path) -> mujoco.MjModel:
    """Returns the `MjModel` in an XML, URDF, MJZ or MJB file."""
    validation.check_file("The model file", path)
    # MuJoCo gives the reason why an MJB does not load as a warning, not in the exception.
    with mujoco_log.captured_warnings() as warnings:
        try:
            if path.suffix.lower() == ".mjb":
                return mujoco.MjModel.from_binary_path(bytes(path))
            if not _KEEPS_SOURCES:
                return mujoco.MjModel.from_xml_path(bytes(path))
            # An MJZ mounts its meshes in the VFS while it is parsed, and compiling needs them.
            with mujoco.MjVfs() as vfs:
                return remember(_parsed(path, vfs).compile(vfs=vfs), str(path))
        except UnicodeDecodeError as error:
            # MuJoCo's message, which may be a mere warning, has quoted a name or a path.
            cause = " ".join(error.object.decode(errors="backslashreplace").split())
            raise errors.Error(
                f"Cannot load the model {path}: {cause}. A name in that message is not UTF-8. "
                "Save the model, and name its files, in UTF-8."
            ) from error
        except (ValueError, mujoco.FatalError) as error:
            cause = " ".join(". ".join([*warnings, str(error)]).split())
            if "\\" in str(path):
                cause += ". MuJoCo takes a backslash in a path for a slash, so rename it."
            raise errors.Error(f"Cannot load the model {path}: {cause}") from error


def resolve(model: mujoco.MjModel | mujoco.MjSpec | str | os.PathLike[str]) -> mujoco.MjModel:
    """Returns the `MjModel` of an `MjModel`, an `MjSpec` or a path."""
    if isinstance(model, str | os.PathLike):
        return load(pathlib.Path(model).expanduser())
    if isinstance(model, mujoco.MjSpec):
        spec = model.copy()
        return remember(spec.compile(), lambda _: spec)
    if not isinstance(model, mujoco.MjModel):
        raise errors.Error(f"Give an MjModel, an MjSpec or a path, not {type(model).__name__}.")
    return model


def name_of(model: mujoco.MjModel) -> str:
    """Returns the model's own name, which is the first of its `names`."""
    return labels.read_name(model.names, 0)


def remember(model: mujoco.MjModel, source: SourceLoader | str | None) -> mujoco.MjModel:
    """Records a model's source, unless it already has one, and returns the model."""
    if source and _KEEPS_SOURCES:
        _sources.setdefault(model, _in_file(source) if isinstance(source, str) else source)
    return model


def source_of(model: mujoco.MjModel) -> SourceLoader | None:
    return _sources.get(model)


def to_mjb(model: mujoco.MjModel) -> np.ndarray:
    """Returns the bytes of an MJB of the model, with its assets embedded."""
    whole = mujoco.mj_embedAssets(model) if _KEEPS_SOURCES else model
    buffer = np.empty(mujoco.mj_sizeModel(whole), np.uint8)
    mujoco.mj_saveModel(whole, None, buffer)
    return buffer


def from_mjb(data: bytes) -> mujoco.MjModel:
    with mujoco_log.captured_warnings():
        return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": data})


def to_mjz(model: mujoco.MjModel, source: SourceLoader) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns a model's source as MJZ bytes, and the edits that restore the exact model from it.

    The edits are the fields in which the model differs from the compiled MJZ. They are needed
    because an MJZ rounds its numbers, and lacks changes that were made after compiling.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        mujoco.MjVfs() as vfs,
        mujoco_log.captured_warnings(),
    ):
        path = pathlib.Path(folder, "model.mjz")
        data = source(vfs)
        if isinstance(data, mujoco.MjSpec):
            # MuJoCo refuses a VFS for a spec that has been given its assets as bytes.
            data.encode(str(path), data.compile() if data.assets else data.compile(vfs=vfs))
            data = path.read_bytes()
    live = _fields(mujoco.mj_embedAssets(model))
    rebuilt = _fields(from_mjz(data, {}))
    edits = {name: value for name, value in live.items() if not _same(value, rebuilt[name])}
    misfits = [name for name, value in edits.items() if value.shape != rebuilt[name].shape]
    if misfits:
        raise errors.Error(f"its files now give another {misfits[0]}")
    return np.frombuffer(data, np.uint8), edits


def from_mjz(data: bytes, edits: Mapping[str, np.ndarray]) -> mujoco.MjModel:
    """Compiles an MJZ, and applies the edits from `to_mjz`.

    An edit whose field is missing or has another shape is skipped. That can happen in another
    version of MuJoCo.
    """
    if not _KEEPS_SOURCES:
        raise errors.Error(f"MuJoCo {mujoco.__version__} cannot load the model's source.")
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.mjz")
        path.write_bytes(data)
        model = remember(mujoco.mj_embedAssets(load(path)), lambda _: data)
    fields = _fields(model)
    for name, value in edits.items():
        if name in fields and fields[name].shape == value.shape:
            set_field(model, name, value if value.ndim else value.item())
    return model


def get_field(model: mujoco.MjModel, name: str) -> Any:
    """Returns a field by its dotted name, such as `opt.gravity`, or None if there is none."""
    return functools.reduce(lambda part, key: getattr(part, key, None), name.split("."), model)


def set_field(model: mujoco.MjModel, name: str, value: npt.ArrayLike) -> None:
    owner, _, field = name.rpartition(".")
    setattr(get_field(model, owner) if owner else model, field, value)


def _in_file(name: str) -> SourceLoader:
    path = pathlib.Path(name).absolute()
    if path.suffix.lower() == ".mjz":
        return lambda _: path.read_bytes()
    return functools.partial(_parsed, path)


def _parsed(path: pathlib.Path, vfs: "mujoco.MjVfs") -> mujoco.MjSpec:
    # MuJoCo chooses its parser by the suffix, which it recognises only in lower case.
    name = bytes(path.with_suffix(path.suffix.lower()))
    if name != bytes(path):
        vfs[name] = path.read_bytes()
    return mujoco.MjSpec.from_file(name, vfs=vfs)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def _fields(
    part: mujoco.MjModel | mujoco.MjOption | mujoco.MjVisual | mujoco.MjStatistic, prefix: str = ""
) -> dict[str, np.ndarray]:
    """Returns every writable numeric field by its dotted name, except those of names and paths."""
    found = {}
    for name, member in vars(type(part)).items():
        if name.startswith(("_", "name")) or "path" in name or not isinstance(member, property):
            continue
        value = getattr(part, name)
        if isinstance(value, np.ndarray | int | float):
            if member.fset:
                found[prefix + name] = np.asarray(value)
        elif prefix == "vis." or name in ("opt", "vis", "stat"):
            found |= _fields(value, f"{prefix}{name}.")
    return found


class PackedSource(NamedTuple):
    """A model's source as an MJZ, and the fields in which the model differs from it."""

    mjz: np.ndarray
    edits: dict[str, np.ndarray]


def packed_source_of(model: mujoco.MjModel) -> PackedSource | None:
    """Returns the model's source, or None if it is unknown or cannot be packed."""
    with contextlib.suppress(errors.Error, OSError, ValueError, mujoco.FatalError):
        if source := source_of(model):
            return PackedSource(*to_mjz(model, source))
    return None


def load_stored(
    mjb: Callable[[], np.ndarray | None],
    arrays: Callable[[], np.ndarray | None],
    source: Callable[[], PackedSource | None],
) -> mujoco.MjModel | None:
    """Returns the model from the best form that this MuJoCo can load, or None if there is none.

    Each argument fetches one form, or returns None if that is missing or damaged. If the result
    lacks a part of the original, a warning names it.
    """
    with contextlib.suppress(ValueError, mujoco.FatalError):
        if (data := mjb()) is not None:
            return from_mjb(data.tobytes())
    # This is imported late, so that a trainer, which only stores models, does not wait for it.
    from batchstudio.history.model.rebuilder import rebuild

    rebuilt = None
    if (data := arrays()) is not None:
        with contextlib.suppress(errors.Error):
            rebuilt = rebuild(data.tobytes())
    if (rebuilt is None or rebuilt.lost) and (kept := source()) is not None:
        with contextlib.suppress(errors.Error):
            return from_mjz(kept.mjz.tobytes(), kept.edits)
    if rebuilt is None:
        return None
    if rebuilt.lost:
        warnings.warn(
            f"The model was stored by another version of MuJoCo, and {mujoco.__version__} has "
            f"rebuilt it without: {', '.join(rebuilt.lost)}. To have all of it, give the model's "
            "file with --model.",
            stacklevel=2,
        )
    return rebuilt.model

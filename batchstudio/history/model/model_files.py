"""Loads models from their files, and stores them so that any version of MuJoCo opens them.

A model is stored as an MJB, which is exact in its own version, and an index of the arrays in it,
from which other versions rebuild it. Arrays cannot give back a plugin, a flex's elasticity or a
signed distance field, so a model with one of those is also stored as its source, in an MJZ.
"""

import contextlib
import functools
import hashlib
import os
import pathlib
import tempfile
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.model import model_arrays, mujoco_log
from batchstudio.history.model.model_arrays import Fields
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
    with mujoco_log.captured_warnings() as messages:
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
            cause = " ".join(". ".join([*messages, str(error)]).split())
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


def pack(model: mujoco.MjModel, for_version: str | None = None) -> dict[str, np.ndarray]:
    """Returns the bytes of the files that store a model, by their names.

    If the reader's version of MuJoCo is given and could not load the MJB, only the arrays that it
    needs take its place. For a robot with meshes, those are a quarter of it.
    """
    files, edits = {}, {}
    whole = _with_assets(model)
    if _needs_source(model) and (source := source_of(model)):
        # The model's files may be gone, or may have changed. The rest is of use without them.
        with contextlib.suppress(errors.Error, OSError, ValueError, mujoco.FatalError):
            files["mjz"], edits = _to_mjz(whole, source)
    fields = model_arrays.needed_fields(whole)
    if for_version is None or is_this_release(for_version):
        data = files["mjb"] = _to_mjb(whole)
    else:
        data = files["arrays"] = b"".join(map(np.ndarray.tobytes, (fields | edits).values()))
    files["index"] = model_arrays.make_index(data, fields, edits)
    return {name: np.frombuffer(each, np.uint8) for name, each in files.items()}


def unpack(
    read: Callable[[str], np.ndarray | None], owner: str, read_edits: Callable[[], Fields] = dict
) -> mujoco.MjModel:
    """Undoes `pack`, as well as this MuJoCo can. If a part is lost, a warning names it.

    Args:
        read: Returns one of the files, or None if it is missing or damaged.
        owner: Whose model it is, for the error if it cannot be loaded.
        read_edits: Returns the source's edits, for a recording before format 4.
    """
    files = functools.cache(lambda name: b"" if (file := read(name)) is None else file.tobytes())
    try:
        with mujoco_log.captured_warnings():
            model = mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": files("mjb")})
    except (ValueError, mujoco.FatalError):
        model = _from_other_version(files, owner, read_edits)
    if _needs_source(model) and (mjz := files("mjz")):
        remember(model, lambda _: mjz)
    return model


def fingerprint(model: mujoco.MjModel) -> str:
    """Returns a hash of the whole model, as hexadecimal digits."""
    return hashlib.sha256(_to_mjb(_with_assets(model))).hexdigest()[:16]


def is_this_release(version: str) -> bool:
    """Returns whether a version of MuJoCo is the running one, but for its last number."""
    return version.split(".")[:2] == mujoco.__version__.split(".")[:2]


def _from_other_version(
    files: Callable[[str], bytes], owner: str, read_edits: Callable[[], Fields]
) -> mujoco.MjModel:
    """Rebuilds a model from its arrays. If that loses a part, it compiles the source instead."""
    # This is imported late, so that a trainer, which only stores models, does not wait for it.
    from batchstudio.history.model import rebuilder

    edits, rebuilt, cause = {}, None, "Its files are missing or damaged."
    try:
        if files("index") and (data := files("mjb") or files("arrays")):
            arrays = model_arrays.from_index(files("index"), data)
            edits = arrays.edits
            rebuilt = rebuilder.rebuild(arrays)
        elif files("npz"):
            rebuilt = rebuilder.rebuild(model_arrays.from_npz(files("npz")))
    except errors.Error as error:
        cause = str(error)
    if (rebuilt is None or rebuilt.lost) and _KEEPS_SOURCES and files("mjz"):
        with contextlib.suppress(errors.Error):
            return _from_mjz(files("mjz"), edits or read_edits())
    if rebuilt is None:
        raise errors.Error(
            f"The model of {owner} cannot be loaded by MuJoCo {mujoco.__version__}. {cause} "
            "You can give the model's file with --model."
        )
    if rebuilt.lost:
        warnings.warn(
            f"The model was stored by another version of MuJoCo, and {mujoco.__version__} has "
            f"rebuilt it without: {', '.join(rebuilt.lost)}. To have all of it, give the model's "
            "file with --model.",
            stacklevel=3,
        )
    return rebuilt.model


def _needs_source(model: mujoco.MjModel) -> bool:
    """Returns whether a model has a part that cannot be rebuilt from its arrays."""
    has_sdf = (model.geom_type == int(mujoco.mjtGeom.mjGEOM_SDF)).any() or getattr(model, "noct", 0)
    return bool(model.nplugin or model.nflex or has_sdf)


def _with_assets(model: mujoco.MjModel) -> mujoco.MjModel:
    # If a texture's file has gone, the rest is still worth keeping.
    with contextlib.suppress(ValueError, mujoco.FatalError):
        return mujoco.mj_embedAssets(model) if _KEEPS_SOURCES else model
    return model


def _to_mjb(model: mujoco.MjModel) -> bytes:
    buffer = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.tobytes()


def _to_mjz(model: mujoco.MjModel, source: SourceLoader) -> tuple[bytes, Fields]:
    """Returns a model's source as an MJZ, and the edits that restore the exact model from it.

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
    compiled = _editable_fields(_from_mjz(data, {}))
    edits = {}
    for name, value in _editable_fields(model).items():
        if value.shape != compiled[name].shape:
            raise errors.Error(f"The model's files now give another {name}.")
        if value.tobytes() != compiled[name].tobytes():
            edits[name] = value
    return data, edits


def _from_mjz(data: bytes, edits: Fields) -> mujoco.MjModel:
    """Compiles an MJZ. It skips an edit whose field this MuJoCo lacks, or has in another shape."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.mjz")
        path.write_bytes(data)
        model = remember(mujoco.mj_embedAssets(load(path)), lambda _: data)
    fields = _editable_fields(model)
    for name, value in edits.items():
        if name in fields and fields[name].shape == value.shape:
            model_arrays.set_field(model, name, value if value.ndim else value.item())
    return model


def _editable_fields(model: mujoco.MjModel) -> Fields:
    fields = model_arrays.fields_of(model, only_settable=True)
    return {name: v for name, v in fields if not name.startswith("name") and "path" not in name}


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

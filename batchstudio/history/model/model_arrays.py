"""A model as its named arrays, which any version of MuJoCo can read.

An MJB loads only in the version that wrote it, but it has every array of the model as plain bytes.
An index that says where each one is makes it readable anywhere, and `rebuilder` makes a model of
those arrays again. Recordings before format 4 have the arrays in an `.npz` file instead.

An index is made on a thread inside somebody's trainer, so that changes nothing process-wide.
"""

import contextlib
import functools
import io
import math
import operator
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio import errors
from batchstudio.history.schema import json_text
from batchstudio.history.schema.json_text import Json

Fields = dict[str, np.ndarray]
"""Fields of a model by their dotted names, such as `body_mass` or `opt.gravity`."""

# The compiler derives these fields from the others, and they are most of a model with meshes.
_DERIVED_PREFIXES = (
    *("bvh_", "oct_", "mesh_poly", "mesh_hull", "mesh_extrema"),
    *("B_", "C_", "D_", "M_", "map", "efm", "ten_J", "names_map", "signature"),
)
# What reading a damaged zip file, array or header raises.
_READ_ERRORS = (
    *(zipfile.BadZipFile, EOFError, OSError, RuntimeError, OverflowError),
    *(ValueError, KeyError, TypeError, AttributeError),
)


class ModelArrays(NamedTuple):
    """What was stored of a model. The arrays may be read-only.

    Attributes:
        version: The version of MuJoCo that stored it, such as "3.11.0".
        fields: Its fields, such as `geom_size`, `nq` and `opt.gravity`. A single number is an array
            with no axes, and text is an array of bytes.
        enums: The number of each member of each enum in that version, such as
            `enums["mjtGeom"]["mjGEOM_BOX"]`.
        edits: The fields in which it differs from its compiled source, if that was stored too.
    """

    version: str
    fields: Fields
    enums: dict[str, dict[str, int]]
    edits: Fields


def needed_fields(model: mujoco.MjModel) -> Fields:
    """Returns the fields from which a model can be rebuilt."""
    return {
        name: value
        for name, value in fields_of(model)
        if not name.startswith(_DERIVED_PREFIXES) and name != "paths"
    }


def make_index(data: bytes, fields: Fields, edits: Fields) -> bytes:
    """Returns the JSON that says where in `data`, such as an MJB, the arrays of a model are."""
    index = {
        "mujoco": mujoco.__version__,
        "fields": _locate(data, fields),
        "edits": _locate(data, edits),
        "enums": installed_enums(),
    }
    return json_text.for_file(index).encode()


def _locate(data: bytes, fields: Fields) -> dict[str, Json]:
    """Searches for each array's bytes, so that no version's layout of an MJB has to be known."""
    entries: dict[str, Json] = {}
    cursor = 0
    for name, value in fields.items():
        offset, wanted = -1, value.tobytes()
        if value.ndim:
            # An MJB has nearly all arrays in the order in which the bindings list them.
            offset = data.find(wanted, cursor)
            offset = data.find(wanted) if offset < 0 else offset
        entries[name] = {"dtype": value.dtype.str, "shape": value.shape} | (
            {"value": value.tolist()} if offset < 0 else {"offset": offset}
        )
        cursor = cursor if offset < 0 else offset + len(wanted)
    return entries


def from_index(index: bytes, data: bytes) -> ModelArrays:
    """Undoes `make_index`. Raises `Error` if the index is damaged, or does not fit `data`."""
    with _reporting_damage():
        header = json_text.from_file(index)
        fields, edits = (_read_entries(data, header[table]) for table in ("fields", "edits"))
        return ModelArrays(str(header["mujoco"]), fields, _enums_in(header), edits)


def _read_entries(data: bytes, entries: Mapping[str, Any]) -> Fields:
    fields = {}
    for name, entry in entries.items():
        dtype, shape = _plain(np.dtype(entry["dtype"])), entry["shape"]
        if "offset" in entry:
            fields[name] = _view(data, dtype, shape, entry["offset"])
        else:
            fields[name] = np.array(entry["value"], dtype).reshape(shape)
    # The arrays are views, which may overlap. Copies of them must not take any amount of memory.
    if sum(fields[name].nbytes for name in fields if "offset" in entries[name]) > len(data):
        raise ValueError("its arrays are larger than the file")
    return fields


def from_npz(data: bytes) -> ModelArrays:
    """Reads the `.npz` file of a recording before format 4. Raises `Error` if it is damaged."""
    with _reporting_damage(), zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        # With this check, no file can unpack to more than its own size.
        compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
        if compressed or sum(member.compress_size for member in members) > len(data):
            raise ValueError("its arrays are compressed, or are larger than the file")
        fields = {
            member.filename.removesuffix(".npy"): _read_npy(archive.read(member))
            for member in members
        }
        if "header" not in fields:
            raise ValueError("it has no header")
        header = json_text.from_file(fields.pop("header").tobytes())
        for name, number in header["numbers"].items():
            fields[name] = np.array(number, float if isinstance(number, float) else np.int64)
        for name, (dtype, shape) in header["empty"].items():
            fields[name] = np.empty(0, dtype).reshape(shape)
        return ModelArrays(str(header["mujoco"]), fields, _enums_in(header), {})


def _read_npy(data: bytes) -> np.ndarray:
    """Reads a `.npy` file. Unlike `np.load`, it does not allocate whatever the header asks for."""
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if fortran_order:
        raise ValueError("it has an array in Fortran's order")
    return _view(data, _plain(dtype), shape, file.tell())


def _view(data: bytes, dtype: np.dtype, shape: Sequence[int], offset: int) -> np.ndarray:
    return np.frombuffer(data, dtype, math.prod(map(operator.index, shape)), offset).reshape(shape)


def _plain(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biuf":
        raise ValueError("it has an array that is not of plain numbers")
    return dtype


def _enums_in(header: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    return {
        enum: {member: int(number) for member, number in numbers.items()}
        for enum, numbers in header["enums"].items()
    }


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise damaged(errors.describe(error)) from error


def damaged(cause: str) -> errors.Error:
    """Returns the error for a stored model that makes no sense."""
    return errors.Error(f"The stored model is damaged ({cause}). Copy it again from its source.")


def parse_version(version: str) -> tuple[int, ...]:
    """Returns a version such as "3.11.0" as numbers that can be compared."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def gap_sign(version: tuple[int, ...]) -> int:
    """Returns how many times its `gap` to add to a `margin` that comes from a version of MuJoCo.

    Forces used to start at `margin - gap`. Since 3.9 they start at `margin`.
    """
    return (version >= (3, 9)) - (parse_version(mujoco.__version__) >= (3, 9))


def get_field(model: mujoco.MjModel, name: str) -> Any:
    """Returns a field by its dotted name, such as `opt.gravity`, or None if there is none."""
    return functools.reduce(lambda part, key: getattr(part, key, None), name.split("."), model)


def set_field(model: mujoco.MjModel, name: str, value: npt.ArrayLike) -> None:
    owner, _, field = name.rpartition(".")
    setattr(get_field(model, owner) if owner else model, field, value)


def fields_of(
    part: object, prefix: str = "", *, only_settable: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each field of a model by its dotted name. Arrays are views of the model's memory."""
    for name, member in vars(type(part)).items():
        if name.startswith("_") or not isinstance(member, property):
            continue
        value = getattr(part, name)
        if isinstance(value, bytes):
            value = np.frombuffer(value, np.uint8)
        if isinstance(value, np.ndarray | int | float):
            if member.fset or not only_settable:
                yield prefix + name, np.asarray(value)
        elif prefix == "vis." or name in ("opt", "vis", "stat"):
            yield from fields_of(value, f"{prefix}{name}.", only_settable=only_settable)


@functools.cache
def installed_enums() -> dict[str, dict[str, int]]:
    """Returns the number of each member of each enum in the MuJoCo that is running."""
    return {
        name: {member: int(value) for member, value in enum.__members__.items()}
        for name, enum in list(vars(mujoco).items())
        if name.startswith("mjt") and hasattr(enum, "__members__")
    }

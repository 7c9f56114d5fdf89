"""Stores a model as its named arrays, in a file that any version of MuJoCo can read.

An MJB loads only in the version that wrote it, and a model's source cannot always be had. This
file needs neither. It is an uncompressed `.npz` with one array for each field of the `MjModel`,
and a JSON header. The package `rebuilding` makes a model from it again.

`pack` runs on a thread inside somebody's trainer, so it changes nothing process-wide.
"""

import contextlib
import functools
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.schema import json_text
from batchstudio.history.schema.labels import read_name, read_names

FORMAT = 1

_HEADER = "header"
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
    """The contents of a file from `pack`.

    Attributes:
        version: The version of MuJoCo that wrote the file, such as "3.11.0".
        fields: The model's fields by their dotted names, such as `geom_size`, `nq` and
            `opt.gravity`. A single number is an array with no axes, and text is an array of bytes.
        enums: The number of each member of each enum in that version, such as
            `enums["mjtGeom"]["mjGEOM_BOX"]`.
    """

    version: str
    fields: dict[str, np.ndarray]
    enums: dict[str, dict[str, int]]


def pack(model: mujoco.MjModel) -> np.ndarray:
    """Returns the bytes of a file that holds the model, as an array of `uint8`."""
    if hasattr(mujoco, "mj_embedAssets"):
        # If a texture's file has gone, the rest is still worth keeping. `rebuild` names the loss.
        with contextlib.suppress(ValueError, mujoco.FatalError):
            model = mujoco.mj_embedAssets(model)
    arrays: dict[str, np.ndarray] = {}
    numbers: dict[str, int | float] = {}
    # Most arrays of a small model are empty, and each member of a zip file costs time and room.
    empty: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, value in fields_of(model):
        # Paths would tell whoever gets a recording about the folders of its author.
        if name.startswith(_DERIVED_PREFIXES) or name == "paths":
            continue
        if value.ndim == 0:
            numbers[name] = value.item()
        elif value.size == 0:
            empty[name] = (value.dtype.str, value.shape)
        else:
            arrays[name] = value
    header = {
        "format": FORMAT,
        "mujoco": mujoco.__version__,
        "numbers": numbers,
        "empty": empty,
        "enums": installed_enums(),
    }
    arrays[_HEADER] = np.frombuffer(json_text.for_file(header).encode(), np.uint8)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, value, version=(1, 0), allow_pickle=False)
    return np.frombuffer(file.getbuffer(), np.uint8)


def unpack(data: bytes) -> ModelArrays:
    """Reads a file from `pack`. The arrays are copies, which the caller may change.

    Raises:
        errors.Error: The bytes are damaged, or are in a newer format.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            # With this check, no file can unpack to more than its own size.
            compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
            if compressed or sum(member.compress_size for member in members) > len(data):
                raise ValueError("its arrays are compressed, or are larger than the file")
            fields = {
                member.filename.removesuffix(".npy"): _read_array(archive.read(member))
                for member in members
            }
        if _HEADER not in fields:
            raise ValueError("it has no header")
        header = json_text.from_file(fields.pop(_HEADER).tobytes())
        if header["format"] > FORMAT:
            raise errors.Error(
                f"The stored model is in format {header['format']}, and this batchstudio reads "
                f"format {FORMAT}. Upgrade batchstudio."
            )
        for name, number in header["numbers"].items():
            fields[name] = np.array(number, float if isinstance(number, float) else np.int64)
        for name, (dtype, shape) in header["empty"].items():
            fields[name] = np.empty(0, dtype).reshape(shape)
        enums = {
            enum: {member: int(number) for member, number in numbers.items()}
            for enum, numbers in header["enums"].items()
        }
        return ModelArrays(str(header["mujoco"]), fields, enums)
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


def fields_of(part: object, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yields each field of a model by its dotted name. Arrays are views of the model's memory."""
    for name, member in vars(type(part)).items():
        if name.startswith("_") or not isinstance(member, property):
            continue
        value = getattr(part, name)
        if isinstance(value, bytes):
            yield prefix + name, np.frombuffer(value, np.uint8)
        elif isinstance(value, np.ndarray | int | float):
            yield prefix + name, np.asarray(value)
        elif prefix == "vis." or name in ("opt", "vis", "stat"):
            yield from fields_of(value, f"{prefix}{name}.")


@functools.cache
def installed_enums() -> dict[str, dict[str, int]]:
    """Returns the number of each member of each enum in the MuJoCo that is running."""
    return {
        name: {member: int(value) for member, value in enum.__members__.items()}
        for name, enum in list(vars(mujoco).items())
        if name.startswith("mjt") and hasattr(enum, "__members__")
    }


def _read_array(data: bytes) -> np.ndarray:
    """Reads a `.npy` file. Unlike `np.load`, it does not allocate whatever the header asks for."""
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if fortran_order or dtype.kind not in "biuf":
        raise ValueError("it has an array that is not of plain numbers")
    return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape).copy()


KINDS = {
    "body": "body",
    "jnt": "joint",
    "geom": "geom",
    "site": "site",
    "cam": "camera",
    "light": "light",
    "flex": "flex",
    "mesh": "mesh",
    "skin": "skin",
    "hfield": "height field",
    "tex": "texture",
    "mat": "material",
    "pair": "pair",
    "exclude": "exclude",
    "eq": "equality",
    "tendon": "tendon",
    "actuator": "actuator",
    "sensor": "sensor",
    "numeric": "numeric",
    "text": "text",
    "tuple": "tuple",
    "key": "keyframe",
}
"""Each kind of object, by the prefix of its fields in `MjModel`, with our word for it."""

_MAX_NAMES_IN_PHRASE = 4


class StoredModel:
    """The fields of a stored model, which the steps of rebuilding read and adapt in place.

    Attributes:
        version: The version of MuJoCo that wrote the model.
        fields: The arrays by their dotted names. `stored[name]` is short for `fields[name]`.
        enums: The numbers of the enums' members in that version.
        name: The model's own name.
        names: The names of the objects of each kind. An object with no name has "".
        lost: A phrase for each thing that cannot be carried.
    """

    def __init__(self, arrays: ModelArrays) -> None:
        self.version = parse_version(arrays.version)
        self.fields = arrays.fields
        self.enums = arrays.enums
        names = self["names"].tobytes()
        self.name = read_name(names, 0)
        self.names = {kind: read_names(names, self[f"name_{kind}adr"]) for kind in KINDS}
        self.lost: list[str] = []

    def __getitem__(self, field: str) -> np.ndarray:
        if field not in self.fields:
            raise damaged(f"it has no {field}")
        return self.fields[field]

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    def ids(self, kind: str) -> range:
        """Returns the ids of all objects of a kind."""
        return range(len(self.names[kind]))

    def spec_name(self, kind: str, index: int | np.integer) -> str:
        """Returns an object's name in the spec.

        The parts of a spec refer to each other by name, so an object with no name is given one.
        It is taken away again after compiling.
        """
        if not 0 <= index < len(self.names[kind]):
            raise damaged(f"it refers to {KINDS[kind]} {index}, which it lacks")
        return self.names[kind][index] or f"unnamed:{kind}:{index}"

    def rows(self, field: str, start: int | np.integer, count: int | np.integer) -> np.ndarray:
        """Returns a view of one object's rows of a field that all objects of its kind share."""
        values = self[field]
        if count and not 0 <= int(start) <= int(start) + int(count) <= len(values):
            raise damaged(f"its {field} is too short")
        return values[int(start) : int(start) + int(count)]

    def copy_to(self, element: object, index: int, /, **fields: str) -> None:
        """Sets attributes of a spec's element from one row of the fields that are named.

        An attribute or field that one of the two versions lacks is skipped.
        """
        for attribute, field in fields.items():
            if field in self and hasattr(element, attribute):
                setattr(element, attribute, self[field][index].tolist())

    def lose(self, part: str, kind: str, ids: Iterable[int | np.integer]) -> None:
        """Notes that a part of some objects is lost, or the objects themselves if `part` is "".

        The phrase reads like "the plugin of actuator grip". An object with no name goes by its id.
        """
        labels = [self.names[kind][index] or str(index) for index in ids]
        start = f"the {part} of" if part else "the"
        if len(labels) > _MAX_NAMES_IN_PHRASE:
            self.lost.append(f"{start} {KINDS[kind]} {labels[0]} and {len(labels) - 1} more")
        else:
            self.lost += [f"{start} {KINDS[kind]} {label}" for label in labels]

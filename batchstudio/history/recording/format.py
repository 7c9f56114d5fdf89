"""The parts of the format that the writer and the reader share: the header and the arrays."""

import functools
import hashlib
import json
import math
import os
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchstudio import errors
from batchstudio.cores import usable_cores

if TYPE_CHECKING:
    import tensorstore

VERSION = 2
"""The newest format. A recording whose models never change is written as format 1."""
ATTRIBUTE = "batchstudio"
MAX_CHUNK_BYTES = 1 << 28

_MAX_HEADER_BYTES = 1 << 26
_MAX_PART_LENGTH = 120
_SAFE_PART = re.compile(r"(?!zarr\.json$|\.|__)[A-Za-z0-9_.%-]+")
_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "zstd", "configuration": {"level": 1, "checksum": False}},
    {"name": "crc32c"},
]


def paths(names: Iterable[str]) -> dict[str, str]:
    """Returns the path of each name's array within its group. A `/` makes a subgroup."""
    split = {name: name.split("/") for name in names}
    prefixes = {tuple(parts[:end]) for parts in split.values() for end in range(1, len(parts) + 1)}
    groups = {prefix[:-1] for prefix in prefixes}
    # Some file systems ignore case. If two names differ only in case, capitals are escaped too.
    folded = [tuple(part.lower() for part in prefix) for prefix in prefixes]
    unsafe = "[^a-z0-9_.-]" if len(set(folded)) < len(folded) else "[^A-Za-z0-9_.-]"
    found = {}
    for name, parts in split.items():
        escaped = [_escaped(part, unsafe) for part in parts]
        # A path cannot be both a group and an array, so such an array goes inside the group.
        if tuple(parts) in groups:
            escaped.append("%")
        found[name] = "/".join(escaped)
    return found


def _escaped(part: str, unsafe: str) -> str:
    """Returns one part of a path as a safe file name: percent-encoded, and shortened if long."""

    def encode(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    text = re.sub(rf"{unsafe}|^\.|\.$|^_(?=_)|^z(?=arr\.json$)", encode, part) or "%-"
    if len(text) > _MAX_PART_LENGTH:
        return f"{text[:80]}%-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return text


def stays_inside(path: str) -> bool:
    """Returns whether a path from a header has only safe parts, so it cannot leave its group."""
    return all(_SAFE_PART.fullmatch(part) for part in path.split("/"))


def write_group(folder: pathlib.Path, header: dict[str, Any] | None = None) -> None:
    """Replaces a group's metadata atomically, so that a reader never sees half of it."""
    attributes = {} if header is None else {ATTRIBUTE: header}
    text = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes})
    folder.mkdir(exist_ok=True)
    draft = folder / ".zarr.json.draft"
    try:
        draft.write_text(text)
        os.replace(draft, folder / "zarr.json")
    finally:
        draft.unlink(missing_ok=True)


def read_header(folder: pathlib.Path) -> dict[str, Any]:
    """Returns the header without validating it. Raises `Error` if the folder is no recording."""
    if not folder.exists():
        raise errors.Error(f"The recording {folder} does not exist. Check the path.")
    try:
        with (folder / "zarr.json").open("rb") as file:
            return dict(json.loads(file.read(_MAX_HEADER_BYTES))["attributes"][ATTRIBUTE])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise errors.Error(
            f"{folder} is not a recording: it has no readable zarr.json with a {ATTRIBUTE!r} "
            "attribute. Give the folder that `record` or `save` wrote."
        ) from error


def create_array(
    folder: pathlib.Path, like: np.ndarray, chunk: Sequence[int], axes: Sequence[str] = ()
) -> "tensorstore.Future[tensorstore.TensorStore]":
    """Starts to create an array with the shape and type of `like`, and returns the future."""
    metadata = {
        "shape": list(like.shape),
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [max(n, 1) for n in chunk]},
        },
        "codecs": _CODECS,
        "dimension_names": [*axes, *[None] * (len(like.shape) - len(axes))],
    }
    return _open(folder, {"metadata": metadata}, create=True, dtype=np.dtype(like.dtype))


def open_array(
    folder: pathlib.Path, *, write: bool = False
) -> "tensorstore.Future[tensorstore.TensorStore]":
    """Starts to open an array, and returns the future."""
    more = {"context": _half_the_cores()} if write else {}
    return _open(folder, {}, open=True, read=True, write=write, **more)


@functools.cache
def _half_the_cores() -> "tensorstore.Context":
    """Returns a context that limits writing to half the cores.

    A writer that uses every core slows down the simulation that it records.
    """
    import tensorstore

    limit = {"limit": max(usable_cores() // 2, 1)}
    return tensorstore.Context({"data_copy_concurrency": limit, "file_io_concurrency": limit})


def chunk_shape(array: "tensorstore.TensorStore") -> tuple[int, ...]:
    """Returns the shape of the chunks in which an open array is read."""
    return _sizes(array.chunk_layout.read_chunk)


def _sizes(grid: "tensorstore.ChunkLayout.Grid") -> tuple[int, ...]:
    # TensorStore uses None for a size that is not known yet. An open array has no such size.
    return tuple(size or 0 for size in grid.shape or ())


def chunk_bytes(array: "tensorstore.TensorStore") -> int:
    return math.prod(_sizes(array.chunk_layout.write_chunk)) * array.dtype.numpy_dtype.itemsize


def _open(
    folder: pathlib.Path, more: dict[str, Any], **mode: Any
) -> "tensorstore.Future[tensorstore.TensorStore]":
    import tensorstore

    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder}/", "file_io_sync": False},
        # These two make a lost chunk an error. Otherwise it would be read as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    return tensorstore.open(spec | more, **mode)

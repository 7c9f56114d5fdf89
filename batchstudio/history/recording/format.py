"""The parts of the format that the writer and the reader share: the header and the arrays."""

import functools
import hashlib
import math
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchstudio.base.machine import usable_cores
from batchstudio.history.recording.files import ATTRIBUTE, KeyValueStore, sync
from batchstudio.history.schema import json_text

if TYPE_CHECKING:
    import tensorstore

VERSION = 3
"""The newest format. A recording is written in the oldest format that has all that it needs."""
SHARED_MODELS = "models"
"""The folder of a run that has the models which its clips share."""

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

    text = re.sub(rf"{unsafe}|^\.|\.$|^_(?=_)|^z(?=arr\.json$)|\.(?=__lock$)", encode, part) or "%-"
    if len(text) > _MAX_PART_LENGTH:
        return f"{text[:80]}%-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return text


def stays_inside(path: str) -> bool:
    """Returns whether a path from a header has only safe parts, so it cannot leave its group."""
    return all(_SAFE_PART.fullmatch(part) for part in path.split("/"))


def write_group(folder: pathlib.Path, header: dict[str, Any] | None = None) -> None:
    """Replaces a group's metadata atomically, so that no reader or power cut finds half of it."""
    attributes = {} if header is None else {ATTRIBUTE: header}
    text = json_text.for_file({"zarr_format": 3, "node_type": "group", "attributes": attributes})
    folder.mkdir(exist_ok=True)
    draft = folder / ".zarr.json.draft"
    try:
        draft.write_text(text)
        sync(draft)
        os.replace(draft, folder / "zarr.json")
        sync(folder)
    finally:
        draft.unlink(missing_ok=True)


def create_array(
    store: KeyValueStore,
    like: np.ndarray,
    chunk: Sequence[int],
    axes: Sequence[str] = (),
    shard: Sequence[int] | None = None,
) -> "tensorstore.Future[tensorstore.TensorStore]":
    """Starts to create an array with the shape and type of `like`, and returns the future.

    A file has one chunk, or else all the chunks of one `shard`.
    """
    metadata: dict[str, object] = {
        "shape": list(like.shape),
        "chunk_grid": {"name": "regular", "configuration": _chunk_option(shard or chunk)},
        "codecs": _CODECS,
        "dimension_names": [*axes, *[None] * (len(like.shape) - len(axes))],
    }
    if shard is not None:
        options = {**_chunk_option(chunk), "codecs": _CODECS}
        metadata["codecs"] = [{"name": "sharding_indexed", "configuration": options}]
        metadata["chunk_key_encoding"] = {"name": "default", "configuration": {"separator": "."}}
    return _open(store, {"metadata": metadata}, create=True, dtype=np.dtype(like.dtype))


def _chunk_option(shape: Sequence[int]) -> dict[str, list[int]]:
    return {"chunk_shape": [max(size, 1) for size in shape]}


def open_array(
    store: KeyValueStore, *, write: bool = False
) -> "tensorstore.Future[tensorstore.TensorStore]":
    """Starts to open an array, and returns the future."""
    more = {"context": _half_the_cores()} if write else {}
    return _open(store, {}, open=True, read=True, write=write, **more)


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


def file_shape(array: "tensorstore.TensorStore") -> tuple[int, ...]:
    """Returns the shape of the part of an open array that one file has."""
    return _sizes(array.chunk_layout.write_chunk)


def file_names(array: "tensorstore.TensorStore", rows: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Yields each of some rows of an array with the name of each file that has a part of it."""
    encoding = array.spec().to_json()["metadata"]["chunk_key_encoding"]
    separator = encoding.get("configuration", {}).get("separator", "/")
    length, *part = file_shape(array)
    counts = [math.ceil(size / each) for size, each in zip(array.shape[1:], part, strict=True)]
    for row in rows:
        for index in np.ndindex(*counts):
            yield row, separator.join(map(str, ["c", row // length, *index]))


def _sizes(grid: "tensorstore.ChunkLayout.Grid") -> tuple[int, ...]:
    # TensorStore uses None for a size that is not known yet. An open array has no such size.
    return tuple(size or 0 for size in grid.shape or ())


def chunk_bytes(array: "tensorstore.TensorStore") -> int:
    return math.prod(file_shape(array)) * array.dtype.numpy_dtype.itemsize


def _open(
    store: KeyValueStore, more: dict[str, Any], **mode: Any
) -> "tensorstore.Future[tensorstore.TensorStore]":
    import tensorstore

    spec = {
        "driver": "zarr3",
        "kvstore": store,
        # These two make a lost chunk an error. Otherwise it would be read as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    return tensorstore.open(spec | more, **mode)

"""What the writer and the reader share: the header, and where and how arrays are kept."""

import functools
import hashlib
import json
import math
import os
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.cores import usable_cores

VERSION = 1
ATTRIBUTE = "batchstudio"
MAX_CHUNK_BYTES = 1 << 28

_MAX_HEADER_BYTES = 1 << 26
_LONGEST_PART = 120
_PART = re.compile(r"(?!zarr\.json$|\.|__)[A-Za-z0-9_.%-]+")
_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "zstd", "configuration": {"level": 1, "checksum": False}},
    {"name": "crc32c"},
]


def paths(names: Iterable[str]) -> dict[str, str]:
    """Returns where each name's array goes within its group. A `/` makes a subgroup."""
    split = {name: name.split("/") for name in names}
    heads = {tuple(parts[:end]) for parts in split.values() for end in range(1, len(parts) + 1)}
    groups = {head[:-1] for head in heads}
    # Some file systems take two names that differ only in case for the same.
    folded = [tuple(part.lower() for part in head) for head in heads]
    unsafe = "[^a-z0-9_.-]" if len(set(folded)) < len(folded) else "[^A-Za-z0-9_.-]"
    return {
        name: "/".join(
            [_escaped(part, unsafe) for part in parts] + ["%"] * (tuple(parts) in groups)
        )
        for name, parts in split.items()
    }


def _escaped(part: str, unsafe: str) -> str:
    def code(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    text = re.sub(rf"{unsafe}|^\.|\.$|^_(?=_)|^z(?=arr\.json$)", code, part) or "%-"
    if len(text) > _LONGEST_PART:
        return f"{text[:80]}%-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return text


def stays_inside(path: str) -> bool:
    return all(_PART.fullmatch(part) for part in path.split("/"))


def write_group(folder: pathlib.Path, header: dict[str, Any] | None = None) -> None:
    """Replaces a group's metadata at a stroke, so that a reader never sees half of it."""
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
    """Returns the header as it is written, or refuses what is no recording."""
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
    folder: pathlib.Path, like: Any, chunk: Sequence[int], axes: Sequence[str] = ()
) -> Any:
    """Starts to make an array with the shape and type of `like`, and returns the future."""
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


def open_array(folder: pathlib.Path, *, write: bool = False) -> Any:
    """Starts to open an array, and returns the future."""
    more = {"context": _half_the_cores()} if write else {}
    return _open(folder, {}, open=True, read=True, write=write, **more)


@functools.cache
def _half_the_cores() -> Any:
    """A writer that takes every core at once holds up the steps that it records."""
    import tensorstore

    limit = {"limit": max(usable_cores() // 2, 1)}
    return tensorstore.Context({"data_copy_concurrency": limit, "file_io_concurrency": limit})


def chunk_bytes(array: Any) -> int:
    return math.prod(array.chunk_layout.write_chunk.shape or ()) * array.dtype.numpy_dtype.itemsize


def _open(folder: pathlib.Path, more: dict[str, Any], **mode: Any) -> Any:
    import tensorstore

    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder}/", "file_io_sync": False},
        # So that a chunk that is lost is an error, and not a run of zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    return tensorstore.open(spec | more, **mode)

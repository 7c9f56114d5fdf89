"""A recording's files, in a folder or in one zip file, and the Zarr arrays that they make up."""

import contextlib
import functools
import hashlib
import io
import math
import os
import pathlib
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import platformdirs

from batchstudio import errors
from batchstudio.base.machine import size_text, usable_cores
from batchstudio.history.schema import json_text

if TYPE_CHECKING:
    import tensorstore

VERSION = 4
"""The format that is written. Every earlier one is read too."""
SHARED_MODELS = "models"
"""The folder of a run that has the models which its clips share."""
_ATTRIBUTE = "batchstudio"
METADATA = "zarr.json"
ZIP_SUFFIX = ".zip"

MAX_CHUNK_BYTES = 256 << 20
_MAX_HEADER_BYTES = 64 << 20
# A chunk that does not compress takes a little more in its file than in memory.
_MAX_UNPACKED_BYTES = MAX_CHUNK_BYTES + (1 << 20)

KeyValueStore = Mapping[str, object]
"""TensorStore's description of where an array's files are."""

_Stamp = tuple[int, int, int]
"""A file's inode, size and time of writing. The inode alone is reused after a deletion."""

_MAX_PART_LENGTH = 120
_SAFE_PART = re.compile(r"(?!zarr\.json$|\.|__)[A-Za-z0-9_.%-]+")
_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "zstd", "configuration": {"level": 1, "checksum": False}},
    {"name": "crc32c"},
]

# TensorStore takes a backslash for a separator, needs UTF-8, and keeps `.__lock` for itself.
_UNFIT_NAME = re.compile(r"[\\\ud800-\udfff]|\.__lock\Z")


class Files:
    """The files in a folder. A file's name is its path inside that, with `/` between the parts.

    They are opened by their paths at each read, so call `check_unchanged` after reading.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self._given = path
        self.path = path.resolve()
        self._plain_path = plain_path(self.path)
        self._first_stamp = self._stamp()

    def check_unchanged(self) -> None:
        """Raises `Error` if the path no longer has the recording that it had at first."""
        if self._stamp() != self._first_stamp:
            raise errors.Error(
                f"The recording {self._given} was replaced, moved or deleted while it was open. "
                "Open it again."
            )

    def header(self) -> dict[str, Any]:
        """Returns the header without validating it. Raises `Error` if this is no recording."""
        try:
            if self.size_of(METADATA) > _MAX_HEADER_BYTES:
                raise self._too_large(METADATA, _MAX_HEADER_BYTES)
            return dict(json_text.from_file(self._metadata())["attributes"][_ATTRIBUTE])
        except PermissionError as error:
            raise errors.Error(f"Cannot read {self._given}: {error.strerror}.") from error
        except (ValueError, RecursionError, zipfile.BadZipFile) as error:
            raise errors.Error(
                f"The recording {self._given} is damaged: its {METADATA} is cut short, or is not "
                "JSON. Copy it again."
            ) from error
        except (OSError, KeyError, TypeError) as error:
            raise errors.Error(
                f"{self._given} is not a recording: it has no {METADATA} with a {_ATTRIBUTE!r} "
                "attribute. Give what `record` or `save` wrote."
            ) from error

    def store(self, folder: str) -> KeyValueStore:
        return {"driver": "file", "path": f"{self._plain_path / folder}/"}

    def size_of(self, name: str) -> int:
        """Returns the unpacked size of a file, or 0 if it is not there."""
        file = self.path / name
        return file.stat().st_size if file.is_file() else 0

    def written_at(self) -> float:
        return (self.path / METADATA).stat().st_mtime

    def size(self) -> int:
        files = (os.path.join(at, name) for at, _, names in os.walk(self.path) for name in names)
        return sum(os.path.getsize(file) for file in files if os.path.exists(file))

    def _stamp(self) -> _Stamp | None:
        # This file is written once. The header is written again whenever rows are added.
        return _stamp_of(self.path / "channels" / METADATA)

    def _metadata(self) -> bytes:
        with (self.path / METADATA).open("rb") as file:
            return file.read(_MAX_HEADER_BYTES)

    def _too_large(self, name: str, limit: int) -> errors.Error:
        return errors.Error(
            f"The recording {self._given} is damaged: its {name} takes "
            f"{size_text(self.size_of(name))}, and the limit is {size_text(limit)}. Copy it again."
        )


class _Zipped(Files):
    """The files in a zip file. They may be inside one folder there, as `zip -r` leaves them."""

    def __init__(self, path: pathlib.Path) -> None:
        super().__init__(path)
        try:
            with self._archive() as archive:
                self._sizes = {each.filename: each.file_size for each in archive.infolist()}
        except OSError as error:
            raise errors.Error(f"Cannot read {path}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise errors.Error(
                f"A name inside {path} is not UTF-8. Unzip it, and give the folder."
            ) from error
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise errors.Error(
                f"{path} is not a recording: it is neither a folder nor a whole zip file."
            ) from error
        groups = [name for name in self._sizes if name.rpartition("/")[2] == METADATA]
        if not groups and any(name.endswith(f"\\{METADATA}") for name in self._sizes):
            raise errors.Error(
                f"The paths inside {path} have backslashes. Unzip it, and give the folder."
            )
        self._root = min(groups, key=len, default="").removesuffix(METADATA)
        # TensorStore unpacks a whole file to read any of it.
        arrays = tuple(f"{self._root}{group}/" for group in ("channels", "model", "resume"))
        for name, size in self._sizes.items():
            if size > _MAX_UNPACKED_BYTES and name.startswith(arrays):
                raise self._too_large(name.removeprefix(self._root), _MAX_UNPACKED_BYTES)

    def store(self, folder: str) -> KeyValueStore:
        base = {"driver": "file", "path": str(self._plain_path)}
        return {"driver": "zip", "base": base, "path": f"{self._root}{folder}/"}

    def size_of(self, name: str) -> int:
        return self._sizes.get(self._root + name, 0)

    def written_at(self) -> float:
        # No row is ever added to a zip file.
        return 0.0

    def size(self) -> int:
        return self.path.stat().st_size

    def _stamp(self) -> _Stamp | None:
        return _stamp_of(self.path)

    def _archive(self) -> zipfile.ZipFile:
        # `zip` does not mark its names as UTF-8, and TensorStore looks them up as that.
        return zipfile.ZipFile(self.path, metadata_encoding="utf-8")

    def _metadata(self) -> bytes:
        with self._archive() as archive, archive.open(self._root + METADATA) as file:
            return file.read(_MAX_HEADER_BYTES)


def _stamp_of(file: pathlib.Path) -> _Stamp | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def at(path: pathlib.Path) -> Files:
    if not os.path.lexists(path):
        raise errors.Error(f"The recording {path} does not exist. Check the path.")
    return Files(path) if path.is_dir() else _Zipped(path)


def pack(folder: pathlib.Path, path: pathlib.Path) -> None:
    """Writes a folder's files to a zip file. They are stored as they are, being compressed."""
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                archive.write(file, file.relative_to(folder))
    sync(path)


def zipped(contents: Mapping[str, bytes]) -> bytes:
    """Returns what `pack` would write for files that are in memory, by their names."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(contents.items()):
            # The header is text, and has the trainer's whole config.
            archive.writestr(name, data, zipfile.ZIP_DEFLATED if name == METADATA else None)
    return buffer.getvalue()


def sync(path: pathlib.Path) -> None:
    """Waits until a file's bytes, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def array_paths(names: Iterable[str]) -> dict[str, str]:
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


def group_text(header: dict[str, Any] | None) -> str:
    attributes = {} if header is None else {_ATTRIBUTE: header}
    return json_text.for_file({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def write_group(folder: pathlib.Path, header: dict[str, Any] | None = None) -> None:
    """Replaces a group's metadata atomically, so that no reader or power cut finds half of it."""
    folder.mkdir(exist_ok=True)
    draft = folder / ".zarr.json.draft"
    try:
        draft.write_text(group_text(header))
        sync(draft)
        os.replace(draft, folder / METADATA)
        sync(folder)
    finally:
        draft.unlink(missing_ok=True)


def create_array(
    store: KeyValueStore,
    like: np.ndarray,
    chunk: Sequence[int],
    axes: Sequence[str] = (),
    shard: Sequence[int] = (),
    context: "tensorstore.Context | None" = None,
) -> "tensorstore.Future[tensorstore.TensorStore]":
    """Starts to create an array with the shape and type of `like`, and returns the future.

    A file has one chunk, or else all the chunks of one `shard`.
    """
    chunk, shard = ([max(size, 1) for size in shape] for shape in (chunk, shard))
    metadata: dict[str, object] = {
        "shape": list(like.shape),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard or chunk}},
        "codecs": _CODECS,
        "dimension_names": [*axes, *[None] * (len(like.shape) - len(axes))],
    }
    if shard:
        options = {"chunk_shape": chunk, "codecs": _CODECS}
        metadata["codecs"] = [{"name": "sharding_indexed", "configuration": options}]
        metadata["chunk_key_encoding"] = {"name": "default", "configuration": {"separator": "."}}
    dtype = np.dtype(like.dtype)
    return _open(store, {"metadata": metadata}, create=True, dtype=dtype, context=context)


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


def plain_path(path: pathlib.Path) -> pathlib.Path:
    """Returns an absolute path to the same place that a library such as TensorStore can take.

    The way past a name that is unfit is a link in the user's cache, which later calls share.
    """
    path = path.resolve()
    unfit = next((each for each in (path, *path.parents) if _UNFIT_NAME.search(each.name)), None)
    if unfit is None:
        return path
    folder = platformdirs.user_cache_path("batchstudio") / "links"
    link = folder / hashlib.sha256(bytes(unfit)).hexdigest()[:32]
    refusal = errors.Error(
        f"The name of {unfit} needs a link in {folder}, and none can be used there. "
        "Rename it, in UTF-8 and with no backslash."
    )
    if any(map(_UNFIT_NAME.search, link.parts)):
        raise refusal
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(unfit)
    except OSError as error:
        raise refusal from error
    return link / path.relative_to(unfit)

"""Where a recording's files are: in a folder, or in one zip file."""

import os
import pathlib
import zipfile
from collections.abc import Mapping
from typing import Any

from batchstudio import errors
from batchstudio.base.machine import size_text
from batchstudio.history.recording import plain_paths
from batchstudio.history.schema import json_text

ATTRIBUTE = "batchstudio"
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


class Files:
    """The files in a folder. A file's name is its path inside that, with `/` between the parts.

    They are opened by their paths at each read, so call `check_unchanged` after reading.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self._given = path
        self.path = path.resolve()
        self._plain_path = plain_paths.of(self.path)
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
            return dict(json_text.from_file(self._metadata())["attributes"][ATTRIBUTE])
        except PermissionError as error:
            raise errors.Error(f"Cannot read {self._given}: {error.strerror}.") from error
        except (ValueError, RecursionError, zipfile.BadZipFile) as error:
            raise errors.Error(
                f"The recording {self._given} is damaged: its {METADATA} is cut short, or is not "
                "JSON. Copy it again."
            ) from error
        except (OSError, KeyError, TypeError) as error:
            raise errors.Error(
                f"{self._given} is not a recording: it has no {METADATA} with a {ATTRIBUTE!r} "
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


def sync(path: pathlib.Path) -> None:
    """Waits until a file's bytes, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

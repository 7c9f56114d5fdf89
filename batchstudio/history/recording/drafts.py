"""Where a recording is while it is written: in a hidden folder, or in memory."""

import abc
import contextlib
import math
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.recording import files

if TYPE_CHECKING:
    import tensorstore

_WHOLE_CHUNK_BYTES = 8 << 20
# The suffixes of other formats, by how to get such a file. Any other dot is part of a name.
_OTHER_FORMATS = {
    "For a page, a video or a picture, use `batchstudio render` (in Python, bs.render), which "
    "writes .html, .mp4, .gif and .png.": (
        ".html .htm .mp4 .gif .png .jpg .jpeg .webp .bmp .tif .tiff .svg .pdf .avi .mov .mkv .webm"
    ),
    "For plain numbers, write the arrays that `history.read(channel)` gives, for example with "
    "numpy.savez. `batchstudio render` writes pictures as .npy.": (
        ".npy .npz .csv .tsv .txt .json .jsonl .yaml .yml .xlsx .parquet .h5 .hdf5 .nc .mat .pkl "
        ".pickle .pt .pth .bag .mcap .rrd"
    ),
    "For one file, use .zip.": ".tar .tgz .gz .bz2 .xz .zst .7z .rar",
    "A recording has its model inside it.": ".xml .mjcf .mjb .mjz .urdf .usd .usdz .glb .gltf",
}


def check_target(path: pathlib.Path, force: bool) -> None:
    """Raises `Error` if `path` cannot be written, or has something that must not be lost."""
    check_name(path)
    if os.path.lexists(path):
        if not force:
            raise errors.exists(path)
        if path.is_dir() and any(path.iterdir()):
            try:
                files.at(path).header()
            except errors.Error:
                raise errors.Error(
                    f"{path} is a folder but no recording, so --force will not delete it."
                ) from None
    validation.check_writable(path)


def check_name(path: pathlib.Path) -> None:
    """Raises `Error` if a recording of this name would pass for a file of another format."""
    suffix = path.suffix.lower()
    for advice, suffixes in _OTHER_FORMATS.items():
        if suffix in suffixes.split():
            raise errors.Error(
                f"Cannot write a recording as {path.name}, since it is not a {suffix} file. Give "
                f"a name that ends in .zarr or .zip. {advice}"
            )


class Draft(abc.ABC):
    """A Zarr group that is being written.

    Attributes:
        paths: The header's `arrays`: for each subgroup, the path of each of its arrays.
        context: TensorStore's context for its arrays, if they need one.
    """

    def __init__(self) -> None:
        self.paths: dict[str, dict[str, str]] = {}
        self.context: tensorstore.Context | None = None

    @abc.abstractmethod
    def write_group(self, group: str, header: dict[str, Any] | None = None) -> None:
        """Writes the metadata of a subgroup, or of the whole group if that is ""."""

    @abc.abstractmethod
    def store(self, group: str, name: str) -> files.KeyValueStore: ...

    def add_group(self, group: str, names: Iterable[str]) -> None:
        """Makes a subgroup, and those inside it that arrays of these names need."""
        self.paths[group] = files.array_paths(names)
        inside = [pathlib.PurePath(group, path) for path in self.paths[group].values()]
        parents = {parent for path in inside for parent in path.parents[:-1]}
        for each in sorted({pathlib.PurePath(group), *parents}):
            self.write_group(str(each))

    def write_whole(
        self, group: str, arrays: Mapping[str, np.ndarray], axes: Sequence[str] = ()
    ) -> None:
        self.add_group(group, arrays)
        creating = []
        for name, array in arrays.items():
            rows = _WHOLE_CHUNK_BYTES // max(math.prod(array.shape[1:]) * array.itemsize, 1)
            chunk = [min(rows, length) for length in array.shape[:1]] + list(array.shape[1:])
            store = self.store(group, name)
            creating.append(files.create_array(store, array, chunk, axes, (), self.context))
        pairs = zip(wait_for_all(creating), arrays.values(), strict=True)
        wait_for_all([stored.write(array) for stored, array in pairs if array.size])


class MemoryDraft(Draft):
    """A draft that needs no disk, and leaves nothing behind if the process is killed."""

    def __init__(self) -> None:
        import tensorstore

        super().__init__()
        self.context = tensorstore.Context()
        self._files = tensorstore.KvStore.open("memory://", context=self.context).result()

    def write_group(self, group: str, header: dict[str, Any] | None = None) -> None:
        self._files[str(pathlib.PurePath(group, files.METADATA))] = files.group_text(header)

    def store(self, group: str, name: str) -> files.KeyValueStore:
        return {"driver": "memory", "path": f"{group}/{self.paths[group][name]}/"}

    def contents(self) -> dict[str, bytes]:
        """Returns the files by their names."""
        return {name.decode(): self._files[name] for name in self._files.list().result()}


class FolderDraft(Draft):
    """A draft that is written in a hidden folder, and then moved or packed to its own path.

    Attributes:
        folder: Where its files are now.
        is_zip: Whether the group will be one zip file.
    """

    def __init__(self, path: pathlib.Path, force: bool) -> None:
        super().__init__()
        check_target(path, force)
        self._force = force
        self._path = path.parent.resolve() / path.name
        self.folder = self._path.with_name(f".{secrets.token_hex(6)}.partial")
        self.is_zip = path.suffix.lower() == files.ZIP_SUFFIX
        self._published: files.Files | None = None

    @property
    def is_in_place(self) -> bool:
        return self.folder == self._path

    def check_still_ours(self) -> None:
        """Raises `Error` if the published folder is gone, or another has taken its place."""
        try:
            if self._published is not None:
                self._published.check_unchanged()
        except errors.Error:
            raise errors.Error(
                f"{self._path} was replaced, moved or deleted while it was being recorded. Give "
                "each recording a name of its own."
            ) from None

    def write_group(self, group: str, header: dict[str, Any] | None = None) -> None:
        self.check_still_ours()
        self.folder.mkdir(parents=True, exist_ok=True)
        files.write_group(self.folder / group, header)

    def store(self, group: str, name: str) -> files.KeyValueStore:
        store = files.Files(self.folder).store(f"{group}/{self.paths[group][name]}")
        # A zip file is synced once, when it has been packed.
        return {**store, "file_io_sync": not self.is_zip}

    def publish(self) -> None:
        """Puts the group at its path, in the place of what was there."""
        check_target(self._path, self._force)
        new, old = self.folder, self.folder.with_suffix(".old")
        if self.is_zip:
            new = self.folder.with_suffix(".packed")
            files.pack(self.folder, new)
        if os.path.lexists(self._path):
            self._path.rename(old)
        new.rename(self._path)
        files.sync(self._path.parent)
        if not self.is_zip:
            self.folder = self._path
            self._published = files.Files(self._path)
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
        old.unlink(missing_ok=True)

    def discard(self) -> None:
        """Deletes whatever is still hidden."""
        if not self.is_in_place:
            shutil.rmtree(self.folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self.folder.with_suffix(".packed").unlink()

    @contextlib.contextmanager
    def reporting_errors(self, rows: int = 0) -> Iterator[None]:
        """Turns a failure to write into an `Error` that gives the cause and says what is kept."""
        try:
            yield
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error).partition(" [source")[0]
            cause = "the disk is full" if "space left" in cause else cause
            kept = f" Its first {rows:,} rows are kept." if self.is_in_place else ""
            raise errors.Error(f"Cannot write {self._path}: {cause}.{kept}") from error


def wait_for_all(
    futures: "Sequence[tensorstore.Future[Any] | tensorstore.WriteFutures]",
) -> list[Any]:
    """Returns the results. It raises only once all have ended, so that none is still writing."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]

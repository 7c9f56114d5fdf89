"""Writes a recording. However writing is interrupted, the rows in its header are complete."""

import contextlib
import math
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import machine, validation
from batchstudio.history.model import model_files
from batchstudio.history.model.models import changes_to_whole_arrays
from batchstudio.history.recording import files
from batchstudio.history.schema.row import Field
from batchstudio.history.store import Request, Store

if TYPE_CHECKING:
    import tensorstore

Block = dict[str, Request]
"""The requests for the rows of some consecutive steps, by the group that each is written to."""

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

_MIN_BLOCK_STEPS = 4
_MAX_BLOCK_STEPS = 64
_BLOCK_BYTES = 32 << 20
_CHUNK_BYTES = 256 << 10
# A shard is written again, whole, each time that a block is added to it. So it must stay small.
_SHARD_BYTES = 4 << 20
_MAX_SHARD_BYTES = 64 << 20
_MAX_SHARD_BLOCKS = 32

MAX_UNSHARDED_FILES = 256
"""A recording with more chunks than this groups them into shards."""


def save(
    store: Store,
    path: str | os.PathLike[str],
    steps: range,
    envs: np.ndarray,
    force: bool,
    shared_model: str | None = None,
) -> None:
    """Writes rows of a store. Nothing appears at `path` until all of them are written."""
    with Writer(store, pathlib.Path(path).expanduser(), steps, envs, force, shared_model) as writer:
        for start in range(0, len(steps), writer.block_steps):
            writer.append(writer.request(steps[start : start + writer.block_steps]))
        writer.publish()


def save_model(model: mujoco.MjModel, path: pathlib.Path) -> None:
    """Writes a group that has only a model, for the clips of a run to share."""
    draft = _Draft(path, force=False)
    try:
        with draft.reporting_errors():
            draft.write_whole("model", model_files.pack(model))
            files.write_group(draft.folder, {"format": files.VERSION, "arrays": draft.paths})
            draft.publish()
    finally:
        draft.discard()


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


class Writer:
    """Writes one recording, block by block. Use it as a context manager.

    Attributes:
        block_steps: The best number of rows to append at a time.
        count: The number of rows that are written and counted in the header.
    """

    def __init__(
        self,
        store: Store,
        path: pathlib.Path,
        steps: range,
        envs: np.ndarray,
        force: bool,
        shared_model: str | None = None,
    ) -> None:
        """Plans a recording of consecutive steps. `envs` are positions in `store.env_ids`.

        For a clip of a run, `shared_model` is the name under which the run has the nominal model.
        """
        self._draft = _Draft(path, force)
        self._store = store
        self._envs = envs
        self._steps = steps
        self._packs_at_exit = False
        self._layouts = {"channels": store.layout}
        if store.resume is not None:
            self._layouts["resume"] = store.resume
        row_bytes = sum(layout.row_bytes for layout in self._layouts.values())
        self.block_steps = block_steps(len(envs), row_bytes)
        self._arrays: dict[tuple[str, str], tensorstore.TensorStore] = {}
        self.count = 0
        self._header: dict[str, Any] = {
            "format": files.VERSION,
            "num_envs": len(envs),
            "env_ids": store.env_ids[envs].tolist(),
            "first_step": int(steps.start),
            **store.origin.to_json(),
            "versions": _versions(),
            "health": 0,
            "arrays": self._draft.paths,
        }
        if shared_model is not None:
            self._header["shared_model"] = shared_model

    def __enter__(self) -> "Writer":
        try:
            with self._draft.reporting_errors():
                self._write_models()
                self._create_tables()
        except BaseException:
            self._draft.discard()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if (self._draft.is_in_place or self._packs_at_exit) and self.count < len(self._steps):
                self._end_early()
            if self._packs_at_exit:
                with self._draft.reporting_errors():
                    self._draft.publish()
        finally:
            self._draft.discard()

    def request(self, steps: range) -> Block:
        """Asks the store for the rows of some steps, to be given to `append`."""
        wanted = np.asarray(steps)
        block = {"channels": self._store.request(wanted, self._envs)}
        if self._store.resume:
            block["resume"] = self._store.request_resume(wanted, self._envs)
        return block

    def append(self, block: Block) -> None:
        """Writes the next rows, and only then counts them in the header."""
        rows = {group: request.result() for group, request in block.items()}
        stop = self.count + len(rows["channels"])
        self._draft.check_still_ours()
        with self._draft.reporting_errors(self.count):
            writes = [
                array[self.count : stop].write(np.ascontiguousarray(rows[group][name]))
                for (group, name), array in self._arrays.items()
                if rows[group][name].size
            ]
            _wait_for_all(writes)
            self._header["health"] |= int(np.bitwise_or.reduce(rows["channels"]["health"], None))
            self._write_header(stop, complete=stop == len(self._steps))
        self.count = stop

    def publish(self) -> None:
        """Lets the recording appear. More rows may follow. A zip file appears only after those."""
        if self._draft.is_zip:
            self._packs_at_exit = True
            return
        with self._draft.reporting_errors(self.count):
            self._draft.publish()
            if self.count < len(self._steps):
                stores = [self._draft.store(*key) for key in self._arrays]
                opened = _wait_for_all([files.open_array(each, write=True) for each in stores])
                self._arrays = dict(zip(self._arrays, opened, strict=True))

    def _end_early(self) -> None:
        # On a full disk this fails too, and then the header alone says which rows count.
        with contextlib.suppress(OSError, ValueError, errors.Error):
            self._write_header(self.count, complete=True)
            for array in self._arrays.values():
                # A full resize would look for every planned chunk, and there may be millions.
                shape = self.count, *array.shape[1:]
                array.resize(exclusive_max=shape, resize_metadata_only=True).result()

    def _write_header(self, count: int, *, complete: bool) -> None:
        self._draft.check_still_ours()
        counted = {"complete": complete, "num_steps": count}
        files.write_group(self._draft.folder, self._header | counted)

    def _create_tables(self) -> None:
        steps, envs = len(self._steps), len(self._envs)
        cuts = {
            (group, name): chunking_of(field, steps, envs, self.block_steps)
            for group, layout in self._layouts.items()
            for name, field in layout.fields.items()
        }
        is_sharded = sum(cut.num_chunks for cut in cuts.values()) > MAX_UNSHARDED_FILES
        for group, layout in self._layouts.items():
            self._draft.add_group(group, layout.fields)
        creating = []
        for (group, name), cut in cuts.items():
            field = self._layouts[group].fields[name]
            like = np.broadcast_to(np.zeros((), field.dtype), (steps, envs, *field.shape))
            store, shard = self._draft.store(group, name), cut.shard if is_sharded else ()
            creating.append(files.create_array(store, like, cut.chunk, ("step", "env"), shard))
        self._arrays = dict(zip(cuts, _wait_for_all(creating), strict=True))

    def _write_models(self) -> None:
        draft, models = self._draft, self._store.origin.models
        if "shared_model" in self._header:
            draft.add_group("model", ())
        else:
            draft.write_whole("model", model_files.pack(models.nominal))
        fields, changes = models.cut(self._store.env_ids[self._envs], self._steps)
        draft.write_whole("model/fields", fields, ("env",))
        if changes:
            draft.write_whole("model/changes", changes_to_whole_arrays(models.nominal, changes))


def _versions() -> dict[str, str]:
    names = machine.FULL, machine.LIGHT, "mujoco", "jax", "torch", "warp-lang"
    return {name: version for name in names if (version := machine.version_of(name))}


class _Draft:
    """A Zarr group that is written in a hidden folder, and then moved or packed to its own path.

    Attributes:
        folder: Where they are now.
        paths: The header's `arrays`: for each subgroup, the path of each of its arrays.
        is_zip: Whether the group will be one zip file.
    """

    def __init__(self, path: pathlib.Path, force: bool) -> None:
        check_target(path, force)
        self._force = force
        self._path = path.parent.resolve() / path.name
        self.folder = self._path.with_name(f".{secrets.token_hex(6)}.partial")
        self.paths: dict[str, dict[str, str]] = {}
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

    def add_group(self, group: str, names: Iterable[str]) -> None:
        """Makes a subgroup, and those inside it that arrays of these names need."""
        self.paths[group] = files.array_paths(names)
        inside = [pathlib.PurePath(group, path) for path in self.paths[group].values()]
        parents = {parent for path in inside for parent in path.parents[:-1]}
        self.folder.mkdir(parents=True, exist_ok=True)
        for each in sorted({pathlib.PurePath(group), *parents}):
            files.write_group(self.folder / each)

    def store(self, group: str, name: str) -> files.KeyValueStore:
        store = files.Files(self.folder).store(f"{group}/{self.paths[group][name]}")
        # A zip file is synced once, when it has been packed.
        return {**store, "file_io_sync": not self.is_zip}

    def write_whole(
        self, group: str, arrays: Mapping[str, np.ndarray], axes: Sequence[str] = ()
    ) -> None:
        self.add_group(group, arrays)
        creating = []
        for name, array in arrays.items():
            rows = _WHOLE_CHUNK_BYTES // max(math.prod(array.shape[1:]) * array.itemsize, 1)
            chunk = [min(rows, length) for length in array.shape[:1]] + list(array.shape[1:])
            creating.append(files.create_array(self.store(group, name), array, chunk, axes))
        pairs = zip(_wait_for_all(creating), arrays.values(), strict=True)
        _wait_for_all([stored.write(array) for stored, array in pairs if array.size])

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


def _wait_for_all(
    futures: "Sequence[tensorstore.Future[Any] | tensorstore.WriteFutures]",
) -> list[Any]:
    """Returns the results. It raises only once all have ended, so that none is still writing."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


class Chunking(NamedTuple):
    """The shapes of one `[steps, envs, ...]` array's chunks and shards, and its count of chunks."""

    chunk: tuple[int, ...]
    shard: tuple[int, ...]
    num_chunks: int


def block_steps(num_envs: int, row_bytes: int) -> int:
    """Returns the number of steps in a chunk: a power of two, and smaller if one step is large."""
    fitting = min(max(_BLOCK_BYTES // (num_envs * row_bytes), _MIN_BLOCK_STEPS), _MAX_BLOCK_STEPS)
    return _power_of_two_up_to(fitting)


def chunking_of(field: Field, steps: int, envs: int, block: int) -> Chunking:
    """Returns the chunking of a channel that is written `block` steps at a time."""
    block = min(block, steps)
    env_bytes = max(block * math.prod(field.shape) * field.dtype.itemsize, 1)
    chunk_envs = min(_power_of_two_up_to(_CHUNK_BYTES // env_bytes), envs)
    along_steps, along_envs = math.ceil(steps / block), math.ceil(envs / chunk_envs)
    chunk_bytes = chunk_envs * env_bytes
    width = min(max(_MAX_SHARD_BYTES // chunk_bytes, 1), along_envs)
    length = min(max(_SHARD_BYTES // (width * chunk_bytes), 1), _MAX_SHARD_BLOCKS, along_steps)
    return Chunking(
        (block, chunk_envs, *field.shape),
        (length * block, width * chunk_envs, *field.shape),
        along_steps * along_envs if math.prod(field.shape) else 0,
    )


def _power_of_two_up_to(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)

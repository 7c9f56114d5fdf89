"""Writes a recording. However writing is interrupted, the rows in its header are complete."""

import contextlib
import math
import os
import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.history.model import model_files
from batchstudio.history.model.models import changes_to_whole_arrays
from batchstudio.history.recording import drafts, files
from batchstudio.history.recording.drafts import Draft, FolderDraft, MemoryDraft
from batchstudio.history.schema.row import Field
from batchstudio.history.store import Request, Store, completed

if TYPE_CHECKING:
    import tensorstore

Block = dict[str, Request]
"""The requests for the rows of some consecutive steps, by the group that each is written to."""

_MIN_BLOCK_STEPS = 4
_MAX_BLOCK_STEPS = 64
_MAX_ROWS_AT_ONCE = 8192
_BLOCK_BYTES = 32 << 20
_CHUNK_BYTES = 256 << 10
# A shard is written again, whole, each time that a block is added to it. So it must stay small.
_SHARD_BYTES = 4 << 20
_MAX_SHARD_BYTES = 64 << 20
_MAX_SHARD_BLOCKS = 32

MAX_UNSHARDED_FILES = 256
"""A recording with more chunks than this groups them into shards."""


def save(
    store: Store, path: str | os.PathLike[str], steps: range, envs: np.ndarray, force: bool
) -> None:
    """Writes rows of a store. Nothing appears at `path` until all of them are written."""
    with Writer(store, pathlib.Path(path).expanduser(), steps, envs, force) as writer:
        writer.append_all()
        writer.publish()


def in_memory(store: Store, shared_model: str | None = None) -> dict[str, bytes]:
    """Returns the files of a recording of a whole store, by their names.

    For a clip of a run, `shared_model` is the name under which the run has the nominal model.
    """
    draft = MemoryDraft()
    tables = _Tables(store, draft, store.steps, np.arange(len(store.env_ids)))
    # Each write costs more than thousands of rows do, so a clip of a few envs takes only one.
    if len(store.steps) * len(store.env_ids) <= _MAX_ROWS_AT_ONCE:
        fitting = _BLOCK_BYTES // (len(store.env_ids) * store.layout.row_bytes)
        tables.block_steps = max(tables.block_steps, min(len(store.steps), fitting))
    tables.create(shared_model)
    tables.append_all()
    return draft.contents()


def save_files(contents: Mapping[str, bytes], path: pathlib.Path) -> None:
    """Writes the result of `in_memory`. Nothing appears at `path` until all of it is written."""
    draft = FolderDraft(path, force=False)
    try:
        with draft.reporting_errors():
            for name, data in contents.items():
                (draft.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft.folder / name).write_bytes(data)
            draft.publish()
    finally:
        draft.discard()


def zipped_model(model: mujoco.MjModel) -> bytes:
    """Returns the zip file of a group that has only a model, for the clips of a run to share."""
    draft = MemoryDraft()
    draft.write_whole("model", model_files.pack(model))
    draft.write_group("", {"format": files.VERSION, "arrays": draft.paths})
    return files.zipped(draft.contents())


class _Tables:
    """Writes the header, the models and the rows of one recording into a draft.

    Attributes:
        block_steps: The best number of rows to append at a time.
        count: The number of rows that are written and counted in the header.
    """

    def __init__(self, store: Store, draft: Draft, steps: range, envs: np.ndarray) -> None:
        """Plans a recording of consecutive steps. `envs` are positions in `store.env_ids`."""
        self._draft = draft
        self._store = store
        self._envs = envs
        self._steps = steps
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
            **store.origin.at(steps.stop - 1).to_json(),
            "versions": _versions(),
            "health": 0,
            "arrays": self._draft.paths,
        }

    def create(self, shared_model: str | None = None) -> None:
        """Writes the models, and makes the empty tables."""
        if shared_model is not None:
            self._header["shared_model"] = shared_model
        self._write_models()
        self._create_tables()

    def append_all(self) -> None:
        for start in range(0, len(self._steps), self.block_steps):
            self.append(self.request(self._steps[start : start + self.block_steps]))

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
        writes = [
            array[self.count : stop].write(np.ascontiguousarray(rows[group][name]))
            for (group, name), array in self._arrays.items()
            if rows[group][name].size
        ]
        drafts.wait_for_all(writes)
        self._header["health"] |= int(np.bitwise_or.reduce(rows["channels"]["health"], None))
        self._write_header(stop, complete=stop == len(self._steps))
        self.count = stop

    def _write_header(self, count: int, *, complete: bool) -> None:
        self._draft.write_group("", self._header | {"complete": complete, "num_steps": count})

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
            axes, context = ("step", "env"), self._draft.context
            creating.append(files.create_array(store, like, cut.chunk, axes, shard, context))
        self._arrays = dict(zip(cuts, drafts.wait_for_all(creating), strict=True))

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


class Writer(_Tables):
    """Writes one recording to a path, block by block. Use it as a context manager."""

    def __init__(
        self, store: Store, path: pathlib.Path, steps: range, envs: np.ndarray, force: bool
    ) -> None:
        self._folder = FolderDraft(path, force)
        super().__init__(store, self._folder, steps, envs)
        self._packs_at_exit = False

    def __enter__(self) -> "Writer":
        try:
            with self._folder.reporting_errors():
                self.create()
        except BaseException:
            self._folder.discard()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if (self._folder.is_in_place or self._packs_at_exit) and self.count < len(self._steps):
                self._end_early()
            if self._packs_at_exit:
                with self._folder.reporting_errors():
                    self._folder.publish()
        finally:
            self._folder.discard()

    def append(self, block: Block) -> None:
        # A failure to read the rows is not one of the disk.
        rows = {group: completed(request.result()) for group, request in block.items()}
        self._folder.check_still_ours()
        with self._folder.reporting_errors(self.count):
            super().append(rows)

    def publish(self) -> None:
        """Lets the recording appear. More rows may follow. A zip file appears only after those."""
        if self._folder.is_zip:
            self._packs_at_exit = True
            return
        with self._folder.reporting_errors(self.count):
            self._folder.publish()
            if self.count < len(self._steps):
                stores = [self._folder.store(*key) for key in self._arrays]
                opened = drafts.wait_for_all(
                    [files.open_array(each, write=True) for each in stores]
                )
                self._arrays = dict(zip(self._arrays, opened, strict=True))

    def _end_early(self) -> None:
        # On a full disk this fails too, and then the header alone says which rows count.
        with contextlib.suppress(OSError, ValueError, errors.Error):
            self._write_header(self.count, complete=True)
            for array in self._arrays.values():
                # A full resize would look for every planned chunk, and there may be millions.
                shape = self.count, *array.shape[1:]
                array.resize(exclusive_max=shape, resize_metadata_only=True).result()


def _versions() -> dict[str, str]:
    names = machine.FULL, machine.LIGHT, "mujoco", "jax", "torch", "warp-lang"
    return {name: version for name in names if (version := machine.version_of(name))}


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

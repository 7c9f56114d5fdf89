"""Writes a recording. However writing is interrupted, the rows in its header are complete."""

import contextlib
import os
import pathlib
from typing import TYPE_CHECKING, Any

import numpy as np

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.history.model.models import changes_to_whole_arrays
from batchstudio.history.recording import chunking, files
from batchstudio.history.recording.draft import Draft, wait_for_all
from batchstudio.history.store import Request, Store

if TYPE_CHECKING:
    import tensorstore

Block = dict[str, Request]
"""The requests for the rows of some consecutive steps, by the group that each is written to."""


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
        self._draft = Draft(path, force)
        self._store = store
        self._envs = envs
        self._steps = steps
        self._planned = len(steps)
        self._packs_at_exit = False
        self._layouts = {"channels": store.layout}
        if store.resume is not None:
            self._layouts["resume"] = store.resume
        row_bytes = sum(layout.row_bytes for layout in self._layouts.values())
        self.block_steps = chunking.block_steps(len(envs), row_bytes)
        self._arrays: dict[tuple[str, str], tensorstore.TensorStore] = {}
        self.count = 0
        self._header: dict[str, Any] = {
            "format": 1,
            "num_envs": len(envs),
            "env_ids": store.env_ids[envs].tolist(),
            "first_step": int(steps.start),
            **store.origin.to_json(),
            "versions": _versions(),
            "health": 0,
            "arrays": self._draft.paths,
        }
        if shared_model is not None:
            self._header |= {"format": 3, "shared_model": shared_model}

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
            if (self._draft.is_in_place or self._packs_at_exit) and self.count < self._planned:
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
            wait_for_all(writes)
            self._header["health"] |= int(np.bitwise_or.reduce(rows["channels"]["health"], None))
            self._write_header(stop, complete=stop == self._planned)
        self.count = stop

    def publish(self) -> None:
        """Lets the recording appear. More rows may follow. A zip file appears only after those."""
        if self._draft.is_zip:
            self._packs_at_exit = True
            return
        with self._draft.reporting_errors(self.count):
            self._draft.publish()
            if self.count < self._planned:
                stores = [self._draft.store(*key) for key in self._arrays]
                opened = wait_for_all([files.open_array(each, write=True) for each in stores])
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
        steps, envs = self._planned, len(self._envs)
        cuts = {
            (group, name): chunking.of(field, steps, envs, self.block_steps)
            for group, layout in self._layouts.items()
            for name, field in layout.fields.items()
        }
        is_sharded = sum(cut.num_chunks for cut in cuts.values()) > chunking.MAX_UNSHARDED_FILES
        if is_sharded:
            self._header["format"] = 3
        for group, layout in self._layouts.items():
            self._draft.add_group(group, layout.fields)
        creating = []
        for (group, name), cut in cuts.items():
            field = self._layouts[group].fields[name]
            like = np.broadcast_to(np.zeros((), field.dtype), (steps, envs, *field.shape))
            store, shard = self._draft.store(group, name), cut.shard if is_sharded else None
            creating.append(files.create_array(store, like, cut.chunk, ("step", "env"), shard))
        self._arrays = dict(zip(cuts, wait_for_all(creating), strict=True))

    def _write_models(self) -> None:
        draft, models = self._draft, self._store.origin.models
        if "shared_model" in self._header:
            draft.add_group("model", ())
        else:
            draft.write_model(models.nominal)
        fields, changes = models.cut(self._store.env_ids[self._envs], self._steps)
        draft.write_whole("model/fields", fields, ("env",))
        if changes:
            # A reader of format 1 would show the first step's models at every step.
            self._header["format"] = max(self._header["format"], 2)
            whole = changes_to_whole_arrays(models.nominal, changes)
            draft.write_whole("model/changes", whole)


def _versions() -> dict[str, str]:
    names = machine.FULL, machine.LIGHT, "mujoco", "jax", "torch", "warp-lang"
    return {name: version for name in names if (version := machine.version_of(name))}

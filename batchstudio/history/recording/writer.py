"""Writes a recording. However writing is interrupted, the rows in its header are complete."""

import contextlib
import math
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchstudio import errors, installs
from batchstudio.history.model import field_changes, model_arrays, model_files, model_storage
from batchstudio.history.recording import format as form
from batchstudio.history.store import Request, Store

if TYPE_CHECKING:
    import tensorstore

_MIN_BLOCK_STEPS = 4
_MAX_BLOCK_STEPS = 64
_BLOCK_BYTES = 32 << 20
_CHUNK_BYTES = 256 << 10
_WHOLE_CHUNK_BYTES = 8 << 20

Block = dict[str, Request]
"""The requests for the rows of some consecutive steps, by the group that each is written to."""


def check_target(path: pathlib.Path, force: bool) -> None:
    """Raises `Error` if writing a recording at `path` would destroy something unintentionally."""
    if os.path.lexists(path):
        if not force:
            raise errors.exists(path)
        if path.is_dir() and any(path.iterdir()):
            try:
                form.read_header(path)
            except errors.Error:
                raise errors.Error(
                    f"{path} is a folder but no recording, so --force will not delete it."
                ) from None


def save(
    store: Store, path: str | os.PathLike[str], steps: range, envs: np.ndarray, force: bool
) -> None:
    """Writes rows of a store. Nothing appears at `path` until all of them are written."""
    with Writer(store, pathlib.Path(path).expanduser(), steps, envs, force) as writer:
        for start in range(0, len(steps), writer.block_steps):
            writer.append(writer.request(steps[start : start + writer.block_steps]))
        writer.publish()


def block_steps(num_envs: int, row_bytes: int) -> int:
    """Returns the number of steps in a chunk: a power of two, and smaller if one step is large."""
    fitting = min(max(_BLOCK_BYTES // (num_envs * row_bytes), _MIN_BLOCK_STEPS), _MAX_BLOCK_STEPS)
    return _power_of_two_up_to(fitting)


def _power_of_two_up_to(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


class Writer:
    """Writes one recording, block by block. Use it as a context manager.

    It writes to a hidden folder beside the target until `publish` is called.

    Attributes:
        block_steps: The best number of rows to append at a time.
        count: The number of rows that are written and counted in the header.
    """

    def __init__(
        self, store: Store, path: pathlib.Path, steps: range, envs: np.ndarray, force: bool
    ) -> None:
        """Plans a recording of consecutive steps. `envs` are positions in `store.env_ids`."""
        check_target(path, force)
        self._store = store
        self._envs = envs
        self._steps = steps
        self._planned = len(steps)
        self._force = force
        self._path = pathlib.Path(os.path.abspath(path))
        self._folder = self._path.with_name(f".{secrets.token_hex(6)}.partial")
        self._layouts = {"channels": store.layout}
        if store.resume is not None:
            self._layouts["resume"] = store.resume
        row_bytes = sum(layout.row_bytes for layout in self._layouts.values())
        self.block_steps = block_steps(len(envs), row_bytes)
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
            "arrays": {group: form.paths(each.fields) for group, each in self._layouts.items()},
        }

    def __enter__(self) -> "Writer":
        try:
            with self._reporting_errors():
                self._folder.mkdir(parents=True)
                self._write_model()
                self._create_tables()
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder != self._path:
            shutil.rmtree(self._folder, ignore_errors=True)
        elif self.count < self._planned:
            # On a full disk this fails too, and then the header alone says which rows count.
            with contextlib.suppress(OSError, ValueError):
                self._write_header(complete=True)
                for array in self._arrays.values():
                    # A full resize would look for every planned chunk, and there may be millions.
                    shape = self.count, *array.shape[1:]
                    array.resize(exclusive_max=shape, resize_metadata_only=True).result()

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
        with self._reporting_errors():
            writes = [
                array[self.count : stop].write(np.ascontiguousarray(rows[group][name]))
                for (group, name), array in self._arrays.items()
                if rows[group][name].size
            ]
            _wait_for_all(writes)
            self._header["health"] |= int(np.bitwise_or.reduce(rows["channels"]["health"], None))
            self._write_header(stop, complete=stop == self._planned)
        self.count = stop

    def publish(self) -> None:
        """Moves the recording from its hidden folder to its path. More rows may follow."""
        check_target(self._path, self._force)
        old = self._folder.with_suffix(".old")
        with self._reporting_errors():
            if os.path.lexists(self._path):
                self._path.rename(old)
            self._folder = self._folder.rename(self._path)
            if old.is_dir() and not old.is_symlink():
                shutil.rmtree(old)
            old.unlink(missing_ok=True)
            if self.count < self._planned:
                opening = [
                    form.open_array(self._array_path(*key), write=True) for key in self._arrays
                ]
                self._arrays = dict(zip(self._arrays, _wait_for_all(opening), strict=True))

    def _write_header(self, count: int | None = None, *, complete: bool) -> None:
        counted = {"complete": complete, "num_steps": self.count if count is None else count}
        form.write_group(self._folder, self._header | counted)

    def _array_path(self, group: str, name: str) -> pathlib.Path:
        return self._folder / group / self._header["arrays"][group][name]

    def _make_groups(self, group: str) -> None:
        inside = [pathlib.PurePath(group, path) for path in self._header["arrays"][group].values()]
        for each in sorted({parent for path in inside for parent in path.parents[:-1]}):
            form.write_group(self._folder / each)

    def _create_tables(self) -> None:
        steps = min(self.block_steps, self._planned)
        envs = len(self._envs)
        creating = {}
        for group, layout in self._layouts.items():
            self._make_groups(group)
            for name, field in layout.fields.items():
                like = np.broadcast_to(
                    np.zeros((), field.dtype), (self._planned, envs, *field.shape)
                )
                fitting = max(_CHUNK_BYTES // max(like[:steps, 0].nbytes, 1), 1)
                chunk_envs = min(_power_of_two_up_to(fitting), envs)
                chunk = steps, chunk_envs, *field.shape
                creating[group, name] = form.create_array(
                    self._array_path(group, name), like, chunk, ("step", "env")
                )
        self._arrays = dict(zip(creating, _wait_for_all(list(creating.values())), strict=True))

    def _write_model(self) -> None:
        models = self._store.origin.models
        files = {
            "mjb": model_files.to_mjb(models.nominal),
            "npz": model_arrays.pack(models.nominal),
        }
        edits = {}
        if source := model_storage.source_of(models.nominal):
            files["mjz"], edits = source
        self._write_whole("model", files)
        self._write_whole("model/edits", edits)
        fields, changes = models.cut(self._store.env_ids[self._envs], self._steps)
        self._write_whole("model/fields", fields, ("env",))
        if changes:
            # A reader of format 1 would show the first step's models at every step.
            self._header["format"] = 2
            self._write_whole(
                "model/changes", field_changes.to_whole_arrays(models.nominal, changes)
            )

    def _write_whole(
        self, group: str, arrays: Mapping[str, np.ndarray], axes: Sequence[str] = ()
    ) -> None:
        self._header["arrays"][group] = form.paths(arrays)
        form.write_group(self._folder / group)
        self._make_groups(group)
        creating = []
        for name, array in arrays.items():
            rows = _WHOLE_CHUNK_BYTES // max(math.prod(array.shape[1:]) * array.itemsize, 1)
            chunk = [min(rows, length) for length in array.shape[:1]] + list(array.shape[1:])
            creating.append(form.create_array(self._array_path(group, name), array, chunk, axes))
        pairs = zip(_wait_for_all(creating), arrays.values(), strict=True)
        _wait_for_all([stored.write(array) for stored, array in pairs if array.size])

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Turns a failure to write into an `Error` that gives the cause and says what is kept."""
        try:
            yield
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error).partition(" [source")[0]
            cause = "the disk is full" if "space left" in cause else cause
            published = self._folder == self._path
            kept = f" Its first {self.count:,} rows are kept." if published else ""
            raise errors.Error(f"Cannot write {self._path}: {cause}.{kept}") from error


def _wait_for_all(
    futures: "Sequence[tensorstore.Future[Any] | tensorstore.WriteFutures]",
) -> list[Any]:
    """Returns the results. It raises only once all have ended, so that none is still writing."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


def _versions() -> dict[str, str]:
    names = installs.FULL, installs.LIGHT, "mujoco", "jax", "torch", "warp-lang"
    return {name: version for name in names if (version := installs.version_of(name))}

"""Reads a recording, and validates its header and arrays before they are used."""

import concurrent.futures
import contextlib
import functools
import math
import pathlib
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import machine, validation
from batchstudio.base.long_jobs import Worker
from batchstudio.history.model import model_files, models
from batchstudio.history.origin import IncidentMark, Origin, tags_and_setup
from batchstudio.history.recording import files
from batchstudio.history.schema import channels
from batchstudio.history.schema.row import Layout
from batchstudio.history.store import Request, Store

if TYPE_CHECKING:
    import tensorstore

_HEADER_TYPES = {
    "format": int,
    "num_envs": int,
    "first_step": int,
    "num_steps": int,
    "health": int,
    "dt": int | float,
    "backend": str,
    "task": str,
    "complete": bool,
    "env_ids": list,
    "arrays": dict,
    "recipe": dict,
}
# Those of a comparison are three for each channel.
_MAX_ARRAYS = 4 * channels.MAX_CHANNELS
_MAX_ARRAY_METADATA_BYTES = 64 << 10
_MAX_MISSING_FILES = 1000

_Table = dict[str, "tensorstore.TensorStore"]
"""The `[steps, envs, ...]` arrays of one group, by name."""

_CACHE_BYTES = 32 << 20
_TILE_BYTES = 1 << 20
_TILE_ENVS = 16
_POLL_SECONDS = 0.2
# A writer adds rows every second or two. One that has been silent this long was killed.
_SILENT_SECONDS = 30.0
# A robot takes a second to load, and its rows far less. A run's model is named by its hash.
_shared_models = weakref.WeakValueDictionary[pathlib.Path, mujoco.MjModel]()


class Contents:
    """The files of one recording. Creating it opens the channels' arrays, but reads no rows.

    Attributes:
        header: The `batchstudio` attribute.
        channels: Each channel's array.
        files: Where they are stored.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self.files = files.at(folder)
        self.header = self.read_header()
        self.channels = self._open_table("channels")
        if missing := [name for name in channels.ALWAYS if name not in self.channels]:
            raise self._damaged(f"it has no channel {missing[0]}")
        self._check_length()

    def read_header(self) -> dict[str, Any]:
        """Reads the header from disk and validates it."""
        header = self.files.header()
        self.files.check_unchanged()
        if type(header.get("format")) is int and header["format"] > files.VERSION:
            raise errors.Error(
                f"{self.folder} has format {header['format']}, and this batchstudio reads up to "
                f"format {files.VERSION}. Install a newer batchstudio to open it."
            )
        for name, kind in _HEADER_TYPES.items():
            if not isinstance(header.get(name), kind):
                raise self._damaged(f"its {name} is missing, or is not what it should be")
        ids = header["env_ids"]
        steps = (header["first_step"], header["num_steps"] - 1)
        validity = {
            "env_ids": all(type(each) is int and 0 <= each < 2**31 for each in ids)
            and ids == sorted(set(ids)),
            "num_envs": header["num_envs"] == len(ids) > 0,
            "first_step or num_steps": all(0 <= each < 2**48 for each in steps),
            "dt": 0 < header["dt"] < math.inf,
            "components": _are_lists_of_text(header.get("components", {})),
            "signals": isinstance(header.get("signals", {}), dict),
            "tags": isinstance(header.get("tags", {}), dict),
            "setup": _is_setup(header),
            "shared_model": _is_model_name(header.get("shared_model", "0")),
            "sample": _is_sample(header.get("sample")),
            "incident": _is_incident_mark(header.get("incident")),
        }
        for name, valid in validity.items():
            if not valid:
                raise self._damaged(f"its {name} cannot be right")
        return header

    @functools.cached_property
    def resume(self) -> _Table | None:
        """The arrays that the task needs to continue from a row, or None if missing or damaged.

        The rest of the recording can be read without them.
        """
        with contextlib.suppress(errors.Error):
            return self._open_table("resume") if "resume" in self.header["arrays"] else None

    def model(self) -> mujoco.MjModel:
        """Loads the model, also if another version of MuJoCo has stored it."""
        if "shared_model" not in self.header:
            return self._load_model()
        path = self._shared_model[0].path
        model = _shared_models[path] = _shared_models.get(path) or self._load_model()
        return model

    def _load_model(self) -> mujoco.MjModel:
        try:
            return model_files.unpack(
                self._model_file, str(self.folder), lambda: self._read_group("model/edits")
            )
        except errors.Error:
            self.files.check_unchanged()
            raise

    def fields(self) -> dict[str, np.ndarray]:
        """Reads the model's randomised fields, each as `[envs, ...]`."""
        fields = self._read_group("model/fields")
        if any(values.shape[:1] != (self.header["num_envs"],) for values in fields.values()):
            raise self._damaged("its model's fields are not one for each env")
        return fields

    def changes(self) -> models.Changes:
        """Reads the changes that the randomised fields had in mid-run."""
        arrays = self._read_group("model/changes")
        try:
            return models.changes_from_arrays(arrays, np.array(self.header["env_ids"]))
        except ValueError as error:
            raise self._damaged(str(error)) from error

    def lost(self) -> tuple[str, range] | None:
        """Returns the first channel that lacks a file, and the rows of that file."""
        rows = range(self.header["num_steps"])
        for name, array in self.channels.items():
            length = files.file_shape(array)[0]
            if (start := self._first_missing(name, rows[::length])) is not None:
                return name, rows[start:][:length]
        return None

    def _first_missing(self, channel: str, rows: Iterable[int]) -> int | None:
        """Returns the first of some rows of which a file is missing, if any."""
        folder = f"channels/{self._paths('channels')[channel]}"
        names = files.file_names(self.channels[channel], rows)
        return next(
            (row for row, name in names if not self.files.size_of(f"{folder}/{name}")), None
        )

    @functools.cached_property
    def _shared_model(self) -> tuple[files.Files, object]:
        """The files of the model that a run's clips share, and their header's `arrays`."""
        run = self.files.path.parent.parent
        path = run / files.SHARED_MODELS / (self.header["shared_model"] + files.ZIP_SUFFIX)
        if not path.is_file():
            raise errors.Error(
                f"{self.folder} is a clip of a run, and the run's model {path} is missing. Copy "
                "the whole run, or give the model's file with --model. For a clip that is still in "
                "its run, `batchstudio save CLIP --out FILE.zip` makes one file to send."
            )
        shared = files.at(path)
        return shared, shared.header().get("arrays")

    def _place_of(self, group: str) -> tuple[files.Files, object]:
        """Returns the files that have a group, and the table of their arrays."""
        is_shared = "shared_model" in self.header and group in ("model", "model/edits")
        return self._shared_model if is_shared else (self.files, self.header["arrays"])

    def _open_array(self, group: str, path: str) -> "tensorstore.Future[tensorstore.TensorStore]":
        place, _ = self._place_of(group)
        if place.size_of(f"{group}/{path}/{files.METADATA}") > _MAX_ARRAY_METADATA_BYTES:
            raise self._damaged(f"the {files.METADATA} of {group}/{path} is far too large")
        with self._reading(f"{group}/{path}"):
            return files.open_array(place.store(f"{group}/{path}"))

    def _model_file(self, name: str) -> np.ndarray | None:
        with contextlib.suppress(errors.Error):
            return self._read_array("model", name)

    def _read_group(self, group: str) -> dict[str, np.ndarray]:
        return {name: self._read_array(group, name) for name in self._paths(group)}

    def _paths(self, group: str) -> dict[str, str]:
        _, table = self._place_of(group)
        paths = table.get(group, {}) if isinstance(table, dict) else None
        if not isinstance(paths, dict) or not all(
            isinstance(path, str) and files.stays_inside(path) for path in paths.values()
        ):
            raise self._damaged(f"a path under {group} leads outside its folder")
        if len(paths) > _MAX_ARRAYS:
            raise self._damaged(
                f"{group} has {len(paths):,} arrays, and the limit is {_MAX_ARRAYS:,}"
            )
        return paths

    def _open_table(self, group: str) -> _Table:
        """Opens a group's `[steps, envs, ...]` arrays, and checks their shapes."""
        opening = {name: self._open_array(group, path) for name, path in self._paths(group).items()}
        table = {name: self._await_open(f"{group}/{name}", each) for name, each in opening.items()}
        steps, envs = self.header["num_steps"], self.header["num_envs"]
        for name, array in table.items():
            if array.ndim < 2 or array.shape[0] < steps or array.shape[1] != envs:
                raise self._damaged(
                    f"{name} has the shape {array.shape}, for {steps} steps of {envs} envs"
                )
        row_bytes = sum(_nbytes(array, array.shape[2:]) for array in table.values())
        if row_bytes > channels.MAX_ROW_BYTES:
            raise self._damaged(f"one env's row would take {machine.size_text(row_bytes)}")
        return table

    def _read_array(self, group: str, name: str) -> np.ndarray:
        where = f"{group}/{name}"
        paths = self._paths(group)
        if name not in paths:
            raise self._damaged(f"it has no {where}")
        array = self._await_open(where, self._open_array(group, paths[name]))
        size = _nbytes(array, array.shape)
        validation.check_room(f"{where} of {self.folder}", size, "The recording may be damaged.")
        with self._reading(where):
            values = array.read().result()
        # A run's model is named by its hash, so it outlasts the clip and cannot change.
        if self._place_of(group)[0] is self.files:
            self.files.check_unchanged()
        return values

    def _await_open(
        self, where: str, opening: "tensorstore.Future[tensorstore.TensorStore]"
    ) -> "tensorstore.TensorStore":
        with self._reading(where):
            array = opening.result()
        size = _nbytes(array, files.file_shape(array))
        if array.dtype.numpy_dtype.hasobject or size > files.MAX_CHUNK_BYTES:
            raise self._damaged(f"{where} claims chunks of {machine.size_text(size)}")
        return array

    def _check_length(self) -> None:
        """Refuses a header that claims far more steps than there are chunks on disk.

        If only a few chunks are missing, that is reported later.
        """
        steps = self.header["num_steps"]
        if steps <= _MAX_MISSING_FILES * files.file_shape(self.channels["health"])[0]:
            return
        rows = steps - 1, steps // 2, steps // 10
        if all(self._first_missing("health", [row]) for row in rows):
            raise self._damaged(f"it claims {steps:,} steps, but has far fewer")

    @contextlib.contextmanager
    def _reading(self, where: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._damaged(f"{where} cannot be read") from error

    def _damaged(self, how: str) -> errors.Error:
        """Returns the error for damage. If the cause is a replacement, it raises that instead."""
        self.files.check_unchanged()
        return errors.Error(f"The recording {self.folder} is damaged: {how}. Copy it again.")


class RecordingStore(Store):
    """A recording as a `Store`. It reads on its own threads, and reads ahead of the cursor.

    Small reads of whole rows go through a bounded cache of tiles. A tile has the rows of a few
    envs over consecutive steps.
    """

    rows_immutable = True

    def __init__(self, contents: Contents, origin: Origin) -> None:
        header = contents.header
        layout = _layout(contents.channels)
        super().__init__(origin, layout, np.array(header["env_ids"]), range(0), "disk")
        self._contents, self.folder = contents, contents.folder
        self._adopt_header(header)
        chunk_steps = files.chunk_shape(contents.channels["qpos"])[0]
        self._tile_steps = max(min(chunk_steps, _TILE_BYTES // layout.row_bytes), 1)
        self._tile_envs = min(
            max(_TILE_BYTES // (self._tile_steps * layout.row_bytes), 1), _TILE_ENVS
        )
        self._tiles: dict[tuple[int, int], np.ndarray] = {}
        # There are two threads, so that a long read of one channel does not delay scrubbing.
        self._row_worker = Worker("rows")
        self._bulk_worker = Worker("channels")
        self._last_step = 0
        self._ahead: concurrent.futures.Future[np.ndarray] | None = None

    @property
    def resume(self) -> Layout | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        table = self._contents.resume
        return None if table is None else _layout(table)

    @property
    def fixed(self) -> bool:
        return self._header["complete"] or time.time() - self._written_at > _SILENT_SECONDS

    def refresh(self) -> None:
        if not self._header["complete"] and time.monotonic() > self._poll_at:
            with self.lock, contextlib.suppress(errors.Error, OSError):
                header = self._contents.read_header()
                if header["arrays"] == self._header["arrays"]:
                    self._adopt_header(header)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        if channel is not None:
            table = {channel: self._contents.channels[channel]}
            return _submit(self._bulk_worker, lambda: self._read(table, steps, envs)[channel])
        if len(steps) * len(envs) * self.layout.row_bytes > _TILE_BYTES:
            return _submit(
                self._bulk_worker, lambda: self._rows(self._contents.channels, steps, envs)
            )
        request = _submit(self._row_worker, lambda: self._from_tiles(steps, envs))
        if len(steps) == 1:
            self._read_ahead(int(steps[0]), envs)
        return request

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return _submit(
            self._bulk_worker, lambda: self._rows(self._contents.resume or {}, steps, envs)
        )

    def check(self) -> None:
        lost = self._contents.lost()
        self._contents.files.check_unchanged()
        if lost:
            channel, rows = lost
            raise self._missing_error(channel, self.steps[rows.start : rows.stop])

    def health_bits(self) -> Request:
        return Request(lambda: np.array(self._header["health"] & 0xFF))

    def _adopt_header(self, header: dict[str, Any]) -> None:
        capacity = min(array.shape[0] for array in self._contents.channels.values())
        self._header = header
        self._poll_at = time.monotonic() + _POLL_SECONDS
        self._written_at = self._contents.files.written_at()
        self.steps = range(
            header["first_step"], header["first_step"] + min(header["num_steps"], capacity)
        )

    def _read_ahead(self, step: int, envs: np.ndarray) -> None:
        """Fetches the next tiles once the cursor is seen to play or scrub towards them."""
        moved = step - self._last_step
        self._last_step = step
        target = step + int(np.sign(moved)) * (self._tile_steps + 1) // 2
        idle = self._ahead is None or self._ahead.done()
        if idle and 0 < abs(moved) < self._tile_steps and target in self.steps:
            self._ahead = self._row_worker.submit(
                lambda: self._from_tiles(np.array([target]), envs)
            )

    def _from_tiles(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        rows = np.empty((len(steps), len(envs)), self.layout.record)
        step_tiles, step_offsets = np.divmod(steps - self.steps.start, self._tile_steps)
        env_tiles, env_offsets = np.divmod(envs, self._tile_envs)
        for step_tile in np.unique(step_tiles).tolist():
            for env_tile in np.unique(env_tiles).tolist():
                step_mask, env_mask = step_tiles == step_tile, env_tiles == env_tile
                tile = self._tile(step_tile, env_tile, step_offsets[step_mask].max())
                in_tile = np.ix_(step_offsets[step_mask], env_offsets[env_mask])
                rows[np.ix_(step_mask, env_mask)] = tile[in_tile]
        return rows

    def _tile(self, step_tile: int, env_tile: int, needed: int) -> np.ndarray:
        """Returns a tile that includes its row `needed`.

        A cached tile that is too short is read again, since the last one grows during recording.
        """
        tile = self._tiles.pop((step_tile, env_tile), None)
        if tile is None or len(tile) <= needed:
            steps = np.asarray(self.steps[step_tile * self._tile_steps :][: self._tile_steps])
            envs = np.arange(len(self.env_ids))[env_tile * self._tile_envs :][: self._tile_envs]
            tile = self._rows(self._contents.channels, steps, envs)
        # The dict is in the order of last use.
        self._tiles[step_tile, env_tile] = tile
        while len(self._tiles) > max(_CACHE_BYTES // next(iter(self._tiles.values())).nbytes, 1):
            del self._tiles[next(iter(self._tiles))]
        return tile

    def _rows(self, table: _Table, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        rows = np.empty((len(steps), len(envs)), _layout(table).record)
        for name, values in self._read(table, steps, envs).items():
            rows[name] = values
        return rows

    def _read(self, table: _Table, steps: np.ndarray, envs: np.ndarray) -> dict[str, np.ndarray]:
        rows = steps - self.steps.start
        reads = {
            name: array.oindex[_as_slice(rows), _as_slice(envs)].read()
            for name, array in table.items()
        }
        failed = [name for name, read in reads.items() if read.exception()]
        self._contents.files.check_unchanged()
        if failed:
            raise self._damage_error(failed[0], table[failed[0]], rows, envs)
        return {name: read.result() for name, read in reads.items()}

    def _damage_error(
        self, name: str, array: "tensorstore.TensorStore", rows: np.ndarray, envs: np.ndarray
    ) -> errors.Error:
        """Returns an error that names the steps of the first chunk that fails."""
        size = files.chunk_shape(array)[0]
        starts = (np.unique(rows // size) * size).tolist()
        failing = (
            start for start in starts if array.oindex[start, _as_slice(envs)].read().exception()
        )
        return self._missing_error(name, self.steps[next(failing, starts[0]) :][:size])

    def _missing_error(self, name: str, steps: range) -> errors.Error:
        return errors.Error(
            f"Steps {steps[0]} to {steps[-1]} of {name} are missing or damaged in "
            f"{self._contents.folder}. Other steps can still be read."
        )


def _are_lists_of_text(entries: object) -> bool:
    return isinstance(entries, dict) and all(
        isinstance(names, list) and all(isinstance(name, str) for name in names)
        for names in entries.values()
    )


def _is_model_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch("[0-9a-f]{1,64}", name))


def _is_sample(entry: object) -> bool:
    return entry is None or (isinstance(entry, list) and all(type(each) is int for each in entry))


def _is_setup(header: dict[str, Any]) -> bool:
    try:
        tags_and_setup(header)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return False
    return True


def _is_incident_mark(entry: object) -> bool:
    return entry is None or (
        isinstance(entry, dict) and all(type(entry.get(key)) is int for key in IncidentMark._fields)
    )


def _nbytes(array: "tensorstore.TensorStore", shape: tuple[int, ...]) -> int:
    """Returns the size of a part of an array that has this shape."""
    return math.prod(shape) * array.dtype.numpy_dtype.itemsize


def _submit(worker: Worker, job: Callable[[], np.ndarray]) -> Request:
    future = worker.submit(job)
    return Request(future.result, future.done)


def _as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Returns consecutive indices as a slice, which reads far faster."""
    unbroken = len(indices) and (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if unbroken else indices


def _layout(table: _Table) -> Layout:
    """Returns the layout of one row of a table."""
    zeros = {name: np.zeros((), array.dtype.numpy_dtype) for name, array in table.items()}
    return Layout({name: np.broadcast_to(zeros[name], a.shape[2:]) for name, a in table.items()})

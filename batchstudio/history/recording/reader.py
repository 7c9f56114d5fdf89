"""A recording as a `Store`. It reads on its own threads, and reads ahead of the cursor."""

import collections
import concurrent.futures
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from batchstudio import errors
from batchstudio.base.long_jobs import Worker
from batchstudio.history.origin import Origin
from batchstudio.history.recording import files
from batchstudio.history.recording.contents import Contents
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Request, Store

if TYPE_CHECKING:
    import tensorstore

_Table = dict[str, "tensorstore.TensorStore"]
"""The `[steps, envs, ...]` arrays of one group, by name."""

_CACHE_BYTES = 32 << 20
_TILE_BYTES = 1 << 20
_TILE_ENVS = 16
_POLL_SECONDS = 0.2
# A writer adds rows every second or two. One that has been silent this long was killed.
_SILENT_SECONDS = 30.0


class RecordingStore(Store):
    """A store that reads a recording from disk.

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
        self._tiles: collections.OrderedDict[tuple[int, int], np.ndarray] = (
            collections.OrderedDict()
        )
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

    @property
    def nbytes(self) -> int:
        return len(self.steps) * len(self.env_ids) * self.layout.row_bytes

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
        self._tiles[step_tile, env_tile] = tile
        while len(self._tiles) > max(_CACHE_BYTES // next(iter(self._tiles.values())).nbytes, 1):
            self._tiles.popitem(last=False)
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

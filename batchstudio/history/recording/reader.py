"""A recording as a `Store`. It reads on threads of its own, and ahead of the cursor."""

import collections
import concurrent.futures
import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.recording.contents import Contents
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Origin, Request, Store

_CACHE_BYTES = 32 << 20
_TILE_BYTES = 1 << 20
_TILE_ENVS = 16
_POLL_SECONDS = 0.2
# A writer adds rows every second or two. One that has been silent this long was killed.
_SILENT_SECONDS = 30.0


class RecordingStore(Store):
    """Whole rows come through a bounded cache of tiles, each a few envs over a run of steps."""

    settled = True

    def __init__(self, contents: Contents, origin: Origin) -> None:
        header, layout = contents.header, _layout(contents.channels)
        super().__init__(origin, layout, np.array(header["env_ids"]), range(0), "disk")
        self._contents, self.folder = contents, contents.folder
        self._take(header)
        chunk_steps = contents.channels["qpos"].chunk_layout.read_chunk.shape[0]
        self._tile_steps = max(min(chunk_steps, _TILE_BYTES // layout.row_bytes), 1)
        self._tile_envs = min(
            max(_TILE_BYTES // (self._tile_steps * layout.row_bytes), 1), _TILE_ENVS
        )
        self._tiles: collections.OrderedDict[tuple[int, int], np.ndarray] = (
            collections.OrderedDict()
        )
        # Apart, so that a long read of one channel does not hold up scrubbing.
        self._row_thread = concurrent.futures.ThreadPoolExecutor(1, "batchstudio rows")
        self._bulk_thread = concurrent.futures.ThreadPoolExecutor(1, "batchstudio channels")
        self._last_step = 0
        self._ahead: concurrent.futures.Future[Any] | None = None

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
                    self._take(header)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        if channel is not None:
            table = {channel: self._contents.channels[channel]}
            return _on(self._bulk_thread, lambda: self._read(table, steps, envs)[channel])
        if len(steps) * len(envs) * self.layout.row_bytes > _TILE_BYTES:
            return _on(self._bulk_thread, lambda: self._rows(self._contents.channels, steps, envs))
        request = _on(self._row_thread, lambda: self._from_tiles(steps, envs))
        if len(steps) == 1:
            self._read_ahead(int(steps[0]), envs)
        return request

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return _on(self._bulk_thread, lambda: self._rows(self._contents.resume or {}, steps, envs))

    def check(self) -> None:
        if lost := self._contents.lost():
            raise self._lacks(lost[0], self.steps[lost[1].start : lost[1].stop])

    def health_bits(self) -> Request:
        return Request(lambda: np.array(self._header["health"] & 0xFF))

    def _take(self, header: dict[str, Any]) -> None:
        room = min(array.shape[0] for array in self._contents.channels.values())
        self._header, self._poll_at = header, time.monotonic() + _POLL_SECONDS
        self._written_at = self._contents.written_at()
        self.steps = range(
            header["first_step"], header["first_step"] + min(header["num_steps"], room)
        )

    def _read_ahead(self, step: int, envs: np.ndarray) -> None:
        """Fetches the next tiles once the cursor is seen to play or scrub towards them."""
        moved, self._last_step = step - self._last_step, step
        target = step + int(np.sign(moved)) * (self._tile_steps + 1) // 2
        idle = self._ahead is None or self._ahead.done()
        if idle and 0 < abs(moved) < self._tile_steps and target in self.steps:
            self._ahead = self._row_thread.submit(self._from_tiles, np.array([target]), envs)

    def _from_tiles(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        rows = np.empty((len(steps), len(envs)), self.layout.record)
        downs, within = np.divmod(steps - self.steps.start, self._tile_steps)
        acrosses, among = np.divmod(envs, self._tile_envs)
        for down in np.unique(downs).tolist():
            for across in np.unique(acrosses).tolist():
                these, those = downs == down, acrosses == across
                tile = self._tile(down, across, within[these].max())
                rows[np.ix_(these, those)] = tile[np.ix_(within[these], among[those])]
        return rows

    def _tile(self, down: int, across: int, needed: int) -> np.ndarray:
        """Returns a tile that reaches to row `needed`. The last one grows while it is written."""
        tile = self._tiles.pop((down, across), None)
        if tile is None or len(tile) <= needed:
            steps = np.asarray(self.steps[down * self._tile_steps :][: self._tile_steps])
            envs = np.arange(len(self.env_ids))[across * self._tile_envs :][: self._tile_envs]
            tile = self._rows(self._contents.channels, steps, envs)
        self._tiles[down, across] = tile
        while len(self._tiles) > max(_CACHE_BYTES // next(iter(self._tiles.values())).nbytes, 1):
            self._tiles.popitem(last=False)
        return tile

    def _rows(self, table: dict[str, Any], steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        rows = np.empty((len(steps), len(envs)), _layout(table).record)
        for name, values in self._read(table, steps, envs).items():
            rows[name] = values
        return rows

    def _read(self, table: dict[str, Any], steps: np.ndarray, envs: np.ndarray) -> dict[str, Any]:
        rows = steps - self.steps.start
        reads = {name: array.oindex[_run(rows), _run(envs)].read() for name, array in table.items()}
        for name, read in reads.items():
            if read.exception():
                raise self._damage(name, table[name], rows, envs)
        return {name: read.result() for name, read in reads.items()}

    def _damage(self, name: str, array: Any, rows: np.ndarray, envs: np.ndarray) -> errors.Error:
        """Returns an error that names the steps of the first chunk that fails."""
        size = array.chunk_layout.read_chunk.shape[0]
        starts = (np.unique(rows // size) * size).tolist()
        failing = (start for start in starts if array.oindex[start, _run(envs)].read().exception())
        return self._lacks(name, self.steps[next(failing, starts[0]) :][:size])

    def _lacks(self, name: str, steps: range) -> errors.Error:
        return errors.Error(
            f"Steps {steps[0]} to {steps[-1]} of {name} are missing or damaged in "
            f"{self._contents.folder}. Other steps can still be read."
        )


def _on(thread: concurrent.futures.Executor, job: Callable[[], np.ndarray]) -> Request:
    future = thread.submit(job)
    return Request(future.result, future.done)


def _run(indices: np.ndarray) -> Any:
    """Returns consecutive indices as a slice, which reads far faster."""
    unbroken = len(indices) and (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if unbroken else indices


def _layout(table: dict[str, Any]) -> Layout:
    zeros = {name: np.zeros((), array.dtype.numpy_dtype) for name, array in table.items()}
    return Layout({name: np.broadcast_to(zeros[name], a.shape[2:]) for name, a in table.items()})

"""Steps a batch into a recording. The disk is written on another thread."""

import collections
import concurrent.futures
import contextlib
import functools
import math
import pathlib
import time

import numpy as np
import tqdm

from batchstudio.base.long_jobs import Worker, can_show_bars
from batchstudio.history.recording.writer import Block, Writer
from batchstudio.history.store import Request
from batchstudio.steppers.batch import Batch

RING_STEPS = 64
"""How many steps the ring should keep. Rows are copied out in blocks of at most this size."""

_BLOCKS_IN_FLIGHT = 2
# A block takes about this long, so that Ctrl-C, the progress bar and a viewer of the recording do
# not wait long on a slow device. A shorter block would cost more, because a chunk of the recording
# is written again for each block that overlaps it.
_BLOCK_SECONDS = 2.0


def record_steps(
    batch: Batch, path: pathlib.Path, count: int, envs: np.ndarray, *, force: bool, quiet: bool
) -> None:
    """Writes the newest row and `count` more, for the envs at the positions `envs`."""
    first, quiet = batch.store.steps[-1], quiet or not can_show_bars()
    with (
        Writer(batch.store, path, range(first, first + count + 1), envs, force) as writer,
        tqdm.tqdm(total=count, unit="step", disable=quiet, mininterval=0.5) as bar,
        contextlib.closing(Worker("writer")) as worker,
    ):
        writer.append(writer.request(batch.store.steps[-1:]))
        writer.publish()
        _RecordingLoop(batch, writer, worker, bar).run(count)


class _RecordingLoop:
    """Steps the batch and writes its rows. The device is at most one block ahead of the disk."""

    def __init__(self, batch: Batch, writer: Writer, worker: Worker, bar: tqdm.tqdm) -> None:
        self._batch, self._writer, self._worker, self._bar = batch, writer, worker, bar
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._waited = 0.0

    def run(self, count: int) -> None:
        batch, writer = self._batch, self._writer
        began = time.monotonic()
        queued = 0
        while queued < count:
            rate = (writer.count - 1) / max(time.monotonic() - began, 1e-3)
            # A block ends where a chunk does, so that few chunks are written twice.
            to_chunk_end = writer.block_steps - (queued + 1) % writer.block_steps
            # The power of two, at least 4, nearest to the steps that `_BLOCK_SECONDS` allows.
            time_limit = 1 << max(round(math.log2(max(rate * _BLOCK_SECONDS, 1))), 2)
            size = min(count - queued, to_chunk_end, batch.store.capacity, time_limit)
            done = batch.step(size)
            before = self._pending[-1] if self._pending else None
            block = writer.request(batch.store.steps[-size:])
            self._pending.append(
                self._worker.submit(functools.partial(self._append, block, before))
            )
            queued += size
            # The loop waits for the first block, because that gives the first measure of the rate.
            is_first_block = queued == size
            if len(self._pending) == _BLOCKS_IN_FLIGHT or is_first_block:
                self._await_oldest(done)
        while self._pending:
            self._await_oldest(None)

    def _append(self, block: Block, before: concurrent.futures.Future[None] | None) -> None:
        """Writes a block. If the one `before` failed, it raises, so as not to take its place."""
        if before is not None:
            before.result()
        self._writer.append(block)

    def _await_oldest(self, done: Request | None) -> None:
        """Waits for the oldest block's write. Once `done` is ready, the device is waiting too."""
        oldest = self._pending.popleft()
        while not concurrent.futures.wait([oldest], 0.05).done:
            if done is not None and done.ready():
                self._waited += 0.05
                self._bar.set_postfix_str(
                    f"stepping waited {self._waited:.1f} s for the disk", refresh=False
                )
        oldest.result()
        self._bar.update(self._writer.count - 1 - self._bar.n)

"""Steps a batch into a recording. The disk is written on another thread."""

import collections
import concurrent.futures
import math
import pathlib
import time

import numpy as np
import tqdm

from batchstudio.history.recording.writer import Block, Writer
from batchstudio.history.store import Request
from batchstudio.steppers.batch import Batch

RING_STEPS = 64
"""The steps that the ring should hold: rows leave it in runs of at most so many."""

_BLOCKS_IN_FLIGHT = 2
# So that Ctrl-C, the progress bar and a viewer that follows need not wait long on a slow device.
# A shorter block would cost more: a chunk is written again for each block that has a part in it.
_BLOCK_SECONDS = 2.0


def record(
    batch: Batch, path: pathlib.Path, count: int, envs: np.ndarray, *, force: bool, quiet: bool
) -> None:
    """Writes the newest row and `count` more, of the envs at those positions."""
    first = batch.store.steps[-1]
    with (
        Writer(batch.store, path, range(first, first + count + 1), envs, force) as writer,
        tqdm.tqdm(total=count, unit="step", disable=quiet, mininterval=0.5) as bar,
        concurrent.futures.ThreadPoolExecutor(1, "batchstudio writer") as thread,
    ):
        writer.append(writer.request(batch.store.steps[-1:]))
        writer.publish()
        _Pump(batch, writer, thread, bar).run(count)


class _Pump:
    """Keeps the device a block ahead of the disk, and never more."""

    def __init__(
        self, batch: Batch, writer: Writer, thread: concurrent.futures.Executor, bar: tqdm.tqdm
    ) -> None:
        self._batch, self._writer, self._thread, self._bar = batch, writer, thread, bar
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._waited = 0.0

    def run(self, count: int) -> None:
        batch, writer, began, queued = self._batch, self._writer, time.monotonic(), 0
        while queued < count:
            rate = (writer.count - 1) / max(time.monotonic() - began, 1e-3)
            # A block ends where a chunk does, so that few chunks are written twice.
            to_edge = writer.block_steps - (queued + 1) % writer.block_steps
            timely = 1 << max(round(math.log2(max(rate * _BLOCK_SECONDS, 1))), 2)
            size = min(count - queued, to_edge, batch.store.capacity, timely)
            done = batch.step(size)
            before = self._pending[-1] if self._pending else None
            block = writer.request(batch.store.steps[-size:])
            self._pending.append(self._thread.submit(self._append, block, before))
            queued += size
            # The first block is waited for, since it shows the rate.
            if len(self._pending) == _BLOCKS_IN_FLIGHT or queued == size:
                self._await_oldest(done)
        while self._pending:
            self._await_oldest(None)

    def _append(self, block: Block, before: concurrent.futures.Future[None] | None) -> None:
        """A block that follows a failed one must not take its place."""
        if before is not None:
            before.result()
        self._writer.append(block)

    def _await_oldest(self, done: Request | None) -> None:
        oldest = self._pending.popleft()
        while not concurrent.futures.wait([oldest], 0.05).done:
            if done is not None and done.ready():
                self._waited += 0.05
                self._bar.set_postfix_str(
                    f"stepping waited {self._waited:.1f} s for the disk", False
                )
        oldest.result()
        self._bar.update(self._writer.count - 1 - self._bar.n)

"""Writes a PyTorch ring many rows at a time, which takes hardly more operations than one row."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.ring import packing
from batchstudio.history.ring.ring_store import RingArrays
from batchstudio.history.schema.arrays import cast
from batchstudio.history.schema.row import EpisodeTotals
from batchstudio.probe import inputs
from batchstudio.probe.loop_session import TapeWriter
from batchstudio.probe.tape import Plan, RunningTotals, Tape
from batchstudio.probe.trainers.snapshots import Tensors

_MAX_QUEUED = 16
# With camera images among the observations, fewer rows are queued.
_MAX_QUEUED_BYTES = 256 << 20
_Queued = TypeVar("_Queued")


class QueuedWriter(TapeWriter, Generic[_Queued]):
    """Queues rows, and writes them when there are enough or when anything reads the ring."""

    def __init__(self, plan: Plan, unpack: Callable[[Sequence[_Queued]], Tensors]) -> None:
        """`unpack` returns the arrays of some queued rows, as `[rows * envs, ...]`.

        They must include `reward`, `done` and `truncated`.
        """
        super().__init__(plan)
        self.arrays = RingArrays(self.tape.blocks, before_read=self.flush)
        self._unpack = unpack
        self._queue: list[_Queued] = []
        row_bytes = sum(array.nbytes for array in plan.given.values())
        self.rows_per_write = min(max(_MAX_QUEUED_BYTES // row_bytes, 1), _MAX_QUEUED)

    def queue(self, row: _Queued) -> None:
        self._queue.append(row)
        # The rows of one write lie side by side in the ring.
        is_at_end = (self.tape.count + len(self._queue)) % self._plan.capacity == 0
        if is_at_end or len(self._queue) >= self.rows_per_write:
            self.flush()

    def flush(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        plan, tape = self._plan, self.tape
        slots = slice(tape.count % plan.capacity, tape.count % plan.capacity + len(queue))
        dropped = plan.lap if tape.count + len(queue) == 2 * plan.lap else 0
        with plan.library.computing():
            try:
                tape = self._written(self._unpack(queue), slots, dropped)
            except BaseException:
                # The rows have been counted. Their slots must not show the rows that were there.
                for block in tape.blocks.values():
                    block[slots] = math.nan if block.is_floating_point() else 0
                raise
            finally:
                self.tape = tape._replace(count=tape.count + len(queue) - dropped)

    def _written(self, arrays: Tensors, slots: slice, dropped: int) -> Tape:
        """Does what `Plan.written` does for each row. It takes all rows as one larger batch."""
        plan, tape = self._plan, self.tape
        count = slots.stop - slots.start
        arrays = {name: plan.library.convert(array) for name, array in arrays.items()}
        row, after = plan.make_row(arrays, self._totals_before(arrays, count))
        row = {name: cast(row[name], field.block) for name, field in plan.layout.fields.items()}
        for dtype, rows in packing.packed(plan.layout, row).items():
            tape.blocks[dtype][slots] = self._by_row(rows)
        severity, incident_rows = tape.severity, tape.incident_rows
        if plan.finds_incidents:
            read = {name: self._by_row(row[name]) for name in ("health", "incident") if name in row}
            by_row = plan.severity(read)
            so_far = plan.after_recovery(tape, by_row[0], self.checked)
            worst, first = torch.max(by_row, dim=0)
            severity = torch.maximum(so_far, worst)
            new_rows = cast(first, "int32") + tape.count
            incident_rows = torch.where(severity > so_far, new_rows, incident_rows)
            incident_rows = torch.where(incident_rows >= dropped, incident_rows - dropped, -1)
        steps, reward, overflow = (each[-plan.envs :] for each in (*after.episode, after.overflow))
        return tape._replace(
            before=RunningTotals(EpisodeTotals(steps, reward), overflow),
            severity=severity,
            incident_rows=incident_rows,
        )

    def _totals_before(self, arrays: Tensors, count: int) -> RunningTotals:
        """Returns what each row needs from the rows before it, as `[rows * envs]`."""
        before = self.tape.before
        done = self._by_row(arrays["done"] | arrays["truncated"])[:-1]
        rewards = self._by_row(cast(arrays["reward"], "float32"))[:-1]
        totals = [before.episode]
        for reward, ended in zip(rewards, done, strict=True):
            totals.append(totals[-1].after_step(reward).restarted(ended))
        overflow = torch.as_tensor(before.overflow).repeat(count, 1)
        if inputs.WARP_OVERFLOW in arrays:
            overflow[1:] = torch.where(done, 0, self._by_row(arrays[inputs.WARP_OVERFLOW])[:-1])
        episode = EpisodeTotals(*(torch.cat(each) for each in zip(*totals, strict=True)))
        return RunningTotals(episode, overflow.ravel())

    def _by_row(self, array: "torch.Tensor") -> "torch.Tensor":
        return array.unflatten(0, (-1, self._plan.envs))

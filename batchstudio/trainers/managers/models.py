"""Follows the fields of the model that each env has for itself, without waiting for the device.

Each step after a write to one of them, by an event or by the user's code, takes a snapshot of them
all. At the session's next check, the device compares each snapshot with the one before, and the
envs that differ come to the host with that check's wait.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import nominal_field
from batchstudio.history.ring.torch_library import write_count
from batchstudio.history.schema.arrays import to_numpy
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.session import Fetch
from batchstudio.probe.torch_snapshots import Copy, Snapshots, Tensors, copy_all

_JOB = "read the envs' models"
# A write that Warp makes on its own is not counted by PyTorch, and is found within so many steps.
_COMPARE_EVERY = 64
# If the snapshots between two checks would take more than this, they are compared sooner.
_MAX_BYTES = 256 << 20
_MIN_FETCHED_ENVS = 256


class ModelSource(NamedTuple):
    """Where an engine keeps each env's model. The recorder keeps this, so it must not keep the env.

    Attributes:
        arrays: Returns the `[envs, ...]` arrays by their `MjModel` names. Each has `detach`, which
            returns a tensor. An array that is new must be another object.
        as_fields: Turns some envs' rows of those, as `[envs, numbers]`, into the recorded model's.
        notes_writes: Whether the adapter calls `note_write`, and never replaces an array.
    """

    arrays: Callable[[], Mapping[str, Any]]
    as_fields: Callable[[Fields], Fields] = dict
    notes_writes: bool = False


class ModelTracker:
    """Tells the recorder of each env's new fields, and of the step from which they apply."""

    def __init__(
        self, source: ModelSource, recorder: Recorder, envs: int, block_steps: int
    ) -> None:
        self._source, self._envs = source, envs
        self._recorder = recorder
        self._block_steps = block_steps
        self._lock = threading.RLock()
        self._fields: Tensors = {}
        self._arrays: list[object] = []
        self._calls = self._last_count = 0
        self._write_counts: list[int | None] = []
        self._is_written = False
        # The newest values that the recorder has, as `[envs, numbers]`.
        self._known: dict[str, np.ndarray] = {}
        # The step of each snapshot from slot 1 on. Slot 0 has the one that was compared last.
        self._steps: list[int] = []
        self._allocate(1)
        # mjlab makes its tensors on first use. Those made in inference mode count no writes.
        with recorder.faults.contained(_JOB):
            self._find_fields()
        recorder.fetch_at_checks(_JOB, self._compare)

    def note_write(self) -> None:
        """Has the next step take a snapshot, after a write that PyTorch does not count."""
        self._is_written = True

    def copy_with(self, others: list[Copy]) -> None:
        """Makes some copies, and with them a snapshot of the fields if those may have changed."""
        step, is_wanted, own = self._recorder.next_step, False, []
        with self._recorder.faults.contained(_JOB):
            is_wanted = self._may_have_changed()
            if is_wanted and len(self._steps) == self._slots:
                self._compare_now()
                self._grow()
        with self._lock:
            with self._recorder.faults.contained(_JOB):
                own = self._snapshots.copies(len(self._steps) + 1) if is_wanted else []
            copy_all(others + own)
            if own:
                self._steps.append(step)
        # Viewers see the first row at once.
        if self._calls == 1:
            with self._recorder.faults.contained(_JOB):
                self._compare_now()

    def _may_have_changed(self) -> bool:
        is_due = self._is_written or self._calls % _COMPARE_EVERY == 0
        self._calls, self._is_written = self._calls + 1, False
        if self._source.notes_writes:
            return is_due and bool(self._fields)
        # mjlab makes new arrays whenever it expands a field.
        if list(map(id, self._source.arrays().values())) != list(map(id, self._arrays)):
            self._find_fields()
        counts, self._write_counts = self._write_counts, [*map(write_count, self._fields.values())]
        return bool(self._fields) and (is_due or counts != self._write_counts or None in counts)

    def _find_fields(self) -> None:
        self._compare_now()
        arrays, fields = self._source.arrays(), {}
        for name, array in arrays.items():
            tensor = array.detach()
            nominal = nominal_field(self._recorder.description.model, name).astype(np.float32)
            example = {name: np.zeros((1, tensor.shape[1:].numel()), np.float32)}
            if self._source.as_fields(example)[name].size != nominal.size:
                self._recorder.faults.log_once(
                    f"field {name}",
                    f"batchstudio cannot keep each env's {name}, which has another size in Warp.",
                )
            elif nominal.size:
                fields[name] = tensor
                self._known.setdefault(name, np.tile(nominal.ravel(), (len(tensor), 1)))
        with self._lock:
            self._fields, self._arrays, self._write_counts = fields, list(arrays.values()), []
            self._allocate(self._slots)

    def _grow(self) -> None:
        """Makes room for a snapshot in each step. Fields that are drawn only once never need it."""
        room = _MAX_BYTES // sum(tensor.nbytes for tensor in self._fields.values())
        if (slots := min(room, self._block_steps)) > self._slots:
            with self._lock:
                self._allocate(slots)

    def _allocate(self, slots: int) -> None:
        fields, envs = self._fields, self._envs
        readers = {name: functools.partial(fields.__getitem__, name) for name in fields}
        self._snapshots, self._slots = Snapshots(readers, envs, _raise), slots
        self._snapshots.allocate(slots + 1)
        self._is_all_new = True

    def _compare_now(self) -> None:
        if fetch := self._compare():
            fetch.take(*map(to_numpy, fetch.arrays))

    @torch.inference_mode()
    def _compare(self) -> Fetch | None:
        """Queues the comparison of the new snapshots, and the gathering of the envs that differ."""
        with self._lock:
            steps, self._steps = self._steps, []
            if not steps:
                return None
            buffers, last = self._snapshots.buffers, len(steps)
            columns = [each.view(*each.shape[:2], -1)[: last + 1] for each in buffers.values()]
            values = torch.cat(columns, dim=2).float()
            copy_all((each[0], each[last]) for each in buffers.values())
            is_all_new, self._is_all_new = self._is_all_new, False
        widths = {name: each.shape[2] for name, each in zip(buffers, columns, strict=True)}
        # Their bits are compared, so that a NaN equals itself.
        bits = values.view(torch.int32)
        differs = (bits[1:] != bits[:-1]).any(dim=2)
        if is_all_new:
            differs[0].fill_(True)
        differs, values = differs.flatten(), values[1:].flatten(0, 1)
        # The host does not know how many differ, so it fetches twice as many as last time.
        size = min(max(2 * self._last_count, _MIN_FETCHED_ENVS), len(differs))
        guess = differs.nonzero_static(size=size)[:, 0]

        def take(rows: np.ndarray, new: np.ndarray) -> None:
            if rows[-1] >= 0 and size < len(differs):
                every = differs.nonzero()[:, 0]
                rows, new = to_numpy(every), to_numpy(values[every])
            count = self._last_count = int((rows >= 0).sum())
            slots, envs = np.divmod(rows[:count], len(differs) // last)
            for slot in np.unique(slots).tolist():
                own = np.flatnonzero(slots == slot)
                self._report(widths, steps[slot], envs[own], new[own])

        return Fetch([guess, values[guess]], take)

    def _report(
        self, widths: dict[str, int], step: int, envs: np.ndarray, values: np.ndarray
    ) -> None:
        """Gives the recorder what is new among some envs' fields, which are side by side."""
        arrays = np.split(values, np.cumsum(list(widths.values()))[:-1], axis=1)
        fields, is_new = {}, np.zeros(len(envs), bool)
        for name, field in self._source.as_fields(dict(zip(widths, arrays, strict=True))).items():
            new = field.reshape(len(envs), -1)
            if (differs := (new != self._known[name][envs]).any(axis=1)).any():
                self._known[name][envs] = fields[name] = new
                is_new |= differs
        if fields:
            new_fields = {name: new[is_new] for name, new in fields.items()}
            self._recorder.set_models(new_fields, envs[is_new], step)


def _raise(_name: str, error: Exception) -> None:
    raise error

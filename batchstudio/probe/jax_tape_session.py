"""The session of a probe inside `jit`, `scan` or `pmap`: the Python side of `host_calls`.

Devices drift apart between collectives, but they all make the same sequence of calls. So that a
read sees one moment, all devices pause at the same call: the first that none has made yet.
"""

import concurrent.futures
import dataclasses
import functools
import threading

import jax
import numpy as np

from batchstudio import errors
from batchstudio.history.joined import JoinedStore
from batchstudio.history.origin import Origin
from batchstudio.probe import jax_host_calls as host_calls
from batchstudio.probe.incidents import found_since
from batchstudio.probe.jax_host_calls import CheckIn, Question
from batchstudio.probe.jax_tape_part import TapePart
from batchstudio.probe.log.run_log import RunLog
from batchstudio.probe.session import Pause, Savers, Session, Viewer, steps_in_ring
from batchstudio.probe.tape import Plan

_ANSWER_SECONDS = 30.0
# The log pauses the devices as a viewer does.
_LOG: Viewer = object()


@dataclasses.dataclass
class _Device:
    """What the session knows about one device's tape.

    Attributes:
        calls: How many regular calls (see `CheckIn.due`) the device has made.
        next_first: The step at which a new tape would begin.
        table_version: The version of the breakpoint that the tape has, or -1 for a new tape that
            still needs it.
        stopped: Whether the device is paused for a viewer.
        saving: Whether one of its incidents is being saved.
        inbox: The questions that wait for the device, each with the future for its answer.
        answering: The future for the question that the device has taken.
    """

    calls: int = 0
    next_first: int = 0
    table_version: int = 0
    stopped: bool = False
    saving: bool = False
    inbox: list[tuple[Question, concurrent.futures.Future[np.ndarray]]] = dataclasses.field(
        default_factory=list
    )
    answering: concurrent.futures.Future[np.ndarray] | None = None


class TapeSession(Session):
    """The session behind `Probe.write`, `append` and `answer`.

    It implements `host_calls.Callbacks`, whose methods run on the devices' threads.

    Attributes:
        num_tapes: How many tapes have been begun.
        tape_start: The first step of the newest of them.
    """

    def __init__(
        self,
        plan: Plan,
        every: int,
        savers: Savers,
        origin: Origin,
        env_ids: np.ndarray,
    ) -> None:
        super().__init__(plan, every, savers)
        ids_by_device = env_ids.reshape(-1, plan.envs)
        self._devices = [_Device(next_first=self.first_step) for _ in ids_by_device]
        self._parts = [
            TapePart(origin, plan, ids, functools.partial(self._ask, device))
            for ids, device in zip(ids_by_device, self._devices, strict=True)
        ]
        self.store = JoinedStore(origin, self._parts, range(0), "device")
        self._pause_at_call: int | None = None
        self.num_tapes = 0
        self.tape_start = -1

    @property
    def still(self) -> bool:
        return all(device.stopped for device in self._devices)

    @property
    def log_periods(self) -> list[int]:
        return [] if self.log is None else self.log.periods

    @property
    def first_step_of_new_tape(self) -> int:
        return self._devices[0].next_first

    def arrive(self, news: jax.Array) -> np.ndarray:
        """Takes a device's report. Returns the tape's `first`, and whether questions wait."""
        report = CheckIn(*np.asarray(news).tolist())
        device, part = self._devices[report.device], self._parts[report.device]
        stored_first = report.first_high, report.first_low
        first = host_calls.first_step(self.plan, stored_first, report.checked, report.count)
        with self.changed:
            if report.checked == 0:
                # The tape is new. It continues the count of steps, and has no breakpoint yet.
                first = device.next_first
                device.table_version = -1 if self._table.count else self._table_version
                if report.count and first > self.tape_start:
                    self._start_tape(first)
            steps = steps_in_ring(first, report.count, self.plan.capacity)
            if report.device == 0:
                # If the same tape is written twice, the same steps get other rows.
                if steps.stop <= self.store.steps.stop:
                    self.store.revision += 1
                self.store.steps = steps
            part.zero, part.steps = first, steps
            if report.hit_row >= 0 and device.table_version == self._table_version:
                self._pause_for_hit(part.env_ids[report.hit_env], first + report.hit_row)
            if report.due:
                # The next rows may never be reported, so a new tape leaves room for their steps.
                if report.count:
                    room = -report.count % self.every
                    device.next_first = max(device.next_first, steps.stop + room)
                device.calls += 1
                self._pause_if_log_is_due(device, steps, bool(report.for_log))
                device.stopped = device.calls == self._pause_at_call
            if report.alarm and self._incidents is not None and self._incidents.wanted:
                device.saving = True
                dropped = host_calls.rows_dropped(self.plan, report.checked, report.count)
                arguments = report.device, report.checked - dropped
                threading.Thread(target=self._save, args=arguments, daemon=True).start()
            if self.paused_by:
                self.changed.notify_all()
            has_questions = (
                device.stopped or device.saving or device.table_version != self._table_version
            )
        return np.array([*host_calls.split_step(first), has_questions], np.int32)

    def next_question(self, device: jax.Array, turn: jax.Array) -> Question:
        own = self._devices[int(device)]
        with self.changed:
            self.changed.wait_for(lambda: own.inbox or not (own.stopped or own.saving))
            if own.inbox:
                question, own.answering = own.inbox.pop(0)
                return question
            if own.table_version != self._table_version:
                own.table_version = self._table_version
                return Question.of(self.plan, host_calls.TABLE, self._table)
        return Question.of(self.plan, host_calls.STOP)

    def take_answer(self, device: jax.Array, answer: list[jax.Array]) -> np.int32:
        if future := self._devices[int(device)].answering:
            future.set_result(np.concatenate(answer))
        return np.int32(0)

    def save_pending(self) -> None:
        # The devices report each incident at once, so it is enough to wait for the saving.
        with self.changed:
            self.changed.wait_for(
                lambda: not any(device.saving for device in self._devices), _ANSWER_SECONDS
            )
        if self.log is not None:
            self.log.flush(None)

    def _start_tape(self, first: int) -> None:
        self.num_tapes += 1
        self.tape_start = first
        if self.log is not None:
            self.log.start_tape(first, self.store.steps)

    def _pause_if_log_is_due(self, device: _Device, steps: range, must_read: bool) -> None:
        """Has all devices pause at the call that this one is the first to make, for the log."""
        log = self.log
        is_first = all(device.calls > other.calls for other in self._devices if other is not device)
        if log is None or self._closed or not is_first or not log.has_unread(steps):
            return
        if must_read or log.is_due(steps, self.plan.capacity):
            self.paused_by[_LOG] = Pause("the log")
            self._pause_at_call = device.calls
            threading.Thread(target=self._read_for_log, args=[log], daemon=True).start()

    def _read_for_log(self, log: RunLog) -> None:
        try:
            with self.changed:
                self.changed.wait_for(lambda: self.still or self._closed, _ANSWER_SECONDS)
            if self.still:
                log.read(self.store, keep_spare=True)
        finally:
            self.unpause(_LOG)

    def _add_pause(self, viewer: Viewer, who: str) -> None:
        super()._add_pause(viewer, who)
        if self.paused_by and self._pause_at_call is None:
            self._pause_at_call = max(device.calls for device in self._devices) + 1

    def _continue_training(self) -> None:
        self._pause_at_call = None
        for device in self._devices:
            device.stopped = False

    def _ask(self, device: _Device, question: Question) -> np.ndarray:
        """Sends a question to a device that is paused or saving, and waits for the answer."""
        future: concurrent.futures.Future[np.ndarray] = concurrent.futures.Future()
        with self.changed:
            if not (device.stopped or device.saving):
                raise errors.Error("Training has gone on.")
            device.inbox.append((question, future))
            self.changed.notify_all()
        return future.result(_ANSWER_SECONDS)

    def _save(self, index: int, since: int) -> None:
        """Saves the incidents of device `index` from row `since` on, while that device waits."""
        part, incidents = self._parts[index], self._incidents
        try:
            assert incidents is not None
            rows, severity = part.incident_state()
            incidents.save(part, found_since(rows, severity, since, part.zero))
        finally:
            with self.changed:
                self._devices[index].saving = False
                self.changed.notify_all()

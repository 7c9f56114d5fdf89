"""The sessions whose ring is in JAX: that of a compiled loop, and that of a Python loop."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from batchstudio import errors
from batchstudio.history.origin import Origin
from batchstudio.history.ring import jax_devices, packing, queries, totals
from batchstudio.history.ring.jax_arrays import JaxArrays
from batchstudio.history.ring.jax_devices import Device
from batchstudio.history.ring.ring_store import RingArrays, RingFunction, RingStore
from batchstudio.history.schema.arrays import Array
from batchstudio.history.schema.state import BAD_NUMBER
from batchstudio.history.store import Request, completed
from batchstudio.probe import jax_host_calls as host_calls
from batchstudio.probe import step_clock
from batchstudio.probe.jax_host_calls import CheckIn, Question
from batchstudio.probe.loop_session import LoopSession
from batchstudio.probe.planner import Room
from batchstudio.probe.run_log import RunLog
from batchstudio.probe.session import LOG_READER, Pause, Savers, Session
from batchstudio.probe.tape import Plan, Tape

_ANSWER_SECONDS = 30.0
_LAST_SCAN_SECONDS = 120.0


@dataclasses.dataclass
class _Device:
    """What the session knows about one device's tape.

    Attributes:
        calls: How many regular calls (see `CheckIn.due`) the device has made.
        next_first: The step at which a new tape would begin.
        table_version: The version of the breakpoint that the tape has, or -1 for a new tape that
            still needs it.
        is_stopped: Whether the device is paused for a viewer.
        is_saving: Whether one of its incidents is being saved.
        muted: The tape's `CheckState.muted`.
        inbox: The questions that wait for the device, each with the future for its answer.
        answering: The future for the question that the device has taken.
    """

    calls: int = 0
    next_first: int = 0
    table_version: int = 0
    is_stopped: bool = False
    is_saving: bool = False
    muted: int = 0
    inbox: list[tuple[Question, concurrent.futures.Future[np.ndarray]]] = dataclasses.field(
        default_factory=list
    )
    answering: concurrent.futures.Future[np.ndarray] | None = None


class TapeSession(Session):
    """The session behind `Probe.write`, `append` and `answer`.

    It implements `host_calls.Callbacks`, whose methods run on the devices' threads. Devices drift
    apart between collectives, but they all make the same sequence of calls. So that a read sees one
    moment, all devices pause at the same call: the first that none has made yet, or a later one
    that another host needs.

    Attributes:
        num_tapes: How many tapes have been begun.
        tape_start: The first step of the newest of them.
        newest_tape: The last tape that has come out of a program, if its rows are to be saved.
    """

    def __init__(self, plan: Plan, every: int, savers: Savers, origin: Origin) -> None:
        super().__init__(plan, every, savers)
        env_ids = origin.models.env_ids
        ids_by_device = env_ids.reshape(-1, plan.envs)
        self._devices = [_Device(next_first=savers.first_step) for _ in ids_by_device]
        asks = [functools.partial(self._ask, device) for device in self._devices]
        self._arrays = _TapeArrays(plan, asks)
        self.store = RingStore(origin, plan.layout, self._arrays, env_ids)
        self.store.steps = range(0)
        # A device saves its incidents while the others go on, so each has a store of its own too.
        self._parts = [
            RingStore(origin, plan.layout, _TapeArrays(plan, [ask]), ids)
            for ask, ids in zip(asks, ids_by_device, strict=True)
        ]
        self.num_tapes = 0
        self.tape_start = -1
        self.newest_tape: Tape | None = None

    @property
    def log_periods(self) -> list[int]:
        return [] if self.log is None else self.log.periods

    @property
    def first_step_of_new_tape(self) -> int:
        return self._devices[0].next_first

    def arrive(self, news: jax.Array, *times: jax.Array) -> np.ndarray:
        """Takes a device's report. Returns `first`, `muted`, and whether questions wait."""
        report = CheckIn(*np.asarray(news).tolist())
        device, part = self._devices[report.device], self._parts[report.device]
        stored_first = report.first_high, report.first_low
        first = host_calls.first_step(self.plan, stored_first, report.checked, report.count)
        for newest in times:
            self._read_times(np.asarray(newest)[max(len(newest) - report.count, 0) :])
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
                self.store.zero, self.store.steps = first, steps
            last_reported = part.steps.stop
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
                device.is_stopped = self._must_stop_at(device.calls)
            self._save_if_needed(report, last_reported)
            if self.paused_by:
                self._apply_pauses()
            has_questions = (
                device.is_stopped or device.is_saving or device.table_version != self._table_version
            )
        return np.array([*host_calls.split_step(first), device.muted, has_questions], np.int32)

    def store_of(self, tape: Tape, first: int, count: int) -> RingStore:
        """Like `ring_of`. The tape's rows may be the first to show the seconds of a step."""
        store, clock = ring_of(self.plan, tape, self.store.origin, first, count), self.plan.clock
        if clock is not None and not clock.is_known:
            steps, envs = np.asarray(store.steps[-step_clock.ROWS :]), np.arange(self.plan.envs)
            self._read_times(store.request(steps, envs, "time").result())
            store.origin = self.store.origin
        return store

    def _read_times(self, times: np.ndarray) -> None:
        """Takes the seconds of a step from the newest rows' `time`, unless they are known."""
        clock = self.plan.clock
        with self.changed:
            if clock is not None and not clock.is_known:
                clock.read(times)
                self.store.origin = dataclasses.replace(self.store.origin, dt=clock.seconds)

    def next_question(self, device: jax.Array, turn: jax.Array) -> Question:
        own = self._devices[int(device)]
        with self.changed:
            self.changed.wait_for(lambda: own.inbox or not (own.is_stopped or own.is_saving))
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
        # A device reports an incident at its next call, and then waits for the saving.
        with self.changed:
            self.changed.wait_for(
                lambda: not any(device.is_saving for device in self._devices), _ANSWER_SECONDS
            )
        try:
            self._read_newest_tape()
        finally:
            if self._incidents is not None:
                self._incidents.flush()
            if self.log is not None:
                self.log.flush(None)

    def finish_tape(self) -> None:
        """Takes in the last rows of the newest tape, which will not be written again."""
        # The wait is limited, since the program may be in a collective with a host that has died.
        deadline = time.monotonic() + _LAST_SCAN_SECONDS
        while self.newest_tape and _is_running(self.newest_tape) and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            if steps := self._read_newest_tape():
                for device in self._devices:
                    device.next_first = max(device.next_first, steps.stop)
        finally:
            self.newest_tape = None

    def _read_newest_tape(self) -> range | None:
        """Gives the log and the incidents the rows that no call has. Returns the tape's steps."""
        tape = self.newest_tape
        if tape is None or _is_running(tape) or _is_donated(tape):
            return None
        first, checked, count = host_calls.counters(self.plan, tape)
        with self.changed:
            if not checked:
                first = self.first_step_of_new_tape
            steps = steps_in_ring(first, count, self.plan.capacity)
            # A program may have gone on with the tape, and not have returned it.
            if not steps or steps.stop < self.store.steps.stop:
                return None
            if not checked and first > self.tape_start:
                self._start_tape(first)
            self.store.steps = steps
        store = self.store_of(tape, first, count)
        if self._incidents is not None and self._wants_incidents:
            since = checked - host_calls.rows_dropped(self.plan, checked, count)
            if checked and any(device.muted for device in self._devices):
                # A breakpoint has rows checked without a call.
                since = min(since, *(part.steps.stop - first for part in self._parts))
            rows, marks = map(_of_local_envs, (tape.incident_rows, tape.marks))
            self._incidents.save(store, rows, marks, since, first)
        if self.log is not None:
            self.log.read(store, keep_spare=True)
        return steps

    def _start_tape(self, first: int) -> None:
        self.num_tapes += 1
        self.tape_start = first
        if self.log is not None:
            self.log.start_tape(first, self.store.steps)

    def _pause_if_log_is_due(self, device: _Device, steps: range, must_read: bool) -> None:
        """Has all devices pause at the call that this one is the first to make, for the log."""
        log = self.log
        is_first = all(device.calls > other.calls for other in self._devices if other is not device)
        if log is None or self.is_closed or not is_first or not log.has_unread(steps):
            return
        if must_read or log.is_due(steps.stop, self.plan.capacity):
            self.paused_by[LOG_READER] = Pause("the log", device.calls, has_all_ranks=True)
            threading.Thread(target=self._read_for_log, args=[log, must_read], daemon=True).start()

    def _read_for_log(self, log: RunLog, may_be_last: bool) -> None:
        try:
            with self.changed:
                self.changed.wait_for(lambda: self._is_readable or self.is_closed, _ANSWER_SECONDS)
            if self._is_readable:
                log.read(self.store, keep_spare=may_be_last or not log.has_clip)
        finally:
            self.unpause(LOG_READER)

    @property
    def _is_readable(self) -> bool:
        return all(device.is_stopped for device in self._devices)

    @property
    def _is_held(self) -> bool:
        return any(device.is_stopped for device in self._devices)

    @property
    def _turn(self) -> int:
        return max(device.calls for device in self._devices)

    @property
    def _next_turn(self) -> int:
        return self._turn + (not self._is_held)

    def _apply_pauses(self) -> None:
        for device in self._devices:
            device.is_stopped &= self._must_stop_at(device.calls)
        super()._apply_pauses()

    def _ask(self, device: _Device, question: Question) -> np.ndarray:
        """Sends a question to a device that is paused or saving, and waits for the answer."""
        future: concurrent.futures.Future[np.ndarray] = concurrent.futures.Future()
        with self.changed:
            if not (device.is_stopped or device.is_saving):
                raise errors.Error("Training has gone on.")
            device.inbox.append((question, future))
            self.changed.notify_all()
        return future.result(_ANSWER_SECONDS)

    def _save_if_needed(self, report: CheckIn, last_reported: int) -> None:
        """Has a device wait while its incidents are saved. Its last call was at `last_reported`."""
        device, part = self._devices[report.device], self._parts[report.device]
        incidents = self._incidents
        if incidents is None or not self._wants_incidents:
            return
        since = report.checked - host_calls.rows_dropped(self.plan, report.checked, report.count)
        if device.muted:
            # A breakpoint has rows checked without a call.
            since = min(since, last_reported - part.zero)
        if report.alarm or device.muted or incidents.is_write_due(part.steps.stop):
            device.is_saving = True
            threading.Thread(target=self._save, args=(report.device, since), daemon=True).start()
        flooding = incidents.flooding_marks(part.zero + since)
        device.muted = flooding and flooding | ~BAD_NUMBER

    def _save(self, index: int, since: int) -> None:
        """Saves the incidents of device `index` from row `since` on, while that device waits."""
        part, incidents = self._parts[index], self._incidents
        try:
            assert incidents is not None
            rows, marks = self._arrays.incident_state(index)
            part.origin = self.store.origin
            incidents.save(part, rows, marks, since, part.zero)
        finally:
            with self.changed:
                self._devices[index].is_saving = False
                self.changed.notify_all()


class _TapeArrays(RingArrays):
    """A tape that is inside a running program. It can be read only while that takes questions."""

    band_steps = host_calls.BAND_STEPS

    def __init__(self, plan: Plan, asks: Sequence[Callable[[Question], np.ndarray]]) -> None:
        """Each of `asks` sends a question to one device, and returns the answer, flattened."""
        self._plan = plan
        self._asks = asks
        self.capacity = plan.capacity
        self.devices = len(asks)
        self.value_steps = host_calls.value_steps(plan)

    @property
    def place(self) -> str:
        return "device"

    @property
    def total_bins(self) -> int:
        return host_calls.total_bins(self._plan)

    def incident_state(self, device: int) -> np.ndarray:
        """Returns the tape's `incident_rows` and `marks`, as `[2, envs]`."""
        return self._ask(device, host_calls.INCIDENTS).reshape(2, -1)

    def run(
        self, device: int, function: RingFunction, about: Any, *arguments: Any, resume: bool
    ) -> Request:
        """Asks the question that stands for `function`, since the program is already compiled."""
        ask, envs = functools.partial(self._ask, device), self._plan.envs
        match function, *arguments:
            case packing.gather_rows, pairs:
                blocks = (self._gather(device, *kind, 0, pairs) for kind in about.widths.items())
                found = np.hstack([block.view(np.uint8) for block in blocks])
            case packing.gather_columns, pairs, start:
                dtype, width = about
                found = self._gather(device, dtype, width, start, pairs)
            case queries.rank, asked, slots:
                found = ask(host_calls.RANK, numbers=asked, slots=slots).reshape(-1, envs)
            case queries.bands, coded, slots, percents:
                found = ask(host_calls.BANDS, numbers=coded, slots=slots, percents=percents)
                found = found.reshape(len(slots), -1)
            case queries.in_slots, coded, slots:
                found = ask(host_calls.VALUES, numbers=coded, slots=slots).reshape(-1, envs)
            case queries.extremes, asked:
                found = ask(host_calls.EXTREMES, numbers=asked)
            case totals.sum_bins, asked:
                found = ask(host_calls.TOTALS, numbers=asked)
            case _:
                raise ValueError(f"A tape has no question for {function.__name__}.")
        return completed(found)

    def _ask(self, device: int, op: int, **given: host_calls.Numbers) -> np.ndarray:
        return self._asks[device](Question.of(self._plan, op, None, **given))

    def _gather(
        self, device: int, dtype: str, width: int, start: int, pairs: np.ndarray
    ) -> np.ndarray:
        """Returns `[pairs, width]` of one block's columns, in as many questions as it takes."""
        widths = self._plan.layout.widths
        out = np.empty(pairs.shape[1] * width, dtype)
        op = host_calls.GATHER + list(widths).index(dtype)
        per_answer = host_calls.gather_size(dtype, widths[dtype])
        done = 0
        while done < len(out):
            pair, skip = divmod(done, width)
            count = min(per_answer, host_calls.PAIRS * width - skip, len(out) - done)
            slots, envs = pairs[:, pair : pair + host_calls.PAIRS]
            got = self._ask(device, op, numbers=(start, width, skip), slots=slots, envs=envs)
            out[done : done + count] = got[:count]
            done += count
        return out.reshape(-1, width)


class JaxLoopSession(LoopSession):
    """The session of a Python loop in JAX. The tape is donated to a program that writes a row."""

    def __init__(self, qpos: Array, plan: Plan, every: int, savers: Savers, origin: Origin) -> None:
        """Allocates the ring on the devices that `qpos` is on."""
        self._sharding = _sharding_for(qpos)
        super().__init__(plan, every, savers, origin)

    def finish_writing(self) -> None:
        jax.block_until_ready(self._tape)

    def _allocate(self, make_tape: Callable[[], Tape]) -> JaxArrays:
        plan = self.plan

        @jax.named_scope("batchstudio.write")
        def written(tape: Tape, block: Mapping[str, Array], row: jax.Array) -> Tape:
            return plan.written(tape._replace(count=row), block)

        self._written = jax.jit(written, donate_argnums=0)
        self._needs_x64 = any(field.dtype.itemsize > 4 for field in plan.layout.fields.values())
        device, *others = self._sharding.device_set
        with jax.enable_x64(self._needs_x64), jax.default_device(None if others else device):
            # With several devices, the first write shards the ring in the same way as the data.
            self._tape = jax.device_put(make_tape(), None if others else device)
        return JaxArrays(self._tape.blocks)

    def _write_tape(self, block: Mapping[str, Array], row: int) -> None:
        with jax.enable_x64(self._needs_x64):
            placed = jax.tree.map(self._on_ring_devices, block)
            self._tape = self._written(self._tape, placed, np.int32(row))
        self.store.arrays.channels = self._tape.blocks

    def _meets(self, slots: np.ndarray) -> Array:
        return self.store.run(queries.meets, self.plan.layout, slots, self._breakpoint).result()

    def _on_ring_devices(self, array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        elsewhere = (
            isinstance(array, jax.Array) and array.sharding.device_set != self._sharding.device_set
        )
        return jax.device_put(array, self._sharding) if elsewhere else array


def steps_in_ring(first: int, count: int, capacity: int) -> range:
    """Returns the steps that are in a ring after `count` rows, of which the first was `first`."""
    return range(first + max(count - capacity, 0), first + count)


def ring_of(plan: Plan, tape: Tape, origin: Origin, first: int, count: int) -> RingStore:
    """Returns the store of a tape that is outside any program. Its row 0 is the step `first`."""
    ids = origin.models.env_ids
    store = RingStore(origin, plan.layout, JaxArrays(tape.blocks, len(ids) // plan.envs), ids)
    store.zero, store.steps = first, steps_in_ring(first, count, plan.capacity)
    return store


def _is_donated(tape: Tape) -> bool:
    return any(leaf.is_deleted() for leaf in jax.tree.leaves(tape))


def _is_running(tape: Tape) -> bool:
    return not (_is_donated(tape) or all(leaf.is_ready() for leaf in jax.tree.leaves(tape)))


def _of_local_envs(array: jax.Array) -> np.ndarray:
    """Returns a tape's number for each env of this process, without asking any other host."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index)
    parts = [array] if array.is_fully_addressable else [shard.data for shard in shards]
    return np.concatenate(parts, axis=None)


def room_on(device: Device) -> Room:
    return Room(jax_devices.free_bytes(device), jax_devices.total_bytes(device), device.device_kind)


def check_concrete(values: Iterable[object]) -> None:
    if any(isinstance(value, Tracer) for value in values):
        raise errors.Error("record is for a Python loop. Inside jit, use init and write.")


def keeping_doubles(arrays: Iterable[Array]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which JAX does not round NumPy's 64-bit arrays to 32 bits."""
    needs_x64 = any(isinstance(a, np.ndarray) and a.dtype.itemsize > 4 for a in arrays)
    return jax.enable_x64(needs_x64 or jax.enable_x64.value)


def first_device(qpos: Array) -> Device:
    """Returns the first of the devices that a loop's ring is on."""
    return min(_sharding_for(qpos).addressable_devices, key=lambda each: each.id)


def _sharding_for(qpos: Array) -> jax.sharding.Sharding:
    if not isinstance(qpos, jax.Array):
        backend = "cpu" if jax_devices.cpu_offered() else None
        return jax.sharding.SingleDeviceSharding(jax.local_devices(backend=backend)[0])
    if isinstance(qpos.sharding, jax.NamedSharding):
        return jax.NamedSharding(qpos.sharding.mesh, jax.P())
    return qpos.sharding

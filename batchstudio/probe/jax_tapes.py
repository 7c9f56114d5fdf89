"""The forms of a probe inside `jit`, `scan` or `pmap`, where the caller carries the tape."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.history.ring import jax_devices, libraries
from batchstudio.history.schema.arrays import Array
from batchstudio.probe import inputs, jax_host_calls, jax_sessions
from batchstudio.probe.jax_host_calls import CheckState
from batchstudio.probe.jax_sessions import TapeSession
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.tape import Plan, Tape

# The default of `answer_every`. On a CPU, a call from a program to Python takes up to 1 ms.
_CPU_EVERY = 8

Channels = Mapping[str, object]


class Tapes:
    """Makes, writes and answers the tapes of one probe. `Probe` describes the public methods."""

    def __init__(self, recorder: Recorder, axis_name: Hashable) -> None:
        self.recorder = recorder
        self._axis_name = axis_name
        self._tape_class = _class_that_reports_to(self._note)
        recorder.at_close(self._close)

    @property
    def count(self) -> int:
        """How many tapes have been begun."""
        session = self.recorder.session
        return session.num_tapes if isinstance(session, TapeSession) else 0

    @property
    def newest_start(self) -> int:
        """The first step of the newest tape that has been begun."""
        session = self.recorder.session
        return session.tape_start if isinstance(session, TapeSession) else 0

    def init(self, data: inputs.Data, channels: Channels, axis_name: Hashable = None) -> Tape:
        check_callbacks()
        self._axis_name = self._axis_name if axis_name is None else axis_name
        if self.recorder.plan is None:
            self._make_plan(data, channels)
        plan = self._plan()
        self._arrays(plan, data, channels)
        self._finish_tape()
        blank = self._tape_class._make(plan.blank())
        count = jax.numpy.zeros((), np.int32)
        return blank._replace(count=count, check_state=CheckState.blank(plan.envs).packed())

    def write(
        self, tape: Tape, data: inputs.Data, channels: Channels, axis_name: Hashable = None
    ) -> Tape:
        plan = self._plan_for_write(tape, data, channels)
        session, device = self._session(plan, axis_name)
        return _written(session, tape, self._arrays(plan, data, channels), device)

    def append(
        self, tape: Tape, data: inputs.Data, channels: Channels, axis_name: Hashable
    ) -> Tape:
        plan = self._plan_for_write(tape, data, channels)
        self._session(plan, axis_name)
        return _appended(plan, tape, self._arrays(plan, data, channels))

    def answer(self, tape: Tape, axis_name: Hashable) -> Tape:
        plan = self._plan_of(tape)
        if tape.count.ndim:
            raise errors.Error("That tape has an axis of devices. Call answer inside pmap.")
        session, device = self._session(plan, axis_name)
        answered = tape._replace(check_state=_checked_in(session, tape, device))
        self._note(answered)
        return answered

    def history(self, tape: Tape) -> History:
        plan, session = self._plan_of(tape), self.recorder.session
        first, count = self._first_and_count(tape)
        if isinstance(session, TapeSession):
            return History(session.store_of(tape, first, count))
        num_devices = len(tape.count.addressable_shards) if tape.count.ndim else 1
        origin = self.recorder.make_origin(num_devices)
        return History(jax_sessions.ring_of(plan, tape, origin, first, count))

    def next_step(self, tape: Tape) -> int:
        """Returns the step of the row that will be written to a tape next."""
        first, count = self._first_and_count(tape)
        session = self.recorder.session
        if not count and isinstance(session, TapeSession):
            return session.first_step_of_new_tape
        return first + count

    def _first_and_count(self, tape: Tape) -> tuple[int, int]:
        plan = self._plan_of(tape)
        if isinstance(tape.count, Tracer) or tape.count.is_deleted():
            raise errors.Error("That tape is inside jit, or has been donated. Give the newest.")
        first, _, count = jax_host_calls.counters(plan, tape)
        return first, count

    def _note(self, tape: Tape) -> None:
        """Has the session keep a tape that has all of its devices' arrays."""
        session, count = self.recorder.session, tape.count
        if isinstance(count, Tracer) or not isinstance(count, jax.Array):
            return
        if isinstance(session, TapeSession) and session.plan.finds_incidents:
            is_whole = count.ndim or len(session.store.devices) == 1
            if is_whole and not session.is_closed:
                session.newest_tape = tape

    def _finish_tape(self) -> None:
        if isinstance(session := self.recorder.session, TapeSession):
            # `init` may be traced, but the old tape is real.
            with (
                self.recorder.faults.contained("read a tape's last rows"),
                jax.ensure_compile_time_eval(),
            ):
                session.finish_tape()

    def _close(self) -> None:
        if isinstance(session := self.recorder.session, TapeSession) and self.recorder.is_trainer:
            session.end_pauses()
            self._finish_tape()

    def _make_plan(self, data: inputs.Data, channels: Channels) -> None:
        recorder, library = self.recorder, libraries.jax()
        first = inputs.first_row(
            recorder.description.model, data, channels, library, recorder.keeps, recorder.faults
        )
        qpos = first.arrays["qpos"]
        is_placed = isinstance(qpos, jax.Array) and not isinstance(qpos, Tracer)
        device = jax_sessions.first_device(qpos) if is_placed else jax.local_devices()[0]
        recorder.make_plan(data, first, library, jax_sessions.room_on(device), "tape")

    def _arrays(self, plan: Plan, data: inputs.Data, channels: Channels) -> dict[str, Array]:
        """Returns a row's arrays. A mismatch is an error until training has recorded a row."""
        recorder = self.recorder
        has_rows = recorder.session is not None and recorder.session.store.steps
        values = inputs.named_values(recorder.description.model, data, channels)
        return inputs.fitted(
            plan.first, values, plan.library, recorder.faults if has_rows else None
        )

    def _session(self, plan: Plan, axis_name: Hashable) -> tuple[TapeSession, jax.Array]:
        """Returns the session, opened if need be, and the traced index of the local device."""
        device, count = _device_index_and_count(self._axis_name if axis_name is None else axis_name)
        session = self.recorder.session or self.recorder.open(TapeSession, count, _CPU_EVERY)
        assert isinstance(session, TapeSession)
        if len(session.store.env_ids) != count * plan.envs:
            raise errors.Error("This probe has written on another number of devices. Make another.")
        return session, device

    def _plan_for_write(self, tape: Tape, data: inputs.Data, channels: Channels) -> Plan:
        """Returns the plan. The first write may give floats where `init` had integers."""
        recorder = self.recorder
        self._plan_of(tape)
        if recorder.session is None:
            values = inputs.named_values(recorder.description.model, data, channels)
            recorder.planner.revise_tape(values)
        return self._plan()

    def _plan_of(self, tape: object) -> Plan:
        if not isinstance(tape, Tape) or self.recorder.plan is None:
            raise errors.Error("Give the tape from this probe's init first, then any data.")
        return self._plan()

    def _plan(self) -> Plan:
        session, plan = self.recorder.session, self.recorder.plan
        if plan is None or not isinstance(session, TapeSession | None):
            raise errors.Error("This probe has recorded from a loop. Make another for the tape.")
        return plan


def _class_that_reports_to(note: Callable[[Tape], None]) -> type[Tape]:
    """Returns a kind of tape that is handed to `note` whenever JAX builds one.

    JAX does so for each result of a program. That is how the rows after a tape's last call to the
    host can still be read, with no work in a step and no call by the user.
    """

    class ReportedTape(Tape):
        __slots__ = ()

        def __new__(cls, *fields: Any, **named: Any) -> "ReportedTape":
            tape = super().__new__(cls, *fields, **named)
            note(tape)
            return tape

        def __reduce__(self) -> tuple[type[Tape], tuple[Any, ...]]:
            return Tape, tuple(self)

    return ReportedTape


@functools.partial(jax.jit, static_argnums=0, inline=True)
@jax.named_scope("batchstudio.write")
def _appended(plan: Plan, tape: Tape, arrays: Mapping[str, Array]) -> Tape:
    return plan.written(tape, arrays)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _written(
    session: TapeSession, old: Tape, arrays: Mapping[str, Array], device: jax.Array
) -> Tape:
    plan = session.plan
    new = _appended(plan, old, arrays)
    check_state = jax_host_calls.check_in_if_needed(plan, new, device, session.every, session)
    return new._replace(check_state=check_state)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _checked_in(session: TapeSession, tape: Tape, device: jax.Array) -> jax.Array:
    """Returns the tape's new `check_state`.

    It does not return the ring, because a call from Python would then copy it.
    """
    return jax_host_calls.check_in(session.plan, tape, device, session, jax.numpy.array(True))


def check_callbacks() -> None:
    """Raises at once if callbacks cannot run. JAX would raise only after the trainer's compile."""
    if not jax_devices.cpu_offered():
        platforms = jax.config.values["jax_platforms"]
        raise errors.Error(
            f"JAX_PLATFORMS is {platforms}, but a probe in compiled code calls the host, for which "
            f"JAX needs its CPU backend too. Set JAX_PLATFORMS={platforms},cpu. "
            "Training still runs on the first."
        )


def _device_index_and_count(axis_name: Hashable) -> tuple[Any, int]:
    """Returns the traced index of the device among this process's devices, and their number."""
    axes = jax.sharding.get_abstract_mesh().manual_axes if axis_name is None else axis_name
    if axes == ():
        return np.int32(0), 1
    try:
        count = max(jax.lax.axis_size(axes) // jax.process_count(), 1)
    except NameError as error:
        raise errors.Error(f"axis_name is {axes!r}, but no pmap here has that axis.") from error
    return jax.lax.axis_index(axes) % count, count

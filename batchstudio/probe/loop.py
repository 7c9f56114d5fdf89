"""The work of `Probe.record`: the first row chooses the ring's library, and the rest follow it."""

import functools
from collections.abc import Mapping

import array_api_compat

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.history.ring import libraries
from batchstudio.history.ring.library import Library
from batchstudio.probe import conditions, inputs
from batchstudio.probe.loop_session import LoopSession, TapeWriter
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.tape import Plan

Channels = Mapping[str, object]


def record(recorder: Recorder, data: inputs.Data, channels: Channels) -> None:
    session = recorder.session or _session_for(recorder, data, channels)
    if not isinstance(session, LoopSession):
        raise errors.Error("This probe writes a tape. Make another one to record with.")
    with recorder.faults.contained("record a row"):
        values = inputs.named_values(recorder.model, data, channels)
        plan = session.plan
        arrays = inputs.later_arrays(
            plan.given, plan.aliases, values, plan.library, recorder.faults
        )
        session.record(lambda: session.writer.write(arrays, _are_borrowed(values)))


def _session_for(recorder: Recorder, data: inputs.Data, channels: Channels) -> LoopSession:
    """Allocates a ring for rows like this one. Raises `Error` if they cannot be recorded."""
    values = inputs.named_values(recorder.model, data, channels)
    library = inputs.library_for(values)
    if not conditions.may_need_jax(recorder.when, library):
        writer = _start(recorder, data, channels, library)
    elif library is libraries.numpy():
        # JAX tests all envs in one call, where NumPy would call the function for each.
        writer = _start(recorder, data, channels, inputs.borrow_jax())
    else:
        # If the function is JAX's, the trial starts JAX.
        machine.turn_off_preallocation()
        try:
            writer = _start(recorder, data, channels, library)
        except errors.Error:
            # PyTorch cannot run the user's function, so it is taken to be written in JAX.
            writer = _start(recorder, data, channels, inputs.borrow_jax())
    return open_session(recorder, writer)


def open_session(recorder: Recorder, writer: TapeWriter) -> LoopSession:
    # A check makes the writer write what it has queued.
    recorder.open(
        functools.partial(LoopSession, writer=writer),
        num_devices=1,
        every_on_a_cpu=writer.rows_per_write,
    )
    assert isinstance(recorder.session, LoopSession)
    return recorder.session


def adopted_plan(
    recorder: Recorder, data: inputs.Data, channels: Channels, library: Library
) -> Plan:
    """Makes the plan for a ring in NumPy or PyTorch, and gives it to the recorder."""
    first = inputs.first_row(recorder.model, data, channels, library, recorder.faults)
    plan = recorder.make_plan(data, first, library)
    return recorder.adopt_plan(plan, data, library.free_bytes(), library.place)


def _start(
    recorder: Recorder, data: inputs.Data, channels: Channels, library: Library
) -> TapeWriter:
    """Makes the plan and allocates the ring."""
    if library.name != "JAX":
        return TapeWriter(adopted_plan(recorder, data, channels, library))
    first = inputs.first_row(recorder.model, data, channels, library, recorder.faults)
    arrays = first.arrays
    from batchstudio.history.ring import jax_devices
    from batchstudio.probe import jax_tapes

    jax_tapes.check_concrete(arrays.values())
    with jax_tapes.keeping_doubles(arrays.values()):
        plan = recorder.make_plan(data, first, library)
    device = jax_tapes.first_device(arrays["qpos"])
    plan = recorder.adopt_plan(plan, data, jax_devices.free_bytes(device), device.device_kind)
    return jax_tapes.JaxTapeWriter(plan, arrays["qpos"])


def _are_borrowed(values: Mapping[str, object]) -> bool:
    """Returns whether the trainer could change any of the arrays. It cannot change JAX's."""
    return not all(map(array_api_compat.is_jax_array, values.values()))

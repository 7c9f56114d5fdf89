"""Counts a solver's steps, in Python or in graphs, and decides where each row ends."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import warp as wp

from batchstudio import errors
from batchstudio.probe import inputs
from batchstudio.probe.recorder import Recorder
from batchstudio.trainers.newton import rows, tap

if TYPE_CHECKING:
    from newton import State  # pyright: ignore[reportAttributeAccessIssue]
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

PHYSICS = "_mujoco_warp_step"
"""The solver's method that steps MuJoCo Warp, once Newton's state and controls are in its data."""

_JOB = "record a row"


class _Steps(NamedTuple):
    """What one call of `step`, or one launch of a graph, does to the solver."""

    number: int
    timestep: float
    is_tapped: bool = True


class StepCounter:
    """The hooks of one solver.

    A row ends at each call of `record`. Until the first, it ends after as many steps as the longest
    graph takes, or after each step if there is no graph.
    """

    def __init__(self, solver: "SolverMuJoCo", recorder: Recorder, writer: rows.RowWriter) -> None:
        self._solver, self._recorder, self._writer = solver, recorder, writer
        self._own_step, self._own_physics = solver.step, getattr(solver, PHYSICS)
        self._device: wp.Device = solver.model.device
        self._tap, self._reader = tap.SolverTap.of(solver), rows.RowReader(solver, recorder)
        self._graphs = weakref.WeakKeyDictionary[wp.Graph, _Steps]()
        self._state_in: State | None = None
        # The steps since the last row, and how many a row takes.
        self._steps, self._wanted = 0, 1
        self._timestep, self._is_tapped = 0.0, True
        self._user_records = self._was_notified = self._graph_notifies = False

    def step(
        self,
        state_in: "State",
        state_out: "State",
        control: object,
        contacts: object,
        dt: float,
        **options: object,
    ) -> object:
        self._state_in = state_in
        result = self._own_step(state_in, state_out, control, contacts, dt, **options)
        with self._recorder.faults.contained(_JOB):
            self._tap.after_step(state_out)
            if not self._device.is_capturing:
                self._count(_Steps(1, _as_written(float(dt))))
        return result

    def step_physics(self) -> object:
        with self._recorder.faults.contained(_JOB):
            if self._state_in is not None:
                self._tap.before_physics(self._state_in)
        return self._own_physics()

    def launch(self, own: Callable[..., object], graph: wp.Graph, stream: Any = None) -> object:
        """Launches any graph with `own`. Its first launch shows what it does to the solver."""
        if graph.device != self._device or self._device.is_capturing:
            return own(graph, stream)
        known, before = self._graphs.get(graph), None
        if known is None:
            with self._recorder.faults.contained(_JOB), wp.ScopedStream(stream):
                before = self._clocks()
        result = own(graph, stream)
        with self._recorder.faults.contained(_JOB), wp.ScopedStream(stream):
            if before is not None:
                known = self._graphs[graph] = self._steps_since(*before)
            elif known:
                # A graph that is launched only once, as to let things settle, sets no length.
                self._wanted = max(self._wanted, known.number)
            if known and known.number:
                self._count(known)
        return result

    def after_notify(self, *_: object, **__: object) -> None:
        self._was_notified = True
        self._graph_notifies |= bool(self._device.is_capturing)

    def record(self, data: object, /, **channels: object) -> None:
        """Ends a row, and adds the user's channels to it. Only the first call raises."""
        is_first, faults = not self._user_records, self._recorder.faults
        if is_first:
            self._check(data, channels)
        self._user_records = True
        with faults.contained(_JOB):
            self._refuse_capture()
            parts = self._writer.take_back() if is_first else []
            parts += [self._read()] if self._steps else []
            if parts:
                self._writer.add(rows.with_channels(rows.joined(parts), channels, self._recorder))
            elif not is_first:
                raise errors.Error(
                    "The solver has not been seen to step since the last call of record. Launch a "
                    "graph as wp.capture_launch(graph), and do not import that function by name."
                )

    def _check(self, data: object, channels: dict[str, object]) -> None:
        if data is not self._solver:
            raise errors.Error("This probe watches a solver. Call probe.record(solver, ...).")
        self._refuse_capture()
        recorder, qpos = self._recorder, self._solver.mjw_data.qpos
        given = recorder.description.model, {"qpos": qpos}, channels
        inputs.first_row(*given, self._reader.library, recorder.keeps, recorder.faults)

    def _refuse_capture(self) -> None:
        if self._device.is_capturing:
            raise errors.Error("A graph cannot repeat record. Call it after each capture_launch.")

    def _count(self, steps: _Steps) -> None:
        if self._steps and steps.timestep != self._timestep:
            self._writer.add(self._read())
        self._steps += steps.number
        self._timestep = steps.timestep
        self._is_tapped &= steps.is_tapped
        if self._steps >= self._wanted and not self._user_records:
            self._writer.add(self._read())

    def _read(self) -> rows.Row:
        form = rows.RowForm(self._steps, self._timestep, self._is_tapped, is_users=False)
        has_changed = self._was_notified or self._graph_notifies
        self._steps, self._was_notified = 0, False
        return self._reader.read(form, has_changed)

    def _clocks(self) -> tuple[int, np.ndarray]:
        """Returns the tap's count of steps, and each world's time. It waits for the device."""
        count = int(self._tap.marks.numpy()[0, tap.STEPS])
        return count, self._solver.mjw_data.time.numpy().astype(float)

    def _steps_since(self, count: int, times: np.ndarray) -> _Steps:
        new_count, new_times = self._clocks()
        timestep = _as_written(self._solver.mjw_model.opt.timestep.numpy()[0])
        if new_count > count:
            return _Steps(new_count - count, timestep)
        seconds = float((new_times - times).max())
        return _Steps(max(round(seconds / timestep), 0), timestep, is_tapped=False)


@functools.lru_cache(maxsize=8)
def _as_written(timestep: float) -> float:
    """Returns the shortest decimal for a timestep in single precision, as the device has it."""
    return float(str(np.float32(timestep)))

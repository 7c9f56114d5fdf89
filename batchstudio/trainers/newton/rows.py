"""Copies a solver's rows, and gives the recorder those that are equally far apart.

A loop does not say how many steps make one of its rows, and may warm up with others. So rows are
held back until enough of them in succession have the same form.
"""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.ring import libraries
from batchstudio.history.ring.library import Library
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema.arrays import namespace, to_numpy
from batchstudio.probe import inputs
from batchstudio.probe.recorder import Recorder
from batchstudio.trainers.newton import tap
from batchstudio.trainers.newton.model import SolverModel

if TYPE_CHECKING:
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

# So many rows of one form begin a ring. A call of `record` says more than a step does.
_ENOUGH_ROWS, _ENOUGH_OF_THE_USERS = 32, 2
# A change of the model that we are not told of is found within so many rows.
_COMPARE_EVERY = 64
_MARKS = "the tap's marks"

Arrays = dict[str, Any]


class RowForm(NamedTuple):
    """What all the rows of a ring have in common.

    Attributes:
        steps: The solver's steps in a row.
        timestep: The seconds of one of them.
        is_tapped: Whether they have run the tap's kernels. A graph from before `watch` has not.
        is_users: Whether the user's `record` has ended the row.
    """

    steps: int
    timestep: float
    is_tapped: bool
    is_users: bool


class Row(NamedTuple):
    """A row's copied arrays, and the new fields that some envs have from this row on."""

    form: RowForm
    arrays: Arrays
    changes: list[tuple[Fields, np.ndarray]]


class RowReader:
    """Copies rows from a solver. It makes the model with the first, and describes it."""

    def __init__(self, solver: "SolverMuJoCo", recorder: Recorder) -> None:
        self._solver, self._recorder = solver, recorder
        self._tap = tap.SolverTap.of(solver)
        self._tap.marks.zero_()
        self._model: SolverModel | None = None
        self._count = 0

    def read(self, form: RowForm, model_has_changed: bool) -> Row:
        """Returns the row of the steps since the last one."""
        model = self._model or self._begin(form.timestep)
        arrays = {name: read() for name, read in self._readers.items()}
        if naming.CTRL_SUBSTEPS in arrays:
            arrays[naming.CTRL_SUBSTEPS] = arrays[naming.CTRL_SUBSTEPS][:, : form.steps]
        arrays = {name: _copied(array) for name, array in arrays.items()}
        self._tap.marks.zero_()
        is_due = model_has_changed or self._count % _COMPARE_EVERY == 0
        self._count += 1
        return Row(form, arrays, self._changes(model) if is_due else [])

    @functools.cached_property
    def library(self) -> Library:
        """PyTorch keeps the ring on a GPU. It is used only if the loop has imported it."""
        torch, device = sys.modules.get("torch"), self._solver.model.device
        if torch is None or (device.is_cuda and not torch.cuda.is_available()):
            return libraries.numpy()
        return libraries.torch(torch.device(str(device)))

    def _begin(self, timestep: float) -> SolverModel:
        model, own = SolverModel(self._solver, timestep), self._tap
        self._recorder.describe(dataclasses.replace(self._recorder.description, model=model.model))
        if model.lost:
            text = f"batchstudio records the solver's model without {', '.join(model.lost)}."
            self._recorder.faults.log_once("lost parts", text)
        arrays = inputs.named_values(model.model, self._solver.mjw_data, {})
        # Newton never sets the time back, and single precision would soon fail to count it.
        del arrays["time"]
        arrays |= {_MARKS: own.marks, naming.RESET_QPOS: own.qpos, naming.RESET_QVEL: own.qvel}
        arrays |= {naming.CTRL_SUBSTEPS: own.ctrl} if own.ctrl.size else {}
        self._readers = {name: self._reader(array) for name, array in arrays.items()}
        self._fields = {name: self._reader(array) for name, array in model.arrays().items()}
        self._known = {name: _copied(values[:1]) for name, values in self._flat_fields().items()}
        self._model = model
        return model

    def _reader(self, array: Any) -> Callable[[], Any]:
        """Returns a function that gives the present values of one of Warp's arrays."""
        if array.device.is_cuda and self.library.place == "cpu":
            return array.numpy
        view = self.library.convert(array)
        return lambda: view

    def _flat_fields(self) -> Arrays:
        worlds = len(self._tap.marks)
        return {name: read().reshape(worlds, -1) for name, read in self._fields.items()}

    def _changes(self, model: SolverModel) -> list[tuple[Fields, np.ndarray]]:
        """Compares the worlds' fields with the last ones, and waits for the device to do so."""
        xp, now = self.library.xp, self._flat_fields()
        by_field = [xp.any(values != self._known[name], axis=1) for name, values in now.items()]
        differs = to_numpy(xp.stack(by_field))
        envs = np.flatnonzero(differs.any(axis=0))
        new = {name: now[name] for name, own in zip(now, differs, strict=True) if own.any()}
        self._known |= {name: _copied(values) for name, values in new.items()}
        rows = {name: to_numpy(values[envs]) for name, values in new.items()}
        return [(model.fields(rows), envs)] if new else []


class RowWriter:
    """Gives rows to the recorder. It does not refer to the solver, which the recorder outlives."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._form: RowForm | None = None
        self._held: list[Row] = []
        self._follows_a_gap = False

    def add(self, row: Row) -> None:
        """Writes a row, or holds it back if the ring has another form or none yet."""
        if self._held and self._held[0].form != row.form:
            self._drop_held()
        self._held.append(row)
        enough = _ENOUGH_OF_THE_USERS if row.form.is_users else _ENOUGH_ROWS
        if row.form == self._form or len(self._held) >= enough:
            self._write_held()

    def take_back(self) -> list[Row]:
        """Returns the rows that are held back, and forgets them."""
        rows, self._held = self._held, []
        return rows

    def begin_now(self) -> None:
        """Begins the ring with the rows that there are, unless it has begun."""
        with self._recorder.faults.contained("record a row"):
            if self._form is None and self._held:
                self._write_held()

    def _write_held(self) -> None:
        rows = self.take_back()
        if rows[0].form != self._form:
            self._begin(rows[0])
        for row in rows:
            self._apply(row.changes)
            if self._follows_a_gap:
                row.arrays[_MARKS][:, tap.WAS_SET], self._follows_a_gap = 1, False
            self._recorder.add(row)

    def _drop_held(self) -> None:
        for row in self.take_back():
            self._apply(row.changes)
            if self._form is not None:
                self._follows_a_gap = True
                self._recorder.faults.log_once(
                    "uneven rows",
                    f"batchstudio's rows are {_span(self._form)} apart. It has left out one of "
                    f"{_span(row.form)}, and marks the next as state_was_set.",
                )
                for name in row.arrays.keys() & {"done", "truncated"}:
                    self._recorder.restart(row.arrays[name].reshape(-1) != 0)

    def _apply(self, changes: list[tuple[Fields, np.ndarray]]) -> None:
        for fields, envs in changes:
            self._recorder.set_models(fields, envs)

    def _begin(self, row: Row) -> None:
        recorder, form = self._recorder, row.form
        dt = form.steps * form.timestep
        if self._form is None:
            recorder.description.model.opt.timestep = form.timestep
            recorder.describe(dataclasses.replace(recorder.description, dt=dt))
            recorder.begin_blocks(row, _unpack)
        else:
            recorder.begin_again(row, dt)
            if form.timestep != self._form.timestep:
                envs = len(row.arrays["qpos"])
                recorder.set_models({"opt.timestep": np.full(envs, form.timestep)})
        self._form = form


def joined(rows: Sequence[Row]) -> Row:
    """Returns one row for the steps of some consecutive rows."""
    if len(rows) == 1:
        return rows[0]
    last = rows[-1].arrays | {name: rows[0].arrays[name] for name in naming.AFTER_RESET}
    xp, marks = namespace(last[_MARKS]), [row.arrays[_MARKS] for row in rows]
    last[_MARKS] = functools.reduce(operator.or_, marks)
    last[_MARKS][:, tap.STEPS] = sum(each[:, tap.STEPS] for each in marks)
    for name in last.keys() & {naming.CTRL_SUBSTEPS}:
        last[name] = xp.concat([row.arrays[name] for row in rows], axis=1)
    form = rows[-1].form._replace(steps=sum(row.form.steps for row in rows))
    return Row(form, last, [change for row in rows for change in row.changes])


def with_channels(row: Row, channels: Mapping[str, object], recorder: Recorder) -> Row:
    """Returns a row with copies of the user's channels."""
    library = libraries.of(row.arrays["qpos"])
    values = inputs.named_values(recorder.description.model, {}, channels)
    copies = {
        name: _copied(library.constant(library.convert(value)))
        for name, value in values.items()
        if recorder.keeps(name, value)
    }
    return row._replace(form=row.form._replace(is_users=True), arrays=row.arrays | copies)


def _unpack(rows: Sequence[Row]) -> Arrays:
    """Returns the state and the channels of rows of one form, as `[rows * envs, ...]`."""
    form, first = rows[0].form, rows[0].arrays
    xp, envs = namespace(first["qpos"]), len(first["qpos"])
    names = [name for name in first if all(name in row.arrays for row in rows)]
    if not (form.is_tapped and 1 < form.steps <= tap.MAX_SUBSTEPS):
        names = [name for name in names if name != naming.CTRL_SUBSTEPS]
    arrays = {name: xp.concat([row.arrays[name] for row in rows]) for name in names}
    # Some of Warp's counters are of the whole batch.
    for name in arrays.keys() & inputs.WARP_COUNTERS:
        by_row = arrays[name].reshape(len(rows), -1)
        arrays[name] = xp.broadcast_to(by_row, (len(rows), envs)).reshape(-1)
    marks = arrays.pop(_MARKS)
    if not form.is_tapped:
        return {name: array for name, array in arrays.items() if name not in naming.AFTER_RESET}
    # If the counts differ, a graph was launched in a way that we do not see.
    was_set = (marks[:, tap.WAS_SET] != 0) | (marks[:, tap.STEPS] != form.steps)
    return arrays | {naming.STATE_WAS_SET: was_set, inputs.WARP_OVERFLOW: marks[:, tap.OVERFLOW]}


def _copied(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def _span(form: RowForm) -> str:
    return f"{form.steps} x {form.timestep:g} s"

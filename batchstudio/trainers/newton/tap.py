"""Notes on the device what each step of a solver began with, so that a graph does so too.

Newton writes the user's state and targets into MuJoCo's data only inside `step`, and no Python runs
when a graph replays that. So two small kernels go before and after the physics.
"""

# Warp reads the types of a kernel's arguments from expressions, and `tid` may give a tuple.
# pyright: reportInvalidTypeForm=false, reportArgumentType=false

import weakref
from typing import TYPE_CHECKING, Any

import warp as wp

from batchstudio import errors

if TYPE_CHECKING:
    from newton import State  # pyright: ignore[reportAttributeAccessIssue]
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

MAX_SUBSTEPS = 32
"""The `ctrl` of each step is kept for rows of at most so many steps."""

STEPS, WAS_SET, OVERFLOW = range(3)
"""The columns of `SolverTap.marks`."""

_MAX_COMMANDS = 8
_Floats = wp.array2d(dtype=float)
_Ints = wp.array2d(dtype=int)

wp.set_module_options({"enable_backward": False})

# A graph has the addresses of a tap's arrays, so those last as long as the solver does.
_taps = weakref.WeakKeyDictionary[object, "SolverTap"]()


class SolverTap:
    """What a solver's steps have noted since `marks` was last set to zero.

    Attributes:
        marks: For each world, how many steps it has taken, whether its state was set before one of
            them, and Warp's overflow bits of them all.
        qpos: The `qpos` from which the first of them began.
        qvel: The same for `qvel`.
        ctrl: `[worlds, MAX_SUBSTEPS, nu]`, the `ctrl` of each.
    """

    def __init__(self, solver: "SolverMuJoCo") -> None:
        data, model = solver.mjw_data, solver.model
        self._data, self._device = data, model.device
        if self._device.is_capturing:
            raise errors.Error("A graph is being captured. Call watch before that, or after it.")
        with wp.ScopedDevice(self._device):
            self.marks = wp.zeros((data.nworld, 3), int)
            self.qpos, self.qvel = wp.zeros_like(data.qpos), wp.zeros_like(data.qvel)
            self.ctrl = wp.zeros((data.nworld, MAX_SUBSTEPS, data.ctrl.shape[1]), float)
            # The state that the last step has given to the user.
            self._last = [
                wp.clone(each, requires_grad=False).reshape((data.nworld, -1))
                for each in (model.joint_q, model.joint_qd)
            ]
        # A launch that was prepared takes a fraction of the time. There is one for each `State`.
        self._commands: dict[tuple[object, ...], Any] = {}
        wp.load_module(__name__, self._device)

    @classmethod
    def of(cls, solver: "SolverMuJoCo") -> "SolverTap":
        """Returns the solver's one tap, which a later probe takes over with its graphs."""
        if solver not in _taps:
            _taps[solver] = cls(solver)
        return _taps[solver]

    def before_physics(self, state: "State") -> None:
        """Queues a kernel. Call it once Newton has written `state` into MuJoCo's data."""
        data = self._data
        given = state.joint_q, state.joint_qd, *self._last, data.qpos, data.qvel, data.ctrl
        self._launch(_note_start, *given, self.qpos, self.qvel, self.ctrl)

    def after_step(self, state: "State") -> None:
        """Queues a kernel. `state` is the step's result."""
        self._launch(_note_end, state.joint_q, state.joint_qd, *self._last, self._data.overflow)

    def _launch(self, kernel: wp.Kernel, *arrays: wp.array) -> None:
        key = kernel, arrays[0].ptr, arrays[1].ptr
        if key not in self._commands:
            if len(self._commands) == _MAX_COMMANDS:
                self._commands.clear()
            self._commands[key] = wp.launch(
                kernel,
                len(self.marks),
                [*arrays, self.marks],
                device=self._device,
                record_tape=False,
                record_cmd=True,
            )
        self._commands[key].launch()


@wp.func
def _differs(flat: wp.array(dtype=float), last: _Floats, world: int) -> bool:
    for i in range(last.shape[1]):
        value = flat[world * last.shape[1] + i]
        if value != last[world, i] and not wp.isnan(value):
            return True
    return False


@wp.kernel
def _note_start(
    joint_q: wp.array(dtype=float),
    joint_qd: wp.array(dtype=float),
    last_q: _Floats,
    last_qd: _Floats,
    qpos: _Floats,
    qvel: _Floats,
    ctrl: _Floats,
    first_qpos: _Floats,
    first_qvel: _Floats,
    each_ctrl: wp.array3d(dtype=float),
    marks: _Ints,
) -> None:
    world = wp.tid()
    step = marks[world, STEPS]
    marks[world, STEPS] = step + 1
    # Newton's own coordinates are compared, since their conversion to MuJoCo's rounds.
    if _differs(joint_q, last_q, world) or _differs(joint_qd, last_qd, world):
        marks[world, WAS_SET] = 1
    if step == 0:
        for i in range(qpos.shape[1]):
            first_qpos[world, i] = qpos[world, i]
        for i in range(qvel.shape[1]):
            first_qvel[world, i] = qvel[world, i]
    if step < MAX_SUBSTEPS:
        for i in range(ctrl.shape[1]):
            each_ctrl[world, step, i] = ctrl[world, i]


@wp.kernel
def _note_end(
    joint_q: wp.array(dtype=float),
    joint_qd: wp.array(dtype=float),
    last_q: _Floats,
    last_qd: _Floats,
    overflow: wp.array(dtype=int),
    marks: _Ints,
) -> None:
    world = wp.tid()
    marks[world, OVERFLOW] = marks[world, OVERFLOW] | overflow[world]
    for i in range(last_q.shape[1]):
        last_q[world, i] = joint_q[world * last_q.shape[1] + i]
    for i in range(last_qd.shape[1]):
        last_qd[world, i] = joint_qd[world * last_qd.shape[1] + i]

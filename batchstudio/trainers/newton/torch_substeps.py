"""Shows PyTorch what each step of a solver began with, also where a CUDA graph replays the steps.

Newton writes a reset, a push and the actuators' forces into MuJoCo's data only inside the solver's
`step`, and no Python runs when that is replayed. So the hook only queues copies with Warp, between
arrays that never move. A graph that is captured afterwards repeats them.
"""

from typing import TYPE_CHECKING, cast

import mujoco
import torch  # pyright: ignore[reportMissingImports]
import warp as wp

from batchstudio.history.ring.torch_library import as_tensor
from batchstudio.history.schema import channels as naming
from batchstudio.probe import inputs
from batchstudio.probe.torch_snapshots import Reader, Tensors

if TYPE_CHECKING:
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

PHYSICS = "_mujoco_warp_step"
"""The solver's method that steps MuJoCo Warp, once Newton's state and controls are in its data."""

_CTRL, _FORCES = "the ctrl of a call", "the forces of a call"


class Substeps:
    """The copies for one call of a trainer's physics, which steps the solver `count` times.

    It does not refer to the solver. `model` may have more motors than that has, for `qfrc_applied`.

    Attributes:
        start: Readers of the `qpos` and `qvel` from which the last call began.
        inputs: Readers of the controls and forces of its steps.
        state: Readers of MuJoCo's state as it is now, and of Warp's counters.
    """

    def __init__(self, solver: "SolverMuJoCo", model: mujoco.MjModel, count: int) -> None:
        data = solver.mjw_data
        self._count, self._taken = count, 0
        arrays = inputs.named_values(model, data, {})
        # Newton never sets the time back, and single precision would soon fail to count it.
        del arrays["time"]
        self.state = {name: _reader(as_tensor(array)) for name, array in arrays.items()}
        # For each of a call's steps, the targets and the sources of its copies.
        self._copies: list[list[tuple[wp.array, wp.array]]] = [[] for _ in range(count)]
        self.start = {
            name: _reader(self._stage(getattr(data, name), 1)[0]) for name in ("qpos", "qvel")
        }
        motors = model.actuator_trnid[data.ctrl.shape[1] :, 0]
        wanted = {_CTRL: data.ctrl} if data.ctrl.size else {}
        wanted |= {_FORCES: data.qfrc_applied} if len(motors) else {}
        self.inputs = {n: _reader(self._stage(a, count).transpose(0, 1)) for n, a in wanted.items()}
        device = self.state["qpos"]().device
        self._dofs = torch.as_tensor(model.jnt_dofadr[motors], dtype=torch.long, device=device)
        self._overflows = inputs.Overflows.of(data)
        self._last_overflow = torch.zeros(data.nworld, dtype=torch.int32, device=device)

    def take(self) -> None:
        """Queues the copies of one step of the solver. Call it just before `PHYSICS`."""
        for target, source in self._copies[self._taken % self._count]:
            wp.copy(target, source)
        self._taken += 1

    def as_channels(self, copied: Tensors) -> Tensors:
        """Turns the readers' values in consecutive rows into channels, with the motors' `ctrl`."""
        arrays, parts = dict(copied), []
        for name in self.inputs:
            # Each is `[rows, steps, n]`, or `[rows, calls, steps, n]` if a row has several calls.
            each = arrays.pop(f"{name}_substeps", arrays.pop(name)).flatten(1, -2)
            parts.append(each.index_select(2, self._dofs) if name == _FORCES else each)
        if parts:
            ctrl = torch.cat(parts, dim=2)
            arrays["ctrl"] = ctrl[:, -1]
            arrays["qfrc_applied"] = arrays["qfrc_applied"].index_fill(1, self._dofs, 0)
            arrays |= {naming.CTRL_SUBSTEPS: ctrl} if ctrl.shape[1] > 1 else {}
        if self._overflows is not None:
            # Newton leaves these bits set at a reset, so each later episode would seem to set them.
            bits, envs = arrays[inputs.WARP_OVERFLOW], len(self._last_overflow)
            before = torch.cat([self._last_overflow, bits[:-envs]])
            arrays[inputs.WARP_OVERFLOW] = self._overflows.of_last_step(arrays, before)
            self._last_overflow = bits[-envs:].clone()
        return arrays

    def _stage(self, source: wp.array, steps: int) -> "torch.Tensor":
        """Has the first steps of each call copy an array. Returns `[steps, ...]` of the copies."""
        staged = wp.zeros((steps, *source.shape), source.dtype, source.device)
        for step in range(steps):
            self._copies[step].append((cast(wp.array, staged[step]), source))
        return as_tensor(staged)


def _reader(tensor: "torch.Tensor") -> Reader:
    return lambda: tensor

"""Where each shown env stands: Studio's batch grid, packed tight."""

import dataclasses
import math
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import batch

from batchstudio.overlays import subject

# Cells, in sides of the footprint. A robot that roams also turns, and flails as it falls.
_ROOM, _ROAMING_ROOM = 1.35, 1.9


@dataclasses.dataclass(frozen=True, eq=False)
class Footprint:
    """The space that one env takes.

    Attributes:
        side: The longest side of the box round everything but planes, at `qpos0`.
        base: The middle of that box's underside, or the point on the floor below it.
        height: From `base` to the top of the box.
        drift: `[nq, 3]`, which takes `qpos - qpos0` to how far the robot has wandered. It is zero
            unless the robot roams over bare planes, and can be held in its cell unnoticed.
    """

    side: float
    base: np.ndarray
    height: float
    drift: np.ndarray

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
        turn = data.geom_xmat[solid].reshape(-1, 3, 3)
        centres = data.geom_xpos[solid] + np.einsum("gij,gj->gi", turn, model.geom_aabb[solid, :3])
        reach = np.einsum("gij,gj->gi", np.abs(turn), model.geom_aabb[solid, 3:])
        torso = subject.torso(model)
        points = np.vstack([centres - reach, centres + reach, data.xpos[torso]])
        low, high = points.min(axis=0), points.max(axis=0)
        side = float((high - low).max()) or float(model.stat.extent)
        level = ~solid & (data.geom_xmat[:, 8] > 0.999)
        floor = data.geom_xpos[level, 2].max() if level.any() else low[2]
        base = np.array([*(low + high)[:2] / 2, floor])

        drift = np.zeros((model.nq, 3))
        scenery = solid & (model.body_weldid[model.geom_bodyid] == 0)
        if not scenery.any() and (model.ntree == 1 or model.tree_dofnum.max() > 6):
            for joint in np.flatnonzero(model.jnt_bodyid == torso):
                address = model.jnt_qposadr[joint]
                if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
                    drift[address : address + 2, :2] = np.eye(2)
                elif model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
                    drift[address, :2] = data.xaxis[joint, :2]
        return cls(side, base, max(float(high[2] - floor), 0.0), drift)


class Grid(batch.Batch):
    """Gives cells to the shown envs alone. Studio gives one to every env of the batch."""

    def __init__(self) -> None:
        super().__init__()
        self._measured: tuple[Any, Footprint] | None = None

    @property
    def positions(self) -> list[int]:
        """The envs that are being drawn, in the order of their cells."""
        return self._ids.tolist()

    def footprint(self, model: Any) -> Footprint:
        if self._measured is None or self._measured[0] is not model:
            self._measured = model, Footprint.of(model)
        return self._measured[1]

    def spacing(self, model: Any) -> float:
        if self.layout.spacing >= 0:
            return float(self.layout.spacing)
        footprint = self.footprint(model)
        return footprint.side * (_ROAMING_ROOM if footprint.drift.any() else _ROOM)

    def cells(self, model: Any) -> np.ndarray:
        """Returns the `[shown, 3]` origins of the cells, in reading order seen from -y."""
        index = np.arange(max(self.nstates, 1))
        rows, columns = np.divmod(index, self.layout.columns or math.ceil(math.sqrt(len(index))))
        return self.spacing(model) * np.stack([columns, -rows, 0 * index], axis=1)

    def offsets(self, model: Any) -> np.ndarray:
        """Returns the `[shown, 3]` shifts from each env's world frame to the scene's."""
        # Studio draws a batch of one env as a plain simulation, where it stands.
        if not self.enabled or self._states is None:
            return np.zeros((1, 3), np.float32)
        wandered = (self._states[:, : model.nq] - model.qpos0) @ self.footprint(model).drift
        return (self.cells(model) - wandered).astype(np.float32)

    def _offsets(self, model: Any) -> np.ndarray:
        return self.offsets(model)

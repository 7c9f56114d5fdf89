"""Places each shown env in the scene, in a compact form of Studio's batch grid."""

import functools
import math

import mujoco
import numpy as np

from batchstudio.rendering.footprint import Footprint
from batchstudio.viewer import studio_internals

# The size of a cell, in sides of the footprint. A robot that moves around needs more room,
# because it also turns, and swings its limbs as it falls. So does a mounted arm, which is measured
# without the objects that a trainer puts around it.
_CELL_SIZE, _ROAMING_CELL_SIZE = 1.35, 1.9


class Grid(studio_internals.PlacedBatch):
    """A grid with cells for the shown envs only. Studio's has one for every env of the batch."""

    def __init__(self) -> None:
        super().__init__()
        self._measured: tuple[mujoco.MjModel, Footprint] | None = None

    @property
    def enabled(self) -> bool:
        """Whether there is an env to draw. Studio would take a batch of one for no batch.

        A browser gets an env's own colours and sizes, and the overlays', only as part of a batch.
        """
        return self.nstates > 0

    def footprint(self, model: mujoco.MjModel) -> Footprint:
        if self._measured is None or self._measured[0] is not model:
            self._measured = model, Footprint.of(model)
        return self._measured[1]

    def spacing(self, model: mujoco.MjModel) -> float:
        if self.layout.spacing >= 0:
            return float(self.layout.spacing)
        footprint = self.footprint(model)
        needs_room = footprint.roams or footprint.carrier is not None
        return footprint.side * (_ROAMING_CELL_SIZE if needs_room else _CELL_SIZE)

    def cells(self, model: mujoco.MjModel) -> np.ndarray:
        """Returns the `[shown, 3]` origins of the cells, in reading order when seen from -y."""
        count = max(self.nstates, 1)
        return _cells(
            count, self.layout.columns or math.ceil(math.sqrt(count)), self.spacing(model)
        )

    def offsets(self, model: mujoco.MjModel) -> np.ndarray:
        # A batch of one env is drawn where it stands.
        if self.nsim == 1 or self.shown_states is None:
            return np.zeros((1, 3), np.float32)
        footprint = self.footprint(model)
        if footprint.is_shared:
            return np.zeros((max(self.nstates, 1), 3), np.float32)
        moved = footprint.displacements(model, self.shown_states)
        return (self.cells(model) - moved).astype(np.float32)


@functools.lru_cache(maxsize=1)
def _cells(count: int, columns: int, spacing: float) -> np.ndarray:
    down, across = np.divmod(np.arange(count), columns)
    return spacing * np.stack([across, -down, 0 * down], axis=1)

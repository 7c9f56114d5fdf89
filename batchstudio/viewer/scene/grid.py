"""Where each shown env stands: Studio's batch grid, packed tight."""

import functools
import math
from typing import Any

import numpy as np
from mujoco.studio import batch

from batchstudio.rendering.footprint import Footprint

# Cells, in sides of the footprint. A robot that roams also turns, and flails as it falls.
_ROOM, _ROAMING_ROOM = 1.35, 1.9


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
        return footprint.side * (_ROAMING_ROOM if footprint.roams else _ROOM)

    def cells(self, model: Any) -> np.ndarray:
        """Returns the `[shown, 3]` origins of the cells, in reading order seen from -y."""
        count = max(self.nstates, 1)
        return _cells(
            count, self.layout.columns or math.ceil(math.sqrt(count)), self.spacing(model)
        )

    def offsets(self, model: Any) -> np.ndarray:
        """Returns the `[shown, 3]` shifts from each env's world frame to the scene's."""
        # Studio draws a batch of one env as a plain simulation, where it stands.
        if not self.enabled or self._states is None:
            return np.zeros((1, 3), np.float32)
        wandered = (self._states[:, : model.nq] - model.qpos0) @ self.footprint(model).drift
        return (self.cells(model) - wandered).astype(np.float32)

    def _offsets(self, model: Any) -> np.ndarray:
        return self.offsets(model)


@functools.lru_cache(maxsize=1)
def _cells(count: int, columns: int, spacing: float) -> np.ndarray:
    down, across = np.divmod(np.arange(count), columns)
    return spacing * np.stack([across, -down, 0 * down], axis=1)

"""One env at one step."""

import functools
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from batchstudio.history import state

if TYPE_CHECKING:
    from batchstudio.history.history import History


class Frame:
    """One env at one step, on the host. Get one from `History.frame`.

    Attributes:
        history: Where it came from.
        env: The env's index in the whole batch.
        step: The step.
        model: The env's `MjModel`. Frames share it, so copy it before you change it.
        channels: The row's arrays by name.
    """

    def __init__(
        self,
        history: "History",
        env: int,
        step: int,
        model: Any,
        row: np.ndarray,
        scratch: Any = None,
    ) -> None:
        """Wraps a structured row. `scratch` is an `MjData` to reuse, which spares making one."""
        self.history = history
        self.env = env
        self.step = step
        self.model = model
        self.channels: dict[str, np.ndarray] = {name: row[name] for name in row.dtype.names or ()}
        self._scratch = scratch

    @functools.cached_property
    def data(self) -> Any:
        """The row's state as an `MjData`, with derived quantities recomputed by C MuJoCo.

        Where the state has diverged (see the `health` channel), only poses are computed.
        """
        data = self._scratch or mujoco.MjData(self.model)
        state.load(self.model, data, self.channels)
        return data

    def __repr__(self) -> str:
        return f"<Frame of env {self.env} at step {self.step}>"

"""One env at one step."""

import functools
from typing import TYPE_CHECKING

import mujoco
import numpy as np

from batchstudio.history.forward import Contacts
from batchstudio.history.origin import Parent
from batchstudio.history.schema import state

if TYPE_CHECKING:
    from batchstudio.analysis.history import History


class Frame:
    """One env at one step, in CPU memory. Get one from `History.frame`.

    Attributes:
        history: The history that the frame was read from.
        env: The env's index in the whole batch.
        step: The step.
        channels: The row's arrays by name.
    """

    def __init__(
        self,
        history: "History",
        env: int,
        step: int,
        row: np.ndarray,
        scratch: mujoco.MjData | None = None,
    ) -> None:
        """Wraps a structured row. `scratch` is an `MjData` to reuse, to avoid allocating one."""
        self.history = history
        self.env = env
        self.step = step
        self.channels: dict[str, np.ndarray] = {name: row[name] for name in row.dtype.names or ()}
        # What produced the row. It is for batchstudio's own code, not for users' programs.
        self.origin = history.store.origin
        self._scratch = scratch

    @functools.cached_property
    def model(self) -> mujoco.MjModel:
        """The env's `MjModel` at this step. Frames share it, so copy it before changing it."""
        return self.origin.models.of(self.env, self.step)

    @property
    def nominal_model(self) -> mujoco.MjModel:
        """The model before it was randomised, which is the same for every env."""
        return self.origin.models.nominal

    @property
    def backend(self) -> str:
        """The name of the engine that computed the row."""
        return self.origin.backend

    @property
    def parent(self) -> Parent | None:
        """In a branch, the env that the branch was started from. Otherwise None."""
        return self.origin.parent

    @functools.cached_property
    def contacts(self) -> Contacts:
        """The active contacts, from the engine's forward pass on this row with the env's model.

        The first use compiles that pass. A state that has diverged has no contacts.
        """
        if int(self.channels["health"]) & state.DIVERGED:
            return Contacts.none(self.origin.backend)
        return self.origin.contacts_of(self.env, self.step, self.channels)

    @functools.cached_property
    def data(self) -> mujoco.MjData:
        """The row's state as an `MjData`, with derived quantities recomputed by C MuJoCo.

        Where the state has diverged (see the `health` channel), only poses are computed.
        """
        data = self._scratch or mujoco.MjData(self.model)
        state.load(self.model, data, self.channels)
        return data

    def __repr__(self) -> str:
        return f"<Frame of env {self.env} at step {self.step}>"

"""Computes contacts for rows that were stepped elsewhere. It loads the engine on first use."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import mujoco
import numpy as np

from batchstudio import errors, installs, preallocation
from batchstudio.history import contacts
from batchstudio.history.model.models import Models

if TYPE_CHECKING:
    from batchstudio.steppers.contacts import ContactPass


class EngineContacts:
    """A `ContactFunction` that uses the rows' own engine if it can, and otherwise C MuJoCo."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._pass: ContactPass | None = None
        self._has_tried = backend == "mujoco"

    def __call__(
        self, models: Models, env: int, step: int, row: Mapping[str, np.ndarray]
    ) -> contacts.Contacts:
        if not self._has_tried:
            self._pass = None if installs.is_light() else self._load(models.nominal)
            self._has_tried = True
        if self._pass is None:
            return contacts.by_mujoco(models.of(env, step), row)
        from batchstudio.steppers.randomised import Randomised

        fields = {name: np.asarray(v)[None] for name, v in models.fields_of(env, step).items()}
        own = Randomised.from_numpy(self._pass.base, fields).fields
        return self._pass({name: values[0] for name, values in own.items()}, row)

    def _load(self, model: mujoco.MjModel) -> "ContactPass | None":
        """Returns the engine's contact pass, or None if the engine cannot be used here."""
        preallocation.turn_off()
        from batchstudio.steppers.contacts import ContactPass
        from batchstudio.steppers.engines import backends

        try:
            engine = backends.named(self._backend)
            base, _ = engine.put(model, mujoco.MjData(model))
        except errors.Error:
            return None
        return ContactPass(engine, model, base, {})

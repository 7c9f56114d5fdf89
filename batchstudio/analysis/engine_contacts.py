"""Computes contacts for rows that were stepped elsewhere. It loads the engine on first use."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import mujoco
import numpy as np

from batchstudio import errors, preallocation
from batchstudio.history import contacts
from batchstudio.history.model.models import Models
from batchstudio.history.origin import ContactFunction

if TYPE_CHECKING:
    from batchstudio.steppers.contacts import ContactPass


def lazy_contacts(models: Models, backend: str) -> ContactFunction:
    """Returns an `Origin.contacts` that loads the engine when it is first called."""

    @functools.cache
    def engine_pass() -> "ContactPass | None":
        """Returns the engine's contact pass, or None if the engine cannot be used here."""
        preallocation.turn_off()
        from batchstudio.steppers.contacts import ContactPass
        from batchstudio.steppers.engines import backends
        from batchstudio.steppers.randomised import Randomised

        try:
            engine, model = backends.named(backend), models.nominal
            base, _ = engine.put(model, mujoco.MjData(model))
        except errors.Error:
            return None
        return ContactPass(engine, model, Randomised.from_numpy(base, models.fields), {})

    def compute(env: int, row: Mapping[str, np.ndarray]) -> contacts.Contacts:
        contact_pass = None if backend == "mujoco" else engine_pass()
        if contact_pass is None:
            return contacts.by_mujoco(models.of(env), row)
        return contact_pass(int(np.searchsorted(models.env_ids, env)), row)

    return compute

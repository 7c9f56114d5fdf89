"""Contacts for rows that we did not step. The engine is loaded only once they are asked for."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors, preallocation
from batchstudio.history import contacts
from batchstudio.history.model.models import Models


def engines_contacts(models: Models, backend: str, env_ids: np.ndarray) -> Callable[..., Any]:
    """Returns an `Origin.contacts` that loads the engine when it is first called."""

    @functools.cache
    def engine_pass() -> Any:
        preallocation.turn_off()
        from batchstudio.steppers.contacts import ContactPass
        from batchstudio.steppers.engines import backends
        from batchstudio.steppers.randomised import Randomised

        try:
            engine, model = backends.named(backend), models.nominal
            base, _ = engine.put(model, mujoco.MjData(model))
        except errors.Error:
            return None
        return ContactPass(engine, model, Randomised.of_host(base, models.fields), {})

    def compute(env: int, row: Mapping[str, np.ndarray]) -> contacts.Contacts:
        if backend == "mujoco" or engine_pass() is None:
            return contacts.by_mujoco(models.of(env), row)
        return engine_pass()(int(np.searchsorted(env_ids, env)), row)

    return compute

"""The forward pass for rows that were stepped elsewhere. It loads their engine on first use."""

import threading
from collections.abc import Mapping

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.history.forward import Contacts, ForwardPass, MujocoPass, Quantities
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models


class LazyPass:
    """A `ForwardPass` that uses the rows' own engine if it can, and otherwise C MuJoCo."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._pass: ForwardPass | None = None
        self._lock = threading.Lock()

    def contacts(
        self, models: Models, env: int, step: int, row: Mapping[str, np.ndarray]
    ) -> Contacts:
        return self._loaded(models).contacts(models, env, step, row)

    def batch_size(self, models: Models) -> int:
        return self._loaded(models).batch_size(models)

    def quantities(
        self, models: Models, envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
    ) -> Quantities:
        return self._loaded(models).quantities(models, envs, steps, rows)

    def _loaded(self, models: Models) -> ForwardPass:
        with self._lock:
            if self._pass is None:
                is_c = self._backend == "mujoco" or machine.has_only_probe()
                self._pass = MujocoPass() if is_c else self._of_engine(models.nominal)
            return self._pass

    def _of_engine(self, model: mujoco.MjModel) -> ForwardPass:
        machine.turn_off_preallocation()
        from batchstudio.steppers.engines import backends
        from batchstudio.steppers.engines.engine import DeviceEngine
        from batchstudio.steppers.forward import EnginePass
        from batchstudio.steppers.task import Randomised

        try:
            engine = backends.named(self._backend)
            base, _ = engine.put(model, mujoco.MjData(model))
        except errors.Error:
            return MujocoPass()
        assert isinstance(engine, DeviceEngine)

        def own_fields(models: Models, envs: np.ndarray, steps: np.ndarray) -> Fields:
            return Randomised.from_numpy(base, models.fields_of(envs, steps)).fields

        return EnginePass(engine, model, base, own_fields, {})

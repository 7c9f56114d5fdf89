"""Each env's own `MjModel`, where the batch is randomised."""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any

import mujoco
import numpy as np

from batchstudio.history.model import model_files
from batchstudio.history.model.model_files import get_field

# As many as the window can show. Each is a whole copy, meshes included.
_KEPT = 64
# `mj_setConst` rewrites these, but a randomised model on the device keeps them as they were.
_NOMINAL = (
    *(f"{kind}_invweight0" for kind in ("body", "dof", "tendon")),
    *(f"stat.{name}" for name in ("meaninertia", "meanmass", "meansize", "extent", "center")),
    "actuator_acc0",
)

Fields = dict[str, np.ndarray]


class Models:
    """Loads the model, and makes an env's own, when each is first asked for."""

    def __init__(
        self, model: Callable[[], Any], fields: Callable[[], Fields], env_ids: np.ndarray
    ) -> None:
        """The fields' first axis runs along `env_ids`."""
        self._model, self._fields, self.env_ids = model, fields, env_ids
        self._made = functools.lru_cache(_KEPT)(self._make)

    @functools.cached_property
    def nominal(self) -> Any:
        """The model before randomising."""
        return self._model()

    @functools.cached_property
    def fields(self) -> Fields:
        """`[envs, ...]` by dotted name, for each field that envs have their own values of."""
        # The engines have fields of their own, which an `MjModel` has no place for.
        given = {name.replace("_impl.", ""): values for name, values in self._fields().items()}
        nominal = {name: get_field(self.nominal, name) for name in given}
        return {
            name: values.reshape(len(values), *np.shape(nominal[name]))
            for name, values in given.items()
            if isinstance(nominal[name], np.ndarray | float | int)
            and np.size(nominal[name]) == values[0].size
        }

    @property
    def options(self) -> set[str]:
        """The fields that are in `opt`."""
        return {name for name in self.fields if name.startswith("opt.")}

    def of(self, env: int) -> Any:
        """Returns the model of the env with that index in the whole batch."""
        return self._made(env) if self.fields else self.nominal

    def fields_of(self, envs: Any) -> Fields:
        """Returns the `fields` of one env or of several, by their indices in the whole batch."""
        positions = np.searchsorted(self.env_ids, envs)
        return {name: values[positions] for name, values in self.fields.items()}

    def dress(self, model: Any, env: int, but: Collection[str] = ()) -> None:
        """Gives a copy of the nominal model one env's own values, except those named."""
        own = {name: value for name, value in self.fields_of(env).items() if name not in but}
        if not own:
            return
        # C MuJoCo skips frames that were the same as their parent's when the model was compiled.
        for kind in ("body", "geom", "site"):
            if any(name.startswith(kind) and name.endswith(("pos", "quat")) for name in own):
                getattr(model, f"{kind}_sameframe")[:] = 0
        _set_all(model, own)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        _set_all(model, {name: get_field(self.nominal, name) for name in _NOMINAL} | own)

    def _make(self, env: int) -> Any:
        model = copy.copy(self.nominal)
        self.dress(model, env)
        return model


def _set_all(model: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        model_files.set_field(model, name, value)

"""Each env's own `MjModel`, where the batch is randomised."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio.history.model import model_files
from batchstudio.history.model.model_files import get_field

# The cache has room for as many envs as the window can show. Each is a copy, with meshes.
_MAX_CACHED_MODELS = 64
# `mj_setConst` rewrites these, but a randomised model on the device keeps them as they were.
_NOMINAL_FIELDS = (
    *(f"{kind}_invweight0" for kind in ("body", "dof", "tendon")),
    *(f"stat.{name}" for name in ("meaninertia", "meanmass", "meansize", "extent", "center")),
    "actuator_acc0",
)

Fields = dict[str, np.ndarray]


class Models:
    """The nominal model and each env's randomised copy. Each is loaded or built on first use."""

    def __init__(
        self, model: Callable[[], mujoco.MjModel], fields: Callable[[], Fields], env_ids: np.ndarray
    ) -> None:
        """Takes functions that load the nominal model and the randomised fields.

        The first axis of each field runs along `env_ids`.
        """
        self._model = model
        self._fields = fields
        self.env_ids = env_ids
        self._cached_model = functools.lru_cache(_MAX_CACHED_MODELS)(self._make)

    @functools.cached_property
    def nominal(self) -> mujoco.MjModel:
        """The model before randomising."""
        return self._model()

    @functools.cached_property
    def fields(self) -> Fields:
        """The randomised fields by their dotted names, each as `[envs, ...]`."""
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
        """The names of the randomised fields that are in `opt`."""
        return {name for name in self.fields if name.startswith("opt.")}

    def of(self, env: int) -> mujoco.MjModel:
        """Returns the model of the env with that index in the whole batch."""
        return self._cached_model(env) if self.fields else self.nominal

    def fields_of(self, envs: npt.ArrayLike) -> Fields:
        """Returns the `fields` of one env or of several, by their indices in the whole batch."""
        positions = np.searchsorted(self.env_ids, envs)
        return {name: values[positions] for name, values in self.fields.items()}

    def apply_fields(self, model: mujoco.MjModel, env: int, but: Collection[str] = ()) -> None:
        """Writes one env's randomised values into a copy of the nominal model.

        The fields that are named in `but` are skipped.
        """
        own = {name: value for name, value in self.fields_of(env).items() if name not in but}
        if not own:
            return
        # C MuJoCo skips frames that were the same as their parent's when the model was compiled.
        for kind in ("body", "geom", "site"):
            if any(name.startswith(kind) and name.endswith(("pos", "quat")) for name in own):
                getattr(model, f"{kind}_sameframe")[:] = 0
        _set_all(model, own)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        _set_all(model, {name: get_field(self.nominal, name) for name in _NOMINAL_FIELDS} | own)

    def _make(self, env: int) -> mujoco.MjModel:
        model = copy.copy(self.nominal)
        self.apply_fields(model, env)
        return model


def _set_all(model: mujoco.MjModel, values: Mapping[str, npt.ArrayLike]) -> None:
    for name, value in values.items():
        model_files.set_field(model, name, value)

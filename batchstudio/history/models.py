"""Each env's own `MjModel`, where the batch is randomised."""

import copy
import functools
from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np

# As many as the window can show. Each is a whole copy, meshes included.
_KEPT = 64
# `mj_setConst` rewrites these, but a randomised model on the device keeps them as they were.
_NOMINAL = (
    *(f"{kind}_invweight0" for kind in ("body", "dof", "tendon")),
    *(f"stat.{name}" for name in ("meaninertia", "meanmass", "meansize", "extent", "center")),
    "actuator_acc0",
)


class Models:
    """Makes an env's model when it is first asked for.

    Attributes:
        nominal: The model before randomising.
        fields: `[envs, ...]` by dotted name, for each field that envs have their own values of.
    """

    def __init__(self, nominal: Any, fields: dict[str, np.ndarray]) -> None:
        self.nominal = nominal
        # The engines have fields of their own, which an `MjModel` has no place for.
        self.fields = {
            name: values.reshape(len(values), *np.shape(_get(nominal, name)))
            for name, values in ((key.replace("_impl.", ""), each) for key, each in fields.items())
            if _get(nominal, name) is not None and np.size(_get(nominal, name)) == values[0].size
        }
        self._made = functools.lru_cache(_KEPT)(self._make)

    @property
    def options(self) -> set[str]:
        """The fields that are in `opt`."""
        return {name for name in self.fields if name.startswith("opt.")}

    def of(self, env: int) -> Any:
        """Returns the model of the env with that index in the whole batch."""
        return self._made(env) if self.fields else self.nominal

    def value(self, name: str, env: int) -> Any:
        """Returns one field of an env's model, without making that model."""
        return self.fields[name][env] if name in self.fields else _get(self.nominal, name)

    def dress(self, model: Any, env: int, but: Collection[str] = ()) -> None:
        """Gives a copy of the nominal model one env's own values, except those named."""
        own = {name: values[env] for name, values in self.fields.items() if name not in but}
        if not own:
            return
        # C MuJoCo skips frames that were the same as their parent's when the model was compiled.
        for kind in ("body", "geom", "site"):
            if any(name.startswith(kind) and name.endswith(("pos", "quat")) for name in own):
                getattr(model, f"{kind}_sameframe")[:] = 0
        _set_all(model, own)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        _set_all(model, {name: _get(self.nominal, name) for name in _NOMINAL} | own)

    def _make(self, env: int) -> Any:
        model = copy.copy(self.nominal)
        self.dress(model, env)
        return model


def _get(model: Any, name: str) -> Any:
    return functools.reduce(lambda part, key: getattr(part, key, None), name.split("."), model)


def _set_all(model: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        owner, _, field = name.rpartition(".")
        setattr(_get(model, owner) if owner else model, field, value)

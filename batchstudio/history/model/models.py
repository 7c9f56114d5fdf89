"""Each env's own `MjModel`, where the batch is randomised."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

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

_NEWEST = 2**62

Fields = dict[str, np.ndarray]
"""Fields of a model by their dotted names, such as `body_mass` or `opt.gravity`."""


class FieldChanges(NamedTuple):
    """The new values that one field was given in mid-run, in the order of their steps.

    Attributes:
        steps: `[n]`, the first step that has each value.
        envs: `[n]`, the env that got it, by its index in the whole batch.
        values: `[n, ...]`.
    """

    steps: np.ndarray
    envs: np.ndarray
    values: np.ndarray

    def where(self, mask: np.ndarray) -> "FieldChanges":
        return FieldChanges(self.steps[mask], self.envs[mask], self.values[mask])


Changes = dict[str, FieldChanges]


class Models:
    """The nominal model and each env's randomised copy. Each is loaded or built on first use.

    An env's model may change from one step to another. Where a method is given no step, it uses
    the newest model. The object itself never changes.
    """

    def __init__(
        self,
        model: Callable[[], mujoco.MjModel],
        fields: Callable[[], Fields],
        env_ids: np.ndarray,
        changes: Callable[[], Changes] = dict,
    ) -> None:
        """Takes functions that load the nominal model, the randomised fields and their changes.

        The first axis of each field runs along `env_ids`. Only those fields can have changes.
        """
        self._model = model
        self._fields = fields
        self._changes = changes
        self.env_ids = env_ids
        self._cached_model = functools.lru_cache(_MAX_CACHED_MODELS)(self._make)

    @classmethod
    def joined(cls, parts: Sequence["Models"]) -> "Models":
        """Returns the models of several processes' envs. `parts` are in the order of their envs."""

        def fields() -> Fields:
            # A field that only some of the parts randomise is nominal in the others.
            names = dict.fromkeys(name for part in parts for name in part.fields)
            return {name: np.concatenate([part.column(name) for part in parts]) for name in names}

        def changes() -> Changes:
            return joined_changes([part.changes for part in parts])

        ids = np.concatenate([part.env_ids for part in parts])
        return cls(lambda: parts[0].nominal, fields, ids, changes)

    @functools.cached_property
    def nominal(self) -> mujoco.MjModel:
        """The model before randomising."""
        return self._model()

    @functools.cached_property
    def fields(self) -> Fields:
        """The randomised fields before any of the `changes`, each as `[envs, ...]`."""
        # The engines have fields of their own, which an `MjModel` has no place for.
        given = {name.replace("_impl.", ""): values for name, values in self._fields().items()}
        nominal = {name: get_field(self.nominal, name) for name in given}
        return {
            name: values.reshape(len(values), *np.shape(nominal[name]))
            for name, values in given.items()
            if isinstance(nominal[name], np.ndarray | float | int)
            and np.size(nominal[name]) == values[0].size
        }

    @functools.cached_property
    def changes(self) -> Changes:
        return {name: each for name, each in self._changes().items() if name in self.fields}

    @property
    def options(self) -> set[str]:
        """The names of the randomised fields that are in `opt`."""
        return {name for name in self.fields if name.startswith("opt.")}

    def column(self, name: str) -> np.ndarray:
        """Returns a field as `fields` has it, or with the nominal value for every env."""
        nominal = np.asarray(get_field(self.nominal, name))
        return self.fields.get(name, np.broadcast_to(nominal, (len(self.env_ids), *nominal.shape)))

    def last_change(self, env: int, step: int) -> int:
        """Returns the step from which the env has had its model of `step`, or -1 for all along."""
        applied = [
            each.steps[(each.envs == env) & (each.steps <= step)] for each in self.changes.values()
        ]
        return max((int(steps[-1]) for steps in applied if len(steps)), default=-1)

    def of(self, env: int, step: int = _NEWEST) -> mujoco.MjModel:
        """Returns the model of the env with that index in the whole batch."""
        return self._cached_model(env, self.last_change(env, step)) if self.fields else self.nominal

    def fields_of(self, envs: npt.ArrayLike, steps: npt.ArrayLike = _NEWEST) -> Fields:
        """Returns the fields of one env or of several, at one step or at a step for each."""
        positions = np.searchsorted(self.env_ids, envs)
        found = {name: values[positions] for name, values in self.fields.items()}
        for name, changes in self.changes.items():
            step_by_env = np.full(len(self.env_ids), -1)
            step_by_env[positions] = steps
            changed = np.searchsorted(self.env_ids, changes.envs)
            applied = np.flatnonzero(changes.steps <= step_by_env[changed])
            last = np.full(len(self.env_ids), -1)
            np.maximum.at(last, changed[applied], applied)
            new = changes.values[last[positions]].reshape(np.shape(found[name]))
            is_new = np.expand_dims(last[positions] >= 0, tuple(range(positions.ndim, new.ndim)))
            found[name] = np.where(is_new, new, found[name])
        return found

    def cut(self, envs: np.ndarray, steps: range) -> tuple[Fields, Changes]:
        """Returns some envs' fields at the first of some steps, and their changes in the others."""
        changes = {
            name: each.where(
                np.isin(each.envs, envs) & (each.steps > steps.start) & (each.steps < steps.stop)
            )
            for name, each in self.changes.items()
        }
        used = {name: each for name, each in changes.items() if len(each.steps)}
        return self.fields_of(envs, steps.start), used

    def apply_fields(
        self, model: mujoco.MjModel, env: int, step: int = _NEWEST, but: Collection[str] = ()
    ) -> None:
        """Writes one env's randomised values into a copy of the nominal model.

        The fields that are named in `but` are skipped.
        """
        own = {name: value for name, value in self.fields_of(env, step).items() if name not in but}
        if not own:
            return
        # C MuJoCo skips frames that were the same as their parent's when the model was compiled.
        for kind in ("body", "geom", "site"):
            if any(name.startswith(kind) and name.endswith(("pos", "quat")) for name in own):
                getattr(model, f"{kind}_sameframe")[:] = 0
        _set_all(model, own)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        _set_all(model, {name: get_field(self.nominal, name) for name in _NOMINAL_FIELDS} | own)

    def _make(self, env: int, step: int) -> mujoco.MjModel:
        model = copy.copy(self.nominal)
        self.apply_fields(model, env, step)
        return model


def joined_changes(parts: Sequence[Changes]) -> Changes:
    """Returns all the changes in `parts`. Of two at the same step, that of the later part wins."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        columns = zip(*(part[name] for part in parts if name in part), strict=True)
        whole = FieldChanges(*map(np.concatenate, columns))
        joined[name] = whole.where(np.argsort(whole.steps, kind="stable"))
    return joined


def changes_to_arrays(changes: Changes) -> dict[str, np.ndarray]:
    """Returns changes as arrays with names such as `body_mass/steps`, to be stored or sent."""
    return {
        f"{name}/{column}": array
        for name, each in changes.items()
        for column, array in each._asdict().items()
    }


def changes_from_arrays(
    arrays: Mapping[str, np.ndarray], fields: Fields, env_ids: np.ndarray
) -> Changes:
    """Undoes `changes_to_arrays`. Raises `ValueError` if the arrays do not fit the other two."""
    changes = {}
    for name in dict.fromkeys(key.rpartition("/")[0] for key in arrays):
        columns = [arrays.get(f"{name}/{column}", np.zeros(0)) for column in FieldChanges._fields]
        steps, envs, values = changes[name] = FieldChanges(*columns)
        valid = (
            name in fields
            and steps.dtype.kind == envs.dtype.kind == "i"
            and steps.ndim == 1
            and steps.shape == envs.shape
            and values.shape == (len(steps), *fields[name].shape[1:])
            and len(steps) > 0
            and (np.diff(steps) >= 0).all()
            and np.isin(envs, env_ids).all()
        )
        if not valid:
            raise ValueError(f"the changes of {name} do not fit the model's fields")
    return changes


def _set_all(model: mujoco.MjModel, values: Mapping[str, npt.ArrayLike]) -> None:
    for name, value in values.items():
        model_files.set_field(model, name, value)

"""Each env's own `MjModel` in a randomised batch, and how it changes while a trainer runs."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio import errors
from batchstudio.history.model import model_arrays
from batchstudio.history.model.model_arrays import Fields, get_field
from batchstudio.history.schema.arrays import to_numpy

NEWTON = "Newton"
"""The name of a model that was made of Newton's solver."""

# The cache has room for as many envs as the window can show. Each is a copy, with meshes.
_MAX_CACHED_MODELS = 64
# `mj_setConst` rewrites these, but a randomised model on the device keeps them as they were.
NOMINAL_FIELDS = (
    *(f"{kind}_invweight0" for kind in ("body", "dof", "tendon")),
    *(f"stat.{name}" for name in ("meaninertia", "meanmass", "meansize", "extent", "center")),
    "actuator_acc0",
)

HIDDEN_GROUP = mujoco.mjNGROUP - 1
"""The last of the geom groups, which no viewer shows by default."""

_NEWEST = 2**62
# With these, a geom touches nothing, is not drawn, and is not hit by rays.
_ABSENT_GEOM = {
    "geom_contype": 0,
    "geom_conaffinity": 0,
    "geom_group": HIDDEN_GROUP,
    "geom_matid": -1,
    "geom_rgba": 0,
}

Changes = dict[str, "FieldChanges"]
"""The changes that a trainer has made to its envs' fields, by the fields' names."""


class Models:
    """The nominal model and each env's randomised copy. Each is loaded or built on first use.

    An env's model may change from one step to another. Where a method is given no step, it uses
    the newest model. The object itself never changes.

    Attributes:
        env_ids: The envs' indices in the whole batch.
        gap_sign: `model_arrays.gap_sign` of the MuJoCo that made the fields.
    """

    def __init__(
        self,
        model: Callable[[], mujoco.MjModel],
        fields: Callable[[], Fields],
        env_ids: np.ndarray,
        changes: Callable[[], Changes] = dict,
    ) -> None:
        """Takes functions that load the nominal model, the randomised fields and their changes.

        The first axis of each field runs along `env_ids`.
        """
        self._model = model
        self._fields = fields
        self._changes = changes
        self.env_ids = env_ids
        self.gap_sign = 0
        # These are not `functools` caches of methods. With such a cycle of references, a trainer's
        # outdated models would take their memory until the next garbage collection.
        self._copies: dict[tuple[int, int], mujoco.MjModel] = {}
        self._change_steps: dict[int, np.ndarray] = {}

    @classmethod
    def joined(cls, parts: Sequence["Models"]) -> "Models":
        """Returns the models of several processes' envs. `parts` are in the order of their envs."""

        def fields() -> Fields:
            # A field that only some of the parts randomise is nominal in the others.
            names = dict.fromkeys(name for part in parts for name in part.given_fields)
            return {name: np.concatenate([part.column(name) for part in parts]) for name in names}

        def changes() -> Changes:
            return _joined_changes(parts[0].nominal, [part.changes for part in parts])

        ids = np.concatenate([part.env_ids for part in parts])
        joined = cls(lambda: parts[0].nominal, fields, ids, changes)
        joined.gap_sign = parts[0].gap_sign
        return joined

    def from_version(self, mujoco_version: str) -> "Models":
        """Returns the same models, given that another version of MuJoCo made their fields."""
        models = copy.copy(self)
        models.gap_sign = model_arrays.gap_sign(model_arrays.parse_version(mujoco_version))
        return models

    @functools.cached_property
    def nominal(self) -> mujoco.MjModel:
        """The model before randomising."""
        return self._model()

    @functools.cached_property
    def fields(self) -> Fields:
        """The randomised fields before any of the `changes`, each as `[envs, ...]`."""
        return {name: self.column(name) for name in (*self.given_fields, *self.changes)}

    @functools.cached_property
    def given_fields(self) -> Fields:
        """Those of `fields` that were given. The others are nominal until they change."""
        # The engines have fields of their own, which an `MjModel` has no place for.
        given = {name.replace("_impl.", ""): values for name, values in self._fields().items()}
        return {
            name: values.reshape(len(values), *nominal_field(self.nominal, name).shape)
            for name, values in given.items()
            if _has_room(self.nominal, name, values[0].size)
        }

    @functools.cached_property
    def changes(self) -> Changes:
        # A field may be missing from this version of MuJoCo, or have another size in it.
        return {
            name: each
            for name, each in self._changes().items()
            if _has_room(self.nominal, name, each.kept.size)
        }

    @property
    def options(self) -> set[str]:
        """The names of the randomised fields that are in `opt`."""
        return {name for name in self.fields if name.startswith("opt.")}

    def column(self, name: str) -> np.ndarray:
        """Returns a field as `fields` has it, or with the nominal value for every env."""
        nominal = nominal_field(self.nominal, name)
        everywhere = np.broadcast_to(nominal, (len(self.env_ids), *nominal.shape))
        return self.given_fields.get(name, everywhere)

    def last_change(self, env: int, step: int) -> int:
        """Returns the step from which the env has had its model of `step`, or -1 for all along."""
        if env not in self._change_steps:
            own = [each.steps[each.envs == env] for each in self.changes.values()]
            self._change_steps[env] = np.concatenate([[-1], *own])
        steps = self._change_steps[env]
        return int(steps[steps <= step].max(initial=-1))

    def of(self, env: int, step: int = _NEWEST) -> mujoco.MjModel:
        """Returns the model of the env with that index in the whole batch."""
        if not self.fields:
            return self.nominal
        key = env, self.last_change(env, step)
        model = self._copies.pop(key, None)
        if model is None:
            model = copy.copy(self.nominal)
            self.apply_fields(model, *key)
        # The dict is in the order of last use.
        self._copies[key] = model
        for unused in list(self._copies)[:-_MAX_CACHED_MODELS]:
            self._copies.pop(unused, None)
        return model

    def fields_of(self, envs: npt.ArrayLike, steps: npt.ArrayLike = _NEWEST) -> Fields:
        """Returns the fields of one env or of several, at one step or at a step for each.

        An env may come several times, with different steps.
        """
        return self._with_margins(self._stored_fields(envs, steps))

    def _stored_fields(self, envs: npt.ArrayLike, steps: npt.ArrayLike) -> Fields:
        envs = np.asarray(envs, np.int64)
        positions = np.searchsorted(self.env_ids, envs)
        found = {name: values[positions] for name, values in self.fields.items()}
        for name, changes in self.changes.items():
            keys, count = self._change_keys[name], len(changes.steps)
            applied = np.searchsorted(changes.steps, steps, "right")
            env, index = np.divmod(keys[np.searchsorted(keys, envs * count + applied) - 1], count)
            newest = changes.where(np.ravel(index))
            new = newest.whole(nominal_field(self.nominal, name)).reshape(np.shape(found[name]))
            is_new = np.expand_dims(env == envs, tuple(range(envs.ndim, new.ndim)))
            found[name] = np.where(is_new, new, found[name])
        return found

    @functools.cached_property
    def _change_keys(self) -> dict[str, np.ndarray]:
        """Each field's changes as sorted `env * count + index`, after a -1 that is of no env."""
        keys = {}
        for name, changes in self.changes.items():
            count = len(changes.steps)
            keys[name] = np.append(-1, np.sort(changes.envs.astype(int) * count + np.arange(count)))
        return keys

    def _with_margins(self, fields: Fields) -> Fields:
        """Gives stored margins their meaning in this MuJoCo, as the nominal ones already have."""
        for kind in ("geom", "pair", "flex") if self.gap_sign else ():
            margin, gap = f"{kind}_margin", f"{kind}_gap"
            if margin in fields or gap in fields:
                nominal_gap: np.ndarray = getattr(self.nominal, gap)
                stored = getattr(self.nominal, margin) - self.gap_sign * nominal_gap
                shift = self.gap_sign * fields.get(gap, nominal_gap)
                fields[margin] = fields.get(margin, stored) + shift
        return fields

    def per_row(self, name: str, fields: Fields) -> np.ndarray:
        """Returns one of `fields`. If it is not randomised, it gives `[1, ...]` of the nominal."""
        return fields[name] if name in fields else get_field(self.nominal, name)[None]

    def cut(self, envs: np.ndarray, steps: range) -> tuple[Fields, Changes]:
        """Returns some envs' fields at the first of some steps, and their changes in the others."""
        changes = {
            name: each.where(
                np.isin(each.envs, envs) & (each.steps > steps.start) & (each.steps < steps.stop)
            )
            for name, each in self.changes.items()
        }
        used = {name: each for name, each in changes.items() if len(each.steps)}
        return self._stored_fields(envs, steps.start), used

    def unused_slots(self, fields: Fields) -> Fields:
        """Returns the fields to replace, of one env or of several, where a geom has no mesh.

        On Warp, an env leaves a mesh geom unused by a `geom_dataid` of -1. C MuJoCo crashes on
        that, so there the geom keeps the nominal mesh and is made absent in every other way.
        """
        if "geom_dataid" not in fields:
            return {}
        nominal = self.nominal
        is_unused = (fields["geom_dataid"] < 0) & (nominal.geom_dataid >= 0)
        found = {"geom_dataid": np.where(is_unused, nominal.geom_dataid, fields["geom_dataid"])}
        for name, value in _ABSENT_GEOM.items():
            where = is_unused[..., None] if name == "geom_rgba" else is_unused
            found[name] = np.where(where, value, fields.get(name, nominal_field(nominal, name)))
        return found

    def apply_fields(
        self, model: mujoco.MjModel, env: int, step: int = _NEWEST, but: Collection[str] = ()
    ) -> None:
        """Writes one env's randomised values into a copy of the nominal model.

        The fields that are named in `but` are skipped.
        """
        fields = self.fields_of(env, step)
        fields |= self.unused_slots(fields)
        own = {name: value for name, value in fields.items() if name not in but}
        if not own:
            return
        recompute_all_frames(model, own)
        # `mj_setConst` refuses a "simple" body, such as a cube, whose centre of mass has moved.
        # Its pose is then exact. Its inertia matrix stays diagonal, so forces are a little off.
        model.body_simple[model.body_sameframe == 0] = 0
        _set_all(model, own)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        _set_all(model, {name: get_field(self.nominal, name) for name in NOMINAL_FIELDS} | own)


class ModelLog:
    """The models of a ring's envs, with the changes that are recent enough to matter to it.

    Attributes:
        models: The models as they are known now. Each change replaces it with another object.
    """

    def __init__(self, model: mujoco.MjModel, fields: Fields, env_ids: np.ndarray) -> None:
        self._model = model
        self._env_ids = env_ids
        self._first_fields = fields
        self._entries: list[tuple[int, Changes]] = []
        self.models = self._snapshot()

    def add(self, step: int, envs: np.ndarray, fields: Fields, oldest_step: int) -> None:
        """Gives some envs new values from `step` on. No row before `oldest_step` is needed."""
        if not len(envs) or not fields:
            return
        changes = {
            name: FieldChanges.of(nominal_field(self._model, name), step, envs, values)
            for name, values in fields.items()
        }
        entries = self._entries = [*self._entries, (step, changes)]
        # Merging takes time for every env, so it waits until half of the entries can go.
        if entries[len(entries) // 2][0] <= oldest_step:
            old = [changes for since, changes in entries if since <= oldest_step]
            merged = {
                name: each.last_of_each_env()
                for name, each in _joined_changes(self._model, old).items()
            }
            self._entries = [(oldest_step, merged), *entries[len(old) :]]
        self.models = self._snapshot()

    def _snapshot(self) -> Models:
        model, fields, entries = self._model, self._first_fields, self._entries
        return Models(
            lambda: model,
            lambda: fields,
            self._env_ids,
            lambda: _joined_changes(model, [changes for _, changes in entries]),
        )


class FieldChanges(NamedTuple):
    """The new values that one field was given, in the order of their steps.

    Only the numbers that differ from the nominal model's are kept. On a terrain, `geom_friction`
    has thousands of numbers, and a trainer draws only those of the feet.

    Attributes:
        steps: `[n]`, the first step that has each value.
        envs: `[n]`, the env that got it, by its index in the whole batch.
        values: `[n, kept]`, the numbers that are kept.
        kept: A mask over the flattened field, which says which numbers those are.
    """

    steps: np.ndarray
    envs: np.ndarray
    values: np.ndarray
    kept: np.ndarray

    @classmethod
    def of(
        cls, nominal: np.ndarray, step: int, envs: np.ndarray, values: np.ndarray
    ) -> "FieldChanges":
        """Takes the whole field for each of `envs`. It compares in the precision of `values`."""
        flat = values.reshape(len(envs), nominal.size)
        kept = (flat != nominal.ravel().astype(flat.dtype)).any(axis=0)
        return cls(np.full(len(envs), step), envs, flat[:, kept], kept)

    def where(self, index: np.ndarray) -> "FieldChanges":
        return FieldChanges(self.steps[index], self.envs[index], self.values[index], self.kept)

    def last_of_each_env(self) -> "FieldChanges":
        _, from_the_end = np.unique(self.envs[::-1], return_index=True)
        return self.where(np.sort(len(self.envs) - 1 - from_the_end))

    def widened(self, nominal: np.ndarray, kept: np.ndarray) -> "FieldChanges":
        """Returns the same changes with more numbers kept."""
        if np.array_equal(kept, self.kept):
            return self
        values = np.tile(nominal.ravel()[kept], (len(self.steps), 1))
        values[:, self.kept[kept]] = self.values
        return FieldChanges(self.steps, self.envs, values, kept)

    def whole(self, nominal: np.ndarray) -> np.ndarray:
        """Returns the whole field for each change, as `[n, ...]`."""
        values = self.widened(nominal, np.ones_like(self.kept)).values
        return values.reshape(len(values), *nominal.shape)


def checked_fields(model: mujoco.MjModel, given: Mapping[str, object]) -> Fields:
    """Returns copies of the user's `[envs, ...]` arrays, after checking their names and shapes."""
    if not isinstance(given, Mapping):
        raise errors.Error(
            f"Give the model's fields as a dict by their names, not as {type(given).__name__}."
        )
    fields = {}
    for name, value in given.items():
        nominal = get_field(model, str(name))
        if not isinstance(nominal, np.ndarray | float):
            known = [*dir(model), *(f"opt.{option}" for option in dir(model.opt))]
            raise errors.Error(
                f"The model has no field {name!r} that can differ between envs."
                f"{errors.suggestion(name, set(known) - {name})}"
            )
        nominal = np.asarray(nominal)
        try:
            values = np.array(to_numpy(value), nominal.dtype)
        except (TypeError, ValueError) as error:
            raise errors.Error(f"{name} must be an array of numbers. {error}") from error
        if not values.ndim or values.size != len(values) * nominal.size:
            wanted = ", ".join(["envs", *map(str, nominal.shape)])
            raise errors.Error(
                f"{name} has the shape {values.shape}, but this model calls for ({wanted})."
            )
        fields[name] = values.reshape(len(values), *nominal.shape)
    return fields


def nominal_field(model: mujoco.MjModel, name: str) -> np.ndarray:
    return np.asarray(get_field(model, name))


def changes_to_arrays(changes: Changes) -> dict[str, np.ndarray]:
    """Returns changes as arrays with names such as `body_mass/steps`, to be sent."""
    return {
        f"{name}/{column}": array
        for name, each in changes.items()
        for column, array in each._asdict().items()
    }


def changes_to_whole_arrays(model: mujoco.MjModel, changes: Changes) -> dict[str, np.ndarray]:
    """Returns the same for a recording, which has whole values and no `kept`."""
    arrays = {}
    for name, each in changes.items():
        arrays[f"{name}/steps"] = each.steps
        arrays[f"{name}/envs"] = each.envs
        arrays[f"{name}/values"] = each.whole(nominal_field(model, name))
    return arrays


def changes_from_arrays(arrays: Mapping[str, np.ndarray], env_ids: np.ndarray) -> Changes:
    """Undoes either of the two functions above. Raises `ValueError` if the arrays do not fit."""
    changes = {}
    for name in dict.fromkeys(key.rpartition("/")[0] for key in arrays):
        steps, envs, values = (
            arrays.get(f"{name}/{column}", np.zeros(0)) for column in ("steps", "envs", "values")
        )
        width = int(np.prod(values.shape[1:]))
        kept = arrays.get(f"{name}/kept", np.ones(width, bool))
        valid = (
            steps.dtype.kind == envs.dtype.kind == "i"
            and steps.ndim == kept.ndim == 1
            and steps.shape == envs.shape == values.shape[:1]
            and kept.dtype == bool
            and kept.sum() == width
            and len(steps) > 0
            and (np.diff(steps) >= 0).all()
            and np.isin(envs, env_ids).all()
        )
        if not valid:
            raise ValueError(f"the changes of {name} do not fit the model's fields")
        changes[name] = FieldChanges(steps, envs, values.reshape(len(steps), width), kept)
    return changes


def _joined_changes(model: mujoco.MjModel, parts: Sequence[Changes]) -> Changes:
    """Returns all the changes in `parts`. Of two at the same step, that of the later part wins."""
    found = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = [part[name] for part in parts if name in part]
        nominal, kept = nominal_field(model, name), np.any([each.kept for each in pieces], axis=0)
        whole = FieldChanges(
            np.concatenate([each.steps for each in pieces]),
            np.concatenate([each.envs for each in pieces]),
            np.concatenate([each.widened(nominal, kept).values for each in pieces]),
            kept,
        )
        found[name] = whole.where(np.argsort(whole.steps, kind="stable"))
    return found


def recompute_all_frames(model: mujoco.MjModel, changed: Collection[str]) -> None:
    """Has C MuJoCo compute the frames that some fields move.

    It skips those that were the same as their parent's when the model was compiled.
    """
    for kind in ("body", "geom", "site"):
        if any(name.startswith(kind) and name.endswith(("pos", "quat")) for name in changed):
            getattr(model, f"{kind}_sameframe")[:] = 0


def _has_room(model: mujoco.MjModel, name: str, size: int) -> bool:
    """Returns whether the model has a field of that name, with that many numbers."""
    field = get_field(model, name)
    return isinstance(field, np.ndarray | float | int) and np.size(field) == size


def _set_all(model: mujoco.MjModel, values: Mapping[str, npt.ArrayLike]) -> None:
    for name, value in values.items():
        model_arrays.set_field(model, name, value)

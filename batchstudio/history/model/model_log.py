"""Keeps track of the envs' models while a trainer changes them."""

from collections.abc import Mapping

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import field_changes
from batchstudio.history.model.field_changes import Changes, FieldChanges, nominal_field
from batchstudio.history.model.model_files import get_field
from batchstudio.history.model.models import Fields, Models
from batchstudio.history.schema.arrays import to_numpy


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
                for name, each in field_changes.joined(self._model, old).items()
            }
            self._entries = [(oldest_step, merged), *entries[len(old) :]]
        self.models = self._snapshot()

    def _snapshot(self) -> Models:
        model, fields, entries = self._model, self._first_fields, self._entries
        return Models(
            lambda: model,
            lambda: fields,
            self._env_ids,
            lambda: field_changes.joined(model, [changes for _, changes in entries]),
        )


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

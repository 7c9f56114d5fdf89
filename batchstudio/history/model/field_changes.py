"""The values that envs' model fields are given while a trainer runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.history.model.model_files import get_field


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


Changes = dict[str, FieldChanges]


def nominal_field(model: mujoco.MjModel, name: str) -> np.ndarray:
    return np.asarray(get_field(model, name))


def joined(model: mujoco.MjModel, parts: Sequence[Changes]) -> Changes:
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


def to_arrays(changes: Changes) -> dict[str, np.ndarray]:
    """Returns changes as arrays with names such as `body_mass/steps`, to be sent."""
    return {
        f"{name}/{column}": array
        for name, each in changes.items()
        for column, array in each._asdict().items()
    }


def to_whole_arrays(model: mujoco.MjModel, changes: Changes) -> dict[str, np.ndarray]:
    """Returns the same for a recording, which has whole values and no `kept`."""
    arrays = {}
    for name, each in changes.items():
        arrays[f"{name}/steps"] = each.steps
        arrays[f"{name}/envs"] = each.envs
        arrays[f"{name}/values"] = each.whole(nominal_field(model, name))
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray], env_ids: np.ndarray) -> Changes:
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

"""Follows the fields in which the models of a trainer's envs differ, and checks its `envs=`."""

import numpy as np
from numpy.typing import ArrayLike

from batchstudio import errors
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import ModelLog, Models
from batchstudio.history.schema.arrays import to_numpy
from batchstudio.probe.settings import EnvDescription


class EnvModels:
    """The models of one probe's envs. The envs' ids are not known until the ring is planned.

    A change is for the envs at some `positions`, or for all if that is None.
    """

    _log: ModelLog

    def __init__(self) -> None:
        self._early_changes: list[tuple[np.ndarray | None, Fields]] = []

    def add_before_first_row(self, positions: np.ndarray | None, fields: Fields) -> None:
        self._early_changes.append((positions, fields))

    def begin(
        self, description: EnvDescription, ids: np.ndarray, envs_per_device: int, num_ranks: int
    ) -> Models:
        """Returns the models of the first row, given the ids of this process's envs."""
        fields, count = {}, len(ids)
        for name, values in description.fields.items():
            if len(values) not in (1, envs_per_device, count, count * num_ranks):
                raise errors.Error(
                    f"The model has {name} for {len(values)} envs, but the data has {count}."
                )
            fields[name] = values[ids % len(values)]
        self._log = ModelLog(description.model, fields, ids)
        for positions, changed in self._early_changes:
            self.add(positions, changed, step=0, oldest_step=0)
        return self._log.models

    def add(
        self, positions: np.ndarray | None, fields: Fields, step: int, oldest_step: int
    ) -> Models:
        """Returns the models with new values from `step` on. The ring begins at `oldest_step`."""
        envs = _changed_envs(self._log.models.env_ids, positions, fields)
        self._log.add(step, envs, fields, oldest_step)
        return self._log.models


def are_equal(first: Fields, second: Fields) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name]) for name in first
    )


def positions_of(envs: ArrayLike | None) -> np.ndarray | None:
    """Returns a copy of the user's `envs=`, which is indices or a mask."""
    if envs is None:
        return None
    positions = np.array(to_numpy(envs), ndmin=1)
    if not positions.size:
        positions = positions.astype(int)
    if positions.ndim != 1 or positions.dtype.kind not in "biu":
        raise errors.Error("envs= must be a list of whole numbers, or a mask.")
    return positions


def selected(ids: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
    """Returns the ids at the result of `positions_of`. Raises `Error` if that does not fit."""
    if positions is None:
        return ids
    if positions.dtype == bool:
        if len(positions) != len(ids):
            raise errors.Error(f"The mask envs= has {len(positions)} entries, for {len(ids)} envs.")
    elif not ((positions >= 0) & (positions < len(ids))).all():
        raise errors.Error(f"envs= must be indices into this trainer's envs, 0 to {len(ids) - 1}.")
    return ids[positions]


def _changed_envs(ids: np.ndarray, positions: np.ndarray | None, fields: Fields) -> np.ndarray:
    """Returns the envs that `set_models` has been given, after checking them against the fields."""
    envs = selected(ids, positions)
    for name, values in fields.items():
        if len(values) != len(envs):
            raise errors.Error(
                f"{name} has values for {len(values)} envs, but {len(envs)} are to be changed. "
                "Give one value for each of envs=."
            )
    return envs

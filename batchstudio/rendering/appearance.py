"""How each env is to look: the fields of its model that are drawn, as overlays leave them."""

from collections.abc import Mapping, Sequence
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import batch_fields

from batchstudio.history.model.models import Models

_FLOOR_STEP, _FLOOR_LEVELS = 4e-4, 16

Appearance = dict[str, np.ndarray]


def of(models: Models, envs: Sequence[int], painted: Sequence[Mapping[str, Any]]) -> Appearance:
    """Returns `[envs, ...]` for the fields that are drawn: each env's own, under its overlays'."""
    nominal = models.nominal
    own = models.fields.keys() & batch_fields.SUPPORTED_MODEL_FIELDS
    names = own.union(*painted, ["geom_matid"] * ("geom_rgba" in own))
    given = models.fields_of(envs)
    fields = {
        name: np.array(given.get(name, [model_value] * len(envs)), model_value.dtype)
        for name, model_value in ((name, getattr(nominal, name)) for name in names)
    }
    for slot, paint in enumerate(painted):
        for name, value in paint.items():
            fields[name][slot] = value
    if "geom_rgba" in own:
        # Studio draws a geom's material in place of its colour.
        fields["geom_matid"][(fields["geom_rgba"] != nominal.geom_rgba).any(axis=-1)] = -1
    return fields


def stagger_floors(model: Any, fields: Appearance, count: int, active: int) -> None:
    """Sinks the other envs' bounded planes a little, since they overlap and would flicker."""
    bounded = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (model.geom_size[:, 0] > 0)
    if bounded.any() and count > 1:
        places = fields.setdefault("geom_pos", np.tile(model.geom_pos, (count, 1, 1)))
        slots = np.arange(count)
        depths = (slots != active) * (1 + slots % _FLOOR_LEVELS) * _FLOOR_STEP * model.stat.extent
        places[:, bounded, 2] -= depths[:, None]

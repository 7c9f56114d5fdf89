"""The appearance of each env: the model fields that are drawn, with the overlays' changes."""

from collections.abc import Mapping, Sequence

import mujoco
import numpy as np
from mujoco.studio import batch_fields

from batchstudio.history.model.models import Models

_FLOOR_STEP, _FLOOR_LEVELS = 4e-4, 16

Appearance = dict[str, np.ndarray]


def of(
    models: Models, envs: Sequence[int], step: int, painted: Sequence[Mapping[str, np.ndarray]]
) -> Appearance:
    """Returns the model fields to draw, each as `[envs, ...]`.

    Args:
        models: The envs' models, with their randomised values.
        envs: The envs to draw.
        step: The step at which they are drawn.
        painted: For each env, the fields that its overlays changed. These replace the env's own.
    """
    nominal = models.nominal
    randomised = models.fields.keys() & batch_fields.SUPPORTED_MODEL_FIELDS
    names = randomised.union(*painted)
    if "geom_rgba" in randomised:
        names.add("geom_matid")
    given = models.fields_of(envs, step)
    fields = {}
    for name in names:
        default = getattr(nominal, name)
        fields[name] = np.array(given.get(name, [default] * len(envs)), default.dtype)
    for slot, paint in enumerate(painted):
        for name, value in paint.items():
            fields[name][slot] = value
    if "geom_rgba" in randomised:
        # Studio draws a geom's material in place of its colour.
        fields["geom_matid"][(fields["geom_rgba"] != nominal.geom_rgba).any(axis=-1)] = -1
    return fields


def stagger_floors(model: mujoco.MjModel, fields: Appearance, count: int, active: int) -> None:
    """Lowers the finite planes of all envs but `active` a little, so overlaps do not flicker."""
    bounded = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (model.geom_size[:, 0] > 0)
    if bounded.any() and count > 1:
        positions = fields.setdefault("geom_pos", np.tile(model.geom_pos, (count, 1, 1)))
        slots = np.arange(count)
        levels = np.where(slots == active, 0, 1 + slots % _FLOOR_LEVELS)
        depths = levels * _FLOOR_STEP * model.stat.extent
        positions[:, bounded, 2] -= depths[:, None]

"""The appearance of each env: the model fields that are drawn, with the overlays' changes."""

import copy
from collections.abc import Mapping, Sequence

import mujoco
import numpy as np
from mujoco.studio import batch_fields

from batchstudio.history.frame import Frame
from batchstudio.history.model.models import HIDDEN_GROUP, Models
from batchstudio.overlays.canvas import Canvas

_FLOOR_STEP, _FLOOR_LEVELS = 4e-4, 16
_MAX_SUNLIGHT, _DIMMED_SUNLIGHT = 1.2, 0.3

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
    for name, values in models.unused_slots(fields).items():
        if name in batch_fields.SUPPORTED_MODEL_FIELDS:
            fields[name] = values.astype(getattr(nominal, name).dtype)
    return fields


class DressedModel:
    """A copy of the nominal model, which takes on the appearance of one frame after another."""

    def __init__(self, models: Models) -> None:
        self.model = copy.copy(models.nominal)
        self._changed: set[str] = set()

    def dress(self, frame: Frame, canvas: Canvas) -> None:
        fields = of(frame.origin.models, [frame.env], frame.step, [canvas.changed_fields])
        for name in self._changed | fields.keys():
            own = fields[name][0] if name in fields else getattr(frame.model, name)
            getattr(self.model, name)[:] = own
        self._changed = set(fields)


def stagger_floors(model: mujoco.MjModel, fields: Appearance, count: int, active: int) -> None:
    """Lowers the finite planes of all envs but `active` a little, so overlaps do not flicker."""
    bounded = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (model.geom_size[:, 0] > 0)
    if bounded.any() and count > 1:
        positions = fields.setdefault("geom_pos", np.tile(model.geom_pos, (count, 1, 1)))
        slots = np.arange(count)
        levels = np.where(slots == active, 0, 1 + slots % _FLOOR_LEVELS)
        depths = levels * _FLOOR_STEP * model.stat.extent
        positions[:, bounded, 2] -= depths[:, None]


def share_terrain(
    model: mujoco.MjModel,
    fields: Appearance,
    scenery: np.ndarray,
    hidden: Sequence[bool],
    active: int,
) -> None:
    """Leaves the `scenery` geoms to the env `active`, and leaves out the `hidden` envs."""
    count = len(hidden)
    groups = fields.setdefault("geom_group", np.tile(model.geom_group, (count, 1)))
    left_out = (scenery & (np.arange(count) != active)[:, None]) | np.array(hidden)[:, None]
    groups[left_out] = HIDDEN_GROUP
    if model.nlight:
        # Each env would add its own lights to the one scene.
        lights = fields.setdefault("light_active", np.tile(model.light_active, (count, 1)))
        lights[np.arange(count) != active] = False


def limit_exposure(scene: mujoco.MjvScene) -> None:
    """Dims the model's lights if its suns would turn the ground white in the classic renderer."""
    lights = [light for light in scene.lights[: scene.nlight] if not light.headlight]
    suns = [light for light in lights if light.type == mujoco.mjtLightType.mjLIGHT_DIRECTIONAL]
    from_above = sum(float(sun.diffuse.mean()) * max(-float(sun.dir[2]), 0) for sun in suns)
    if from_above > _MAX_SUNLIGHT:
        for light in lights:
            light.diffuse[:] *= _DIMMED_SUNLIGHT / from_above
            light.specular[:] *= _DIMMED_SUNLIGHT / from_above

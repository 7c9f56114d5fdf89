"""The appearance of each env and of its floor: the model fields that are drawn, and shadows."""

import copy
from collections.abc import Mapping, Sequence

import mujoco
import numpy as np
from mujoco.studio import batch_fields

from batchstudio.history.base_history import Frame
from batchstudio.history.model import anatomy
from batchstudio.history.model.models import HIDDEN_GROUP, Models
from batchstudio.overlays.canvas import Canvas
from batchstudio.rendering import footprint, geoms

_FLOOR_STEP, _FLOOR_LEVELS = 4e-4, 16
_MAX_SUNLIGHT, _DIMMED_SUNLIGHT = 1.2, 0.3

Appearance = dict[str, np.ndarray]

_MAX_FLOOR_BRIGHTNESS = 0.75
_MAX_CASTERS = 32
_SHADOW_RGBA = (0.0, 0.0, 0.0, 0.22)
# How far a shadow lies above the floor, in sizes of a body, so that the two do not flicker.
_SHADOW_LIFT = 0.02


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


class AppearanceModel:
    """A copy of the nominal model, which takes on the appearance of one frame after another."""

    def __init__(self, models: Models) -> None:
        self.model = copy.copy(models.nominal)
        self._changed: set[str] = set()

    def apply(self, frame: Frame, canvas: Canvas) -> None:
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


def dim_floors(model: mujoco.MjModel) -> None:
    """Darkens the planes that a headlight would turn white, and takes away their glare."""
    is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
    has_own_colour = anatomy.has_own_colour(model)
    for geom in np.flatnonzero(is_plane):
        material = model.geom_matid[geom]
        if material in model.geom_matid[~is_plane & (model.geom_matid >= 0)]:
            continue
        rgba = model.geom_rgba[geom] if has_own_colour[geom] else model.mat_rgba[material]
        brightness = rgba[:3].mean() * _texture_brightness(model, material)
        if brightness > _MAX_FLOOR_BRIGHTNESS:
            rgba[:3] *= _MAX_FLOOR_BRIGHTNESS / brightness
            if material >= 0:
                model.mat_specular[material] = 0


def has_sun(model: mujoco.MjModel) -> bool:
    """Returns whether the model has a light that casts shadows over a whole grid of envs."""
    is_sun = model.light_type == mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
    return bool((is_sun & model.light_active & model.light_castshadow).any())


def caster_poses(nominal: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """Returns the position and the rotation matrix of each geom with a shadow, as `[n, 12]`."""
    casters = _casters(nominal)
    return np.concatenate([data.geom_xpos[casters], data.geom_xmat[casters]], axis=1)


def shadows(model: mujoco.MjModel, poses: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Returns geom records of the shadows that a sun straight overhead would cast, env by env.

    Each is the outline from above of the ellipsoid that fits in a geom's bounding box.

    Args:
        model: The nominal model.
        poses: Each env's `caster_poses`, as `[envs, n, 12]`.
        shifts: How far each env's shadows are to be moved, as `[envs, 3]`.
    """
    boxes, floor = model.geom_aabb[_casters(model)], _floor_height(model)
    rotations = poses[..., 3:].reshape(*poses.shape[:2], 3, 3)
    centres = poses[..., :3] + np.einsum("egij,gj->egi", rotations, boxes[:, :3])
    is_cast = centres[..., 2] >= floor
    centres[..., 2] = floor + _SHADOW_LIFT * anatomy.body_size(model)
    # The outline's axes are the eigenvectors of the matrix [[xx, xy], [xy, yy]].
    x, y = (rotations[..., row, :] * boxes[:, 3:] for row in (0, 1))
    xx, xy, yy = ((a * b).sum(axis=-1)[is_cast] for a, b in ((x, x), (x, y), (y, y)))
    mean, half_difference = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    radii = np.sqrt(np.abs([mean + half_difference, mean - half_difference])).T
    angles = np.arctan2(2 * xy, xx - yy) / 2
    return geoms.ellipses((centres + shifts[:, None])[is_cast], radii, angles, _SHADOW_RGBA)


@anatomy.per_model
def _floor_height(model: mujoco.MjModel) -> float:
    """Returns the height of the highest level plane, or infinity if there is none."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    is_floor = footprint.level_planes(model, data)
    return max(data.geom_xpos[is_floor & anatomy.visible(model), 2].tolist(), default=np.inf)


@anatomy.per_model
def _casters(model: mujoco.MjModel) -> np.ndarray:
    """Returns the largest visible geom of each body that can move, for the largest bodies."""
    moving = np.flatnonzero(anatomy.shown(model) & (model.body_treeid[model.geom_bodyid] >= 0))
    by_size = moving[np.argsort(-model.geom_rbound[moving], kind="stable")]
    _, firsts = np.unique(model.geom_bodyid[by_size], return_index=True)
    return by_size[np.sort(firsts)][:_MAX_CASTERS]


def _texture_brightness(model: mujoco.MjModel, material: int) -> float:
    role = mujoco.mjtTextureRole.mjTEXROLE_RGB
    texture = model.mat_texid[material, role] if material >= 0 else -1
    if texture < 0:
        return 1.0
    shape = model.tex_height[texture] * model.tex_width[texture], model.tex_nchannel[texture]
    pixels = model.tex_data[model.tex_adr[texture] :][: np.prod(shape)].reshape(shape)
    return float(pixels[:, :3].mean()) / 255

"""The `tendons` overlay: each tendon as a tube that gets thicker and redder with its effort."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from batchstudio.history.frame import Frame
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import Canvas

SLACK, TAUT = np.array([0.05, 0.1, 0.5, 1.0]), np.array([1.0, 0.05, 0.05, 1.0])
PLAIN = (SLACK + TAUT) / 2 + np.array([0.0, 0.0, 0.25, 0.0])
_THINNEST, _THICKEST = 0.5, 2.0
_PULLEY = -2  # In `wrap_obj`, where a site is -1 and a geom is its id.


def draw(frame: Frame, canvas: Canvas) -> None:
    model, data, settings = frame.model, frame.data, canvas.settings
    if not model.ntendon:
        return
    # The renderer's own tendons are thicker, and would cover ours.
    canvas.model_field("tendon_width")[:] = 1e-6
    for tendon in range(model.ntendon):
        effort = _effort(model, data, tendon)
        width, rgba = 1.0, PLAIN
        if effort is not None:
            width = _THINNEST + (_THICKEST - _THINNEST) * effort
            rgba = SLACK + (TAUT - SLACK) * effort
        for path in _paths(model, data, tendon, settings.tendon_arc_points):
            canvas.path(path, width * settings.tendon_radius, rgba)


def _effort(model: mujoco.MjModel, data: mujoco.MjData, tendon: int) -> float | None:
    """Returns a tendon's effort, from 0 to 1, or None if it has no muscle and no range.

    The effort is its muscles' highest activation, or else its length as a fraction of its range.
    """
    if muscles := _muscles(model).get(tendon):
        effort = max(getattr(data, field)[address] for field, address in muscles)
    elif model.tendon_limited[tendon]:
        low, high = model.tendon_range[tendon]
        effort = (data.ten_length[tendon] - low) / (high - low)
    else:
        return None
    return min(max(float(effort), 0.0), 1.0)


@anatomy.per_model
def _muscles(model: mujoco.MjModel) -> dict[int, list[tuple[str, int]]]:
    """Returns, for each tendon, the `MjData` field and index of its muscles' activations."""
    muscle = model.actuator_dyntype == mujoco.mjtDyn.mjDYN_MUSCLE
    muscle |= model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE
    found: dict[int, list[tuple[str, int]]] = {}
    for each in np.flatnonzero(muscle & (model.actuator_trntype == mujoco.mjtTrn.mjTRN_TENDON)):
        last = model.actuator_actadr[each] + model.actuator_actnum[each] - 1
        place = ("act", last) if last >= 0 else ("ctrl", model.actuator_ctrladr[each])
        found.setdefault(int(model.actuator_trnid[each, 0]), []).append(place)
    return found


def _paths(
    model: mujoco.MjModel, data: mujoco.MjData, tendon: int, arc_points: int
) -> Sequence[ArrayLike]:
    """Returns the points of each of a tendon's branches."""
    first = model.tendon_adr[tendon]
    if model.wrap_type[first] == mujoco.mjtWrap.mjWRAP_JOINT:
        joints = model.wrap_objid[first : first + model.tendon_num[tendon]]
        return [data.xanchor[joints if len(joints) > 1 else joints.repeat(2)]]
    span = slice(data.ten_wrapadr[tendon], data.ten_wrapadr[tendon] + data.ten_wrapnum[tendon])
    points = data.wrap_xpos.reshape(-1, 3)[span]
    objects = data.wrap_obj.ravel()[span].tolist()
    paths: list[list[np.ndarray]] = [[]]
    for index, wrapped in enumerate(objects):
        if wrapped == _PULLEY:
            paths.append([])
            continue
        if wrapped >= 0 and wrapped == objects[index - 1]:
            last_three = points[index - 2 : index + 1]
            paths[-1] += list(_arc(model, data, wrapped, last_three, arc_points))
        paths[-1].append(points[index])
    return [path for path in paths if len(path) > 1]


def _arc(
    model: mujoco.MjModel, data: mujoco.MjData, geom: int, points: np.ndarray, arc_points: int
) -> np.ndarray:
    """Returns `arc_points` points on a geom's surface, between the last two of three path points.

    The arc continues in the direction in which the path arrives, since a tendon may wrap more than
    half way around the geom.
    """
    centre, axis = data.geom_xpos[geom], data.geom_xmat[geom, 2::3]
    local = points - centre
    # The path is a helix on a cylinder, and a plane arc on a sphere.
    is_cylinder = model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_CYLINDER
    heights = local @ axis if is_cylinder else np.zeros(len(local))
    before, enters, leaves = local - heights[:, None] * axis
    radius_squared = enters @ enters
    tangent = enters - before
    tangent -= enters * (tangent @ enters) / radius_squared
    if math.dist(enters, leaves) < 1e-9 or tangent @ tangent < 1e-18:
        return np.zeros((0, 3))
    tangent *= math.sqrt(radius_squared / (tangent @ tangent))
    fractions = np.arange(1, arc_points + 1)[:, None] / (arc_points + 1)
    angles = fractions * (math.atan2(leaves @ tangent, leaves @ enters) % math.tau)
    rise = heights[1] + fractions * (heights[2] - heights[1])
    return centre + np.cos(angles) * enters + np.sin(angles) * tangent + rise * axis

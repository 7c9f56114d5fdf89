"""The `tendons` overlay: each tendon as a tube that swells and reddens as it works."""

import math
from typing import Any

import mujoco
import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import Canvas

SLACK, TAUT = np.array([0.05, 0.1, 0.5, 1.0]), np.array([1.0, 0.05, 0.05, 1.0])
PLAIN = (SLACK + TAUT) / 2 + np.array([0.0, 0.0, 0.25, 0.0])
_THINNEST, _THICKEST = 0.5, 2.0
_PULLEY = -2


def draw(frame: Frame, canvas: Canvas) -> None:
    model, data, settings = frame.model, frame.data, canvas._settings
    if not model.ntendon:
        return
    # The renderer's own tendons are thicker, and would cover ours.
    canvas._look("tendon_width")[:] = 1e-6
    for tendon in range(model.ntendon):
        effort = _effort(model, data, tendon)
        width, rgba = 1.0, PLAIN
        if effort is not None:
            width = _THINNEST + (_THICKEST - _THINNEST) * effort
            rgba = SLACK + (TAUT - SLACK) * effort
        for path in _paths(model, data, tendon, settings.tendon_arc_points):
            canvas.path(path, width * settings.tendon_radius, rgba)


def _effort(model: Any, data: Any, tendon: int) -> float | None:
    """Returns a muscle's activation or a length within its range, from 0 to 1, if it has either."""
    if muscles := _muscles(model).get(tendon):
        effort = max(getattr(data, field)[address] for field, address in muscles)
    elif model.tendon_limited[tendon]:
        low, high = model.tendon_range[tendon]
        effort = (data.ten_length[tendon] - low) / (high - low)
    else:
        return None
    return min(max(float(effort), 0.0), 1.0)


@anatomy.per_model
def _muscles(model: Any) -> dict[int, list[tuple[str, int]]]:
    """Returns where in `MjData` the activations of each tendon's muscles are."""
    muscle = model.actuator_dyntype == mujoco.mjtDyn.mjDYN_MUSCLE
    muscle |= model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE
    found: dict[int, list[tuple[str, int]]] = {}
    for each in np.flatnonzero(muscle & (model.actuator_trntype == mujoco.mjtTrn.mjTRN_TENDON)):
        last = model.actuator_actadr[each] + model.actuator_actnum[each] - 1
        place = ("act", last) if last >= 0 else ("ctrl", model.actuator_ctrladr[each])
        found.setdefault(int(model.actuator_trnid[each, 0]), []).append(place)
    return found


def _paths(model: Any, data: Any, tendon: int, between: int) -> list[Any]:
    """Returns the points of each of a tendon's branches."""
    first = model.tendon_adr[tendon]
    if model.wrap_type[first] == mujoco.mjtWrap.mjWRAP_JOINT:
        joints = model.wrap_objid[first : first + model.tendon_num[tendon]]
        return [data.xanchor[joints if len(joints) > 1 else joints.repeat(2)]]
    span = slice(data.ten_wrapadr[tendon], data.ten_wrapadr[tendon] + data.ten_wrapnum[tendon])
    points, things = data.wrap_xpos.reshape(-1, 3)[span], data.wrap_obj.ravel()[span].tolist()
    paths: list[list[np.ndarray]] = [[]]
    for index, thing in enumerate(things):
        if thing == _PULLEY:
            paths.append([])
            continue
        if thing >= 0 and thing == things[index - 1]:
            paths[-1] += list(_arc(model, data, thing, points[index - 2 : index + 1], between))
        paths[-1].append(points[index])
    return [path for path in paths if len(path) > 1]


def _arc(model: Any, data: Any, geom: int, points: np.ndarray, between: int) -> np.ndarray:
    """Returns points on a geom's surface, between the last two of three points of a path.

    It turns the way in which the path arrives, since a wrap may go more than half way round.
    """
    centre, axis = data.geom_xpos[geom], data.geom_xmat[geom, 2::3]
    local = points - centre
    heights = local @ axis * (model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_CYLINDER)
    before, enters, leaves = local - heights[:, None] * axis
    squared = enters @ enters
    onward = enters - before
    onward -= enters * (onward @ enters) / squared
    if math.dist(enters, leaves) < 1e-9 or onward @ onward < 1e-18:
        return np.zeros((0, 3))
    onward *= math.sqrt(squared / (onward @ onward))
    shares = np.arange(1, between + 1)[:, None] / (between + 1)
    angles = shares * (math.atan2(leaves @ onward, leaves @ enters) % math.tau)
    rise = heights[1] + shares * (heights[2] - heights[1])
    return centre + np.cos(angles) * enters + np.sin(angles) * onward + rise * axis

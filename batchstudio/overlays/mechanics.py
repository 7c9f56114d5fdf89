"""The `joints` and `tendons` overlays: the mechanism that moves a model's bodies."""

import colorsys
import math
from collections.abc import Sequence

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from batchstudio.history.base_history import Frame
from batchstudio.history.model import anatomy
from batchstudio.overlays.canvas import Canvas

_AT_LIMIT = (1.0, 0.05, 0.05, 1.0)
_JOINT = mujoco.mjtJoint
# The fraction of its range within which a joint counts as at its limit.
_LIMIT_TOLERANCE = 0.01
_ARC_FRACTIONS = np.linspace(0, 1, 11)

_SLACK, _TAUT = np.array([0.05, 0.1, 0.5, 1.0]), np.array([1.0, 0.05, 0.05, 1.0])
_NO_EFFORT = (_SLACK + _TAUT) / 2 + np.array([0.0, 0.0, 0.25, 0.0])
_THINNEST, _THICKEST = 0.5, 2.0
_PULLEY = -2  # In `wrap_obj`, where a site is -1 and a geom is its id.


def joints(frame: Frame, canvas: Canvas) -> None:
    """Draws each joint's axis, its range, and its position within that range."""
    model, data = frame.model, frame.kinematics
    if (model.jnt_type == int(_JOINT.mjJNT_FREE)).all():
        canvas.note("This model has no hinge, slide or ball joint.")
    size = 0.6 * anatomy.body_size(model) * canvas.settings.joint_scale
    for kind, draw_all in (
        (_JOINT.mjJNT_HINGE, _hinges),
        (_JOINT.mjJNT_SLIDE, _slides),
        (_JOINT.mjJNT_BALL, _balls),
    ):
        if len(ids := np.flatnonzero(model.jnt_type == int(kind))):
            draw_all(model, data, canvas, ids, size)


def _hinges(
    model: mujoco.MjModel, data: mujoco.MjData, canvas: Canvas, joints: np.ndarray, size: float
) -> None:
    anchor, axis = data.xanchor[joints], data.xaxis[joints]
    offsets, rgba, width = _range(model, data, joints, np.pi)
    spoke = _in_world(model, data, joints, _spokes(model)[joints])
    # A later joint of the same body may have turned the spoke out of this joint's plane.
    spoke = _unit(spoke - axis * np.sum(spoke * axis, axis=1, keepdims=True))
    angles = offsets[:, :1] + np.minimum(np.diff(offsets), 2 * np.pi) * _ARC_FRACTIONS
    arc = anchor[:, None] + size * _circle_points(spoke, np.cross(axis, spoke), angles)
    canvas.arrow(anchor, anchor + 1.6 * size * axis, 0.07 * size * width, rgba)
    canvas.wire(arc[:, :-1], arc[:, 1:], 0.035 * size * width[:, None], rgba[:, None])
    canvas.sphere(anchor + size * spoke, 0.12 * size * width, rgba)


def _slides(
    model: mujoco.MjModel, data: mujoco.MjData, canvas: Canvas, joints: np.ndarray, size: float
) -> None:
    axis = data.xaxis[joints]
    # A slide's `xanchor` stays where it was at `qpos0`.
    address = model.jnt_qposadr[joints]
    anchor = data.xanchor[joints] + axis * (data.qpos[address] - model.qpos0[address])[:, None]
    offsets, rgba, width = _range(model, data, joints, 2 * size)
    canvas.arrow(anchor, anchor + 1.6 * size * axis, 0.07 * size * width, rgba)
    low, high = (anchor + offsets[:, end, None] * axis for end in (0, 1))
    canvas.tube(low, high, 0.035 * size * width, rgba)
    canvas.sphere(anchor, 0.12 * size * width, rgba)


def _balls(
    model: mujoco.MjModel, data: mujoco.MjData, canvas: Canvas, joints: np.ndarray, size: float
) -> None:
    """Draws each ball joint's limit as a cone around the body's direction at the rest pose."""
    for joint in joints.tolist():
        quat = _unit(data.qpos[model.jnt_qposadr[joint] :][:4])
        turn = np.zeros(9)
        mujoco.mju_quat2Mat(turn, quat)
        body = data.xmat[model.jnt_bodyid[joint]].reshape(3, 3)
        anchor = data.xanchor[joint]
        direction = body @ _spokes(model)[joint]
        rest = body @ turn.reshape(3, 3).T @ _spokes(model)[joint]
        limit = model.jnt_range[joint].max()
        angle = 2 * np.arccos(min(abs(quat[0]), 1.0))
        threshold = limit * (1 - _LIMIT_TOLERANCE) - model.jnt_margin[joint]
        at_limit = model.jnt_limited[joint] and angle >= threshold
        rgba, width = (_AT_LIMIT, 2.0) if at_limit else (_colours(model)[joint], 1.0)
        canvas.arrow(anchor, anchor + 1.6 * size * direction, 0.07 * size * width, rgba)
        half_angle = limit if model.jnt_limited[joint] else np.pi / 2
        side = _perpendicular(rest[None])
        circle = _circle_points(side, np.cross(rest, side), 2 * np.pi * _ARC_FRACTIONS[None])[0]
        rim = anchor + 1.3 * size * (np.cos(half_angle) * rest + np.sin(half_angle) * circle)
        canvas.wire(rim[:-1], rim[1:], 0.035 * size * width, rgba)
        canvas.wire(anchor, rim[:-1:2], 0.025 * size * width, rgba)


def _range(
    model: mujoco.MjModel, data: mujoco.MjData, joints: np.ndarray, free: float
) -> tuple[np.ndarray, ...]:
    """Returns the joints' `[n, 2]` ranges, `[n, 4]` colours and `[n]` line width factors.

    A range is relative to the joint's current position. It is `[-free, free]` for a joint with no
    limit. A joint at its limit is red and twice as wide.
    """
    limited, ends = model.jnt_limited[joints].astype(bool), model.jnt_range[joints]
    offsets = ends - data.qpos[model.jnt_qposadr[joints], None]
    near = model.jnt_margin[joints] + _LIMIT_TOLERANCE * (ends[:, 1] - ends[:, 0])
    at_limit = limited & ((offsets[:, 0] >= -near) | (offsets[:, 1] <= near))
    rgba = np.where(at_limit[:, None], _AT_LIMIT, _colours(model)[joints])
    return np.where(limited[:, None], offsets, [-free, free]), rgba, np.where(at_limit, 2.0, 1.0)


@anatomy.per_model
def _colours(model: mujoco.MjModel) -> np.ndarray:
    """Returns a colour for each joint, from green to violet.

    Red, yellow and magenta are left out, since they mean a limit, a contact and a wireframe.
    """
    hues = [0.27 + 0.48 * mujoco.mju_Halton(joint + 1, 3) for joint in range(model.njnt)]
    return np.array([(*colorsys.hsv_to_rgb(hue, 0.8, 1.0), 1.0) for hue in hues])


@anatomy.per_model
def _spokes(model: mujoco.MjModel) -> np.ndarray:
    """Returns a unit vector from each joint towards its body's centre of mass, in the body frame.

    For a hinge, it is perpendicular to the axis.
    """
    limb, axis = model.body_ipos[model.jnt_bodyid] - model.jnt_pos, model.jnt_axis
    hinge = (model.jnt_type == _JOINT.mjJNT_HINGE)[:, None]
    limb = limb - hinge * axis * np.sum(limb * axis, axis=1, keepdims=True)
    return np.where(
        np.abs(limb).max(axis=1, keepdims=True) > 1e-6, _unit(limb), _perpendicular(axis)
    )


def _in_world(
    model: mujoco.MjModel, data: mujoco.MjData, joints: np.ndarray, local: np.ndarray
) -> np.ndarray:
    return np.einsum("nij,nj->ni", data.xmat[model.jnt_bodyid[joints]].reshape(-1, 3, 3), local)


def _circle_points(first: np.ndarray, second: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return np.cos(angles)[..., None] * first[:, None] + np.sin(angles)[..., None] * second[:, None]


def _perpendicular(axes: np.ndarray) -> np.ndarray:
    return _unit(np.cross(axes, np.eye(3)[np.abs(axes).argmin(axis=1)]))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def tendons(frame: Frame, canvas: Canvas) -> None:
    """Draws each tendon as a tube that gets thicker and redder with its effort."""
    model, data, settings = frame.model, frame.data, canvas.settings
    if not model.ntendon:
        canvas.note("This model has no tendon.")
        return
    # The renderer's own tendons are thicker, and would cover ours.
    canvas.model_field("tendon_width")[:] = 1e-6
    for tendon in range(model.ntendon):
        effort = _effort(model, data, tendon)
        width, rgba = 1.0, _NO_EFFORT
        if effort is not None:
            width = _THINNEST + (_THICKEST - _THINNEST) * effort
            rgba = _SLACK + (_TAUT - _SLACK) * effort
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
            paths[-1] += list(_wrapped_arc(model, data, wrapped, last_three, arc_points))
        paths[-1].append(points[index])
    return [path for path in paths if len(path) > 1]


def _wrapped_arc(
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

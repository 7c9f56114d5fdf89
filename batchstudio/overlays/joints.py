"""The `joints` overlay: each joint's axis, its range, and where in that it stands."""

import colorsys
from typing import Any

import mujoco
import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import WIRE, Canvas

AT_LIMIT = (1.0, 0.05, 0.05, 1.0)
_JOINT = mujoco.mjtJoint
# The share of its range within which a joint counts as at its limit.
_NEAR = 0.01
_ALONG = np.linspace(0, 1, 11)


def draw(frame: Frame, canvas: Canvas) -> None:
    model, data = frame.model, frame.data
    size = 0.6 * model.stat.meansize * canvas._settings.joint_scale
    for kind, draw_all in (
        (_JOINT.mjJNT_HINGE, _hinges),
        (_JOINT.mjJNT_SLIDE, _slides),
        (_JOINT.mjJNT_BALL, _balls),
    ):
        if len(joints := np.flatnonzero(model.jnt_type == int(kind))):
            draw_all(model, data, canvas, joints, size)


def _hinges(model: Any, data: Any, canvas: Canvas, joints: np.ndarray, size: float) -> None:
    anchor, axis = data.xanchor[joints], data.xaxis[joints]
    offsets, rgba, bold = _range(model, data, joints, np.pi)
    spoke = _in_world(model, data, joints, _spokes(model)[joints])
    # A later joint of the same body has turned the spoke out of this one's plane.
    spoke = _unit(spoke - axis * np.sum(spoke * axis, axis=1, keepdims=True))
    angles = offsets[:, :1] + np.minimum(np.diff(offsets), 2 * np.pi) * _ALONG
    arc = anchor[:, None] + size * _round(spoke, np.cross(axis, spoke), angles)
    canvas.arrow(anchor, anchor + 1.6 * size * axis, 0.07 * size * bold, rgba)
    canvas._add(WIRE, arc[:, :-1], arc[:, 1:], 0.035 * size * bold[:, None], rgba[:, None])
    canvas.sphere(anchor + size * spoke, 0.12 * size * bold, rgba)


def _slides(model: Any, data: Any, canvas: Canvas, joints: np.ndarray, size: float) -> None:
    axis = data.xaxis[joints]
    # A slide's `xanchor` stays where it was at `qpos0`.
    address = model.jnt_qposadr[joints]
    anchor = data.xanchor[joints] + axis * (data.qpos[address] - model.qpos0[address])[:, None]
    offsets, rgba, bold = _range(model, data, joints, 2 * size)
    canvas.arrow(anchor, anchor + 1.6 * size * axis, 0.07 * size * bold, rgba)
    low, high = (anchor + offsets[:, end, None] * axis for end in (0, 1))
    canvas.tube(low, high, 0.035 * size * bold, rgba)
    canvas.sphere(anchor, 0.12 * size * bold, rgba)


def _balls(model: Any, data: Any, canvas: Canvas, joints: np.ndarray, size: float) -> None:
    """The cone is round where the body would point with the joint at rest."""
    for joint in joints.tolist():
        quat = _unit(data.qpos[model.jnt_qposadr[joint] :][:4])
        turn = np.zeros(9)
        mujoco.mju_quat2Mat(turn, quat)
        body, anchor = data.xmat[model.jnt_bodyid[joint]].reshape(3, 3), data.xanchor[joint]
        now = body @ _spokes(model)[joint]
        rest = body @ turn.reshape(3, 3).T @ _spokes(model)[joint]
        limit, bent = model.jnt_range[joint].max(), 2 * np.arccos(min(abs(quat[0]), 1.0))
        stuck = model.jnt_limited[joint] and bent >= limit * (1 - _NEAR) - model.jnt_margin[joint]
        rgba, bold = (AT_LIMIT, 2.0) if stuck else (_colours(model)[joint], 1.0)
        canvas.arrow(anchor, anchor + 1.6 * size * now, 0.07 * size * bold, rgba)
        half = limit if model.jnt_limited[joint] else np.pi / 2
        side = _across(rest[None])
        circle = _round(side, np.cross(rest, side), 2 * np.pi * _ALONG[None])[0]
        rim = anchor + 1.3 * size * (np.cos(half) * rest + np.sin(half) * circle)
        canvas._add(WIRE, rim[:-1], rim[1:], 0.035 * size * bold, rgba)
        canvas._add(WIRE, anchor, rim[:-1:2], 0.025 * size * bold, rgba)


def _range(model: Any, data: Any, joints: np.ndarray, free: float) -> tuple[np.ndarray, ...]:
    """Returns `[n, 2]` ends of the ranges as seen from the present values, colours and widths."""
    limited, ends = model.jnt_limited[joints].astype(bool), model.jnt_range[joints]
    offsets = ends - data.qpos[model.jnt_qposadr[joints], None]
    near = model.jnt_margin[joints] + _NEAR * (ends[:, 1] - ends[:, 0])
    stuck = limited & ((offsets[:, 0] >= -near) | (offsets[:, 1] <= near))
    rgba = np.where(stuck[:, None], AT_LIMIT, _colours(model)[joints])
    return np.where(limited[:, None], offsets, [-free, free]), rgba, 1.0 + stuck


@anatomy.per_model
def _colours(model: Any) -> np.ndarray:
    """Hues from green to violet, which leaves red, yellow and magenta their meanings."""
    hues = [0.27 + 0.48 * mujoco.mju_Halton(joint + 1, 3) for joint in range(model.njnt)]
    return np.array([(*colorsys.hsv_to_rgb(hue, 0.8, 1.0), 1.0) for hue in hues])


@anatomy.per_model
def _spokes(model: Any) -> np.ndarray:
    """Returns the way from each joint into its limb, in the body's frame. A hinge's is radial."""
    limb, axis = model.body_ipos[model.jnt_bodyid] - model.jnt_pos, model.jnt_axis
    hinge = (model.jnt_type == _JOINT.mjJNT_HINGE)[:, None]
    limb = limb - hinge * axis * np.sum(limb * axis, axis=1, keepdims=True)
    return np.where(np.abs(limb).max(axis=1, keepdims=True) > 1e-6, _unit(limb), _across(axis))


def _in_world(model: Any, data: Any, joints: np.ndarray, local: np.ndarray) -> np.ndarray:
    return np.einsum("nij,nj->ni", data.xmat[model.jnt_bodyid[joints]].reshape(-1, 3, 3), local)


def _round(first: np.ndarray, second: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return np.cos(angles)[..., None] * first[:, None] + np.sin(angles)[..., None] * second[:, None]


def _across(axes: np.ndarray) -> np.ndarray:
    return _unit(np.cross(axes, np.eye(3)[np.abs(axes).argmin(axis=1)]))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)

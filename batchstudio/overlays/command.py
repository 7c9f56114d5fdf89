"""The `command` overlay: the velocity that was asked for, beside the one that was achieved."""

import math

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from batchstudio.history.frame import Frame
from batchstudio.overlays import subject
from batchstudio.overlays.canvas import Canvas

SHAPES = ((2,), (3,))
COMMANDED = (0.1, 0.85, 0.2, 1.0)
ACHIEVED = (0.15, 0.45, 1.0, 1.0)

# An arrow is the way, and an arc the turn, that the velocity would give in this time.
_SECONDS = 0.6
_ARC_SEGMENT = math.radians(12)


def draw(frame: Frame, canvas: Canvas) -> None:
    """Draws a `command` channel of (vx, vy, yaw rate) or (vx, vy), in the torso's heading."""
    command = frame.channels.get("command", np.zeros(0))
    if command.shape not in SHAPES or not np.isfinite(command).all():
        return
    model, data = frame.model, frame.data
    torso = subject.torso(model)
    heading = math.atan2(data.xmat[torso, 3], data.xmat[torso, 0])
    cos, sin = math.cos(heading), math.sin(heading)
    vx, vy, *yaw_rate = command.tolist()
    asked = [cos * vx - sin * vy, sin * vx + cos * vy, 0.0]

    twist = np.zeros(6)
    mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_XBODY, torso, twist, 0)
    size = model.stat.meansize
    crown = subject.crown(model, data)
    for lift, velocity, turn, rgba in (
        (1.25, asked, sum(yaw_rate), COMMANDED),
        (0.85, [twist[3], twist[4], 0.0], twist[2] if yaw_rate else 0.0, ACHIEVED),
    ):
        origin = crown + np.array([0.0, 0.0, lift * size])
        canvas.arrow(origin, origin + _SECONDS * np.array(velocity), 0.11 * size, rgba)
        _arc(canvas, origin, heading, _SECONDS * turn, size, rgba)


def _arc(
    canvas: Canvas, centre: np.ndarray, heading: float, turn: float, size: float, rgba: ArrayLike
) -> None:
    """Draws a level arc from straight ahead through `turn` radians, with a bead on its end."""
    if abs(turn) < 0.02:
        return
    turn = min(max(turn, -math.pi), math.pi)
    count = math.ceil(abs(turn) / _ARC_SEGMENT)
    angles = [heading + turn * index / count for index in range(count + 1)]
    points = centre + 2.2 * size * np.array([[math.cos(a), math.sin(a), 0.0] for a in angles])
    canvas.path(points, 0.06 * size, rgba)
    canvas.sphere(points[-1], 0.13 * size, rgba)

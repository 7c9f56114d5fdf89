"""The `command` overlay: the velocity that was asked for, beside the one that was achieved."""

import itertools
import math

import mujoco
import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.overlays import subject
from batchstudio.overlays.canvas import ARROW, SPHERE, TUBE, Canvas

Numbers = tuple[float, ...]

SHAPES = ((2,), (3,))
COMMANDED = (0.1, 0.85, 0.2, 1.0)
ACHIEVED = (0.15, 0.45, 1.0, 1.0)

# An arrow shows the distance, and an arc the angle, that the velocity covers in this time.
_SECONDS = 0.6
_ARC_SEGMENT = math.radians(12)
_BODY_FRAME = int(mujoco.mjtObj.mjOBJ_XBODY)


def draw(frame: Frame, canvas: Canvas) -> None:
    """Draws a `command` channel of (vx, vy, yaw rate) or (vx, vy), in the torso's heading."""
    command = frame.channels.get("command")
    if command is None or command.shape not in SHAPES or not math.isfinite(sum(command.tolist())):
        return
    model, data = frame.model, frame.data
    torso = subject.torso(model)
    forward_x, forward_y = data.xmat[torso, ::3].tolist()[:2]  # The matrix's first column.
    heading = math.atan2(forward_y, forward_x)
    cos, sin = math.cos(heading), math.sin(heading)
    vx, vy, *yaw_rate = command.tolist()
    commanded = cos * vx - sin * vy, sin * vx + cos * vy

    twist = np.zeros(6)
    mujoco.mj_objectVelocity(model, data, _BODY_FRAME, torso, twist, 0)
    size = model.stat.meansize
    x, y, top = subject.label_point(model, data)
    _, _, actual_yaw_rate, actual_vx, actual_vy, _ = twist.tolist()
    # This runs for every env in every frame, so it uses Python floats and calls the canvas once.
    shapes: list[Numbers] = []
    for lift, (dx, dy), turn, rgba in (
        (1.25, commanded, yaw_rate[0] if yaw_rate else 0.0, COMMANDED),
        (0.85, (actual_vx, actual_vy), actual_yaw_rate if yaw_rate else 0.0, ACHIEVED),
    ):
        z = top + lift * size
        shapes.append((ARROW, x, y, z, x + _SECONDS * dx, y + _SECONDS * dy, z, 0.11 * size, *rgba))
        shapes += _arc((x, y, z), heading, _SECONDS * turn, size, rgba)
    canvas.add_flat_shapes(shapes)


def _arc(centre: Numbers, heading: float, turn: float, size: float, rgba: Numbers) -> list[Numbers]:
    """Returns a horizontal arc from `heading` through `turn` radians, with a sphere on its end."""
    if abs(turn) < 0.02:
        return []
    x, y, z = centre
    turn = min(max(turn, -math.pi), math.pi)
    radius = 2.2 * size
    count = math.ceil(abs(turn) / _ARC_SEGMENT)
    angles = [heading + turn * index / count for index in range(count + 1)]
    points = [(x + radius * math.cos(angle), y + radius * math.sin(angle), z) for angle in angles]
    tubes = [(TUBE, *start, *end, 0.06 * size, *rgba) for start, end in itertools.pairwise(points)]
    return [*tubes, (SPHERE, *points[-1], *points[-1], 0.13 * size, *rgba)]

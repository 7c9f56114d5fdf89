"""The `command` overlay: the velocity, the goal or the pose that the task has asked for."""

import itertools
import math
from collections.abc import Mapping

import mujoco
import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.history.schema import channels
from batchstudio.overlays import anatomy, marker, past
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
    _draw_velocity(frame, canvas)
    goal, qpos = (frame.channels.get(n) for n in (channels.COMMAND_GOAL, channels.COMMAND_QPOS))
    if goal is not None and marker.can_draw(goal.shape):
        marker.draw_at(frame, canvas, goal, COMMANDED)
    if qpos is not None and qpos.shape == frame.channels["qpos"].shape:
        past.draw_pose(frame, canvas, frame.channels | {"qpos": qpos}, COMMANDED[:3])


def is_offered(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Returns whether a history with these channels has a command to draw."""
    has_goal = channels.COMMAND_GOAL in shapes or channels.COMMAND_QPOS in shapes
    return has_goal or shapes.get("command") in SHAPES


def _draw_velocity(frame: Frame, canvas: Canvas) -> None:
    """Draws `command`, as (vx, vy, yaw rate) or (vx, vy), and the velocity that was achieved."""
    command = frame.channels.get("command")
    if command is None or command.shape not in SHAPES or not math.isfinite(sum(command.tolist())):
        return
    model, data = frame.model, frame.data
    torso = anatomy.torso(model)
    forward_x, forward_y = data.xmat[torso, ::3].tolist()[:2]  # The matrix's first column.
    heading = math.atan2(forward_y, forward_x)
    cos, sin = math.cos(heading), math.sin(heading)
    vx, vy, *yaw_rate = command.tolist()
    commanded = cos * vx - sin * vy, sin * vx + cos * vy

    twist = np.zeros(6)
    mujoco.mj_objectVelocity(model, data, _BODY_FRAME, torso, twist, 0)
    size = anatomy.body_size(model)
    x, y, top = anatomy.label_point(model, data)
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

"""The `command` overlay: the velocity that was asked for, beside the one that was achieved."""

import itertools
import math

import mujoco
import numpy as np

from batchstudio.history.frame import Frame
from batchstudio.overlays import subject
from batchstudio.overlays.canvas import ARROW, SPHERE, TUBE, Canvas

Row = tuple[float, ...]

SHAPES = ((2,), (3,))
COMMANDED = (0.1, 0.85, 0.2, 1.0)
ACHIEVED = (0.15, 0.45, 1.0, 1.0)

# An arrow is the way, and an arc the turn, that the velocity would give in this time.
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
    turned = data.xmat[torso].tolist()
    heading = math.atan2(turned[3], turned[0])
    cos, sin = math.cos(heading), math.sin(heading)
    vx, vy, *yaw_rate = command.tolist()
    asked = cos * vx - sin * vy, sin * vx + cos * vy

    twist = np.zeros(6)
    mujoco.mj_objectVelocity(model, data, _BODY_FRAME, torso, twist, 0)
    size = model.stat.meansize
    x, y, top = subject.crown(model, data)
    *_, turning, across, along, _ = twist.tolist()
    # Plain numbers and one call of the canvas, since this is drawn for every env in every frame.
    rows: list[Row] = []
    for lift, (dx, dy), turn, rgba in (
        (1.25, asked, sum(yaw_rate), COMMANDED),
        (0.85, (across, along), turning if yaw_rate else 0.0, ACHIEVED),
    ):
        z = top + lift * size
        rows.append((ARROW, x, y, z, x + _SECONDS * dx, y + _SECONDS * dy, z, 0.11 * size, *rgba))
        rows += _arc((x, y, z), heading, _SECONDS * turn, size, rgba)
    canvas._add_plain(rows)


def _arc(centre: Row, heading: float, turn: float, size: float, rgba: Row) -> list[Row]:
    """Returns a level arc from straight ahead through `turn` radians, with a bead on its end."""
    if abs(turn) < 0.02:
        return []
    (x, y, z), turn, reach = centre, min(max(turn, -math.pi), math.pi), 2.2 * size
    count = math.ceil(abs(turn) / _ARC_SEGMENT)
    angles = [heading + turn * index / count for index in range(count + 1)]
    points = [(x + reach * math.cos(angle), y + reach * math.sin(angle), z) for angle in angles]
    tubes = [(TUBE, *start, *end, 0.06 * size, *rgba) for start, end in itertools.pairwise(points)]
    return [*tubes, (SPHERE, *points[-1], *points[-1], 0.13 * size, *rgba)]

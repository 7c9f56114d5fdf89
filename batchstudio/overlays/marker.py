"""The `marker` overlay: positions or poses in the world, from a channel."""

from collections.abc import Sequence

import mujoco
import numpy as np

from batchstudio.base import validation
from batchstudio.history.frame import Frame
from batchstudio.history.history import History
from batchstudio.history.schema import state
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import Canvas

MARKER = (1.0, 0.55, 0.1, 1.0)
_AXES = np.array([(0.9, 0.15, 0.15, 1), (0.15, 0.8, 0.15, 1), (0.2, 0.35, 1, 1)])
# More than this many are a cloud of points, such as a height scan, and are drawn smaller.
_MAX_LARGE_MARKERS, _MAX_MARKERS = 16, 4096


def draw(frame: Frame, canvas: Canvas) -> None:
    name = canvas.settings.marker_channel
    if not name:
        canvas.note("Choose the channel of points under Overlays.")
        return
    validation.names_among("channel with a position:", [name], position_channels(frame.history))
    draw_at(frame, canvas, frame.channels[name], MARKER)


def can_draw(shape: tuple[int, ...]) -> bool:
    """Returns whether a shape is that of a position, of one with a quaternion, or of several."""
    return shape[-1:] in ((3,), (7,)) and 0 < int(np.prod(shape[:-1])) <= _MAX_MARKERS


def position_channels(history: History) -> list[str]:
    built_in = {*state.PARTS, "action", "command"} - {"mocap_pos"}
    shapes = history.channels
    names = [name for name in shapes if can_draw(shapes[name]) and name not in built_in]
    # Three bytes are a pixel's colour.
    return [name for name in names if history.store.layout.record[name].base != np.uint8]


def draw_at(frame: Frame, canvas: Canvas, values: np.ndarray, rgba: Sequence[float]) -> None:
    """Draws a sphere at each position, and three axes where a quaternion (w, x, y, z) follows."""
    size = anatomy.body_size(frame.nominal_model)
    poses = values.reshape(-1, values.shape[-1]).astype(float)
    poses = poses[np.isfinite(poses).all(axis=1)]
    if values.size > _MAX_LARGE_MARKERS * values.shape[-1]:
        size /= 2.5
    canvas.sphere(poses[:, :3], 0.3 * size, rgba)
    for pose in poses if values.shape[-1] == 7 else ():
        quaternion, matrix = pose[3:].copy(), np.zeros(9)
        mujoco.mju_normalize4(quaternion)
        mujoco.mju_quat2Mat(matrix, quaternion)
        canvas.arrow(pose[:3], pose[:3] + 1.5 * size * matrix.reshape(3, 3).T, 0.07 * size, _AXES)

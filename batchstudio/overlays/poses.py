"""The overlays that show where a body was or should be: `trail`, `marker` and `command`."""

import collections
import dataclasses
import math
import threading
import weakref
from collections.abc import Mapping, Sequence

import mujoco
import numpy as np

from batchstudio.base import validation
from batchstudio.history.base_history import BaseHistory, Frame
from batchstudio.history.model import anatomy
from batchstudio.history.schema import channels, labels, state
from batchstudio.history.store import Store
from batchstudio.overlays.canvas import ARROW, SPHERE, TUBE, Canvas

TRAIL = (0.1, 0.95, 0.85, 1.0)
_TRAIL_POINTS = 40
_READ_AHEAD = 32
_MAX_CACHED_ROWS = 8192

MARKER = (1.0, 0.55, 0.1, 1.0)
_AXES = np.array([(0.9, 0.15, 0.15, 1), (0.15, 0.8, 0.15, 1), (0.2, 0.35, 1, 1)])
# More than this many are a cloud of points, such as a height scan, and are drawn smaller.
_MAX_LARGE_MARKERS, _MAX_MARKERS = 16, 4096

NO_POSITIONS = "No channel has positions to mark."
NO_COMMAND = "These rows have no command that is a velocity, a goal or a pose."

_Numbers = tuple[float, ...]

_VELOCITY_SHAPES = ((2,), (3,))
COMMANDED = (0.1, 0.85, 0.2, 1.0)
ACHIEVED = (0.15, 0.45, 1.0, 1.0)

# An arrow shows the distance, and an arc the angle, that the velocity covers in this time.
_ARROW_SECONDS = 0.6
_ARC_SEGMENT = math.radians(12)
_BODY_FRAME = int(mujoco.mjtObj.mjOBJ_XBODY)


def trail(frame: Frame, canvas: Canvas) -> None:
    """Draws the recent path of the torso, or of each body in `trail_bodies`."""
    model, settings = frame.model, canvas.settings
    names = body_names(model)
    if settings.trail_bodies in names:  # A body's name may itself contain a "+".
        wanted = [settings.trail_bodies]
    else:
        wanted = [name.strip() for name in settings.trail_bodies.split("+") if name.strip()]
    bodies = [names.index(name) for name in validation.names_among("body", wanted, names)]
    bodies = bodies or [anatomy.torso(model)]

    count = round(settings.trail_seconds / frame.history.dt)
    # The points are at multiples of the stride, so the next frame finds most of them in the cache.
    stride = math.ceil(max(count, 1) / _TRAIL_POINTS)
    first = math.ceil(max(frame.step - count, 0) / stride) * stride
    positions = []
    for row in earlier_rows(frame, range(first, frame.step, stride)):
        if row.xipos is None:
            row.xipos = _posed(frame, row.pose).xipos.copy()
        positions.append(row.xipos)
    if not positions:
        canvas.note("There is no trail, since this episode has no earlier row.")
    points = np.array([*positions, frame.kinematics.xipos])[:, bodies]
    widths = anatomy.body_size(model) * np.linspace(0.015, 0.05, len(positions))[:, None]
    canvas.wire(points[:-1], points[1:], widths, TRAIL)


def marker(frame: Frame, canvas: Canvas) -> None:
    """Draws the positions or poses in the world that `marker_channel` has."""
    name = canvas.settings.marker_channel
    if not name:
        has_any = position_channels(frame.history)
        canvas.note("Choose the channel of points under Overlays." if has_any else NO_POSITIONS)
        return
    validation.names_among("channel with a position:", [name], position_channels(frame.history))
    if not np.isfinite(frame.channels[name]).all(axis=-1).any():
        canvas.note(f"No point of {name} is finite at this step.")
    _draw_markers(frame, canvas, frame.channels[name], MARKER)


def command(frame: Frame, canvas: Canvas) -> None:
    """Draws the velocity, the goal or the pose that the task has asked for."""
    _draw_velocity(frame, canvas)
    goal, qpos = (
        frame.channels.get(channels.COMMAND_GOAL),
        frame.channels.get(channels.COMMAND_QPOS),
    )
    if goal is not None and _can_mark(goal.shape):
        _draw_markers(frame, canvas, goal, COMMANDED)
    if qpos is not None and qpos.shape == frame.channels["qpos"].shape:
        draw_pose(
            frame, canvas, frame.channels | {"qpos": qpos}, COMMANDED[:3], "the reference motion"
        )


@anatomy.per_model
def body_names(model: mujoco.MjModel) -> list[str]:
    """Returns each body's name, or its id as text if it has none."""
    return labels.names_or_ids(model, "body")


def pose_channels(history: BaseHistory) -> list[str]:
    """Returns the channels that can pose a ghost: `qpos`, and the task's own of that shape."""
    shapes = history.channels
    built_in = {*state.PARTS, "action", "command", channels.PUSH, *channels.AFTER_RESET}
    built_in -= {"time", "qpos"}
    return [name for name in shapes if shapes[name] == shapes["qpos"] and name not in built_in]


def position_channels(history: BaseHistory) -> list[str]:
    built_in = {*state.PARTS, *channels.AFTER_RESET, "action", "command"} - {"mocap_pos"}
    shapes = history.channels
    names = [name for name in shapes if _can_mark(shapes[name]) and name not in built_in]
    # Three bytes are a pixel's colour.
    return [name for name in names if history.store.layout.record[name].base != np.uint8]


def has_command(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Returns whether a history with these channels has a command to draw."""
    has_goal = channels.COMMAND_GOAL in shapes or channels.COMMAND_QPOS in shapes
    return has_goal or shapes.get("command") in _VELOCITY_SHAPES


def draw_pose(
    frame: Frame, canvas: Canvas, pose: Mapping[str, np.ndarray], rgb: Sequence[float], name: str
) -> None:
    """Draws a labelled, transparent copy of the env's moving geoms, in a `state.POSE`."""
    geoms = moving_geoms(frame.model)
    if not len(geoms):
        canvas.note("There is no ghost, since this model has no visible geom that moves.")
    elif not np.isfinite(pose["qpos"]).all():
        canvas.note(f"There is no ghost, since the pose of {name} is not finite.")
    else:
        data = _posed(frame, pose)
        rotations = data.geom_xmat[geoms].reshape(-1, 3, 3)
        canvas.geom(geoms, data.geom_xpos[geoms], rotations, (*rgb, canvas.settings.ghost_opacity))
        canvas.label(f"ghost: {name}", rgb, anatomy.label_point(frame.model, data))


@dataclasses.dataclass
class _PastRow:
    """A cached earlier row. `xipos` is None until a trail has computed the body positions."""

    pose: dict[str, np.ndarray]
    valid: bool
    episode_start: int
    xipos: np.ndarray | None = None


# For each store, its rows by (revision, env, step), in the order in which they were read.
_RowCache = collections.OrderedDict[tuple[int, int, int], _PastRow]
_rows: weakref.WeakKeyDictionary[Store, _RowCache] = weakref.WeakKeyDictionary()
_scratch = threading.local()


def earlier_rows(frame: Frame, steps: range) -> list[_PastRow]:
    """Returns the rows at `steps` that are in the history and in the frame's episode.

    Rows that have diverged are left out.
    """
    store = frame.history.store
    start = frame.step - int(frame.channels["episode_step"])
    with store.one_moment():
        cache = _rows.setdefault(store, collections.OrderedDict())
        stored = store.steps
        keys = [
            (store.revision, frame.env, step) for step in steps if step in stored and step >= start
        ]
        missing = [step for revision, env, step in keys if (revision, env, step) not in cache]
        if missing:
            stop = min(missing[-1] + _READ_AHEAD * steps.step, frame.step + 1, stored.stop)
            missing += range(missing[-1] + steps.step, stop, steps.step)
            position = np.searchsorted(store.env_ids, [frame.env])
            rows = store.request(np.array(missing), position).result()[:, 0]
            for step, row in zip(missing, rows, strict=True):
                pose = {part: row[part].copy() for part in state.POSE}
                valid = not row["health"] & state.DIVERGED
                episode_start = step - int(row["episode_step"])
                cache[store.revision, frame.env, step] = _PastRow(pose, valid, episode_start)
        found = [cache[key] for key in keys]
        while len(cache) > _MAX_CACHED_ROWS:
            cache.popitem(last=False)
    return [row for row in found if row.valid and row.episode_start == start]


@anatomy.per_model
def moving_geoms(model: mujoco.MjModel) -> np.ndarray:
    parts = anatomy.of(model)
    moving = (parts.articulated | parts.prop)[model.geom_bodyid] & anatomy.shown(model)
    solid = model.geom_type > int(mujoco.mjtGeom.mjGEOM_HFIELD)
    return np.flatnonzero(moving & solid)


def _posed(frame: Frame, pose: Mapping[str, np.ndarray]) -> mujoco.MjData:
    """Returns an `MjData` of the env in that pose. This thread's next call overwrites it."""
    nominal = frame.nominal_model
    if getattr(_scratch, "model", None) is not nominal:
        _scratch.model, _scratch.data = nominal, mujoco.MjData(nominal)
    for part in state.POSE:
        getattr(_scratch.data, part)[:] = pose[part]
    mujoco.mj_kinematics(frame.model, _scratch.data)
    return _scratch.data


def _can_mark(shape: tuple[int, ...]) -> bool:
    """Returns whether a shape is that of a position, of one with a quaternion, or of several."""
    return shape[-1:] in ((3,), (7,)) and 0 < int(np.prod(shape[:-1])) <= _MAX_MARKERS


def _draw_markers(frame: Frame, canvas: Canvas, values: np.ndarray, rgba: Sequence[float]) -> None:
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


def _draw_velocity(frame: Frame, canvas: Canvas) -> None:
    """Draws `command`, as (vx, vy, yaw rate) or (vx, vy), and the velocity that was achieved."""
    command = frame.channels.get("command")
    if (
        command is None
        or command.shape not in _VELOCITY_SHAPES
        or not math.isfinite(sum(command.tolist()))
    ):
        return
    model, data = frame.model, frame.kinematics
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
    shapes: list[_Numbers] = []
    for lift, (dx, dy), turn, rgba in (
        (1.25, commanded, yaw_rate[0] if yaw_rate else 0.0, COMMANDED),
        (0.85, (actual_vx, actual_vy), actual_yaw_rate if yaw_rate else 0.0, ACHIEVED),
    ):
        z = top + lift * size
        shapes.append(
            (
                ARROW,
                x,
                y,
                z,
                x + _ARROW_SECONDS * dx,
                y + _ARROW_SECONDS * dy,
                z,
                0.11 * size,
                *rgba,
            )
        )
        shapes += _arc((x, y, z), heading, _ARROW_SECONDS * turn, size, rgba)
    canvas.add_flat_shapes(shapes)


def _arc(
    centre: _Numbers, heading: float, turn: float, size: float, rgba: _Numbers
) -> list[_Numbers]:
    """Returns a horizontal arc from `heading` through `turn` radians, with a sphere on its end."""
    if abs(turn) < 0.02:
        return []
    x, y, z = centre
    turn = min(max(turn, -math.pi), math.pi)
    radius = 2.2 * size
    count = math.ceil(abs(turn) / _ARC_SEGMENT)
    shapes: list[_Numbers] = []
    red, green, blue, alpha = rgba
    width = 0.06 * size
    x0, y0 = x + radius * math.cos(heading), y + radius * math.sin(heading)
    for index in range(1, count + 1):
        angle = heading + turn * index / count
        x1, y1 = x + radius * math.cos(angle), y + radius * math.sin(angle)
        shapes.append((TUBE, x0, y0, z, x1, y1, z, width, red, green, blue, alpha))
        x0, y0 = x1, y1
    shapes.append((SPHERE, x0, y0, z, x0, y0, z, 0.13 * size, red, green, blue, alpha))
    return shapes

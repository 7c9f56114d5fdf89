"""The overlays that show earlier steps of the episode: `trail` and `ghost`."""

import collections
import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.base import validation
from batchstudio.history.frame import Frame
from batchstudio.history.history import History
from batchstudio.history.schema import channels, labels, state
from batchstudio.history.store import Store
from batchstudio.overlays import anatomy
from batchstudio.overlays.canvas import Canvas

TRAIL, GHOST = (0.1, 0.95, 0.85, 1.0), (0.6, 0.85, 1.0)
_TRAIL_POINTS = 40
_READ_AHEAD = 32
_MAX_CACHED_ROWS = 8192
_SHOWN_GROUPS = 3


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
    for row in _earlier_rows(frame, range(first, frame.step, stride)):
        if not row.xipos:
            row.xipos.append(_posed(frame, row.pose).xipos.copy())
        positions.append(row.xipos[0])
    points = np.array([*positions, frame.data.xipos])[:, bodies]
    widths = anatomy.body_size(model) * np.linspace(0.015, 0.05, len(positions))[:, None]
    canvas.wire(points[:-1], points[1:], widths, TRAIL)


def ghost(frame: Frame, canvas: Canvas) -> None:
    """Draws the env as it was `ghost_seconds` ago, or in the pose that `ghost_channel` gives.

    In a branch, the ghost is the original env at the same time. In a comparison, it is the env of
    the second history.
    """
    settings = canvas.settings
    if name := settings.ghost_channel:
        validation.names_among("channel with a pose:", [name], pose_channels(frame.history))
        pose = dict(frame.channels) | {"qpos": frame.channels[name]}
    elif frame.origin.has_ghost:
        pose = {part: frame.channels[channels.GHOST + part] for part in state.POSE}
    elif parent := frame.parent:
        pose = parent.channels_after(frame.step * frame.history.dt)
        if pose is None:
            return
    else:
        step = frame.step - round(settings.ghost_seconds / frame.history.dt)
        earlier = _earlier_rows(frame, range(step, step + 1))
        if not earlier:
            return
        pose = earlier[0].pose
    draw_pose(frame, canvas, pose, GHOST)


def draw_pose(
    frame: Frame, canvas: Canvas, pose: Mapping[str, np.ndarray], rgb: Sequence[float]
) -> None:
    """Draws a transparent copy of the env's moving geoms, given the parts of `state.POSE`."""
    if np.isfinite(pose["qpos"]).all():
        geoms = _moving_geoms(frame.model)
        data = _posed(frame, pose)
        rotations = data.geom_xmat[geoms].reshape(-1, 3, 3)
        rgba = *rgb, canvas.settings.ghost_opacity
        canvas.geom(geoms, data.geom_xpos[geoms], rotations, rgba)


def pose_channels(history: History) -> list[str]:
    """Returns the channels that can pose a ghost: `qpos`, and the task's own of that shape."""
    shapes = history.channels
    built_in = {*state.PARTS, "action", "command", channels.PUSH} - {"time", "qpos"}
    return [name for name in shapes if shapes[name] == shapes["qpos"] and name not in built_in]


@anatomy.per_model
def body_names(model: mujoco.MjModel) -> list[str]:
    """Returns each body's name, or its id as text if it has none."""
    return labels.names_or_ids(model, "body")


class _Row(NamedTuple):
    """A cached earlier row. `xipos` is empty until a trail has computed the body positions."""

    pose: dict[str, np.ndarray]
    valid: bool
    episode_start: int
    xipos: list[np.ndarray]


# For each store, its rows by (revision, env, step), in the order in which they were read.
_RowCache = collections.OrderedDict[tuple[int, int, int], _Row]
_rows: weakref.WeakKeyDictionary[Store, _RowCache] = weakref.WeakKeyDictionary()
_scratch = threading.local()


def _earlier_rows(frame: Frame, steps: range) -> list[_Row]:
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
                cache[store.revision, frame.env, step] = _Row(pose, valid, episode_start, [])
        found = [cache[key] for key in keys]
        while len(cache) > _MAX_CACHED_ROWS:
            cache.popitem(last=False)
    return [row for row in found if row.valid and row.episode_start == start]


@anatomy.per_model
def _moving_geoms(model: mujoco.MjModel) -> np.ndarray:
    parts = anatomy.of(model)
    moving = (parts.articulated | parts.prop)[model.geom_bodyid] & anatomy.seen(model)
    solid = model.geom_type > int(mujoco.mjtGeom.mjGEOM_HFIELD)
    return np.flatnonzero(moving & solid & (model.geom_group < _SHOWN_GROUPS))


def _posed(frame: Frame, pose: Mapping[str, np.ndarray]) -> mujoco.MjData:
    """Returns an `MjData` of the env in that pose. This thread's next call overwrites it."""
    nominal = frame.nominal_model
    if getattr(_scratch, "model", None) is not nominal:
        _scratch.model, _scratch.data = nominal, mujoco.MjData(nominal)
    for part in state.POSE:
        getattr(_scratch.data, part)[:] = pose[part]
    mujoco.mj_kinematics(frame.model, _scratch.data)
    return _scratch.data

"""The overlays that look back within the episode: `trail` and `ghost`."""

import collections
import math
import threading
import weakref
from typing import Any, NamedTuple

import mujoco
import numpy as np

from batchstudio import checks
from batchstudio.history.frame import Frame
from batchstudio.history.history import store_of
from batchstudio.history.schema import state
from batchstudio.history.store import Store
from batchstudio.overlays import anatomy, subject
from batchstudio.overlays.canvas import GEOM, WIRE, Canvas

TRAIL, GHOST = (0.1, 0.95, 0.85, 1.0), (0.6, 0.85, 1.0)
_TRAIL_POINTS = 40
_READ_AHEAD = 32
_KEPT = 8192
_SHOWN_GROUPS = 3


def trail(frame: Frame, canvas: Canvas) -> None:
    """Draws the way that the torso, or each of `trail_bodies`, has come."""
    model, settings = frame.model, canvas._settings
    names = body_names(model)
    wanted = [settings.trail_bodies] * (settings.trail_bodies in names) or [
        name.strip() for name in settings.trail_bodies.split("+") if name.strip()
    ]
    bodies = [names.index(name) for name in checks.names_among("body", wanted, names)]
    bodies = bodies or [subject.torso(model)]

    count = round(settings.trail_seconds / frame.history.dt)
    # The same steps serve from one frame to the next, so few are new.
    stride = math.ceil(max(count, 1) / _TRAIL_POINTS)
    first = -(-max(frame.step - count, 0) // stride) * stride
    places = []
    for row in _recall(frame, range(first, frame.step, stride)):
        if not row.xipos:
            row.xipos.append(_posed(frame, row.pose).xipos.copy())
        places.append(row.xipos[0])
    points = np.array([*places, frame.data.xipos])[:, bodies]
    widths = model.stat.meansize * np.linspace(0.015, 0.05, len(places))[:, None]
    canvas._add(WIRE, points[:-1], points[1:], widths, TRAIL)


def ghost(frame: Frame, canvas: Canvas) -> None:
    """Draws the env as it was `ghost_seconds` ago, or in the pose that `ghost_channel` holds.

    In a branch, it is the original at the same time.
    """
    model, settings = frame.model, canvas._settings
    if name := settings.ghost_channel:
        checks.names_among("channel with a pose:", [name], pose_channels(frame.history))
        pose = dict(frame.channels) | {"qpos": frame.channels[name]}
    elif parent := frame._origin.parent:
        rows = parent.rows
        step = rows.steps[0] + round(frame.step * frame.history.dt / rows.origin.dt)
        if step not in rows.steps:
            return
        pose = rows.request(np.array([step]), np.array([0])).result()[0, 0, ...]
    else:
        step = frame.step - round(settings.ghost_seconds / frame.history.dt)
        if not (earlier := _recall(frame, range(step, step + 1))):
            return
        pose = earlier[0].pose
    if np.isfinite(pose["qpos"]).all():
        geoms, data = _moving_geoms(model), _posed(frame, pose)
        centres, rgba = data.geom_xpos[geoms], (*GHOST, settings.ghost_opacity)
        turns = data.geom_xmat[geoms].reshape(-1, 3, 3)
        canvas._add(GEOM, centres, centres, model.geom_rbound[geoms], rgba, geom=geoms, mat=turns)


def pose_channels(history: Any) -> list[str]:
    """Returns the channels that have the shape of `qpos`, and are not ours."""
    shapes, ours = history.channels, (*state.PARTS[2:], "action", "command")
    return [name for name in shapes if shapes[name] == shapes["qpos"] and name not in ours]


@anatomy.per_model
def body_names(model: Any) -> list[str]:
    """A body with no name goes by its number."""
    return [model.body(body).name or str(body) for body in range(model.nbody)]


class _Row(NamedTuple):
    """An earlier row. `xipos` is empty until a trail has needed it."""

    pose: dict[str, np.ndarray]
    sane: bool
    episode_start: int
    xipos: list[np.ndarray]


_rows: weakref.WeakKeyDictionary[Store, Any] = weakref.WeakKeyDictionary()
_scratch = threading.local()


def _recall(frame: Frame, steps: range) -> list[_Row]:
    """Returns the rows at those steps that are held, sane and of the frame's episode."""
    store, start = store_of(frame.history), frame.step - int(frame.channels["episode_step"])
    with store.lock:
        kept, held = _rows.setdefault(store, collections.OrderedDict()), store.steps
        keys = [
            (store.revision, frame.env, step) for step in steps if step in held and step >= start
        ]
        if missing := [key[2] for key in keys if key not in kept]:
            stop = min(missing[-1] + _READ_AHEAD * steps.step, frame.step + 1, held.stop)
            missing += range(missing[-1] + steps.step, stop, steps.step)
            position = np.searchsorted(store.env_ids, [frame.env])
            rows = store.request(np.array(missing), position).result()[:, 0]
            for step, row in zip(missing, rows, strict=True):
                pose, sane = (
                    {p: row[p].copy() for p in state.POSE},
                    not row["health"] & state.DIVERGED,
                )
                began = step - int(row["episode_step"])
                kept[store.revision, frame.env, step] = _Row(pose, sane, began, [])
        found = [kept[key] for key in keys]
        while len(kept) > _KEPT:
            kept.popitem(last=False)
    return [row for row in found if row.sane and row.episode_start == start]


@anatomy.per_model
def _moving_geoms(model: Any) -> np.ndarray:
    parts = anatomy.of(model)
    moving = (parts.articulated | parts.prop)[model.geom_bodyid] & anatomy.seen(model)
    solid = model.geom_type > int(mujoco.mjtGeom.mjGEOM_HFIELD)
    return np.flatnonzero(moving & solid & (model.geom_group < _SHOWN_GROUPS))


def _posed(frame: Frame, pose: Any) -> Any:
    """Returns an `MjData` of the env in that pose, which is good until this thread's next call."""
    nominal = frame._origin.models.nominal
    if getattr(_scratch, "model", None) is not nominal:
        _scratch.model, _scratch.data = nominal, mujoco.MjData(nominal)
    for part in state.POSE:
        getattr(_scratch.data, part)[:] = pose[part]
    mujoco.mj_kinematics(frame.model, _scratch.data)
    return _scratch.data

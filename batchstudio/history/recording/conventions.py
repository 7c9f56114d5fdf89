"""Reads from a rollout's motion what its arrays do not say.

That is which axis is the steps, how long a step is, and in which order a quaternion's numbers are.
Each test looks at a sample of the rows, which is the same every time.
"""

import copy
from collections.abc import Mapping
from typing import Literal, NamedTuple

import mujoco
import numpy as np

from batchstudio.history.model import mujoco_log
from batchstudio.history.schema import channels, state

Arrays = Mapping[str, np.ndarray]
"""A rollout's channels, each with two leading axes."""

_FREE, _BALL = int(mujoco.mjtJoint.mjJNT_FREE), int(mujoco.mjtJoint.mjJNT_BALL)
_FROM_XYZW = [3, 0, 1, 2]
_SAMPLED_ROWS, _COLLIDED_ROWS = 1024, 96
_MIN_SAMPLES = 8
# A rule holds if this share of the samples follows it. Resets and impacts break any rule.
_MOST = 0.6
# A larger share than this is more than chance gives.
_SOME = 0.1

# Changes of a coordinate, in metres or radians: mere rounding, a usual step, too much for a step.
_NO_CHANGE, _SMALL_CHANGE, _JUMP = 1e-6, 0.05, 0.5
# So many stretches of consecutive poses, of this length, are compared with so many shuffles.
_STRETCHES, _STRETCH_LENGTH, _SHUFFLES = 64, 16, 500
_MAX_COORDINATES = 128
# Fewer poses than this can be in order by chance.
_MIN_MOTION_LENGTH = 8
# Fewer envs than this are often in order by chance, and fewer steps are hardly a rollout.
_MIN_SWEEP_LENGTH = 4
# Poses are evenly spaced if they are off a straight line by at most this share of its length.
_OFF_LINE = 0.002

# A velocity is steady if it changes by less than this share in a step.
_STEADY = 0.2
# Two lengths of a step agree if they differ by less than this share.
_SAME_LENGTH = 0.1
# A slower joint counts as resting, in m/s or rad/s.
_MIN_SPEED = 0.01

# Two directions agree if their cosine is above this, which is 26 degrees.
_SAME_DIRECTION = 0.9
# A step of an unknown length may take this many seconds.
_LONG_STEP = 0.1
_MIN_UPRIGHT_ENVS = 4
# The wrong order has scattered the tilts if their cosines have this standard deviation.
_SCATTERED = 0.25
# In radians. A soft limit gives way by less than this.
_BEYOND_LIMIT = 0.5
# In metres. A body that rests on another is no deeper in it or further from it than the first. A
# body floats if it is further from everything than the second.
_RESTING_DEPTH, _FLOATING_GAP = 0.01, 0.05
# One depth or count is clearly larger than another if it is so many times as large.
_CLEARLY = 5
# An order must be the better one in this share of the rows. A robot may stand well in both.
_MIN_BETTER_ROWS = 0.15
# A body with nothing under it falls visibly in this many seconds.
_FALL_SECONDS = 0.25

_Path = Literal["even", "one way", "turning", "other"]


class _PoseChanges(NamedTuple):
    """How the poses change along one leading axis.

    Attributes:
        length: The number of poses.
        change: The typical change of a coordinate from one pose to the next, or 0 if there is none.
        changing: The number of coordinates that change.
        in_order: The share of those whose path gets longer whenever the poses are shuffled.
            Steps are in order, and so is a sweep over the envs. Independent envs are not.
        flowing: The share of those that are in order, and do not jump either.
        path: Whether the poses are evenly spaced, go one way unevenly, or turn back with no jump.
        involved: The number of coordinates that change on that path.
    """

    length: int
    change: float
    changing: int
    in_order: float
    flowing: float
    path: _Path
    involved: int

    @property
    def is_even(self) -> bool:
        return self.path == "even"

    @property
    def flows(self) -> bool:
        return self.flowing > _MOST

    @property
    def is_long(self) -> bool:
        return self.length >= _MIN_MOTION_LENGTH

    @property
    def is_motion(self) -> bool:
        return self.is_long and self.flows and not self.is_even

    @property
    def may_be_motion(self) -> bool:
        """If the steps are long, only the slowest coordinates flow."""
        return self.is_long and self.flowing > _SOME and not self.is_even


def steps_axis(model: mujoco.MjModel, arrays: Arrays) -> int | None:
    """Returns which leading axis is the steps, or None if both can be. By default it is 0."""
    swapped = {name: each.swapaxes(0, 1) for name, each in arrays.items()}
    follows_qvel = [step_length(model, each) is not None for each in (arrays, swapped)]
    if sum(follows_qvel) == 1:
        return follows_qvel.index(True)
    first, second = _pose_changes(model, arrays["qpos"]), _pose_changes(model, swapped["qpos"])
    if first.flows and second.flows:
        return _steps_axis_of_sweep(first, second)
    if first.is_motion:
        return 0
    if second.is_motion:
        # One coordinate flows along envs that stand in a grid.
        return None if first.may_be_motion and round(first.flowing * first.changing) > 1 else 1
    if not second.flows:
        return None if second.may_be_motion and not first.may_be_motion else 0
    # The poses flow along the second axis, but it is too short or too even to prove a motion.
    if not first.change:
        is_at_rest = second.length == 2 or (second.is_even and second.change > _SMALL_CHANGE)
        return 0 if is_at_rest else None
    return 1 if first.in_order <= _SOME and first.change > _CLEARLY * second.change else None


def _steps_axis_of_sweep(first: _PoseChanges, second: _PoseChanges) -> int | None:
    """Returns the steps' axis if the poses flow along both, as they do in a sweep over the envs.

    A sweep's starts go one way, often evenly. A motion is rarely even, and in time it turns back.
    Starts can turn back too, as a gait's phases do, but a motion involves as many coordinates.
    """
    if first.length < _MIN_SWEEP_LENGTH and second.is_motion:
        is_rich = second.path == "turning" or second.involved > 1
        return 1 if is_rich and second.involved >= first.involved else None
    if first.is_even and second.path == "turning":
        return 1
    if second.is_even or second.length < _MIN_SWEEP_LENGTH:
        are_apart = second.change > max(first.change, _SMALL_CHANGE)
        return 0 if not first.is_even or are_apart or second.length == 2 else None
    is_sweep = second.path == "one way" and second.involved <= first.involved
    return 0 if first.path == "turning" and is_sweep else None


def _pose_changes(model: mujoco.MjModel, qpos: np.ndarray) -> _PoseChanges:
    """Returns how the poses change along the first axis."""
    length = min(len(qpos), _STRETCH_LENGTH)
    # The stretches must not overlap, or an order that is there by chance would count many times.
    index, across = _sample(len(qpos) // length, qpos.shape[1], _STRETCHES)
    along = length * index[:, None] + np.arange(length)
    stretches = _coordinates(model, qpos[along, across[:, None]])
    # These are `[stretches, from, to, coordinates]`.
    distances = np.abs(stretches[:, :, None] - stretches[:, None])
    distances[~(distances > _NO_CHANGE)] = 0
    changes = distances[:, np.arange(length - 1), np.arange(1, length)]
    moving = np.flatnonzero(changes.any(axis=(0, 1)))
    if not len(moving):
        return _PoseChanges(len(qpos), 0.0, 0, 0.0, 0.0, "other", 0)
    sizes = np.array([np.median(each[each > 0]) for each in changes.T[moving]])
    # The logarithm keeps the few large changes at resets from outweighing all the others.
    costs = np.log1p(distances[..., moving] / sizes).sum(axis=0)
    orders = np.tile(np.arange(length), (1 + _SHUFFLES, 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    paths = costs[orders[:, :-1], orders[:, 1:]].sum(axis=1)
    is_shorter = (paths[1:] < paths[0]) & ~np.isclose(paths[1:], paths[0])
    in_order = ~is_shorter.any(axis=0)
    return _PoseChanges(
        len(qpos),
        float(np.median(sizes)),
        len(moving),
        float(in_order.mean()),
        float((in_order & (sizes < _JUMP)).mean()),
        *_path(model, qpos),
    )


def _path(model: mujoco.MjModel, qpos: np.ndarray) -> tuple[_Path, int]:
    """Returns `_PoseChanges.path` and `involved`, for the first column whose poses change."""
    for column in range(min(qpos.shape[1], _STRETCHES)):
        poses = _coordinates(model, qpos[:: max(len(qpos) // _SAMPLED_ROWS, 1), column])
        spans = np.ptp(poses, axis=0)
        involved = int((spans > _NO_CHANGE).sum())
        if not involved or np.isnan(spans).any():
            continue
        off_line = np.abs(poses - np.linspace(poses[0], poses[-1], len(poses))).max()
        if len(poses) > 2 and off_line < _OFF_LINE * spans.max():
            return "even", involved
        changes = np.abs(np.diff(poses, axis=0))
        goes_back = changes.sum(axis=0) - np.abs(poses[-1] - poses[0]) > _OFF_LINE * spans.max()
        if not goes_back.any():
            return "one way", involved
        is_smooth = changes.max(axis=0) < spans / 2
        return "turning" if (goes_back & is_smooth).any() else "other", involved
    return "other", 0


def _coordinates(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """Returns some coordinates of poses, in a form that can be subtracted."""
    poses = np.where(np.abs(qpos, dtype=float) < state.LIMIT, qpos.astype(float), np.nan)
    # A quaternion and its negative are the same orientation.
    columns = _quaternions(model)[1]
    poses[..., columns] = np.abs(poses[..., columns])
    return poses[..., :: model.nq // _MAX_COORDINATES + 1]


def _sample(steps: int, envs: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps and the envs of up to `count` rows."""
    rows = np.random.default_rng(0).choice(steps * envs, min(count, steps * envs), replace=False)
    return np.divmod(rows, envs)


def _transitions(arrays: Arrays) -> list[np.ndarray]:
    """Returns `qpos` before and after a sample of the steps, and then `qvel` likewise."""
    step, env = _sample(len(arrays["qpos"]) - 1, arrays["qpos"].shape[1], _SAMPLED_ROWS)
    return [arrays[name][step + k, env].astype(float) for name in ("qpos", "qvel") for k in (0, 1)]


@np.errstate(all="ignore")
def step_length(model: mujoco.MjModel, arrays: Arrays) -> float | None:
    """Returns the seconds in which `qvel` takes a pose to the next, if that is always the same."""
    if "qvel" not in arrays:
        return None
    qpos, next_qpos, qvel, next_qvel = _transitions(arrays)
    # These are the coordinates that are no part of a quaternion, and their velocities.
    widths = np.select([model.jnt_type == _FREE, model.jnt_type == _BALL], [3, 0], 1)
    joints, offsets = np.nonzero(np.arange(3) < widths[:, None])
    moved = (next_qpos - qpos)[:, model.jnt_qposadr[joints] + offsets]
    before, after = (each[:, model.jnt_dofadr[joints] + offsets] for each in (qvel, next_qvel))
    # Only a steady velocity says how far a coordinate should go.
    is_steady = (np.abs(after - before) < _STEADY * np.abs(after)) & (np.abs(after) > _MIN_SPEED)
    seconds = (2 * moved / (before + after))[is_steady & np.isfinite(moved)]
    if len(seconds) < _MIN_SAMPLES:
        return None
    typical = float(np.median(seconds))
    if np.mean(np.abs(seconds - typical) < _SAME_LENGTH * typical) < _MOST:
        return None
    whole = state.substeps(model, typical) * model.opt.timestep
    return whole if abs(whole - typical) < _SAME_LENGTH * typical else typical


def from_xyzw(model: mujoco.MjModel, arrays: Arrays) -> dict[str, np.ndarray]:
    """Returns the channels, with their quaternions changed from x, y, z, w to MuJoCo's order."""
    in_qpos, columns = np.arange(model.nq), _quaternions(model)[1]
    in_qpos[columns] = columns[:, _FROM_XYZW]
    poses = ("qpos", channels.COMMAND_QPOS, channels.RESET_QPOS)
    orders = {"mocap_quat": _FROM_XYZW, **dict.fromkeys(poses, in_qpos)}
    return dict(arrays) | {
        name: arrays[name][..., order]
        for name, order in orders.items()
        if name in arrays and arrays[name].shape[2:][-1:] == (len(order),)
    }


@np.errstate(all="ignore")
def sign_of_xyzw(model: mujoco.MjModel, arrays: Arrays, dt: float) -> str | None:
    """Returns what shows that the quaternions are in x, y, z, w order, if anything clearly does.

    An orientation alone cannot show it, since any four numbers are an orientation in both orders.
    """
    joints, columns = _quaternions(model)
    if not len(joints):
        return None
    if "qvel" in arrays:
        orders = columns, columns[:, _FROM_XYZW]
        as_given, reordered = (_turns_with_qvel(model, arrays, each, dt) for each in orders)
        if as_given != reordered:
            return "they turn as qvel says" if reordered else None

    starts = arrays["qpos"][0, :_SAMPLED_ROWS][:, columns].astype(float)
    up, reordered_up = (_uprightness(model, each) for each in (starts, starts[..., _FROM_XYZW]))
    # The wrong order turns different headings into different tilts.
    is_scattered = (reordered_up > _SAME_DIRECTION).all(axis=0) & (up.std(axis=0) > _SCATTERED)
    if len(starts) >= _MIN_UPRIGHT_ENVS and is_scattered[model.jnt_type[joints] == _FREE].any():
        return "every env starts upright"
    if ((up > _SAME_DIRECTION) & (reordered_up < _SAME_DIRECTION)).mean() > _MOST:
        return None

    steps, envs = arrays["qpos"].shape[:2]
    step, env = _sample(steps, envs, _COLLIDED_ROWS)
    rows = {name: arrays[name][step, env][None] for name in state.POSE if name in arrays}
    reordered_rows = from_xyzw(model, rows)
    if _beyond_limits(model, rows) > _MOST and not _beyond_limits(model, reordered_rows):
        return "the ball joints stay within their ranges"
    depths, reordered_depths = _depths(model, rows), _depths(model, reordered_rows)
    would_fall = steps * dt > _FALL_SECONDS
    better = _rests_better(reordered_depths, depths, would_fall)
    worse = _rests_better(depths, reordered_depths, would_fall=True)
    is_often_better = (better.mean(axis=0) > _MIN_BETTER_ROWS).any()
    if is_often_better and better.sum() >= max(_CLEARLY * worse.sum(), _MIN_SAMPLES):
        return "the bodies rest on what is under them"
    return None


def _quaternions(model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray]:
    """Returns the free and ball joints, and the columns of their quaternions as `[joints, 4]`."""
    joints = np.flatnonzero(np.isin(model.jnt_type, [_FREE, _BALL]))
    starts = model.jnt_qposadr[joints] + 3 * (model.jnt_type[joints] == _FREE)
    return joints, starts[:, None] + np.arange(4)


def _turns_with_qvel(model: mujoco.MjModel, arrays: Arrays, columns: np.ndarray, dt: float) -> bool:
    """Returns whether the quaternions in these columns mostly turn about the axes in `qvel`."""
    qpos, next_qpos, qvel, next_qvel = _transitions(arrays)
    joints = _quaternions(model)[0]
    first_dofs = model.jnt_dofadr[joints] + 3 * (model.jnt_type[joints] == _FREE)
    spin = (qvel + next_qvel)[:, first_dofs[:, None] + np.arange(3)] / 2
    # This is the vector part of the rotation from a to b, in the body's frame.
    a, b = qpos[:, columns], next_qpos[:, columns]
    turn = a[..., :1] * b[..., 1:] - b[..., :1] * a[..., 1:] - np.cross(a[..., 1:], b[..., 1:])
    angles, speeds = np.linalg.norm(turn, axis=-1), np.linalg.norm(spin, axis=-1)
    # A quaternion and its negative are the same orientation, so take the shorter way round.
    cosines = np.sign((a * b).sum(axis=-1)) * (turn * spin).sum(axis=-1) / (angles * speeds)
    # A fast spin can seem to go backwards. A `dt` of one timestep may be only an assumption.
    seconds = dt if dt > model.opt.timestep else _LONG_STEP
    cosines = np.where(speeds * seconds < np.pi / 2, cosines, np.abs(cosines))
    cosines = cosines[(angles > _NO_CHANGE) & (speeds > _MIN_SPEED)]
    return len(cosines) >= _MIN_SAMPLES and bool(np.mean(cosines > _SAME_DIRECTION) > _MOST)


def _uprightness(model: mujoco.MjModel, quaternions: np.ndarray) -> np.ndarray:
    """Returns the cosine of the tilt from `qpos0` of quaternions that are `[envs, joints, 4]`."""

    def up_in_body(q: np.ndarray) -> np.ndarray:
        w, x, y, z = np.moveaxis(q / np.linalg.norm(q, axis=-1, keepdims=True), -1, 0)
        return np.stack([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)], -1)

    return (up_in_body(quaternions) * up_in_body(model.qpos0[_quaternions(model)[1]])).sum(axis=-1)


def _beyond_limits(model: mujoco.MjModel, rows: Arrays) -> float:
    """Returns the share of the rows in which a ball joint is far beyond its range."""
    joints, columns = _quaternions(model)
    is_limited = (model.jnt_type[joints] == _BALL) & model.jnt_limited[joints].astype(bool)
    angles = 2 * np.arccos(np.minimum(np.abs(rows["qpos"][0][:, columns[:, 0]]), 1))
    is_beyond = is_limited & (angles > model.jnt_range[joints, 1] + _BEYOND_LIMIT)
    return float(is_beyond.any(axis=-1).mean())


def _depths(model: mujoco.MjModel, rows: Arrays) -> np.ndarray:
    """Returns how deep each free body and its children are in anything else, as `[rows, bodies]`.

    A gap is negative. It is minus infinity where they float, and in a row that has diverged.
    """
    model = copy.copy(model)
    model.opt.enableflags |= int(mujoco.mjtEnableBit.mjENBL_OVERRIDE)
    model.opt.o_margin = _FLOATING_GAP
    data = mujoco.MjData(model)
    depths = np.full((rows["qpos"].shape[1], model.nbody), -np.inf)
    for index, depth in enumerate(depths):
        if not all((np.abs(each[0, index]) < state.LIMIT).all() for each in rows.values()):
            continue
        for name, each in rows.items():
            getattr(data, name)[:] = each[0, index]
        with mujoco_log.captured_warnings():
            mujoco.mj_fwdKinematics(model, data)
            mujoco.mj_collision(model, data)
        geoms = data.contact.geom.reshape(-1, 2)
        roots = model.body_rootid[model.geom_bodyid[geoms]]
        is_between_two = (roots[:, 0] != roots[:, 1]) & (geoms >= 0).all(axis=1)
        np.maximum.at(depth, roots[is_between_two], -data.contact.dist[is_between_two, None])
    return depths[:, model.jnt_bodyid[model.jnt_type == _FREE]]


def _rests_better(depths: np.ndarray, others: np.ndarray, would_fall: bool) -> np.ndarray:
    """Returns where a body rests on something by `depths`, but sinks in or floats by `others`."""
    rests = np.abs(depths) < _RESTING_DEPTH
    sinks = others > np.maximum(_CLEARLY * np.abs(depths), 2 * _RESTING_DEPTH)
    return rests & (sinks | (would_fall & np.isinf(others)))

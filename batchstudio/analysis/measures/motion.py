"""Finds a robot's base, measures its velocity while it is undisturbed, and how well that tracks."""

import dataclasses
import math

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio.analysis import numerics, skeleton
from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.measures import boundaries, reading
from batchstudio.analysis.numerics import spread
from batchstudio.analysis.skeleton import FREE, SLIDE
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model import anatomy
from batchstudio.history.schema import channels, state

AXES = "forward", "left", "turn"

# A window is about one stride long, so the sway within a stride averages out.
_WINDOW_SECONDS = 0.8
_SETTLING_SECONDS = 0.6
_POSES_PER_WINDOW = 5
_MAX_WINDOWS = 200
_LONGEST_STEP = 0.2
# A command that changes by less than this in a step is being steered, as towards a heading.
_JUMP = 0.1
_UPRIGHT = math.cos(math.radians(50))
_EARTH_GRAVITY = 9.81
# Slower than this is not walking. They are in units of `Base.natural_speed`, and in rad/s.
_SLOW, _SLOW_TURN = 0.08, 0.2
_MIN_WINDOWS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Base:
    """The body that carries a robot which can travel.

    Attributes:
        body: Its id.
        reach: The distance to the robot's farthest geom at `qpos0`, which is about a leg's length.
        axes: `[3, 3]`, forward, left and up as columns, in the body's frame.
    """

    body: int
    reach: float
    axes: np.ndarray

    @property
    def natural_speed(self) -> float:
        """The speed in m/s by which robots of different sizes compare: a Froude number of 1."""
        return math.sqrt(_EARTH_GRAVITY * self.reach)

    @property
    def slow(self) -> np.ndarray:
        """For each of `AXES`, the speed below which the robot is hardly moving."""
        return np.array([_SLOW * self.natural_speed, _SLOW * self.natural_speed, _SLOW_TURN])


@anatomy.per_model
def base_of(model: mujoco.MjModel) -> Base | None:
    """Returns the robot's base. An arm, a hand, a cart on a rail or a loose object has none."""
    if not model.nv or not anatomy.of(model).articulated[body := anatomy.torso(model)]:
        return None
    is_passive = ~np.isin(np.arange(model.njnt), skeleton.joint_of_actuator(model))
    own = model.jnt_type[(model.jnt_bodyid == body) & is_passive]
    is_planar = (own == SLIDE).sum() >= 2
    if not (is_planar or FREE in own):
        return None
    data = skeleton.posed(model)
    in_robot = model.body_treeid[model.geom_bodyid] == model.body_treeid[body]
    distances = np.linalg.norm(data.geom_xpos - data.xpos[body], axis=1) + model.geom_rbound
    rotation = data.xmat[body].reshape(3, 3)
    # A body that was modelled lying on its side has the world's axes at rest instead of its own.
    axes = np.eye(3) if rotation[2, 2] > _UPRIGHT else rotation.T.copy()
    reach = float(distances[in_robot].max(initial=0))
    return Base(body, reach, axes) if reach else None


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    """Stretches of equal length in which the robot is upright, and has had time to settle.

    None is just after a reset, a push or a change of command, or just before a fall. They are of
    the envs that stand for the batch. Each array has the windows as its first axis.

    Attributes:
        base: The robot's base.
        length: The number of steps from a window's first row to its last.
        seconds: The time that those take.
        positions: The env's position in the store.
        starts: The first step.
        velocity: `[windows, 3]`, the mean along `AXES` in the base's frame, in m/s and rad/s.
        command: The same for the first numbers of `command`. Those that it lacks are NaN.
        poses: `[windows, 2, 6]`, the first and the last x, y, z, roll, pitch and yaw in the world.
    """

    base: Base
    length: int
    seconds: float
    positions: np.ndarray
    starts: np.ndarray
    velocity: np.ndarray
    command: np.ndarray
    poses: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def where(self, chosen: npt.ArrayLike) -> "Windows":
        """Returns some of the windows, given a mask or indices."""
        arrays = {name: each[chosen] for name, each in vars(self).items() if np.ndim(each)}
        return dataclasses.replace(self, **arrays)

    def at_most(self, count: int) -> "Windows":
        return self.where(spread(np.arange(len(self)), count))

    def place(self, history: BaseHistory, index: int) -> tuple[int, int]:
        """Returns the env and the middle step of one window."""
        env = int(history.store.env_ids[self.positions[index]])
        return env, int(self.starts[index]) + self.length // 2

    @property
    def is_moving(self) -> np.ndarray:
        return (np.abs(self.velocity) / self.base.slow).max(axis=1) > 1

    @property
    def is_asked(self) -> np.ndarray:
        """`[windows, 3]`, whether the command asks for more than a slow motion along each axis."""
        return np.abs(self.command) > self.base.slow


@once_per_history
def steady_windows(history: BaseHistory) -> Windows | None:
    """Returns the history's windows, or None if it has none, or its model has no base."""
    store, model = history.store, history.store.origin.models.nominal
    if (base := base_of(model)) is None or not 0 < history.dt <= _LONGEST_STEP:
        return None
    length = round(_WINDOW_SECONDS / history.dt)
    if len(store.steps) <= length:
        return None
    command = np.full((len(store.steps), len(store.typical), 3), np.nan)
    if "command" in history.channels:
        given = reading.typical(history, "command")[..., :3]
        command[..., : given.shape[2]] = np.where(np.abs(given) < state.LIMIT, given, np.nan)

    streak = numerics.run_lengths(_is_steady(history, base, command))
    columns, lasts = np.nonzero(((streak > 1) & (streak % length == 1)).T)
    if not len(lasts):
        return None
    columns, firsts = spread(columns, _MAX_WINDOWS), spread(lasts, _MAX_WINDOWS) - length

    offsets = spread(np.arange(length + 1), _POSES_PER_WINDOW)
    at = firsts[:, None] + offsets, columns[:, None]
    places, rotations = _base_poses(model, base, reading.typical(history, "qpos")[at])
    travel = _travel(places, rotations).sum(axis=1)
    seconds = length * history.dt
    windows = Windows(
        base,
        length,
        seconds,
        positions=store.typical[columns],
        starts=store.steps.start + firsts,
        velocity=travel / seconds,
        command=command[at].mean(axis=1),
        poses=np.concatenate([places, skeleton.euler_angles(rotations)], axis=2)[:, [0, -1]],
    )
    is_upright = (rotations[..., 2, 2] > _UPRIGHT).all(axis=1)
    return windows.where(is_upright) if is_upright.any() else None


def velocities(history: BaseHistory, base: Base, column: int, rows: slice) -> np.ndarray:
    """Returns `[rows, 3]`, one env's velocity along `AXES` since the row before, or else NaN."""
    qpos = reading.floats(history, "qpos", np.array([column]))[rows, 0]
    places, rotations = _base_poses(history.store.origin.models.nominal, base, qpos[None])
    found = np.full((len(qpos), 3), np.nan)
    with np.errstate(all="ignore"):
        found[1:] = _travel(places, rotations)[0] / history.dt
    found[1:][~boundaries.of(history).is_continued[:, column][rows.start : rows.stop - 1]] = np.nan
    return found


def _travel(places: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Returns `[windows, poses - 1, 3]`, the way along `AXES` from each pose to the next."""
    midway = (rotations[:, 1:] + rotations[:, :-1]) / 2
    travel = np.einsum("wkij,wki->wkj", midway, np.diff(places, axis=1))
    turns = np.einsum("wkji,wkjl->wkil", rotations[:, :-1], rotations[:, 1:])
    travel[..., 2] = skeleton.euler_angles(turns)[..., 2]
    return travel


def _is_steady(history: BaseHistory, base: Base, command: np.ndarray) -> np.ndarray:
    """Returns `[steps, envs]`, whether each row is clear of resets, pushes, falls and changes."""
    model, settling = history.store.origin.models.nominal, round(_SETTLING_SECONDS / history.dt)
    ends, envs = boundaries.of(history), history.store.typical
    is_event = (ends.is_broken | ends.done)[:, envs]
    for name in {channels.PUSH, channels.STATE_WAS_SET}.intersection(history.channels):
        is_event |= reading.typical(history, name).any(axis=2)
    # A force that lasts, such as a wind, is part of the task.
    on_joints = reading.typical(history, "qfrc_applied")[..., model.dof_bodyid == base.body]
    for forces in (on_joints, reading.typical(history, "xfrc_applied")):
        is_event[1:] |= (forces[1:] != forces[:-1]).any(axis=2)
    is_event[1:] |= (np.abs(np.diff(command, axis=0)) > _JUMP).any(axis=2)
    has_failed = (ends.is_broken | (ends.done & ~ends.truncated))[:, envs]

    def follows(events: np.ndarray) -> np.ndarray:
        rows = np.arange(len(events))[:, None]
        return rows - np.maximum.accumulate(np.where(events, rows, -settling - 1)) <= settling

    return (ends.age[:, envs] >= settling) & ~follows(is_event) & ~follows(has_failed[::-1])[::-1]


def _base_poses(
    model: mujoco.MjModel, base: Base, qpos: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the base's positions `[..., 3]` and rotations `[..., 3, 3]`."""
    data, shape = mujoco.MjData(model), qpos.shape[:-1]
    places, rotations = np.zeros((*shape, 3)), np.zeros((*shape, 9))
    pose, place, rotation = data.qpos, data.xpos[base.body], data.xmat[base.body]
    for index in np.ndindex(shape):
        pose[:] = qpos[index]
        mujoco.mj_kinematics(model, data)
        places[index], rotations[index] = place, rotation
    return places, rotations.reshape(*shape, 3, 3) @ base.axes


@dataclasses.dataclass(frozen=True)
class Tracking:
    """How well the base follows one axis of the command. Speeds are in m/s or rad/s.

    Attributes:
        gain: The speed that it adds for each unit of command. 1 is perfect, and 0 is no response.
        gain_margin: Three standard errors of that.
        rmse: The root mean square of the difference between the two, over the windows.
        asked: The mean size of the commands that ask for a motion along this axis.
        reached: The mean speed in the direction of those commands.
    """

    gain: float
    gain_margin: float
    rmse: float
    asked: float
    reached: float


def tracking(windows: Windows) -> dict[str, Tracking]:
    """Returns the tracking of each of `AXES` along which the command has asked for enough."""
    found = {}
    for axis, name in enumerate(AXES):
        is_known = np.isfinite(windows.command[:, axis])
        command, speed = windows.command[is_known, axis], windows.velocity[is_known, axis]
        is_asked = windows.is_asked[is_known, axis]
        if is_asked.sum() < _MIN_WINDOWS:
            continue
        # With an intercept, a robot that always walks at the mean command has no gain. A command
        # that hardly varies leaves no room for one.
        x, y = command, speed
        if command.std() > 0.3 * np.abs(command).mean():
            x, y = command - command.mean(), speed - speed.mean()
        gain = x @ y / (x @ x)
        found[name] = Tracking(
            gain=float(gain),
            gain_margin=3 * math.sqrt(((y - gain * x) ** 2).sum() / (len(x) - 2) / (x @ x)),
            rmse=math.sqrt(((speed - command) ** 2).mean()),
            asked=float(np.abs(command[is_asked]).mean()),
            reached=float((speed * np.sign(command))[is_asked].mean()),
        )
    return found

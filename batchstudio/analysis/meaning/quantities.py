"""The quantities that an observation may hold, computed from the rows and the nominal model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.skeleton import HINGE
from batchstudio.history.model import anatomy
from batchstudio.history.schema import channels, labels

JOINT_POS, JOINT_VEL, ACTION, COMMAND = "joint_pos", "joint_vel", "last_action", "command"
LIN_VEL, ANG_VEL, GRAVITY = "base_lin_vel", "base_ang_vel", "gravity"
ORIENTATIONS = GRAVITY, "base_up", "base_quat", "base_euler", "base_xmat"
INPUTS = ACTION, COMMAND, "ctrl"
"""How the names begin of the quantities that a task is given, and so knows without noise."""

_XYZ = "x", "y", "z"
_MATRIX = [row + column for row in _XYZ for column in _XYZ]
_MAX_OBJECTS, _MAX_SITES, _MAX_COLUMNS = 4, 16, 128
# MuJoCo's kinematics go over every geom, of which a terrain has thousands, and it casts every ray.
_MAX_GEOMS, _MAX_RAYS = 1000, 16
_SENSOR = mujoco.mjtSensor
_CHEAP_SENSORS = [
    int(getattr(_SENSOR, f"mjSENS_{name.upper()}"))
    for name in (
        *("gyro", "velocimeter", "accelerometer", "magnetometer", "tendonpos"),
        *("framepos", "framequat", "framexaxis", "frameyaxis", "framezaxis", "framelinvel"),
        *("frameangvel", "subtreecom", "subtreelinvel", "subtreeangmom"),
    )
]


class Quantity(NamedTuple):
    """Numbers that a task would put into its observation together.

    Attributes:
        name: Its name, such as `joint_pos`.
        parts: A name for each of its numbers.
        values: Those, as `[steps, envs, parts]`.
        is_measured: Whether a robot measures it, so that a task may give each env a bias.
        site: The site at which it is measured, if it is not at the body's origin.
        lag: The steps by which the values are older than their rows.
    """

    name: str
    parts: Sequence[str]
    values: np.ndarray
    is_measured: bool = False
    site: str | None = None
    lag: float = 0.0


class Motion(NamedTuple):
    """`[steps, envs, ...]` states, which are `lag` steps older than their rows."""

    qpos: np.ndarray
    qvel: np.ndarray
    lag: float


def of_rows(rows: Excerpt) -> list[Quantity]:
    """Returns those that need no MuJoCo. Of two that are equal, the first has the better name."""
    now, stale = motions(rows)
    found = [*of_joints(rows, now), *_of_free_bodies(rows, now), *_of_inputs(rows)]
    found += _of_free_bodies(rows, stale)
    return [each for each in found if 0 < len(each.parts) <= _MAX_COLUMNS]


def of_sensors(rows: Excerpt) -> list[Quantity]:
    """Returns the model's sensors of motion, and the positions of its sites."""
    model = rows.origin.models.nominal
    sensors = np.flatnonzero(np.isin(model.sensor_type, _CHEAP_SENSORS))[:_MAX_COLUMNS].tolist()
    sites = np.flatnonzero(model.body_weldid[model.site_bodyid])[:_MAX_SITES].tolist()
    rays = np.count_nonzero(model.sensor_type == int(_SENSOR.mjSENS_RANGEFINDER))
    if not (sensors or sites) or model.ngeom > _MAX_GEOMS or rays > _MAX_RAYS:
        return []
    data, found = mujoco.MjData(model), []
    has_accelerometer = int(_SENSOR.mjSENS_ACCELEROMETER) in model.sensor_type
    others = {name: rows[name] for name in ("mocap_pos", "mocap_quat", "qacc_warmstart")}
    for motion in motions(rows):
        readings = np.zeros((*rows.age.shape, model.nsensordata))
        places = np.zeros((*rows.age.shape, model.nsite, 3))
        for at in zip(*np.nonzero(rows.is_sound), strict=True):
            data.qpos, data.qvel = motion.qpos[at], motion.qvel[at]
            if model.nmocap:
                data.mocap_pos.flat = others["mocap_pos"][at]
                data.mocap_quat.flat = others["mocap_quat"][at]
            mujoco.mj_kinematics(model, data)
            if sensors:
                mujoco.mj_comPos(model, data)
                mujoco.mj_tendon(model, data)
                mujoco.mj_sensorPos(model, data)
                mujoco.mj_comVel(model, data)
                mujoco.mj_sensorVel(model, data)
            if has_accelerometer:
                data.qacc = others["qacc_warmstart"][at]
                mujoco.mj_rnePostConstraint(model, data)
                mujoco.mj_sensorAcc(model, data)
            readings[at], places[at] = data.sensordata, data.site_xpos
        for sensor in sensors:
            start, size = model.sensor_adr[sensor], model.sensor_dim[sensor]
            parts = {1: [""], 3: _XYZ, 4: ["w", *_XYZ]}[size]
            name, values = labels.name_of(model, "sensor", sensor), readings[..., start:]
            found.append(Quantity(name, parts, values[..., :size], lag=motion.lag))
        for site in sites:
            name = f"{labels.name_of(model, 'site', site)}_pos"
            found.append(Quantity(name, _XYZ, places[:, :, site], lag=motion.lag))
    return found


def motions(rows: Excerpt) -> tuple[Motion, Motion]:
    """Returns the rows' state, and that of one physics step before, which stale sensors show."""
    model = rows.origin.models.nominal
    qpos, qvel, qacc = rows["qpos"], rows["qvel"], rows["qacc_warmstart"]
    timestep = min(model.opt.timestep, rows.origin.dt)
    if not np.nan_to_num(qacc).any():
        qacc = (qvel - earlier(qvel, 1)) / rows.origin.dt
    before, joints = qpos.copy(), skeleton.scalar_joints(model).tolist()
    before[..., model.jnt_qposadr[joints]] -= timestep * qvel[..., model.jnt_dofadr[joints]]
    for joint in skeleton.free_joints(model).tolist():
        pose, step = before[..., model.jnt_qposadr[joint] :], qvel[..., model.jnt_dofadr[joint] :]
        pose[..., :3] -= timestep * step[..., :3]
        real, axis, turn = pose[..., 3:4], pose[..., 4:7], -timestep / 2 * step[..., 3:6]
        angle = np.linalg.norm(turn, axis=2, keepdims=True)
        turn = turn * np.sinc(angle / np.pi)
        change = -(axis * turn).sum(axis=2, keepdims=True), real * turn + np.cross(axis, turn)
        pose[..., 3:7] = np.cos(angle) * pose[..., 3:7] + np.dstack(change)
    stale = Motion(before, qvel - timestep * qacc, timestep / rows.origin.dt)
    return Motion(qpos, qvel, 0.0), stale


def of_joints(rows: Excerpt, motion: Motion) -> Iterator[Quantity]:
    model, (qpos, qvel, lag) = rows.origin.models.nominal, motion
    joints = skeleton.scalar_joints(model).tolist()
    driven = dict.fromkeys(j for j in skeleton.joint_of_actuator(model).tolist() if j in joints)

    def names(some: list[int]) -> list[str]:
        return [labels.name_of(model, "joint", joint) for joint in some]

    for some in map(list, dict.fromkeys([tuple(joints), tuple(driven)])):
        yield Quantity(JOINT_POS, names(some), qpos[..., model.jnt_qposadr[some]], True, lag=lag)
        yield Quantity(JOINT_VEL, names(some), qvel[..., model.jnt_dofadr[some]], True, lag=lag)
    endless = [j for j in joints if model.jnt_type[j] == HINGE and not model.jnt_limited[j]]
    angles = qpos[..., model.jnt_qposadr[endless]]
    yield Quantity("joint_cos", names(endless), np.cos(angles), lag=lag)
    yield Quantity("joint_sin", names(endless), np.sin(angles), lag=lag)


def _of_free_bodies(rows: Excerpt, motion: Motion) -> Iterator[Quantity]:
    model = rows.origin.models.nominal
    joints = skeleton.free_joints(model).tolist()
    base = anatomy.torso(model) if joints else 0
    joints.sort(key=lambda joint: model.jnt_bodyid[joint] != base)
    for joint in joints[:_MAX_OBJECTS]:
        body = int(model.jnt_bodyid[joint])
        name = "base" if body == base else labels.name_of(model, "body", body)
        pose = motion.qpos[..., model.jnt_qposadr[joint] :][..., :7]
        linear, angular = np.split(motion.qvel[..., model.jnt_dofadr[joint] :][..., :6], 2, axis=2)
        xmat = skeleton.rotations(pose[..., 3:])
        local = np.einsum("...ji,...j->...i", xmat, linear)
        vectors = {f"{name}_lin_vel": local, f"{name}_ang_vel": angular}
        if body == base:
            vectors[GRAVITY] = -xmat[..., 2, :]
        for label, values in vectors.items():
            yield Quantity(label, _XYZ, values, True, lag=motion.lag)
        for site in _imu_sites(model, body):
            at_site = local + np.cross(angular, model.site_pos[site])
            where = labels.name_of(model, "site", site)
            yield Quantity(f"{name}_lin_vel", _XYZ, at_site, True, where, motion.lag)
        others = {
            "pos": (_XYZ, pose[..., :3]),
            "quat": (("w", *_XYZ), pose[..., 3:]),
            "lin_vel_world": (_XYZ, linear),
            "ang_vel_world": (_XYZ, np.einsum("...ij,...j->...i", xmat, angular)),
            "euler": (("roll", "pitch", "yaw"), skeleton.euler_angles(xmat)),
            "xmat": (_MATRIX, xmat.reshape(*xmat.shape[:2], 9)),
        }
        if body == base:
            others["up"] = _XYZ, xmat[..., 2]
        for label, (parts, values) in others.items():
            yield Quantity(f"{name}_{label}", parts, values, lag=motion.lag)


def _imu_sites(model: mujoco.MjModel, body: int) -> list[int]:
    """Returns the sites of a body's velocimeters that have its axes, but not its origin."""
    sites = model.sensor_objid[model.sensor_type == int(_SENSOR.mjSENS_VELOCIMETER)]
    is_aligned = (model.site_bodyid[sites] == body) & (model.site_quat[sites, 0] > 1 - 1e-6)
    return np.unique(sites[is_aligned & model.site_pos[sites].any(axis=1)]).tolist()


def _of_inputs(rows: Excerpt) -> Iterator[Quantity]:
    if "action" in rows:
        yield Quantity(ACTION, rows.given_names("action"), rows["action"])
    named = [name for name in rows.names if name.startswith("commands/")]
    for channel in (name for name in (COMMAND, channels.COMMAND_GOAL, *named) if name in rows):
        name, parts = channel.replace("commands/", "command_"), rows.given_names(channel)
        yield Quantity(name, parts, rows[channel])
        # mjlab draws the next command after the row is taken, and before it is observed.
        yield Quantity(name, parts, earlier(rows[channel], -1), lag=-1.0)
    for channel in ("ctrl", "act"):
        yield Quantity(channel, rows.given_names(channel), rows[channel])
    model, places = rows.origin.models.nominal, rows["mocap_pos"]
    for body in np.flatnonzero(model.body_mocapid >= 0)[:_MAX_OBJECTS].tolist():
        place = places[..., 3 * model.body_mocapid[body] :][..., :3]
        yield Quantity(f"{labels.name_of(model, 'body', body)}_pos", _XYZ, place)

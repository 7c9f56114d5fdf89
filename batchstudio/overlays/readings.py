"""The `contacts` and `sensors` overlays: the forces on a model, and what its sensors read."""

import math
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.history.base_history import Frame
from batchstudio.history.model import anatomy
from batchstudio.overlays.canvas import Canvas

CONTACT = (1.0, 0.9, 0.05, 1.0)
# The arrow length for a force equal to the weight of all moving bodies, in mean body sizes.
_WEIGHT_LENGTH = 6.0
_EARTH_GRAVITY = 9.81

SITE = (0.1, 0.8, 0.85, 1.0)
TOUCHED = RAY = (1.0, 0.25, 0.2, 1.0)
FORCE = (1.0, 0.55, 0.1, 1.0)
VELOCITY = (0.95, 0.85, 0.15, 1.0)
ROTATION = (0.75, 0.35, 0.95, 1.0)
ACCELERATION = (0.95, 0.4, 0.65, 1.0)

_SENSOR, _OBJECT = mujoco.mjtSensor, mujoco.mjtObj
# The arrays of `MjData` that place each kind of object to which a sensor can be attached.
_POSES = {
    int(_OBJECT.mjOBJ_SITE): ("site_xpos", "site_xmat"),
    int(_OBJECT.mjOBJ_BODY): ("xipos", "ximat"),
    int(_OBJECT.mjOBJ_XBODY): ("xpos", "xmat"),
    int(_OBJECT.mjOBJ_GEOM): ("geom_xpos", "geom_xmat"),
    int(_OBJECT.mjOBJ_CAMERA): ("cam_xpos", "cam_xmat"),
}


class _Vector(NamedTuple):
    """How a sensor's three numbers are drawn as an arrow.

    Attributes:
        is_local: Whether they are in the frame of the sensor's site.
        length: The arrow's length for a reading of 1, in sizes of a body. A force has None, since
            it is scaled as contacts are.
    """

    rgba: tuple[float, ...]
    is_local: bool
    length: float | None


_VECTORS = {
    int(_SENSOR.mjSENS_FORCE): _Vector(FORCE, True, None),
    int(_SENSOR.mjSENS_VELOCIMETER): _Vector(VELOCITY, True, 4.0),
    int(_SENSOR.mjSENS_FRAMELINVEL): _Vector(VELOCITY, False, 4.0),
    int(_SENSOR.mjSENS_GYRO): _Vector(ROTATION, True, 1.5),
    int(_SENSOR.mjSENS_FRAMEANGVEL): _Vector(ROTATION, False, 1.5),
    int(_SENSOR.mjSENS_ACCELEROMETER): _Vector(ACCELERATION, True, 0.3),
    int(_SENSOR.mjSENS_FRAMELINACC): _Vector(ACCELERATION, False, 0.3),
}


def contacts(frame: Frame, canvas: Canvas) -> None:
    """Draws each normal force from its contact, as it acts on the body that moves."""
    # The scale comes from the nominal model, so that the arrows of different envs can be compared.
    found, model = frame.contacts, frame.nominal_model
    second_is_static = model.body_treeid[model.geom_bodyid[found.geom[:, 1]]] < 0
    lengths = canvas.settings.contact_scale * _metres_per_newton(model) * found.normal_force
    tips = found.pos + np.where(second_is_static, -lengths, lengths)[:, None] * found.normal
    canvas.arrow(found.pos, tips, 0.09 * anatomy.body_size(model), CONTACT)
    if found.source != frame.backend:
        canvas.note("The contacts are C MuJoCo's, for the same state.")
    if frame.origin.has_ghost:
        canvas.note("The ghost has no arrows. Plot the contact force to compare the two.")
    if found.note:
        canvas.note(found.note)
    elif not len(found.pos):
        canvas.note("Nothing is in contact at this step.")


def sensors(frame: Frame, canvas: Canvas) -> None:
    """Draws where each of the model's sensors is, and what it reads."""
    model, data = frame.model, frame.data
    attached = np.flatnonzero(np.isin(model.sensor_objtype, list(_POSES))).tolist()
    if not attached:
        canvas.note("This model has no sensor on a site, a body, a geom or a camera.")
        return
    readings = frame.channels.get("sensordata")
    if readings is None or readings.shape != data.sensordata.shape:
        readings = data.sensordata
        canvas.note("The sensors' readings are C MuJoCo's, for the same state.")
    size = anatomy.body_size(frame.nominal_model)
    places = set()
    for sensor in attached:
        kind, first = int(model.sensor_type[sensor]), model.sensor_adr[sensor]
        reading = readings[first : first + model.sensor_dim[sensor]]
        pos, mat = _pose(data, model.sensor_objtype[sensor], model.sensor_objid[sensor])
        places.add(tuple(pos))
        if vector := _VECTORS.get(kind):
            axes = mat if vector.is_local else np.eye(3)
            if model.sensor_refid[sensor] >= 0:
                _, axes = _pose(data, model.sensor_reftype[sensor], model.sensor_refid[sensor])
            scale = size * vector.length if vector.length else _metres_per_newton(model)
            tip = pos + canvas.settings.sensor_scale * scale * (axes @ reading)
            canvas.arrow(pos, tip, 0.05 * size, vector.rgba)
        elif kind == int(_SENSOR.mjSENS_TOUCH) and reading[0] > 0:
            canvas.sphere(pos, 0.3 * size, TOUCHED)
        elif kind == int(_SENSOR.mjSENS_RANGEFINDER) and _is_distance(model, sensor, reading):
            hit = pos + reading[0] * mat[:, 2]
            canvas.wire(pos, hit, 0.02 * size, RAY)
            canvas.sphere(hit, 0.1 * size, RAY)
    canvas.sphere(sorted(places), 0.16 * size, SITE)


@anatomy.per_model
def _metres_per_newton(model: mujoco.MjModel) -> float:
    mass = model.body_mass[model.body_treeid >= 0].sum() or 1.0
    gravity = np.linalg.norm(model.opt.gravity) or _EARTH_GRAVITY
    return float(_WEIGHT_LENGTH * anatomy.body_size(model) / (mass * gravity))


def _pose(data: mujoco.MjData, kind: int, index: int) -> tuple[np.ndarray, np.ndarray]:
    pos, mat = (getattr(data, name)[index] for name in _POSES[int(kind)])
    return pos, mat.reshape(3, 3)


def _is_distance(model: mujoco.MjModel, sensor: int, reading: np.ndarray) -> bool:
    """Returns whether a rangefinder is one ray from a site, and that ray has hit something."""
    is_on_site = model.sensor_objtype[sensor] == int(_OBJECT.mjOBJ_SITE)
    gives_distance = model.sensor_intprm[sensor, 0] & 1 << int(
        mujoco.mjtRayDataField.mjRAYDATA_DIST
    )
    return bool(is_on_site and gives_distance and 0 <= reading[0] < math.inf)

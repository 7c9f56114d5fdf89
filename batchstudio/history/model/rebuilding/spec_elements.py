"""Adds to a spec the parts of a stored model that refer to its bodies, such as the actuators.

As with the bodies, the spec gets only the values that decide the layout of the compiled model.
"""

import math

import mujoco
import numpy as np

from batchstudio.history.model import model_arrays, translation
from batchstudio.history.model.model_arrays import StoredModel

# The members of `mjtObj` that are not spelled like the prefix of their fields.
_KIND_OF_OBJECT = {
    "xbody": "body",
    "joint": "jnt",
    "camera": "cam",
    "texture": "tex",
    "material": "mat",
    "equality": "eq",
}
_KIND_OF_TRANSMISSION = {
    "mjTRN_JOINT": "jnt",
    "mjTRN_JOINTINPARENT": "jnt",
    "mjTRN_SLIDERCRANK": "site",
    "mjTRN_TENDON": "tendon",
    "mjTRN_SITE": "site",
    "mjTRN_BODY": "body",
}
_KIND_OF_EQUALITY = {"mjEQ_JOINT": "jnt", "mjEQ_TENDON": "tendon", "mjEQ_FLEX": "flex"}


def add_elements(spec: mujoco.MjSpec, stored: StoredModel) -> None:
    """Adds pairs, excludes, equalities, tendons, actuators, sensors, custom data and keyframes."""
    adders = {
        "pair": _add_pair,
        "exclude": _add_exclude,
        "eq": _add_equality,
        "tendon": _add_tendon,
        "actuator": _add_actuator,
        "sensor": _add_sensor,
        "numeric": _add_numeric,
        "text": _add_text,
        "tuple": _add_tuple,
    }
    for kind, add in adders.items():
        for index in stored.ids(kind):
            add(spec, stored, index).name = stored.spec_name(kind, index)
    for index in stored.ids("key"):
        spec.add_key().name = stored.spec_name("key", index)


def _kind_of(object_type: int) -> str:
    word = str(mujoco.mjtObj(object_type).name).removeprefix("mjOBJ_").lower()
    return _KIND_OF_OBJECT.get(word, word)


def _add_pair(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsPair:
    pair = spec.add_pair()
    pair.geomname1 = stored.spec_name("geom", stored["pair_geom1"][index])
    pair.geomname2 = stored.spec_name("geom", stored["pair_geom2"][index])
    stored.copy_to(pair, index, adhesion="pair_adhesion")
    return pair


def _add_exclude(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsExclude:
    exclude = spec.add_exclude()
    signature = int(stored["exclude_signature"][index])
    exclude.bodyname1 = stored.spec_name("body", (signature >> 16) & 0xFFFF)
    exclude.bodyname2 = stored.spec_name("body", signature & 0xFFFF)
    return exclude


def _add_equality(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsEquality:
    equality = spec.add_equality()
    if stored["eq_type"][index] == translation.UNKNOWN:
        # After compiling, this stand-in is made to connect the world to itself.
        equality.type = mujoco.mjtEq.mjEQ_CONNECT
        equality.objtype = mujoco.mjtObj.mjOBJ_BODY
        equality.name1 = stored.spec_name("body", 1)
        return equality
    equality.type = mujoco.mjtEq(stored["eq_type"][index])
    equality.objtype = mujoco.mjtObj(stored["eq_objtype"][index])
    kind = _KIND_OF_EQUALITY.get(equality.type.name) or _kind_of(stored["eq_objtype"][index])
    equality.name1 = stored.spec_name(kind, stored["eq_obj1id"][index])
    if (second := stored["eq_obj2id"][index]) >= 0:
        equality.name2 = stored.spec_name(kind, second)
    return equality


def _add_tendon(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsTendon:
    tendon = spec.add_tendon()
    stored.copy_to(tendon, index, armature="tendon_armature")
    # A sensor of a limit compiles only if there is one. The stored limits are written later.
    tendon.range = (0, 1)
    if hasattr(tendon, "springyield") and "tendon_plasticadr" in stored:
        # A spring that can yield has a share of the state. That and capstan friction both need a
        # stiffness to compile.
        tendon.springyield = float(stored["tendon_plasticadr"][index] >= 0)
        tendon.stiffness[0] = 1
    start = int(stored["tendon_adr"][index])
    for wrap in range(start, start + int(stored["tendon_num"][index])):
        wrap_type = mujoco.mjtWrap(stored["wrap_type"][wrap]).name
        target = stored["wrap_objid"][wrap]
        parameter = float(stored["wrap_prm"][wrap])
        if wrap_type == "mjWRAP_JOINT":
            added = tendon.wrap_joint(stored.spec_name("jnt", target), parameter)
        elif wrap_type == "mjWRAP_PULLEY":
            added = tendon.wrap_pulley(parameter)
        elif wrap_type == "mjWRAP_SITE":
            added = tendon.wrap_site(stored.spec_name("site", target))
        elif wrap_type == "mjWRAP_SPOOL":
            added = tendon.wrap_geom(stored.spec_name("geom", target), "")
            # The real number of turns is in `wrap_prm`, which is written after compiling.
            added.turns = 0
        else:
            side = stored.spec_name("site", round(parameter)) if parameter >= 0 else ""
            added = tendon.wrap_geom(stored.spec_name("geom", target), side)
        stored.copy_to(added, wrap, capstan="wrap_capstan")
    return tendon


def _add_actuator(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsActuator:
    actuator = spec.add_actuator()
    actuator.dyntype = mujoco.mjtDyn(stored["actuator_dyntype"][index])
    actuator.gaintype = mujoco.mjtGain(stored["actuator_gaintype"][index])
    actuator.biastype = mujoco.mjtBias(stored["actuator_biastype"][index])
    stored.copy_to(
        actuator,
        index,
        actdim="actuator_actnum",
        actearly="actuator_actearly",
        dynprm="actuator_dynprm",
        gainprm="actuator_gainprm",
        biasprm="actuator_biasprm",
        cranklength="actuator_cranklength",
        armature="actuator_armature",
    )
    if _takes_input_signature(actuator.gaintype.name):
        stored.copy_to(actuator, index, ctrlspec="actuator_ctrlspec")
    if hasattr(actuator, "damping") and "actuator_damping" in stored:
        # From this the compiler finds the joints and tendons that an actuator damps.
        actuator.damping = [
            stored["actuator_damping"][index],
            *stored["actuator_dampingpoly"][index],
        ]
    _copy_history(actuator, stored, "actuator", index)

    transmission = mujoco.mjtTrn(stored["actuator_trntype"][index])
    target, second = stored["actuator_trnid"][index]
    if transmission.name == "mjTRN_SO3":
        # The compiler makes this from a ball joint, or from a site with a reference site.
        transmission = mujoco.mjtTrn.mjTRN_SITE if second >= 0 else mujoco.mjtTrn.mjTRN_JOINT
    actuator.trntype = transmission
    actuator.target = stored.spec_name(_KIND_OF_TRANSMISSION[transmission.name], target)
    if transmission == mujoco.mjtTrn.mjTRN_SLIDERCRANK:
        actuator.slidersite = stored.spec_name("site", second)
    elif transmission == mujoco.mjtTrn.mjTRN_SITE and second >= 0:
        actuator.refsite = stored.spec_name("site", second)
    return actuator


def _takes_input_signature(gain_type: str) -> bool:
    """Returns whether this MuJoCo lets an actuator of that type say what its controls are."""
    if gain_type in ("mjGAIN_SO3", "mjGAIN_PID"):
        return True
    if gain_type == "mjGAIN_DCMOTOR":
        return translation.RUNNING >= (3, 12)
    # For other types it is only a label. Versions that have this member accept one.
    return "mjINPUT_PRESSURE" in model_arrays.installed_enums().get("mjtCtrlInput", {})


def _add_sensor(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsSensor:
    sensor = spec.add_sensor()
    sensor.type = mujoco.mjtSensor(stored["sensor_type"][index])
    sensor.datatype = mujoco.mjtDataType(stored["sensor_datatype"][index])
    sensor.needstage = mujoco.mjtStage(stored["sensor_needstage"][index])
    stored.copy_to(sensor, index, dim="sensor_dim", intprm="sensor_intprm")
    for role in ("obj", "ref"):
        object_type = stored[f"sensor_{role}type"][index]
        target = stored[f"sensor_{role}id"][index]
        if object_type != int(mujoco.mjtObj.mjOBJ_UNKNOWN) and target >= 0:
            setattr(sensor, f"{role}type", mujoco.mjtObj(object_type))
            setattr(sensor, f"{role}name", stored.spec_name(_kind_of(object_type), target))
    is_rangefinder = sensor.type == mujoco.mjtSensor.mjSENS_RANGEFINDER
    if is_rangefinder and hasattr(mujoco, "mjtRayDataField") and not sensor.intprm[0]:
        # Before there was a choice, a rangefinder reported the distance.
        sensor.intprm[0] = 1 << int(mujoco.mjtRayDataField.mjRAYDATA_DIST)
    _check_readings(sensor, stored, index)
    _copy_history(sensor, stored, "sensor", index)
    return sensor


def _check_readings(sensor: mujoco.MjsSensor, stored: StoredModel, index: int) -> None:
    """Refuses a count of rays or contacts for which the compiler would allocate any amount."""
    readings = 0
    if sensor.type.name == "mjSENS_CONTACT":
        readings = sensor.intprm[2]
    elif sensor.type.name == "mjSENS_RANGEFINDER" and sensor.objtype.name == "mjOBJ_CAMERA":
        readings = math.prod(stored["cam_resolution"][stored["sensor_objid"][index]].tolist())
    if not 0 <= readings <= sensor.dim:
        raise model_arrays.damaged(f"sensor {index} has more readings than its sensor_dim")


def _copy_history(
    element: mujoco.MjsActuator | mujoco.MjsSensor, stored: StoredModel, kind: str, index: int
) -> None:
    """Sizes the buffer of past values that a delay needs."""
    if hasattr(element, "nsample") and f"{kind}_history" in stored:
        element.nsample, element.interp = stored[f"{kind}_history"][index].tolist()
        if element.nsample * getattr(element, "dim", 1) > stored["nhistory"]:
            raise model_arrays.damaged(f"its {kind}_history does not fit its nhistory")


def _add_numeric(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsNumeric:
    numeric = spec.add_numeric()
    data = stored.rows("numeric_data", stored["numeric_adr"][index], stored["numeric_size"][index])
    numeric.size = len(data)
    return numeric


def _add_text(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsText:
    text = spec.add_text()
    data = stored.rows("text_data", stored["text_adr"][index], stored["text_size"][index] - 1)
    text.data = data.tobytes().decode(errors="replace")
    return text


def _add_tuple(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsTuple:
    rows = stored["tuple_adr"][index], stored["tuple_size"][index]
    types = stored.rows("tuple_objtype", *rows).tolist()
    targets = stored.rows("tuple_objid", *rows)
    added = spec.add_tuple()
    added.objtype = types
    added.objname = [
        stored.spec_name(_kind_of(object_type), target)
        for object_type, target in zip(types, targets, strict=True)
    ]
    added.objprm = np.zeros(len(types)).tolist()
    return added

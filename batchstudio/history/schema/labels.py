"""Names for the numbers in a channel or in a model's field, after its joints, bodies and so on."""

import math
from typing import Any

import mujoco

_XYZ = ("x", "y", "z")
_QUAT, _SPIN = ("qw", "qx", "qy", "qz"), ("rx", "ry", "rz")
# By the type of joint: free, ball, slide, hinge.
_QPOS, _DOFS = (_XYZ + _QUAT, _QUAT, ("",), ("",)), (_XYZ + _SPIN, _SPIN, ("",), ("",))
_OWNERS = {"jnt": "joint", "cam": "camera", "mat": "material", "eq": "equality"}
_KINDS = {"body", "geom", "site", "actuator", "tendon", "pair", "light", "sensor", *_OWNERS}
_FRICTIONS = ("friction", "torsional friction", "rolling friction")


def components(model: Any, channel: str, shape: tuple[int, ...]) -> list[str]:
    """Returns a name for each number of a channel. One that is not known goes by its index."""
    names: list[str] = []
    if channel == "qpos":
        names = _of_joints(model, _QPOS)
    elif channel in ("qvel", "qacc", "qacc_warmstart") or channel.startswith("qfrc_"):
        names = _of_joints(model, _DOFS)
    elif channel in ("ctrl", "action", "actuator_force"):
        names = _objects(model, "actuator", len(model.actuator_trntype))
    elif channel == "act":
        names = _repeated(model, "actuator", model.actuator_actnum)
    elif channel == "sensordata":
        names = _repeated(model, "sensor", model.sensor_dim)
    elif channel == "xfrc_applied":
        names = [
            f"{b}.{axis}" for b in _objects(model, "body", model.nbody) for axis in _XYZ + _SPIN
        ]
    elif channel == "command":
        names = ["forward", "left", "turn"][: max(math.prod(shape), 2)]
    return names if len(names) == math.prod(shape) else list(map(str, range(math.prod(shape))))


def parameter(model: Any, field: str, index: tuple[int, ...]) -> str:
    """Returns words for one number of a model, such as `friction of foot_fl`."""
    kind, _, what = field.partition("_")
    if field in ("qpos0", "qpos_spring"):
        return f"{field} of {_of_joints(model, _QPOS)[index[0]]}"
    if not index or kind not in (*_KINDS, "dof"):
        return field + (f"{list(index)}" if index else "")
    if field == "geom_friction":
        what = _FRICTIONS[index[1]]
    elif index[1:]:
        what += f" {_XYZ[index[1]]}" if what.endswith("pos") else f"{list(index[1:])}"
    owner = _of_joints(model, _DOFS)[index[0]] if kind == "dof" else _name(model, kind, index[0])
    return f"{what} of {owner}"


def _name(model: Any, kind: str, index: int) -> str:
    kind = _OWNERS.get(kind, kind)
    return mujoco.mj_id2name(model, mujoco.mju_str2Type(kind), index) or f"{kind}{index}"


def _objects(model: Any, kind: str, count: int) -> list[str]:
    return [_name(model, kind, index) for index in range(count)]


def _repeated(model: Any, kind: str, sizes: Any) -> list[str]:
    pairs = zip(_objects(model, kind, len(sizes)), sizes.tolist(), strict=True)
    return [f"{name}.{i}" if size > 1 else name for name, size in pairs for i in range(size)]


def _of_joints(model: Any, parts: tuple[tuple[str, ...], ...]) -> list[str]:
    """A free joint with no name goes by its body's."""
    names = []
    for joint, kind in enumerate(model.jnt_type.tolist()):
        name = _name(model, "jnt", joint)
        if kind == 0 and not model.joint(joint).name:
            name = _name(model, "body", model.jnt_bodyid[joint])
        names += [f"{name}.{part}" if part else name for part in parts[kind]]
    return names

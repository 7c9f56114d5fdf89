"""Names each number of a channel or of a model's field, using the names of joints and bodies."""

import math
from collections.abc import Callable, Mapping, Sequence

import mujoco
import numpy as np

from batchstudio.history.schema import channels

_XYZ = ("x", "y", "z")
_QUAT = ("qw", "qx", "qy", "qz")
_ROTATION = ("rx", "ry", "rz")
# The suffixes of a joint's numbers, indexed by the type of joint: free, ball, slide, hinge.
_QPOS = (_XYZ + _QUAT, _QUAT, ("",), ("",))
_DOFS = (_XYZ + _ROTATION, _ROTATION, ("",), ("",))
_DOF_CHANNELS = ("qvel", "qacc", "qacc_warmstart", channels.PUSH, channels.RESET_QVEL)
_FREE_JOINT = int(mujoco.mjtJoint.mjJNT_FREE)
# The kinds of object whose fields have an abbreviated prefix.
_FULL_NAMES = {"jnt": "joint", "cam": "camera", "mat": "material", "eq": "equality"}
_PREFIXES = {name: prefix for prefix, name in _FULL_NAMES.items()}
_KINDS = {"body", "geom", "site", "actuator", "tendon", "pair", "light", "sensor", *_FULL_NAMES}
_FRICTIONS = ("friction", "torsional friction", "rolling friction")

Namer = Callable[[str, tuple[int, ...]], list[str]]
"""`fn(channel, shape)`, which returns a name for each number of a channel."""


def components(
    model: mujoco.MjModel, own: Mapping[str, Sequence[str]], channel: str, shape: tuple[int, ...]
) -> list[str]:
    """Returns a name for each number of a channel. If names are not known, it uses indices.

    `own` has the task's names for some channels, which replace the model's.
    """
    names: list[str] = []
    if channel in own:
        names = list(own[channel])
    elif channel in ("qpos", channels.COMMAND_QPOS, channels.ORIGINAL_QPOS, channels.RESET_QPOS):
        names = _of_joints(model, _QPOS)
    elif channel in _DOF_CHANNELS or channel.startswith("qfrc_"):
        names = _of_joints(model, _DOFS)
    elif channel in ("ctrl", "action", "saturation"):
        names = _objects(model, "actuator")
    elif channel in (channels.JOINT_TARGET, channels.JOINT_TORQUE):
        names = _of_joints(model, ((), (), ("",), ("",)))
    elif channel == "actuator_force":
        names = _repeated(model, "actuator", force_outputs(model))
    elif channel == "xpos":
        names = [f"{body}.{axis}" for body in _objects(model, "body") for axis in _XYZ]
    elif channel == "act":
        names = _repeated(model, "actuator", model.actuator_actnum)
    elif channel == "sensordata":
        names = _repeated(model, "sensor", model.sensor_dim)
    elif channel == "xfrc_applied":
        names = [f"{body}.{axis}" for body in _objects(model, "body") for axis in _XYZ + _ROTATION]
    elif channel == channels.COMMAND_GOAL:
        names = list(_XYZ)
    elif channel == "command":
        names = ["forward", "left", "turn"][: max(math.prod(shape), 2)]
    size = math.prod(shape)
    return names if len(names) == size else [str(index) for index in range(size)]


def of_task(task: object) -> dict[str, list[str]]:
    """Returns the names that a task has for the numbers of its channels, if it has any."""
    given = getattr(task, "component_names", None)
    entries = given.items() if isinstance(given, Mapping) else ()
    return {
        str(key): list(map(str, names)) for key, names in entries if isinstance(names, Sequence)
    }


def parameter(model: mujoco.MjModel, field: str, index: tuple[int, ...]) -> str:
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
    owner = _of_joints(model, _DOFS)[index[0]] if kind == "dof" else name_of(model, kind, index[0])
    return f"{what} of {owner}"


def owners(model: mujoco.MjModel, field: str) -> list[str]:
    """Returns a name for each row of a field, such as the joints' for `dof_damping`, if it can."""
    kind = field.partition("_")[0]
    if kind == "dof":
        return [name_of(model, "joint", joint) for joint in model.dof_jntid.tolist()]
    return _objects(model, kind) if kind in _KINDS else []


def force_outputs(model: mujoco.MjModel) -> np.ndarray:
    """Returns how many numbers of `actuator_force` each actuator has. Older MuJoCo has one."""
    return getattr(model, "actuator_outnum", np.ones(len(model.actuator_trntype), int))


def name_of(model: mujoco.MjModel, kind: str, index: int) -> str:
    """Returns an object's name, or its kind and number if it has none."""
    return given_name(model, kind, index) or f"{_FULL_NAMES.get(kind, kind)}{index}"


def given_name(model: mujoco.MjModel, kind: str, index: int) -> str:
    """Returns an object's name, or "". MuJoCo's own `name` raises if that is not UTF-8."""
    return read_name(model.names, _addresses(model, kind)[index])


def given_names(model: mujoco.MjModel, kind: str) -> list[str]:
    """Returns `given_name` for each object of a kind, such as `body`."""
    return read_names(model.names, _addresses(model, kind))


def names_or_ids(model: mujoco.MjModel, kind: str) -> list[str]:
    """Returns the name of each object of a kind, or its id as text if it has none."""
    return [name or str(index) for index, name in enumerate(given_names(model, kind))]


def read_names(names: bytes, addresses: np.ndarray) -> list[str]:
    return [read_name(names, start) for start in addresses.tolist()]


def read_name(names: bytes, start: int) -> str:
    """Returns the name at an address in a model's `names`. Escapes keep different names apart."""
    return names[start : names.index(0, start)].decode(errors="backslashreplace")


def _addresses(model: mujoco.MjModel, kind: str) -> np.ndarray:
    return getattr(model, f"name_{_PREFIXES.get(kind, kind)}adr")


def _objects(model: mujoco.MjModel, kind: str) -> list[str]:
    return [name_of(model, kind, index) for index in range(len(_addresses(model, kind)))]


def _repeated(model: mujoco.MjModel, kind: str, sizes: np.ndarray) -> list[str]:
    """Returns a name for each number of objects that have `sizes` numbers each."""
    pairs = zip(_objects(model, kind), sizes.tolist(), strict=True)
    return [f"{name}.{i}" if size > 1 else name for name, size in pairs for i in range(size)]


def _of_joints(model: mujoco.MjModel, parts: tuple[tuple[str, ...], ...]) -> list[str]:
    """Returns a name for each number of each joint. An unnamed free joint uses its body's name."""
    names = []
    for joint, kind in enumerate(model.jnt_type.tolist()):
        name = name_of(model, "jnt", joint)
        if kind == _FREE_JOINT and not given_name(model, "jnt", joint):
            name = name_of(model, "body", model.jnt_bodyid[joint])
        names += [f"{name}.{part}" if part else name for part in parts[kind]]
    return names

"""Says what each column of a table holds, by its name."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.schema import labels
from batchstudio.history.schema.channels import JOINT_TARGET, JOINT_TORQUE

TIME, NANOSECONDS = "time", "nanoseconds"
JOINT_POS, JOINT_VEL = "joint_pos", "joint_vel"
BASE_POS, BASE_QUAT, BASE_ANG_VEL = "base_pos", "base_quat", "base_ang_vel"
BASE_EULER, NUMBERED_QUAT = "base_euler", "numbered_quat"
OF_JOINTS = JOINT_POS, JOINT_VEL, JOINT_TARGET, JOINT_TORQUE
VECTORS = "obs", "action", "command", "qpos", "qvel", "ctrl"
"""The channels whose columns are numbered, as in `obs_0`."""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_POSITION = _set("pos position positions q qpos qj angle angles")
_VELOCITY = _set("vel velocity velocities dq qd qdot qvel dqj v speed")
_TARGET = _set("target targets tgt cmd command commanded des desired ref reference setpoint goal")
_TORQUE = _set("tau torque torques effort trq force")
_FILLERS = _set("joint joints motor dof state states meas measured actual est estimated fb robot")
# A column with one of these words holds something else of its joint.
_OTHER = _set(
    "kp kd ki gain stiffness damping temp temperature current voltage power err error raw min max "
    "limit default offset mode status action actions obs acc accel acceleration ddq qacc ctrl "
    "contact ff prev last"
)
_DEGREE = math.pi / 180
_UNITS = dict.fromkeys(_set("rad radians m s sec nm n rps"), 1.0) | {
    **dict.fromkeys(_set("deg degree degrees dps"), _DEGREE),
    "rpm": math.tau / 60,
    "mm": 1e-3,
    "cm": 1e-2,
}
_TIME_UNITS = {
    **dict.fromkeys(_set("s sec secs seconds"), 1.0),
    **dict.fromkeys(_set("ms msec millis milliseconds"), 1e-3),
    **dict.fromkeys(_set("us usec micros microseconds"), 1e-6),
    **dict.fromkeys(_set("ns nsec nsecs nanos nanosec nanoseconds"), 1e-9),
}
# Of several clocks, the first is taken.
_CLOCKS = "time", "t", "timestamp", "stamp", "datetime", "elapsed"
_OF_CLOCK = _set("sim wall ros header unix epoch utc robot host date")
_BASE = _set("base root body trunk torso pelvis imu odom mocap floating free freejoint")
_OF_BASE = _BASE | _FILLERS | _set("pose world w link data field")
_QUATERNION = _set("quat quaternion orientation ori rot rotation q")
_GYRO = _set("gyro gyroscope gyr omega angvel")
# The doubt that an unknown word before a joint's name adds. A bare name has a doubt of 1.
_STRANGE = 2
_ANGLES = "roll", "pitch", "yaw"
_VECTOR_NAMES = {"observation": "obs", "observations": "obs", "actions": "action", "cmd": "command"}


class ColumnMeaning(NamedTuple):
    """What a column holds.

    Attributes:
        quantity: One of this module's constants.
        index: Its place among the model's hinges and slides, or else in its vector.
        scale: What takes it to SI units, or None if its name has no unit.
        doubt: Of two columns with one meaning, that with the lower is taken.
    """

    quantity: str
    index: int  # pyright: ignore[reportIncompatibleMethodOverride]
    scale: float | None = None
    doubt: int = 0


def scalar_joints(model: mujoco.MjModel) -> np.ndarray:
    """Returns the ids of the hinges and slides."""
    kinds = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
    return np.flatnonzero(np.isin(model.jnt_type, kinds))


def joint_names(model: mujoco.MjModel) -> list[str]:
    return [labels.name_of(model, "joint", joint) for joint in scalar_joints(model).tolist()]


def meanings(model: mujoco.MjModel, names: Sequence[str]) -> dict[int, ColumnMeaning]:
    """Returns the meaning of each column that has one. No two have the same."""
    spellings = _spellings(joint_names(model))
    rivals = collections.defaultdict[tuple[str, int], list[tuple[int, int, ColumnMeaning]]](list)
    for column, name in enumerate(names):
        words = words_of(name)
        of_joint = _of_joint(words, spellings)
        other = _of_clock(words) or _numbered(words) or _of_base(words)
        # `gyro_x` is not the joint `x` of a robot named `gyro`.
        if found := of_joint if of_joint and of_joint.doubt < _STRANGE else other or of_joint:
            rivals[found.quantity, found.index].append((found.doubt, column, found))
    chosen = {}
    for (quantity, _), each in rivals.items():
        (doubt, column, meaning), *others = sorted(each)
        # ROS keeps a time stamp as seconds and nanoseconds.
        if quantity == TIME and others and (meaning.scale, others[0][2].scale) == (1, 1e-9):
            chosen[others[0][1]] = ColumnMeaning(NANOSECONDS, 0, 1e-9)
        elif quantity != TIME and others and others[0][0] == doubt:
            raise errors.Error(
                f"The columns {names[column]!r} and {names[others[0][1]]!r} both seem to hold the "
                f"same {quantity}. Rename or delete one of them."
            )
        chosen[column] = meaning
    return dict(sorted(chosen.items()))


def words_of(name: str) -> list[str]:
    """Splits a name at its punctuation, its digits and its changes of case."""
    name = name.replace("\xb0", " deg").replace("\xb5", "u").replace("\u03bc", "u")
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())


def _spellings(names: Sequence[str]) -> dict[str, int]:
    """Returns the joint that each spelling stands for. One that fits two joints is left out."""
    whole = [words_of(name) for name in names]
    local = [words_of(name.rpartition("/")[2]) for name in names]
    # All names may begin with the robot's, as in `go1_FL_hip`.
    alike = itertools.takewhile(lambda words: len({*words}) == 1, zip(*local, strict=False))
    shared = len(list(alike)) if len(names) > 1 else 0
    forms = [whole, local, [words[shared:] for words in local]]
    forms += [[[word for word in words if word != "joint"] for words in form] for form in forms]
    found: dict[str, int] = {}
    for number, form in enumerate(forms):
        texts = ["".join(words) for words in form]
        for index, text in enumerate(texts):
            # What is left of `joint1` would match `obs_1` and `motor_1`.
            if texts.count(text) == 1 and (number == 0 or not text.isdigit()):
                found.setdefault(text, index)
    return found


def _spans(count: int) -> Iterator[tuple[int, int]]:
    """Yields the runs of so many words, the longest first."""
    for length in range(count, 0, -1):
        for start in range(count - length + 1):
            yield start, start + length


def _of_joint(words: list[str], spellings: dict[str, int]) -> ColumnMeaning | None:
    for start, stop in _spans(min(len(words), 32)):
        joint = spellings.get("".join(words[start:stop]))
        if joint is not None and (found := _quantity(joint, words[:start], words[stop:])):
            return found
    return None


def _quantity(joint: int, before: list[str], after: list[str]) -> ColumnMeaning | None:
    """Returns what the words around a joint's name mean."""
    known = _POSITION | _VELOCITY | _TARGET | _TORQUE | _FILLERS | _UNITS.keys()
    words = {*before, *after}
    # An unknown word may be the robot's name if it comes first, but not if it follows the joint's.
    strange = words - known
    if words & (_OTHER | _BASE - {"body"}) or not known.issuperset(after):
        return None
    is_rate = bool(words & _VELOCITY or words & {"rpm", "dps", "rps"} or after[-1:] == ["s"])
    kinds = {JOINT_VEL: is_rate, JOINT_TARGET: words & _TARGET, JOINT_TORQUE: words & _TORQUE}
    named = [quantity for quantity, is_named in kinds.items() if is_named]
    if len(named) > 1:
        return None
    is_bare = not (named or words & _POSITION)
    return ColumnMeaning(
        named[0] if named else JOINT_POS, joint, _scale(after), _STRANGE * len(strange) + is_bare
    )


def _scale(words: Sequence[str]) -> float | None:
    units = [_UNITS[word] for word in words if word in _UNITS]
    return math.prod(units) if units else None


def _of_clock(words: list[str]) -> ColumnMeaning | None:
    clocks = [_CLOCKS.index(word) for word in words if word in _CLOCKS]
    units = [_TIME_UNITS[word] for word in words if word in _TIME_UNITS]
    others = {*words} - {*_CLOCKS, *_TIME_UNITS, "in"}
    if not others <= _OF_CLOCK or not (clocks or (units and len(words) == 1)):
        return None
    doubt = min(clocks, default=len(_CLOCKS)) + 10 * len(others)
    return ColumnMeaning(TIME, 0, units[0] if units else None, doubt)


def _numbered(words: list[str]) -> ColumnMeaning | None:
    words = [word for word in words if word != "policy"]
    if len(words) != 2 or not words[1].isdecimal():
        return None
    name = _VECTOR_NAMES.get(words[0], words[0])
    return ColumnMeaning(name, int(words[1])) if name in VECTORS else None


def _of_base(words: list[str]) -> ColumnMeaning | None:
    scale = _scale(words)
    words = [word for word in words if word not in _UNITS]
    if not words:
        return None
    *kind, last = words
    if re.fullmatch(r"q[wxyz]", last):
        kind, last = [*kind, "q"], last[1]
    # The usual names of an angular velocity have two words.
    text = re.sub(r"\bang(ular)? (vel|velocity|rate)\b", "gyro", " ".join(kind))
    rest = set(text.split()) - _OF_BASE
    # An IMU may sit in another frame than the base, so the base's own columns come first.
    doubt = int("imu" in kind)
    if last in _ANGLES and rest <= {"rpy", "euler", "angle"} | _QUATERNION:
        return ColumnMeaning(BASE_EULER, _ANGLES.index(last), scale, doubt)
    if rest and rest <= _QUATERNION and last in (*"wxyz", *"0123"):
        if last.isdigit():
            return ColumnMeaning(NUMBERED_QUAT, int(last), None, doubt) if kind != ["q"] else None
        return ColumnMeaning(BASE_QUAT, "wxyz".index(last), None, doubt)
    if last not in (*"xyz", *"012"):
        return None
    axis = "xyz012".index(last) % 3
    if rest and rest <= _GYRO:
        return ColumnMeaning(BASE_ANG_VEL, axis, scale, doubt)
    is_of_base = bool(_BASE.intersection(kind))
    is_position = rest <= {"pos", "position"} and "imu" not in kind
    if is_position and (is_of_base or last in "xyz") and (rest or is_of_base or not kind):
        return ColumnMeaning(BASE_POS, axis, scale, int(not is_of_base))
    return None

"""Short names for the parts of a solver's model, in place of world 0's long paths."""

import collections
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mujoco
import numpy as np

from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.schema import labels

if TYPE_CHECKING:
    from newton.solvers import SolverMuJoCo  # pyright: ignore[reportMissingImports]

_ENV_PATH = re.compile(r"^/?(World/(envs/env_\d+/)?)?")
_TRANSMISSIONS = {"JOINT": "jnt", "JOINTINPARENT": "jnt", "TENDON": "tendon", "BODY": "body"}

Names = dict[str, list[str]]
"""The names of the objects of some kinds, by the prefix of their fields, such as `jnt`."""


def short_names(solver: "SolverMuJoCo") -> Names:
    """Returns unique names for the objects of `solver.mj_model`, from Newton's labels."""
    model, newton = solver.mj_model, solver.model
    bodies = solver.mjc_body_to_newton.numpy()[0, 1:]
    names = {"body": shortest(["world", *(newton.body_label[body] for body in bodies)])}
    names["jnt"] = shortest(_joint_paths(solver))
    for kind in ("geom", "site"):
        # Newton puts the shape's index after its label.
        leaves = [re.sub(r"^.*/|_\d+$", "", each) for each in labels.given_names(model, kind)]
        owners = [names["body"][body] for body in getattr(model, f"{kind}_bodyid")]
        owners = ["static" if own == "world" else own for own in owners]
        # Such a label says less than the body's name does.
        is_bare = re.compile(r"(shape|mesh|geom|collisions?)?_?\d*").fullmatch
        pairs = zip(owners, leaves, strict=True)
        names[kind] = shortest([own if is_bare(leaf) else f"{own}/{leaf}" for own, leaf in pairs])
    names["tendon"] = shortest(labels.names_or_ids(model, "tendon"))
    names["actuator"] = _actuator_names(model, names)
    return names


def as_fields(model: mujoco.MjModel, names: Names) -> Fields:
    """Returns the fields that give a model these names."""
    text, fields = bytearray(model.names), {}
    for kind, own in names.items():
        addresses = []
        for name in own:
            addresses.append(len(text))
            text += name.encode() + b"\0"
        fields[f"name_{kind}adr"] = np.array(addresses, int)
    return fields | {"names": np.frombuffer(text, np.uint8)}


def shortest(paths: Sequence[str]) -> list[str]:
    """Returns the shortest end of each path that no other has. Equal paths are numbered."""
    parts = [tuple(_ENV_PATH.sub("", path).split("/")) for path in paths]
    ends = collections.Counter(each[start:] for each in set(parts) for start in range(len(each)))

    def end_of(own: tuple[str, ...]) -> tuple[str, ...]:
        return next((own[-n:] for n in range(1, len(own)) if ends[own[-n:]] == 1), own)

    return numbered(["/".join(end_of(each)) or "unnamed" for each in parts])


def numbered(names: Sequence[str]) -> list[str]:
    """Returns the names, with a number after each that has come before."""
    taken, counts, found = set(names), collections.Counter[str](), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name}_{counts[name]}" in taken:
            counts[name] += 1
        found.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
    return found


def _joint_paths(solver: "SolverMuJoCo") -> list[str]:
    """The axes of a joint that has several are `NAME:0` and so on, as in `ArticulationView`."""
    newton = solver.model
    joints = solver.mjc_jnt_to_newton_jnt.numpy()[0]
    axes = solver.mjc_jnt_to_newton_dof.numpy()[0] - newton.joint_qd_start.numpy()[joints]
    counts = collections.Counter(joints)
    return [
        newton.joint_label[joint] + (f":{axis}" if counts[joint] > 1 else "")
        for joint, axis in zip(joints, axes, strict=True)
    ]


def _actuator_names(model: mujoco.MjModel, names: Names) -> list[str]:
    """Names each for what it drives. A velocity servo beside a position servo says what it is."""
    targets = []
    for index, own in enumerate(labels.given_names(model, "actuator")):
        transmission = mujoco.mjtTrn(model.actuator_trntype[index]).name.removeprefix("mjTRN_")
        kind = _TRANSMISSIONS.get(transmission, "site")
        targets.append(own or names[kind][model.actuator_trnid[index, 0]])
    counts = collections.Counter(targets)
    is_velocity = (model.actuator_biasprm[:, 1] == 0) & (model.actuator_biasprm[:, 2] < 0)
    return shortest(
        [
            f"{name}_velocity" if counts[name] > 1 and is_velocity[index] else name
            for index, name in enumerate(targets)
        ]
    )

"""Sorts a model's bodies into articulations, props and static bodies, and finds the robot."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar

import mujoco
import numpy as np

from batchstudio.history.schema import labels

_T = TypeVar("_T")
_TRN, _WRAP = mujoco.mjtTrn, mujoco.mjtWrap


def per_model(compute: Callable[[mujoco.MjModel], _T]) -> Callable[[mujoco.MjModel], _T]:
    """Caches a function's result for each `MjModel`, for as long as that model lives."""
    cache: weakref.WeakKeyDictionary[mujoco.MjModel, _T] = weakref.WeakKeyDictionary()

    @functools.wraps(compute)
    def cached(model: mujoco.MjModel) -> _T:
        try:
            return cache[model]
        except KeyError:
            return cache.setdefault(model, compute(model))

    return cached


@dataclasses.dataclass(frozen=True, eq=False)
class Anatomy:
    """The role of each body and geom of a model.

    An articulation is a tree with an actuator, or with a joint other than one free joint.

    Attributes:
        articulated: `[nbody]`, whether each body is part of an articulation.
        prop: `[nbody]`, whether each body is part of any other tree, or of a mocap body.
        kind: `[nbody]`, each body's semantic class. Static bodies are class 0.
        kind_names: A name for each class, from its first member.
        collides: `[ngeom]`, whether each geom can collide with anything.
    """

    articulated: np.ndarray
    prop: np.ndarray
    kind: np.ndarray
    kind_names: list[str]
    collides: np.ndarray


@per_model
def of(model: mujoco.MjModel) -> Anatomy:
    """Returns a model's anatomy.

    Pass the nominal model, so that a class does not depend on what was randomised.
    """
    tree = model.body_treeid
    jointed = tree[model.jnt_bodyid[model.jnt_type != mujoco.mjtJoint.mjJNT_FREE]]
    articulated = (tree >= 0) & np.isin(tree, [*jointed, *tree[_actuated_bodies(model)]])
    prop = ~articulated & ((tree >= 0) | (model.body_mocapid[model.body_rootid] >= 0))

    # A mocap body is in no tree, so it is grouped by its root body, under a negative number.
    owner = np.where(tree >= 0, tree, -1 - model.body_rootid)
    kind = np.zeros(model.nbody, int)
    kind_by_signature: dict[Hashable, int] = {}
    names = ["scenery"]
    for each in dict.fromkeys(owner[articulated | prop].tolist()):
        bodies = np.flatnonzero(owner == each)
        if articulated[bodies[0]]:
            signature, name = _articulation_signature(model, bodies)
        else:
            signature, name = _prop_signature(model, bodies)
        if signature not in kind_by_signature:
            kind_by_signature[signature] = len(names)
            names.append(name)
        kind[bodies] = kind_by_signature[signature]

    contype, conaffinity = model.geom_contype, model.geom_conaffinity
    any_contype = np.bitwise_or.reduce(contype)
    any_conaffinity = np.bitwise_or.reduce(conaffinity)
    matched = (contype & any_conaffinity) | (conaffinity & any_contype)
    paired = np.isin(np.arange(model.ngeom), [*model.pair_geom1, *model.pair_geom2])
    return Anatomy(articulated, prop, kind, names, (matched != 0) | paired)


def has_own_colour(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[ngeom]`, whether each geom is drawn in its own colour and not its material's."""
    # A geom's own colour overrides its material's, unless it is the default grey.
    return (model.geom_matid < 0) | (model.geom_rgba != [0.5, 0.5, 0.5, 1]).any(axis=1)


@per_model
def visible(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[ngeom]`, whether each geom is not fully transparent."""
    material_alpha = np.append(model.mat_rgba[:, 3], 1)[model.geom_matid]
    return np.where(has_own_colour(model), model.geom_rgba[:, 3], material_alpha) > 0


def shown(model: mujoco.MjModel) -> np.ndarray:
    """Returns `[ngeom]`, whether each geom is visible and in a group that is drawn by default."""
    return visible(model) & (model.geom_group < 3)


@per_model
def body_size(model: mujoco.MjModel) -> float:
    """Returns the size of a typical moving body in metres, by which overlays are scaled.

    It is MuJoCo's `meansize`, unless that is far off. A terrain inflates it, and mjlab fixes it.
    """
    largest = np.zeros(model.nbody)
    np.maximum.at(largest, model.geom_bodyid, model.geom_rbound)
    sizes = largest[(model.body_treeid >= 0) & (largest > 0)]
    typical, meansize = float(sizes.mean()) if len(sizes) else 0.0, float(model.stat.meansize)
    return typical if typical and not 0.5 < meansize / typical < 3 else meansize


@per_model
def torso(model: mujoco.MjModel) -> int:
    """Returns the robot's first moving body.

    The robot is the articulation with the most degrees of freedom, or else such a prop.
    """
    _, first_dofs, sizes = np.unique(model.dof_treeid, return_index=True, return_counts=True)
    roots = model.dof_bodyid[first_dofs]
    # The bonus of `nv` ranks every articulation above every prop.
    bonus = np.where(of(model).articulated[roots], model.nv, 0)
    return int(roots[np.argmax(sizes + bonus)])


def label_point(model: mujoco.MjModel, data: mujoco.MjData) -> tuple[float, float, float]:
    """Returns the point above the torso at the height of the centre of the robot's highest geom."""
    body, z_indices = _torso_and_z_indices(model)
    x, y, z = data.xpos[body].tolist()
    return x, y, max([z, *data.geom_xpos.take(z_indices).tolist()])


def bottom(model: mujoco.MjModel, data: mujoco.MjData) -> float:
    """Returns the height of the centre of the robot's lowest geom."""
    body, z_indices = _torso_and_z_indices(model)
    return float(data.geom_xpos.take(z_indices).min(initial=data.xpos[body, 2]))


def _actuated_bodies(model: mujoco.MjModel) -> list[int]:
    bodies = []
    kinds = map(_TRN, model.actuator_trntype.tolist())
    for kind, target in zip(kinds, model.actuator_trnid[:, 0], strict=True):
        if kind in (_TRN.mjTRN_JOINT, _TRN.mjTRN_JOINTINPARENT):
            bodies.append(model.jnt_bodyid[target])
        elif kind in (_TRN.mjTRN_SITE, _TRN.mjTRN_SLIDERCRANK):
            bodies.append(model.site_bodyid[target])
        elif kind == _TRN.mjTRN_BODY:
            bodies.append(target)
        elif kind == _TRN.mjTRN_TENDON:
            wraps = model.tendon_adr[target] + np.arange(model.tendon_num[target])
            sites = model.wrap_objid[wraps[model.wrap_type[wraps] == _WRAP.mjWRAP_SITE]]
            bodies += model.site_bodyid[sites].tolist()
    return bodies


def _articulation_signature(model: mujoco.MjModel, bodies: np.ndarray) -> tuple[Hashable, str]:
    """Returns an articulation's signature, and a name for its class.

    Two copies of a robot have the same signature, wherever they stand and whatever their names.
    """
    geoms, joints = (np.isin(ids, bodies) for ids in (model.geom_bodyid, model.jnt_bodyid))
    traits = (
        model.body_parentid[bodies[1:]] - bodies[0],
        model.body_pos[bodies[1:]],
        model.jnt_type[joints],
        model.jnt_axis[joints],
        model.geom_type[geoms],
        model.geom_size[geoms],
    )
    signature = tuple(tuple(np.round(each, 5).ravel().tolist()) for each in traits)
    return signature, labels.given_name(model, "body", bodies[0]) or f"body {bodies[0]}"


def _prop_signature(model: mujoco.MjModel, bodies: np.ndarray) -> tuple[Hashable, str]:
    """Returns a prop's signature and class name: its first mesh, or else its geoms' types."""
    geoms = np.flatnonzero(np.isin(model.geom_bodyid, bodies))
    for geom in geoms[model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_MESH]:
        mesh = int(model.geom_dataid[geom])
        return mesh, labels.given_name(model, "mesh", mesh)
    types = [
        mujoco.mjtGeom(each).name.removeprefix("mjGEOM_").lower() for each in model.geom_type[geoms]
    ]
    name = "+".join(types) or "empty"
    return name, name


@per_model
def _torso_and_z_indices(model: mujoco.MjModel) -> tuple[int, np.ndarray]:
    """Returns the torso, and the indices of the robot's geoms' z in the flattened `geom_xpos`."""
    in_robot = model.body_treeid[model.geom_bodyid] == model.body_treeid[torso(model)]
    return torso(model), 3 * np.flatnonzero(in_robot) + 2

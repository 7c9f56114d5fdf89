"""Sorts a model's bodies into articulations, props and scenery, and into classes of like ones."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import mujoco
import numpy as np

_T = TypeVar("_T")
_TRN, _WRAP = mujoco.mjtTrn, mujoco.mjtWrap


def per_model(compute: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Keeps a function's result for as long as its `MjModel` lives."""
    kept: weakref.WeakKeyDictionary[Any, _T] = weakref.WeakKeyDictionary()

    @functools.wraps(compute)
    def cached(model: Any) -> _T:
        try:
            return kept[model]
        except KeyError:
            return kept.setdefault(model, compute(model))

    return cached


@dataclasses.dataclass(frozen=True, eq=False)
class Anatomy:
    """An articulation is a tree with an actuator, or with a joint other than one free joint.

    Attributes:
        articulated: `[nbody]`, whether each is part of one.
        prop: `[nbody]`, whether each is part of any other tree, or of a mocap body.
        kind: `[nbody]`, each one's class. Scenery is class 0.
        kind_names: A name for each class, from its first member.
        collides: `[ngeom]`, whether each can touch anything.
    """

    articulated: np.ndarray
    prop: np.ndarray
    kind: np.ndarray
    kind_names: list[str]
    collides: np.ndarray


@per_model
def of(model: Any) -> Anatomy:
    """Give it the nominal model, so that a class does not depend on what was randomised."""
    tree = model.body_treeid
    jointed = tree[model.jnt_bodyid[model.jnt_type != mujoco.mjtJoint.mjJNT_FREE]]
    articulated = (tree >= 0) & np.isin(tree, [*jointed, *tree[_actuated_bodies(model)]])
    prop = ~articulated & ((tree >= 0) | (model.body_mocapid[model.body_rootid] >= 0))

    owner = np.where(tree >= 0, tree, -1 - model.body_rootid)
    kind, kinds, names = np.zeros(model.nbody, int), {}, ["scenery"]
    for each in dict.fromkeys(owner[articulated | prop].tolist()):
        bodies = np.flatnonzero(owner == each)
        mark, name = (_build if articulated[bodies[0]] else _shape)(model, bodies)
        if mark not in kinds:
            kinds[mark] = len(names)
            names.append(name)
        kind[bodies] = kinds[mark]

    kinds_, affinities = model.geom_contype, model.geom_conaffinity
    matched = kinds_ & np.bitwise_or.reduce(affinities) | affinities & np.bitwise_or.reduce(kinds_)
    paired = np.isin(np.arange(model.ngeom), [*model.pair_geom1, *model.pair_geom2])
    return Anatomy(articulated, prop, kind, names, (matched != 0) | paired)


@per_model
def seen(model: Any) -> np.ndarray:
    """Returns whether each geom has any opacity."""
    own = (model.geom_matid < 0) | (model.geom_rgba != [0.5, 0.5, 0.5, 1]).any(axis=1)
    return (
        np.where(own, model.geom_rgba[:, 3], np.append(model.mat_rgba[:, 3], 1)[model.geom_matid])
        > 0
    )


def _actuated_bodies(model: Any) -> list[int]:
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


def _build(model: Any, bodies: np.ndarray) -> tuple[object, str]:
    """Returns what two copies of a robot share, wherever they stand and whatever their names."""
    geoms, joints = (np.isin(ids, bodies) for ids in (model.geom_bodyid, model.jnt_bodyid))
    traits = (
        model.body_parentid[bodies[1:]] - bodies[0],
        model.body_pos[bodies[1:]],
        model.jnt_type[joints],
        model.jnt_axis[joints],
        model.geom_type[geoms],
        model.geom_size[geoms],
    )
    mark = tuple(tuple(np.round(each, 5).ravel().tolist()) for each in traits)
    return mark, model.body(bodies[0]).name or f"body {bodies[0]}"


def _shape(model: Any, bodies: np.ndarray) -> tuple[object, str]:
    """Returns a prop's first mesh, or else the types of its geoms."""
    geoms = np.flatnonzero(np.isin(model.geom_bodyid, bodies))
    for geom in geoms[model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_MESH]:
        mesh = int(model.geom_dataid[geom])
        return mesh, model.mesh(mesh).name
    types = [mujoco.mjtGeom(each).name[7:].lower() for each in model.geom_type[geoms]]
    return (name := "+".join(types) or "empty"), name

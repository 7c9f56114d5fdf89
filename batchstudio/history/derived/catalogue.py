"""Which derived channels a model has, and how each comes from the results of a forward pass."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.forward import CONTACTS
from batchstudio.history.schema import channels, labels
from batchstudio.history.schema.layout import Layout
from batchstudio.history.store import Store

_OBJECT = r"""\s*(?:"([^"]*)"|'([^']*)'|([^,"']*[^,"'\s]))\s*"""
_CONTACT = re.compile(rf"\s*contact\s*\({_OBJECT}(?:,{_OBJECT})?\)\s*")
_MAX_NAME_LENGTH = 500
_GEOM_PREFIX = "geom:"


class Derived(NamedTuple):
    """A derived channel.

    Attributes:
        shape: Its shape for one env and step.
        quantity: The result of the forward pass that it needs.
        of_quantity: Computes `[rows, *shape]` from that.
    """

    name: str
    shape: tuple[int, ...]
    quantity: str
    of_quantity: Callable[[np.ndarray], np.ndarray] = lambda values: values


def shapes(store: Store) -> dict[str, tuple[int, ...]]:
    """Returns the derived channels of a store. Of the contacts, it lists those on each body."""
    model = store.origin.models.nominal
    found = {name: each.shape for name, each in _fixed(model).items()}
    found |= {contact_name(body): () for body in _colliding_bodies(model)}
    return {name: shape for name, shape in found.items() if name not in store.layout.fields}


def find(store: Store, name: str) -> Derived:
    """Returns the derived channel of that name. Raises `Error` if there is none."""
    if not channels.is_derived(name):
        raise errors.unknown("channel", name, [*store.layout.fields, *channels.DERIVED])
    model = store.origin.models.nominal
    return _fixed(model).get(name) or _contact(model, name)


def layout_with(store: Store, name: str) -> Layout:
    """Returns a layout that has the channel, whether that is recorded or derived."""
    if isinstance(name, str) and name in store.layout.fields:
        return store.layout
    return Layout({name: np.broadcast_to(0.0, find(store, name).shape)})


def colliding_objects(model: mujoco.MjModel) -> list[str]:
    """Returns the names of the bodies that collide, the world last, and then of their geoms."""
    bodies = sorted(_colliding_bodies(model), key=lambda name: name == "world")
    geoms = filter(None, itertools.compress(labels.given_names(model, "geom"), _collides(model)))
    return bodies + [_GEOM_PREFIX + name if name in bodies else name for name in geoms]


def _colliding_bodies(model: mujoco.MjModel) -> list[str]:
    bodies = np.unique(model.geom_bodyid[_collides(model)]).tolist()
    return [labels.name_of(model, "body", body) for body in bodies]


def _collides(model: mujoco.MjModel) -> np.ndarray:
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[np.concatenate([model.pair_geom1, model.pair_geom2])] = True
    return collides


def contact_name(*objects: str) -> str:
    """Returns the name of the channel with the force on one object, or between two."""
    quoted = (
        each if re.fullmatch(r"[\w/.:-]+", each) else f"'{each}'" if '"' in each else f'"{each}"'
        for each in objects
    )
    return f"contact({', '.join(quoted)})"


def contact_objects(name: str) -> list[str]:
    """Undoes `contact_name`. For any other name, the list is empty."""
    match = _CONTACT.fullmatch(name) if len(name) <= _MAX_NAME_LENGTH else None
    return [each for each in match.groups() if each is not None] if match else []


def _fixed(model: mujoco.MjModel) -> dict[str, Derived]:
    outputs = labels.force_outputs(model)
    sizes = {
        "sensordata": (model.nsensordata,),
        "actuator_force": (int(outputs.sum()),),
        "saturation": (len(outputs),),
        "xpos": (model.nbody, 3),
    }
    found = {name: Derived(name, shape, name) for name, shape in sizes.items()}
    deepest = Derived("penetration", (), CONTACTS, lambda c: (0 - c["dist"]).max(axis=1, initial=0))
    return found | {deepest.name: deepest}


def _contact(model: mujoco.MjModel, name: str) -> Derived:
    objects = contact_objects(name)
    if not objects:
        raise errors.Error(
            f"Cannot read {name[:_MAX_NAME_LENGTH]!r}. Write contact(a) or contact(a, b), with the "
            "names of geoms or bodies."
        )
    first, *others = (_geoms(model, each) for each in objects)
    second = others[0] if others else np.ones_like(first)

    def force(contacts: np.ndarray) -> np.ndarray:
        one, other = np.moveaxis(contacts["geom"], -1, 0)
        counts = (first[one] & second[other]) | (first[other] & second[one])
        return np.where(counts, contacts["force"], 0.0).sum(axis=1)

    return Derived(name, (), CONTACTS, force)


def _geoms(model: mujoco.MjModel, name: str) -> np.ndarray:
    """Returns a mask of the geoms that a name stands for. Its last entry is for the geom -1."""
    bodies = [labels.name_of(model, "body", body) for body in range(model.nbody)]
    geoms = [labels.name_of(model, "geom", geom) for geom in range(model.ngeom)]
    owned = model.geom_bodyid == (bodies.index(name) if name in bodies else -1)
    if not owned.any():
        owned = np.isin(geoms, [name, name.removeprefix(_GEOM_PREFIX)])
    if owned.any():
        return np.append(owned, False)
    if name in bodies:
        raise errors.Error(f"The body {name!r} has no geoms of its own. Name one that has.")
    known = [*bodies, *filter(None, labels.given_names(model, "geom"))]
    raise errors.unknown("geom or body", name, dict.fromkeys(known))

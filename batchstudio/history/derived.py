"""Derived channels, which are computed from the rows by forward passes when they are asked for."""

import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import long_jobs, validation
from batchstudio.history import region
from batchstudio.history.forward import CONTACTS, Quantities
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models
from batchstudio.history.origin import NO_CONTACTS, Origin
from batchstudio.history.schema import channels, labels, state
from batchstudio.history.schema.row import Layout
from batchstudio.history.store import Query, Store

_OBJECT = r"""\s*(?:"([^"]*)"|'([^']*)'|([^,"']*[^,"'\s]))\s*"""
_CONTACT = re.compile(rf"\s*contact\s*\({_OBJECT}(?:,{_OBJECT})?\)\s*")
_MAX_NAME_LENGTH = 500
_GEOM_PREFIX = "geom:"

_BLOCK_BYTES = 32 << 20
_MAX_BLOCK_ROWS = 1 << 15
# Up to this size, a ring's rows are copied at once, so that the batch can step on meanwhile.
_MAX_COPIED_BYTES = 128 << 20

_MAX_CACHE_BYTES = 256 << 20

_JOINT = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
_TENDON = int(mujoco.mjtTrn.mjTRN_TENDON)
_SCALAR_JOINTS = (int(mujoco.mjtJoint.mjJNT_SLIDE), int(mujoco.mjtJoint.mjJNT_HINGE))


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
    if store.origin.has_contacts:
        found |= {contact_name(body): () for body in _colliding_bodies(model)}
    else:
        del found["penetration"]
    return {name: shape for name, shape in found.items() if name not in store.layout.fields}


def find(store: Store, name: str) -> Derived:
    """Returns the derived channel of that name. Raises `Error` if there is none."""
    if not channels.is_derived(name):
        raise errors.unknown("channel", name, [*store.layout.fields, *channels.DERIVED])
    model = store.origin.models.nominal
    found = _fixed(model).get(name) or _contact(model, name)
    if found.quantity == CONTACTS and not store.origin.has_contacts:
        raise errors.Error(f"Cannot compute {name}. {NO_CONTACTS} Log the base's position too.")
    return found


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


class Reading:
    """One derived channel over some steps and envs. It holds the store only to copy rows.

    Attributes:
        asked: The steps as the user gave them.
        steps: The same in ascending order, without repeats.
    """

    def __init__(
        self,
        store: Store,
        channel: Derived,
        steps: region.Indices,
        positions: np.ndarray,
        step_bytes: int = 0,
    ) -> None:
        """`positions` must ascend. `step_bytes` is the memory that the caller needs for a step."""
        self._store, self._channel, self._positions = store, channel, positions
        self._envs = store.env_ids[positions]
        self._copied: dict[int, np.ndarray] = {}
        row_bytes = max(len(positions), 1) * store.layout.row_bytes
        fitting = min(_BLOCK_BYTES // row_bytes, _MAX_BLOCK_ROWS // max(len(positions), 1))
        self._block_steps = max(fitting, 1)
        store.warm(Query.ROWS)
        with store.one_moment():
            self.asked = region.checked_steps(store, steps, step_bytes)
            self.steps = np.unique(self.asked)
            self._origin, self._cache = store.origin, _cache_of(store)
            if store.rows_immutable:
                return
            missing = self.steps[np.fromiter(self._lacks_rows(), bool)]
            if not store.is_remote and len(missing) * row_bytes > _MAX_COPIED_BYTES:
                return
            validation.check_room(
                "Those rows", len(missing) * row_bytes, "Ask for fewer at a time."
            )
            if not len(missing):
                return
            request = store.request(missing, positions)
        self._copied = dict(zip(missing.tolist(), request.result(), strict=True))

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields some of the steps at a time, with their values as `[steps, envs, ...]`."""
        channel, total = self._channel, len(self.steps) * len(self._envs)
        with long_jobs.counting(f"Computing {channel.name}", total) as advance:
            for steps in self._step_blocks():
                values = self._values(steps, advance)
                yield steps, values.reshape(len(steps), len(self._envs), *channel.shape)

    def _step_blocks(self) -> Iterator[np.ndarray]:
        size = self._block_steps
        return (self.steps[start : start + size] for start in range(0, len(self.steps), size))

    def _keys(self, steps: np.ndarray) -> np.ndarray:
        return self._cache.keys(steps[:, None], self._envs).ravel()

    def _lacks_rows(self) -> Iterator[bool]:
        """Yields, for each step, whether any of its rows is not in the cache."""
        for steps in self._step_blocks():
            lacks = np.ones((len(steps), len(self._envs)), bool)
            for places, _ in self._cache.find(self._channel.quantity, self._keys(steps)):
                lacks.flat[places] = False
            yield from map(any, lacks.tolist())

    def _values(self, steps: np.ndarray, advance: Callable[[int], object]) -> np.ndarray:
        channel, keys, count = self._channel, self._keys(steps), len(self._envs)
        values, lacks = np.full((len(keys), *channel.shape), np.nan), np.ones(len(keys), bool)
        for places, quantity in self._cache.find(channel.quantity, keys):
            values[places], lacks[places] = channel.of_quantity(quantity), False
        places = np.flatnonzero(lacks)
        advance(len(keys) - len(places))
        if len(places):
            needed, row_of = np.unique(places // count, return_inverse=True)
            rows = self._rows(steps[needed])[row_of, places % count]
            envs = self._envs[places % count]
            for batch, found in _passes(self._origin, envs, steps[places // count], rows):
                self._cache.add(keys[places[batch]], found)
                values[places[batch]] = channel.of_quantity(found[channel.quantity])
                advance(len(batch))
        return values

    def _rows(self, steps: np.ndarray) -> np.ndarray:
        if self._copied.keys() >= set(steps.tolist()):
            return np.stack([self._copied.pop(step) for step in steps.tolist()])
        store = self._store
        with store.one_moment():
            if store.revision != self._cache.revision or steps[0] < store.steps.start:
                raise errors.Error(
                    f"The batch has moved on while {self._channel.name} was computed. Pause it, "
                    "or ask for fewer rows."
                )
            request = store.request(steps, self._positions)
        return request.result()


def of_rows(
    origin: Origin, channels: list[Derived], envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns derived channels as `[steps, envs, ...]`, for `[steps, envs]` rows. It keeps none."""
    found = {each.name: np.full((rows.size, *each.shape), np.nan) for each in channels}
    of_each_row = np.tile(envs, len(steps)), np.repeat(steps, len(envs))
    for batch, quantities in _passes(origin, *of_each_row, rows.ravel()):
        for each in channels:
            found[each.name][batch] = each.of_quantity(quantities[each.quantity])
    return {name: values.reshape(*rows.shape, *values.shape[1:]) for name, values in found.items()}


def _passes(
    origin: Origin, envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, Quantities]]:
    """Yields the indices of one batch of rows after another, with their quantities.

    It leaves out the rows that have diverged, which would keep a solver busy for nothing.
    """
    models = origin.models
    usable = np.flatnonzero(rows["health"] & state.DIVERGED == 0)
    size = origin.forward.batch_size(models)
    for batch in (usable[start : start + size] for start in range(0, len(usable), size)):
        found = origin.forward.quantities(models, envs[batch], steps[batch], rows[batch])
        fields = models.fields_of(envs[batch], steps[batch])
        forces = found["actuator_force"], found.pop("qfrc_actuator")
        yield batch, found | {"saturation": saturation(models, fields, *forces)}


class _CachedPass(NamedTuple):
    """The results of one pass, and the ascending keys of its rows."""

    keys: np.ndarray
    quantities: Quantities

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + sum(each.nbytes for each in self.quantities.values())


class _Cache:
    """The results for one revision of a store's rows.

    A pass gives all quantities at once. When there is no more room, the cache first drops the
    quantities that have gone unread for longest, and then the oldest batches.
    """

    def __init__(self, store: Store) -> None:
        self.revision = store.revision
        self._envs_per_step = int(store.env_ids[-1]) + 1
        self._batches: list[_CachedPass] = []
        self._bytes = 0
        # The quantities that have been read, the most recent last.
        self._read: dict[str, None] = {}
        self._lock = threading.Lock()

    def keys(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return steps.astype(np.int64) * self._envs_per_step + envs

    def find(self, quantity: str, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields places among some ascending keys, and the values that it has for them."""
        with self._lock:
            self._read.pop(quantity, None)
            self._read[quantity] = None
            batches = [
                (b.keys, b.quantities[quantity]) for b in self._batches if quantity in b.quantities
            ]
        for own, values in batches:
            start, stop = np.searchsorted(keys, [own[0], own[-1] + 1]).tolist()
            if start < stop:
                rows = np.searchsorted(own, keys[start:stop])
                is_kept = own[rows] == keys[start:stop]
                yield start + np.flatnonzero(is_kept), values[rows[is_kept]]

    def add(self, keys: np.ndarray, quantities: Quantities) -> None:
        with self._lock:
            self._batches.append(_CachedPass(keys, dict(quantities)))
            self._bytes += self._batches[-1].nbytes
            by_age = [*(name for name in quantities if name not in self._read), *self._read]
            for name in by_age[:-1]:
                for batch in self._batches if self._bytes > _MAX_CACHE_BYTES else ():
                    if name in batch.quantities:
                        self._bytes -= batch.quantities.pop(name).nbytes
            while self._bytes > _MAX_CACHE_BYTES:
                self._bytes -= self._batches.pop(0).nbytes

    def drop_before(self, step: int) -> None:
        """Drops the batches whose steps have all left the ring."""
        with self._lock:
            kept = [each for each in self._batches if each.keys[-1] >= step * self._envs_per_step]
            if len(kept) < len(self._batches):
                self._batches, self._bytes = kept, sum(each.nbytes for each in kept)


_caches: weakref.WeakKeyDictionary[Store, _Cache] = weakref.WeakKeyDictionary()


def _cache_of(store: Store) -> _Cache:
    """Returns the cache for a store's rows. Call it inside `store.one_moment()`."""
    cache = _caches.get(store)
    if cache is None or cache.revision != store.revision:
        cache = _caches[store] = _Cache(store)
    if not store.rows_immutable:
        cache.drop_before(store.steps.start)
    return cache


def saturation(models: Models, fields: Fields, force: np.ndarray, qfrc: np.ndarray) -> np.ndarray:
    """Returns `[rows, actuators]`, from 0 to 1.

    An actuator's limits are its own force range, those of its joints and its tendon, and for a
    motor the force that its control range allows.

    Args:
        models: The envs' models.
        fields: The randomised fields of each row.
        force: `actuator_force` of each row.
        qfrc: `qfrc_actuator` of each row.
    """
    model = models.nominal
    outputs = labels.force_outputs(model)
    if not len(outputs):
        return np.zeros_like(force)
    starts = np.cumsum(outputs) - outputs
    effort = np.where(outputs > 1, np.sqrt(np.add.reduceat(force**2, starts, 1)), force[:, starts])

    def ranges(name: str) -> np.ndarray:
        return models.per_row(name, fields)

    found = _share(effort, ranges("actuator_forcerange"), model.actuator_forcelimited)
    controls = getattr(model, "actuator_ctrladr", np.arange(len(outputs)))
    if model.nu:
        of_controls = (
            ranges("actuator_ctrlrange")[:, controls] * ranges("actuator_gainprm")[..., :1]
        )
        is_limited = _is_motor(model) & (model.actuator_ctrllimited[controls] != 0)
        found = np.maximum(found, _share(effort, np.sort(of_controls), is_limited))

    is_limited = (model.jnt_actfrclimited != 0) & np.isin(model.jnt_type, _SCALAR_JOINTS)
    by_joint = _share(qfrc[:, model.jnt_dofadr], ranges("jnt_actfrcrange"), is_limited)
    for actuator, (target, _) in enumerate(model.actuator_trnid.tolist()):
        kind = model.actuator_trntype[actuator]
        shares = [by_joint[:, target]] if kind in _JOINT else []
        if kind == _TENDON:
            shares = [by_joint[:, joint] for joint in _joints_of_tendon(model, target)]
        if kind == _TENDON and hasattr(model, "tendon_actfrclimited"):
            together = (model.actuator_trntype == _TENDON) & (model.actuator_trnid[:, 0] == target)
            limits = ranges("tendon_actfrcrange")[:, target], model.tendon_actfrclimited[target]
            shares.append(_share(effort[:, together].sum(axis=1), *limits))
        found[:, actuator] = np.max([found[:, actuator], *shares], axis=0)
    return found.astype(force.dtype)


def _share(effort: np.ndarray, ranges: np.ndarray, is_limited: np.ndarray) -> np.ndarray:
    """Returns each effort as a share of the end of its range that has the same sign."""
    limit = np.where(effort > 0, ranges[..., 1], ranges[..., 0])
    applies = (is_limited != 0) & (limit * effort > 0)
    return np.minimum(np.where(applies, effort / np.where(applies, limit, 1), 0), 1)


def _is_motor(model: mujoco.MjModel) -> np.ndarray:
    """Returns whether each actuator's force is its control times a constant, perhaps filtered."""
    follows = [int(getattr(mujoco.mjtDyn, f"mjDYN_{n}")) for n in ("NONE", "FILTER", "FILTEREXACT")]
    clamps = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
    return (
        (model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_FIXED))
        & (model.actuator_biastype == int(mujoco.mjtBias.mjBIAS_NONE))
        & np.isin(model.actuator_dyntype, follows)
        & clamps
    )


def _joints_of_tendon(model: mujoco.MjModel, tendon: int) -> list[int]:
    """Returns the joints of a fixed tendon. A spatial one has none."""
    wraps = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
    return model.wrap_objid[
        wraps[model.wrap_type[wraps] == int(mujoco.mjtWrap.mjWRAP_JOINT)]
    ].tolist()

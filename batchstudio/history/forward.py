"""The forward pass that computes what rows do not store, and C MuJoCo's version of it."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Protocol

import mujoco
import numpy as np

from batchstudio.history.model import mujoco_log
from batchstudio.history.model.models import Models
from batchstudio.history.schema import state

FIELDS = ("sensordata", "actuator_force", "qfrc_actuator", "xpos")
"""The fields of `MjData` that a pass gives."""

CONTACTS = "contacts"
CONTACT = np.dtype([("geom", "<i4", 2), ("dist", "<f8"), ("force", "<f8")])
"""One active contact, with its normal force. An unused place has the geoms -1, and zeros."""

Quantities = dict[str, np.ndarray]
"""`[rows, ...]` for each of `FIELDS`, and `[rows, places]` of `CONTACT` under `CONTACTS`."""

_MUJOCO_ROWS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Contacts:
    """The active contacts, in the world frame, in metres and newtons.

    Attributes:
        geom: `[n, 2]` geom ids.
        pos: `[n, 3]`, midway between the two surfaces.
        normal: `[n, 3]`, from the first geom to the second.
        normal_force: `[n]`.
        force: `[n, 3]` with friction, as it acts on the second geom.
        source: The engine that computed them.
        note: If another version of MuJoCo made the row, a sentence that says so. Otherwise empty.
    """

    geom: np.ndarray
    pos: np.ndarray
    normal: np.ndarray
    normal_force: np.ndarray
    force: np.ndarray
    source: str
    note: str = ""

    @classmethod
    def none(cls, source: str) -> "Contacts":
        """Returns an empty set of contacts."""
        pos, normal, force = np.zeros((3, 0, 3))
        return cls(np.zeros((0, 2), np.int32), pos, normal, np.zeros(0), force, source)

    def __len__(self) -> int:
        return len(self.geom)


class ForwardPass(Protocol):
    """Runs an engine's forward pass on rows that have not diverged, each with its env's model."""

    def contacts(
        self, models: Models, env: int, step: int, row: Mapping[str, np.ndarray]
    ) -> Contacts:
        """Returns one row's contacts."""
        ...

    def batch_size(self, models: Models) -> int:
        """Returns the largest number of rows that `quantities` takes."""
        ...

    def quantities(
        self, models: Models, envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
    ) -> Quantities:
        """Takes a list of structured rows, and the env and the step of each."""
        ...


class MujocoPass:
    """The `ForwardPass` of C MuJoCo, for rows that it made, or whose engine is not installed."""

    def contacts(
        self, models: Models, env: int, step: int, row: Mapping[str, np.ndarray]
    ) -> Contacts:
        model = models.of(env, step)
        data = mujoco.MjData(model)
        state.load(model, data, row)
        active, local = _active_forces(model, data)
        frames = data.contact.frame[active].reshape(-1, 3, 3)
        force = np.einsum("ci,cij->cj", local[:, :3], frames)
        geom, pos = data.contact.geom[active], data.contact.pos[active]
        return Contacts(geom, pos, frames[:, 0], local[:, 0], force, "mujoco")

    def batch_size(self, models: Models) -> int:
        return _MUJOCO_ROWS

    def quantities(
        self, models: Models, envs: np.ndarray, steps: np.ndarray, rows: np.ndarray
    ) -> Quantities:
        model = models.nominal
        if models.fields or state.stops_solver_early(model):
            model = copy.copy(model)
            state.raise_solver_limits(model)
        data, applied = mujoco.MjData(model), None
        found = {name: np.zeros((len(rows), *getattr(data, name).shape)) for name in FIELDS}
        contacts, order = [], np.lexsort((steps, envs))
        with mujoco_log.captured_warnings():
            for index, row in zip(order.tolist(), rows[order], strict=True):
                env, step = int(envs[index]), int(steps[index])
                if models.fields and applied != (key := (env, models.last_change(env, step))):
                    models.apply_fields(model, env, step)
                    applied = key
                state.load(model, data, row)
                for name, values in found.items():
                    values[index] = getattr(data, name)
                active, local = _active_forces(model, data)
                geom, dist = data.contact.geom[active], data.contact.dist[active]
                contacts.append((np.full(len(active), index), geom, dist, local[:, 0]))
        joined = map(np.concatenate, zip(*contacts, strict=True))
        return found | {CONTACTS: contact_table(len(rows), *joined)}


def contact_table(
    count: int, row: np.ndarray, geom: np.ndarray, dist: np.ndarray, force: np.ndarray
) -> np.ndarray:
    """Returns `[count, places]` of `CONTACT`, given a list of contacts with the row of each."""
    order = np.argsort(row, kind="stable")
    row = row[order]
    place = np.arange(len(row)) - np.searchsorted(row, row)
    table = np.zeros((count, place.max(initial=0) + 1), CONTACT)
    table["geom"] = -1
    for name, values in (("geom", geom), ("dist", dist), ("force", force)):
        table[name][row, place] = values[order]
    return table


def _active_forces(model: mujoco.MjModel, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
    """Returns the active contacts, and the force and the torque of each in its own frame."""
    active = np.flatnonzero(data.contact.efc_address >= 0)
    local = np.zeros((len(active), 6))
    for index, contact in enumerate(active.tolist()):
        mujoco.mj_contactForce(model, data, contact, local[index])
    return active, local

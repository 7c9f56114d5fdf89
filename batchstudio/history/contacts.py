"""The contacts of one frame."""

import dataclasses
from collections.abc import Mapping

import mujoco
import numpy as np

from batchstudio.history.schema import state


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


def by_mujoco(model: mujoco.MjModel, row: Mapping[str, np.ndarray]) -> Contacts:
    """Computes a row's contacts with C MuJoCo, for use when the row's engine is not available."""
    data = mujoco.MjData(model)
    state.load(model, data, row)
    active = np.flatnonzero(data.contact.efc_address >= 0)
    frames = data.contact.frame[active].reshape(-1, 3, 3)
    # The force and the torque of each contact, in the contact's own frame.
    local = np.zeros((len(active), 6))
    for index, contact in enumerate(active.tolist()):
        mujoco.mj_contactForce(model, data, contact, local[index])
    force = np.einsum("ci,cij->cj", local[:, :3], frames)
    geom, pos = data.contact.geom[active], data.contact.pos[active]
    return Contacts(geom, pos, frames[:, 0], local[:, 0], force, "mujoco")

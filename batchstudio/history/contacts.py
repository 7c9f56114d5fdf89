"""The contacts of one frame."""

import dataclasses

import numpy as np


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

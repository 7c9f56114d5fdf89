"""Lays two model files of one robot over each other, by the joints that both have.

The files may differ in their bodies' names, in their frames, and in how they divide the robot. So a
link here is all that moves with one shared joint and with no later one, or else with the base.
"""

import dataclasses
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.deployment.pair import Pair
from batchstudio.analysis.measures import motion, reading
from batchstudio.history.model import anatomy
from batchstudio.history.schema import labels

_PARALLEL = 0.98
# These are shares of the robot's size: how far two files' joints may be apart, how far a point must
# be from an axis to show a turn about it, and how far a foot may be above the lowest.
_APART, _LEVER, _LEVEL = 0.05, 0.01, 0.15
_PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)


class Links:
    """One model's links. Link `i` is that of `joints[i]`, and the last is the base.

    Attributes:
        joints: The ids of the shared joints, in training's order.
        members: `[links, nbody]`, whether a body belongs to a link. A fixed base has none.
        parents: The link before each joint.
        data: The kinematics of the present pose.
    """

    def __init__(self, model: mujoco.MjModel, joints: list[int]) -> None:
        self.model, self.joints, self.data = model, joints, skeleton.posed(model)
        root = model.body_rootid[model.jnt_bodyid[joints[0]]]
        self._frame = self.data.xmat[root].reshape(3, 3).copy()
        owner, parents = np.full(model.nbody, -1), {}
        for body in range(1, model.nbody):
            owner[body] = owner[model.body_parentid[body]]
            if owner[body] < 0 and model.body_rootid[body] == root and model.body_jntnum[body]:
                owner[body] = len(joints)
            for joint in sorted(j for j in joints if model.jnt_bodyid[j] == body):
                parents[joint], owner[body] = owner[body], joints.index(joint)
        self.parents = np.array([parents[joint] for joint in joints])
        self.members = owner == np.arange(len(joints) + 1)[:, None]

    def name(self, link: int) -> str:
        """Returns the name of a link's heaviest body."""
        body = int(np.where(self.members[link], self.model.body_mass, -1).argmax())
        return labels.name_of(self.model, "body", body)

    def pose(self, positions: np.ndarray) -> None:
        self.data.qpos[self.model.jnt_qposadr[self.joints]] = positions
        mujoco.mj_kinematics(self.model, self.data)

    @property
    def axes(self) -> np.ndarray:
        """`[joints, 3]`, in the frame of the base."""
        return self.data.xaxis[self.joints] @ self._frame

    @property
    def anchors(self) -> np.ndarray:
        """`[links, 3]`, each link's joint in that frame. The base has the first joint's place."""
        places = self.data.xanchor[[*self.joints, self.joints[0]]]
        return (places - places[0]) @ self._frame

    def centres(self, mass: np.ndarray, ipos: np.ndarray) -> np.ndarray:
        """Returns `[draws, links, 3]`, each centre of mass from its anchor, or NaN without mass."""
        turned = np.einsum("bij,dbj->dbi", self.data.xmat.reshape(-1, 3, 3), ipos)
        places = (self.data.xpos + turned - self.data.xanchor[self.joints[0]]) @ self._frame
        with np.errstate(invalid="ignore"):
            centres = self.members @ (mass[..., None] * places) / (self.members @ mass[..., None])
        return centres - self.anchors

    @property
    def nominal_centres(self) -> np.ndarray:
        return self.centres(self.model.body_mass[None], self.model.body_ipos[None])[0]

    def landmarks(self, link: int) -> np.ndarray:
        """Returns the next joints' places and then the centre of mass, from a link's own joint."""
        children = self.anchors[:-1][self.parents == link] - self.anchors[link]
        return np.vstack([children, self.nominal_centres[link]])

    def sole(self, link: int) -> "Sole | None":
        """Returns a link's lowest geom that can touch the ground, if there is one."""
        model, found = self.model, []
        static = np.flatnonzero(model.body_treeid[model.geom_bodyid] < 0)
        static = static[anatomy.of(model).collides[static]]
        sizes = np.where(model.geom_type[static] == _PLANE, np.inf, model.geom_rbound[static])
        for ground in static[np.argsort(-sizes, kind="stable")[:1]].tolist():
            for geom in np.flatnonzero(self.members[link][model.geom_bodyid]).tolist():
                ends = np.sort([model.pair_geom1, model.pair_geom2], axis=0).T
                pairs = np.flatnonzero((ends == sorted([geom, ground])).all(axis=1)).tolist()
                both = [geom, ground]
                if pairs or (model.geom_contype[both] & model.geom_conaffinity[both[::-1]]).any():
                    height = skeleton.bounds(model, self.data, np.array([geom]))[0, 0, 2]
                    found.append(Sole(float(height), geom, ground, pairs[0] if pairs else None))
        return min(found, default=None)


class Sole(NamedTuple):
    """A geom with its height, the ground's geom, and the explicit pair of the two if it exists."""

    height: float
    geom: int
    ground: int
    pair: int | None

    def friction(self, model: mujoco.MjModel, geoms: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Returns the contact's sliding friction for some `geom_friction` and `pair_friction`."""
        if self.pair is not None:
            return pairs[:, self.pair, 0] * (model.pair_dim[self.pair] > 1)
        both = np.array([self.geom, self.ground])
        deciding = both[model.geom_priority[both] == model.geom_priority[both].max()]
        return geoms[:, deciding, 0].max(axis=1) * (model.geom_condim[deciding].max() > 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Overlaid:
    """Both models in training's usual pose.

    Attributes:
        trained: Training's links.
        own: The deployment's.
        signs: For each shared joint, the deployment's position is `sign * training's + zero`.
        zeros: See `signs`.
        size: The robot's size in metres.
        fits: Whether the joints then lie on each other. If not, signs are 1 and zeros are 0.
    """

    trained: Links
    own: Links
    signs: np.ndarray
    zeros: np.ndarray
    size: float
    fits: bool

    def feet(self) -> dict[int, Sole]:
        """Returns training's soles, by link. A robot with a fixed base has none."""
        links = self.trained
        if motion.base_of(links.model) is None:
            return {}
        soles = {link: sole for link in range(len(links.joints)) if (sole := links.sole(link))}
        lowest = min((sole.height for sole in soles.values()), default=0)
        return {
            link: sole
            for link, sole in soles.items()
            if sole.height < lowest + _LEVEL * self.size and link not in links.parents
        }


def overlaid(pair: Pair) -> Overlaid:
    """Finds how each joint is turned, from the base outwards. The two must share a joint."""
    trained = Links(pair.trained_model, list(pair.joints))
    own = Links(pair.own_model, list(pair.joints.values()))
    qpos = reading.typical(pair.training, "qpos")[..., trained.model.jnt_qposadr[trained.joints]]
    pose = np.median(np.nan_to_num(qpos), axis=(0, 1))
    trained.pose(pose)
    own.pose(pose)
    points = np.vstack([trained.anchors, trained.anchors + np.nan_to_num(trained.nominal_centres)])
    size = max(float(np.linalg.norm(np.ptp(points, axis=0))), 1e-3)
    signs, zeros = np.ones(len(pose)), np.zeros(len(pose))
    for link, (joint, own_joint) in enumerate(pair.joints.items()):
        signs[link] = -1 if trained.axes[link] @ own.axes[link] < 0 else 1
        own.pose(signs * pose + zeros)
        if trained.model.jnt_type[joint] == skeleton.HINGE:
            zeros[link] = signs[link] * _turn(trained, own, link, size)
        else:
            rest = trained.model.qpos0[trained.model.jnt_qposadr[joint]]
            zeros[link] = own.model.qpos0[own.model.jnt_qposadr[own_joint]] - signs[link] * rest
        own.pose(signs * pose + zeros)
    is_parallel = np.abs((trained.axes * own.axes).sum(axis=1)) > _PARALLEL
    fits = is_parallel.all() and np.abs(trained.anchors - own.anchors).max() < _APART * size
    if not fits:
        signs[:], zeros[:] = 1, 0
        own.pose(pose)
    return Overlaid(trained, own, signs, zeros, size, bool(fits))


def _turn(trained: Links, own: Links, link: int, size: float) -> float:
    """Returns the angle about training's axis that takes the deployment's link to training's."""
    axis = trained.axes[link]
    for wanted, given in zip(trained.landmarks(link), own.landmarks(link), strict=False):
        to, start = np.cross(axis, wanted), np.cross(axis, given)
        lever = np.linalg.norm(to)
        # A point that has moved in another way than about the axis says nothing of the zero.
        strays = np.hypot(np.linalg.norm(start) - lever, axis @ (wanted - given))
        if lever > _LEVER * size and strays < 0.002 * lever:
            return float(np.arctan2(axis @ np.cross(start, to), start @ to))
    return 0.0

"""Measures how deep a pose's geoms are in each other, against the size of what they belong to."""

import copy
import functools
from collections.abc import Iterator
from typing import NamedTuple, SupportsInt

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.caching import once_per_history
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model import anatomy, mujoco_log
from batchstudio.history.model.models import Models
from batchstudio.history.schema import labels

OVERLAP = np.dtype([("pose", int), ("geom", int, 2), ("depth", float)])
"""Two geoms that overlap in one of some poses. The first belongs to the smaller moving thing."""

_GEOM = mujoco.mjtGeom
_PLANE, _HFIELD, _MESH = int(_GEOM.mjGEOM_PLANE), int(_GEOM.mjGEOM_HFIELD), int(_GEOM.mjGEOM_MESH)
_DOWN = np.array([0.0, 0.0, -1.0])
# As shares of the size of a robot, of a prop in the ground, and of a prop in what moves.
# Playground's Go1 starts 4% deep in the floor, and the LEAP hand's cube up to 35% in its fingers.
_ROBOT_DEPTH, _PROP_DEPTH, _HELD_DEPTH = 0.06, 0.2, 0.45
# Only these randomised fields decide what touches what.
_GEOMETRIC = (
    *("qpos0", "jnt_pos", "jnt_axis", "body_pos", "body_quat", "hfield_", "mesh_"),
    *(f"geom_{each}" for each in ("pos", "quat", "size", "dataid", "con", "rbound", "aabb")),
)


class Poses(NamedTuple):
    """Some poses of a history's envs.

    Attributes:
        rows: `[n]`, indices into the history's steps. Each gives its model and its mocap bodies.
        columns: `[n]`, the envs' positions.
        qpos: `[n, nq]`, which must be finite.
    """

    rows: np.ndarray
    columns: np.ndarray
    qpos: np.ndarray

    def where(self, which: np.ndarray) -> "Poses":
        return Poses(*(each[which] for each in self))


class FreeBody(NamedTuple):
    """A body with a free joint, whose position begins at `qpos[address]`."""

    body: int
    joint: int
    address: int
    size: float
    is_actuated: bool


class CollisionScene:
    """The things of a model: each child of the world that has a joint in it, with all below it.

    Attributes:
        thing: `[ngeom]`, the root body of each geom's thing, or 0 for the ground and mocap bodies.
        size: `[ngeom]`, the largest extent of that thing in the model's own pose, or infinity.
        is_prop: `[ngeom]`, whether the thing is one rigid body that nothing drives.
        radius: `[ngeom]`, half of each geom's own smallest extent.
        ground: The geoms that are fixed and can collide.
        bounds: `[ngeom, 2, 3]`, the corners of a box around each geom in the model's own pose.
        free_bodies: Those of the things that can fall, if gravity pulls them down.
    """

    def __init__(self, models: Models) -> None:
        self.models = models
        model = self.model = models.nominal
        data, parts = skeleton.posed(model), anatomy.of(model)
        self.bounds = skeleton.bounds(model, data, np.arange(model.ngeom))
        is_plane = model.geom_type == _PLANE
        self.bounds[is_plane, :, 2] = data.geom_xpos[is_plane, 2:]
        root = model.body_rootid[model.geom_bodyid]
        self.thing = np.where(np.isin(root, model.body_rootid[model.jnt_bodyid]), root, 0)
        self.size = np.full(model.ngeom, np.inf)
        for each in np.unique(self.thing[self.thing > 0]).tolist():
            own = self.thing == each
            self.size[own] = np.ptp(self.bounds[own].reshape(-1, 3), axis=0).max()
        self.is_prop = parts.prop[model.geom_bodyid]
        is_flat = is_plane | (model.geom_type == _HFIELD)
        self.radius = np.where(is_flat, np.inf, model.geom_aabb[:, 3:].min(axis=1))
        is_fixed = (self.thing == 0) & (model.body_mocapid[root] < 0)
        self.ground = np.flatnonzero(is_fixed & parts.collides)
        self.can_collide = bool(parts.collides.any())
        self.gravity = (
            0.0 if skeleton.is_disabled(model, "GRAVITY") else -float(model.opt.gravity[2])
        )
        driven = skeleton.joint_of_actuator(model)
        robots = model.body_rootid[model.jnt_bodyid[driven[driven >= 0]]]
        self.free_bodies: list[FreeBody] = []
        for joint in skeleton.free_joints(model).tolist() if self.gravity > 0 else ():
            body, address = int(model.jnt_bodyid[joint]), int(model.jnt_qposadr[joint])
            if body in self.thing:
                size = float(self.size[self.thing == body][0])
                self.free_bodies.append(FreeBody(body, joint, address, size, body in robots))
        self._ignored = [name for name in models.fields if not name.startswith(_GEOMETRIC)]

    def name(self, geom: int) -> str:
        body = self.model.geom_bodyid[geom]
        owner = self.body_name(body) if body else "the world"
        return labels.given_name(self.model, "geom", geom) or f"a geom of {owner}"

    def body_name(self, body: SupportsInt) -> str:
        return labels.name_of(self.model, "body", int(body))

    def posed(
        self, history: BaseHistory, poses: Poses
    ) -> Iterator[tuple[int, mujoco.MjModel, mujoco.MjData]]:
        """Yields the index of each pose, with its env's model, and data that has its kinematics."""
        model, applied = self._own_model, None
        data = mujoco.MjData(model)
        mocap = [history.read(n) for n in ("mocap_pos", "mocap_quat")] if model.nmocap else []
        for index in np.lexsort((poses.rows, poses.columns)).tolist():
            row, column = poses.rows[index], poses.columns[index]
            env, step = int(history.store.env_ids[column]), history.store.steps[row]
            if model is not self.model and applied != (env, self.models.last_change(env, step)):
                self.models.apply_fields(model, env, step, but=self._ignored)
                applied = env, self.models.last_change(env, step)
            data.qpos = poses.qpos[index]
            if mocap:
                data.mocap_pos, data.mocap_quat = (each[row, column] for each in mocap)
            mujoco.mj_kinematics(model, data)
            yield index, model, data

    def overlaps(self, history: BaseHistory, poses: Poses, buried: bool = False) -> np.ndarray:
        """Returns every `OVERLAP` of some poses.

        MuJoCo gives the shortest way out of a geom, which may be through its side or its bottom.
        With `buried`, a geom whose centre is inside the ground has its depth below the top.
        """
        found = [np.zeros(0, OVERLAP)]
        with mujoco_log.captured_warnings():
            for index, model, data in self.posed(history, poses) if self.can_collide else ():
                if model.nflex:
                    mujoco.mj_flex(model, data)
                mujoco.mj_collision(model, data)
                contact = data.contact
                counts = contact.dist < np.minimum(contact.includemargin, 0)
                counts &= (contact.geom >= 0).all(axis=1)
                each = np.zeros(counts.sum(), OVERLAP)
                geoms = contact.geom[counts]
                is_swapped = self.size[geoms[:, :1]] > self.size[geoms[:, 1:]]
                each["pose"], each["depth"] = index, -contact.dist[counts]
                each["geom"] = np.where(is_swapped, geoms[:, ::-1], geoms)
                if buried:
                    depths = {p: self._burial(model, data, *p) for p in map(tuple, each["geom"])}
                    below = [depths[tuple(pair)] for pair in each["geom"]]
                    each["depth"] = np.maximum(each["depth"], below)
                found.append(each)
        return np.concatenate(found)

    def excess(self, overlaps: np.ndarray) -> np.ndarray:
        """Returns each depth over the most that is harmless, or 0 if it is within one thing."""
        geom, other = overlaps["geom"].T
        of_prop = np.where(self.thing[other] > 0, _HELD_DEPTH, _PROP_DEPTH)
        harmless = np.where(self.is_prop[geom], of_prop, _ROBOT_DEPTH) * self.size[geom]
        # What is fixed to the world may stand in the floor by design.
        moves = self.model.body_weldid[self.model.geom_bodyid[geom]] > 0
        return overlaps["depth"] / harmless * (moves & (self.thing[geom] != self.thing[other]))

    def ground_at(self, point: np.ndarray) -> list[int]:
        """Returns the geoms of the ground whose boxes are straight above or below a point."""
        low, high = self.bounds[self.ground, 0, :2], self.bounds[self.ground, 1, :2]
        return self.ground[((low <= point[:2]) & (point[:2] <= high)).all(axis=1)].tolist()

    def top(self, model: mujoco.MjModel, data: mujoco.MjData, point: np.ndarray) -> float:
        """Returns the height of the highest ground below a point, or minus infinity."""
        distances = [_ray(model, data, geom, point) for geom in self.ground_at(point)]
        return point[2] - min((each for each in distances if each >= 0), default=np.inf)

    def _burial(self, model: mujoco.MjModel, data: mujoco.MjData, geom: int, other: int) -> float:
        """Returns how far a geom reaches below the top of the ground that its centre is in."""
        centre, (low, high) = data.geom_xpos[geom], self.bounds[other]
        # The top of a wall or a post says nothing of a geom that has entered its side.
        is_wide = (high - low)[:2].min() > (high - low)[2]
        if self.thing[other] or not is_wide or centre[2] < low[2]:
            return 0.0
        above = np.array([*centre[:2], high[2] + 1])
        distance = _ray(model, data, other, above)
        depth = above[2] - distance - centre[2]
        return depth + self.radius[geom] if distance >= 0 and depth > 0 else 0.0

    @functools.cached_property
    def _own_model(self) -> mujoco.MjModel:
        """The model that takes each env's fields in turn. A copy for each env would be slow."""
        return (
            self.model if len(self._ignored) == len(self.models.fields) else copy.copy(self.model)
        )


@once_per_history
def scene_of(history: BaseHistory) -> CollisionScene:
    return CollisionScene(history.store.origin.models)


def deepest_of_each(overlaps: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Returns for each of `count` poses the highest score of its overlaps, or 0."""
    deepest = np.zeros(count)
    np.maximum.at(deepest, overlaps["pose"], scores)
    return deepest


def _ray(model: mujoco.MjModel, data: mujoco.MjData, geom: int, point: np.ndarray) -> float:
    """Returns the distance from a point straight down to a geom, or a negative number."""
    kind, position, frame = int(model.geom_type[geom]), data.geom_xpos[geom], data.geom_xmat[geom]
    if kind == _HFIELD:
        return mujoco.mj_rayHfield(model, data, geom, point, _DOWN)
    if kind == _MESH:
        return mujoco.mj_rayMesh(model, data, geom, point, _DOWN)
    # A plane's size is only for drawing it.
    size = model.geom_size[geom] * (kind != _PLANE)
    return mujoco.mju_rayGeom(position, frame, size, point, _DOWN, kind)

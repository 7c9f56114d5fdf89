"""The quantities that a deployment may have given its policy, rightly or by mistake.

They are computed in training's model, so they have the names that training's laws use.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from batchstudio.analysis import numerics, skeleton
from batchstudio.analysis.deployment import links
from batchstudio.analysis.deployment.pair import Pair, matched
from batchstudio.analysis.meaning import quantities
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.meaning.quantities import ANG_VEL, GRAVITY, LIN_VEL, Motion, Quantity
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model.models import Models
from batchstudio.history.schema import channels, labels, state

# The first calls show a mistake as well as any, and the robot has not yet tumbled.
_MAX_ROWS = 200
_ROWS_FOR_A_CALL = 50
_SAME_ZERO = 0.075
OWN_SENSOR = "the sensor "
WRONG_ORDER = "with the quaternion's numbers in another order"
MISREADINGS = {
    "xyzw": f"{WRONG_ORDER}: MuJoCo's w, x, y, z were read as x, y, z, w",
    "wxyz": f"{WRONG_ORDER}: x, y, z, w were read as w, x, y, z",
    "inverse": "rotated the wrong way, from the base's frame into the world's",
    "twice": "rotated into the base's frame although it was in that frame already",
    "heading": "in a level frame that only turns with the base's heading",
    "difference": "as the difference of two positions",
    "gravity": "turned into projected gravity",
    "tanh": "squashed by a tanh",
}
"""A misread quantity is called `NAME:KEY`. These are the words for each key."""


class Calls:
    """The first calls of a deployment's policy.

    Attributes:
        own: Their rows.
        translated: Their states in training's model, with their actions.
        logged: What a robot's log has. It is empty for a script's recording.
        conventions: By training's id, each joint's sign and zero in the deployment's model.
    """

    def __init__(self, pair: Pair) -> None:
        self._pair, store = pair, pair.deployment.store
        self.logged = store.origin.logged
        self.conventions = dict.fromkeys(pair.joints, (1.0, 0.0))
        if pair.joints:
            both = links.overlaid(pair)
            # A task may draw its joints' zeros, to stand for the errors of encoders.
            zeros = both.zeros * (np.abs(both.zeros) > _SAME_ZERO)
            self.conventions = dict(
                zip(pair.joints, zip(both.signs, zeros, strict=True), strict=True)
            )
        steps = np.asarray(store.steps[: _MAX_ROWS * (_ROWS_FOR_A_CALL if self.logged else 1)])
        rows = store.request(steps, np.zeros(1, int)).result()
        arrays = {name: rows[name] for name in rows.dtype.names or ()}
        dt = store.origin.dt
        if channels.JOINT_TARGET in arrays:
            arrays[channels.JOINT_TARGET] = earlier(arrays[channels.JOINT_TARGET], 1)
        if self.logged and ({"obs", "action"} & arrays.keys()):
            # A robot may log more often than it calls its policy.
            changing = arrays["obs" if "obs" in arrays else "action"]
            kept = np.flatnonzero(np.diff(changing[:, 0], axis=0, prepend=np.nan).any(axis=1))
            arrays = {name: values[kept[:_MAX_ROWS]] for name, values in arrays.items()}
            # A gap in the log has begun a new episode.
            goes_on = (
                np.diff(arrays["episode_step"], axis=0, prepend=np.inf)
                == np.diff(kept[:_MAX_ROWS], prepend=0)[:, None]
            )
            arrays["episode_step"] = numerics.run_lengths(goes_on).astype(np.int32)
            dt *= float(np.median(np.diff(kept))) if len(kept) > 1 else 1
        if channels.QVEL_BEFORE in arrays:
            change = arrays["qvel"].astype(float) - arrays[channels.QVEL_BEFORE]
            arrays["qacc_warmstart"] = change / pair.own_model.opt.timestep
        origin = dataclasses.replace(store.origin, dt=dt)
        self.own = Excerpt(MemoryStore.of_channels(origin, arrays))
        self.translated = self._translated(arrays)

    def _translated(self, arrays: dict[str, np.ndarray]) -> Excerpt:
        own, model = self._pair.own_model, copy.copy(self._pair.trained_model)
        model.opt.timestep = own.opt.timestep
        shape = len(arrays["qpos"]), 1
        parts = {n: np.tile(v, (*shape, *[1] * v.ndim)) for n, v in state.defaults(model).items()}
        for theirs, ours in (self._pair.joints | self._free_joints()).items():
            is_free = model.jnt_type[theirs] == skeleton.FREE
            sign, zero = self.conventions.get(theirs, (1.0, 0.0))
            for part, address in (("qpos", "jnt_qposadr"), ("qvel", "jnt_dofadr")):
                to, start = getattr(model, address)[theirs], getattr(own, address)[ours]
                size = (7 if part == "qpos" else 6) if is_free else 1
                for name in [part, "qacc_warmstart"][: 1 + (part == "qvel")]:
                    values = arrays[name][..., start : start + size] - zero * (name == "qpos")
                    parts[name][..., to : to + size] = sign * values
        kept = "action", "done", "truncated", "episode_step", "health"
        parts |= {name: arrays[name] for name in kept if name in arrays}
        models = Models(lambda: model, dict, np.zeros(1, int))
        origin = dataclasses.replace(self.own.origin, models=models, components={})
        return Excerpt(MemoryStore.of_channels(origin, parts))

    def _free_joints(self) -> dict[int, int]:
        """Pairs the two bases, and other free bodies by their names."""
        models = self._pair.trained_model, self._pair.own_model
        trained, own = (
            {
                j: labels.name_of(m, "body", m.jnt_bodyid[j])
                for j in skeleton.prop_joints(m).tolist()
            }
            for m in models
        )
        theirs, ours = map(skeleton.base_joint, models)
        return matched(trained, own) | ({} if theirs is None or ours is None else {theirs: ours})

    def knows(self, quantity: str, part: str) -> bool:
        """Returns whether the rows have what it takes to compute a number."""
        if quantity == quantities.ACTION:
            return "action" in self.own
        pair, needed = self._pair, _NEEDED_IN_A_LOG.get(quantity, "nothing logs it")
        if quantity.startswith("joint_"):
            lacking = self.own.origin.unlogged_joints
            if not any(
                labels.name_of(pair.trained_model, "joint", theirs) == part
                and labels.name_of(pair.own_model, "joint", ours) not in lacking
                for theirs, ours in pair.joints.items()
            ):
                return False
        elif quantity.startswith(("base_", GRAVITY)) and not self._free_joints():
            return False
        return not self.logged or needed in self.logged

    def candidates(self, action_names: Sequence[str]) -> list[Quantity]:
        """Returns all that an input may hold, with the sensors of the deployment's own model."""
        sensors = [q._replace(name=OWN_SENSOR + q.name) for q in _of_sensors(self.own)]
        return [*of_actions(self.own, action_names), *of_state(self.translated), *sensors]


def of_actions(rows: Excerpt, names: Sequence[str]) -> list[Quantity]:
    """Returns the policy's outputs under their names, if it has as many as in training."""
    if "action" not in rows or rows["action"].shape[2] != len(names):
        return []
    squashed = Quantity(f"{quantities.ACTION}:tanh", names, np.tanh(rows["action"]))
    return [Quantity(quantities.ACTION, names, rows["action"]), squashed]


def of_state(rows: Excerpt) -> list[Quantity]:
    """Returns those of the robot's state, the likeliest first."""
    now, stale = quantities.motions(rows)
    found = [q for q in quantities.of_rows(rows) if not q.name.startswith(_NOT_OF_THE_STATE)]
    found += quantities.of_joints(rows, stale)
    vectors = [each for each in found if each.name in (GRAVITY, LIN_VEL, ANG_VEL)]
    found += [*_misread(rows, now, vectors), *_misread(rows, stale, vectors)]
    for each in [q for q in found if q.name == quantities.JOINT_POS and not q.lag]:
        rate = (each.values - earlier(each.values, 1)) / rows.origin.dt
        found.append(Quantity(f"{quantities.JOINT_VEL}:difference", each.parts, rate))
    return found + _of_sensors(rows)


def _of_sensors(rows: Excerpt) -> list[Quantity]:
    """A script may also take gravity from the orientation of any IMU."""
    found = quantities.of_sensors(rows)
    for each in [q for q in found if len(q.parts) == 4]:
        down = -skeleton.rotations(each.values)[..., 2, :]
        found.append(each._replace(name=f"{each.name}:gravity", parts="xyz", values=down))
    return found


_NOT_OF_THE_STATE = *quantities.INPUTS, "act"
_NEEDED_IN_A_LOG = {
    **dict.fromkeys(quantities.ORIENTATIONS, "base_quat"),
    **{name: name for name in (quantities.JOINT_POS, quantities.JOINT_VEL, ANG_VEL)},
}


def _misread(rows: Excerpt, motion: Motion, vectors: Sequence[Quantity]) -> Iterator[Quantity]:
    """Yields vectors in the base's frame as the usual mistakes with its orientation give them."""
    model = rows.origin.models.nominal
    if (joint := skeleton.base_joint(model)) is None:
        return
    quat = motion.qpos[..., model.jnt_qposadr[joint] + 3 :][..., :4]
    xmat = skeleton.rotations(quat)
    yaw = skeleton.euler_angles(xmat)[..., 2] / 2
    frames = {
        ":inverse": xmat.swapaxes(-1, -2),
        ":xyzw": skeleton.rotations(np.roll(quat, 1, axis=-1)),
        ":wxyz": skeleton.rotations(np.roll(quat, -1, axis=-1)),
        ":twice": xmat @ xmat,
        ":heading": skeleton.rotations(np.stack([np.cos(yaw), 0 * yaw, 0 * yaw, np.sin(yaw)], -1)),
        "_world": np.eye(3),
    }
    for key, frame in frames.items():
        for each in (each for each in vectors if each.lag == motion.lag):
            values = (frame.swapaxes(-1, -2) @ xmat @ each.values[..., None])[..., 0]
            yield each._replace(name=each.name + key, values=values)
        if key in (":xyzw", ":wxyz"):
            angles = skeleton.euler_angles(frame)
            yield Quantity(f"base_euler{key}", ("roll", "pitch", "yaw"), angles, lag=motion.lag)

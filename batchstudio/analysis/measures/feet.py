"""Finds a robot's feet from its model and its contacts, and measures what each of them does."""

import copy
import dataclasses
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.measures import motion
from batchstudio.analysis.skeleton import SLIDE
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model import anatomy, mujoco_log
from batchstudio.history.schema import labels

# Heights at `qpos0`, as shares of the base's reach: how far above the lowest limb's end another
# may be and still be a foot, and how tall a foot is.
_LEVEL, _FOOT_HEIGHT = 0.15, 0.2
# The end of any other limb is a foot too if it is on the ground for this share of the time.
_BEARING = 0.2
_SAMPLE_SECONDS = 0.02
# With rows further apart than this, a whole swing can pass between two of them.
_LONGEST_STEP = 0.06
# A foot that is in the air for fewer samples than this has only bounced.
_SHORTEST_SWING = 5
_MAX_WINDOWS = 60
# The least upward part of the normal of a contact that one can stand on.
_GROUND_NORMAL = 0.5
_GEOM = mujoco.mjtGeom


@dataclasses.dataclass(frozen=True)
class Foot:
    """What one foot does. Each number is the median over some windows, in SI units.

    Attributes:
        name: That of its geom if it has only one, or else that of its body.
        geoms: The ids of its geoms.
        duty: The share of the time for which it touches the ground.
        clearance: The greatest height of its lowest point above the ground.
        slip: The speed at which it slides while it touches. Rolling and pivoting do not count.
        sliding: The share of its way that it slides along the ground.
        friction: The coefficient of its contacts with the ground. It is NaN if it has none.
        window: The index of a window in which it behaves as it usually does.
        heights: `[windows, samples]`, the height of its lowest point in the world.
        slips: The same of `slip`. It is NaN where the foot does not touch.
    """

    name: str
    geoms: tuple[int, ...]
    duty: float
    clearance: float
    slip: float
    sliding: float
    friction: float
    window: int
    heights: np.ndarray = dataclasses.field(compare=False, repr=False)
    slips: np.ndarray = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Gait:
    """What touches the ground in some windows.

    Attributes:
        windows: Those that were measured.
        feet: The feet. A robot on wheels has none.
        others: For the name of any other body that touches, the median share of the time, and the
            index of the window in which it touches most.
        stride: The steps from one sample to the next.
    """

    windows: motion.Windows
    feet: list[Foot]
    others: dict[str, tuple[float, int]]
    stride: int = 1


class _Limb(NamedTuple):
    """The geoms at the end of a limb, and whether it is among the lowest at `qpos0`."""

    name: str
    geoms: np.ndarray
    is_low: bool


class _Samples(NamedTuple):
    """The poses of the limbs' geoms as `[windows, samples, geoms, ...]`, and a list of contacts."""

    places: np.ndarray
    rotations: np.ndarray
    bottoms: np.ndarray
    window: np.ndarray
    sample: np.ndarray
    geom: np.ndarray
    pos: np.ndarray
    normal: np.ndarray
    friction: np.ndarray


def gait(history: BaseHistory, windows: motion.Windows) -> Gait | None:
    """Measures the feet in some windows. It returns None if the rows are too far apart for that."""
    if history.dt > _LONGEST_STEP:
        return None
    model, windows = history.store.origin.models.nominal, windows.at_most(_MAX_WINDOWS)
    if not (limbs := _limbs(model)):
        return Gait(windows, [], {})
    stride = max(round(_SAMPLE_SECONDS / history.dt), 1)
    geoms = np.unique(np.concatenate([limb.geoms for limb in limbs]))
    samples = _sample(history, windows, geoms, stride)
    measured = [(each, _foot(each, geoms, samples, stride * history.dt)) for each in limbs]
    # A tail may hang as low as the feet. A foot that never touches has a twin of its own size.
    sizes = [round(model.geom_rbound[limb.geoms].sum(), 3) for limb in limbs]
    feet = [
        foot
        for (limb, foot), size in zip(measured, sizes, strict=True)
        if foot.duty > _BEARING or (limb.is_low and (foot.duty > 0 or sizes.count(size) > 1))
    ]
    bodies = np.where(np.isin(samples.geom, geoms), -1, model.geom_bodyid[samples.geom])
    others = {}
    for body in np.unique(bodies[bodies >= 0]).tolist():
        shares = _touches(samples, bodies == body).mean(axis=1)
        others[labels.name_of(model, "body", body)] = float(np.median(shares)), int(shares.argmax())
    return Gait(windows, feet if len(samples.geom) else [], others, stride)


@anatomy.per_model
def _limbs(model: mujoco.MjModel) -> list[_Limb]:
    """Returns the ends of the robot's limbs, other than wheels."""
    base, data = motion.base_of(model), skeleton.posed(model)
    assert base is not None
    # Bodies with no joint between them count as one.
    link = model.body_weldid[model.geom_bodyid]
    in_robot = model.body_treeid[link] == model.body_treeid[base.body]
    geoms = np.flatnonzero(in_robot & anatomy.of(model).collides & (link != base.body))
    bottoms, tops = _heights(model, geoms, data.geom_xpos[geoms], data.geom_xmat[geoms])
    link = link[geoms]

    def chain(body: int) -> list[int]:
        parent = int(model.body_weldid[model.body_parentid[body]])
        return [] if body == base.body else [body, *chain(parent)]

    chains = {body: chain(body) for body in np.unique(link).tolist()}
    inner = {body for each in chains.values() for body in each[1:]}
    ends: list[np.ndarray] = []
    for body in [each for each in chains if each not in inner]:
        lowest = np.where(link == body, bottoms, np.inf).argmin()
        if _is_wheel(model, data, body, geoms[lowest]):
            continue
        is_near = np.abs([tops, bottoms] - bottoms[lowest]).max(axis=0) < _FOOT_HEIGHT * base.reach
        is_own = np.isin(link, chains[body]) & is_near
        is_own[lowest] = True
        # Several toes make one foot with the heel that they share.
        joined = [each for each in ends if (each & is_own).any()]
        ends = [each for each in ends if not (each & is_own).any()]
        ends.append(np.any([is_own, *joined], axis=0))

    def limb(is_own: np.ndarray) -> _Limb:
        own = geoms[is_own]
        body = model.geom_bodyid[own[bottoms[is_own].argmin()]]
        name = labels.given_name(model, "geom", own[0]) if len(own) == 1 else ""
        is_low = bottoms[is_own].min() < bottoms.min() + _LEVEL * base.reach
        return _Limb(name or labels.name_of(model, "body", body), own, bool(is_low))

    return [limb(each) for each in ends]


def _is_wheel(model: mujoco.MjModel, data: mujoco.MjData, body: int, geom: int) -> bool:
    """Returns whether a body's last joint can spin a geom about its own centre without end."""
    joint = model.body_jntadr[body] + model.body_jntnum[body] - 1
    if model.jnt_limited[joint] or model.jnt_type[joint] == SLIDE:
        return False
    off_axis = np.cross(data.geom_xpos[geom] - data.xanchor[joint], data.xaxis[joint])
    is_round = model.geom_type[geom] != int(_GEOM.mjGEOM_BOX)
    return bool(is_round and np.linalg.norm(off_axis) < 0.1 * model.geom_rbound[geom])


def _heights(
    model: mujoco.MjModel, geoms: np.ndarray, places: np.ndarray, rotations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the z of the geoms' lowest and highest points. Other shapes count as their boxes."""
    centres, halves = model.geom_aabb[geoms, :3], model.geom_aabb[geoms, 3:]
    is_round = np.isin(model.geom_type[geoms], [_GEOM.mjGEOM_SPHERE, _GEOM.mjGEOM_CAPSULE])
    radii = np.where(is_round, halves[:, 0], 0)
    up = rotations[..., 6:]
    middle = places[..., 2] + (up * centres).sum(axis=-1)
    extent = radii + (np.abs(up) * (halves - radii[:, None])).sum(axis=-1)
    return middle - extent, middle + extent


def _sample(
    history: BaseHistory, windows: motion.Windows, geoms: np.ndarray, stride: int
) -> _Samples:
    """Poses the windows' rows with each env's own model, and finds the contacts with the ground."""
    store, models = history.store, history.store.origin.models
    model = copy.copy(models.nominal) if models.fields else models.nominal
    data, applied = mujoco.MjData(model), None
    offsets = np.arange(0, windows.length + 1, stride)
    shape = len(windows), len(offsets), len(geoms)
    places, rotations = np.zeros((*shape, 3)), np.zeros((*shape, 9))
    qpos, geom_xpos, geom_xmat = data.qpos, data.geom_xpos, data.geom_xmat
    counts, contacts = [], []
    with mujoco_log.captured_warnings():
        for window, position in enumerate(windows.positions):
            env, steps = int(store.env_ids[position]), windows.starts[window] + offsets
            if models.fields and applied != (key := (env, models.last_change(env, steps[0]))):
                models.apply_fields(model, env, steps[0])
                applied = key
            for part in ("mocap_pos", "mocap_quat"):
                first = store.request(steps[:1], position[None], part).result()
                getattr(data, part)[:] = first[0, 0]
            for sample, pose in enumerate(store.request(steps, position[None], "qpos").result()):
                qpos[:] = pose[0]
                mujoco.mj_kinematics(model, data)
                mujoco.mj_collision(model, data)
                places[window, sample] = geom_xpos[geoms]
                rotations[window, sample] = geom_xmat[geoms]
                each = data.contact
                counts.append(len(each))
                columns = each.geom, each.pos, each.frame, each.friction, each.dim, each.exclude
                contacts.append([column.copy() for column in columns])
    pair, pos, frame, friction, dim, is_excluded = map(np.concatenate, zip(*contacts, strict=True))
    trees = model.body_treeid[model.geom_bodyid[pair]]
    is_robot = trees == model.body_treeid[windows.base.body]
    is_kept = is_robot.any(axis=1) & (trees < 0).any(axis=1) & (pair >= 0).all(axis=1)
    is_kept &= (is_excluded == 0) & (np.abs(frame[:, 2]) > _GROUND_NORMAL)
    listed = (
        *np.divmod(np.repeat(np.arange(len(counts)), counts), len(offsets)),
        np.where(is_robot[:, 0], pair[:, 0], pair[:, 1]),
        pos,
        frame[:, :3],
        np.where(dim > 1, friction[:, 0], 0),
    )
    bottoms, _ = _heights(models.nominal, geoms, places, rotations)
    rotations = rotations.reshape(*shape, 3, 3)
    return _Samples(places, rotations, bottoms, *(each[is_kept] for each in listed))


def _touches(samples: _Samples, is_chosen: np.ndarray) -> np.ndarray:
    """Returns `[windows, samples]`, whether there is one of the chosen contacts."""
    touches = np.zeros(samples.places.shape[:2], bool)
    touches[samples.window[is_chosen], samples.sample[is_chosen]] = True
    return touches


def _foot(limb: _Limb, geoms: np.ndarray, samples: _Samples, seconds: float) -> Foot:
    """Measures one limb's end. `geoms` are those that were sampled, `seconds` apart."""
    is_own, columns = np.isin(samples.geom, limb.geoms), np.searchsorted(geoms, limb.geoms)
    touches = _touches(samples, is_own)
    slides = _slides(samples, geoms, is_own, touches)
    way = np.linalg.norm(np.diff(samples.places[:, :, columns[0], :2], axis=1), axis=2).sum(axis=1)
    sliding = np.minimum(np.nansum(slides, axis=1) / np.maximum(way, 1e-9), 1)
    stances = slides[np.isfinite(slides)]

    bottoms, lowest = samples.bottoms[:, :, columns].min(axis=2), samples.bottoms.min(axis=2)
    peaks = [_clearance(*each) for each in zip(bottoms, touches, lowest, strict=True)]
    duty = touches.mean(axis=1)
    unusualness = np.abs(duty - np.median(duty)) + np.abs(sliding - np.median(sliding))
    return Foot(
        name=limb.name,
        geoms=tuple(limb.geoms.tolist()),
        duty=float(np.median(duty)),
        clearance=float(np.median(peaks)),
        slip=float(np.median(stances)) / seconds if len(stances) else 0.0,
        sliding=float(np.median(sliding)),
        friction=float(np.median(samples.friction[is_own])) if is_own.any() else np.nan,
        window=int(unusualness.argmin()),
        heights=bottoms,
        slips=slides / seconds,
    )


def _clearance(bottom: np.ndarray, touches: np.ndarray, lowest: np.ndarray) -> float:
    """Returns a foot's greatest height in a window. `lowest` is the bottom of the lowest limb."""
    if not len(down := np.flatnonzero(touches)):
        return (bottom - lowest).max()
    # On rough terrain, the ground is taken to run straight from one foothold to the next. So a
    # swing that lacks one of them counts only if there is no whole one.
    heights = bottom - np.interp(np.arange(len(bottom)), down, bottom[down])
    has_whole_swing = (np.diff(down) > _SHORTEST_SWING).any()
    return heights[down[0] : down[-1]].max() if has_whole_swing else heights.max()


def _slides(
    samples: _Samples, geoms: np.ndarray, is_own: np.ndarray, touches: np.ndarray
) -> np.ndarray:
    """Returns how far a foot slides from each sample to the next, or NaN unless it touches in both.

    That is the way of the foot's own point at the contact, which is at rest if the foot rolls. Of
    several contacts the slowest counts, since a foot may pivot about it.
    """
    touches_next = np.pad(touches[:, 1:], ((0, 0), (0, 1)))
    chosen = is_own & touches_next[samples.window, samples.sample]
    window, sample = samples.window[chosen], samples.sample[chosen]
    column = np.searchsorted(geoms, samples.geom[chosen])
    now, then = (window, sample, column), (window, sample + 1, column)
    pos, normal = samples.pos[chosen], samples.normal[chosen]
    local = np.einsum("cji,cj->ci", samples.rotations[now], pos - samples.places[now])
    moved = samples.places[then] + np.einsum("cij,cj->ci", samples.rotations[then], local) - pos
    slides = np.full(touches.shape, np.nan)
    np.fmin.at(slides, (window, sample), np.linalg.norm(np.cross(moved, normal), axis=1))
    return slides

"""Finds bodies that always collide with each other, and what sinks or passes through the ground."""

from collections.abc import Iterator

import mujoco
import numpy as np

from batchstudio.analysis import numerics
from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.checks.registry import FAULT, WARNING, Finding, check
from batchstudio.analysis.checks.termination import AT_ONCE, ENDED_EARLY
from batchstudio.analysis.measures import boundaries, overlaps, reading
from batchstudio.analysis.measures.overlaps import CollisionScene, Poses
from batchstudio.analysis.skeleton import HINGE, SLIDE
from batchstudio.analysis.wording import counted, length_text
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import labels

_MAX_POSES, _MAX_ENVS, _MIN_POSES = 256, 32, 4
_TRIED_POSES = 32
_ALWAYS, _OFTEN = 0.9, 0.3
# Closed fingers touch by less than this share of the thinner one's radius.
_MORE_THAN_A_TOUCH = 0.1
# By then the contacts have pushed a bad start out of the ground.
_SETTLING_SECONDS = 0.1
_FALLING_SPEED = 1.0
# At this friction, a pyramidal cone's contact is ten times as soft as at 1.
_SOFTENING_FRICTION = 2.0


@check(title="Self-collision", overlay="contacts", order=22, clips="some")
def self_collision(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding for the bodies of one robot that overlap whatever it does."""
    scene = overlaps.scene_of(history)
    poses, found = _sample(history) if env is None else _sample_of(history, env)
    found = found[_is_own(scene, found)]
    shares = _shares(scene, found, len(poses.rows))
    if not (often := [pair for pair, share in shares.items() if share >= _OFTEN]):
        return
    # Fingers that are held closed, and limbs that lie on each other, can part.
    tried = scene.overlaps(history, _random_poses(scene, poses))
    unavoidable = _shares(scene, tried, _TRIED_POSES)
    starts = boundaries.starts(history)
    starts = starts.where(numerics.spread(np.arange(len(starts.rows)), _TRIED_POSES))
    begun = scene.overlaps(history, starts)
    at_start = _shares(scene, begun[_is_more_than_a_touch(scene, begun)], len(starts.rows))
    wrong = [
        pair
        for pair in often
        if at_start.get(pair, 0) >= _ALWAYS or min(shares[pair], unavoidable.get(pair, 0)) >= 0.6
    ]
    if not wrong:
        return
    pair = max(wrong, key=shares.__getitem__)
    own = found[(_bodies(scene, found) == pair).all(axis=1)]
    pose, geoms, depth = own[np.argsort(own["depth"])[len(own) // 2]].item()
    geoms = geoms[np.argsort(scene.radius[geoms])]
    first, second = map(scene.body_name, pair)
    names = [labels.given_name(scene.model, "geom", each) for each in geoms]
    text = (
        f"The bodies {first} and {second} collide with each other in {shares[pair]:.0%} of the "
        f"rows: {scene.name(geoms[0])} is {length_text(depth)} deep in {scene.name(geoms[1])}. "
        + f"So do {counted(len(wrong) - 1, 'other pair')} of bodies. " * (len(wrong) > 1)
        + _why_unfiltered(scene, pair, geoms)
    )
    is_sure = min(shares[pair], unavoidable.get(pair, 0)) >= _ALWAYS
    symptoms = ["penetration/sinks", "reset/inside"] * (0 in scene.thing[geoms])
    yield Finding(
        "penetration",
        FAULT if is_sure else WARNING,
        text,
        *reading.place(history, poses.rows[pose], poses.columns[pose]),
        f"contact({names[0]}, {names[1]})" if all(map(str.isidentifier, names)) else "penetration",
        values={"share": shares[pair], "depth": depth, "pairs": len(wrong)},
        topic="self_collision",
        explains=(*symptoms, AT_ONCE, *["joint_limit"] * _presses_a_stop(scene, pair, poses)),
    )


@check(title="Deep contact", plot="penetration", overlay="contacts", order=62, clips="some")
def sinks(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if something stays deep in another thing, for its own size."""
    scene = overlaps.scene_of(history)
    poses, found = _sample(history) if env is None else _sample_of(history, env)
    scores = scene.excess(found)
    deepest = overlaps.deepest_of_each(found, scores, len(poses.rows))
    ages = boundaries.of(history).age[poses.rows, poses.columns]
    is_deep = (deepest >= 1) & (ages * history.dt > _SETTLING_SECONDS)
    # An impact is over within a few steps. A single env must stay deeper, and for nearly all along.
    deep = np.bincount(poses.columns, is_deep & (deepest >= 2))
    stays = deep >= np.maximum(_MIN_POSES, 0.75 * np.bincount(poses.columns))
    is_typical = reading.is_judged(history, env)[poses.columns]
    is_common = is_deep[is_typical].sum() >= max(_OFTEN * is_typical.sum(), _MIN_POSES)
    if not (is_common or stays.any()):
        return
    chosen = np.flatnonzero(is_deep & (is_common | stays[poses.columns]))
    pose = chosen[np.argsort(deepest[chosen])[len(chosen) // 2]]
    _, (geom, other), depth = found[np.where(found["pose"] == pose, scores, 0).argmax()].item()
    env, step = reading.place(history, poses.rows[pose], poses.columns[pose])
    share, envs = depth / scene.size[geom], len(np.unique(poses.columns[chosen]))
    text = (
        f"In env {env} at step {step:,}, {scene.name(geom)} has sunk {length_text(depth)} into "
        f"{scene.name(other)}, which is {share:.0%} of the size of "
        f"{scene.body_name(scene.thing[geom])}. Contacts stay that deep in {counted(envs, 'env')}. "
    )
    model = history.frame(env, step).model
    friction = max(
        zip(model.geom_priority[[geom, other]], model.geom_friction[[geom, other], 0], strict=True)
    )[1]
    if friction > _SOFTENING_FRICTION and model.opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL:
        text += f"A friction of {friction:.2g} makes a pyramidal cone's contact soft. Lower it."
    else:
        text += "Stiffen the contact with solref and solimp, give the solver more iterations, and "
        text += "check the masses."
    values = {"depth": depth, "share_of_size": share, "envs": envs}
    yield Finding("penetration", WARNING, text, env, step, values=values, topic="sinks")


@check(title="Falls through the ground", plot="qpos", overlay="trail", order=21, clips="some")
def falls_through(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if a free body is falling, with all of the ground above it."""
    scene = overlaps.scene_of(history)
    if not (scene.free_bodies and len(scene.ground)):
        return
    qpos, ends = history.read("qpos"), boundaries.of(history)
    bottom = scene.bounds[scene.ground, 0, 2].min()
    goes_on = ends.is_sound[1:] & ends.is_sound[:-1] & ~ends.begins[1:]
    goes_on &= reading.is_asked(history, env)
    for body in scene.free_bodies:
        place = np.where(ends.is_sound[..., None], qpos[..., body.address : body.address + 3], 0)
        speed = -np.diff(place[..., 2], axis=0) / history.dt
        is_below = goes_on & (place[1:, :, 2] < bottom - body.size)
        # A state that is diverging goes anywhere, but not for three rows at the pace of a fall.
        is_below[1:] &= np.abs(np.diff(speed, axis=0) / history.dt / scene.gravity - 1) < 0.5
        is_below &= speed > _FALLING_SPEED
        is_below[:1] = False
        for column in np.flatnonzero(is_below.sum(axis=0) >= 3).tolist():
            row = int(is_below[:, column].argmax()) + 1
            point = place[row, column]
            if not len(above := scene.ground_at(point)):
                # It has gone over the edge.
                continue
            ground, name = scene.name(above[0]), scene.body_name(body.body)
            env, step = reading.place(history, row, column)
            text = (
                f"In env {env}, {name} has passed through {ground}, and at step {step:,} it is "
                f"falling at a height of {point[2]:.3g} m. Check that contype and conaffinity let "
                "them collide, and that it starts above the ground. If it was fast, lower the "
                "timestep."
            )
            component = reading.component(history, "qpos", body.address + 2)
            yield Finding(
                "penetration",
                FAULT if body.is_actuated else WARNING,
                text,
                env,
                step,
                component=component,
                values={"height": point[2]},
                topic="through",
                explains=("penetration/sinks", ENDED_EARLY, "runaway/velocity", "gait", "cause"),
            )
            return


@once_per_history
def _sample(history: BaseHistory) -> tuple[Poses, np.ndarray]:
    return _sample_of(history, None)


def _sample_of(history: BaseHistory, env: int | None) -> tuple[Poses, np.ndarray]:
    """Returns some rows' poses, evenly spaced in each of some envs, and their overlaps."""
    asked = reading.is_judged(history, env)
    suspects = np.flatnonzero(~asked & (env is None))
    columns = np.union1d(
        *(numerics.spread(each, _MAX_ENVS) for each in (np.flatnonzero(asked), suspects))
    )
    count = max(_MAX_POSES // len(columns), _MIN_POSES)
    is_chosen = np.zeros((len(history.store.steps), history.num_envs), bool)
    is_chosen[np.ix_(numerics.spread(np.arange(len(is_chosen)), count), columns.astype(int))] = True
    is_chosen &= boundaries.of(history).is_sound
    rows, columns = np.nonzero(is_chosen)
    poses = Poses(rows, columns, history.read("qpos")[is_chosen].astype(float))
    return poses, overlaps.scene_of(history).overlaps(history, poses)


def _is_own(scene: CollisionScene, found: np.ndarray) -> np.ndarray:
    """Returns which overlaps are within one robot. One that is fixed includes its mount."""
    model = scene.model
    geom, other = found["geom"].T
    body = model.body_weldid[model.geom_bodyid[geom]]
    is_first_link = model.body_weldid[model.body_parentid[body]] == 0
    is_mounted = is_first_link & (model.body_dofnum[body] == 1) & np.isfinite(scene.radius[other])
    in_mount = is_mounted & _is_more_than_a_touch(scene, found) & (scene.thing[other] == 0)
    return (scene.thing[geom] == scene.thing[other]) | in_mount


def _is_more_than_a_touch(scene: CollisionScene, found: np.ndarray) -> np.ndarray:
    return found["depth"] > _MORE_THAN_A_TOUCH * scene.radius[found["geom"]].min(axis=1)


def _bodies(scene: CollisionScene, found: np.ndarray) -> np.ndarray:
    return np.sort(scene.model.geom_bodyid[found["geom"]], axis=1)


def _shares(scene: CollisionScene, found: np.ndarray, count: int) -> dict[tuple[int, int], float]:
    """Returns for each pair of bodies the share of `count` poses in which they overlap."""
    distinct = np.unique(np.column_stack([_bodies(scene, found), found["pose"]]), axis=0)
    pairs, counts = np.unique(distinct[:, :2], axis=0, return_counts=True)
    return {(a, b): each / count for (a, b), each in zip(pairs.tolist(), counts, strict=True)}


def _random_poses(scene: CollisionScene, poses: Poses) -> Poses:
    """Returns poses of the first env, with its hinges and slides anywhere in their ranges."""
    model, tried = scene.model, poses.where(np.zeros(_TRIED_POSES, int))
    is_limited = model.jnt_limited != 0
    joints = (model.jnt_type == HINGE) | ((model.jnt_type == SLIDE) & is_limited)
    low, high = np.where(is_limited[:, None], model.jnt_range, [-np.pi, np.pi])[joints].T
    shares = np.random.default_rng(0).random((_TRIED_POSES, len(low)))
    tried.qpos[:, model.jnt_qposadr[joints]] = low + shares * (high - low)
    return tried


def _presses_a_stop(scene: CollisionScene, pair: tuple[int, int], poses: Poses) -> bool:
    """Returns whether a joint of two bodies is at one end of its range in most poses."""
    model = scene.model
    is_scalar = np.isin(model.jnt_type, (HINGE, SLIDE))
    joints = np.isin(model.jnt_bodyid, model.body_weldid[list(pair)]) & is_scalar
    joints &= model.jnt_limited != 0
    (low, high), qpos = model.jnt_range[joints].T, poses.qpos[:, model.jnt_qposadr[joints]]
    at_stop = np.minimum(qpos - low, high - qpos) < 0.02 * (high - low)
    return bool((at_stop.mean(axis=0) > _OFTEN).any())


def _why_unfiltered(scene: CollisionScene, pair: tuple[int, int], geoms: np.ndarray) -> str:
    """Says why MuJoCo does not leave two bodies out of its collisions, and how to make it."""
    model = scene.model
    listed = np.sort(np.column_stack([model.pair_geom1, model.pair_geom2]), axis=1)
    if (listed == np.sort(geoms)).all(axis=1).any():
        return "A <pair> of the model asks for that contact. Remove it, or shrink the geoms."
    first, second = map(scene.body_name, pair)
    parent, child = sorted(model.body_weldid[list(pair)])
    if model.body_weldid[model.body_parentid[child]] != parent:
        why = "MuJoCo leaves out the contacts of a body with its parent, but not with other links."
    elif parent == 0:
        why = (
            "MuJoCo leaves out the contacts of a body with its parent, but not if the parent is "
            "fixed to the world, as it is here."
        )
    else:
        why = "MuJoCo would leave out a body and its parent, but the flag filterparent is disabled."
    return (
        f'{why} Add <exclude body1="{first}" body2="{second}"/> to <contact>, or keep them apart '
        "with contype and conaffinity."
    )

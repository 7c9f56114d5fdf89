"""Finds episodes that begin in a bad pose: inside something, in the air or out of range."""

from collections.abc import Iterator

import numpy as np

from batchstudio.analysis import numerics, skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding, check
from batchstudio.analysis.checks.termination import AT_ONCE, ENDED_EARLY, TIGHT_LIMIT
from batchstudio.analysis.measures import boundaries, overlaps, reading
from batchstudio.analysis.measures.overlaps import Poses
from batchstudio.analysis.skeleton import HINGE, SLIDE
from batchstudio.analysis.wording import counted, length_text
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import labels

_MAX_STARTS = 96
# Depths in units of what is harmless. On mjlab's rough terrain, 6% of Go1's starts are deeper than
# 1, 2.5% are deeper than the first of these, and none in 600 is deeper than the second.
_DEEP, _VERY_DEEP = 2.5, 7
_USUAL_SHARE_INSIDE, _USUAL_SHARE_DEEP = 0.12, 0.04
# However large the robot, most of its starts should not be this many metres deep.
_MAX_USUAL_DEPTH = 0.05
# MuJoCo's default time constant of a contact.
_CONTACT_SECONDS = 0.02
_MAX_SUSPECTS, _STARTS_OF_ONE_ENV = 3, 8
_MIN_SHARE_HIGH = 0.2
_HIGH = 0.5
# Starts that differ by more than this are tossed on purpose, as for learning to get up.
_UPRIGHT_DEGREES = 30
# As shares of the joint's range: in most starts, and in a fifth of them.
_USUALLY_BEYOND, _OFTEN_BEYOND = 0.1, 0.5
# Gymnasium's robots start in their models' pose, with up to 0.1 of noise. Its cheetah and its lying
# humanoid then have a limb in the floor, by up to this share of their size.
_POSE_NOISE, _SMALL_SHARE = 0.15, 0.15
_AS_MODELLED = "That is the model's own pose, and the episodes go on from it, so it may be meant."
_ENDINGS = (AT_ONCE, TIGHT_LIMIT, ENDED_EARLY)


@check(
    title="Starts inside something", plot="penetration", overlay="contacts", order=20, clips="some"
)
def starts_inside(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if episodes begin deep inside the ground or another object."""
    counts = boundaries.of(history).begins.sum(axis=0) * ~reading.is_judged(history, env)
    often = np.argsort(-counts, kind="stable")[: _MAX_SUSPECTS if env is None else 0]
    suspects = history.store.env_ids[often[counts[often] >= _STARTS_OF_ONE_ENV]].tolist()
    for each in (env, *suspects):
        if found := _inside(history, _starts(history, each), is_suspect=each != env):
            yield found
            return


def _inside(history: BaseHistory, starts: Poses, is_suspect: bool) -> Finding | None:
    """Judges some starts. A suspect was picked for how it did, so all of its own must be deep."""
    scene, count = overlaps.scene_of(history), len(starts.rows)
    if not boundaries.has_exact_starts(history):
        # By the first row, the ground has begun to throw out what started inside it.
        has_stepped = boundaries.of(history).age[starts.rows, starts.columns] > 0
        qvel = history.read("qvel")[starts.rows, starts.columns] * has_stepped[:, None]
        starts = starts._replace(qpos=starts.qpos.copy())
        for base in scene.free_bodies:
            rise = qvel[:, scene.model.jnt_dofadr[base.joint] + 2].clip(min=0)
            starts.qpos[:, base.address + 2] -= rise * min(history.dt, _CONTACT_SECONDS)
    found = scene.overlaps(history, starts, buried=True)
    if not len(found):
        return None
    scores = scene.excess(found)
    deepest = overlaps.deepest_of_each(found, scores, count)
    if is_suspect and deepest.min() < _DEEP:
        return None
    metres = overlaps.deepest_of_each(found, found["depth"] * (scores > 0.5), count)
    lengths = boundaries.of(history).lengths()[starts.rows, starts.columns]
    is_brief = lengths <= boundaries.at_once(history.dt)
    is_inside = (deepest >= 1) | (metres > _MAX_USUAL_DEPTH)
    is_fatal = is_inside.any() and is_brief[is_inside].mean() >= 0.8
    if is_inside.mean() <= 0.5 and not (is_fatal and _is_many(is_inside, _USUAL_SHARE_INSIDE)):
        if deepest.max() < _DEEP:
            return None
        # Many tasks draw the joints at random, and then a limb often begins in the floor.
        calm = starts.qpos.copy()
        hinges = scene.model.jnt_qposadr[scene.model.jnt_type == HINGE]
        calm[:, hinges] = np.median(calm[:, hinges], axis=0)
        again = scene.overlaps(history, starts._replace(qpos=calm), buried=True)
        anyway = np.minimum(deepest, overlaps.deepest_of_each(again, scene.excess(again), count))
        is_inside = anyway >= _DEEP
        if not (_is_many(is_inside, _USUAL_SHARE_DEEP) or (anyway >= _VERY_DEEP).sum() >= 2):
            return None
    inside = np.flatnonzero(is_inside)
    example = inside[np.argsort(deepest[inside])[len(inside) // 2]]
    _, (geom, other), depth = found[np.where(found["pose"] == example, scores, 0).argmax()].item()
    row, column = starts.rows[example], starts.columns[example]
    env, step = reading.place(history, row, column)
    share, in_ground = depth / scene.size[geom], not scene.thing[other]
    name = scene.body_name(scene.thing[geom])
    if not in_ground:
        advice = "Have the reset place them apart, or draw again when they overlap."
    elif is_inside.mean() > 0.5 and not is_suspect:
        advice = f"Raise the position that the reset gives {name}, above the ground at that place."
    else:
        advice = f"Have the reset add the height of the ground at the place where {name} starts."
    how_many = "In some envs, episodes start" if is_suspect else _how_many(is_inside)
    if is_fatal:
        advice = f"Those episodes end at once. {advice}"
    text = (
        f"{how_many} inside {'the ground' if in_ground else 'another object'}: in env "
        f"{env}, {scene.name(geom)} is {length_text(depth)} deep in {scene.name(other)}, which is "
        f"{share:.0%} of the size of {name}. {advice}"
    )
    values = {"depth": depth, "share_of_size": share, "starts": len(inside), "examined": count}
    severity = FAULT if is_fatal or deepest[example] >= _DEEP else WARNING
    if not is_fatal and share < _SMALL_SHARE and _are_as_modelled(history, starts):
        severity, text = NOTE, f"{text} {_AS_MODELLED}"
    depths = 1000 * overlaps.deepest_of_each(found, found["depth"], count)
    envs, title = history.store.env_ids[starts.columns], "The deepest overlap at each start, in mm"
    shown = evidence.against_others(title, envs, depths, is_inside, "those inside")
    return Finding(
        "reset",
        severity,
        text,
        env,
        step,
        values=values,
        topic="inside",
        evidence=[shown],
        explains=(*_ENDINGS, "penetration/sinks", "penetration/through", "cause"),
    )


@check(title="Starts in the air", plot="qpos", overlay="contacts", order=20.2, clips="some")
def starts_in_the_air(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding if an upright robot begins its episodes with a long fall."""
    scene, starts = overlaps.scene_of(history), _starts(history, env)
    ends, qpos = boundaries.of(history), history.read("qpos")
    for base in (each for each in scene.free_bodies if each.is_actuated and len(starts.rows)):
        z = base.address + 2
        if np.median(skeleton.tilts(scene.model, base.joint, starts.qpos)) > _UPRIGHT_DEGREES:
            continue
        own, gaps = scene.thing == base.body, np.zeros(len(starts.rows))
        for index, model, data in scene.posed(history, starts):
            bottom = skeleton.bounds(model, data, own)[:, 0, 2].min()
            gaps[index] = bottom - scene.top(model, data, data.xpos[base.body])
        is_high = np.isfinite(gaps) & (gaps > _HIGH * base.size)
        # What flies, hangs or stands on something that moves does not fall from there.
        age = ends.age[starts.rows, starts.columns]
        wanted = np.ceil(np.sqrt(_HIGH * base.size / scene.gravity) / history.dt).astype(int)
        lengths = ends.lengths()[starts.rows, starts.columns]
        ages = np.minimum(lengths, wanted).astype(int)
        later = starts.rows + ages - age
        seen = np.flatnonzero(is_high & (ages > age) & (later < len(qpos)))
        drops = (
            qpos[starts.rows[seen], starts.columns[seen], z]
            - qpos[later[seen], starts.columns[seen], z]
        )
        free_fall = scene.gravity / 2 * (ages[seen] ** 2 - age[seen] ** 2) * history.dt**2
        if is_high.mean() < _MIN_SHARE_HIGH or not len(seen) or np.median(drops / free_fall) < 0.7:
            continue
        gap, name = float(np.median(gaps[is_high])), scene.body_name(base.body)
        text = (
            f"{_how_many(is_high)} in the air: {name} falls by {length_text(gap)} before it "
            f"touches the ground, which is {gap / base.size:.0%} of its size. Lower the height "
            "that the reset gives it, and check that the ground's height is not added twice."
        )
        place = reading.place(history, starts.rows[seen[0]], starts.columns[seen[0]])
        component = reading.component(history, "qpos", z)
        values = {"height": gap, "share_of_size": gap / base.size}
        yield Finding(
            "reset",
            WARNING,
            text,
            *place,
            component=component,
            values=values,
            topic="in_the_air",
            explains=(ENDED_EARLY, "penetration/sinks"),
        )
        return


@check(
    title="Starts beyond a joint's range", plot="qpos", overlay="joints", order=20.4, clips="some"
)
def starts_beyond_range(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding for the joints that begin their episodes far outside their ranges."""
    models, starts = history.store.origin.models, _starts(history, env)
    model = models.nominal
    joints = np.flatnonzero(np.isin(model.jnt_type, (HINGE, SLIDE)) & (model.jnt_limited != 0))
    if skeleton.is_disabled(model, "LIMIT") or not (len(joints) and len(starts.rows)):
        return
    envs, steps = history.store.env_ids[starts.columns], history.store.steps.start + starts.rows
    fields = models.fields_of(envs, steps) if "jnt_range" in models.fields else {}
    angles = starts.qpos[:, model.jnt_qposadr[joints]]
    ranges = models.per_row("jnt_range", fields)[:, joints]
    low, high = (np.broadcast_to(ranges[..., each], angles.shape) for each in (0, 1))
    # A joint that is locked by a tiny range leaves it by many times that range under any load.
    least = np.where(model.jnt_type[joints] == HINGE, 0.5, 0.02)
    excess = np.maximum(low - angles, angles - high) / np.maximum(high - low, least)
    # Noise on a pose at the limit, such as a closed gripper's, puts half of the starts outside.
    usual, often = np.quantile(excess, [0.25, 0.8], axis=0)
    scores = np.maximum(usual / _USUALLY_BEYOND, often / _OFTEN_BEYOND)
    if scores.max() < 1:
        return
    worst = int(scores.argmax())
    at = int(excess[:, worst].argmax()), worst
    name, others = labels.name_of(model, "jnt", joints[worst]), int((scores >= 1).sum()) - 1
    text = (
        f"{_how_many(excess[:, worst] > 0)} with {name} outside its range of {low[at]:.3g} to "
        f"{high[at]:.3g}, as far as at {angles[at]:.3g}. "
        + f"The same holds for {counted(others, 'other joint')}. "
        * bool(others)
        + "The limit then throws the joint back. Check the pose that the reset gives, its order of "
        "joints, its units and its noise."
    )
    lengths = boundaries.of(history).lengths()[starts.rows, starts.columns]
    is_meant = _are_as_modelled(history, starts)
    is_meant &= (lengths <= boundaries.at_once(history.dt)).mean() < 0.5
    row, column = starts.rows[at[0]], starts.columns[at[0]]
    position = history.read("qpos")[:, column, model.jnt_qposadr[joints[worst]]]
    levels = {"at this start": angles[at], "upper stop": high[at], "lower stop": low[at]}
    shown = evidence.lines(
        history, row, column, f"The joint {name}", {"position": position}, levels
    )
    yield Finding(
        "reset",
        NOTE if is_meant else WARNING,
        f"{text} {_AS_MODELLED}" if is_meant else text,
        *reading.place(history, row, column),
        component=name,
        values={"value": angles[at], "low": low[at], "high": high[at], "joints": others + 1},
        topic="beyond_range",
        evidence=[shown],
        explains=(ENDED_EARLY,),
    )


def _starts(history: BaseHistory, env: int | None) -> Poses:
    """Returns some starts of each env, so that one which is reset in every step hides no other."""
    starts, asked = boundaries.starts(history), np.flatnonzero(reading.is_judged(history, env))
    asked = numerics.spread(asked, _MAX_STARTS)
    each = min(_MAX_STARTS // len(asked), _STARTS_OF_ONE_ENV)
    chosen = [numerics.spread(np.flatnonzero(starts.columns == column), each) for column in asked]
    return starts.where(np.concatenate(chosen))


def _are_as_modelled(history: BaseHistory, starts: Poses) -> bool:
    """Returns whether some starts are the model's only pose, with a little noise."""
    model = history.store.origin.models.nominal
    has_one_pose = np.allclose(model.key_qpos, model.qpos0)
    return has_one_pose and bool(np.abs(starts.qpos - model.qpos0).max() < _POSE_NOISE)


def _is_many(is_affected: np.ndarray, usual_share: float) -> bool:
    """Returns whether more starts are affected than chance would make of a usual share."""
    expected = usual_share * len(is_affected)
    return bool(is_affected.sum() > expected + 3.5 * np.sqrt(expected) + 1)


def _how_many(is_affected: np.ndarray) -> str:
    if is_affected.all():
        return "Episodes start"
    return f"{is_affected.sum():,} of {counted(len(is_affected), 'episode')} start"

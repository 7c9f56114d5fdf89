"""Finds the policy's inputs that are dead, drowned in noise, clipped or out of scale."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.command import NOT_FOLLOWED
from batchstudio.analysis.checks.registry import FAULT, NOTE, SEVERITIES, WARNING, Finding, check
from batchstudio.analysis.meaning import blanks, observations, quantities
from batchstudio.analysis.meaning.blanks import NOISE, STILL, Missing, Segment, Survey
from batchstudio.analysis.meaning.excerpt import Excerpt
from batchstudio.analysis.wording import joined
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import channels

_MIN_ROWS = 30
# The most noise that is plausible, as a standard deviation in MuJoCo's units. Each is about three
# times the largest that Playground's and mjlab's tasks have.
_MAX_NOISE = {
    quantities.JOINT_POS: 0.1,
    quantities.JOINT_VEL: 2.5,
    quantities.ANG_VEL: 0.5,
    quantities.LIN_VEL: 0.8,
    quantities.GRAVITY: 0.12,
}
_MAX_POSITION_NOISE, _MAX_UNKNOWN_NOISE = 0.1, 2.5
_MIN_CLIPPED = 0.6
# Networks begin with weights for inputs of about 1.
_LARGE_FACTOR, _BLATANT_FACTOR, _LARGE_VALUE = 8.0, 40.0, 8.0
_TINY_FACTOR, _TINY_VALUE = 0.005, 0.02
_LARGE_UNKNOWN, _BLATANT_UNKNOWN = 100.0, 1000.0
_MIN_ORIGIN_SPREAD, _MIN_ORIGIN_ENVS = 1.0, 6
_POSITION = r"pos(\b|_|ition)|_to_|dist"
_OF_THE_ROBOT = r"(\b|_)(ee|tcp|gripper|hand|tip|fingertips?|foot|feet)_"
_ADVICE_ON_DEAD = "Check what it reads and its scale, and that each step computes it anew."
_TITLES = {
    "dead": "Dead observation",
    "noise": "Observation drowned in noise",
    "clipped": "Clipped observation",
    "scale": "Observation out of scale",
    "world_position": "World position observed",
}


class _Flaw(NamedTuple):
    """What is wrong with a segment. Flaws with one topic have one cause, and make one finding."""

    segment: Segment
    topic: str
    severity: str
    statement: str
    advice: str
    values: dict[str, float]
    missing: Missing | None = None


@check(order=40, clips="some")
def observation(history: BaseHistory) -> Iterator[Finding]:
    store = history.store
    read = observations.channels_of(store, observations.policy_channels(store))
    if not read or len(store.steps) < 3:
        return
    rows = Excerpt(store)
    with np.errstate(all="ignore"):
        survey = Survey(rows, read, observations.of_excerpt(rows, read))
        if survey.is_used.sum() < _MIN_ROWS:
            return
        flaws = list(_flaws(rows, survey))
    for topic in dict.fromkeys(each.topic for each in flaws):
        yield _finding(rows, survey, [each for each in flaws if each.topic == topic])


def _has_normaliser(rows: Excerpt) -> bool:
    return any(
        value is True
        for key, value in rows.origin.setup.settings.items()
        if re.search(r"(obs\w*|empirical)_norm|norm\w*_(obs|input)", key) and "critic" not in key
    )


def _flaws(rows: Excerpt, survey: Survey) -> Iterator[_Flaw]:
    segments = survey.segments
    sensed = [s for s in segments if not (s.term and s.term.quantity.startswith(quantities.INPUTS))]
    if all(each.blank == STILL for each in sensed):
        # One constant channel may be all that the user has recorded of a larger observation.
        is_whole = sum(len(each.indices) for each in sensed) > rows["ctrl"].shape[2] + 3
        if is_whole and (motion := survey.spread(rows["qvel"])) > 0.01:
            statement = f"{_stillness(survey, sensed[0])}, like all else that the policy senses"
            advice = "The robot moves meanwhile. Compute the observation again after each step."
            yield _Flaw(sensed[0], "dead/all", FAULT, statement, advice, {"motion": motion})
            return
    has_normaliser = _has_normaliser(rows)
    for segment in segments:
        if not np.isfinite(segment.values[survey.is_used]).mean() > 0.9:
            continue
        flaw = (
            (segment.blank and _blank(rows, survey, segment))
            or _clipped(survey, segment)
            or _world_position(rows, survey, segment)
            or (
                not _is_motor_force(rows, segment)
                and _out_of_scale(survey, segment, has_normaliser)
            )
            or _drowned(survey, segment)
        )
        if flaw:
            yield flaw


def _blank(rows: Excerpt, survey: Survey, segment: Segment) -> _Flaw | None:
    """Judges a segment that is constant, frozen or pure noise."""
    noise, name = survey.spread(segment.values, 1), segment.own_name.lower()
    for missing in survey.meant_for(segment):
        quantity, is_command = missing.quantity, missing.quantity == quantities.COMMAND
        held = missing.values[survey.is_used]
        motion = float(held.std(axis=0).max()) if is_command else survey.spread(missing.values)
        limit = _MAX_NOISE.get(quantity, 0.1)
        # So much motion would have shown through noise of this size.
        shows_through = motion * math.sqrt(held.size) / 20
        if not name and shows_through < survey.noise_elsewhere(segment, missing):
            continue
        if segment.blank == STILL:
            # A command is meant to last. It is dead only if it is the same for different ones.
            is_alike = not np.ptp(segment.values[survey.is_used], axis=0).any()
            is_dead = motion > 0.01 * limit and (is_alike or not is_command)
        else:
            # The scale is not known, so the noise may be the usual one, scaled down.
            is_dead = shows_through > max(limit / 3, noise)
        if is_dead:
            return _dead_flaw(survey, segment, missing, motion)
        is_alone = name or held.shape[1] == len(segment.indices)
        if segment.blank == NOISE and is_alone and noise > limit:
            return _noise_flaw(segment, noise, motion)._replace(missing=missing)
    is_position = re.search(_POSITION, name) and not re.search(blanks.BY_DESIGN, name)
    if segment.blank == NOISE:
        limit = _MAX_POSITION_NOISE if is_position else _MAX_UNKNOWN_NOISE
        return _noise_flaw(segment, noise, None) if noise > limit else None
    is_whole = sum(each.own_name == segment.own_name for each in survey.segments) == 1
    is_zero = not segment.values[survey.is_used].any()
    motion = survey.spread(rows["qpos"])
    is_of_robot = re.search(_OF_THE_ROBOT, name)
    if is_whole:
        should_move = is_of_robot or (is_zero and len(segment.indices) > 2)
    else:
        # In a planar scene, one axis of a position is always 0.
        should_move = (
            is_of_robot and is_zero and len(skeleton.free_joints(rows.origin.models.nominal))
        )
    if not (is_position and should_move and motion > 0.01):
        return None
    statement = _stillness(survey, segment)
    if not is_whole:
        statement += f" in {segment.channel}[{_place(segment)}]"
    statement += ", while the robot moves"
    return _Flaw(segment, f"dead/{name}", WARNING, statement, _ADVICE_ON_DEAD, {"motion": motion})


def _dead_flaw(survey: Survey, segment: Segment, missing: Missing, motion: float) -> _Flaw:
    name = missing.quantity
    if missing.is_partial and len(missing.parts) < 4:
        name = joined([f"{name}.{part}" for part in missing.parts])
    clue = "name" if segment.own_name else "size and place"
    statement = (
        f"{_stillness(survey, segment)}. By its {clue} it should hold {name}, which varies by "
        f"{motion:.2g}, and which the policy gets nowhere else"
    )
    severity = FAULT if segment.own_name else WARNING
    topic = f"dead/{missing.quantity}"
    return _Flaw(segment, topic, severity, statement, _ADVICE_ON_DEAD, {"motion": motion}, missing)


def _stillness(survey: Survey, segment: Segment) -> str:
    values = segment.values[survey.is_used]
    if segment.blank == NOISE:
        return "holds nothing but noise"
    if share := (survey.changes(segment.values) != 0).any(axis=1).mean():
        return f"changes in only {share:.1%} of the steps"
    if np.ptp(values, axis=0).any():
        return "does not change within an episode"
    return "is constant" if values.any() else "is always 0"


def _drowned(survey: Survey, segment: Segment) -> _Flaw | None:
    term = segment.term
    if term is None:
        return None
    is_position = term.quantity.endswith("_pos")
    limit = _MAX_NOISE.get(term.quantity, _MAX_POSITION_NOISE if is_position else math.inf)
    own = [each for each in term.components if each.index in segment.indices]
    noises = np.array([each.noise / abs(each.scale) for each in own])
    quantity = next((each for each in survey.quantities if each.name == term.quantity), None)
    # A body's velocity resembles its joint's. If the policy has the joint's too, nothing is lost.
    clear = {
        each.part
        for other in survey.segments
        if other.term and other.term.quantity == term.quantity
        for each in other.term.components
        if each.noise <= limit * abs(each.scale)
    }
    noisy = [each.part for each, noise in zip(own, noises, strict=True) if noise > limit]
    noisy = [part for part in noisy if part not in clear]
    if not noisy:
        return None
    noise = float(np.median(noises[noises > limit]))
    if quantity is None:
        total = survey.spread(segment.values) / abs(own[0].scale)
        motion = math.sqrt(max(total**2 - noise**2, 0))
    else:
        motion = survey.spread(quantity.values[..., np.isin(quantity.parts, noisy)])
    return _noise_flaw(segment, noise, motion) if noise > motion / 2 else None


def _noise_flaw(segment: Segment, noise: float, motion: float | None) -> _Flaw:
    statement, values = f"has noise with a standard deviation of {noise:.2g}", {"noise": noise}
    if motion is None:
        statement += ", and no signal shows through it"
    else:
        statement += f", while what it measures varies by {motion:.2g}"
        values["motion"] = motion
    advice = (
        "The policy can hardly use that. Lower the noise to the real sensor's, and check its units "
        "and whether it is added before or after the scale."
    )
    return _Flaw(segment, "noise", WARNING, statement, advice, values)


def _clipped(survey: Survey, segment: Segment) -> _Flaw | None:
    values, term = segment.values[survey.is_used], segment.term
    name = term.quantity if term else segment.own_name
    # A policy may well saturate its own action.
    if segment.blank or name.startswith(quantities.INPUTS) or "action" in name:
        return None
    low, high = np.nanmin(values), np.nanmax(values)
    # Flags have few values, and forces and rays rest at one end. A clip is the same both ways.
    is_clip = np.isclose(low, -high) or (term and any(each.clip for each in term.components))
    share = float(np.isin(values, [each for each in (low, high) if each]).mean())
    if not is_clip or share < _MIN_CLIPPED or len(np.unique(values)) < 10:
        return None
    statement = f"is clipped at {low:.3g} or {high:.3g} in {share:.0%} of its values"
    advice = "The policy sees little more than its sign. Widen the clip, or scale it down first."
    return _Flaw(segment, "clipped", WARNING, statement, advice, {"share": share, "limit": high})


def _world_position(rows: Excerpt, survey: Survey, segment: Segment) -> _Flaw | None:
    """Finds numbers whose mean in each env follows the place of that env in the world."""
    is_used = survey.is_used[..., None]
    counts = is_used.sum(axis=0)
    envs = counts[:, 0] > 0
    if envs.sum() < _MIN_ORIGIN_ENVS:
        return None

    def means(values: np.ndarray) -> np.ndarray:
        found = (np.where(is_used, values, 0).sum(axis=0) / counts)[envs]
        return found - found.mean(axis=0)

    model = rows.origin.models.nominal
    starts = rows[channels.RESET_QPOS if channels.RESET_QPOS in rows else "qpos"]
    free = model.jnt_qposadr[skeleton.free_joints(model)]
    places = means(np.dstack([starts[..., [*free, *free + 1]], rows["mocap_pos"]]))
    places = places[:, places.std(axis=0) > _MIN_ORIGIN_SPREAD]
    seen = means(segment.values)
    correlations = np.nan_to_num(seen.T @ places / np.outer(seen.std(axis=0), places.std(axis=0)))
    # With few envs and many numbers, a high correlation comes by chance.
    needed = 1 - min(0.03, (1e-4 / max(correlations.size, 1)) ** (2 / (envs.sum() - 2)))
    follows = (np.abs(correlations) / envs.sum() > needed).any(axis=1)
    spread = float(seen.std(axis=0)[follows].max(initial=0))
    if not spread > max(3 * survey.spread(segment.values[..., follows]), 0.1):
        return None
    statement = f"is a position in the world, and differs by {spread:.2g} between the envs"
    advice = (
        "It tells the policy where its env lies, which will not hold with another number of envs. "
        "Subtract the env's origin, or give it in the robot's frame."
    )
    return _Flaw(segment, "world_position", WARNING, statement, advice, {"spread": spread})


def _is_motor_force(rows: Excerpt, segment: Segment) -> bool:
    """Returns whether a segment is the action times the motors' gears. Forces are large."""
    if segment.term is None or segment.term.quantity not in (quantities.ACTION, "ctrl"):
        return False
    model = rows.origin.models.nominal
    scales = np.array([each.scale for each in segment.term.components])
    gears = model.actuator_gear[:, 0] * model.actuator_gainprm[:, 0]
    is_gear = np.isclose(scales[:, None], gears[model.actuator_biastype == 0], rtol=0.02)
    return bool(is_gear.any(axis=1).all())


def _out_of_scale(survey: Survey, segment: Segment, has_normaliser: bool) -> _Flaw | None:
    values, term = segment.values[survey.is_used], segment.term
    size = float(np.sqrt(np.nanmedian(np.square(values).mean(axis=1))))
    advice = "Scale it to about 1"
    if term is None:
        # Forces are large by nature, but they are rough, and are 0 between contacts.
        is_smooth = survey.spread(segment.values, 1) < 0.5 * survey.spread(segment.values)
        is_position = re.search(_POSITION, segment.own_name.lower())
        is_force = not is_position and ((values == 0).mean() > 0.01 or not is_smooth)
        if segment.blank == STILL or is_force or size < _LARGE_UNKNOWN / (5 if is_position else 1):
            return None
        is_blatant = bool(is_position) or size > _BLATANT_UNKNOWN
        topic, statement, numbers = "scale", f"has values of about {size:,.0f}", {"size": size}
    else:
        scale = float(np.median([abs(each.scale) for each in term.components]))
        unit = _unit(term.quantity, scale)
        is_tiny = scale < _TINY_FACTOR and size < _TINY_VALUE
        is_tiny &= term.quantity in (*_MAX_NOISE, quantities.COMMAND)
        if not (unit or is_tiny or (scale > _LARGE_FACTOR and size > _LARGE_VALUE)):
            return None
        is_blatant = bool(unit) or not _TINY_FACTOR < scale < _BLATANT_FACTOR
        topic, numbers = f"scale/{unit}" if unit else "scale", {"scale": scale, "size": size}
        factor, usual = (f"{float(f'{each:.3g}'):,g}" for each in (scale, size))
        statement = f"is {factor} times {term.quantity}, with values of about {usual}"
        if unit:
            statement += f", as if it were converted to {unit}"
            advice = "Give it in radians and metres, as MuJoCo does"
    if has_normaliser:
        advice += ". The normaliser hides much of this in training, but a deployment must match it."
    else:
        advice += ", or normalise the observations. A network learns badly from such an input."
    severity = NOTE if has_normaliser and not is_blatant else WARNING
    return _Flaw(segment, topic, severity, statement, advice, numbers)


def _unit(quantity: str, scale: float) -> str:
    """Returns the unit to which such a factor converts a quantity, if any."""
    factors = {}
    if re.search(r"joint_(pos|vel)|ang_?vel|euler|gyro", quantity):
        factors |= {"degrees": 180 / math.pi, "radians twice": math.pi / 180}
    if re.search(r"_pos$|lin_?vel", quantity):
        factors["millimetres"] = 1000.0
    return next((unit for unit, each in factors.items() if abs(scale / each - 1) < 0.06), "")


def _label(segment: Segment, survey: Survey) -> str:
    """Returns words for a segment, in the form that a condition takes where there is one."""
    channel = segment.channel
    siblings = [each for each in survey.segments if each.channel == channel]
    if len(siblings) == 1:
        return channel
    if segment.own_name and not channel.endswith(f"/{segment.own_name}"):
        return f"{channel}[{segment.own_name}]"
    return f"{channel}[{segment.term.name if segment.term else _place(segment)}]"


def _place(segment: Segment) -> str:
    indices = segment.indices
    return f"{indices[0]}:{indices.stop}" if len(indices) > 1 else str(indices[0])


def _finding(rows: Excerpt, survey: Survey, flaws: Sequence[_Flaw]) -> Finding:
    first = min(flaws, key=lambda each: SEVERITIES.index(each.severity))
    segment = first.segment
    # Stacked frames repeat a flaw, and add nothing to it.
    labels: dict[str, str] = {}
    for each in (flaw.segment for flaw in flaws):
        label = _label(each, survey)
        labels.setdefault(each.term.quantity if each.term else label, label)
    own = _label(segment, survey)
    others = [each for each in dict.fromkeys(labels.values()) if each != own][:5]
    text = f"The policy's input {own} {first.statement}."
    if others:
        text += f" {joined(others)} {'have' if others[1:] else 'has'} the same problem."
    step, env = np.argwhere(survey.is_used)[-1].tolist()
    index, shown = _proof(rows, survey, first, env)
    return Finding(
        "observation",
        first.severity,
        f"{text} {first.advice}",
        int(rows.envs[env]),
        int(rows.steps[step]),
        segment.channel,
        segment.indices[index] if rows.shape_of(segment.channel) else None,
        first.values,
        title=_TITLES[first.topic.partition("/")[0]],
        topic=first.topic,
        explains=NOT_FOLLOWED if first.topic in ("dead/command", "dead/all") else (),
        evidence=shown,
    )


def _proof(
    rows: Excerpt, survey: Survey, flaw: _Flaw, column: int
) -> tuple[int, list[evidence.Exhibit]]:
    """Returns which of a segment's numbers shows its flaw best, and what to hold that against."""
    segment, term = flaw.segment, flaw.segment.term
    values = np.nan_to_num(segment.values)
    if flaw.topic == "world_position":
        means = values.mean(axis=0)
        index = int(means.std(axis=0).argmax())
        title = f"Each env's mean of {segment.channel}[{segment.indices[index]}]"
        return index, [
            evidence.Spread(title, (evidence.EnvValues("all", rows.envs, means[:, index]),))
        ]
    # A number that is clipped, noisy or too large is among the largest.
    index = int(np.abs(values[:, column]).mean(axis=0).argmax())
    if flaw.missing is not None:
        name, parts, held, _ = flaw.missing
        part = int(np.nan_to_num(held[:, column]).std(axis=0).argmax())
        index = part if len(parts) == len(segment.indices) else index
    elif term and (same := [q for q in survey.quantities if q.name == term.quantity]):
        name, parts, held = same[0][:3]
        meant = [each.part for each in term.components if each.index == segment.indices[index]]
        if not meant or meant[0] not in parts:
            return index, []
        part = list(parts).index(meant[0])
    else:
        return index, []
    lines = {
        f"{segment.channel}[{segment.indices[index]}]": segment.values[:, column, index].copy(),
        f"{name}[{parts[part]}]": held[:, column, part].copy(),
    }
    title, steps = "The input against the real value", range(rows.steps[0], rows.steps[-1] + 1)
    return index, [evidence.Lines(title, int(rows.envs[column]), steps, lines)]

"""Groups the numbers that differ from training into mistakes."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from batchstudio.analysis.checks.evidence import Lines
from batchstudio.analysis.checks.registry import FAULT, Finding
from batchstudio.analysis.deployment import fitting, sentences
from batchstudio.analysis.deployment.candidates import MISREADINGS, WRONG_ORDER
from batchstudio.analysis.deployment.fitting import Fit
from batchstudio.analysis.deployment.laws import Law
from batchstudio.analysis.deployment.pair import mismatch, short
from batchstudio.analysis.deployment.sentences import OF_JOINTS, SMOOTHING, Timing
from batchstudio.analysis.meaning.quantities import ACTION, JOINT_POS

_SURE = 4.0  # standard errors
# A scale must differ by this share, and an offset by this much of the quantity's own unit.
_SCALE, _OFFSET = 0.04, 0.02
# A wrong frame shows little while the robot still faces the way it started, and matters later.
_LEAST_IMPACT_OF_A_FAULT = 0.4
# If so many terms have other scales, that is one mistake.
_MANY_SCALES = 3
_SHIFTED = "offset", "default_pose"
_VAGUE = fitting.CONSTANT, fitting.UNEXPLAINED, fitting.NOISY

_Groups = dict[str, list[Fit]]
_MakeLines = Callable[[str, Mapping[str, np.ndarray]], Lines]


def findings(
    fits: Sequence[Fit], timing: Timing, is_normalised: bool, lines: _MakeLines
) -> Iterator[Finding]:
    """Yields one finding for each mistake, however many numbers it has changed.

    `is_normalised` is whether the script normalises the observation itself. `lines` is
    `Pair.lines`, for the rows of the fits.
    """
    groups: _Groups = collections.defaultdict(list)
    trained = {each.law.quantity for each in fits if not each.law.is_target}
    laws = {(r.law.is_target, r.law.quantity, r.law.part): r.law for r in fits}
    for each in fits:
        for topic in _topics(each, trained, timing):
            groups[topic].append(each)
            if topic == "joints" and each.column is not None:
                moved = laws.get((each.law.is_target, each.law.quantity, each.column.part))
                for other in _beside_the_order(each, moved or each.law):
                    groups[other].append(each)
    for merge in (_merge_history, _merge_layout, _merge_scales, _merge_quaternion, _merge_vague):
        merge(groups, fits)
    shifted = [topic for topic in groups if topic.startswith(_SHIFTED) and groups[topic]]
    for topic in shifted if is_normalised and len(shifted) > 1 else ():
        _move(groups, topic, "normaliser", only_inputs=True)
    for topic, group in groups.items():
        if group:
            said = sentences.of(topic.partition("/")[0], group, fits, timing)
            impact = max(_impact(group), _LEAST_IMPACT_OF_A_FAULT * (said.severity == FAULT))
            yield mismatch(
                topic,
                impact,
                said.text,
                said.severity,
                [*_evidence(group, said.text, lines)],
                training=said.training,
                deployment=said.deployment,
                inputs=sorted({each.law.index for each in group if not each.law.is_target}),
            )


def _evidence(group: Sequence[Fit], text: str, lines: _MakeLines) -> Iterator[Lines]:
    """Yields both sides of an input and a target: the first in the text, or else the worst."""

    def rank(fit: Fit) -> tuple[bool, float, float]:
        name = short(fit.law.part) if fit.law.is_target else sentences.what(fit.law)
        place = text.find(name) if name in text else math.inf
        return fit.law.place in text, -place, fit.relative_miss

    for is_target in (False, True):
        known = [r for r in group if r.law.is_target == is_target and np.isfinite(r.trained).any()]
        if worst := max(known, key=rank, default=None):
            title = sentences.title(worst.law)
            yield lines(title, {"the deployment": worst.values, "as in training": worst.trained})


def _topics(fit: Fit, trained: set[str], timing: Timing) -> Iterator[str]:
    """Yields how a number differs. Numbers with the same topic are of one mistake."""
    law, column, form = fit.law, fit.column, fit.form
    if form != fitting.FITTED:
        if not _is_as_in_training(fit):
            yield f"{form}/{law.quantity}" if form == fitting.CONSTANT else form
        elif form == fitting.FILTERED and abs(fit.scale / law.scale - 1) > _SCALE:
            yield f"scale/{'action' if law.is_target else law.quantity}"
    elif column is not None and column.quantity != law.quantity:
        name, _, misreading = column.quantity.partition(":")
        if column.quantity in trained and not law.is_target:
            yield "terms"
        elif law.is_checkable:
            key = "order" if MISREADINGS.get(misreading, "").startswith(WRONG_ORDER) else misreading
            key = key or ("world" if name.endswith("_world") else law.quantity)
            is_base = name.startswith(("base_", "joint_", "gravity", ACTION))
            yield f"quantity/{key if is_base else 'sensor'}"
    elif column is not None and column.part != law.part:
        yield "joints" if law.quantity in OF_JOINTS else "axes"
    elif column is not None:
        allowed = timing.of_targets if law.is_target else timing.of_inputs
        if abs(column.lag - law.lag) > allowed + (0.01 if law.quantity == ACTION else timing.slack):
            yield "delay"
        if law.smoothing > SMOOTHING:
            yield fitting.FILTERED
        yield from _of_values(fit, is_elsewhere=fit.is_exact and column.site != law.site)


def _is_as_in_training(fit: Fit) -> bool:
    law = fit.law
    if fit.form == fitting.FILTERED and fit.smoothing is not None:
        return abs(fit.smoothing - law.smoothing) <= SMOOTHING
    if fit.form == fitting.CLIPPED:
        side, (low, high) = fit.amount, law.span
        gap = high - np.nanmax(fit.values) if side > 0 else np.nanmin(fit.values) - low
        return gap <= 0.03 * (high - low) + 2 * law.noise
    return fit.form in (fitting.CLOSE, fitting.UNCHECKED)


def _of_values(fit: Fit, is_elsewhere: bool) -> Iterator[str]:
    """Yields the topic of a number that holds the right quantity, if it has other values."""
    law, ratio = fit.law, fit.scale / fit.law.scale
    tolerance = _SCALE + _SURE * math.hypot(fit.scale_error, law.scale_error) / abs(law.scale)
    if abs(ratio + 1) <= tolerance < abs(ratio - 1):
        yield f"sign/{'joints' if law.quantity in OF_JOINTS else 'base'}"
    elif abs(ratio - 1) > tolerance:
        yield f"scale/{'action' if law.is_target else law.quantity}"
    elif is_elsewhere and fit.miss > 0.1 * law.spread:
        yield f"quantity/{law.quantity}"
    elif law.is_clipped and _is_beyond_span(fit):
        yield "unclipped"
    elif abs(fit.shift) > _OFFSET + _SURE * fit.shift_error:
        is_pose = law.is_target or law.quantity == JOINT_POS
        yield "default_pose" if is_pose else f"offset/{law.quantity}"


def _is_beyond_span(fit: Fit) -> bool:
    low, high = fit.law.span
    beyond = max(low - np.nanmin(fit.values), np.nanmax(fit.values) - high)
    return beyond > 0.03 * (high - low) and abs(fit.shift) <= _OFFSET + _SURE * fit.shift_error


def _beside_the_order(fit: Fit, moved: Law) -> list[str]:
    """Returns the topics of a number with another joint's value, as if the order were right.

    A script's scales and default pose may have moved with its joints, or have stayed in place.
    """
    laws = [
        dataclasses.replace(a, scale=b.scale, offset=a.offset * (a.is_target or b.scale / a.scale))
        for a, b in itertools.product((fit.law, moved), repeat=2)
    ]
    topics = [[*_of_values(dataclasses.replace(fit, law=law), False)] for law in laws]
    return [each for each in topics[0] if each != "unclipped"] if all(topics) else []


def _move(groups: _Groups, source: str, target: str, only_inputs: bool = False) -> None:
    moved = [r for r in groups.get(source, ()) if not (only_inputs and r.law.is_target)]
    groups[source] = [each for each in groups.get(source, ()) if each not in moved]
    groups[target] += moved


def _merge_history(groups: _Groups, fits: Sequence[Fit]) -> None:
    """A delay makes all frames of a stack equally late. Anything else is of the stack itself."""
    late = {each.law.quantity for each in groups.get("delay", ()) if not each.law.is_target}
    shifts = {
        (each.law.quantity, each.law.part, round(each.column.lag - each.law.lag))
        for each in fits
        if each.column and not each.law.is_target and each.law.quantity in late
    }
    if len(shifts) > len({each[:2] for each in shifts}):
        _move(groups, "delay", "history", only_inputs=True)


def _merge_layout(groups: _Groups, _: Sequence[Fit]) -> None:
    """A term that has moved shifts joints and frames, and puts the command in another's place."""
    displaced = "scale", "sign", "default_pose", "offset"
    reordered = {*groups.get("joints", ())} if groups.get("terms") else set()
    for topic in (each for each in groups if each.startswith(displaced)):
        groups[topic] = [r for r in groups[topic] if r.law.is_target or r not in reordered]
    displaced = "joints", "axes", "history", "delay", "quantity", fitting.CLIPPED, *_VAGUE
    displaced += fitting.FILTERED, fitting.ROTATED
    for topic in [*groups] if groups.get("terms") else ():
        if topic.startswith(displaced):
            _move(groups, topic, "terms", only_inputs=True)


def _merge_scales(groups: _Groups, _: Sequence[Fit]) -> None:
    """One wrong unit scales several terms alike, and the actions by its inverse."""
    scaled = [topic for topic in groups if topic.startswith("scale/")]
    for first, second in itertools.combinations(scaled, 2):
        if groups[first] and groups[second]:
            a, b = (np.median([r.scale / r.law.scale for r in groups[t]]) for t in (first, second))
            if np.isclose([a / b, a * b], 1, 0.08).any():
                _move(groups, second, first)
    scaled = [topic for topic in scaled if groups[topic] and topic != "scale/action"]
    if len(scaled) >= _MANY_SCALES:
        # A task's scales leave the last action as it is, and a normaliser does not.
        is_normalised = any(r.law.quantity == ACTION for topic in scaled for r in groups[topic])
        shifted = [t for t in groups if t.startswith(_SHIFTED) and is_normalised]
        for topic in scaled + shifted:
            _move(groups, topic, "normaliser" if is_normalised else "scales", only_inputs=True)


def _merge_quaternion(groups: _Groups, _: Sequence[Fit]) -> None:
    is_of_quaternion = all(each.law.quantity == "base_quat" for each in groups.get("axes", ()))
    if groups.get("quantity/order") and is_of_quaternion:
        _move(groups, "axes", "quantity/order")
    # Axes in another order also have other signs, if the frame is to stay right-handed.
    if groups.get("axes"):
        _move(groups, "sign/base", "axes")


def _merge_vague(groups: _Groups, _: Sequence[Fit]) -> None:
    """What is not understood of a quantity belongs to a mistake that is named for its rest."""

    def key(fit: Fit) -> tuple[str, bool]:
        return fit.law.quantity, fit.law.is_target

    for vague in (fitting.UNEXPLAINED, fitting.NOISY, fitting.CONSTANT, fitting.CLIPPED):
        topics = [topic for topic in groups if topic.startswith(vague)]
        named = {key(r) for topic, group in groups.items() if topic not in topics for r in group}
        for topic in topics:
            groups[topic] = [each for each in groups[topic] if key(each) not in named]


def _impact(group: Sequence[Fit]) -> float:
    """Grows with how far the numbers are off, in units of their spread in training."""
    weights = [2 if r.law.is_target else 0.5 if r.law.quantity == ACTION else 1 for r in group]
    size = np.linalg.norm(np.multiply(weights, [each.relative_miss for each in group]))
    return float(1 - 1 / (1 + size / 2))

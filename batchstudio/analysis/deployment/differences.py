"""Groups the numbers that differ from training into mistakes, and puts each into words."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding
from batchstudio.analysis.deployment import fitting
from batchstudio.analysis.deployment.candidates import MISREADINGS, OWN_SENSOR, WRONG_ORDER
from batchstudio.analysis.deployment.fitting import Column, Reading
from batchstudio.analysis.deployment.laws import Law
from batchstudio.analysis.deployment.pair import mismatch, short
from batchstudio.analysis.meaning.quantities import (
    ACTION,
    ANG_VEL,
    COMMAND,
    GRAVITY,
    JOINT_POS,
    JOINT_VEL,
    LIN_VEL,
)
from batchstudio.analysis.wording import joined, listed

RELATIVE, ABSOLUTE = "relative", "absolute"
"""The forms of a target that is added to something in one of the two, and not in the other."""

_SURE = 4.0  # standard errors
# A scale must differ by this share, and an offset by this much of the quantity's own unit.
_SCALE, _OFFSET = 0.04, 0.02
_SMOOTHING = 0.03
_WORDS = {
    JOINT_POS: "position",
    JOINT_VEL: "velocity",
    ACTION: "last action",
    LIN_VEL: "the base's linear velocity",
    ANG_VEL: "the base's angular velocity",
    f"{LIN_VEL}_world": "the base's linear velocity in the world frame",
    f"{ANG_VEL}_world": "the base's angular velocity in the world frame",
    GRAVITY: "projected gravity",
    "base_up": "the base's up axis in the world frame",
    "base_euler": "the base's Euler angles",
    "base_quat": "the base's quaternion",
    "base_xmat": "the base's rotation matrix",
    "base_pos": "the base's position",
    COMMAND: "the command",
}
_OF_JOINTS = JOINT_POS, JOINT_VEL, ACTION
_UNITS = {
    180 / math.pi: "degrees in place of radians",
    math.pi / 180: "radians taken for degrees",
    9.81: "m/s² in place of a unit vector",
    30 / math.pi: "rpm in place of rad/s",
    0.5 / math.pi: "turns in place of radians",
    1000: "thousandths, such as millimetres",
}
_MIRRORS = {
    "The left and right {} are swapped.": [("left", "right"), ("l", "r")],
    "The front and rear {} are swapped.": [
        *(("front", other) for other in ("rear", "hind", "back")),
        *(("f", other) for other in "rhb"),
    ],
}


class Timing(NamedTuple):
    """What is needed to judge a lag.

    Attributes:
        dt: The seconds between two calls of the deployment's policy.
        slack: The steps by which a lag may differ in any case, as that of a stale sensor does.
        of_inputs: The steps by which training delays its inputs at random.
        of_targets: The same for its targets.
    """

    dt: float
    slack: float
    of_inputs: float
    of_targets: float


class _Said(NamedTuple):
    text: str
    training: object
    deployment: object
    severity: str = FAULT


_Group = Sequence[Reading]


def findings(readings: Sequence[Reading], timing: Timing) -> Iterator[Finding]:
    """Yields one finding for each mistake, however many numbers it has changed."""
    groups = collections.defaultdict[str, list[Reading]](list)
    trained = {each.law.quantity for each in readings if not each.law.is_target}
    for each in readings:
        for topic in _topics(each, trained, timing):
            groups[topic].append(each)
    _merge(groups, readings)
    for topic, group in groups.items():
        said = _WORDINGS[topic.partition("/")[0]](group, readings, timing)
        values = {"training": said.training, "deployment": said.deployment}
        values["inputs"] = [each.law.index for each in group if not each.law.is_target]
        yield mismatch(topic, _impact(group), said.text, said.severity, **values)


def _topics(reading: Reading, trained: set[str], timing: Timing) -> Iterator[str]:
    """Yields how a number differs. Numbers with the same topic are of one mistake."""
    law, column = reading.law, reading.column
    if reading.form == fitting.FILTERED and reading.smoothing is not None:
        if abs(reading.smoothing - law.smoothing) > _SMOOTHING:
            yield "filter"
    elif reading.form == fitting.CLIPPED:
        if _is_clipped_tighter(reading):
            yield "clip"
    elif reading.form not in (fitting.FITTED, fitting.CLOSE, fitting.UNCHECKED):
        topic = {fitting.FILTERED: "filter", ABSOLUTE: RELATIVE}.get(reading.form, reading.form)
        yield f"{topic}/{law.quantity}" if topic == fitting.CONSTANT else topic
    if column is None or reading.form != fitting.FITTED:
        return
    if column.quantity != law.quantity:
        name, _, misreading = column.quantity.partition(":")
        if column.quantity in trained:
            yield "terms"
        elif law.is_checkable:
            key = "order" if MISREADINGS.get(misreading, "").startswith(WRONG_ORDER) else misreading
            yield f"quantity/{key or ('world' if name.endswith('_world') else law.quantity)}"
        return
    if column.part != law.part:
        yield "joints" if law.quantity in _OF_JOINTS else "axes"
        return
    allowed = timing.of_targets if law.is_target else timing.of_inputs
    slack = 0.01 if law.quantity == ACTION and not law.is_target else timing.slack
    if abs(column.lag - law.lag) > slack + allowed:
        yield "delay"
    if law.smoothing > _SMOOTHING:
        yield "filter"
    ratio = reading.scale / law.scale
    error = math.hypot(reading.scale_error, law.scale_error) / abs(law.scale)
    if abs(ratio - 1) > _SCALE + _SURE * error:
        is_sign = abs(ratio + 1) <= _SCALE + _SURE * error
        kind = "joints" if law.quantity in _OF_JOINTS else law.quantity
        yield f"sign/{kind}" if is_sign else f"scale/{'action' if law.is_target else law.quantity}"
    elif reading.is_exact and column.site != law.site and reading.miss > 0.1 * law.spread:
        yield f"quantity/{law.quantity}"
    elif abs(_shift(reading)) > _OFFSET + _SURE * _shift_error(reading):
        is_pose = law.is_target or law.quantity == JOINT_POS
        yield "default_pose" if is_pose else f"offset/{law.quantity}"


def _unit(law: Law) -> float:
    """Returns the size in a number of one unit of its quantity, such as one radian."""
    return 1.0 if law.is_target else abs(law.scale)


def _shift(reading: Reading) -> float:
    """Returns by how much a number is too high, in the quantity's units."""
    law = reading.law
    # The better of the two scales carries each side's mean to the same place.
    scale = reading.scale if reading.scale_error < law.scale_error else law.scale
    own = reading.offset + reading.scale * reading.centre + scale * (law.centre - reading.centre)
    return (own - law.offset - law.scale * law.centre) / _unit(law)


def _shift_error(reading: Reading) -> float:
    law = reading.law
    of_scale = min(reading.scale_error, law.scale_error) * (law.centre - reading.centre)
    return math.hypot(reading.level_error, law.level_error, of_scale) / _unit(law)


def _is_clipped_tighter(reading: Reading) -> bool:
    """Returns whether training has values beyond those at which the deployment stops."""
    values, (low, high) = reading.values[np.isfinite(reading.values)], reading.law.span
    margin = 0.03 * (high - low) + 2 * reading.law.noise
    return (reading.delay > 0 and values.max() < high - margin) or (
        reading.delay < 0 and values.min() > low + margin
    )


def _merge(groups: dict[str, list[Reading]], readings: Sequence[Reading]) -> None:
    """Moves the symptoms of a mistake into its own group."""

    def move(source: str, target: str) -> None:
        if source in groups:
            groups.setdefault(target, []).extend(groups.pop(source))

    def lags(quantity: str) -> set[int]:
        inputs = (each.law for each in readings if not each.law.is_target)
        return {math.floor(law.lag) for law in inputs if law.quantity == quantity}

    late = [each for each in groups.get("delay", ()) if len(lags(each.law.quantity)) > 1]
    shifts = {(r.law.quantity, round(r.column.lag - r.law.lag)) for r in late if r.column}
    is_whole = all(
        any(each is r for r in late)
        for each in readings
        if each.column and not each.law.is_target and each.law.quantity in dict(shifts)
    )
    if late and (len(shifts) > len(dict(shifts)) or not is_whole):
        move("delay", "history")
    if "terms" in groups:
        # A term that has moved shifts the joints and the frames, and the command is constant.
        for topic in [*groups]:
            if topic.startswith(("joints", "axes", "history", "delay", *_DISPLACED)):
                kept = [each for each in groups[topic] if each.law.is_target]
                groups["terms"] += [each for each in groups.pop(topic) if not each.law.is_target]
                groups |= {topic: kept} if kept else {}
    scaled = [topic for topic in groups if topic.startswith("scale/")]
    for first, second in itertools.combinations(scaled, 2):
        if first in groups and second in groups:
            ratios = [_ratio(groups[each]) for each in (first, second)]
            if math.isclose(*ratios, rel_tol=0.08) or math.isclose(
                math.prod(ratios), 1, rel_tol=0.08
            ):
                move(second, first)
    for topic in [each for each in groups if each.startswith("quantity/")]:
        if (
            topic != "quantity/order"
            and "quantity/order" in groups
            and groups[topic][0].law.quantity == "base_quat"
        ):
            move(topic, "quantity/order")
    if "quantity/order" in groups and all(
        r.law.quantity == "base_quat" for r in groups.get("axes", ())
    ):
        move("axes", "quantity/order")


_DISPLACED = fitting.CONSTANT, fitting.UNEXPLAINED, fitting.CLIPPED, "quantity"


def _impact(group: _Group) -> float:
    """Grows with how far the numbers are off, in units of their spread in training."""
    squares = 0.0
    for each in group:
        law = each.law
        weight = 2 if law.is_target else 0.5 if law.quantity == ACTION else 1
        squares += (weight * np.nan_to_num(each.miss / (law.spread + 1e-9), nan=1)) ** 2
    return 1 - 1 / (1 + math.sqrt(squares) / 2)


def _ratio(group: _Group) -> float:
    return float(np.median([each.scale / each.law.scale for each in group]))


def _worst(group: _Group) -> Reading:
    return max(group, key=lambda each: np.nan_to_num(each.miss / (each.law.spread + 1e-9)))


def term_words(quantity: str) -> str:
    name, _, misreading = quantity.partition(":")
    plurals = {JOINT_POS: "the joint positions", JOINT_VEL: "the joint velocities"}
    words = (plurals | {ACTION: "the last action"}).get(name) or _WORDS.get(name, name)
    return f"{words}, {MISREADINGS[misreading]}" if misreading else words


def _number_words(of: Law | Column) -> str:
    if of.quantity in _OF_JOINTS:
        return f"{short(of.part)}'s {_WORDS[of.quantity]}"
    return f"{of.part} of {term_words(of.quantity)}" if of.part else term_words(of.quantity)


def places(indices: Sequence[int]) -> str:
    """Returns words such as `obs[3:6] and obs[9]`."""
    runs = itertools.groupby(enumerate(sorted({*indices})), lambda each: each[1] - each[0])
    spans = [[at for _, at in run] for _, run in runs]
    return listed(f"obs[{s[0]}:{s[-1] + 1}]" if len(s) > 1 else f"obs[{s[0]}]" for s in spans)


def subject(laws: Sequence[Law]) -> str:
    """Returns words such as `the joint velocities in obs[21:33], and the targets of hip`."""
    inputs = collections.defaultdict[str, list[int]](list)
    for law in (each for each in laws if not each.is_target):
        inputs[law.quantity].append(law.index)
    parts = [f"{term_words(name)} in {places(at)}" for name, at in inputs.items()]
    if targets := [short(law.part) for law in laws if law.is_target]:
        parts.append(f"the actions for {listed(targets)}")
    return joined(parts)


def _of(group: _Group) -> str:
    return subject([each.law for each in group])


def _joints(group: _Group, *_: object) -> _Said:
    first = group[0]
    assert first.column is not None
    own, other = short(first.law.part), short(first.column.part)
    text = f"Training has {_number_words(first.law)} in {first.law.place}, and the deployment has {other}'s."
    if first.law.is_target:
        text = f"In the deployment, {own} gets the action that training gives to {other}."
    pairs = {(short(r.law.part).lower(), short(r.column.part).lower()) for r in group if r.column}
    limbs = "legs" if any(re.search("hip|thigh|knee|calf", a) for a, _ in pairs) else "sides"
    swap = (s for s, words in _MIRRORS.items() if all(_is_mirror(*p, words) for p in pairs))
    verdict = next(swap, "The joints are in another order.").format(limbs)
    fix = "Put the joints into training's order, which `info` lists."
    return _Said(f"{text} {verdict} The order differs in {_of(group)}. {fix}", own, other)


def _is_mirror(first: str, second: str, words: Sequence[tuple[str, str]]) -> bool:
    return any(
        first[: at.start()] + new + first[at.end() :] == second
        for pair in words
        for old, new in (pair, pair[::-1])
        for at in re.finditer(old, first)
    )


def _axes(group: _Group, *_: object) -> _Said:
    term = [each for each in group if each.law.term == group[0].law.term]
    trained, own = (
        ", ".join(p)
        for p in zip(*((r.law.part, (r.column or r.law).part) for r in term), strict=True)
    )
    text = (
        f"Training has {trained} of {term_words(term[0].law.quantity)} in "
        f"{places([each.law.index for each in term])}, and the deployment has {own}. The axes are "
        f"in another order in {_of(group)}."
    )
    return _Said(text, trained, own)


def _terms(group: _Group, readings: Sequence[Reading], _: Timing) -> _Said:
    inputs = [each for each in readings if not each.law.is_target]
    first = next(
        each for each in group if each.column and each.column.quantity != each.law.quantity
    )
    assert first.column is not None
    trained = [each.law.quantity or "?" for each in inputs]
    own = [
        r.column.quantity if r.column else "?" if r in group or r.law.is_checkable else ""
        for r in inputs
    ]
    orders = [
        [name for name, _ in itertools.groupby(filter(None, each))] for each in (trained, own)
    ]
    counts = [collections.Counter(each) for each in orders]
    repeats = [max(count[name] for name in count if name != "?") for count in counts]
    held = _number_words(first.law) if first.law.quantity else "something else"
    text = f"Training has {held} in {first.law.place}, and the deployment has {_number_words(first.column)}. "
    if min(repeats) == 1 and max(repeats) > 1:
        ways = ["term by term, with all frames of a term together", "frame by frame"]
        text += f"The history is stacked in another order: in training {ways[repeats[0] > 1]}, and in the deployment {ways[repeats[1] > 1]}."
    else:
        once = [", ".join(dict.fromkeys(n for n in each if n != "?")) for each in orders]
        text += f"The terms are in another order. Training has {once[0]}. The deployment has {once[1]}, beside what does not follow the state, such as the command."
    return _Said(text, *orders)


def _history(group: _Group, readings: Sequence[Reading], _: Timing) -> _Said:
    law = group[0].law
    frames = [
        r
        for r in readings
        if r.column
        and not r.law.is_target
        and (r.law.quantity, r.law.part) == (law.quantity, law.part)
    ]
    trained = [math.floor(each.law.lag) for each in frames]
    own = [math.floor(each.column.lag) for each in frames if each.column]
    verdict = (
        "The history is in the opposite order."
        if own == trained[::-1]
        else "The history has other frames."
    )
    if len({*own}) == 1:
        verdict = "The history repeats one frame, so its buffer is not shifted or holds one array several times."
    text = (
        f"In training the frames of {_number_words(law)} are {', '.join(map(str, trained))} steps old, and in the "
        f"deployment {', '.join(map(str, own))}. {verdict} That holds for {_of(group)}."
    )
    return _Said(text, trained, own)


def _quantity(group: _Group, *_: object) -> _Said:
    found = collections.Counter(
        r.column.quantity for r in group if r.column and r.law.term == group[0].law.term
    )
    own, law = found.most_common(1)[0][0], group[0].law
    words, trained = term_words(own), term_words(law.quantity)
    is_nearby = own.startswith(OWN_SENSOR) or own == law.quantity or own.endswith(":difference")
    if own == law.quantity:
        sites = law.site, (group[0].column or law).site
        trained, words = (f"{trained} at {f'the site {s}' if s else 'its origin'}" for s in sites)
    elif law.quantity in (GRAVITY, LIN_VEL, ANG_VEL):
        trained += " in the base's frame" if law.quantity == GRAVITY else " in its own frame"
    where = (
        "the actions"
        if law.is_target
        else places([r.law.index for r in group if r.law.quantity == law.quantity])
    )
    if law.is_target:
        text = f"Training uses the policy's outputs as they are, and the deployment's targets have them {MISREADINGS['tanh']}."
    else:
        text = f"Training has {trained} in {where}, and the deployment has {words}."
    if others := [each.law for each in group if each.law.quantity != law.quantity]:
        text += f" The same holds for {subject(others)}."
    is_slight = all(each.miss < each.law.noise + 0.3 * each.law.spread for each in group)
    severity = (
        FAULT
        if not is_nearby
        else NOTE
        if is_slight and not own.endswith(":difference")
        else WARNING
    )
    return _Said(text, law.quantity, own, severity)


def _sign(group: _Group, *_: object) -> _Said:
    first = group[0]
    text = f"{_capital(_thing(first.law))} has the opposite sign: a scale of {first.scale:.3g} in the deployment, and of {first.law.scale:.3g} in training."
    if len(group) > 1:
        parts = listed(short(each.law.part) for each in group)
        text += f" The sign is flipped for {parts}, in {_of(group)}."
    return _Said(text, first.law.scale, first.scale)


def _thing(law: Law) -> str:
    return (
        f"the action for {short(law.part)}"
        if law.is_target
        else f"{_number_words(law)} in {law.place}"
    )


def _capital(text: str) -> str:
    return text[0].upper() + text[1:] if text.startswith("the ") else f"The value of {text}"


def _scale(group: _Group, *_: object) -> _Said:
    first = min(group, key=lambda each: (each.law.term, each.scale_error / abs(each.scale or 1)))
    ratio = first.scale / first.law.scale
    what = "The action scale" if first.law.is_target else "The scale"
    text = f"{what} of {short(first.law.part) if first.law.is_target else _thing(first.law)} is {first.scale:.3g} in the deployment, and {first.law.scale:.3g} in training."
    if unit := next(
        (words for size, words in _UNITS.items() if abs(abs(ratio) / size - 1) < 0.06), None
    ):
        text += f" That is {ratio:.3g} times as much, which suggests other units: {unit}."
    if len(group) > 1:
        text += f" The scale differs for {_of(group)}."
    return _Said(
        text,
        first.law.scale,
        first.scale,
        FAULT if abs(math.log(abs(ratio) + 1e-9)) > 0.2 else WARNING,
    )


def _default_pose(group: _Group, *_: object) -> _Said:
    worst = max(group, key=lambda each: (abs(round(_shift(each), 2)), each.law.is_target))
    law = worst.law
    trained = law.offset if law.is_target else -law.offset / law.scale
    own = trained + _shift(worst) * (1 if law.is_target else -np.sign(law.scale))
    text = (
        f"The default pose has {short(law.part)} at {own:z.2f} in the deployment, and at {trained:z.2f} in training. "
        f"The offset differs for {listed(short(r.law.part) for r in group)}, in {_of(group)}. Use training's default pose, which `info` lists."
    )
    return _Said(text, trained, own, FAULT if abs(own - trained) > 0.1 else WARNING)


def _offset(group: _Group, *_: object) -> _Said:
    worst = max(group, key=lambda each: abs(_shift(each)))
    law = worst.law
    own = law.offset + _shift(worst) * _unit(law)
    text = f"{_capital(_thing(law))} has an offset of {own:z.2f} in the deployment, and of {law.offset:z.2f} in training."
    return _Said(
        text + f" The offset differs in {_of(group)}." * (len(group) > 1), law.offset, own, WARNING
    )


def _delay(group: _Group, _: object, timing: Timing) -> _Said:
    newest = min(group, key=lambda each: (not each.law.is_target, each.law.lag))
    assert newest.column is not None
    trained, own = math.floor(newest.law.lag), math.floor(newest.column.lag)
    steps = abs(own - trained)
    text = (
        f"There is a delay of {steps} step{'s' * (steps != 1)} ({1000 * steps * timing.dt:.3g} ms) in {_of(group)}, which "
        f"{'training' if own > trained else 'the deployment'} does not have. The lag is {own} in the deployment, and {trained} in training."
    )
    return _Said(text, trained, own, WARNING)


def _filter(group: _Group, _: object, timing: Timing) -> _Said:
    first = min(group, key=lambda each: not each.law.is_target)
    own = 0.0 if first.form == fitting.FITTED else first.smoothing

    def words(smoothing: float | None) -> str:
        if smoothing is None:
            return f"a filter, or a delay within a step, that lags by {1000 * first.delay * timing.dt:.3g} ms"
        return (
            f"a low-pass filter that keeps {smoothing:.2g} of the last value"
            if smoothing > _SMOOTHING
            else "no filter"
        )

    text = f"For {_of(group)}, the deployment has {words(own)}, and training has {words(first.law.smoothing)}."
    return _Said(text, first.law.smoothing, own, WARNING)


def _clip(group: _Group, *_: object) -> _Said:
    worst = _worst([each for each in group if each.law.is_target] or group)
    law, is_high = worst.law, worst.delay > 0
    own, trained = float((np.nanmax if is_high else np.nanmin)(worst.values)), law.span[is_high]
    what = law.place if law.is_target else _thing(law)
    action = f", which is an action of {(own - law.offset) / law.scale:.3g}" * law.is_target
    text = f"The deployment clips {what} at {own:.3g}{action}. In training it reaches {trained:.3g}. The clipping shows in {_of(group)}."
    return _Said(text, trained, own, WARNING)


def _unclipped(group: _Group, *_: object) -> _Said:
    worst = _worst(group)
    own, limit = (
        float(np.nanmax(np.abs(worst.values - worst.offset)) / abs(worst.scale)),
        worst.delay,
    )
    text = f"Training clips the actions at {limit:.3g}, and the deployment does not: they reach {own:.3g}. That shows in {_of(group)}."
    return _Said(text, limit, own, WARNING)


def _held(group: _Group, _: object, timing: Timing) -> _Said:
    steps = round(group[0].delay)
    text = f"The deployment updates {_of(group)} only at every {steps} calls, which is {1 / (steps * timing.dt):.3g} Hz. The values are stale in between, a delay that training does not have."
    return _Said(text, 1, steps, WARNING)


def _relative(group: _Group, *_: object) -> _Said:
    ways = [
        "is added to the default pose",
        "is relative: it is added to the joint's position or to its last target",
    ]
    own = group[0].form == RELATIVE
    text = f"In the deployment an action {ways[own]}. In training it {ways[not own]}. That holds for {_of(group)}."
    return _Said(text, not own, own)


def _constant(group: _Group, *_: object) -> _Said:
    law, value = group[0].law, float(np.nanmedian(group[0].values))
    is_zero = not any(np.nan_to_num(each.values).any() for each in group)
    text = (
        f"The deployment keeps {_of(group)} constant{' at zero' * is_zero}, while the robot moves. In training, {law.place} goes "
        f"from {law.span[0]:.3g} to {law.span[1]:.3g}, and here it stays at {value:.3g}. The script leaves it out, or does not update it."
    )
    return _Said(text, law.span, value)


def _unexplained(group: _Group, *_: object) -> _Said:
    worst = _worst(group)
    text = (
        f"The deployment differs from training in {_of(group)}, and no known mistake explains how. For example, "
        f"{worst.law.place} is off by {worst.miss:.3g}, where its spread in training is {worst.law.spread:.3g}."
    )
    return _Said(text, worst.law.spread, worst.miss, WARNING)


UNCLIPPED = "unclipped"
_WORDINGS: dict[str, Callable[[_Group, Sequence[Reading], Timing], _Said]] = {
    "joints": _joints,
    "axes": _axes,
    "terms": _terms,
    "history": _history,
    "quantity": _quantity,
    "sign": _sign,
    "scale": _scale,
    "default_pose": _default_pose,
    "offset": _offset,
    "delay": _delay,
    "filter": _filter,
    "clip": _clip,
    UNCLIPPED: _unclipped,
    RELATIVE: _relative,
    fitting.HELD: _held,
    fitting.CONSTANT: _constant,
    fitting.UNEXPLAINED: _unexplained,
}

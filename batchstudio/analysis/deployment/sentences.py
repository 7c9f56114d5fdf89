"""Puts each kind of mistake with observations and actions into words, with both sides' values."""

import collections
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING
from batchstudio.analysis.deployment import fitting
from batchstudio.analysis.deployment.candidates import MISREADINGS, OWN_SENSOR
from batchstudio.analysis.deployment.fitting import Candidate, Fit
from batchstudio.analysis.deployment.laws import ADDED_TO, Law
from batchstudio.analysis.deployment.pair import short
from batchstudio.analysis.meaning import quantities
from batchstudio.analysis.meaning.quantities import ACTION, ANG_VEL, GRAVITY, JOINT_POS, LIN_VEL
from batchstudio.analysis.wording import joined, listed

SMOOTHING = 0.03
"""A filter that keeps less of its last value is none."""

OF_JOINTS = {JOINT_POS: "position", quantities.JOINT_VEL: "velocity", ACTION: "last action"}
_TERMS = {
    JOINT_POS: "the joint positions",
    quantities.JOINT_VEL: "the joint velocities",
    ACTION: "the last action",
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
    quantities.COMMAND: "the command",
}
_UNITS = {
    GRAVITY: {9.81: "m/s² in place of a unit vector"},
    "": {
        180 / math.pi: "degrees in place of radians",
        math.pi / 180: "radians that were taken for degrees",
        30 / math.pi: "rpm in place of rad/s",
        1000: "thousandths, such as millimetres",
    },
}
_MIRRORS = {
    "left and right": [("left", "right"), ("l", "r")],
    "front and rear": [("front", "rear"), ("front", "hind"), ("front", "back"), "fr", "fh", "fb"],
}
_SEE_INFO = "which `batchstudio info` lists"


class Timing(NamedTuple):
    """What is needed to judge a lag.

    Attributes:
        dt: The seconds between two calls of the deployment's policy.
        slack: The steps by which the lag of a sensor may differ, since it may be stale.
        of_inputs: The steps by which training delays its inputs at random.
        of_targets: The same for its targets.
        lateness: The seconds by which the deployment's targets are late beyond whole steps.
    """

    dt: float
    slack: float
    of_inputs: float
    of_targets: float
    lateness: float


class Said(NamedTuple):
    text: str
    training: object
    deployment: object
    severity: str = WARNING


def of(kind: str, group: Sequence[Fit], every: Sequence[Fit], timing: Timing) -> Said:
    """Describes the numbers of one mistake. `every` has all the numbers."""
    return getattr(_Mistake(group, every, timing), kind)()


def places(indices: Iterable[int]) -> str:
    """Returns words such as `obs[3:6] and obs[9]`."""
    runs = itertools.groupby(enumerate(sorted({*indices})), lambda each: each[1] - each[0])
    spans = [[at for _, at in run] for _, run in runs]
    if len(spans) > 3:
        return f"parts of obs[{spans[0][0]}:{spans[-1][-1] + 1}]"
    return joined(f"obs[{s[0]}:{s[-1] + 1}]" if len(s) > 1 else f"obs[{s[0]}]" for s in spans)


def subject(laws: Sequence[Law]) -> str:
    """Returns words such as `the joint velocities in obs[21:33] and the actions for hip`."""
    inputs = collections.defaultdict[str, list[int]](list)
    for law in (each for each in laws if not each.is_target):
        inputs[law.quantity].append(law.index)
    parts = [_term(n) + f" in {places(at)}" * (len(inputs) < 3) for n, at in inputs.items()]
    if targets := [short(law.part) for law in laws if law.is_target]:
        parts.append(f"the action{'s' * (len(targets) > 1)} for {listed(targets)}")
    return joined(parts)


def title(law: Law) -> str:
    """Returns a heading such as `obs[9]: hip's position`."""
    if law.is_target:
        return f"The {'change of the ' * bool(law.added_to)}target of {short(law.part)}"
    return f"{law.place}: {what(law)}"


def _term(quantity: str) -> str:
    name, _, misreading = quantity.partition(":")
    words = _TERMS.get(name, name)
    return f"{words}, {MISREADINGS[misreading]}" if misreading else words


def what(of: Law | Candidate) -> str:
    """Returns what one number holds, such as `hip's position`."""
    if of.quantity in OF_JOINTS:
        return f"{short(of.part)}'s {OF_JOINTS[of.quantity]}"
    return _term(of.quantity) + f" ({of.part})" * bool(of.part)


def _placed(law: Law) -> str:
    return subject([law]) if law.is_target else f"{what(law)} in {law.place}"


def _is_nearby(quantity: str, law: Law) -> bool:
    """Returns whether a quantity may be the law's own, from an IMU in a slightly other place."""
    return quantity == law.quantity or quantity.startswith(OWN_SENSOR)


def _held(fit: Fit) -> Law | Candidate:
    return fit.column or fit.law


def _lags_rise(like: Law, held: Sequence[Law | Candidate | None]) -> bool:
    """Returns whether the newest frame of a number comes first in a history."""
    lags = [e.lag for e in held if e and (e.quantity, e.part) == (like.quantity, like.part)]
    return bool(lags) and lags[0] < lags[-1]


def _is_mirror(first: str, second: str, words: Sequence[Sequence[str]]) -> bool:
    return any(
        first[: at.start()] + new + first[at.end() :] == second
        for pair in words
        for old, new in (pair, pair[::-1])
        for at in re.finditer(old, first)
    )


class _Mistake:
    """Each public method describes the mistakes whose topics begin with its name."""

    def __init__(self, group: Sequence[Fit], every: Sequence[Fit], timing: Timing) -> None:
        self._group, self._first, self._dt = group, group[0], timing.dt
        self._lateness = timing.lateness
        self._inputs = [each for each in every if not each.law.is_target]
        self._subject = subject([each.law for each in group])
        self._parts = listed(short(each.law.part) for each in group)
        # A mistake with the actions also shows in the last action, so they come first.
        self._main = [each for each in group if each.law.is_target] or group
        self._worst = max(self._main, key=lambda each: each.relative_miss)

    def joints(self) -> Said:
        law = self._first.law
        own, other = short(law.part), short(_held(self._first).part)
        text = f"Training has {_placed(law)}, and the deployment has {other}'s."
        if law.is_target:
            text = f"In the deployment, {own} gets the action that training gives to {other}."
        pairs = {(short(r.law.part).lower(), short(_held(r).part).lower()) for r in self._group}
        limbs = "legs" if any(re.search("hip|thigh|knee|calf", a) for a, _ in pairs) else "sides"
        swaps = [s for s, words in _MIRRORS.items() if all(_is_mirror(*p, words) for p in pairs)]
        joints = {r.law.part for r in self._inputs if r.law.quantity in OF_JOINTS}
        some = f" for {self._parts}" * (len(pairs) <= len(joints) / 2)
        text += f" The {swaps[0]} {limbs} are swapped{some}." if swaps else ""
        text += f" The order of the joints differs in {self._subject}. Use training's, {_SEE_INFO}."
        return Said(text, own, other, FAULT)

    def axes(self) -> Said:
        law = self._first.law
        term = [each for each in self._inputs if each.law.term == law.term]
        trained = ", ".join(each.law.part for each in term)
        own = ", ".join("-" * (r.scale * r.law.scale < 0) + _held(r).part for r in term)
        text = (
            f"Training has {_term(law.quantity)} in {places(r.law.index for r in term)} as "
            f"{trained}, and the deployment has it as {own}. The order of the axes differs in "
            f"{self._subject}."
        )
        return Said(text, trained, own, FAULT)

    def terms(self) -> Said:
        first = next(r for r in self._group if _held(r).quantity != r.law.quantity)
        moved = {each.law for each in self._group}
        trained = [each.law.quantity for each in self._inputs]
        own = [
            each.column.quantity if each.column else "" if each.law in moved else each.law.quantity
            for each in self._inputs
        ]
        # A command does not follow the state, so it is known only by the room that is left for it.
        (command, *_) = [name for name in trained if name.startswith(quantities.COMMAND)] or [""]
        room = [at for at, name in enumerate(own) if name == command or (not name and trained[at])]
        if len(room) == trained.count(command):
            own = [command if at in room else name for at, name in enumerate(own)]
        orders = [[n for n, _ in itertools.groupby(filter(None, each))] for each in (trained, own)]
        by_frame = [len(each) >= 1.5 * len({*each}) for each in orders]
        there = _placed(first.law) if first.law.quantity else f"something else in {first.law.place}"
        text = f"Training has {there}, and the deployment has {what(_held(first))}. "
        if by_frame[0] != by_frame[1]:
            ways = "term by term, with all frames of a term together", "frame by frame"
            text += (
                f"The history is stacked in another order: in training {ways[by_frame[0]]}, and in "
                f"the deployment {ways[by_frame[1]]}."
            )
            sides = [r.law for r in self._inputs], [r.column for r in self._inputs]
            rises = [_lags_rise(first.law, each) for each in sides]
            if rises[0] != rises[1]:
                ends = "oldest", "newest"
                text += f" The frames are also reversed: training has the {ends[rises[0]]} first, "
                text += f"and the deployment the {ends[rises[1]]}."
        else:
            before, after = (", ".join(dict.fromkeys(each)) for each in orders)
            text += (
                f"The terms are in another order. Training has {before}. The deployment has "
                f"{after}."
            )
        return Said(text, orders[0], orders[1], FAULT)

    def history(self) -> Said:
        law = self._first.law
        frames = [
            r for r in self._inputs if (r.law.quantity, r.law.part) == (law.quantity, law.part)
        ]
        trained = [math.floor(each.law.lag) for each in frames if each.column]
        own = [math.floor(each.column.lag) for each in frames if each.column]
        verdict = "is in another order" if sorted(own) == sorted(trained) else "has other frames"
        verdict = "is in the opposite order" if own == trained[::-1] else verdict
        if len({*own}) == 1:
            verdict = "repeats one frame, as if its buffer held the same array several times"
        ages = [", ".join(map(str, each)) for each in (trained, own)]
        text = (
            f"The history {verdict}. The frames of {what(law)} are {ages[0]} steps old in "
            f"training, and {ages[1]} in the deployment. That shows in {self._subject}."
        )
        return Said(text, trained, own, FAULT)

    def quantity(self) -> Said:
        law = self._first.law
        term = [_held(each) for each in self._group if each.law.term == law.term]
        ((own, _),) = collections.Counter(each.quantity for each in term).most_common(1)
        # The angles of a misread quaternion are also the right ones in another order.
        own = (
            "base_euler" if own.startswith("base_euler:") and law.quantity != "base_euler" else own
        )
        words, trained, severity = _term(own), _term(law.quantity), FAULT
        if own == law.quantity:
            sites = (f"the site {s}" if s else "its origin" for s in (law.site, term[0].site))
            trained, words = (f"{trained} at {each}" for each in sites)
        elif law.quantity in (GRAVITY, LIN_VEL, ANG_VEL):
            trained += ", in the base's frame,"
        if own == law.quantity or own.partition(":")[0] not in _TERMS:
            is_slight = all(r.miss < r.law.noise + 0.3 * r.law.spread for r in self._group)
            severity = NOTE if is_slight and _is_nearby(own, law) else WARNING
        where = places(r.law.index for r in self._group if r.law.quantity == law.quantity)
        text = f"Training has {trained} in {where}, and the deployment has {words}."
        if self._worst.law.is_target:
            text = "The deployment squashes the actions with a tanh, and training does not."
        elif others := [each.law for each in self._group if each.law.quantity != law.quantity]:
            text += f" The same holds for {subject(others)}."
        return Said(text, law.quantity, own, WARNING if ":difference" in own else severity)

    def rotated(self) -> Said:
        text = (
            f"The deployment has {self._subject} in a frame that is rotated by "
            f"{self._first.amount:.3g} degrees from training's. Check how its IMU is mounted."
        )
        return Said(text, 0, self._first.amount, FAULT if self._first.amount > 10 else WARNING)

    def sign(self) -> Said:
        first = self._first
        text = (
            f"The sign of {_placed(first.law)} is flipped: its scale is {first.scale:.3g} in the "
            f"deployment, and {first.law.scale:.3g} in training."
        )
        if len(self._group) > 1:
            has_names = all(each.law.is_target for each in self._group)
            text += f" That holds for {f'{self._parts}, in ' * (not has_names)}{self._subject}."
        return Said(text, first.law.scale, first.scale, FAULT)

    def scale(self) -> Said:
        first = min(self._main, key=lambda r: (r.law.term, r.scale_error > 0.01 * abs(r.scale)))
        law, ratio = first.law, first.scale / first.law.scale
        what = f"action scale of {short(law.part)}" if law.is_target else f"scale of {_placed(law)}"
        text = (
            f"The {what} is {first.scale:.3g} in the deployment, and {law.scale:.3g} in training."
        )
        for size, words in _UNITS.get(law.quantity, _UNITS[""]).items():
            if math.isclose(abs(ratio), size, rel_tol=0.06):
                text += f" That factor suggests other units: {words}."
        text += f" The scale differs for {self._subject}." * (len(self._group) > 1)
        return Said(text, law.scale, first.scale, WARNING if 0.8 < ratio < 1.25 else FAULT)

    def scales(self) -> Said:
        by_quantity = {r.law.quantity: r for r in sorted(self._group, key=lambda r: -r.scale_error)}
        pairs = [f"{_term(q)} {r.scale:.3g} for {r.law.scale:.3g}" for q, r in by_quantity.items()]
        text = f"Most observations have other scales than in training: {joined(pairs)}."
        trained, own = zip(*((r.law.scale, r.scale) for r in by_quantity.values()), strict=True)
        return Said(text, trained, own, FAULT)

    def normaliser(self) -> Said:
        is_scaled = any(abs(r.scale / r.law.scale - 1) > 0.1 for r in self._group)
        said = self.scales() if is_scaled else self.offset()
        text = (
            "The script seems to normalise the observation itself, which is right only with the "
            f"mean and the standard deviation of training's normaliser. {said.text}"
        )
        return said._replace(text=text)

    def default_pose(self) -> Said:
        worst = max(self._main, key=lambda each: round(abs(each.shift), 1))
        law = worst.law
        trained = law.offset if law.is_target else -law.offset / law.scale
        own = trained + worst.shift * (1 if law.is_target else -np.sign(law.scale))
        inputs = [each.law for each in self._group if not each.law.is_target]
        sides = [subject(inputs)] if inputs else []
        sides += ["the actions"] * (len(inputs) < len(self._group))
        text = (
            f"The default pose has {short(law.part)} at {own:z.2f} in the deployment, and at "
            f"{trained:z.2f} in training. The offset differs for {self._parts}, in "
            f"{joined(sides)}. Use training's default pose, {_SEE_INFO}."
        )
        is_left_out = len(self._main) > 1 and all(abs(r.offset) < 1e-3 for r in self._main)
        text += " The script seems to leave it out there." * is_left_out
        return Said(text, trained, own, FAULT if abs(own - trained) > 0.1 else WARNING)

    def offset(self) -> Said:
        worst = max(self._group, key=lambda each: abs(each.shift))
        trained, own = worst.law.offset, worst.law.offset + worst.shift * worst.law.unit
        text = (
            f"The offset of {_placed(worst.law)} is {own:z.2f} in the deployment, and "
            f"{trained:z.2f} in training."
        )
        text += f" It differs for {self._subject}." * (len(self._group) > 1)
        return Said(text, trained, own)

    def delay(self) -> Said:
        newest = min(self._main, key=lambda each: each.law.lag)
        trained, own = math.floor(newest.law.lag), math.floor(_held(newest).lag)
        sides = ("The deployment", "training") if own > trained else ("Training", "the deployment")
        if newest.law.is_target and own > trained and self._lateness:
            own = round(own + self._lateness / self._dt, 2)
        steps = abs(own - trained)
        unit = "step" if steps == 1 else "steps"
        text = (
            f"{sides[0]} has a delay of {steps:g} {unit} ({1000 * steps * self._dt:.3g} "
            f"ms) in {self._subject}, which {sides[1]} does not have. The lag is {own} in the "
            f"deployment, and {trained} in training."
        )
        return Said(text, trained, own)

    def filter(self) -> Said:
        first = self._main[0]
        own = 0.0 if first.form == fitting.FITTED else first.smoothing

        def words(smoothing: float | None) -> str:
            if smoothing is None:
                return f"a filter or a delay that lags by {1000 * first.amount * self._dt:.3g} ms"
            text = f"a low-pass filter that keeps {smoothing:.2g} of the last value"
            return text if smoothing > SMOOTHING else "no filter"

        text = (
            f"For {self._subject}, the deployment has {words(own)}, and training has "
            f"{words(first.law.smoothing)}."
        )
        return Said(text, first.law.smoothing, own)

    def clip(self) -> Said:
        law, is_high = self._worst.law, self._worst.amount > 0
        own, trained = (np.nanmax if is_high else np.nanmin)(self._worst.values), law.span[is_high]
        text = f"The deployment clips {law.place if law.is_target else _placed(law)} at "
        text += f"{round(own, 6):z.3g}"
        text += f", which is an action of {(own - law.offset) / law.scale:.3g}" * law.is_target
        text += f". In training it reaches {trained:.3g}. The clipping shows in {self._subject}."
        return Said(text, trained, own)

    def unclipped(self) -> Said:
        law, values = self._worst.law, self._worst.values
        is_high = np.nanmax(values) - law.span[1] > law.span[0] - np.nanmin(values)
        own, trained = (np.nanmax if is_high else np.nanmin)(values), law.span[int(is_high)]
        text = f"Training clips {law.place if law.is_target else _placed(law)} at {trained:.3g}"
        text += f", which is an action of {(trained - law.offset) / law.scale:.3g}" * law.is_target
        text += f". The deployment does not, and reaches {own:.3g}. That shows in {self._subject}."
        return Said(text, trained, own)

    def slewed(self) -> Said:
        text = (
            f"The deployment has a rate limit on {self._subject}: it clips their change at "
            f"{self._first.amount:.3g} in a step. Training has no such filter."
        )
        return Said(text, None, self._first.amount)

    def held(self) -> Said:
        steps = max(round(self._first.amount), 2)
        text = (
            f"The deployment updates {self._subject} only once in {steps} calls, at a rate of "
            f"{1 / (steps * self._dt):.3g} Hz. In between the values are stale, which is a delay "
            "that training does not have."
        )
        return Said(text, 1, steps)

    def relative(self) -> Said:
        ways = self._first.law.added_to, int(self._first.amount)
        trained, own = (f"{'relative' if w else 'absolute'}: added to {ADDED_TO[w]}" for w in ways)
        text = f"In the deployment, {self._subject} are {own}. In training they are {trained}."
        return Said(text, ADDED_TO[ways[0]], ADDED_TO[ways[1]], FAULT)

    def constant(self) -> Said:
        law, value = self._first.law, float(np.nanmedian(self._first.values))
        is_zero = not any(np.nan_to_num(each.values).any() for each in self._group)
        text = (
            f"The deployment keeps {self._subject} constant{' at zero' * is_zero}, so it leaves "
            f"that out or never updates it. In training, {law.place} goes from {law.span[0]:.3g} "
            f"to {law.span[1]:.3g}, and in the deployment it stays at {value:.3g}."
        )
        return Said(text, law.span, value, FAULT)

    def noise(self) -> Said:
        worst = self._worst
        text = (
            f"The deployment has more noise than training in {self._subject}. That of "
            f"{_placed(worst.law)} is {worst.miss:.3g}, against {worst.law.noise:.2g} in training."
        )
        return Said(text, worst.law.noise, worst.miss)

    def unexplained(self) -> Said:
        worst = self._worst
        text = (
            f"The deployment differs from training in {self._subject}, and no known mistake "
            f"explains how. For example, {worst.law.place} is off by {worst.miss:.3g}, where its "
            f"spread in training is {worst.law.spread:.3g}."
        )
        return Said(text, worst.law.spread, worst.miss)

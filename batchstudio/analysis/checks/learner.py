"""Finds the statistics of a run's optimiser that have exploded, collapsed or turned NaN."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import progress
from batchstudio.analysis.checks.registry import (
    FAULT,
    NOTE,
    WARNING,
    Finding,
    LoggedRun,
    check,
    with_checkpoint,
)
from batchstudio.history.ring.totals import EPISODE_REWARD
from batchstudio.history.runs.fine_curves import FAILED
from batchstudio.history.runs.run_folder import LEARNER
from batchstudio.history.runs.run_index import RunIndex

STD, VALUE_LOSS, KL, RATE = "action_std", "value_loss", "kl", "learning_rate"
WORDS = {
    STD: "the actions' standard deviation",
    VALUE_LOSS: "the value loss",
    KL: "the KL divergence of an update",
    RATE: "the learning rate",
}

# The standard deviation over its first value, and over its lowest.
_STD_GROWTH, _STD_REBOUND = 3.0, 8.0
# The same, downwards. The second is for a run whose reward has not risen.
_STD_COLLAPSE, _STD_COLLAPSE_WITHOUT_GAIN = 0.025, 0.08
# The value loss over its median so far and over its early values, both for the reward's size then.
_LOSS_GROWTH, _LOSS_OVER_EARLY = 50.0, 10.0
# The same, downwards, against its first values.
_LOSS_COLLAPSE, _LOSS_COLLAPSE_WITHOUT_GAIN = 1e-8, 1e-5
# PPO aims at a KL divergence of 0.01 to 0.03.
_KL_LIMIT, _KL_GROWTH = 1.0, 20.0
_MIN_GAIN = 0.1
# A curve has left its course once it is this many times its level.
_ONSET = 2.0

_ADVICE = {
    (STD, True): "The entropy bonus outweighs the reward, or actions beyond their limits cost "
    "nothing. Lower the entropy coefficient, or penalise large actions.",
    (STD, False): "The policy has stopped exploring. Raise the entropy coefficient, give the "
    "standard deviation a floor, or lower the penalties on actions.",
    (VALUE_LOSS, True): "The reward's size does not account for that. Look for huge rewards or "
    "observations in a few envs and clip them, or lower the learning rate.",
    (VALUE_LOSS, False): "The critic has nothing left to predict. "
    "Check that the reward still depends on what the policy does.",
    (KL, True): "Each update throws the policy far away. Lower the learning rate or the number of "
    "epochs, or adapt the rate to the KL divergence.",
}
_DISCOUNTS = "gamma", "discount", "discounting"
_ADVICE_ON_NAN = (
    "Look for a NaN or a huge value in the observations and rewards before it, or lower the "
    "learning rate and clip the gradients."
)


class Failure(NamedTuple):
    """One of the learner's curves going wrong.

    Attributes:
        name: The curve, without `learner/`.
        steps: From the first step of the interval in which it began, to the last that has it.
        seen: The last step of that interval.
        level: Its value before, or NaN if it was wrong from the start.
        value: Its worst value.
        lasts: Whether the newest value is still wrong.
        is_high: Whether it has become too high, and not too low.
    """

    name: str
    steps: range
    seen: int
    level: float
    value: float
    lasts: bool
    is_high: bool


@check(of="run", title="The learner", order=18)
def learner(run: LoggedRun) -> Iterator[Finding]:
    index = run.reader.read()
    found = failures(index)
    for own in ([f for f in found if f.lasts], [f for f in found if not f.lasts]):
        if own:
            yield _finding(index, own)


def failures(index: RunIndex) -> list[Failure]:
    """Returns what has gone wrong in the learner's curves, the earliest first."""
    names = [name.removeprefix(LEARNER) for name in index.curve_names if name.startswith(LEARNER)]
    with np.errstate(all="ignore"):
        found = [each for name in names for each in _LearnerCurve(index, name).failures()]
    # The KL divergence is in units of the standard deviation, so it follows a collapse of that.
    follows = any(each.name == STD and not each.is_high for each in found)
    return sorted(
        found,
        key=lambda f: (follows and f.name == KL, f.seen, f.name not in WORDS, f.name == KL),
    )


class _LearnerCurve:
    """One of the learner's curves, at the points that follow an update."""

    def __init__(self, index: RunIndex, name: str) -> None:
        self._index, self._name = index, name
        self._at = np.flatnonzero([LEARNER + name in point.curves for point in index.points])
        self._values = index.curve(LEARNER + name)[self._at, 1]

    def failures(self) -> Iterator[Failure]:
        values, is_finite = self._values, np.isfinite(self._values)
        # A loop may log NaN until its first update, or for a loss that it does not use.
        is_broken = ~is_finite & ((np.cumsum(is_finite) > 0) | (self._name in WORDS))
        if is_broken.any() and (is_broken[-1] or is_finite[0]):
            first, last = self._last_stretch(is_broken)
            yield self._failure(first, last, values[first - 1] if first else np.nan, values[first])
        self._at, self._values = self._at[is_finite], values[is_finite]
        if is_finite.any():
            judge = {STD: self._of_std, VALUE_LOSS: self._of_value_loss, KL: self._of_kl}
            yield from judge.get(self._name, tuple)()

    def _of_std(self) -> Iterator[Failure]:
        values, settings = self._values, self._index.setup.settings
        keys = [key for key in settings if key.endswith(("init_std", "init_noise_std"))]
        given = settings[keys[0]] if keys else None
        first = float(given) if isinstance(given, int | float) and given > 0 else values[0]
        if not first > 0:
            return
        lowest = np.minimum.accumulate(np.minimum(values, first))
        is_high = values > np.maximum(np.minimum(_STD_GROWTH * first, _STD_REBOUND * lowest), first)
        yield from self._departures(is_high, 1, first)
        share = _STD_COLLAPSE if self._has_gained() else _STD_COLLAPSE_WITHOUT_GAIN
        # A policy that was loaded may have done its learning before this run.
        share = _STD_COLLAPSE if values[0] < share * first else share
        yield from self._departures(values < share * first, -1, first)

    def _of_value_loss(self) -> Iterator[Failure]:
        values = self._values
        # A value is a sum of rewards, so its squared error grows with the square of their size.
        growth = np.ones((len(values), len(values)))
        for name in ("reward", EPISODE_REWARD):
            sizes = np.abs(self._index.curve(name)).max(axis=1)[self._at]
            growth = np.fmax(growth, (sizes[:, None] / sizes) ** 2)
        is_high = np.zeros(len(values), bool)
        for at in range(1, len(values)):
            allowed = (values * growth[at])[:at][~is_high[:at]]
            early = allowed[: len(allowed) // 4 + 1].max()
            is_high[at] = values[at] > max(
                _LOSS_GROWTH * np.median(allowed), _LOSS_OVER_EARLY * early
            )
        yield from self._departures(is_high, 1)
        share = _LOSS_COLLAPSE if self._has_gained() else _LOSS_COLLAPSE_WITHOUT_GAIN
        yield from self._departures(values < share * np.median(values[:3]), -1)

    def _of_kl(self) -> Iterator[Failure]:
        is_high = self._values > _KL_LIMIT
        # Brax's first epoch also moves the normaliser of the observations a long way.
        is_high[0] = False
        if self._values.argmax() == 0 and self._has_gained():
            return
        if is_high.sum() > 1 or self._values.max() > _KL_GROWTH * np.median(self._values):
            yield from self._departures(is_high, 1)

    def _has_gained(self) -> bool:
        """Returns whether the reward has risen since the run's start, or failures have halved."""
        steps = progress.steps_of(self._index)
        size = max(len(steps) // 10, 1)
        (first, last), (failed_first, failed_last) = (
            [progress.mean_in(self._index, name, own) for own in (steps[:size], steps[-size:])]
            for name in ("reward", FAILED)
        )
        return failed_first > 2 * failed_last or not last - first <= _MIN_GAIN * abs(first)

    def _departures(
        self, is_wrong: np.ndarray, sign: int, start: float = np.nan
    ) -> Iterator[Failure]:
        """Yields the last stretch of wrong values, from where the curve left its course."""
        if not is_wrong.any():
            return
        values = self._values
        first, last = self._last_stretch(is_wrong)
        # It goes back while the curve moves the wrong way, and is far from its level before that.
        while first > 1 and sign * (values[first - 1] - values[first - 2]) > 0:
            ratio = values[first - 1] / np.median(values[: first - 1][-8:])
            if not ratio**sign > (_ONSET if self._name != STD or sign < 0 else 1.2):
                break
            first -= 1
        worst = sign * (sign * values[first : last + 1]).max()
        yield self._failure(first, last, values[first - 1] if first else start, worst, sign)

    @staticmethod
    def _last_stretch(is_wrong: np.ndarray) -> tuple[int, int]:
        last = int(np.flatnonzero(is_wrong)[-1])
        return int(np.flatnonzero(~is_wrong[:last]).max(initial=-1)) + 1, last

    def _failure(self, first: int, last: int, level: float, value: float, sign: int = 1) -> Failure:
        steps = self._index.steps[self._at].tolist()
        start = steps[first - 1] + 1 if first else progress.steps_of(self._index).start
        lasts = last == len(steps) - 1
        own = range(start, steps[last] + 1)
        return Failure(self._name, own, steps[first], float(level), float(value), lasts, sign > 0)


def _finding(index: RunIndex, found: list[Failure]) -> Finding:
    """Returns one finding for curves that went wrong, which leads with the first of them."""
    first, *others = found
    broken = next((each for each in found if not np.isfinite(each.value)), None)
    began, seen = (progress.when(index, step) for step in (first.steps.start, first.seen))
    text = f"In the learner, {_course(first)}. It began "
    text += f"at {began}" if began == seen else f"between {began} and {seen}"
    text += "." if first.lasts else f", and was over after {progress.when(index, first.steps[-1])}."
    named = {each.name: each for each in reversed(others) if each.name in WORDS or each is broken}
    shown = [each for each in others if each is broken or named.get(each.name) is each][:3]
    if shown:
        text += f" Then {', and '.join(map(_course, shown))}."
    dips = [dip for dip in index.dips if dip.step in first.steps and dip.signal == "reward"]
    if dips:
        text += f" With it, the mean reward fell from {dips[0].level:.3g} to {dips[0].value:.3g}."
    values = {"level": first.level, "value": first.value, "has_recovered": not first.lasts}
    if first is broken:
        topic, advice = "not_finite", _ADVICE_ON_NAN
    else:
        topic = f"{first.name}/{'explodes' if first.is_high else 'collapses'}"
        advice = _ADVICE[first.name, first.is_high] if first.lasts else ""
    for key, value in index.setup.settings.items() if first.name == VALUE_LOSS else ():
        if key.endswith(_DISCOUNTS) and isinstance(value, int | float) and value > 1:
            advice = (
                f"The discount {key} is {value:g}, so the values have no bound. Set it below 1."
            )
    # One large update is common, and a policy mostly gets over it.
    is_severe = first.lasts and (first.name != KL or first.steps[-1] > first.seen or bool(others))
    severity = WARNING if is_severe or broken else NOTE
    severity = FAULT if broken and broken.lasts else severity
    symptoms = ["dip/learner"] if first.lasts else []
    step, curve = first.steps.start, LEARNER + first.name
    finding = Finding(
        "learner", severity, text, None, step, curve, values=values, topic=topic, explains=symptoms
    )
    finding = with_checkpoint(finding, index, step)
    return finding.extended(advice) if advice else finding


def _course(failure: Failure) -> str:
    subject = WORDS.get(failure.name, LEARNER + failure.name)
    if not np.isfinite(failure.value):
        return f"{subject} became {'NaN' if np.isnan(failure.value) else 'infinite'}"
    verb = "exploded" if failure.is_high else "collapsed"
    has_level = failure.level < failure.value if failure.is_high else failure.level > failure.value
    origin = f" from {failure.level:.3g}" if has_level else ""
    return f"{subject} {verb}{origin} to {failure.value:.3g}"

"""How a run's training is going, and where one of its steps is in the trainer's own terms."""

import collections
import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio.analysis.measures import ledger
from batchstudio.history.origin import TRAIN_STEP
from batchstudio.history.ring.totals import BIN_STEPS, EPISODE_LENGTH, EPISODE_REWARD
from batchstudio.history.runs import fine_curves
from batchstudio.history.runs.run_folder import LEARNER, Point
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema.channels import REWARD_TERMS

# A run's start and its recent past are each this share of its steps.
_END_SHARE = 0.2
# That is some 40 iterations of PPO, and one episode of most tasks.
YOUNG_STEPS = 1000
# The last quarter of a run must beat the one before by this share of the curve's size, and by this
# many standard errors of the means of a few blocks.
_MIN_GAIN, _MIN_ERRORS, _BLOCKS = 0.05, 2.0, 4
# Fewer failures than this in one step of one env leave nothing to learn.
_RARE_FAILURES = 1e-3
_MAX_LISTED, _MIN_LISTED_SHARE = 4, 0.005
_STEPS_PER_ITERATION = "agent.num_steps_per_env"
# RSL-RL and Brax name a checkpoint by their count.
_NUMBERED_CHECKPOINT = re.compile(r"model_(\d{1,12})\.pt|(\d{12})")


class Trend(NamedTuple):
    """A curve's mean at the start of a run, and lately."""

    first: float
    last: float


@dataclasses.dataclass(frozen=True)
class TrainingProgress:
    """How training is going. "Lately" is the last fifth of the run.

    Attributes:
        is_young: Whether the run is too short to have a trend.
        is_improving: Whether the policy is still clearly getting better, or the run is young.
        until: The newest step, in the trainer's words.
        trends: Those of `reward` (in one step), `return` and `episode_length` that the run has.
        endings: The share of the episodes that have lately ended for each reason.
        terms: The mean of each term of the reward, lately.
    """

    is_young: bool = True
    is_improving: bool = True
    until: str = ""
    trends: Mapping[str, Trend] = dataclasses.field(default_factory=dict)
    endings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    terms: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, index: RunIndex) -> "TrainingProgress":
        if not index.points:
            return cls()
        steps = steps_of(index)
        size = max(round(_END_SHARE * len(steps)), 1)
        early, late = steps[:size], steps[-size:]
        trends = {"reward": Trend(*(mean_in(index, "reward", each) for each in (early, late)))}
        ended = [point for point in index.points if point.episodes]
        first, last = (_leading(each, size, index.num_envs) for each in (ended, ended[::-1]))
        for name, curve in (("return", EPISODE_REWARD), ("episode_length", EPISODE_LENGTH)):
            trends[name] = Trend(_mean_of_episodes(first, curve), _mean_of_episodes(last, curve))
        endings = endings_of(last)
        terms = _means_of_terms(index, late)
        is_young = sum(point.rows for point in index.points) < YOUNG_STEPS
        return cls(
            is_young,
            is_young or is_rising(index, steps),
            when(index, steps[-1]),
            {name: trend for name, trend in trends.items() if np.isfinite(trend).all()},
            {reason: count / endings.total() for reason, count in endings.most_common() if count},
            {name: mean for name, mean in terms.items() if np.isfinite(mean)},
        )

    @property
    def paid(self) -> dict[str, float]:
        """The share of each term in all that the policy is paid, the largest first."""
        return _shares(self.terms)

    @property
    def charged(self) -> dict[str, float]:
        """The same for all that it is charged."""
        return _shares({name: -mean for name, mean in self.terms.items()})

    def lines(self) -> dict[str, str]:
        """Returns three lines by their headings, or none for a run that has no curves."""
        if not self.until:
            return {}
        endings = _listed(self.endings) or "no episode has ended"
        return {"trend": self._trend_line(), "endings": endings, "paid for": self._pay_line()}

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "trends": {name: trend._asdict() for name, trend in self.trends.items()},
            "paid": self.paid,
            "charged": self.charged,
        }

    def _trend_line(self) -> str:
        words = {"reward": "reward per step", "episode_length": "episode length"}
        parts = []
        for name, trend in self.trends.items():
            first, last = (f"{v:,.0f}" if 100 <= abs(v) < 1e9 else f"{v:.3g}" for v in trend)
            course = last if first == last else f"from {first} to {last}"
            parts.append(f"{words.get(name, name)} {course}")
        first, last = self.trends.get("return") or self.trends.get("reward") or (0, 0)
        verdict = "no longer improving" if last - first > abs(first) / 2 else "not improving"
        verdict = "still improving" if self.is_improving else verdict
        verdict = "too early to tell" if self.is_young else verdict
        return f"{verdict} at {self.until}: {', '.join(parts) or 'no reward is recorded'}"

    def _pay_line(self) -> str:
        if not self.terms:
            return f"not known, since no terms are recorded as {REWARD_TERMS}NAME"
        paid = sum(mean for mean in self.terms.values() if mean > 0)
        charged = -sum(mean for mean in self.terms.values() if mean < 0)
        text = _listed(self.paid) or "nothing"
        if not charged:
            return f"{text}; charged nothing"
        # Some trainers' terms are per second and others' per step, so only their ratio is given.
        if not paid:
            return f"{text}; charged for {_listed(self.charged)}"
        ratio = charged / paid
        size = f"{ratio:.0%} of that" if ratio < 2 else f"{ratio:,.1f} times that"
        return f"{text}; charged {size}, for {_listed(self.charged)}"


def steps_of(index: RunIndex) -> range:
    """Returns the steps from the first that a run's points cover to the last."""
    if not index.points:
        return range(0)
    return range(index.points[0].step + 1 - max(index.points[0].rows, 1), index.points[-1].step + 1)


def endings_of(points: Sequence[Point]) -> collections.Counter[str]:
    """Returns how many episodes have ended for each reason."""
    return sum((collections.Counter(each.episodes) for each in points), collections.Counter())


def has_learner(index: RunIndex) -> bool:
    """Returns whether a run has the curves of an optimiser."""
    return any(name.startswith(LEARNER) for name in index.curve_names)


def mean_in(index: RunIndex, name: str, steps: range) -> float:
    """Returns a curve's mean over some steps, or NaN if it has no value there.

    It is that of the fine curve where there is one, and else of the points' medians.
    """
    if name in index.fine.curves:
        own = (index.fine.steps + BIN_STEPS > steps.start) & (index.fine.steps < steps.stop)
        values = index.fine.curves[name][own]
        if np.isfinite(values).any():
            return float(values.mean(where=np.isfinite(values)))
    pairs = []
    for point in (each for each in index.points if name in each.curves):
        rows = min(point.step + 1, steps.stop) - max(point.step + 1 - point.rows, steps.start)
        if rows > 0:
            pairs.append((point.curves[name][1], rows))
    return _weighted_mean(pairs)


def when(index: RunIndex, step: int) -> str:
    """Returns a probe's step in the trainer's own words, such as `iteration 400`."""
    count = train_step_at(index, step)
    if count is None:
        return f"step {step:,}"
    return f"iteration {count:,}" if iteration_steps(index) else f"step {count:,} of training"


def train_step_at(index: RunIndex, step: int) -> int | None:
    """Returns the trainer's own count at a probe's step, or None if the run has no such tag."""
    part = _part_with(index, step)
    known = {
        each.step: count
        for each in (*index.clips, *index.points)
        if each.step in part
        and isinstance(count := each.tags.get(TRAIN_STEP), int | float)
        and abs(count) < 2**62
    }
    if not known:
        return None
    nearest = min(known, key=lambda each: abs(each - step))
    if length := iteration_steps(index):
        passed = (step - part.start) // length - (nearest - part.start) // length
        return max(int(known[nearest]) + passed, 0)
    steps = sorted(known)
    if steps[0] > part.start:
        slope = (known[steps[-1]] - known[steps[0]]) / max(steps[-1] - steps[0], 1)
        start = known[steps[0]] - slope * (steps[0] - part.start)
        known[part.start] = max(start, 0) if len(steps) > 1 or part.start else 0
        steps.insert(0, part.start)
    return round(float(np.interp(step, steps, [known[each] for each in steps])))


def checkpoint_before(index: RunIndex, step: int) -> str | None:
    """Returns the path of the last checkpoint that is known to have been saved before a step."""
    tagged = [(c.step, p) for c in index.clips if isinstance(p := c.tags.get("checkpoint"), str)]
    part, count = _part_with(index, step), train_step_at(index, step)
    paths = {pathlib.Path(path) for tagged_step, path in tagged if tagged_step in part}
    # Checkpoints may be saved more often than clips, and then no tag names some of them.
    for folder in {path.parent for path in paths if _NUMBERED_CHECKPOINT.fullmatch(path.name)}:
        with contextlib.suppress(OSError, ValueError):
            paths.update(folder.iterdir() if folder.is_absolute() else ())
    numbered = [
        (number, str(path))
        for path in paths
        if (match := _NUMBERED_CHECKPOINT.fullmatch(path.name))
        and count is not None
        and (number := int(match[1] or match[2])) < count
    ]
    earlier = [path for tagged_step, path in tagged if tagged_step < step]
    return max(numbered)[1] if numbered else earlier[-1] if earlier else None


def iteration_steps(index: RunIndex) -> int:
    """Returns the steps of one of RSL-RL's iterations, or 0 for another trainer."""
    length = index.setup.settings.get(_STEPS_PER_ITERATION)
    return length if isinstance(length, int) and length > 0 else 0


def _part_with(index: RunIndex, step: int) -> range:
    """Returns the steps from the start of the job that has a step to the next start."""
    starts = [part.first_step for part in index.parts]
    first = max((each for each in starts if each <= step), default=0)
    return range(first, min((each for each in starts if each > step), default=2**62))


def _leading(points: Sequence[Point], steps: int, envs: int) -> Sequence[Point]:
    """Returns the first of some points: enough for so many steps, and for half the envs to end."""
    episodes = 0
    for count, point in enumerate(points):
        if abs(point.step - points[0].step) >= steps and 2 * episodes >= envs:
            return points[:count]
        episodes += sum(point.episodes.values())
    return points


def _mean_of_episodes(points: Sequence[Point], name: str) -> float:
    pairs = [(p.curves[name][1], sum(p.episodes.values())) for p in points if name in p.curves]
    return _weighted_mean(pairs)


def _weighted_mean(pairs: Sequence[tuple[float, int]]) -> float:
    total = sum(weight for _, weight in pairs)
    return sum(value * weight for value, weight in pairs) / total if total else np.nan


def _means_of_terms(index: RunIndex, steps: range) -> dict[str, float]:
    """Returns each term's mean, with its weight also if it was recorded without."""
    terms = ledger.terms_among(index.curve_names, index.setup.settings)
    names = [term.channel for term in terms]
    means = np.array([mean_in(index, name, steps) for name in names])
    # Only the reward's terms have fine curves, and a run may have few points.
    curves = [np.nan_to_num(index.curve(name)).ravel() for name in (*names, "reward")]
    if {*names, "reward"} <= index.fine.curves.keys():
        curves = [fine_curves.filled(index.fine.curves[name]) for name in (*names, "reward")]
    if terms and ledger.lack_weights(terms, np.array(curves[:-1]), curves[-1]):
        means *= ledger.weights_of(terms)
    return {term.name: float(mean) for term, mean in zip(terms, means, strict=True)}


def is_rising(index: RunIndex, steps: range) -> bool:
    """Returns whether the reward still rises, or failures still become rarer."""
    edges = np.linspace(steps.start, steps.stop, 4 * _BLOCKS + 1).astype(int).tolist()
    blocks = list(map(range, edges, edges[1:]))

    def gain(name: str, sign: int, floor: float) -> float:
        """Returns the last quarter's gain over what is needed, so it is clear from 1 on."""
        means = sign * fine_curves.filled(np.array([mean_in(index, name, b) for b in blocks]))
        before, after = means[-2 * _BLOCKS : -_BLOCKS], means[-_BLOCKS:]
        # Second differences take the trend out of the noise.
        noise = np.diff(means[-2 * _BLOCKS :], 2).std() / np.sqrt(6)
        size = max(abs(before.mean()), abs(after.mean()), np.ptp(means) / 2, floor)
        needed = max(_MIN_GAIN * size, _MIN_ERRORS * noise * np.sqrt(2 / _BLOCKS), 1e-30)
        return float((after.mean() - before.mean()) / needed)

    with np.errstate(all="ignore"):
        reward, survival = gain("reward", 1, 0), gain(fine_curves.FAILED, -1, 4 * _RARE_FAILURES)
    # A policy that falls ever sooner may well earn more in each step.
    return survival > 1 or (reward > 1 and survival > -1)


def _shares(means: Mapping[str, float]) -> dict[str, float]:
    positive = sorted((n for n in means if means[n] > 0), key=means.__getitem__, reverse=True)
    total = sum(means[name] for name in positive)
    return {name: means[name] / total for name in positive}


def _listed(shares: Mapping[str, float]) -> str:
    named = [name for name in shares if shares[name] >= _MIN_LISTED_SHARE][:_MAX_LISTED]
    parts = [f"{name} {shares[name]:.0%}" for name in named]
    if (rest := 1 - sum(shares[name] for name in named)) >= _MIN_LISTED_SHARE and shares:
        parts.append(f"others {rest:.0%}")
    return ", ".join(parts)

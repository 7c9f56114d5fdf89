"""`compare`, which says how a second history of the same envs differs from the first."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from batchstudio import errors
from batchstudio.analysis.history import HasHistory, History, history_of
from batchstudio.analysis.wording import counted
from batchstudio.history import region, search
from batchstudio.history.base_history import Hit
from batchstudio.history.region import Region, span
from batchstudio.history.schema import state
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.history.schema.json_text import Json
from batchstudio.history.store import Store

# The chance that an interval misses the true difference.
_CHANCE = 0.05
_SAME_STATE = 1e-5
# Two envs have parted when a coordinate of their poses differs by this much, or their rewards by
# this share. Rounding alone stays far below it for many steps.
_PARTED = 1e-3
_ROUNDING = 1e-5
_MAX_LISTED = 5

NO_SAMPLE = (
    "The envs of an incident, or of a clip with no sample, were picked for how they did, so they "
    "cannot say which batch is better. Compare clips that have envs drawn at random, or recordings "
    "of whole batches."
)


class Difference(NamedTuple):
    """The means in both histories, `b - a`, and the ends of that difference's 95% interval."""

    a: float
    b: float
    difference: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0


class Pairing(NamedTuple):
    """The rows of each history that are compared.

    Attributes:
        is_paired: Whether both have the same envs and steps, which mostly started alike.
        note: Why they are not paired, or what is left out.
    """

    a: Region
    b: Region
    is_paired: bool
    note: str


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How `b` differs from `a`. Printing it gives a summary.

    Attributes:
        paired: Whether each env is compared with itself.
        note: Why they are not paired, or what is left out.
        num_envs: How many envs of `a` and of `b` are compared.
        steps: The steps of `a` that are compared.
        reward: The mean reward in a step, or None if either history has none.
        failures: The share of the envs that failed at least once.
        terms: The reward's terms that clearly moved, the most first.
        worse: The envs that do worse in `b`, the most first. Each has the step at which the two
            part, and the change of its mean reward. It is empty if they are not paired.
        better: The same for the envs that do better.
    """

    paired: bool
    note: str
    num_envs: tuple[int, int]
    steps: range
    reward: Difference | None
    failures: Difference
    terms: dict[str, Difference]
    worse: list[Hit]
    better: list[Hit]

    def sentences(self) -> list[str]:
        """Returns the summary without the lists of envs."""
        found = [f"Paired: {counted(self.num_envs[0], 'env')}, over steps {span(self.steps)}."]
        found = [*(found if self.paired else ()), *filter(None, [self.note])]
        if self.reward is not None:
            found.append(sentence("The mean reward", self.reward, ".3g"))
        found.append(sentence("The share of envs that fail", self.failures, ".0%"))
        if self.terms:
            moved = (f"{name} from {d.a:.3g} to {d.b:.3g}" for name, d in self.terms.items())
            found.append(f"These reward terms moved: {', '.join(moved)}.")
        return found

    def to_json(self) -> dict[str, Json]:
        return {
            "paired": self.paired,
            "note": self.note,
            "num_envs": self.num_envs,
            "first_step": self.steps.start,
            "num_steps": len(self.steps),
            "reward": self.reward and self.reward._asdict(),
            "failures": self.failures._asdict(),
            "terms": {name: each._asdict() for name, each in self.terms.items()},
            "worse": [hit._asdict() for hit in self.worse],
            "better": [hit._asdict() for hit in self.better],
        }

    def __str__(self) -> str:
        lines = self.sentences()
        for word, hits in (("Worse", self.worse), ("Better", self.better)) if self.paired else ():
            lines.append(f"{word} in the second: {counted(len(hits), 'env')}.")
            lines += [f"  env {e}: {v:+.3g}, from step {s:,}" for e, s, v in hits[:_MAX_LISTED]]
        return errors.printable("\n".join(lines))


def compare(a: History | HasHistory, b: History | HasHistory) -> Comparison:
    """Compares two histories, as `batchstudio.compare` describes."""
    with contextlib.ExitStack() as paused:
        first, second = (
            paused.enter_context(region.everything(history_of(h).store)) for h in (a, b)
        )
        found = of_stores(first.store, second.store)
    if found is None:
        raise errors.Error(NO_SAMPLE)
    return found


def of_stores(first: Store, second: Store) -> Comparison | None:
    """Returns None if all envs of either store were picked for how they did."""
    if any(each.origin.sample is not None and not len(each.sample) for each in (first, second)):
        return None
    pair = pair_up(Region.typical(first), Region.typical(second))
    a, b = pair.a, pair.b
    own, other = a.store.layout.fields, b.store.layout.fields
    shared = [name for name in own if name in other and not (own[name].shape or other[name].shape)]
    names = [name for name in shared if name.startswith(REWARD_TERMS)]
    terms = {}
    for name in names:
        moved = difference_of_means(*_means(pair, name)[0], pair.is_paired, len(names))
        if moved.is_clear and not math.isclose(moved.a, moved.b, rel_tol=_ROUNDING):
            terms[name.removeprefix(REWARD_TERMS)] = moved
    rewards, note = _means(pair, "reward") if "reward" in shared else (None, "")
    failed = [_have_failed(rows) for rows in (a, b)]
    worse, better = _changed_envs(pair, rewards, failed) if pair.is_paired else ([], [])
    return Comparison(
        paired=pair.is_paired,
        note=" ".join(filter(None, [_sample_note(pair), pair.note, note])),
        num_envs=(len(a.positions), len(b.positions)),
        steps=a.steps,
        reward=rewards and difference_of_means(*rewards, pair.is_paired),
        failures=difference_of_shares(failed[0], failed[1], pair.is_paired),
        terms=dict(sorted(terms.items(), key=lambda term: -abs(term[1].difference))),
        worse=worse,
        better=better,
    )


def _sample_note(pair: Pairing) -> str:
    """Says which rows stand for each batch, if either is a clip."""
    if not (len(pair.a.store.sample) or len(pair.b.store.sample)):
        return ""
    first, second = (
        f"{counted(len(rows.positions), 'env')} over steps {span(rows.steps)}"
        for rows in (pair.a, pair.b)
    )
    return (
        f"Of a clip, only the sample of envs drawn at random counts. The first has {first}, and "
        f"the second {second}."
    )


def pair_up(first: Region, second: Region) -> Pairing:
    """Chooses which of these rows to compare, and whether as pairs. No row may change meanwhile."""
    a, b = first.store, second.store
    if not math.isclose(a.origin.dt, b.origin.dt, rel_tol=1e-4):
        raise errors.Error(
            f"A step takes {a.origin.dt:g} s in the first history and {b.origin.dt:g} s in the "
            "second, so their steps cannot be compared. Run both at the same control rate."
        )
    if not a.steps or not b.steps:
        raise errors.Error("One of the histories has no rows yet.")
    steps = range(max(a.steps.start, b.steps.start), min(a.steps.stop, b.steps.stop))
    ids, in_a, in_b = np.intersect1d(first.envs, second.envs, return_indices=True)
    # Two clips may share a few envs or steps by chance. Most of both would be lost by using those.
    least = 0.5 if len(a.sample) and len(b.sample) else 0
    if len(steps) < least * min(len(a.steps), len(b.steps)):
        steps = range(0)
    lacking = "env" if steps else "step"
    why = f"they share too few {lacking}s" if least else f"they have no {lacking} in common"
    if steps and len(ids) >= max(least * min(len(a.sample), len(b.sample)), 1):
        pair = Region(a, steps, first.positions[in_a]), Region(b, steps, second.positions[in_b])
        # An env that differs by now may be just the one that got worse, so it stays in.
        parted = int(np.count_nonzero(~_start_alike(*pair)))
        by_seed = parted and steps.start > 0 and _seeded_alike(a, b)
        if by_seed or 2 * parted <= len(ids):
            notes = []
            if by_seed:
                notes.append(
                    "Their starting states are gone, so the envs are paired by their seed."
                )
            elif parted:
                notes.append(f"{parted:,} of the pairs differ already at step {steps[0]:,}.")
            if others := max(len(first.envs), len(second.envs)) - len(ids):
                notes.append(f"{others:,} of the envs have no partner, and are left out.")
            if a.steps != b.steps:
                notes.append("Steps that only one of the two has are left out.")
            return Pairing(*pair, True, " ".join(notes))
        why = f"their envs do not have the same states at step {steps[0]:,}"
    # The envs' failures can be compared only over equally many steps.
    count = len(steps) or min(len(a.steps), len(b.steps))
    first, second = (rows._replace(steps=steps or rows.steps[:count]) for rows in (first, second))
    return Pairing(first, second, False, f"They are compared unpaired, because {why}.")


def _start_alike(a: Region, b: Region) -> np.ndarray:
    """Returns for each env whether it has the same state in both, at their first step."""
    same_joints = a.store.layout.fields["qpos"].shape == b.store.layout.fields["qpos"].shape
    agree = np.full(len(a.positions), same_joints)
    for part in ("qpos", "qvel") if same_joints else ():
        own, other = (r.store.request(np.array(r.steps[:1]), r.positions, part) for r in (a, b))
        agree &= np.isclose(own.result(), other.result(), _SAME_STATE, _SAME_STATE).all(axis=(0, 2))
    return agree


def _seeded_alike(a: Store, b: Store) -> bool:
    """Returns whether each env of two simulations was reset in the same way, with the same key."""

    def start(store: Store) -> tuple[object, ...]:
        origin = store.origin
        options = map(origin.recipe.get, ("keyframe", "reset_noise", "settings"))
        return origin.seed, origin.task, store.layout.fields["qpos"].shape, *options

    are_simulations = a.origin.seed is not None and a.origin.parent is b.origin.parent is None
    return are_simulations and start(a) == start(b)


def difference_of_means(a: np.ndarray, b: np.ndarray, paired: bool, tests: int = 1) -> Difference:
    """Returns Student's interval for pairs, or else Welch's.

    With several `tests`, it is widened so that the chance applies to all of them together.
    """
    samples = [b - a] if paired else [a, b]
    margin = math.inf
    if min(map(len, samples)) > 1:
        variances = np.array([each.var(ddof=1) / len(each) for each in samples])
        margin = math.sqrt(variances.sum())
        if margin:
            shares = variances / variances.sum()
            freedom = 1 / (shares**2 / [len(each) - 1 for each in samples]).sum()
            margin *= float(special.stdtrit(freedom, 1 - _CHANCE / tests / 2))
    change = float(b.mean() - a.mean())
    return Difference(float(a.mean()), float(b.mean()), change, change - margin, change + margin)


def difference_of_shares(a: np.ndarray, b: np.ndarray, paired: bool) -> Difference:
    """Takes a flag for each env. The intervals are Agresti and Min's, and Agresti and Caffo's.

    Both add two imagined envs, so that no failure in a few envs does not pass for certainty.
    """
    if paired:
        count = len(a) + 2
        worse, better = (np.count_nonzero(each) + 0.5 for each in (b & ~a, a & ~b))
        centre = (worse - better) / count
        variance = ((worse + better) / count - centre**2) / count
    else:
        counts = np.array([len(a), len(b)]) + 2
        shares = (np.array([a.sum(), b.sum()]) + 1) / counts
        centre, variance = shares[1] - shares[0], (shares * (1 - shares) / counts).sum()
    margin = special.ndtri(1 - _CHANCE / 2) * math.sqrt(variance)
    change = float(b.mean() - a.mean())
    low, high = np.clip(
        [min(centre - margin, change), max(centre + margin, change)], -1, 1
    ).tolist()
    return Difference(float(a.mean()), float(b.mean()), change, low, high)


def _without_row_0(pair: Pairing, rows: Region, channel: str) -> Region:
    stores = [pair.a.store, pair.b.store] if pair.is_paired else [rows.store]
    skips = rows.steps.start == 0 and any(search.undefined_in_row_0(s, channel) for s in stores)
    return rows._replace(steps=rows.steps[1:]) if skips else rows


class _Totals(NamedTuple):
    """For each env, the sum of a channel's good values, and how many steps are of each kind.

    Attributes:
        good: The steps with a finite value, and a state that has not diverged.
        bad: The other steps.
        lost: Those of the bad steps that follow a bad one, as when an env is never reset.
        least: The lowest good value of any env, or 0 if that is lower.
    """

    total: np.ndarray
    good: np.ndarray
    bad: np.ndarray
    lost: np.ndarray
    least: float


def _totals(rows: Region, channel: str) -> _Totals:
    total, good, lost = np.zeros((3, len(rows.positions)))
    was_bad, least = np.zeros(len(rows.positions), bool), 0.0
    for _, arrays in rows.blocks(channel, "health"):
        is_bad = ~np.isfinite(arrays[channel]) | (arrays["health"] & state.DIVERGED != 0)
        values = np.where(is_bad, 0, arrays[channel])
        total += values.sum(axis=0, dtype=float)
        least = min(least, float(values.min()))
        good += (~is_bad).sum(axis=0)
        lost += (is_bad & np.vstack([was_bad, is_bad[:-1]])).sum(axis=0)
        was_bad = is_bad[-1]
    return _Totals(total, good, len(rows.steps) - good, lost, least)


def _means(pair: Pairing, channel: str) -> tuple[tuple[np.ndarray, np.ndarray], str]:
    """Returns each env's mean in both histories, and a note on bad numbers. No env is left out.

    A single bad step is skipped. An env that stays bad earns nothing for that time, or else one
    that turned NaN for good after a fine start would count as a fine env.
    """
    both = [_totals(_without_row_0(pair, rows, channel), channel) for rows in (pair.a, pair.b)]
    # Where values are negative, nothing would be the best that an env can earn.
    floor = min(each.least for each in both)
    a, b = (
        (each.total + floor * each.lost) / np.maximum(each.good + each.lost, 1) for each in both
    )
    first, second = (int(np.count_nonzero(each.bad)) for each in both)
    note = (
        f"The {channel} or the state has a bad number in {counted(first, 'env')} of the first and "
        f"{second:,} of the second. Their means skip that step"
    )
    if any(each.lost.any() for each in both):
        note += f", and count {floor:.3g} for each further step until they recover"
    return (a, b), f"{note}." if first or second else ""


def _have_failed(rows: Region) -> np.ndarray:
    return np.isin(rows.envs, [hit.env for hit in History(rows.store).failures(rows.steps)])


def _changed_envs(
    pair: Pairing, rewards: tuple[np.ndarray, np.ndarray] | None, failed: Sequence[np.ndarray]
) -> tuple[list[Hit], list[Hit]]:
    """Returns the envs that do worse and better. A failure in just one outweighs the reward."""
    survival = failed[0].astype(float) - failed[1]
    change = sign = survival
    if rewards is not None:
        before, after = rewards
        change = after - before
        sign = np.where(survival != 0, survival, change * ~np.isclose(before, after, _ROUNDING, 0))
    steps = _parting_steps(pair, rewards is not None)
    hits = [
        Hit(*each)
        for each in zip(pair.a.envs.tolist(), steps.tolist(), change.tolist(), strict=True)
    ]

    def ranked(direction: int) -> list[Hit]:
        order = np.argsort(-direction * change, kind="stable")
        return [hits[index] for index in order.tolist() if direction * sign[index] > 0]

    return ranked(-1), ranked(1)


def _parting_steps(pair: Pairing, has_reward: bool) -> np.ndarray:
    """Returns each env's first step at which the two differ, or else the last step."""
    a, b = pair.a, pair.b
    fields = [rows.store.layout.fields["qpos"].shape for rows in (a, b)]
    channels = ["done", *["qpos"] * (fields[0] == fields[1]), *["reward"] * has_reward]
    first = np.full(len(a.positions), a.steps[-1])
    for steps, arrays in a.blocks(*channels):
        differs = np.zeros((len(steps), len(first)), bool)
        for name, own in arrays.items():
            other = b.store.request(steps, b.positions, name).result()
            tolerances = (_PARTED, _ROUNDING) if name == "reward" else (0, _PARTED)
            is_far = ~np.isclose(own, other, *tolerances, equal_nan=True)
            is_far[steps < _without_row_0(pair, a, name).steps.start] = False
            differs |= is_far.reshape(*differs.shape, -1).any(axis=2)
        first = np.where(
            differs.any(axis=0), np.minimum(first, steps[differs.argmax(axis=0)]), first
        )
    return first


def sentence(what: str, found: Difference, form: str) -> str:
    text = f"{what} goes from {found.a:{form}} to {found.b:{form}}"
    if math.isinf(found.low):
        return f"{text}. One env is too few for a confidence interval."
    interval = (
        f"{found.difference:+{form}} (95% interval {found.low:+{form}} to {found.high:+{form}})"
    )
    return f"{text}: {interval}" + ("." if found.is_clear else ", which could be chance.")

"""Finds a policy that learns to end its episodes sooner, since their return then is higher."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import progress
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import (
    NOTE,
    WARNING,
    Finding,
    LoggedRun,
    check,
    newest_history,
)
from batchstudio.analysis.measures import boundaries, ledger
from batchstudio.analysis.measures.ledger import FALL, GOAL
from batchstudio.history import measures
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.ring.totals import BIN_STEPS, EPISODE_LENGTH, EPISODE_REWARD
from batchstudio.history.runs import fine_curves
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema import channels

# Episodes must shrink to this share of their length. Where a step pays, a policy may take more
# risks as it learns to move, so they must shrink further.
_SHORTER, _SHORTER_IF_PAID = 0.7, 0.25
_MIN_GAIN = 0.15
_MIN_EPISODES, _STANDARD_ERRORS = 20, 4.0
_MIN_FAILED_SHARE = 0.5
# Episodes that are this much longer than at their shortest have begun to recover.
_RECOVERING = 1.3
_STRETCHES = 5
_OUT_OF_BOUNDS = r"out_of|outside|off|limits?|exceed\w*|too"
# The last step of an episode that reaches its goal is better than the usual one by this share.
_GOAL_GAIN = 0.3
_TITLE = "Quitting pays, so episodes get shorter"


class _EndedEpisodes(NamedTuple):
    """The episodes that ended in some steps: how many, and their mean length and return."""

    steps: range
    episodes: float
    length: float
    total: float


@check(of="run", title=_TITLE, order=50)
def quitting_pays(run: LoggedRun) -> Iterator[Finding]:
    index = run.reader.read()
    stretches = _of_points(index)
    if (pair := _before_and_after(stretches)) is None and len(stretches) < _STRETCHES:
        pair = _before_and_after(stretches := _of_fine_curves(index))
    if pair is None:
        return
    before, after = pair
    failed, begun = (
        progress.mean_in(index, name, after.steps)
        for name in (fine_curves.FAILED, fine_curves.BEGUN)
    )
    trend = progress.TrainingProgress.of(index)
    reason = next(iter(trend.endings), channels.BY_THE_TASK)
    if not failed > _MIN_FAILED_SHARE * begun or _ends_in_success(reason, newest_history(run)):
        return
    since = f"From {progress.when(index, before.steps[-1])} to "
    since += progress.when(index, after.steps[-1])
    finding = _finding(stretches, pair, since, reason, trend.terms)
    yield dataclasses.replace(finding, channel=EPISODE_LENGTH)


@check(title=_TITLE, order=50, clips="some")
def quitting_pays_in_rows(history: BaseHistory) -> Iterator[Finding]:
    """Yields the same for a recording or a ring that is many episodes long."""
    if history.store.origin.sample is not None or "episode_reward" not in history.channels:
        return
    typical, steps = history.store.typical, history.steps
    total, length = (history.read(n)[:, typical] for n in ("episode_reward", "episode_step"))
    record = history.store.layout.record
    has_ended = (history.read("done")[:, typical] != 0) & np.isfinite(total)
    stretches = []
    for rows in np.array_split(np.arange(len(steps)), _STRETCHES):
        if (own := has_ended[rows]).any():
            means = (float(each[rows][own].mean(dtype=float)) for each in (length, total))
            stretches.append(_EndedEpisodes(steps[rows[0] : rows[-1] + 1], own.sum(), *means))
    pair = _before_and_after(stretches)
    # In a stretch that is shorter than an episode, chance decides which of them end.
    if pair is None or len(steps) < 2 * pair[0].length:
        return
    late = slice(pair[1].steps.start - steps.start, None)
    failed = measures.combined(measures.FAILED, history.read, record)[late, typical]
    is_late = np.zeros((len(steps), history.num_envs), bool)
    is_late[late, typical] = True
    reason, _, _ = boundaries.commonest_reason(history, is_late)
    if failed[has_ended[late]].mean() < _MIN_FAILED_SHARE or _ends_in_success(reason, history):
        return
    terms = {t.name: v[late, typical].mean() for t, v in ledger.ledger_of(history).values.items()}
    since = f"From step {pair[0].steps[-1]:,} to step {pair[1].steps[-1]:,}"

    def ended(name: str, stretch: _EndedEpisodes, values: np.ndarray) -> evidence.EnvValues:
        rows, columns = np.nonzero(has_ended & np.isin(steps, stretch.steps)[:, None])
        return evidence.EnvValues(
            name, history.store.env_ids[typical[columns]], values[rows, columns]
        )

    shown = [
        evidence.Spread(title, (ended("later", pair[1], values), ended("before", pair[0], values)))
        for title, values in (("Each episode's steps", length), ("Each episode's return", total))
    ]
    yield dataclasses.replace(_finding(stretches, pair, since, reason, terms), evidence=shown)


def _of_points(index: RunIndex) -> list[_EndedEpisodes]:
    return [
        _EndedEpisodes(
            range(point.step + 1 - max(point.rows, 1), point.step + 1),
            sum(point.episodes.values()),
            point.curves[EPISODE_LENGTH][1],
            point.curves[EPISODE_REWARD][1],
        )
        for point in index.points
        if point.step >= _newest_models_start(index)
        and {EPISODE_LENGTH, EPISODE_REWARD} <= point.curves.keys()
    ]


def _of_fine_curves(index: RunIndex) -> list[_EndedEpisodes]:
    """Estimates the stretches of a run with few points, from how often episodes begin."""
    fine = index.fine.between(_newest_models_start(index) + BIN_STEPS, np.inf)
    if len(fine.steps) < _STRETCHES or not {fine_curves.BEGUN, "reward"} <= fine.curves.keys():
        return []
    begun, reward = (fine_curves.filled(fine.curves[n]) for n in (fine_curves.BEGUN, "reward"))
    found = []
    for bins in np.array_split(np.arange(len(fine.steps)), _STRETCHES):
        # Envs may restart together, so one more episode may just have missed the stretch.
        of_env = begun[bins].sum() * BIN_STEPS
        length = len(bins) * BIN_STEPS / (of_env + (of_env < 4))
        steps = range(fine.steps[bins[0]], fine.steps[bins[-1]] + BIN_STEPS)
        count = max(of_env, 1) * fine.envs[bins[0]]
        found.append(_EndedEpisodes(steps, count, length, length * reward[bins].mean()))
    return found if begun[-len(begun) // _STRETCHES :].sum() * BIN_STEPS >= 4 else []


def _newest_models_start(index: RunIndex) -> int:
    return max((part.first_step for part in index.parts if part.has_other_model), default=0)


def _before_and_after(
    stretches: Sequence[_EndedEpisodes],
) -> tuple[_EndedEpisodes, _EndedEpisodes] | None:
    """Returns the longest episodes and the newest, if these are clearly shorter and earn more."""
    stretches = [each for each in stretches if each.episodes >= _MIN_EPISODES and each.length > 0]
    if len(stretches) < 2:
        return None
    *earlier, after = stretches

    def is_beaten(before: _EndedEpisodes) -> bool:
        # The lengths of episodes that end by chance vary as much as their mean.
        chance = _STANDARD_ERRORS * np.sqrt(1 / before.episodes + 1 / after.episodes)
        share = min(_SHORTER if before.total < 0 else _SHORTER_IF_PAID, np.exp(-chance))
        gain = after.total - before.total
        return after.length < share * before.length and gain > _MIN_GAIN * abs(before.total)

    before = max(earlier, key=lambda each: each.length)
    return (before, after) if is_beaten(before) else None


def _ends_in_success(reason: str, history: BaseHistory | None) -> bool:
    """Returns whether episodes seem to end at a goal, in a task that has no flag of success."""
    if ledger.has_word(reason, rf"{FALL}|{_OUT_OF_BOUNDS}") or history is None:
        return False
    if ledger.has_word(reason, GOAL):
        return True
    paid, done = ledger.ledger_of(history), history.read("done") != 0
    is_last = paid.is_known & done & (history.read("truncated") == 0)
    if paid.reward is None or not is_last.any() or not (paid.is_known & ~done).any():
        return False
    # A goal is paid for, or is where a distance is smallest. A fall is no better than other steps.
    last, others = np.median(paid.reward[is_last]), paid.reward[paid.is_known & ~done]
    usual = np.median(others)
    return bool((others < last).mean() > 0.8 and last - usual > _GOAL_GAIN * abs(usual))


def _finding(
    stretches: Sequence[_EndedEpisodes],
    pair: tuple[_EndedEpisodes, _EndedEpisodes],
    since: str,
    reason: str,
    terms: Mapping[str, float],
) -> Finding:
    before, after = pair
    text = (
        f"Quitting pays: the policy is learning to end its episodes sooner. {since}, their length "
        f"fell from {before.length:,.0f} to {after.length:,.0f} steps, while their return rose "
        f"from {before.total:.3g} to {after.total:.3g}"
    )
    text += "." if reason == channels.BY_THE_TASK else f", and most now end with {reason}."
    worst = min(terms, key=terms.__getitem__, default=None)
    if after.total < 0 or before.total < 0:
        text += " Each step costs more than it pays"
        text += f", above all in the term {worst}." if worst and terms[worst] < 0 else "."
        text += " Add a bonus for being alive or a penalty for ending, or lower the penalties."
    else:
        text += " Look for a term that pays for the way in which they end."
    if reason == channels.BY_THE_TASK:
        text += " If they end in success, record a flag such as is_success."
    later = [each for each in stretches if each.steps.start > before.steps.start]
    shortest = min(each.length for each in later if each.episodes >= _MIN_EPISODES)
    values = {"length_before": before.length, "length": after.length}
    values |= {"return_before": before.total, "return": after.total}
    return Finding(
        "reward",
        NOTE if after.length > _RECOVERING * shortest else WARNING,
        text,
        step=after.steps[-1],
        channel="episode_step",
        values=values,
        topic="quitting_pays",
        explains=["dip/failures", f"reward/swamps/{worst}"],
    )

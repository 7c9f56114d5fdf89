"""Says when a run's dip began, what changed in it and with it, and whether it matters."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import progress
from batchstudio.analysis.checks import learner
from batchstudio.analysis.checks.registry import (
    NOTE,
    WARNING,
    Finding,
    LoggedRun,
    check,
    readable,
    with_checkpoint,
)
from batchstudio.analysis.measures import ledger, reading
from batchstudio.analysis.wording import counted
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.ring.totals import BIN_STEPS, EPISODE_LENGTH
from batchstudio.history.runs import fine_curves, run_folder
from batchstudio.history.runs.run_folder import LEARNER, BeforeAndDuring, Dip
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema import channels
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.history.setup import Change

_MAX_NAMED = 3
# A change is named if it is at least this share of its own size, and of the greatest change.
_MIN_SHARE = 0.1
_ABRUPT_STEPS = 64
# A new setting may take this many steps to show in the curves.
_DELAY_STEPS = 256
# If more dips than this are alike, then only one of them is a warning.
_MAX_WARNINGS = 3
_MAX_LISTED = 8
# A curriculum's step may cost this share of the reward for good.
_MILD_LOSS = 0.3
# A policy is young in this share of the run, while it has less than this share of its later gain.
_YOUNG_SHARE = 0.3
# In its first 100 iterations or so, a policy may lose this share for a while.
_EXPLORING_STEPS, _WOBBLE_LOSS = 2400, 0.4
# By how many times one of the learner's curves must leave its level, to be named with a dip.
_LEARNER_FACTORS = {learner.KL: 3.0, learner.STD: 1.5, learner.RATE: 3.0, learner.VALUE_LOSS: 10.0}
# A command's range has grown if this many envs exceed the old one by this factor.
_WIDER, _MIN_WIDER_ENVS = 1.3, 3
_CURRICULUM = r"curricul\w+|levels?|difficulty|stage"
_CURVES = {run_folder.FAILURES: fine_curves.FAILED, run_folder.EPISODE_LENGTH: EPISODE_LENGTH}
_WORDS = {
    run_folder.LOW_TAIL: ("A part of the batch did worse: the reward of its worst envs", "fell"),
    run_folder.FAILURES: ("Episodes became shorter: the failures in 1,000 steps of an env", "rose"),
}


class _Circumstance(NamedTuple):
    """Something that changed with a dip. The `cause` of a dip's first one begins its topic."""

    cause: str
    sentence: str


@check(of="run", overlay="trail", order=55)
def dip(run: LoggedRun) -> Iterator[Finding]:
    index = run.reader.read()
    failures = learner.failures(index) if index.dips else []
    alike = collections.defaultdict[tuple[str, bool], list[tuple[Dip, list[_Circumstance]]]](list)
    for each in index.dips:
        found = [*_of_setup(each, index), *_of_curves(each, index, failures)]
        signal = each.signal.replace(" ", "_")
        topic = f"{found[0].cause}/{signal}" if found else signal
        alike[topic, each.has_recovered].append((each, found))
    findings = []
    for (topic, _), own in alike.items():
        listed = [_judged(run, index, topic, *pair) for pair in own[:_MAX_LISTED]]
        if len(own) > _MAX_WARNINGS:
            first, *repeats = sorted(listed, key=lambda finding: finding.severity == NOTE)
            deepest = max((each for each, _ in own), key=lambda each: abs(each.level - each.value))
            first = first.extended(
                f"There are {len(own):,} such dips, up to {_moment(index, own[-1][0].step)}. The "
                f"deepest is at {_moment(index, deepest.step)}."
            )
            listed = [first, *(dataclasses.replace(each, severity=NOTE) for each in repeats)]
        findings += listed
    yield from sorted(findings, key=lambda finding: finding.step or 0)


def finding_of(dip: Dip, when: str = "", circumstances: Sequence[str] = ()) -> Finding:
    """Describes a dip. `when` is its start in the trainer's words."""
    is_slow = dip.descent > _ABRUPT_STEPS
    subject, verb = _WORDS.get(dip.signal, (f"The mean {dip.signal}", "fell"))
    text = f"{subject} {verb} from {dip.level:.3g} to {dip.value:.3g} "
    text += f"over about {dip.descent:,} steps, from " if is_slow else "at "
    text += when or f"step {dip.step:,}"
    values = {"level": dip.level, "value": dip.value, "steps": dip.last - dip.step + 1}
    length = counted(values["steps"], "step")
    text += f", and came back after {length}." if dip.has_recovered else f", for {length} or more."
    text = " ".join([text, *circumstances])
    terms, reasons = _most_changed(dip.terms), _most_changed(dip.reasons)
    if terms:
        text += f" The reward terms that changed most: {_listed(terms)}."
    if reasons:
        text += f" The reasons for ending that changed most, in 1,000 steps: {_listed(reasons)}."
    if dip.noticed is None:
        text += " No clip has its steps."
    else:
        text += f" Env {dip.env} did worst. Look at the clip of step {dip.noticed:,}."
    of_reward = channels.REWARD_TERMS + next(iter(terms)) if terms else "reward"
    channel = _CURVES.get(dip.signal, of_reward)
    values |= {"has_recovered": dip.has_recovered, "clip_step": dip.noticed}
    values |= {f"terms/{name}": change for name, change in terms.items()}
    values |= {f"reasons/{name}": change for name, change in reasons.items()}
    return Finding("dip", WARNING, text, dip.env, dip.step, channel, None, values)


def _judged(
    run: LoggedRun, index: RunIndex, topic: str, dip: Dip, found: Sequence[_Circumstance]
) -> Finding:
    """Returns a dip's finding, with its circumstances and the severity that they give it."""
    sentences, causes = [each.sentence for each in found], {each.cause for each in found}
    if causes.isdisjoint({"setting", "curriculum"}):
        sentences += _wider_command(run, dip)
    is_mild = dip.signal != run_folder.REWARD or dip.level - dip.value < _MILD_LOSS * abs(dip.level)
    is_mild &= dip.signal != run_folder.FAILURES or dip.value < 3 * max(dip.level, 1)
    excuse = None
    if causes - {"update"} == {"curriculum"} and (dip.has_recovered or is_mild):
        excuse = "Such a dip is ordinary when a curriculum makes the task harder."
    elif causes <= {"update"} and _is_of_young_policy(dip, index):
        excuse = "The policy was still young, and has done much better since."
    elif causes <= {"update"} and _is_early_wobble(dip, index):
        excuse = "Such a dip is ordinary while a young policy explores."
    elif not causes and dip.signal == run_folder.REWARD and _is_clipped(dip):
        excuse = "The reward was mostly clipped to 0 before it too, so this says little."
    finding = finding_of(dip, _moment(index, dip.step), sentences)
    finding = dataclasses.replace(finding, topic=topic)
    if excuse is None:
        return with_checkpoint(finding, index, dip.step)
    return dataclasses.replace(finding.extended(excuse), severity=NOTE)


def _moment(index: RunIndex, step: int) -> str:
    """Returns a step as the probe counts it, and as the trainer does."""
    words, count = progress.when(index, step), progress.train_step_at(index, step)
    if words.startswith("iteration"):
        return f"{words} (step {step:,})"
    return words if count is None else f"step {step:,} (the trainer's step {count:,})"


def _onset(dip: Dip) -> tuple[int, int]:
    """Returns the first and the last step at which a dip's cause may have come."""
    # The start of a slow decline is known only roughly.
    slack = BIN_STEPS + dip.descent // 4
    return dip.step - _DELAY_STEPS - slack, dip.step + slack


def _of_setup(dip: Dip, index: RunIndex) -> Iterator[_Circumstance]:
    """Yields each resume and each change of a setting at a dip's start."""
    first, last = _onset(dip)
    for part in index.parts[1:]:
        if first <= part.first_step <= last:
            text = f"It began when training was resumed, at step {part.first_step:,}."
            yield _Circumstance("resume", text)
    changed = index.setup.changed(first, last)
    # A setting that is annealed all along comes after one that has changed only now.
    counts = collections.Counter(each.key for each in index.setup.changes)
    changed.sort(key=lambda each: counts[each.key])
    for each in changed[:_MAX_NAMED]:
        key, is_scheduled = each.key, _is_scheduled(each, index)
        text = f"At {_moment(index, each.step)}, "
        text += f"a curriculum changed {key}" if is_scheduled else f"the setting {key} changed"
        cause = "curriculum" if is_scheduled else "setting"
        yield _Circumstance(cause, f"{text} from {each.old} to {each.new}.")
    if len(changed) > _MAX_NAMED:
        cause = "curriculum" if all(_is_scheduled(each, index) for each in changed) else "setting"
        yield _Circumstance(cause, f"In all, {len(changed):,} settings changed then.")


def _is_scheduled(change: Change, index: RunIndex) -> bool:
    """Returns whether a setting is a curriculum's own, or its new value is in one's stages."""
    name = change.key.rpartition(".")[2]
    return "curricul" in change.key or any(
        key.startswith("curriculum.") and key.endswith(f".{name}") and value == change.new
        for key, value in index.setup.settings.items()
    )


def _of_curves(
    dip: Dip, index: RunIndex, failures: Sequence[learner.Failure]
) -> Iterator[_Circumstance]:
    """Yields the curves of the learner and of a curriculum that moved with a dip."""
    _, last = _onset(dip)
    has_failed = any(each.lasts and each.steps.start <= last for each in failures)
    before = [point for point in index.points if point.step < dip.step][-8:]
    deepest = dip.step + dip.descent
    during = [p for p in index.points if p.step >= dip.step and p.step - p.rows <= deepest + 64]
    moved = []
    for name, factor in _LEARNER_FACTORS.items():
        old, new = (
            np.array([p.curves[LEARNER + name][1] for p in points if LEARNER + name in p.curves])
            for points in (before, during)
        )
        if not (len(old) and len(new) and (np.abs(old) < np.inf).all() and old.min() > 0):
            continue
        # The standard deviation drifts, and the others scatter.
        level, high = (old[-1], old[-1]) if name == learner.STD else (np.median(old), old.max())
        rose = new.max() > max(factor * level, high)
        fell = name in (learner.STD, learner.RATE) and new.min() < old.min() / factor
        if rose or fell:
            value = new.max() if rose else new.min()
            moved.append(f"{learner.WORDS[name]} went from {level:.3g} to {value:.3g}")
    if has_failed:
        yield _Circumstance("learner", f"With it, {', and '.join(moved) or 'the learner failed'}.")
    for name in during[-1].curves if before and during else ():
        if name.startswith((REWARD_TERMS, LEARNER)) or name not in before[-1].curves:
            continue
        if ledger.has_word(name, _CURRICULUM):
            old, new = (float(np.mean(point.curves[name])) for point in (before[-1], during[-1]))
            if abs(new - old) > _MIN_SHARE * max(abs(old), abs(new)):
                yield _Circumstance(
                    "curriculum", f"With it, {name} went from {old:.3g} to {new:.3g}."
                )
    if moved and not has_failed:
        yield _Circumstance("update", f"With it, {', and '.join(moved)}.")


def _wider_command(run: LoggedRun, dip: Dip) -> list[str]:
    """Returns a sentence if the clips show a command whose range grew with a dip."""
    first, _ = _onset(dip)
    clips = [clip for clip in run.clips if clip.files.why != run_folder.INCIDENT]
    earlier = [clip for clip in clips if clip.files.steps.start < dip.step - dip.descent // 4]
    later = [clip for clip in clips if clip.files.step >= min(dip.step + dip.descent, dip.last)]
    if not earlier or (new := next(readable(later[:1]), None)) is None:
        return []
    olds = list(readable(earlier[-2:]))
    for name in filter(channels.is_command, new.channels):
        # Commands are drawn one env at a time, so the new range begins before the dip does.
        known = [
            _largest(old, name, range(max(first, old.steps.start + 1)))
            for old in olds
            if old.channels.get(name) == new.channels[name]
        ]
        if not known or not reading.width(new, name):
            continue
        was, now = np.vstack(known).max(axis=0), _largest(new, name, new.steps)
        counts = (now > _WIDER * was).sum(axis=0)
        if counts.max() >= _MIN_WIDER_ENVS:
            at = int(counts.argmax())
            label = new.store.origin.component_names(name, new.channels[name])[at]
            return [
                f"With it, the range of {name}[{label}] grew: its largest size went from "
                f"{was[at]:.3g} to {now[:, at].max():.3g}."
            ]
    return []


def _largest(history: BaseHistory, channel: str, steps: range) -> np.ndarray:
    """Returns `[envs, numbers]`, a channel's largest size in those of some steps that it has."""
    values = reading.floats(history, channel)[: steps.stop - history.steps.start]
    return np.fmax.reduce(np.abs(values), axis=0, initial=0)


def _is_clipped(dip: Dip) -> bool:
    """Returns whether a reward that is not negative had terms with a clearly negative sum."""
    means = [before for before, _ in dip.terms.values()]
    return dip.value >= 0 and sum(means) < -_MIN_SHARE * sum(map(abs, means))


def _is_early_wobble(dip: Dip, index: RunIndex) -> bool:
    """Returns whether a learner's first updates have moved the reward a little, for a while."""
    is_early = dip.step - progress.steps_of(index).start < _EXPLORING_STEPS
    is_shallow = abs(dip.level - dip.value) < _WOBBLE_LOSS * abs(dip.level)
    return progress.has_learner(index) and is_early and is_shallow and dip.has_recovered


def _is_of_young_policy(dip: Dip, index: RunIndex) -> bool:
    """Returns whether a dip came and went early, before most of what the policy has learnt."""
    steps = progress.steps_of(index)
    if not dip.has_recovered or dip.step - steps.start > _YOUNG_SHARE * len(steps):
        return False
    start, then, now = (
        progress.mean_in(index, "reward", each)
        for each in (steps[:64], range(dip.step - 64, dip.step), steps[-(len(steps) // 5 + 1) :])
    )
    return now - then > max((1 - _YOUNG_SHARE) * (now - start), 0.5 * abs(then))


def _most_changed(changes: BeforeAndDuring) -> BeforeAndDuring:
    sizes = {name: abs(during - before) for name, (before, during) in changes.items()}
    names = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MAX_NAMED]
    return {
        name: changes[name]
        for name in names
        if sizes[name] > _MIN_SHARE * max(sizes[names[0]], *map(abs, changes[name]))
    }


def _listed(changes: BeforeAndDuring) -> str:
    return ", ".join(f"{name} from {old:.3g} to {new:.3g}" for name, (old, new) in changes.items())

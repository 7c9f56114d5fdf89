"""Says when a run's dip began, and what changed most in it."""

import functools
from collections.abc import Iterator

from batchstudio.analysis.checks.registry import WARNING, Finding, LoggedRun, check, counted
from batchstudio.history.origin import TRAIN_STEP
from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_folder import BeforeAndDuring, Dip
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema.channels import REWARD_TERMS

_MAX_NAMED = 3
# A change is named if it is at least this share of its own size, and of the greatest change.
_MIN_SHARE = 0.1
_ABRUPT_STEPS = 64
# A new setting may take this many steps to show in the curves.
_DELAY_STEPS = 256
_WORDS = {
    run_folder.LOW_TAIL: ("A part of the batch did worse: the reward of its worst envs", "fell"),
    run_folder.FAILURES: ("Episodes became shorter: the failures in 1,000 steps of an env", "rose"),
}


@check(of="run", overlay="trail", order=5)
def dip(run: LoggedRun) -> Iterator[Finding]:
    index = run.reader.read()
    for each in index.dips:
        yield functools.reduce(Finding.extended, _circumstances(each, index), finding_of(each))


def finding_of(dip: Dip) -> Finding:
    is_slow = dip.descent > _ABRUPT_STEPS
    subject, verb = _WORDS.get(dip.signal, (f"The mean {dip.signal}", "fell"))
    text = f"{subject} {verb} from {dip.level:.3g} to {dip.value:.3g} "
    text += f"over about {dip.descent:,} steps, from step" if is_slow else "at step"
    text += f" {dip.step:,}"
    if isinstance(train_step := dip.tags.get(TRAIN_STEP), int):
        text += f" (the trainer's step {train_step:,})"
    values = {"level": dip.level, "value": dip.value, "steps": dip.last - dip.step + 1}
    length = counted(values["steps"], "step")
    text += f", and came back after {length}." if dip.has_recovered else f", for {length} or more."
    terms, reasons = _most_changed(dip.terms), _most_changed(dip.reasons)
    if terms:
        text += f" The reward terms that changed most: {_listed(terms)}."
    if reasons:
        text += f" The reasons for ending that changed most, in 1,000 steps: {_listed(reasons)}."
    if dip.noticed is None:
        text += " No clip has its steps."
    else:
        text += f" Env {dip.env} did worst. Look at the clip of step {dip.noticed:,}."
    is_of_reward = dip.signal in (run_folder.REWARD, run_folder.LOW_TAIL)
    channel = "reward" if is_of_reward else "episode_step"
    if terms and is_of_reward:
        channel = REWARD_TERMS + next(iter(terms))
    values |= {"has_recovered": dip.has_recovered, "clip_step": dip.noticed}
    values |= {f"terms/{name}": change for name, change in terms.items()}
    values |= {f"reasons/{name}": change for name, change in reasons.items()}
    return Finding("dip", WARNING, text, dip.env, dip.step, channel, None, values)


def _circumstances(dip: Dip, index: RunIndex) -> Iterator[str]:
    """Yields a sentence for each resume and each change of a setting at a dip's start."""
    # The start of a slow decline is known only roughly.
    slack = BIN_STEPS + dip.descent // 4
    first, last = dip.step - _DELAY_STEPS - slack, dip.step + slack
    for part in index.parts[1:]:
        if first <= part.first_step <= last:
            yield f"It began when training was resumed, at step {part.first_step:,}."
    changed = index.setup.changed(first, last)
    for step, key, old, new in changed[:_MAX_NAMED]:
        yield f"At step {step:,}, the setting {key} changed from {old} to {new}."
    if len(changed) > _MAX_NAMED:
        yield f"In all, {len(changed):,} settings changed then."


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

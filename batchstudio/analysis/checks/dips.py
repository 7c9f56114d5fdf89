"""Says when a run's dip began, and what changed most in it."""

from collections.abc import Iterator

from batchstudio.analysis.checks.registry import WARNING, Finding, LoggedRun, check, counted
from batchstudio.history import run_folder
from batchstudio.history.origin import TRAIN_STEP
from batchstudio.history.run_folder import Changes, Dip
from batchstudio.history.schema.channels import REWARD_TERMS

_MAX_NAMED = 3
# A change is named if it is at least this share of its own size, and of the greatest change.
_MIN_SHARE = 0.1


@check(of="run", overlay="trail", order=5)
def dip(run: LoggedRun) -> Iterator[Finding]:
    return map(finding_of, run.reader.read().dips)


def finding_of(dip: Dip) -> Finding:
    text = (
        f"The mean {dip.signal} fell from {dip.level:.3g} to {dip.value:.3g} at step {dip.step:,}"
    )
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
    text += f" Env {dip.env} did worst. Look at the clip of step {dip.noticed:,}."
    channel = "reward" if dip.signal == run_folder.REWARD else "episode_step"
    if terms and dip.signal == run_folder.REWARD:
        channel = REWARD_TERMS + next(iter(terms))
    values |= {"has_recovered": dip.has_recovered, "clip_step": dip.noticed}
    values |= {f"terms/{name}": change for name, change in terms.items()}
    values |= {f"reasons/{name}": change for name, change in reasons.items()}
    return Finding("dip", WARNING, text, dip.env, dip.step, channel, None, values)


def _most_changed(changes: Changes) -> Changes:
    sizes = {name: abs(during - before) for name, (before, during) in changes.items()}
    names = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MAX_NAMED]
    return {
        name: changes[name]
        for name in names
        if sizes[name] > _MIN_SHARE * max(sizes[names[0]], *map(abs, changes[name]))
    }


def _listed(changes: Changes) -> str:
    return ", ".join(f"{name} from {old:.3g} to {new:.3g}" for name, (old, new) in changes.items())

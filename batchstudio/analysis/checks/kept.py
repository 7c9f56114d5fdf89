"""Says why a run has kept a clip, where the clip is examined without its run."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from batchstudio.analysis.checks import dips
from batchstudio.analysis.checks.dropped import dropped
from batchstudio.analysis.checks.not_finite import not_finite
from batchstudio.analysis.checks.registry import WARNING, Finding, LoggedRun, check
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.runs.run_folder import INCIDENT, Dip

_STORED = "kind", "severity", "text", "step", "channel", "topic", "values"
_POINTER = re.compile(r" Look at the clip of step [\d,]+\.")


@check(order=4, clips="none")
def kept(history: BaseHistory) -> Iterator[Finding]:
    if (reason := history.store.origin.kept) is None:
        return
    env = next(iter(reason.envs_among(history.env_ids)), None)
    step = reason.step if reason.step in history.steps else None
    if reason.finding is not None:
        found = Finding(**{name: reason.finding[name] for name in _STORED})
        text = f"This clip was kept for a dip of its run. {_POINTER.sub('', found.text)}"
        # A clip lacks the curves that count episodes.
        channel = found.channel if found.channel in history.channels else "episode_step"
        yield dataclasses.replace(
            found, text=text, env=env, step=step, channel=channel, overlay="trail"
        )
    is_lone_incident = reason.why == INCIDENT and not reason.is_in_run and None not in (env, step)
    if is_lone_incident and not (not_finite(history, None) or any(dropped(history, None))):
        channel = "incident" if "incident" in history.channels else None
        what = "met the probe's condition" if channel else "had an incident"
        text = f"This clip was kept because env {env} {what} at step {step:,}."
        yield Finding("incident", WARNING, text, env, step, channel)


def described(run: LoggedRun, dip: Dip) -> dict[str, Any]:
    """Returns what a clip stores of its dip: the run's own finding, as JSON."""
    listed = (each for each in dips.dip(run) if each.step == dip.step)
    finding = next(listed, None) or dips.finding_of(dip)
    return {name: getattr(finding, name) for name in _STORED}

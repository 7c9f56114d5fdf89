"""Runs every comparison of a deployment with its training, and puts the findings in order."""

import dataclasses
import os
import pathlib
from collections.abc import Iterator

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import registry
from batchstudio.analysis.checks.examination import Examination
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding, LoggedRun
from batchstudio.analysis.deployment import conventions, logged, models, policy
from batchstudio.analysis.deployment.pair import Pair
from batchstudio.analysis.numerics import spread
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.runs.run_folder import INCIDENT
from batchstudio.history.schema import state

_MAX_CLIPS = 4
# A mismatch is only a symptom if one of these is found too.
_CAUSES = {
    "action/order_of_gains": ("joints",),
    "action/lateness": ("filter", "relative", "delay"),
    "sign/joints": ("model/axis",),
    "default_pose": ("model/zero",),
    "clock": ("rate", "terms"),
}


def findings(
    deployment: BaseHistory,
    training: BaseHistory | LoggedRun,
    policy_file: str | os.PathLike[str] | None,
) -> list[Finding]:
    """Returns the mismatches, the one most likely to matter first. The deployment has one env.

    The other checks judge a training, and of a robot that falls they would only name symptoms.
    """
    pair = Pair(deployment, _clips_of(training))
    path = None if policy_file is None else pathlib.Path(policy_file).expanduser()
    with np.errstate(all="ignore"):
        found = [*models.findings(pair), *policy.findings(pair, path), *logged.findings(pair)]
        found += conventions.findings(pair, policy.applied_by_script(pair, path))
    if not policy.is_at_hand(pair, path):
        found = [_unproven(each) if each.topic == "normaliser" else each for each in found]
    topics = {each.topic for each in found if each.severity != NOTE}
    found = [each for each in found if topics.isdisjoint(_CAUSES.get(each.topic or "", ()))]
    alarms = sorted((f for f in found if f.severity != NOTE), key=lambda f: -f.values["impact"])
    notes = sorted((f for f in found if f.severity == NOTE), key=lambda f: f.is_left_out)
    return [*_by_severity(alarms), *_bad_numbers(deployment, bool(alarms)), *notes]


def _unproven(finding: Finding) -> Finding:
    """A script may rightly normalise for a network that does not. Only the ONNX file shows it."""
    return dataclasses.replace(finding, severity=NOTE).extended("Give --policy to check that.")


def _clips_of(training: BaseHistory | LoggedRun) -> list[BaseHistory]:
    if isinstance(training, BaseHistory):
        clips = [training] if training.steps else []
    else:
        usual = [each for each in training.clips if each.files.why != INCIDENT] or training.clips
        chosen = [usual[at] for at in spread(np.arange(len(usual)), _MAX_CLIPS)[::-1]]
        clips = list(registry.readable(chosen))
    if not clips:
        raise errors.Error("The training has no rows yet, so nothing can be held against it.")
    return clips


def _by_severity(alarms: list[Finding]) -> Iterator[Finding]:
    """Faults come first, so one that matters less than a warning is only a warning."""
    severity = FAULT
    for each in alarms:
        severity = each.severity if severity == FAULT else WARNING
        yield dataclasses.replace(each, severity=severity)


def _bad_numbers(deployment: BaseHistory, has_cause: bool) -> list[Finding]:
    """Returns the findings of a NaN. After a mismatch they are only notes, as its symptoms."""
    if not (deployment.read("health") & state.BAD_NUMBER).any():
        return []
    found = [each for each in Examination(deployment, None).findings() if each.kind == "not_finite"]
    return [dataclasses.replace(each, severity=NOTE) for each in found] if has_cause else found

"""Holds every built-in finding that these tests plant to the rule that a click can show it."""

import functools

import numpy as np
import pytest

from batchstudio.analysis.checks import command, evidence, examination, gait, registry
from batchstudio.history import search
from batchstudio.history.runs import fine_curves
from batchstudio.overlays import registry as overlays

# These are about how the rows were kept or examined, and not about what is in them.
WITHOUT_EVIDENCE = "not_examined", "check_failed", "resume", "missing_rank", "incident"
# A test's own check may pose as a built-in one.
WITHOUT_EVIDENCE += ("mine",)


@pytest.fixture(autouse=True)
def every_finding_can_be_shown(monkeypatch):
    applied = examination.applied

    def checked(check, source, *others):
        found = applied(check, source, *others)
        for finding in found:
            if check.is_built_in and finding.kind not in WITHOUT_EVIDENCE:
                assert finding.overlay in (None, *overlays.names())
                (is_in_rows if check.of == "history" else is_in_run)(finding, source)
        return found

    monkeypatch.setattr(examination, "applied", checked)
    # The tests of these two modules call their checks directly.
    for check in registry.registered("history"):
        for module in (command, gait):
            if check.function.__module__ == module.__name__:
                direct = functools.partial(examination.of_history, check, env=None)
                monkeypatch.setattr(module, check.name, direct)


def is_in_run(finding, run):
    curves = *run.reader.read().curve_names, fine_curves.FAILED
    has_rows = finding.env is not None and finding.step is not None and finding.channel
    # A setting may be wrong before any episode has ended.
    assert finding.channel in curves or has_rows or finding.topic == "time_out", finding


def is_in_rows(finding, history):
    assert finding.channel or finding.exhibits, finding
    if finding.channel:
        search.measure_of(history.store, finding.channel, finding.component)
    for exhibit in finding.exhibits:
        if isinstance(exhibit, evidence.Lines):
            steps, arrays = exhibit.steps, list(exhibit.values.values())
            assert finding.env in (None, exhibit.env) and steps[-1] in history.steps, finding
            assert finding.step is None or steps[0] <= finding.step <= steps[-1], finding
            assert {each.shape for each in arrays} == {(len(steps),)}, finding
        else:
            envs = np.concatenate([each.envs for each in exhibit.groups])
            arrays = [each.values for each in exhibit.groups]
            assert all(each.envs.shape == each.values.shape for each in exhibit.groups), finding
            assert set(envs) <= set(history.env_ids), finding
            assert finding.env in (None, *exhibit.groups[0].envs), finding
        assert np.isfinite(arrays[0]).any(), finding

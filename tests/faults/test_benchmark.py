"""The quick part of the benchmark of faults, and that its scoring counts mistakes."""

import argparse

import pytest

import batchstudio as bs
from tests.faults import scoring, writing
from tests.faults.cases import NotPlantedError, Site, measured
from tests.faults.tune import in_own_loop

FAULT = {"name": "a", "kinds": ["reset"], "naming": "veloc|qvel"}
HEALTHY = {"name": "b", "kinds": [], "naming": ""}


def finding(kind, severity="warning", text="The velocity outlives the reset."):
    return bs.Finding(kind=kind, severity=severity, text=text)


@pytest.mark.slow
def test_the_quick_part_names_its_faults_and_is_silent_on_its_healthy_runs(tmp_path):
    options = {"only": [""], "quick": True, "menagerie": None, "policies": None}
    assert writing.write_halves(argparse.Namespace(half=["tune"], cache=tmp_path, **options))
    cases = [case for case in scoring.listed(tmp_path / "tune") if case["is_quick"]]
    verdicts = [scoring.score(case, tmp_path / "tune") for case in cases]
    totals = scoring.Totals.of(verdicts)
    assert totals.faults >= 20 and totals.healthy >= 6
    assert totals.passes, [each for each in verdicts if not each.is_right]


@pytest.mark.parametrize(
    "name", ["healthy_own_untrained", "velocity_not_reset_blatant", "thighs_in_the_chassis_mild"]
)
def test_a_live_ring_gets_the_same_verdict(tmp_path, monkeypatch, name):
    (case,), findings = (each for each in in_own_loop.CASES if each.name == name), []
    monkeypatch.setattr(Site, "keep_ring", lambda _, history: findings.extend(history.explain()))
    case.write(Site(tmp_path / name))
    verdict = scoring.judge(vars(case), findings)
    assert verdict.is_right, verdict


@pytest.mark.parametrize(
    ("case", "findings", "is_right"),
    [
        (FAULT, [finding("gait"), finding("gait"), finding("reset")], True),
        (FAULT, [finding("gait")] * 3 + [finding("reset")], False),
        (FAULT, [finding("reset", "note")], False),
        (FAULT, [finding("reset", text="It starts in the ground."), finding("gait")], False),
        (FAULT, [], False),
        (HEALTHY, [finding("termination", "note")], True),
        (HEALTHY, [finding("termination", "note")] * 3 + [finding("gait")], False),
    ],
)
def test_a_fault_needs_its_kind_and_name_in_the_first_three(case, findings, is_right):
    assert scoring.judge(case, findings).is_right == is_right


def test_the_benchmark_fails_below_nine_in_ten_or_with_one_false_alarm():
    assert scoring.Totals(9, 10, 0, 5).passes
    assert not scoring.Totals(8, 9, 0, 5).passes and not scoring.Totals(10, 10, 1, 5).passes


def test_a_case_whose_fault_is_not_there_is_refused():
    with pytest.raises(NotPlantedError, match=r"slip: 0\.01"):
        measured("slip", 0.01, above=0.15)

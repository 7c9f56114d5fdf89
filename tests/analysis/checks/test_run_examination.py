"""One finding for one fault, and on a run, since when it has been there."""

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.analysis.checks import registry
from tests.support import logged

pytestmark = pytest.mark.usefixtures("own_checks")

STEPS, EVERY = 4000, 100


def log(folder, gain=0.0):
    table = logged.rows(STEPS)
    table["reward"] += np.linspace(0, gain, STEPS, dtype=np.float32)[:, None]
    with bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=folder, log_every=EVERY) as probe:
        probe.tag(settings={"agent": {"num_steps_per_env": 10}})
        for step in range(STEPS):
            probe.tag(train_step=step // 10)
            probe.record({name: each[step] for name, each in table.items()})
    return bs.Run(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return log(tmp_path_factory.mktemp("run"))


def state(run, steps, severity="warning", **options):
    """Returns what is said of a state that holds in some steps, and the clips that were read."""
    seen = []

    @bs.check(clips="some", **options)
    def mine(history):
        seen.append(history.steps)
        if history.steps[-1] in steps:
            yield bs.Finding("mine", severity, "Look.", step=-1)

    (found,) = (each for each in run.explain() if each.kind == "mine")
    return found, seen


@pytest.mark.parametrize("first", [150, 1234, 2950, 3850])
def test_the_start_of_a_state_is_found_without_reading_every_clip(run, first):
    found, seen = state(run, range(first, STEPS))
    start = next(clip.history.steps[0] for clip in run.clips if clip.step >= first)
    assert f"since iteration {start // 10:,}." in found.text and found.severity == "warning"
    assert (found.step, found.values["since_step"]) == (run.clips[-1].step, start)
    assert len(set(seen)) == len(seen) <= 12 < len(run.clips)


def test_a_state_of_the_whole_run_has_been_so_since_the_start(run):
    assert "since the start" in state(run, range(STEPS))[0].text


@pytest.mark.parametrize(("severity", "expected"), [("warning", "note"), ("fault", "fault")])
def test_what_has_gone_is_a_note_unless_it_was_surely_wrong(run, severity, expected):
    found, _ = state(run, range(2500), severity)
    assert found.severity == expected and "not in the newest clips" in found.text


def test_one_clip_without_it_does_not_end_a_state(run):
    assert state(run, range(run.clips[-1].step))[0].severity == "warning"


def test_what_a_policy_may_outgrow_is_a_note_only_while_it_improves(run, tmp_path):
    sources = run, log(tmp_path, gain=3.0)
    found = [state(each, range(STEPS), may_be_outgrown=True)[0].severity for each in sources]
    assert found == ["warning", "note"]


def test_a_healthy_run_is_told_in_three_lines_and_what_was_examined(run, capsys):
    assert cli.main(["explain", str(run.path), "--strict"]) == 0
    printed = capsys.readouterr()
    assert [line[:10].strip() for line in printed.out.splitlines() if line[:1].isalpha()][:3] == [
        "trend",
        "endings",
        "paid for",
    ]
    assert (
        f"No fault or warning in {len(run.clips)} clips and {len(run.curves)} curves" in printed.out
    )
    assert f"the run has kept only {len(run.clips)} clips" in printed.err
    assert "None was examined" not in printed.err


def test_an_env_that_a_clip_has_only_by_chance_is_examined(tmp_path):
    run = logged.log(tmp_path, logged.rows(50, envs=64))
    env = max(set(run.clips[0].sample) - set(run.clips[0].files.envs))
    assert run.explain(env)[-1].values == {"clips": 1}


@pytest.mark.parametrize(("last", "count"), [(2500, 0), (STEPS, 1)])
def test_a_built_in_note_has_no_date_and_is_dropped_once_it_has_gone(run, last, count):
    def mine(history):
        return [bs.Finding("mine", "note", "Look.")] * (history.steps[-1] < last)

    mine.__module__ = f"{registry.__package__}.mine"
    bs.check(clips="some")(mine)
    texts = [each.text for each in run.explain() if each.kind == "mine"]
    assert texts == [f"Look. The numbers are from the clip of step {run.clips[-1].step:,}."] * count


def explained(*findings):
    bs.check(lambda history: [bs.Finding(text="Look.", **each) for each in findings])
    return bs.from_arrays(logged.MODEL, qpos=np.zeros((2, 1, 1))).explain()


def test_a_cause_takes_the_place_and_the_severity_of_its_symptoms():
    cause, other = explained(
        {"kind": "load", "severity": "fault", "topic": "high/knee"},
        {"kind": "load", "severity": "warning", "topic": "higher"},
        {"kind": "middle", "severity": "warning", "explains": "load/high"},
        {"kind": "root", "severity": "warning", "explains": ["middle"]},
    )
    assert (cause.key, cause.severity, other.key) == ("root", "fault", "load/higher")
    assert cause.text.endswith('found: "Load" and "Middle".')


def test_a_note_explains_nothing_and_of_two_that_explain_each_other_the_first_stays():
    found = explained(
        {"kind": "a", "severity": "warning", "explains": ["b"]},
        {"kind": "b", "severity": "warning", "explains": ["a"]},
        {"kind": "c", "severity": "note", "explains": ["a"]},
    )
    assert [each.kind for each in found] == ["a", "c"]


def test_a_nan_is_listed_after_its_cause():
    found = explained(
        {"kind": "not_finite", "severity": "fault"},
        {"kind": "root", "severity": "warning", "explains": ["not_finite"]},
    )
    assert [(each.kind, each.severity) for each in found] == [
        ("root", "fault"),
        ("not_finite", "fault"),
    ]


@pytest.mark.parametrize(("is_skilled", "severity"), [(True, "warning"), (False, "note")])
def test_a_short_run_is_young_only_if_it_began_untrained(tmp_path, is_skilled, severity):
    table, shape = logged.rows(200), (200, logged.ENVS, 1)
    noise = np.random.default_rng(0).normal(size=shape)
    table["action"] = noise + 5 * is_skilled * np.sin(np.arange(200) / 5)[:, None, None]
    with bs.Probe(logged.MODEL, dt=logged.DT, log=tmp_path) as probe:
        probe.tag(train_step=0)
        logged.record(probe, table)
    assert state(bs.Run(tmp_path), range(200), may_be_outgrown=True)[0].severity == severity

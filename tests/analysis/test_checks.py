"""A user's own checks: in Python, from a file, on a run, and when they go wrong."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.analysis.test_explain import MODEL, healthy
from tests.support import logged
from tests.support.findings import of_run, place
from tests.support.running import ROOT

pytestmark = pytest.mark.usefixtures("own_checks")

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "checks.md").read_text(), re.S)[1]
# The logged ball is at step / 1024, so it passes 0.5 within the dip's clip.
OF_RUN = [
    ("not_finite", 9, 700),
    ("dip", 5, 500),
    ("too_far", 0, 513),
    ("no_progress", None, None),
    ("not_examined", None, None),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return logged.eventful(tmp_path_factory.mktemp("run"))


@pytest.fixture
def example(tmp_path):
    (path := tmp_path / "my_checks.py").write_text(EXAMPLE)
    return str(path)


@pytest.fixture
def history():
    """Has one built-in fault, in env 7 at step 9."""
    arrays = {name: each[:12, :10] for name, each in healthy().items()}
    arrays["obs"][9, 7, 3] = np.nan
    return bs.from_arrays(MODEL, **arrays)


def finding(severity="warning", **others):
    return bs.Finding(**{"kind": "mine", "severity": severity, "text": "Look."} | others)


def places(printed):
    return [(each["kind"], each["env"], each["step"]) for each in json.loads(printed)]


def test_the_docs_example_finds_the_env_and_step_in_a_recording(example, tmp_path, capsys):
    arrays, path = healthy(), str(tmp_path / "a.zip")
    arrays["qpos"][20:, 2, 0] = 0.75
    bs.from_arrays(MODEL, **arrays).save(path, envs=range(2, 12), steps=range(10, 40))
    assert cli.main(["explain", path, "--strict"]) == 0
    assert cli.main(["explain", path, "--checks", example]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "No fault or warning in 10 envs and 30 steps.",
        "1. too_far: env 2, step 20 (warning)",
        "   Env 2 is 0.75 m from the middle at step 20.",
    ]
    assert cli.main(["explain", path, "--checks", example, "--json", "--strict"]) == 1
    (found,) = json.loads(capsys.readouterr().out)
    assert found["values"] == {"distance": 0.75}
    assert [found[k] for k in ("title", "channel", "overlay")] == ["Off the rail", "qpos", "trail"]
    assert cli.main(["explain", path, "--checks", example, "--strict", "--env", "3"]) == 0


def test_on_a_run_what_recurs_is_given_once_where_it_began(run, example, capsys):
    assert cli.main(["explain", str(run.path), "--checks", example, "--json"]) == 0
    assert places(capsys.readouterr().out) == OF_RUN
    far = [clip.step for clip in run.clips if clip.step > 512]
    since = (
        f"{len(far)} of {len(run.clips)} clips, from the clip of step {far[0]} to that of step 799"
    )
    assert since in run.explain()[2].text
    of_one = [(each.kind, each.env) for each in run.explain(env=9)]
    assert of_one[:3] == [("not_finite", 9), ("too_far", 9), ("no_progress", None)]


@pytest.mark.parametrize(
    ("clips", "steps"), [("incidents", [700]), ("newest", [799]), ("none", [])]
)
def test_a_check_chooses_its_clips(run, clips, steps):
    seen = []

    @bs.check(clips=clips)
    def counting(history):
        seen.append(history.steps[-1])

    assert ("counting" in run.explain()[-1].text) == (clips != "incidents") and seen == steps


def test_the_built_in_checks_look_at_a_runs_clips(tmp_path):
    table = logged.rows(300)
    table["action"] = np.ones((300, logged.ENVS, 1), np.float32)
    table["action"][120::2] = -1
    (chatter,) = of_run(logged.log(tmp_path, table, log_every=100))
    assert chatter.kind == "chatter" and "since step 149" in chatter.text


def test_an_incident_with_no_fault_is_a_finding(tmp_path):
    table = logged.rows(100)
    table["reward"][60, 4] = -5
    found = of_run(logged.log(tmp_path, table, when="reward < -1"))
    assert [place(each) for each in found] == [("incident", 4, 60, "incident", None)]


def test_faults_come_first_and_what_was_left_out_last(history):
    @bs.check
    def mixed(history):
        yield finding("note", kind="not_examined")
        yield from (finding(each, kind=each) for each in ("note", "warning", "fault"))

    bs.check(order=1)(lambda history: finding(kind="cause"))
    kinds = [each.kind for each in history.explain()]
    assert kinds == ["not_finite", "fault", "cause", "warning", "note", "not_examined"]


def test_a_fault_with_a_lower_order_comes_first_whatever_its_check_takes(history, run):
    bs.check(order=1)(lambda history: finding("fault", kind="cause"))
    bs.check(of="run", order=0, title="Run")(lambda run: finding("fault", kind="root"))
    assert [each.kind for each in history.explain()] == ["cause", "not_finite"]
    assert [each.kind for each in run.explain()[:3]] == ["root", "cause", "not_finite"]


def test_each_finding_of_a_clip_names_it(run):
    bs.check(clips="newest")(lambda history: [finding(text="One"), finding(text="Two?")])
    assert [each.text for each in run.explain() if each.kind == "mine"] == [
        "One. This is from the clip of step 799, at step 7,990 of training.",
        "Two? This is from the clip of step 799, at step 7,990 of training.",
    ]


def test_a_negative_step_of_a_runs_check_counts_from_the_newest(run):
    bs.check(of="run")(lambda run: (finding(step=step) for step in (-1, -800, -801)))
    *placed, failed, _ = run.explain()[2:]
    assert [each.step for each in placed] == [799, 0] and "Step -801" in failed.text


def test_a_run_without_rows_says_that_nothing_was_examined(tmp_path):
    bs.Probe(logged.MODEL, log=tmp_path).close()
    (note,) = bs.Run(tmp_path).explain()
    assert note.text == "The run has no rows yet, so nothing was examined."


def test_a_check_gets_a_public_history_and_may_ask_for_the_env(history):
    @bs.check
    def asked(history, env):
        assert (
            type(history)
            is type(history.snapshot())
            is type(history.frame(0).history)
            is bs.History
        )
        return [finding(env=3, step=-1, values={"env": env}), finding(env=np.int32(4)), finding()]

    own, of_all = history.explain(env=3)
    assert (own.env, own.step, own.values, of_all.env) == (3, 11, {"env": 3}, None)
    assert [each.env for each in history.explain()] == [7, 3, 4, None]


def test_a_check_that_is_defined_again_replaces_itself(history):
    for text in ("old", "new"):

        @bs.check
        def cell(history, text=text):
            yield finding(text=text)

    assert [each.text for each in history.explain()[1:]] == ["new"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda history: 1 / 0, "ZeroDivisionError"),
        (lambda history: sys.exit(3), "SystemExit"),
        (lambda history: history.read("qpso"), "Unknown channel 'qpso'. Did you mean 'qpos'"),
        (lambda history: "too far", "It gave a str"),
        (lambda history: finding("error"), "Unknown severity 'error'"),
        (lambda history: finding(text=None), "text must be text"),
        (lambda history: finding(env=np.arange(2)), "env must be one whole number"),
        (lambda history: finding(values={"a": {}}), "value 'a' must be a number"),
        (lambda history: finding(env=10), "Env 10 is not in this history"),
        (lambda history: finding(step=12), "Step 12 is not in this history"),
    ],
)
def test_a_check_that_fails_is_named_and_hides_nothing(history, mistake, message):
    @bs.check
    def broken(history):
        yield finding(kind="before")
        yield mistake(history)

    bs.check(lambda history: finding(kind="after"))
    found = history.explain()
    assert [each.kind for each in found] == ["not_finite", "before", "check_failed", "after"]
    assert f"The check broken failed at {__file__}:" in found[2].text and message in found[2].text


def test_a_check_that_never_ends_is_stopped(history):
    bs.check(lambda history: iter(finding, None))
    found = history.explain()
    assert len(found) == 1002 and "stopped after 1,000" in found[-1].text


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "does not exist"),
        ("def broken(:", "SyntaxError"),
        ("\nimport not_installed", "mine.py:2: ModuleNotFoundError"),
        ("raise SystemExit", "calls sys.exit"),
        ("def forgotten(history): ...", "has no check"),
        ("import batchstudio as bs; bs.check('run')", "Give options by name"),
        ("import batchstudio as bs; bs.check(of='clip')", "Choose from: history, run"),
    ],
)
@pytest.mark.parametrize(
    "words", ["explain a.zip {}", "run --log log {} -- touch ran", "replay a {}"]
)
def test_a_wrong_file_gets_one_message_first(code, message, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if code is not None:
        (tmp_path / "mine.py").write_text(code)
    assert cli.main(words.format("--checks mine.py").split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "mine.py" in line and message in line
    assert not {"log", "ran"} & set(os.listdir())


def test_what_a_check_prints_stays_out_of_the_json(run, capsys):
    bs.check(of="run")(lambda run: print(run))
    assert cli.main(["explain", str(run.path), "--json"]) == 0
    printed = capsys.readouterr()
    assert len(places(printed.out)) == 3 and "<Run in" in printed.err


@pytest.mark.slow
def test_run_prints_the_findings_and_keeps_the_status_in_the_light_install(example, tmp_path):
    program = ROOT / ".venv" / "probe-3.3" / "bin" / "batchstudio"
    train = "from tests.support import logged; logged.eventful(sys.argv[1]); sys.exit(3)"
    python = [program.with_name("python"), "-c", f"import sys; {train}", tmp_path / "log"]
    words = [program, "run", "--log", tmp_path / "log", "--checks", example, "--", *python]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "")
    assert re.findall(r"^\d\. (\w+)", done.stderr, re.M) == [kind for kind, *_ in OF_RUN[:-1]]


@pytest.mark.parametrize(("envs", "stuck"), [(8, 3), (40, np.s_[3:])])
def test_what_the_envs_of_a_runs_clips_do_is_a_note(tmp_path, envs, stuck):
    qpos = healthy()["qpos"][:, :envs]
    qpos[:, stuck, MODEL.joint("elbow").qposadr[0]] = MODEL.joint("elbow").range[1]
    reward = np.where(np.arange(envs) == 3, 0.9, 1.0)
    with bs.Probe(MODEL, "picked", dt=0.1, log=tmp_path, log_every=len(qpos)) as probe:
        for row in qpos:
            probe.record({"qpos": row}, reward=reward)
    found = of_run(bs.Run(tmp_path))
    assert [each.env for each in found if each.kind == "joint_limit"] == [3]
    assert {each.severity for each in found} == {"note"}
    assert cli.main(["explain", str(tmp_path), "--strict"]) == 0

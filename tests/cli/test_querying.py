"""`read`, `rank` and `cross-check`, the values in `info`, and `--json` in every command."""

import json
import os
import shlex
import subprocess

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.base import long_jobs
from batchstudio.cli import arguments
from tests.support import logged
from tests.support.doc_checker import BLOCK
from tests.support.running import ROOT

ARM = mujoco.MjModel.from_xml_string("""<mujoco><worldbody><body>
<joint name="shoulder" axis="0 1 0"/><geom size=".1" pos=".3 0 0"/>
<body pos=".6 0 0"><joint name="elbow" axis="0 1 0"/><geom size=".1" pos=".3 0 0"/></body>
</body></worldbody></mujoco>""")
ENVS, STEPS = 14, 50


def swing(probe):
    """Records falling arms, and returns their channels. Env 3 is displaced in step 30."""
    datas = [mujoco.MjData(ARM) for _ in range(ENVS)]
    rows = []
    for step in range(STEPS):
        for env, data in enumerate(datas):
            data.qpos[0] += 0.1 * env * (step == 0) + 0.5 * ((env, step) == (3, 30))
            mujoco.mj_step(ARM, data)
        row = {name: np.array([getattr(d, name) for d in datas]) for name in ("qpos", "qvel")}
        rows.append(row | {"reward": np.cos(row["qpos"][:, 0])})
        probe.record(rows[-1])
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    path = tmp_path_factory.mktemp("arms") / "arms.zip"
    with bs.Probe(ARM, "arms", history=1.0) as probe:
        rows = swing(probe)
        probe.history().save(path)
        yield path, rows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return logged.eventful(tmp_path_factory.mktemp("run")).path


@pytest.fixture
def ask(capsys, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))

    def ask(*words, status=0):
        capsys.readouterr()
        assert cli.main(list(map(str, words))) == status
        out, err = capsys.readouterr()
        assert not (status and out)
        return err if status else json.loads(out) if "--json" in words else out

    return ask


@pytest.mark.parametrize("is_live", [False, True])
def test_read_and_rank_give_the_rows_of_a_recording_and_a_trainer(arms, ask, is_live):
    path, rows = arms
    source = "arms" if is_live else path
    np.testing.assert_allclose(ask("read", source, "qpos", "--json")["values"], rows["qpos"])
    found = ask(
        "read", source, "qvel", "--envs=5,2", "--steps=10:20:5", "--component=elbow", "--json"
    )
    assert (found["steps"], found["envs"], found["components"]) == ([10, 15], [5, 2], ["elbow"])
    np.testing.assert_allclose(found["values"], rows["qvel"][10:20:5, [5, 2], 1])
    found = ask("read", source, "xpos", "--envs=4", "--steps=9", "--json")
    x = np.ravel(found["values"])[6]
    assert x == pytest.approx(0.6 * np.cos(rows["qpos"][9, 4, 0]))
    hits = ask("rank", source, "reward", "--reduce=mean", "-k", 3, "--json")["hits"]
    assert [hit["env"] for hit in hits] == rows["reward"].mean(axis=0).argsort()[:3].tolist()
    hit = ask("rank", source, "qvel", "--component=elbow", "--order=highest", "--json")["hits"][0]
    assert hit["value"] == pytest.approx(rows["qvel"][..., 1].max())


def test_text_is_bounded_and_says_what_it_leaves_out(arms, ask):
    path, rows = arms
    *table, note = ask("read", path, "reward").splitlines()
    assert note == "These are 12 of 14 envs (--envs), 20 of 50 steps (--steps)."
    shown = np.loadtxt(table[1:])
    np.testing.assert_allclose(shown[:, 1:], rows["reward"][30:, :12], rtol=1e-3)
    heading, *table = ask("read", path, "qpos", "--envs=0:2", "--steps=:").splitlines()
    assert heading.split() == ["step", "env", "shoulder", "elbow"] and len(table) == 2 * STEPS


def test_cross_check_finds_the_step_in_which_an_env_left_the_physics(arms, ask):
    path, _ = arms
    calm = ask("cross-check", path, "--env=2", "--json")
    assert (calm["parted"], calm["steps"]) == (None, list(range(STEPS))) and max(calm["gap"]) < 1e-6
    assert "step 30" in ask("cross-check", "arms", "--env=3", "--step=20")


def test_a_run_gives_its_curve_or_the_clip_that_has_a_step_and_an_env(run, ask):
    curve = ask("read", run, "reward", "--json")
    assert (curve["steps"], curve["train_steps"][-1]) == ([199, 399, 599, 799], 7990)
    hit = ask("rank", run, "reward", "--step=510", "--json")["hits"][0]
    assert hit["env"] == 5 and 500 <= hit["step"] < 530
    found = ask("read", run, "reward", "--envs=9", "--steps=700", "--json")
    assert (found["values"], found["clip"]["why"]) == ([[None]], "incident")
    assert "\n510 " in ask("read", run, "reward", "--step=510")
    assert ask("rank", run, "reward", "--json")["clip"]["why"] == "periodic"


def test_an_env_that_a_clip_has_only_by_chance_can_be_read(ask, tmp_path):
    table = logged.rows(50, envs=64)
    (clip,) = logged.log(tmp_path / "only", table).clips
    env = max(set(clip.sample) - set(clip.files.envs))
    found = ask("read", tmp_path / "only", "reward", "--envs", env, "--json")
    np.testing.assert_allclose(np.ravel(found["values"]), table["reward"][:, env])
    assert f"such as {tmp_path / 'only'}." in ask("read", tmp_path, "reward", status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("read ARMS rewrd", "Did you mean 'reward'"),
        ("read ARMS", "required: CHANNEL"),
        ("read ARMS qpos --component knee", "Choose from: shoulder, elbow"),
        ("read ARMS qpos --envs 14", "has envs 0 to 13"),
        ("read ARMS qpos --envs 3:3", "chooses no env"),
        ("read ARMS qpos --steps 40:99999999999", "has steps 0 to 49"),
        ("read ARMS qpos --steps 60:", "There are steps 0 to 49"),
        ("read ARMS qpos --envs 0:99999 --json", "Choose fewer"),
        ("read ARMS qpos --step 3", "give --steps"),
        ("read RUN reward --envs 40", "No clip of this run has env 40"),
        ("read RUN reward --step 5000", "has steps 0 to 799"),
        ("read RUN episodes/lenght", "Did you mean 'episodes/length'"),
        ("rank ARMS reward --reduce median", "Choose from: min"),
        ("cross-check ARMS --step 49", "Start from an earlier step"),
    ],
)
def test_a_mistake_gets_one_message(arms, run, ask, words, message):
    words = words.replace("ARMS", str(arms[0])).replace("RUN", str(run))
    assert message in ask(*words.split(), status=2)


def test_info_gives_values(arms, run, ask):
    path, rows = arms
    reward = rows["reward"]
    wanted = {"mean": reward.mean(), "min": reward.min(), "max": reward.max(), "not_finite": 0}
    for source in (path, "arms"):
        assert ask("info", source, "--json")["values"]["reward"] == pytest.approx(wanted)
    incident = next(run.glob("clips/*incident*"))
    assert "1 not finite" in ask("info", incident)
    found = ask("info", run, "--json")
    assert found["values"]["metrics/reward/alive"] == {"first": 0.5, "latest": 0.5}
    lines = [line.split() for line in ask("info", run).splitlines()]
    assert lines[0][0] == "trend" and ["metrics/reward/alive", "0.5", "0.5"] in lines


def test_every_command_without_a_window_has_json():
    for name, command in cli._COMMANDS.items():
        command.add_options(parser := arguments.Parser(name, {name: ""}))
        assert ("--json" in parser.format_help()) != (name in ("view", "replay", "attach")), name


def test_save_says_what_it_wrote(run, ask, tmp_path):
    found = ask("save", run, "--out", tmp_path / "a.zip", "--json")
    last = found["first_step"] + found["num_steps"] - 1
    assert (found["path"], found["env_ids"], last) == (str(tmp_path / "a.zip"), [9], 700)


def test_a_progress_bar_is_drawn_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(long_jobs, "_SECONDS", 0)
    for is_terminal in (False, True):
        monkeypatch.setattr("sys.stderr.isatty", lambda is_terminal=is_terminal: is_terminal)
        with long_jobs.counting("Counting", 2) as advance:
            advance(1)
        assert ("Counting" in capsys.readouterr().err) == is_terminal


@pytest.mark.slow
def test_what_python_c_and_other_processes_print_stays_out_of_the_json():
    script = """
import ctypes, os, sys
from batchstudio import cli
from batchstudio.cli import doctor
def noisy():
    print("python"), sys.__stdout__.write("buffered"), os.system("echo shell")
    ctypes.CDLL(None).puts(b"native")
    return []
doctor._trainers = noisy
cli.main(["doctor", "--json"])
"""
    python = ROOT / ".venv" / "probe-3.3" / "bin" / "python"
    done = subprocess.run([python, "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)[0]["what"] == "install"
    assert all(word in done.stderr for word in ("python", "buffered", "shell", "native"))


def test_the_page_for_scripts_leads_to_the_cause_that_it_names(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = dict(BLOCK.findall((ROOT / "docs" / "scripts.md").read_text()))
    exec(blocks["python"], {})
    lines = [shlex.split(line, comments=True)[1:] for line in blocks["sh"].splitlines()]
    found, compared, _, read, ranked, checked = (ask(*words, "--json") for words in lines)
    assert [found[0][key] for key in ("channel", "env", "step")] == ["reward", 7, 64]
    assert compared["settings"] == {"stiffness": [40, 19.5]}
    assert np.sign(np.ravel(read["values"])[-2:]).tolist() == [1, -1] and read["steps"][-1] == 64
    assert [hit["env"] for hit in ranked["hits"] if hit["value"] < 0] == [7]
    assert checked["verdict"].startswith("C MuJoCo does the same")

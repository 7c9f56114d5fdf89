"""`explain --against` on the tutorial's chapter, and on changes to its script."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.deployment.pair import matched
from tests.support.running import ROOT
from tests.support.tutorial import Chapter, call

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "examples" / "deploy_trot.py"
MENDED = Chapter(3).edit
TARGETS = "data.ctrl[actuators] = DEFAULT_POSE + ACTION_SCALE * actions[0]"
LOADED, GYRO = "turned = 0.0\n", "data.qvel[3:6], COMMAND"


@pytest.fixture(scope="module")
def chapter(tmp_path_factory):
    made = Chapter(3, tmp_path_factory.mktemp("tutorial"))
    status, printed = made.run(made.commands[0])
    assert status == 0, printed
    return made


@pytest.fixture(scope="module")
def folder(chapter):
    return chapter.folder


def record(folder, *changes):
    """Records the script with some replacements. Returns the file, and what the script printed."""
    text = SCRIPT.read_text().replace("__file__", repr(str(SCRIPT)))
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "script.py").write_text(text)
    command = [sys.executable, "-m", "batchstudio", "run", "--record", "deploy.zip", "--force"]
    printed = subprocess.check_output([*command, "--", sys.executable, "script.py"], cwd=folder)
    return folder / "deploy.zip", printed.decode()


def alarms(history, folder):
    found = history.explain(against=bs.open(folder / "training.zip"))
    return [each for each in found if each.severity != "note"]


def test_the_chapter_goes_as_it_is_written(chapter, capsys, monkeypatch):
    monkeypatch.chdir(chapter.folder)
    _, deploy, explain, info, deploy_again, explain_again = chapter.commands
    turned, finding, turned_again = chapter.printed
    # Another test may have recorded under that name.
    (chapter.folder / "deploy.zip").unlink(missing_ok=True)
    assert turned in chapter.run(deploy)[1]
    assert call([*explain, "--strict"]) == 1
    assert capsys.readouterr().out == finding
    assert call([*explain, "--json"]) == 0
    values = json.loads(capsys.readouterr().out)[0]["values"]
    assert (values["training"], values["deployment"]) == ("roll_fl", "roll_fr")
    assert call(info) == 0
    legs = dict.fromkeys(re.findall(r"knee_(\w\w)", capsys.readouterr().out))
    assert ", ".join(f"`{leg}`" for leg in legs) + "." in chapter.text
    chapter.mend()
    assert turned_again in chapter.run(deploy_again)[1]
    assert call([*explain_again, "--strict"]) == 0
    assert "The command in obs[6:9] was not checked" in capsys.readouterr().err


def test_the_window_opens_on_the_swapped_joint_beside_the_right_one(folder, show, monkeypatch):
    path, opened = record(folder)[0], []
    monkeypatch.setattr("batchstudio.viewer.hosts.launch.run", lambda own, _: opened.append(own))
    against = ["--against", str(folder / "training.zip"), "--viewer", "web"]
    assert call(["batchstudio", "replay", str(path), *against]) == 0
    window, history = show(opened[0]), bs.open(path)
    panels = window._window._parts.panels
    window.until(lambda: panels["batchstudio.plots"].exhibits)
    finding = panels["batchstudio.findings"].chosen
    assert finding == alarms(history, folder)[0] and "roll_fl's position" in finding.text
    curves = panels["batchstudio.plots"].exhibits[0].curves
    gaps = np.abs(curves.series[0].values - curves.series[1].values)
    window.until(lambda: window.report.step == curves.steps[gaps.argmax()])
    model, qpos = history.frame(0).model, history.read("qpos", steps=curves.steps)[:, 0]
    for line, joint in zip(curves.series, ("roll_fr", "roll_fl"), strict=True):
        angles = qpos[:, model.joint(joint).qposadr[0]]
        np.testing.assert_allclose(line.values, angles, atol=1e-4)
    with pytest.raises(bs.Error, match="rows that stay as they are"):
        bs.view(bs.Simulation("cartpole", num_envs=2), findings=[finding])


REVERSE = """
joint = model.joint("hip_fl")
joint.axis, joint.range = -joint.axis, -joint.range[::-1]
model.actuator("hip_fl").ctrlrange = joint.range
data.joint("hip_fl").qpos *= -1
signs = np.where(np.array(JOINTS) == "hip_fl", -1, 1)
"""
MADE_UP_FOR = [
    ("data.qpos[positions]", "signs * data.qpos[positions]"),
    (TARGETS, "data.ctrl[actuators] = signs * (DEFAULT_POSE + ACTION_SCALE * actions[0])"),
]
TURNED = "np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]]) @ data.qvel[3:6], COMMAND"
SELDOM = "(gyro := gyro if round(data.time / 0.02) % 2 else data.qvel[3:6].copy()), COMMAND"
NOISY = "data.qvel[3:6] + rng.normal(0, 2, 3), COMMAND"
SLEWED = (
    "data.ctrl[actuators] += np.clip("
    "DEFAULT_POSE + ACTION_SCALE * actions[0] - data.ctrl[actuators], -0.05, 0.05)"
)
OWN_LAW = """for _ in range(DECIMATION):
        error = DEFAULT_POSE + ACTION_SCALE * actions[0] - data.qpos[positions]
        data.ctrl[actuators] = 5 * error - 0.1 * data.qvel[6:]
        mujoco.mj_step(model, data)"""


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([(LOADED, LOADED + REVERSE), *MADE_UP_FOR], None),
        ([(LOADED, LOADED + REVERSE)], "turns hip_fl the other way"),
        ([(LOADED, LOADED + REVERSE), MADE_UP_FOR[1]], "sign of hip_fl's position"),
        ([(GYRO, TURNED)], "rotated by 36.9 degrees"),
        ([(GYRO, "data.qvel[[4, 3, 5]] * [-1, 1, 1], COMMAND")], "has it as -y, x, z"),
        ([(GYRO, SELDOM)], "only once in 2 calls"),
        ([(LOADED, LOADED + "rng = np.random.default_rng(0)\n"), (GYRO, NOISY)], "more noise"),
        ([(GYRO, "data.qvel[3:6] ** 3 * 9, COMMAND")], "no known mistake"),
        ([(TARGETS, SLEWED)], "clips their change at 0.05"),
        ([("actions[0]", "np.tanh(actions[0])")], "tanh"),
        ([("[np.sin(angle), np.cos(angle)]", "[np.cos(angle), np.sin(angle)]")], "other phases"),
        (
            [(f"{TARGETS}\n    mujoco.mj_step(model, data, DECIMATION)", OWN_LAW)],
            "position actuator",
        ),
    ],
)
def test_a_mistake_is_one_finding_and_what_is_made_up_for_is_none(folder, changes, words):
    history = bs.open(record(folder, MENDED, *changes)[0])
    found = [each.text for each in alarms(history, folder)]
    assert [words in each for each in found] == [True] if words else not found, found


PREPARED = LOADED, LOADED + "rng, gyro = np.random.default_rng(0), 0\n"
FILTERED = GYRO, "(gyro := 0.6 * gyro + 0.4 * data.qvel[3:6]), COMMAND"
CLIPPED = GYRO, "data.qvel[3:6].clip(-0.3, 0.3), COMMAND"
TILT = "[np.arctan2(to_world[7], to_world[8]), -np.arcsin(to_world[6]), 0]"
ADDED = "data.ctrl[actuators] = {} + 0.01 * actions[0]"


def as_training(folder, change):
    return bs.open(record(folder, MENDED, change, PREPARED)[0].replace(folder / "other.zip"))


@pytest.mark.parametrize(
    ("trained", "deployed", "words"),
    [
        (FILTERED, (GYRO, GYRO), "training has a low-pass filter that keeps 0.6"),
        (CLIPPED, (GYRO, GYRO), "Training clips"),
        (
            (TARGETS, ADDED.format("data.ctrl[actuators]")),
            (TARGETS, ADDED.format("data.qpos[positions]")),
            "added to the joint's position. In training they are relative: added to the last",
        ),
    ],
)
def test_what_training_has_too_is_no_mismatch_and_its_lack_is_one(folder, trained, deployed, words):
    training = as_training(folder, trained)
    other = bs.open(record(folder, MENDED, deployed)[0])
    for history, expected in ((training, []), (other, [True])):
        found = history.snapshot(steps=range(40)).explain(against=training)
        assert [words in f.text for f in found if f.severity != "note"] == expected, found


def test_a_small_tilt_that_training_takes_for_gravity_is_no_mismatch(folder):
    noisy = GYRO, f"{TILT} + rng.normal(0, 0.005, 3) * [1, 1, 0], COMMAND"
    training = as_training(folder, noisy)
    found = bs.open(record(folder, MENDED, (GYRO, f"{TILT}, COMMAND"))[0]).explain(against=training)
    assert all(each.severity == "note" for each in found), found


def test_swapped_legs_do_not_hide_a_wrong_scale(folder):
    found = alarms(bs.open(record(folder, ("actions[0]", "2 * actions[0]"))[0]), folder)
    assert {each.key for each in found} == {"mismatch/joints", "mismatch/scale/action"}


def test_of_two_mistakes_the_greater_comes_first(folder):
    for gyro, scale, first in ((57.3, 1.1, "degrees"), (1.1, 3, "action scale")):
        changes = (GYRO, f"{gyro} * {GYRO}"), ("actions[0]", f"{scale} * actions[0]")
        found = alarms(bs.open(record(folder, MENDED, *changes)[0]), folder)
        assert len(found) == 2 and first in found[0].text, found


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_log_with_the_policys_numbers_is_checked_as_a_script_is(folder, is_mended):
    history = bs.open(record(folder, *[MENDED] * is_mended)[0])
    rows = {name: history.read(name)[:, 0] for name in ("qpos", "qvel", "obs", "action", "ctrl")}
    joints = [history.frame(0).model.joint(index).name for index in range(1, 13)]
    columns = {
        "{}_pos": (joints, rows["qpos"][:-1, 7:]),
        "{}_target": (joints, rows["ctrl"][1:]),
        "gyro_{}": ("xyz", rows["qvel"][:-1, 3:6]),
        "obs_{}": (range(23), rows["obs"][:-1]),
        "action_{}": (range(12), rows["action"][1:]),
    }
    header = ["time", *(form.format(n) for form, (names, _) in columns.items() for n in names)]
    # The logger writes two rows for each call, with four decimals.
    table = np.repeat(np.hstack([values for _, values in columns.values()]), 2, axis=0)
    table = np.c_[0.01 * np.arange(len(table)), table]
    np.savetxt(folder / "lab.csv", table, "%.4f", ",", header=",".join(header), comments="")
    log = bs.open(folder / "lab.csv", model=folder / "training.zip")
    found = alarms(log, folder)
    assert ["legs are swapped" in each.text for each in found] == [True] * (not is_mended), found
    notes = " ".join(each.text for each in log.explain(against=bs.open(folder / "training.zip")))
    assert "what it takes to check the base's linear velocity" in notes


def test_too_few_rows_are_said_to_be_and_a_policy_needs_its_training(folder):
    history = bs.open(record(folder)[0])
    short = history.snapshot(steps=range(4))
    found = short.explain(against=bs.open(folder / "training.zip"))
    assert all(each.severity == "note" for each in found)
    assert any("that takes 8 rows" in each.text for each in found)
    with pytest.raises(bs.Error, match="against its training"):
        history.explain(policy=folder / "trot.onnx")


@pytest.mark.parametrize("task", ["cartpole", "arm", "quadruped"])
def test_a_training_has_no_mismatch_with_itself(task):
    sim = bs.Simulation(task, backend="mujoco", policy="random", num_envs=12)
    sim.step(100)
    found = sim.history.explain(against=sim)
    assert found and all(each.severity == "note" for each in found), found


@pytest.mark.parametrize(
    "others", [["go1_fl_hip", "go1_fr_hip"], ["FL_hip", "FR_hip"], ["a/FL_hip_joint", "a/FR-hip"]]
)
def test_joints_are_matched_across_prefixes_and_cases(others):
    trained = {1: "robot/FR_hip_joint", 2: "robot/FL_hip_joint", 3: "robot/tail"}
    assert matched(trained, dict(enumerate(others))) == {1: 1, 2: 0}

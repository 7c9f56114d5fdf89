"""The tutorial's first two chapters, with the commands, the output and the edits of its page.

The third is in `analysis/deployment/test_against.py`, whose other tests share its training.
"""

import re
import runpy

import mujoco
import numpy as np
import pytest
from mujoco import mjx

import batchstudio as bs
from batchstudio.viewer.hosts import launch
from tests.support.running import ROOT
from tests.support.tutorial import Chapter, call, without_numbers

pytestmark = pytest.mark.slow

CAUSE = "ipos y of torso"


@pytest.fixture
def begin(show, tmp_path_factory, monkeypatch):
    """Begins a chapter in a new folder. It comes after `show`, which goes to another."""

    def begin_(number):
        monkeypatch.chdir(folder := tmp_path_factory.mktemp("tutorial"))
        return Chapter(number, folder)

    return begin_


@pytest.fixture
def open_window(show, monkeypatch):
    """Runs a command that opens a window, and returns that window with no renderer."""
    factories = []
    monkeypatch.setattr(launch, "run", lambda factory, _: factories.append(factory))

    def open_(words):
        assert call(words) == 0
        return show(factories.pop())

    return open_


def test_explain_names_the_lopsided_robots_and_the_edit_ends_their_falls(begin, capsys):
    chapter = begin(1)
    record, explain, _, record_again, explain_again = chapter.commands
    assert (call(record), call(explain)) == (0, 0)
    printed = capsys.readouterr().out
    assert without_numbers(chapter.printed[0]) in without_numbers(printed)
    assert re.search(r"In \d+ envs .* others\.", chapter.printed[0])[0] in printed

    history = bs.open(explain[-1])
    shifts = np.array([history.frame(env).model.body("torso").ipos[1] for env in history.env_ids])
    np.testing.assert_array_equal(history.read("done").any(axis=0), shifts > 0)

    # A process loads each file only once, so the edit is made in another copy.
    begin(1).mend()
    assert (call(record_again), call(explain_again)) == (0, 0)
    assert "(note)" not in capsys.readouterr().out
    assert not bs.open(explain_again[-1]).read("done").any()


# The history has 250 steps, so after the late pause its first falls are cut off.
@pytest.mark.parametrize(("seed", "pause"), [(0, 50), (1, 320)])
def test_the_window_leads_from_the_findings_to_the_fix_after_any_pause(
    begin, open_window, seed, pause
):
    chapter = begin(1)
    window = open_window([*chapter.commands[2], f"--seed={seed}"])
    window.controls.set_speed(np.inf)
    window.until(lambda: window.report.step >= pause)
    window.controls.toggle_pause()
    window.until(lambda: window.report.paused)
    window.frame(5)
    history = window.controls.history

    findings = window.open_panel("findings")
    window.until(lambda: findings.examined.steps.endswith(f" {history.steps[-1]}"))
    ended, cause = (each for each in findings.examined.findings if not each.is_left_out)
    assert cause.topic == CAUSE
    assert f"**{ended.title}**" in chapter.text and f"**{cause.title}**" in chapter.text
    findings.click(ended)
    env, fall = ended.env, ended.step
    window.until(lambda: (window.controls.selected, window.report.step) == (env, fall))
    start = window.open_panel("debug").form.step_before_end()
    assert fall - start >= 20
    assert_tips_to_its_left(history, env, range(start, fall + 1))

    assert copies_that_fail(window, start, others_values=False) >= 56
    debug = window.open_panel("debug")
    debug.cross_check()
    window.until(lambda: debug.checked)
    assert debug.checked.verdict.startswith("C MuJoCo does the same.")
    assert copies_that_fail(window, start, others_values=True) == 0
    debug = window.open_panel("debug")
    assert debug.form.settings.use_others_values and debug.checked.steps[0] == start
    assert "ghost" not in window.controls.overlays.names


def assert_tips_to_its_left(history, env, steps):
    """Also checks that no geom sinks into the floor, not even one that has no contacts."""
    model = history.frame(env, steps[0]).model
    data = mujoco.MjData(model)
    (floor,), robot = np.flatnonzero(model.geom_bodyid == 0), np.flatnonzero(model.geom_bodyid)
    for data.qpos in history.read("qpos", steps=steps)[:, env]:
        mujoco.mj_kinematics(model, data)
        gaps = [mujoco.mj_geomDistance(model, data, floor, geom, 1, None) for geom in robot]
        assert min(gaps) > -0.025
    assert data.body("torso").xmat[7] < -0.8


def copies_that_fail(window, start, *, others_values):
    """Presses Branch, waits for its pause, and goes back."""
    place = window.controls.selected, start
    debug = window.open_panel("debug")
    window.until(lambda: debug.causes.in_model)
    assert [cause.name for cause in debug.causes.query.result.causes] == [CAUSE]
    debug.form.settings.use_others_values = others_values
    debug.form.submit(debug.causes.in_model, start)
    window.until(lambda: window.controls and window.report.can_go_back and window.report.step)
    window.until(lambda: window.report.paused)
    branch = window.controls.history
    failed = len(branch.failures())
    assert branch.num_envs == 64 and len(branch.steps) > 70
    if not failed:
        assert branch.read("qpos")[-1, :, 2].min() > 0.25
    window.pause_at(5)
    assert (window.report.cells[0].shapes["geom"] >= 0).any()
    window.controls.go_back()
    window.agree()
    window.until(lambda: window.controls and not window.report.can_go_back)
    window.until(lambda: (window.controls.selected, window.report.step) == place)
    return failed


def test_the_nan_is_traced_to_its_observation_and_the_edit_removes_it(
    begin, open_window, monkeypatch, capsys
):
    chapter = begin(2)
    train, explain, replay = chapter.commands
    status, printed = chapter.run(train)
    assert status and "AssertionError" in printed and "reward nan" in printed
    assert call(explain) == 0
    printed = capsys.readouterr().out
    # Training differs between machines, and with it the sentences that come in between.
    for sentence in without_numbers(chapter.printed[0]).split(". "):
        assert sentence in without_numbers(printed)

    window = open_window(replay)
    findings = window.open_panel("findings")
    window.until(lambda: findings.chosen)
    first = findings.chosen
    assert (first.kind, first.channel, first.component) == ("not_finite", "obs", "missing_speed")
    window.until(lambda: window.report.step == first.step)
    row = window.controls.history.frame(first.env, first.step).data

    # A second training would take a minute. The row that went bad shows what the edit does.
    monkeypatch.setattr("brax.training.agents.ppo.train.train", lambda *_, **__: None)
    for file, is_finite in ((ROOT / train[-1], False), (chapter.mend(), True)):
        task = runpy.run_path(str(file))["SwingUp"]()
        data = mjx.make_data(task.mj_model).replace(qpos=row.qpos, qvel=row.qvel)
        assert np.isfinite(task._observe(data)).all() == is_finite

"""A run in the window: from a recording, from a folder of incidents, and beside its trainer."""

import shutil
import threading
from unittest import mock

import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.api.source_factory import SourceFactory
from batchstudio.history.runs import fine_curves
from batchstudio.history.runs.fine_curves import FineCurves
from batchstudio.history.runs.run_folder import Point
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.link.trainer_controls import Mode
from batchstudio.viewer.panels import run_chart
from batchstudio.viewer.ui.widgets import Widgets
from tests.support import logged, walker


def wait_for_clip(window, step):
    window.until(lambda: window.controls and window.report.clip and window.report.clip.step == step)
    window.frame(5)


def press_with_shift(window, key):
    window.input.KeyShift = True
    window.key(key)
    window.input.KeyShift = False


def test_a_run_opens_on_its_incident_and_keys_go_from_clip_to_clip(show, tmp_path):
    run = logged.eventful(tmp_path)
    first, *_, before_incident, _, last = clips = run.clips
    (dip,) = (clip for clip in clips if clip.why == "dip")
    window = show(run)
    window.until(lambda: window.controls.run.index.clips and window.report.step == 700)
    assert window.controls.selected_env == 9
    press_with_shift(window, imgui.Key.RightArrow)
    wait_for_clip(window, 799)
    assert window.controls.selected_env == last.worst_env and not window.report.paused
    window.controls.go_to_clip(-1)
    press_with_shift(window, imgui.Key.LeftArrow)
    wait_for_clip(window, before_incident.step)
    window.controls.run.show_finding(bs.Finding("dip", "warning", "It dipped.", step=500))
    wait_for_clip(window, dip.step)
    assert window.controls.selected_env == 5 and window.report.paused
    assert 500 <= window.report.step < 530
    assert window.viewer.data.qpos[0] == window.report.step / 1024

    first.files.paths[0].unlink()
    window.controls.run.open(first.files)
    window.until(lambda: "was deleted" in window.notice)
    assert window.report.clip.step == dip.step


def test_a_folder_of_incidents_opens_as_a_run(show, tmp_path):
    table = logged.rows(60)
    table["reward"][20, 7] = table["reward"][50, 2] = np.nan
    with bs.Probe(logged.MODEL, history=0.2, dt=logged.DT, incidents=tmp_path) as probe:
        logged.record(probe, table)
    window = show(bs.Run(tmp_path))
    window.until(lambda: len(window.controls.run.index.clips) == 2)
    assert window.controls.selected_env == 7
    window.frame(5)
    # It has no curves to make room for.
    assert window.controls.run.lanes.bottom - window.controls.run.lanes.top < 50
    window.controls.go_to_clip(1)
    wait_for_clip(window, 50)
    assert window.controls.selected_env == 2


def test_the_camera_goes_to_the_robot_of_each_incident(show, tmp_path):
    model = walker.model()
    with bs.Probe(model, history=0.4, dt=0.02, incidents=tmp_path) as probe:
        for step in range(60):
            qpos, reward = np.tile(model.qpos0, (2, 1)), np.ones(2)
            qpos[:, 0] = 0, 5
            reward[[step == 20, step == 50]] = np.nan
            probe.record({"qpos": qpos}, reward=reward)
    window = show(bs.Run(tmp_path))
    window.until(lambda: len(window.controls.run.index.clips) == 2)
    for step, by in ((50, 1), (20, -1)):
        window.controls.go_to_clip(by)
        wait_for_clip(window, step)
        window.until(lambda step=step: window.report.step == step)
        window.frame(90)
        middle = window.pixel_of(0, window.report.cells[0].ground_point)
        assert window._window._screen().off_centre(middle) < 0.85


def test_attach_shows_the_run_so_far_and_comes_back_to_the_trainer(show, tmp_path):
    stop = threading.Event()
    with bs.Probe(logged.MODEL, "logging", 1.0, logged.DT, log=tmp_path, log_every=100) as probe:
        logged.record(probe, logged.rows(250))

        def train():
            while not stop.wait(0.05):
                logged.record(probe, logged.rows(1))

        (trainer := threading.Thread(target=train)).start()
        try:
            window = show(bs.open("logging"))
            window.until(lambda: len(window.controls.run.index.clips) >= 2)
            window.controls.select(4)
            window.pause_at(held := window.report.steps[20])
            window.controls.run.open(window.controls.run.index.nearest_clip(120))
            wait_for_clip(window, 99)
            assert window.controls.trainer is None
            window.controls.go_back()
            window.until(lambda: window.controls and window.controls.trainer)
            window.frame(10)
            assert (window.controls.selected_env, window.report.step) == (4, held)
            assert window.report.paused
            window.controls.follow_trainer(Mode.LIVE)
            window.agree()
            seen = window.report.steps[-1]
            window.until(lambda: window.report.steps[-1] > seen)
            assert window.controls.run.neighbour(1) is None
        finally:
            stop.set()
            trainer.join()


def point_at(window, x, y, click=False):
    """Puts the mouse on the strip, since ImGui itself cannot be fed. Returns the tip there."""
    area, tips = Widgets.area, [""]

    def hovered(ui, key, *others):
        found = area(ui, key, *others)
        there = found._replace(mouse=(x, y), hovered=True, pressed=click, clicked=click)
        return there if key == "run" else found

    with mock.patch.multiple(Widgets, area=hovered, popup=lambda _, text: tips.append(text)):
        window.frame()
    window.frame(2)
    return " ".join(tips[-1].split())


def click_curve(window, step):
    lanes = window.controls.run.lanes
    point_at(window, lanes.x_of(step), lanes.top + 5, click=True)


def test_a_click_on_a_sag_opens_its_rows_on_its_worst_env(show, tmp_path):
    table = logged.rows(4400)
    # The first is too shallow for a dip, and the ring has long moved on when its interval ends.
    sags = {range(300, 324): (0.15, 11), range(2500, 2516): (1.0, 8), range(3300, 3340): (0.6, 2)}
    for steps, (depth, env) in sags.items():
        table["reward"][steps] -= depth + 0.4 * (np.arange(logged.ENVS) == env)
    window = show(logged.log(tmp_path, table, history=5.0))
    window.until(lambda: window.controls.run.index.clips)
    for steps, (_, env) in [*sags.items(), *list(sags.items())[-1:]]:
        window.pause_at(window.report.steps[0])
        window.controls.select(0)
        click_curve(window, steps[len(steps) // 2])
        window.until(lambda s=steps: window.controls and window.report.step in s)
        window.until(lambda e=env: window.controls.selected_env == e)
        assert window.report.paused


def long_run(sag):
    """Returns the index of a million steps, with a clip in each interval and a resume's gap."""
    rng = np.random.default_rng(0)
    ends = [end for end in range(1999, 10**6, 2000) if not 200_000 < end < 220_000]
    steps = np.concatenate([np.arange(end - 1999, end, 8) for end in ends])
    batch = 1 + 0.01 * rng.normal(size=len(steps)) - 0.5 * (steps == sag)
    fine = FineCurves(steps, steps, {fine_curves.BATCH: batch, fine_curves.TAIL: batch - 0.2})
    points = [Point(end, 2000, {}, {"reward": [0.8, 1.0, 1.2]}, {}, {}) for end in ends]
    foci = {sag if 0 <= end - sag < 2000 else end - 900 for end in ends}
    clips = [ClipFiles(f + 99, "periodic", {}, (), [0], f, None, 250, -0.7) for f in sorted(foci)]
    return RunIndex(points, clips, fine=fine)


def test_a_sag_of_eight_steps_shows_in_a_million_and_can_be_hit():
    index = long_run(sag := 654_320)
    curves = run_chart.curves_of(index, "reward")
    steps, (batch, tail) = np.array(curves.steps), (each.values for each in curves.series)
    assert (np.nanmin(batch), np.nanmin(tail)) == pytest.approx((0.5, 0.3), abs=0.03)
    assert abs(steps[np.nanargmin(batch)] - sag) <= curves.steps.step / 2
    assert np.count_nonzero(batch < 0.9) == 1
    in_gap = (steps > 201_000) & (steps < 219_000)
    assert np.isnan(batch[in_gap]).all() and np.isnan(curves.bands[in_gap]).all()
    assert run_chart.deepest_sag(index, "reward", sag + 4000, 5000).focus == sag
    assert run_chart.deepest_sag(index, "reward", sag + 9000, 5000).focus != sag


def test_the_mark_of_a_resume_says_what_it_is(show, tmp_path):
    for _ in range(2):
        run = logged.log(tmp_path, logged.rows(150), log_every=100)
    window = show(run)
    window.until(lambda: window.controls.run.index.marks)
    window.frame(2)
    (mark,), lanes = window.controls.run.index.marks, window.controls.run.lanes
    assert point_at(window, lanes.x_of(mark.step), lanes.bottom + 5) == mark.text


def trained(folder, per_step, dips=()):
    """Returns a run of 800 steps, in each of which the trainer counts `per_step`."""
    table = logged.rows(800, dips=dips)
    with bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=folder, log_every=200) as probe:
        for step in range(800):
            probe.tag(train_step=per_step * step)
            probe.log_learner(entropy=2.0, value_loss=0.5, action_std=float(per_step))
            probe.record({name: each[step] for name, each in table.items()})
    return bs.Run(folder)


def test_curves_come_and_go_and_a_findings_mark_opens_its_clip(show, tmp_path):
    window = show(trained(tmp_path, 10, [range(300, 330)]))
    strip = window.controls.run
    window.until(lambda: strip.findings)
    strip.open(strip.index.clips[-1])
    wait_for_clip(window, 799)
    first, *others = strip.names
    assert first == "reward"
    assert others == ["episodes/length", "learner/action_std", "learner/value_loss"]
    lanes = strip.lanes
    assert point_at(window, 0, lanes.top + 5, click=True) == "Remove reward"
    strip.add("learner/entropy")
    assert strip.names == [*others, "learner/entropy"]

    (dip,) = (each for each in strip.findings if each.kind == "dip")
    x = lanes.left + (lanes.x_of(799) - lanes.left) * 300 / 799
    assert point_at(window, x, lanes.top - 5, click=True) == f"Dip (warning) {dip.text}"
    window.until(lambda: window.controls and 300 <= window.report.step < 330)
    window.until(lambda: window.controls.selected_env == 5)
    assert strip.finding == dip and strip.names == [dip.channel, *others, "learner/entropy"]
    lanes = strip.lanes
    window.frame(3)
    assert strip.lanes is lanes


def test_two_runs_are_aligned_in_their_trainers_steps(show, tmp_path):
    slow, fast = trained(tmp_path / "a" / "log", 10), trained(tmp_path / "b" / "log", 20)
    window = show(SourceFactory(slow, fast))
    strip = window.controls.run
    window.until(lambda: strip.names)
    window.frame(2)
    assert strip.run.names == ["a/log", "b/log"]
    x = strip.lanes.x_of(600)
    assert strip.lanes.step_at(x, run=1) == pytest.approx(300, abs=1)
    tip = point_at(window, x, strip.lanes.top + 5)
    assert "step 6,000 of training" in tip and "action_std: 10 / 20" in tip
    assert "action_std: none / 20" in point_at(
        window, x + 2 * (x - strip.lanes.left) / 3, strip.lanes.top + 5
    )
    with pytest.raises(bs.Error, match="Give two runs"):
        SourceFactory(slow, fast.clips[0].history)


def test_a_saved_clip_of_a_dip_opens_on_its_worst_env_and_explains_itself(show, tmp_path):
    run = logged.log(tmp_path / "run", logged.rows(600, dips=[range(300, 330)]), log_every=200)
    (clip,) = (each for each in run.clips if each.why == "dip")
    (told,) = (each for each in run.explain() if each.kind == "dip")
    clip.history.save(tmp_path / "first.zip")
    shutil.rmtree(run.path)
    bs.open(tmp_path / "first.zip").save(tmp_path / "second.zip", envs=[1, 5, 7])
    history = bs.open(tmp_path / "second.zip")
    (dip,) = (each for each in history.explain() if each.kind == "dip")
    assert (dip.env, dip.severity) == (5, "warning") and 300 <= dip.step < 330
    assert told.text.partition(" Look at")[0] in dip.text and "Look at" not in dip.text
    window = show(history)
    window.until(lambda: window.controls.selected_env == 5)
    assert window.report.paused and window.report.step == dip.step
    assert window.report.clip.why == "dip"

"""A run in the window: from a recording, from a folder of incidents, and beside its trainer."""

import threading
from unittest import mock

import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.history.runs import fine_curves
from batchstudio.history.runs.fine_curves import FineCurves
from batchstudio.history.runs.run_folder import Point
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.viewer.panels import run_chart
from batchstudio.viewer.ui.widgets import Widgets
from tests.support import logged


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
    assert (window.controls.selected_env, window.controls.run.name) == (9, "reward")
    press_with_shift(window, imgui.Key.RightArrow)
    wait_for_clip(window, 799)
    assert window.controls.selected_env == last.worst_env and not window.report.paused
    window.controls.go_to_clip(-1)
    press_with_shift(window, imgui.Key.LeftArrow)
    wait_for_clip(window, before_incident.step)
    window.controls.run.open_event(500)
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
    window.controls.go_to_clip(1)
    wait_for_clip(window, 50)
    assert window.controls.selected_env == 2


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
            window.controls.run.open(window.controls.run.index.nearest_clip(120))
            wait_for_clip(window, 99)
            assert window.controls.trainer is None
            window.controls.go_back()
            window.until(lambda: window.controls and window.controls.trainer)
            seen = window.report.steps[-1]
            window.until(lambda: window.report.steps[-1] > seen)
            assert window.controls.run.neighbour(1) is None
        finally:
            stop.set()
            trainer.join()


def click_curve(window, step):
    """Presses the mouse on the strip's chart at a step, since ImGui itself cannot be fed."""
    last = run_chart.curves_of(window.controls.run.index, "reward").steps[-1]
    area = Widgets.area

    def pressed(ui, key, *others):
        found = area(ui, key, *others)
        mouse = found.x + found.width * step / last, found.y + found.height / 2
        return found._replace(mouse=mouse, pressed=True, hovered=True) if key == "run" else found

    with mock.patch.object(Widgets, "area", pressed):
        window.frame(2)
    window.frame(2)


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
    (mark,), area, tips = window.controls.run.index.marks, Widgets.area, []

    def hovered(ui, key, *others):
        found = area(ui, key, *others)
        mouse = found.x + found.width * mark.step / 352, found.y
        return found._replace(mouse=mouse, hovered=True) if key == "clips" else found

    with mock.patch.multiple(Widgets, area=hovered, popup=lambda _, text: tips.append(text)):
        window.frame()
    assert [" ".join(tip.split()) for tip in tips] == [mark.text]

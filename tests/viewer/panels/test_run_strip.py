"""A run in the window: from a recording, from a folder of incidents, and beside its trainer."""

import threading

import numpy as np
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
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
    first, _, dip, third, _, last = run.clips
    window = show(run)
    window.until(lambda: window.controls.run.index.clips and window.report.step == 700)
    assert (window.controls.selected_env, window.controls.run.name) == (9, "reward")
    press_with_shift(window, imgui.Key.RightArrow)
    wait_for_clip(window, 799)
    assert window.controls.selected_env == last.worst_env and not window.report.paused
    for _ in range(2):
        window.controls.go_to_clip(-1)
    wait_for_clip(window, third.step)
    press_with_shift(window, imgui.Key.LeftArrow)
    wait_for_clip(window, dip.step)
    assert (window.controls.selected_env, window.report.step, window.report.paused) == (
        5,
        500,
        True,
    )
    assert window.viewer.data.qpos[0] == 500 / 1024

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

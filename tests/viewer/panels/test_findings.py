"""The Findings panel, and derived channels and groups in the other panels."""

import threading
import time

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.forward import MujocoPass
from batchstudio.link.trainer_controls import Mode
from batchstudio.viewer.panels import channel_picker, debug_panel
from batchstudio.viewer.ui.workspace import Picked, Ranking
from tests.analysis.test_explain import MODEL, healthy
from tests.support import logged
from tests.support.findings import place


def test_a_click_on_a_finding_goes_there_with_its_plot_and_overlay(show):
    arrays = healthy()
    arrays["ctrl"][50:90, 33], arrays["qpos"][10:, 4, 2] = 1.0, -0.048
    window = show(bs.from_arrays(MODEL, **arrays))
    panel, controls = window.open_panel("findings"), window.controls
    window.until(lambda: panel.examined.is_complete)
    plots = window._window._parts.panels["batchstudio.plots"]
    sunk = panel.examined.findings[-1].step
    expected = [(33, 50, "elbow", "joints", 1), (4, sunk, "penetration", "contacts", 0.048)]
    for finding, (env, step, name, overlay, value) in zip(
        panel.examined.findings, expected, strict=True
    ):
        panel.show(finding)
        window.until(lambda at=(env, step): (controls.selected, window.report.step) == at)
        window.until(lambda: plots.plots[0] in (plots.derived_query.result or {}))
        (series,) = plots.derived_query.result[plots.plots[0]].series
        assert (series.name, series.values[step]) == (name, pytest.approx(value))
        assert set(controls.overlays.names) == {"command", overlay}
    assert len(plots.plots) == 3


def test_a_users_finding_needs_no_place_and_a_wrong_plot_or_overlay_is_said(show, own_checks):
    @bs.check(overlay="trail")
    def mine(history):
        yield bs.Finding("a", "fault", "Of one env.", env=30, channel="qvel", component=-1)
        yield bs.Finding("b", "warning", "Of one step.", step=40, channel="qpso")
        yield bs.Finding("c", "note", "Of no place.", overlay="tail")

    window = show(bs.from_arrays(MODEL, **healthy()))
    panel, controls = window.open_panel("findings"), window.controls
    window.until(lambda: panel.examined.is_complete)
    plots, problems, firsts = window.open_panel("plots"), [], []
    for finding in panel.examined.findings:
        panel.show(finding)
        problems.append(panel.problem)
        window.frame(5)
        firsts.append((plots.plots[0].picker.channel, plots.plots[0].picker.component))
    window.until(lambda: (controls.selected, window.report.step) == (30, 40))
    assert firsts == [("qvel", 2), ("reward", None), ("reward", None)]
    assert "trail" in controls.overlays.names
    assert problems[0] == "" and "channel 'qpso'" in problems[1] and "overlay 'tail'" in problems[2]


def test_a_runs_findings_are_with_their_clip_or_else_listed_apart(show, tmp_path, own_checks):
    bs.check(of="run")(lambda run: bs.Finding("flat", "note", f"{len(run.clips)} clips."))
    run = logged.eventful(tmp_path)
    window = show(run)

    def listed():
        examined = window.open_panel("findings").examined
        return [[each.kind for each in found] for found in (examined.findings, examined.of_run)]

    window.until(lambda: listed() == [["not_finite"], ["dip", "flat"]])
    window.controls.run.open(run.clips[2].files)
    window.until(lambda: window.report.clip.dip and listed()[1] == ["flat"])
    window.until(lambda: listed()[0][:1] == ["dip"])


def test_an_incident_opens_on_its_first_finding(show, tmp_path):
    with bs.Probe(MODEL, "opened", incidents=tmp_path) as probe:
        for step in range(30):
            obs, reward = np.zeros((9, 4)), np.zeros(9)
            obs[5, 2] = reward[2] = np.nan if step == 20 else 0
            probe.record({"qpos": np.zeros((9, 3))}, obs=obs, reward=reward)
    window = show(bs.open(tmp_path / "opened-env5-step20.zarr"))
    panels = window._window._parts.panels
    window.until(lambda: window.controls.selected_env == 5 and window.report.step == 20)
    window.frame(5)
    picker = panels["batchstudio.plots"].plots[0].picker
    assert window.report.paused and (picker.channel, picker.component) == ("obs", 2)


def test_the_heat_map_takes_a_contact_force_and_can_be_stopped(show, monkeypatch):
    arrays, gate, quantities = healthy(), threading.Event(), MujocoPass.quantities
    arrays["qpos"][66, 4, 2] = -0.01
    monkeypatch.setattr(MujocoPass, "quantities", lambda *a: gate.wait(60) and quantities(*a))
    window = show(bs.from_arrays(MODEL, **arrays))
    heat_map = window.open_panel("batch").heat_map
    query = heat_map.query
    window.until(lambda: query.result)
    picker = channel_picker.ChannelPicker(window.controls.store, channel_picker.CONTACT)
    heat_map.choose(Ranking(picker.picked, "max", True, False))
    window.until(lambda: query.meter.what == "Computing contact(ball)" and query.seconds_busy > 1.1)
    # The first ranking may have been computed twice, since the health report comes a little later.
    before = query.result
    assert before.ranked[0].tolist()[:2] != (4, 66)
    query.stop()
    gate.set()
    window.until(lambda: not query.busy)
    window.frame(20)
    assert query.result is before and not query.busy and 0 < query.meter.fraction < 0.1
    query.run_again()
    window.until(lambda: query.result is not before)
    assert query.result.ranked[0].tolist()[:2] == (4, 66)


def test_the_worst_tenth_is_a_group_and_episodes_are_counted(show):
    arrays = healthy()
    command = np.random.default_rng(0).random((40, 3))
    arrays["command"] = np.broadcast_to(command, (100, 40, 3))
    arrays["reward"] = -arrays["command"][..., 1]
    arrays["done"][50, :3] = True
    window = show(bs.from_arrays(MODEL, **arrays, termination={"fell": arrays["done"]}))
    batch = window.open_panel("batch")
    batch.heat_map.choose(batch.heat_map.ranking._replace(failures_first=False))
    window.until(lambda: batch.episodes.result and len(window.controls.ranking))
    window.until(lambda: window.controls.ranking[0] == command[:, 1].argmax())
    assert batch.episodes.result[0].reasons == {"fell": 3}
    causes = window.open_panel("debug").causes
    causes.group = debug_panel.WORST
    window.until(lambda: causes.query.result and causes.query.result.causes)
    assert set(np.flatnonzero(causes.query.result.in_group)) == set(np.argsort(-command[:, 1])[:4])
    assert causes.query.result.causes[0][1:3] == ("command", (1,)) and not causes.in_model
    window.frame(2)


@pytest.fixture
def trainer():
    """A trainer whose env 30 has a bad reward at every tenth step, and whose envs sink by their index."""
    probe, stop, steps = bs.Probe(MODEL, "sinking", history=1.0), threading.Event(), [0]
    qpos = np.outer(np.arange(40), [0, 0, -0.0001])

    def train():
        while not stop.wait(0.002):
            steps[0] += 1
            is_bad = (np.arange(40) == 30) & (steps[0] % 10 == 0)
            probe.record({"qpos": qpos}, reward=np.where(is_bad, np.nan, 1.0))
        probe.close()

    (thread := threading.Thread(target=train)).start()
    while steps[0] < 60:
        time.sleep(0.01)
    yield steps
    stop.set()
    thread.join()


def test_on_a_trainer_the_viewer_computes_for_the_clip_while_training_goes_on(
    trainer, show, own_checks
):
    gained = []

    @bs.check
    def waits_for_some_training(history):
        first, deadline = trainer[0], time.monotonic() + 30
        while not gained and trainer[0] < first + 10 and time.monotonic() < deadline:
            time.sleep(0.01)
        gained.append(trainer[0] - first)

    window = show(bs.open("sinking"))
    window.controls.follow_trainer(Mode.HOLD)
    window.until(lambda: window.report.paused)
    panel = window.open_panel("findings")
    window.until(lambda: panel.examined.is_complete)
    assert place(panel.examined.findings[0])[:2] == ("not_finite", 30) and gained[0] >= 10

    heat_map = window.open_panel("batch").heat_map
    heat_map.choose(ranking := Ranking(Picked("penetration"), "min", False, False))
    # The first ranking, of the reward, may be of the clip's envs too.
    window.until(lambda: heat_map.query.result_key and heat_map.query.result_key[0] == ranking)
    window.until(lambda: len(heat_map.query.result.ranked) < 40)
    assert heat_map.query.result.values[30] == pytest.approx(0.003)
    window.controls.follow_trainer(Mode.PAUSE)
    window.agree()
    window.until(lambda: len(heat_map.query.result.ranked) == 40)
    np.testing.assert_allclose(heat_map.query.result.values, np.arange(40) / 1e4, atol=1e-9)

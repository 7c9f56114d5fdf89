"""What a click on a finding shows, and that nothing moves while a job runs."""

import dataclasses
import threading

import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.history.forward import MujocoPass
from batchstudio.history.model.models import Models
from batchstudio.viewer.ui.widgets import Widgets
from tests.analysis.checks.test_learner import then, trained
from tests.analysis.test_explain import ENVS, MODEL, healthy
from tests.support import logged, walkers


@pytest.fixture
def drawn(monkeypatch):
    """Notes the top of each area, and each heading and button, as they were last drawn."""
    seen = {}

    def noting(name):
        draw = getattr(Widgets, name)

        def noted(self, key, *others, **options):
            seen[key] = imgui.GetCursorScreenPos().y
            return draw(self, key, *others, **options)

        monkeypatch.setattr(Widgets, name, noted)

    for name in ("area", "heading", "button"):
        noting(name)
    return seen


def examined(window):
    panel = window.open_panel("findings")
    window.until(lambda: panel.examined.is_complete)
    return panel, window.open_panel("plots")


def test_a_cause_shows_each_envs_parameter_in_place_of_the_last_plot(show, drawn):
    arrays = healthy()
    mass = MODEL.body_mass * np.random.default_rng(1).uniform(1, 2, (ENVS, MODEL.nbody))
    failing = np.sort(np.argsort(-mass[:, 2])[:8])
    # The first fall has no row before it, and that of the heaviest has few.
    heaviest, second = np.argsort(-mass[:, 2])[:2]
    steps = np.select([failing == failing[0], failing == heaviest], [0, 3], 70)
    arrays["done"][steps, failing] = True
    arrays["ctrl"][50:90, 33] = 1.0
    history = bs.from_arrays(MODEL, **arrays)
    models = Models(lambda: MODEL, lambda: {"body_mass": mass}, np.arange(ENVS))
    history.store.origin = dataclasses.replace(history.store.origin, models=models)
    window = show(history)
    panel, plots = examined(window)
    stuck, ended, cause = panel.examined.findings
    assert (ended.env, ended.step) == (failing[steps == 70][0], 70)
    assert {"1 warning", "warning0", "Show 2 notes###notes"} <= drawn.keys()
    assert "note0" not in drawn

    own = list(plots.plots)
    panel.click(stuck)
    window.frame(5)
    assert plots.plots[0].picker.channel == "saturation" and len(plots.exhibits) == 1
    panel.click(cause)
    window.until(lambda: window.controls.selected_env == second)
    window.frame(5)
    (spread,) = plots.exhibits
    failed, others = (band.group for band in spread.bands)
    assert plots.plots == own and "joints" not in window.controls.overlays.names
    assert failed.envs.tolist() == failing.tolist() and len(others.envs) == ENVS - 8
    for group in (failed, others):
        np.testing.assert_allclose(group.values, mass[group.envs, 2], rtol=1e-6)
    assert spread.caption == f"Env {second}: {mass[second, 2]:.3g}"
    assert "note1" in drawn and drawn["exhibit0band1"] < drawn["Other plots"] < drawn["plot0chart"]


def test_a_command_is_shown_against_the_speed_and_is_scrolled_into_sight(show, drawn, monkeypatch):
    model, commands = walkers.puppet(), walkers.commands(16)
    window = show(walkers.history(model, walkers.walk(model, commands * [1, 1, 0]), commands))
    panel, plots = examined(window)
    for _ in range(6):
        plots.add("qpos", 0)
    window.frame(2)
    top = drawn["plotsprogress"]
    with monkeypatch.context() as patch:
        patch.setattr(plots, "_poll", lambda: imgui.SetScrollY(300.0) or {})
        window.frame(3)
    assert drawn["plotsprogress"] < top
    (finding,) = (each for each in panel.examined.findings if each.key == "command/ignores")
    panel.click(finding)
    window.frame(5)
    reached, commanded = plots.exhibits[0].curves.series
    np.testing.assert_allclose(reached.values[1:], 0, atol=0.02)
    np.testing.assert_allclose(commanded.values, commands[finding.env, 2], rtol=1e-6)
    assert drawn["plotsprogress"] == top


def test_nothing_moves_when_a_job_starts_or_ends(show, drawn, monkeypatch):
    arrays, gate, quantities = healthy(), threading.Event(), MujocoPass.quantities
    arrays["ctrl"][50:90, 33] = 1.0
    window = show(bs.from_arrays(MODEL, **arrays))
    panel, plots = examined(window)
    monkeypatch.setattr(MujocoPass, "quantities", lambda *a: gate.wait(60) and quantities(*a))
    plots.show_first("penetration", None)
    window.until(lambda: plots.derived_query.seconds_busy > 1.1)
    drawn.clear()
    panel.query.run_again()
    window.frame(1)
    during = dict(drawn)
    gate.set()
    window.until(lambda: plots.derived_query.result and not panel.query.busy)
    window.frame(2)
    assert {"plot1chart", "warning0"} <= during.keys()
    # The playback may end meanwhile, which changes the icon of its button.
    before, after = (
        {k.rpartition("###")[2]: y for k, y in each.items()} for each in (during, drawn)
    )
    assert after == before


def test_a_finding_of_the_run_puts_its_curve_on_the_strip(show, tmp_path):
    table = logged.rows(1440, falls=[range(300, 400)])
    window = show(trained(tmp_path, table, action_std=then(1, 10, 50)))
    for kind, curve in (("learner", "learner/action_std"), ("dip", "episodes/failed")):
        panel, _ = examined(window)
        found = *panel.examined.findings, *panel.examined.of_run
        finding = next(each for each in found if each.kind == kind)
        panel.click(finding)
        window.frame(3)
        assert curve in window.controls.run.names
    window.until(lambda: window.controls and window.report.clip.dip)
    _, plots = examined(window)
    assert plots.finding.kind == "dip" and plots.plots[0].picker.channel == "episode_step"

"""Other models and other code while the window stays open: scenes, dropped files, hot reload."""

import inspect
import itertools
import os
import time

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.api.source_factory import SourceFactory
from batchstudio.base.recipe import Recipe
from batchstudio.viewer import user_plugins
from tests.support.running import ROOT
from tests.support.tasks import ARM, SLIDER

PLUGIN = """
from mujoco.studio import messages, plugin

class Says(plugin.ViewerPlugin):
    @messages.handler
    def on_update(self, _: messages.UpdateEvent):
        self.word = {}
"""
MAIN = '<mujoco><option timestep="0.1" gravity="0 0 -1"/><include file="part.xml"/></mujoco>'
PART = """<mujoco><worldbody>
  <body><joint type="slide"/><geom size="0.1" mass="{}"/></body>{}
</worldbody></mujoco>"""
NOT_IN_MJX = (
    '<geom type="box" size="1 1 1"/><body><joint/><geom type="cylinder" size="1 1"/></body>'
)

_later = itertools.count(int(time.time()), 2)


def save(path, text):
    path.write_text(text)
    os.utime(path, (moment := next(_later), moment))


def errors_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


def test_a_saved_plugin_is_swapped_and_a_broken_one_is_not(show, counter, tmp_path, caplog):
    save(file := tmp_path / "says.py", PLUGIN.format("'old'"))
    with user_plugins.reloading("Says"):
        window = show(counter, [file])
        window.controls.seek(10**6)
        window.until(lambda: window.report.paused)
        counter.wait()
        counter.step(3)
        steps, before = counter.history.steps, counter.history.read("qpos")
        window.viewer.camera.azimuth, says = 12.0, window.find("Says")
        assert says.word == "old"
        save(file, PLUGIN.format("'new'"))
        window.until(lambda: says.word == "new")

        save(file, PLUGIN.format("(("))
        window.until(lambda: "says has a fault" in window.notice)
        says.word = None
        window.frame()
        assert says.word == "new"
        save(file, PLUGIN.format("1 / 0"))
        window.until(lambda: len(errors_in(caplog)) == 2)
        window.frame(5)
    assert ["SyntaxError" in text for text in errors_in(caplog)] == [True, False]
    assert window.viewer.camera.azimuth == 12
    assert counter.history.steps == steps and len(steps) >= 4
    assert counter.history.read("qpos").tolist() == before.tolist()


@pytest.mark.slow
def test_a_saved_include_rebuilds_the_batch_and_a_broken_one_does_not(show, tmp_path, caplog):
    save(main := tmp_path / "main.xml", MAIN)
    save(part := tmp_path / "part.xml", PART.format(1, ""))
    sim = bs.Simulation(main, num_envs=3, reset_noise=1.0, history=60)
    sim.step(5)
    with user_plugins.reloading("model"):
        window = show(sim)
        window.pause_at(2)
        window.viewer.camera.azimuth, before = 12.0, sim.history.read("qpos")[-1]
        save(part, PART.format(7, ""))
        window.until(lambda: window.controls and window.viewer.model.body_mass[1] == 7)
        window.frame(3)
        assert sim.history.frame(2).model.body_mass[1] == 7
        np.testing.assert_array_equal(sim.history.read("qpos"), [before])
        assert (window.viewer.camera.azimuth, window.report.paused) == (12, True)

        history = sim.history
        for count, broken in enumerate((PART.format("<", ""), PART.format(9, NOT_IN_MJX)), 1):
            save(part, broken)
            window.until(lambda count=count: len(errors_in(caplog)) == count)
            window.frame(3)
            assert "model has a fault" in window.notice
            assert window.viewer.model.body_mass.tolist() == [0, 7]
            window.step_on(1)
        assert sim.history is history
        assert history.steps == range(3)
        assert "mjx backend lacks" in errors_in(caplog)[1]

        save(part, PART.format(3, ""))
        window.until(lambda: sim.history.frame(0).model.body_mass[1] == 3)


@pytest.mark.slow
def test_a_reload_that_runs_out_of_memory_leaves_the_old_batch_running(
    show, tmp_path, caplog, monkeypatch
):
    def allocate(*_):
        raise RuntimeError("Failed to allocate 9 bytes on device 'cuda:0'")

    save(file := tmp_path / "slider.xml", SLIDER)
    sim = bs.Simulation(file, num_envs=4)
    window, history = show(sim), sim.history
    monkeypatch.setattr("batchstudio.steppers.batch.Batch._first_row", allocate)
    window.viewer.dropped = str(file)
    window.frame()
    window.agree()
    window.until(lambda: errors_in(caplog))
    assert "not enough free memory" in errors_in(caplog)[0]
    step = history.steps[-1]
    window.until(lambda: history.steps[-1] > step + 2)
    assert sim.history is history


@pytest.mark.parametrize("minimal", [False, True])
@pytest.mark.slow
def test_a_dropped_file_becomes_the_batch(show, tmp_path, minimal):
    save(first := tmp_path / "slider.xml", SLIDER)
    save(second := tmp_path / "arm é.xml", ARM)
    sim = bs.Simulation(first, num_envs=4, policy=lambda obs, rng: obs[:0])
    window = show(sim, minimal=minimal)
    window.viewer.dropped = str(second)
    window.frame()
    window.agree()
    window.until(lambda: window.controls and window.viewer.model.nq == 2 and window.report.step > 2)
    assert sim.history.read("qpos").shape[1:] == (4, 2)


@pytest.mark.slow
def test_the_examples_make_a_scene_drive_it_and_draw_on_it(show):
    files = [ROOT / "examples" / f"{name}_plugin.py" for name in ("scene", "controller", "crumbs")]
    window = show(SourceFactory(Recipe(num_envs=2)), files)
    window.until(lambda: window.controls and window.report.step > 150)
    data = window.viewer.data
    assert data.qpos == pytest.approx(0.5 * np.sin(2 * data.time - np.arange(3)), abs=0.25)
    assert window.report.cells[1].channels["qpos"].tolist() == [0, 0, 0]
    assert window.viewer.extra_geoms[0].rgba == pytest.approx([1, 0.2, 0.6, 1])

    links_event = inspect.getmodule(window.find("Chain")).LinksEvent
    for links in (5, 2):
        window.viewer.send_to_sim(links_event(links))
    window.until(lambda: window.controls and window.report.cells[1].channels["qpos"].shape == (2,))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.py", None, "absent.py does not exist"),
        ("syntax.py", "def (", "syntax.py: SyntaxError"),
        ("imports.py", "\nimport nowhere", "imports.py, line 2: ModuleNotFoundError"),
        ("hollow.py", "x = 1", "defines no ViewerPlugin or SimPlugin"),
        ("a.b.py", PLUGIN.format(1), "NAME.py"),
    ],
)
def test_a_bad_plugin_file_gets_one_message(tmp_path, capsys, name, text, message):
    from batchstudio import cli

    if text is not None:
        (tmp_path / name).write_text(text)
    assert cli.main(["--plugins", str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

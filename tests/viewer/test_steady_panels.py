"""Nothing moves when a job starts or ends, and what is cached follows its inputs."""

import threading

import mujoco
import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.viewer.panels import heat_map, timeline
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.painter import Painter
from batchstudio.viewer.ui.widgets import Widgets

SLIDER = """<mujoco><worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 .2">
<joint type="slide" axis="1 0 0"/><geom size=".1"/></body></worldbody></mujoco>"""


@pytest.fixture
def sliding():
    qpos = np.arange(5.0)[:, None, None] * np.arange(1, 13)[:, None]
    done = np.zeros((5, 12), bool)
    done[3, 2] = True
    model = mujoco.MjModel.from_xml_string(SLIDER)
    return bs.from_arrays(model, qpos=qpos, reward=qpos[..., 0], done=done)


def test_a_button_stays_in_place_while_a_job_runs_is_stopped_and_ends(show, sliding, monkeypatch):
    window, may_end, places = show(sliding), threading.Event(), []
    panel = window.open_panel("batch").heat_map
    window.until(lambda: panel.query.result is not None)
    compute, button = heat_map._compute, Widgets.button

    def slow(*arguments):
        panel.query.meter.what = "Computing something with a name that is too long for one line"
        assert may_end.wait(60)
        return compute(*arguments)

    def noting(ui, label, *arguments, **options):
        if label == "random":
            places.append(imgui.GetCursorScreenPos().y)
        return button(ui, label, *arguments, **options)

    monkeypatch.setattr(heat_map, "_compute", slow)
    monkeypatch.setattr(Widgets, "button", noting)
    monkeypatch.setattr(widgets, "_PROGRESS_DELAY_SECONDS", 0)
    window.frame(2)
    panel.choose(panel.ranking._replace(reduce="max"))
    window.until(lambda: panel.query.result_for(None) is None)
    window.frame(2)
    panel.query.stop()
    window.frame(2)
    may_end.set()
    panel.query.run_again()
    window.until(lambda: not panel.query.busy and panel.query.result_key[0] == panel.ranking)
    window.frame(2)
    assert len(set(places)) == 1


def tags(window):
    """Returns the pixel and the fill of each text that is drawn over the scene."""
    calls = [arguments for _, arguments in window._window._parts.viewport._tags._kept[1].calls]
    pairs = zip(calls[::2], calls[1::2], strict=True)
    return {text: ((at.x, at.y), box[2]) for box, (at, _, text) in pairs}


def test_the_labels_are_kept_until_the_row_the_selection_or_the_view_changes(show, sliding):
    window = show(sliding)
    window.pause_at(2)
    window.frame(5)
    memo = window._window._parts.viewport._tags
    kept, first = memo._kept, tags(window)
    window.frame(3)
    assert memo._kept is kept and list(first) == list("012345678")

    window.pause_at(3)
    assert "2: ended" in tags(window)
    window.controls.select(4)
    window.until(lambda: tags(window)["4"][1] == first["0"][1] != tags(window)["0"][1])
    window.key(imgui.Key.N7)
    window.until(lambda: "This model has no tendon." in tags(window))
    for change in (
        lambda: setattr(window.viewer.camera, "azimuth", 80),
        lambda: setattr(window.viewer.batch.layout, "spacing", 3.0),
        lambda: setattr(window.input._io, "DisplaySize", imgui.Vec2(1200, 760)),
    ):
        before = tags(window)["4"]
        change()
        window.frame(3)
        (x, y), pixel = (
            tags(window)["4"][0],
            window.pixel_of(4, window.report.cells[4].ground_point),
        )
        assert before != tags(window)["4"] and np.allclose((x, y), pixel, atol=8)
    window.controls.fill([10, 11])
    window.until(lambda: {"10", "11"} <= tags(window).keys() and "4" not in tags(window))


def test_the_grid_keeps_a_moving_robot_in_its_cell(show, sliding):
    window = show(sliding)
    for step in (1, 4):
        window.pause_at(step)
        grid, model = window.viewer.batch, window.viewer.model
        travelled = step * np.arange(1, 10)
        np.testing.assert_allclose(
            grid.offsets(model)[:, 0] + travelled, grid.cells(model)[:, 0], atol=1e-5
        )


def test_the_help_is_wrapped_again_for_another_width(show, sliding):
    window = show(sliding)
    panel, lines = window.open_panel("help"), []
    for width in (1280, 480):
        window.input._io.DisplaySize = imgui.Vec2(width, 800)
        window.frame(4)
        blocks = panel._blocks._kept[1]
        assert all(keys.count("\n") == texts.count("\n") for keys, texts in blocks)
        lines.append(sum(texts.count("\n") for _, texts in blocks))
    assert lines[1] > lines[0]


def test_the_step_is_shown_however_narrow_the_timeline_is(show, sliding, monkeypatch):
    window, painted = show(sliding), []
    window.pause_at(3)
    monkeypatch.setattr(Painter, "text", lambda _, corner, text, colour: painted.append(text))
    window.frame()
    assert "step 3" not in painted
    monkeypatch.setattr(timeline.Widgets, "room", 40.0)
    window.frame()
    assert "step 3" in painted

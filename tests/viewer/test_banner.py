"""What the window says of a branch and of a comparison, and the view through them."""

import mujoco
import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.api import branch_changes
from batchstudio.api.source_factory import SourceFactory
from batchstudio.viewer.panels.chart import COLOURS
from tests.support import scenes

BALL = """<mujoco><worldbody><geom type="plane" size="1 1 1"/><body name="ball" pos="0 0 .3">
<freejoint/><geom name="skin" size=".1" friction=".7" rgba="1 .5 0 1"/></body></worldbody></mujoco>"""


def balls(count, x=0.0):
    model = mujoco.MjModel.from_xml_string(BALL)
    qpos = np.tile(model.qpos0, (4, count, 1))
    qpos[..., 0] = x + 5 * np.arange(count)
    return bs.from_arrays(model, qpos=qpos, qvel=np.zeros((4, count, 6)))


def banner(window):
    return " ".join(window._window._parts.banner.lines)


def shows(window, positions):
    window.until(lambda: window.controls and list(window.report.cells) == positions)
    window.frame(3)


def is_in_view(window):
    return window._window._screen().off_centre(window.pixel_of(window.controls.selected)) < 0.9


@pytest.mark.filterwarnings("ignore:The branch replays")
@pytest.mark.slow
def test_a_branch_says_what_it_changed_and_a_close_up_lasts_through_it(show):
    history = balls(12)
    window = show(history)
    assert banner(window) == ""
    window.controls.fill([11, 3, 7], 7)
    window.key(imgui.Key.Z)
    shows(window, [7])
    window.viewer.camera.azimuth = 33
    friction = history.frame(0).model.geom_friction.copy()
    friction[1, 0] = 0.2
    changes = {"fields": {"geom_friction": friction}, "options": {"gravity": "0 0 -5"}}
    window.controls.branch({"num_envs": 2, "noise": 0.05, "backend": "mujoco", **changes}, 1)
    shows(window, [0])
    assert banner(window).startswith("Branch of env 7, step 1, of ")
    for words in ("skin is 0.2, not 0.7.", "gravity is 0 0 -5, not 0 0 -9.81.", "noise of 0.05"):
        assert words in banner(window)
    assert window.controls.is_close_up and is_in_view(window)
    window.pause_at(1)
    assert [each.text for each in window.report.cells[0].labels][1] == "ghost: the original"

    window.controls.go_back()
    window.agree()
    shows(window, [7])
    assert banner(window) == "" and is_in_view(window) and window.viewer.camera.azimuth == 33
    window.key(imgui.Key.Z)
    shows(window, [11, 3, 7])


def test_changes_are_worded_exactly_and_what_stays_is_left_out():
    model = mujoco.MjModel.from_xml_string(scenes.YARD)
    mass, option = model.body_mass.astype(np.float32).astype(float), mujoco.MjOption()
    assert not list(branch_changes.of_fields(model, {"body_mass": mass}))
    friction = model.geom_friction.copy()
    friction[[model.geom("ball").id, model.geom("rock").id], 0] = 1.0004
    assert list(branch_changes.of_fields(model, {"geom_friction": friction})) == [
        "The friction of ball and rock is 1.0004, not 1."
    ]
    *_, last = branch_changes.of_fields(model, {"geom_friction": 2 * friction})
    assert last == f"In all, {friction.size} numbers of geom_friction differ."
    option.integrator = mujoco.mjtIntegrator.mjINT_RK4
    assert list(branch_changes.of_options(model.opt, option)) == [
        "The option integrator is rk4, not euler."
    ]
    origin = balls(1).store.origin
    assert not list(branch_changes.of_rerun(origin, None, None, origin.backend, 0))
    assert list(branch_changes.of_rerun(origin, "zero", None, origin.backend, 0)) == [
        "The policy is zero, not the source's."
    ]


def test_each_side_of_a_comparison_has_its_name_and_the_colour_of_its_plot(show, tmp_path):
    balls(1).save(tmp_path / "a.zarr")
    balls(1, x=0.4).save(tmp_path / "b<i>.zarr")
    window = show(SourceFactory(bs.open(tmp_path / "a.zarr"), bs.open(tmp_path / "b<i>.zarr")))
    assert banner(window) == "Comparison Solid: a.zarr Ghost: b<i>.zarr"
    history = window.controls.history
    canvas = bs.overlays.draw(history.frame(0), ["ghost"])
    (ghost,) = canvas.shapes
    assert ghost.start[0] == pytest.approx(0.4) and ghost.rgba[:3] == COLOURS[1][:3]
    np.testing.assert_allclose(canvas.geom_rgba[1], COLOURS[0], atol=1e-6)

    (picture,) = bs.render(history, steps=[0], overlays=["ghost"], size=(200, 150))
    corner = np.asarray(picture)[:40, :40]
    for colour in COLOURS[:2]:
        assert (corner == np.round(255 * np.array(colour[:3]))).all(axis=2).sum() > 100
    bs.render(history, out=tmp_path / "page.html", steps=[0], overlays=["ghost"])
    assert ">ghost: b&lt;i&gt;.zarr<" in (tmp_path / "page.html").read_text()

"""The camera, the labels and the plots, on scenes that are shaped like real robots'."""

import mujoco
import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.viewer.panels import chart, plots_panel
from batchstudio.viewer.ui import widgets
from tests.support import trainers
from tests.viewer.panels.test_debugger import settled

HAND = """
<mujoco><worldbody>
  <geom type="plane" size="0 0 1" pos="0 0 -.25"/>
  <body mocap="true" pos=".4 .2 0"><geom type="box" size=".03 .03 .03"/></body>
  <body name="palm" pos=".1 0 0">
    <geom type="box" size=".05 .05 .01"/>
    <body pos=".07 0 0"><joint axis="0 1 0"/><geom size=".01"/></body>
    <body pos="-.07 0 0"><joint axis="0 1 0"/><geom size=".01"/></body>
  </body>
</worldbody></mujoco>
"""


@pytest.fixture
def hands(show):
    window = show(bs.from_arrays(mujoco.MjModel.from_xml_string(HAND), qpos=np.zeros((3, 12, 2))))
    window.frame(10)
    return window


def off_centre(window, position):
    """How far the underside of a hand is from the middle of the scene, where 1 is its edge."""
    pixel = window.pixel_of(position, window.report.cells[position].ground_point)
    return window._window._screen().off_centre(pixel)


def test_the_label_of_a_hand_is_under_its_palm(hands):
    np.testing.assert_allclose(hands.report.cells[4].ground_point, [0.1, 0, -0.01], atol=1e-6)


def test_zooming_centres_the_selected_env(hands):
    assert off_centre(hands, 0) > 0.3
    hands.viewer.camera.distance /= 4
    hands.until(lambda: off_centre(hands, 0) < 0.1)


def test_z_shows_the_selected_env_alone_and_then_the_grid_again(hands):
    hands.controls.fill([7, 2, 11, 5], 11)
    hands.until(lambda: list(hands.report.cells) == [7, 2, 11, 5])
    hands.frame(3)
    far = hands.viewer.camera.distance
    hands.key(imgui.Key.Z)
    hands.until(lambda: list(hands.report.cells) == [11])
    hands.frame(3)
    assert hands.viewer.camera.distance < far / 3 and off_centre(hands, 11) < 0.3
    hands.key(imgui.Key.Z)
    hands.until(lambda: list(hands.report.cells) == [7, 2, 11, 5])
    assert hands.controls.selected == 11


def test_many_terms_are_sorted_by_size_and_the_largest_have_colours_of_their_own(show):
    sizes = np.random.default_rng(0).permutation(16) * (-1.0) ** np.arange(16)
    terms = {f"t{index}": np.full((5, 2), size) for index, size in enumerate(sizes)}
    history = bs.from_arrays(trainers.MODEL, qpos=np.zeros((5, 2, 1)), metrics={"reward": terms})
    window = show(history)
    panel = window.open_panel("plots")
    panel.plots[0].is_large = True
    series = settled(window, panel.query)[panel.plots[0]].series
    window.frame(3)
    assert [abs(each.values[0]) for each in series] == list(range(15, -1, -1))
    assert [each.colour for each in series] == [*chart.COLOURS, *[widgets.MUTED] * 9]
    assert panel.plots[0].is_large


def test_the_time_axis_has_round_times():
    assert chart.time_ticks(130, 380, 0.02, 3) == [(200, "4 s"), (300, "6 s")]


def test_a_search_takes_words_in_any_order_and_case():
    names = ["reward", "metrics/reward/feet_slip", "metrics/reward/Feet_air", "qpos"]
    assert widgets.matching(names, "FEET rew") == [1, 2]


def test_a_camera_channel_is_shown_as_a_picture(show):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 2, 16, 32, 3), np.uint8)
    window = show(bs.from_arrays(trainers.MODEL, qpos=np.zeros((4, 2, 1)), obs={"eye": pixels}))
    plot = window.open_panel("plots").plots[0]
    window.controls.jump(1, 2)
    window.until(lambda: np.array_equal(plot.pixels[::8, ::8], pixels[2, 1]))


def test_images_come_in_any_usual_form():
    depth = np.linspace(2, 4, 256 * 8).reshape(256, 8)
    depth[5, 5] = np.nan
    for given in (depth, depth[None], depth[..., None], np.stack([depth] * 3)):
        shown = plots_panel.pixels(given)
        assert shown[[0, -1, 5], [0, -1, 5]].tolist() == [[0] * 3, [255] * 3, [255, 0, 0]]
    assert not any(map(plots_panel.is_image, [(), (48,), (187, 3), (30, 6), (12, 12, 12)]))


def test_a_grid_of_numbers_can_still_be_plotted(show):
    window = show(
        bs.from_arrays(trainers.MODEL, qpos=np.zeros((3, 2, 1)), past=np.ones((3, 2, 9, 9)))
    )
    panel = window.open_panel("plots")
    assert not any(plot.is_image for plot in panel.plots)
    plot = panel.add("past", 4)
    window.until(lambda: plot in (panel.query.result or {}))
    assert panel.query.result[plot].series[0].values.tolist() == [1, 1, 1]


def test_a_white_floor_is_toned_down_and_has_a_shadow_under_each_env(show):
    model = mujoco.MjModel.from_xml_string("""<mujoco><worldbody>
        <geom type="plane" size="0 0 1" rgba="1 1 1 1"/>
        <body pos="0 0 1"><joint type="slide"/><geom size=".1"/></body></worldbody></mujoco>""")
    history = bs.from_arrays(model, qpos=np.zeros((2, 3, 1)))
    window = show(history)
    window.until(lambda: window.controls and len(window.report.cells) == 3)
    window.frame(3)
    assert window.viewer.model.geom_rgba[0, 0] < 0.8 and history.frame(0).model.geom_rgba[0, 0] == 1
    shadows = [each for each in window.viewer.extra_geoms if each.rgba[:3].max() == 0]
    assert len({tuple(each.pos) for each in shadows}) == len(shadows) == 3
    np.testing.assert_allclose(
        [(*g.size[:2], g.pos[2]) for g in shadows], [(0.1, 0.1, 0)] * 3, atol=0.01
    )

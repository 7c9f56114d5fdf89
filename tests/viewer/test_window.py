"""The window's behaviour, through Studio's messages and ImGui's input."""

import copy

import mujoco
import numpy as np
import pytest
from mujoco.studio import messages, plugin, sim_history
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.history.store import Request
from batchstudio.viewer.panels import batch_panel
from batchstudio.viewer.sim.row_fetcher import RowFetcher
from batchstudio.viewer.ui import status
from tests.support import compiles
from tests.support.tasks import SLIDER, Puck


def test_the_grid_and_the_viewers_data_show_the_rows_at_the_cursor(show, cartpole):
    cartpole.step(60)
    window = show(cartpole)
    window.controls.select(13)
    window.pause_at(40)
    drawn = window.viewer.batch.view(window.viewer.model)
    assert window.viewer.batch.positions == list(range(9, 18))
    np.testing.assert_array_equal(drawn.states, cartpole.history.read("qpos", range(9, 18), 40)[0])
    np.testing.assert_array_equal(window.viewer.data.qvel, cartpole.history.frame(13, 40).data.qvel)
    # A packed square, wherever its envs are in the batch.
    assert [len(np.unique(drawn.offsets[:, axis])) for axis in (0, 1)] == [3, 3]


def test_an_env_is_selected_by_click_key_and_number(show, puck):
    window = show(puck)
    window.click(window.pixel_of(5))
    assert window.controls.selected == 5
    window.click((window.pixel_of(0) + window.pixel_of(1)) / 2)
    window.key(imgui.Key.DownArrow)
    assert window.controls.selected == 6
    window.controls.select_typed(" 11 ")
    window.until(lambda: 11 in window.report.cells)
    window.key(imgui.Key.DownArrow)
    assert window.controls.selected == 0
    for typed in ("12", "-1", "%s", "", "9" * 5000):
        window.controls.select_typed(typed)
        window.frame()
        assert "no env" in window.controls.env_problem
        assert window.controls.selected == 0


def test_dragging_the_camera_selects_nothing(show, puck):
    window = show(puck)
    window.move(window.pixel_of(5) - [40, 0])
    window.button(True)
    window.move(window.pixel_of(5))
    window.button(False)
    assert window.controls.selected == 0


def test_studios_keys_pause_step_and_reset(show, counter):
    counter.step(5)
    window = show(counter)
    window.key(imgui.Key.Space)
    window.until(lambda: window.report.paused and window.report.step == counter.history.steps[-1])
    newest = window.report.step
    for key, step in [("LeftArrow", -1), ("RightArrow", 0), ("RightArrow", 1)]:
        window.key(getattr(imgui.Key, key))
        window.until(lambda step=step: window.viewer.data.qpos[0] == newest + step)
    assert counter.history.steps[-1] == newest + 1
    for answer in (lambda: window.key(imgui.Key.Escape), window.agree):
        window.key(imgui.Key.Backspace)
        window.frame(5)
        assert counter.history.steps[-1] == newest + 1
        answer()
        window.frame(5)
    window.until(lambda: window.report.step == 0)
    assert counter.history.steps == range(1)


def test_studios_scrubber_and_speed_reach_the_player(show, counter):
    counter.step(5)
    window = show(counter)
    window.controls.set_speed(4.0)
    window.key(imgui.Key.Space)
    window.until(lambda: window.report.paused)
    assert window.report.speed == 4.0
    window.viewer.send_to_sim(sim_history.SimHistorySnapshot(index=-3))
    window.until(lambda: window.report.step == counter.history.steps[-4])
    window.key(imgui.Key.Minus)
    assert window.report.speed == 2.0


def test_the_same_step_is_drawn_anew_after_a_rewind(show, counter):
    counter.step(5)
    window = show(counter)
    window.pause_at(5)
    counter.rewind(4)
    counter.batch.set_overrides(0, xfrc_applied=np.full((2, 6), 100.0))
    counter.step(1)
    window.until(lambda: window.viewer.data.qpos[0] == 105)
    assert window.report.step == 5


@pytest.mark.parametrize("minimal", [False, True])
def test_a_ctrl_drag_pushes_one_env_and_compiles_nothing(show, minimal):
    sim = bs.Simulation(Puck(), num_envs=70, history=60)
    window = show(sim, minimal=minimal)
    window.until(lambda: len(window.report.health_report.health))
    for name in () if minimal else ("batch", "plots"):
        panel = window.open_panel(name)
        query = getattr(panel, "heat_map", panel).query
        window.until(lambda query=query: query.result)
    with compiles.counted() as compiled:
        start = window.pixel_of(4)
        window.input.KeyCtrl = True
        window.move(start)
        window.button(True, 1)
        window.move(start - [0, 80])
        window.until(lambda: window.viewer.data.qvel[2] > 0.05)
        window.button(False, 1)
        window.until(lambda: not window.report.cells[4].channels["xfrc_applied"].any())
        for count in (1, 25, 64):
            window.controls.show(count)
            window.until(lambda count=count: len(window.report.cells) == count)
        window.controls.select(69)
        window.pause_at(1)
    assert compiled == []
    assert np.flatnonzero(sim.history.read("xfrc_applied").any(axis=(0, 2, 3))).tolist() == [4]
    qvel = np.delete(sim.history.read("qvel"), 4, axis=1)
    assert (qvel == [1, 0, 0, 0, 0, 0]).all()


@pytest.mark.parametrize(("later", "x"), [(10, 0.4), (80, 0.0)])
def test_a_nan_env_stays_visible_and_marked(show, puck, later, x):
    puck.step(20)
    puck.batch.set_overrides(2, xfrc_applied=np.full((2, 6), np.nan))
    puck.step(later)
    window = show(puck.history)
    window.controls.select(2)
    window.until(lambda: window.report.health_report.position == 2)
    drawn = window.viewer.batch.view(window.viewer.model)
    assert drawn.states[2, :3] == pytest.approx([x, 0, 0.3], abs=1e-5)
    assert np.isfinite(drawn.offsets).all()
    assert np.isfinite(window.viewer.data.xpos).all()
    assert [env for env, _ in window.viewer.batch.failed_sims()] == [2]
    assert "1 unhealthy" in window.app.status
    assert window.report.health_report.became_unhealthy.tolist() == [max(21, puck.history.steps[0])]


def test_overlays_stand_over_their_own_envs_beside_a_users_geoms(show, puck):
    own = mujoco.MjvGeom()

    class Users(plugin.ViewerPlugin):
        @messages.handler
        def draw(self, _: messages.BuildGuiEvent):
            self.viewer.extra_geoms.clear()
            self.viewer.extra_geoms.append(own)

    puck.step(30)
    window = show(puck, [Users()])
    window.controls.select(4)
    window.pause_at(30)
    viewer = window.viewer
    drawn = viewer.batch.view(viewer.model)
    arrows = [g for g in viewer.extra_geoms if g.type == mujoco.mjtGeom.mjGEOM_ARROW]
    starts = np.array([g.pos for g in arrows if g.rgba[1] > 0.8]) + drawn.offsets[4]
    torsos = drawn.states[:, :3] + drawn.offsets
    np.testing.assert_allclose(starts[[1, 2, 3, 4, 0, 5, 6, 7, 8], :2], torsos[:, :2], atol=1e-5)
    assert viewer.extra_geoms[0] is own

    window.controls.switch_overlay("command", False)
    window.frame(3)
    assert not any(g.type == mujoco.mjtGeom.mjGEOM_ARROW for g in viewer.extra_geoms)


def test_a_snapshot_keeps_its_envs_numbers(show, cartpole):
    cartpole.step(30)
    window = show(cartpole.history.snapshot(envs=[3, 17], steps=range(10, 20)))
    window.controls.select_typed("17")
    window.until(lambda: window.report.paused and window.report.step == 19)
    np.testing.assert_array_equal(window.viewer.data.qpos, cartpole.history.frame(17, 19).data.qpos)


def test_the_camera_goes_to_a_selected_env_that_is_out_of_sight(show, puck):
    window = show(puck)
    window.viewer.camera.distance = 0.8
    window.controls.select(8)
    window.frame(90)
    top, foot = window.pixel_of(8), window.pixel_of(8, window.report.cells[8].ground_point)
    assert top[0] == pytest.approx(637, abs=25) and top[1] < 340 < foot[1]


def test_the_grid_is_fitted_to_a_smaller_window_unless_the_user_has_moved_the_camera(show, puck):
    window = show(puck)
    window.frame(5)
    window.input._io.DisplaySize = imgui.Vec2(900, 800)
    window.frame(10)
    feet = [window.pixel_of(env, cell.ground_point) for env, cell in window.report.cells.items()]
    assert window._window._screen().off_centre(np.array(feet)).max() < 0.95
    window.viewer.camera.azimuth += 10
    distance = window.viewer.camera.distance
    window.input._io.DisplaySize = imgui.Vec2(1280, 800)
    window.frame(10)
    assert window.viewer.camera.distance == distance


def test_the_selector_keeps_the_old_rows_while_the_device_is_busy(counter, monkeypatch):
    counter.step(2)
    selector, store, busy, asked = RowFetcher(counter.history), counter.batch.store, [True], []
    envs = np.array([4, 1])
    assert selector.show(envs, 1).step == 1
    request = store.request

    def slow(*arguments):
        asked.append(arguments)
        return Request(request(*arguments).result, lambda: not busy)

    monkeypatch.setattr(store, "request", slow)
    while not asked:
        assert selector.show(envs, 2).step == 1
    busy.clear()
    assert [(f.env, f.data.qpos[0]) for f in selector.show(envs, 2).frames] == [(4, 2), (1, 2)]
    assert len(asked) == 1


def test_on_a_large_terrain_the_camera_looks_at_the_selected_robot(show):
    ground = (
        '<worldbody><geom type="box" size="20 20 .1" pos="0 0 -.3" contype="0" conaffinity="0"/>'
    )
    model = mujoco.MjModel.from_xml_string(SLIDER.replace("<worldbody>", ground))
    window = show(bs.from_arrays(model, qpos=np.full((3, 4, 1), 7.0)))
    for position in (0, 3):
        window.controls.select(position)
        window.frame(10)
        grid, camera = window.viewer.batch, window.viewer.camera
        robot = grid.offsets(window.viewer.model)[grid.positions.index(position)] + [7, 0, 0]
        assert np.linalg.norm(camera.lookat - robot) < 0.5
        assert camera.distance < 3


def drawn_geoms(window):
    """Returns where the visible geoms of each shown env are in the scene, by their names."""
    model, found = copy.copy(window.viewer.model), []
    view, data = window.viewer.batch.view(window.viewer.model), mujoco.MjData(model)
    for slot, state in enumerate(view.states):
        mujoco.mj_setState(model, data, state, view.state_sig)
        mujoco.mj_kinematics(model, data)
        groups = view.model_fields.get("geom_group", [model.geom_group] * view.nsim)[slot]
        shown = np.flatnonzero(groups < 3)
        found.append(
            {model.geom(g).name: (data.geom_xpos[g] + view.offsets[slot]).tolist() for g in shown}
        )
    return found


def test_robots_share_one_terrain_and_none_is_drawn_through_the_selected_one(show):
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><geom name="ground" type="box" size="60 60 1" pos="0 0 -3"/>'
        '<body><freejoint/><geom name="robot" size=".25"/></body></worldbody></mujoco>'
    )
    places = [[40, 40, 1], [40, 40.125, 1], [-8, 2, 0.5]]
    window = show(bs.from_arrays(model, qpos=np.array([[[*p, 1, 0, 0, 0] for p in places]] * 2)))
    ground = {"ground": [0, 0, -3]}
    assert drawn_geoms(window) == [ground | {"robot": places[0]}, {}, {"robot": places[2]}]
    assert window.report.cells[0].ground_point.tolist() == places[0]
    window.controls.select(2)
    window.frame(10)
    assert drawn_geoms(window) == [{"robot": p} for p in places[:2]] + [
        ground | {"robot": places[2]}
    ]
    assert np.linalg.norm(window.viewer.camera.lookat - places[2]) < 1


def test_an_arm_on_a_mocap_body_stands_in_its_cell_wherever_its_env_is(show):
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><body mocap="true"><geom name="base" size=".25"/>'
        '<body><joint/><geom size=".1" pos="0 0 .5"/></body></body></worldbody></mujoco>'
    )
    places = np.array([[[[30, -7, 0]], [[-4, 12, 0]]]] * 2, float)
    window = show(bs.from_arrays(model, qpos=np.zeros((2, 2, 1)), mocap_pos=places))
    bases = [geoms["base"] for geoms in drawn_geoms(window)]
    np.testing.assert_allclose(bases, window.viewer.batch.cells(model), atol=1e-5)
    assert window.report.cells[1].ground_point[:2].tolist() == [-4, 12]


def test_the_reason_why_an_episode_ended_is_shown(show):
    fell = np.arange(5)[:, None] == [2]
    reasons = {"termination/fell_over": fell, "termination/time_out": np.zeros_like(fell)}
    model = mujoco.MjModel.from_xml_string(SLIDER)
    window = show(bs.from_arrays(model, qpos=np.zeros((5, 1, 1)), done=fell, **reasons))
    window.pause_at(2)
    assert status.health_label(window.report.cells[0].channels)[0] == "fell_over"
    window.until(lambda: window.report.health_report.reasons == {2: "fell_over"})
    assert batch_panel._last_end(window.controls) == ""
    window.pause_at(4)
    assert batch_panel._last_end(window.controls) == "fell_over"

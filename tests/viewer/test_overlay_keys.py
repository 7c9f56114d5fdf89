"""The overlays' keys, launchers and cameras, in the window with no renderer."""

import mujoco
import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.overlays import registry
from batchstudio.overlays.canvas import Canvas
from batchstudio.rendering import geoms
from tests.support import scenes

KEY = imgui.Key


def copies(history, count):
    qpos = history.read("qpos").repeat(count, axis=1)
    return bs.from_arrays(history.frame(0).model, qpos=qpos, dt=history.dt)


@pytest.mark.parametrize("count", [1, 3])
def test_key_6_goes_through_the_colours_and_restores_the_materials(show, yard, count):
    history = copies(yard, count)
    window, model = show(history), history.frame(0).model
    window.pause_at(30)
    for mode in ("island", "instance", "semantic"):
        window.key(KEY.N6)
        expected = bs.overlays.draw(history.frame(0), [mode]).geom_rgba
        window.until(lambda rgba=expected: (window.viewer.model.geom_rgba == rgba).all())
        assert (window.viewer.model.geom_matid == -1).all()
        # A browser has its own copy of the model, and gets only what is in the batch's view.
        sent = window.viewer.batch.view(model).model_fields["geom_rgba"]
        np.testing.assert_array_equal(sent, [expected] * count)
    window.key(KEY.N6)
    window.frame(3)
    for name in ("geom_rgba", "geom_matid"):
        assert getattr(window.viewer.model, name).tobytes() == getattr(model, name).tobytes()
    assert list(window.viewer.vis_options.geomgroup) == [1, 1, 1, 0, 0, 0]


def test_a_paused_view_recomputes_nothing_and_a_failing_overlay_is_told_once(
    show, yard, monkeypatch, caplog
):
    calls = []
    own = {"counted": lambda frame, canvas: calls.append(frame.step), "broken": lambda *_: 1 / 0}
    monkeypatch.setattr(registry, "USERS", own)
    window = show(yard, overlays="counted,broken,joints")
    window.pause_at(20)
    before, drawn = len(calls), list(window.viewer.extra_geoms)
    window.frame(20)
    assert (len(calls), calls[-1]) == (before, 20)
    window.pause_at(21)
    assert drawn
    assert list(map(id, window.viewer.extra_geoms)) == list(map(id, drawn))
    assert caplog.text.count("ZeroDivisionError") == 1
    assert "broken: ZeroDivisionError" in window.report.cells[0].notes[0]


def test_the_selected_env_keeps_its_shapes_when_the_host_is_full(show, yard):
    window = show(copies(yard, 9), overlays="collision,props")
    window.controls.select(8)
    window.pause_at(0)
    own = len(bs.overlays.draw(yard.frame(0, 0), "collision,props").shapes)
    magenta = [geom for geom in window.viewer.extra_geoms if geom.rgba[1] == 0 < geom.rgba[0]]
    assert np.abs([geom.pos[:2] for geom in magenta[:own]]).max() < 2.5
    assert own <= len(magenta) < 9 * own
    assert len(magenta) % own == 0
    assert f"those of {9 - len(magenta) // own} other envs" in window.scene_notes[-1]


def test_studio_is_given_an_ellipsoid_for_each_mesh_of_a_ghost(show, yard):
    window = show(yard, overlays="ghost,ghost_channel=qpos")
    window.pause_at(30)
    frame, drawn = yard.frame(0, 30), window.viewer.extra_geoms
    assert mujoco.mjtGeom.mjGEOM_MESH not in {geom.type for geom in drawn}
    vertices, rock = frame.model.mesh_vert, frame.data.geom("rock")
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    middle = rock.xpos + rock.xmat.reshape(3, 3) @ (low + high) / 2
    (ghost,) = (geom for geom in drawn if np.allclose(geom.pos, middle, atol=1e-4))
    assert ghost.type == mujoco.mjtGeom.mjGEOM_ELLIPSOID
    assert ghost.size == pytest.approx((high - low) / 2, abs=1e-5)
    records = geoms.of_shapes(frame.model, bs.overlays.draw(frame, ["ghost"]).table())
    assert int(mujoco.mjtGeom.mjGEOM_MESH) in records["type"]


def test_shapes_become_the_geoms_that_mujoco_would_make():
    ends, canvas = np.random.default_rng(0).normal(size=(2, 20, 3)), Canvas()
    ends[1, 0] = ends[0, 0] - [0, 0, 1]
    canvas.tube(*ends, 0.1, (1, 1, 1, 1))
    for made, start, end in zip(geoms.of_shapes(None, canvas.table()), *ends, strict=True):
        mujoco.mjv_connector(
            geom := mujoco.MjvGeom(), mujoco.mjtGeom.mjGEOM_CAPSULE, 0.1, start, end
        )
        mat = made["mat"].reshape(3, 3)
        ours, theirs = [made["size"], made["pos"], mat[:, 2]], [geom.size, geom.pos, geom.mat[:, 2]]
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        assert (np.linalg.det(mat), made["castshadow"]) == pytest.approx((1, 0))


def test_r_starts_a_new_episode_in_one_env_or_with_shift_in_all(show, counter):
    counter.step(3)
    window = show(counter)
    window.controls.select(2)
    window.key(KEY.P)
    window.until(lambda: window.report.paused and window.report.step == counter.history.steps[-1])
    step = window.report.step
    window.key(KEY.R)
    window.until(lambda: window.report.step == step + 1)
    assert counter.history.read("qpos", steps=step + 1).ravel().tolist() == [
        1 if env == 2 else step + 1 for env in range(5)
    ]
    assert [(each.env, each.truncated) for each in counter.history.episodes()] == [(2, True)]
    window.input.KeyShift = True
    window.key(KEY.R)
    window.until(lambda: window.report.step == step + 2)
    assert (counter.history.read("qpos", steps=step + 2) == 1).all()


def test_f_fires_in_the_selected_env_or_with_shift_in_all(show, puck):
    window = show(puck, launchers=[bs.Launcher("puck", impulse=(0, 0, 2))])
    window.controls.launcher_list.add("puck", "impulse", "(0, 3, 0)")
    window.controls.select(4)
    window.key(KEY.F)
    window.input.KeyShift = True
    window.key(KEY.F)
    window.frame(3)
    qvel = puck.history.read("qvel", steps=puck.history.steps[-1])[0, :, :3]
    np.testing.assert_allclose(qvel, [(1, 6, 4) if env == 4 else (1, 3, 2) for env in range(12)])
    window.controls.launcher_list.add("puck", "target", "1 2")
    assert "Unknown body" in window.controls.launcher_list.problem


@pytest.mark.slow
def test_the_piles_own_launcher_hits_its_target_and_topples_the_tower(pile):
    pile.step(10)
    pile.launch(envs=[0, 2])
    pile.step(100)
    ball = [[pile.history.frame(env, k).data.body("ball").xpos for k in (10, 18)] for env in (0, 1)]
    seconds, aim = 0.16, np.array([0.25, 0, 0.24])
    flight = ball[0][0] + (aim - ball[0][0]) * seconds / 0.25
    flight[2] += 9.81 / 2 * seconds * (0.25 - seconds)
    np.testing.assert_allclose(ball[0][1], flight, atol=0.012)
    np.testing.assert_allclose(*ball[1], atol=1e-3)
    assert pile.history.read("reward", [0, 2], [10, 110]).tolist() == [[1, 1], [0, 0]]


@pytest.mark.slow
def test_the_arm_reaches_its_targets_with_wrapped_muscles():
    sim = bs.Simulation("arm", num_envs=4)
    sim.step(35)
    assert sim.history.read("metrics/miss", steps=35).max() < 0.06
    assert len(bs.overlays.draw(sim.history.frame(0), ["tendons"]).shapes) > 12


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        (lambda: bs.Launcher("puk", impulse=(0, 0, 1)), "Did you mean 'puck'"),
        (lambda: bs.Launcher("world", impulse=(0, 0, 1)), "no joint"),
        (lambda: bs.Launcher("puck", impulse=(0, np.nan, 1)), "3 finite numbers"),
        (lambda: bs.Launcher("puck"), "either an impulse or a target"),
    ],
)
def test_a_bad_launcher_is_refused(puck, launcher, message):
    with pytest.raises(bs.Error, match=message):
        puck.launch([launcher()])


def test_o_glides_to_the_models_camera_or_to_saved_views_and_back(show):
    model = mujoco.MjModel.from_xml_string(scenes.YARD)
    window = show(bs.from_arrays(model, qpos=[model.qpos0]))
    camera, angles = window.viewer.camera, (window.viewer.camera.azimuth, -36)
    window.key(KEY.O)
    window.frame(200)
    assert (camera.azimuth, camera.elevation) == pytest.approx((90, -36.87), abs=0.01)
    eye = camera.lookat - camera.distance * np.array([0, 0.8, -0.6])
    assert eye == pytest.approx([0, -4, 3], abs=1e-3)
    window.key(KEY.O)
    assert (camera.azimuth, camera.elevation) == angles

    camera.azimuth = 10
    window.key(KEY.K)
    camera.azimuth = 350
    window.key(KEY.O)
    window.frame(90)
    assert 355 < camera.azimuth < 365

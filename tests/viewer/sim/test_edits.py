"""What the user changes by hand: the state, forces, the command, noise and `model.opt`."""

import copy
import math

import mujoco
import numpy as np
import pytest
from mujoco.studio import messages, plugin
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.steppers.transition import Noise
from tests.support import compiles
from tests.support.tasks import PUCK, bare_arm

STATE = mujoco.mjtState


def edit(window, part, values):
    window.viewer.send_to_sim(messages.StateEvent(np.array(values, float), int(part)))
    window.frame(3)


def paused_at_the_newest(show, sim, env=0, **options):
    window = show(sim, **options)
    window.controls.select(env)
    window.controls.seek(10**6)
    window.until(lambda: window.report.paused and window.report.step == sim.history.steps[-1])
    return window


def test_a_state_edit_is_recorded_and_changes_no_bit_of_another_env(show, arm):
    window = paused_at_the_newest(show, arm, 1)
    at = window.report.step
    arm.step(5)
    untouched = arm.history.read("qpos")
    arm.rewind(at)
    window.frame(2)
    edit(window, STATE.mjSTATE_QPOS, [1.0, -0.5])
    assert window.viewer.data.qpos.tolist() == arm.history.frame(1).data.qpos.tolist() == [1, -0.5]
    reference = arm.history.frame(1)
    mujoco.mj_step(reference.model, reference.data, 5)
    window.step_on(5)
    rows = arm.history.read("qpos")
    np.testing.assert_allclose(rows[-1, 1], reference.data.qpos, atol=1e-5)
    np.testing.assert_array_equal(rows[:, [0, 2, 3]], untouched[:, [0, 2, 3]])

    window.pause_at(at)
    edit(window, STATE.mjSTATE_QPOS, [2, 2])
    assert "past cannot be edited" in window.notice
    assert window.viewer.data.qpos[0] == 1
    np.testing.assert_array_equal(arm.history.read("qpos"), rows)


def test_an_edit_sets_and_clears_health(arm):
    for value, health in ((np.nan, 1), (0.0, 0)):
        arm.batch.amend(np.array([2]), {"qvel": np.full((1, 2), value)})
        assert arm.history.read("health").tolist() == [[0, 0, health, 0]]


@pytest.mark.slow
def test_a_ctrl_slider_holds_its_own_actuator_until_it_is_handed_back(show):
    sim = bs.Simulation(bare_arm(), num_envs=2, policy="random")
    window = paused_at_the_newest(show, sim)
    edit(window, STATE.mjSTATE_CTRL, [0.25, window.viewer.data.ctrl[1]])
    window.step_on(4)
    held, free = sim.history.read("ctrl", 0)[-4:, 0].T
    assert held.tolist() == [0.25] * 4
    assert len(set(free)) == 4
    window.key(imgui.Key.X)
    window.step_on(1)
    assert sim.history.frame(0).data.ctrl[0] != 0.25


def test_a_plugins_forces_and_edits_after_a_step_reach_the_device(show, arm):
    class Meddles(plugin.SimPlugin):
        @messages.handler
        def before(self, event: messages.PreStepEvent):
            event.data.xfrc_applied[2, 0], event.data.qfrc_applied[0] = 3.0, 0.5

        @messages.handler
        def after(self, event: messages.PostStepEvent):
            event.data.qvel[1] = 0

    window = show(arm, [Meddles])
    window.frame(16)
    model, meddles = bare_arm(), Meddles()
    event = messages.PreStepEvent(model, data := mujoco.MjData(model))
    for _ in range(20):
        meddles.before(event)
        mujoco.mj_step(model, data)
        meddles.after(event)
    np.testing.assert_allclose(arm.history.frame(0, 20).data.qpos, data.qpos, atol=1e-5)
    assert (
        arm.history.read("qfrc_applied", steps=range(1, 21))[..., 0].tolist()
        == [[0.5, 0, 0, 0]] * 20
    )
    window.handle.close()
    arm.step(1)
    assert not arm.history.frame(0).data.qfrc_applied.any()


def test_a_recorded_force_on_show_is_not_applied_again(show, counter):
    # The window plays until it is paused, and could fill the short ring meanwhile.
    window = paused_at_the_newest(show, counter)
    pushed = window.report.step + 1
    counter.batch.set_overrides(0, xfrc_applied=np.full((2, 6), 10.0))
    counter.step(1)
    counter.batch.clear_overrides()
    counter.step(1)
    window.until(lambda: window.report.steps[-1] == pushed + 1)
    window.pause_at(pushed)
    assert window.viewer.data.xfrc_applied.all()
    window.controls.seek(10**6)
    window.controls.step_forward()
    window.until(lambda: window.report.step > pushed + 1)
    assert not counter.history.read("xfrc_applied", steps=[pushed + 1, pushed + 2]).any()


def test_keys_steer_the_selected_envs_command_until_it_is_handed_back(show, puck):
    window = paused_at_the_newest(show, puck, 3)
    flags = window.viewer.vis_options.flags.copy()
    for key in "WWAE":
        window.key(getattr(imgui.Key, key))
    window.step_on(2)
    commands = puck.history.read("command")[-1]
    assert commands[3] == pytest.approx([0.7, 0.1, 0.9])
    assert (np.delete(commands, 3, axis=0) == [0.5, 0, 1]).all()
    assert window.report.overridden == ("command",)
    # A and E are Studio's keys too.
    np.testing.assert_array_equal(window.viewer.vis_options.flags, flags)
    window.key(imgui.Key.X)
    assert window.report.overridden == ()


@pytest.mark.slow
def test_a_steered_quadruped_keeps_its_command_and_follows_it(quadruped):
    quadruped.batch.set_overrides(5, command=np.array([0.0, 0.0, 0.75]))
    quadruped.step(250)
    assert (quadruped.history.read("command", 5)[1:] == [0, 0, 0.75]).all()
    assert np.median(quadruped.history.read("qvel", 5)[..., 5]) == pytest.approx(0.75, abs=0.3)


@pytest.mark.slow
def test_control_noise_has_studios_spread_and_memory_in_every_env(show):
    sim = bs.Simulation(bare_arm(), num_envs=300)
    window = paused_at_the_newest(show, sim)
    with compiles.counted() as compiled:
        with window.app._send_if_changes():
            window.app.step_control_state.set_noise_parameters(0.2, 0.05)
        window.frame(2)
        sim.step(200)
    assert "jit(step)" not in compiled
    ctrl = sim.history.read("ctrl")[-100:]
    # The first range is -20 to 20, and the second -10 to 30.
    assert ctrl.mean(axis=(0, 1)) == pytest.approx([0, 10], abs=0.3)
    assert ctrl.std(axis=(0, 1)) == pytest.approx([4, 4], rel=0.05)
    lagged = np.corrcoef(ctrl[1:, :, 0].ravel(), ctrl[:-1, :, 0].ravel())[0, 1]
    assert lagged == pytest.approx(math.exp(-0.01 / 0.05), abs=0.02)
    sim.batch.noise = Noise()
    sim.step(1)
    assert not sim.history.read("ctrl")[-1].any()


def set_option(window, **values):
    for name, value in values.items():
        setattr(window.viewer.model.opt, name, value)
    window.viewer.send_to_sim(messages.MjOptionSnapshot(copy.copy(window.viewer.model.opt)))
    window.frame(2)
    window.until(lambda: not window.notice.startswith("Compiling"))
    window.frame(2)


@pytest.mark.parametrize("backend", ["mjx", pytest.param("warp", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_gravity_reaches_the_whole_batch_and_starts_the_history_anew(show, backend):
    echoes = []

    class Listens(plugin.ViewerPlugin):
        @messages.handler
        def on_option(self, snapshot: messages.MjOptionSnapshot):
            echoes.append(snapshot)

    sim = bs.Simulation(mujoco.MjModel.from_xml_string(PUCK), backend=backend, num_envs=3)
    sim.step(5)
    history, window = sim.history, paused_at_the_newest(show, sim, plugins=[Listens])
    at = history.steps[-1]
    set_option(window, gravity=[0, 0, -2.0])
    assert history.steps == range(at, at + 1)
    window.step_on(5)
    with compiles.counted() as compiled:
        set_option(window, gravity=[3.0, 0, 0])
        sim.step(5)
    assert "jit(step)" not in compiled
    np.testing.assert_allclose(history.read("qvel")[-1, :, :3], [[0.3, 0, -0.2]] * 3, atol=1e-6)
    assert history.frame(2).model.opt.gravity.tolist() == [3, 0, 0]
    assert echoes == []


@pytest.mark.slow
def test_a_bare_models_timestep_and_integrator_can_change(show):
    sim = bs.Simulation(bare_arm(), num_envs=2, reset_noise=2)
    window = paused_at_the_newest(show, sim)
    set_option(window, timestep=0.02, integrator=mujoco.mjtIntegrator.mjINT_IMPLICITFAST)
    frame = sim.history.frame(1)
    mujoco.mj_step(window.viewer.model, frame.data, 10)
    sim.step(10)
    assert sim.history.dt == 0.02
    assert (
        int(sim.batch.task.randomised.base.opt.integrator)
        == mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    )
    np.testing.assert_allclose(sim.history.frame(1).data.qpos, frame.data.qpos, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("timestep", 0.001, "sets its own step"),
        ("noslip_iterations", 3, "ignores"),
        ("ccd_tolerance", 0.5, "no effect on the mjx backend"),
        ("solver", mujoco.mjtSolver.mjSOL_PGS, "lacks"),
    ],
)
@pytest.mark.slow
def test_an_option_that_cannot_change_says_so_and_goes_back(show, cartpole, name, value, reason):
    cartpole.step(5)
    window = paused_at_the_newest(show, cartpole)
    before = getattr(window.viewer.model.opt, name)
    set_option(window, **{name: value})
    assert f"opt.{name} cannot be changed" in window.notice
    assert reason in window.notice
    assert getattr(window.viewer.model.opt, name) == before
    assert cartpole.history.steps.start == 0


def test_studios_reset_to_a_keyframe_reaches_every_env(show, arm):
    window = paused_at_the_newest(show, arm)
    window.viewer.send_to_sim(messages.ResetEvent(key=0))
    window.frame(3)
    assert arm.history.read("qpos").tolist() == [[[0.5, 0.25]] * 4]

"""The cross-check in C MuJoCo, and what it blames."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from tests.support import scenes
from tests.support.tasks import bare_arm


def altered(change):
    model = bare_arm()
    history, _ = scenes.stepped(model, 60, every=2, ctrl=[0.5, 0.1])
    arrays = {name: history.read(name) for name in ("qpos", "qvel", "ctrl")}
    change(arrays)
    return bs.from_arrays(model, dt=history.dt, **arrays)


def test_the_cross_check_finds_where_the_rows_leave_c_mujoco():
    same = bs.cross_check(altered(lambda arrays: None), 0, 5)
    assert (same.steps, same.parted) == (range(5, 61), None)
    assert same.gap.max() < 1e-9 and "model's doing" in same.verdict

    jumped = bs.cross_check(
        altered(lambda arrays: np.add.at(arrays["qpos"], np.s_[30:], 0.1)), 0, 5
    )
    assert jumped.parted == 30 and "within one step" in jumped.verdict
    assert jumped.gap[25] == pytest.approx(0.1) == jumped.step_gap[25]

    lost = bs.cross_check(altered(lambda arrays: arrays["qvel"][40:].fill(np.nan)), 0, 5)
    assert lost.parted == 40 and "C MuJoCo does not" in lost.verdict
    with pytest.raises(bs.Error, match="earlier step"):
        bs.cross_check(altered(lambda arrays: None), 0, 60)


def test_the_cross_check_blames_a_model_that_diverges_in_double_precision_too():
    stiff = "<mujoco><worldbody><body><joint type='slide' stiffness='1e12' springref='1'/><geom size='.1'/></body></worldbody></mujoco>"
    sim = bs.Simulation(mujoco.MjModel.from_xml_string(stiff), num_envs=1)
    sim.step(20)
    assert "diverges too" in bs.cross_check(sim.history, 0, 0).verdict


def test_mjx_follows_c_mujoco_on_the_cartpole(cartpole):
    cartpole.step(40)
    found = bs.cross_check(cartpole.history, 3, 10)
    assert 0 < found.step_gap.max() < 1e-5 and found.parted is None


def test_a_bad_input_is_blamed_before_the_model():
    def plant(arrays):
        arrays["obs"] = np.zeros((61, 1, 4))
        arrays["obs"][39, 0, 2] = arrays["ctrl"][40:] = arrays["qpos"][40:] = np.nan

    verdict = bs.cross_check(altered(plant), 0, 5).verdict
    assert "obs[2] is NaN at step 39, and then ctrl[actuator0] is NaN at step 40" in verdict

    def push(arrays):
        arrays["qfrc_applied"] = np.zeros((61, 1, 2))
        arrays["qfrc_applied"][38, 0, 1], arrays["qpos"][40:] = 1e9, np.nan

    assert "qfrc_applied[b] is 1e+09 at step 38" in bs.cross_check(altered(push), 0, 5).verdict


def test_rows_that_lack_a_part_are_told_so():
    assert "Record qvel" in bs.cross_check(altered(lambda a: a.pop("qvel")), 0, 5).verdict
    assert "record ctrl" in bs.cross_check(altered(lambda a: a.pop("ctrl")), 0, 5).verdict


@pytest.mark.parametrize(
    ("timestep", "every", "dt", "expected"),
    [
        (0.005, 1, 0.005, "timestep of 0.005 s far better than the model's 0.01 s"),
        (0.005, 1, None, "timestep of 0.005 s far better than the model's 0.01 s"),
        (0.005, 2, 0.01, "timestep of 0.005 s far better"),
        (0.005, 4, 0.02, "timestep of 0.005 s far better"),
        (0.02, 1, 0.02, "timestep of 0.02 s far better"),
        (0.007, 1, 0.007, "timestep of 0.007 s far better"),
        (0.01, 4, None, "dt=0.04"),
    ],
)
def test_another_timestep_is_named(timestep, every, dt, expected):
    made_with = bare_arm()
    made_with.opt.timestep = timestep
    history, _ = scenes.stepped(made_with, 250, every=every, ctrl=[2.0, 0.5])
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel", "ctrl")}
    assert expected in bs.cross_check(bs.from_arrays(bare_arm(), dt=dt, **arrays), 0, 0).verdict


def test_chaos_is_not_blamed_on_the_timestep():
    model = bare_arm()
    model.opt.gravity[:] = 1e-3, 0, 30
    history, _ = scenes.stepped(model, 250, every=10, ctrl=[1e-3, 0])
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel", "ctrl")}
    found = bs.cross_check(bs.from_arrays(model, dt=0.1, **arrays), 0, 10)
    assert "sensitive to small differences" in found.verdict


def test_another_timestep_is_named_though_the_body_is_mostly_at_rest():
    xml = """<mujoco><option timestep="{}"/><worldbody><geom type="plane" size="0 0 1"/>
    <body pos="0 0 .3"><freejoint/><geom type="box" size=".1 .1 .1"/></body></worldbody></mujoco>"""
    made_with, given = (mujoco.MjModel.from_xml_string(xml.format(dt)) for dt in (0.005, 0.01))
    history, _ = scenes.stepped(made_with, 250)
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel")}
    assert "timestep of 0.005 s" in bs.cross_check(bs.from_arrays(given, **arrays), 0, 0).verdict


def test_a_model_that_differs_in_every_step_is_not_called_sensitive():
    made_with = bare_arm()
    made_with.actuator_gear *= 1.3
    history, _ = scenes.stepped(made_with, 100, every=2, ctrl=[2.0, 0.5])
    arrays = {name: history.read(name).astype(np.float32) for name in ("qpos", "qvel", "ctrl")}
    found = bs.cross_check(bs.from_arrays(bare_arm(), dt=0.02, **arrays), 0, 0)
    assert "made with this model" in found.verdict

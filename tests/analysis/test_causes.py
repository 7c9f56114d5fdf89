"""What set the failing envs apart, and the cross-check in C MuJoCo."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.model.models import Models
from tests.support import scenes
from tests.support.tasks import bare_arm

FEET = "".join(f'<geom name="foot{i}" size=".1"/>' for i in range(50))
MODEL = mujoco.MjModel.from_xml_string(
    f"<mujoco><worldbody><body><joint/>{FEET}</body></worldbody></mujoco>"
)


def batch(seed, planted):
    """Returns 256 envs with 50 frictions each, which of them fail, and those frictions."""
    random = np.random.default_rng(seed)
    friction = np.tile(MODEL.geom_friction, (256, 1, 1))
    friction[..., 0] = random.uniform(0.3, 1.3, (256, 50))
    fails = random.random(256) < (
        np.where(friction[:, 17, 0] < 0.55, 0.6, 0.03) if planted else 0.15
    )
    history = bs.from_arrays(MODEL, qpos=np.zeros((1, 256, 1)), done=fails[None])
    models = Models(lambda: MODEL, lambda: {"geom_friction": friction}, np.arange(256))
    vars(history.store.origin)["models"] = models
    return history, fails, friction[..., 0]


def test_the_planted_cause_among_fifty_is_listed_first():
    for seed in range(5):
        history, fails, friction = batch(seed, planted=True)
        cause = history.causes()[0]
        means = friction[fails, 17].mean(), friction[~fails, 17].mean()
        assert (cause.field, cause.where) == ("geom_friction", (17, 0))
        assert str(cause) == "friction of foot17: failing {:.2g}, others {:.2g}".format(*means)


def test_with_none_planted_none_is_claimed():
    assert sum(bool(batch(seed, planted=False)[0].causes()) for seed in range(20)) <= 1
    assert batch(0, planted=True)[0].causes([]) == []
    with pytest.raises(bs.Error, match="--randomize"):
        bs.from_arrays(MODEL, qpos=np.zeros((1, 3, 1))).causes([0])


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

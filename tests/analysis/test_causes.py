"""What set the failing envs apart."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.model.models import Models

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


def test_any_group_is_compared_by_its_commands_and_its_starts():
    random = np.random.default_rng(0)
    qpos, command = random.normal(size=(10, 200, 1)), random.normal(size=(200, 3))
    history = bs.from_arrays(MODEL, qpos=qpos, command=np.broadcast_to(command, (10, 200, 3)))
    fastest, leaning = np.argsort(-command[:, 0])[:20], np.argsort(qpos[0, :, 0])[:20]
    (cause,) = history.causes(fastest)
    assert (cause.field, cause.where) == ("command", (0,))
    assert cause.failing == pytest.approx(command[fastest, 0].mean())
    (cause,) = history.causes(leaning)
    assert cause.name.endswith("at the start")
    assert cause.failing == pytest.approx(qpos[0, leaning].mean())
    assert history.causes(range(20)) == []


def test_too_few_envs_are_said_to_be_too_few():
    history = bs.from_arrays(MODEL, qpos=np.arange(6.0).reshape(1, 6, 1))
    with pytest.warns(UserWarning, match="2 of 6 envs are too few"):
        assert history.causes([0, 1]) == []

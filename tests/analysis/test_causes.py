"""What set the failing envs apart."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis import randomised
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


@pytest.mark.parametrize(("name", "count"), [("Newton", 6), ("other", 12)])
def test_newtons_origins_and_limits_are_no_parameters(name, count):
    body = '<body><freejoint/><geom size="1"/></body>'
    xml = f'<mujoco model="{name}"><worldbody><geom size="1"/>{body}</worldbody></mujoco>'
    model, random = mujoco.MjModel.from_xml_string(xml), np.random.default_rng(0)
    fields = {"geom_pos": random.random((4, 2, 3)), "jnt_solref": random.random((4, 1, 2))}
    fields["qpos0"] = random.random((4, 7)) * (np.arange(7) < 4)
    models = Models(lambda: model, lambda: fields, np.arange(4))
    assert len(randomised.parameters(models, fields)) == count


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


def with_frictions(frictions, fails, **arrays):
    friction = np.tile(MODEL.geom_friction, (len(fails), 1, 1))
    friction[..., 0] = frictions
    history = bs.from_arrays(MODEL, qpos=np.zeros((1, len(fails), 1)), done=fails[None], **arrays)
    models = Models(lambda: MODEL, lambda: {"geom_friction": friction}, np.arange(len(fails)))
    vars(history.store.origin)["models"] = models
    return history


def test_a_cause_behind_eight_of_twelve_failures_is_found():
    named = []
    for seed in range(10):
        random = np.random.default_rng(seed)
        frictions = random.uniform(0.3, 1.3, (256, 50))
        order = np.argsort(frictions[:, 9])
        failing = [*random.choice(order[-16:], 8, False), *random.choice(order[:-16], 4, False)]
        causes = with_frictions(frictions, np.isin(np.arange(256), failing)).causes()
        named.append([each.name for each in causes] == ["friction of foot9"])
    assert sum(named) >= 9


def test_copies_of_one_draw_are_one_cause_and_rounding_is_none():
    draws = np.random.default_rng(0).uniform(0.3, 1.3, 128)
    frictions = np.ones((128, 50))
    frictions[:, :3] = draws[:, None]
    frictions[:, 7] += 1e-7 * (draws < 0.5)
    (cause,) = with_frictions(frictions, draws < 0.5).causes()
    assert cause.name == "friction of foot0, foot1 and foot2"


def test_what_the_first_step_has_done_is_no_cause():
    hit = np.arange(64) % 4 == 0
    qvel = np.where(hit, 2.0, 0.0)[None, :, None]
    rows = {
        "qpos": 0.01 * qvel,
        "qvel": qvel,
        "done": hit[None],
        "command": np.arange(64.0)[None] % 3,
    }
    with bs.Probe(MODEL, dt=0.01) as probe:
        probe.record({name: each[0] for name, each in rows.items()})
        assert probe.history().causes() == []

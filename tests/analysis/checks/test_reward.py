"""Faults of the reward are planted in a ball that follows commands, beside their healthy twins."""

import dataclasses

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.checks import reward, reward_quitting, reward_spike
from batchstudio.analysis.measures import ledger
from batchstudio.history.setup import TrainingSetup
from tests.support import logged

MODEL = mujoco.MjModel.from_xml_string("""
<mujoco><worldbody><body pos="0 0 1"><freejoint/><geom size=".1"/>
  <body><joint name="tail"/><geom size=".05" pos=".2 0 0"/></body>
</body></worldbody></mujoco>""")
STEPS, ENVS, DT = 120, 16, 0.02
WEIGHTS = {"tracking": 1.0, "air_time": 0.2, "action_rate": -0.01, "slip": -0.1, "limits": -1.0}


def walking(sigma=0.25, *, is_trained=True, seed=0):
    """Returns channels, and the terms without their weights."""
    random, shape = np.random.default_rng(seed), (STEPS, ENVS)
    command = np.broadcast_to(random.uniform(-1, 1, (ENVS, 3)), (*shape, 3))
    velocity = is_trained * command + random.normal(0, 0.3, (*shape, 3))
    qpos, qvel = np.zeros((*shape, 8)), random.normal(0, 0.3, (*shape, 7))
    for env, yaw in enumerate(random.uniform(-3, 3, ENVS)):
        qpos[:, env, 3], qpos[:, env, 6] = np.cos(yaw / 2), np.sin(yaw / 2)
        for step in range(STEPS):
            mujoco.mju_rotVecQuat(qvel[step, env, :3], velocity[step, env], qpos[step, env, 3:7])
    action = random.normal(0, 0.1 if is_trained else 1, (*shape, 4))
    action += is_trained * np.sin(np.arange(STEPS)[:, None, None] / 4 + np.arange(4))
    terms = {
        "tracking": np.exp(-((velocity - command)[..., :2] ** 2).sum(axis=2) / sigma),
        "air_time": 1.0 * (random.random(shape) < 0.1),
        "action_rate": (np.diff(action, axis=0, prepend=0) ** 2).sum(axis=2),
        "slip": random.exponential(0.2, shape),
        "limits": np.zeros(shape),
    }
    rows = {"qpos": qpos, "qvel": qvel, "action": action, "command": command}
    return rows | {"done": np.zeros(shape, bool)}, terms


def explained(rows, terms, weights=(), *, has_settings=True, floor=-np.inf, are_raw=False):
    """Returns the severity of each finding of the reward, by its topic, and the findings."""
    weights = {name: (WEIGHTS | dict(weights))[name] for name in terms}
    paid = {name: weights[name] * values for name, values in terms.items()}
    reward = np.maximum(DT * sum(paid.values()), floor)
    metrics = {"reward": terms if are_raw else paid}
    history = bs.from_arrays(
        MODEL, dt=DT, axes="steps,envs", reward=reward, metrics=metrics, **rows
    )
    settings = {f"rewards.{name}.weight": weight for name, weight in weights.items()}
    setup = TrainingSetup(settings=settings if has_settings else {})
    history.store.origin = dataclasses.replace(history.store.origin, setup=setup)
    return of_reward(history)


def of_reward(source):
    if isinstance(source, bs.Run):
        found = source.explain()
    else:
        checks = reward.reward, reward_spike.reward_spike, reward_quitting.quitting_pays_in_rows
        found = [each for check in checks for each in check(source)]
    return {each.topic: each for each in found if each.kind == "reward"}


def severities(found):
    return {topic: each.severity for topic, each in found.items()}


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("options", [{}, {"has_settings": False}, {"are_raw": True}])
def test_a_healthy_reward_has_no_finding(is_trained, options):
    assert explained(*walking(is_trained=is_trained), **options) == {}


@pytest.mark.parametrize(
    ("key", "is_weight"),
    [
        ("rewards.joint_vel.weight", True),
        ("reward_config.scales.joint_vel", True),
        ("reward.joint_vel", True),
        ("task.joint_vel_weight", True),
        ("rew_scale_joint_vel", True),
        ("noise_config.scales.joint_vel", False),
        ("joint_vel_scale", False),
        ("rewards.joint_vel.params.std", False),
        ("rewards.joint_vel_hinge.weight", False),
    ],
)
def test_a_weight_is_found_under_the_keys_that_configs_use(key, is_weight):
    (term,) = ledger.terms_among(["metrics/reward/joint_vel"], {key: -2})
    assert term.weight == (-2 if is_weight else None)


def test_a_bonus_that_never_pays_needs_a_weight_or_a_name_and_must_be_within_reach():
    rows, terms = walking(is_trained=False)
    terms["air_time"] = terms["success"] = np.zeros((STEPS, ENVS))
    found = severities(explained(rows, terms, {"success": 10}))
    assert found == {"never_pays/air_time": "warning", "never_pays/success": "note"}
    assert explained(rows, terms, {"air_time": 0, "success": 0}) == {}
    found = severities(explained(rows, terms, {"success": 10}, has_settings=False))
    assert found == {"never_pays/success": "note"}


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_narrow_kernel_never_pays(is_trained):
    found = explained(*walking(1e-4, is_trained=is_trained))
    assert "too narrow" in found["never_pays/tracking"].text


@pytest.mark.parametrize(
    ("name", "is_trained", "count"), [("pose", True, 1), ("pose", False, 0), ("lift", True, 0)]
)
def test_another_kernel_must_pay_only_once_it_is_within_reach(name, is_trained, count):
    rows, terms = walking(is_trained=is_trained)
    terms[name] = np.exp(-10 - 50 * terms["slip"])
    assert len(explained(rows, terms, {name: 1})) == count


@pytest.mark.parametrize("name", ["action_rate", "tracking"])
def test_the_rows_show_a_wrong_sign_whatever_the_term_is_called(name):
    rows, terms = walking()
    terms["x"] = terms.pop(name)
    found = explained(rows, terms, {"x": -WEIGHTS[name]}, has_settings=False)
    assert severities(found) == {"wrong_sign/x": "fault"}


def test_a_penalty_that_pays_is_known_by_its_name_or_its_weight():
    rows, terms = walking()
    assert list(explained(rows, terms, {"slip": 0.1}, are_raw=True)) == ["wrong_sign/slip"]
    terms["x"] = -terms.pop("slip")
    assert "two minus signs" in explained(rows, terms, {"x": -0.1})["wrong_sign/x"].text


def test_other_conventions_of_sign_are_healthy():
    rows, terms = walking()
    terms["action_rate"], terms["slip"] = np.exp(-terms["action_rate"] * 9), -terms["slip"]
    terms["tracking"] = np.log(terms["tracking"])
    terms["no_collision"] = terms["air_time"]
    assert explained(rows, terms, {"action_rate": 0.1, "slip": 0.1, "no_collision": 1}) == {}


def test_a_term_swamps_the_rest_unless_it_is_the_task():
    rows, terms = walking()
    found = explained(rows, terms, {"slip": -100}, floor=0)["swamps/slip"]
    others = sum(abs(WEIGHTS[n]) * terms[n].mean() for n in terms if n != "slip")
    assert found.values["ratio"] == pytest.approx(100 * terms["slip"].mean() / others, rel=0.1)
    assert explained(rows, terms, {"tracking": 100}) == {}
    terms["alive"] = np.ones((STEPS, ENVS))
    assert list(explained(rows, terms, {"alive": 100})) == ["swamps/alive"]
    terms = {"distance": terms["slip"], "alive": terms["alive"]}
    assert explained(rows, terms, {"distance": -100, "alive": 0.1}) == {}


@pytest.mark.parametrize(("is_trained", "severity"), [(True, "warning"), (False, "note")])
def test_a_reward_that_many_penalties_clip_is_ordinary_only_for_noise(is_trained, severity):
    rows, terms = walking(is_trained=is_trained)
    costs = dict(zip("abcd", np.random.default_rng(1).uniform(0, 1, (4, STEPS, ENVS)), strict=True))
    weights = dict.fromkeys(costs, -1)
    assert severities(explained(rows, terms | costs, weights, floor=0)) == {"clipped": severity}
    assert explained(rows, terms | costs, weights) == {}


def test_a_spike_is_found_at_its_row_and_a_bonus_or_a_last_penalty_is_none():
    rows, terms = walking()
    terms["success"], terms["termination"] = np.zeros((2, STEPS, ENVS))
    terms["success"][30, 2] = terms["termination"][50, 3] = rows["done"][50, 3] = 1
    weights = {"success": 5000, "termination": -2000}
    assert explained(rows, terms, weights) == {}
    terms["slip"][70, 5] = 31_415
    (spike,) = explained(rows, terms, weights).values()
    assert (spike.topic, spike.env, spike.step) == ("spike/slip", 5, 70)


@pytest.mark.parametrize(("value", "count"), [(100, 0), (-1e6, 1), (1e6, 1), (-271.8, 1)])
def test_without_terms_a_round_bonus_is_no_spike(value, count):
    rows, terms = walking()
    reward = DT * terms["tracking"]
    reward[70, 5] += value
    assert len(of_reward(bs.from_arrays(MODEL, dt=DT, reward=reward, **rows))) == count


def test_a_spike_that_no_clip_has_is_found_in_the_curves(tmp_path):
    table = logged.rows(600)
    for name in ("reward", "metrics/reward/speed"):
        table[name][100, 3] = 1e5
    assert 96 <= of_reward(logged.log(tmp_path, table))["spike/speed"].step <= 100


@pytest.mark.parametrize(("slope", "severity"), [(0, "warning"), (1, "note")])
def test_a_goal_that_is_never_reached_counts_once_the_policy_has_stalled(tmp_path, slope, severity):
    table = logged.rows(2000)
    table["metrics/reward/success"] = 0 * table["reward"]
    for name in ("reward", "metrics/reward/speed"):
        table[name] += slope * np.linspace(0, 2, 2000, dtype=np.float32)[:, None]
    with bs.Probe(logged.MODEL, dt=DT, log=tmp_path) as probe:
        probe.tag(settings={"reward": {"success": 5.0}})
        logged.record(probe, table)
    assert severities(of_reward(bs.Run(tmp_path))) == {"never_pays/success": severity}


def shortening(pay, last=0.0, name="termination/fell_over", hazards=(0.01, 0.08)):
    """Returns rows whose episodes end ever more often, with a reward for a step and for the end."""
    random = np.random.default_rng(0)
    done = random.random((1200, 32)) < np.geomspace(*hazards, 1200)[:, None]
    reward = pay + last * done + random.normal(0, 0.05, done.shape)
    return {"qpos": np.zeros((1200, 32, 1)), "reward": reward, "done": done, name: done}


@pytest.mark.parametrize("every", [200, 2000])
def test_a_policy_that_learns_to_fall_sooner_is_named(tmp_path, every):
    found = logged.log(tmp_path, shortening(-1), log_every=every).explain()
    (first,) = (each for each in found if each.kind in ("reward", "dip"))
    assert (first.key, first.severity) == ("reward/quitting_pays", "warning")
    assert "fell_over" in first.text and 10 < first.values["length"] < 20


@pytest.mark.parametrize(("name", "last"), [("termination/off_the_rail", 0.5), ("other", 0.1)])
def test_a_last_step_that_costs_a_little_less_is_no_success(tmp_path, name, last):
    run = logged.log(tmp_path, shortening(-1, last, name), log_every=200)
    assert list(of_reward(run)) == ["quitting_pays"]


def test_quitting_shows_in_a_long_recording():
    assert list(of_reward(bs.from_arrays(logged.MODEL, dt=DT, **shortening(-1)))) == [
        "quitting_pays"
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"pay": 1},
        {"pay": -1, "hazards": (0.04, 0.04)},
        {"pay": -1, "name": "is_success"},
        {"pay": -1, "name": "termination/reached_goal"},
        {"pay": -1, "name": "other", "last": 10},
    ],
)
def test_episodes_that_end_in_success_or_earn_less_are_no_quitting(tmp_path, options):
    assert of_reward(logged.log(tmp_path, shortening(**options), log_every=200)) == {}


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0, 1e300])
def test_rows_without_usable_numbers_have_no_finding(value):
    rows, _ = walking()
    same = np.full((STEPS, ENVS), value)
    history = bs.from_arrays(MODEL, dt=DT, reward=same, metrics={"reward": {"a": same}}, **rows)
    assert of_reward(history) == {}


def test_the_cost_of_a_sines_rate_does_not_pay_for_its_size():
    rows, terms = walking()
    phases = np.arange(STEPS)[:, None, None] / 16 + np.arange(ENVS)[:, None] + [0, 0.5]
    rows["action"] = np.sin(phases)
    terms["action_rate"] = (np.diff(rows["action"], axis=0, prepend=0) ** 2).sum(axis=2)
    assert explained(rows, terms, has_settings=False) == {}


def test_without_weights_a_bonus_that_is_always_0_is_known_by_its_name():
    rows, terms = walking()
    terms["tracking"] *= 0
    found = explained(rows, terms, has_settings=False)
    assert severities(found) == {"never_pays/tracking": "warning"}

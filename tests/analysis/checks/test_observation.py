"""The check of the policy's inputs, with faults planted in a real robot's observations."""

import dataclasses

import numpy as np
import pytest

from batchstudio.analysis.checks.observation import observation
from batchstudio.history.setup import TrainingSetup
from tests.support import walker, walker_obs
from tests.support.walker_obs import clean, flat, noisy, older

OWN_NAMES = {
    "speed": "base_lin_vel",
    "gyro": "base_ang_vel",
    "down": "projected_gravity",
    "angles": "joint_pos",
    "rates": "joint_vel",
    "previous": "actions",
    "wish": "command",
}
POLICIES = pytest.mark.parametrize("policy", ["random", "trot"])
NAMED = pytest.mark.parametrize("is_named", [False, True])


def findings(rows, terms, is_named=False, setup=None, **more):
    history = walker.history(rows, **(more or {"obs": flat(terms)}))
    names = [f"{OWN_NAMES.get(k, k)}.{i}" for k, v in terms.items() for i in range(v.shape[2])]
    history.store.origin = dataclasses.replace(
        history.store.origin,
        components={"obs": names} if is_named else {},
        setup=setup or TrainingSetup(),
    )
    return list(observation(history))


def topics(*arguments, **options):
    return [each.topic for each in findings(*arguments, **options)]


def constant(*values):
    return np.broadcast_to(np.array(values, float), (100, 10, len(values)))


@NAMED
@pytest.mark.parametrize("policy", ["random", "trot", "still"])
@pytest.mark.parametrize("level", [0, 1, 2])
def test_stock_noise_and_healthy_constants_are_quiet(policy, level, is_named):
    rows, rng = walker_obs.rows(policy), np.random.default_rng(0)
    terms = noisy(clean(rows), level, speed=0.5 * level)
    assert not topics(rows, terms, is_named)
    extras = {
        "height_scan": 0.3 + level * rng.uniform(-0.1, 0.1, (100, 10, 24)),
        "goal_pos": np.broadcast_to(rng.normal(size=(10, 3)), (100, 10, 3)),
        "contact": rng.random((100, 10, 4)) < 0.002,
        "padding": constant(0, 0, 0),
    }
    assert not topics(rows, terms | extras, is_named)
    # Most policies that are deployed get no linear velocity.
    del terms["speed"]
    assert not topics(rows, terms | {"padding": extras["padding"]}, is_named)
    for fixed in (constant(0.5, 0, 0), constant(0, 0, 0)):
        assert not topics(rows | {"command": fixed}, terms | {"wish": fixed}, is_named)
    unrecorded = {name: each for name, each in rows.items() if name != "command"}
    assert not topics(unrecorded, {"wish": terms.pop("wish")} | terms, is_named)


@NAMED
@POLICIES
@pytest.mark.parametrize(
    ("term", "quantity"),
    [
        ("speed", "base_lin_vel"),
        ("gyro", "base_ang_vel"),
        ("down", "gravity"),
        ("angles", "joint_pos"),
        ("rates", "joint_vel"),
        ("previous", "last_action"),
    ],
)
def test_a_term_of_zeros_is_dead(term, quantity, policy, is_named):
    rows = walker_obs.rows(policy)
    terms = noisy(clean(rows))
    (finding,) = findings(rows, terms | {term: 0 * terms[term]}, is_named)
    assert finding.topic == f"dead/{quantity}"
    assert finding.severity == ("fault" if is_named else "warning")
    assert quantity in finding.text
    assert not flat(terms | {term: 0 * terms[term]})[..., finding.component].any()


@NAMED
@POLICIES
def test_other_ways_to_be_dead(policy, is_named):
    rows = walker_obs.rows(policy)
    terms = noisy(clean(rows))

    def held(name, steps):
        return {name: terms[name][np.arange(100) // steps * steps]}

    def topics_with(changed):
        return topics(rows, terms | changed, is_named)

    assert topics_with(noisy({"gyro": constant(0, 0, 0)})) == ["dead/base_ang_vel"]
    assert topics_with({"down": constant(0, 0, -1)}) == ["dead/gravity"]
    assert topics_with(held("angles", 50)) == ["dead/joint_pos"]
    assert topics_with(held("rates", 10)) == ["dead/joint_vel"]
    assert topics_with({"rates": terms["rates"] * (np.arange(8) != 3)}) == ["dead/joint_vel"]
    assert topics_with({k: v for name in terms for k, v in held(name, 50).items()}) == ["dead/all"]
    assert topics_with(held("rates", 2)) == []
    assert topics_with({"rates": older(terms["rates"], 3)}) == []


@NAMED
def test_a_command_that_is_given_but_not_observed(is_named):
    rows = walker_obs.rows()
    terms = noisy(clean(rows)) | {"wish": constant(0, 0, 0)}
    assert topics(rows, terms, is_named) == ["dead/command"]


@NAMED
@POLICIES
@pytest.mark.parametrize("widths", [{"angles": 0.3}, {"rates": 15}, {"gyro": 50}, {"level": 20}])
def test_too_much_noise_is_one_finding(widths, policy, is_named):
    rows = walker_obs.rows(policy)
    (finding,) = findings(rows, noisy(clean(rows), **widths), is_named)
    assert (finding.topic, finding.severity) == ("noise", "warning")
    if "level" not in widths:
        assert finding.values["noise"] == pytest.approx(max(widths.values()) / 3**0.5, rel=0.25)


@NAMED
@pytest.mark.parametrize(
    ("factors", "topic", "with_normaliser"),
    [
        ({"angles": 57.2958, "rates": 57.2958}, "scale/degrees", "warning"),
        ({"speed": 1000}, "scale/millimetres", "warning"),
        ({"rates": 20}, "scale", "note"),
        ({"gyro": 100}, "scale", "warning"),
        ({"rates": 1e-4}, "scale", "warning"),
        ({"rates": 0.05, "speed": 2, "gyro": 0.25, "angles": 10}, None, None),
    ],
)
def test_wrong_scales(factors, topic, with_normaliser, is_named):
    rows = walker_obs.rows()
    terms = {name: factors.get(name, 1) * each for name, each in noisy(clean(rows)).items()}
    found = findings(rows, terms, is_named)
    assert [(f.topic, f.severity) for f in found] == [(topic, "warning")] * bool(topic)
    setup = TrainingSetup(settings={"ppo.normalize_observations": True})
    found = findings(rows, terms, is_named, setup)
    assert [each.severity for each in found] == [with_normaliser] * bool(topic)


def test_a_tight_clip_but_no_saturated_action():
    rows = walker_obs.rows()
    terms = noisy(clean(rows))
    (finding,) = findings(rows, terms | {"rates": np.clip(terms["rates"], -0.5, 0.5)})
    assert (finding.topic, finding.values["limit"]) == ("clipped", 0.5)
    assert not topics(rows, terms | {"rates": np.clip(terms["rates"], -5, 5)})
    actions = np.clip(5 * rows["action"], -1, 1)
    assert not topics(rows | {"action": actions}, terms | {"previous": actions})


def test_past_errors_of_random_targets_are_not_taken_for_dead_velocities():
    rows = walker_obs.rows()
    terms = noisy(clean(rows))
    error = older(rows["qpos"][..., 7:] - rows["ctrl"], 2) ** 3
    assert not topics(rows, terms | {"rates": error})


def test_a_scan_that_moves_a_little_with_the_joints_is_no_noisy_copy_of_them():
    rows = walker_obs.rows()
    terms = clean(rows)
    scan = 0.03 * terms["angles"] + np.random.default_rng(0).uniform(-0.02, 0.02, (100, 10, 8))
    assert not topics(rows, noisy(terms) | {"scan": scan})


def test_one_axis_of_a_position_is_dead():
    rows = walker_obs.rows()
    obs = {OWN_NAMES[name]: each for name, each in noisy(clean(rows)).items()}
    way = np.sin(9 * rows["qpos"][..., 7:10])
    assert not topics(rows, {}, obs=obs | {"foot_to_ball": way})
    assert topics(rows, {}, obs=obs | {"foot_to_ball": way * [1, 1, 0]}) == ["dead/foot_to_ball"]


def test_a_position_in_the_world_but_not_one_in_the_env():
    rows = dict(walker_obs.rows())
    own = rows["qpos"][..., :3]
    origins = np.stack([2 * (np.arange(10) % 4), 2 * (np.arange(10) // 4), np.zeros(10)], axis=1)
    terms = noisy(clean(rows))
    assert not topics(rows, terms | {"place": own})
    rows["qpos"] = np.dstack([own + origins, rows["qpos"][..., 3:]])
    assert not topics(rows, terms | {"place": own})
    assert topics(rows, terms | {"place": own + origins}) == ["world_position"]


def test_only_what_the_policy_reads_counts():
    rows = walker_obs.rows()
    terms = noisy(clean(rows))
    good, bad = flat(terms), flat(terms | {"angles": 57.3 * terms["angles"]})
    assert not topics(rows, terms, obs={"state": good, "privileged_state": bad})
    assert topics(rows, terms, obs={"state": bad, "privileged_state": good})
    reads_first = TrainingSetup(policy_obs=("obs/first",))
    assert not topics(rows, terms, setup=reads_first, obs={"first": good, "second": bad})
    assert topics(rows, terms, setup=reads_first, obs={"first": bad, "second": good})


def test_terms_that_are_channels_of_their_own():
    rows = walker_obs.rows()
    obs = {OWN_NAMES[name]: each for name, each in noisy(clean(rows)).items()}
    assert not topics(rows, {}, obs=obs | {"target_vel": constant(0, 0, 0)})
    (finding,) = findings(rows, {}, obs=obs | {"joint_vel": 0 * obs["joint_vel"]})
    assert (finding.severity, finding.channel) == ("fault", "obs/joint_vel")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [1, 3, 100])
@pytest.mark.parametrize("kept", [("qpos",), ("qpos", "qvel", "done", "action")])
def test_odd_rows_are_quiet(steps, kept):
    rows = {name: walker_obs.rows()[name][:steps, :1] for name in kept}
    for obs in (rows["qpos"][..., 7:], np.full((steps, 1, 9), np.nan), rows["qpos"][..., 2]):
        assert not topics(rows, {}, obs=obs)
    assert not topics(rows | {"qpos": np.nan * rows["qpos"]}, {}, obs=rows["qpos"])
    assert not topics(rows | {"done": np.ones((steps, 1), bool)}, {}, obs=rows["qpos"])


def test_a_command_of_0_is_not_taken_for_another_quantity_of_its_size():
    rows = walker_obs.rows("trot")
    terms = clean(rows) | {"wish": constant(0, 0, 0)}
    del terms["down"]
    assert not topics(rows | {"command": terms["wish"]}, terms)

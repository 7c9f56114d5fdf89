"""Where a NaN began, what it advises, and the rows in which the engine dropped something."""

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.schema.state import Health
from tests.analysis.test_explain import ENVS, MODEL, STEPS, explained, healthy, places
from tests.support.findings import place


@pytest.mark.parametrize(
    ("channel", "index", "component"),
    [("obs", [3], 3), ("action", [1], "elbow"), ("qvel", [2], "lift"), ("reward", [], None)],
)
def test_one_bad_number_is_found(channel, index, component):
    arrays = healthy()
    arrays[channel][40, 7, *index] = np.nan
    assert places(explained(arrays)) == [("not_finite", 7, 40, channel, component)]
    assert explained(arrays, env=6) == []


def test_within_a_row_the_action_comes_first_and_the_reward_last():
    arrays = healthy()
    for channel in ("reward", "obs", "qpos", "action"):
        arrays[channel][40, 7] = np.nan
        assert [finding.channel for finding in explained(arrays)] == [channel]


def test_an_observation_that_came_first_is_named_and_the_rest_follows_from_it():
    arrays = healthy()
    arrays["obs"][40:, 7, 3] = arrays["action"][41:, 7] = arrays["qpos"][41:, 7] = np.nan
    arrays["action"][45:] = arrays["qpos"][45:] = np.nan
    (finding,) = explained(arrays)
    assert place(finding) == ("not_finite", 7, 40, "obs", 3)
    assert "state followed at step 41" in finding.text and "39 envs" in finding.text
    assert "weights are the likely cause" not in finding.text
    (of_another,) = explained(arrays, env=2)
    assert place(of_another)[:4] == ("not_finite", 2, 45, "action") and "env 7" in of_another.text


def test_the_weights_are_blamed_only_where_every_action_turns_at_once():
    arrays = healthy()
    arrays["action"][45:, :3] = np.nan
    assert "weights" not in explained(arrays)[0].text
    arrays["action"][45:] = np.nan
    (finding,) = explained(arrays)
    assert finding.step == 45 and "weights are the likely cause" in finding.text
    del arrays["obs"]
    assert "likely cause" not in explained(arrays)[0].text


def test_each_origin_has_a_finding_and_the_earliest_comes_first():
    arrays = healthy()
    arrays["qpos"][60:, 2] = arrays["obs"][30, [9, 11], 0] = np.nan
    found = explained(arrays)
    assert places(found) == [
        ("not_finite", 9, 30, "obs", 0),
        ("not_finite", 2, 60, "qpos", "shoulder"),
    ]
    assert "2 envs went bad" in found[0].text


def test_dropped_contacts_are_found_with_the_option_that_mends_them():
    history = bs.from_arrays(MODEL, **healthy())
    history.store._rows["health"][20:23, 5] = Health.CONSTRAINTS_DROPPED
    (finding,) = history.explain()
    assert place(finding)[:3] == ("dropped", 5, 20)
    assert (finding.severity, finding.values) == ("fault", {"rows": 3, "envs": 1})
    assert "3 rows of 1 env" in finding.text and "njmax" in finding.text


def test_a_signal_that_keeps_turning_does_not_hide_a_later_fault():
    arrays = healthy()
    arrays["obs"][2:90:2, 3, 1] = arrays["qvel"][95, 7, 0] = np.nan
    found = [each for each in explained(arrays) if each.kind == "not_finite"]
    assert [(each.env, each.step) for each in found] == [(3, 2), (7, 95)]
    assert "The same signal went bad at 43 other steps" in found[0].text


def test_an_env_whose_action_followed_another_envs_nan_points_at_that():
    arrays = healthy()
    arrays["obs"][20, 3, 1] = arrays["action"][30:] = np.nan
    text = explained(arrays, env=5)[0].text
    assert "at step 20, obs[1] of env 3 turned NaN" in text and "weights" not in text


def test_divergences_of_any_joint_are_one_fault():
    arrays = healthy()
    for step in range(10, 90):
        arrays["qvel"][step, step % ENVS, step % 3] = 1e12
        arrays["done"][step, step % ENVS] = True
    (finding,) = [each for each in explained(arrays) if each.kind == "not_finite"]
    assert (finding.topic, finding.step) == ("state", 10) and "79 other steps" in finding.text


@pytest.mark.parametrize("channel", ["obs", "reward"])
@pytest.mark.parametrize("step", [0, 31])
def test_a_nan_at_an_episodes_start_is_a_division_and_not_the_resets_fault(channel, step):
    arrays = healthy()
    arrays["done"][30, 7], arrays[channel][step, 7] = True, np.nan
    text = explained(arrays)[0].text
    assert "divides by zero or normalises a zero vector" in text and "reset" not in text
    arrays["qpos"][step, 7] = np.nan
    text = explained(arrays)[0].text
    assert "divides" not in text and ("reset" in text) == (step == 0)


@pytest.mark.parametrize("channel", ["command", "qvel"])
def test_an_input_that_has_just_become_zero_is_named(channel):
    arrays = healthy() | {"command": np.ones((STEPS, ENVS, 3))}
    arrays["obs"][40, 7, 1] = np.nan
    assert "exactly 0" not in explained(arrays)[0].text
    arrays[channel][40, 7] = 0
    assert f"its {channel} was exactly 0" in explained(arrays)[0].text
    del arrays[channel]
    assert "exactly 0" not in explained(arrays)[0].text


def test_a_nan_after_a_huge_action_points_at_that():
    arrays = healthy()
    arrays["action"][39, 7], arrays["action"][40, 7] = 1e30, np.inf
    (finding,) = [each for each in explained(arrays) if each.kind == "not_finite"]
    assert "had reached 1e+30" in finding.text and "division" not in finding.text


def test_a_run_has_one_finding_for_all_incidents_with_the_checkpoint_before_the_first(tmp_path):
    arrays = healthy()
    arrays["obs"][[30, 50, 70], [3, 4, 5], 1] = np.nan
    with bs.Probe(MODEL, dt=0.02, log=tmp_path, log_every=20) as probe:
        for step in range(STEPS):
            probe.tag(checkpoint="early.pt" if step < 40 else "late.pt")
            probe.record({name: each[step] for name, each in arrays.items()})
    (finding,) = [each for each in bs.Run(tmp_path).explain() if each.kind == "not_finite"]
    assert (finding.env, finding.step, finding.values["checkpoint"]) == (3, 30, "early.pt")
    assert "from step 30 to step 70" in finding.text and "early.pt" in finding.text

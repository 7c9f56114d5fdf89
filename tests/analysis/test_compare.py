"""`compare`, against SciPy's tests and against changes that are planted."""

import json

import mujoco
import numpy as np
import pytest
from scipy import stats

import batchstudio as bs
from batchstudio import cli
from batchstudio.analysis import compare
from batchstudio.api.source_factory import SourceFactory
from batchstudio.overlays.registry import Choice
from tests.support import logged
from tests.support.logged import MODEL
from tests.support.tasks import bare_arm

STEPS, ENVS = 40, 30


def arrays(seed=0):
    rng = np.random.default_rng(seed)
    speed, alive = rng.normal(1, 0.3, (2, 1, ENVS)) + rng.normal(0, 0.1, (2, STEPS, ENVS))
    qpos = np.tile(rng.normal(size=(ENVS, 1)), (STEPS, 1, 1))
    return {"qpos": qpos, "speed": speed, "alive": alive, "done": np.zeros((STEPS, ENVS), bool)}


def history(qpos, speed, alive, done, dt=0.02):
    terms = {"reward": {"speed": speed, "alive": alive}}
    return bs.from_arrays(MODEL, qpos=qpos, reward=speed + alive, done=done, metrics=terms, dt=dt)


@pytest.fixture
def pair():
    """Envs 4 to 23 are slower from step 10 + env on. Env 7 is far slower, 9 falls, and 2 gains."""
    first, second = arrays(), arrays()
    for env in (2, *range(4, 24)):
        second["qpos"][10 + env :, env] += 0.3
        second["speed"][10 + env :, env] += {2: 0.1, 7: -2}.get(env, -0.3)
    second["done"][30, 9] = True
    return history(**first), history(**second)


def test_paired_runs_give_the_difference_its_interval_and_the_envs(pair):
    found = bs.compare(*pair)
    a, b = (each.read("reward").mean(axis=0) for each in pair)
    assert found.paired and found.reward.difference == pytest.approx((b - a).mean())
    assert found.reward[3:] == pytest.approx(tuple(stats.ttest_rel(b, a).confidence_interval()))
    assert found.failures[:2] == (0, 1 / ENVS) and not found.failures.is_clear
    assert list(found.terms) == ["speed"]
    assert [hit.env for hit in found.worse] == [7, 4, 5, 6, *range(8, 24)]
    assert all(hit.step == 10 + hit.env for hit in (*found.worse, *found.better))
    assert found.better == [(2, 12, pytest.approx(0.1 * 28 / STEPS))]
    assert "env 7: -1.15, from step 17" in str(found)


def test_a_history_does_not_differ_from_itself(pair):
    found = bs.compare(pair[1], pair[1])
    assert (found.worse, found.better, found.terms, found.reward[2:]) == ([], [], {}, (0, 0, 0))
    assert not found.reward.is_clear and not found.failures.is_clear


def test_runs_that_start_elsewhere_or_have_other_envs_are_unpaired_and_it_says_so(pair):
    other = history(**arrays(1))
    found = bs.compare(pair[0], other)
    a, b = (each.read("reward").mean(axis=0) for each in (pair[0], other))
    welch = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert found.reward[3:] == pytest.approx(tuple(welch))
    assert (found.paired, found.worse) == (False, [])
    assert "unpaired, because their envs do not have the same states at step 0" in str(found)
    assert "no env in common" in bs.compare(pair[0].snapshot([0, 1]), pair[1].snapshot([2])).note
    some = bs.compare(pair[0], pair[1].snapshot([2, 7, 28], range(5, 30)))
    assert (some.num_envs, some.steps, some.worse[0][:2]) == ((3, 3), range(5, 30), (7, 17))
    with pytest.raises(bs.Error, match="same control rate"):
        bs.compare(pair[0], history(**arrays(), dt=0.01))


@pytest.mark.parametrize("paired", [True, False])
def test_the_interval_of_the_failures_has_the_true_difference_19_times_in_20(paired):
    draws = np.random.default_rng(0).random((2000, 2, 40)) < [[0.05], [0.2]]
    found = [compare.difference_of_shares(a, b, paired) for a, b in draws]
    assert 0.93 < np.mean([each.low <= 0.15 <= each.high for each in found]) < 0.98


def test_two_seeded_runs_stay_paired_when_their_rings_have_moved_on(cartpole):
    idle = bs.Simulation("cartpole", backend="mujoco", policy="zero", num_envs=20, history=2.0)
    for sim in (cartpole, idle):
        sim.step(130)
    found = bs.compare(cartpole, idle)
    assert found.paired and found.failures.low > 0.5 and found.reward.high < 0


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_env_with_one_bad_number_still_counts(paired, bad):
    first, second = arrays(), arrays(0 if paired else 1)
    second["speed"][:, :24] -= 0.9
    second["speed"][:, 24:] += 0.05
    second["speed"][17, :24] = bad
    found = bs.compare(history(**first), history(**second))
    means = np.ma.masked_invalid(second["speed"] + second["alive"]).mean(axis=0)
    assert found.paired == paired and found.reward.b == pytest.approx(means.mean())
    assert found.reward.high < 0 and found.terms["speed"].high < 0
    assert "bad number in 0 envs of the first and 24 of the second" in str(found)
    assert {hit.env for hit in found.worse} == set(range(24) if paired else ())


@pytest.mark.parametrize("since", [0, 5])
def test_an_env_that_stays_bad_earns_nothing(since):
    first, second = arrays(), arrays()
    second["speed"] += 0.05
    second["speed"][since:, :24] = np.nan
    found = bs.compare(history(**first), history(**second))
    earned = np.nansum(second["speed"] + second["alive"], axis=0)
    counts = np.where(np.arange(ENVS) < 24, STEPS - 1, STEPS)
    assert found.reward.b == pytest.approx((earned / counts).mean()) and found.reward.high < 0


def test_where_rewards_are_costs_an_env_gains_nothing_by_staying_bad():
    first, second = arrays(), arrays()
    for each in (first, second):
        each["speed"] -= 3 + np.arange(STEPS)[:, None]
    second["speed"][20:] = np.nan
    assert bs.compare(history(**first), history(**second)).reward.high < 0


@pytest.mark.parametrize("qpos", [np.nan, 5.0])
def test_envs_that_differ_already_at_the_first_step_are_not_left_out(qpos):
    first, second = arrays(), arrays()
    second["speed"] += 0.05
    second["speed"][:, :12] -= 1
    second["qpos"][0, :12] = qpos
    found = bs.compare(history(**first), history(**second))
    assert found.paired and found.num_envs == (ENVS, ENVS) and found.reward.high < 0
    assert {hit.env for hit in found.worse} == set(range(12))
    assert "12 of the pairs differ already at step 0" in found.note


def test_what_python_prints_has_no_escape_sequences():
    name, values = "red\x1b[31m", np.arange(STEPS * ENVS).reshape(STEPS, ENVS)
    model = mujoco.MjSpec.from_string(logged.XML)
    model.modelname = name
    given = {"qpos": arrays()["qpos"], "dt": 0.02, "obs": {name: np.where(values, 0, np.nan)}}
    a, b = (bs.from_arrays(model, metrics={"reward": {name: values + k}}, **given) for k in (0, 9))
    for printed in (bs.compare(a, b), a, a.explain()[0]):
        assert r"red\x1b[31m" in str(printed)


def test_the_reward_of_a_diverged_state_is_no_gain():
    second = arrays()
    second["qpos"][20], second["speed"][20] = 1e12, 1e12
    assert abs(bs.compare(history(**arrays()), history(**second)).reward.difference) < 0.01


def test_envs_that_the_user_saved_are_compared(tmp_path):
    with bs.Probe(MODEL, dt=logged.DT) as probe:
        logged.record(probe, logged.rows(20))
        probe.history().save(tmp_path / "some.zip", envs=[1, 4, 9])
    some = bs.open(tmp_path / "some.zip")
    assert bs.compare(some, some).num_envs == (3, 3)


def test_the_command_prints_json(pair, tmp_path, capsys):
    for each, name in zip(pair, "ab", strict=True):
        each.save(tmp_path / name)
    assert cli.main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["worse"][0] == {"env": 7, "step": 17, "value": pytest.approx(-1.15)}


def test_the_window_has_the_ghost_both_curves_and_the_difference(pair, show):
    window = show(SourceFactory(*pair))
    heat_map = window.open_panel("batch").heat_map
    window.until(lambda: heat_map.query.result)
    assert heat_map.query.result.ranked[0].tolist()[::2] == (7, pytest.approx(-1.15))
    window.controls.jump(7, 20)
    plots = window.open_panel("plots")
    window.until(lambda: plots.query.result and plots.query.result_key[0] == 7)
    own, ghost = plots.query.result[plots.plots[0]].series
    for series, each in zip((own, ghost), pair, strict=True):
        np.testing.assert_allclose(series.values, each.read("reward", 7).ravel())
    assert "ghost" in window.controls.overlays.names
    (shape,) = Choice.parse(["ghost"]).draw(window.controls.history.frame(7, 20)).shapes
    assert shape.start == pytest.approx(pair[1].frame(7, 20).data.geom_xpos[1])


@pytest.mark.parametrize(("noise", "paired"), [(0.1, True), (5.0, False)])
def test_once_the_start_is_gone_envs_are_paired_only_if_they_were_reset_alike(noise, paired):
    options = {"backend": "mujoco", "num_envs": 3, "history": 0.1}
    a = bs.Simulation(bare_arm(), reset_noise=0.1, **options)
    b = bs.Simulation(bare_arm(), reset_noise=noise, policy="random", **options)
    a.step(30)
    b.step(30)
    found = bs.compare(a, b)
    assert (found.paired, "paired by their seed" in found.note) == (paired, paired)

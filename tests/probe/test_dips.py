"""Which falls of a curve are dips, and what `explain` says of one."""

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.ring import packing, queries
from batchstudio.probe.dips import DipFinder
from tests.support import logged
from tests.support.findings import of_run, place

STEPS = np.arange(20_000)
ENVS = 64


def dips_of(reward, lengths=None, truncated=0):
    """Takes the batch's mean reward in each step, and the length of the episode that ends in it."""
    row = {"reward": "f", "episode_step": "i", "done": "?", "truncated": "?", "health": "B"}
    columns = queries.total_columns(packing.layout_of({n: np.zeros(1, t) for n, t in row.items()}))
    by_step = np.zeros((len(reward), 2, columns.squared_length + 1))
    by_step[:, 1] = ENVS
    by_step[:, 0, columns.curves["reward"]] = reward * ENVS
    by_step[:, 0, columns.curves["truncated"]] = truncated * ENVS
    lengths = np.zeros(len(reward)) if lengths is None else lengths
    by_step[:, :, columns.curves[queries.EPISODE_LENGTH]] = np.c_[lengths, lengths > 0]
    by_step[:, 0, columns.squared_length] = lengths**2
    finder, found = DipFinder(columns, ENVS), {}
    for start in range(0, len(reward), 125):
        for dip in finder.add(range(len(reward))[start:][:125], by_step[start:][:125]):
            found[dip.step] = dip
    return list(found.values())


def noise(seed, size=1.0):
    return size * np.random.default_rng(seed).normal(size=len(STEPS))


@pytest.mark.parametrize("seed", range(3))
def test_noise_and_learning_have_no_dip(seed):
    rng = np.random.default_rng(seed)
    for reward in (
        1 + noise(seed, 0.5),
        noise(seed),
        -2 + noise(seed, 0.3),
        np.tanh(STEPS / 3000) + noise(seed, 0.1),
        5 * np.exp(-STEPS / 20) + noise(seed, 0.1),
        (rng.random(len(STEPS)) < 0.01) * 1.0,
    ):
        assert dips_of(reward, rng.exponential(100, len(STEPS))) == []


def test_a_reward_that_starts_low_in_each_episode_has_no_dip_until_it_is_lower_still():
    reward, ends = np.minimum(STEPS % 1000 / 150, 1) + noise(0, 0.01), STEPS % 1000 == 999
    assert dips_of(reward, truncated=ends) == []
    reward[9000:9040] = -1
    assert [dip.step for dip in dips_of(reward, truncated=ends)] == [9000]


@pytest.mark.parametrize("trough", [120, 600])
def test_a_fall_at_the_same_phase_of_each_episode_is_a_dip_only_in_the_first(trough):
    phase, ends = STEPS % 1000, STEPS % 1000 == 999
    reward = 1 - 0.6 * (abs(phase - trough - STEPS // 1000 % 3 * 10) < 40) + noise(0, 0.01)
    assert all(dip.step < 1000 for dip in dips_of(reward, truncated=ends))
    reward[9350:9400] -= 1
    assert [dip.step for dip in dips_of(reward, truncated=ends) if dip.step >= 1000] == [9350]


def test_falls_that_keep_coming_are_dips_only_at_first_or_when_they_are_deeper():
    reward = 1 - 0.5 * (STEPS % 400 > 380) + noise(0, 0.01)
    reward[15_100:15_120] = -1
    assert [dip.step for dip in dips_of(reward)] == [381, 781, 1181, 15_100]


def test_a_steady_decline_is_reported_less_and_less_often():
    gaps = np.diff([dip.step for dip in dips_of(1 - STEPS / 2000 + noise(0, 0.01))])
    assert gaps.min() > 500 and gaps[-1] > 3 * gaps[0]


@pytest.mark.parametrize(("level", "low"), [(1.0, 0.6), (-1.0, -2.0), (0.0, -0.5), (300.0, 0.0)])
@pytest.mark.parametrize("length", [8, 100, 5000])
def test_a_dip_is_found_with_its_first_step_and_its_depth(level, low, length):
    reward = level + noise(1, 0.02)
    reward[4003 : 4003 + length] += low - level
    (dip,) = dips_of(reward)
    assert (dip.step, dip.has_recovered) == (4003, length < 5000)
    assert (dip.level, dip.value) == pytest.approx((level, low), abs=0.03)
    assert abs(dip.last - 4002 - length) < 4 or length == 5000


def test_explain_names_the_step_the_term_and_the_reason(tmp_path):
    table = logged.rows(1500, 32, dips=[range(500, 560)], falls=[range(1000, 1100)])
    run = logged.log(tmp_path, table, 2.0)
    reward, length = of_run(run)
    assert place(reward)[:4] == ("dip", 5, 500, "metrics/reward/speed")
    assert "at step 500, and came back after 60 steps" in reward.text
    assert "speed from 1.12 to -0.0312" in reward.text
    assert "alive" not in reward.text and "tripped" not in reward.text
    assert "The mean episode length fell from 40 to" in length.text and "terms" not in length.text
    assert abs(length.step - 1000) < 5 and "in 1,000 steps: tripped from 0 to" in length.text
    clips = [clip for clip in run.clips if clip.why == "dip"]
    assert [{500, 1000} & set(clip.history.steps) for clip in clips] == [{500}, {1000}]


def test_a_collapse_is_a_dip_even_after_brief_falls_as_deep():
    reward = 1 - 0.7 * (STEPS % 1000 > 970) * (STEPS < 4000) - 0.7 * (STEPS >= 5000)
    assert [dip.step for dip in dips_of(reward + noise(0, 0.01))] == [971, 1971, 2971, 5000]


def test_a_second_fall_during_a_dip_is_a_dip_of_its_own():
    reward = 1 - 0.4 * (STEPS >= 1000) + noise(0, 0.01)
    reward[1300:1350] -= 0.5
    first, second = dips_of(reward)
    assert (first.step, second.step, second.last) == (1000, 1300, 1349) and first.last < 1300


def test_a_dip_does_not_begin_before_its_level_was_reached():
    reward = 1 + noise(0, 0.01)
    reward[1000:1100] += 1
    assert [dip.step for dip in dips_of(reward)] == [1100]


def test_a_dip_has_the_trainers_step_of_its_start_and_a_click_in_it_opens_its_clip(tmp_path):
    table = logged.rows(800, dips=[range(490, 620)])
    with bs.Probe(logged.MODEL, history=4.0, dt=logged.DT, log=tmp_path, log_every=300) as probe:
        for step in range(800):
            probe.tag(train_step=10 * step)
            probe.record({name: each[step] for name, each in table.items()})
    run = bs.Run(tmp_path)
    assert "at step 490 (the trainer's step 4,900)" in of_run(run)[0].text
    index = run.reader.read()
    assert [index.nearest_clip(step).why for step in (300, 492, 615)] == ["periodic", "dip", "dip"]


def test_a_damaged_incident_does_not_hide_the_dips(tmp_path):
    run = logged.eventful(tmp_path)
    next(tmp_path.glob("clips/*incident*")).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="An incident is left out"):
        assert [each.kind for each in of_run(run)] == ["dip"]

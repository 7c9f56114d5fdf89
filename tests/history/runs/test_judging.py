"""Which shapes of a curve are dips, and where each begins."""

import numpy as np
import pytest
from scipy import signal

from batchstudio.history.runs import dips, fine_curves
from batchstudio.history.runs.run_parts import Part

STEPS = np.arange(20_000)
LEARNT = 1 - np.exp(-STEPS / 3000)
SWING_UP = np.minimum(STEPS % 1000 / 150, 1)
ENVS = 64


def dips_of(reward, rng, spread=0.2, episode=None, parts=()):
    """Takes the batch's reward in each step. All envs restart together after each `episode`."""
    means = reward.reshape(-1, 8).mean(axis=1, keepdims=True)
    rewards = means + spread / 8**0.5 * rng.normal(size=(len(means), ENVS))
    begun = np.arange(len(reward)) % (episode or len(reward)) == 0
    curves = fine_curves.of_rewards(rewards) | {fine_curves.BEGUN: begun.reshape(-1, 8).mean(1)}
    fine = fine_curves.FineCurves(8 * np.arange(len(means)), np.full(len(means), ENVS), curves)
    return dips.found_in(fine, [Part(0, len(reward), 1, {}), *parts])


def wandering(rng, steps):
    kept = np.exp(-1 / steps)
    return signal.lfilter([1], [1, -kept], rng.normal(size=len(STEPS)) * np.sqrt(1 - kept**2))


def during(first, stop=np.inf):
    return (first <= STEPS) & (stop > STEPS)


HEALTHY = {
    "a plateau near 0": lambda rng: dips_of(0.02 * wandering(rng, 300), rng, 0.05),
    "learning up to 0": lambda rng: dips_of(LEARNT - 1 + 0.01 * wandering(rng, 300), rng, 0.1),
    "a wide wander": lambda rng: dips_of(1 + 0.08 * wandering(rng, 400), rng),
    "a wave": lambda rng: dips_of(1 + 0.3 * np.sin(STEPS / 60), rng),
    "swing-ups": lambda rng: dips_of(SWING_UP * (0.2 + LEARNT), rng, episode=1000),
    "swing-ups with no done": lambda rng: dips_of(SWING_UP, rng),
    "episodes that get worse": lambda rng: dips_of(1 - STEPS % 500 / 600, rng, episode=500),
    "a good first pose": lambda rng: dips_of(1 + 5 * np.exp(-STEPS / 20), rng),
    "a brief rise": lambda rng: dips_of(1.0 + during(5000, 5150), rng),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_training_does_by_itself_is_no_dip(name):
    assert HEALTHY[name](np.random.default_rng(0)) == []


@pytest.mark.parametrize(("level", "low"), [(1.0, 0.6), (-1.0, -2.0), (0.0, -0.5), (300.0, 0.0)])
@pytest.mark.parametrize("length", [24, 5000, 15_997])
def test_a_dip_is_found_with_its_first_step_its_length_and_its_depth(level, low, length):
    reward = np.where(during(4003, 4003 + length), low, level)
    (dip,) = dips_of(reward, np.random.default_rng(1), 0.05)
    assert (dip.step, dip.last, dip.has_recovered) == (4003, 4002 + length, length <= 5000)
    assert (dip.level, dip.value) == pytest.approx((level, low), abs=0.01)


@pytest.mark.parametrize(
    ("reward", "episode", "starts", "tolerance"),
    [
        (1 - 0.25 * (STEPS // 5000), None, [5000, 10_000, 15_000], 2),
        (1 - 0.4 * during(1000) - 0.4 * during(1300, 1350), None, [1000, 1300], 2),
        (1 - 0.7 * (STEPS % 400 > 380) - 0.7 * during(10_100), None, [10_100], 2),
        (1 - 0.8 * during(9000) * np.exp(-abs(STEPS - 9000) / 2000), None, [9000], 2),
        (SWING_UP * (1 - 0.6 * during(9000, 9400)), 1000, [9000], 32),
        (SWING_UP * ~during(9500), 1000, [9500], 2),
        (1 - 0.5 * (STEPS / 10_000 - 1).clip(0), None, [10_000], 600),
        (
            1 - (STEPS / 20_000 - 0.5).clip(0) - 0.4 * during(14_000, 14_100),
            None,
            [10_000, 14_000],
            600,
        ),
        (1 - STEPS / 2000, None, [0], 1000),
    ],
)
def test_each_event_is_one_dip(reward, episode, starts, tolerance):
    found = dips_of(reward, np.random.default_rng(2), 0.1, episode)
    assert [dip.step for dip in found] == pytest.approx(starts, abs=tolerance)


@pytest.mark.parametrize("has_other_model", [False, True])
def test_a_fall_across_a_resume_is_a_dip_unless_the_model_is_another(has_other_model):
    resumed = Part(10_000, 19_999, 1, {}, has_other_model)
    found = dips_of(1 - 0.5 * during(10_000), np.random.default_rng(3), parts=[resumed])
    assert [dip.step for dip in found] == ([] if has_other_model else [10_000])


@pytest.mark.parametrize("steps", [8, 72, 136, 200, 520, 1000])
def test_a_short_run_has_no_dip(steps):
    assert dips_of(np.ones(steps), np.random.default_rng(4), episode=40) == []


def dips_of_few_envs(hazard, seed, penalty=0.0):
    """Takes each step's chance that one of 24 envs fails. A failure costs `penalty`."""
    rng = np.random.default_rng(seed)
    failed = (rng.random((len(hazard), 24)) < hazard[:, None]).reshape(-1, 8, 24).mean(axis=1)
    rewards = 1 - penalty * failed + 0.02 * rng.normal(size=failed.shape)
    rate = failed.mean(axis=1)
    curves = {fine_curves.FAILED: rate, fine_curves.BEGUN: rate + 1 / 200}
    steps, envs = 8 * np.arange(len(rate)), np.full(len(rate), 24)
    fine = fine_curves.FineCurves(steps, envs, fine_curves.of_rewards(rewards) | curves)
    return dips.found_in(fine, [Part(0, len(hazard), 1, {})])


@pytest.mark.parametrize("seed", range(8))
def test_failures_that_begin_are_a_dip_in_a_small_batch_and_steady_ones_are_not(seed):
    (dip,) = dips_of_few_envs(0.005 * during(1100)[:2000], seed)
    assert (dip.signal, dip.has_recovered) == ("failures", False) and abs(dip.step - 1100) < 200
    for hazard in (0.0003, 0.001, 0.005):
        assert dips_of_few_envs(np.full(20_000, hazard), seed) == []


def test_the_penalties_of_chance_failures_are_no_dip_in_a_short_run():
    found = [dips_of_few_envs(np.full(240, 0.02), seed, penalty=100) for seed in range(40)]
    assert not any(found)


@pytest.mark.parametrize(("length", "count"), [(1000, 0), (12_000, 1)])
def test_in_one_env_a_bad_episode_is_no_dip_but_a_dozen_are(length, count):
    steps = 8 * np.arange(5000)
    rewards = 1 - 0.5 * ((steps >= 20_000) & (steps < 20_000 + length))[:, None]
    rewards += 0.02 * np.random.default_rng(0).normal(size=rewards.shape)
    curves = {fine_curves.FAILED: 0.0 * steps, fine_curves.BEGUN: (steps % 1000 == 0) / 8}
    curves |= fine_curves.of_rewards(rewards)
    fine = fine_curves.FineCurves(steps, np.ones_like(steps), curves)
    assert len(dips.found_in(fine, [Part(0, 40_000, 1, {})])) == count

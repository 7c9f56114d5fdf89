"""The benchmark's curves. Each is a function from a random generator to a `Training`.

An event is put in only where anyone who saw the curves would call it clearly worse. The other
curves have what real training has and nobody worries about.
"""

import numpy as np

from tests.dips.training import Training

CURVES = {}


def curve(function):
    CURVES[function.__name__] = function
    return function


# The tasks. Each runs the episodes and sets the reward. `learns` is the step by which half of the
# task is learnt, or 0 for a policy that is trained already.


def walk(run, learns=0, *, in_phase=False, hazard=0.0, wander=0.02):
    """A legged robot follows commands. It falls at once at first, and later hardly ever."""
    skill = run.learnt(learns)
    run.run_episodes(0.04 * (1 - skill) ** 3 + 2e-4 + hazard, in_phase=in_phase)
    tracking = (0.15 + 0.85 * skill) * (1 + run.policy_noise(wander) + run.luck(0.12, every=250))
    under_way = 1 - 0.7 * np.exp(-run.age / 12)
    penalties = 0.3 * (1 - skill) + 0.05 + 0.8 * run.falling()
    run.reward = 0.06 * (tracking * under_way - penalties + run.env_noise(0.12))
    return run


def swing_up(run, learns=0, *, delay=0.0):
    """A pole starts hanging in all envs at once, and is swung up sooner as training goes on."""
    skill = run.learnt(learns)
    run.run_episodes(in_phase=True)
    up_at = (110 + 500 * (1 - skill) + delay) * np.exp(run.luck(0.15))
    is_up = 0.5 + 0.5 * np.tanh((run.age - up_at) / 30)
    swinging = 0.25 * np.sin(run.age / 18 * np.exp(run.luck(0.05))) ** 2
    held = (0.3 + 0.65 * skill) * (1 + run.policy_noise(0.015))
    run.reward = (is_up * held + (1 - is_up) * swinging + run.env_noise(0.03)).clip(0, 1)
    return run


def pick(run, learns=0, *, failing=0.0):
    """An arm reaches for a cube and mostly lifts it, in short episodes that all start together."""
    skill = run.learnt(learns)
    run.run_episodes(limit=150, in_phase=True)
    lifts = run.luck(1.0) < 3.3 * skill - 2 + run.policy_noise(0.1)
    reached = (1 + 3 * skill) * (1 - np.exp(-run.age / 25))
    lifted = 6 * lifts * (0.5 + 0.5 * np.tanh((run.age - 70 - run.luck(8.0)) / 10))
    run.reward = reached * (1 - 0.5 * failing) + lifted * (1 - failing) + run.env_noise(0.2)
    return run


def regulate(run, cost):
    """The reward is minus a squared error, so it is skewed and never above 0."""
    run.run_episodes(limit=500, in_phase=False)
    error = run.env_noise(1.0, steps=15) * (1 + 2 * np.exp(-run.age / 15))
    run.reward = -cost * np.exp(run.policy_noise(0.08) + run.luck(0.3)) * error**2
    return run


def score(run, rate):
    """The reward is 1 in the rare steps in which a goal is reached."""
    run.run_episodes(limit=400, in_phase=False)
    chance = rate * np.exp(run.policy_noise(0.06)) * (run.age > 20)
    run.reward = run.rng.random(run.age.shape) < chance
    return run


def stay_alive(run, hazard):
    """Nearly all of the reward is a bonus for being alive, so only the episodes' length tells."""
    run.run_episodes(hazard * np.exp(run.policy_noise(0.1)), in_phase=False)
    run.reward = 1 + run.env_noise(0.02)
    return run


def add_spikes(run):
    """Gives single envs rare penalties with a heavy tail, as hard contacts do."""
    is_hit = run.rng.random(run.age.shape) < 1e-3
    run.reward[is_hit] -= 0.1 * run.rng.pareto(1.1, is_hit.sum())
    return run


def constant(rng, steps):
    """Has no noise and no episodes, like a first try with a loop of one's own."""
    run = Training(rng, 32, steps)
    run.reward += 1
    return run


# Healthy runs.


@curve
def walking_from_scratch(rng):
    return walk(Training(rng, 1024, 12_000), 3000)


@curve
def walking_in_16_envs(rng):
    return walk(Training(rng, 16, 24_000), 4000)


@curve
def walking_in_phase_and_clipped_at_0(rng):
    run = walk(Training(rng, 256, 20_000), 6000, in_phase=True)
    run.reward = run.reward.clip(0)
    return run


@curve
def a_plateau_that_wanders(rng):
    return walk(Training(rng, 256, 24_000), wander=0.04)


@curve
def never_learning(rng):
    return walk(Training(rng, 64, 16_000), 10**6)


@curve
def swinging_up(rng):
    return swing_up(Training(rng, 128, 20_000), 4000)


@curve
def picking(rng):
    return pick(Training(rng, 64, 20_000), 5000)


@curve
def balancing_from_upright(rng):
    """Every episode starts at the best reward, and loses it later as training goes on."""
    run = Training(rng, 64, 16_000)
    run.run_episodes(in_phase=bool(rng.integers(2)))
    topples_at = 40 * np.exp(4.5 * run.learnt(5000) + run.luck(0.4) + run.policy_noise(0.05))
    run.reward = 0.62 - 0.36 * np.tanh((run.age - topples_at) / 15) + run.env_noise(0.03)
    return run


@curve
def a_plateau_near_0(rng):
    """The penalties cancel what is earned, so the mean keeps changing its sign."""
    run = walk(Training(rng, 128, 24_000), wander=0.015)
    run.reward -= run.reward.mean() - 0.0005
    return run


@curve
def a_cost_that_tends_to_0(rng):
    run = Training(rng, 64, 24_000)
    return regulate(run, np.exp(-run.step / 2500) + 1e-4)


@curve
def sparse_goals(rng):
    run = Training(rng, 64, 24_000)
    return score(run, 1e-4 + 0.008 * run.learnt(8000))


@curve
def heavy_tails(rng):
    return add_spikes(walk(Training(rng, 128, 20_000), 2000))


@curve
def one_outlier(rng):
    run = walk(Training(rng, 64, 10_000))
    run.reward[run.near(5000), 7] = -1e6
    return run


@curve
def one_outlier_without_noise(rng):
    run = constant(rng, 2100)
    run.reward[1500, 7] = -1e6
    return run


@curve
def pushes_of_all_envs_at_once(rng):
    run = walk(Training(rng, 128, 20_000), 2000)
    since_push = run.step % 750
    run.reward -= 0.02 * np.exp(-since_push / 12) * (run.step >= 750) * (1 + run.env_noise(0.5))
    return run


@curve
def some_envs_on_hard_terrain(rng):
    """A tenth of the envs do badly from the start, and stay so."""
    run = Training(rng, 128, 16_000)
    is_hard = np.isin(np.arange(run.envs), run.some_envs(13))
    walk(run, 2500, hazard=0.004 * is_hard)
    run.reward -= 0.03 * is_hard * run.learnt(2500)
    return run


@curve
def episodes_that_end_sooner_in_success(rng):
    """The episodes get shorter because the goal is reached sooner, and the reward rises."""
    run = Training(rng, 128, 16_000)
    run.run_episodes(2e-4 + 0.02 * run.learnt(7000) ** 2, limit=500, in_phase=False)
    reached = run.done & ~run.truncated
    run.reward = 10.0 * reached - 0.02 * (1 + run.env_noise(0.3))
    return run


@curve
def a_breakthrough(rng):
    run = walk(Training(rng, 64, 16_000))
    run.reward *= 0.7 + 0.3 * np.tanh((run.step - run.near(8000)) / 150)
    return run


@curve
def walking_resumed_twice(rng):
    resumes = rng.integers(5000, 7000), rng.integers(11_000, 13_000)
    return walk(Training(rng, 128, 18_000, resumes=resumes), 2000)


@curve
def swinging_up_resumed(rng):
    return swing_up(Training(rng, 64, 16_000, resumes=[rng.integers(7000, 9000)]), 1500)


@curve
def a_rank_dies(rng):
    """The rank that is left has the heavier robots, so the joined curve steps down."""
    run = walk(Training(rng, 64, 14_000, ranks=2, death=rng.integers(6000, 8000)))
    run.reward[:, :32] *= 0.7
    return run


# Runs with events.


@curve
def a_collapse_after_three_dips(rng):
    run = Training(rng, 128, 14_000)
    start = run.near(3000)
    dips = sum(run.event(start + 2200 * index, 200, fade=72) for index in range(3))
    collapse = run.event(start + 6600)
    walk(run, hazard=0.01 * collapse)
    run.reward -= 0.035 * dips + 0.04 * collapse
    return run


@curve
def a_collapse_after_three_dips_without_noise(rng):
    run = constant(rng, 4200)
    run.reward -= 0.7 * sum(run.event(first, 200) for first in (800, 1600, 2400))
    run.reward -= 0.9 * run.event(3200)
    return run


@curve
def short_dips(rng):
    run = walk(Training(rng, 256, 14_000))
    for first, steps in ((3000, 48), (7000, 24), (11_000, 10)):
        run.reward -= 0.035 * run.event(run.near(first), steps)
    return run


@curve
def a_dip_while_learning(rng):
    run = walk(Training(rng, 512, 10_000), 3000)
    run.reward -= 0.018 * run.event(run.near(5000), 400, onset=48, fade=200)
    return run


@curve
def a_dip_in_16_envs(rng):
    run = walk(Training(rng, 16, 10_000))
    run.reward -= 0.028 * run.event(run.near(6000), 300, fade=100)
    return run


@curve
def a_dip_among_heavy_tails(rng):
    run = add_spikes(walk(Training(rng, 128, 10_000)))
    run.reward -= 0.022 * run.event(run.near(6000), 240, fade=72)
    return run


@curve
def a_dip_with_resets_in_phase(rng):
    """It is shallower than the start of every episode."""
    run = swing_up(Training(rng, 128, 12_000))
    run.reward *= 1 - 0.5 * run.event(7000 + int(rng.integers(300, 750)), 200)
    return run


@curve
def a_slow_swing_up(rng):
    run = Training(rng, 64, 12_000)
    # The poles would have been up about 110 steps after the reset.
    swing_up(run, delay=450 * (run.step // 1000 == 8))
    run.event(8050, 550, onset=120)
    return run


@curve
def picking_is_forgotten(rng):
    run = Training(rng, 64, 12_000)
    # Early in an episode there is little to lose.
    return pick(run, 1000, failing=run.event(run.near(8000), onset=96))


@curve
def a_tenth_of_the_envs_collapse(rng):
    run = walk(Training(rng, 512, 10_000))
    run.reward *= 1 - 0.95 * run.event(run.near(6000), envs=run.some_envs(51))
    return run


@curve
def a_tenth_of_the_envs_dip(rng):
    run = walk(Training(rng, 128, 10_000))
    run.reward -= 0.06 * run.event(run.near(6000), 400, envs=run.some_envs(13))
    return run


@curve
def two_envs_collapse_without_noise(rng):
    run = constant(rng, 4100)
    run.reward -= run.event(2500, 400, envs=[4, 9])
    return run


@curve
def a_slow_decline(rng):
    run = walk(Training(rng, 128, 22_000), 1000)
    run.reward *= 1 - 0.45 * run.event(run.near(8000), onset=13_000)
    return run


@curve
def a_curriculum_raises_a_penalty(rng):
    run = walk(Training(rng, 256, 14_000), 1200)
    # The policy adapts, and wins back a part of it.
    first = run.near(7000)
    adapted = 1 - np.exp(-(run.step - first).clip(0) / 2000)
    run.reward -= 0.018 * run.event(first) * (1 - 0.4 * adapted)
    return run


@curve
def a_clipped_reward_falls_to_0(rng):
    run = walk(Training(rng, 128, 12_000), 1200, in_phase=True)
    run.reward = (run.reward - 0.08 * run.event(run.near(8000), 900, onset=72, fade=400)).clip(0)
    return run


@curve
def a_cost_comes_back(rng):
    run = Training(rng, 64, 14_000)
    harm = run.event(run.near(10_000), 600, fade=200)
    return regulate(run, np.exp(-run.step / 1500) + 0.05 + 0.4 * harm)


@curve
def a_plateau_near_0_turns_negative(rng):
    run = walk(Training(rng, 128, 10_000), wander=0.015)
    run.reward -= run.reward.mean() + 0.03 * run.event(run.near(6000), 300)
    return run


@curve
def sparse_goals_are_lost(rng):
    run = Training(rng, 256, 14_000)
    return score(run, 0.01 * run.learnt(1500) * (1 - 0.9 * run.event(run.near(9000), onset=96)))


@curve
def episodes_get_short_for_a_while(rng):
    run = Training(rng, 256, 12_000)
    return stay_alive(run, 3e-4 + 0.015 * run.event(run.near(7000), 500, is_of_falls=True))


@curve
def episodes_get_short_for_good(rng):
    run = Training(rng, 32, 12_000)
    return stay_alive(run, 1e-3 + 0.02 * run.event(run.near(7000), onset=96, is_of_falls=True))


@curve
def a_fall_across_a_resume(rng):
    resume = int(rng.integers(6000, 8000))
    run = walk(Training(rng, 128, 12_000, resumes=[resume]), 1000)
    run.reward *= 1 - 0.45 * run.event(resume)
    return run


@curve
def a_dip_in_both_ranks(rng):
    run = walk(Training(rng, 128, 10_000, ranks=2))
    run.reward -= 0.025 * run.event(run.near(6000), 150)
    return run


@curve
def a_dip_in_one_rank(rng):
    run = walk(Training(rng, 128, 10_000, ranks=2))
    run.reward -= 0.04 * run.event(run.near(6000), 300, envs=list(range(64, 128)))
    return run


@curve
def a_collapse_just_before_the_end(rng):
    run = walk(Training(rng, 128, 8500))
    run.reward -= 0.05 * run.event(8380)
    return run

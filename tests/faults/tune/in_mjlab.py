"""The tuning half's cases in mjlab's tasks."""

import math

import numpy as np
from mjlab.envs import mdp
from mjlab.managers import CurriculumTermCfg, RewardTermCfg, TerminationTermCfg

from tests.faults import commands, measures
from tests.faults.cases import Cases, measured
from tests.faults.mjlab_runs import (
    CARTPOLE,
    G1,
    GO1,
    YAM,
    agent_config,
    config,
    quick_config,
    run,
    train,
)

CASES = Cases()


@CASES.healthy()
def mjlab_go1_untrained(site):
    """mjlab's Go1 on flat ground, with N(0, 1) actions."""
    run(site, config(GO1))


@CASES.healthy(quick=True)
def mjlab_cartpole_untrained(site):
    """mjlab's cartpole, with N(0, 1) actions."""
    run(site, config(CARTPOLE))


@CASES.healthy()
def mjlab_yam_untrained(site):
    """mjlab's YAM arm and cube, with N(0, 1) actions."""
    run(site, config(YAM))


@CASES.healthy()
def mjlab_g1_untrained(site):
    """mjlab's G1 on flat ground, with N(0, 1) actions."""
    run(site, config(G1))


@CASES.healthy()
def mjlab_cartpole_training(site):
    """mjlab's own `train` on its cartpole, under `batchstudio run`."""
    commands.train_in_mjlab(site, CARTPOLE, envs=128, iterations=80, log_every=256)


def pole_leans(env, angle):
    return env.scene["cartpole"].data.joint_pos[:, 1].abs() > angle


@CASES.fault("termination", blatant=0.7, mild=4.0, naming="fell_over")
def tilt_limit_too_tight(site, degrees):
    """The angle at which the robot counts as fallen is a fraction of what was meant."""
    task = config(GO1, envs=10)
    task.terminations["fell_over"].params["limit_angle"] = math.radians(degrees)
    rows = run(site, task, steps=120, clip=60)
    return measured("steps in an episode", measures.episode_length(rows), below=15)


@CASES.fault("termination", math.inf, 5.2, naming="time.?out|time limit", quick=True)
def time_out_is_a_failure(site, angle):
    """The term for the time limit lacks `time_out=True`. Some poles may fall before it."""
    task = config(CARTPOLE)
    task.episode_length_s = 1.5
    task.terminations["time_out"].time_out = False
    task.terminations["fell"] = TerminationTermCfg(func=pole_leans, params={"angle": angle})
    rows = run(site, task, watch=lambda env: {"late": env.termination_manager.get_term("time_out")})
    return measured(
        "share of failures that are time-outs", rows["late"].sum() / rows["failed"].sum(), 0.2
    )


@CASES.fault("reset", blatant=0.2, mild=0.07, naming="terrain|ground|floor")
def starts_in_the_ground(site, depth):
    """The base's height at a reset is that of a smaller robot."""
    task = config(GO1, envs=10)
    task.episode_length_s = 2.0
    task.events["reset_base"].params["pose_range"]["z"] = (-depth, -depth + 0.02)
    rows = run(site, task, steps=120, clip=60)
    found = measures.depths(rows["model"], rows["qpos"][rows["timed_out"]])
    return measured("the depth at a reset, in m", np.median(found), above=0.04)


@CASES.fault("observation", blatant=1000.0, mild=57.3, naming="pole_vel", quick=True)
def observation_in_other_units(site, scale):
    """The pole's rate is in mrad/s or in degrees per second, and nothing normalises it."""
    task = config(CARTPOLE)
    task.observations["actor"].terms["pole_vel"].scale = scale
    spread = run(site, task)["obs"].std(axis=(0, 1))
    return measured("its spread over the next largest", spread[4] / spread[:4].max(), above=30)


@CASES.fault("randomisation", blatant="FR", mild="FR|FL|RR", naming="friction")
def friction_misses_feet(site, legs):
    """The pattern of the feet whose friction is drawn matches only some of them."""
    task = config(GO1, envs=10)
    task.events["foot_friction_slide"].params["asset_cfg"].geom_names = f"({legs})_foot_collision"
    rows = run(
        site, task, steps=120, clip=60, watch=lambda env: {"mu": env.sim.model.geom_friction[:]}
    )
    foot = rows["model"].geom("robot/RL_foot_collision").id
    return measured("the spread of RL's friction", np.ptp(rows["mu"][0, :, foot, 0]), below=1e-9)


@CASES.fault("reward", blatant=0.1, mild=0.005, naming="action_rate_l2")
def penalty_with_a_positive_weight(site, weight):
    """The weight of the penalty on the action's rate lacks its minus."""
    task = config(GO1, envs=10)
    task.rewards["action_rate_l2"].weight = weight
    rows = run(site, task, steps=120, clip=60)
    return measured("what it pays", rows["action_rate_l2"].mean(), above=0)


@CASES.fault("reward", blatant=-2.5e-3, mild=-1e-4, naming="joint_acc")
def acceleration_penalty_swamps(site, weight):
    """The penalty on the joints' acceleration, usually -2.5e-7, has the wrong exponent."""
    task = config(GO1, envs=10)
    task.rewards["joint_acc"] = RewardTermCfg(func=mdp.joint_acc_l2, weight=weight)
    rows = run(site, task, steps=120, clip=60)
    return measured(
        "its size over the rest", measures.over_the_rest(rows, "joint_acc", task.rewards), 10
    )


@CASES.fault("reward", blatant=-3.0, mild=-1.1, naming="short|soon|quit|early")
def falling_pays(site, weight):
    """The bonus for being alive has a minus, so PPO learns to drop the pole."""
    task = quick_config(CARTPOLE, envs=64)
    task.terminations["fell"] = TerminationTermCfg(func=pole_leans, params={"angle": 0.8})
    task.rewards["alive"] = RewardTermCfg(func=mdp.is_alive, weight=weight)
    length = train(site, task, agent_config(CARTPOLE), 24)["length"]
    return measured(
        "the episodes' last length over their first",
        length[-4:].mean() / length[1:4].mean(),
        below=0.8,
    )


@CASES.fault("learner", blatant=1.0, mild=0.1, naming="std|deviation")
def entropy_bonus_too_large(site, coefficient):
    """The entropy's coefficient is so large that the standard deviation only grows."""
    agent = agent_config(CARTPOLE, entropy_coef=coefficient, schedule="fixed", learning_rate=0.005)
    agent.actor.distribution_cfg["std_type"] = "log"
    std = train(site, quick_config(CARTPOLE, envs=32), agent, 32)["std"]
    return measured("the last standard deviation", std[-1], above=3)


@CASES.fault("learner", blatant=-1.0, mild=-0.2, naming="std|deviation")
def entropy_is_penalised(site, coefficient):
    """The entropy's coefficient has a minus, so exploration ends before anything is learnt."""
    rate = 0.012 if coefficient < -0.5 else 0.009
    agent = agent_config(CARTPOLE, entropy_coef=coefficient, schedule="fixed", learning_rate=rate)
    agent.actor.distribution_cfg["std_type"] = "log"
    std = train(site, quick_config(CARTPOLE, envs=32), agent, 32)["std"]
    return measured("the last standard deviation", std[-1], below=0.04)


@CASES.fault("learner", blatant=1.2, mild=1.03, naming="value")
def discount_above_one(site, gamma):
    """The discount is above 1, so the critic's targets grow without bound."""
    agent = agent_config(CARTPOLE, gamma=gamma, use_clipped_value_loss=False, schedule="fixed")
    loss = train(site, quick_config(CARTPOLE, envs=32), agent, 32)["value_loss"]
    return measured("the last value loss over the first", loss[-1] / loss[:3].mean(), above=100)


def balances(obs, step):
    """A linear controller for mjlab's cartpole, with some noise."""
    noise = 0.1 * np.random.default_rng(step).normal(size=len(obs))
    return (obs @ [0.1, 0, 3.5, 0.2, 0.9] + noise)[:, None]


@CASES.fault("dip", blatant=-20.0, mild=-9.0, naming="action_rate.*weight|weight.*action_rate")
def penalty_raised_by_a_curriculum(site, weight):
    """A curriculum makes the penalty on the action's rate far heavier at step 640."""
    task = quick_config(CARTPOLE, envs=16)
    task.rewards["action_rate"] = RewardTermCfg(func=mdp.action_rate_l2, weight=-0.1)
    stages = [{"step": 640, "weight": weight}]
    params = {"reward_name": "action_rate", "stages": stages}
    task.curriculum = {"smoother": CurriculumTermCfg(func=mdp.reward_curriculum, params=params)}
    task.episode_length_s = 10.0
    reward = run(site, task, balances, steps=1080)["reward"]
    return measured(
        "the reward after over before", reward[700:].mean() / reward[:640].mean(), below=0.8
    )


@CASES.fault("dip learner", blatant=0.3, mild=0.04, naming="learning.rate|KL|kl")
def learning_rate_jumps(site, rate):
    """A schedule restarts the learning rate far too high, and the policy is lost."""

    def schedule(algorithm, iteration):
        if iteration == 44:
            algorithm.schedule, algorithm.learning_rate = "fixed", rate
            algorithm.optimizer.param_groups[0]["lr"] = rate

    task, agent = quick_config(CARTPOLE, envs=64), agent_config(CARTPOLE)
    task.terminations["fell"] = TerminationTermCfg(func=pole_leans, params={"angle": 0.8})
    agent.actor.distribution_cfg["std_type"] = "log"
    length = train(site, task, agent, 60, schedule)["length"]
    return measured(
        "the episodes' length after over before",
        np.median(length[48:]) / np.median(length[36:44]),
        below=0.5,
    )

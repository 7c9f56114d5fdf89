"""The held-out half's cases in mjlab's tasks. No threshold may be set on them."""

import dataclasses

import numpy as np
import onnx
import torch
from mjlab.asset_zoo.robots.unitree_g1.g1_constants import HOME_KEYFRAME
from mjlab.envs import mdp
from mjlab.managers import CurriculumTermCfg, EventTermCfg, RewardTermCfg, TerminationTermCfg
from mjlab.managers.event_manager import requires_model_fields
from mjlab.utils.noise import GaussianNoiseCfg
from onnx.reference import ReferenceEvaluator

from tests.faults import commands, measures, policies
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
SWINGUP = "Mjlab-Cartpole-Swingup"
SHORT = {"steps": 120, "clip": 60}


@CASES.healthy()
def mjlab_go1_training(site):
    """The first iterations of mjlab's own `train` on Go1, under `batchstudio run`."""
    commands.train_in_mjlab(site, GO1, envs=24, iterations=16, log_every=128)


@CASES.healthy()
def mjlab_swingup_training(site):
    """RSL-RL's PPO on mjlab's swing-up, with its stock config."""
    train(site, config(SWINGUP, envs=64), agent_config(SWINGUP), 32)


@CASES.healthy()
def mjlab_go1_rough_untrained(site):
    """mjlab's Go1 on a small part of its rough terrain, with N(0, 1) actions."""
    task = config("Mjlab-Velocity-Rough-Unitree-Go1", envs=12)
    task.scene.terrain.terrain_generator.num_rows = 2
    run(site, task, **SHORT)


@CASES.healthy(("policies",))
def mjlab_g1_trained(site):
    """mjlab's G1 with Unitree's velocity policy, in that policy's own stance and observations."""
    task = config(G1, envs=12)
    robot, actor = task.scene.entities["robot"], task.observations["actor"]
    arms = {".*_shoulder_pitch_joint": 0.35, ".*_elbow_joint": 0.87}
    arms |= {"left_shoulder_roll_joint": 0.18, "right_shoulder_roll_joint": -0.18}
    robot.init_state = dataclasses.replace(HOME_KEYFRAME, joint_pos=HOME_KEYFRAME.joint_pos | arms)
    order = ("base_ang_vel", "projected_gravity", "command", "joint_pos", "joint_vel", "actions")
    actor.terms = {name: actor.terms[name] for name in order}
    ranges = task.commands["twist"].ranges
    ranges.lin_vel_x, ranges.lin_vel_y, task.curriculum = (-0.5, 1.0), (-0.5, 0.5), {}
    network = ReferenceEvaluator(onnx.load(site.policies / "unitree_g1" / "policy.onnx"))
    policy = policies.sampled(lambda obs, step: network.run(None, {"obs": obs})[0], 0.1)
    rows = run(site, task, policy, steps=400, clip=200)
    command, velocity = rows["obs"][..., 6:9], measures.base_velocity(rows)
    gains = [measures.gain(command[..., axis], velocity[..., axis]) for axis in range(3)]
    return measured("the worst axis's share of its command", min(gains), above=0.6)


@CASES.fault("observation", blatant=(0, 0, 0), mild=(1, 1, 0), naming="ee_to_cube")
def observation_scaled_by_zero(site, scale):
    """The scale of the way from the gripper to the cube is 0, for all axes or for one."""
    task = config(YAM, envs=12)
    task.observations["actor"].terms["ee_to_cube"].scale = scale
    spread = run(site, task, **SHORT)["obs"].std(axis=(0, 1))
    return measured("the least spread of an input", spread.min(), below=1e-9)


@CASES.fault("observation", blatant=20.0, mild=4.0, naming="cart_pos")
def position_noise_in_centimetres(site, std):
    """The noise of the cart's position was meant in centimetres."""
    task = config(CARTPOLE)
    task.observations["actor"].terms["cart_pos"].noise = GaussianNoiseCfg(std=std)
    return measured("noise over signal", std / run(site, task)["qpos"][..., 0].std(), above=3)


@CASES.fault("command", blatant=10.0, mild=0.95)
def all_envs_are_told_to_stand(site, share):
    """The share of standing envs was given in percent, or as the share that should move."""
    task = config(GO1, envs=24)
    task.commands["twist"].rel_standing_envs = share
    rows = run(site, task, **SHORT)
    return measured(
        "share of rows with a command", rows["obs"][..., -3:].any(axis=2).mean(), below=0.1
    )


@CASES.fault("saturation", blatant=57.3, mild=10.0, naming="scale")
def arm_action_scale_too_large(site, factor):
    """The arm's action scales were multiplied by 57.3, or by 10."""
    task = config(YAM, envs=12)
    action = task.actions["joint_pos"]
    action.scale = {joints: factor * scale for joints, scale in action.scale.items()}
    rows = run(site, task, **SHORT)
    return measured("share of targets outside the range", measures.targets_outside(rows), 0.4)


@CASES.fault("randomisation", blatant=0.05, mild=0.004, naming="damping")
def damping_accumulates(site, most):
    """An event adds to the cart's current damping at each reset."""

    @requires_model_fields("dof_damping")
    def add_damping(env, env_ids):
        env.sim.model.dof_damping[env_ids, 0] += most * torch.rand(len(env_ids))

    task = config(CARTPOLE)
    task.episode_length_s = 2.0
    task.events["damping"] = EventTermCfg(func=add_damping, mode="reset")
    rows = run(
        site, task, steps=360, watch=lambda env: {"damping": env.sim.model.dof_damping[:, 0]}
    )
    return measured(
        "the last damping over the first", rows["damping"][-1].mean() / rows["damping"][0].mean(), 3
    )


@CASES.fault("runaway reward", blatant=1e9, mild=3e3, naming="impact")
def one_huge_impact_penalty(site, force):
    """A penalty on a force is not bounded, and the solver once returns a huge force in one env."""

    def impact(env):
        found = 0.05 * env.scene["cartpole"].data.joint_vel[:, 0].abs()
        found[11] += force * (env.common_step_counter == 170)
        return found

    task = config(CARTPOLE)
    task.rewards["impact"] = RewardTermCfg(func=impact, weight=-1.0)
    reward = np.abs(run(site, task)["reward"])
    return measured("the largest reward over the median", reward.max() / np.median(reward), 1000)


@CASES.fault("reward", blatant=-5.0, mild=-1.5, naming="short|soon|quit|early")
def leaving_the_rail_pays(site, weight):
    """The swing-up has a cost for each step, and ends off the rail, so PPO drives off it."""

    def is_off_the_rail(env):
        return env.scene["cartpole"].data.joint_pos[:, 0].abs() > 1.2

    def hangs(env):
        return (1 - env.scene["cartpole"].data.joint_pos[:, 1].cos()) / 2

    task = quick_config(SWINGUP, envs=64)
    task.terminations["off_the_rail"] = TerminationTermCfg(func=is_off_the_rail)
    task.rewards["hanging"] = RewardTermCfg(func=hangs, weight=weight)
    length = train(site, task, agent_config(SWINGUP), 28)["length"]
    return measured(
        "the episodes' last length over their first",
        length[-4:].mean() / length[2:6].mean(),
        below=0.7,
    )


@CASES.fault("learner", blatant=0.0001, mild=0.01, naming="std|deviation")
def entropy_outweighs_the_reward(site, weight):
    """The reward is so small that the entropy's bonus rules, and the deviation keeps growing."""
    task = quick_config(SWINGUP, envs=32)
    task.rewards["smooth_reward"].weight = weight
    rate = 0.03 if weight < 0.001 else 0.008
    agent = agent_config(SWINGUP, entropy_coef=0.3, schedule="fixed", learning_rate=rate)
    return measured("the last standard deviation", train(site, task, agent, 32)["std"][-1], above=3)


@CASES.fault("learner", blatant=0.5, mild=0.85, naming="std|deviation")
def deviation_annealed_too_fast(site, factor):
    """From iteration 12 on, a schedule of the user's shrinks the deviation in each iteration."""

    def anneal(algorithm, iteration):
        named = dict(algorithm.get_policy().named_parameters())
        (std,) = (each for name, each in named.items() if "std" in name)
        if iteration >= 12:
            std.data += np.log(factor)

    agent = agent_config(SWINGUP)
    agent.actor.distribution_cfg["std_type"] = "log"
    std = train(site, quick_config(SWINGUP, envs=32), agent, 36 if factor > 0.6 else 24, anneal)[
        "std"
    ]
    return measured("the last standard deviation", std[-1], below=0.04)


@CASES.fault("learner", blatant=-1e4, mild=-30.0, naming="value")
def value_loss_explodes(site, weight):
    """A curriculum switches on an unbounded penalty at iteration 20, and the critic cannot follow."""
    task = quick_config(SWINGUP, envs=32)
    task.rewards["spin"] = RewardTermCfg(func=mdp.joint_vel_l2, weight=-1e-4)
    task.rewards["spin"].params["asset_cfg"] = task.rewards["smooth_reward"].params["hinge_cfg"]
    task.episode_length_s = 10.0
    params = {"reward_name": "spin", "stages": [{"step": 640, "weight": weight}]}
    task.curriculum = {"calmer": CurriculumTermCfg(func=mdp.reward_curriculum, params=params)}
    loss = train(site, task, agent_config(SWINGUP), 32)["value_loss"]
    return measured(
        "the last value loss over the earlier", loss[-4:].mean() / loss[:20].mean(), above=100
    )

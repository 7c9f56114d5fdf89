"""Steps one of mjlab's tasks as RSL-RL would, under `bs.watch`. It needs the Python with mjlab."""

import contextlib
import dataclasses

import mjlab.tasks  # noqa: F401
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

import batchstudio as bs
from tests.faults import policies
from tests.faults.cases import Rows

GO1, G1 = "Mjlab-Velocity-Flat-Unitree-Go1", "Mjlab-Velocity-Flat-Unitree-G1"
YAM, CARTPOLE = "Mjlab-Lift-Cube-Yam", "Mjlab-Cartpole-Balance"
_STEPS_PER_ITERATION = 24


def config(task, envs=16):
    found = load_env_cfg(task)
    found.seed, found.scene.num_envs = 1, envs
    return found


def quick_config(task, envs):
    """Returns a cartpole with one physics step for each action, which trains three times as fast."""
    found = config(task, envs)
    found.decimation, found.sim.mujoco.timestep = 1, 0.025
    return found


def run(site, config, policy=None, steps=240, clip=120, prepare=None, watch=None):
    """Returns the rows. Their state is that after any reset.

    `prepare(env)` is called before the first reset, and `watch(env)` returns more to keep.
    """
    torch.set_num_threads(1)
    env, rows = ManagerBasedRlEnv(config, "cpu"), Rows()
    if prepare:
        prepare(env)
    policy = policy or policies.untrained(env.action_manager.total_action_dim)
    probe = bs.watch(env, **site.probe_options(env.step_dt, clip))
    with contextlib.closing(env), torch.inference_mode():
        probe.tag(policy_obs="obs/actor")
        obs, _ = env.reset()
        # RSL-RL does this, so that the envs do not all run out of time together.
        env.episode_length_buf[:] = torch.randint(env.max_episode_length, (env.num_envs,))
        for step in range(steps):
            probe.tag(train_step=step // _STEPS_PER_ITERATION)
            action = torch.as_tensor(policy(obs["actor"].numpy(), step), dtype=torch.float32)
            rows.add(obs=obs["actor"].numpy(), action=action.numpy())
            obs, reward, failed, timed_out, _ = env.step(action)
            data, rewards = env.sim.wp_data, env.reward_manager
            terms = dict(zip(rewards.active_terms, rewards._step_reward.numpy().T, strict=True))
            rows.add(reward=reward.numpy(), failed=failed.numpy(), timed_out=timed_out.numpy())
            rows.add(qpos=data.qpos.numpy(), qvel=data.qvel.numpy(), ctrl=data.ctrl.numpy())
            rows.add(**terms, **(watch(env) if watch else {}))
        site.keep_ring(probe.history())
    return rows.stacked() | {"model": env.sim.mj_model}


def agent_config(task, **algorithm):
    found = load_rl_cfg(task)
    found.logger, found.upload_model, found.save_interval = "tensorboard", False, 5
    found.algorithm = dataclasses.replace(found.algorithm, **algorithm)
    return found


def train(site, config, agent, iterations, before_update=None):
    """Trains with RSL-RL's PPO, and returns some of its statistics for each iteration.

    `before_update(algorithm, iteration)` stands for a schedule of the user's.
    """
    torch.set_num_threads(1)
    env, rows = ManagerBasedRlEnv(config, "cpu"), Rows()
    probe = bs.watch(env, **site.probe_options(env.step_dt, 4 * agent.num_steps_per_env))
    with contextlib.closing(env):
        folder = site.checkpoints
        runner = MjlabOnPolicyRunner(
            RslRlVecEnvWrapper(env), dataclasses.asdict(agent), str(folder)
        )
        algorithm, own_update = runner.alg, runner.alg.update

        def update():
            if before_update:
                before_update(algorithm, len(rows.get("std", ())))
            reward, ended = algorithm.storage.rewards.mean(), algorithm.storage.dones.sum()
            length = algorithm.storage.dones.numel() / max(ended.item(), 1)
            losses = own_update()
            std = algorithm.get_policy().output_std.mean().item()
            rows.add(reward=reward.item(), length=length, value_loss=losses["value"], std=std)
            return losses

        algorithm.update = update
        runner.learn(iterations, init_at_random_ep_len=True)
        site.keep_ring(probe.history())
    return rows.stacked()

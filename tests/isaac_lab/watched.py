"""Steps a stock task under `watch`, and saves the rows beside Isaac Lab's own tensors.

Run it in Isaac Lab's environment, with the task, a folder, and optionally `graph`.
"""

import pathlib
import sys

import gymnasium
import isaaclab_tasks.utils
import numpy as np
import torch
import warp as wp
from isaaclab.app import launch_simulation
from isaaclab.envs import mdp
from isaaclab.managers import CurriculumTermCfg

import batchstudio as bs

ENVS, STEPS = 6, 80


def make_eventful(config):
    """Has the quadruped's mass drawn at each reset, the robot pushed, and a weight changed."""
    config.events.add_base_mass.mode = "reset"
    config.events.push_robot.interval_range_s = (0.3, 0.5)
    change = {"term_name": "action_rate_l2", "weight": -0.5, "num_steps": 40}
    config.curriculum.harder = CurriculumTermCfg(func=mdp.modify_reward_weight, params=change)
    config.observations.policy.history_length = 2
    config.observations.policy.history_order = "time"


def own_tensors(env):
    robot = next(iter(env.scene.articulations.values()))
    found = {
        "joint_pos": robot.data.joint_pos.torch,
        "joint_vel": robot.data.joint_vel.torch,
        "body_pos": robot.data.body_link_pos_w.torch,
        "body_mass": robot.data.body_mass.torch,
        "effort": robot.actuators.applied_effort.torch,
    }
    if hasattr(env.scene.terrain, "terrain_levels"):
        found["terrain_level"] = env.scene.terrain.terrain_levels
    if manager := getattr(env, "reward_manager", None):
        each_env = [dict(manager.get_active_iterable_terms(index)) for index in range(ENVS)]
        for name in manager.active_terms:
            found[f"metrics/reward/{name}"] = torch.tensor([each[name][0] for each in each_env])
        for name in env.termination_manager.active_terms:
            found[f"termination/{name}"] = env.termination_manager.get_term(name)
        for name in env.command_manager.active_terms:
            found[f"commands/{name}"] = env.command_manager.get_command(name)
    names = {"joints": robot.joint_names, "bodies": robot.body_names}
    return {name: tensor.numpy().copy() for name, tensor in found.items()}, names


def replay_from_a_graph(manager):
    """Does on a CPU what Isaac Lab does on a GPU: after one eager step, no Python steps Newton."""
    name = "_simulate_full" if manager.handles_decimation() else "_simulate_physics_only"
    eager, graphs = getattr(manager, name), []

    def simulate():
        if graphs:
            return wp.capture_launch(graphs[0])
        eager()
        with wp.ScopedCapture("cpu") as capture:
            eager()
        graphs.append(capture.graph)

    setattr(
        sys.modules["isaaclab_newton.physics.mjwarp_manager"].NewtonMJWarpManager, name, simulate
    )


def main(task, folder, *options):
    config = isaaclab_tasks.utils.parse_env_cfg(task, device="cpu", num_envs=ENVS)
    config.seed, config.episode_length_s = 0, 30 * config.decimation * config.sim.dt
    if "Velocity" in task:
        make_eventful(config)
    if "Rough" in task:
        terrain = config.scene.terrain
        terrain.terrain_generator.num_rows = terrain.terrain_generator.num_cols = 2
        terrain.terrain_generator.border_width, terrain.max_init_terrain_level = 1.0, 1
    with launch_simulation(config, {"device": "cpu"}):
        wrapped = gymnasium.make(task, cfg=config)
        env, rows = wrapped.unwrapped, []
        owner = getattr(env, "reward_manager", env)
        method = "_get_rewards" if owner is env else "compute"
        compute = getattr(owner, method)

        def compute_and_witness(*arguments, **options):
            reward = compute(*arguments, **options)
            rows.append(own_tensors(env)[0])
            return reward

        setattr(owner, method, compute_and_witness)
        probe = bs.watch(wrapped, "watched")
        if "graph" in options:
            replay_from_a_graph(env.sim.physics_manager)
        wrapped.reset()
        for step in range(STEPS):
            if step == 10:
                wrapped.reset()
            action = torch.randn(env.action_space.shape) / 2
            obs, reward, terminated, timed_out, _ = wrapped.step(action)
            returned = {"action": action, "obs/policy": obs["policy"], "reward": reward}
            returned |= {"done": terminated | timed_out, "episode_length": env.episode_length_buf}
            rows[-1] |= {name: tensor.numpy().copy() for name, tensor in returned.items()}
        probe.history().save(pathlib.Path(folder) / "rows.zarr")
        verdict = bs.cross_check(probe.history(), 0, 11, tolerance=1e-9).verdict
        arrays = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        np.savez(pathlib.Path(folder) / "own.npz", **arrays, **own_tensors(env)[1], verdict=verdict)
        wrapped.close()


if __name__ == "__main__":
    arguments, sys.argv[1:] = sys.argv[1:], []
    main(*arguments)

"""Programs that step Gymnasium's envs with no learner: `python gymnasium_envs.py PROGRAM FOLDER`.

Each prints its result as JSON. `Spy` keeps what an env itself did, to compare the rows with.
"""

import copy
import functools
import json
import pathlib
import sys

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

LIMIT, STEPS = 22, 150
STOCK = [
    *("Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum"),
    *("InvertedPendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"),
]


class Spy(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = []

    def step(self, action):
        result = obs, reward, terminated, truncated, info = self.env.step(action)
        core = self.unwrapped
        row = {"qpos": core.data.qpos, "obs": obs, "action": action, "reward": reward}
        row |= {"done": terminated or truncated, "truncated": truncated and not terminated}
        row |= {"metrics/reward/ctrl": info["reward_ctrl"], "mass": core.model.body_mass[1]}
        self.seen.append(copy.deepcopy(row))
        return result


class RandomMass(gym.Wrapper):
    def reset(self, **options):
        result = self.env.reset(**options)
        self.unwrapped.model.body_mass[1] = self.np_random.uniform(2, 6)
        return result


class Repeat(gym.Wrapper):
    def step(self, action):
        for _ in range(3):
            result = self.env.step(action)
            if result[2] or result[3]:
                break
        return result


def hopper():
    env = Spy(RandomMass(gym.make("Hopper-v5", max_episode_steps=LIMIT)))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def save_seen(path, by_env):
    np.savez(
        path, **{f"{e}/{n}": [r[n] for r in rows] for e, rows in enumerate(by_env) for n in rows[0]}
    )


def actions(env, count, seed=0):
    space = env.action_space
    noise = np.random.default_rng(seed).normal(size=(count, *space.shape))
    return noise.clip(space.low, space.high).astype(np.float32)


def results_of(envs, steps=STEPS):
    """Returns everything that a loop gets from a vector env of Gymnasium, as text."""
    found = [envs.reset(seed=0)]
    for action in actions(envs, steps):
        found.append(envs.step(action))
        done = found[-1][2] | found[-1][3]
        if envs.metadata["autoreset_mode"] == AutoresetMode.DISABLED and done.any():
            found.append(envs.reset(options={"reset_mask": done}))
    return repr(found)


def play(env, steps):
    env.reset(seed=0)
    for action in actions(env, steps):
        if any(env.step(action)[2:4]):
            env.reset()


def vectors(folder):
    import batchstudio as bs

    found = {}
    for kind in (SyncVectorEnv, AsyncVectorEnv):
        for mode in AutoresetMode:
            name = f"{kind.__name__}-{mode.name}"
            plain, envs = (kind([hopper] * 2, autoreset_mode=mode) for _ in range(2))
            bs.watch(envs)
            probe = bs.watch(gym.wrappers.vector.ClipAction(envs))
            is_same = results_of(envs) == results_of(plain)
            probe.history().save(folder / f"{name}.zip")
            save_seen(folder / name, envs.get_attr("seen"))
            probe.close()
            found[name] = is_same and results_of(envs, 30) == results_of(plain, 30)
            plain.close(), envs.close()
    return found


class Pushed(HalfCheetahEnv):
    """A user's env, with a dict for an observation and a cost that is given as a positive number."""

    count = 0

    def step(self, action):
        self.count += 1
        self.data.qvel[0] += self.count == 20
        obs, reward, *ends, info = super().step(action)
        info = {"run_reward": info["reward_forward"], "ctrl_cost": -info["reward_ctrl"]}
        return {"joints": obs, "goal": np.ones(2)}, reward, *ends, info | {"note": "text"}


class Broken(HalfCheetahEnv):
    """It pays for its control cost, and one step has a NaN."""

    count = 0

    def step(self, action):
        self.count += 1
        obs, _, *ends, info = super().step(action)
        forward = np.nan if self.count == 500 else info["reward_forward"]
        terms = {"reward_forward": forward, "ctrl_cost": -info["reward_ctrl"]}
        return obs, sum(terms.values()), *ends, terms


def singles(folder):
    import batchstudio as bs

    envs = {f"{task}-v4": gym.make(f"{task}-v4") for task in ("Ant", "Humanoid", "Swimmer")}
    envs |= {"repeat": Repeat(hopper()), "pushed": Pushed()}
    for name, env in envs.items():
        with bs.watch(env) as probe:
            play(env, 40)
            if name == "pushed":
                copy.deepcopy(env).step(np.zeros(6))
                play(env, 5)
            probe.history().save(folder / f"{name}.zip")
    save_seen(folder / "repeat", [envs["repeat"].get_wrapper_attr("seen")])
    sunk = gym.make("Ant-v5")
    sunk.unwrapped.init_qpos[2] = 0.05
    runs = {task: gym.make(f"{task}-v5") for task in STOCK} | {"broken": Broken(), "sunk": sunk}
    for name, env in runs.items():
        bs.watch(env, log=folder / name, log_every=1024)
        play(env, 3072 if name in ("HalfCheetah", "Swimmer", "HumanoidStandup") else 1024)
        env.close()
    try:
        bs.watch(gym.make_vec("CartPole-v1", 2, vectorization_mode="async"))
    except bs.Error as error:
        return {
            "refusal": str(error),
            "hooks": [n for n in ("step", "reset") if n in vars(sunk.unwrapped)],
        }


def evaluate_agent():
    results_of(gym.make_vec("Walker2d-v5", 1), 5)


def own_loop(folder, mode):
    """It is for `batchstudio run`, and only `envs` is the trainer's."""
    results_of(gym.make_vec("Pendulum-v1", 2), 5)
    evaluate_agent()
    eval_envs = gym.make_vec("Walker2d-v5", 1)
    results_of(eval_envs, 5)
    envs = {"sync": SyncVectorEnv, "async": functools.partial(AsyncVectorEnv, context="spawn")}[
        mode
    ]([hopper] * 2)
    results_of(envs)
    results_of(gym.make_vec("Walker2d-v5", 1), 5)
    save_seen(folder / "seen", envs.get_attr("seen"))
    envs.close()


def own_probe(folder):
    import batchstudio as bs

    envs = gym.make_vec("Hopper-v5", 1)
    core = envs.envs[0].unwrapped
    with bs.Probe(core.model, "mine") as probe:
        envs.reset()
        for action in actions(envs, 20):
            probe.record({"qpos": core.data.qpos[None]}, mine=envs.step(action)[1])


if __name__ == "__main__":
    mujoco.set_mju_user_warning(lambda _: None)
    print(json.dumps(globals()[sys.argv[1]](pathlib.Path(sys.argv[2]), *sys.argv[3:])))

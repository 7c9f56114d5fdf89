"""Programs for a Python with mjlab: `python mjlab_trainer.py PROGRAM FOLDER`.

`train` has nothing of batchstudio's. Each program prints what it found as its last line.
"""

import dataclasses
import gc
import json
import logging
import pathlib
import sys
import time
import weakref
from unittest import mock

import mjlab.tasks  # noqa: F401
import numpy as np
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.envs.mdp import dr
from mjlab.envs.mdp.curriculums import reward_curriculum
from mjlab.managers import EventTermCfg, RecorderTerm, RecorderTermCfg, TerminationTermCfg
from mjlab.managers.command_manager import CommandTerm, CommandTermCfg
from mjlab.managers.curriculum_manager import CurriculumTermCfg
from mjlab.managers.scene_entity_config import SceneEntityCfg
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.scripts import train as training
from mjlab.tasks.registry import load_env_cfg

TASK, ENVS = "Mjlab-Cartpole-Balance", 6
PROGRAM, FOLDER = sys.argv[1], pathlib.Path(sys.argv[2])


class StepCount(CommandTerm):
    command = property(lambda self: self._env.episode_length_buf[:, None].float())

    def _update_metrics(self): ...

    def _resample_command(self, env_ids): ...

    def _update_command(self, env_ids): ...


class SteadyVelocityCommand(StepCount):
    command = property(lambda self: torch.tensor([0.5, 0.0, 0.25]).expand(self.num_envs, 3))


class MovingCart(StepCount):
    def _update_command(self, env_ids):
        self._env.sim.data.qpos[self._env.episode_length_buf == 7, 0] += 0.002


@dataclasses.dataclass(kw_only=True)
class CommandCfg(CommandTermCfg):
    kind: type

    def build(self, env):
        return self.kind(self, env)


def tilted(env):
    return env.sim.data.qpos[:, 1].abs() > 0.4


def push(env, env_ids):
    env.sim.data.qvel[env_ids, 0] += 0.5


def eventful(config):
    """Adds falls, pushes, commands, and a mass that is drawn again at each reset."""
    config.scene.num_envs, config.episode_length_s = ENVS, 0.6
    config.terminations["tilted"] = TerminationTermCfg(func=tilted)
    config.events["push"] = EventTermCfg(func=push, mode="interval", interval_range_s=(0.2, 0.4))
    carts = SceneEntityCfg("cartpole", body_names=("cart",))
    scaling = {"ranges": (0.5, 2.0), "operation": "scale", "asset_cfg": carts}
    config.events["mass"] = EventTermCfg(func=dr.body_mass, mode="reset", params=scaling)
    config.commands = {
        name: CommandCfg(kind=kind, resampling_time_range=(9, 9))
        for name, kind in (("count", StepCount), ("twist", SteadyVelocityCommand))
    }
    return config


class Witness(RecorderTerm):
    """Keeps mjlab's own tensors of each step, from before any reset, through mjlab's own hooks."""

    def __init__(self, cfg, env):
        super().__init__(cfg, env)
        self.rows, self.before_reset = [], None

    def now(self):
        env = self._env
        tensors = {
            **{n: getattr(env.sim.data, n)[:] for n in ("qpos", "qvel", "ctrl", "time")},
            "action": env.action_manager.action,
            "reward": env.reward_buf,
            "done": env.reset_buf,
            "termination/tilted": env.termination_manager.get_term("tilted"),
            "termination/time_out": env.reset_time_outs,
            "commands/count": env.command_manager.get_command("count"),
            "body_mass": env.sim.model.body_mass[:],
            "weight": torch.tensor(env.reward_manager.get_term_cfg("smooth_reward").weight),
        }
        return {name: tensor.numpy().copy() for name, tensor in tensors.items()}

    def record_pre_reset(self, env_ids):
        self.before_reset = self.now()

    def record_post_step(self):
        self.rows.append(self.before_reset or self.now())
        self.before_reset = None

    def close(self):
        tables = {name: np.stack([row[name] for row in self.rows]) for name in self.rows[0]}
        np.savez(FOLDER / "own.npz", **tables)
        print("trained", flush=True)
        while (FOLDER / "wait").exists():
            time.sleep(0.1)


def train():
    config = training.TrainConfig.from_task(TASK)
    eventful(config.env).recorders = {"witness": RecorderTermCfg(func=Witness)}
    stages = {"reward_name": "smooth_reward", "stages": [{"step": 50, "weight": 0.5}]}
    config.env.curriculum = {"less": CurriculumTermCfg(func=reward_curriculum, params=stages)}
    config.agent.max_iterations, config.agent.logger = 4, "tensorboard"
    training.launch_training(TASK, dataclasses.replace(config, log_root=FOLDER, gpu_ids=None))
    (checkpoint,) = FOLDER.glob("*/*/model_3.pt")
    weights = torch.load(checkpoint, weights_only=False)["actor_state_dict"].values()
    return [number for each in weights for number in each.ravel().tolist()]


def watch():
    import batchstudio as bs
    from batchstudio.history.schema import state

    found, logged = {}, []
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("batchstudio").addHandler(handler)

    def made():
        config = eventful(load_env_cfg(TASK))
        config.seed = 1
        return RslRlVecEnvWrapper(ManagerBasedRlEnv(config, "cpu"))

    def step(env, count=1):
        for _ in range(count):
            env.step(torch.zeros(ENVS, 1))

    def refusal(env, **options):
        try:
            bs.watch(env, **options)
        except bs.Error as error:
            return str(error)

    env = made()
    found["refusals"] = [refusal(env, when="rewrd < 0", incidents=FOLDER), refusal(env, dt=1)]
    probe = bs.watch(env)
    with torch.inference_mode():
        step(env, 3)

    env.unwrapped.sim.model.body_mass[2, -1] = 7.0
    env.unwrapped.reset(env_ids=torch.tensor([1]))
    step(env)
    history = probe.history()
    found["masses"] = [history.frame(2, k).model.body_mass[-1] for k in (2, 3)]
    found["episode steps"] = history.read("episode_step", [0, 1], 3).ravel().tolist()
    probe.close()
    step(env)
    found["after close"] = [len(history.steps), "step" in vars(env.unwrapped)]

    # The ring has 11 rows, so that its end falls among the queued rows.
    probe = bs.watch(env, "nan", 0.5, incidents=FOLDER / "incidents", answer_every=7)
    step(env, 26)
    env.unwrapped.sim.data.qvel[4] = torch.nan
    step(env, 3)
    env.close()
    (incident,) = (FOLDER / "incidents").iterdir()
    found["incident"] = incident.name, bs.open(incident).read("health").ravel().tolist()

    config = load_env_cfg(TASK)
    config.scene.num_envs = 2
    config.commands = {"move": CommandCfg(kind=MovingCart, resampling_time_range=(9, 9))}
    (motor,) = config.scene.entities["cartpole"].articulation.actuators
    motor.delay_min_lag = motor.delay_max_lag = 2
    env = ManagerBasedRlEnv(config, "cpu")
    env.reset()
    probe = bs.watch(env, "delayed", answer_every=7)
    for index in range(20):
        env.step(torch.full((2, 1), (-1.0) ** index))
    found["delayed"] = str(FOLDER / "delayed.zarr")
    probe.history().save(found["delayed"])
    env.close()
    motor.delay_min_lag = motor.delay_max_lag = 0

    env, divergence = made(), state.divergence
    probe = bs.watch(env, "lost block")
    for index in range(60):
        is_full = 23 <= index <= 26
        effect = torch.OutOfMemoryError("The card is full.") if is_full else divergence
        with mock.patch.object(state, "divergence", side_effect=effect):
            env.step(torch.full((ENVS, 1), index / 64))
    history = probe.history()
    found["lost block"] = list(history.steps), (64 * history.read("action", 0)).ravel().tolist()
    env.close()

    logged.clear()
    env = made()
    manager = env.unwrapped.reward_manager
    type(manager).compute = lambda self, dt: torch.ones(ENVS)
    del manager._step_reward
    probe = bs.watch(env, "later version")
    step(env, 3)
    found["later version"] = list(probe.history().channels), logged

    reference = weakref.ref(env.unwrapped)
    del env, manager
    gc.collect()
    found["is freed"] = reference() is None, probe.history().read("reward").sum().item()
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[PROGRAM]()))

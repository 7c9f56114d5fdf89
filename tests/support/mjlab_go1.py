"""Programs on mjlab's Go1, for a Python with mjlab: `python mjlab_go1.py PROGRAM FOLDER`.

The physics is left out. It is slow on a CPU, and runs no operation of PyTorch's. Each program
prints what it found as its last line.
"""

import collections
import json
import logging
import math
import pathlib
import sys

import mjlab.tasks  # noqa: F401
import numpy as np
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers import EventTermCfg, RecorderTerm, RecorderTermCfg, RewardTermCfg
from mjlab.sim import Simulation
from mjlab.tasks.registry import load_env_cfg
from torch.utils._python_dispatch import TorchDispatchMode

import batchstudio as bs
from batchstudio.probe import run_log
from batchstudio.trainers.managers import models

PROGRAM, FOLDER = sys.argv[1], pathlib.Path(sys.argv[2])
ENVS = 6
# On a GPU, each of these reads a tensor on the host, or makes one from the host's memory.
# `numpy()` calls `resolve_conj`, and `torch.tensor` and `from_numpy` call `lift_fresh`.
WAITS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select"}
WAITS |= {"resolve_conj", "lift_fresh"}
HOOKED = {"step", "process_action", "compute", "apply"}


def made(config, randomises_at_resets):
    """Returns an env in which one episode ends in each step, as in a large batch."""
    config.seed, config.scene.num_envs, config.episode_length_s = 1, ENVS, ENVS * 0.02
    for event in config.events.values():
        if randomises_at_resets and event.mode == "startup":
            event.mode = "reset"
    env = ManagerBasedRlEnv(config, "cpu")
    env.reset()
    env.episode_length_buf[:] = torch.arange(ENVS)
    return env


@torch.inference_mode()
def step(env, count):
    for _ in range(count):
        env.step(torch.randn(ENVS, 12))


def is_called_by_the_probe(frame):
    """Returns whether batchstudio has been called since the last method of mjlab's that it hooks."""
    while frame is not None:
        package = frame.f_globals["__name__"].partition(".")[0]
        if package == "batchstudio":
            return True
        if package == "mjlab" and frame.f_code.co_name in HOOKED:
            return False
        frame = frame.f_back
    return False


class Costs(TorchDispatchMode):
    """Counts the probe's operations that are not views, and its waits."""

    def __init__(self):
        super().__init__()
        self.operations, self.waits = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if is_called_by_the_probe(sys._getframe(1)):
            name = function.__name__.partition(".")[0]
            indices = arguments[1] if name in ("index", "index_put_") else ()
            if name in WAITS or any(getattr(i, "dtype", None) == torch.bool for i in indices):
                self.waits[name] += 1
            # `reshape` and `to` count as views, but may copy.
            outputs = result if isinstance(result, list | tuple) else [result]
            if not function.is_view or memory(outputs[0]) != memory(arguments[0]):
                self.operations[name] += 1
        return result


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


def costs():
    # The log is read once in so many steps.
    found, steps = {}, 128
    # A slow machine would get early clips, which a long training does not have.
    run_log._EARLY_SECONDS = math.inf
    for case in ("default", "random resets", "breakpoint"):
        env = made(load_env_cfg("Mjlab-Velocity-Flat-Unitree-Go1"), case != "default")
        with bs.watch(env, "go1", log=FOLDER / case):
            step(env, 1)
            viewer = bs.open("go1")
            if case == "breakpoint":
                viewer.trainer.set_breakpoint("reward < -1000 or qvel > 1000", "a test")
            step(env, 63)
            with Costs() as counted:
                step(env, steps)
        found[case] = steps, counted.operations, counted.waits
    return found


class Witness(RecorderTerm):
    """Keeps mjlab's own tensors from before any reset, and those with which each step began."""

    def __init__(self, cfg, env):
        super().__init__(cfg, env)
        self.rows, self.starts = [], []

    def record_pre_reset(self, env_ids):
        env = self._env
        twist, terrain = env.command_manager.get_term("twist"), env.scene.terrain
        tensors = {
            "done": env.reset_buf,
            "reward": env.reward_buf,
            "encoder_bias/robot": env.scene["robot"].data.encoder_bias,
            "terrain_level": terrain.terrain_levels,
            "terrain_type": terrain.terrain_types,
            **{f"metrics/twist/{name}": value for name, value in twist.metrics.items()},
        }
        row = {name: tensor.numpy().copy() for name, tensor in tensors.items()}
        for prefix, manager in (("", env.metrics_manager), ("reward/", env.reward_manager)):
            each_env = [dict(manager.get_active_iterable_terms(index)) for index in range(ENVS)]
            for name in manager.active_terms:
                row[f"metrics/{prefix}{name}"] = np.float32([each[name][0] for each in each_env])
        self.rows.append(row)

    def record_post_step(self):
        sim = self._env.sim
        tensors = {"qpos": sim.data.qpos, "qvel": sim.data.qvel}
        tensors |= {name: getattr(sim.model, name) for name in ("geom_friction", "body_ipos")}
        self.starts.append({name: tensor.numpy().copy() for name, tensor in tensors.items()})


def sometimes_bad(env):
    """Returns a strided tensor, with a NaN in env 2 at step 40 and an infinity in env 5 at 45."""
    values = torch.ones(ENVS, 2)
    if bad := {41: (2, torch.nan), 46: (5, torch.inf)}.get(env.common_step_counter):
        values[bad[0]] = bad[1]
    return values[:, 0]


def stir(env, env_ids):
    env.sim.data.qpos[:, 0] += 0.001
    env.sim.data.qvel[:, 0] += 0.1


def relevel(env, env_ids):
    env.scene.terrain.terrain_levels[env_ids] = torch.randint(2, (len(env_ids),))


def channels():
    """Saves 70 rows, in which each env's model is drawn again several times in each block."""
    config = load_env_cfg("Mjlab-Velocity-Rough-Unitree-Go1")
    generator = config.scene.terrain.terrain_generator
    generator.num_rows, generator.sub_terrains = 2, dict([*generator.sub_terrains.items()][:2])
    config.terminations = {"time_out": config.terminations["time_out"]}
    config.rewards["shaky"] = RewardTermCfg(func=sometimes_bad, weight=0.5)
    config.events["stir"] = EventTermCfg(func=stir, mode="step")
    config.events["level"] = EventTermCfg(func=relevel, mode="reset")
    config.recorders = {"witness": RecorderTermCfg(func=Witness)}
    env = made(config, randomises_at_resets=True)
    witness = env.recorder_manager.get_term("witness")
    witness.record_post_step()
    logged, handler = [], logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("batchstudio").addHandler(handler)
    # So that a check finds more changed envs than it has guessed.
    models._MIN_FETCHED_ENVS = 2
    with bs.watch(env, "go1", incidents=FOLDER / "incidents") as probe:
        step(env, 70)
        probe.history().save(FOLDER / "rows.zarr")
    for name, rows in (("own", witness.rows), ("starts", witness.starts[:-1])):
        np.savez(FOLDER / name, **{key: np.stack([row[key] for row in rows]) for key in rows[0]})
    return logged


if __name__ == "__main__":
    for method in ("step", "forward", "sense", "recompute_constants"):
        setattr(Simulation, method, lambda *_: None)
    torch.set_num_threads(1)
    print(json.dumps(globals()[PROGRAM]()))

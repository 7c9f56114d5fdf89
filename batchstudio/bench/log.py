"""Measures training with a probe that keeps a log, against the same training with no probe."""

import importlib.util
import os
import sys
import tempfile

import jax
import numpy as np

from batchstudio.bench import mjlab, training
from batchstudio.bench.figure import Figure
from batchstudio.bench.subject import Subject
from batchstudio.probe.probe import Probe
from batchstudio.probe.settings import LOG_EVERY

_BRAX_TASK, _EPOCH_STEPS, _WARM_EPOCHS = "CheetahRun", 160, 2
_MJLAB_TASK, _ITERATION_STEPS = "Mjlab-Cartpole-Balance", 32
_STEPS = 4 * LOG_EVERY
_TARGET = 0.99


def measure(subject: Subject) -> list[Figure]:
    brax = rsl_rl = None
    name = f"bench-{os.getpid()}"
    with tempfile.TemporaryDirectory() as folder:
        if subject.mjlab_python:
            with mjlab.trainings(subject.mjlab_python, _MJLAB_TASK, name, f"{folder}/a") as rounds:
                rsl_rl = rounds(_STEPS // _ITERATION_STEPS, "with a log")
        if importlib.util.find_spec("mujoco_playground"):
            brax = _brax_rates(name, f"{folder}/b")
    return [
        _figure("log_ppo", f"PPO on {_BRAX_TASK}", brax),
        _figure("log_mjlab", f"RSL-RL on {_MJLAB_TASK}", rsl_rl),
    ]


def _figure(key: str, what: str, rates: np.ndarray | None) -> Figure:
    # A median would leave out the few rounds in which a clip is saved, so the times are added up.
    logged, plain = (None, None) if rates is None else (1 / np.mean(1 / rates, axis=0)).tolist()
    return Figure(key, f"{what}: with a log / with no probe", logged, plain, "env-steps/s", _TARGET)


def _brax_rates(name: str, folder: str) -> np.ndarray:
    from mujoco_playground import wrapper

    env, eval_env = training.tasks(_BRAX_TASK)
    envs = 128 if jax.default_backend() == "cpu" else 4096
    count = _WARM_EPOCHS + _STEPS // _EPOCH_STEPS
    print(f"PPO on {_BRAX_TASK}: with a log.", file=sys.stderr, flush=True)
    with Probe(env.mj_model, name, log=folder) as probe:
        wraps = probe.wrap(wrapper.wrap_for_brax_training), wrapper.wrap_for_brax_training
        both = [training.epochs(env, eval_env, wrap, envs, _EPOCH_STEPS, count) for wrap in wraps]
        return np.array(list(zip(*both, strict=True)))[_WARM_EPOCHS:]

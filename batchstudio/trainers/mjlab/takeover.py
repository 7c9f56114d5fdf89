"""Lets an mjlab script build its env and its runner, and takes over where it would learn."""

import functools
import importlib
import itertools
import sys
from collections.abc import Callable
from typing import Any

from batchstudio.evaluation import driver
from batchstudio.trainers.adapter import Job

# MuJoCo Warp is slow on a CPU.
_CPU_ENVS = 64
# A script may take a few steps by itself before it trains.
_MAX_OWN_STEPS = 100


def prepare(env_class: Any, job: Job) -> None:
    """Call it as soon as the env's module has run, before the script has imported the rest."""
    vars(importlib.import_module("mjlab.utils.os"))["dump_yaml"] = lambda *_, **__: None
    gpu = vars(importlib.import_module("mjlab.utils.gpu"))
    select_gpus = gpu["select_gpus"]

    def select_one(*arguments: object, **options: object) -> tuple[object, int]:
        chosen, count = select_gpus(*arguments, **options)
        return chosen and chosen[:1], min(count, 1)

    gpu["select_gpus"] = select_one
    initialise = env_class.__init__

    @functools.wraps(initialise)
    def initialise_for_job(env: Any, cfg: Any, device: str, *_: object, **options: object) -> None:
        is_cpu = str(device) == "cpu"
        cfg.scene.num_envs = job.num_envs(_CPU_ENVS if is_cpu else driver.default_num_envs(True))
        # The guard and the recorders write files.
        cfg.sim.nan_guard.enabled, cfg.recorders, cfg.auto_reset = False, {}, True
        initialise(env, cfg, device, **options | {"render_mode": None})
        if wrappers := sys.modules.get("mjlab.utils.wrappers"):
            wrappers.VideoRecorder.__new__ = lambda _, env, *__, **___: env
        env.step = _refusing_to_train(env.step, job)
        for runner in vars(importlib.import_module("rsl_rl.runners")).values():
            if isinstance(runner, type) and "learn" in vars(runner):
                _take_over_learn(runner, job)

    env_class.__init__ = initialise_for_job


def _refusing_to_train(step: Callable[..., object], job: Job) -> Callable[..., object]:
    counter = itertools.count()

    def counted_step(*arguments: object, **options: object) -> object:
        if next(counter) > _MAX_OWN_STEPS:
            job.refuse(
                "The command steps its env, but not from the learn of one of RSL-RL's runners, so "
                "its network cannot be found. Give the command that trains."
            )
        return step(*arguments, **options)

    return counted_step


def _take_over_learn(runner_class: Any, job: Job) -> None:
    initialise = runner_class.__init__

    @functools.wraps(initialise)
    def initialise_and_replace(runner: Any, *arguments: object, **options: object) -> None:
        from batchstudio.trainers.mjlab.driver import MjlabDriver

        def drive(*_: object, **__: object) -> None:
            del runner.env.unwrapped.step
            job.run(lambda: MjlabDriver(runner, job))

        initialise(runner, *arguments, **options)
        # An attribute of the object also takes the place of a subclass's own `learn`.
        runner.learn = drive

    runner_class.__init__ = initialise_and_replace

"""A program for mjlab's Python, which trains a task twice in turns: with a probe, and without.

Its arguments are the task, the probe's name and its log. For each line on its input, it trains one
round, and prints what `training.Round` has. If the line is `last`, the round includes closing the
probe, which saves a point and a clip.
"""

# pyright: reportMissingImports=false

import dataclasses
import functools
import os
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import psutil

_ENVS_ON_A_CPU, _ENVS_ON_A_GPU = 64, 4096
_SAMPLE_SECONDS = 0.002


class _Training:
    """One training with its own random numbers, so that the two are identical on a CPU."""

    def __init__(self, task: str, probe_name: str | None = None, log: str | None = None) -> None:
        import mjlab.tasks.registry as tasks
        import torch
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper

        import batchstudio as bs

        self._torch = torch
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
        config, agent = tasks.load_env_cfg(task), tasks.load_rl_cfg(task)
        config.seed = 0
        config.scene.num_envs = _ENVS_ON_A_CPU if device == "cpu" else _ENVS_ON_A_GPU
        self._env = env = RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device), agent.clip_actions)
        if probe_name:
            bs.watch(env, probe_name, log=log)
        self._runner = MjlabOnPolicyRunner(env, dataclasses.asdict(agent), None, device)
        self.env_steps = agent.num_steps_per_env * env.num_envs
        self._runner.learn(1, init_at_random_ep_len=True)
        self._random_state = torch.get_rng_state()

    def iterate(self, is_last: bool) -> tuple[float, float]:
        """Collects one rollout and learns from it. Returns the seconds, and those of the CPU."""
        self._torch.set_rng_state(self._random_state)
        began, cpu_began = time.perf_counter(), time.process_time()
        # RSL-RL waits for the device as it adds up the losses.
        self._runner.learn(1)
        if is_last:
            self._env.close()
        self._random_state = self._torch.get_rng_state()
        return time.perf_counter() - began, time.process_time() - cpu_began


class _ProbeClock:
    """Counts the CPU time of the probe's hooks, and of every thread that is started after it.

    A timer samples the stack of the trainer's thread. That thread's time since the sample before is
    the probe's if, of the probe and the trainer's packages, the probe is the innermost.
    """

    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages
        self._process = psutil.Process()
        self._trainer_threads = {thread.id for thread in self._process.threads()}
        self._in_hooks, self._sampled = 0.0, time.thread_time()
        signal.signal(signal.SIGPROF, self._sample)
        signal.setitimer(signal.ITIMER_PROF, _SAMPLE_SECONDS, _SAMPLE_SECONDS)

    def read(self) -> float:
        # This way, threads that have ended are counted too.
        threads = (each for each in self._process.threads() if each.id in self._trainer_threads)
        of_trainer = sum(each.user_time + each.system_time for each in threads)
        return self._in_hooks + time.process_time() - of_trainer

    def stop(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)

    def _sample(self, _signal: int, frame: types.FrameType | None) -> None:
        before, self._sampled = self._sampled, time.thread_time()
        for caller, _ in traceback.walk_stack(frame):
            package = caller.f_globals.get("__name__", "").partition(".")[0]
            if package == "batchstudio":
                self._in_hooks += self._sampled - before
            if package in ("batchstudio", *self._packages):
                return


def take_turns(make: Callable[..., Any], packages: Sequence[str], name: str, log: str) -> None:
    """Trains a round for each line of the input. `make` returns something like a `_Training`."""
    # mjlab and Warp print much, which must not get among the results.
    with os.fdopen(os.dup(1), "w") as results, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        plain = make()
        clock = _ProbeClock(packages)
        watched = make(name, log)
        for index, line in enumerate(sys.stdin):
            began, order = clock.read(), (plain, watched) if index % 2 else (watched, plain)
            took = {training: training.iterate(line == "last\n") for training in order}
            (seconds, cpu_seconds), (plain_seconds, _) = took[watched], took[plain]
            found = plain.env_steps, seconds, plain_seconds, cpu_seconds, clock.read() - began
            print(*found, file=results, flush=True)
        clock.stop()


if __name__ == "__main__":
    task, name, log = sys.argv[1:]
    take_turns(functools.partial(_Training, task), ("mjlab", "rsl_rl"), name, log)

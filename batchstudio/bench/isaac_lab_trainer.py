"""Like `mjlab_trainer`, for a task of Isaac Lab's with RSL-RL.

A process can have only one of Isaac Lab's simulations, so the training without a probe has its own.
"""

# pyright: reportMissingImports=false

import functools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from batchstudio.bench import mjlab_trainer

_ENVS_ON_A_CPU, _ENVS_ON_A_GPU = 64, 4096


class _IsaacLabTraining:
    def __init__(self, task: str, probe_name: str | None = None, log: str | None = None) -> None:
        import gymnasium
        import torch
        from isaaclab_rl import rsl_rl
        from isaaclab_tasks import utils

        import batchstudio as bs

        device = "cuda:0" if torch.cuda.is_available() else "cpu"
        envs = _ENVS_ON_A_CPU if device == "cpu" else _ENVS_ON_A_GPU
        config = utils.parse_env_cfg(task, device=device, num_envs=envs)
        agent = utils.load_cfg_from_registry(task, "rsl_rl_cfg_entry_point")
        agent = rsl_rl.handle_deprecated_rsl_rl_cfg(agent, rsl_rl.check_rsl_rl_version())
        config.seed, agent.device = 0, device
        self._env = rsl_rl.RslRlVecEnvWrapper(gymnasium.make(task, cfg=config), agent.clip_actions)
        if probe_name:
            bs.watch(self._env, probe_name, log=log)
        self._runner = rsl_rl.create_rsl_rl_runner(self._env, agent, log_dir=None)
        self.env_steps = agent.num_steps_per_env * envs
        self._runner.learn(1, init_at_random_ep_len=True)

    def iterate(self, is_last: bool) -> tuple[float, float]:
        """Collects one rollout and learns from it. Returns the seconds, and those of the CPU."""
        began, cpu_began = time.perf_counter(), time.process_time()
        self._runner.learn(1)
        if is_last:
            self._env.close()
        return time.perf_counter() - began, time.process_time() - cpu_began


class _InOwnProcess:
    """The training without a probe."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.env_steps = self._process.submit(_env_steps, task).result()

    def iterate(self, is_last: bool) -> tuple[float, float]:
        return self._process.submit(_iterate, self._task, is_last).result()


_plain = functools.cache(_IsaacLabTraining)


def _env_steps(task: str) -> int:
    return _plain(task).env_steps


def _iterate(task: str, is_last: bool) -> tuple[float, float]:
    return _plain(task).iterate(is_last)


def _make(task: str, *probe: str) -> _IsaacLabTraining | _InOwnProcess:
    return _IsaacLabTraining(task, *probe) if probe else _InOwnProcess(task)


if __name__ == "__main__":
    (task, name, log), sys.argv[1:] = sys.argv[1:], []
    packages = "isaaclab", "isaaclab_newton", "mujoco_warp", "rsl_rl"
    mjlab_trainer.take_turns(functools.partial(_make, task), packages, name, log)

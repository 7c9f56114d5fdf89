"""A program for mjlab's Python, which trains a task twice in turns: with a probe, and without.

Its arguments are the task, the probe's name and, optionally, its log. For each number on its input,
it trains so many rounds. For each round, it prints the env-steps per second of both trainings.
"""

# pyright: reportMissingImports=false

import dataclasses
import os
import sys
import time


class _Training:
    """One training with its own random numbers, so that the two are identical on a CPU."""

    def __init__(self, task: str, probe_name: str | None, log: str | None = None) -> None:
        import mjlab.tasks.registry as tasks
        import torch
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper

        import batchstudio as bs

        self._torch = torch
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
        config, agent = tasks.load_env_cfg(task), tasks.load_rl_cfg(task)
        config.seed, config.scene.num_envs = 0, 64 if device == "cpu" else 4096
        env = RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device), agent.clip_actions)
        if probe_name:
            bs.watch(env, probe_name, log=log)
        self._runner = MjlabOnPolicyRunner(env, dataclasses.asdict(agent), None, device)
        self._env_steps = agent.num_steps_per_env * env.num_envs
        self._is_first = True
        self._random_state = torch.get_rng_state()

    def iterate(self) -> float:
        """Collects one rollout and learns from it. Returns the env-steps per second."""
        self._torch.set_rng_state(self._random_state)
        began = time.perf_counter()
        # RSL-RL waits for the device as it adds up the losses.
        self._runner.learn(1, init_at_random_ep_len=self._is_first)
        seconds = time.perf_counter() - began
        self._is_first, self._random_state = False, self._torch.get_rng_state()
        return self._env_steps / seconds


def main(task: str, name: str, log: str | None = None) -> None:
    # mjlab and Warp print much, which must not get among the results.
    with os.fdopen(os.dup(1), "w") as results, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        watched, plain = _Training(task, name, log), _Training(task, None)
        for line in sys.stdin:
            for index in range(int(line)):
                order = (plain, watched) if index % 2 else (watched, plain)
                rates = {training: training.iterate() for training in order}
                print(rates[watched], rates[plain], file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

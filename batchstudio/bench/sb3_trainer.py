"""Like `mjlab_trainer`, for PPO of Stable-Baselines3 with its defaults.

Its arguments are the task, the number of envs, the class of the vector env, the probe's name and
its log. A round is 2,048 steps of the whole batch, which is one rollout of a single env.
"""

# pyright: reportMissingImports=false

import functools
import sys
import time

from batchstudio.bench import mjlab_trainer

_ROUND = 2048


class _PpoTraining:
    """One training with its own random numbers, so that the two are identical."""

    def __init__(
        self, task: str, envs: int, kind: str, probe_name: str | None = None, log: str | None = None
    ) -> None:
        import numpy as np
        import torch
        from stable_baselines3 import PPO
        from stable_baselines3.common import env_util, vec_env

        import batchstudio as bs

        self._generators = (
            (np.random.get_state, np.random.set_state),
            (torch.get_rng_state, torch.set_rng_state),
        )
        self._env = env_util.make_vec_env(task, envs, seed=0, vec_env_cls=getattr(vec_env, kind))
        if probe_name:
            bs.watch(self._env, probe_name, log=log)
        self._ppo = PPO("MlpPolicy", self._env, n_steps=_ROUND // envs, seed=0, device="cpu")
        self.env_steps = _ROUND
        self._ppo.learn(_ROUND)
        self._states = [get() for get, _ in self._generators]

    def iterate(self, is_last: bool) -> tuple[float, float]:
        """Collects one rollout and learns from it. Returns the seconds, and those of the CPU."""
        for (_, put), state in zip(self._generators, self._states, strict=True):
            put(state)
        began, cpu_began = time.perf_counter(), time.process_time()
        self._ppo.learn(_ROUND, reset_num_timesteps=False)
        if is_last:
            self._env.close()
        self._states = [get() for get, _ in self._generators]
        return time.perf_counter() - began, time.process_time() - cpu_began


if __name__ == "__main__":
    task, envs, kind, name, log = sys.argv[1:]
    make = functools.partial(_PpoTraining, task, int(envs), kind)
    mjlab_trainer.take_turns(make, ("gymnasium", "stable_baselines3"), name, log)

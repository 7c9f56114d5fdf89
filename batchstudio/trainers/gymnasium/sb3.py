"""Follows an algorithm of Stable-Baselines3: its config, timesteps, checkpoints and statistics.

The algorithm gets no hook, since `save` would pickle it. Its `collect_rollouts` is on the stack
while it steps the env, and its logger still has the last update's statistics then.
"""

import inspect
import pathlib
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from batchstudio.probe.recorder import Recorder
from batchstudio.trainers.gymnasium import tap

_CURVES = {
    "approx_kl": "kl",
    "std": "action_std",
    "policy_gradient_loss": "policy_loss",
    "actor_loss": "policy_loss",
    "critic_loss": "value_loss",
    "entropy_loss": "entropy",
    "ent_coef": "alpha",
}
_UPDATES = "train/n_updates"


def rollout_of(env: object) -> dict[str, Any] | None:
    """Returns the variables of the `collect_rollouts` that is stepping an env, if there is one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in ("on_step", "on_rollout_start", "on_rollout_end"):
            return None
        if frame.f_code.co_name == "collect_rollouts":
            found = dict(frame.f_locals)
            trained = getattr(found.get("self"), "env", None)
            return found if getattr(trained, "unwrapped", None) is env else None
    return None


class AlgorithmFollower:
    """Looks for the algorithm in the steps after each reset, until it has found it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._algorithm: weakref.ref[Any] | None = None
        self._is_searching = True
        self._statistics: dict[str, Any] = {}
        self._updates = None
        # The last update has no step after it.
        recorder.at_close(self._log_update)

    def after_reset(self, *_: object) -> None:
        self._is_searching = True

    def keeps_step(self, env: object) -> bool:
        """Returns False for a step that evaluates on an env on which an algorithm has trained."""
        if self._is_searching:
            self._log_update()
            if (rollout := rollout_of(env)) is None:
                return self._algorithm is None
            self._is_searching = False
            self._algorithm = weakref.ref(rollout["self"])
            with self._recorder.faults.contained("follow Stable-Baselines3's progress"):
                self._follow(rollout["self"], rollout["callback"])
        if algorithm := self._algorithm and self._algorithm():
            # Each call of `learn` has a new logger.
            if (statistics := algorithm.logger.name_to_value) is not self._statistics:
                self._log_update()
                self._statistics = statistics
            if statistics.get(_UPDATES, self._updates) != self._updates:
                self._log_update()
        return True

    def _follow(self, algorithm: Any, callback: object) -> None:
        recorder, envs = self._recorder, algorithm.n_envs
        first_step, done = recorder.next_step, algorithm.num_timesteps
        files = list(_checkpoint_files(callback))
        recorder.follow(
            lambda step: max(done + (step + 1 - first_step) * envs, 0),
            lambda: [path for folder, pattern in files for path in folder.glob(pattern)],
        )
        settings = {"agent": tap.arguments_of(algorithm), "agent.class": type(algorithm)}
        wrapper = algorithm.env
        while wrapper is not wrapper.unwrapped:
            settings[type(wrapper).__name__] = tap.arguments_of(wrapper)
            wrapper = wrapper.venv
        recorder.tag(settings=settings)

    def _log_update(self) -> None:
        updates = self._statistics.get(_UPDATES, self._updates)
        if updates == self._updates:
            return
        self._updates = updates
        with self._recorder.faults.contained("keep the curves of Stable-Baselines3's learner"):
            values = {}
            for key, value in self._statistics.items():
                group, _, name = key.partition("/")
                if group == "train" and key != _UPDATES:
                    values[_CURVES.get(name, name)] = -value if name == "entropy_loss" else value
            self._recorder.log_learner(**values)


def _checkpoint_files(callback: Any) -> Iterator[tuple[pathlib.Path, str]]:
    """Yields the folder and the pattern of the models that each of a tree of callbacks saves."""
    if hasattr(callback, "name_prefix") and hasattr(callback, "save_path"):
        yield pathlib.Path(callback.save_path).absolute(), f"{callback.name_prefix}_*_steps.zip"
    if folder := getattr(callback, "best_model_save_path", None):
        yield pathlib.Path(folder).absolute(), "best_model.zip"
    for child in filter(
        None, getattr(callback, "callbacks", [getattr(callback, "callback", None)])
    ):
        yield from _checkpoint_files(child)

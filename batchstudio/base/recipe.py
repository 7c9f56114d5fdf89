"""`Recipe`, the one description of how to build a batch."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import mujoco

from batchstudio.base import validation
from batchstudio.base.env import ChannelFunction, Env, Policy, Randomize, Recurrent
from batchstudio.steppers.engines.engine import Buffers

TaskSpec = str | os.PathLike[str] | mujoco.MjModel | Env
"""A task's name, a reference to its factory, a model file, a model, or the `Env` itself."""

PolicySpec = str | os.PathLike[str] | Policy | Recurrent
"""A built-in policy's name, a checkpoint's path, a reference to a policy, or the policy."""

# A recording may come from anyone, so its recipe can name only what is built in.
BUILT_IN_TASKS = ("quadruped", "cartpole", "arm", "pile")
_STORABLE_POLICIES = {"own": None, "zero": "zero", "random": "random"}
_BARE_MODEL = "model"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of a `Simulation`, which describes each one. Creating it checks the numbers.

    A task keeps its recipe, so that a branch or a reloaded model can be built in the same way. A
    recording keeps the part of it that `to_json` returns.
    """

    task: TaskSpec = "quadruped"
    backend: str | None = None
    num_envs: int | None = None
    history: float = 5.0
    seed: int = 0
    policy: PolicySpec | None = None
    stochastic: bool = False
    randomize: Randomize | str | bool | None = None
    settings: Mapping[str, Any] | None = None
    naconmax: int | None = None
    njmax: int | None = None
    deterministic: bool = False
    episode_length: int | None = None
    channels: ChannelFunction | None = None
    keyframe: str | None = None
    reset_noise: float = 0.0
    devices: int = 1
    obs: bool = True
    policy_obs: str | None = None

    def __post_init__(self) -> None:
        validation.whole_number("--devices", self.devices, 1)
        validation.not_negative("--history", self.history)
        validation.whole_number("--seed", self.seed, 0, 2**32 - 1)
        validation.not_negative("--reset-noise", self.reset_noise)
        for option, count in (
            ("--num-envs", self.num_envs),
            ("--episode-length", self.episode_length),
            ("--naconmax", self.naconmax),
            ("--njmax", self.njmax),
        ):
            if count is not None:
                validation.whole_number(option, count, 1)

    @property
    def buffers(self) -> Buffers:
        return Buffers(_int_or_none(self.naconmax), _int_or_none(self.njmax))

    def to_json(self, bare: bool) -> dict[str, Any]:
        """Returns what a branch from a recording needs. The user's own code is stored as None.

        `bare` is whether the task has turned out to be only a model.
        """
        task = None
        if bare:
            task = _BARE_MODEL
        elif isinstance(self.task, str) and self.task in BUILT_IN_TASKS:
            task = self.task
        policies = [name for name, policy in _STORABLE_POLICIES.items() if policy == self.policy]
        return {
            "task": task,
            "policy": policies[0] if policies else None,
            "episode_length": _int_or_none(self.episode_length),
            "keyframe": None if self.keyframe is None else str(self.keyframe),
            "reset_noise": float(self.reset_noise),
            "deterministic": bool(self.deterministic),
            "settings": {key: str(value) for key, value in (self.settings or {}).items()},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], model: mujoco.MjModel) -> "Recipe | None":
        """Undoes `to_json`, given the recorded model. Returns None if the task is not built in."""
        if stored.get("task") == _BARE_MODEL:
            return dataclasses.replace(
                cls.for_task(model, stored),
                keyframe=stored.get("keyframe"),
                reset_noise=stored.get("reset_noise", 0.0),
            )
        name = str(stored.get("task"))
        return cls.for_task(name, stored) if name in BUILT_IN_TASKS else None

    @classmethod
    def for_task(cls, task: TaskSpec, stored: Mapping[str, Any]) -> "Recipe":
        """Returns a recipe for `task`, with those stored options that suit any task."""
        return cls(
            task,
            policy=_STORABLE_POLICIES.get(str(stored.get("policy"))),
            episode_length=stored.get("episode_length") or None,
            deterministic=bool(stored.get("deterministic")),
        )


def names_its_policy(stored: Mapping[str, Any]) -> bool:
    """Returns whether a result of `Recipe.to_json` says which policy made the rows."""
    return str(stored.get("policy")) in _STORABLE_POLICIES


def _int_or_none(count: int | None) -> int | None:
    return None if count is None else int(count)

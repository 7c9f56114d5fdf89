"""`Recipe`, the one definition of a simulation's options, for Python and for the command line.

It loads neither JAX nor MuJoCo, so that `--help` and a wrong option are answered at once.
"""

import argparse
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any, Union

from batchstudio.base import validation
from batchstudio.base.env import ChannelFunction, Env, Policy, Randomize, Recurrent

if TYPE_CHECKING:
    import mujoco

TaskSpec = Union[str, os.PathLike[str], "mujoco.MjModel", Env]
"""A task's name, a reference to its factory, a model file, a model, or the `Env` itself."""

PolicySpec = str | os.PathLike[str] | Policy | Recurrent
"""A built-in policy's name, a checkpoint's path, a reference to a policy, or the policy."""

BACKENDS = ("mjx", "warp", "mujoco")
BUILT_IN_TASKS = ("quadruped", "cartpole", "arm", "pile")

# A recording may come from anyone, so its recipe can name only what is built in.
_STORABLE_POLICIES = {"own": None, "zero": "zero", "random": "random"}
_BARE_MODEL = "model"


@dataclasses.dataclass(frozen=True)
class Buffers:
    """The buffer sizes that the user has asked for. None lets the engine choose that size.

    Attributes:
        naconmax: Contacts, in the whole batch.
        njmax: Constraint rows, in each env.
    """

    naconmax: int | None = None
    njmax: int | None = None


def _flag(help: str, metavar: str | None = None, **settings: Any) -> dict[str, Any]:
    """Returns the metadata of a field that is also a flag: the arguments of `add_argument`.

    The flag is the field's name with hyphens, unless `flag` gives another.
    """
    return {"help": help, **settings} | ({"metavar": metavar} if metavar else {})


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.strip(), value


# `help` and editors show this docstring as that of `Simulation(...)`.
@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options of a `Simulation`, which steps a batch of envs and keeps their last seconds.

    Args:
        task: A built-in or Playground name, a model file, `module:factory`, an `MjModel` or
            an `Env`.
        backend: `mjx`, `warp`, or `mujoco` for C MuJoCo. The default is the one that an `Env` was
            built for, or `mjx`. If MJX would ignore a part of the model's physics, it is `mujoco`.
        num_envs: The default is 32 on a CPU or with C MuJoCo, and 4,096 on an accelerator.
        policy: `zero`, `random`, a checkpoint folder, an ONNX file or a folder of them,
            `module:function`, a `Recurrent`, or `fn(obs, rng) -> action` for one env. The default
            is the task's own, or `zero`.
        policy_obs: The key of the observation that an ONNX policy takes, if several would fit.
        stochastic: Samples a checkpoint's actions, rather than taking the most likely one.
        randomize: `fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)`, its
            `module:function`, or True for the task's own.
        settings: Values for a Playground task's config, by their dotted keys.
        naconmax: The contacts that Warp has room for in the whole batch.
        njmax: The constraint rows that Warp has room for in each env.
        deterministic: Makes Warp give the same bits in each run on a GPU, at a cost in speed.
        history: The least number of simulated seconds that the ring keeps.
        obs: Whether a task's observations are recorded. They are checked for NaN in any case.
        seed: Env `i` is first reset with `split(PRNGKey(seed), num_envs)[i]`.
        episode_length: The steps in an episode. The default is the task's own, or no limit.
        keyframe: The keyframe at which a bare model starts, in place of `qpos0`.
        reset_noise: The standard deviation of the noise on a bare model's first `qvel`.
        devices: How many of this machine's devices share the envs. After `jax.distributed` has
            been initialised, all its processes share them too, and each keeps its own envs' rows.
        channels: `fn(state) -> {name: array}` for one env, recorded with the other channels.
    """

    task: TaskSpec = field(
        default="quadruped",
        metadata=_flag(
            "a name from `batchstudio envs` (default: quadruped), a model file or module:factory",
            "TASK",
            flag="--env",
            nargs="?",
            const="quadruped",
        ),
    )
    _: dataclasses.KW_ONLY
    backend: str | None = field(
        default=None,
        metadata=_flag("the engine (default: the task's own, or mjx)", "|".join(BACKENDS)),
    )
    num_envs: int | None = field(
        default=None, metadata=_flag("default: 32 on a CPU, 4096 on a GPU", "N", type=int)
    )
    policy: PolicySpec | None = field(
        default=None,
        metadata=_flag("zero, random, a checkpoint folder, FILE.onnx or module:function"),
    )
    policy_obs: str | None = field(
        default=None, metadata=_flag("the observation for an ONNX file, if several fit", "KEY")
    )
    stochastic: bool = field(
        default=False, metadata=_flag("sample a checkpoint's actions", action="store_true")
    )
    randomize: Randomize | str | bool | None = field(
        default=None,
        metadata=_flag(
            "give each env its own model, by the task's randomiser or by module:function",
            "FUNCTION",
            nargs="?",
            const=True,
        ),
    )
    settings: Mapping[str, Any] | None = field(
        default=None,
        metadata=_flag(
            "a setting of a Playground task",
            "KEY=VALUE",
            flag="--set",
            type=_setting,
            action="extend",
            nargs="+",
        ),
    )
    naconmax: int | None = field(
        default=None, metadata=_flag("Warp's room for contacts, in the whole batch", "N", type=int)
    )
    njmax: int | None = field(
        default=None, metadata=_flag("Warp's room for constraint rows, in each env", "N", type=int)
    )
    deterministic: bool = field(
        default=False,
        metadata=_flag("have Warp repeat its bits on a GPU (slower)", action="store_true"),
    )
    history: float = field(
        default=5.0, metadata=_flag("how much to keep (default: 5)", "SECONDS", type=float)
    )
    obs: bool = field(
        default=True,
        metadata=_flag("do not record the observations", flag="--no-obs", action="store_false"),
    )
    seed: int = field(default=0, metadata=_flag("default: 0", "S", type=int))
    episode_length: int | None = field(
        default=None, metadata=_flag("in steps (default: the task's own)", "N", type=int)
    )
    keyframe: str | None = field(
        default=None, metadata=_flag("where a model file's episodes start", "NAME")
    )
    reset_noise: float = field(
        default=0.0, metadata=_flag("Gaussian, on a model file's first qvel", "S", type=float)
    )
    devices: int = field(
        default=1, metadata=_flag("share the envs among so many (default: 1)", "N", type=int)
    )
    channels: ChannelFunction | None = None

    def __post_init__(self) -> None:
        checked: dict[str, float] = {
            "devices": validation.whole_number("--devices", self.devices, 1),
            "seed": validation.whole_number("--seed", self.seed, 0, 2**32 - 1),
            "reset_noise": validation.not_negative("--reset-noise", self.reset_noise),
        }
        for name in ("num_envs", "episode_length", "naconmax", "njmax"):
            if (count := getattr(self, name)) is not None:
                checked[name] = validation.whole_number(f"--{name.replace('_', '-')}", count, 1)
        validation.not_negative("--history", self.history)
        if self.backend is not None:
            validation.names_among("backend", [self.backend], BACKENDS)
        # NumPy's numbers become Python's, which JSON can hold.
        vars(self).update(checked)

    @property
    def buffers(self) -> Buffers:
        return Buffers(self.naconmax, self.njmax)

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
            "episode_length": self.episode_length,
            "keyframe": None if self.keyframe is None else str(self.keyframe),
            "reset_noise": self.reset_noise,
            "deterministic": bool(self.deterministic),
            "settings": {key: str(value) for key, value in (self.settings or {}).items()},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], model: "mujoco.MjModel") -> "Recipe | None":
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

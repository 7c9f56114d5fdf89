"""`Task`, which is an `Env` with everything that decides how it is run."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import mujoco

from batchstudio.history.origin import Origin
from batchstudio.history.ring import jax_devices
from batchstudio.steppers.engines.engine import Engine
from batchstudio.steppers.env import Env, Memory, StateLike
from batchstudio.steppers.randomised import Randomised
from batchstudio.steppers.recipe import Recipe


class Actor(abc.ABC):
    """A policy whose weights are kept separate from its function.

    Attributes:
        params: Arrays that each step takes as an argument, so they can be swapped at any time.
        idle: Whether its action is always zero.
        hint: A sentence to add to an error in it.
    """

    params: Any = None
    idle = False
    hint = ""

    @functools.cached_property
    def cache_key(self) -> object:
        """A key for the compile cache. Copies of this actor share it, whatever their weights."""
        return object()

    def initial_memory(self) -> Memory:
        """Returns one env's memory at the start of an episode."""
        return ()

    @abc.abstractmethod
    def act(
        self, params: Any, obs: Any, memory: Memory, rng: jax.Array
    ) -> tuple[jax.Array, Memory]:
        """Returns one env's action, and its next memory."""


@dataclasses.dataclass(frozen=True)
class Task:
    """What a batch runs.

    Attributes:
        name: What messages and the window call it.
        recipe: What it was built from.
        env: The dynamics.
        bare: Whether it is only a model: the action is `ctrl`, and a step is one physics step.
        engine: The adapter for the engine that `env` was built for.
        policy: Chooses each action.
        randomised: Each env's model.
        episode_length: Steps after which an episode is truncated, or None for no limit.
        has_obs: Whether its observation is its own, and not merely a copy of the state.
        truncates: If set, it says of each new state whether the episode is truncated there.
        matmul_precision: The value of JAX's `jax_default_matmul_precision` to trace it with.
        programs: A cache of compiled programs. Variants of the task share it, so a branch starts
            quickly.
    """

    name: str
    recipe: Recipe
    env: Env
    bare: bool
    engine: Engine
    policy: Actor
    randomised: Randomised
    episode_length: int | None
    has_obs: bool = True
    truncates: Callable[[StateLike], jax.Array] | None = None
    matmul_precision: str = dataclasses.field(default_factory=jax_devices.matmul_precision)
    programs: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class TaskOrigin(Origin):
    """The origin of rows that this process has stepped. It has the task, for a branch to reuse."""

    live_task: Task = dataclasses.field(kw_only=True)


def live_task(origin: Origin) -> Task | None:
    """Returns the task that made some rows, if it is in this process."""
    return origin.live_task if isinstance(origin, TaskOrigin) else None


def why_actions_are_lost(env: Env, is_bare: bool) -> str:
    """Returns why no action can move anything, with the fix, or "" if one can.

    `is_bare` is whether the action is `ctrl`. Other tasks may apply theirs without an actuator.
    """
    if not is_bare:
        return "" if env.action_size else "this task takes no actions."
    model = env.mj_model
    if not model.nu:
        return (
            "the model has no actuators. Add an <actuator> section to an MJCF file. A URDF file "
            "has none, so save it as MJCF first."
        )
    if model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_ACTUATION):
        return 'the model turns its actuators off. Remove actuation="disable" from its <flag>.'
    groups = model.actuator_group.tolist()
    if all(group >= 0 and model.opt.disableactuator >> group & 1 for group in groups):
        return "the model turns its actuators off. Remove actuatorgroupdisable from its <option>."
    return ""

"""`Task`, which is an `Env` with everything that decides how it is run."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax

from batchstudio.history.origin import Origin
from batchstudio.history.ring import jax_devices
from batchstudio.steppers.engines.engine import Engine
from batchstudio.steppers.env import Actor, Env, StateLike
from batchstudio.steppers.randomised import Randomised
from batchstudio.steppers.recipe import Recipe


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

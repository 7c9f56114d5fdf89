"""The `Env` protocol, and the task: an `Env` with everything that decides how it is run."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import mujoco
from mujoco import mjx

from batchstudio.history.store import Parent
from batchstudio.steppers import devices
from batchstudio.steppers.engines.engine import Buffers, Engine
from batchstudio.steppers.randomised import Randomised

Policy = Callable[[Any, jax.Array], jax.Array]
"""`fn(obs, rng) -> action`, for one env."""

Channels = Callable[[Any], Mapping[str, Any]]
"""`fn(state) -> {name: array}`, for one env."""


class State(NamedTuple):
    """One env's state. A user's `Env` may return any pytree with these attributes."""

    data: mjx.Data
    obs: Any
    reward: jax.Array | None
    done: jax.Array
    metrics: dict[str, Any]
    info: dict[str, Any]


class StateLike(Protocol):
    """Any pytree that has the attributes of `State`, such as Playground's own state."""

    @property
    def data(self) -> mjx.Data: ...

    @property
    def obs(self) -> Any: ...

    @property
    def reward(self) -> jax.Array | None: ...

    @property
    def done(self) -> jax.Array: ...

    @property
    def metrics(self) -> Mapping[str, Any]: ...

    @property
    def info(self) -> Mapping[str, Any]: ...


class Env(Protocol):
    """MuJoCo Playground's protocol for one env. `reset` and `step` are pure JAX functions."""

    @property
    def mj_model(self) -> mujoco.MjModel: ...

    @property
    def mjx_model(self) -> mjx.Model: ...

    @property
    def dt(self) -> float: ...

    @property
    def action_size(self) -> int: ...

    def reset(self, rng: jax.Array, /) -> Any: ...

    def step(self, state: Any, action: jax.Array, /) -> Any: ...


ENV_MEMBERS = ("reset", "step", "mj_model", "mjx_model", "dt", "action_size")


class Actor(abc.ABC):
    """A policy whose weights are kept separate from its function.

    Attributes:
        params: Arrays that each step takes as an argument, so they can be swapped at any time.
        idle: Whether its action is always zero.
    """

    params: Any = None
    idle = False

    @functools.cached_property
    def kind(self) -> object:
        """A key for the compile cache. Copies of this actor share it, whatever their weights."""
        return object()

    @abc.abstractmethod
    def act(self, params: Any, obs: Any, rng: jax.Array) -> jax.Array:
        """Returns one env's action."""


@dataclasses.dataclass(frozen=True)
class Task:
    """What a batch runs.

    Attributes:
        name: What messages and the window call it.
        env: The dynamics.
        bare: Whether it is only a model: the action is `ctrl`, and a step is one physics step.
        engine: The adapter for the engine that `env` was built for.
        policy: Chooses each action.
        randomised: Each env's model.
        buffers: The sizes of the engine's buffers that the user has asked for.
        episode_length: Steps after which an episode is truncated, or None for no limit.
        channels: The user's own channels, if any.
        recipe: See `Origin`.
        parent: See `Origin`.
        matmul_precision: See `Origin`.
        given: The task as the user gave it, and its `TaskOptions`, for building it again.
        programs: A cache of compiled programs. Variants of the task share it, so a branch starts
            quickly.
    """

    name: str
    env: Env
    bare: bool
    engine: Engine
    policy: Actor
    randomised: Randomised
    buffers: Buffers
    episode_length: int | None
    channels: Channels | None
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    parent: Parent | None = None
    matmul_precision: str = dataclasses.field(default_factory=devices.matmul_precision)
    given: Any = None
    programs: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

"""What the user provides to be stepped: an `Env`, and a policy. It names JAX's types only."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import jax
    import mujoco
    from mujoco import mjx

Policy = Callable[[Any, "jax.Array"], "jax.Array"]
"""`fn(obs, rng) -> action`, for one env."""

Randomize = Callable[["mjx.Model", "jax.Array"], tuple["mjx.Model", "mjx.Model"]]
"""`fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)`."""

PolicyMemory: TypeAlias = Any
"""What a policy remembers about one env: any pytree of arrays."""

ChannelFunction = Callable[[Any], Mapping[str, Any]]
"""`fn(state) -> {name: array}`, for one env."""


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrent:
    """A policy with memory. The memory starts afresh with each episode, and is kept in each row.

    Attributes:
        step: A JAX function for one env, `step(obs, memory, rng) -> (action, memory)`.
        initial: The memory at the start of an episode, as an array or a pytree of arrays.
    """

    step: Callable[[Any, PolicyMemory, jax.Array], tuple[jax.Array, PolicyMemory]]
    initial: PolicyMemory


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

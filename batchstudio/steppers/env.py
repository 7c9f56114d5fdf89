"""What the user provides to be stepped: an `Env`, and a policy."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import mujoco
from mujoco import mjx

Policy = Callable[[Any, jax.Array], jax.Array]
"""`fn(obs, rng) -> action`, for one env."""

Memory: TypeAlias = Any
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

    step: Callable[[Any, Memory, jax.Array], tuple[jax.Array, Memory]]
    initial: Memory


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

"""What one env does in one step: act, step, and produce its row.

JAX traces all of it. The user's code is called from here, so its errors are explained here too.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from batchstudio import errors
from batchstudio.base.env import PolicyMemory, State, StateLike
from batchstudio.errors import user_errors
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import jax_channels, signals
from batchstudio.history.schema import state as integration
from batchstudio.history.schema.row import EpisodeTotals, complete
from batchstudio.steppers.task import Task

FORCES = ("xfrc_applied", "qfrc_applied")

# Makes the noise's random keys differ from those that the policy and the next reset draw.
_NOISE_STREAM = 0xD21F7

_Node = TypeVar("_Node")


class InputOverrides(NamedTuple):
    """Inputs that replace one env's own.

    Attributes:
        env: The env's position, or -1 for none.
        values: The `FORCES`, `action`, and `command` if the task has one.
        active: Whether each input is overridden. For `action`, there is a flag for each component.
    """

    env: jax.Array | np.int32
    values: dict[str, Any]
    active: dict[str, Any]

    @classmethod
    def idle(cls, states: StateLike, action_size: int) -> "InputOverrides":
        """Returns overrides that replace nothing, given the shapes of a batch of `State`s."""
        batched = {name: getattr(states.data, name) for name in FORCES}
        command = states.info.get("command")
        if hasattr(command, "shape"):
            batched["command"] = command
        values = {name: np.zeros(each.shape[1:], each.dtype) for name, each in batched.items()}
        active: dict[str, Any] = dict.fromkeys(values, np.False_)
        values["action"] = np.zeros(action_size, jnp.result_type(float))
        return cls(np.int32(-1), values, active | {"action": np.zeros(action_size, bool)})

    def with_inputs(self, env: int, inputs: Mapping[str, np.ndarray]) -> "InputOverrides":
        """Returns a copy of these idle overrides that applies `inputs` to one env.

        An action may be a masked array. Its masked components are not overridden.
        """
        values, active = dict(self.values), dict(self.active)
        for name, value in inputs.items():
            values[name] = np.ma.filled(value, 0).astype(values[name].dtype)
            active[name] = ~np.ma.getmaskarray(value) if name == "action" else np.True_
        return InputOverrides(np.int32(env), values, active)

    def on(self, env: jax.Array) -> "InputOverrides":
        """Returns the overrides for one env: active only if it is the selected env."""
        return self._replace(
            active={k: active & (env == self.env) for k, active in self.active.items()}
        )

    def over(self, name: str, own: jax.Array) -> jax.Array:
        """Returns the override of an input where it is active, and the env's `own` elsewhere."""
        return jnp.where(self.active[name], self.values[name], own)


class Noise(NamedTuple):
    """Studio's control noise: an Ornstein-Uhlenbeck drift that is added to each env's action.

    Attributes:
        scale: Its standard deviation, in halves of the action's range. At 0 there is none.
        persistence: The fraction of the drift that lasts from one step to the next.
    """

    scale: jax.Array | np.float32 = np.float32(0)
    persistence: jax.Array | np.float32 = np.float32(0)

    @classmethod
    def of(cls, scale: float, seconds: float, dt: float) -> "Noise":
        return cls(np.float32(scale), np.float32(math.exp(-dt / seconds) if seconds > 0 else 0))

    def drifted(self, task: Task, drift: jax.Array, key: jax.Array, env: jax.Array) -> jax.Array:
        """Returns one env's drift after one more step.

        It is drawn from the env's key, so a rewind repeats it. The envs of a branch all have the
        same key, so the env's position goes into the draw too.
        """
        low, high = _limits(task)
        limited = np.isfinite(low)
        half = np.where(limited, high, 1) / 2 - np.where(limited, low, -1) / 2
        # Without a policy, the drift is centred on the middle of the range, as in Studio.
        centre = np.where(limited & task.policy.idle, low + half, 0)
        reach = np.where(limited, half, np.inf)

        def drawn() -> jax.Array:
            std = self.scale * jnp.sqrt(1 - self.persistence**2) * half
            own_key = jax.random.fold_in(jax.random.fold_in(key, _NOISE_STREAM), env)
            increment = std * jax.random.normal(own_key, drift.shape)
            moved = self.persistence * drift + (1 - self.persistence) * centre + increment
            return jnp.clip(moved, centre - reach, centre + reach).astype(drift.dtype)

        # On a GPU, a conditional waits for the CPU, which costs more than the draw that it skips.
        return jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(self.scale > 0, drawn, lambda: jnp.zeros_like(drift)),
            default=lambda: jnp.where(self.scale > 0, drawn(), 0),
        )

    def added(self, task: Task, action: jax.Array, drift: jax.Array) -> jax.Array:
        """Returns the action plus the drift, clipped to its range, or unchanged if noise is off."""
        return jnp.where(self.scale > 0, jnp.clip(action + drift, *_limits(task)), action)


def _limits(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Returns each action's lower and upper limit. They are known only for a bare model."""
    size = task.env.action_size
    low, high = task.env.mj_model.actuator_ctrlrange.T if task.bare else np.zeros((2, size))
    return np.where(low < high, low, -np.inf), np.where(low < high, high, np.inf)


class Carry(NamedTuple):
    """One env after a step. Where `done` is set, `state` still has the episode's last pose.

    Attributes:
        forced: For each of the `FORCES`, whether the user overrode it in this step. If so, the
            next step clears it.
        drift: The control noise.
        memory: What the policy remembers.
        after_reset: The channels `AFTER_RESET`.
    """

    state: StateLike
    key: jax.Array
    action: jax.Array
    done: jax.Array
    truncated: jax.Array
    episode_step: jax.Array
    episode_reward: jax.Array
    forced: jax.Array
    drift: jax.Array
    memory: PolicyMemory
    after_reset: dict[str, jax.Array]

    @property
    def totals(self) -> EpisodeTotals[jax.Array]:
        return EpisodeTotals(self.episode_step, self.episode_reward)


def start(task: Task, key: jax.Array, num_envs: int) -> Carry:
    """Returns an env after a reset. The task's `reset` gets `key` unchanged."""
    with user_errors("The task's reset"):
        state = task.env.reset(key)
    _check_state(state)
    model = task.env.mj_model
    state = _with_data(
        state, lambda data: task.engine.sized(model, data, num_envs, task.recipe.buffers)
    )
    false = jnp.zeros((), bool)
    return Carry(
        state=jax.tree.map(jnp.asarray, state),
        # Not a `split` of the key, which would repeat the keys that the task draws from it.
        key=jax.random.fold_in(key, 0x5EED),
        action=jnp.zeros(task.env.action_size),
        done=false,
        truncated=false,
        episode_step=jnp.zeros((), jnp.int32),
        episode_reward=jnp.zeros(()),
        forced=jnp.zeros(len(FORCES), bool),
        drift=jnp.zeros(task.env.action_size),
        memory=jax.tree.map(jnp.asarray, task.policy.initial_memory()),
        after_reset=_motion(state),
    )


def step(
    task: Task, carry: Carry, params: Any, overrides: InputOverrides, noise: Noise, env: jax.Array
) -> Carry:
    """Steps one env, with the user's overrides and noise. `env` is its position."""
    overrides = overrides.on(env)
    key, policy_key = jax.random.split(carry.key)
    action, memory = act(task, params, carry.state.obs, carry.memory, policy_key)
    drift = noise.drifted(task, carry.drift, carry.key, env)
    action = noise.added(task, overrides.over("action", action), drift)

    def with_forces(data: mjx.Data) -> mjx.Data:
        forces = {
            name: overrides.over(name, jnp.where(carry.forced[index], 0.0, getattr(data, name)))
            for index, name in enumerate(FORCES)
        }
        return data.replace(**forces)

    state = task_step(task, _with_command(_with_data(carry.state, with_forces), overrides), action)
    # The command is overridden again, since the task may just have drawn a new one.
    state = _with_command(state, overrides)

    ended = state.done.astype(bool)
    count, total = carry.totals.after_step(state.reward)
    truncated = ~ended & (count >= task.episode_length if task.episode_length else False)
    if task.truncates is not None:
        truncated |= task.truncates(state)
    forced = jnp.stack([overrides.active[name] for name in FORCES])
    # An edit of row 0, or a branch's noise, changes the state with which an episode begins.
    after_reset = {
        name: jnp.where(carry.episode_step == 0, now, carry.after_reset[name])
        for name, now in _motion(carry.state).items()
    }
    done = ended | truncated
    return Carry(
        state, key, action, done, truncated, count, total, forced, drift, memory, after_reset
    )


def act(
    task: Task, params: Any, obs: Any, old: PolicyMemory, key: jax.Array
) -> tuple[jax.Array, PolicyMemory]:
    """Returns the policy's action and its next memory, after checking their shapes."""
    hint = task.policy.hint
    with user_errors("The policy", hint), jax.named_scope("batchstudio.policy"):
        action, memory = task.policy.act(params, obs, old, key)
        action, memory = jnp.asarray(action, float), jax.tree.map(jnp.asarray, memory)
    if _shapes(memory) != _shapes(old):
        raise errors.Error(
            f"The policy returned a memory of the shapes {_shapes(memory)}, but its initial one "
            f"has {_shapes(old)}.{hint}"
        )
    if action.shape != (task.env.action_size,):
        raise errors.Error(
            f"The policy returned an action of shape {action.shape}, but {task.name} takes "
            f"{(task.env.action_size,)}.{hint}"
        )
    return action, memory


def task_step(task: Task, before: StateLike, action: jax.Array) -> StateLike:
    """Returns the state after the task's own step, which must keep its entries and shapes."""
    with user_errors("The task's step"), jax.named_scope("batchstudio.task"):
        state = task.env.step(_with_data(before, task.engine.cleared), action)
    state = jax.tree.map(jnp.asarray, state)
    _check_same(before, state)
    return state


def wake(task: Task, carry: Carry) -> Carry:
    """Returns an env after a forward pass with nothing asleep."""
    engine = task.engine
    model = task.env.mjx_model
    state = _with_data(carry.state, lambda data: mjx.forward(model, engine.woken(data)))
    return carry._replace(state=state)


def kept_channels(task: Task, carry: Carry) -> dict[str, Any]:
    """Returns the channels that are simply leaves of the carry. It computes nothing."""
    state = carry.state
    channels = {part: getattr(state.data, part) for part in integration.PARTS}
    channels |= task.engine.channels(task.env.mj_model, state.data)
    channels |= {
        "action": carry.action,
        "done": carry.done,
        "truncated": carry.truncated,
        "episode_step": carry.episode_step,
        **carry.after_reset,
    }
    if state.reward is not None:
        channels |= {"reward": state.reward, "episode_reward": carry.episode_reward}
    # The carry's `done` and `truncated` take the place of the state's, which lack the time limit.
    own = naming.of_state(state)
    return channels | {name: leaf for name, leaf in own.items() if name not in channels}


def observations(task: Task, carry: Carry) -> dict[str, Any]:
    """Returns the leaves of the task's observation by their names as channels."""
    return jax_channels.observations(carry.state.obs) if task.has_obs else {}


def own_channels(task: Task, state: StateLike, taken: Collection[str] = ()) -> dict[str, jax.Array]:
    """Returns the channels of the user's `channels=` function."""
    function = task.recipe.channels
    return {} if function is None else jax_channels.users_channels(function, state, taken)


@jax.named_scope("batchstudio.row")
def row(
    task: Task, carry: Carry, recorded_obs: Collection[str], *, after_reset: bool = False
) -> dict[str, jax.Array]:
    """Returns all of an env's channels. The observations that are not recorded are only checked."""
    unrecorded = observations(task, carry)
    kept = kept_channels(task, carry) | {name: unrecorded.pop(name) for name in recorded_obs}
    channels = complete(kept, carry.totals, {}, task.engine.health(carry.state.data))
    state = carry.state
    if after_reset and task.recipe.channels is not None:
        # A reset need not compute poses or sensors, but the user's channels may read them.
        state = _with_data(state, lambda data: mjx.forward(task.env.mjx_model, data))
    own = own_channels(task, state, channels)
    channels["health"] |= signals.health([*unrecorded.values(), *signals.among(own)])
    return channels | own


def _motion(state: StateLike) -> dict[str, jax.Array]:
    return {name: getattr(state.data, part) for name, part in naming.AFTER_RESET.items()}


def _with_command(state: StateLike, overrides: InputOverrides) -> StateLike:
    if "command" not in overrides.values:
        return state
    info = {**state.info, "command": overrides.over("command", state.info["command"])}
    return _with_node(state, state.info, info)


def _with_data(state: StateLike, change: Callable[[mjx.Data], mjx.Data]) -> StateLike:
    return _with_node(state, state.data, change(state.data))


def _with_node(state: StateLike, old: _Node, new: _Node) -> StateLike:
    """Returns `state` with one of its parts replaced, whatever kind of pytree it is."""
    return jax.tree.map(
        lambda node: new if node is old else node, state, is_leaf=lambda node: node is old
    )


def _check_state(state: StateLike) -> None:
    missing = [name for name in State._fields if not hasattr(state, name)]
    if missing:
        problem = f"it has no {', '.join(missing)}"
    elif not isinstance(state.data, mjx.Data):
        problem = f"its data is {type(state.data).__name__}, not an mjx.Data"
    elif not isinstance(state.metrics, Mapping) or not isinstance(state.info, Mapping):
        problem = "its metrics and its info must be dicts"
    elif not all(_is_numeric(leaf) for leaf in jax.tree.leaves(state)):
        problem = "it must be a pytree of arrays, such as a NamedTuple or a Flax dataclass"
    elif jnp.ndim(state.done) or (state.reward is not None and jnp.ndim(state.reward)):
        problem = "its reward and its done must be scalars"
    else:
        return
    raise errors.Error(f"The task's reset did not return a State for one env: {problem}.")


def _shapes(memory: PolicyMemory) -> object:
    return jax.tree.map(jnp.shape, memory)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, int | float) or hasattr(leaf, "dtype")


def _check_same(before: StateLike, after: StateLike) -> None:
    """Refuses a step whose State has other entries or shapes than the reset's."""
    first, second = (
        {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(state)}
        for state in (before, after)
    )
    for path in first | second:
        if first.get(path) != second.get(path):
            raise errors.Error(
                f"The task's reset and step disagree on state{path}: its shape is "
                f"{first.get(path, 'missing')} after reset and {second.get(path, 'missing')} "
                "after step. Both must return the same entries and shapes."
            )

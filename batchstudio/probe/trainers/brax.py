"""Records the training envs of a Brax trainer, beneath the auto-reset."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.history.model import model_files
from batchstudio.probe.tape import Tape
from batchstudio.steppers import transition
from batchstudio.steppers.env import Channels

_KEY = "batchstudio_tape"


class Recorder(NamedTuple):
    """What the wrapper needs of a probe.

    Attributes:
        adopt: Tells it the task, the seconds per step, and `(batched mjx model, in_axes)`.
        init: Returns an empty tape, given the data, the channels and the `pmap` axis.
        write: Returns the tape that it is given with one more row of those.
    """

    adopt: Callable[..., None]
    init: Callable[..., Tape]
    write: Callable[..., Tape]


def wrap(probe: Recorder, wrap_env: Callable[..., Any], channels: Channels | None) -> Any:
    calls = itertools.count()

    def wrap_and_record(env: Any, *arguments: Any, **options: Any) -> Any:
        # Brax wraps the training envs first, and then those that it evaluates with.
        if next(calls) % 2:
            return wrap_env(env, *arguments, **options)
        if not hasattr(env, "mjx_model"):
            raise errors.Error(f"wrap is for a Playground task, and {type(env).__name__} is none.")
        wrapped = wrap_env(env, *arguments, **options)
        chain = [wrapped]
        while "env" in vars(chain[-1]) and chain[-1] is not env:
            chain.append(chain[-1].env)
        own = {name: value for layer in chain for name, value in vars(layer).items()}
        model_files.remember_task(env)
        models = own.get("_mjx_model_v"), own.get("_in_axes")
        probe.adopt(env, float(env.dt) * own.get("action_repeat", 1), models)
        resetters = [layer for layer in chain if "AutoReset" in type(layer).__name__]
        if not resetters:
            return _Recorded(tap := _Tap(wrapped, channels), tap, probe)
        resetters[-1].env = tap = _Tap(resetters[-1].env, channels)
        return _Recorded(wrapped, tap, probe)

    return wrap_and_record


class _Wrapper:
    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)


class _Tap(_Wrapper):
    """Notes each step's row as it is traced, before the auto-reset replaces the pose."""

    def __init__(self, env: Any, channels: Channels | None) -> None:
        super().__init__(env)
        self._channels = channels
        self.noted: list[tuple[Any, dict[str, Any]]] = []

    def step(self, state: Any, action: jax.Array) -> Any:
        state = self.env.step(state, action)
        self.noted.append((state.data, self.channels(state, action)))
        return state

    def channels(self, state: Any, action: jax.Array) -> dict[str, Any]:
        found = {
            "reward": state.reward,
            "done": state.done,
            "truncated": state.info.get("truncation"),
            "action": action,
            "command": state.info.get("command"),
            "metrics": dict(state.metrics),
        }
        found = {name: value for name, value in found.items() if value is not None}
        if self._channels is not None:
            own = functools.partial(transition.users_channels, self._channels, taken=found)
            found |= jax.vmap(own)(state)
        return found


class _Recorded(_Wrapper):
    """Keeps the tape in `info`, where the wrappers within never see it."""

    def __init__(self, env: Any, tap: _Tap, probe: Recorder) -> None:
        super().__init__(env)
        self._tap, self._probe = tap, probe

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        action = jnp.zeros((*state.done.shape, self.env.action_size))
        tape = self._probe.init(state.data, self._tap.channels(state, action), None)
        return state.replace(info=state.info | {_KEY: tape})

    def step(self, state: Any, action: jax.Array) -> Any:
        info = dict(state.info)
        tape = info.pop(_KEY)
        state = self.env.step(state.replace(info=info), action)
        tape = self._probe.write(tape, *self._tap.noted.pop(), None)
        return state.replace(info=state.info | {_KEY: tape})

"""Records the training envs of a Brax trainer, inside its auto-reset wrapper."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.history.schema import channels as naming
from batchstudio.probe.tape import Tape
from batchstudio.steppers import playground_internals, transition
from batchstudio.steppers.env import Channels, Env, State

_TAPE_KEY = "batchstudio_tape"


class _BraxState(Protocol):
    """The members of a Playground `State` that are needed to carry a tape in it."""

    info: dict[str, Any]

    def replace(self, *, info: dict[str, Any]) -> "_BraxState": ...


class Recorder(NamedTuple):
    """The functions of a probe that the wrapper calls.

    Attributes:
        adopt: Tells the probe the task, the seconds per step, and any
            `(batched mjx model, in_axes)`.
        init: Returns an empty tape, given the data, the channels and the `pmap` axis.
        write: Takes a tape and the same arguments, and returns the tape with one more row.
    """

    adopt: Callable[..., None]
    init: Callable[..., Tape]
    write: Callable[..., Tape]


def wrap(
    probe: Recorder, wrap_env: Callable[..., Any], channels: Channels | None
) -> Callable[..., Any]:
    """Returns a version of `wrap_env` that also records the training envs."""
    calls = itertools.count()

    def wrap_and_record(env: Env, *arguments: Any, **options: Any) -> Any:
        # Brax wraps the training envs first, and then those that it evaluates with.
        if next(calls) % 2:
            return wrap_env(env, *arguments, **options)
        if not hasattr(env, "mjx_model"):
            raise errors.Error(f"wrap is for a Playground task, and {type(env).__name__} is none.")
        wrapped = wrap_env(env, *arguments, **options)
        chain = [wrapped]
        while "env" in vars(chain[-1]) and chain[-1] is not env:
            chain.append(chain[-1].env)
        attributes = {name: value for layer in chain for name, value in vars(layer).items()}
        playground_internals.remember_model_source(env)
        models = playground_internals.randomised_model(attributes)
        probe.adopt(env, float(env.dt) * attributes.get("action_repeat", 1), models)
        resetters = [layer for layer in chain if "AutoReset" in type(layer).__name__]
        if not resetters:
            capture = _RowCapture(wrapped, channels)
            return _Recorded(capture, capture, probe)
        innermost = resetters[-1]
        capture = _RowCapture(innermost.env, channels)
        innermost.env = capture
        return _Recorded(wrapped, capture, probe)

    return wrap_and_record


class _Wrapper:
    """Forwards every attribute that it lacks to the env that it wraps."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)


class _RowCapture(_Wrapper):
    """Captures each step's row during tracing, before the auto-reset replaces the pose."""

    def __init__(self, env: Env, channels: Channels | None) -> None:
        super().__init__(env)
        self._channels = channels
        self.captured: list[tuple[Any, dict[str, Any]]] = []

    def step(self, state: State, action: jax.Array) -> State:
        state = self.env.step(state, action)
        self.captured.append((state.data, self.channels(state, action)))
        return state

    def channels(self, state: State, action: jax.Array) -> dict[str, Any]:
        found = naming.of_state(state) | {"action": action}
        if self._channels is not None:
            own = functools.partial(transition.users_channels, self._channels, taken=found)
            found |= jax.vmap(own)(state)
        return found


class _Recorded(_Wrapper):
    """The outermost wrapper. It keeps the tape in `info`, and hides it from the inner wrappers."""

    def __init__(self, env: Env | _RowCapture, capture: _RowCapture, probe: Recorder) -> None:
        super().__init__(env)
        self._capture, self._probe = capture, probe

    def reset(self, rng: jax.Array) -> _BraxState:
        state = self.env.reset(rng)
        action = jnp.zeros((*state.done.shape, self.env.action_size))
        tape = self._probe.init(state.data, self._capture.channels(state, action), None)
        return state.replace(info=state.info | {_TAPE_KEY: tape})

    def step(self, state: _BraxState, action: jax.Array) -> _BraxState:
        info = dict(state.info)
        tape = info.pop(_TAPE_KEY)
        state = self.env.step(state.replace(info=info), action)
        tape = self._probe.write(tape, *self._capture.captured.pop(), None)
        return state.replace(info=state.info | {_TAPE_KEY: tape})

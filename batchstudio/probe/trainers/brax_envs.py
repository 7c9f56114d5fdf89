"""Reads rows from Brax's wrappers, beneath the one that resets an env when it is done.

The task inside them is a Playground task, or one of Brax's own that steps MJX.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import jax_models, playground_internals
from batchstudio.history.model.model_arrays import Fields, get_field
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import jax_channels, labels
from batchstudio.probe.recorder import Recorder

if TYPE_CHECKING:
    from mujoco import mjx

    from batchstudio.base.env import ChannelFunction, Env, State

Channels = dict[str, jax.Array]


def model_of(env: "Env") -> mujoco.MjModel:
    """Returns a task's `MjModel`. Raises `Error` if the task does not step MJX."""
    if hasattr(env, "mjx_model"):
        return env.mj_model
    if getattr(env, "backend", None) == "mjx":
        return _system(env).mj_model
    raise errors.Error(
        f"{type(getattr(env, 'unwrapped', env)).__name__} is neither a Playground task nor a Brax "
        "env with backend='mjx'."
    )


def layers(wrapped: "Env") -> list[Any]:
    """Returns the wrappers of a task, the outermost first, and then the task."""
    chain: list[Any] = [wrapped]
    while "env" in vars(chain[-1]):
        chain.append(chain[-1].env)
    return chain


class Wrapper:
    """Forwards every attribute that it lacks to the env that it wraps."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)


class _Capture(Wrapper):
    """Keeps a step's state during tracing, before the auto-reset replaces the pose.

    Attributes:
        captured: Each step's state and action. It is None while nobody wants them.
    """

    captured: "list[tuple[State, jax.Array]] | None" = None

    def step(self, state: "State", action: jax.Array) -> "State":
        state = self.env.step(state, action)
        if self.captured is not None:
            # The wrappers around this one change the state's dicts in place, so it is copied.
            self.captured.append((jax.tree.map(lambda leaf: leaf, state), action))
        return state


class CapturedEnv:
    """A task in its wrappers, whose `step` also returns the row."""

    def __init__(self, wrapped: "Env", channels: "ChannelFunction | None" = None) -> None:
        """Puts one more wrapper among those of `wrapped`. It only passes steps on."""
        chain = layers(wrapped)
        # A wrapper of the user's can be what gives a task its model.
        self._task = next((each for each in chain[::-1] if hasattr(each, "mjx_model")), chain[-1])
        self._attributes = {name: value for layer in chain for name, value in vars(layer).items()}
        self._channels = channels
        resetters = [layer for layer in chain if "AutoReset" in type(layer).__name__]
        if resetters:
            self._outermost = wrapped
            self._capture = resetters[-1].env = _Capture(resetters[-1].env)
        else:
            self._outermost = self._capture = _Capture(wrapped)

    def step(self, state: "State", action: jax.Array) -> tuple["State", "mjx.Data", Channels]:
        """Returns the next state, and then the data and the channels of the step's row."""
        captured = self._capture.captured = []
        try:
            state = self._outermost.step(state, action)
        finally:
            self._capture.captured = None
        return state, *self.row(*captured[-1])

    def row(self, state: "State", action: jax.Array) -> tuple["mjx.Data", Channels]:
        found = naming.of_state(state) | {"action": action}
        if self._channels is not None:
            own = functools.partial(jax_channels.users_channels, self._channels, taken=found)
            found |= jax.vmap(own)(state)
        for name, leaf in jax_channels.observations(state.obs).items():
            if np.shape(leaf)[:1] == np.shape(action)[:1]:
                found[naming.OFFERED + name] = leaf
        return getattr(state, "data" if hasattr(state, "data") else "pipeline_state"), found

    def describe_to(self, recorder: Recorder) -> None:
        """Tells the probe the task's name, its seconds per step and its randomised models."""
        task, model = self._task, model_of(self._task)
        is_playground = hasattr(task, "mjx_model")
        on_device = task.mjx_model if is_playground else _system(task)
        with jax.ensure_compile_time_eval():
            dt = float(task.dt)
            fields = {} if is_playground else _edits(model, on_device)
            if randomised := playground_internals.randomised_model(self._attributes):
                batched, in_axes = randomised
                drawn = jax.device_get(jax_models.batched_fields(batched, in_axes))
                count = len(next(iter(drawn.values()), ()))
                if count:
                    fields |= drawn | jax_models.changed_in_all(on_device, batched, count, drawn)
        description = dataclasses.replace(recorder.description, fields=fields)
        if recorder.plan is None:
            playground_internals.remember_model_source(task)
            repeat = int(self._attributes.get("action_repeat", 1))
            name, settings = playground_internals.name_and_settings(task)
            description = dataclasses.replace(
                description,
                dt=dt * repeat,
                task=name,
                settings=settings,
                action_repeat=repeat,
                components=labels.of_task(task),
            )
        recorder.describe(description)


def _system(env: Any) -> Any:
    """Returns the `System` of one of Brax's own envs, which is an `mjx.Model` with more fields."""
    return env.sys


def _edits(model: mujoco.MjModel, system: "mjx.Model") -> Fields:
    """Returns `[1, ...]` for each field that a Brax env has changed in its `System` alone."""
    edits = {}
    for name, leaf in jax_models.by_name(system).items():
        nominal, value = np.asarray(get_field(model, name)), np.asarray(leaf)
        comparable = nominal.dtype.kind == "f" and nominal.shape == value.shape
        if comparable and not np.array_equal(nominal.astype(value.dtype), value):
            edits[name] = value[None]
    return edits

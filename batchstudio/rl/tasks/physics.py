"""Runs a model as an `Env`: the built-in tasks' base class, a bare model, and a replay of rows."""

import copy
import pathlib
from typing import Self

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio.base.env import State, StateLike
from batchstudio.history.model import model_files
from batchstudio.history.schema import channels
from batchstudio.history.schema import state as integration
from batchstudio.rl import choices
from batchstudio.steppers.engines import backends, engine


class Physics:
    """A base class with every member of an `Env` except `reset` and `step`.

    Attributes:
        start: The `mjx.Data` at `qpos0` or the keyframe, without derived quantities.
    """

    def __init__(
        self, model: mujoco.MjModel, backend: str, keyframe: str | None = None, substeps: int = 1
    ) -> None:
        self._engine, self._keyframe, self._substeps = backends.named(backend), keyframe, substeps
        self.set_model(model)
        self.dt = float(model.opt.timestep) * substeps
        self.action_size = int(model.nu)

    def with_model(self, model: mujoco.MjModel) -> Self:
        """Returns a copy of the task on a model that has the same sizes and timestep."""
        other = copy.copy(self)
        other.set_model(model)
        return other

    @property
    def mjx_model(self) -> mjx.Model:
        return self._mjx_model

    def advance(self, data: mjx.Data) -> mjx.Data:
        """Takes the physics steps that make up one control step."""
        stepped, _ = jax.lax.scan(
            lambda data, _: (mjx.step(self.mjx_model, data), None), data, length=self._substeps
        )
        return stepped

    def set_model(self, model: mujoco.MjModel) -> None:
        engine.check_has_dofs(model)
        start = mujoco.MjData(model)
        if self._keyframe is not None:
            mujoco.mj_resetDataKeyframe(model, start, choices.keyframe_id(model, self._keyframe))
        self.mj_model = model
        self._mjx_model, self.start = self._engine.put(model, start)


class ModelTask(Physics):
    """A task made from a bare model.

    It starts at `qpos0` or a keyframe. Its `obs` is `qpos` then `qvel`, and it has no reward.
    """

    def __init__(
        self, model: mujoco.MjModel, backend: str, keyframe: str | None, reset_noise: float
    ) -> None:
        super().__init__(model, backend, keyframe)
        self._reset_noise = reset_noise

    @property
    def random_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The range from which the `random` policy draws each `ctrl`: `ctrlrange`, or -1 to 1."""
        low, high = self.mj_model.actuator_ctrlrange.T
        return np.where(low < high, low, -1.0), np.where(low < high, high, 1.0)

    def reset(self, rng: jax.Array) -> State:
        data = self.start
        if self._reset_noise:
            noise = self._reset_noise * jax.random.normal(rng, data.qvel.shape)
            data = data.replace(qvel=data.qvel + noise)
        return _state(data)

    def step(self, state: State, action: jax.Array) -> State:
        return _state(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))


class ReplayTask(Physics):
    """A task that applies the inputs of recorded rows, one row in each step.

    Each episode starts at the first row, and is truncated at the last. There is no reward. Its
    `obs` is `qpos` then `qvel`, as for a bare model.

    Attributes:
        length: The number of steps in an episode.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        backend: str,
        dt: float,
        rows: np.ndarray,
        was_set: np.ndarray,
        has_policy: bool,
    ) -> None:
        """It starts again from each row that `was_set`. A policy's action replaces the `ctrl`."""
        super().__init__(model, backend, substeps=integration.substeps(model, dt))
        self._rows, self._was_set, self._has_policy = rows, was_set, has_policy
        self.length = len(rows) - 1
        # The inputs that are no part of the state.
        self._others: dict[str, np.ndarray] = {}
        names = rows.dtype.names or ()
        if channels.PUSH in names:
            self._others[channels.PUSH] = rows[channels.PUSH]
        if channels.CTRL_SUBSTEPS in names and not has_policy:
            self._others[channels.CTRL_SUBSTEPS] = channels.ctrl_by_substep(rows, self._substeps)

    def reset(self, rng: jax.Array) -> State:
        index = jnp.zeros((), jnp.int32)
        return _state(self._with_recorded(self.start, integration.PARTS, index), index=index)

    def step(self, state: State, action: jax.Array) -> State:
        index = jnp.minimum(state.info["index"] + 1, self.length)
        others = self.other_inputs(_state(state.data, index=index))
        data = self._with_recorded(state.data, integration.INPUTS, index)
        ctrl = action if self._has_policy else data.ctrl
        if channels.CTRL_SUBSTEPS in others:
            ctrl = others[channels.CTRL_SUBSTEPS]
        data, _ = jax.lax.scan(
            lambda data, ctrl: (mjx.step(self.mjx_model, data.replace(ctrl=ctrl)), None),
            data,
            jnp.broadcast_to(ctrl, (self._substeps, *data.ctrl.shape)),
        )
        if channels.PUSH in others:
            data = data.replace(qvel=data.qvel + others[channels.PUSH])
        if self._was_set.any():
            recorded = self._with_recorded(data, integration.PARTS, index)
            was_set = others[channels.STATE_WAS_SET]
            data = jax.tree.map(
                lambda new, own: own if new is own else jnp.where(was_set, new, own), recorded, data
            )
        return _state(data, index=index)

    def other_inputs(self, state: StateLike) -> dict[str, jax.Array]:
        """Returns the channels that a cross-check of the branch needs beside the state."""
        index = state.info["index"]
        found = {name: jnp.asarray(values, float)[index] for name, values in self._others.items()}
        return found | {channels.STATE_WAS_SET: jnp.asarray(self._was_set)[index]}

    def is_at_last_row(self, state: StateLike) -> jax.Array:
        return state.info["index"] == self.length

    def _with_recorded(self, data: mjx.Data, parts: tuple[str, ...], index: jax.Array) -> mjx.Data:
        own = {part: getattr(data, part) for part in parts}
        return data.replace(
            **{
                part: jnp.asarray(self._rows[part], like.dtype)[index].reshape(like.shape)
                for part, like in own.items()
                if 0 < like.size == self._rows[part][0].size
            }
        )


def built_in_model(name: str) -> mujoco.MjModel:
    return model_files.load(pathlib.Path(__file__).parent / "models" / f"{name}.xml")


def _state(data: mjx.Data, **info: jax.Array) -> State:
    obs = jnp.concatenate([data.qpos, data.qvel])
    return State(data, obs, None, jnp.zeros((), bool), {}, info)

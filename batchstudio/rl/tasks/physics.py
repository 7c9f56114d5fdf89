"""Runs a model as an `Env`: the built-in tasks' base class, a bare model, and a replay of rows."""

import pathlib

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
        adapter = backends.named(backend)
        engine.check_has_dofs(model)
        start = mujoco.MjData(model)
        if keyframe is not None:
            mujoco.mj_resetDataKeyframe(model, start, choices.keyframe_id(model, keyframe))
        self.mj_model = model
        self._mjx_model, self.start = adapter.put(model, start)
        self._substeps = substeps
        self.dt = float(model.opt.timestep) * substeps
        self.action_size = int(model.nu)

    @property
    def mjx_model(self) -> mjx.Model:
        return self._mjx_model

    def advance(self, data: mjx.Data) -> mjx.Data:
        """Takes the physics steps that make up one control step."""
        stepped, _ = jax.lax.scan(
            lambda data, _: (mjx.step(self.mjx_model, data), None), data, length=self._substeps
        )
        return stepped


def built_in_model(name: str) -> mujoco.MjModel:
    return model_files.load(pathlib.Path(__file__).parent / "models" / f"{name}.xml")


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


def _state(data: mjx.Data) -> State:
    return State(data, jnp.concatenate([data.qpos, data.qvel]), None, jnp.zeros((), bool), {}, {})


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
        acts: bool,
    ) -> None:
        """It starts again from each row that `was_set`. With `acts`, the action is the `ctrl`."""
        super().__init__(model, backend, substeps=integration.substeps(model, dt))
        self._rows, self._was_set, self._acts = rows, was_set, acts
        self.length = len(rows) - 1
        # The inputs that are no part of the state.
        self._others: dict[str, np.ndarray] = {}
        names = rows.dtype.names or ()
        if channels.PUSH in names:
            self._others[channels.PUSH] = rows[channels.PUSH]
        if channels.CTRL_SUBSTEPS in names and not acts:
            self._others[channels.CTRL_SUBSTEPS] = channels.ctrl_by_substep(rows, self._substeps)

    def reset(self, rng: jax.Array) -> State:
        index = jnp.zeros((), jnp.int32)
        return _replay_state(self._with_recorded(self.start, integration.PARTS, index), index)

    def step(self, state: State, action: jax.Array) -> State:
        index = jnp.minimum(state.info["index"] + 1, self.length)
        others = self.other_inputs(_replay_state(state.data, index))
        data = self._with_recorded(state.data, integration.INPUTS, index)
        ctrl = action if self._acts else data.ctrl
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
        return _replay_state(data, index)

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


def _replay_state(data: mjx.Data, index: jax.Array) -> State:
    obs = jnp.concatenate([data.qpos, data.qvel])
    return State(data, obs, None, jnp.zeros((), bool), {}, {"index": index})

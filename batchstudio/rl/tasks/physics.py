"""The base class of the built-in tasks and of bare models, which runs a model on an engine."""

import pathlib

import jax
import mujoco
from mujoco import mjx

from batchstudio.history.model import model_files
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

"""The engines that can step a batch, by name."""

import warnings

import mujoco
from mujoco import mjx

from batchstudio import errors
from batchstudio.history.origin import Origin
from batchstudio.steppers.engines.c_mujoco import MujocoEngine
from batchstudio.steppers.engines.engine import Engine, has_body_asleep
from batchstudio.steppers.engines.mjx import MjxEngine, missing_physics
from batchstudio.steppers.engines.warp import WarpEngine

ON_DEVICE = (MjxEngine, WarpEngine)
ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (*ON_DEVICE, MujocoEngine)}


def named(backend: str) -> Engine:
    if backend not in ENGINES:
        raise errors.unknown("backend", backend, ENGINES)
    engine = ENGINES[backend]()
    engine.check_device()
    return engine


def of_model(mjx_model: mjx.Model, wanted: str | None) -> Engine:
    """Returns the engine for a task's model: C MuJoCo if that is `wanted`, or else its own."""
    if wanted == MujocoEngine.name:
        return MujocoEngine()
    for engine in ON_DEVICE:
        if engine.impl == mjx_model.impl.value:
            return named(engine.name)
    raise errors.Error(
        f"The task's model was made with impl={mjx_model.impl.value!r}, which no backend steps. "
        "Make it with impl='jax' or impl='warp'."
    )


def to_branch_on(origin: Origin) -> str:
    """Returns a branch's default backend. Rows of an unknown engine are called C MuJoCo's."""
    if not origin.is_from_arrays and origin.backend in ENGINES:
        return origin.backend
    return MujocoEngine.name if missing_physics(origin.models.nominal) else MjxEngine.name


def needs_c_mujoco(model: mujoco.MjModel, mjx_model: mjx.Model) -> bool:
    """Returns whether a task needs C MuJoCo by default, in place of its own engine, and says why.

    Raises:
        Error: If no engine would step its model as it is.
    """
    if has_body_asleep(model):
        raise errors.Error(
            'The model has a body with sleep="init", but every backend starts all bodies awake. '
            "Remove that attribute, or give --backend to run the model that way."
        )
    features = missing_physics(model) if mjx_model.impl.value == MjxEngine.impl else []
    if features:
        warnings.warn(
            f"The model uses {' and '.join(features)}, which MJX ignores, so it runs in C MuJoCo. "
            "To choose the engine yourself, give --backend.",
            stacklevel=4,
        )
    return bool(features)

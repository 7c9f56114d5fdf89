"""The engines that can step a batch, by name."""

from mujoco import mjx

from batchstudio import errors
from batchstudio.steppers.engines.engine import Engine
from batchstudio.steppers.engines.mjx import MjxEngine
from batchstudio.steppers.engines.warp import WarpEngine

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (MjxEngine, WarpEngine)}


def named(backend: str) -> Engine:
    if backend not in ENGINES:
        raise errors.unknown("backend", backend, ENGINES)
    engine = ENGINES[backend]()
    engine.check_device()
    return engine


def of_model(mjx_model: mjx.Model) -> Engine:
    """Returns the engine that an `mjx.Model` was made for."""
    for engine in ENGINES.values():
        if engine.impl == mjx_model.impl.value:
            return named(engine.name)
    raise errors.Error(
        f"The task's model was made with impl={mjx_model.impl.value!r}, which no backend steps. "
        "Make it with impl='jax' or impl='warp'."
    )

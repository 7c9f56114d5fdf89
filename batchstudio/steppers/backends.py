"""The engines that can step a batch, each behind the same few methods."""

from typing import Any, Protocol

from batchstudio import errors
from batchstudio.steppers.mjx import MjxEngine


class Engine(Protocol):
    """One engine's adapter.

    Attributes:
        name: Its value of `--backend`.
        impl: What MJX calls it.
    """

    name: str
    impl: str

    def put(self, model: Any, data: Any) -> tuple[Any, Any]:
        """Returns an `MjModel`, and the integration state of its `MjData`, as the engine's own."""
        ...

    def ignored(self, model: Any) -> list[str]:
        """Returns a sentence for each feature of an `MjModel` that the engine passes over."""
        ...


_ENGINES: dict[str, Engine] = {"mjx": MjxEngine()}


def named(backend: str) -> Engine:
    if backend not in _ENGINES:
        raise errors.unknown("backend", backend, _ENGINES)
    return _ENGINES[backend]


def of_model(mjx_model: Any) -> Engine:
    """Returns the engine that an `mjx.Model` was made for."""
    for engine in _ENGINES.values():
        if engine.impl == mjx_model.impl.value:
            return engine
    raise errors.Error(
        f"The task's model was made with impl={mjx_model.impl.value!r}, which no backend steps. "
        "Make it with mjx.put_model(model, impl='jax')."
    )


def check_moves(model: Any) -> None:
    """Refuses an `MjModel` with no degrees of freedom, on which the engines fail obscurely."""
    if model.nv == 0:
        raise errors.Error(
            "Nothing in this model can move: it has no joints. "
            "Give a body a <joint> or a <freejoint>."
        )

"""What an engine's adapter does. Nothing else touches the private fields of its model and data."""

import abc
import dataclasses
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from mujoco import mjx

from batchstudio import errors
from batchstudio.history.schema import state


@dataclasses.dataclass(frozen=True)
class Buffers:
    """The sizes that the user has asked for. None leaves one to the engine.

    Attributes:
        naconmax: Contacts, in the whole batch.
        njmax: Constraint rows, in each env.
    """

    naconmax: int | None = None
    njmax: int | None = None


class Slots(NamedTuple):
    """One env's contact slots after a forward pass, as arrays along the slots.

    Attributes:
        active: Whether the slot holds a contact.
        frame: `[n, 3, 3]`, whose rows are the normal and the two tangents.
        rows: `[n, 10]` forces of the contact's constraint rows. Those beyond its own are junk.
        adhesion: What comes off the normal force.
    """

    active: Any
    geom: Any
    pos: Any
    frame: Any
    dim: Any
    friction: Any
    rows: Any
    adhesion: Any


class Engine(abc.ABC):
    """The defaults suit an engine whose step is plain JAX. `data` is for one env, under `vmap`.

    Attributes:
        name: Its value of `--backend`.
        impl: What MJX calls it.
        opaque: Whether its step is a foreign call. Such a step works in the arrays of its data, so
            all of them are kept from one step to the next.
    """

    name: str
    impl: str
    opaque = False

    @abc.abstractmethod
    def put(self, model: Any, data: Any) -> tuple[Any, Any]:
        """Returns an `MjModel`, and the integration state of its `MjData`, as the engine's own."""

    @abc.abstractmethod
    def ignored(self, model: Any) -> list[str]:
        """Returns a sentence for each feature of an `MjModel` that the engine passes over."""

    @abc.abstractmethod
    def sized(self, model: Any, data: Any, num_envs: int, buffers: Buffers) -> Any:
        """Returns data from a reset, with its buffers sized for the batch."""

    @abc.abstractmethod
    def slots(self, model: Any, mjx_model: Any, row: dict[str, jax.Array]) -> Slots:
        """Runs a forward pass on one row's integration state. Traced, but not under `vmap`."""

    def check_device(self) -> None:  # noqa: B027
        """Refuses to go on if the engine cannot run where JAX does."""

    def deterministic(self, mjx_model: mjx.Model) -> mjx.Model:
        """Returns a model whose step gives the same bits each time on a GPU."""
        raise errors.Error(
            f"--deterministic is for the warp backend. For {self.name} on a GPU, leave it out and "
            "set XLA_FLAGS=--xla_gpu_deterministic_ops=true."
        )

    def options(self, mjx_model: Any) -> dict[str, Any]:
        """Returns all that an `MjOption` decides in an `mjx.Model`, by dotted name."""
        return {
            f"{prefix}.{field.name}": getattr(part, field.name)
            for prefix, part in (("opt", mjx_model.opt), ("opt._impl", mjx_model.opt._impl))
            for field in dataclasses.fields(part)
            if field.name != "_impl"
        }

    def cleared(self, data: Any) -> Any:
        """Returns data that is ready for a step, with what `health` reads set back."""
        return data

    def health(self, data: Any) -> Any:
        """Returns the `Health` bits that only the engine knows."""
        return 0

    def remedies(self, data: Any) -> dict[int, str]:
        """Returns what mends each of those bits. `data` need only have its shapes."""
        return {}

    def channels(self, model: Any, data: Any) -> dict[str, Any]:
        """Returns the leaves of `data`, beside the integration state, that are channels."""
        return {}

    def shared(self, data: Any) -> list[Any]:
        """Returns the leaves of `data` that have no env axis."""
        return []

    def transparent(self, model: Any, jaxpr: Any) -> Any:
        """Returns a jaxpr, not to be run, in which the engine takes only what it really reads."""
        return jaxpr

    def needs_waking(self, model: Any) -> bool:
        """Whether stepping on from an older row takes a forward pass on `woken` data first."""
        return False

    def woken(self, data: Any) -> Any:
        return data


def with_state(blank: Any, data: Any) -> Any:
    """Returns an `mjx.Data` with the integration state of an `MjData`."""
    parts = {
        part: np.asarray(getattr(data, part), getattr(blank, part).dtype) for part in state.PARTS
    }
    return blank.replace(**jax.device_put(parts))


def feature_in(error: Exception) -> str:
    """Returns an engine's refusal of a model, without the wrapping of its enums."""
    return re.sub(r"<?mjt\w+\.(\w+)(: \d+>)?", r"\1", str(error)).rstrip(".")


def check_moves(model: Any) -> None:
    """Refuses an `MjModel` with no degrees of freedom, on which the engines fail obscurely."""
    if model.nv == 0:
        raise errors.Error(
            "Nothing in this model can move: it has no joints. "
            "Give a body a <joint> or a <freejoint>."
        )

"""The interface of an engine's adapter.

Only the adapters touch the private fields of an engine's model and data.
"""

import abc
import contextlib
import re
from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np
from jax.extend import core
from mujoco import mjx

from batchstudio import errors
from batchstudio.base.recipe import Buffers
from batchstudio.history.schema import state


class ContactSlots(NamedTuple):
    """A batch's `n` contact slots after a forward pass, as JAX or NumPy arrays of `[n, ...]`.

    Attributes:
        active: Whether the slot has a contact.
        row: The index of its env in the batch.
        frame: `[n, 3, 3]`, whose rows are the normal and the two tangents.
        rows: `[n, 10]` forces of the contact's constraint rows. Entries beyond those are junk.
        adhesion: The amount to subtract from the normal force.
    """

    active: Any
    row: Any
    dist: Any
    geom: Any
    pos: Any
    frame: Any
    dim: Any
    friction: Any
    rows: Any
    adhesion: Any


class Engine(abc.ABC):
    """The adapter for one physics engine.

    The default methods suit an engine whose step is plain JAX. An `mjx.Data` argument is the data
    of one env, under `vmap`.

    Attributes:
        name: Its value of `--backend`.
        impl: The `impl` for which a task is built to run on it.
        opaque: Whether its step is a foreign call. Such a step works in the arrays of its data, so
            all of them are kept from one step to the next.
    """

    name: str
    impl: str
    opaque = False

    @abc.abstractmethod
    def put(self, model: mujoco.MjModel, data: mujoco.MjData) -> tuple[mjx.Model, mjx.Data]:
        """Converts a model, and the integration state of its data, to the engine's own types."""

    def compiler_options(self, num_envs: int, platform: str) -> dict[str, str | bool]:
        """Returns XLA's options for a program that steps so many envs."""
        return {}

    @abc.abstractmethod
    def ignored(self, model: mujoco.MjModel) -> list[str]:
        """Returns a sentence for each feature of the model that the engine ignores."""

    @abc.abstractmethod
    def sized(
        self, model: mujoco.MjModel, data: mjx.Data, num_envs: int, buffers: Buffers
    ) -> mjx.Data:
        """Returns data from a reset, with its buffers sized for the batch."""

    @abc.abstractmethod
    def options(self, mjx_model: mjx.Model) -> dict[str, Any]:
        """Returns the fields of an `mjx.Model` that come from an `MjOption`, by dotted name."""

    def tracing(
        self, model: mujoco.MjModel, needs_derived: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which a task's code is traced.

        `needs_derived` is whether that code may read more of `mjx.Data` than the state.
        """
        return contextlib.nullcontext()

    def check_device(self) -> None:  # noqa: B027
        """Raises an `Error` if the engine cannot run on the device that JAX uses."""

    def deterministic(self, mjx_model: mjx.Model) -> mjx.Model:
        """Returns a model whose step gives the same bits each time on a GPU."""
        raise errors.Error(
            f"--deterministic is for the warp backend. For {self.name} on a GPU, leave it out and "
            "set XLA_FLAGS=--xla_gpu_deterministic_ops=true."
        )

    def cleared(self, data: mjx.Data) -> mjx.Data:
        """Returns data that is ready for a step, with the flags that `health` reads cleared."""
        return data

    def health(self, data: mjx.Data) -> jax.Array | int:
        """Returns the `Health` bits that only the engine knows."""
        return 0

    def remedies(self, data: mjx.Data) -> dict[int, str]:
        """Returns advice for each of the engine's `Health` bits. `data` may have shapes only."""
        return {}

    def channels(self, model: mujoco.MjModel, data: mjx.Data) -> dict[str, Any]:
        """Returns the leaves of `data`, beside the integration state, that are channels."""
        return {}

    def shared(self, data: mjx.Data) -> list[Any]:
        """Returns the leaves of `data` that have no env axis."""
        return []

    def narrow_inputs(self, model: mujoco.MjModel, jaxpr: core.Jaxpr) -> core.Jaxpr:
        """Returns a jaxpr in which the engine's calls take only the inputs that they really read.

        It is for finding the leaves that a step depends on, and must not be run.
        """
        return jaxpr

    def needs_waking(self, model: mujoco.MjModel) -> bool:
        """Returns whether resuming from an older row first needs a forward pass on `woken` data."""
        return False

    def woken(self, data: mjx.Data) -> mjx.Data:
        """Returns the data with nothing asleep."""
        return data


class DeviceEngine(Engine):
    """An engine that runs on JAX's device, and so also computes the contacts of rows there."""

    @abc.abstractmethod
    def forward(
        self, model: mujoco.MjModel, mjx_model: mjx.Model, row: dict[str, jax.Array], count: int
    ) -> mjx.Data:
        """Runs a forward pass on one row's integration state, under a `vmap` over `count` rows."""

    @abc.abstractmethod
    def slots(self, batch: mjx.Data) -> ContactSlots:
        """Returns the contacts in the results of `forward`. It is called outside the `vmap`."""


def with_state(blank: mjx.Data, data: mujoco.MjData) -> mjx.Data:
    """Returns an `mjx.Data` with the integration state of an `MjData`."""
    parts = {
        part: np.asarray(getattr(data, part), getattr(blank, part).dtype) for part in state.PARTS
    }
    return blank.replace(**jax.device_put(parts))


def feature_in(error: Exception) -> str:
    """Returns the message with which an engine refused a model, with enums as plain names."""
    return re.sub(r"<?mjt\w+\.(\w+)(: \d+>)?", r"\1", str(error)).rstrip(".")


def has_body_asleep(model: mujoco.MjModel) -> bool:
    """Returns whether a body starts asleep in C MuJoCo. Every engine here starts it awake."""
    sleeps = model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP)
    return bool(sleeps) and int(mujoco.mjtSleepPolicy.mjSLEEP_INIT) in model.tree_sleep_policy


def check_has_dofs(model: mujoco.MjModel) -> None:
    """Refuses an `MjModel` with no degrees of freedom, on which the engines fail obscurely."""
    if model.nv == 0:
        raise errors.Error(
            "Nothing in this model can move: it has no joints. "
            "Give a body a <joint> or a <freejoint>."
        )

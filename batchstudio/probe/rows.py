"""Turns the arrays from a training loop into channels, and rejects those that cannot be one."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from batchstudio import errors, preallocation
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import state
from batchstudio.history.schema.row import EpisodeTotals, complete
from batchstudio.steppers import devices
from batchstudio.steppers.engines import backends, warp, warp_overflow

_DLPACK_CPU = 1  # DLPack's device type for CPU memory
_ALIGNMENT_BYTES = 16

OVERFLOW = "Warp's overflow"
_WARP_COUNTERS = (
    OVERFLOW,
    *(f"Warp's {n}" for n in ("nefc", "nacon", "ncollision", "njmax", "naconmax")),
)


class HasQpos(Protocol):
    """An object with `qpos` and any other parts of the state, such as an `mjx.Data`."""

    @property
    def qpos(self) -> Any: ...


Data = HasQpos | Mapping[str, Any]
"""The state of a batch as a trainer gives it, with `[envs, ...]` arrays."""


class RunningTotals(NamedTuple):
    """What a row needs from the rows before it, for each env.

    Attributes:
        episode: The totals of the env's episode so far.
        overflow: Warp's overflow bits, which stay set until the env is reset.
    """

    episode: EpisodeTotals[jax.Array]
    overflow: jax.Array

    @classmethod
    def blank(cls, envs: int) -> "RunningTotals":
        episode = EpisodeTotals(jnp.zeros(envs, jnp.int32), jnp.zeros(envs, jnp.float32))
        return cls(episode, jnp.zeros(envs, jnp.int32))

    def after(
        self, arrays: Mapping[str, jax.Array], row: Mapping[str, jax.Array]
    ) -> "RunningTotals":
        """Returns what the next row needs, given this one and the arrays that it was made of."""
        overflow = self.overflow
        if OVERFLOW in arrays:
            overflow = jnp.where(row["done"], 0, arrays[OVERFLOW].ravel().astype(jnp.int32))
        episode = EpisodeTotals(row["episode_step"], row.get("episode_reward", self.episode.reward))
        return RunningTotals(episode.restarted(row["done"], jnp), overflow)


def backend(data: Data) -> str:
    """Returns the name of the engine that will compute this data's contacts."""
    if isinstance(data, mjx.Data):
        return backends.of_model(data).name
    return "warp" if "mujoco_warp" in type(data).__module__ else "mujoco"


def arrays_of(model: mujoco.MjModel, data: Data, channels: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the state and the channels by name, as `[envs, ...]` JAX or NumPy arrays.

    The arrays may share the caller's memory. For Warp's data, the result also has `OVERFLOW` and
    the counts that go with it, which are not channels.
    """
    if not isinstance(data, Mapping) and not hasattr(data, "qpos"):
        hint = " Give state.data." if hasattr(data, "data") else ""
        raise errors.Error(
            f"The data must be an mjx.Data, or an object or dict with qpos, not "
            f"{type(data).__name__}.{hint}"
        )
    get = data.get if isinstance(data, Mapping) else lambda name: getattr(data, name, None)
    found = {part: get(part) for part in state.PARTS}
    if isinstance(data, Mapping):
        # Other fields of an `MjData` are ignored, but a misspelt part of the state is an error.
        for name in data.keys() - found.keys() - set(dir(mujoco.MjData)):
            if near := errors.suggestion(name, state.PARTS):
                raise errors.Error(f"The data's {name!r} is no part of the state.{near}")
    if backend(data) == "warp":
        inner = warp.own_fields(data)
        limits = np.array(inner.njmax, np.int32), np.array(inner.naconmax, np.int32)
        counts = inner.nefc, inner.nacon, inner.ncollision, *limits
        found |= zip(_WARP_COUNTERS, (inner.overflow, *counts), strict=True)
        if warp.WarpEngine().needs_waking(model):
            found["tree_asleep"] = inner.tree_asleep
    naming.check_free(channels, naming.RESERVED_IN_PROBE)
    for name, value in channels.items():
        naming.add(found, name, value)
    return {name: _array(name, value) for name, value in found.items() if value is not None}


def ring_devices(qpos: jax.Array | np.ndarray) -> jax.sharding.Sharding:
    """Returns the device or the devices for a loop's ring, which are those that `qpos` is on."""
    if not isinstance(qpos, jax.Array):
        backend = "cpu" if devices.cpu_offered() else None
        return jax.sharding.SingleDeviceSharding(jax.local_devices(backend=backend)[0])
    if isinstance(qpos.sharding, jax.NamedSharding):
        return jax.NamedSharding(qpos.sharding.mesh, jax.P())
    return qpos.sharding


def check(model: mujoco.MjModel, arrays: Mapping[str, Any]) -> None:
    """Raises `Error` if the first row is not batched, or does not fit the model."""
    if "qpos" not in arrays:
        raise errors.Error(f"The data has no qpos. It has: {', '.join(arrays) or 'nothing'}.")
    shape = arrays["qpos"].shape
    if len(shape) != 2 or not shape[0]:
        fix = "Call the probe inside pmap." if len(shape) > 2 else "Call the probe outside vmap."
        raise errors.Error(
            f"The data is not batched along one axis: qpos has the shape {shape}, and must be "
            f"(envs, {model.nq}). {fix}"
        )
    expected = {part: value.shape for part, value in state.defaults(model).items()}
    expected |= dict.fromkeys(naming.SCALARS, ())
    for name, array in arrays.items():
        if name in _WARP_COUNTERS:
            continue
        fits = name not in expected or math.prod(array.shape[1:]) == math.prod(expected[name])
        if array.shape[:1] != shape[:1] and (array.size or name not in state.PARTS):
            raise errors.Error(
                f"{name} is not batched: it has the shape {array.shape}, for {shape[0]} envs."
            )
        if not fits and (array.size or math.prod(expected[name])):
            raise errors.Error(
                f"{name} has the shape {array.shape}, but this model calls for "
                f"{(shape[0], *expected[name])}."
            )


def check_same(first: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Raises `Error` if a row has other channels or shapes than the first, or a wider type."""
    for name in {**first, **arrays}:
        before, now = (each[name].shape if name in each else "missing" for each in (first, arrays))
        if before != now:
            raise errors.Error(
                f"The channel {name} has changed shape: it was {before}, and is now {now}. "
                "Give the same channels at every call."
            )
        if name not in naming.SCALARS and _is_wider(
            arrays[name].dtype.kind, first[name].dtype.kind
        ):
            raise errors.Error(
                f"The channel {name} has changed type: it was {first[name].dtype}, and is now "
                f"{arrays[name].dtype}. Give the wider type from the start."
            )


def _is_wider(kind: str, first_kind: str) -> bool:
    """Compares NumPy's dtype kinds. Signed and unsigned integers count as equally wide."""
    width = {"b": 0, "i": 1, "u": 1, "f": 2}
    return width[kind] > width[first_kind]


def row(
    rest: Mapping[str, np.ndarray], dt: float, arrays: Mapping[str, Any], before: RunningTotals
) -> dict[str, jax.Array]:
    """Returns all channels of one row. Parts of the state that are not given come from `rest`."""
    arrays = {name: jax.lax.stop_gradient(jnp.asarray(array)) for name, array in arrays.items()}
    envs = len(arrays["qpos"])
    float_type = arrays["qpos"].dtype
    arrays |= {name: arrays[name].reshape(envs) for name in naming.SCALARS if name in arrays}
    reward = arrays.get("reward")
    if reward is not None:
        arrays["reward"] = reward.astype(jnp.promote_types(reward.dtype, jnp.float32))
        reward = reward.astype(jnp.float32)
    totals = before.episode.after_step(reward)
    if "time" not in arrays:
        steps = arrays.get("episode_step", totals.steps).astype(jnp.int32)
        arrays["time"] = (steps * dt).astype(float_type)
    engine_health = 0
    if OVERFLOW in arrays:
        bits, nefc, nacon, ncollision, njmax, naconmax = (
            arrays.pop(name).ravel() for name in _WARP_COUNTERS
        )
        contacts_over = jnp.maximum(nacon, ncollision).max() > naconmax
        new = warp_overflow.of_last_step(bits, before.overflow, nefc > njmax, contacts_over)
        engine_health = warp_overflow.health(new)
    at_rest = {
        part: jnp.asarray(value, bool if value.dtype == bool else float_type)
        for part, value in rest.items()
    }
    return complete(arrays, totals, at_rest, jnp, engine_health)


def _array(name: str, value: Any) -> Any:
    """Returns any library's array as a JAX or NumPy array of numbers."""
    if not isinstance(value, jax.Array):
        preallocation.turn_off()
    if not isinstance(value, jax.Array | np.ndarray):
        value = value.detach() if hasattr(value, "detach") else value
        with _conversion_errors(name):
            if not hasattr(value, "__dlpack_device__") or 0 in value.shape:
                value = (
                    np.zeros(value.shape, np.float32)
                    if hasattr(value, "__dlpack__")
                    else np.asarray(value)
                )
            elif value.__dlpack_device__()[0] == _DLPACK_CPU:
                value = np.from_dlpack(value)
            else:
                value = jnp.from_dlpack(_contiguous(value))
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    if value.dtype == jnp.bfloat16:
        return value.astype(np.float32)
    if value.dtype.kind not in "biuf":
        raise errors.Error(f"{name} must be numbers, not {value.dtype}.")
    return value


@runtime_checkable
class _TorchTensor(Protocol):
    def data_ptr(self) -> int: ...

    def clone(self) -> "_TorchTensor": ...


def _contiguous(tensor: object) -> object:
    """Returns a contiguous, aligned version of another library's GPU array.

    JAX refuses a slice such as `obs[:, 0]`. PyTorch and Warp have `contiguous`, and CuPy `copy`.
    """
    pack = getattr(tensor, "contiguous", None) or getattr(tensor, "copy", None)
    packed = pack() if pack else tensor
    # A slice such as `rewards[t]` is contiguous, but may begin at an address that XLA refuses.
    if isinstance(packed, _TorchTensor) and packed.data_ptr() % _ALIGNMENT_BYTES:
        return packed.clone()
    return packed


@contextlib.contextmanager
def _conversion_errors(name: str) -> Iterator[None]:
    """Turns an exception in converting an array into an `Error` that names the channel."""
    try:
        yield
    except Exception as error:
        cause = errors.describe(error).splitlines()[0]
        raise errors.Error(f"{name} is no array that NumPy or DLPack can take: {cause}") from error

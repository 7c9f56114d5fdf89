"""Turns what a training loop hands over into channels, and refuses what cannot be one."""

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
from batchstudio.steppers import devices
from batchstudio.steppers.engines import backends, warp_overflow
from batchstudio.steppers.engines.warp import WarpEngine

_OURS = (*state.PARTS, "health", "episode_reward", "incident")
_SCALARS = ("reward", "done", "truncated", "episode_step")
_DLPACK_HOST, _ALIGNMENT = 1, 16

OVERFLOW = "Warp's overflow"
_OF_WARP = (
    OVERFLOW,
    *(f"Warp's {n}" for n in ("nefc", "nacon", "ncollision", "njmax", "naconmax")),
)


class Before(NamedTuple):
    """What a row needs of the rows before it, for each env.

    Attributes:
        episode_step: The steps of its episode so far.
        episode_reward: Their reward.
        overflow: Warp's bits, which stay set until the env is reset.
    """

    episode_step: jax.Array
    episode_reward: jax.Array
    overflow: jax.Array

    @classmethod
    def blank(cls, envs: int) -> "Before":
        return cls(*(jnp.zeros(envs, kind) for kind in (jnp.int32, jnp.float32, jnp.int32)))

    def after(self, arrays: Mapping[str, jax.Array], row: Mapping[str, jax.Array]) -> "Before":
        """Returns what the next row needs, given this one and the arrays that it was made of."""
        totals, overflow = self.episode_reward, self.overflow
        if OVERFLOW in arrays:
            overflow = jnp.where(row["done"], 0, arrays[OVERFLOW].ravel().astype(jnp.int32))
        return Before(
            jnp.where(row["done"], 0, row["episode_step"]),
            jnp.where(row["done"], 0, row["episode_reward"]) if "reward" in row else totals,
            overflow,
        )


def backend(data: Any) -> str:
    """Returns the engine that is to compute this data's contacts."""
    if isinstance(data, mjx.Data):
        return backends.of_model(data).name
    return "warp" if "mujoco_warp" in type(data).__module__ else "mujoco"


def given(model: Any, data: Any, channels: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `[envs, ...]` by name, as JAX or NumPy arrays that may share the caller's memory.

    Warp's data also gives `OVERFLOW` and the counts that go with it, which are no channels.
    """
    if not isinstance(data, Mapping) and not hasattr(data, "qpos"):
        raise errors.Error(
            f"The data must be an mjx.Data, or an object or dict with qpos, not "
            f"{type(data).__name__}.{' Give state.data.' * hasattr(data, 'data')}"
        )
    get = data.get if isinstance(data, Mapping) else lambda name: getattr(data, name, None)
    found = {part: get(part) for part in state.PARTS}
    if isinstance(data, Mapping):
        # Another entry of an `MjData` is passed over, but a slip of the pen must not be.
        for name in data.keys() - found.keys() - set(dir(mujoco.MjData)):
            if near := errors.suggestion(name, state.PARTS):
                raise errors.Error(f"The data's {name!r} is no part of the state.{near}")
    if backend(data) == "warp":
        inner: Any = getattr(data, "_impl", data)
        limits = np.array(inner.njmax, np.int32), np.array(inner.naconmax, np.int32)
        counts = inner.nefc, inner.nacon, inner.ncollision, *limits
        found |= zip(_OF_WARP, (inner.overflow, *counts), strict=True)
        if WarpEngine().needs_waking(model):
            found["tree_asleep"] = inner.tree_asleep
    for name, value in channels.items():
        if name in _OURS:
            raise naming.taken(name)
        naming.add(found, name, value)
    return {name: _array(name, value) for name, value in found.items() if value is not None}


def home(qpos: jax.Array | np.ndarray) -> jax.sharding.Sharding:
    """Returns the device or the devices for a loop's ring, which are those that `qpos` is on."""
    if not isinstance(qpos, jax.Array):
        backend = "cpu" if devices.cpu_offered() else None
        return jax.sharding.SingleDeviceSharding(jax.local_devices(backend=backend)[0])
    if isinstance(qpos.sharding, jax.NamedSharding):
        return jax.NamedSharding(qpos.sharding.mesh, jax.P())
    return qpos.sharding


def check(model: Any, arrays: Mapping[str, Any]) -> None:
    """Refuses a first row that is not batched, or does not fit the model."""
    if "qpos" not in arrays:
        raise errors.Error(f"The data has no qpos. It has: {', '.join(arrays) or 'nothing'}.")
    if len(shape := arrays["qpos"].shape) != 2 or not shape[0]:
        fix = "Call the probe inside pmap." if len(shape) > 2 else "Call the probe outside vmap."
        raise errors.Error(
            f"The data is not batched along one axis: qpos has the shape {shape}, and must be "
            f"(envs, {model.nq}). {fix}"
        )
    own = {part: value.shape for part, value in state.at_rest(model).items()}
    own |= dict.fromkeys(_SCALARS, ())
    for name, array in arrays.items():
        if name in _OF_WARP:
            continue
        fits = name not in own or math.prod(array.shape[1:]) == math.prod(own[name])
        if array.shape[:1] != shape[:1] and (array.size or name not in state.PARTS):
            raise errors.Error(
                f"{name} is not batched: it has the shape {array.shape}, for {shape[0]} envs."
            )
        if not fits and array.size + math.prod(own[name]):
            raise errors.Error(
                f"{name} has the shape {array.shape}, but this model calls for "
                f"{(shape[0], *own[name])}."
            )


def check_same(first: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Refuses a row that has other channels or shapes than the first."""
    for name in {**first, **arrays}:
        before, now = (each[name].shape if name in each else "missing" for each in (first, arrays))
        if before != now:
            raise errors.Error(
                f"The channel {name} has changed shape: it was {before}, and is now {now}. "
                "Give the same channels at every call."
            )
        kinds = first[name].dtype.kind, arrays[name].dtype.kind
        if name not in _SCALARS and "biuf".find(kinds[1]) > "biuf".find(kinds[0]) + (
            kinds[0] == "i"
        ):
            raise errors.Error(
                f"The channel {name} has changed type: it was {first[name].dtype}, and is now "
                f"{arrays[name].dtype}. Give the wider type from the start."
            )


def row(
    rest: Mapping[str, np.ndarray], dt: float, arrays: Mapping[str, Any], before: Before
) -> dict[str, jax.Array]:
    """Returns all channels."""
    arrays = {name: jax.lax.stop_gradient(jnp.asarray(array)) for name, array in arrays.items()}
    envs, real = len(arrays["qpos"]), arrays["qpos"].dtype
    own = {name: arrays[name].reshape(envs) for name in _SCALARS if name in arrays}
    truncated = own.get("truncated", jnp.zeros(envs, bool)).astype(bool)
    counts = own.get("episode_step", before.episode_step + 1).astype(jnp.int32)
    made = {
        part: arrays[part].reshape(envs, *value.shape)
        if part in arrays
        else jnp.broadcast_to(
            jnp.asarray(value, bool if value.dtype == bool else real), (envs, *value.shape)
        )
        for part, value in rest.items()
    }
    if "time" not in arrays:
        made["time"] = (counts * dt).astype(real)
    made["done"] = own.get("done", truncated).astype(bool) | truncated
    made |= {"truncated": truncated, "episode_step": counts}
    made["health"] = state.divergence(made, jnp, leading=1)
    if OVERFLOW in arrays:
        bits, nefc, nacon, ncollision, njmax, naconmax = (arrays.pop(n).ravel() for n in _OF_WARP)
        contacts_over = jnp.maximum(nacon, ncollision).max() > naconmax
        new = warp_overflow.of_last_step(bits, before.overflow, nefc > njmax, contacts_over)
        made["health"] |= warp_overflow.health(new)
    if "reward" in own:
        made["reward"] = own["reward"].astype(jnp.promote_types(own["reward"].dtype, jnp.float32))
        made["episode_reward"] = before.episode_reward + made["reward"].astype(jnp.float32)
    return made | {name: array for name, array in arrays.items() if name not in made}


def _array(name: str, value: Any) -> Any:
    if not isinstance(value, jax.Array):
        preallocation.turn_off()
    if not isinstance(value, jax.Array | np.ndarray):
        value = value.detach() if hasattr(value, "detach") else value
        with _blamed(name):
            if not hasattr(value, "__dlpack_device__") or 0 in value.shape:
                value = (
                    np.zeros(value.shape, np.float32)
                    if hasattr(value, "__dlpack__")
                    else np.asarray(value)
                )
            elif value.__dlpack_device__()[0] == _DLPACK_HOST:
                value = np.from_dlpack(value)
            else:
                value = jnp.from_dlpack(_packed(value))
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


def _packed(tensor: object) -> object:
    """JAX refuses a slice such as `obs[:, 0]`. PyTorch and Warp have `contiguous`, CuPy `copy`."""
    pack = getattr(tensor, "contiguous", None) or getattr(tensor, "copy", None)
    packed = pack() if pack else tensor
    # A slice such as `rewards[t]` is contiguous, but may begin at an address that XLA refuses.
    if isinstance(packed, _TorchTensor) and packed.data_ptr() % _ALIGNMENT:
        return packed.clone()
    return packed


@contextlib.contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = errors.describe(error).splitlines()[0]
        raise errors.Error(f"{name} is no array that NumPy or DLPack can take: {cause}") from error

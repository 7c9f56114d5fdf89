"""Turns what a training loop gives into named arrays, and checks them.

The first row is checked strictly, since the user is there to read an error. A later row may bring
a new channel or a wider type. Where the ring cannot follow it, the row is made to fit, and the
difference is logged, because training must go on. MuJoCo Warp's data is read without
importing Warp.
"""

import contextlib
import dataclasses
import importlib.util
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import array_api_compat
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.history.ring import libraries
from batchstudio.history.ring.library import Library
from batchstudio.history.schema import autoreset, signals, state
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema.arrays import (
    Array,
    ArrayT,
    cast,
    dtype_name,
    is_on_gpu,
    is_warp_array,
    namespace,
    reshaped,
)
from batchstudio.probe.faults import Faults

_DATA_FIELDS = frozenset(dir(mujoco.MjData))
_USUAL_CHANNELS = {*naming.SCALARS, "command", "metrics", "timeout"}.union(
    *naming.OTHER_NAMES.values()
)
# A NaN in these, or in a signal, would count as a failure or as the end of an episode.
_NEVER_NAN = (*state.PARTS, "done", "truncated", "episode_step")
# These are stored in one type, whichever they are given in.
_CONVERTED = ("done", "truncated", "episode_step")
# The least height and width of an image, and the least size of one that has been flattened.
_MIN_SIDE, _MIN_FLAT_BYTES = 16, 768

_WARP_FIELDS = ("overflow", "nefc", "nacon", "ncollision")
WARP_COUNTERS = tuple(f"Warp's {name}" for name in _WARP_FIELDS)
"""The names under which Warp's counters travel beside the channels. They are not recorded."""
WARP_OVERFLOW = WARP_COUNTERS[0]
_ALWAYS_WHOLE = (*_NEVER_NAN, *WARP_COUNTERS, autoreset.WARNING, "tree_asleep")

MISSING = "(missing) "
"""The start of the names under which NaN stands for a signal that a row lacks."""

_T = TypeVar("_T")

Keeps = Callable[[str, object], bool]
"""`fn(name, value)`, which returns whether to record a channel."""


class HasQpos(Protocol):
    """An object with `qpos` and any other parts of the state, such as an `mjx.Data`."""

    @property
    def qpos(self) -> Any: ...


Data = HasQpos | Mapping[str, Any]
"""The state of a batch as a trainer gives it, with `[envs, ...]` arrays."""


class FirstRow(NamedTuple):
    """The first row that a trainer gives, which all later ones must be like.

    Attributes:
        arrays: The state and the channels, as `[envs, ...]`.
        aliases: For those of the arrays that come under another tool's name, that name.
        unusable: What is left out: images, and entries that cannot be channels.
    """

    arrays: dict[str, Array]
    aliases: dict[str, str]
    unusable: set[str]


@dataclasses.dataclass(frozen=True)
class Overflows:
    """The sizes of Warp's buffers, and the members of its `OverflowType`."""

    njmax: int
    naconmax: int
    bits: Mapping[str, int]

    @classmethod
    def of(cls, data: object) -> "Overflows | None":
        """Returns None for another engine's data, or for a MuJoCo Warp with no `overflow`."""
        own = state.warp_fields(data)
        if _backend_of(data) != "warp" or not hasattr(own, "overflow"):
            return None
        if own is data:
            types = sys.modules[type(data).__module__]
        else:
            types = sys.modules["mujoco.mjx.warp"].mjwp_types
        return cls(int(own.njmax), int(own.naconmax), types.OverflowType.__members__)

    def health(self, arrays: Mapping[str, ArrayT], before: ArrayT) -> tuple[ArrayT, ArrayT]:
        """Returns each env's bits of `health`, and its overflow bits, given those of a step ago."""
        overflow = cast(reshaped(arrays[WARP_OVERFLOW], tuple(before.shape)), "int32")
        return state.overflow_health(self.of_last_step(arrays, before), self.bits), overflow

    def of_last_step(self, arrays: Mapping[str, ArrayT], before: ArrayT) -> ArrayT:
        """Returns those of each env's overflow bits that its last step has set."""
        xp = namespace(before)
        overflow, nefc, nacon, ncollision = (arrays[name] for name in WARP_COUNTERS)
        overflow = cast(reshaped(overflow, tuple(before.shape)), "int32")
        rows_over = reshaped(nefc, tuple(before.shape)) > self.njmax
        contacts_over = xp.reshape(xp.maximum(nacon, ncollision), (-1,)) > self.naconmax
        return state.overflow_of_last_step(overflow, before, rows_over, contacts_over, self.bits)


class EngineInfo(NamedTuple):
    """The name of the engine that a trainer's data comes from, and its overflows if it is Warp."""

    backend: str
    overflows: Overflows | None

    @classmethod
    def of(cls, data: object) -> "EngineInfo":
        return cls(_backend_of(data), Overflows.of(data))


class _Given(NamedTuple):
    name: str
    shape: tuple[int, ...]


def named_values(
    model: mujoco.MjModel, data: Data, channels: Mapping[str, object]
) -> dict[str, object]:
    """Returns the state and the channels by their names, as the trainer has given them."""
    if isinstance(data, Mapping):
        found = {part: data.get(part) for part in state.PARTS}
        channels = _channels_in(data) | dict(channels)
    elif hasattr(data, "qpos"):
        found = {part: getattr(data, part, None) for part in state.PARTS}
        found |= _warp_arrays(model, data)
    else:
        hint = " Give state.data." if hasattr(data, "data") else ""
        raise errors.Error(
            f"The data must be an mjx.Data, or an object or dict with qpos, not "
            f"{type(data).__name__}.{hint}"
        )
    # An empty part is left out, because its type may be wrong. It is added again when it is packed.
    found = {name: v for name, v in found.items() if v is not None and 0 not in _shape(v)}
    for name, value in channels.items():
        naming.add(found, f"{name} (yours)" if name in naming.RESERVED_IN_PROBE else name, value)
    return {name: value for name, value in found.items() if value is not None}


def first_row(
    model: mujoco.MjModel,
    data: Data,
    channels: Mapping[str, object],
    library: Library,
    keeps: Keeps,
    faults: Faults,
) -> FirstRow:
    """Returns the first row. Raises `Error` if its arrays are not batched, or do not fit."""
    naming.check_free(channels, naming.RESERVED_IN_PROBE)
    unusable: set[str] = set()
    if isinstance(data, Mapping):
        # This refuses too many channels before any work is done for each.
        naming.add({}, "data", data)
        _check_spelling(model, data)
        data, unusable = _split_off_unusable(data, library, faults)
    values = named_values(model, data, channels)
    unusable |= {name for name, value in values.items() if not keeps(name, value)}
    values = {name: value for name, value in values.items() if name not in unusable}
    arrays = {name: _array(name, value, library) for name, value in values.items()}
    aliases = _aliases(values)
    arrays |= {ours: arrays[theirs] for ours, theirs in aliases.items()}
    _check_shapes(model, arrays)
    return FirstRow(arrays, aliases, unusable)


def with_new_channels(
    model: mujoco.MjModel,
    first: FirstRow,
    values: Mapping[str, object],
    library: Library,
    keeps: Keeps,
) -> FirstRow:
    """Returns `first` with those channels of a later row that it lacks, or else itself.

    One that cannot be a channel is skipped here, and `fitted` reports it.
    """
    first.unusable.update(name for name, value in values.items() if not keeps(name, value))
    values = {name: value for name, value in values.items() if name not in first.unusable}
    aliases, new = _aliases(values) | first.aliases, {}
    for name in [name for name in (*values, *aliases) if name not in first.arrays]:
        with contextlib.suppress(errors.Error):
            array = _array(name, values[name if name in values else aliases[name]], library)
            _check_shapes(model, {"qpos": first.arrays["qpos"], name: array})
            naming.check_count(len(first.arrays) + len(new) + 1)
            new[name] = without_values(array, _with_nan(name, array))
    return FirstRow(first.arrays | new, aliases, first.unusable) if new else first


def with_wider_types(
    first: FirstRow, values: Mapping[str, object], library: Library, make_room_for_nan: bool
) -> FirstRow:
    """Returns `first` with types that can hold a later row too, or else itself."""
    wider = {}
    for name, like in first.arrays.items():
        try:
            dtype = _wider(like.dtype, _numpy_dtype(_later(first, name, values, library, 1)))
        except errors.Error:
            dtype = _with_nan(name, like) if make_room_for_nan else like.dtype
        if dtype != like.dtype and name not in _CONVERTED:
            wider[name] = without_values(like, dtype)
    return first._replace(arrays=first.arrays | wider) if wider else first


def fitted(
    first: FirstRow,
    values: Mapping[str, object],
    library: Library,
    faults: Faults | None,
    steps: int = 1,
) -> dict[str, Array]:
    """Returns the arrays of later rows as `[steps * envs, ...]`, with the first row's channels.

    Each difference from the first row is logged to `faults` and made up for. Without `faults`, it
    raises `Error`, as a `qpos` that differs always does.
    """

    def report(key: str, problem: str, remedy: str) -> None:
        if faults is None:
            raise errors.Error(problem)
        faults.log_once(key, f"{problem} {remedy}")

    for name in values.keys() - first.arrays.keys() - first.unusable:
        problem = f"The channel {name} was not in the first row. Give it from the start."
        report(f"channel {name}", problem, "It is not recorded.")
    arrays = {}
    for name, like in first.arrays.items():
        try:
            array = arrays[name] = _later(first, name, values, library, steps)
        except errors.Error as error:
            if name == "qpos":
                raise
            if name in _NEVER_NAN:
                report(f"channel {name}", str(error), "Such rows have its default.")
                continue
            is_nan = name == "reward" or like.dtype.kind == "f"
            blank, dtype = (np.nan, "float32") if is_nan else (0, like.dtype.name)
            # The state after a reset is needed only in the steps that begin an episode.
            if name in values or name not in naming.AFTER_RESET:
                report(f"channel {name}", str(error), f"Such rows have {blank} in its place.")
            is_signal = signals.kind_of(name.removeprefix(naming.OFFERED))
            shape = (steps * like.shape[0], *like.shape[1:])
            arrays[MISSING + name if is_signal else name] = library.full(shape, blank, dtype)
            continue
        dtype = _numpy_dtype(array)
        is_cut = like.dtype.kind != "f" and _wider(like.dtype, dtype) != like.dtype
        if is_cut and name not in naming.SCALARS:
            problem = (
                f"The channel {name} has changed type: it was {like.dtype}, and is now {dtype}. "
                "Give the wider type from the start."
            )
            report(f"type of {name}", problem, "Its values are converted.")
    return arrays


def is_image(name: str, value: object) -> bool:
    """Returns whether a channel's `[envs, ...]` array is from a camera, in colour or in depth."""
    shape = tuple(getattr(value, "shape", ()))[1:]
    if not shape or name in state.PARTS:
        return False
    is_obs = name.partition("/")[0].lower() in naming.OTHER_NAMES["obs"]
    short, long = (1, *sorted(shape))[-2:]
    if str(getattr(value, "dtype", "")).endswith("uint8"):
        return short >= _MIN_SIDE or (is_obs and long >= _MIN_FLAT_BYTES)
    if len(shape) > 2:
        return short >= _MIN_SIDE
    # A matrix may as well be a Jacobian, or an observation's history, which is far from square.
    return is_obs and ("pixels" in name.split("/") or short >= max(_MIN_SIDE, long / 2))


def without_values(array: Array, dtype: np.dtype | None = None) -> np.ndarray:
    """Returns an array of the same shape, and by default of the same type, that takes no memory."""
    zero = np.zeros((), _numpy_dtype(array) if dtype is None else dtype)
    return np.broadcast_to(zero, tuple(array.shape))


def state_and_channels(arrays: Mapping[str, _T]) -> tuple[dict[str, _T], dict[str, _T]]:
    """Divides a row's named arrays into the parts of the state and the rest."""
    parts = {name: array for name, array in arrays.items() if name in state.PARTS}
    return parts, {name: array for name, array in arrays.items() if name not in parts}


def blank_for(name: str) -> float:
    """Returns what stands for the missing values of a channel of floats."""
    is_checked = name in _NEVER_NAN or signals.kind_of(name.removeprefix(naming.OFFERED))
    return 0 if is_checked else np.nan


def library_for(values: Mapping[str, object]) -> Library:
    """Returns the library and the device for a ring, which are those of `qpos` if it can be so."""
    qpos: Any = values.get("qpos")
    if array_api_compat.is_torch_array(qpos) or array_api_compat.is_jax_array(qpos):
        return libraries.of(qpos)
    if is_on_gpu(qpos) or is_warp_array(qpos):
        return _library_for_foreign(qpos)
    # Only JAX can read its own random keys.
    has_jax = any(array_api_compat.is_jax_array(value) for value in values.values())
    return libraries.jax() if has_jax else libraries.numpy()


def _later(
    first: FirstRow, name: str, values: Mapping[str, object], library: Library, steps: int
) -> Array:
    """Returns a channel of later rows. Raises `Error` if it is missing, or has another shape."""
    envs, *rest = first.arrays[name].shape
    shape = (steps * envs, *rest)
    given_as = name if name in values else first.aliases.get(name, name)
    array = _array(name, values[given_as], library) if given_as in values else None
    if array is None or tuple(array.shape) != shape:
        now = "missing" if array is None else tuple(array.shape)
        raise errors.Error(
            f"The channel {name} was {shape}, and is now {now}. "
            "Give the same channels at every call."
        )
    return array


def _wider(old: np.dtype, new: np.dtype) -> np.dtype:
    """Returns the type for a channel that has had both. With any floats, it is one of floats."""
    if old == new or (old.kind == "f" and new.kind != "f"):
        return old
    if new.kind == "f" and old.kind != "f":
        return np.promote_types(new, np.float32)
    return np.promote_types(old, new)


def _with_nan(name: str, like: Array) -> np.dtype:
    """Returns the type for a channel that some rows lack. Doubles keep whole numbers exact."""
    dtype = _numpy_dtype(like)
    is_count = dtype.kind in "iu" and name not in _ALWAYS_WHOLE
    return np.dtype(np.float64) if is_count and not is_image(name, like) else dtype


def _aliases(values: Mapping[str, object]) -> dict[str, str]:
    given = {name: _Given(name, getattr(value, "shape", ())) for name, value in values.items()}
    found = naming.under_our_names(given, _shape(values.get("qpos"))[:1])
    return {ours: theirs.name for ours, theirs in found.items()}


def _library_for_foreign(qpos: object) -> Library:
    """Chooses PyTorch or JAX for Warp's or CuPy's arrays. One that is loaded comes first."""
    names = ("torch", "jax")
    loaded = [name for name in names if sys.modules.get(name)]
    available = loaded or [name for name in names if importlib.util.find_spec(name)]
    if not available:
        if is_on_gpu(qpos):
            raise errors.Error("Arrays on a GPU need PyTorch or JAX to be recorded. Install one.")
        return libraries.numpy()
    if available[0] == "jax":
        # The trainer's arrays are not JAX's, and it needs the GPU's memory for them.
        machine.turn_off_preallocation()
        return libraries.jax()
    from batchstudio.history.ring.torch_library import as_tensor

    return libraries.of(as_tensor(qpos))


def _channels_in(data: Mapping[str, object]) -> dict[str, object]:
    """Returns the entries of a dict that are no field of an `MjData`, such as `reward`."""
    return {
        str(name): value
        for name, value in data.items()
        if (name not in _DATA_FIELDS or name == autoreset.WARNING) and name not in state.PARTS
    }


def _check_spelling(model: mujoco.MjModel, data: Mapping[str, object]) -> None:
    """Refuses an entry that has the shape of a missing part of the state, and nearly its name."""
    missing = {part: value for part, value in state.defaults(model).items() if part not in data}
    for name, value in _channels_in(data).items():
        alike = [part for part, at_rest in missing.items() if at_rest.shape == _shape(value)[1:]]
        if name.lower() not in _USUAL_CHANNELS and (near := errors.suggestion(name, alike)):
            raise errors.Error(
                f"The data's {name!r} is no part of the state.{near} If it is a channel, give it "
                "as a keyword argument."
            )


def _split_off_unusable(
    data: Mapping[str, object], library: Library, faults: Faults
) -> tuple[dict[str, object], set[str]]:
    """Returns a dict of data without the entries that cannot be channels, and their names."""
    usable, unusable = dict(data), set()
    envs = _shape(data.get("qpos"))[:1]
    for name, value in _channels_in(data).items():
        flat: dict[str, object] = {}
        try:
            naming.check_free([name], naming.RESERVED_IN_PROBE)
            naming.add(flat, name, value)
            for key, each in flat.items():
                if each is not None and _array(key, each, library).shape[:1] != envs:
                    raise errors.Error(f"{key} has no axis of envs.")
        except errors.Error as error:
            usable.pop(name, None)
            for key in flat or [f"{name} (yours)"]:
                unusable.add(key)
                faults.log_once(f"channel {key}", f"The data's {key!r} is not recorded. {error}")
    return usable, unusable


def _shape(value: object) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()) or ((len(value),) if isinstance(value, list) else ()))


def _array(name: str, value: object, library: Library) -> Array:
    """Returns any library's array as an array of numbers in `library`."""
    try:
        array = library.convert(value)
        dtype = _numpy_dtype(array)
    except Exception as error:
        cause = errors.describe(error).splitlines()[0]
        raise errors.Error(
            f"{name} must be numbers, in an array that NumPy or DLPack can take. {cause}"
        ) from error
    if dtype.kind not in "biuf":
        raise errors.Error(f"{name} must be numbers, not {dtype}.")
    return array


def _numpy_dtype(array: Array) -> np.dtype:
    # NumPy takes microseconds to name a type, and this runs for each channel of each row.
    return array.dtype if isinstance(array.dtype, np.dtype) else np.dtype(dtype_name(array))


def _check_shapes(model: mujoco.MjModel, arrays: Mapping[str, Array]) -> None:
    if "qpos" not in arrays:
        raise errors.Error(f"The data has no qpos. It has: {', '.join(arrays) or 'nothing'}.")
    shape = tuple(arrays["qpos"].shape)
    if len(shape) != 2:
        fix = "Call the probe inside pmap." if len(shape) > 2 else "Call the probe outside vmap."
        raise errors.Error(
            f"The data is not batched along one axis: qpos has the shape {shape}, and must be "
            f"(envs, {model.nq}). {fix}"
        )
    expected = {part: value.shape for part, value in state.defaults(model).items()}
    expected |= {name: expected[part] for name, part in naming.AFTER_RESET.items()}
    expected |= dict.fromkeys(naming.SCALARS, ())
    for name, array in arrays.items():
        own = tuple(array.shape)
        if name in WARP_COUNTERS:
            continue
        if own[:1] != shape[:1]:
            raise errors.Error(
                f"{name} is not batched: it has the shape {own}, for {shape[0]} envs."
            )
        if name in expected and math.prod(own[1:]) != math.prod(expected[name]):
            raise errors.Error(
                f"{name} has the shape {own}, but this model calls for "
                f"{(shape[0], *expected[name])}."
            )


def _backend_of(data: object) -> str:
    """Returns the name of the engine that a trainer's data comes from."""
    module = type(data).__module__
    if "mujoco_warp" in module:
        return "warp"
    if not module.startswith("mujoco.mjx"):
        return "mujoco"
    impl = getattr(getattr(data, "impl", None), "value", "jax")
    return "warp" if impl == "warp" else "mjx"


def _warp_arrays(model: mujoco.MjModel, data: object) -> dict[str, object]:
    """Returns the `WARP_COUNTERS` of Warp's data, and `tree_asleep` if the model can sleep."""
    if Overflows.of(data) is None:
        return {}
    own = state.warp_fields(data)
    found = {
        name: getattr(own, field) for name, field in zip(WARP_COUNTERS, _WARP_FIELDS, strict=True)
    }
    sleep = int(getattr(mujoco.mjtEnableBit, "mjENBL_SLEEP", 0))
    return found | ({"tree_asleep": own.tree_asleep} if model.opt.enableflags & sleep else {})

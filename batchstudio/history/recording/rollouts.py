"""Makes a user's own rollout, given as arrays or as a NumPy file, into a history's channels."""

import contextlib
import io
import math
import pathlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.base.machine import size_text
from batchstudio.history.origin import Tags
from batchstudio.history.recording import conventions
from batchstudio.history.schema import autoreset, channels, row, state
from batchstudio.history.schema.json_text import Json

_AXES = ("steps,envs", "envs,steps", "steps", "envs")
_QUAT_ORDERS = ("wxyz", "xyzw")
_BLOCK_BYTES = 1 << 20

_FULL_PHYSICS = int(mujoco.mjtState.mjSTATE_FULLPHYSICS)
# The names under which a file may have the states that `mujoco.rollout` returns.
_PACKED_NAMES = ("state", "states", "arr_0")
# The names under which a file may have its step's seconds, and its steps in a second. The first
# counts. Beside a control step's length, `dt` is that of a physics step.
_DT_NAMES, _RATE_NAMES = ("ctrl_dt", "control_dt", "step_dt", "dt"), ("fps", "hz")
# These are refused if they do not fit the rows. Any other entry is then a tag, or is left out.
_STRICT_NAMES = (*state.PARTS, *channels.SCALARS)
# The episodes depend on these, so the user is told if they are not used.
_EPISODE_NAMES = {
    other for name in channels.SCALARS for other in channels.OTHER_NAMES.get(name, [name])
}
_PACKED_PARTS = [name for bit, name in enumerate(state.OWN_PARTS) if _FULL_PHYSICS & (1 << bit)]
_MAX_HEADER_BYTES = 16 << 10
_MAX_TAG_VALUES, _MAX_TAG_BYTES = 64, 16 << 10
_NEEDS_PICKLE = "holds Python objects, which need pickle, and that could run code"
_NOT_ROWS = "is not numbers for each row"


class Stated(NamedTuple):
    """What the user or a file says about a rollout. Whatever is None is read from the arrays."""

    dt: float | None = None
    axes: str | None = None
    quat_order: str | None = None


class _ArrayHeader(NamedTuple):
    """What the header of an array declares."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def can_be_tag(self) -> bool:
        is_small = self.size <= _MAX_TAG_VALUES and self.nbytes <= _MAX_TAG_BYTES
        return is_small and self.dtype.kind in "biufSU"


def completed(
    model: mujoco.MjModel, given: Mapping[str, Any], stated: Stated, copy: bool
) -> tuple[dict[str, np.ndarray], float, Tags]:
    """Fills in the channels that every history needs. `copy` is for arrays that the user keeps.

    Returns:
        Each channel as `[steps, envs, ...]`, `dt`, and a tag if `dt` is not known exactly.
    """
    flat: dict[str, Any] = {}
    for name, value in given.items():
        channels.add(flat, name, value)
    arrays = {name: _numeric(name, value) for name, value in flat.items() if value is not None}
    if copy:
        size = sum(each.nbytes for each in arrays.values())
        validation.check_room("The rollout", size, "Give a part of it.")
        arrays = {name: each.copy() for name, each in arrays.items()}
    channels.check_free(arrays, channels.RESERVED_IN_ROLLOUT)
    _check_state(model, {name: each.shape for name, each in arrays.items()})
    leading = arrays["qpos"].shape[:-1]
    axes = _settled_axes(model, arrays, stated.axes)
    defaults = state.defaults(model)
    arrays = {name: _arranged(name, each, leading, axes) for name, each in arrays.items()}
    shape = arrays["qpos"].shape[:2]
    arrays |= channels.under_our_names(arrays, shape)
    for name, like in (defaults | dict.fromkeys(channels.SCALARS, np.zeros(()))).items():
        if name in arrays:
            _check_row(name, arrays[name].shape, shape, like.shape)
            arrays[name] = arrays[name].reshape(shape + like.shape)

    dt, tags = _step_length(model, arrays, stated.dt)
    arrays = in_mujocos_order(model, arrays, stated.quat_order, dt)
    arrays.setdefault("time", np.broadcast_to(dt * np.arange(shape[0])[:, None], shape))
    at_rest = {
        part: np.broadcast_to(value, shape + value.shape)
        for part, value in defaults.items()
        if part not in arrays
    }
    return arrays | at_rest | _computed_channels(model, arrays), dt, tags


def axes_by_time(time: np.ndarray, option: str) -> str:
    """Infers the order of the axes. The steps are the axis along which time mostly increases.

    Args:
        time: The time of each row.
        option: How the user can give the axes, with `{}` for the value, for the error message.
    """
    if time.ndim not in (1, 2):
        raise errors.Error(f"The states have the axes {time.shape}. Give steps, envs, or both.")
    increases = _increases(time)
    choices = _AXES[:2] if time.ndim == 2 else _AXES[2:]
    if sum(increases) == 1 or time.size == 1:
        return choices[int(np.argmax(increases))]
    raise errors.Error(
        f"The time does not show which of the axes {time.shape} is the steps. Say so with "
        f"{' or '.join(option.format(each) for each in choices)}."
    )


def is_rollout(path: pathlib.Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and not path.is_dir()


def read_file(
    path: pathlib.Path, model: mujoco.MjModel, stated: Stated
) -> tuple[dict[str, np.ndarray], Stated, Tags]:
    """Returns a file's channels, what the user or else the file states, and its other values.

    It unpacks only the entries that are used.
    """
    validation.check_file("The rollout", path)
    with reporting_errors(path):
        if path.suffix.lower() == ".npy":
            mapped = np.load(path, mmap_mode="r")
            _select(path, model, {"state": _ArrayHeader(mapped.shape, mapped.dtype)})
            arrays, others = {"state": np.array(mapped)}, {}
        else:
            with zipfile.ZipFile(path) as archive, np.load(path) as loaded:
                members = archive.namelist()
                channels.check_count(len(members))
                entries = {each.removesuffix(".npy"): _entry(archive, each) for each in members}
                arrays, others = (
                    {name: loaded[name] for name in names}
                    for names in _select(path, model, entries)
                )
    arrays = {name: _numeric(name, each) for name, each in arrays.items()}
    if packed := _packed_name(arrays):
        arrays |= _unpacked(model, arrays.pop(packed))
    leading = arrays["qpos"].shape[:-1]
    timing = {
        name: others.pop(name)
        for name in (*_DT_NAMES, *_RATE_NAMES)
        if name in others and (name == "dt" or others[name].size <= 1)
    }
    tags = {name: _as_tag(each) for name, each in others.items()}
    suitable = [each for each in _AXES if each.count(",") + 1 == len(leading)]
    axes, quat_order = (
        _take_choice(tags, name, choices)
        for name, choices in (("axes", suitable), ("quat_order", _QUAT_ORDERS))
    )
    axes = stated.axes or axes
    if not axes and packed and len(leading) == 2:
        axes = axes_by_time(arrays["time"], "--axes {}")
    axes = _settled_axes(model, arrays, axes)
    for name, each in list(arrays.items()):
        fits = each.shape[: len(leading)] == leading
        if not (fits or name in _STRICT_NAMES or _lacks_a_step(each.shape, leading, axes)):
            warnings.warn(f"{name!r} is left out: it {_NOT_ROWS}.", stacklevel=3)
            del arrays[name]
    dt = stated.dt
    # A file's `dt` may be that of the physics, and its `fps` that of a video.
    if dt is None and not _has_seconds(arrays, axes):
        dt = stored_dt(timing)
    return arrays, Stated(dt, axes, stated.quat_order or quat_order), tags


def _check_state(model: mujoco.MjModel, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises `Error` unless arrays of these shapes have `qpos`, and their state fits the model."""
    qpos = shapes.get("qpos")
    if qpos is None:
        raise errors.Error(f"A rollout needs qpos. This one has: {', '.join(shapes) or 'nothing'}.")
    if len(qpos) not in (2, 3) or qpos[-1] != model.nq or 0 in qpos:
        raise errors.Error(
            f"qpos has the shape {qpos}, but this model needs (steps, envs, {model.nq}) or "
            f"(steps, {model.nq})."
        )
    leading = qpos[:-1]
    for part, like in state.defaults(model).items():
        shape = shapes.get(part)
        if shape is None or (part == "time" and len(shape) == 1 and shape[0] in leading):
            continue
        is_between = part == "ctrl" and _is_one_short(shape, leading)
        _check_row(part, shape, shape[: len(leading)] if is_between else leading, like.shape)


def _is_one_short(shape: tuple[int, ...], leading: tuple[int, ...]) -> bool:
    """Returns whether an array has one entry fewer than the rows, along one of their axes."""
    lacking = [wanted - length for wanted, length in zip(leading, shape, strict=False)]
    return sorted(lacking) == [0] * (len(leading) - 1) + [1]


def _lacks_a_step(shape: tuple[int, ...], leading: tuple[int, ...], axes: str) -> bool:
    """Returns whether an array has one entry fewer than the rows along the steps."""
    pairs = zip(leading, axes.split(","), strict=True)
    wanted = tuple(length - (axis == "steps") for length, axis in pairs)
    return "steps" in axes and shape[: len(leading)] == wanted


def _check_row(
    name: str, shape: tuple[int, ...], leading: tuple[int, ...], row_shape: tuple[int, ...]
) -> None:
    if shape[: len(leading)] != leading or math.prod(shape[len(leading) :]) != math.prod(row_shape):
        raise _misfit(name, shape, leading + row_shape)


def _misfit(name: str, shape: tuple[int, ...], wanted: tuple[int | str, ...]) -> errors.Error:
    return errors.Error(
        f"{name} has the shape {shape}, but this model and qpos call for "
        f"({', '.join(map(str, wanted))})."
    )


def _step_length(
    model: mujoco.MjModel, arrays: Mapping[str, np.ndarray], dt: float | None
) -> tuple[float, Tags]:
    """Returns the seconds of a step, and a tag if they are neither stated nor shown by `time`."""
    if dt == 0:
        raise errors.Error("dt is 0. It must be the seconds that one step takes.")
    if dt is not None:
        return validation.not_negative("dt", dt), {}
    intervals = np.diff(arrays.get("time", np.zeros(0)), axis=0)
    if (intervals > 0).any():
        return validation.not_negative("dt", float(np.median(intervals[intervals > 0]))), {}
    if estimate := conventions.step_length(model, arrays):
        return estimate, {"dt": "is estimated from qvel (to set it, give --dt)"}
    return model.opt.timestep, {"dt": "is assumed to be the timestep (to set it, give --dt)"}


def in_mujocos_order(
    model: mujoco.MjModel, arrays: dict[str, np.ndarray], quat_order: str | None, dt: float
) -> dict[str, np.ndarray]:
    """Returns the channels with their quaternions as w, x, y, z."""
    if quat_order is not None:
        validation.names_among("order of quaternions", [quat_order], _QUAT_ORDERS)
    elif sign := conventions.sign_of_xyzw(model, arrays, dt):
        raise seems_xyzw(sign)
    return conventions.from_xyzw(model, arrays) if quat_order == "xyzw" else arrays


def seems_xyzw(sign: str) -> errors.Error:
    return errors.Error(
        f"The quaternions in qpos seem to be in x, y, z, w order, since only then {sign}. "
        'MuJoCo has w first. Give --quat-order xyzw (in Python, quat_order="xyzw") to convert '
        "them, or wxyz if they are right as they are."
    )


def _computed_channels(
    model: mujoco.MjModel, arrays: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns `health` and the episodes' channels. It takes a few steps at a time."""
    steps, envs = arrays["qpos"].shape[:2]
    size = max(_BLOCK_BYTES // sum(each[0].nbytes for each in arrays.values()), 1)
    # The first row starts an episode, so its count of steps must come to 0.
    totals = row.EpisodeTotals(np.full(envs, -1), np.zeros(envs))
    resets = autoreset.Detector(model.qpos0, model.opt.timestep)
    clock = autoreset.Clock(*np.zeros((len(autoreset.Clock._fields), envs), np.float32))
    found: dict[str, np.ndarray] = {}
    for start in range(0, steps, size):
        block = {name: each[start : start + size] for name, each in arrays.items()}
        at_each_step, totals = _episode_totals(block, totals)
        with np.errstate(all="ignore"):
            health, clock = resets.health(
                block, row.episode_ends(block, block["time"])["done"], clock
            )
        for name, values in row.complete(block, at_each_step, {}, health).items():
            if values is not block.get(name):
                if name not in found:
                    found[name] = np.empty((steps, envs), values.dtype)
                found[name][start : start + size] = values
    return found


def _inferred_axes(model: mujoco.MjModel, arrays: Mapping[str, np.ndarray]) -> str:
    """Returns the order of the leading axes of `qpos`, by `time` or else by the motion."""
    leading = arrays["qpos"].shape[:-1]
    if len(leading) == 1:
        return "steps"
    if (time := arrays.get("time")) is not None:
        fits = [time.shape == (length,) for length in leading]
        fits = _increases(time.reshape(leading)) if time.ndim > 1 else fits
        if sum(fits) == 1:
            return _AXES[fits.index(True)]
    motion = {n: arrays[n].reshape(*leading, -1) for n in ("qpos", "qvel") if n in arrays}
    axis = conventions.steps_axis(model, motion)
    if axis is None:
        first, second = leading
        raise errors.Error(
            f"The rollout can be {first} steps of {second} envs, or {first} envs of {second} "
            "steps: neither its time nor its motion shows which. Say so with --axes steps,envs or "
            "--axes envs,steps (in Python, axes=)."
        )
    return _AXES[axis]


def _has_seconds(arrays: Mapping[str, np.ndarray], axes: str) -> bool:
    """Returns whether a `time` increases along the steps, and counts no steps or milliseconds."""
    if "time" not in arrays:
        return False
    time = _arranged("time", arrays["time"], arrays["qpos"].shape[:-1], axes)
    return _increases(time)[0] and bool(np.median(np.diff(time, axis=0)) < 1)


def _increases(time: np.ndarray) -> list[bool]:
    """Returns for each axis whether time mostly increases along it."""
    return [
        bool(length > 1 and (np.diff(time, axis=axis) > 0).mean() > 0.6)
        for axis, length in enumerate(time.shape)
    ]


def _settled_axes(model: mujoco.MjModel, arrays: Mapping[str, np.ndarray], axes: str | None) -> str:
    """Returns the stated axes if they suit `qpos`, or without them, those that the arrays show."""
    axes = (axes or _inferred_axes(model, arrays)).replace(" ", "")
    shape = arrays["qpos"].shape
    validation.names_among("order of axes", [axes], _AXES)
    if axes.count(",") + 2 != len(shape):
        raise errors.Error(f"The axes {axes!r} do not suit a qpos of the shape {shape}.")
    return axes


def _numeric(name: str, value: npt.ArrayLike) -> np.ndarray:
    """Returns a value as an array of numbers in the machine's byte order, or raises `Error`."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise errors.Error(f"{name} is not one array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise errors.Error(f"{name} must be numbers, not {array.dtype}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _arranged(name: str, array: np.ndarray, leading: tuple[int, ...], axes: str) -> np.ndarray:
    """Returns an array as `[steps, envs, ...]`."""
    steps_axis = 1 if axes == "envs,steps" else 0
    # A time with one value for each step applies to all envs.
    if name == "time" and array.shape == (leading[steps_axis],) and array.shape != leading:
        array = np.broadcast_to(array if axes == "envs,steps" else array[:, None], leading)
    # Between N poses there are N - 1 actions or rewards. Each belongs to the row that it led to.
    if _lacks_a_step(array.shape, leading, axes):
        array = np.insert(array, 0, 0, axis=steps_axis)
    if array.shape[: len(leading)] != leading:
        raise _misfit(name, array.shape, (*leading, "..."))
    if "," in axes:
        return array if axes == "steps,envs" else array.swapaxes(0, 1)
    missing_axis = 1 if axes == "steps" else 0
    return np.expand_dims(array, missing_axis)


def _episode_totals(
    arrays: Mapping[str, np.ndarray], totals: row.EpisodeTotals[np.ndarray]
) -> tuple[row.EpisodeTotals[np.ndarray], row.EpisodeTotals[np.ndarray]]:
    """Counts on from `totals`. Returns those of every step, and those to count on from next."""
    done = row.episode_ends(arrays, arrays["time"])["done"]
    steps, rewards = np.empty(done.shape, np.int32), np.empty(done.shape)
    for step in range(len(done)):
        totals = totals.after_step(arrays["reward"][step] if "reward" in arrays else None)
        steps[step], rewards[step] = totals
        totals = totals.restarted(done[step])
    return row.EpisodeTotals(steps, rewards), totals


def _take_choice(tags: dict[str, Json], name: str, choices: Sequence[str]) -> str | None:
    """Removes and returns a tag if it is one of the choices. Otherwise it means something else."""
    choice = str(tags.get(name)).replace(" ", "").lower()
    if choice not in choices:
        return None
    del tags[name]
    return choice


def _select(
    path: pathlib.Path, model: mujoco.MjModel, entries: Mapping[str, _ArrayHeader]
) -> tuple[list[str], list[str]]:
    """Returns the names of the channels, and of the small values that describe the whole rollout.

    It raises `Error` if the rollout does not fit the model or the memory.
    """
    packed = _packed_name(entries)
    entries = {n: each for n, each in entries.items() if not (packed and n in _PACKED_PARTS)}
    for name, entry in entries.items():
        if entry.dtype.hasobject and name in (*state.PARTS, packed):
            raise errors.Error(f"{name} in {path} {_NEEDS_PICKLE}. Save a plain array of numbers.")
    shapes = {name: entry.shape for name, entry in entries.items()}
    if packed:
        size = mujoco.mj_stateSize(model, _FULL_PHYSICS)
        if len(shapes[packed]) not in (2, 3) or shapes[packed][-1] != size:
            raise errors.Error(
                f"The states have the shape {shapes[packed]}, but `mujoco.rollout` gives "
                f"(envs, steps, {size}) for this model."
            )
        shapes["qpos"] = (*shapes[packed][:-1], model.nq)
    _check_state(model, shapes)
    leading = shapes["qpos"][:-1]

    per_row, others = [], []
    for name, entry in entries.items():
        is_short = entry.size > 1 and _is_one_short(entry.shape, leading)
        is_short &= name not in channels.RESERVED_IN_ROLLOUT
        has_rows = entry.shape[: len(leading)] == leading or is_short
        # With a value for each row, any of these but `dt` is a channel.
        is_timing = name in (*_DT_NAMES, *_RATE_NAMES) and entry.size <= 1
        if entry.dtype.hasobject:
            warnings.warn(f"{name!r} is left out: it {_NEEDS_PICKLE}.", stacklevel=4)
        elif is_timing or (name == "dt" and entry.size <= 2 * math.prod(leading)):
            others.append(name)
        elif name in (*state.PARTS, packed) or (has_rows and entry.dtype.kind in "biuf"):
            per_row.append(name)
        elif name in _STRICT_NAMES and entry.size > 1:
            raise errors.Error(
                f"{name} in {path} must be a number for each row, of the shape {leading}. It is "
                f"{entry.dtype} of the shape {entry.shape}."
            )
        elif entry.can_be_tag and (entry.size <= 1 or name.lower() not in _EPISODE_NAMES):
            others.append(name)
        else:
            warnings.warn(f"{name!r} is left out: it {_NOT_ROWS}.", stacklevel=4)
    total = sum(entries[name].nbytes for name in per_row + others)
    validation.check_room(f"The arrays of {path}", total, "Give a part of the rollout.")
    if (row_bytes := total // math.prod(leading)) > channels.MAX_ROW_BYTES:
        raise errors.Error(
            f"One env's row in {path} would take {size_text(row_bytes)}, and the limit is "
            f"{size_text(channels.MAX_ROW_BYTES)}. Save it without its largest arrays."
        )
    return per_row, others


def _packed_name(entries: Mapping[str, object]) -> str | None:
    return next((name for name in _PACKED_NAMES if name in entries and "qpos" not in entries), None)


def _as_tag(array: np.ndarray) -> Json:
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="backslashreplace")
    return array.tolist()


def stored_dt(timing: Mapping[str, np.ndarray]) -> float | None:
    """Returns the seconds of a step by the first valid one of a file's entries for them."""
    for name, array in timing.items():
        if array.size and array.dtype.kind in "biuf" and 0 < (value := array.flat[0]) < np.inf:
            return 1 / float(value) if name in _RATE_NAMES else float(value)
    if timing:
        name = next(iter(timing))
        raise errors.Error(f"The file's {name} must be a number above 0. Give --dt instead.")
    return None


@contextlib.contextmanager
def reporting_errors(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except (errors.Error, Warning):
        raise
    except Exception as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise errors.Error(f"{path} {_NEEDS_PICKLE}. Save plain arrays of numbers.") from error
        raise errors.Error(f"{path} is not a NumPy file: {errors.describe(error)}") from error


def _entry(archive: zipfile.ZipFile, name: str) -> _ArrayHeader:
    with archive.open(name) as member:
        start = io.BytesIO(member.read(_MAX_HEADER_BYTES))
    if np.lib.format.read_magic(start) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(start)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(start)
    return _ArrayHeader(shape, dtype)


def _unpacked(model: mujoco.MjModel, packed: np.ndarray) -> dict[str, np.ndarray]:
    """Splits the states that `mujoco.rollout` returns."""
    parts, start = {}, 0
    defaults = state.defaults(model)
    for name in _PACKED_PARTS:
        like = defaults[name]
        parts[name] = packed[..., start : start + like.size].reshape(packed.shape[:-1] + like.shape)
        start += like.size
    return parts

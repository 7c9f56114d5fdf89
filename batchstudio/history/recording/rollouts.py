"""Reads a user's own rollout arrays, and completes them to the channels of a history."""

import math
import pathlib
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np
import numpy.typing as npt

from batchstudio import checks, errors
from batchstudio.history.schema import channels, row, state

AXES = ("steps,envs", "envs,steps", "steps", "envs")
SUFFIXES = (".npz", ".npy")
_FULL_PHYSICS = int(mujoco.mjtState.mjSTATE_FULLPHYSICS)
# The names under which a file may have the states that `mujoco.rollout` returns.
_PACKED_NAMES = ("state", "states", "arr_0")
# The names under which a file may have its step's seconds, and its steps in a second.
_DT_NAMES, _RATE_NAMES = ("dt", "ctrl_dt", "control_dt", "step_dt"), ("fps", "hz")
_BLOCK_BYTES = 1 << 20


def completed(
    model: mujoco.MjModel, given: Mapping[str, Any], dt: float | None, axes: str | None, copy: bool
) -> tuple[dict[str, np.ndarray], float]:
    """Fills in the channels that every history needs. `copy` is for arrays that the user keeps.

    Returns:
        Each channel as `[steps, envs, ...]`, and `dt`.
    """
    flat: dict[str, Any] = {}
    for name, value in given.items():
        channels.add(flat, name, value)
    arrays = {name: _numeric(name, value) for name, value in flat.items() if value is not None}
    if copy:
        size = sum(each.nbytes for each in arrays.values())
        checks.check_room("The rollout", size, "Give a part of it.")
        arrays = {name: each.copy() for name, each in arrays.items()}
    channels.check_free(arrays, channels.RESERVED_IN_ROLLOUT)
    defaults = state.defaults(model)
    qpos = arrays.get("qpos")
    if qpos is None:
        raise errors.Error(f"A rollout needs qpos. This one has: {', '.join(arrays) or 'nothing'}.")
    if qpos.ndim not in (2, 3) or qpos.shape[-1] != model.nq or not qpos.size:
        raise errors.Error(
            f"qpos has the shape {qpos.shape}, but this model needs (steps, envs, {model.nq}) or "
            f"(steps, {model.nq})."
        )
    leading = qpos.shape[:-1]
    axes = checked_axes(axes or _axes_shown_by_time(arrays) or _default_axes(leading), qpos.shape)
    arrays |= channels.under_our_names(arrays, leading)
    shapes = {name: value.shape for name, value in defaults.items()} | dict.fromkeys(
        channels.SCALARS, ()
    )
    arrays = {
        name: _arranged(name, a, leading, shapes.get(name), axes) for name, a in arrays.items()
    }

    shape = arrays["qpos"].shape[:2]
    if dt is None:
        intervals = np.diff(arrays.get("time", np.zeros(0)), axis=0)
        dt = (
            float(np.median(intervals[intervals > 0]))
            if (intervals > 0).any()
            else model.opt.timestep
        )
    dt = checks.not_negative("dt", dt)
    if dt == 0:
        raise errors.Error("dt is 0. It must be the seconds that one step takes.")
    arrays.setdefault("time", np.broadcast_to(dt * np.arange(shape[0])[:, None], shape))
    at_rest = {
        part: np.broadcast_to(value, shape + value.shape)
        for part, value in defaults.items()
        if part not in arrays
    }
    return arrays | at_rest | _computed_channels(arrays), float(dt)


def _computed_channels(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns `health` and the episodes' channels. It takes a few steps at a time."""
    steps, envs = arrays["qpos"].shape[:2]
    size = max(_BLOCK_BYTES // sum(each[0].nbytes for each in arrays.values()), 1)
    # The first row starts an episode, so its count of steps must come to 0.
    totals = row.EpisodeTotals(np.full(envs, -1), np.zeros(envs))
    found: dict[str, np.ndarray] = {}
    for start in range(0, steps, size):
        block = {name: each[start : start + size] for name, each in arrays.items()}
        at_each_step, totals = _episode_totals(block, totals)
        for name, values in row.complete(block, at_each_step, {}).items():
            if values is not block.get(name):
                if name not in found:
                    found[name] = np.empty((steps, envs), values.dtype)
                found[name][start : start + size] = values
    return found


def _default_axes(leading: tuple[int, ...]) -> str:
    if len(leading) == 1:
        return "steps"
    warnings.warn(
        f"No time shows the axes of qpos, so it is taken as steps by envs: {leading[0]} by "
        f"{leading[1]}. If it is the other way round, give --axes envs,steps (in Python, axes=).",
        stacklevel=5,
    )
    return "steps,envs"


def _axes_shown_by_time(arrays: Mapping[str, np.ndarray]) -> str | None:
    """Returns the order of the first two axes of `qpos`, if `time` settles it."""
    leading, time = arrays["qpos"].shape[:-1], arrays.get("time")
    if len(leading) != 2 or time is None:
        return None
    fits = [time.shape == (length,) for length in leading]
    fits = _increases(time) if time.shape == leading else fits
    return AXES[fits.index(True)] if sum(fits) == 1 else None


def _increases(time: np.ndarray) -> list[bool]:
    """Returns for each axis whether time mostly increases along it."""
    return [
        bool(length > 1 and (np.diff(time, axis=axis) > 0).mean() > 0.6)
        for axis, length in enumerate(time.shape)
    ]


def checked_axes(axes: str, shape: tuple[int, ...]) -> str:
    """Checks that `axes` is one of `AXES` and suits a `qpos` of that shape, and returns it."""
    axes = axes.replace(" ", "")
    checks.names_among("order of axes", [axes], AXES)
    if axes.count(",") + 2 != len(shape):
        raise errors.Error(f"The axes {axes!r} do not suit a qpos of the shape {shape}.")
    return axes


def axes_by_time(time: np.ndarray, option: str) -> str:
    """Infers the order of the axes. The steps are the axis along which time mostly increases.

    Args:
        time: The time of each row.
        option: How the user can give the axes, with `{}` for the value, for the error message.
    """
    if time.ndim not in (1, 2):
        raise errors.Error(f"The states have the axes {time.shape}. Give steps, envs, or both.")
    increases = _increases(time)
    choices = ("steps,envs", "envs,steps") if time.ndim == 2 else ("steps", "envs")
    if sum(increases) == 1 or time.size == 1:
        return choices[int(np.argmax(increases))]
    raise errors.Error(
        f"The time does not show which of the axes {time.shape} is the steps. Say so with "
        f"{' or '.join(option.format(each) for each in choices)}."
    )


def from_file(
    path: pathlib.Path, model: mujoco.MjModel, dt: float | None, axes: str | None
) -> tuple[dict[str, np.ndarray], float | None, str | None]:
    """Returns the arrays of an `.npz` or `.npy` by their channels' names, its `dt` and its axes."""
    arrays = _loaded(path)
    # With a value for each row, any of these but `dt` is a channel.
    names = [n for n in (*_DT_NAMES, *_RATE_NAMES) if n in arrays]
    timing = {n: arrays.pop(n) for n in names if n == "dt" or arrays[n].size <= 1}
    dt = _stored_dt(timing) if dt is None else dt
    packed = next((name for name in _PACKED_NAMES if name in arrays and "qpos" not in arrays), None)
    if packed:
        arrays |= _unpacked(model, _numeric(packed, arrays.pop(packed)))
        if axes is None and arrays["time"].ndim == 2:
            axes = axes_by_time(arrays["time"], "--axes {}")
    if "qpos" not in arrays:
        return arrays, dt, axes
    leading = arrays["qpos"].shape[:-1]
    for name, array in list(arrays.items()):
        fits = array.shape[: len(leading)] == leading and array.dtype.kind in "biuf"
        if not fits and name not in (*state.PARTS, *channels.SCALARS):
            warnings.warn(f"{name!r} is left out: it is not numbers for each row.", stacklevel=2)
            del arrays[name]
    return arrays, dt, axes


def _stored_dt(timing: Mapping[str, np.ndarray]) -> float | None:
    """Returns the seconds of a step by the first of a file's entries for them, if it has one."""
    for name, array in timing.items():
        values = _numeric(name, array).ravel()
        if not len(values) or not 0 < values[0] < np.inf:
            raise errors.Error(f"The file's {name} must be a number above 0. Give --dt instead.")
        return 1 / float(values[0]) if name in _RATE_NAMES else float(values[0])
    return None


def _loaded(path: pathlib.Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise errors.Error(f"The rollout {path} does not exist. Check the path.")
    try:
        if path.suffix.lower() == ".npy":
            mapped = np.load(path, mmap_mode="r")
            checks.check_room(f"The array of {path}", mapped.nbytes, "Give a part of it.")
            return {"state": np.array(mapped)}
        with zipfile.ZipFile(path) as archive, np.load(path) as loaded:
            headers = {n.removesuffix(".npy"): _header(archive, n) for n in archive.namelist()}
            claimed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values())
            checks.check_room(f"The arrays of {path}", claimed, "It may be damaged.")
            pickled = [name for name, (_, dtype) in headers.items() if dtype.hasobject]
            for name in pickled:
                why = "holds Python objects, which need pickle, and that could run code"
                if name in (*state.PARTS, *_PACKED_NAMES):
                    raise errors.Error(f"{name} in {path} {why}. Save a plain array of numbers.")
                warnings.warn(f"{name!r} is left out: it {why}.", stacklevel=2)
            return {name: np.asarray(loaded[name]) for name in headers if name not in pickled}
    except errors.Error:
        raise
    except Exception as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise errors.Error(
                f"{path} holds Python objects, which need pickle, and that could run code. "
                "Save plain arrays of numbers."
            ) from error
        raise errors.Error(f"{path} is not a NumPy file: {errors.describe(error)}") from error


def _header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and the type that an array declares, without reading the array."""
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(member)
    return shape, dtype


def _unpacked(model: mujoco.MjModel, packed: np.ndarray) -> dict[str, np.ndarray]:
    """Splits the states that `mujoco.rollout` returns."""
    size = mujoco.mj_stateSize(model, _FULL_PHYSICS)
    if packed.ndim not in (2, 3) or packed.shape[-1] != size:
        raise errors.Error(
            f"The states have the shape {packed.shape}, but `mujoco.rollout` gives "
            f"(envs, steps, {size}) for this model."
        )
    parts, start = {}, 0
    defaults = state.defaults(model)
    for bit, name in enumerate(state.OWN_PARTS):
        like = defaults[name]
        if _FULL_PHYSICS & (1 << bit):
            part = packed[..., start : start + like.size]
            parts[name] = part.reshape(packed.shape[:-1] + like.shape)
            start += like.size
    return parts


def _numeric(name: str, value: npt.ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise errors.Error(f"{name} is not one array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise errors.Error(f"{name} must be numbers, not {array.dtype}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _arranged(
    name: str,
    array: np.ndarray,
    leading: tuple[int, ...],
    row_shape: tuple[int, ...] | None,
    axes: str,
) -> np.ndarray:
    """Returns an array as `[steps, envs, ...]`. `row_shape` is its shape in a row, if known."""
    steps_axis = 1 if axes == "envs,steps" else 0
    # A time with one value for each step applies to all envs.
    if name == "time" and array.shape == (leading[steps_axis],) and array.shape != leading:
        array = np.broadcast_to(array if axes == "envs,steps" else array[:, None], leading)
    trailing = array.shape[len(leading) :]
    if array.shape[: len(leading)] != leading or (
        row_shape is not None and np.prod(trailing) != np.prod(row_shape)
    ):
        wanted = (*leading, "...") if row_shape is None else leading + row_shape
        raise errors.Error(
            f"{name} has the shape {array.shape}, but this model and qpos call for "
            f"({', '.join(map(str, wanted))})."
        )
    array = array.reshape(leading + (trailing if row_shape is None else row_shape))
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

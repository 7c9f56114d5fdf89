"""Turns other people's arrays into rows."""

import pathlib
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from batchstudio import checks, errors
from batchstudio.history.schema import channels, state
from batchstudio.history.schema.layout import Layout

AXES = ("steps,envs", "envs,steps", "steps", "envs")
SUFFIXES = (".npz", ".npy")
_PHYSICS = int(mujoco.mjtState.mjSTATE_FULLPHYSICS)
_PACKED = ("state", "states", "arr_0")
_SCALARS = ("reward", "episode_reward", "done", "truncated", "episode_step")


def rows(
    model: Any, given: Mapping[str, Any], dt: float | None, axes: str | None
) -> tuple[Layout, np.ndarray, float]:
    """Returns `[steps, envs]` rows with all that a history has, their layout and their `dt`."""
    flat: dict[str, Any] = {}
    for name, value in given.items():
        channels.add(flat, name, value)
    arrays = {name: _numeric(name, value) for name, value in flat.items() if value is not None}
    if "health" in arrays:
        raise channels.taken("health")
    rest, qpos = state.at_rest(model), arrays.get("qpos")
    if qpos is None:
        raise errors.Error(f"A rollout needs qpos. This one has: {', '.join(arrays) or 'nothing'}.")
    if qpos.ndim not in (2, 3) or qpos.shape[-1] != model.nq or not qpos.size:
        raise errors.Error(
            f"qpos has the shape {qpos.shape}, but this model needs (steps, envs, {model.nq}) or "
            f"(steps, {model.nq})."
        )
    leading = qpos.shape[:-1]
    axes = checked_axes(axes or AXES[2 * (len(leading) == 1)], qpos.shape)
    own = {name: value.shape for name, value in rest.items()} | dict.fromkeys(_SCALARS, ())
    arrays = {name: _arranged(name, a, leading, own.get(name), axes) for name, a in arrays.items()}

    shape = arrays["qpos"].shape[:2]
    if dt is None:
        ticks = np.diff(arrays.get("time", np.zeros(shape)), axis=0)
        dt = float(np.median(ticks[ticks > 0])) if (ticks > 0).any() else model.opt.timestep
    if not (dt := checks.not_negative("dt", dt)):
        raise errors.Error("dt is 0. It must be the seconds that one step takes.")
    rest["time"] = dt * np.arange(shape[0])[:, None]
    for name, value in rest.items():
        arrays.setdefault(name, np.broadcast_to(value, shape + own[name]))
    arrays |= _episodes(arrays, shape)
    arrays["health"] = np.zeros(shape, np.uint8)

    layout = Layout({name: array[0, 0, ...] for name, array in arrays.items()})
    checks.check_room("The rollout", shape[0] * shape[1] * layout.row_bytes, "Give a part of it.")
    packed = np.empty(shape, layout.record)
    for name, array in arrays.items():
        packed[name] = array
    packed["health"] = state.divergence(packed, leading=2)  # pyright: ignore[reportArgumentType]
    return layout, packed, float(dt)


def checked_axes(axes: str, shape: tuple[int, ...]) -> str:
    axes = axes.replace(" ", "")
    checks.names_among("order of axes", [axes], AXES)
    if axes.count(",") + 2 != len(shape):
        raise errors.Error(f"The axes {axes!r} do not suit a qpos of the shape {shape}.")
    return axes


def axes_by_time(time: np.ndarray, option: str) -> str:
    """Returns the order of the axes: the steps are the one along which time mostly goes on."""
    if time.ndim not in (1, 2):
        raise errors.Error(f"The states have the axes {time.shape}. Give steps, envs, or both.")
    goes_on = [n > 1 and (np.diff(time, axis=a) > 0).mean() > 0.6 for a, n in enumerate(time.shape)]
    offered = AXES[:2] if time.ndim == 2 else AXES[2:]
    if sum(goes_on) == 1 or time.size == 1:
        return offered[int(np.argmax(goes_on))]
    raise errors.Error(
        f"The time does not show which of the axes {time.shape} is the steps. Say so with "
        f"{' or '.join(option.format(each) for each in offered)}."
    )


def from_file(
    path: pathlib.Path, model: Any, axes: str | None
) -> tuple[dict[str, Any], str | None]:
    """Returns the arrays of an `.npz` or `.npy` by their channels' names, and their axes."""
    arrays = _loaded(path)
    packed = next((name for name in _PACKED if name in arrays and "qpos" not in arrays), None)
    if packed:
        arrays |= _unpacked(model, _numeric(packed, arrays.pop(packed)))
    if "qpos" not in arrays:
        return arrays, axes
    leading = arrays["qpos"].shape[:-1]
    timed = "time" in arrays and arrays["time"].shape == leading and len(leading) == 2
    if axes is None and timed:
        axes = axes_by_time(arrays["time"], "--axes {}")
    elif axes is None and len(leading) == 2 and 1 < leading[0] <= leading[1]:
        warnings.warn(
            f"No time shows the axes of qpos, so it is taken as {leading[0]} steps of {leading[1]} "
            "envs. If it is the other way round, give --axes envs,steps.",
            stacklevel=2,
        )
    for name, array in list(arrays.items()):
        fits = array.shape[: len(leading)] == leading and array.dtype.kind in "biuf"
        if not fits and name not in (*state.PARTS, *_SCALARS, "dt"):
            warnings.warn(f"{name!r} is left out: it is not numbers for each row.", stacklevel=2)
            del arrays[name]
    return arrays, axes


def _loaded(path: pathlib.Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise errors.Error(f"The rollout {path} does not exist. Check the path.")
    try:
        if path.suffix.lower() == ".npy":
            return {"state": np.load(path, mmap_mode="r")}
        with zipfile.ZipFile(path) as archive, np.load(path) as loaded:
            claimed = sum(_claimed_bytes(archive, name) for name in archive.namelist())
            checks.check_room(f"The arrays of {path}", claimed, "It may be damaged.")
            return {name: np.asarray(value) for name, value in loaded.items()}
    except errors.Error:
        raise
    except Exception as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise errors.Error(
                f"{path} holds Python objects, which need pickle, and that could run code. "
                "Save plain arrays of numbers."
            ) from error
        raise errors.Error(f"{path} is not a NumPy file: {errors.describe(error)}") from error


def _claimed_bytes(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as member:
        first = np.lib.format.read_magic(member) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(member)
    return int(np.prod(shape, dtype=object)) * dtype.itemsize


def _unpacked(model: Any, packed: np.ndarray) -> dict[str, np.ndarray]:
    """Splits the states that `mujoco.rollout` returns."""
    size = mujoco.mj_stateSize(model, _PHYSICS)
    if packed.ndim not in (2, 3) or packed.shape[-1] != size:
        raise errors.Error(
            f"The states have the shape {packed.shape}, but `mujoco.rollout` gives "
            f"(envs, steps, {size}) for this model."
        )
    parts, start = {}, 0
    for bit, (name, like) in enumerate(state.at_rest(model).items()):
        if _PHYSICS >> bit & 1:
            part = packed[..., start : start + like.size]
            parts[name], start = part.reshape(packed.shape[:-1] + like.shape), start + like.size
    return parts


def _numeric(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise errors.Error(f"{name} is not one array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise errors.Error(f"{name} must be numbers, not {array.dtype}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _arranged(name: str, array: np.ndarray, leading: Any, own: Any, axes: str) -> np.ndarray:
    """Returns an array as `[steps, envs, ...]`. `own` is its shape in a row, if known."""
    if name == "time" and array.shape == (leading[axes == "envs,steps"],) != leading:
        array = np.broadcast_to(array if axes == "envs,steps" else array[:, None], leading)
    rest = array.shape[len(leading) :]
    if array.shape[: len(leading)] != leading or (
        own is not None and np.prod(rest) != np.prod(own)
    ):
        wanted = (*leading, "...") if own is None else leading + own
        raise errors.Error(
            f"{name} has the shape {array.shape}, but this model and qpos call for "
            f"({', '.join(map(str, wanted))})."
        )
    array = array.reshape(leading + (rest if own is None else own))
    if "," in axes:
        return array if axes == "steps,envs" else array.swapaxes(0, 1)
    return np.expand_dims(array, int(axes == "steps"))


def _episodes(arrays: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Returns the channels that count episodes. The first row starts one."""
    no = np.zeros(shape, bool)
    truncated = arrays.get("truncated", no).astype(bool)
    done = arrays.get("done", no).astype(bool) | truncated
    index = np.arange(shape[0])[:, None]
    ended = np.maximum.accumulate(np.where(done, index, -1))
    previous = np.vstack([np.full((1, shape[1]), -1), ended[:-1]])
    counted = arrays.get("episode_step", index - np.maximum(previous, 0)).astype(np.int32)
    made = {"done": done, "truncated": truncated, "episode_step": counted}
    if "reward" in arrays and "episode_reward" not in arrays:
        made["episode_reward"] = totals = arrays["reward"].astype(float)
        for step in range(1, shape[0]):
            totals[step] += np.where(done[step - 1], 0.0, totals[step - 1])
    return made

"""Reads a rollout's `.npz` or `.npy` file. It unpacks only the entries that are used."""

import contextlib
import io
import math
import pathlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import checks, errors
from batchstudio.byte_sizes import size_text
from batchstudio.history.origin import Tags
from batchstudio.history.recording import rollouts
from batchstudio.history.schema import channels, state
from batchstudio.history.schema.json_text import Json

_FULL_PHYSICS = int(mujoco.mjtState.mjSTATE_FULLPHYSICS)
# The names under which a file may have the states that `mujoco.rollout` returns.
_PACKED_NAMES = ("state", "states", "arr_0")
# The names under which a file may have its step's seconds, and its steps in a second. The first
# counts. Beside a control step's length, `dt` is that of a physics step.
_DT_NAMES, _RATE_NAMES = ("ctrl_dt", "control_dt", "step_dt", "dt"), ("fps", "hz")
# Without these, the episodes would be wrong.
_EPISODE_NAMES = {
    other for name in channels.SCALARS for other in channels.OTHER_NAMES.get(name, [name])
}
_MAX_HEADER_BYTES = 16 << 10
_MAX_TAG_VALUES, _MAX_TAG_BYTES = 64, 16 << 10
_NEEDS_PICKLE = "holds Python objects, which need pickle, and that could run code"


class _Entry(NamedTuple):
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


def is_rollout(path: pathlib.Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and not path.is_dir()


def read(
    path: pathlib.Path, model: mujoco.MjModel, stated: rollouts.Stated
) -> tuple[dict[str, np.ndarray], rollouts.Stated, Tags]:
    """Returns a file's channels, what the user or else the file states, and its other values."""
    checks.check_file("The rollout", path)
    with _reporting_errors(path):
        if path.suffix.lower() == ".npy":
            mapped = np.load(path, mmap_mode="r")
            _select(path, model, {"state": _Entry(mapped.shape, mapped.dtype)})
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
    timing = {name: others.pop(name) for name in (*_DT_NAMES, *_RATE_NAMES) if name in others}
    tags = {name: _as_tag(each) for name, each in others.items()}
    axes, quat_order = (
        str(tags.pop(name)) if isinstance(tags.get(name), str) else None
        for name in ("axes", "quat_order")
    )
    stated = rollouts.Stated(
        _stored_dt(timing) if stated.dt is None else stated.dt,
        stated.axes or axes,
        stated.quat_order or quat_order,
    )
    if packed := _packed_name(arrays):
        arrays |= _unpacked(model, rollouts.numeric(packed, arrays.pop(packed)))
        if stated.axes is None and arrays["time"].ndim == 2:
            stated = stated._replace(axes=rollouts.axes_by_time(arrays["time"], "--axes {}"))
    return arrays, stated, tags


def _select(
    path: pathlib.Path, model: mujoco.MjModel, entries: Mapping[str, _Entry]
) -> tuple[list[str], list[str]]:
    """Returns the names of the channels, and of the small values that describe the whole rollout.

    It raises `Error` if the rollout does not fit the model or the memory.
    """
    packed = _packed_name(entries)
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
    rollouts.check_state(model, shapes)
    leading = shapes["qpos"][:-1]

    per_row, others = [], []
    for name, entry in entries.items():
        is_short = entry.size > 1 and rollouts.is_one_short(entry.shape, leading)
        has_rows = entry.shape[: len(leading)] == leading or is_short
        # With a value for each row, any of these but `dt` is a channel.
        is_timing = name in (*_DT_NAMES, *_RATE_NAMES) and entry.size <= 1
        if is_timing or (name == "dt" and entry.size <= math.prod(leading)):
            others.append(name)
        elif name in (*state.PARTS, packed) or (has_rows and entry.dtype.kind in "biuf"):
            per_row.append(name)
        elif name == "dt" or (name.lower() in _EPISODE_NAMES and entry.size > 1):
            raise errors.Error(
                f"{name} in {path} must be a number for each row, of the shape {leading}. It is "
                f"{entry.dtype} of the shape {entry.shape}."
            )
        elif entry.can_be_tag:
            others.append(name)
        else:
            why = _NEEDS_PICKLE if entry.dtype.hasobject else "is not numbers for each row"
            warnings.warn(f"{name!r} is left out: it {why}.", stacklevel=4)
    total = sum(entries[name].nbytes for name in per_row + others)
    checks.check_room(f"The arrays of {path}", total, "Give a part of the rollout.")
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


def _stored_dt(timing: Mapping[str, np.ndarray]) -> float | None:
    """Returns the seconds of a step by the first of a file's entries for them, if it has one."""
    for name, array in timing.items():
        values = rollouts.numeric(name, array).ravel()
        if not len(values) or not 0 < values[0] < np.inf:
            raise errors.Error(f"The file's {name} must be a number above 0. Give --dt instead.")
        return 1 / float(values[0]) if name in _RATE_NAMES else float(values[0])
    return None


@contextlib.contextmanager
def _reporting_errors(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except (errors.Error, Warning):
        raise
    except Exception as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise errors.Error(f"{path} {_NEEDS_PICKLE}. Save plain arrays of numbers.") from error
        raise errors.Error(f"{path} is not a NumPy file: {errors.describe(error)}") from error


def _entry(archive: zipfile.ZipFile, name: str) -> _Entry:
    with archive.open(name) as member:
        start = io.BytesIO(member.read(_MAX_HEADER_BYTES))
    if np.lib.format.read_magic(start) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(start)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(start)
    return _Entry(shape, dtype)


def _unpacked(model: mujoco.MjModel, packed: np.ndarray) -> dict[str, np.ndarray]:
    """Splits the states that `mujoco.rollout` returns."""
    parts, start = {}, 0
    defaults = state.defaults(model)
    for bit, name in enumerate(state.OWN_PARTS):
        like = defaults[name]
        if _FULL_PHYSICS & (1 << bit):
            part = packed[..., start : start + like.size]
            parts[name] = part.reshape(packed.shape[:-1] + like.shape)
            start += like.size
    return parts

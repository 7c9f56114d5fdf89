"""Reads a rollout's `.npz` or `.npy` file. It unpacks only the entries that are used."""

import contextlib
import io
import math
import pathlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.base.machine import size_text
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
    validation.check_file("The rollout", path)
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
    arrays = {name: rollouts.numeric(name, each) for name, each in arrays.items()}
    if packed := _packed_name(arrays):
        arrays |= _unpacked(model, arrays.pop(packed))
    leading = arrays["qpos"].shape[:-1]
    timing = {
        name: others.pop(name)
        for name in (*_DT_NAMES, *_RATE_NAMES)
        if name in others and (name == "dt" or others[name].size <= 1)
    }
    tags = {name: _as_tag(each) for name, each in others.items()}
    suitable = [each for each in rollouts.AXES if each.count(",") + 1 == len(leading)]
    axes, quat_order = (
        _take_choice(tags, name, choices)
        for name, choices in (("axes", suitable), ("quat_order", rollouts.QUAT_ORDERS))
    )
    axes = stated.axes or axes
    if not axes and packed and len(leading) == 2:
        axes = rollouts.axes_by_time(arrays["time"], "--axes {}")
    axes = rollouts.settled_axes(model, arrays, axes)
    for name, each in list(arrays.items()):
        fits = each.shape[: len(leading)] == leading
        if not (fits or name in _STRICT_NAMES or rollouts.lacks_a_step(each.shape, leading, axes)):
            warnings.warn(f"{name!r} is left out: it {_NOT_ROWS}.", stacklevel=3)
            del arrays[name]
    dt = stated.dt
    # A file's `dt` may be that of the physics, and its `fps` that of a video.
    if dt is None and not rollouts.has_seconds(arrays, axes):
        dt = _stored_dt(timing)
    return arrays, rollouts.Stated(dt, axes, stated.quat_order or quat_order), tags


def _take_choice(tags: dict[str, Json], name: str, choices: Sequence[str]) -> str | None:
    """Removes and returns a tag if it is one of the choices. Otherwise it means something else."""
    choice = str(tags.get(name)).replace(" ", "").lower()
    if choice not in choices:
        return None
    del tags[name]
    return choice


def _select(
    path: pathlib.Path, model: mujoco.MjModel, entries: Mapping[str, _Entry]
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
    rollouts.check_state(model, shapes)
    leading = shapes["qpos"][:-1]

    per_row, others = [], []
    for name, entry in entries.items():
        is_short = entry.size > 1 and rollouts.is_one_short(entry.shape, leading)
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


def _stored_dt(timing: Mapping[str, np.ndarray]) -> float | None:
    """Returns the seconds of a step by the first valid one of a file's entries for them."""
    for name, array in timing.items():
        if array.size and array.dtype.kind in "biuf" and 0 < (value := array.flat[0]) < np.inf:
            return 1 / float(value) if name in _RATE_NAMES else float(value)
    if timing:
        name = next(iter(timing))
        raise errors.Error(f"The file's {name} must be a number above 0. Give --dt instead.")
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
    for name in _PACKED_PARTS:
        like = defaults[name]
        parts[name] = packed[..., start : start + like.size].reshape(packed.shape[:-1] + like.shape)
        start += like.size
    return parts

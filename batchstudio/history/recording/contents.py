"""What a recording's folder holds. Every claim in it is checked before it is believed."""

import contextlib
import functools
import math
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from batchstudio import byte_sizes, checks, errors
from batchstudio.history.model import model_files
from batchstudio.history.recording import format as form
from batchstudio.history.schema import channels

_TYPES = {
    "num_envs": int,
    "first_step": int,
    "num_steps": int,
    "health": int,
    "dt": int | float,
    "backend": str,
    "task": str,
    "complete": bool,
    "env_ids": list,
    "arrays": dict,
    "recipe": dict,
}
_MAX_ROW_BYTES = 1 << 26


class Contents:
    """Opens the channels' arrays, and reads none of their rows.

    Attributes:
        header: The `batchstudio` attribute.
        channels: Each channel's array.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder, self._absolute = folder, folder.absolute()
        self.header = self.read_header()
        self.channels = self._table("channels")
        if missing := [name for name in channels.ALWAYS if name not in self.channels]:
            raise self._damaged(f"it has no channel {missing[0]}")
        self._check_length()

    def read_header(self) -> dict[str, Any]:
        header = form.read_header(self._absolute)
        if type(header.get("format")) is int and header["format"] > form.VERSION:
            raise errors.Error(
                f"{self.folder} has format {header['format']}, and this batchstudio reads up to "
                f"format {form.VERSION}. Upgrade it: pip install --upgrade batchstudio"
            )
        for name, kind in (_TYPES | {"format": int}).items():
            if not isinstance(header.get(name), kind):
                raise self._damaged(f"its {name} is missing, or is not what it should be")
        ids, steps = header["env_ids"], (header["first_step"], header["num_steps"] - 1)
        for name, sound in {
            "env_ids": all(type(each) is int and 0 <= each < 2**31 for each in ids)
            and ids == sorted(set(ids)),
            "num_envs": header["num_envs"] == len(ids) > 0,
            "first_step or num_steps": all(0 <= each < 2**48 for each in steps),
            "dt": 0 < header["dt"] < math.inf,
        }.items():
            if not sound:
                raise self._damaged(f"its {name} cannot be right")
        return header

    @functools.cached_property
    def resume(self) -> dict[str, Any] | None:
        """What the task needs to run on. The rest stays readable without it."""
        with contextlib.suppress(errors.Error):
            return self._table("resume") if "resume" in self.header["arrays"] else None

    def model(self) -> Any:
        """Loads the MJB, or else compiles the source, as another version of MuJoCo has to."""
        try:
            model = model_files.from_mjb(self._whole("model", "mjb").tobytes())
        except (errors.Error, ValueError, mujoco.FatalError):
            model = self._from_source()
        if "mjz" in self._paths("model"):
            model_files.remember(model, lambda _: self._whole("model", "mjz").tobytes())
        return model

    def fields(self) -> dict[str, np.ndarray]:
        fields = {name: self._whole("model/fields", name) for name in self._paths("model/fields")}
        if any(values.shape[:1] != (self.header["num_envs"],) for values in fields.values()):
            raise self._damaged("its model's fields are not one for each env")
        return fields

    def written_at(self) -> float:
        return (self._absolute / "zarr.json").stat().st_mtime

    def lost(self) -> tuple[str, range] | None:
        """Returns the first channel that lacks a chunk's file, and the rows of that chunk."""
        for name, path in self._paths("channels").items():
            array = self.channels[name]
            chunk, shape = (
                array.chunk_layout.read_chunk.shape,
                (self.header["num_steps"], *array.shape[1:]),
            )
            for index in np.ndindex(
                *(-(-size // each) for size, each in zip(shape, chunk, strict=True))
            ):
                if not path.joinpath("c", *map(str, index)).is_file():
                    return name, range(shape[0])[index[0] * chunk[0] :][: chunk[0]]
        return None

    def bytes_on_disk(self) -> int:
        files = (
            os.path.join(at, name) for at, _, names in os.walk(self._absolute) for name in names
        )
        return sum(os.path.getsize(file) for file in files if os.path.exists(file))

    def _from_source(self) -> Any:
        try:
            edits = {name: self._whole("model/edits", name) for name in self._paths("model/edits")}
            return model_files.from_mjz(self._whole("model", "mjz").tobytes(), edits)
        except errors.Error as error:
            raise errors.Error(
                f"The model of {self.folder} cannot be loaded by MuJoCo {mujoco.__version__}, and "
                "its source is missing or damaged. Give the model's file with --model."
            ) from error

    def _paths(self, group: str) -> dict[str, pathlib.Path]:
        paths = self.header["arrays"].get(group, {})
        if not isinstance(paths, dict) or not all(
            isinstance(path, str) and form.stays_inside(path) for path in paths.values()
        ):
            raise self._damaged(f"a path under {group} leads outside its folder")
        return {name: self._absolute / group / path for name, path in paths.items()}

    def _table(self, group: str) -> dict[str, Any]:
        opening = {name: form.open_array(path) for name, path in self._paths(group).items()}
        table = {name: self._opened(f"{group}/{name}", each) for name, each in opening.items()}
        steps, envs, row_bytes = self.header["num_steps"], self.header["num_envs"], 0
        for name, array in table.items():
            if array.ndim < 2 or array.shape[0] < steps or array.shape[1] != envs:
                raise self._damaged(
                    f"{name} has the shape {array.shape}, for {steps} steps of {envs} envs"
                )
            row_bytes += math.prod(array.shape[2:]) * array.dtype.numpy_dtype.itemsize
        if row_bytes > _MAX_ROW_BYTES:
            raise self._damaged(f"one env's row would take {byte_sizes.size_text(row_bytes)}")
        return table

    def _whole(self, group: str, name: str) -> np.ndarray:
        where, paths = f"{group}/{name}", self._paths(group)
        if name not in paths:
            raise self._damaged(f"it has no {where}")
        array = self._opened(where, form.open_array(paths[name]))
        size = math.prod(array.shape) * array.dtype.numpy_dtype.itemsize
        checks.check_room(f"{where} of {self.folder}", size, "The recording may be damaged.")
        with self._reading(where):
            return array.read().result()

    def _opened(self, where: str, opening: Any) -> Any:
        with self._reading(where):
            array = opening.result()
        if array.dtype.numpy_dtype.hasobject or form.chunk_bytes(array) > form.MAX_CHUNK_BYTES:
            raise self._damaged(
                f"{where} claims chunks of {byte_sizes.size_text(form.chunk_bytes(array))}"
            )
        return array

    def _check_length(self) -> None:
        """Refuses far more steps than there are chunks for. A few lost ones are met later."""
        chunks = self._paths("channels")["health"] / "c"
        last = (self.header["num_steps"] - 1) // self.channels[
            "health"
        ].chunk_layout.read_chunk.shape[0]
        if (
            last > 1000
            and not (chunks / str(last)).exists()
            and last > 10 * len(list(chunks.glob("*")))
        ):
            raise self._damaged(f"it claims {self.header['num_steps']:,} steps, but has far fewer")

    @contextlib.contextmanager
    def _reading(self, where: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._damaged(f"{where} cannot be read") from error

    def _damaged(self, how: str) -> errors.Error:
        return errors.Error(f"The recording {self.folder} is damaged: {how}. Copy it again.")

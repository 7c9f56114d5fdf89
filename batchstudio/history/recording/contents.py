"""Reads a recording's files, and validates its header and arrays before they are used."""

import contextlib
import functools
import math
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import machine, validation
from batchstudio.history.model import model_files, models
from batchstudio.history.origin import IncidentMark
from batchstudio.history.recording import files
from batchstudio.history.schema import channels

if TYPE_CHECKING:
    import tensorstore

_HEADER_TYPES = {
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
# Those of a comparison are three for each channel.
_MAX_ARRAYS = 4 * channels.MAX_CHANNELS
_MAX_ARRAY_METADATA_BYTES = 64 << 10
_MAX_MISSING_FILES = 1000


class Contents:
    """The files of one recording. Creating it opens the channels' arrays, but reads no rows.

    Attributes:
        header: The `batchstudio` attribute.
        channels: Each channel's array.
        files: Where they are stored.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self.files = files.at(folder)
        self.header = self.read_header()
        self.channels = self._open_table("channels")
        if missing := [name for name in channels.ALWAYS if name not in self.channels]:
            raise self._damaged(f"it has no channel {missing[0]}")
        self._check_length()

    def read_header(self) -> dict[str, Any]:
        """Reads the header from disk and validates it."""
        header = self.files.header()
        self.files.check_unchanged()
        if type(header.get("format")) is int and header["format"] > files.VERSION:
            raise errors.Error(
                f"{self.folder} has format {header['format']}, and this batchstudio reads up to "
                f"format {files.VERSION}. Install a newer batchstudio to open it."
            )
        for name, kind in (_HEADER_TYPES | {"format": int}).items():
            if not isinstance(header.get(name), kind):
                raise self._damaged(f"its {name} is missing, or is not what it should be")
        ids = header["env_ids"]
        steps = (header["first_step"], header["num_steps"] - 1)
        validity = {
            "env_ids": all(type(each) is int and 0 <= each < 2**31 for each in ids)
            and ids == sorted(set(ids)),
            "num_envs": header["num_envs"] == len(ids) > 0,
            "first_step or num_steps": all(0 <= each < 2**48 for each in steps),
            "dt": 0 < header["dt"] < math.inf,
            "components": _are_lists_of_text(header.get("components", {})),
            "signals": isinstance(header.get("signals", {}), dict),
            "tags": isinstance(header.get("tags", {}), dict),
            "shared_model": _is_model_name(header.get("shared_model", "0")),
            "incident": _is_incident_mark(header.get("incident")),
        }
        for name, valid in validity.items():
            if not valid:
                raise self._damaged(f"its {name} cannot be right")
        return header

    @functools.cached_property
    def resume(self) -> "dict[str, tensorstore.TensorStore] | None":
        """The arrays that the task needs to continue from a row, or None if missing or damaged.

        The rest of the recording can be read without them.
        """
        with contextlib.suppress(errors.Error):
            return self._open_table("resume") if "resume" in self.header["arrays"] else None

    def model(self) -> mujoco.MjModel:
        """Loads the model, also if another version of MuJoCo has stored it."""
        if "shared_model" in self.header:
            self._shared_model  # noqa: B018  (raises if it is missing)
        model = model_files.load_stored(
            lambda: self._model_file("mjb"), lambda: self._model_file("npz"), self._source
        )
        if model is None:
            self.files.check_unchanged()
            raise errors.Error(
                f"The model of {self.folder} cannot be loaded by MuJoCo {mujoco.__version__}, and "
                "its source is missing or damaged. Give the model's file with --model."
            )
        if "mjz" in self._paths("model"):
            model_files.remember(model, lambda _: self._read_array("model", "mjz").tobytes())
        return model

    def fields(self) -> dict[str, np.ndarray]:
        """Reads the model's randomised fields, each as `[envs, ...]`."""
        fields = self._read_group("model/fields")
        if any(values.shape[:1] != (self.header["num_envs"],) for values in fields.values()):
            raise self._damaged("its model's fields are not one for each env")
        return fields

    def changes(self) -> models.Changes:
        """Reads the changes that the randomised fields had in mid-run."""
        arrays = self._read_group("model/changes")
        try:
            return models.changes_from_arrays(arrays, np.array(self.header["env_ids"]))
        except ValueError as error:
            raise self._damaged(str(error)) from error

    def lost(self) -> tuple[str, range] | None:
        """Returns the first channel that lacks a file, and the rows of that file."""
        rows = range(self.header["num_steps"])
        for name, array in self.channels.items():
            length = files.file_shape(array)[0]
            if (start := self._first_missing(name, rows[::length])) is not None:
                return name, rows[start:][:length]
        return None

    def _first_missing(self, channel: str, rows: Iterable[int]) -> int | None:
        """Returns the first of some rows of which a file is missing, if any."""
        folder = f"channels/{self._paths('channels')[channel]}"
        names = files.file_names(self.channels[channel], rows)
        return next(
            (row for row, name in names if not self.files.size_of(f"{folder}/{name}")), None
        )

    @functools.cached_property
    def _shared_model(self) -> tuple[files.Files, object]:
        """The files of the model that a run's clips share, and their header's `arrays`."""
        run = self.files.path.parent.parent
        path = run / files.SHARED_MODELS / (self.header["shared_model"] + files.ZIP_SUFFIX)
        if not path.is_file():
            raise errors.Error(
                f"{self.folder} is a clip of a run, and the run's model {path} is missing. Copy "
                "the whole run, or give the model's file with --model."
            )
        shared = files.at(path)
        return shared, shared.header().get("arrays")

    def _place_of(self, group: str) -> tuple[files.Files, object]:
        """Returns the files that have a group, and the table of their arrays."""
        is_shared = "shared_model" in self.header and group in ("model", "model/edits")
        return self._shared_model if is_shared else (self.files, self.header["arrays"])

    def _open_array(self, group: str, path: str) -> "tensorstore.Future[tensorstore.TensorStore]":
        place, _ = self._place_of(group)
        if place.size_of(f"{group}/{path}/{files.METADATA}") > _MAX_ARRAY_METADATA_BYTES:
            raise self._damaged(f"the {files.METADATA} of {group}/{path} is far too large")
        with self._reading(f"{group}/{path}"):
            return files.open_array(place.store(f"{group}/{path}"))

    def _model_file(self, name: str) -> np.ndarray | None:
        with contextlib.suppress(errors.Error):
            return self._read_array("model", name)

    def _source(self) -> model_files.PackedSource | None:
        with contextlib.suppress(errors.Error):
            mjz = self._read_array("model", "mjz")
            return model_files.PackedSource(mjz, self._read_group("model/edits"))

    def _read_group(self, group: str) -> dict[str, np.ndarray]:
        return {name: self._read_array(group, name) for name in self._paths(group)}

    def _paths(self, group: str) -> dict[str, str]:
        _, table = self._place_of(group)
        paths = table.get(group, {}) if isinstance(table, dict) else None
        if not isinstance(paths, dict) or not all(
            isinstance(path, str) and files.stays_inside(path) for path in paths.values()
        ):
            raise self._damaged(f"a path under {group} leads outside its folder")
        if len(paths) > _MAX_ARRAYS:
            raise self._damaged(
                f"{group} has {len(paths):,} arrays, and the limit is {_MAX_ARRAYS:,}"
            )
        return paths

    def _open_table(self, group: str) -> "dict[str, tensorstore.TensorStore]":
        """Opens a group's `[steps, envs, ...]` arrays, and checks their shapes."""
        opening = {name: self._open_array(group, path) for name, path in self._paths(group).items()}
        table = {name: self._await_open(f"{group}/{name}", each) for name, each in opening.items()}
        steps, envs = self.header["num_steps"], self.header["num_envs"]
        row_bytes = 0
        for name, array in table.items():
            if array.ndim < 2 or array.shape[0] < steps or array.shape[1] != envs:
                raise self._damaged(
                    f"{name} has the shape {array.shape}, for {steps} steps of {envs} envs"
                )
            row_bytes += math.prod(array.shape[2:]) * array.dtype.numpy_dtype.itemsize
        if row_bytes > channels.MAX_ROW_BYTES:
            raise self._damaged(f"one env's row would take {machine.size_text(row_bytes)}")
        return table

    def _read_array(self, group: str, name: str) -> np.ndarray:
        where = f"{group}/{name}"
        paths = self._paths(group)
        if name not in paths:
            raise self._damaged(f"it has no {where}")
        array = self._await_open(where, self._open_array(group, paths[name]))
        size = math.prod(array.shape) * array.dtype.numpy_dtype.itemsize
        validation.check_room(f"{where} of {self.folder}", size, "The recording may be damaged.")
        with self._reading(where):
            values = array.read().result()
        # A run's model is named by its hash, so it outlasts the clip and cannot change.
        if self._place_of(group)[0] is self.files:
            self.files.check_unchanged()
        return values

    def _await_open(
        self, where: str, opening: "tensorstore.Future[tensorstore.TensorStore]"
    ) -> "tensorstore.TensorStore":
        with self._reading(where):
            array = opening.result()
        if array.dtype.numpy_dtype.hasobject or files.chunk_bytes(array) > files.MAX_CHUNK_BYTES:
            raise self._damaged(
                f"{where} claims chunks of {machine.size_text(files.chunk_bytes(array))}"
            )
        return array

    def _check_length(self) -> None:
        """Refuses a header that claims far more steps than there are chunks on disk.

        If only a few chunks are missing, that is reported later.
        """
        steps = self.header["num_steps"]
        if steps <= _MAX_MISSING_FILES * files.file_shape(self.channels["health"])[0]:
            return
        rows = steps - 1, steps // 2, steps // 10
        if all(self._first_missing("health", [row]) for row in rows):
            raise self._damaged(f"it claims {steps:,} steps, but has far fewer")

    @contextlib.contextmanager
    def _reading(self, where: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._damaged(f"{where} cannot be read") from error

    def _damaged(self, how: str) -> errors.Error:
        """Returns the error for damage. If the cause is a replacement, it raises that instead."""
        self.files.check_unchanged()
        return errors.Error(f"The recording {self.folder} is damaged: {how}. Copy it again.")


def _are_lists_of_text(entries: object) -> bool:
    return isinstance(entries, dict) and all(
        isinstance(names, list) and all(isinstance(name, str) for name in names)
        for names in entries.values()
    )


def _is_model_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch("[0-9a-f]{1,64}", name))


def _is_incident_mark(entry: object) -> bool:
    return entry is None or (
        isinstance(entry, dict) and all(type(entry.get(key)) is int for key in IncidentMark._fields)
    )

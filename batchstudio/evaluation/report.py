"""`Evaluation`, which is the result of `evaluate`, and the folder in which it is kept."""

import json
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.base import validation
from batchstudio.evaluation import wording
from batchstudio.history.schema import json_text

FORMAT = 1
REPORT, PAGE, _CLIPS = "report.json", "index.html", "clips"


class Evaluation(Mapping[str, Any]):
    """How well a policy does, where it breaks, and what it relies on.

    It is a mapping with the keys of `report.json`, and printing it gives the tables. Given a
    report's folder, it reads that.

    Attributes:
        folder: The report's folder, or None if it has not been saved.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = pathlib.Path(folder).expanduser()
        path = path if path.name == REPORT else path / REPORT
        self.folder: pathlib.Path | None = path.parent
        self._clips: Mapping[str, History] = {}
        try:
            self._data = json.loads(path.read_bytes())
            version = int(self._data["format"])
            if version <= FORMAT:
                str(self)
        except OSError as error:
            raise errors.Error(f"Cannot read the report {path}: {error.strerror}.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = errors.describe(error)
            raise errors.Error(f"{path} is damaged, or no report of `evaluate`. {cause}") from error
        if version > FORMAT:
            raise errors.Error(f"{path} is from a later release of batchstudio. Upgrade this one.")

    @classmethod
    def of(cls, data: Mapping[str, Any], clips: Mapping[str, History]) -> "Evaluation":
        """Makes a new one. It is for batchstudio's own code. `clips` are by their paths."""
        self = cls.__new__(cls)
        self._data = json.loads(json_text.for_output({"format": FORMAT, **data}))
        self._data["verdict"] = wording.verdict(self._data)
        self.folder, self._clips = None, clips
        return self

    def clip(self, path: str) -> "History | pathlib.Path":
        """Returns the clip that the report has under a path. It is for batchstudio's own code."""
        if path in self._clips:
            return self._clips[path]
        if self.folder is None or not re.fullmatch(rf"{_CLIPS}/\w+\.zip", path):
            raise errors.Error(f"The report has no clip {path!r}.")
        return self.folder / path

    def write(self, folder: pathlib.Path, *, force: bool) -> None:
        """Writes all but the page. It is for batchstudio's own code."""
        check_target(folder, force)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An earlier report stays whole until this one is.
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as name:
                draft = pathlib.Path(name)
                (draft / _CLIPS).mkdir()
                for path, history in self._clips.items():
                    history.save(draft / path)
                (draft / REPORT).write_text(json_text.for_output(self._data) + "\n")
                (folder / PAGE).unlink(missing_ok=True)
                shutil.rmtree(folder / _CLIPS, ignore_errors=True)
                for part in (_CLIPS, REPORT):
                    os.replace(draft / part, folder / part)
        except OSError as error:
            raise errors.Error(f"Cannot write {folder}: {error.strerror or error}.") from error
        self.folder = folder

    def to_json(self) -> dict[str, Any]:
        return dict(self._data)

    def __getitem__(self, key: str) -> Any:
        return self._data[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __str__(self) -> str:
        return errors.printable(wording.as_text(self._data))

    def __repr__(self) -> str:
        return errors.printable(f"<Evaluation of {self['policy']} in {self['task']}>")


def clip_path(name: str, taken: Mapping[str, object]) -> str:
    """Returns a free path inside a report for the clip of a condition."""
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:80]
    path = f"{_CLIPS}/{stem}.zip"
    return f"{_CLIPS}/{stem}_{len(taken)}.zip" if path in taken else path


def is_report(path: pathlib.Path) -> bool:
    return (path / REPORT).is_file() or (path.name == REPORT and path.is_file())


def check_target(folder: pathlib.Path, force: bool) -> None:
    """Raises `Error` if a report cannot be written there, or would replace what is no report."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise errors.Error(f"A report is a folder, and {folder} is a file. Choose another name.")
    if folder.is_dir() and any(folder.iterdir()):
        try:
            Evaluation(folder)
        except errors.Error:
            text = f"{folder} has other files than a report. Choose another folder."
            raise errors.Error(text) from None
        if not force:
            raise errors.exists(folder)
    validation.check_writable(folder / REPORT)

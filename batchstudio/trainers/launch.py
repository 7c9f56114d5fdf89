"""What `batchstudio run` tells the processes of its command, and what they report back."""

import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Mapping

_VARIABLE = "BATCHSTUDIO_RUN"
_STARTUP_FOLDER = pathlib.Path(__file__).parent / "startup"

WATCHED = "watched"
"""The report of an env that is being recorded. Any other report says why one is not."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """One `batchstudio run`.

    Attributes:
        command: The words of the command.
        name: The trainer's name.
        options: The other arguments of `Probe` that the user has given.
        report_file: The file to which the command's processes add a line for each env.
    """

    command: list[str]
    name: str
    options: dict[str, str | float]
    report_file: str

    @classmethod
    def of_this_process(cls) -> "Launch | None":
        text = os.environ.get(_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def added_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns an environment in which each Python runs our `sitecustomize` as it starts."""
        paths = filter(None, [str(_STARTUP_FOLDER), environment.get("PYTHONPATH")])
        added = {
            "PYTHONPATH": os.pathsep.join(paths),
            _VARIABLE: json.dumps(dataclasses.asdict(self)),
        }
        return {**environment, **added}

    def report(self, text: str) -> None:
        # The file is gone if this process has outlived the command.
        with contextlib.suppress(OSError), open(self.report_file, "a", encoding="utf-8") as file:
            file.write(json.dumps(text) + "\n")

    def reports(self) -> list[str]:
        """Returns the different reports, the earliest first."""
        with contextlib.suppress(OSError), open(self.report_file, encoding="utf-8") as file:
            return list(dict.fromkeys(map(json.loads, file)))
        return []

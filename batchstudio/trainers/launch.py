"""What `batchstudio run` tells the processes of its command, and what they report back.

That includes which adapters are installed, since `run` must know it without loading any.
"""

import contextlib
import dataclasses
import json
import logging
import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from batchstudio import errors

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_VARIABLE = "BATCHSTUDIO_RUN"
_STARTUP_FOLDER = pathlib.Path(__file__).parent / "startup"

TRAINERS, DEPLOYMENTS = "batchstudio.trainers", "batchstudio.deployments"
"""The groups of entry points with the adapters of trainers, and of a deployment's libraries."""

WATCHED = "watched"
"""The report of an env that is being recorded. Any other report says why one is not."""

INCIDENT_REPORT = "incident"
"""The kind of report that announces an incident."""
LOG_REPORT = "log"
"""The kind of report that gives the folder of a probe's log."""
PROBE_REPORT = "probe"
"""The kind of report that has a `ProbeReport`, as JSON."""
FAILURE_REPORT = "failure"
"""The kind of report that has the job of a probe that keeps failing, a count, and the cause."""
RESULT_REPORT, ERROR_REPORT = "result", "error"
"""The kinds of report that end a `Launch.job`: with its result as JSON, or with why it failed."""
_ENV_REPORT = "env"


class ProbeReport(NamedTuple):
    """What `run` needs to examine a probe. Of several ranks, only the first reports it.

    Attributes:
        name: The trainer's name, which ends in `rank_suffix`.
        log: The folder of its log, if it keeps one.
        first_step: The step at which it begins, which is not 0 if it resumes a run.
        token: Tells it from another probe that has had the same name.
    """

    name: str
    rank_suffix: str
    log: str | None
    first_step: int
    saves_incidents: bool
    token: str


@dataclasses.dataclass(frozen=True)
class Launch:
    """One `batchstudio run`, or one `evaluate` or `branch` that was given a training command.

    Attributes:
        command: The words of the command.
        name: The trainer's name.
        options: The other arguments of `Probe` that the user has given.
        report_file: The path and the inode of the file to which the command's processes add a
            line for each env, log, probe, incident and failure.
        modules: The trainers' modules for which `run` itself has an adapter. A Python that imports
            one of them, and lacks the probe, can then say what to install.
        folder: The folder in which the command was started.
        has_default_log: Whether `run` has chosen the folder of the log.
        has_rank: Whether a launcher has started `run` itself as one of several ranks.
        job: What the command is to do in place of training, as `api/takeover.py` reads it.
        journals: For `run --record`, the folder in which each process keeps its journal. Only the
            adapters of deployments are loaded then.
    """

    command: list[str]
    name: str
    options: dict[str, str | float]
    report_file: tuple[str, int]
    modules: list[str]
    folder: str = dataclasses.field(default_factory=os.getcwd)
    has_default_log: bool = False
    has_rank: bool = False
    job: dict[str, Any] | None = None
    journals: str | None = None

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

    def report(self, text: str, kind: str = _ENV_REPORT) -> bool:
        """Adds a line to the file. Returns False if `run` cannot get it."""
        path, inode = self.report_file
        # It is gone if this process has outlived the command. On another machine, the path may lead
        # to a file of some other process.
        with contextlib.suppress(OSError):
            if os.stat(path).st_ino == inode:
                with open(path, "a", encoding="utf-8") as file:
                    file.write(json.dumps([kind, text]) + "\n")
                return True
        return False

    def reports(self, kind: str = _ENV_REPORT) -> list[str]:
        """Returns the different reports of a kind, the earliest first."""
        with contextlib.suppress(OSError), open(self.report_file[0], encoding="utf-8") as file:
            # The last line may be half written.
            entries = [json.loads(line) for line in file if line.endswith("\n")]
            return list(dict.fromkeys(text for own, text in entries if own == kind))
        return []


@contextlib.contextmanager
def new_report_file() -> Iterator[tuple[str, int]]:
    """Yields a `Launch.report_file`. On Linux it needs no disk, and a kill leaves nothing."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("batchstudio-reports"), "rb") as file:
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}", os.fstat(file.fileno()).st_ino
    else:
        with tempfile.NamedTemporaryFile(prefix="batchstudio-run-") as file:
            yield file.name, os.fstat(file.fileno()).st_ino


def announce(text: str) -> None:
    """Tells the user of an incident. `run` prints it, since a rank may have no console."""
    launch = Launch.of_this_process()
    if not (launch and launch.report(text, INCIDENT_REPORT)):
        logging.getLogger("batchstudio").warning("%s", text)


def entry_points(group: str = TRAINERS) -> "dict[str, EntryPoint]":
    """Returns the installed adapters by their trainers' modules. A user's replace ours."""
    # This takes tens of milliseconds to import, which `--help` should not wait for.
    import importlib.metadata

    points = importlib.metadata.entry_points(group=group)
    ours_first = sorted(points, key=lambda point: not point.module.startswith("batchstudio."))
    return {point.name: point for point in ours_first}


def known_trainers() -> str:
    """Returns a sentence that names the packages for which an adapter is installed."""
    packages = sorted({module.partition(".")[0] for module in entry_points()})
    return f"There are adapters for: {', '.join(packages)}."


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Catches an exception that keeps an env from being recorded, and tells `run` the cause."""
    try:
        yield
    except Exception as error:
        cause = errors.cause_of(error)
        logging.getLogger("batchstudio").warning(
            "batchstudio cannot record this env. Training goes on. %s", cause
        )
        if launch := Launch.of_this_process():
            launch.report(cause)

"""Chooses the folder in which `batchstudio run` keeps a probe's log."""

import hashlib
import os
import pathlib
import secrets
import socket
import sys
import time
from typing import Any

import platformdirs

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.probe.run_start import LogFolder
from batchstudio.probe.settings import Rank, job_id_across_hosts, this_rank
from batchstudio.trainers.launch import LOG_REPORT, Launch

_RUNS = "batchstudio-runs"
# Under srun and mpirun, these count the processes that the launcher has started.
_TASK_COUNTS = ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def new_path() -> pathlib.Path:
    """Returns a path that no other job gets. A probe makes it, so no other command leaves one."""
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    try:
        path = pathlib.Path.cwd() / _RUNS / name
        validation.check_writable(path)
    except (OSError, errors.Error):
        path = platformdirs.user_data_path(_RUNS) / name
    return path


def options_of(given: Launch) -> dict[str, Any]:
    """Returns the options of `Probe` for the log of a `run`. With `--no-log`, there are none."""
    options: dict[str, Any] = {n: v for n, v in given.options.items() if n.startswith("log")}
    if options:
        options["log"] = _folder(given, pathlib.Path(options["log"]))
    return options


def _folder(given: Launch, path: pathlib.Path) -> LogFolder:
    """Returns where to keep the log. An env that finds it taken gets a folder beside it."""
    rank = this_rank()

    def say_where(chosen: pathlib.Path) -> None:
        given.report(str(chosen), LOG_REPORT)
        if not rank.number:
            errors.say(f"batchstudio: the log is in {chosen}", sys.stderr)

    shared = _of_job(path, rank, given.has_rank) if given.has_default_log else None
    return LogFolder(shared or path, may_move=True, may_resume=not shared, on_open=say_where)


def _of_job(path: pathlib.Path, rank: Rank, run_has_rank: bool) -> pathlib.Path | None:
    """Returns the path to use in place of a `new_path`, if other ranks have a `run` of their own.

    They all derive it from what the launcher has told them, so an earlier job may have had it too.
    """
    on_this_host = _count("LOCAL_WORLD_SIZE")
    is_spread = run_has_rank or 0 < on_this_host < rank.total or max(map(_count, _TASK_COUNTS)) > 1
    if rank.total == 1 or not is_spread:
        return None
    # Jobs on one machine each may all call theirs localhost.
    host = socket.gethostname() if on_this_host == rank.total else os.environ.get("MASTER_ADDR")
    name = hashlib.sha256(repr((host, job_id_across_hosts())).encode()).hexdigest()[:6]
    if number := _count("SLURM_JOB_ID"):
        name = f"{number}_{name}"
    return path.with_name(f"job_{name}")


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0

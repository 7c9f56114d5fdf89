"""Names the folder in which `batchstudio run` keeps its log when the user has named none."""

import hashlib
import os
import pathlib
import secrets
import socket
import time

import platformdirs

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.probe.settings import Rank, job_id_across_hosts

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


def of_job(path: pathlib.Path, rank: Rank, run_has_rank: bool) -> pathlib.Path | None:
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

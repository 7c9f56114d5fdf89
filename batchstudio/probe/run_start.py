"""Opens a rank's journal in the right part of a run, with no word from the other ranks."""

import os
import pathlib
import socket
import time
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import psutil

from batchstudio import errors
from batchstudio.history import run_folder
from batchstudio.history.run_folder import End, Journal, Start
from batchstudio.probe.settings import Rank

# A launcher gives each of these one value in all the ranks of a job, on every host.
_JOB_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")


class OpenJournal(NamedTuple):
    """A new journal, which is locked. `earlier` are the journals of the parts before its own."""

    file: BinaryIO
    start: Start
    earlier: Sequence[Journal]


def this_start() -> Start:
    """Returns the first entry for a journal of this process, but for its step."""
    job = ":".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
    return Start(0, socket.gethostname(), job, os.environ.get("TORCHELASTIC_RESTART_COUNT", ""))


def open_journal(folder: pathlib.Path, rank: Rank, every: int) -> OpenJournal:
    """Makes or continues a run. Raises `Error` if another trainer is writing it."""
    taken = errors.Error(
        f"A trainer that is running keeps its log in {folder}. Give this one another folder."
    )
    run_folder.create(folder)
    journals = [Journal(each).refresh() for each in run_folder.journal_paths(folder)]
    if any(j.is_locked for j in journals if j.rank == rank.number or j.ranks != rank.total):
        raise taken
    start, part = this_start(), max((journal.part for journal in journals), default=0)
    newest = [journal for journal in journals if journal.part == part]
    if newest and not is_same_start(newest, rank, start):
        part, newest = part + 1, []
    earlier = [journal for journal in journals if journal.part < part]
    steps = (e.step for j in earlier for e in j.entries if not isinstance(e, Start | End))
    first_step = (max(steps, default=-1) // every + 1) * every
    # An earlier part may have been written to since the first rank of this one began.
    start = start._replace(step=next((j.start.step for j in newest if j.start), first_step))
    try:
        file = run_folder.journal_path(folder, part, rank.number, rank.total).open("xb", 0)
    except FileExistsError:
        raise taken from None
    run_folder.try_lock(file)
    return OpenJournal(file, start, earlier)


def is_same_start(others: Sequence[Journal], rank: Rank, start: Start) -> bool:
    """Returns whether this process belongs to the start of a job that wrote the journals of a part.

    The ranks of one start are alive at the same time, however far apart they make their probes.
    """
    if any(other.rank == rank.number or other.ranks != rank.total for other in others):
        return False
    if any(other.is_locked for other in others):
        return True
    for theirs in (other.start for other in others if other.start):
        # torchrun counts restarts for each host alone.
        if theirs.job != start.job or (theirs.host == start.host and theirs.tries != start.tries):
            return False
    began = _start_of_process()
    return any(other.is_live or other.path.stat().st_mtime > began for other in others)


def _start_of_process() -> float:
    """Returns when this process began, in seconds since 1970."""
    began = psutil.Process().create_time()
    if not psutil.LINUX:
        return began
    # Linux gives the time of its boot in whole seconds, and torchrun restarts a job in less.
    return began - psutil.boot_time() + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)

"""Finds the folder and the part of a run in which a rank goes on, without asking the others."""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import psutil

from batchstudio import errors
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_folder import End, Journal, Start
from batchstudio.probe.settings import Rank, absolute, job_id_across_hosts

# A journal is locked, and then begun, within this time after it appears.
_OPENING_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class LogFolder(os.PathLike[str]):
    """A probe's `log=`, with what to do if it is taken.

    Attributes:
        may_move: Whether to use a numbered folder beside it then, and not to refuse.
        may_resume: Whether a run that has ended may be continued, or counts as taken.
        on_open: Is called with the folder in which the log has begun, on the log's thread.
    """

    path: pathlib.Path
    may_move: bool = False
    may_resume: bool = True
    on_open: Callable[[pathlib.Path], None] | None = None

    @classmethod
    def of(cls, log: str | os.PathLike[str]) -> "LogFolder":
        return log if isinstance(log, LogFolder) else cls(absolute(log))

    def __fspath__(self) -> str:
        return str(self.path)

    def candidates(self) -> Iterator[pathlib.Path]:
        yield self.path
        yield from (pathlib.Path(f"{self.path}-{number}") for number in itertools.count(2))


class RunPlace(NamedTuple):
    """Where a rank goes on in a run. `earlier` are the journals of the parts before its own."""

    journal: pathlib.Path
    start: Start
    earlier: Sequence[Journal]


def find_place(
    folder: pathlib.Path,
    rank: Rank,
    every: int,
    may_resume: bool,
    note_progress: Callable[[], None],
) -> RunPlace:
    """Reads a folder, and writes nothing. Raises `Error` if this rank cannot keep its log there."""
    # A folder that cannot be entered is the disk's fault, and any beside it would fail as well.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.stat(folder / run_folder.MARKER)
    run_folder.check_target(folder)
    journals = [Journal(each) for each in run_folder.journal_paths(folder)]
    rivals = [each for each in journals if each.rank == rank.number or each.ranks != rank.total]
    if any(not may_resume or _is_opening(each) or each.is_locked for each in rivals):
        raise _taken(folder)
    for journal in journals:
        journal.refresh()
        note_progress()
    tries = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    start = Start(0, socket.gethostname(), job_id_across_hosts(), tries)
    part = max((journal.part for journal in journals), default=0)
    newest = [journal for journal in journals if journal.part == part]
    if newest and not _is_same_start(newest, rank, start):
        part, newest = part + 1, []
    if part and not may_resume:
        raise _taken(folder)
    earlier = [journal for journal in journals if journal.part < part]
    steps = (e.step for j in earlier for e in j.entries if not isinstance(e, Start | End))
    first_step = (max(steps, default=-1) // every + 1) * every
    # An earlier part may have been written to since the first rank of this one began.
    start = start._replace(step=next((j.start.step for j in newest if j.start), first_step))
    return RunPlace(run_folder.journal_path(folder, part, rank.number, rank.total), start, earlier)


def create_journal(place: RunPlace) -> BinaryIO:
    """Returns the empty journal, locked. Raises `Error` if another trainer has just made it."""
    folder = place.journal.parents[1]
    run_folder.create(folder)
    try:
        file = place.journal.open("xb", 0)
    except FileExistsError:
        raise _taken(folder) from None
    run_folder.try_lock(file)
    return file


def _taken(folder: pathlib.Path) -> errors.Error:
    return errors.Error(
        f"A trainer that is running keeps its log in {folder}. Give this one another folder."
    )


def _is_opening(journal: Journal) -> bool:
    status = journal.path.stat()
    return not status.st_size and abs(time.time() - status.st_mtime) < _OPENING_SECONDS


def _is_same_start(others: Sequence[Journal], rank: Rank, start: Start) -> bool:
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

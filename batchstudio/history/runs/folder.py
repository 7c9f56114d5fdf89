"""The files of a run's folder, and `Journal`, which reads one of its journals as that grows."""

import fcntl
import json
import pathlib
import re
import socket
import time
from typing import IO

from batchstudio import errors
from batchstudio.history.runs import entries
from batchstudio.history.runs.entries import End, Entry, Start

FORMAT = 1
MARKER, JOURNALS, CLIPS = "run.json", "journals", "clips"

_KEY = "batchstudio_run"
_JOURNAL_NAME = re.compile(r"part(\d{1,9})-rank(\d{1,9})of(\d{1,9})\.jsonl")
# Another machine's lock may not be visible here, so its trainer counts as dead after this silence.
_SILENT_SECONDS = 3600.0
_TAIL_BYTES = 4096


def is_marked(folder: pathlib.Path) -> bool:
    """Returns whether a probe has kept a run in a folder. Raises `Error` if it cannot be read."""
    marker = folder / MARKER
    try:
        version = json.loads(marker.read_bytes())[_KEY]
    except PermissionError as error:
        raise errors.Error(f"Cannot read {folder}: {error.strerror}.") from error
    except (OSError, ValueError, KeyError, TypeError):
        # The journals are the run. The marker only lets it be found before there is one.
        return any(_JOURNAL_NAME.fullmatch(each.name) for each in folder.glob(f"{JOURNALS}/*"))
    if version not in range(1, FORMAT + 1):
        raise errors.Error(
            f"{folder} is a run of format {version}, and this batchstudio reads up to format "
            f"{FORMAT}. Install a newer batchstudio to open it."
        )
    return True


def check_target(folder: pathlib.Path) -> None:
    """Raises `Error` if a run cannot be kept or continued at a path."""
    if folder.exists() and not folder.is_dir():
        raise errors.Error(f"A log needs a folder, and {folder} is a file.")
    if (folder / "zarr.json").exists():
        raise errors.Error(f"{folder} is a recording. Give the log a folder of its own.")
    if not is_marked(folder) and (folder / MARKER).exists() and (folder / MARKER).stat().st_size:
        raise errors.Error(f"{folder} has another program's {MARKER}. Give the log another folder.")


def create(folder: pathlib.Path) -> None:
    (folder / JOURNALS).mkdir(parents=True, exist_ok=True)
    if not is_marked(folder):
        (folder / MARKER).write_text(json.dumps({_KEY: FORMAT}))


def journal_path(folder: pathlib.Path, part: int, rank: int, ranks: int) -> pathlib.Path:
    return folder / JOURNALS / f"part{part}-rank{rank}of{ranks}.jsonl"


def journal_paths(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(
        path for path in folder.glob(f"{JOURNALS}/*") if _JOURNAL_NAME.fullmatch(path.name)
    )


def try_lock(file: IO[bytes]) -> bool:
    """Locks a journal while it is open. Returns False if its trainer has the lock."""
    try:
        # A reader takes a shared lock, and only for a moment.
        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        # Some cluster file systems have no locks.
        pass
    return True


class Journal:
    """The entries that one rank has written, between a start of training and its end.

    Attributes:
        part: How many times the run had been resumed.
        rank: The process's number, among `ranks` of them.
        num_damaged: How many lines could not be read. A last line that is cut short does not count.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self.part, self.rank, self.ranks = map(int, _JOURNAL_NAME.findall(path.name)[0])
        self.entries: list[Entry] = []
        self.num_damaged = 0
        self._offset = 0
        self._tail = b""

    def refresh(self) -> "Journal":
        """Reads the lines that have been added, and returns this journal."""
        with self.path.open("rb") as file:
            # A journal only grows, and its entries have the time. So another run's differs here.
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:
                raise errors.Error(
                    f"The run {self.path.parents[1]} was replaced while it was open. Open it again."
                )
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._tail = (self._tail + line)[-_TAIL_BYTES:]
                try:
                    if (entry := entries.from_line(line)) is not None:
                        self.entries.append(entry)
                except ValueError:
                    self.num_damaged += 1
        return self

    @property
    def is_locked(self) -> bool:
        with self.path.open("rb") as file:
            return not try_lock(file)

    @property
    def is_live(self) -> bool:
        """Whether its trainer is still running, as far as can be told."""
        first, last = (self.entries[0], self.entries[-1]) if self.entries else (None, None)
        if isinstance(last, End):
            return False
        if isinstance(first, Start) and first.host != socket.gethostname():
            return time.time() - self.path.stat().st_mtime < _SILENT_SECONDS
        return self.is_locked

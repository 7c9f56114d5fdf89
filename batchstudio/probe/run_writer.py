"""Writes one rank's part of a run: its journal, its clips and their model."""

import contextlib
import errno
import functools
import itertools
import os
import pathlib
import threading
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import mujoco

from batchstudio import errors
from batchstudio.base.machine import size_text
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_files
from batchstudio.history.origin import Tags
from batchstudio.history.recording import files, writer
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_folder import CLIPS, INCIDENT, End, Entry, FirstStep, SavedClip
from batchstudio.probe import run_start
from batchstudio.probe.disk_queue import DiskJob, DiskQueue, Lane
from batchstudio.probe.faults import LOG, Faults
from batchstudio.probe.run_space import RunSpace
from batchstudio.probe.run_start import LogFolder
from batchstudio.probe.settings import Rank


class QueuedClip(NamedTuple):
    """A clip's write, and the path that it has once that is done."""

    job: DiskJob
    path: pathlib.Path


class RunWriter:
    """The journal and the clips of one rank. Creating it makes the folder, or continues its run.

    Only the thread of its queue touches the disk.

    Attributes:
        path: The run's folder.
        first_step: The step at which this part of the run begins.
        queue: Does the writes.
    """

    def __init__(
        self, log: str | os.PathLike[str], rank: Rank, every: int, limit: int, faults: Faults
    ) -> None:
        """Raises `Error` if the folder is another trainer's or another program's."""
        folder = LogFolder.of(log)
        self.path = folder.path
        self._folder, self._rank, self._every, self._limit = folder, rank, every, limit
        self._faults = faults
        self._journal: BinaryIO | None = None
        self._last_step = 0
        self._file_names: set[str] = set()
        self._listed: set[str] = set()
        self._refusal: errors.Error | None = None
        # A disk that hangs does not say in time where the run goes on, and training begins at 0.
        self.first_step = 0
        self._has_begun = False
        self._beginning = threading.Lock()
        self.queue = DiskQueue(f"write its log in {self.path}", faults, self._beat, self._end)
        self.queue.wait_for(self.queue.add(Lane.JOURNAL, self._open))
        with self._beginning:
            self._has_begun = True
        if self._refusal is not None:
            self.queue.close()
            raise self._refusal

    def add(self, entry: Entry) -> None:
        """Queues an entry for the journal."""
        self.queue.add(Lane.JOURNAL, functools.partial(self._append, entry))

    def describe(self, model: mujoco.MjModel, tags: Tags) -> None:
        """Takes the model that the clips share, and the first step's tags, before any clip."""
        self._model_name = self.queue.once(lambda: model_files.fingerprint(model))
        self._zipped_model = self.queue.once(lambda: writer.zipped_model(model))
        self.queue.add(
            Lane.JOURNAL, lambda: self._append(FirstStep(self.first_step, self._model_name(), tags))
        )

    def add_clip(self, clip: SavedClip, rows: MemoryStore) -> QueuedClip:
        """Queues a clip, and gives it a file that no other has."""
        env = f"-env{clip.envs[0]}" if clip.why == INCIDENT else ""
        rank = f"-rank{self._rank.number}" if self._rank.total > 1 else ""
        numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (f"step{clip.step:09}-{clip.why}{env}{number}{rank}.zip" for number in numbers)
        clip = clip._replace(file=next(name for name in names if name not in self._file_names))
        self._file_names.add(clip.file)
        data = self.queue.once(lambda: files.zipped(writer.in_memory(rows, self._model_name())))
        write = functools.partial(self._write_clip, clip, data)
        job = self.queue.add(Lane.INCIDENT if env else Lane.CLIP, write, rows.nbytes)
        return QueuedClip(job, self.path / CLIPS / clip.file)

    def remove(self, clip: QueuedClip) -> None:
        """Deletes a clip, or keeps it from being written."""
        self.queue.cancel(clip.job)
        self.queue.add(Lane.REMOVAL, lambda: self._delete(clip.path.name))

    def wait(self) -> bool:
        """Waits for all that is queued. Returns False if the disk hangs, or stays full."""
        return self.queue.wait()

    def close(self, last_step: int) -> None:
        self._last_step = last_step
        self.queue.close()

    def _open(self) -> None:
        """Begins the journal, in the first folder that can have it."""
        candidates = self._folder.candidates()
        while self._journal is None:
            try:
                self._open_in(next(candidates))
            except errors.Error as refusal:
                with self._beginning:
                    if not (self._has_begun or self._folder.may_move):
                        self._refusal = refusal
                        return
        self._append(self._start)
        if self._folder.on_open is not None:
            # A failure here must not have the journal begun again.
            with self._faults.contained("say where its log is"):
                self._folder.on_open(self.path)
        elif self.path != self._folder.path:
            LOG.warning("%s answered too late, so the log is in %s.", self._folder.path, self.path)

    def _open_in(self, path: pathlib.Path) -> None:
        """Opens the journal in a folder. Raises `Error` if that cannot have it."""
        rank, may_resume = self._rank, self._folder.may_resume
        place = run_start.find_place(path, rank, self._every, may_resume, self.queue.note_progress)
        with self._beginning:
            # Once training has begun, its steps stand. Only a new run can begin at any step.
            step = self.first_step if self._has_begun else place.start.step
            if place.earlier and step != place.start.step:
                raise errors.Error(f"The run in {path} goes on at another step.")
            self.path, self.first_step, self._start = path, step, place.start._replace(step=step)
        own = [each for each in place.earlier if each.rank % rank.total == rank.number]
        self._space = RunSpace(path, self._limit, rank.total, own)
        for unfinished in path.glob(f"*/.*-rank{rank.number}.partial"):
            unfinished.unlink(missing_ok=True)
        self._journal = run_start.create_journal(place)

    def _delete(self, file: str) -> None:
        if file in self._listed:
            self._space.delete(file)

    def _beat(self) -> None:
        if self._journal is not None:
            os.utime(self._journal.fileno())

    def _end(self) -> None:
        if self._journal is not None:
            with self._journal, contextlib.suppress(OSError):
                self._append(End(self._last_step))

    def _append(self, entry: Entry) -> None:
        line = run_folder.to_line(entry)
        journal = self._opened()
        # A clip's entry has been counted with its file.
        if not isinstance(entry, SavedClip) and not self._make_room(len(line), None):
            return
        end = journal.tell()
        try:
            if journal.write(line) != len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            # Half a line would spoil the next one.
            journal.truncate(journal.seek(end))
            raise
        self._space.add_journal_bytes(len(line))

    def _opened(self) -> BinaryIO:
        if self._journal is None:
            raise errors.Error("Its journal is not open.")
        return self._journal

    def _write_clip(self, clip: SavedClip, data: Callable[[], bytes]) -> None:
        if not self._opened().tell():
            raise errors.Error("Its journal has not begun.")
        path = self.path / files.SHARED_MODELS / f"{self._model_name()}.zip"
        if not path.exists():
            if not self._make_room(len(self._zipped_model()), clip.why):
                return
            self._write_whole(path, self._zipped_model())
        if not self._make_room(len(data()) + len(run_folder.to_line(clip)), clip.why):
            return
        # The entry comes first, so that a kill leaves no clip that the journal lacks.
        if clip.file not in self._listed:
            self._append(clip)
            self._listed.add(clip.file)
        self._write_whole(self.path / CLIPS / clip.file, data())
        self._space.add_clip(clip, len(data()))

    def _write_whole(self, path: pathlib.Path, data: bytes) -> None:
        """Writes a file of the run. It appears only once it is whole."""
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_name(f".{path.stem}-rank{self._rank.number}.partial")
        try:
            unfinished.write_bytes(data)
            os.replace(unfinished, path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _make_room(self, size: int, why: str | None) -> bool:
        has_room = self._space.make_room(size, why)
        if not has_room:
            what = "its curves are" if why is None else f"some {why} clips are"
            self._faults.log_once(
                f"room for {why}",
                f"The log in {self.path} has reached its limit of {size_text(self._limit)}, "
                f"so {what} not saved. To keep more, raise log_limit.",
            )
        return has_room

"""Writes one rank's part of a run on a thread of its own, and keeps it within its limit."""

import concurrent.futures
import contextlib
import itertools
import os
import pathlib
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base.machine import size_text
from batchstudio.history import run_folder
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_files
from batchstudio.history.origin import Tags
from batchstudio.history.recording import writer
from batchstudio.history.recording.files import SHARED_MODELS
from batchstudio.history.run_folder import (
    DIP,
    INCIDENT,
    PERIODIC,
    End,
    Entry,
    Journal,
    SavedClip,
    Setup,
)
from batchstudio.probe import run_start
from batchstudio.probe.faults import Faults
from batchstudio.probe.settings import Rank

# A disk that takes longer than this for one job is taken to hang, and nobody waits for it.
_PATIENCE_SECONDS = 30.0
_MAX_QUEUED_BYTES = 256 << 20
# The curves and the incidents do not queue behind the other clips.
_URGENT, _ORDINARY, _LAST = range(3)
_ORDER_OF_DELETION = (PERIODIC, DIP, INCIDENT)
# This is for `run.json`.
_RESERVED_BYTES = 64

_Job = Callable[[], pathlib.Path | None]
_Written = concurrent.futures.Future[pathlib.Path | None]


class RunWriter:
    """The journal and the clips of one rank. Creating it makes the folder, or continues its run.

    Attributes:
        first_step: The step at which this part of the run begins.
    """

    def __init__(
        self, path: pathlib.Path, rank: Rank, every: int, limit: int, faults: Faults
    ) -> None:
        self.path = path
        self._rank = rank
        self._faults = faults
        self._journal, start, earlier = run_start.open_journal(path, rank, every)
        self.first_step = start.step
        own = [journal for journal in earlier if journal.rank % rank.total == rank.number]
        self._space = _Space(path, limit, rank.total, own)
        self._suffix = f"-rank{rank.number}" if rank.total > 1 else ""
        for unfinished in path.glob(f"*/.*-rank{rank.number}.partial"):
            unfinished.unlink()
        self._model_name = ""
        self._is_closed = False
        self._jobs = queue.PriorityQueue[tuple[int, int, _Job, _Written]]()
        self._numbers = itertools.count()
        self._unfinished: dict[_Written, int] = {}
        self.add(start)
        # It is a daemon, so that a disk which hangs cannot keep the trainer's process alive.
        threading.Thread(target=self._work, name="batchstudio log", daemon=True).start()

    def add(self, entry: Entry) -> None:
        """Queues an entry for the journal."""
        self._submit(lambda: self._append(entry), 0, _LAST if isinstance(entry, End) else _URGENT)

    def describe(self, model: mujoco.MjModel, tags: Tags) -> None:
        """Takes the model that the clips share, and the tags of the first step."""

        def append() -> None:
            self._model_name = model_files.fingerprint(model)
            self._append(Setup(self.first_step, self._model_name, tags))

        self._submit(append, 0, _URGENT)

    def add_clip(self, clip: SavedClip, rows: MemoryStore) -> _Written:
        """Queues a clip, and gives it its `file`. The result is its path, or None if not saved."""
        is_behind = sum(self._unfinished.copy().values()) > _MAX_QUEUED_BYTES
        if is_behind and clip.why != INCIDENT:
            self._faults.log_once(
                "a slow disk", f"The disk of {self.path} is too slow, so some clips are not saved."
            )
            return self._submit(lambda: None, 0, _URGENT)
        priority = _URGENT if clip.why == INCIDENT else _ORDINARY
        return self._submit(lambda: self._write_clip(clip, rows), rows.nbytes, priority)

    def wait(self, only: _Written | None = None) -> bool:
        """Waits for one clip, or for all that is queued. Returns False if the disk hangs."""
        return all(
            concurrent.futures.wait([each], _PATIENCE_SECONDS).done
            for each in (self._unfinished.copy() if only is None else [only])
        )

    def close(self, last_step: int) -> None:
        if self._is_closed:
            return
        self.add(End(last_step))
        self._is_closed = True
        if self.wait():
            self._journal.close()

    def _submit(self, job: _Job, size: int, priority: int) -> _Written:
        future = _Written()
        if self._is_closed:
            future.set_result(None)
            return future
        self._unfinished[future] = size
        self._jobs.put((priority, next(self._numbers), job, future))
        return future

    def _work(self) -> None:
        priority = _URGENT
        while priority != _LAST:
            try:
                priority, _, job, future = self._jobs.get(timeout=run_folder.HEARTBEAT_SECONDS)
            except queue.Empty:
                with contextlib.suppress(OSError):
                    os.utime(self._journal.fileno())
                continue
            result = None
            with self._faults.contained(f"write its log in {self.path}"):
                result = job()
            future.set_result(result)
            del self._unfinished[future]

    def _append(self, entry: Entry) -> None:
        line = run_folder.to_line(entry)
        if not self._make_room(len(line), None):
            return
        end = self._journal.tell()
        try:
            if self._journal.write(line) != len(line):
                raise errors.Error("The disk is full.")
        except (OSError, errors.Error):
            # Half a line would spoil the next one.
            self._journal.truncate(self._journal.seek(end))
            raise
        self._space.add_journal_bytes(len(line))

    def _write_clip(self, clip: SavedClip, rows: MemoryStore) -> pathlib.Path | None:
        # The many small files of a draft are kept off the run's disk, which may be a cluster's.
        with tempfile.TemporaryDirectory(prefix="batchstudio-") as temporary:
            scratch = pathlib.Path(temporary)
            if not self._write_model(rows.origin.models.nominal, scratch):
                return None
            env = f"-env{clip.envs[0]}" if clip.why == INCIDENT else ""
            clip = clip._replace(file=f"step{clip.step:09}-{clip.why}{env}{self._suffix}.zip")
            source, positions = scratch / clip.file, np.arange(len(rows.env_ids))
            writer.save(rows, source, rows.steps, positions, False, self._model_name)
            size = source.stat().st_size
            if not self._make_room(size + len(run_folder.to_line(clip)), clip.why):
                return None
            # The entry comes first, so that a kill leaves no clip that the journal lacks.
            self._append(clip)
            path = self._place(source, run_folder.CLIPS)
        self._space.add_clip(clip, size)
        return path

    def _write_model(self, model: mujoco.MjModel, scratch: pathlib.Path) -> bool:
        """Stores the model under its hash, unless the run has it. Returns whether it is there."""
        source = scratch / f"{self._model_name}.zip"
        if (self.path / SHARED_MODELS / source.name).exists():
            return True
        writer.save_model(model, source)
        if not self._make_room(source.stat().st_size, PERIODIC):
            return False
        self._place(source, SHARED_MODELS)
        return True

    def _place(self, source: pathlib.Path, subfolder: str) -> pathlib.Path:
        """Copies a file into the run. It appears there only once it is whole."""
        path = self.path / subfolder / source.name
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_name(f".{path.stem}-rank{self._rank.number}.partial")
        try:
            shutil.copyfile(source, unfinished)
            os.replace(unfinished, path)
        finally:
            unfinished.unlink(missing_ok=True)
        return path

    def _make_room(self, size: int, why: str | None) -> bool:
        has_room = self._space.make_room(size, why)
        if not has_room:
            what = "its curves are" if why is None else f"some {why} clips are"
            self._faults.log_once(
                f"room for {why}",
                f"The log in {self.path} has reached its limit of {size_text(self._space.limit)}, "
                f"so {what} not saved. To keep more, raise log_limit.",
            )
        return has_room


class _Space:
    """Keeps one rank within its share of the limit, by deleting the clips that are needed least.

    The ranks share the limit and the models' size equally.
    """

    def __init__(
        self, path: pathlib.Path, limit: int, ranks: int, earlier: Sequence[Journal]
    ) -> None:
        """Takes the journals of earlier parts of the run, whose clips this rank may delete."""
        self.limit = limit
        self._path = path
        self._ranks = ranks
        self._journal_bytes = sum(journal.path.stat().st_size for journal in earlier)
        # The step, the reason and the size of each clip, by its file.
        self._clips: dict[str, tuple[int, str, int]] = {}
        for entry in (entry for journal in earlier for entry in journal.entries):
            if isinstance(entry, SavedClip):
                with contextlib.suppress(FileNotFoundError):
                    self.add_clip(entry, (path / run_folder.CLIPS / entry.file).stat().st_size)

    def add_journal_bytes(self, size: int) -> None:
        self._journal_bytes += size

    def add_clip(self, clip: SavedClip, size: int) -> None:
        self._clips[clip.file] = clip.step, clip.why, size

    def make_room(self, size: int, why: str | None) -> bool:
        """Deletes clips until `size` more bytes fit, and returns False if they never would.

        A new clip takes the place only of clips that matter no more than it. An entry of the
        journal, for which `why` is None, may take that of any.
        """
        models = sum(each.stat().st_size for each in self._path.glob(f"{SHARED_MODELS}/[!.]*"))
        share = (self.limit - models - _RESERVED_BYTES) // self._ranks
        used = self._journal_bytes + sum(each for _, _, each in self._clips.values())
        kinds = _ORDER_OF_DELETION[: None if why is None else _ORDER_OF_DELETION.index(why) + 1]
        spare = sum(each for _, kind, each in self._clips.values() if kind in kinds)
        if used - spare + size > share:
            return False
        for kind in kinds:
            while used + size > share and (file := self._least_needed(kind, kind == why)):
                (self._path / run_folder.CLIPS / file).unlink(missing_ok=True)
                used -= self._clips.pop(file)[2]
        return True

    def _least_needed(self, why: str, is_replaced: bool) -> str | None:
        """Returns the clip of a kind whose neighbours are nearest to each other, if there is one.

        The first and the newest go last. `is_replaced` says that a newer one is coming.
        """
        clips = sorted((step, file) for file, (step, kind, _) in self._clips.items() if kind == why)
        if len(clips) < 3:
            return clips[-1 if is_replaced else 0][1] if clips else None
        gaps = [after[0] - before[0] for before, after in zip(clips, clips[2:], strict=False)]
        return clips[1 + gaps.index(min(gaps))][1]

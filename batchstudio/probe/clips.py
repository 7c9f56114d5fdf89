"""Copies clips out of a probe's ring, tags them and saves them. An incident is one kind."""

import dataclasses
import itertools
import os
import pathlib
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.origin import SETTINGS, IncidentMark
from batchstudio.history.recording import files, writer
from batchstudio.history.runs.run_folder import INCIDENT, SavedClip, SavedSetup
from batchstudio.history.store import Store
from batchstudio.probe.disk_queue import DiskJob, DiskQueue, Lane
from batchstudio.probe.faults import Faults
from batchstudio.probe.run_writer import QueuedClip, RunWriter
from batchstudio.probe.tags import Tagger

_Key = tuple[int, int]
"""An incident's step and its first env."""


class CopiedClip(NamedTuple):
    """A clip in memory, with its entry for a run's journal."""

    entry: SavedClip
    rows: MemoryStore


class IncidentFolder:
    """The folder of `incidents=`, in which each incident is a recording with its own model."""

    def __init__(self, path: pathlib.Path, name: str, faults: Faults) -> None:
        self.queue = DiskQueue(f"save an incident in {path}", faults)
        self._path = path
        self._prefix = re.sub(r"\W+", "-", name).strip("-") or "trainer"
        self._jobs: dict[_Key, DiskJob] = {}
        self._written: dict[_Key, pathlib.Path] = {}

    def add(self, clip: CopiedClip) -> DiskJob:
        key, rows = _key(clip.entry), clip.rows
        contents = self.queue.once(lambda: writer.in_memory(rows))

        def write() -> None:
            path = next(each for each in self._paths(key) if not os.path.lexists(each))
            writer.save_files(contents(), path)
            self._written[key] = path

        self._jobs[key] = self.queue.add(Lane.INCIDENT, write, rows.nbytes)
        return self._jobs[key]

    def path_of(self, entry: SavedClip) -> pathlib.Path:
        """Returns where an incident is, or where it is expected once the disk takes it."""
        return self._written.get(_key(entry)) or next(self._paths(_key(entry)))

    def remove(self, entry: SavedClip) -> None:
        def delete() -> None:
            if path := self._written.pop(_key(entry), None):
                shutil.rmtree(path, ignore_errors=True)

        if job := self._jobs.pop(_key(entry), None):
            self.queue.cancel(job)
            self.queue.add(Lane.REMOVAL, delete)

    def _paths(self, key: _Key) -> Iterator[pathlib.Path]:
        stem = f"{self._prefix}-env{key[1]}-step{key[0]}"
        yield self._path / f"{stem}.zarr"
        yield from (self._path / f"{stem}-{number}.zarr" for number in itertools.count(2))


class ClipSaver:
    """Copies and saves every clip of one probe: the periodic ones and the incidents."""

    def __init__(
        self, tagger: Tagger, run: RunWriter | None, incidents: IncidentFolder | None
    ) -> None:
        """Clips go to the `run`. An incident also goes to the folder `incidents`."""
        self.tagger = tagger
        self._run = run
        self._incidents = incidents
        self._has_saved = False
        self._in_run: dict[_Key, QueuedClip] = {}

    def copy(
        self,
        store: Store,
        why: str,
        window: range,
        positions: np.ndarray,
        score: float = 0.0,
        incident: IncidentMark | None = None,
        sample: Sequence[int] = (),
    ) -> CopiedClip:
        """Copies some envs' rows up to the end of `window`, the steps for which they were chosen.

        `positions` has the worst env first, and `score` is that env's. `sample` has the positions
        of further envs, which were drawn at random.
        """
        every = np.union1d(positions, sample).astype(int)
        rows = MemoryStore.copied(store, range(store.steps.start, window.stop), every)
        drawn = tuple(sorted(store.env_ids[list(sample)].tolist()))
        rows.origin = dataclasses.replace(
            rows.origin.at(window[-1]), incident=incident, sample=drawn
        )
        envs, tags = store.env_ids[positions].tolist(), dict(rows.origin.tags)
        # The journal has the settings once, and not with each clip.
        if isinstance(tags.get(SETTINGS), dict):
            del tags[SETTINGS]
        return CopiedClip(SavedClip(window[-1], why, tags, "", envs, score, window.start), rows)

    def save(self, clip: CopiedClip) -> pathlib.Path | None:
        """Saves a clip in the background. Of an incident, it returns the path.

        Training waits for an incident while the disk keeps up, since a trainer often dies soon
        after a NaN.
        """
        entry, rows = clip
        run, folder, path = self._run, self._incidents, None
        if run is not None and not self._has_saved:
            self._has_saved = True
            run.describe(rows.origin.models.nominal, self.tagger.progress(run.first_step))
        if run is not None:
            self._save_setup(run)
        queued = run and run.add_clip(entry, rows)
        if entry.why != INCIDENT:
            return None
        job = folder and folder.add(clip)
        if run and queued:
            self._in_run[_key(entry)], path = queued, queued.path
            run.queue.wait_for(queued.job)
        if folder and job:
            folder.queue.wait_for(job)
            path = folder.path_of(entry)
        return path

    def remove(self, entry: SavedClip) -> None:
        """Deletes an incident whose entry was given to `save`. It does not wait for the disk."""
        if self._run and (queued := self._in_run.pop(_key(entry), None)):
            self._run.remove(queued)
        if self._incidents is not None:
            self._incidents.remove(entry)

    def _save_setup(self, run: RunWriter) -> None:
        """Gives the journal what is new in the setup, such as a curriculum's changes."""
        setup, changes = self.tagger.take_for_journal()
        if setup is not None:
            run.add(SavedSetup(run.first_step, setup.to_json()))
        for change in changes:
            run.add(change)


def how_to_open(path: pathlib.Path, also_how_to_send: bool) -> str:
    """Returns the sentences that give the commands for a saved incident."""
    text = f"To see it: batchstudio replay {shlex.quote(str(path))}"
    # A folder of incidents has recordings with their own models.
    if not also_how_to_send or path.suffix != files.ZIP_SUFFIX:
        return text
    command = shlex.join(["batchstudio", "save", str(path), "--out", path.name])
    return f"`{command}` makes one file to send, with the model. {text}"


def _key(entry: SavedClip) -> _Key:
    return entry.step, entry.envs[0]

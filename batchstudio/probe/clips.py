"""Copies clips out of a probe's ring, tags them and saves them. An incident is one kind."""

import dataclasses
import itertools
import os
import pathlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.origin import IncidentMark
from batchstudio.history.recording import writer
from batchstudio.history.run_folder import INCIDENT, SavedClip
from batchstudio.history.store import Store
from batchstudio.probe.run_writer import RunWriter
from batchstudio.probe.tags import Tagger


class CopiedClip(NamedTuple):
    """A clip in memory, with its entry for a run's journal."""

    entry: SavedClip
    rows: MemoryStore


class ClipSaver:
    """Copies and saves every clip of one probe: the periodic ones, the dips and the incidents."""

    def __init__(
        self, tagger: Tagger, run: RunWriter | None, incidents: pathlib.Path | None, name: str
    ) -> None:
        """Clips go to the `run`. An incident also goes to the folder `incidents`, under `name`."""
        self.tagger = tagger
        self._run = run
        self._incidents = incidents
        self._has_saved = False
        self._prefix = re.sub(r"\W+", "-", name).strip("-") or "trainer"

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
        tags = self.tagger.of(window[-1])
        drawn = tuple(sorted(store.env_ids[list(sample)].tolist()))
        rows.origin = dataclasses.replace(rows.origin, incident=incident, sample=drawn, tags=tags)
        envs = store.env_ids[positions].tolist()
        return CopiedClip(SavedClip(window[-1], why, tags, "", envs, score, window.start), rows)

    def save(self, clip: CopiedClip) -> pathlib.Path | None:
        """Saves a clip in the background, unless it is an incident.

        Training waits for an incident, since a trainer often dies soon after a NaN. Its path is
        returned, if it could be saved.
        """
        entry, rows = clip
        if self._run is not None and not self._has_saved:
            self._has_saved = True
            tags = self.tagger.progress(self._run.first_step)
            self._run.describe(rows.origin.models.nominal, tags)
        written = self._run and self._run.add_clip(entry, rows)
        if entry.why != INCIDENT:
            return None
        path = written.result() if self._run and written and self._run.wait(written) else None
        if self._incidents is not None:
            stem = f"{self._prefix}-env{entry.envs[0]}-step{entry.step}"
            path = _free_path(self._incidents, stem)
            writer.save(rows, path, rows.steps, np.arange(len(entry.envs)), force=False)
        return path


def _free_path(folder: pathlib.Path, stem: str) -> pathlib.Path:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not os.path.lexists(path := folder / f"{name}.zarr"))

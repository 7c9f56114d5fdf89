"""Keeps one rank's files within its share of a run's limit, by deleting what is needed least."""

import contextlib
import math
import pathlib
from collections.abc import Sequence

import numpy as np

from batchstudio.history.recording.files import SHARED_MODELS
from batchstudio.history.runs.run_folder import CLIPS, DIP, INCIDENT, PERIODIC, Journal, SavedClip

_ORDER_OF_DELETION = (PERIODIC, DIP, INCIDENT)
# This is for `run.json`.
_RESERVED_BYTES = 64
# A score stands out if it is this many median deviations below the median of all.
_DEVIATIONS = 4
# The rest of the clips stay spread over the run, however many stand out.
_MAX_SHARE_OF_WORST = 0.75


class RunSpace:
    """Counts one rank's bytes. The ranks share the limit and the models' size equally."""

    def __init__(
        self, path: pathlib.Path, limit: int, ranks: int, earlier: Sequence[Journal]
    ) -> None:
        """Takes the journals of earlier parts of the run, whose clips this rank may delete."""
        self._path, self._limit, self._ranks = path, limit, ranks
        self._journal_bytes = sum(journal.path.stat().st_size for journal in earlier)
        # Each clip and its size, by its file.
        self._clips: dict[str, tuple[SavedClip, int]] = {}
        self._scores: list[float] = []
        self._last_size = 0
        for entry in (entry for journal in earlier for entry in journal.entries):
            if isinstance(entry, SavedClip):
                with contextlib.suppress(FileNotFoundError):
                    self.add_clip(entry, (path / CLIPS / entry.file).stat().st_size)

    def add_journal_bytes(self, size: int) -> None:
        self._journal_bytes += size

    def add_clip(self, clip: SavedClip, size: int) -> None:
        self._clips[clip.file], self._last_size = (clip, size), size
        if clip.why == PERIODIC:
            self._scores.append(clip.score)

    def delete(self, file: str) -> None:
        (self._path / CLIPS / file).unlink(missing_ok=True)
        self._clips.pop(file, None)

    def make_room(self, size: int, why: str | None) -> bool:
        """Deletes clips until `size` more bytes fit, and returns False if they never would.

        A new clip takes the place only of clips that matter no more than it. An entry of the
        journal, for which `why` is None, may take that of any but the newest incident. An incident
        is never refused, even if it does not fit.
        """
        models = sum(each.stat().st_size for each in self._path.glob(f"{SHARED_MODELS}/[!.]*"))
        share = (self._limit - models - _RESERVED_BYTES) // self._ranks
        kinds = _ORDER_OF_DELETION[: None if why is None else _ORDER_OF_DELETION.index(why) + 1]
        spare = {kind: self._of_kind(kind) for kind in kinds}
        newest = spare[INCIDENT].pop() if why is None and spare[INCIDENT] else None
        kept = self._used() - sum(self._clips[c.file][1] for own in spare.values() for c in own)
        if newest is not None and kept > share:
            # The curves go on beside an incident that is too large for the limit.
            return self._journal_bytes + size <= (self._limit - _RESERVED_BYTES) // self._ranks
        # The journal must not grow into the room that a first incident will need.
        reserve = self._last_size if why is None and newest is None else 0
        if kept + size + reserve > share and why != INCIDENT:
            return False
        for kind, clips in spare.items():
            while clips and self._used() + size > share:
                self.delete(clips.pop(self._least_needed(clips, kind == why)).file)
        return True

    def _used(self) -> int:
        return self._journal_bytes + sum(size for _, size in self._clips.values())

    def _of_kind(self, why: str) -> list[SavedClip]:
        clips = (clip for clip, _ in self._clips.values() if clip.why == why)
        return sorted(clips, key=lambda clip: clip.step)

    def _least_needed(self, clips: Sequence[SavedClip], is_replaced: bool) -> int:
        """Returns the index of the clip whose neighbours are nearest to each other.

        The first and the newest go late, and those of clearly bad intervals go last. `is_replaced`
        says that a newer clip is coming.
        """
        steps = [-math.inf, *(clip.step for clip in clips), math.inf]
        worst = self._worst(clips) if clips[0].why == PERIODIC else set()

        def need(index: int) -> tuple[float, ...]:
            badness = -clips[index].score if index in worst else -math.inf
            is_last = index == len(clips) - 1
            return badness, steps[index + 2] - steps[index], is_last != is_replaced

        return min(range(len(clips)), key=need)

    def _worst(self, clips: Sequence[SavedClip]) -> set[int]:
        """Returns the indices of the clips whose scores stand out from those of the run."""
        median = np.median(self._scores)
        bar = median - _DEVIATIONS * np.median(np.abs(np.array(self._scores) - median))
        order = sorted(range(len(clips)), key=lambda index: clips[index].score)
        most = math.ceil(_MAX_SHARE_OF_WORST * len(clips))
        return {index for index in order[:most] if clips[index].score < bar}

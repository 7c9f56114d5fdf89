"""Keeps a run's folder within its limit, by deleting the clips that are needed least."""

import contextlib
import pathlib
from collections.abc import Sequence

from batchstudio.history.recording.format import SHARED_MODELS
from batchstudio.history.runs import folder
from batchstudio.history.runs.entries import DIP, INCIDENT, PERIODIC, SavedClip
from batchstudio.history.runs.folder import Journal

_ORDER_OF_DELETION = (PERIODIC, DIP, INCIDENT)
# This is for `run.json`.
_RESERVED_BYTES = 64


class Space:
    """One rank's share of the limit. The ranks share the limit and the models' size equally."""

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
                    self.add_clip(entry, (path / folder.CLIPS / entry.file).stat().st_size)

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
                (self._path / folder.CLIPS / file).unlink(missing_ok=True)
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

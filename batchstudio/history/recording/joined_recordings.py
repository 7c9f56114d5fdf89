"""Joins the recordings that several processes made of one run."""

import itertools
from collections.abc import Sequence

import numpy as np

from batchstudio import errors
from batchstudio.history.origin import Origin
from batchstudio.history.recording.reader import RecordingStore
from batchstudio.history.store import JoinedStore, Request, merged


class JoinedRecordings(JoinedStore):
    """One store over each process's recording. It has the steps that all of them have."""

    rows_immutable = True

    def __init__(self, origin: Origin, parts: Sequence[RecordingStore]) -> None:
        """Takes the recordings in the order of their envs."""
        super().__init__(origin, parts, range(0), "disk")
        for before, after in itertools.pairwise(parts):
            pair = f"{before.folder} and {after.folder}"
            if before.env_ids[-1] >= after.env_ids[0]:
                raise errors.Error(f"The envs of {pair} overlap. Give each host's recording once.")
            for name in ("task", "backend", "dt", "seed"):
                if getattr(before.origin, name) != getattr(after.origin, name):
                    raise errors.Error(f"{pair} are not of one run: their {name} differs.")
            if before.layout.record != after.layout.record:
                raise errors.Error(f"{pair} are not of one run: their channels differ.")
        self.resume = parts[0].resume if all(part.resume for part in parts) else None
        self.refresh()
        if not self.steps:
            raise errors.Error("These recordings have no step in common. Open them one by one.")

    @property
    def fixed(self) -> bool:
        return all(part.fixed for part in self.parts)

    def refresh(self) -> None:
        with self.lock:
            for part in self.parts:
                part.refresh()
            self.steps = self.common_steps()

    def check(self) -> None:
        for part in self.parts:
            part.check()

    def health_bits(self) -> Request:
        return merged([part.health_bits() for part in self.parts], np.bitwise_or.reduce)

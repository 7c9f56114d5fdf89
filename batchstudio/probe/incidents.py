"""Saves an env's past the first time that it goes wrong, even if no viewer is attached."""

import collections
import itertools
import os
import pathlib
import re
import shlex
import threading
from typing import NamedTuple

import numpy as np

from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.recording import writer
from batchstudio.history.schema.state import Health
from batchstudio.history.store import Store
from batchstudio.probe.faults import LOG, Faults

_DIVERGED = 2


class Incident(NamedTuple):
    """An env's position in its store, and the step and the `Tape.severity` of its incident."""

    step: int
    position: int
    severity: int


def found_since(rows: np.ndarray, severity: np.ndarray, since: int, first: int) -> list[Incident]:
    """Returns the incidents from row `since` on, the earliest first. Row 0 is step `first`.

    The two arrays are a tape's `incident_rows` and `severity`.
    """
    positions = np.flatnonzero(rows >= max(since, 0)).tolist()
    return sorted(Incident(first + int(rows[at]), at, int(severity[at])) for at in positions)


class Incidents:
    """Writes each incident to a folder as a recording.

    The limit applies to divergences and to the other incidents separately, so that a frequent
    condition leaves room for a NaN. Training waits while one is written, since a trainer often
    dies soon after a NaN.
    """

    def __init__(self, folder: pathlib.Path, name: str, limit: int, faults: Faults) -> None:
        self._folder = folder
        self._limit = limit
        self._faults = faults
        self._prefix = re.sub(r"\W+", "-", name).strip("-") or "trainer"
        # The envs that have been saved, for each severity.
        self._saved: dict[int, set[int]] = collections.defaultdict(set)
        self._lock = threading.Lock()

    @property
    def wanted(self) -> bool:
        """Whether more incidents may be saved."""
        return any(len(self._saved[severity]) < self._limit for severity in (1, _DIVERGED))

    def save(self, store: Store, found: list[Incident]) -> None:
        """Saves the incidents that are new. After one has failed, it does not try the rest."""
        with self._lock, self._faults.contained("save an incident"):
            for step, position, severity in found:
                env, saved = int(store.env_ids[position]), self._saved[severity]
                if env in saved or len(saved) >= self._limit:
                    continue
                if step not in store.steps:
                    self._faults.log_once(
                        "a late incident",
                        f"batchstudio cannot save an incident. Env {env} had one at step {step}, "
                        "which had left the ring when the tape was answered. Raise history, or "
                        "call answer more often.",
                    )
                    continue
                past = MemoryStore.copied(
                    store, range(store.steps.start, step + 1), np.array([position])
                )
                path = self._write(past)
                saved.add(env)
                self._report(past, path, is_last=len(saved) == self._limit)

    def _write(self, past: MemoryStore) -> pathlib.Path:
        stem = f"{self._prefix}-env{past.env_ids[0]}-step{past.steps[-1]}"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        paths = (self._folder / f"{name}.zarr" for name in names)
        path = next(each for each in paths if not os.path.lexists(each))
        writer.save(past, path, past.steps, np.array([0]), force=False)
        return path

    def _report(self, past: MemoryStore, path: pathlib.Path, is_last: bool) -> None:
        step = past.steps[-1]
        health = Health(past.request(np.array([step]), np.array([0]), "health").result().item())
        words = ", ".join(str(bit.name).lower().replace("_", " ") for bit in health)
        LOG.warning(
            "Env %d %s at step %d.%s To see it: batchstudio replay %s",
            past.env_ids[0],
            f"turned unhealthy ({words})" if health else "met the condition",
            step,
            " No more incidents of this kind are saved." if is_last else "",
            shlex.quote(str(path)),
        )

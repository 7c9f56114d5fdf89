"""Saves an env's past the first time that it goes wrong, with nobody watching."""

import itertools
import os
import pathlib
import re
import shlex
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.recording import writer
from batchstudio.history.schema.state import DIVERGED, Health
from batchstudio.history.store import HostStore, Store
from batchstudio.probe.faults import LOG, Faults


def grade(health: Any, met: Any) -> Any:
    """Returns how grave a row is, or 0. An env's incident hides only those that are no graver."""
    return (health & DIVERGED != 0) * 1 + ((health != 0) | met)


class Incidents:
    """Training waits for each to be written, since a trainer often dies soon after a NaN."""

    def __init__(self, folder: pathlib.Path, name: str, most: int, faults: Faults) -> None:
        self._folder, self._most, self._faults = folder, most, faults
        self._prefix = re.sub(r"\W+", "-", name).strip("-") or "trainer"
        self._seen: set[tuple[int, int]] = set()
        self._lock = threading.Lock()

    @property
    def wanted(self) -> bool:
        return len(self._seen) < self._most

    def save(self, store: Store, found: Iterable[tuple[int, int]]) -> None:
        """Takes each env's position, and the step of its incident."""
        for position, step in found:
            env = int(store.env_ids[position])
            with self._lock, self._faults.contained("save an incident"):
                if not self.wanted:
                    return
                if step not in store.steps:
                    raise errors.Error(
                        f"Env {env} had one at step {step}, which had left the ring when the tape "
                        "was answered. Raise history, or call answer more often."
                    )
                health = (
                    store.request(np.array([step]), np.array([position]), "health").result().item()
                )
                if (kind := (env, grade(health, True))) not in self._seen:
                    self._seen.add(kind)
                    self._write(store, position, range(store.steps.start, step + 1), Health(health))

    def _write(self, store: Store, position: int, steps: range, health: Health) -> None:
        past, only = HostStore.copied(store, steps, np.array([position])), np.array([0])
        stem = f"{self._prefix}-env{past.env_ids[0]}-step{steps[-1]}"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        path = next(p for name in names if not os.path.lexists(p := self._folder / f"{name}.zarr"))
        writer.save(past, path, steps, only, force=False)
        words = ", ".join(str(bit.name).lower().replace("_", " ") for bit in health)
        LOG.warning(
            "Env %d %s at step %d.%s To see it: batchstudio replay %s",
            past.env_ids[0],
            f"turned unhealthy ({words})" if health else "met the condition",
            steps[-1],
            "" if self.wanted else " No more incidents are saved.",
            shlex.quote(str(path)),
        )

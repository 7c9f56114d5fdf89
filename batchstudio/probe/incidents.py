"""Saves an env's past the first time that it goes wrong, even if no viewer is attached."""

import itertools
import os
import pathlib
import re
import shlex
import threading
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.recording import writer
from batchstudio.history.schema.state import DIVERGED, Health
from batchstudio.history.store import Store
from batchstudio.probe.faults import LOG, Faults


def severity(health: jax.Array | int, met: jax.Array | bool) -> Any:
    """Returns a row's severity: 2 if it has diverged, 1 for any other incident, and otherwise 0.

    After an env's incident, only a more severe one counts as new. `met` is whether the row meets
    the user's condition. The result is an int for ints, and an array for arrays.
    """
    diverged = health & DIVERGED != 0
    is_incident = (health != 0) | met
    # Multiplying by 1 makes an integer, since the sum of two boolean arrays would be their `or`.
    return diverged * 1 + is_incident


class Incidents:
    """Writes each incident to a folder as a recording, up to a maximum number.

    Training waits while one is written, since a trainer often dies soon after a NaN.
    """

    def __init__(self, folder: pathlib.Path, name: str, most: int, faults: Faults) -> None:
        self._folder = folder
        self._max_incidents = most
        self._faults = faults
        self._prefix = re.sub(r"\W+", "-", name).strip("-") or "trainer"
        self._seen: set[tuple[int, int]] = set()
        self._lock = threading.Lock()

    @property
    def wanted(self) -> bool:
        """Whether more incidents may be saved."""
        return len(self._seen) < self._max_incidents

    def save(self, store: Store, found: Iterable[tuple[int, int]]) -> None:
        """Saves the incidents that are new. `found` has pairs of an env's position and a step."""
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
                incident = env, severity(health, True)
                if incident not in self._seen:
                    self._seen.add(incident)
                    self._write(store, position, range(store.steps.start, step + 1), Health(health))

    def _write(self, store: Store, position: int, steps: range, health: Health) -> None:
        past = MemoryStore.copied(store, steps, np.array([position]))
        stem = f"{self._prefix}-env{past.env_ids[0]}-step{steps[-1]}"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        paths = (self._folder / f"{name}.zarr" for name in names)
        path = next(each for each in paths if not os.path.lexists(each))
        writer.save(past, path, steps, np.array([0]), force=False)
        words = ", ".join(str(bit.name).lower().replace("_", " ") for bit in health)
        LOG.warning(
            "Env %d %s at step %d.%s To see it: batchstudio replay %s",
            past.env_ids[0],
            f"turned unhealthy ({words})" if health else "met the condition",
            steps[-1],
            "" if self.wanted else " No more incidents are saved.",
            shlex.quote(str(path)),
        )

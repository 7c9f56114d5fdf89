"""Saves an env's past the first time that it goes wrong, even if no viewer is attached."""

import collections
import dataclasses
import itertools
import os
import pathlib
import re
import shlex
import threading
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.checks import not_finite
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.origin import IncidentMark
from batchstudio.history.recording import writer
from batchstudio.history.schema import signals
from batchstudio.history.schema.state import Health
from batchstudio.history.store import Store
from batchstudio.probe.faults import LOG, Faults
from batchstudio.probe.run_log import RunLog
from batchstudio.probe.tags import Tagger

_BAD_NUMBER = 2
_MAX_ENVS = 8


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
    """Writes each incident as a recording, to a folder of incidents, to the log, or to both.

    The limit applies to bad numbers and to the other incidents separately, so that a frequent
    condition leaves room for a NaN. Bad numbers with one origin are one incident. Training waits
    while one is written, since a trainer often dies soon after a NaN.
    """

    def __init__(
        self,
        folder: pathlib.Path | None,
        log: RunLog | None,
        name: str,
        limit: int,
        tagger: Tagger,
        faults: Faults,
    ) -> None:
        self._folder = folder
        self._log = log
        self._tagger = tagger
        self._limit = limit
        self._faults = faults
        self._prefix = re.sub(r"\W+", "-", name).strip("-") or "trainer"
        # For each severity, the envs of each saved incident by its step and its first env.
        self._saved: dict[int, dict[tuple[int, int], list[int]]] = {1: {}, _BAD_NUMBER: {}}
        # The steps whose bad numbers have been dealt with. Another device may report them again.
        self._known_steps: set[int] = set()
        self._of_signal = collections.Counter[str]()
        self._lock = threading.Lock()

    @property
    def wanted(self) -> bool:
        """Whether more incidents may be saved."""
        return any(len(saved) < self._limit for saved in self._saved.values())

    def save(self, store: Store, found: list[Incident]) -> None:
        """Saves the incidents that are new. After one has failed, it does not try the rest."""
        with self._lock, self._faults.contained("save an incident"):
            for severity, step, positions in _by_origin(found):
                saved = self._saved[severity]
                used = {env for envs in saved.values() for env in envs}
                unsaved = [env for env in store.env_ids[positions].tolist() if env not in used]
                if not unsaved or len(saved) >= self._limit:
                    continue
                if step not in store.steps:
                    self._faults.log_once(
                        "a late incident",
                        f"batchstudio cannot save an incident. Env {unsaved[0]} had one at step "
                        f"{step}, which had left the ring when the tape was answered. Raise "
                        "history, or call answer more often.",
                    )
                elif severity != _BAD_NUMBER:
                    self._save_other(store, step, positions)
                elif step not in self._known_steps:
                    self._save_bad_number(store, step, positions, used)
                    self._known_steps.add(step)

    def _save_other(self, store: Store, step: int, position: np.ndarray) -> None:
        health = Health(store.request(np.array([step]), position, "health").result().item())
        words = ", ".join(str(bit.name).lower().replace("_", " ") for bit in health)
        what = f"turned unhealthy ({words})" if health else "met the condition"
        env, mark = int(store.env_ids[position[0]]), IncidentMark(step, 1, len(store.env_ids))
        self._keep(store, 1, [env], mark, f"Env {env} {what} at step {step}.")

    def _save_bad_number(
        self, store: Store, step: int, positions: np.ndarray, used: set[int]
    ) -> None:
        onset = not_finite.examine_onset(
            store, step, positions, not_finite.count_finite(store, step - 1)
        )
        earlier = [key for key in self._saved[_BAD_NUMBER] if store.steps.start <= key[0] < step]
        if onset.in_every_action and earlier:
            LOG.warning(
                "The actions of %d envs went bad at once at step %d. That most likely follows from "
                "the incident at step %d in env %d, and is not saved again.",
                *(onset.turned, step, *min(earlier)),
            )
            return
        text = f"Env {onset.envs[0]} turned unhealthy ({onset.bad}) at step {step}."
        # The physics may diverge for many reasons, but a signal has its one line of code.
        if onset.bad.kind != signals.STATE and onset.bad.channel is not None:
            self._of_signal[onset.bad.name] += 1
            if self._of_signal[onset.bad.name] > not_finite.MAX_OF_ONE_SIGNAL:
                return
            if self._of_signal[onset.bad.name] == not_finite.MAX_OF_ONE_SIGNAL:
                text += f" No more incidents of {onset.bad.name} are saved."
        if onset.turned > 1:
            text += f" {onset.turned} envs turned in that step."
        first, *others = onset.envs
        envs = [first, *(env for env in others if env not in used)][:_MAX_ENVS]
        mark = IncidentMark(step, onset.turned, onset.finite_before)
        self._keep(store, _BAD_NUMBER, envs, mark, text)

    def _keep(
        self, store: Store, severity: int, envs: list[int], mark: IncidentMark, text: str
    ) -> None:
        """Writes the past of some envs, and logs `text` with the command that opens it."""
        positions = np.searchsorted(store.env_ids, sorted(envs))
        past = MemoryStore.copied(store, range(store.steps.start, mark.step + 1), positions)
        tags = self._tagger.of(mark.step)
        past.origin = dataclasses.replace(past.origin, incident=mark, tags=tags)
        path = None if self._log is None else self._log.save_incident(past, envs)
        if self._folder is not None:
            path = _free_path(self._folder, f"{self._prefix}-env{envs[0]}-step{mark.step}")
            writer.save(past, path, past.steps, np.arange(len(envs)), force=False)
        saved = self._saved[severity]
        saved[mark.step, envs[0]] = envs
        if len(saved) == self._limit:
            text += " No more incidents of this kind are saved."
        if path is not None:
            text += f" To see it: batchstudio replay {shlex.quote(str(path))}"
        LOG.warning("%s", text)


def _free_path(folder: pathlib.Path, stem: str) -> pathlib.Path:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not os.path.lexists(path := folder / f"{name}.zarr"))


def _by_origin(found: list[Incident]) -> list[tuple[int, int, np.ndarray]]:
    """Returns each origin's severity, step and envs. Bad numbers of one step have one origin."""
    groups = collections.defaultdict(list)
    for step, position, severity in found:
        groups[severity, step, None if severity == _BAD_NUMBER else position].append(position)
    return [(severity, step, np.array(each)) for (severity, step, _), each in groups.items()]

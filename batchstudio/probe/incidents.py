"""Decides which of the envs that have gone wrong are saved as incidents."""

import collections
import shlex
import threading

import numpy as np

from batchstudio.analysis.checks import not_finite
from batchstudio.history.origin import IncidentMark
from batchstudio.history.run_folder import INCIDENT
from batchstudio.history.schema import signals
from batchstudio.history.schema.state import Health
from batchstudio.history.store import Store
from batchstudio.probe.clips import ClipSaver
from batchstudio.probe.faults import LOG, Faults

# The values of `Tape.severity`.
_OTHER, _BAD_NUMBER = 1, 2
_MAX_ENVS = 8


class Incidents:
    """Saves an env's past the first time that it goes wrong, even if no viewer is attached.

    The limit applies to bad numbers and to the other incidents separately, so that a frequent
    condition leaves room for a NaN. Bad numbers with one origin are one incident.
    """

    def __init__(self, clips: ClipSaver, limit: int, faults: Faults) -> None:
        self._clips = clips
        self._limit = limit
        self._faults = faults
        # For each severity, the envs of each saved incident by its step and its first env.
        self._saved: dict[int, dict[tuple[int, int], list[int]]] = {_OTHER: {}, _BAD_NUMBER: {}}
        # The steps whose bad numbers have been dealt with. Another device may report them again.
        self._known_steps: set[int] = set()
        self._of_signal = collections.Counter[str]()
        self._lock = threading.Lock()

    @property
    def has_room(self) -> bool:
        return any(len(saved) < self._limit for saved in self._saved.values())

    def save(
        self, store: Store, rows: np.ndarray, severities: np.ndarray, since: int, zero: int
    ) -> None:
        """Saves the new incidents from row `since` on. After one has failed, it tries no more.

        The two arrays are a tape's `incident_rows` and `severity`. Its row 0 is the step `zero`.
        """
        with self._lock, self._faults.contained("save an incident"):
            for severity, row, positions in _by_origin(rows, severities, since):
                step = zero + row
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
        self._keep(store, _OTHER, [env], mark, f"Env {env} {what} at step {step}.")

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
                *(onset.affected, step, *min(earlier)),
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
        if onset.affected > 1:
            text += f" {onset.affected} envs went bad in that step."
        first, *others = onset.envs
        envs = [first, *(env for env in others if env not in used)][:_MAX_ENVS]
        mark = IncidentMark(step, onset.affected, onset.finite_before)
        self._keep(store, _BAD_NUMBER, envs, mark, text)

    def _keep(
        self, store: Store, severity: int, envs: list[int], mark: IncidentMark, text: str
    ) -> None:
        """Writes the past of some envs, and logs `text` with the command that opens it."""
        positions, window = np.searchsorted(store.env_ids, envs), range(mark.step, mark.step + 1)
        path = self._clips.save(self._clips.copy(store, INCIDENT, window, positions, incident=mark))
        saved = self._saved[severity]
        saved[mark.step, envs[0]] = envs
        if len(saved) == self._limit:
            text += " No more incidents of this kind are saved."
        if path is not None:
            text += f" To see it: batchstudio replay {shlex.quote(str(path))}"
        LOG.warning("%s", text)


def _by_origin(
    rows: np.ndarray, severities: np.ndarray, since: int
) -> list[tuple[int, int, np.ndarray]]:
    """Returns the severity, the row and the envs of each origin, the earliest first.

    The bad numbers of one row have one origin.
    """
    groups = collections.defaultdict(list)
    for position in np.flatnonzero(rows >= max(since, 0)).tolist():
        row, severity = int(rows[position]), int(severities[position])
        groups[row, severity, None if severity == _BAD_NUMBER else position].append(position)
    ordered = sorted(groups.items(), key=lambda group: (group[0][0], group[1][0]))
    return [(severity, row, np.array(positions)) for (row, severity, _), positions in ordered]

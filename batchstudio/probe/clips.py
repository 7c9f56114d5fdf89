"""Copies clips out of a probe's ring, tags them and saves them. An incident is one kind."""

import collections
import dataclasses
import itertools
import json
import os
import pathlib
import re
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import not_finite
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.origin import TRAIN_STEP, WALL_TIME, IncidentMark, Tags
from batchstudio.history.recording import writer
from batchstudio.history.run_folder import INCIDENT, SavedClip
from batchstudio.history.schema import signals
from batchstudio.history.schema.arrays import to_numpy
from batchstudio.history.schema.json_text import Json
from batchstudio.history.schema.state import Health
from batchstudio.history.store import Store
from batchstudio.probe.faults import LOG, Faults
from batchstudio.probe.run_writer import RunWriter
from batchstudio.probe.settings import EnvDescription

# The values of `Tape.severity`.
_OTHER, _BAD_NUMBER = 1, 2
_MAX_ENVS = 8
_MAX_TAG_BYTES = 1 << 20
_MAX_TAGS, _MAX_TOTAL_BYTES = 1024, 4 << 20
# A dip is tagged some hundred steps after it began.
_KEPT_TRAIN_STEPS = 4096


class Tagger:
    """Gives the tags of a step: the task's, the trainer's progress, and above all the user's."""

    def __init__(self, faults: Faults) -> None:
        self._of_task: dict[str, Json] = {}
        self._train_step: Callable[[int], int | None] = lambda _: None
        self._checkpoints: Callable[[], Iterable[pathlib.Path]] = tuple
        self._faults = faults
        self._users: Tags = {}
        # The user's recent values of `train_step`, each with the first step that it holds for.
        self._train_steps = collections.deque[tuple[int, Json]](maxlen=_KEPT_TRAIN_STEPS)

    def describe(self, env: EnvDescription) -> None:
        self._of_task = {"task": env.task_name}
        if env.action_repeat is not None:
            self._of_task["action_repeat"] = env.action_repeat
        if env.settings is not None:
            with self._faults.contained("keep the task's settings"):
                self._of_task["settings"] = _as_json("Each setting", env.settings)

    def follow(
        self,
        train_step: Callable[[int], int | None] | None,
        checkpoints: Callable[[], Iterable[pathlib.Path]] | None,
    ) -> None:
        """Takes the functions that `Recorder.follow` describes."""
        self._train_step = train_step or self._train_step
        self._checkpoints = checkpoints or self._checkpoints

    def add(self, given: Mapping[str, object], step: int) -> None:
        """Takes the user's tags, which hold from a step on. None removes one."""
        checked = {name: _as_json(f"The tag {name}", value) for name, value in given.items()}
        merged = {**self._users, **checked, TRAIN_STEP: None}
        users = {name: value for name, value in merged.items() if value is not None}
        # A trainer may give its count at every step, and the other tags can be large.
        has_others = any(name != TRAIN_STEP for name in checked)
        if len(users) > _MAX_TAGS or (has_others and len(json.dumps(users)) > _MAX_TOTAL_BYTES):
            raise errors.Error(
                f"A probe keeps up to {_MAX_TAGS:,} tags, of 4 MiB in all. Remove some by setting "
                "them to None, or save them to a file and give its path."
            )
        if TRAIN_STEP in checked:
            self._train_steps.append((step, checked[TRAIN_STEP]))
        self._users = users

    def progress(self, step: int) -> Tags:
        """Returns the wall time, in seconds since 1970, and the trainer's own count of steps."""
        found: dict[str, Json] = {WALL_TIME: round(time.time(), 3)}
        with self._faults.contained("read the trainer's count of steps"):
            given = self._given_train_step(step)
            found[TRAIN_STEP] = self._train_step(step) if given is None else given
        return {name: value for name, value in found.items() if value is not None}

    def of(self, step: int) -> Tags:
        found = {**self._of_task, **self.progress(step)}
        with self._faults.contained("find the newest checkpoint"):
            if paths := list(self._checkpoints()):
                found["checkpoint"] = str(max(paths, key=lambda p: (p.stat().st_mtime_ns, p)))
        return {**found, **self._users}

    def _given_train_step(self, step: int) -> Json:
        given = self._train_steps.copy()
        oldest = given[0][1] if given else None
        return next((value for since, value in reversed(given) if since <= step), oldest)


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
        self._prefix = re.sub(r"\W+", "-", name).strip("-") or "trainer"

    def copy(
        self,
        store: Store,
        why: str,
        window: range,
        positions: np.ndarray,
        score: float = 0.0,
        incident: IncidentMark | None = None,
    ) -> CopiedClip:
        """Copies some envs' rows up to the end of `window`, the steps for which they were chosen.

        `positions` has the worst env first, and `score` is that env's.
        """
        rows = MemoryStore.copied(store, range(store.steps.start, window.stop), np.sort(positions))
        tags = self.tagger.of(window[-1])
        are_picked = incident is None and len(positions) < len(store.env_ids)
        rows.origin = dataclasses.replace(
            rows.origin, incident=incident, envs_are_picked=are_picked, tags=tags
        )
        envs = store.env_ids[positions].tolist()
        return CopiedClip(SavedClip(window[-1], why, tags, "", envs, score, window.start), rows)

    def save(self, clip: CopiedClip) -> pathlib.Path | None:
        """Saves a clip in the background, unless it is an incident.

        Training waits for an incident, since a trainer often dies soon after a NaN. Its path is
        returned, if it could be saved.
        """
        entry, rows = clip
        written = self._run and self._run.add_clip(entry, rows)
        if entry.why != INCIDENT:
            return None
        path = written.result() if self._run and written and self._run.wait(written) else None
        if self._incidents is not None:
            stem = f"{self._prefix}-env{entry.envs[0]}-step{entry.step}"
            path = _free_path(self._incidents, stem)
            writer.save(rows, path, rows.steps, np.arange(len(entry.envs)), force=False)
        return path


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


def _free_path(folder: pathlib.Path, stem: str) -> pathlib.Path:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not os.path.lexists(path := folder / f"{name}.zarr"))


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


def _as_json(what: str, value: object) -> Json:
    """Returns a copy of a value as plain data. It may have paths, and arrays of any library."""

    def plain(other: object) -> Json:
        if isinstance(other, os.PathLike):
            return os.fsdecode(other)
        if hasattr(other, "shape"):
            return to_numpy(other).tolist()
        if isinstance(other, Mapping):
            return dict(other)
        raise TypeError(f"It has a {type(other).__name__}.")

    try:
        text = json.dumps(value, default=plain)
    except Exception as error:
        raise errors.Error(
            f"{what} must be text, a number, a path, or a list or dict of those. {error}"
        ) from error
    if len(text) > _MAX_TAG_BYTES:
        raise errors.Error(f"{what} is larger than 1 MiB. Save it to a file, and give the path.")
    return json.loads(text)

"""`Tagger`, which knows what training was doing at each step: its settings and its progress."""

import collections
import dataclasses
import itertools
import json
import os
import pathlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from batchstudio import errors
from batchstudio.history.origin import SETTINGS, TRAIN_STEP, WALL_TIME, Tags
from batchstudio.history.schema.arrays import to_numpy
from batchstudio.history.schema.json_text import Json
from batchstudio.history.setup import Change, Settings, TrainingSetup
from batchstudio.probe import configs
from batchstudio.probe.disk_queue import DiskQueue, Lane
from batchstudio.probe.faults import Faults
from batchstudio.probe.settings import EnvDescription, channel_names

_MAX_TAG_BYTES = 1 << 20
_MAX_TAGS, _MAX_TOTAL_BYTES = 1024, 4 << 20
# A clip or a point is tagged up to a ring's length after its step.
_KEPT_TRAIN_STEPS = 4096
# A setting that is annealed may change at every step, so the changes of each setting are limited.
_KEPT_CHANGES = 4096  # in memory
_CHANGES_OF_ROWS = 256  # in a recording
_CHANGES_OF_JOURNAL = 16  # in a run's journal, from one clip to the next


class Tagger:
    """Gives the tags of a step: the task's, the trainer's progress, and above all the user's.

    Attributes:
        invocation: Returns the setup's command, folder and commit.
        first_step: The step of the first row. What is set until then is no change.
        version: How many times the user's tags or the settings have been given.
    """

    def __init__(self, faults: Faults) -> None:
        self.invocation: Callable[[], TrainingSetup] = TrainingSetup
        self.first_step = self.version = 0
        self._of_task: dict[str, Json] = {}
        self._train_step: Callable[[int], int | None] = lambda _: None
        self._checkpoints: Callable[[], Iterable[pathlib.Path]] = tuple
        self._searches: DiskQueue | None = None
        self._checkpoint: Tags = {}
        self._faults = faults
        self._users: Tags = {}
        self._timed = -1, 0.0
        # The user's recent values of `train_step`, each with the first step that it holds for.
        self._train_steps = collections.deque[tuple[int, Json]](maxlen=_KEPT_TRAIN_STEPS)
        self._policy_obs: tuple[str, ...] = ()
        self._lock = threading.RLock()
        self._settings: dict[str, Json] = {}
        self._changes: dict[str, collections.deque[Change]] = {}
        # The setup that the journal has, and the newest change of each setting in it.
        self._journal_setup = TrainingSetup()
        self._journal_changes: dict[str, Change] = {}

    def describe(self, env: EnvDescription) -> None:
        self._of_task = {"task": env.task_name}
        if env.action_repeat is not None:
            self._of_task["action_repeat"] = env.action_repeat
        self._policy_obs = channel_names(env.policy_obs) or self._policy_obs
        if env.settings is not None:
            with self._faults.contained("keep the task's settings"):
                self.add({SETTINGS: env.settings}, self.first_step)

    def follow(
        self,
        train_step: Callable[[int], int | None] | None,
        checkpoints: Callable[[], Iterable[pathlib.Path]] | None,
    ) -> None:
        """Takes the functions that `Recorder.follow` describes."""
        self._train_step = train_step or self._train_step
        if checkpoints is not None:
            self._checkpoints = checkpoints
            self._searches = self._searches or DiskQueue("find the newest checkpoint", self._faults)

    def add(self, given: Mapping[str, object], step: int) -> None:
        """Takes the user's tags, which hold from a step on. None removes one."""
        given = dict(given)
        policy_obs = channel_names(given.pop("policy_obs", self._policy_obs))
        settings = configs.flattened(given[SETTINGS]) if SETTINGS in given else {}
        # One value, such as the path of a config, is a tag like any other.
        if SETTINGS in given and settings.pop("", {}) == {}:
            given[SETTINGS] = None
        checked = {name: _as_json(f"The tag {name}", value) for name, value in given.items()}
        merged = {**self._users, **checked, TRAIN_STEP: None}
        users = {name: value for name, value in merged.items() if value is not None}
        # A trainer may give its count at every step, and the other tags can be large.
        has_others = list(checked) != [TRAIN_STEP]
        if len(users) > _MAX_TAGS or (has_others and len(json.dumps(users)) > _MAX_TOTAL_BYTES):
            raise errors.Error(
                f"A probe keeps up to {_MAX_TAGS:,} tags, of 4 MiB in all. Remove some by setting "
                "them to None, or save them to a file and give its path."
            )
        if TRAIN_STEP in checked:
            self._train_steps.append((step, checked[TRAIN_STEP]))
        self._users, self._policy_obs = users, policy_obs
        if has_others:
            self.set(settings, step)

    def set(self, settings: Settings, step: int) -> None:
        """Gives some settings their values from a step on. The others stay as they are."""
        with self._lock:
            self.version += 1
            for key, new in settings.items():
                change = Change(step, key, self._settings.get(key, new), new)
                if step > self.first_step and change.differs:
                    kept = self._changes.setdefault(key, collections.deque(maxlen=_KEPT_CHANGES))
                    kept.append(change)
                self._settings[key] = new

    def progress(self, step: int) -> Tags:
        """Returns the wall time, in seconds since 1970, and the trainer's own count of steps."""
        # The last row of a trainer that has stopped keeps its time, however often it is read.
        timed_step, seconds = self._timed
        if step != timed_step:
            seconds = round(time.time(), 3)
            self._timed = step, seconds
        found: dict[str, Json] = {WALL_TIME: seconds}
        with self._faults.contained("read the trainer's count of steps"):
            given = self._given_train_step(step)
            found[TRAIN_STEP] = self._train_step(step) if given is None else given
        return {name: value for name, value in found.items() if value is not None}

    def at(self, step: int) -> tuple[Tags, TrainingSetup]:
        """Returns the tags and the setup of some rows that end at a step."""
        changes = []
        with self._lock:
            for kept in self._changes.values():
                changes += [each for each in kept if each.step <= step][-_CHANGES_OF_ROWS:]
                changes += [each for each in kept if each.step > step]
            setup = self._setup().after(changes).at(step)
        found = {**self._of_task, **self.progress(step)}
        if setup.settings:
            found[SETTINGS] = setup.settings
        if self._searches is not None:
            # The checkpoints are often on the log's disk, which may hang.
            self._searches.wait_for(self._searches.add(Lane.CLIP, self._find_checkpoint))
        found |= self._checkpoint
        return {**found, **self._users}, setup

    def take_for_journal(self) -> tuple[TrainingSetup | None, list[Change]]:
        """Returns what is new since the last call: the setup, and the changes of its settings.

        The setup is new only if it has gained something that changes do not tell.
        """
        changes = []
        with self._lock:
            for key, kept in self._changes.items():
                written = self._journal_changes.get(key)
                new = list(itertools.takewhile(lambda c, w=written: c is not w, reversed(kept)))
                changes += _thinned(new[::-1])
                self._journal_changes[key] = kept[-1]
            setup = self._setup()
            outline = dataclasses.replace(setup, settings=dict.fromkeys(setup.settings))
            is_new, self._journal_setup = outline != self._journal_setup, outline
        return setup if is_new else None, changes

    def close(self) -> None:
        if self._searches is not None:
            self._searches.stop()

    def _find_checkpoint(self) -> None:
        with self._faults.contained("find the newest checkpoint"):
            if paths := list(self._checkpoints()):
                newest = max(paths, key=lambda path: (path.stat().st_mtime_ns, path))
                self._checkpoint = {"checkpoint": str(newest)}

    def _setup(self) -> TrainingSetup:
        return dataclasses.replace(
            self.invocation(), policy_obs=self._policy_obs, settings=dict(self._settings)
        )

    def _given_train_step(self, step: int) -> Json:
        given = self._train_steps.copy()
        oldest = given[0][1] if given else None
        return next((value for since, value in reversed(given) if since <= step), oldest)


def _thinned(changes: list[Change]) -> list[Change]:
    """Joins one setting's changes, if they are many. The first and the last keep their steps."""
    if len(changes) <= _CHANGES_OF_JOURNAL:
        return changes
    last = _CHANGES_OF_JOURNAL - 1
    kept = [changes[index * (len(changes) - 1) // last] for index in range(last + 1)]
    return [kept[0], *(each._replace(old=before.new) for before, each in itertools.pairwise(kept))]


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

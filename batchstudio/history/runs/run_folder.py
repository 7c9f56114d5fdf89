"""A run's folder: its files, and the entries of the journals in which a probe lists its events."""

import base64
import fcntl
import json
import os
import pathlib
import re
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.origin import Tags
from batchstudio.history.recording import files
from batchstudio.history.schema import json_text
from batchstudio.history.schema.json_text import Json
from batchstudio.history.setup import Change, TrainingSetup

FORMAT = 2
MARKER, CLIPS = "run.json", "clips"

PERCENTILES = (5, 50, 95)
LEARNER = "learner/"
"""The start of the names of the learner's curves."""
PERIODIC, DIP, INCIDENT = "periodic", "dip", "incident"
REWARD, LOW_TAIL, FAILURES, EPISODE_LENGTH = "reward", "low tail", "failures", "episode length"
"""The signals that can have a dip. Only a run of format 1 has dips of the last."""

BeforeAndDuring = Mapping[str, Sequence[float]]
"""Some means by their names, each before a dip and during it."""

_JOURNALS = "journals"
_KEY = "batchstudio_run"
_JOURNAL_NAME = re.compile(r"part(\d{1,9})-rank(\d{1,9})of(\d{1,9})\.jsonl")
HEARTBEAT_SECONDS = 5.0
"""How often a trainer touches its journal, since another machine may not see its lock."""
# After this silence, a trainer on another machine counts as dead. Format 1 had no heartbeat.
_SILENT_SECONDS, _SILENT_SECONDS_OF_FORMAT_1 = 60.0, 3600.0
_TAIL_BYTES = 4096


class Start(NamedTuple):
    """The first entry of a journal.

    Attributes:
        host: The name of the machine that writes it.
        job: What the launcher has told all the ranks of its job. It is "" in format 1.
        tries: How many times torchrun had restarted the job on that machine.
    """

    step: int
    host: str
    job: str = ""
    tries: str = ""


class FirstStep(NamedTuple):
    """The hash of a rank's model, and the tags of its first step. It precedes the first clip."""

    step: int
    model: str
    tags: Tags


class SavedSetup(NamedTuple):
    """A rank's `TrainingSetup`, without its changes, each of which is an entry of its own.

    It is written again only if it gains something. So the entries of clips need not have settings.
    """

    step: int
    setup: Mapping[str, Json]


class Point(NamedTuple):
    """One point of the curves.

    Attributes:
        step: The last step that it covers.
        rows: How many steps it covers.
        tags: The wall time and the trainer's own step.
        curves: For each curve, the `PERCENTILES` over the envs of each env's mean. A curve is left
            out if no value was finite.
        episodes: How many episodes have ended, by their reasons.
        samples: With several ranks, for each curve: how many envs had a mean, and `packed` evenly
            spaced quantiles of those. Percentiles alone could not be merged.
        envs: How many envs its rank has, or 0 if the journal does not say.
        fine: The `packed` arrays of `fine_curves`. Format 1 has none.
    """

    step: int
    rows: int
    tags: Tags
    curves: Mapping[str, Sequence[float]]
    episodes: Mapping[str, int]
    samples: Mapping[str, tuple[int, str]]
    envs: int = 0
    fine: Mapping[str, str] = {}


class LateUpdate(NamedTuple):
    """The learner's curves of the last point, with the update that came after the last row."""

    step: int
    curves: Mapping[str, Sequence[float]]


class SavedClip(NamedTuple):
    """One rank's clip. It counts only while its file exists.

    Attributes:
        step: Its last step.
        why: `PERIODIC` or `INCIDENT`. In format 1, it may be `DIP`.
        file: The name of its recording.
        envs: Its envs, the worst first.
        score: How it did against the steps before it. The lowest is the worst, and from -1 down it
            stood out.
        focus: The step at which to begin to look.
        rows: How many steps it has, or 1 if the journal does not say.
        reward: The mean reward of its worst env, over the steps for which that was chosen.
    """

    step: int
    why: str
    tags: Tags
    file: str
    envs: Sequence[int]
    score: float
    focus: int
    rows: int = 1
    reward: float = 0.0


class Dip(NamedTuple):
    """A stretch in which the batch, or a part of it, did clearly worse than before.

    `dips.found_in` finds them when a run is read. Only a journal of format 1 lists them, each when
    it was noticed and again when it was over.

    Attributes:
        step: Its first step.
        last: Its last step so far.
        noticed: The step of its clip, if it has one.
        tags: The tags of its first step.
        signal: `REWARD`, `LOW_TAIL`, `FAILURES` or `EPISODE_LENGTH`.
        level: The signal's level before it.
        value: The signal's mean during it.
        has_recovered: Whether the signal has come back.
        env: The env that did worst in its clip.
        terms: The reward's terms.
        reasons: The episodes that ended for each reason, in 1,000 steps of one env.
        descent: How many steps it took to reach its depth.
    """

    step: int
    last: int
    noticed: int | None
    tags: Tags
    signal: str
    level: float
    value: float
    has_recovered: bool
    env: int | None
    terms: BeforeAndDuring
    reasons: BeforeAndDuring
    descent: int = 0


class End(NamedTuple):
    """The last entry of a journal whose probe was closed."""

    step: int


Entry = Start | FirstStep | SavedSetup | Change | Point | LateUpdate | SavedClip | Dip | End
_KINDS = {
    Start: "start",
    FirstStep: "setup",
    SavedSetup: "config",
    Change: "change",
    Point: "point",
    LateUpdate: "late_update",
    SavedClip: "clip",
    Dip: "dip",
    End: "end",
}


class Journal:
    """The entries that one rank has written, between a start of training and its end.

    Each is one line of JSON.

    Attributes:
        part: How many times the run had been resumed.
        rank: The process's number, among `ranks` of them.
        num_damaged: How many lines could not be read. A last line that is cut short does not count.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self.part, self.rank, self.ranks = map(int, _JOURNAL_NAME.findall(path.name)[0])
        self.entries: list[Entry] = []
        self.num_damaged = 0
        self._offset = 0
        self._tail = b""

    def refresh(self) -> "Journal":
        """Reads the lines that have been added, and returns this journal."""
        with self.path.open("rb") as file:
            # A journal only grows, and its entries have the time. So another run's differs here.
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:
                raise errors.Error(
                    f"The run {self.path.parents[1]} was replaced while it was open. Open it again."
                )
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._tail = (self._tail + line)[-_TAIL_BYTES:]
                try:
                    if (entry := _from_line(line)) is not None:
                        self.entries.append(entry)
                except ValueError:
                    self.num_damaged += 1
        return self

    @property
    def start(self) -> Start | None:
        return self.entries[0] if self.entries and isinstance(self.entries[0], Start) else None

    @property
    def is_locked(self) -> bool:
        with self.path.open("rb") as file:
            return not try_lock(file)

    @property
    def is_live(self) -> bool:
        """Whether its trainer is still running, as far as can be told."""
        if self.entries and isinstance(self.entries[-1], End):
            return False
        if self.is_locked:
            return True
        if self.start is None or self.start.host == socket.gethostname():
            return False
        patience = _SILENT_SECONDS if self.start.job else _SILENT_SECONDS_OF_FORMAT_1
        return time.time() - self.path.stat().st_mtime < patience


def is_marked(folder: pathlib.Path) -> bool:
    """Returns whether a probe has kept a run in a folder. Raises `Error` if it cannot be read."""
    marker = folder / MARKER
    try:
        version = json.loads(marker.read_bytes())[_KEY]
    except PermissionError as error:
        raise errors.Error(f"Cannot read {folder}: {error.strerror}.") from error
    except (OSError, ValueError, KeyError, TypeError):
        # The journals are the run. The marker only lets it be found before there is one.
        return any(_JOURNAL_NAME.fullmatch(each.name) for each in folder.glob(f"{_JOURNALS}/*"))
    if version not in range(1, FORMAT + 1):
        raise errors.Error(
            f"{folder} is a run of format {version}, and this batchstudio reads up to format "
            f"{FORMAT}. Install a newer batchstudio to open it."
        )
    return True


def check_target(folder: pathlib.Path) -> None:
    """Raises `Error` if a run cannot be kept or continued at a path."""
    if folder.exists() and not folder.is_dir():
        raise errors.Error(f"A log needs a folder, and {folder} is a file.")
    if (folder / files.METADATA).exists():
        raise errors.Error(f"{folder} is a recording. Give the log a folder of its own.")
    if not is_marked(folder) and (folder / MARKER).exists() and (folder / MARKER).stat().st_size:
        raise errors.Error(f"{folder} has another program's {MARKER}. Give the log another folder.")


def create(folder: pathlib.Path) -> None:
    """Makes a run's folder. A run of an earlier format is given this one."""
    (folder / _JOURNALS).mkdir(parents=True, exist_ok=True)
    marker, text = folder / MARKER, json.dumps({_KEY: FORMAT}).encode()
    if is_marked(folder) and marker.exists() and marker.read_bytes() == text:
        return
    # The other ranks may be reading it.
    draft = folder / f".{secrets.token_hex(6)}.partial"
    try:
        draft.write_bytes(text)
        os.replace(draft, marker)
    finally:
        draft.unlink(missing_ok=True)


def journal_path(folder: pathlib.Path, part: int, rank: int, ranks: int) -> pathlib.Path:
    return folder / _JOURNALS / f"part{part}-rank{rank}of{ranks}.jsonl"


def journal_paths(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(
        path for path in folder.glob(f"{_JOURNALS}/*") if _JOURNAL_NAME.fullmatch(path.name)
    )


def try_lock(file: IO[bytes]) -> bool:
    """Locks a journal while it is open. Returns False if its trainer has the lock."""
    try:
        # A reader takes a shared lock, and only for a moment.
        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        # Some cluster file systems have no locks.
        pass
    return True


def to_line(entry: Entry) -> bytes:
    fields = {"kind": _KINDS[type(entry)], **entry._asdict()}
    return json_text.for_file(fields).encode() + b"\n"


def packed(values: np.ndarray) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(values.astype("<f4").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").astype(float)


def _from_line(line: bytes) -> Entry | None:
    """Undoes `to_line`. Raises `ValueError` for a line that is damaged.

    It returns None for a kind of entry that a later version has added. A change that this version
    could not do without raises the run's format instead.
    """
    try:
        stored = json_text.from_file(line)
        is_unknown = isinstance(stored["kind"], str) and stored["kind"] not in _KINDS.values()
        return None if is_unknown else _entry(stored)
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(repr(error)) from error


def _entry(stored: dict[str, Any]) -> Entry:
    step, tags = _step(stored["step"]), dict(stored.get("tags", {}))
    match stored["kind"]:
        case "start":
            job, tries = str(stored.get("job", "")), str(stored.get("tries", ""))
            return Start(step, str(stored["host"]), job, tries)
        case "setup":
            return FirstStep(step, str(stored["model"]), tags)
        case "config":
            return SavedSetup(step, TrainingSetup.from_json(stored["setup"]).to_json())
        case "change":
            return Change(step, str(stored["key"]), stored["old"], stored["new"])
        case "point":
            curves = _lists(stored["curves"], len(PERCENTILES))
            episodes = {name: int(count) for name, count in stored["episodes"].items()}
            samples = {
                name: (_step(n), packed(unpacked(text)))
                for name, (n, text) in stored["samples"].items()
            }
            envs, fine = _step(stored.get("envs", 0)), dict(stored.get("fine", {}))
            if len({len(unpacked(text)) for text in fine.values()}) > 1:
                raise ValueError("the fine curves differ in length")
            return Point(step, int(stored["rows"]), tags, curves, episodes, samples, envs, fine)
        case "late_update":
            return LateUpdate(step, _lists(stored["curves"], len(PERCENTILES)))
        case "clip":
            why, file, envs = stored["why"], stored["file"], list(map(_step, stored["envs"]))
            # The name must not lead out of the folder, since a writer deletes old clips.
            if why in (PERIODIC, DIP, INCIDENT) and envs and re.fullmatch(r"[\w-]+\.zip", file):
                score, focus = float(stored["score"]), _step(stored["focus"])
                rows, reward = _step(stored.get("rows", 1)), float(stored.get("reward", 0))
                return SavedClip(step, why, tags, file, envs, score, focus, rows, reward)
        case "dip":
            return Dip(
                step,
                _step(stored["last"]),
                _step(stored["noticed"]),
                tags,
                str(stored["signal"]),
                float(stored["level"]),
                float(stored["value"]),
                bool(stored["has_recovered"]),
                _step(stored["env"]),
                _lists(stored["terms"], 2),
                _lists(stored["reasons"], 2),
            )
        case "end":
            return End(step)
    raise ValueError("an entry that cannot be right")


def _step(value: Json) -> int:
    if type(value) is not int or not 0 <= value < 2**48:
        raise ValueError(f"{value!r} is no index")
    return value


def _lists(stored: Mapping[str, Sequence[float]], length: int) -> dict[str, list[float]]:
    if any(len(values) != length for values in stored.values()):
        raise ValueError("a list has the wrong length")
    return {name: list(map(float, values)) for name, values in stored.items()}

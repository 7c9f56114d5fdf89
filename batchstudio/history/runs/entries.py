"""The entries of a run's journal. Each is stored as one line of JSON."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio.history.origin import Tags
from batchstudio.history.schema import json_text
from batchstudio.history.schema.json_text import Json

PERCENTILES = (5, 50, 95)
PERIODIC, DIP, INCIDENT = "periodic", "dip", "incident"
REWARD, EPISODE_LENGTH = "reward", "episode length"
"""The signals that can have a dip."""
TRAIN_STEP, WALL_TIME = "train_step", "wall_time"

Changes = Mapping[str, Sequence[float]]
"""Some means by their names, each before a dip and during it."""


class Start(NamedTuple):
    """The first entry of a journal. `host` is the name of the machine that writes it."""

    step: int
    host: str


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
    """

    step: int
    rows: int
    tags: Tags
    curves: Mapping[str, Sequence[float]]
    episodes: Mapping[str, int]
    samples: Mapping[str, tuple[int, str]]
    envs: int = 0


class SavedClip(NamedTuple):
    """One rank's clip. It counts only while its file exists.

    Attributes:
        step: Its last step.
        why: `PERIODIC`, `DIP` or `INCIDENT`.
        file: The name of its recording.
        envs: Its envs, the worst first.
        score: The value by which the first of those was ranked. The lowest is the worst.
        focus: The step at which to begin to look.
    """

    step: int
    why: str
    tags: Tags
    file: str
    envs: Sequence[int]
    score: float
    focus: int


class Dip(NamedTuple):
    """A fall of the mean reward or of the episodes' length.

    It is written when it is noticed, and again when it is over. The later entry counts.

    Attributes:
        step: Its first step.
        last: Its last step so far.
        noticed: The step of its clip.
        tags: The tags of its first step.
        signal: `REWARD` or `EPISODE_LENGTH`.
        level: The signal's level before it.
        value: The signal's mean during it.
        has_recovered: Whether the signal has come back.
        env: The env that did worst in it.
        terms: The reward's terms.
        reasons: The episodes that ended for each reason, in 1,000 steps of one env.
    """

    step: int
    last: int
    noticed: int
    tags: Tags
    signal: str
    level: float
    value: float
    has_recovered: bool
    env: int
    terms: Changes
    reasons: Changes


class End(NamedTuple):
    """The last entry of a journal whose probe was closed."""

    step: int


Entry = Start | Point | SavedClip | Dip | End
_KINDS = {Start: "start", Point: "point", SavedClip: "clip", Dip: "dip", End: "end"}


def to_line(entry: Entry) -> bytes:
    fields = {"kind": _KINDS[type(entry)], **entry._asdict()}
    return json_text.for_file(fields).encode() + b"\n"


def from_line(line: bytes) -> Entry | None:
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


def packed(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").astype(float)


def _entry(stored: dict[str, Any]) -> Entry:
    step, tags = _step(stored["step"]), dict(stored.get("tags", {}))
    match stored["kind"]:
        case "start":
            return Start(step, str(stored["host"]))
        case "point":
            curves = _lists(stored["curves"], len(PERCENTILES))
            episodes = {name: int(count) for name, count in stored["episodes"].items()}
            samples = {
                name: (_step(n), packed(unpacked(text)))
                for name, (n, text) in stored["samples"].items()
            }
            envs = _step(stored.get("envs", 0))
            return Point(step, int(stored["rows"]), tags, curves, episodes, samples, envs)
        case "clip":
            why, file, envs = stored["why"], stored["file"], list(map(_step, stored["envs"]))
            # The name must not lead out of the folder, since a writer deletes old clips.
            if why in (PERIODIC, DIP, INCIDENT) and envs and re.fullmatch(r"[\w-]+\.zip", file):
                score, focus = float(stored["score"]), _step(stored["focus"])
                return SavedClip(step, why, tags, file, envs, score, focus)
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

"""Reads a run's folder, and merges what its ranks have written into one `RunIndex`."""

import bisect
import collections
import contextlib
import dataclasses
import functools
import operator
import pathlib
import re
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from batchstudio import errors
from batchstudio.history.origin import TRAIN_STEP, WALL_TIME, Tags, tags_and_setup
from batchstudio.history.recording import files
from batchstudio.history.recording.reader import Contents
from batchstudio.history.ring.totals import BIN_STEPS
from batchstudio.history.runs import dips, fine_curves, run_folder, run_parts, run_setups
from batchstudio.history.runs.fine_curves import FineCurves
from batchstudio.history.runs.run_folder import (
    PERCENTILES,
    Dip,
    FirstStep,
    Journal,
    LateUpdate,
    Point,
    SavedClip,
)
from batchstudio.history.runs.run_parts import Mark, Part
from batchstudio.history.setup import Settings, TrainingSetup

_MAX_MERGED_VALUES = 1 << 12
_Key = TypeVar("_Key", int, tuple[int, str, str])
_Entry = TypeVar("_Entry", Point, SavedClip)


class ClipFiles(NamedTuple):
    """One clip of a run, and each rank's recording of it.

    Attributes:
        envs: The worst envs of the rank that had the worst one, the worst first.
        focus: The step at which to begin to look.
        dip: The dip that it shows best, if any.
        rows: How many steps it has, or 1 if that is not known.
        score: The `SavedClip.score` of its worst rank.
        reward: The `SavedClip.reward` of that rank.
    """

    step: int
    why: str
    tags: Tags
    paths: tuple[pathlib.Path, ...]
    envs: Sequence[int]
    focus: int
    dip: Dip | None = None
    rows: int = 1
    score: float = 0.0
    reward: float = 0.0

    @property
    def steps(self) -> range:
        return range(self.step + 1 - self.rows, self.step + 1)

    def read_envs(self) -> set[int]:
        """Returns all its envs. Only its files list those of the sample and of other ranks."""
        found = set(self.envs)
        for path in self.paths:
            with contextlib.suppress(errors.Error, KeyError, TypeError):
                found.update(files.at(path).header()["env_ids"])
        return found

    def distance(self, step: float) -> float:
        """Returns how far a step is from those of this clip."""
        first = self.steps.start
        if self.dip is not None and self.rows == 1:
            first = self.dip.step
        return max(first - step, step - self.step, 0)


@dataclasses.dataclass(frozen=True)
class RunIndex:
    """What a run has at one moment. Each list is in the order of its steps.

    Attributes:
        is_live: Whether a trainer is writing it, or is about to.
        lacks_ranks: Whether some of the ranks have yet to write the newest point.
        num_envs: The most envs that its trainer has had, or 0 if no point says.
        parts: One for each start of its job that has recorded any steps.
        fine: The curves that have a value for every few steps.
        setup: The newest setup, with every change of a setting. Ask its `changed` for some steps.
    """

    points: Sequence[Point] = ()
    clips: Sequence[ClipFiles] = ()
    dips: Sequence[Dip] = ()
    is_live: bool = False
    lacks_ranks: bool = False
    num_envs: int = 0
    parts: Sequence[Part] = ()
    fine: FineCurves = dataclasses.field(default_factory=lambda: fine_curves.of_parts(()))
    setup: TrainingSetup = dataclasses.field(default_factory=TrainingSetup)

    @functools.cached_property
    def marks(self) -> list[Mark]:
        """Where the run was resumed, and where it lacks a rank."""
        return run_parts.marks_of(self.parts)

    @property
    def curve_names(self) -> list[str]:
        return list(dict.fromkeys(name for point in self.points for name in point.curves))

    @property
    def steps(self) -> np.ndarray:
        """The steps of the points."""
        return np.array([point.step for point in self.points], np.int64)

    def curve(self, name: str) -> np.ndarray:
        """Returns `[points, 3]` percentiles, with NaN where a point has none."""
        missing = [np.nan] * len(PERCENTILES)
        values = [point.curves.get(name, missing) for point in self.points]
        return np.array(values, float).reshape(-1, len(PERCENTILES))

    def episodes(self) -> dict[str, np.ndarray]:
        """Returns for each reason how many episodes have ended for it, at each point."""
        reasons = dict.fromkeys(reason for point in self.points for reason in point.episodes)
        return {r: np.array([point.episodes.get(r, 0) for point in self.points]) for r in reasons}

    def nearest_clip(self, step: float) -> ClipFiles | None:
        """Returns the clip that has a step, or else the nearest. Of several, it takes the worst."""
        return min(self.clips, key=lambda clip: (clip.distance(step), clip.score), default=None)


class RunReader:
    """Reads a run again and again. Each time, it parses only what has been added."""

    def __init__(self, path: pathlib.Path) -> None:
        if not path.exists():
            raise errors.Error(f"The run {path} does not exist. Check the path.")
        if not is_run(path):
            raise errors.Error(
                f"{path} is not a run. Give the folder that log= or --log has written, or a folder "
                "of incidents. For one recording, use batchstudio.open."
            )
        self.path = path.absolute()
        self._lock = threading.Lock()
        self._journals: dict[pathlib.Path, Journal] = {}
        self._merged: dict[tuple[int, ...], Point] = {}
        self._judged: tuple[int, FineCurves, list[Dip]] | None = None
        self._first_steps: dict[Journal, FirstStep] = {}
        self._setups: run_setups.Setups = {}
        self._incidents: dict[pathlib.Path, ClipFiles] = {}

    def read(self) -> RunIndex:
        try:
            with self._lock:
                if not run_folder.is_marked(self.path):
                    clips = self._loose_incidents()
                    return RunIndex(clips=clips, setup=run_setups.joined(self._setups))
                return self._read_journals()
        except OSError as error:
            raise errors.Error(f"Cannot read the run {self.path}: {error.strerror}.") from error

    def settings_at(self, step: int) -> Settings:
        """Returns the settings at a step that the last `read` has found."""
        begun = [setup for first, setup in self._setups.items() if first <= step]
        return begun[-1].at(step).settings if begun else {}

    def _read_journals(self) -> RunIndex:
        for path in run_folder.journal_paths(self.path):
            self._journals.setdefault(path, Journal(path))
        # Entries get the tags of the lowest rank, whichever journal this reader has seen first.
        journals = sorted(self._journals.values(), key=lambda each: (each.part, each.rank))
        # This is asked first, so that a run which is said to be over has all of its entries.
        running = [each for each in journals if each.refresh().is_live]
        is_live = bool(running) or not journals
        for each in journals:
            if each.refresh().num_damaged:
                text = f"{each.path} is damaged. {each.num_damaged} of its lines are left out."
                warnings.warn(text, stacklevel=2)
        found = [entry for journal in journals for entry in journal.entries]
        parts = run_parts.parts_of(journals, running, self._first_step_of)
        points = [ranks for part in parts for ranks in _aligned(part)]
        lacks_ranks = bool(points) and len(points[-1]) < parts[-1].ranks
        sizes = (e.envs * j.ranks for j in journals for e in j.entries if isinstance(e, Point))
        envs = max(sizes, default=0)
        late = {each.step: each.curves for each in reversed(found) if isinstance(each, LateUpdate)}
        merged = [
            each._replace(curves={**each.curves, **late[each.step]}) if each.step in late else each
            for each in map(self._point, points)
        ]
        fine, judged = self._fine_curves_and_dips(parts)
        listed = _listed_dips(journals)
        clips = self._clips((each for each in found if isinstance(each, SavedClip)), listed)
        counted = [each for each in found if isinstance(each, FirstStep | Point)]
        shown = [
            _with_clip(dip._replace(tags=_tags_at(dip.step, counted)), clips) for dip in judged
        ]
        all_dips = sorted([*listed, *shown], key=lambda dip: dip.step)
        self._setups = run_setups.of_parts(journals)
        setup = run_setups.joined(self._setups)
        return RunIndex(merged, clips, all_dips, is_live, lacks_ranks, envs, parts, fine, setup)

    def _fine_curves_and_dips(self, parts: Sequence[Part]) -> tuple[FineCurves, list[Dip]]:
        """Judges the whole run again if it has a new point."""
        count = sum(len(points) for part in parts for points in part.points.values())
        if self._judged is None or self._judged[0] != count:
            fine = fine_curves.of_parts(parts)
            self._judged = count, fine, dips.found_in(fine, parts)
        return self._judged[1:]

    def _first_step_of(self, journal: Journal) -> FirstStep | None:
        """Returns a journal's `FirstStep`. In format 1, only the clips name the model."""
        for entry in journal.entries:
            if isinstance(entry, FirstStep):
                return entry
            if isinstance(entry, SavedClip) and journal not in self._first_steps:
                with contextlib.suppress(errors.Error):
                    header = files.at(self.path / run_folder.CLIPS / entry.file).header()
                    model = str(header.get("shared_model"))
                    self._first_steps[journal] = FirstStep(entry.step, model, {})
        return self._first_steps.get(journal)

    def _point(self, ranks: list[Point]) -> Point:
        key = tuple(point.step for point in ranks)
        if key not in self._merged:
            self._merged[key] = ranks[0] if len(ranks) == 1 else _merged_point(ranks)
        return self._merged[key]

    def _clips(self, saved: Iterable[SavedClip], listed: Sequence[Dip]) -> list[ClipFiles]:
        noticed = {(dip.noticed, run_folder.DIP): dip for dip in listed}
        place = self.path / run_folder.CLIPS
        present = {path.name for path in place.glob("*")}
        # Format 1 could list a file twice. The ranks' files of one clip differ only in their ends.
        by_file = {each.file: each for each in saved if each.file in present}
        groups = _by_key(
            ((each.step, each.why, re.sub(r"(-rank\d+)?\.zip$", "", file)), each)
            for file, each in by_file.items()
        )
        clips = []
        for ranks in groups:
            worst = min(ranks, key=lambda each: (each.score > -1, each.reward, each.score))
            paths = tuple(place / each.file for each in ranks)
            tags, dip = ranks[0].tags, noticed.get((worst.step, worst.why))
            clips.append(
                ClipFiles(
                    worst.step,
                    worst.why,
                    tags,
                    paths,
                    worst.envs,
                    worst.focus,
                    dip,
                    worst.rows,
                    worst.score,
                    worst.reward,
                )
            )
        return clips

    def _loose_incidents(self) -> list[ClipFiles]:
        paths = _recordings_in(self.path)
        for path in sorted(set(paths) - self._incidents.keys()):
            try:
                header = Contents(path).header
            except errors.Error as error:
                warnings.warn(f"{error} It is left out of the run.", stacklevel=2)
                continue
            step = header["first_step"] + header["num_steps"] - 1
            tags, setup = tags_and_setup(header)
            if all(step >= each.step for each in self._incidents.values()):
                self._setups = {0: setup}
            clip = ClipFiles(step, run_folder.INCIDENT, tags, (path,), header["env_ids"], step)
            self._incidents[path] = clip
        clips = (self._incidents[path] for path in paths if path in self._incidents)
        return sorted(clips, key=lambda clip: clip.step)


def is_run(path: pathlib.Path) -> bool:
    """Returns whether a path is a run's folder, or a folder of incidents."""
    if not path.is_dir() or (path / files.METADATA).exists():
        return False
    return run_folder.is_marked(path) or bool(_recordings_in(path))


def _recordings_in(path: pathlib.Path) -> list[pathlib.Path]:
    with contextlib.suppress(OSError):
        return sorted(each.parent for each in path.glob(f"[!.]*.zarr/{files.METADATA}"))
    return []


def _by_key(pairs: Iterable[tuple[_Key, _Entry]]) -> list[list[_Entry]]:
    """Groups entries by their keys, and returns the groups in the order of those."""
    groups = collections.defaultdict(list)
    for key, entry in pairs:
        groups[key].append(entry)
    return [groups[key] for key in sorted(groups)]


def _aligned(part: Part) -> list[list[Point]]:
    """Groups the points of a part's ranks by their steps.

    A rank ends its last interval wherever it is stopped. That point goes with the next one of the
    other ranks, or the curves would have a point of its envs alone.
    """
    steps = sorted({point.step for own in part.points.values() for point in own[:-1]})
    steps += sorted(own[-1].step for own in part.points.values() if own)[-1:]
    return _by_key(
        (steps[bisect.bisect_left(steps, point.step)], point)
        for own in part.points.values()
        for point in own
    )


def _merged_point(ranks: Sequence[Point]) -> Point:
    # The learner's curves have no samples, and are alike in all ranks.
    curves = {name: each for point in reversed(ranks) for name, each in point.curves.items()}
    for name in dict.fromkeys(name for point in ranks for name in point.samples):
        samples = [point.samples[name] for point in ranks if name in point.samples]
        scale = min(_MAX_MERGED_VALUES / max(sum(count for count, _ in samples), 1), 1)
        # Each rank gives values in proportion to its envs. A short sample is the values themselves.
        values = [
            np.quantile(run_folder.unpacked(text), np.linspace(0, 1, max(round(count * scale), 1)))
            for count, text in samples
        ]
        curves[name] = np.percentile(np.concatenate(values), PERCENTILES).tolist()
    episodes = sum((collections.Counter(point.episodes) for point in ranks), collections.Counter())
    furthest = max(ranks, key=lambda point: point.step)
    return furthest._replace(curves=curves, episodes=dict(episodes), samples={})


def _listed_dips(journals: Sequence[Journal]) -> list[Dip]:
    """Returns each dip of format 1 once. Of those that ranks had at once, the earliest stands."""
    newest = {
        (entry.step, journal.rank, entry.signal): entry
        for journal in journals
        for entry in journal.entries
        if isinstance(entry, Dip)
    }
    found: list[Dip] = []
    last_rank = None
    for (_, rank, _), dip in sorted(newest.items()):
        if not found or dip.step > found[-1].last or rank == last_rank:
            found.append(dip)
            last_rank = rank
    return found


def _with_clip(dip: Dip, clips: list[ClipFiles]) -> Dip:
    """Marks the periodic clip that shows a dip best, and returns the dip with its step and env."""
    deepest = dip.step + dip.descent

    def rank(index: int) -> tuple[object, ...]:
        clip = clips[index]
        is_for_it = clip.score <= -1 and dip.step - BIN_STEPS <= clip.focus <= dip.last + BIN_STEPS
        shown = len(range(max(clip.steps.start, deepest), min(clip.step, dip.last) + 1))
        return not is_for_it, clip.distance(deepest), clip.dip is not None, -shown, clip.reward

    during = [
        index
        for index, clip in enumerate(clips)
        if clip.why != run_folder.INCIDENT
        and clip.steps.start <= dip.last
        and clip.step >= dip.step
    ]
    if not during:
        return dip
    clip = clips[best := min(during, key=rank)]
    dip = dip._replace(noticed=clip.step, env=clip.envs[0])
    clips[best] = clip._replace(why=run_folder.DIP, dip=clip.dip or dip)
    return dip


def _tags_at(step: int, entries: Sequence[FirstStep | Point]) -> Tags:
    """Returns the wall time and the trainer's count at a step, between those of two entries."""
    by_step = operator.attrgetter("step")
    before = max((each for each in entries if each.step <= step), key=by_step, default=None)
    after = min((each for each in entries if each.step > step), key=by_step, default=before)
    if before is None or after is None:
        return {}
    share, found = (step - before.step) / max(after.step - before.step, 1), {}
    for name in (TRAIN_STEP, WALL_TIME):
        old, new = before.tags.get(name), after.tags.get(name)
        if isinstance(old, int | float) and isinstance(new, int | float):
            found[name] = old + type(new)(share * (new - old))
    return found

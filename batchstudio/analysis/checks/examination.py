"""Runs the checks on a history or a run, and puts their findings in order."""

import dataclasses
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import not_finite, registry, scanning
from batchstudio.analysis.checks.registry import (
    FAULT,
    NOT_EXAMINED,
    NOTE,
    SEVERITIES,
    WARNING,
    Check,
    Finding,
    LoggedClip,
    LoggedRun,
    counted,
    not_examined,
)
from batchstudio.base import long_jobs
from batchstudio.history import derived, region
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.forward import MujocoPass
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.runs.run_folder import INCIDENT
from batchstudio.history.runs.run_index import ClipFiles
from batchstudio.history.store import Query

# A running source waits while its rows are copied. Of a larger ring, only some envs are taken.
_MAX_COPIED_BYTES = 128 << 20
# A check that yields a finding for each row would bury the others, and freeze the window.
_MAX_OF_ONE_CHECK = 1000
_MAX_CAUSE_LENGTH = 200

_History = TypeVar("_History", bound=BaseHistory)

Results = list[tuple[Check, list[Finding]]]


class Examination:
    """One examination of a history. Creating it reads what it needs from a running source.

    Attributes:
        steps: The steps that are examined.
    """

    def __init__(
        self, history: BaseHistory, env: int | None, among: np.ndarray | None = None
    ) -> None:
        """Takes the env that is asked about, if any, and the positions that can be read."""
        store = history.store
        asked = region.positions_of(store, [] if env is None else [env])
        self._env = None if env is None else int(env)
        self._checks = registry.registered("history")
        self._notes: list[Finding] = []
        store.warm("health", Query.ROWS)
        with region.everything(store, among) as whole:
            if not whole.steps:
                raise errors.Error("The history has no rows yet.")
            self.steps = whole.steps
            if among is not None:
                history = _copied(history, whole.steps, np.union1d(among, asked))
            self._results = {
                each: _of_history(each, history, self._env)
                for each in self._checks
                if each.every_env
            }
            self._history = (
                history if history.store.rows_immutable else self._sample(history, asked)
            )

    def findings(self, others: Iterable[tuple[Check, list[Finding]]] = ()) -> Iterator[Finding]:
        """Yields the findings in their order, together with other checks' results.

        Each fault comes as soon as it is found. The rest may take seconds.
        """
        known = self._results | dict(others)
        results = (
            (each, known[each] if each in known else _of_history(each, self._history, self._env))
            for each in sorted(dict.fromkeys([*known, *self._checks]), key=lambda each: each.order)
        )
        return in_order(results, self._notes)

    def _sample(self, history: _History, asked: np.ndarray) -> _History:
        """Returns a copy of as many envs as fit, which include those at the positions `asked`."""
        positions = np.arange(history.num_envs)
        fitting = max(_MAX_COPIED_BYTES // (len(self.steps) * history.store.layout.row_bytes), 1)
        if fitting < len(positions):
            positions = np.union1d(scanning.spread(positions, fitting), asked)
            text = (
                f"All envs were examined for {_names(c for c in self._checks if c.every_env)}, "
                f"and {len(positions):,} of {history.num_envs:,} for the rest."
            )
            self._notes.append(not_examined(text, examined=len(positions), envs=history.num_envs))
        return _copied(history, self.steps, positions)


class RunExamination:
    """Examines a run, again and again if it grows. Each clip is read only once."""

    def __init__(self, run: LoggedRun, env: int | None = None) -> None:
        self._run, self._env = run, env
        self._of_clip: dict[tuple[object, Check], list[Finding] | None] = {}

    def findings(self) -> list[Finding]:
        """Returns the findings of the run's checks, and those of the other checks on its clips."""
        checks = registry.registered("history")
        clips = [each for each in self._run.clips if self._may_have_env(each.files)]
        files = [each.files for each in clips]
        chosen = {
            "all": files,
            "some": files[-2:],
            "incidents": [each for each in files if each.why == INCIDENT],
            "newest": files[-1:],
            "none": [],
        }
        paths = {name: {each.paths for each in some} for name, some in chosen.items()}
        with long_jobs.counting("Examining clips", len(clips), "clip") as advance:
            while clips:
                # A clip keeps its rows in memory, so each is let go once it has been examined.
                clip = clips.pop(0)
                self._examine(
                    clip, [each for each in checks if clip.files.paths in paths[each.clips]]
                )
                advance(1)
        results = [(each, self._over_clips(each, chosen[each.clips])) for each in checks]
        results += of_run(self._run, self._env)
        results.sort(key=lambda each: each[0].order)
        return list(in_order(results, [self._scope(checks, len(files))]))

    def _may_have_env(self, files: ClipFiles) -> bool:
        # Only one rank's envs are listed.
        return self._env is None or self._env in files.envs or len(files.paths) > 1

    def _examine(self, clip: LoggedClip, checks: list[Check]) -> None:
        """Keeps each check's findings on a clip, or None if the clip cannot be examined."""
        paths = clip.files.paths
        checks = [each for each in checks if (paths, each) not in self._of_clip]
        self._of_clip |= {(paths, each): None for each in checks}
        try:
            if checks and self._env in (None, *clip.history.env_ids):
                # The rows' own engine would be compiled again for each clip.
                store = clip.history.store
                store.origin = dataclasses.replace(store.origin, forward=MujocoPass())
                for each in checks:
                    self._of_clip[paths, each] = _of_history(each, clip.history, self._env)
        except errors.Error as error:
            what = "An incident" if clip.files.why == INCIDENT else "A clip"
            warnings.warn(f"{what} is left out. {error}", stacklevel=2)

    def _over_clips(self, check: Check, clips: list[ClipFiles]) -> list[Finding]:
        """Returns a check's findings on some clips. What recurs is given once, where it began."""
        examined = [
            (clip.step, found)
            for clip in clips
            if (found := self._of_clip[clip.paths, check]) is not None
        ]
        if check.function is not_finite.not_finite:
            return not_finite.across_incidents(examined)
        if check.clips == "incidents":
            # Each incident is an event of its own, but a later clip may have an earlier one's rows.
            by_place: dict[tuple[str, int | None, int | None], Finding] = {}
            for each in itertools.chain.from_iterable(found for _, found in examined):
                by_place.setdefault((each.kind, each.env, each.step), each)
            return list(by_place.values())
        by_kind: dict[tuple[str, str], list[tuple[int, list[Finding]]]] = {}
        for step, found in examined:
            for key in dict.fromkeys((each.kind, each.severity) for each in found):
                own = [each for each in found if (each.kind, each.severity) == key]
                by_kind.setdefault(key, []).append((step, own))
        kept = []
        for (since, found), *later in by_kind.values():
            # Their counts and shares are those of one clip, and not of the batch or the run.
            sentences = [f"This is from the clip of step {since:,}."] * len(found)
            if later:
                sentences[0] = (
                    f"Findings of this kind are in {len(later) + 1:,} of {len(examined):,} clips, "
                    f"from the clip of step {since:,} to that of step {later[-1][0]:,}. This is "
                    "from the first."
                )
            kept += map(Finding.extended, found, sentences)
        return kept

    def _scope(self, checks: list[Check], num_clips: int) -> Finding:
        """Returns the note that says how much of the run the checks have seen."""
        with_env = "" if self._env is None else f" with env {self._env}"
        text = f"The run has no clip{with_env}, so only its curves were examined."
        if not num_clips and not self._run.reader.read().points:
            text = "The run has no rows yet, so nothing was examined."
        elif num_clips:
            newest, none = (_names(c for c in checks if c.clips == v) for v in ("newest", "none"))
            text = (
                f"Of the run's rows, only those in its {counted(num_clips, 'clip')}{with_env} can "
                f"be examined. Only the newest clip was examined for {newest}, and none for "
                f"{none}. For those, explain one clip."
            )
        return not_examined(text, clips=num_clips)


def of_run(run: LoggedRun, env: int | None) -> Results:
    """Returns the results of the checks that take a whole run."""
    index = run.reader.read()
    num_envs = index.num_envs
    num_steps = max((each.step + 1 for each in (*index.points, *index.clips)), default=0)

    def placed(finding: Finding) -> Finding:
        if num_envs and finding.env is not None and finding.env not in range(num_envs):
            raise errors.Error(f"Env {finding.env} is not among the run's {num_envs:,} envs.")
        if finding.step is None or finding.step >= 0:
            return finding
        if finding.step < -num_steps:
            raise errors.Error(f"Step {finding.step} is before the run's first.")
        return dataclasses.replace(finding, step=num_steps + finding.step)

    return [(each, _applied(each, run, env, placed)) for each in registry.registered("run")]


def _of_history(check: Check, history: BaseHistory, env: int | None) -> list[Finding]:
    def placed(finding: Finding) -> Finding:
        region.positions_of(history.store, [] if finding.env is None else [finding.env])
        if finding.step is None:
            return finding
        return dataclasses.replace(finding, step=region.checked_step(history.store, finding.step))

    return _applied(check, history, env, placed)


def _applied(
    check: Check,
    source: BaseHistory | LoggedRun,
    env: int | None,
    placed: Callable[[Finding], Finding],
) -> list[Finding]:
    """Returns what a check finds. If a user's check fails, a last finding says why.

    `placed` raises `Error` if a finding's env or step is not in the source.
    """
    long_jobs.raise_if_stopped()
    found: list[Finding] = []
    try:
        for finding in _called(check, source, env):
            if len(found) == _MAX_OF_ONE_CHECK:
                text = f"The check {check.name} was stopped after {len(found):,} findings."
                return [*found, not_examined(text, findings=len(found))]
            finding = _completed(placed(finding), check)
            if env is None or finding.env in (None, env):
                found.append(finding)
    except (Exception, SystemExit) as error:
        # Where a built-in check fails, the source cannot be read, and no other check would do.
        if check.is_built_in or isinstance(error, long_jobs.StoppedError):
            raise
        found.append(_failure(check, error))
    return found


def _called(check: Check, source: BaseHistory | LoggedRun, env: int | None) -> Iterator[Finding]:
    takes_env = "env" in list(inspect.signature(check.function).parameters)[1:]
    result = check.function(source, env=env) if takes_env else check.function(source)
    if isinstance(result, str | dict) or not isinstance(result, Iterable):
        result = [] if result is None else [result]
    for each in result:
        if not isinstance(each, Finding):
            raise errors.Error(f"It gave a {type(each).__name__}. Yield a batchstudio.Finding.")
        yield each


def _completed(finding: Finding, check: Check) -> Finding:
    """Gives a finding its check's title, plot and overlay, where it has none of its own."""
    if finding.kind == NOT_EXAMINED:
        return dataclasses.replace(finding, title=finding.title or "Not examined")
    return dataclasses.replace(
        finding,
        title=finding.title or check.title or finding.kind.replace("_", " ").capitalize(),
        channel=finding.channel or check.plot,
        overlay=finding.overlay or check.overlay,
    )


def _failure(check: Check, error: BaseException) -> Finding:
    """Returns a warning, so that `--strict` does not pass on a check that never looked."""
    code = inspect.unwrap(check.function).__code__
    frames = traceback.extract_tb(error.__traceback__)
    lines = [each.lineno for each in frames if each.filename == code.co_filename]
    place = f"{code.co_filename}:{lines[-1] if lines else code.co_firstlineno}"
    cause = errors.cause_of(error)
    if len(cause) > _MAX_CAUSE_LENGTH:
        # A list of every channel would fill the Findings panel.
        cause = cause.partition(" Choose from")[0]
    text = f"The check {check.name} failed at {place}. {cause}"
    return Finding("check_failed", WARNING, text, title="A check failed")


def in_order(
    results: Iterable[tuple[Check, list[Finding]]], notes: Iterable[Finding] = ()
) -> Iterator[Finding]:
    """Yields the faults as they come, then the warnings and notes, and then what was left out.

    The results must come in the order of their checks.
    """
    held: list[Finding] = []
    for _, found in results:
        for finding in found:
            if finding.severity == FAULT:
                yield finding
            elif finding.kind == NOT_EXAMINED and finding.severity == NOTE:
                notes = [*notes, finding]
            else:
                held.append(finding)
    yield from sorted(held, key=lambda each: SEVERITIES.index(each.severity))
    # Several checks may have left out the same rows.
    yield from dict.fromkeys(notes)


def _copied(history: _History, steps: range, positions: np.ndarray) -> _History:
    """Returns a fixed copy without the task's own state, which shares the derived channels."""
    store = history.store
    rows = store.request(np.asarray(steps), positions).result()
    copy = MemoryStore(store.origin, store.layout, store.env_ids[positions], steps.start, rows)
    derived.share_cache(store, copy)
    return type(history)(copy)


def _names(checks: Iterable[Check]) -> str:
    *others, last = (each.name for each in checks)
    return f"{', '.join(others)} and {last}" if others else last

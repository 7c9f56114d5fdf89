"""Runs the checks on a run's curves and clips, and finds since when each finding has been there."""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import pathlib
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis import numerics, progress
from batchstudio.analysis.checks import examination, not_finite, registry, runaway
from batchstudio.analysis.checks.examination import Results
from batchstudio.analysis.checks.registry import (
    FAULT,
    NOTE,
    SEVERITIES,
    Check,
    Finding,
    LoggedRun,
    not_examined,
)
from batchstudio.analysis.measures import policy
from batchstudio.analysis.wording import counted, joined
from batchstudio.base import long_jobs
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.forward import MujocoPass
from batchstudio.history.runs.run_folder import DIP, INCIDENT
from batchstudio.history.runs.run_index import ClipFiles, RunIndex

# A check of `some` clips gets the newest few, some that are spread over the run, and the first of
# its dips and incidents.
_NEWEST, _SPREAD, _OF_EVENTS = 3, 3, 2
# A built-in check of `all` clips gets at most so many, beside the incidents and the dips.
_MAX_CLIPS = 128
# The search for a finding's start often comes back to the same clips.
_KEPT_OPEN = 8
# No policy learns a skill within so many steps, which are four iterations of PPO.
_FIRST_STEPS = 100

_Paths = tuple[pathlib.Path, ...]


class RunExamination:
    """Examines a run, again and again if it grows. No check gets a clip twice."""

    def __init__(self, run: LoggedRun, env: int | None = None) -> None:
        self._run, self._env = run, env
        self._results: dict[tuple[_Paths, Check], list[Finding]] = {}
        self._open: dict[_Paths, BaseHistory] = {}
        self._unusable: set[_Paths] = set()

    def findings(self) -> list[Finding]:
        """Returns the findings of the run's checks, and those of the other checks on its clips."""
        index, checks = self._run.reader.read(), registry.registered("history")
        clips = [c for c in index.clips if self._env is None or self._env in c.read_envs()]
        chosen = {each: _chosen(each, clips) for each in checks}
        wanted = collections.defaultdict(list)
        for check, some in chosen.items():
            for clip in some:
                wanted[clip.paths].append(check)
        try:
            with long_jobs.counting("Examining clips", len(clips), "clip") as advance:
                for clip in clips:
                    for check in wanted[clip.paths]:
                        self._of_clip(check, clip)
                    advance(1)
            may_outgrow = is_improving(self._run)
            results: Results = []
            for check, some in chosen.items():
                found = self._over_clips(check, some, clips, index)
                if check.may_be_outgrown and may_outgrow:
                    found = examination.outgrown(found)
                results.append((check, found))
        finally:
            self._open.clear()
        in_clips = [each for _, found in results for each in found]
        for check, found in of_run(self._run, self._env):
            results.append((check, [runaway.explained_by(each, in_clips) for each in found]))
        return examination.in_order(results, [self._scope(index, chosen, len(clips))])

    def _of_clip(self, check: Check, clip: ClipFiles) -> list[Finding] | None:
        """Returns a check's findings on a clip, or None if the clip cannot be examined."""
        key = clip.paths, check
        if key not in self._results and clip.paths not in self._unusable:
            try:
                self._results[key] = examination.of_history(check, self._history(clip), self._env)
            except errors.Error as error:
                self._unusable.add(clip.paths)
                what = "An incident" if clip.why == INCIDENT else "A clip"
                warnings.warn(f"{what} is left out. {error}", stacklevel=2)
        return self._results.get(key)

    def _history(self, clip: ClipFiles) -> BaseHistory:
        history = self._open.pop(clip.paths, None)
        if history is None:
            history = self._run.clip(clip).history
            # The rows' own engine would be compiled again for each clip.
            history.store.origin = dataclasses.replace(history.store.origin, forward=MujocoPass())
        self._open = dict([*self._open.items(), (clip.paths, history)][-_KEPT_OPEN:])
        return history

    def _over_clips(
        self, check: Check, chosen: list[ClipFiles], clips: list[ClipFiles], index: RunIndex
    ) -> list[Finding]:
        """Returns a check's findings on some clips, with what recurs only once."""
        examined = [(c, found) for c in chosen if (found := self._of_clip(check, c)) is not None]
        if check.function is not_finite.not_finite:
            own = [(c.step, [f for f in found if f.kind == check.name]) for c, found in examined]
            failures = [f for _, found in examined for f in found if f.kind != check.name]
            return [*not_finite.across_incidents(own, index), *failures[:1]]
        if check.function is runaway.runaway:
            examined = [
                (c, [runaway.with_checkpoint_of_run(f, index) for f in fs]) for c, fs in examined
            ]
        if check.clips == "incidents":
            # Each incident is an event of its own, but a later clip may have an earlier one's rows.
            by_place: dict[tuple[str, int | None, int | None], Finding] = {}
            for each in itertools.chain.from_iterable(found for _, found in examined):
                by_place.setdefault((each.kind, each.env, each.step), each)
            return list(by_place.values())
        sightings: dict[str, list[_Sighting]] = {}
        for clip, found in examined:
            for key in dict.fromkeys(each.key for each in found if not each.is_left_out):
                own = [each for each in found if each.key == key and not each.is_left_out]
                sightings.setdefault(key, []).append(_Sighting(clip, own))
        kept = [each for _, found in examined[-1:] for each in found if each.is_left_out]
        for seen in sightings.values():
            if check.clips == "some":
                usable = [clip for clip, _ in examined]
                kept += self._of_a_state(check, seen, _regular(usable), _regular(clips), index)
            else:
                kept += _of_events(seen, len(examined), index)
        return kept

    def _of_a_state(
        self,
        check: Check,
        seen: list["_Sighting"],
        examined: list[ClipFiles],
        clips: list[ClipFiles],
        index: RunIndex,
    ) -> Iterator[Finding]:
        """Yields the newest findings of a state that lasts, and says since when it has."""
        most_severe = [each for each in seen if each.rank == min(other.rank for other in seen)]
        steps = {each.clip.step for each in most_severe}
        recent = [clip.step in steps for clip in examined[-_NEWEST:]]
        # A clip may lack what shows a fault, such as a reset, so one without it is not enough.
        lasts = recent[-1] or (2 * sum(recent) >= len(recent) and not check.may_be_outgrown)
        clip, found = most_severe[-1]
        source = "The numbers are from the clip of step {:,}."
        if check.is_built_in and found[0].severity == NOTE:
            # What is no problem needs no date, and no word once it has gone.
            if any(recent) or clip.why in (DIP, INCIDENT):
                yield from (each.extended(source.format(clip.step)) for each in found)
            return
        if not lasts and seen[-1].clip.step == examined[-1].step:
            clip, found = seen[-1]
            steps, lasts = {each.clip.step for each in seen}, True
        since = self._start(check, _Sighting(clip, found), min(steps), examined, clips)
        began = "the start" if since is None else progress.when(index, since)
        sentence, severity = f"It has been so since {began}.", None
        if not lasts:
            ended = progress.when(index, clip.step)
            sentence = f"It shows from {began} to {ended}, and not in the newest clips."
            is_resumed = any(part.first_step > clip.step for part in index.parts)
            is_sure = clip.why == INCIDENT or found[0].severity == FAULT
            severity = NOTE if check.may_be_outgrown or is_resumed or not is_sure else None
        for each in found:
            values = {**each.values, "since_step": since or 0, "clip_step": clip.step}
            changed = dataclasses.replace(each, severity=severity or each.severity, values=values)
            yield changed.extended(f"{sentence} {source.format(clip.step)}")

    def _start(
        self,
        check: Check,
        sighting: "_Sighting",
        first_seen: int,
        examined: list[ClipFiles],
        clips: list[ClipFiles],
    ) -> int | None:
        """Returns the step from which a finding shows, or None if the first clip has it."""
        last_without = max((each.step for each in examined if each.step < first_seen), default=-1)
        if last_without < 0 and sighting.clip.why != INCIDENT:
            return None
        key = sighting.findings[0].key

        def has_it(clip: ClipFiles) -> bool:
            found = [each for each in self._of_clip(check, clip) or () if each.key == key]
            return bool(found) and _Sighting(clip, found).rank <= sighting.rank

        between = [each for each in clips if last_without < each.step <= first_seen]
        later = between[bisect.bisect_left(between, True, key=has_it) :]
        return (later[0].steps.start or None) if later else first_seen

    def _scope(self, index: RunIndex, chosen: dict[Check, list[ClipFiles]], count: int) -> Finding:
        """Returns the note that says how much of the run the checks have seen."""
        with_env = "" if self._env is None else f" with env {self._env}"
        if not count:
            text = f"The run has no clip{with_env}, so only its curves were examined."
            text = text if index.points else "The run has no rows yet, so nothing was examined."
            return not_examined(text, clips=0)
        text = f"Of its rows, the run has kept only {counted(count, 'clip')}{with_env}."
        for which, words in (("some", "what lasts"), ("all", "rare events")):
            fewest = min((len(v) for c, v in chosen.items() if c.clips == which), default=count)
            text += f" The search for {words} took {fewest:,} of them." * (fewest < count)
        for which, words in (("newest", "Only the newest was"), ("none", "None was")):
            # The three lines of progress stand in for the built-in checks that get no clip.
            if names := [c.name for c in chosen if c.clips == which and not c.is_built_in]:
                text += f" {words} examined for {joined(names)}."
        return not_examined(text, clips=count)


class _Sighting(NamedTuple):
    """The findings of one clip that have the same key."""

    clip: ClipFiles
    findings: list[Finding]

    @property
    def rank(self) -> int:
        """The index in `SEVERITIES` of the most severe of them."""
        return min(SEVERITIES.index(each.severity) for each in self.findings)


def _chosen(check: Check, clips: list[ClipFiles]) -> list[ClipFiles]:
    """Returns the clips that a check gets, in their order."""
    incidents, dips = ([each for each in clips if each.why == why] for why in (INCIDENT, DIP))
    match check.clips:
        case "incidents":
            return incidents
        case "newest":
            return clips[-1:]
        case "none":
            return []
        case "some":
            regular = _regular(clips)
            some = [*_spread(regular[:-_NEWEST], _SPREAD), *regular[-_NEWEST:]]
            if not check.may_be_outgrown:
                some += clips[:1] + incidents[:_OF_EVENTS] + dips[:_OF_EVENTS]
        case _:
            some = incidents + dips + (_spread(clips, _MAX_CLIPS) if check.is_built_in else clips)
    paths = {each.paths for each in some}
    return [each for each in clips if each.paths in paths]


def _regular(clips: list[ClipFiles]) -> list[ClipFiles]:
    """Returns the clips that show how training usually goes: no incident, and no short one."""
    usual = [each for each in clips if each.why != INCIDENT] or clips
    longest = max((each.rows for each in usual), default=0)
    return [each for each in usual if 2 * each.rows >= longest]


def _spread(clips: Sequence[ClipFiles], count: int) -> list[ClipFiles]:
    return [clips[index] for index in numerics.spread(np.arange(len(clips)), count)]


def _of_events(seen: list[_Sighting], num_clips: int, index: RunIndex) -> Iterator[Finding]:
    """Yields the findings of the first clip that has them at their worst, and says how often."""
    clip, found = min(seen, key=lambda each: each.rank)
    # Their counts and shares are those of one clip, and not of the batch or the run.
    source = f"This is from the clip of step {clip.step:,}"
    if progress.train_step_at(index, clip.step) is not None:
        source += f", at {progress.when(index, found[0].step or clip.step)}"
    sentences = [f"{source}."] * len(found)
    if len(seen) > 1:
        sentences[0] += (
            f" It is in {len(seen):,} of {num_clips:,} clips, from the clip of step "
            f"{seen[0].clip.step:,} to that of step {seen[-1].clip.step:,}."
        )
    return map(Finding.extended, found, sentences)


def is_improving(run: LoggedRun) -> bool:
    """Returns whether a run's policy may yet outgrow what it does."""
    index = run.reader.read()
    if not (trend := progress.TrainingProgress.of(index)).is_young:
        return trend.is_improving
    # A trainer's first steps have no trend. But a short run may also be of a finished policy.
    steps = progress.steps_of(index)
    for clip in index.clips[:1]:
        if first := clip.steps[: max(steps.start + _FIRST_STEPS - clip.steps.start, 0)]:
            with contextlib.suppress(errors.Error):
                if policy.has_learnt(run.clip(clip).history.snapshot(steps=first)):
                    return False
    is_training = (
        progress.has_learner(index) or progress.train_step_at(index, steps.stop) is not None
    )
    return is_training or (bool(steps) and progress.is_rising(index, steps))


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

    return [
        (each, examination.applied(each, run, env, placed)) for each in registry.registered("run")
    ]

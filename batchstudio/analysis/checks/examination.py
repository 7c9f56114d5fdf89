"""Runs the checks on a history, and puts their findings in order, each cause for its symptoms."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import registry, screening
from batchstudio.analysis.checks.registry import (
    NOT_EXAMINED,
    NOTE,
    SEVERITIES,
    WARNING,
    Check,
    Finding,
    LoggedRun,
    not_examined,
)
from batchstudio.analysis.wording import counted, joined
from batchstudio.base import long_jobs
from batchstudio.history import region
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.region import Region
from batchstudio.history.store import Query

# The built-in checks take a few seconds for so many rows, which are 256 envs over 256 steps.
_MAX_ROWS = 1 << 16
# A check that yields a finding for each row would bury the others, and freeze the window.
_MAX_OF_ONE_CHECK = 1000
_MAX_CAUSE_LENGTH = 200
# These have often ended the training, so they are listed after their cause and never left out.
_ALWAYS_LISTED = "not_finite", "dropped"
# The other built-in checks judge a simulation or a task, and a robot's log is of neither.
_OF_LOGS = "not_finite", "chatter"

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
        store, checks = history.store, registry.registered("history")
        asked = region.positions_of(store, [] if env is None else [env])
        self._env = None if env is None else int(env)
        self._notes: list[Finding] = []
        if store.origin.logged:
            checks = [each for each in checks if not each.is_built_in or each.name in _OF_LOGS]
            self._notes.append(
                not_examined(
                    "This is a log, so it was examined only for numbers that are not finite and "
                    "for chattering actions. Contacts, gait and actuators were not examined. To "
                    "hold it against training, give --against."
                )
            )
        is_large = len(store.steps) * len(store.env_ids) > _MAX_ROWS
        store.warm("health", Query.ROWS, Query.RANK, *[Query.OUTLIERS] * is_large)
        with region.everything(store, among) as whole:
            if not whole.steps:
                raise errors.Error("The history has no rows yet.")
            self.steps = whole.steps
            choice = screening.choose(whole, asked, _MAX_ROWS)
            self._notes += _left_out(whole, choice)
            of_built_in = of_others = type(history)(choice.copied())
            if among is not None:
                history = of_built_in
            elif store.rows_immutable:
                of_others = history
            elif choice.sample is not None and not all(each.is_built_in for each in checks):
                of_others = type(history)(screening.choose(whole, asked).copied())
            self._results = {c: of_history(c, history, self._env) for c in checks if c.every_env}
        self._pending = {
            each: of_built_in if each.is_built_in else of_others
            for each in checks
            if not each.every_env
        }

    def findings(self, of_run: Results | None = None, is_improving: bool = False) -> list[Finding]:
        """Returns the findings in their order.

        For a run's clip, give the results of the run's checks, and whether its policy is still
        getting better.
        """
        results = list(self._results.items())
        for check, history in self._pending.items():
            found = of_history(check, history, self._env)
            results.append(
                (check, outgrown(found) if check.may_be_outgrown and is_improving else found)
            )
        return in_order([*results, *(of_run or ())], self._notes)


def outgrown(findings: Iterable[Finding]) -> list[Finding]:
    """Returns the findings of a policy that is still getting better, as notes."""
    sentence = "The policy is still improving, so this may pass."
    return [
        each
        if each.severity == NOTE
        else dataclasses.replace(each.extended(sentence), severity=NOTE)
        for each in findings
    ]


def _left_out(whole: Region, choice: screening.ChosenEnvs) -> Iterator[Finding]:
    """Yields the notes that say which rows the checks have not looked at closely."""
    steps, examined, envs = choice.rows.steps, len(choice.rows.positions), len(whole.positions)
    if choice.sample is not None:
        yield not_examined(
            f"All {envs:,} envs were screened, and {examined:,} were examined closely: the "
            f"{len(choice.suspects):,} that stand out, and {len(choice.sample):,} drawn at random.",
            examined=examined,
            envs=envs,
        )
    if steps != whole.steps:
        yield not_examined(
            f"Only the newest {counted(len(steps), 'step')} of {len(whole.steps):,} were examined "
            "closely. For earlier ones, save them as a recording of their own.",
            examined=len(steps),
            steps=len(whole.steps),
        )


def of_history(check: Check, history: BaseHistory, env: int | None) -> list[Finding]:
    """Returns what one check finds in a history."""

    def placed(finding: Finding) -> Finding:
        region.positions_of(history.store, [] if finding.env is None else [finding.env])
        if finding.step is None:
            return finding
        return dataclasses.replace(finding, step=region.checked_step(history.store, finding.step))

    return applied(check, history, env, placed)


def applied(
    check: Check,
    source: BaseHistory | LoggedRun,
    env: int | None,
    placed: Callable[[Finding], Finding],
) -> list[Finding]:
    """Returns what a check finds. If the check fails, a last finding says why.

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
        # If a built-in check cannot read the source, then no other check would do.
        is_unreadable = check.is_built_in and isinstance(error, errors.Error | OSError | SystemExit)
        if is_unreadable or isinstance(error, long_jobs.StoppedError):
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


def in_order(results: Results, notes: Iterable[Finding] = ()) -> list[Finding]:
    """Returns the faults, the warnings, the notes, and then what was left out.

    A cause takes the place of its symptoms, and the highest of their severities.
    """
    # A run's curves know more than its clips do of the same fault.
    of_run = {f.key for check, found in results if check.of == "run" for f in found if f.topic}
    ordered = [
        finding
        for check, found in sorted(results, key=lambda each: each[0].order)
        for finding in found
        if check.of == "run" or finding.key not in of_run
    ]
    left_out = [each for each in ordered if each.is_left_out]
    groups = [_folded(*group) for group in _by_cause([f for f in ordered if not f.is_left_out])]
    listed = [each for group in groups for each in group]
    listed.sort(key=lambda each: SEVERITIES.index(each.severity))
    # Several checks may have left out the same rows.
    return [*listed, *dict.fromkeys([*left_out, *notes])]


def _by_cause(findings: list[Finding]) -> list[list[Finding]]:
    """Returns groups of a cause and its symptoms, in the order of their first members."""
    cause_of = list(range(len(findings)))
    for index, finding in enumerate(findings):
        if finding.severity == NOTE or not finding.explains:
            continue
        starts = tuple(f"{each.rstrip('/')}/" for each in finding.explains)
        root = cause_of[index]
        for other, symptom in enumerate(findings):
            if cause_of[other] == other != root and f"{symptom.key}/".startswith(starts):
                cause_of = [root if each == other else each for each in cause_of]
    groups = {root: [findings[root]] for root in cause_of}
    for index, root in enumerate(cause_of):
        groups[root] += [findings[index]] * (index != root)
    return list(groups.values())


def _folded(cause: Finding, *symptoms: Finding) -> list[Finding]:
    """Returns the cause with a sentence on its symptoms, and those that are listed anyway."""
    severity = min((each.severity for each in (cause, *symptoms)), key=SEVERITIES.index)
    listed = [each for each in symptoms if each.kind in _ALWAYS_LISTED]
    folded = [each for each in symptoms if each.severity != NOTE and each not in listed]
    if titles := dict.fromkeys(f'"{each.title}"' for each in folded):
        cause = cause.extended(f"It also explains what else was found: {joined(titles)}.")
    return [dataclasses.replace(cause, severity=severity), *listed]

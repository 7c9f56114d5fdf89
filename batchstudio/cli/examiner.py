"""The process in which `batchstudio run` examines its trainer, given the files of `--checks`.

Each line of its input is a `ProbeReport`, and an empty one says that the command has ended. Each
line of its output is an `Outcome`. When its input is closed, it ends at once.
"""

import abc
import argparse
import contextlib
import dataclasses
import io
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import screening
from batchstudio.analysis.checks.registry import NOTE, Finding
from batchstudio.analysis.checks.run_examination import RunExamination
from batchstudio.analysis.history import History
from batchstudio.analysis.progress import TrainingProgress
from batchstudio.api import trainers
from batchstudio.api.runs import Run
from batchstudio.cli import arguments, child, explain, output
from batchstudio.cli.live_findings import INCIDENT_KINDS, Outcome
from batchstudio.history import region
from batchstudio.history.runs.run_folder import INCIDENT
from batchstudio.link import address
from batchstudio.link.client import BusyError, GoneError
from batchstudio.trainers.launch import ProbeReport

# At 19, a trainer that keeps all cores busy would put the first examination off for minutes.
_NICENESS = 10
# On average it takes at most this share of one core, and pauses a trainer for this share of time.
_CORE_SHARE, _PAUSE_SHARE = 0.1, 0.005
# The time between two examinations doubles from the first of these to the second.
_FIRST_GAP_SECONDS, _LAST_GAP_SECONDS = 5.0, 120.0
_POLL_SECONDS = 1.0
# An alarm ends this process, even inside C code, if an examination or a pause takes this long.
_HANG_SECONDS, _HANG_SECONDS_IN_PAUSE = 600, 20
_ANSWER_SECONDS = 5.0
# That is 64 envs over 256 steps.
_MAX_LIVE_ROWS = 1 << 14
_MAX_LISTED_INCIDENTS = 2


class _Subject(abc.ABC):
    """What is examined of one probe: its log, or else its ring.

    Attributes:
        due: The time from which it should be examined again.
    """

    def __init__(self, probe: ProbeReport, send: Callable[[Outcome], None]) -> None:
        self.due = 0.0
        self._probe, self._send = probe, send
        self._gap = _FIRST_GAP_SECONDS
        self._outcome = Outcome(probe.name, probe.log)

    def update(self, has_ended: bool) -> None:
        """Examines it if there is something new, and sends the result."""
        signal.alarm(_HANG_SECONDS)
        try:
            self._examine(has_ended)
        except Exception as error:
            self._put_off()
            self._tell(error=errors.cause_of(error))
        signal.alarm(0)

    @abc.abstractmethod
    def _examine(self, has_ended: bool) -> None: ...

    def _put_off(self, at_least: float = 0.0) -> None:
        self.due = time.monotonic() + max(self._gap, at_least)
        self._gap = min(2 * self._gap, _LAST_GAP_SECONDS)

    def _tell(self, **changes: Any) -> None:
        self._outcome = dataclasses.replace(self._outcome, **changes)
        self._send(self._outcome)

    def _tell_findings(self, found: Sequence[Finding], seen: dict[str, int], **more: Any) -> None:
        """`seen` counts what was examined, by its noun."""
        self._tell(
            findings=[dataclasses.asdict(each) for each in found],
            text=_text(found, seen),
            error="",
            **more,
        )


class _Log(_Subject):
    def __init__(self, probe: ProbeReport, send: Callable[[Outcome], None]) -> None:
        super().__init__(probe, send)
        self._opened: tuple[Run, RunExamination] | None = None
        self._state: object = None

    def _examine(self, has_ended: bool) -> None:
        if self._opened is None:
            run = Run(str(self._probe.log))
            self._opened = run, RunExamination(run)
        run, examination = self._opened
        index, first = run.reader.read(), self._probe.first_step
        last = max((each.step for each in (*index.points, *index.clips)), default=-1)
        # A resumed run has old points and clips, which are no reason to speak yet.
        state = len(index.points), [each.paths for each in index.clips], index.is_live
        if state == self._state or (last < first and not has_ended):
            return
        progress = TrainingProgress.of(index)
        self._tell(progress=progress.to_json(), heading=output.headed(progress.lines()))
        found = examination.findings()
        clips = max((each.values.get("clips", 0) for each in found if each.is_left_out), default=0)
        has_incidents = any(each.why == INCIDENT for each in index.clips)
        seen = {"clip": clips, "curve": len(index.curve_names)}
        self._tell_findings(found, seen, steps=(first, last), has_incidents=has_incidents)
        self._state = state
        # The first point is written just before the first clip.
        if any(each.step >= first and each.why != INCIDENT for each in index.clips):
            self._put_off()


class _Ring(_Subject):
    def __init__(self, probe: ProbeReport, send: Callable[[Outcome], None]) -> None:
        super().__init__(probe, send)
        self._history: History | None = None
        self._found: dict[str, Finding] = {}

    def _examine(self, has_ended: bool) -> None:
        try:
            if has_ended:
                return
            if self._history is not None:
                self._examine_copy(self._history)
            elif sockets := address.ranks_of(self._job_name, address.running()):
                self._history = trainers.attach(sockets, None, _ANSWER_SECONDS)
                # It has only just taken its first step.
                self._put_off()
            else:
                self.due = np.inf
        except BusyError:
            self.due = time.monotonic() + _FIRST_GAP_SECONDS
        except GoneError:
            self.due = np.inf
        except errors.Error:
            # A ring that has got new channels must be opened again.
            self._history = None
            raise

    @property
    def _job_name(self) -> str:
        return self._probe.name.removesuffix(self._probe.rank_suffix)

    def _examine_copy(self, history: History) -> None:
        """No check runs while the trainer waits, since one of a user's may be slow."""
        signal.alarm(_HANG_SECONDS_IN_PAUSE)
        with region.everything(history.store) as whole:
            began = time.monotonic()
            copy = History(screening.choose(whole, np.zeros(0, int), _MAX_LIVE_ROWS).copied())
        self._put_off((time.monotonic() - began) / _PAUSE_SHARE)
        signal.alarm(_HANG_SECONDS)
        # The ring has only the last seconds, so what was wrong earlier is kept.
        found = copy.explain()
        keys = {each.key for each in found if each.severity != NOTE}
        found = [each for key, each in self._found.items() if key not in keys] + found
        self._found = {each.key: each for each in found if each.severity != NOTE}
        seen = {"env": copy.num_envs, "step": len(copy.steps)}
        steps = 0, copy.steps[-1]
        self._tell_findings(found, seen, steps=steps, has_incidents=self._probe.saves_incidents)


def _text(found: Sequence[Finding], seen: dict[str, int]) -> str:
    """Returns the findings as the summary has them. Notes are listed only with `--checks`."""
    listed: list[Finding] = []
    is_healthy = all(each.severity == NOTE for each in found)
    for each in found:
        if each.kind in INCIDENT_KINDS:
            is_listed = sum(other.kind == each.kind for other in listed) < _MAX_LISTED_INCIDENTS
        else:
            is_listed = is_healthy if each.is_left_out else each.severity != NOTE or sys.argv[1:]
        listed += [each] if is_listed else []
    with contextlib.redirect_stderr(io.StringIO()) as text:
        explain.print_findings(listed, seen, text)
    return text.getvalue().rstrip()


def _read_input(lines: "queue.Queue[str]") -> None:
    for line in sys.stdin:
        lines.put(line.strip())
    os._exit(0)


def main() -> None:
    # A scheduler signals every process of a job, and the summary comes after that.
    for number in child.PASSED_ON:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGALRM else signal.SIG_IGN)
    os.nice(_NICENESS)
    lines: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_read_input, args=[lines], daemon=True).start()
    with open(os.dup(1), "w") as results, output.stdout_to_stderr():

        def send(outcome: Outcome) -> None:
            print(json.dumps(vars(outcome)), file=results, flush=True)

        arguments.load_checks(argparse.Namespace(checks=sys.argv[1:]))
        _examine_until_the_end(lines, send)
    # A thread of a user's check must not hold up the summary.
    os._exit(0)


def _examine_until_the_end(lines: "queue.Queue[str]", send: Callable[[Outcome], None]) -> None:
    subjects: dict[object, _Subject] = {}
    rested = 0.0
    while True:
        try:
            if not (line := lines.get(timeout=_POLL_SECONDS)):
                break
            probe = ProbeReport(*json.loads(line))
            # A probe that takes the place of another goes on with its log.
            subjects.setdefault(probe.log or probe, (_Log if probe.log else _Ring)(probe, send))
        except queue.Empty:
            began, used = time.monotonic(), time.process_time()
            if began >= rested:
                for subject in (each for each in subjects.values() if each.due <= began):
                    subject.update(has_ended=False)
                rested = began + (time.process_time() - used) / _CORE_SHARE
    for subject in subjects.values():
        subject.update(has_ended=True)


if __name__ == "__main__":
    main()

"""Prints the findings of `batchstudio run` as they come. `examiner.py` makes them.

That is another process, so that a check which hangs or crashes cannot keep a signal from the
trainer, or change its exit status. Nothing here waits for it until the command has ended.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

INCIDENT_KINDS = "not_finite", "dropped", "incident"
"""The kinds of finding that a probe which saves incidents has announced by itself."""

_RETRY_SECONDS = 60.0
_POLL_SECONDS = 0.05
_ONE_CORE_AND_NO_GPU = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "MUJOCO_GL": "disable",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What is known so far of one probe's log, or of its ring if it has none.

    Attributes:
        progress: The JSON of its `TrainingProgress`.
        heading: The three lines of that.
        findings: The fields of each finding, and its `key`.
        text: The findings, as the summary has them.
        steps: The first step of this command and the last that was examined, if any was.
        has_incidents: Whether the findings of `INCIDENT_KINDS` have been announced as incidents.
        error: Why the newest examination has failed, if it has.
    """

    trainer: str
    log: str | None
    progress: Mapping[str, Any] | None = None
    heading: str = ""
    findings: Sequence[Mapping[str, Any]] = ()
    text: str = ""
    steps: tuple[int, int] | None = None
    has_incidents: bool = False
    error: str = ""


class LiveFindings:
    """Owns the examiner's process, and prints each new fault or warning once.

    Attributes:
        outcomes: The newest result for each log, or for each trainer that has none.
        problem: Why the examiner has not finished its last examination, if it has not.
    """

    def __init__(
        self, checks: Sequence[str], environment: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.problem = ""
        self._checks, self._say = checks, say
        self._environment = {**environment, **_ONE_CORE_AND_NO_GPU}
        self._process: subprocess.Popen[bytes] | None = None
        self._num_sent = 0
        self._unread = b""
        self._next_start, self._retry_seconds = 0.0, _RETRY_SECONDS
        # For each key that has been printed, the last step that had been examined then.
        self._printed: dict[str, int] = {}
        self._has_said_failure = False

    def poll(self, probes: Sequence[str]) -> None:
        """Takes the lines of all `ProbeReport`s so far, and prints what is new."""
        if probes and time.monotonic() >= self._next_start:
            self._send(probes)
        for outcome in self._receive():
            self._print_new(outcome)
        if self._process is not None and self._process.poll() is not None:
            self._note_end()
            self._say_failure(self.problem)

    def finish(self, probes: Sequence[str], seconds: float, is_stopped: Callable[[], bool]) -> None:
        """Waits for one last examination, for at most so long."""
        deadline = time.monotonic() + seconds
        if probes:
            self._send([*probes, ""])
        while self._process is not None:
            has_ended = self._process.poll() is not None
            self._receive()
            if has_ended:
                self._note_end()
            elif is_stopped() or time.monotonic() > deadline:
                self.problem = "It was stopped." if is_stopped() else f"It took over {seconds:g} s."
                self.close()
            else:
                time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            # One that hangs in a disk cannot be killed yet.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=1)

    def _send(self, lines: Sequence[str]) -> None:
        """Sends those of the lines that the examiner has not had. It is started if it must be."""
        try:
            process = self._process or self._start()
        except OSError as error:
            self.problem, self._next_start = f"It cannot start: {error.strerror}.", float("inf")
            self._say_failure(self.problem)
            return
        assert process.stdin is not None
        with contextlib.suppress(OSError):
            for line in lines[self._num_sent :]:
                os.write(process.stdin.fileno(), f"{line}\n".encode())
                self._num_sent += 1

    def _start(self) -> "subprocess.Popen[bytes]":
        # In a group of its own, it does not get the Ctrl-C after which the summary is wanted.
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "batchstudio.cli.examiner", *self._checks],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=self._environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )
        for pipe in filter(None, (process.stdin, process.stdout)):
            os.set_blocking(pipe.fileno(), False)
        self._num_sent, self._unread, self.problem = 0, b"", ""
        return process

    def _receive(self) -> list[Outcome]:
        if self._process is None or self._process.stdout is None:
            return []
        *lines, self._unread = (self._unread + (self._process.stdout.read() or b"")).split(b"\n")
        received = []
        for line in lines:
            # A `sitecustomize` of the user's may have printed something.
            with contextlib.suppress(ValueError, TypeError):
                received.append(Outcome(**json.loads(line)))
        for each in received:
            known = self.outcomes.get(each.log or each.trainer)
            # An examiner that has been started again knows less at first.
            if known is None or each.steps or not known.steps:
                self.outcomes[each.log or each.trainer] = each
        return received

    def _note_end(self) -> None:
        assert self._process is not None
        if status := self._process.returncode:
            self.problem = "It hung." if status == -signal.SIGALRM else f"It crashed ({status})."
        self.close()
        self._next_start = time.monotonic() + self._retry_seconds
        self._retry_seconds *= 2

    def _say_failure(self, cause: str) -> None:
        if not self._has_said_failure:
            self._has_said_failure = True
            self._say(f"an examination failed. Training goes on. {cause}")

    def _print_new(self, outcome: Outcome) -> None:
        if outcome.error:
            self._say_failure(outcome.error)
        first, last = outcome.steps or (0, 0)
        before = dict(self._printed)
        for finding in outcome.findings:
            kind, key, step = finding["kind"], finding["key"], finding["step"]
            is_new = key not in self._printed
            if kind == "dip" and step is not None:
                # Dips share their keys, and the start of one may move as the run grows.
                is_new = step > before.get(key, first - 1)
            is_announced = outcome.has_incidents and kind in INCIDENT_KINDS
            if is_new and not is_announced and finding["severity"] != "note":
                self._printed[key] = last
                numbers = [f"{n} {finding[n]}" for n in ("env", "step") if finding[n] is not None]
                heading = f"{finding['severity']} ({', '.join([kind, *numbers])})"
                self._say(f"{heading}: {' '.join(finding['text'].split())}")

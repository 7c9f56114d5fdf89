"""Says where a run was resumed, and where its curves lack a rank."""

from collections.abc import Iterator

from batchstudio.analysis.checks.registry import NOTE, WARNING, Finding, LoggedRun, check


@check(of="run", order=4.5)
def parts(run: LoggedRun) -> Iterator[Finding]:
    for mark in run.reader.read().marks:
        severity = WARNING if mark.is_warning else NOTE
        yield Finding(mark.kind, severity, mark.text, step=mark.step, values=mark.values)

"""Writes the page of an evaluation or of a run. It works in both installs, and loads no JAX."""

import dataclasses
import pathlib
import shlex
from collections.abc import Iterator, Sequence

from batchstudio import errors
from batchstudio.analysis.checks.registry import NOTE, Finding
from batchstudio.analysis.history import History
from batchstudio.api import sending, sources
from batchstudio.api.runs import Run
from batchstudio.base import validation
from batchstudio.evaluation import report
from batchstudio.evaluation.report import Evaluation
from batchstudio.rendering import document
from batchstudio.rendering.document import Shown

# A run's page shows this much of a clip after the step of a finding.
_SECONDS_AFTER = 2.5


def write(source: Evaluation | Run, path: pathlib.Path, *, force: bool) -> None:
    if path.suffix.lower() != ".html":
        what = f"{source.path} is a run" if isinstance(source, Run) else "This is a report"
        raise errors.Error(
            f"{what}, which has many clips. For pictures or a video, give one of them. For a page "
            "of the whole, give a name that ends in .html."
        )
    with validation.replacing(path, force) as draft:
        text = _of_run(source) if isinstance(source, Run) else _of_evaluation(source)
        draft.write_text(text, encoding="utf-8")


def add_to_report(evaluation: Evaluation) -> None:
    """Writes the page into the folder of a report that has just been written."""
    assert evaluation.folder is not None
    write(evaluation, evaluation.folder / report.PAGE, force=True)


def _of_evaluation(evaluation: Evaluation) -> str:
    def clip(path: str) -> History:
        found = evaluation.clip(path)
        return found if isinstance(found, History) else sources.open(found).snapshot()

    return document.of_evaluation(evaluation, clip, shlex.quote(str(evaluation.folder or "REPORT")))


def _of_run(run: Run) -> str:
    index, findings = run.reader.read(), run.explain()
    task = next((str(each.tags["task"]) for each in index.clips if "task" in each.tags), "")
    title = f"{task}: " * bool(task) + run.path.resolve().name
    listed = [dataclasses.asdict(each) for each in findings]
    return document.of_run(title, index, listed, _shown(run, findings), shlex.quote(str(run.path)))


def _shown(run: Run, findings: Sequence[Finding]) -> Iterator[Shown]:
    """Yields the env of the first finding that has one, beside others of its clip."""
    first = next((f for f in findings if f.severity != NOTE and None not in (f.env, f.step)), None)
    step = first and (first.values.get("clip_step") or first.step)
    clip = sending.clip_near(run, step if step is not None else run.clips[-1].step)
    history, focus = clip.history, clip.files.focus
    if first is not None:
        if first.step is not None and first.step in history.steps:
            focus = first.step
        stop = max(focus, history.steps.start) + round(_SECONDS_AFTER / history.dt) + 1
        history = history.snapshot(steps=history.steps[: stop - history.steps.start])
    for env, label in document.telling_envs(history, [first and first.env, clip.worst_env]).items():
        yield Shown(history, env, label)

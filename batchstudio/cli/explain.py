"""`batchstudio explain`."""

import argparse
import contextlib
import dataclasses
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from batchstudio import errors
from batchstudio.cli import arguments

if TYPE_CHECKING:
    from batchstudio.analysis.checks.registry import Finding
    from batchstudio.analysis.history import History
    from batchstudio.api.runs import Run

SUMMARY = "Say what went wrong in a recording, a run or a trainer, the most severe first."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--env", type=int, metavar="N", help="only what concerns this env")
    add_against(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON list")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a fault or a warning")
    arguments.add_checks(parser)


def add_against(parser: arguments.Parser) -> None:
    """Adds the options that `mismatches` reads."""
    parser.add_argument(
        "--against",
        metavar="RUN",
        help="a training's run or recording, to hold a deployment against",
    )
    parser.add_argument("--policy", metavar="FILE.onnx", help="with --against, the trained policy")


def run(parsed: argparse.Namespace) -> int:
    from batchstudio.analysis.checks.registry import NOTE
    from batchstudio.api.runs import Run
    from batchstudio.history.schema import json_text

    # What a user's check prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr if parsed.json else sys.stdout):
        arguments.load_checks(parsed)
        source = arguments.run_or_source(parsed)
        if not isinstance(source, Run) and source.trainer is not None:
            # Leave the GPU's memory to the trainer, whatever a user's check computes.
            os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
        found = mismatches(parsed, source, parsed.env)
        found = source.explain(parsed.env) if found is None else found
    if parsed.json:
        print(json_text.for_output([dataclasses.asdict(each) for each in found]))
    elif isinstance(source, Run):
        print_report(source, found, sys.stdout)
    elif parsed.against is not None:
        if all(each.severity == NOTE for each in found):
            errors.say("No mismatch in what could be checked.", sys.stdout)
        print_findings(found, {}, sys.stdout)
    else:
        envs = source.num_envs if parsed.env is None else 1
        print_findings(found, {"env": envs, "step": len(source.steps)}, sys.stdout)
    return int(parsed.strict and any(each.severity != NOTE for each in found))


def mismatches(
    parsed: argparse.Namespace, source: "Run | History", env: int | None = None
) -> "list[Finding] | None":
    """Holds a source against the training of `--against`. It returns None if none is given."""
    from batchstudio.api import sources
    from batchstudio.api.runs import Run
    from batchstudio.history.runs import run_index

    path, training = parsed.against, None
    if path is None and parsed.policy is None:
        return None
    if isinstance(source, Run):
        raise errors.Error(
            f"{source.path} is a run. Give the deployment first, and the run as --against."
        )
    if path is not None:
        is_run = run_index.is_run(pathlib.Path(path).expanduser())
        training = Run(path) if is_run else sources.open(path)
    return source.explain(env, against=training, policy=parsed.policy)


def print_report(run: "Run", findings: "Sequence[Finding]", file: TextIO) -> None:
    """Prints three lines on how a run's training is going, and then its findings."""
    from batchstudio.analysis.progress import TrainingProgress
    from batchstudio.analysis.wording import filled

    index = run.reader.read()
    if lines := TrainingProgress.of(index).lines():
        for heading, text in lines.items():
            errors.say(filled(text, f"{heading:10}"), file)
        errors.say("", file)
    clips = max((each.values.get("clips", 0) for each in findings if each.is_left_out), default=0)
    print_findings(findings, {"clip": clips, "curve": len(index.curve_names)}, file)


def print_findings(findings: "Sequence[Finding]", seen: dict[str, int], file: TextIO) -> None:
    """`seen` counts what was examined, by its noun. What was left out goes to stderr."""
    from batchstudio.analysis.checks.registry import NOTE
    from batchstudio.analysis.wording import counted, filled, joined

    listed = [each for each in findings if not each.is_left_out]
    counts = [counted(count, noun) for noun, count in seen.items() if count]
    if counts and all(each.severity == NOTE for each in listed):
        errors.say(f"No fault or warning in {joined(counts)}.", file)
    for number, finding in enumerate(listed, 1):
        numbers = {"env": finding.env, "step": finding.step}
        place = ", ".join(f"{name} {n}" for name, n in numbers.items() if n is not None)
        heading = f"{finding.kind}: {place}" if place else finding.kind
        errors.say(f"{number}. {heading} ({finding.severity})", file)
        errors.say(filled(finding.text, "   "), file)
    file.flush()
    for note in (each for each in findings if each.is_left_out):
        errors.say(filled(note.text), sys.stderr)

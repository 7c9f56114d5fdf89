"""`batchstudio explain`."""

import argparse
import contextlib
import dataclasses
import os
import sys
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from batchstudio import errors
from batchstudio.cli import arguments

if TYPE_CHECKING:
    from batchstudio.analysis.checks.registry import Finding

SUMMARY = "Say what went wrong in a recording, a run or a trainer, the most severe first."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--env", type=int, metavar="N", help="only what concerns this env")
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON list")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a fault or a warning")
    arguments.add_checks(parser)


def run(parsed: argparse.Namespace) -> int:
    from batchstudio.analysis.checks.registry import NOTE
    from batchstudio.history.schema import json_text

    if parsed.json:
        # What a user's check prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            found = list(_findings(parsed))
        print(json_text.for_output([dataclasses.asdict(each) for each in found]))
    else:
        found = print_findings(_findings(parsed), sys.stdout)
    return int(parsed.strict and any(each.severity != NOTE for each in found))


def print_findings(findings: "Iterable[Finding]", file: TextIO) -> "list[Finding]":
    """Prints each finding as it comes, and returns them. What was left out goes to stderr."""
    from batchstudio.analysis.checks.registry import NOT_EXAMINED, NOTE

    found, left_out = [], []
    for finding in findings:
        if (finding.kind, finding.severity) == (NOT_EXAMINED, NOTE):
            left_out.append(finding)
            continue
        found.append(finding)
        numbers = {"env": finding.env, "step": finding.step}
        place = ", ".join(f"{name} {n}" for name, n in numbers.items() if n is not None)
        heading = f"{finding.kind}: {place}" if place else finding.kind
        errors.say(f"{len(found)}. {heading} ({finding.severity})", file)
        # Lines break only between words, so that a channel's name can be copied.
        lines = textwrap.fill(finding.text, 97, break_long_words=False, break_on_hyphens=False)
        errors.say(textwrap.indent(lines, "   "), file)
    if not found:
        errors.say("Nothing was found.", file)
    for note in left_out:
        errors.say(note, sys.stderr)
    return found + left_out


def _findings(parsed: argparse.Namespace) -> "Iterable[Finding]":
    from batchstudio.analysis.checks.examination import Examination
    from batchstudio.api.runs import Run

    arguments.load_checks(parsed)
    source = arguments.run_or_source(parsed)
    if isinstance(source, Run):
        return source.explain(parsed.env)
    if source.trainer is not None:
        # Leave the GPU's memory to the trainer.
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    return Examination(source, parsed.env).findings()

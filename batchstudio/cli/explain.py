"""`batchstudio explain`."""

import argparse
import os
import sys
import textwrap

from batchstudio import errors
from batchstudio.cli import arguments

SUMMARY = "Say what went wrong in a recording, a run or a trainer, the gravest first."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--env", type=int, metavar="N", help="only what concerns this env")
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON list")


def run(parsed: argparse.Namespace) -> None:
    from batchstudio.analysis.checks.examination import Examination
    from batchstudio.api.runs import Run
    from batchstudio.history.schema import json_text

    source = arguments.run_or_source(parsed)
    if isinstance(source, Run):
        if parsed.env is not None:
            source.check_env(parsed.env)
        findings = [each for each in source.explain() if parsed.env in (None, each.env)]
        left_out = [
            "Of a run, only the incidents and the dips are explained. For more, give a clip."
        ]
    else:
        if source.trainer is not None:
            # Leave the GPU's memory to the trainer.
            os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
        examination = Examination(source.store, parsed.env)
        findings, left_out = examination.findings(), examination.left_out
    if parsed.json:
        print(json_text.for_output([each._asdict() for each in findings]))
    else:
        number = 0
        for number, finding in enumerate(findings, 1):
            errors.say(f"{number}. {finding.kind}: env {finding.env}, step {finding.step}")
            errors.say(_filled(finding.text))
        if not number:
            print("Nothing was found.")
    for sentence in left_out:
        errors.say(sentence, sys.stderr)


def _filled(text: str) -> str:
    """Wraps text only between words, so that a channel's name can be copied."""
    lines = textwrap.fill(text, 97, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent(lines, "   ")

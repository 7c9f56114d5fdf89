"""`batchstudio compare`."""

import argparse
import pathlib

from batchstudio import errors
from batchstudio.cli import arguments

SUMMARY = "Say how a second recording of the same envs differs from the first."


def add_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a recording, a trainer's name, or a rollout")
    add("b", metavar="B", help="the one to compare with it")
    arguments.add_reading(parser)
    add("--json", action="store_true", help="print it as JSON")


def run(parsed: argparse.Namespace) -> None:
    from batchstudio.analysis.compare import NO_SAMPLE, compare
    from batchstudio.history import run_index
    from batchstudio.history.schema import json_text

    for path in (parsed.a, parsed.b):
        if run_index.is_run(pathlib.Path(path).expanduser()):
            raise errors.Error(f"{path} is a run. {NO_SAMPLE}")
    a, b = (arguments.source(parsed, path) for path in (parsed.a, parsed.b))
    comparison = compare(a, b)
    errors.say(json_text.for_output(comparison.to_json()) if parsed.json else comparison)

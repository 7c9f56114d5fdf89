"""`batchstudio compare`."""

import argparse

from batchstudio.cli import arguments

SUMMARY = "Say how a second recording of the same envs differs from the first."


def add_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a recording, a trainer's name, or a rollout")
    add("b", metavar="B", help="the one to compare with it")
    arguments.add_reading(parser)
    add("--json", action="store_true", help="print it as JSON")


def run(parsed: argparse.Namespace) -> None:
    a, b = (arguments.source(parsed, path) for path in (parsed.a, parsed.b))
    from batchstudio.analysis.compare.comparison import compare
    from batchstudio.history.schema import json_text

    comparison = compare(a, b)
    print(json_text.for_output(comparison.to_json()) if parsed.json else comparison)

"""`batchstudio info`."""

import argparse
import json
import textwrap

from batchstudio.cli import arguments

SUMMARY = "Say what a recording or a trainer holds."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(parsed: argparse.Namespace) -> None:
    from batchstudio.history import summary

    history = arguments.source(parsed)
    history.store.check()
    found = summary.of(history.store)
    if history.trainer is not None:
        found["paused_by"] = history.trainer.paused_by
    if parsed.json:
        print(json.dumps(found, indent=2))
        return
    for name, text in summary.lines(found).items():
        print(textwrap.fill(text, 100, initial_indent=f"{name:10}", subsequent_indent=" " * 10))

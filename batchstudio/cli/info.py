"""`batchstudio info`."""

import argparse
import textwrap

from batchstudio import errors
from batchstudio.cli import arguments

SUMMARY = "Say what a recording, a run or a trainer holds."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(parsed: argparse.Namespace) -> None:
    from batchstudio.api.runs import Run
    from batchstudio.history import run_index, summary
    from batchstudio.history.schema import json_text

    source = arguments.run_or_source(parsed)
    if isinstance(source, Run):
        found, as_lines = run_index.summary_of(source.reader.read()), run_index.summary_lines
    else:
        source.store.check()
        found, as_lines = summary.of(source.store), summary.lines
        if source.trainer is not None:
            found["paused_by"] = source.trainer.paused_by
    if parsed.json:
        print(json_text.for_output(found))
        return
    for name, text in as_lines(found).items():
        wrapped = textwrap.wrap(text, 90, break_long_words=False, break_on_hyphens=False)
        errors.say(f"{name:10}" + ("\n" + " " * 10).join(wrapped))

"""`batchstudio replay`."""

import argparse

from batchstudio.cli import arguments

SUMMARY = "Scrub a recording, a whole run, or someone's rollout."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    arguments.add_window(parser)


def run(parsed: argparse.Namespace) -> None:
    source = arguments.run_or_source(parsed)
    from batchstudio.api.source_factory import SourceFactory
    from batchstudio.viewer.hosts import launch

    launch.run(SourceFactory(source), launch.prepare(arguments.window(parsed)))

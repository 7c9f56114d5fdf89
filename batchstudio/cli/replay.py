"""`batchstudio replay`."""

import argparse

from batchstudio.cli import arguments

SUMMARY = "Scrub a recording, a whole run, or someone's rollout."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--ghost", metavar="B", help="a second recording, to draw as a ghost")
    arguments.add_window(parser)


def run(parsed: argparse.Namespace) -> None:
    window = arguments.window(parsed)
    source = arguments.run_or_source(parsed)
    ghost = None if parsed.ghost is None else arguments.source(parsed, parsed.ghost)
    from batchstudio.analysis.history import History

    if isinstance(source, History):
        source.store.origin.models.nominal  # noqa: B018  (raises before JAX is loaded)
    from batchstudio.api.source_factory import SourceFactory
    from batchstudio.viewer.hosts import launch

    launch.run(SourceFactory(source, ghost), launch.prepare(window))
